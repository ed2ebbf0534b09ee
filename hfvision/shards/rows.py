"""From a stored row to an item."""

from typing import Any

import numpy as np

from hfvision.errors import DataError
from hfvision.items.item import ImageWithBoxes, Item
from hfvision.items.masks import Polygons, RunLengths, Shape
from hfvision.items.metainfo import Metainfo
from hfvision.items.targets import BoxTarget, box_areas, clip_boxes
from hfvision.items.window import Size
from hfvision.shards.schema import Row

_KNOWN_COLUMNS = frozenset(("key", "image", "height", "width", "image_id", "objects"))
_KNOWN_FIELDS = frozenset(("bbox", "category", "area", "iscrowd", "polygons", "rle"))


def to_item(row: Row, metainfo: Metainfo) -> Item[Any]:
    """`row` holds its images as pictures, and its lists as lists or arrays."""
    picture = row["image"]
    if picture.size != (row["height"], row["width"]):
        raise DataError(
            f"{picture.name} is {picture.size[1]}x{picture.size[0]}, but its row says {row['width']}x{row['height']}, "
            "so the annotations would not fit. Resize with hfvision.transforms, which moves them too."
        )
    extras = {name: value for name, value in row.items() if name not in _KNOWN_COLUMNS}
    target = _box_target(row["objects"], picture.size, extras)
    return ImageWithBoxes(picture, target, key=row["key"], image_id=row.get("image_id"), metainfo=metainfo)


def _box_target(objects: dict[str, Any], canvas: Size, extras: dict[str, Any]) -> BoxTarget:
    """Boxes are clipped to the canvas, and objects whose box then has no area are left out."""
    boxes = np.array(objects["bbox"], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = clip_boxes(boxes, canvas).astype(np.float32)
    masks: list[Shape] | None = None
    if "polygons" in objects:
        masks = [
            RunLengths(counts) if counts else Polygons.from_coco(rings)
            for rings, counts in zip(objects["polygons"], objects["rle"], strict=True)
        ]
    fields = {name: np.array(values) for name, values in objects.items() if name not in _KNOWN_FIELDS}
    target = BoxTarget(
        boxes,
        np.array(objects["category"]),  # a copy, as the index is read-only
        canvas,
        area=objects["area"],
        iscrowd=objects["iscrowd"],
        masks=masks,
        extras=extras | fields,
    )
    has_area = box_areas(boxes) > 0
    return target if has_area.all() else target[has_area]
