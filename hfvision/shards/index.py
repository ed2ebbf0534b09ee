"""A shard's index: its rows as an Arrow file, with each image replaced by where its bytes are in the shard.

All containers are read through it, so they are equally fast, and annotations are known without touching the shard.
"""

import mmap
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Features, Image

from hfvision.codecs.encoded import checksum
from hfvision.codecs.headers import read_orientation
from hfvision.lazy import lazy
from hfvision.shards.arrow_rows import row_reader
from hfvision.shards.containers import to_batch
from hfvision.shards.schema import CONTENT, Row, image_columns, map_images

IMAGE_REFERENCE = pa.struct(
    {"offset": pa.int64(), "length": pa.int64(), "xxh3": pa.uint64(), "orientation": pa.uint8()}
)
PREFIX_BYTES = 64
_BATCH_BYTES = 16 * 2**20
_ROWS_AT_ONCE = 1000


class Index:
    """Reads rows from an index file's bytes."""

    def __init__(self, data: pa.Buffer) -> None:
        file = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        self._batches = [file.get_batch(number) for number in range(file.num_record_batches)]
        references = (IMAGE_REFERENCE, pa.list_(IMAGE_REFERENCE))
        self.image_columns = [field.name for field in file.schema if field.type in references]
        self._starts = [0, *accumulate(map(len, self._batches))]
        self.schema = file.schema

    @lazy
    def _rows(self) -> list[Any]:
        return list(map(row_reader, self._batches))

    @lazy
    def nullable(self) -> list[str]:
        """The columns that some row lacks."""
        return [name for name in self.schema.names if any(batch[name].null_count for batch in self._batches)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Row:
        batch = bisect_right(self._starts, row) - 1
        return self._rows[batch][row - self._starts[batch]]

    def take(self, rows: np.ndarray) -> pa.Table:
        """The rows with these numbers, which must be in ascending order."""
        parts = zip(self._batches, self._starts, np.split(rows, rows.searchsorted(self._starts[1:-1])), strict=False)
        return pa.Table.from_batches([batch.take(own - start) for batch, start, own in parts if len(own)])

    def column(self, name: str) -> pa.Array:
        if name == CONTENT and "image" not in self.image_columns:
            return pa.array(np.full(len(self), -1))
        if name == CONTENT:
            return pa.array((self.column("image").field("xxh3").to_numpy() >> 1).astype(np.int64))
        parts = [batch[name] for batch in self._batches]
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


class Sought(NamedTuple):
    prefix: bytes
    length: int
    xxh3: int
    orientation: int


class IndexWriter:
    """Is shown the rows as they are written, and then finds their images in the finished shard.

    Until then the rows wait in `scratch`, since annotations can be as large as the shard.
    """

    def __init__(self, features: Features, scratch: IO[bytes]) -> None:
        self._features, self._scratch = features, scratch
        self._images: dict[str, list[Any]] = {name: [] for name in image_columns(features)}
        self._schema = pa.schema([field for field in features.arrow_schema if field.name not in self._images])
        self._waiting = pa.ipc.new_stream(scratch, self._schema)

    def add(self, rows: list[Row]) -> None:
        self._waiting.write_batch(to_batch(rows, self._features, self._schema))
        for name, images in self._images.items():
            images.extend(map_images(partial(sought, row["key"]), row[name]) for row in rows)

    def write(self, path: Path, shard: mmap.mmap) -> None:
        references = {}
        for name, images in self._images.items():
            kind = IMAGE_REFERENCE if isinstance(self._features[name], Image) else pa.list_(IMAGE_REFERENCE)
            locate = Locator(shard)
            references[name] = pa.array([map_images(locate.reference, value) for value in images], kind)
        with pa.OSFile(str(path), "wb") as file, ExitStack() as stack:
            writer, done = None, 0
            for table in self._tables():
                for name, places in references.items():
                    table = table.append_column(name, places.slice(done, len(table)))
                table, done = table.select(list(self._features)).combine_chunks(), done + len(table)
                writer = writer or stack.enter_context(pa.ipc.new_file(file, table.schema))
                writer.write_table(table)

    def _tables(self) -> Iterator[pa.Table]:
        self._waiting.close()
        self._scratch.seek(0)
        batches, nbytes = [], 0
        for batch in pa.ipc.open_stream(self._scratch):
            batches.append(batch)
            if (nbytes := nbytes + batch.nbytes) >= _BATCH_BYTES:
                yield pa.Table.from_batches(batches)
                batches, nbytes = [], 0
        if batches:
            yield pa.Table.from_batches(batches)


def index_bytes(rows: Iterator[Row], features: Features) -> bytes:
    """The index of rows in which each image is its offset, length, checksum and orientation already."""
    images = image_columns(features)
    schema = pa.schema([own.with_type(IMAGE_REFERENCE) if own.name in images else own for own in features.arrow_schema])
    groups = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])
    return table_bytes(pa.Table.from_batches([to_batch(group, Features(), schema) for group in groups]))


def table_bytes(table: pa.Table) -> bytes:
    """Serialise an index as an Arrow file. It has few batches, because each one costs a reader time."""
    with pa.ipc.new_file(file := pa.BufferOutputStream(), table.schema) as writer:
        step = max(1, len(table) * _BATCH_BYTES // max(table.nbytes, 1))
        for start in range(0, len(table), step):
            writer.write_table(table.slice(start, step).combine_chunks())
    return file.getvalue().to_pybytes()


def sought(key: str, data: bytes) -> Sought:
    return Sought(data[:PREFIX_BYTES], len(data), checksum(data), read_orientation(data, key))


class Locator:
    """Searches for a column's images in their order. Any place with the same bytes will do, so nothing is parsed."""

    def __init__(self, shard: mmap.mmap) -> None:
        self._shard, self._searched, self._released = shard, 0, 0

    def reference(self, image: Sought) -> tuple[int, int, int, int]:
        if (offset := self.find(image)) is None:
            raise RuntimeError("An image is not in the shard that it was just written to.")
        return offset, image.length, image.xxh3, image.orientation

    def find(self, image: Sought) -> int | None:
        offset = self._searched
        if offset - self._released > _BATCH_BYTES:
            self._shard.madvise(mmap.MADV_DONTNEED)  # or the whole shard would count as this process's memory
            self._released = offset
        with memoryview(self._shard) as view:
            while (offset := self._shard.find(image.prefix, offset)) >= 0:
                if checksum(view[offset : offset + image.length]) == image.xxh3:
                    self._searched = offset + image.length
                    return offset
                offset += 1
        return None
