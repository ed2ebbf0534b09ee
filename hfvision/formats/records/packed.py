"""What the formats share that pack many small images into one array."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from hfvision.codecs.headers import check_size
from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.records.contents import Record
from hfvision.formats.records.findings import Place
from hfvision.formats.records.images import pixel_row
from hfvision.shards.schema import Row


def whole_records(file: File, data: np.ndarray, length: int) -> np.ndarray:
    """The bytes of `file` as (N, `length`)."""
    count, rest = divmod(len(data), length)
    if rest or not count:
        raise DataError(
            f"{file} is cut off in record {count}: it has {rest} of its {length} bytes. Get the file again."
        )
    return data.reshape(count, length)


def check_counts(file: File, images: int, height: int, width: int) -> None:
    if images > limits.PACKED_IMAGES:
        raise DataError(f"{file} announces {images:,} images, and the limit is {limits.PACKED_IMAGES:,}. Split it.")
    check_size((height, width), f"An image of {file}")


def checked_labels(file: File, values: np.ndarray, images: int, classes: int, first: int = 0) -> np.ndarray:
    """The (N,) labels from 0, of values that count from `first`."""
    if values.shape != (images,):
        raise DataError(f"{file} has {values.size} labels for {images} images. It may be cut off: get it again.")
    if values.dtype.kind not in "iu":
        raise DataError(f"{file} has labels that are no whole numbers. Check that it is a file of this dataset.")
    labels = values.astype(np.int64) - first
    for record in np.flatnonzero((labels < 0) | (labels >= classes))[:1]:
        raise DataError(
            f"{file}: record {record} has the label {values[record]}, but the classes run from {first} to "
            f"{first + classes - 1}. Check that it is a file of this dataset."
        )
    return labels


def pixel_records(name: str, images: np.ndarray, columns: Mapping[str, np.ndarray | None]) -> list[Record]:
    """Of (N, H, W) or (N, H, W, 3) images, with (N,) values or nulls in each column. Keys are `name` and a number."""
    nbytes = images[0].size if len(images) else 0
    return [
        Record(nbytes, partial(_row, name, images, columns, n), Place(name, f"record {n}")) for n in range(len(images))
    ]


def _row(name: str, images: np.ndarray, columns: Mapping[str, np.ndarray | None], number: int) -> Row:
    values = {column: None if array is None else array.item(number) for column, array in columns.items()}
    return pixel_row(f"{name}/{number:05d}", images[number]) | values
