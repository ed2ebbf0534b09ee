"""The manifest of a folder to which `write` or `index` adds shards, and what stays of the earlier one."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import pyarrow as pa

from hfvision.errors import DataError
from hfvision.formats.matching.splits import in_order, is_split_name
from hfvision.items.metainfo import Metainfo
from hfvision.shards.index import Index
from hfvision.shards.manifest import APPENDED, Manifest, Source, Split, built_files
from hfvision.shards.split_names import standard_name
from hfvision.targets.classes import with_more_ids
from hfvision.writing.destinations import Destination

Mode = Literal["overwrite", "append"]
Ids = tuple[int | str, ...]

_PARTS = {"rle": "masks", "keypoints": "keypoints"}


def checked_split(name: object) -> str:
    if not is_split_name(str(name)):
        raise ValueError(f"A split is named with letters, digits and _, not {name!r}.")
    return standard_name(str(name))


def manifest_to_extend(destination: Destination, mode: Mode) -> Manifest | None:
    """The manifest that rows are appended to. None in overwrite mode, or if the folder has no rows."""
    if mode != "append" or (manifest := destination.manifest()) is None:
        return None
    if missing := next((file for file in manifest.files() if not destination.holds(file)), None):
        raise DataError(f"{destination}/{missing.path} is missing or cut, so nothing is appended. Put it back.")
    return manifest


def shard_names(split: str, earlier: Manifest | None) -> Iterator[str]:
    """Names for new shards, numbered on from those that the split already has."""
    paths = built_files([earlier.splits[split]] if earlier and split in earlier.splits else [])
    first = 1 + max((int(re.findall(r"-(\d+)\.", path)[-1]) for path in paths), default=-1)
    return (f"{split}-{number:05d}" for number in itertools.count(first))


def stored_parts(index: pa.Schema) -> tuple[str, ...]:
    """In words: what the targets of a shard have beyond the least that their task needs."""
    if "objects" not in index.names:
        return ()
    fields = {field.name for field in index.field("objects").type}
    return ("objects", *(word for name, word in _PARTS.items() if name in fields))


def check_parts(destination: Destination, earlier: Manifest, new: tuple[str, ...]) -> None:
    """A batch needs its targets alike."""
    if data := destination.read(earlier.shards()[0].index):
        check_same_parts(stored_parts(Index(pa.py_buffer(data)).schema), str(destination), new, "the new rows")


def check_same_parts(parts: tuple[str, ...], name: str, others: tuple[str, ...], others_name: str) -> None:
    if parts != others:
        mine, theirs = (" and ".join(own) or "no objects" for own in (parts, others))
        raise DataError(f"There are {mine} in {name}, but {theirs} in {others_name}. Keep them in two folders.")


def appended(earlier: Manifest, new: Manifest) -> Manifest:
    """The metainfo of `new` describes the rows of both."""
    splits = dict(earlier.splits)
    for name, split in new.splits.items():
        before = splits.get(name)
        splits[name] = Split((*before.shards, *split.shards), before.category_ids) if before else split
    return msgspec.structs.replace(
        earlier,
        format_version=max(earlier.format_version, new.format_version),
        source=Source(earlier.source.name, earlier.source.options | {APPENDED: True}),
        metainfo=new.metainfo,
        splits=ordered_splits(splits, new.metainfo),
        skipped=(*earlier.skipped, *new.skipped),
    )


def ordered_splits(splits: Mapping[str, Split], metainfo: Metainfo) -> dict[str, Split]:
    """A split that has its own category ids gets one for each class that has been added since."""
    ordered = {name: splits[name] for name in in_order(splits)}
    for name, split in ordered.items():
        if split.category_ids:
            ordered[name] = Split(split.shards, with_more_ids(split.category_ids, len(metainfo.classes)))
    return ordered


def own_ids(metainfo: Metainfo, of_split: Metainfo) -> Ids | None:
    """The category ids for `Split`, of rows that came with `of_split` and are stored with `metainfo`."""
    has_same_labels = metainfo.classes[: len(of_split.classes)] == of_split.classes
    differ = of_split.category_ids != metainfo.category_ids[: len(of_split.category_ids)]
    return of_split.category_ids if has_same_labels and differ else None


def with_other_splits(earlier: Manifest | None, new: Manifest) -> Manifest:
    """`new` plus the splits that only `earlier` has, if one manifest can describe them all."""
    if earlier is None or _described(earlier) != _described(new) or not (earlier.splits.keys() - new.splits.keys()):
        return new
    return msgspec.structs.replace(
        new,
        format_version=max(earlier.format_version, new.format_version),
        source=new.source if earlier.source == new.source else Source(earlier.source.name, {APPENDED: True}),
        splits=ordered_splits(earlier.splits | new.splits, new.metainfo),
        skipped=tuple(dict.fromkeys((*earlier.skipped, *new.skipped))),
    )


def _described(manifest: Manifest) -> Sequence[object]:
    return manifest.format, manifest.image_codec, manifest.metainfo


def loss(earlier: Manifest | None, final: Manifest, destination: Destination) -> str:
    """A warning that names the splits which were replaced. Empty if there are none."""
    gone = {name: split for name, split in (earlier.splits if earlier else {}).items() if name not in final.splits}
    listed = " and ".join(f"{name} ({split.rows} rows)" for name, split in gone.items())
    return listed and (
        f"This replaced {listed} in {destination}, which had other classes, columns or settings. "
        "To add a split to a folder, give mode='append'."
    )
