"""From an item back to a row in the conventions of the stored ones, with arrays for its images."""

from typing import Any

import numpy as np

from hfvision.items import rotated
from hfvision.items.index_maps import IndexMap
from hfvision.items.item import Clip, ImageWithCaptions, ImageWithLabel, Item
from hfvision.items.masks import Polygons, Shape, run_length_string
from hfvision.items.objects import Objects, RotatedBoxTarget, objects_of
from hfvision.items.semantic import MaskTarget
from hfvision.shards.schema import Row
from hfvision.window import Size


def to_row(item: Item[Any]) -> Row:
    """Arrays are copies where they might be shared with the other tiles of an image."""
    target, image = item.target, np.require(item.image, requirements=("C", "W", "O"))
    row: Row = {"key": item.key, "image": image, "height": item.size[0], "width": item.size[1]}
    if item.image_id is not None:
        row["image_id"] = item.image_id
    if item.window is not None:
        row |= {"source_key": item.source_key, "window": item.window._asdict()}
    if (objects := objects_of(target)) is not None:
        row["objects"] = _objects(objects)
    if isinstance(target, MaskTarget):
        row["semantic"] = target.semantic.copy()
        if (outlines := target.polygons) is not None:
            points = [outline.points.ravel().tolist() for outline in outlines]
            row["polygons"] = {"label": [outline.label for outline in outlines], "points": points}
    elif isinstance(item, ImageWithLabel):
        row["label"] = -1 if target is None else int(target)
    elif isinstance(item, ImageWithCaptions):
        row["captions"] = list(target)
    elif isinstance(item, Clip):
        row |= {"image": image[0], "frames": image}
    for name, value in target.extras.stored.items() if hasattr(target, "extras") else ():
        if objects is not target or not isinstance(value, np.ndarray):
            row.setdefault(name, value.to_array().copy() if isinstance(value, IndexMap) else value)
    return row


def _objects(target: Objects) -> dict[str, list[Any]]:
    fields = target.object_fields()
    boxes, fields["category"] = fields.pop("boxes").astype(np.float64), fields.pop("labels")
    if isinstance(target, RotatedBoxTarget):
        fields["corners"], boxes = rotated.to_corners(boxes).reshape(-1, 8), rotated.upright_bounds(boxes)
    fields["bbox"] = np.hstack((boxes[:, :2], boxes[:, 2:] - boxes[:, :2]))
    if target.keypoints is not None:
        fields["keypoints"] = target.keypoints.reshape(len(target), 3 * target.keypoints.shape[1])
    objects = {name: values.tolist() for name, values in fields.items()}
    if target.shapes is not None:
        masks = [_mask(shape, target.canvas_size) for shape in target.shapes]
        objects |= {"polygons": [rings for rings, _ in masks], "rle": [counts for _, counts in masks]}
    return objects


def _mask(shape: Shape, canvas: Size) -> tuple[list[list[float]], str]:
    if isinstance(shape, Polygons):
        return [ring.ravel().tolist() for ring in shape.rings], ""
    return [], run_length_string(shape, canvas)
