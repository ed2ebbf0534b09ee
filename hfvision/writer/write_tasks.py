"""The tasks of `write`: cuts its source into shards, turns items into rows, and writes those."""

import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo, Pixels
from hfvision.data.raster import Raster
from hfvision.errors import Tally
from hfvision.formats.common.item_rows import EncodedRow, ItemRows, given_key, spool_row
from hfvision.formats.common.report import Reporter
from hfvision.render.warps import IDENTITY, Matrix
from hfvision.shards.manifest import Format, ImageCodec
from hfvision.shards.schema import row_images
from hfvision.shards.writer import BYTES_PER_ROW, Spool, unchanged_file
from hfvision.streams.stream import Stream, dataset_of
from hfvision.targets.registry import sample_kind
from hfvision.transforms.history import History, source_size
from hfvision.writer.max_size import shrink_row
from hfvision.writer.tasks import Job, NewShard, Schema, Staging, Task, TaskResult
from hfvision.writer.write_sources import SplitItems, has_warped_shards

_MOST_ROWS_MEASURED = 64
# Several shards keep several workers busy, but tiny ones are a burden to readers.
_SHARDS_FOR_WORKERS = 8
_LEAST_SHARD_BYTES = 8 * 10**6
_LEAST_SHARD_ROWS = 512


def estimate_row_sizes(count: int, measure: Callable[[int], int]) -> np.ndarray:
    """Estimate the bytes of each of `count` rows from those of a few, spread evenly. Returns (count,) float64."""
    measured = np.linspace(0, count - 1, min(count, 4 + count // 32, _MOST_ROWS_MEASURED)).round().astype(int)
    return np.interp(np.arange(count), measured, [measure(position) for position in measured.tolist()])


def shards_needed(sizes: np.ndarray, limit: int) -> int:
    return min(len(sizes), math.ceil(sizes.sum() / limit))


def cut_evenly(sizes: np.ndarray, limit: int) -> list[range]:
    """Cut rows into shards of about equal size, up to about `limit` bytes, whatever the number of workers."""
    total = sizes.sum()
    for_workers = min(_SHARDS_FOR_WORKERS, max(total // _LEAST_SHARD_BYTES, len(sizes) // _LEAST_SHARD_ROWS))
    shard_of_row = (sizes.cumsum() - sizes / 2) // (total / max(math.ceil(total / limit), for_workers))
    starts = np.flatnonzero(np.diff(shard_of_row, prepend=-1)).tolist()
    return [range(*ends) for ends in pairwise([*starts, len(sizes)])]


def _loses_its_place(item: Any) -> bool:
    """Tell whether an item's pixels have moved in a way that neither `window` nor `source_size` records."""
    if not isinstance(item, Item) or item.history is None or item.georeference or source_size(item):
        return False
    try:
        matrix = History.of(item).matrix
    except ValueError:  # as after a mosaic
        return True
    top, left = item.window[:2] if item.window else (0, 0)
    return matrix not in (IDENTITY, Matrix(1, 0, -left, 0, 1, -top))


class _Encoded(NamedTuple):
    row: EncodedRow
    is_warped: bool


@dataclass
class _WriteJob(Job):
    """Writes one split.

    Attributes:
        stored_rows: The number of rows that the split has already.
        metainfo, target_parts: What the rows have that each task's rows join.
        stored: The split that is written over. A task's `source` is then its shard there, with its first position.
    """

    source: SplitItems
    container: Format
    codec: ImageCodec
    max_size: int | None
    pixels: Pixels | None
    stored_rows: int
    metainfo: Metainfo | None
    target_parts: tuple[str, ...] | None = None
    stored: Stream | None = None

    def item_rows(self) -> ItemRows:
        return ItemRows(self.source.metainfo, self.pixels, self.metainfo, self.target_parts)

    def encode(self, rows: ItemRows, item: Any, position: int, remarks: Tally) -> _Encoded:
        row = rows.row(item, self.stored_rows + position, Reporter(tally=remarks))
        if self.max_size and "image" not in row:
            raise ValueError("max_size is for images, and these are bags. Leave it out.")
        row, codec = shrink_row(row, self.max_size, self.codec)
        encoded = rows.encode_row(row, codec)
        if not given_key(item):  # its position alone would clash with the rows of other folders
            content = row_images(encoded.row, encoded.images) or [np.asarray(encoded.row["X"]).tobytes()]
            encoded.row["key"] += f"-{xxhash.xxh32_hexdigest(content[0])}"
        return _Encoded(encoded, _loses_its_place(item))

    def _write_shard(
        self, task: Task, encoded: Iterator[_Encoded], rows: ItemRows, staging: Staging, limit: float
    ) -> NewShard:
        """Write rows until they have `limit` bytes. They wait in a file, since the features follow from all of them."""
        first = next(encoded)
        is_warped = has_warped_shards(self.source.items)
        with staging.store.scratch() as scratch, Spool(rows.column, scratch) as spool:
            for row, is_row_warped in chain([first], encoded):
                is_warped |= is_row_warped
                spool_row(spool, row)
                staging.advance(1)
                if spool.ends[-1] + len(spool) * BYTES_PER_ROW[self.container] >= limit:
                    break
            assert rows.metainfo
            features = spool.features(rows.metainfo)
            shard, summary = staging.add_shard(task.name, self.container, features, spool.rows(features))
        shard = msgspec.structs.replace(shard, arrays=tuple(sorted(spool.arrays.items())), is_warped=is_warped)
        schema = Schema(rows.metainfo, features.to_dict(), spool.frames)
        return NewShard(task.split, shard, schema, summary, self.source.has_generated_keys or not rows.has_given_keys)


class IterableJob(_WriteJob):
    """Writes all shards in one task, whose `source` is the first shard's number and the bytes of each."""

    def run(self, task: Task, staging: Staging, earlier: TaskResult | None) -> TaskResult:
        rows = self.item_rows()
        remarks = Tally()
        new_shards = []
        encoded = (self.encode(rows, item, position, remarks) for position, item in enumerate(self.source.items))
        first_number, limit = task.source
        numbers = count(first_number)
        for first in encoded:
            shard_task = Task(f"{task.split}-{next(numbers):05d}", task.split)
            new_shards.append(self._write_shard(shard_task, chain([first], encoded), rows, staging, limit))
        return TaskResult(tuple(new_shards), remarks=remarks)


class StreamJob(_WriteJob):
    """Writes one shard for each task."""

    def measure(self, position: int) -> int:
        """Return the bytes of one row. The first row settles the metainfo with which all tasks begin."""
        rows = self.item_rows()
        encoded, _ = self.encode(rows, _sample(self.source.items, position), position, Tally())
        if position == 0:
            self.metainfo = rows.metainfo
            self.target_parts = rows.parts
        return len(pickle.dumps(encoded.row, pickle.HIGHEST_PROTOCOL)) + BYTES_PER_ROW[self.container]

    def run(self, task: Task, staging: Staging, earlier: TaskResult | None) -> TaskResult:
        if self.stored is not None and self._is_unchanged(task, self.stored, staging):
            staging.advance(len(task.rows))
            return TaskResult((task.source[0],))
        rows = self.item_rows()
        remarks = Tally()
        encoded = (self.encode(rows, _sample(self.source.items, position), position, remarks) for position in task.rows)
        return TaskResult((self._write_shard(task, encoded, rows, staging, float("inf")),), remarks=remarks)

    def _is_unchanged(self, task: Task, stored: Stream, staging: Staging) -> bool:
        new, start = task.source
        if len(task.rows) != new.shard.rows or self.metainfo is None:
            return False
        rows = self.item_rows()
        old_rows = ItemRows(stored.metainfo, None)
        names = self.metainfo.classes
        renamed = [label for label, name in enumerate(stored.metainfo.classes) if (name,) != names[label : label + 1]]
        for stored_position, position in enumerate(task.rows, start):
            item = _sample(stored, stored_position)
            row = rows.row(_sample(self.source.items, position), position, Reporter())
            if not _is_same(old_rows.row(item, stored_position, Reporter()), row):
                return False
            if renamed and _has_any_label(item, renamed):
                return False
            staging.advance(0)
        return rows.metainfo == self.metainfo


def _sample(stream: Any, position: int) -> Any:
    """Return a sample of epoch 0. Unlike with `stream[position]`, a bag keeps its key."""
    return dataset_of(stream).item(position, epoch=0)


def _has_any_label(item: Any, labels: list[int]) -> bool:
    """Tell whether the item's target may hold any of the labels."""
    kind = sample_kind(item)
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
        first = np.asarray(first)
        second = np.asarray(second)
        return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    return bool(first == second) or (first != first and second != second)  # NaN is as good as NaN
