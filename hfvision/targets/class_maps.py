"""Metainfo whose classes are chosen, renamed, or joined with others in one numbering."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, combinations
from typing import Any

import msgspec

from hfvision.data.extras import role_of
from hfvision.data.item import Item
from hfvision.data.metainfo import IGNORE_INDEX, Metainfo, with_classes
from hfvision.data.targets import objects_of
from hfvision.errors import choices
from hfvision.targets.base import GONE, Relabeling
from hfvision.targets.registry import KINDS, sample_kind, task_kind

# The other names that well-known datasets have for COCO's classes, without spaces or a plural.
_SYNONYMS = {
    "aeroplane": "airplane",
    "plane": "airplane",
    "motorbike": "motorcycle",
    "bike": "bicycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "television": "tv",
    "mobilephone": "cellphone",
    "doughnut": "donut",
    "automobile": "car",
    "people": "person",
    "pedestrian": "person",
    "human": "person",
    "hairdryer": "hairdrier",
    "lorry": "truck",
}


def look_alike_classes(lists: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """Find names of different lists that differ only in spelling, or are known synonyms, unless one list has both."""
    spellings: dict[str, dict[str, None]] = {}
    for name in chain.from_iterable(lists):
        plain = re.sub(r"[\s_-]+", "", name.casefold()).removesuffix("s")
        spellings.setdefault(_SYNONYMS.get(plain, plain), {})[name] = None
    pairs = (pair for names in spellings.values() for pair in combinations(names, 2))
    return [pair for pair in pairs if not any(set(pair) <= set(names) for names in lists)]


def keep_classes(metainfo: Metainfo, names: Iterable[str]) -> Metainfo:
    """Return the metainfo with only these classes, in this order."""
    if isinstance(names, str):
        raise TypeError(f"select_classes takes a list of names: select_classes([{names!r}]).")
    if isinstance(names, Mapping):
        raise TypeError("select_classes takes a list of names. It does not rename classes: give a dict to map_classes.")
    # A set's order differs between processes, so it cannot decide the labels.
    order = {name: label for label, name in enumerate(metainfo.classes)}
    names = tuple(sorted(names, key=lambda name: order.get(name, 0)) if isinstance(names, set | frozenset) else names)
    if not metainfo.classes:
        raise ValueError("This stream has no class names to select from. For masks, build with the option `classes`.")
    for name in names:
        if not isinstance(name, str) or name not in order:
            raise ValueError(f"There is no class {name!r}. {choices(str(name), metainfo.classes)}")
    if not names or max(Counter(names).values()) > 1:
        raise ValueError(f"select_classes takes one or more classes, each once, not {list(names)}.")
    return _renumber_classes(metainfo, names, {})


def rename_classes(metainfo: Metainfo, renamed: Mapping[str, str | None]) -> Metainfo:
    """Return the metainfo in which each class has its new name, or is gone. Classes of one name are merged."""
    if not isinstance(renamed, Mapping):
        raise TypeError("map_classes takes a dict from old names to new ones, with None for a class to leave out.")
    known = set(metainfo.classes)
    for old, new in renamed.items():
        if old not in known:
            raise ValueError(f"There is no class {old!r}. {choices(str(old), metainfo.classes)}")
        if new is not None and not (isinstance(new, str) and new):
            raise TypeError(f"The new name of {old!r} is text, or None to leave it out, not {new!r}.")
    names = dict.fromkeys(name for old in metainfo.classes if (name := renamed.get(old, old)))
    if not names:
        raise ValueError("map_classes leaves no class. Keep one or more.")
    return _renumber_classes(metainfo, tuple(names), renamed)


def _renumber_classes(metainfo: Metainfo, names: tuple[str, ...], renamed: Mapping[str, str | None]) -> Metainfo:
    """Give the metainfo new classes. Each has the colour and id of its namesake, or of the first renamed to it."""
    labels = Relabeling(metainfo, Metainfo(classes=names), renamed=renamed).labels.tolist()
    new_label = {old: new for old, new in enumerate(labels) if new != GONE}
    by_priority = sorted(new_label, key=lambda old: (metainfo.classes[old] == names[new_label[old]], -old))
    old_label = {new_label[old]: old for old in by_priority}  # the last one wins
    kept = [old_label[new] for new in sorted(old_label)]
    # A thing that is merged with stuff becomes stuff, since its objects no longer cover the class.
    stuff = {renamed.get(old, old) for old in set(metainfo.classes).difference(metainfo.things)}
    things = {renamed.get(old, old) for old in metainfo.things} - stuff
    label_map = {label: label for label in range(len(metainfo.classes))} | (metainfo.label_map or {})
    return msgspec.structs.replace(
        metainfo,
        classes=names,
        palette=tuple(metainfo.palette[label] for label in kept),
        things=tuple(name for name in names if name in things),
        frequencies=tuple(
            (group, tuple(new for old in olds if (new := renamed.get(old, old))))
            for group, olds in metainfo.frequencies
        ),
        category_ids=tuple(metainfo.category_ids[label] for label in kept if metainfo.category_ids),
        label_map={source: new_label.get(label, metainfo.ignore_index) for source, label in label_map.items()},
    )


def extend_metainfo(old: Metainfo, new: Metainfo) -> Metainfo:
    """Return the metainfo for new rows that join stored ones: the old classes keep their labels, and new ones follow.

    Raises ValueError if one metainfo cannot describe both.
    """
    if old.task != new.task:
        raise ValueError(f"they are for {old.task} and for {new.task}")
    if (len(old.keypoint_names), old.flip_pairs) != (len(new.keypoint_names), new.flip_pairs):
        raise ValueError("they have other keypoints")
    if old.pixels != new.pixels:
        raise ValueError(f"they have pixels={old.pixels!r} and pixels={new.pixels!r}")
    if dict(old.rasters) != dict(new.rasters):
        raise ValueError(f"they have the rasters {dict(old.rasters)} and {dict(new.rasters)}")
    classifies = task_kind(old).classifies
    known = set(old.classes)
    added = [label for label, name in enumerate(new.classes) if name not in known]
    if classifies == "pixels" and bool(old.classes) != bool(new.classes):
        raise ValueError("only one of them names its classes")
    if classifies == "pixels" and not old.classes and old.ignore_index != new.ignore_index:
        raise ValueError(f"they have the ignore indexes {old.ignore_index} and {new.ignore_index}")
    if classifies == "pixels" and len(known) + len(added) > old.ignore_index:
        raise ValueError(f"they have more classes than the {old.ignore_index} that the stored masks can hold")
    if not added:
        return old
    follows = new.classes[: len(old.classes)] == old.classes
    if are_numbers(old.classes) != are_numbers(new.classes) and not follows:
        raise ValueError("one names its classes, and the other only numbers them, which classes= would mend")
    ids = (*old.category_ids, *(new.category_ids[label] for label in added if new.category_ids))
    classes = (*old.classes, *(new.classes[label] for label in added))
    if len(set(ids)) != len(classes) and old.category_ids:
        ids = with_more_ids(old.category_ids, len(classes))
    has_ids = len(set(ids)) == len(classes)
    lost = {"category_ids"} if ids and not has_ids else set()
    palette = (*old.palette, *(new.palette[label] for label in added if label < len(new.palette)))
    return msgspec.structs.replace(
        old,
        classes=classes,
        palette=with_classes(old.task, classes, palette).palette,
        category_ids=ids if has_ids else (),
        things=tuple(dict.fromkeys((*old.things, *new.things))),
        unknown=tuple(sorted({*old.unknown, *lost})),
    )


def with_more_ids(ids: tuple[int | str, ...], count: int) -> tuple[int | str, ...]:
    """Extend the category ids to `count`, with the numbers that follow the highest one."""
    highest = max((category for category in ids if isinstance(category, int)), default=0)
    return (*ids, *range(highest + 1, highest + 1 + count - len(ids)))


def fit_metainfo(item: Item[Any], metainfo: Metainfo | None) -> Metainfo:
    """Return `metainfo` with the task, the ignore index, the keypoints and the rasters that this item has."""
    kind = sample_kind(item, "There is no row for")
    objects = objects_of(item.target)
    changes: dict[str, Any] = {"task": next(task for task, other in KINDS.items() if other is kind)}
    if metainfo is not None and KINDS.get(metainfo.task) is kind:
        changes["task"] = metainfo.task
    metainfo = metainfo or Metainfo()
    changes["ignore_index"] = getattr(item.target, "ignore_index", metainfo.ignore_index)
    roles = dict(item.metainfo.rasters if item.metainfo else ())
    changes["rasters"] = tuple(
        (name, roles.get(name) or role_of(raster)) for name, raster in sorted(item._rasters.items())
    )
    changes["palette"] = with_classes("", metainfo.classes, metainfo.palette).palette
    count = 0 if objects is None or objects.keypoints is None else objects.keypoints.shape[1]
    if count != len(metainfo.keypoint_names):
        changes |= {"keypoint_names": tuple(map(str, range(count))), "skeleton": (), "flip_pairs": ()}
    if count and objects is not None and objects.flip_pairs:
        changes["flip_pairs"] = objects.flip_pairs
    if "flip_pairs" in changes:
        unstated = {"flip_pairs"} if count > 1 and not changes["flip_pairs"] else set()
        changes["unknown"] = tuple(sorted(set(metainfo.unknown) - {"flip_pairs"} | unstated))
    return msgspec.structs.replace(metainfo, **changes)


def unite_metainfos(parts: Sequence[Metainfo]) -> Metainfo:
    """Join the metainfos of streams. Classes are matched by name, and numbered in order of first appearance."""
    first = parts[0]
    for number, part in enumerate(parts):
        if part.task != first.task:
            raise ValueError(f"Stream 0 is for {first.task} and stream {number} for {part.task}. Join one kind.")
        if (part.keypoint_names, part.flip_pairs) != (first.keypoint_names, first.flip_pairs):
            raise ValueError(f"Streams 0 and {number} have other keypoints, so they cannot be joined.")
        if dict(part.rasters) != dict(first.rasters):
            raise ValueError(f"Streams 0 and {number} have other further rasters, so they cannot be joined.")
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
        pixels="native" if any(part.pixels == "native" for part in parts) else "rgb",
        rasters=first.rasters,
        things=tuple(dict.fromkeys(name for part in parts for name in part.things)),
    )


def numbered_classes(metainfo: Metainfo) -> set[str]:
    """Return the classes whose names only stand in for a number. "" stands for all the values of unnamed masks."""
    if not metainfo.classes:
        return {""} if task_kind(metainfo).classifies == "pixels" else set()
    classes = enumerate(metainfo.classes)
    return {name for label, name in classes if name == str(label) or re.fullmatch(r"class_\d+", name)}


def are_numbers(classes: tuple[str, ...]) -> bool:
    """Return whether each class is named by its label, as classes without names are."""
    return all(name == str(label) for label, name in enumerate(classes))
