"""Makes records of the images and labels that lie packed in one array."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from datasets import ClassLabel

from hfvision.codecs.headers import check_size
from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.file import File
from hfvision.formats.common.images import encode_png
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Location, Reporter
from hfvision.shards.schema import Row, image_features


def pixel_row(key: str, pixels: np.ndarray) -> Row:
    """Return the columns of `image_row` for an array of pixels."""
    return {"key": key, "image": encode_png(pixels), "height": pixels.shape[0], "width": pixels.shape[1]}


def whole_records(file: File, data: np.ndarray, length: int) -> np.ndarray:
    """Reshape the bytes of `file` to (N, `length`). Raise DataError if the last record is cut off."""
    count, rest = divmod(len(data), length)
    if rest or not count:
        raise DataError(
            f"{file} is cut off in record {count}: it has {rest} of its {length} bytes. Get the file again."
        )
    return data.reshape(count, length)


def check_counts(file: File, images: int, height: int, width: int) -> None:
    """Refuse a file that announces more images, or larger ones, than the limits allow."""
    if images > limits.PACKED_IMAGES:
        raise DataError(f"{file} announces {images:,} images, and the limit is {limits.PACKED_IMAGES:,}. Split it.")
    check_size((height, width), f"An image of {file}")


def parse_labels(file: File, values: np.ndarray, images: int, classes: int, first: int = 0) -> np.ndarray:
    """Validate class numbers that count from `first`, and return them as (N,) int64 labels from 0."""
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
    """Make records of (N, H, W) or (N, H, W, 3) images, keyed by `name` and a number. A column is (N,) or None."""

    def load(number: int, _: Reporter) -> Row:
        values = {column: None if array is None else array.item(number) for column, array in columns.items()}
        return pixel_row(f"{name}/{number:05d}", images[number]) | values

    return [Record(images[0].size, partial(load, n), Location(name, f"record {n}")) for n in range(len(images))]


def label_contents(classes: Sequence[str], splits: Mapping[str, Sequence[Record]], **features: Any) -> Contents:
    """Make a dataset of records that have a `label` and these further columns."""
    columns = image_features(label=ClassLabel(names=list(classes)), **features)
    return Contents(columns, with_classes("classification", classes), splits)
