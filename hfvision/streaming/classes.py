"""The metainfo of a stream that keeps some of its classes, or has those of several streams in one numbering."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from hfvision.errors import choices
from hfvision.items.metainfo import IGNORE_INDEX, Metainfo, with_classes
from hfvision.targets.table import task_kind


def selected(metainfo: Metainfo, names: Iterable[str]) -> Metainfo:
    """The metainfo with only these classes, in this order."""
    if isinstance(names, str):
        raise TypeError(f"select_classes takes a list of names: select_classes([{names!r}]).")
    if isinstance(names, Mapping):
        raise TypeError(
            "select_classes takes a list of names. It does not rename classes, so it has no use for a dict."
        )
    # A set has another order in each process.
    order = {name: label for label, name in enumerate(metainfo.classes)}
    names = tuple(sorted(names, key=lambda name: order.get(name, 0)) if isinstance(names, set | frozenset) else names)
    if not metainfo.classes:
        raise ValueError("This stream has no class names to select from. For masks, build with the option `classes`.")
    for name in names:
        if name not in metainfo.classes:
            raise ValueError(f"There is no class {name!r}. {choices(str(name), metainfo.classes)}")
    if not names or max(Counter(names).values()) > 1:
        raise ValueError(f"select_classes takes one or more classes, each once, not {list(names)}.")
    kept = [metainfo.classes.index(name) for name in names]
    new_label = {old: new for new, old in enumerate(kept)}
    label_map = {label: label for label in range(len(metainfo.classes))} | (metainfo.label_map or {})
    return msgspec.structs.replace(
        metainfo,
        classes=names,
        palette=tuple(metainfo.palette[label] for label in kept),
        category_ids=tuple(metainfo.category_ids[label] for label in kept if metainfo.category_ids),
        label_map={source: new_label.get(label, metainfo.ignore_index) for source, label in label_map.items()},
    )


def united(parts: Sequence[Metainfo]) -> Metainfo:
    """Classes are matched by name, and numbered in the order in which they first appear."""
    first = parts[0]
    for number, part in enumerate(parts):
        if part.task != first.task:
            raise ValueError(f"Stream 0 is for {first.task} and stream {number} for {part.task}. Join one kind.")
        if (part.keypoint_names, part.flip_pairs) != (first.keypoint_names, first.flip_pairs):
            raise ValueError(f"Streams 0 and {number} have other keypoints, so they cannot be joined.")
        if bool(part.classes) != bool(first.classes):
            raise ValueError(f"Only one of streams 0 and {number} names its classes. Build both with `classes`.")
    if all(part == first for part in parts):
        return first
    colors: dict[str, Any] = {}
    for part in parts:
        colors |= {name: color for name, color in zip(part.classes, part.palette, strict=True) if name not in colors}
    many = task_kind(first).classifies == "pixels" and len(colors) > IGNORE_INDEX
    unknown = {fact for part in parts for fact in part.unknown}
    # Source ids and maps differ from part to part, so the whole has none.
    unknown |= {"category_ids"} if any(part.category_ids for part in parts) else set()
    return with_classes(
        first.task,
        colors,
        colors.values(),
        ignore_index=2**16 - 1 if many else max(part.ignore_index for part in parts),
        keypoint_names=first.keypoint_names,
        skeleton=first.skeleton,
        flip_pairs=first.flip_pairs,
        unknown=tuple(sorted(unknown)),
    )
