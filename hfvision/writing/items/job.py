"""The tasks of `write`: each turns its items into rows, and writes them as shards."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import msgspec
import numpy as np
import xxhash

from hfvision.errors import Tally
from hfvision.formats.records.findings import counting
from hfvision.formats.records.items import EncodedRow, ItemRows, KeyedBag, given_key, spool_row
from hfvision.items.metainfo import Metainfo, Pixels
from hfvision.items.rasters import Raster
from hfvision.shards.images import unchanged_file
from hfvision.shards.manifest import Format, ImageCodec
from hfvision.shards.schema import row_images
from hfvision.shards.shard_writer import BYTES_PER_ROW
from hfvision.shards.spool import Spool
from hfvision.streaming.stream import Stream
from hfvision.targets.table import task_kind
from hfvision.writing.items.sources import SplitItems
from hfvision.writing.shrinking import codec_for_shrunk, is_too_large, shrunk
from hfvision.writing.tasks import Job, Part, Result, Schema, Staging, Task


@dataclass
class WriteJob(Job):
    """Writes one split.

    Attributes:
        first: The number of rows that the split has already.
        metainfo, target_parts: Those of the rows that each task's rows join.
        stored: The split that is written over. A task's `source` is then its part there, with its first position.
    """

    source: SplitItems
    container: Format
    codec: ImageCodec
    max_size: int | None
    pixels: Pixels | None
    first: int
    metainfo: Metainfo | None
    target_parts: tuple[str, ...] | None = None
    stored: Stream | None = None

    def item_rows(self) -> ItemRows:
        return ItemRows(self.source.metainfo, self.pixels, self.metainfo, self.target_parts)

    def encode(self, rows: ItemRows, item: Any, position: int, remarks: Tally) -> EncodedRow:
        with counting(remarks):
            row, codec = rows.row(item, self.first + position), self.codec
        if self.max_size and "image" not in row:
            raise ValueError("max_size is for images, and these are bags. Leave it out.")
        if self.max_size and is_too_large(row, self.max_size):
            row, codec = shrunk(row, self.max_size), codec_for_shrunk(row["image"], codec)
        encoded = rows.encoded(row, codec)
        if not given_key(item):  # its position alone would clash with the rows of other folders
            content = row_images(encoded.row, encoded.images) or [np.asarray(encoded.row["X"]).tobytes()]
            encoded.row["key"] += f"-{xxhash.xxh32_hexdigest(content[0])}"
        return encoded

    def _write_shard(
        self, task: Task, encoded: Iterator[EncodedRow], rows: ItemRows, staging: Staging, limit: float
    ) -> Part:
        """Write rows until they have `limit` bytes. They wait in a file, since the features follow from all of them."""
        first = next(encoded)
        with staging.store.scratch() as scratch, Spool(rows.column, scratch) as spool:
            for row in chain([first], encoded):
                spool_row(spool, row)
                staging.advance(1)
                if spool.ends[-1] + len(spool) * BYTES_PER_ROW[self.container] >= limit:
                    break
            assert rows.metainfo
            features = spool.features(rows.metainfo)
            shard, summary = staging.add_shard(task.name, self.container, features, spool.rows(features))
        shard = msgspec.structs.replace(shard, arrays=tuple(sorted(spool.arrays.items())))
        schema = Schema(rows.metainfo, features.to_dict(), spool.frames)
        return Part(task.split, shard, schema, summary, self.source.has_generated_keys or not rows.has_given_keys)


class IterableJob(WriteJob):
    """One task writes all shards. Its `source` is the number of the first, and the bytes of each."""

    def run(self, task: Task, staging: Staging, earlier: Result | None) -> Result:
        rows, remarks, parts = self.item_rows(), Tally(), []
        encoded = (self.encode(rows, item, position, remarks) for position, item in enumerate(self.source.items))
        numbers, limit = count(task.source[0]), task.source[1]
        for first in encoded:
            shard_task = Task(f"{task.split}-{next(numbers):05d}", task.split)
            parts.append(self._write_shard(shard_task, chain([first], encoded), rows, staging, limit))
        return Result(tuple(parts), remarks=remarks)


class StreamJob(WriteJob):
    """Each task writes one shard."""

    def measure(self, position: int) -> int:
        """Return the bytes of one row. The first row settles the metainfo with which all tasks begin."""
        rows = self.item_rows()
        encoded = self.encode(rows, _sample(self.source.items, position), position, Tally())
        if position == 0:
            self.metainfo, self.target_parts = rows.metainfo, rows.parts
        return len(pickle.dumps(encoded.row, pickle.HIGHEST_PROTOCOL)) + BYTES_PER_ROW[self.container]

    def run(self, task: Task, staging: Staging, earlier: Result | None) -> Result:
        if self.stored is not None and self._is_unchanged(task, self.stored, staging):
            staging.advance(len(task.rows))
            return Result((task.source[0],))
        rows, remarks, stream = self.item_rows(), Tally(), self.source.items
        encoded = (self.encode(rows, _sample(stream, position), position, remarks) for position in task.rows)
        return Result((self._write_shard(task, encoded, rows, staging, float("inf")),), remarks=remarks)

    def _is_unchanged(self, task: Task, stored: Stream, staging: Staging) -> bool:
        part, start = task.source
        if len(task.rows) != part.shard.rows or self.metainfo is None:
            return False
        rows, stored_rows, names = self.item_rows(), ItemRows(stored.metainfo, None), self.metainfo.classes
        renamed = [label for label, name in enumerate(stored.metainfo.classes) if (name,) != names[label : label + 1]]
        for stored_position, position in enumerate(task.rows, start):
            item = _sample(stored, stored_position)
            with counting(Tally()):
                new = rows.row(_sample(self.source.items, position), position)
                if not _is_same(stored_rows.row(item, stored_position), new):
                    return False
            if renamed and (isinstance(item, KeyedBag) or _has_any(item, renamed)):
                return False
            staging.advance(0)
        return rows.metainfo == self.metainfo


def _sample(stream: Any, position: int) -> Any:
    item = stream[position]
    return KeyedBag(stream.info(position)["key"], item) if stream.metainfo.task == "bags" else item


def _has_any(item: Any, labels: list[int]) -> bool:
    kind = task_kind(item.metainfo)
    return not kind.classifies or bool(np.isin(kind.labels(item.target), labels).any())


def _is_same(first: Any, second: Any) -> bool:
    """Compare rows, or their values. Pictures are rasters, of which only masks are decoded for this."""
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(_is_same(value, second[name]) for name, value in first.items())
    if isinstance(first, Raster) and isinstance(second, Raster):
        files = unchanged_file(first), unchanged_file(second)
        if files[0] and files[1] and np.array_equal(files[0].file.checked(), files[1].file.checked()):
            return True
        return first.kind == second.kind == "labels" and np.array_equal(first.to_array(), second.to_array())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if type(first) is not type(second):
        return False
    if hasattr(first, "dtype"):
        first, second = np.asarray(first), np.asarray(second)
        return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    return bool(first == second) or (first != first and second != second)  # NaN is as good as NaN
