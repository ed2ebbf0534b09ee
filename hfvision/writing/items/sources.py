"""What `write` takes, as the items of each split."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import datasets
import msgspec

from hfvision.formats.matching.splits import checked_split
from hfvision.integrations.datasets_map import dataset_items
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.shards.folders import open_folder
from hfvision.shards.split_names import choose_split
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.streaming.opening import are_tiffs, stream
from hfvision.streaming.stream import Stream, epochs_of


class SplitItems(NamedTuple):
    """`metainfo` is for the items that have none of their own. Without `is_named`, the split's name is a default."""

    items: Stream | Iterable[Any]
    metainfo: Metainfo | None
    has_generated_keys: bool = False
    is_named: bool = True


def split_items(
    source: Any, split: str | None, layout: Layout, metainfo: Metainfo | None, storage_options: dict[str, Any] | None
) -> dict[str, SplitItems]:
    """Of a source that has splits, `split` chooses one. For any other it is the name."""
    if are_tiffs(source):
        source, layout = stream(source, storage_options=storage_options, **vars(layout)), Layout()
    if isinstance(source, str | os.PathLike):
        names = open_folder(source, storage_options).manifest().splits if split is None else [split]
        parts: Mapping[Any, Any] = {
            name: stream(source, name, storage_options=storage_options, **vars(layout)) for name in names
        }
        layout = Layout()
    elif isinstance(source, datasets.DatasetDict) and all(own.format["type"] != "custom" for own in source.values()):
        parts = {name: stream(source, name, **vars(layout)) for name in (source if split is None else [split])}
        layout = Layout()
    elif isinstance(source, Mapping):
        parts = source if split is None else {split: source[choose_split(split, list(source), "The source")]}
    elif split is None and (split := stored_split(source)) is None:
        return {"train": _items_of(source, layout, metainfo)._replace(is_named=False)}
    else:
        parts = {split: source}
    items = {checked_split(name): _items_of(part, layout, metainfo) for name, part in parts.items()}
    if not parts or len(items) < len(parts):
        raise ValueError(f"write needs one or more splits, each under one name, not {list(parts)}.")
    return items


def stored_split(source: object) -> str | None:
    """Find the split that a stream was opened from, so that validation images are not written as `train`."""
    names = epochs_of(source).stage.split_names() if isinstance(source, Stream) else set()
    return names.pop() if len(names) == 1 else None


def _items_of(source: Any, layout: Layout, metainfo: Metainfo | None) -> SplitItems:
    if isinstance(source, datasets.Dataset) and source.format["type"] != "custom":
        source, layout = stream(source, **vars(layout)), Layout()
    elif isinstance(source, datasets.Dataset | datasets.IterableDataset):
        _refuse_metainfo(metainfo)
        return SplitItems(*dataset_items(source, layout))
    if layout.box_format or layout.normalized_boxes or layout.columns:
        raise ValueError("box_format, normalized_boxes and columns describe a datasets dataset. Leave them out.")
    if isinstance(source, Stream):
        _refuse_metainfo(metainfo)
        if layout.classes is not None:
            raise ValueError("A stream has its own classes. Change them with its map_classes or select_classes.")
        return SplitItems(source, source.metainfo, epochs_of(source).stage.has_generated_keys)
    if isinstance(source, Item | str | bytes | os.PathLike) or not isinstance(source, Iterable):
        raise TypeError(
            f"write takes a stream, a dataset, a shard folder or an iterable of items, not a {type(source).__name__}."
        )
    if layout.classes is not None:
        metainfo = msgspec.structs.replace(metainfo or Metainfo(), classes=tuple(layout.classes))
    return SplitItems(source, metainfo)


def _refuse_metainfo(metainfo: Metainfo | None) -> None:
    if metainfo is not None:
        raise ValueError("metainfo is for an iterable of items. A stream or a dataset has its own.")
