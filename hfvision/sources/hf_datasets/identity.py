"""A digest of a dataset's rows that does not depend on where or how they are stored."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset, Image

from hfvision.errors import DataError
from hfvision.sources.hf_datasets.images import file_bytes

_BATCH_ROWS = 1000
_IMAGES_READ = 128
_IMAGE_TYPE = Image().pa_type


def dataset_digest(dataset: Dataset, meaning: str) -> str:
    """Of all annotations, the length of every image file, and the bytes of the images of some rows.

    `dataset` has the Arrow format. `meaning` is whatever else decides how its rows are read.
    """
    digest, step = xxhash.xxh3_128(f"{len(dataset)} {meaning}".encode()), -(-len(dataset) // _IMAGES_READ)
    for start in range(0, len(dataset), _BATCH_ROWS):
        table = dataset[start : start + _BATCH_ROWS]
        for name in sorted(set(table.column_names) - {"__url__"}):
            digest.update(name.encode())
            if table[name].type == _IMAGE_TYPE:
                for number in range(-start % step, len(table), step):
                    image = table[name][number].as_py()
                    with suppress(DataError):  # a Loader may be skipping it
                        digest.update((image and file_bytes(image, f"An image in row {start + number}")) or b"")
            _add(digest, table[name])
    return digest.hexdigest()


def _add(digest: Any, values: pa.ChunkedArray) -> None:
    """Works on whole chunks, so that no image is copied and no number becomes a Python object."""
    kind = values.type
    digest.update(values.is_null().to_numpy().tobytes())
    if kind == _IMAGE_TYPE:
        data, paths = values.flatten()
        lengths = zip(pc.binary_length(data).to_pylist(), paths.to_pylist(), strict=True)
        digest.update(repr([length or _file_length(path) for length, path in lengths]).encode())
    elif pa.types.is_struct(kind):
        for field in values.flatten():
            _add(digest, field)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        _add(digest, pc.list_value_length(values))
        _add(digest, pc.list_flatten(values))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        digest.update(np.ascontiguousarray(values.drop_null().to_numpy()).tobytes())
    else:
        digest.update(repr(values.to_pylist()).encode())


def _file_length(path: str | None) -> int | str | None:
    """The name has to do for a file in an archive or on a server."""
    if path is None:
        return None
    return Path(path).stat().st_size if Path(path).is_file() else path.partition("::")[0].rpartition("/")[2]
