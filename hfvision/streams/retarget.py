"""Gives some images of a stream other targets, after checking that those fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from hfvision import ops
from hfvision.data import rotated_boxes
from hfvision.data.item import Item, Label
from hfvision.data.metainfo import Metainfo, with_classes
from hfvision.data.targets import MaskTarget, Objects, box_areas, clip_boxes, objects_of, with_objects
from hfvision.errors import choices
from hfvision.render.chain import Chain
from hfvision.render.objects import warp_objects
from hfvision.render.warps import IDENTITY, Warp
from hfvision.streams.stages.base import Part, Stage, filled_blocks, is_one_image, push_down, require_index
from hfvision.streams.stages.map import Retargeted
from hfvision.targets.class_maps import fit_metainfo, with_more_ids
from hfvision.targets.registry import geometric_kind, sample_kind, task_kind, with_target
from hfvision.tiling.merge import as_objects, check_objects
from hfvision.transforms.history import shrink_warp, source_size
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Size

FIRST_LABEL = "first_label"  # an extra of predictions whose labels do not count from 0
_OVERHANG = 0.1  # a box may reach this share of the image's side beyond it, however little of the box is inside
_NO_CHANCE = 1e-6
# The entries of a dict that are no further fields of its objects.
_PARTS = ("boxes", "labels", "scores", "area", "iscrowd", "masks", "keypoints", "visibility", "semantic")
_OF_THE_IMAGE = ("image_id", "size", "orig_size")
_PREDICTIONS_COMPARED = 20  # of an image, with its stored objects
_MATCHING_IOU = 0.5

_Place = tuple[Stage, int]
"""A stage, and the position of an image in it."""


def retarget_stage(
    stage: Stage, metainfo: Metainfo, targets: Mapping[str, Any], classes: Sequence[str] | None, first_label: int | None
) -> tuple[Stage, Metainfo]:
    """Do `Stream.with_targets`. Return the new stage and its metainfo."""
    if not isinstance(targets, Mapping) or not task_kind(metainfo).gives_items:
        raise TypeError("with_targets takes a dict from the keys of a stream's images to their new targets.")
    places: dict[str, _Place] = {}
    changed: dict[Stage, set[int]] = {}
    others: list[Item[Any]] = []  # the first image that keeps its target, if there is one

    def find(part: Part) -> Stage:
        indexed = part.stage
        require_index(indexed, "with_targets")
        if indexed.traits.shared_decoding:
            raise ValueError("with_targets is for whole images, so it must come before tile.")
        changed[indexed] = set()
        for block in filled_blocks(indexed):
            keys = indexed.columns(block, ["key"])["key"].to_pylist()
            for position, key in enumerate(keys, indexed.blocks.starts.item(block)):
                if key in targets:
                    _check_one_image(key, places.setdefault(key, (indexed, position)), (indexed, position))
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
    unsized = []
    for key, (indexed, position) in places.items():
        item = _with_given_target(indexed.raw_item(position, 0), targets[key], named, first_label)
        if (source := source_size(item)) and _lacks_size(targets[key]):
            unsized.append((item.target, source))
        checked[key] = item.target
        first = first or item
        _check_alike(item, others[0] if others else first, is_kept=bool(others))
    _check_source_pixels(unsized)
    _check_not_shares(checked)
    names_background = named.classes != metainfo.classes and "background" in "".join(named.classes[:1]).lower()
    if (
        first_label is None
        and not names_background
        and _seem_to_count_from_one(targets, checked, named.classes, places)
    ):
        raise ValueError(
            "No label is 0, and these objects seem to be from a detector of torchvision, which counts classes from 1. "
            "A stream counts them from 0. Give first_label=1, or first_label=0 if the labels are right as they are."
        )
    result = fit_metainfo(first, named) if first and not others else named
    new = push_down(stage, lambda part: Retargeted(part.stage, checked, result, frozenset(changed[part.stage])))
    return new, result


def _check_one_image(key: str, first: _Place, second: _Place) -> None:
    """Refuse a key that two positions have, unless they repeat one image."""
    if not is_one_image(first, second):
        raise ValueError(
            f"The key {key!r} names several images of the stream, and all would get its target. Call with_targets on "
            "each stream before they are joined, or give the images distinct keys."
        )


def _seem_to_count_from_one(
    given: Mapping[str, Any], checked: Mapping[str, Any], classes: Sequence[str], places: Mapping[str, _Place]
) -> bool:
    """Tell whether predictions have no label 0, and show by the stored objects or by their form that 1 is the first."""
    predicted = {
        key: found for key, found in checked.items() if isinstance(found, Objects) and found.scores is not None
    }
    labels = [found.labels for found in predicted.values() if len(found)]
    if not labels or min(map(np.min, labels)) == 0:
        return False
    if any(FIRST_LABEL in getattr(given[key], "extras", ()) for key in predicted):
        return True
    votes = 0
    for key, objects in predicted.items():
        stage, position = places[key]
        for label, stored_class in _matched_classes(objects, stage.raw_item(position, 0)):
            votes += (classes[label - 1] == stored_class) - (classes[label] == stored_class)
    if votes:
        return votes > 0
    return any(isinstance(given[key], Mapping) and is_tensor(given[key].get("labels")) for key in predicted)


def _matched_classes(predicted: Objects, item: Item[Any]) -> Iterator[tuple[int, str]]:
    """Yield the label of each of the best predictions that lies on an object of the item, with that object's class."""
    if not (stored := objects_of(item.target)) or not item.metainfo or not item.metainfo.classes:
        return
    best = predicted[predicted.extras["scores"].argsort()[-_PREDICTIONS_COMPARED:]]
    ious = to_numpy(ops.box_iou(best.boxes, stored.boxes))
    for label, row in zip(best.labels.tolist(), ious, strict=True):
        if row.max() >= _MATCHING_IOU:
            yield label, item.metainfo.classes[stored.labels[row.argmax()]]


def _with_names(metainfo: Metainfo, classes: Sequence[str] | None, keeps_targets: bool) -> Metainfo:
    """Give the metainfo the caller's classes. Colours and ids stay if the names only go on from the old ones."""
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


def _with_given_target(item: Item[Any], given: Any, metainfo: Metainfo, first_label: int | None) -> Item[Any]:
    """Give the item a target, which may also be the name of a class, a mask as an array, or a dict of predictions."""
    try:
        if isinstance(given, str) and item.target_type is Label:
            if given not in metainfo.classes:
                raise ValueError(f"There is no class {given!r}. {choices(given, metainfo.classes)}")
            given = metainfo.classes.index(given)
        elif isinstance(given, Mapping):
            given = _as_target(given, item, metainfo)
        elif getattr(given, "ndim", 0) in (2, 3):
            given = _as_target(_name_array(given, item), item, metainfo)
        if (objects := objects_of(given)) is not None:
            if first_label or FIRST_LABEL in objects.extras:
                extras = {name: value for name, value in objects.extras.stored.items() if name != FIRST_LABEL}
                objects = objects.replace(labels=objects.labels - (first_label or 0), extras=extras)
            given = with_objects(given, _checked_objects(objects, metainfo))
        if geometric_kind(given):
            given = _on_stored_canvas(given, item)
        item = with_target(item, given)
        _check_labels(item, metainfo, may_count_from_one=objects is not None and not first_label)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The target for {item.key!r}: {error}") from None
    return item


def _check_labels(item: Item[Any], metainfo: Metainfo, may_count_from_one: bool) -> None:
    kind = sample_kind(item)
    count = len(metainfo.classes)
    if not kind.classifies or (kind.classifies == "pixels" and not count):
        return
    labels = kind.labels(item.target)
    if len(stray := labels[(labels < 0) | (labels >= count)]):
        remedy = "Give classes=."
        if may_count_from_one and stray[0] == count > 0:
            remedy = (
                "Give classes=, or first_label=1 if the labels count from 1, as those of torchvision's detectors do."
            )
        raise ValueError(f"The label {stray[0]} is none of the {count} classes. {remedy}")


def _canvases(item: Item[Any]) -> list[Size]:
    """List the sizes that a target may have: the stored one, and last the one from before `max_size`."""
    return [item.size, *filter(None, [source_size(item)])]


def _wrong_size(what: str, size: tuple[int, ...], item: Item[Any]) -> ValueError:
    sizes = ", and before max_size had ".join(map(str, _canvases(item)))
    return ValueError(f"{what} {size}, but the image has {sizes}. Map predictions back with to_original.")


def _name_array(values: Any, item: Item[Any]) -> dict[str, Any]:
    """Tell a bare array of boxes from a mask or logits."""
    is_boxes = values.ndim == 2 and values.shape[1] in (4, 5) and tuple(values.shape) not in _canvases(item)
    return {"boxes" if is_boxes else "semantic": values}


def _as_target(given: Mapping[str, Any], item: Item[Any], metainfo: Metainfo) -> Objects | MaskTarget:
    """Convert a dict. Its masks tell which pixels it is in. Without any, it is in those that `to_original` gives."""
    given = {name: value for name, value in given.items() if value is not None}
    canvases = _canvases(item)
    canvas = canvases[-1]
    if "semantic" in given:
        semantic = _class_mask(to_numpy(given["semantic"]), metainfo)
        if semantic.shape not in canvases:
            raise _wrong_size("The mask has the size", semantic.shape, item)
        instances = _objects(given, semantic.shape, metainfo) if "boxes" in given else None
        return MaskTarget(semantic, ignore_index=metainfo.ignore_index, instances=instances)
    if len(given.get("masks", ())):
        size = tuple(np.shape(given["masks"][0])[-2:])
        if size not in canvases:
            raise _wrong_size("The masks have the size", size, item)
        canvas = size[0], size[1]
    return _objects(given, canvas, metainfo)


def _class_mask(values: np.ndarray, metainfo: Metainfo) -> np.ndarray:
    """Return an (H, W) mask as it is, or the best classes of (C, H, W) logits."""
    if values.ndim == 2:
        return values
    count = len(metainfo.classes)
    if values.ndim != 3 or values.dtype.kind != "f" or len(values) < 2 or count not in (0, len(values)):
        raise ValueError(
            f"A mask is (H, W) integers, or float logits for each of the {count} classes, not {values.dtype} of shape "
            f"{values.shape}."
        )
    if np.isnan(values).any():
        raise ValueError("The logits hold NaN. Check the model.")
    # to_original gives zeros for what was cropped away.
    return np.where(values.any(axis=0), values.argmax(axis=0), metainfo.ignore_index)


def _objects(given: Mapping[str, Any], canvas: Size, metainfo: Metainfo) -> Objects:
    if "boxes" not in given:
        raise ValueError(f"A dict has `boxes` and `labels`, or `semantic`. This one has {list(given)}.")
    count = len(given["boxes"])
    if "labels" not in given and count and len(metainfo.classes) != 1:
        raise ValueError('The boxes have no labels. Give {"boxes": boxes, "labels": labels}.')
    labels = to_numpy(given.get("labels", np.zeros(count)))
    if labels.dtype.kind not in "biuf" or (labels != labels.round()).any():
        raise ValueError(f"labels are whole numbers, from 0, not {labels.tolist()!r:.60}.")
    objects = as_objects({"scores": np.ones(count), **given}, canvas)
    if objects.keypoints is not None and "visibility" in given:
        objects.keypoints[..., 2] = to_numpy(given["visibility"])
    further = {
        name: np.array(to_numpy(values))
        for name, values in given.items()
        if name not in _PARTS + _OF_THE_IMAGE and _has_entries(values, count)
    }
    scores = {"scores": objects.scores} if "scores" in given else {}
    return objects.replace(iscrowd=given.get("iscrowd"), extras=further | scores)


def _has_entries(values: Any, count: int) -> bool:
    """Tell whether a value is `count` numbers or texts, as a further field of the objects is."""
    if isinstance(values, list | tuple):
        return len(values) == count > 0 and all(map(np.isscalar, values))
    return getattr(values, "shape", None) == (count,)


def _checked_objects(objects: Objects, metainfo: Metainfo) -> Objects:
    """Refuse boxes that cannot be meant. Clip the others and drop the empty ones, as for stored objects."""
    check_objects(objects)
    if objects.keypoints is not None and not objects.flip_pairs:
        objects = objects.replace(flip_pairs=metainfo.flip_pairs)
    canvas = objects.canvas_size
    boxes = rotated_boxes.upright_bounds(objects.boxes)
    inside = clip_boxes(boxes, canvas)
    is_far = (np.abs(boxes - inside) > _OVERHANG * np.tile(canvas[::-1], 2)).any(axis=1)
    is_beside = (boxes[:, :2] > canvas[::-1]).any(axis=1) | (boxes[:, 2:] < 0).any(axis=1)
    if len(stray := objects.boxes[is_beside | (is_far & (2 * box_areas(inside) < box_areas(boxes)))]):
        raise ValueError(
            f"The box {stray[0].tolist()} lies outside the image of {canvas[1]}x{canvas[0]}, wholly or for the most "
            "part. Map predictions back with to_original, or take the box out."
        )
    if (inside == boxes).all() and box_areas(objects.boxes).all():
        return objects
    clipped = warp_objects(objects, Chain(canvas, (Warp(IDENTITY, canvas),)))
    return clipped._fitted(_shown=1.0)


def _on_stored_canvas(target: Any, item: Item[Any]) -> Any:
    """Shrink a target that is in the pixels of the source, as `max_size` shrank its image."""
    canvas = target.canvas_size
    if canvas not in _canvases(item):
        raise _wrong_size("Its canvas is", canvas, item)
    kind = geometric_kind(target)
    if kind is None or canvas == item.size:
        return target
    return kind.warp(target, Chain(canvas, (shrink_warp(canvas, item.size),)))


def _lacks_size(given: Any) -> bool:
    """Tell whether a target is boxes with nothing that shows the size of their canvas."""
    if isinstance(given, Mapping):
        return given.get("masks") is None and given.get("semantic") is None
    return getattr(given, "ndim", 0) == 2 and given.shape[1] in (4, 5)


def _check_source_pixels(shrunk: Sequence[tuple[Any, Size]]) -> None:
    """Refuse boxes that were taken for pixels of the sources, if together they just fill the stored sizes.

    `shrunk` has each target on the stored canvas, with the size of its source.
    """
    reach = np.zeros(2)
    chances: dict[tuple[float, ...], float] = {}
    for target, source in shrunk:
        if not isinstance(target, Objects) or not len(target):
            continue
        scale = np.divide(target.canvas_size, source)[::-1]
        ends = rotated_boxes.upright_bounds(target.boxes)[:, 2:] / scale / target.canvas_size[::-1]
        reach = np.maximum(reach, ends.max(axis=0))
        chances |= dict.fromkeys(map(tuple, ends.tolist()), math.log(scale.prod()))
    if reach.min() > 0.75 and reach.max() < 1.02 and sum(chances.values()) < math.log(_NO_CHANCE):
        raise ValueError(
            "max_size has shrunk these images, and boxes in a dict are in the pixels of their sources. But all of "
            "these end within the stored sizes, so they seem to be in stored pixels. Map them with to_original, or "
            "give BoxTargets, whose canvas_size tells which is meant."
        )


def _check_not_shares(targets: Mapping[str, Any]) -> None:
    """Refuse boxes that all lie within the first pixel of their images."""
    found = {key: objects for key, target in targets.items() if (objects := objects_of(target))}
    if found and all(objects.boxes[:, :4].max() <= 1 < min(objects.canvas_size) for objects in found.values()):
        raise ValueError(
            f"All boxes, such as those for {next(iter(found))!r}, lie within one pixel, so they seem to run from 0 to "
            "1. Multiply them by the image's width and height."
        )


def _check_alike(item: Item[Any], other: Item[Any], is_kept: bool) -> None:
    """Refuse two items that could not share a batch."""
    mine = _describe_parts(item)
    theirs = _describe_parts(other)
    if mine != theirs:
        remedy = "Give that one a new target too, or filter it out first." if is_kept else "Give them one kind."
        raise ValueError(f"With its new target {item.key!r} is {mine}, but {other.key!r} is {theirs}. {remedy}")


def _describe_parts(item: Item[Any]) -> str:
    return ", ".join((type(item).__name__, *sample_kind(item).parts(item.target)))
