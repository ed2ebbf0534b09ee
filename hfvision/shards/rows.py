"""From a stored row to an item of the class that the dataset's task calls for."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from hfvision.codecs.encoded import Encoded
from hfvision.errors import DataError
from hfvision.items import rotated
from hfvision.items.index_maps import EncodedMap, IndexMap
from hfvision.items.item import (
    Clip,
    ImageWithBoxes,
    ImageWithCaptions,
    ImageWithLabel,
    ImageWithMasks,
    ImageWithRotatedBoxes,
    Item,
)
from hfvision.items.labels import Label
from hfvision.items.masks import stored_shape
from hfvision.items.metainfo import IGNORE_INDEX, Metainfo, Task
from hfvision.items.objects import BoxTarget, RotatedBoxTarget, box_areas, clip_boxes
from hfvision.items.pictures import EncodedPicture, Frames, Picture
from hfvision.items.semantic import MaskTarget
from hfvision.shards.schema import Row

KNOWN_COLUMNS = frozenset(("key", "image", "height", "width", "image_id", "objects", "semantic", "polygons"))
KNOWN_FIELDS = frozenset(("bbox", "category", "area", "iscrowd", "polygons", "rle", "keypoints", "corners"))
# What new pixels get: no instance, and the colour of what is unlabelled.
_FILLS = {"instance": 0, "color": 0}

_Sized = TypeVar("_Sized", Encoded, Picture, IndexMap)


def to_item(row: Row, metainfo: Metainfo) -> Item[Any]:
    """`row` holds its lists of numbers as arrays, and its images as `Encoded` or else as pictures and index maps."""
    item_class, make_target, _ = TASKS[metainfo.task]
    picture: Picture
    if item_class is Clip:
        picture = Frames([_picture(frame, row) for frame in row["frames"]])
    else:
        picture = _picture(row["image"], row)
    return item_class(
        picture, make_target(row, metainfo), key=row["key"], image_id=row.get("image_id"), metainfo=metainfo
    )


def map_fill(column: str, metainfo: Metainfo) -> int:
    """What the pixels that a transform adds get in a column of masks."""
    return metainfo.ignore_index if column == "semantic" else _FILLS.get(column, IGNORE_INDEX)


def _picture(image: Encoded | Picture, row: Row) -> Picture:
    return EncodedPicture(_fitting(image, row)) if isinstance(image, Encoded) else _fitting(image, row)


def _index_map(column: str, row: Row, metainfo: Metainfo) -> IndexMap:
    mask = _fitting(row[column], row)
    return EncodedMap(mask, map_fill(column, metainfo)) if isinstance(mask, Encoded) else mask


def _fitting(image: _Sized, row: Row) -> _Sized:
    if image.size != (row["height"], row["width"]):
        name = image.name if isinstance(image, Encoded) else f"An image of {row['key']!r}"
        raise DataError(
            f"{name} is {image.size[1]}x{image.size[0]}, but its row says {row['width']}x{row['height']}, "
            "so the annotations would not fit. Resize with hfvision.transforms, which moves them too."
        )
    return image


def _extras(row: Row, metainfo: Metainfo, *own_columns: str) -> dict[str, Any]:
    """The columns that belong to one dataset. Lists stay lists, since an array would be taken for an object field."""
    extras = {name: value for name, value in row.items() if name not in KNOWN_COLUMNS and name not in own_columns}
    for name, value in extras.items():
        if isinstance(value, Encoded | IndexMap):
            extras[name] = _index_map(name, row, metainfo)
        elif isinstance(value, np.ndarray):
            extras[name] = value.tolist()
    return extras


def _object_arguments(row: Row, metainfo: Metainfo, extras: dict[str, Any]) -> dict[str, Any]:
    """All of a target but its boxes. The dataset's own fields are copied, as the index is read-only."""
    objects = row["objects"]
    fields = {
        name: np.array(values, None if len(values) or isinstance(values, np.ndarray) else str)
        for name, values in objects.items()
        if name not in KNOWN_FIELDS
    }
    arguments = {
        "labels": objects["category"],
        "canvas_size": (row["height"], row["width"]),
        "area": objects["area"],
        "iscrowd": objects["iscrowd"],
        "extras": extras | fields,
    }
    if "polygons" in objects:
        arguments["masks"] = list(map(stored_shape, objects["polygons"], objects["rle"]))
    if "keypoints" in objects:
        arguments["keypoints"] = np.reshape(objects["keypoints"], (-1, len(metainfo.keypoint_names), 3))
        arguments["flip_pairs"] = metainfo.flip_pairs
    return arguments


def _box_target(row: Row, metainfo: Metainfo, extras: dict[str, Any] | None = None) -> BoxTarget:
    """Boxes are clipped to the canvas, and objects whose box then has no area are left out."""
    boxes = np.array(row["objects"]["bbox"], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = clip_boxes(boxes, (row["height"], row["width"])).astype(np.float32)
    target = BoxTarget(boxes, **_object_arguments(row, metainfo, _extras(row, metainfo) if extras is None else extras))
    has_area = box_areas(boxes) > 0
    return target if has_area.all() else target[has_area]


def _rotated_target(row: Row, metainfo: Metainfo) -> RotatedBoxTarget:
    boxes = rotated.from_corners(np.reshape(row["objects"]["corners"], (-1, 4, 2)))
    boxes, shares = rotated.clip_rotated(boxes, (row["height"], row["width"]))
    target = RotatedBoxTarget(boxes, **_object_arguments(row, metainfo, _extras(row, metainfo)))
    return target[(shares > 0) & (target.boxes[:, 2:4] - target.boxes[:, :2] > 1e-3).all(axis=1)]


def _mask_target(row: Row, metainfo: Metainfo) -> MaskTarget:
    polygons = row.get("polygons")
    return MaskTarget(
        _index_map("semantic", row, metainfo),
        ignore_index=metainfo.ignore_index,
        instances=_box_target(row, metainfo, {}) if "objects" in row else None,
        polygons=None if polygons is None else zip(polygons["label"], polygons["points"], strict=True),
        extras=_extras(row, metainfo),
    )


def _label(row: Row, metainfo: Metainfo) -> Label | None:
    return None if row["label"] is None or row["label"] < 0 else Label(row["label"], _extras(row, metainfo, "label"))


TASKS: dict[Task, tuple[type[Item[Any]], Callable[[Row, Metainfo], Any], str]] = {
    "detection": (ImageWithBoxes, _box_target, "objects"),
    "rotated_detection": (ImageWithRotatedBoxes, _rotated_target, "objects"),
    "segmentation": (ImageWithMasks, _mask_target, "semantic"),
    "classification": (ImageWithLabel, _label, "label"),
    "captioning": (ImageWithCaptions, lambda row, _: list(row["captions"]), "captions"),
    "video": (Clip, lambda row, _: None, "frames"),
}
"""For each task: the class of its items, how a row gives their target, and the column that it cannot do without."""
