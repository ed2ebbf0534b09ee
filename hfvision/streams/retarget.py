"""Gives some images of a stream other targets, after checking that those fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from hfvision.data.item import Item, Label
from hfvision.data.metainfo import Metainfo, with_classes
from hfvision.data.targets import MaskTarget, objects_of, with_objects
from hfvision.errors import choices
from hfvision.streams.sampling import require_index
from hfvision.streams.stages.base import Part, Stage, push_down
from hfvision.streams.stages.map import Retargeted
from hfvision.targets.class_maps import fit_metainfo, with_more_ids
from hfvision.targets.registry import sample_kind, task_kind, with_target
from hfvision.tiling.merge import as_objects
from hfvision.utils import to_numpy


def retarget_stage(
    stage: Stage, metainfo: Metainfo, targets: Mapping[str, Any], classes: Sequence[str] | None
) -> tuple[Stage, Metainfo]:
    if not isinstance(targets, Mapping) or not task_kind(metainfo).gives_items:
        raise TypeError("with_targets takes a dict from the keys of a stream's images to their new targets.")
    places: dict[str, tuple[Stage, int]] = {}
    changed: dict[Stage, set[int]] = {}
    others: list[Item[Any]] = []

    def find(part: Part) -> Stage:
        indexed = part.stage
        require_index(indexed, "with_targets")
        if indexed.traits.shared_decoding:
            raise ValueError("with_targets is for whole images, so it must come before tile.")
        changed[indexed] = set()
        for block in np.flatnonzero(indexed.block_sizes).tolist():
            keys = indexed.columns(block, ["key"])["key"].to_pylist()
            for position, key in enumerate(keys, indexed.blocks.starts.item(block)):
                if key in targets:
                    places[key] = indexed, position
                    changed[indexed].add(block)
                elif not others:
                    others.append(indexed.raw_item(position, 0))
        return indexed

    push_down(stage, find)
    if unknown := [key for key in targets if key not in places]:
        raise ValueError(f"{len(unknown)} key(s) name no image of the stream, such as {unknown[0]!r}. Take them out.")
    named = _with_names(metainfo, classes, keeps_targets=bool(others))
    checked = {}
    first = None
    for key, (indexed, position) in places.items():
        item = _with_given_target(indexed.raw_item(position, 0), targets[key], named)
        checked[key] = item.target
        first = first or item
        _check_alike(item, others[0] if others else first, is_kept=bool(others))
    result = fit_metainfo(first, named) if first and not others else named
    new = push_down(stage, lambda part: Retargeted(part.stage, checked, result, frozenset(changed[part.stage])))
    return new, result


def _with_names(metainfo: Metainfo, classes: Sequence[str] | None, keeps_targets: bool) -> Metainfo:
    if classes is None or (names := tuple(classes)) == metainfo.classes:
        return metainfo
    if isinstance(classes, str) or len(set(names)) != len(names):
        raise ValueError(f"classes is a list of distinct names, in the order of their labels, not {classes!r}.")
    follows = names[: len(metainfo.classes)] == metainfo.classes
    if keeps_targets and not follows:
        raise ValueError("Some images keep their targets, so `classes` must begin with the classes of the stream.")
    palette = with_classes(metainfo.task, names, metainfo.palette if follows else ()).palette
    ids = with_more_ids(metainfo.category_ids, len(names)) if follows and metainfo.category_ids else ()
    lost = {"category_ids"} if metainfo.category_ids and not ids else set()
    unknown = tuple(sorted({*metainfo.unknown, *lost}))
    facts = {"classes": names, "palette": palette, "category_ids": ids, "label_map": None, "unknown": unknown}
    return msgspec.structs.replace(metainfo, **facts)


def _with_given_target(item: Item[Any], given: Any, metainfo: Metainfo) -> Item[Any]:
    """Give the item a target, which may also be the name of a class, a mask as an array, or a dict of predictions."""
    try:
        if isinstance(given, str) and item.target_type is Label:
            if given not in metainfo.classes:
                raise ValueError(f"There is no class {given!r}. {choices(given, metainfo.classes)}")
            given = metainfo.classes.index(given)
        elif isinstance(given, Mapping):
            given = as_objects(given, item.size)
        elif getattr(given, "ndim", 0) == 2:
            given = MaskTarget(to_numpy(given), ignore_index=metainfo.ignore_index)
        if (objects := objects_of(given)) is not None and objects.keypoints is not None and not objects.flip_pairs:
            given = with_objects(given, objects.replace(flip_pairs=metainfo.flip_pairs))
        item = with_target(item, given)
        if (kind := sample_kind(item)).classifies and (metainfo.classes or kind.classifies != "pixels"):
            labels = kind.labels(item.target)
            if len(stray := labels[(labels < 0) | (labels >= len(metainfo.classes))]):
                raise ValueError(f"The label {stray[0]} is none of the {len(metainfo.classes)} classes. Give classes=.")
    except (TypeError, ValueError) as error:
        raise type(error)(f"The target for {item.key!r}: {error}") from None
    return item


def _check_alike(item: Item[Any], other: Item[Any], is_kept: bool) -> None:
    """Refuse two items that could not share a batch."""
    mine, theirs = (", ".join((type(one).__name__, *sample_kind(one).parts(one.target))) for one in (item, other))
    if mine != theirs:
        remedy = "Give that one a new target too, or filter it out first." if is_kept else "Give them one kind."
        raise ValueError(f"With its new target {item.key!r} is {mine}, but {other.key!r} is {theirs}. {remedy}")
