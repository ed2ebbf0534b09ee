"""Gives all batches of a stream the same fields in the same places, although only some samples may have a field."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision.data.raster import Raster
from hfvision.data.targets import objects_of
from hfvision.errors import DataError
from hfvision.streams.sources.parquet_reader import ParquetReader
from hfvision.streams.stages.base import Stage
from hfvision.streams.stages.map import Retargeted, Rows
from hfvision.targets.base import image_extras, sample_extras
from hfvision.targets.registry import task_kind
from hfvision.transforms.mix import MIXED_WITH

# The fewest and the most shards of a local source that are read, and between those about so many rows. The first batch
# must not wait for all indexes of a large one.
_SHARDS_READ = 8, 128
_ROWS_READ = 200_000


class BatchLayout(NamedTuple):
    """The fields that some of a stream's samples lack, or have in another shape.

    Attributes:
        object_fields: For each of the objects' numbers, an array of no objects with its dtype and other axes.
        lists: The extras that are a list in every batch, and never one tensor.
    """

    object_fields: Mapping[str, np.ndarray] = {}
    lists: tuple[str, ...] = ()

    @property
    def has_uneven_rows(self) -> bool:
        return bool(self.object_fields or set(self.lists) - {MIXED_WITH})


ONLY_THE_BATCH = BatchLayout()
"""The layout where nothing is known of the other samples."""


def find_layout(stage: Stage) -> BatchLayout:
    """Compare the samples of each source and of each `with_targets` that differ in their fields."""
    examples = list(_examples(stage))
    shapes = defaultdict(list)
    object_fields = defaultdict(list)
    for target, extras in examples:
        for name, value in extras.items():
            shapes[name].append(None if value is None else _shape(value))
        if (objects := objects_of(target)) is not None:
            for name, values in objects.extras.stored.items():
                if isinstance(values, np.ndarray):
                    object_fields[name].append(values)

    lists = [name for name, found in shapes.items() if len(found) < len(examples) or len(set(found)) > 1]
    if stage.traits.needs_partners:  # mixing may happen to only some samples
        lists.append(MIXED_WITH)
    numbers = {}
    for name, found in object_fields.items():
        values = max(found, key=len)  # the dtype of an empty array tells nothing
        if len(found) == len(examples) and len({array.dtype.kind for array in found}) == 1:
            continue
        if values.dtype.kind in "biuf":
            numbers[name] = values[:0]
        elif len(values):
            lists.append(name)
    return BatchLayout(numbers, tuple(lists))


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value),)
    return () if isinstance(value, Raster) else tuple(getattr(value, "shape", ()))


def _examples(stage: Stage) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Yield the target and the image's extras of a few samples, among which every variant should be."""
    if isinstance(stage, Rows):
        if task_kind(stage.source.metainfo).gives_items:
            for position in _unlike_rows(stage):
                with suppress(DataError):  # the batch that has the bad sample reports it
                    item = stage.raw_item(position, 0)
                    yield item.target, sample_extras(item)
        return
    stored = [example for parent in stage.parents for example in _examples(parent)]
    if not isinstance(stage, Retargeted) or len(stage.targets) < stage.length:
        yield from stored
    if isinstance(stage, Retargeted):
        by_names = {frozenset(getattr(target, "extras", ())): target for target in stage.targets.values()}
        for target in by_names.values():
            yield from ((target, {**extras, **image_extras(target)}) for _, extras in stored)


def _unlike_rows(rows: Rows) -> Iterator[int]:
    """Yield the positions of rows that have a field and that lack it, and of its shortest and longest list."""
    blocks = np.flatnonzero(rows.block_sizes)
    affordable = int(np.clip(_ROWS_READ * len(blocks) // max(rows.length, 1), *_SHARDS_READ))
    is_costly = rows.is_remote or isinstance(rows.source, ParquetReader)  # a row brings its whole row group
    count = min(len(blocks), 1 if is_costly else affordable)
    for block in blocks[np.linspace(0, len(blocks) - 1, count, dtype=int)].tolist():
        found = {0}
        columns = []
        with suppress(DataError):
            columns = rows.source.plain_columns(block)
        for column in columns:
            for values in column.flatten() if pa.types.is_struct(column.type) else [column]:
                if pa.types.is_list(values.type):
                    lengths = pc.list_value_length(values).fill_null(-1).to_numpy()
                    found |= {lengths.argmin(), lengths.argmax()}
                elif values.null_count:
                    is_null = values.is_null().to_numpy(zero_copy_only=False)
                    found |= {is_null.argmin(), is_null.argmax()}
        yield from (rows.blocks.starts.item(block) + int(row) for row in sorted(found))
