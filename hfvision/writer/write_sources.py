"""Opens whatever `write` is given as the items of each split."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import datasets
import msgspec

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.formats.common.splits import parse_split
from hfvision.integrations.datasets_map import dataset_items
from hfvision.shards.folders import open_folder
from hfvision.shards.schema import choose_split
from hfvision.streams.constructors import are_tiffs, stream, stream_to_store
from hfvision.streams.ray_data import is_ray_dataset, row_items
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.shard_reader import ShardReader
from hfvision.streams.stages.base import sources
from hfvision.streams.stages.map import Rows
from hfvision.streams.stream import Stream, dataset_of
from hfvision.targets.bags import Bag
from hfvision.targets.registry import ViewSet, from_user


class SplitItems(NamedTuple):
    """One split's items. `metainfo` serves those that have none. Without `is_named`, the split's name is a default."""

    items: Stream | Iterable[Any]
    metainfo: Metainfo | None
    has_generated_keys: bool = False
    is_named: bool = True


def split_items(
    source: Any,
    split: str | None,
    layout: ColumnOptions,
    metainfo: Metainfo | None,
    storage_options: dict[str, Any] | None,
) -> dict[str, SplitItems]:
    """Open a source's items by split. `split` chooses one of its splits, or names a source that has none."""
    if are_tiffs(source):
        source = stream(source, storage_options=storage_options, **vars(layout))
        layout = ColumnOptions()
    if isinstance(source, str | os.PathLike):
        names = open_folder(source, storage_options).manifest().splits if split is None else [split]
        options: dict[str, Any] = vars(layout) | {"classes": None}
        by_split: Mapping[Any, Any] = {
            name: stream(source, name, storage_options=storage_options, **options) for name in names
        }
        layout = ColumnOptions(classes=layout.classes)
    elif isinstance(source, datasets.DatasetDict) and all(rows.format["type"] != "custom" for rows in source.values()):
        by_split = {name: stream_to_store(source, name, layout) for name in (source if split is None else [split])}
        layout = ColumnOptions()
    elif isinstance(source, Mapping):
        by_split = source if split is None else {split: source[choose_split(split, list(source), "The source")]}
    elif split is None and (split := stored_split(source)) is None:
        return {"train": _items_of(source, layout, metainfo)._replace(is_named=False)}
    else:
        by_split = {split: source}
    items = {parse_split(name): _items_of(given, layout, metainfo) for name, given in by_split.items()}
    if not by_split or len(items) < len(by_split):
        raise ValueError(f"write needs one or more splits, each under one name, not {list(by_split)}.")
    return items


def stored_split(source: object) -> str | None:
    """Find the split that a stream was opened from, so that validation images are not written as `train`."""
    names = {leaf.split for leaf in sources(dataset_of(source).stage)} if isinstance(source, Stream) else set()
    return names.pop() if len(names) == 1 else None


def has_warped_shards(source: object) -> bool:
    """Tell whether a source is a stream of shards that are marked `is_warped`."""
    leaves = sources(dataset_of(source).stage) if isinstance(source, Stream) else []
    readers = (leaf.source for leaf in leaves if isinstance(leaf, Rows))
    return any(shard.is_warped for reader in readers if isinstance(reader, ShardReader) for shard in reader.shards)


def _items_of(source: Any, layout: ColumnOptions, metainfo: Metainfo | None) -> SplitItems:
    if metainfo is not None and isinstance(source, Stream | datasets.Dataset | datasets.IterableDataset):
        raise ValueError("metainfo is for an iterable of items. A stream or a dataset has its own.")
    if isinstance(source, datasets.Dataset) and source.format["type"] != "custom" and not hasattr(source, "set_epoch"):
        source = stream_to_store(source, None, layout)
        layout = ColumnOptions()
    elif isinstance(source, datasets.Dataset | datasets.IterableDataset):
        return SplitItems(*dataset_items(source, layout))
    if is_ray_dataset(source):
        source = source.iter_rows()
    if isinstance(source, Stream):
        _refuse_layout(layout)
        if layout.classes is not None and tuple(layout.classes) != source.metainfo.classes:
            raise ValueError("A stream has its own classes. Change them with its map_classes or select_classes.")
        generates_keys = all(leaf.generates_keys for leaf in sources(dataset_of(source).stage))
        return SplitItems(source, source.metainfo, generates_keys)
    if isinstance(source, Item | str | bytes | os.PathLike) or not isinstance(source, Iterable):
        raise TypeError(
            f"write takes a stream, a dataset, a shard folder or an iterable of items or dicts, "
            f"not a {type(source).__name__}."
        )
    if layout.classes is not None:
        metainfo = msgspec.structs.replace(metainfo or Metainfo(), classes=tuple(layout.classes))
    if isinstance(source, Sequence) and not (source and _is_row(source[0])):
        _refuse_layout(layout)
        return SplitItems(source, metainfo)
    return SplitItems(_items_or_rows(source, layout, metainfo), metainfo)


def _items_or_rows(source: Iterable[Any], layout: ColumnOptions, metainfo: Metainfo | None) -> Iterator[Any]:
    """Yield items, which dicts are turned into. Nothing is taken before then, since the write may still be refused."""
    rest = iter(source)
    for first in rest:
        if _is_row(first):
            classes = metainfo.classes if metainfo and metainfo.classes else layout.classes
            yield from row_items(chain([first], rest), replace(layout, classes=classes))
        else:
            _refuse_layout(layout)
            yield from chain([first], rest)


def _is_row(value: Any) -> bool:
    """Tell a dict of columns from an item, a bag and a dict of views."""
    return isinstance(value, dict) and not isinstance(from_user(value), Item | ViewSet | Bag)


def _refuse_layout(layout: ColumnOptions) -> None:
    if layout.box_format or layout.normalized_boxes or layout.columns or layout.reduce_zero_label:
        raise ValueError(
            "box_format, normalized_boxes, columns and reduce_zero_label describe a datasets dataset or dicts. "
            "Leave them out."
        )
