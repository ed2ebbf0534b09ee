"""Changes the classes of a stream: keeps some of them, or brings those of several streams into one numbering."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from hfvision.errors import choices
from hfvision.items.index_maps import RenumberedMap
from hfvision.items.item import Item
from hfvision.items.labels import Label
from hfvision.items.metainfo import IGNORE_INDEX, Metainfo, with_classes
from hfvision.items.objects import Objects, objects_of
from hfvision.items.semantic import MaskTarget

GONE = -1


def selected(metainfo: Metainfo, names: Iterable[str]) -> Metainfo:
    """The metainfo with only these classes, in this order."""
    if isinstance(names, str):
        raise TypeError(f"select_classes takes a list of names: select_classes([{names!r}]).")
    names = tuple(names)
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
    many = first.task == "segmentation" and len(colors) > IGNORE_INDEX
    # Source ids and maps differ from part to part, so the whole has none.
    return with_classes(
        first.task,
        colors,
        colors.values(),
        ignore_index=2**16 - 1 if many else max(part.ignore_index for part in parts),
        keypoint_names=first.keypoint_names,
        skeleton=first.skeleton,
        flip_pairs=first.flip_pairs,
    )


def optional_parts(item: Item[Any]) -> set[str]:
    """What only some streams of a task have, and all items of a batch must."""
    objects = objects_of(item.target)
    if objects is None:
        return set()
    return {"instances"} if objects is not item.target else set() if objects.shapes is None else {"masks"}


class Relabeling:
    """Turns items with the classes of `old` into items with those of `new`, going by their names.

    `labels[i]` is the new label of old class i, or GONE. `without` names the parts of the targets to leave out.
    """

    def __init__(self, old: Metainfo, new: Metainfo, without: Collection[str] = ()) -> None:
        self._old, self._new, self._without = old, new, without
        label_of = {name: label for label, name in enumerate(new.classes)}
        self.labels = np.array([label_of.get(name, GONE) for name in old.classes], np.int64)

    def __call__(self, item: Item[Any]) -> Item[Any]:
        if item.metainfo and item.metainfo.classes != self._old.classes:
            return item  # as it is before a transform that gives it these classes
        target = item.target
        if isinstance(target, Objects):
            target = self._objects(target)
        elif isinstance(target, MaskTarget) and self._old.classes:
            target = self._masks(target)
        elif isinstance(target, Label):
            target = target.replace(label=self.labels[target.label])
        return item.replace(target=target, metainfo=self._new)

    def _objects(self, target: Objects) -> Objects:
        labels = self.labels[target.labels]
        return target.replace(labels=labels, masks=None if "masks" in self._without else target.shapes)[labels != GONE]

    def _masks(self, target: MaskTarget) -> MaskTarget:
        ignore, polygons = self._new.ignore_index, target.polygons
        gone = set(self._old.classes) - set(self._new.classes)
        return target.replace(
            semantic=RenumberedMap(target.lazy_semantic, self._pixel_table, ignore),
            ignore_index=ignore,
            instances=None
            if target.instances is None or "instances" in self._without
            else self._objects(target.instances),
            polygons=polygons and [polygon for polygon in polygons if polygon.label.removesuffix("group") not in gone],
        )

    @cached_property
    def _pixel_table(self) -> np.ndarray:
        ignore = self._new.ignore_index
        table = np.full(2**16, ignore, np.min_scalar_type(ignore))
        table[: len(self.labels)] = np.where(self.labels == GONE, ignore, self.labels)
        return table
