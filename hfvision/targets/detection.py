"""Objects with upright or rotated boxes, and maybe masks and keypoints."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from hfvision.data import rotated_boxes
from hfvision.data.extras import Extras, missing_field
from hfvision.data.item import ImageWithBoxes, ImageWithRotatedBoxes, Item
from hfvision.data.masks import CompactMask, Polygons, StoredShapes, paint, paint_bits, run_length_string, stored_shape
from hfvision.data.metainfo import Metainfo
from hfvision.data.targets import (
    MANY_OBJECTS,
    BoxTarget,
    Objects,
    RotatedBoxTarget,
    box_areas,
    check_objects,
    clip_boxes,
    widen_flat_boxes,
    xywh_to_xyxy,
    xyxy_to_xywh,
)
from hfvision.errors import warn
from hfvision.render.collage import join_objects
from hfvision.render.objects import ObjectTable, cut_objects, unwarp_objects, warp_objects
from hfvision.shards.schema import Row
from hfvision.targets.base import (
    GONE,
    KNOWN_FIELDS,
    BatchFields,
    Facts,
    PendingArray,
    ReadColumn,
    Relabeling,
    RowCounts,
    TargetKind,
    collate_extra,
    image_extras,
    stored_extras,
)
from hfvision.window import Size

_STORED_NAMES = {"labels": "category", "area": "area", "iscrowd": "iscrowd", "id": "id"}
OBJECT_FACTS = frozenset(("boxes", *_STORED_NAMES))

_SIZES = ("small", "medium", "large")
_SIZE_LIMITS = (32**2, 96**2)  # COCO's, in pixels of area


def _read_object_facts(read: ReadColumn, names: Collection[str]) -> Facts | None:
    """Read these OBJECT_FACTS for a whole shard, of the objects that `stored_boxes` keeps. None if one is missing."""
    from hfvision.render.box_kernels import clipped_boxes

    objects = read("objects")
    heights = read("height")
    widths = read("width")
    if objects is None or heights is None or widths is None:
        return None
    fields = {field.name for field in objects.type}
    if "corners" in fields or not fields >= {_STORED_NAMES.get(name, "bbox") for name in names}:
        return None
    offsets, stored = list_parts(objects.field("bbox"))
    xywh = stored.flatten().to_numpy().reshape(-1, 4)
    if "keypoints" in fields and len(xywh):
        keypoints = objects.field("keypoints").flatten().flatten().to_numpy()
        xywh = _widen_flat_boxes(xywh, keypoints.reshape(len(xywh), -1, 3))
    clipped, has_area = clipped_boxes(xywh, offsets, heights.to_numpy(), widths.to_numpy())

    facts = {name: objects.field(_STORED_NAMES[name]) for name in names if name != "boxes"}
    if "boxes" in names:
        boxes = pa.FixedSizeListArray.from_arrays(clipped.ravel(), 4)
        facts["boxes"] = pa.ListArray.from_arrays(offsets, boxes)
    return keep_objects(facts, has_area)


def _widen_flat_boxes(xywh: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    """Widen flat (N, 4) xywh boxes, as `widen_flat_boxes` does for xyxy ones."""
    corners = xywh_to_xyxy(xywh)
    widened = widen_flat_boxes(corners, keypoints)
    is_changed = (widened != corners).any(axis=1, keepdims=True)
    return np.where(is_changed, xyxy_to_xywh(widened), xywh)


def list_parts(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Split N lists into their (N + 1,) offsets from 0, and all their values."""
    offsets = lists.offsets.to_numpy()
    return offsets - offsets[0], lists.flatten()


def keep_objects(facts: Facts, kept: np.ndarray) -> Facts:
    """Keep some objects in columns that have a list for each sample. `kept` has a flag for each object of them all."""
    if kept.all():
        return facts
    before = np.concatenate(([0], kept.cumsum())).astype(np.int32)
    parts = {name: list_parts(lists) for name, lists in facts.items()}
    return {
        name: pa.ListArray.from_arrays(before[offsets], values.filter(kept))
        for name, (offsets, values) in parts.items()
    }


def relabel_column(values: pa.Array, labels: np.ndarray) -> pa.Array:
    """Replace each label v by `labels[v]`, in a stored column of labels, of lists of them, or of objects."""
    if pa.types.is_struct(values.type):
        fields = {field.name: values.field(field.name) for field in values.type}
        fields["category"] = relabel_column(fields["category"], labels)
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    if pa.types.is_list(values.type):
        offsets, flat = list_parts(values)
        return pa.ListArray.from_arrays(offsets, relabel_column(flat, labels))
    return pa.array(labels).take(values)


class Detection(TargetKind):
    item_class: type[Any] = ImageWithBoxes
    column = "objects"
    classifies = "objects"
    warp = staticmethod(warp_objects)
    cut = staticmethod(cut_objects)
    unwarp = staticmethod(unwarp_objects)
    join = staticmethod(join_objects)  # type: ignore[assignment]

    def read_target(self, row: Row, metainfo: Metainfo) -> Objects:
        return stored_boxes(row, metainfo, stored_extras(row, metainfo))

    def columns(self, item: Item[Any]) -> Row:
        return {"objects": objects_column(item.target)}

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        objects = row["objects"]
        labels = np.asarray(objects["category"]).tolist()
        crowds = int(np.count_nonzero(objects["iscrowd"]))
        totals = {"objects": len(labels), "crowds": crowds, "without_objects": int(not labels)}
        sizes = np.bincount(np.digitize(objects["area"], _SIZE_LIMITS), minlength=len(_SIZES)).tolist()
        totals |= {f"object_sizes.{name}": count for name, count in zip(_SIZES, sizes, strict=True)}
        return RowCounts(set(labels), totals, {"objects": Counter(labels)})

    def facts(self, read: ReadColumn, names: Collection[str], metainfo: Metainfo) -> Facts | None:
        object_names = OBJECT_FACTS.intersection(names) if read("objects") is not None else frozenset()
        image_facts = super().facts(read, set(names) - object_names, metainfo)
        if image_facts is None or not object_names:
            return image_facts
        object_facts = _read_object_facts(read, object_names)
        return None if object_facts is None else image_facts | object_facts

    def labels(self, target: Objects) -> np.ndarray:
        return target.labels

    def relabel(self, target: Objects, relabeling: Relabeling) -> Objects:
        labels = relabeling.labels[target.labels]
        masks = None if "masks" in relabeling.without else target.shapes
        return target.replace(labels=labels, masks=masks)[labels != GONE]

    def info(self, item: Item[Any]) -> dict[str, Any]:
        return super().info(item) | object_info(item.target, item.metainfo)

    def drawn(self, target: Objects, with_masks: bool = True) -> dict[str, Any]:
        masks = {"masks": target.masks} if with_masks and target.shapes is not None else {}
        return target.object_fields() | masks

    def parts(self, target: Objects) -> tuple[str, ...]:
        shapes = ("boxes",) if target.shapes is None else ("boxes", "masks")
        return shapes if target.keypoints is None else (*shapes, f"{target.keypoints.shape[1]} keypoints")

    def batch_fields(self, items: Sequence[Item[Any]], canvas: Size) -> BatchFields:
        check_objects([item.target for item in items], [item.key for item in items])
        return object_batch_fields([item.target for item in items], canvas)


class RotatedDetection(Detection):
    item_class = ImageWithRotatedBoxes

    def read_target(self, row: Row, metainfo: Metainfo) -> Objects:
        boxes = rotated_boxes.from_corners(np.reshape(row["objects"]["corners"], (-1, 4, 2)))
        boxes, shares = rotated_boxes.clip_rotated(boxes, (row["height"], row["width"]))
        target = RotatedBoxTarget._of_row(boxes, **_object_arguments(row, metainfo, stored_extras(row, metainfo)))
        return target[(shares > 0) & (target.boxes[:, 2:4] - target.boxes[:, :2] > 1e-3).all(axis=1)]


def stored_boxes(row: Row, metainfo: Metainfo, extras: dict[str, Any]) -> BoxTarget:
    """Read a row's boxes, clipped to the canvas. Objects whose box then has no area are left out."""
    arguments = _object_arguments(row, metainfo, extras)
    boxes = widen_flat_boxes(xywh_to_xyxy(row["objects"]["bbox"]), arguments.get("keypoints"))
    boxes = clip_boxes(boxes, (row["height"], row["width"])).astype(np.float32)
    target = BoxTarget._of_row(boxes, **arguments)
    has_area = box_areas(boxes) > 0
    return target if has_area.all() else target[has_area]


def unclipped_objects(row: Row, metainfo: Metainfo, read: Objects) -> Objects:
    """Return all objects of a row as they were annotated, in place of the clipped ones that have been `read`.

    Rotated ones have their own four corners as the (N, 8) extra `corners`.
    """
    arguments = _object_arguments(row, metainfo, image_extras(read))
    if isinstance(read, BoxTarget):
        boxes = widen_flat_boxes(xywh_to_xyxy(row["objects"]["bbox"]), arguments.get("keypoints"))
        return BoxTarget._of_row(boxes, **arguments)
    corners = np.array(row["objects"]["corners"], np.float64).reshape(-1, 8)
    extras = arguments.pop("extras")
    extras = Extras(extras.stored | {"corners": corners}, extras.plain | {"corners"})
    return RotatedBoxTarget._of_row(rotated_boxes.from_corners(corners.reshape(-1, 4, 2)), extras=extras, **arguments)


def flat_objects(stored: dict[str, np.ndarray], counts: Sequence[int], sizes: Sequence[Size]) -> ObjectTable:
    """Do `stored_boxes` for several rows at once. `stored` has each field of all their objects, and is used up."""
    from hfvision.render.box_kernels import clipped_boxes

    offsets = np.array(list(accumulate(counts, initial=0)), np.int64)
    sides = np.array(sizes, np.int64)
    fields = {name: values for name, values in stored.items() if name not in KNOWN_FIELDS}
    xywh = stored["bbox"]
    if "keypoints" in stored:
        points = stored["keypoints"]
        fields["keypoints"] = points.astype(np.float32).reshape(len(points), points.shape[1] // 3, 3)
        xywh = _widen_flat_boxes(xywh, fields["keypoints"])
    fields["boxes"], has_area = clipped_boxes(xywh.astype(np.float64), offsets, sides[:, 0], sides[:, 1])
    fields["labels"] = stored["category"].astype(np.int64)
    fields["area"] = stored["area"].astype(np.float32)
    fields["iscrowd"] = stored["iscrowd"].astype(np.int64)
    return ObjectTable(fields, offsets, sides, has_area)


def _object_arguments(row: Row, metainfo: Metainfo, extras: dict[str, Any]) -> dict[str, Any]:
    """Return all of a target's arguments but its boxes. Further fields are copied, as the index is read-only."""
    objects = row["objects"]
    fields = {
        name: _field_array(values)
        for name, values in objects.items()
        # A row without objects has every field of its shard, which must not hide an extra of the image.
        if name not in KNOWN_FIELDS and values is not None and (len(values) or name not in extras)
    }
    arguments = {
        "labels": objects["category"],
        "canvas_size": (row["height"], row["width"]),
        "area": objects["area"],
        "iscrowd": objects["iscrowd"],
        "extras": Extras(extras | fields, plain=frozenset(fields)),
    }
    if "polygons" in objects:
        stored = objects["polygons"], objects["rle"]
        arguments["masks"] = (
            StoredShapes(*stored) if len(stored[1]) > MANY_OBJECTS else list(map(stored_shape, *stored))
        )
    if "keypoints" in objects:
        arguments["keypoints"] = np.reshape(objects["keypoints"], (-1, len(metainfo.keypoint_names), 3))
        arguments["flip_pairs"] = metainfo.flip_pairs
    return arguments


def _field_array(values: Any) -> np.ndarray:
    """Copy a stored field of the objects. Lists of unequal length become an (N,) array of lists."""
    try:
        return np.array(values, None if len(values) or isinstance(values, np.ndarray) else str)
    except ValueError:
        return np.fromiter(values, object, len(values))


def objects_column(target: Objects) -> dict[str, list[Any]]:
    """Convert the objects to a row's `objects` column, which has a list for each field."""
    target._refuse_doubt()
    fields = target.object_fields()
    boxes = fields.pop("boxes").astype(np.float64)
    fields["category"] = fields.pop("labels")
    if isinstance(target, RotatedBoxTarget):
        fields["corners"] = rotated_boxes.to_corners(boxes).reshape(-1, 8)
        boxes = rotated_boxes.upright_bounds(boxes)
    fields["bbox"] = xyxy_to_xywh(boxes)
    if target.keypoints is not None:
        fields["keypoints"] = target.keypoints.reshape(len(target), 3 * target.keypoints.shape[1])
    objects = {name: values.tolist() for name, values in fields.items()}
    if target.shapes is not None:
        masks = [_encode_mask(shape, target.canvas_size) for shape in target.shapes]
        objects |= {"polygons": [rings for rings, _ in masks], "rle": [counts for _, counts in masks]}
    return objects


def _encode_mask(shape: CompactMask, canvas: Size) -> tuple[list[list[float]], str]:
    if isinstance(shape, Polygons):
        return [ring.ravel().tolist() for ring in shape.rings], ""
    return [], run_length_string(shape, canvas)


def object_info(objects: Objects, metainfo: Metainfo | None) -> dict[str, Any]:
    classes = metainfo.classes if metainfo else ()
    return objects.object_fields() | {"classes": [classes[label] for label in objects.labels]}


def _on_canvas(target: Objects) -> Objects:
    """Clip boxes that no row or warp has clipped yet, and leave out those that lie outside the image."""
    is_upright = isinstance(target, BoxTarget)
    bounds = rotated_boxes.upright_bounds(target.boxes)
    inside = clip_boxes(bounds, target.canvas_size)
    if (inside == bounds).all():
        return target
    is_outside = (inside != bounds).any(axis=1) & (box_areas(inside) == 0)
    if is_upright:
        target = target._fitted(boxes=inside)
    if not is_outside.any():
        return target
    warn("A box that you made lies outside its image, so batches leave it out. Check that it is in the image's pixels.")
    return target[~is_outside]


def object_batch_fields(targets: Sequence[Objects], canvas: Size) -> BatchFields:
    """Join the objects of a batch. Text goes to the extras as a list, and numbers that an image lacks are filled."""
    targets = [target if target._is_stored else _on_canvas(target) for target in targets]
    fields = BatchFields(counts=[len(target) for target in targets])
    samples = [target.object_fields() for target in targets]
    for name in dict.fromkeys(name for sample in samples for name in sample):
        given = [sample.get(name) for sample in samples]
        present = [values for values in given if values is not None]
        typed = [values for values in present if len(values)] or present  # the dtype of an empty array tells nothing
        if any(values.dtype.kind not in "biuf" for values in typed):
            fields.extras[name] = collate_extra(given, canvas, may_stack=False)
            continue
        parts = [
            values if values is not None and len(values) else missing_field(typed[0], count)
            for values, count in zip(given, fields.counts, strict=True)
        ]
        fields.objects[name] = np.concatenate(parts)

    def paint_masks(paint_planes: Callable[..., None], out: np.ndarray) -> None:
        out[...] = 0
        for target, planes in zip(targets, np.split(out, np.cumsum(fields.counts[:-1], dtype=int)), strict=True):
            paint_planes(target.shapes or (), target.canvas_size, planes)

    if targets[0].shapes is not None:
        count = sum(fields.counts)
        height, width = canvas
        dtype = np.dtype(np.uint8)
        as_bits = PendingArray((count, height, -(-width // 8)), dtype, partial(paint_masks, paint_bits))
        fields.objects["masks"] = PendingArray((count, height, width), dtype, partial(paint_masks, paint), as_bits)
    return fields
