"""A shard's index: its rows as an Arrow file, with each image replaced by where its bytes are in the shard.

All containers are read through it, so they are equally fast, and annotations are known without touching the shard.
"""

import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Features

from hfvision.items.orientation import read_header
from hfvision.shards.schema import Row, image_columns

IMAGE_REFERENCE = pa.struct(
    {"offset": pa.int64(), "length": pa.int64(), "xxh3": pa.uint64(), "orientation": pa.uint8()}
)
_PREFIX_BYTES = 64

checksum = xxhash.xxh3_64_intdigest


class _Sought(NamedTuple):
    prefix: bytes
    length: int
    xxh3: int
    orientation: int


class IndexWriter:
    """Is shown the rows as they are written, and then finds their images in the finished shard."""

    def __init__(self, features: Features) -> None:
        self._images: dict[str, list[_Sought | None]] = {name: [] for name in image_columns(features)}
        self._order = list(features)
        self._schema = pa.schema([field for field in features.arrow_schema if field.name not in self._images])
        self._batches: list[pa.RecordBatch] = []

    def add(self, rows: list[Row]) -> None:
        self._batches.append(pa.RecordBatch.from_pylist(rows, self._schema))
        for name, images in self._images.items():
            images.extend(None if row[name] is None else _note(row[name], row["key"]) for row in rows)

    def write(self, path: Path, shard: mmap.mmap) -> None:
        table = pa.Table.from_batches(self._batches, self._schema)
        for name, images in self._images.items():
            table = table.append_column(name, pa.array(_locate(images, shard), IMAGE_REFERENCE))
        table = table.select(self._order).combine_chunks()
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)


def _note(data: bytes, key: str) -> _Sought:
    return _Sought(data[:_PREFIX_BYTES], len(data), checksum(data), read_header(data, key).orientation)


def _locate(images: list[_Sought | None], shard: mmap.mmap) -> list[tuple[int, int, int, int] | None]:
    """Search for the images in their order. Any place with the same bytes will do, so no container is parsed."""
    references: list[tuple[int, int, int, int] | None] = []
    offset = 0
    with memoryview(shard) as view:
        for image in images:
            if image is None:
                references.append(None)
                continue
            while (offset := shard.find(image.prefix, offset)) >= 0:
                if checksum(view[offset : offset + image.length]) == image.xxh3:
                    break
                offset += 1
            else:
                raise RuntimeError("An image is not in the shard that it was just written to.")
            references.append((offset, image.length, image.xxh3, image.orientation))
            offset += image.length
    return references


class Index:
    """Reads rows from an index file's bytes. Lists of numbers come as read-only NumPy views."""

    def __init__(self, data: pa.Buffer) -> None:
        batch = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)
        self.image_columns = [field.name for field in batch.schema if field.type == IMAGE_REFERENCE]
        self._rows = _reader(batch.to_struct_array())

    def __getitem__(self, row: int) -> Row:
        return self._rows[row]


class _Column:
    """Indexing by a function of the position; a slice gives a list."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self._read(i) for i in range(position.start, position.stop)]
        return self._read(position)


def _reader(array: pa.Array) -> Any:
    """Something to index and slice in place of `array`. Arrow's own conversion makes an object of every number."""
    kind = array.type
    if not array.null_count:
        if pa.types.is_struct(kind):
            fields = {field.name: _scalars(array.field(i)) for i, field in enumerate(kind)}
            return _Column(lambda row: {name: read(row) for name, read in fields.items()})
        if pa.types.is_list(kind):
            offsets, values = array.offsets.to_numpy(), _reader(array.values)
            return _Column(lambda row: values[offsets[row] : offsets[row + 1]])
        if pa.types.is_fixed_size_list(kind) and isinstance(values := _reader(array.flatten()), np.ndarray):
            return values.reshape(len(array), kind.list_size, *values.shape[1:])
        if pa.types.is_primitive(kind):
            return array.to_numpy(zero_copy_only=False)
    return _Column(lambda row: array[row].as_py())


def _scalars(array: pa.Array) -> Callable[[int], Any]:
    """Reads one entry at a time, and gives a single number as a Python number."""
    values = _reader(array)
    return values.item if isinstance(values, np.ndarray) and values.ndim == 1 else values.__getitem__
