"""COCO's spelling of categories, masks and keypoints: what results, ground truth and exports must agree on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hfvision.errors import warn
from hfvision.items.masks import Polygons, Shape, run_length_string
from hfvision.items.metainfo import Metainfo
from hfvision.window import Size

Id = int | str
Entry = dict[str, Any]


def source_category_ids(metainfo: Metainfo) -> list[Id]:
    """For each label: the source's id, or else the label plus 1."""
    ids = list(metainfo.category_ids or range(1, len(metainfo.classes) + 1))
    # COCOeval turns a mix of numbers and text into text, and then finds nothing under the numbers.
    return [str(own) for own in ids] if any(isinstance(own, str) for own in ids) else ids


def distinct_category_ids(metainfo: Metainfo) -> Sequence[Id]:
    """Where splits number the classes differently, a class that one lacks may have the id of another."""
    ids = source_category_ids(metainfo)
    if len(set(ids)) == len(ids):
        return ids
    warn(
        "Two classes have one category id in this split, so the ids are the labels plus 1. Score against "
        "coco_ground_truth, or keep only this split's classes with select_classes."
    )
    return range(1, len(ids) + 1)


def categories(metainfo: Metainfo, ids: Sequence[Id]) -> list[Entry]:
    skeleton = [[start + 1, end + 1] for start, end in metainfo.skeleton]
    pose = {"keypoints": list(metainfo.keypoint_names), "skeleton": skeleton} if metainfo.keypoint_names else {}
    return [{"id": own, "name": name} | pose for own, name in zip(ids, metainfo.classes, strict=True)]


def keypoint_entries(keypoints: Any) -> Entry:
    """Of one object's x, y, visibility numbers, flat or (K, 3)."""
    points = np.reshape(keypoints, (-1, 3)).tolist()
    flat = [number for x, y, visibility in points for number in (x, y, math.ceil(visibility))]
    return {"keypoints": flat, "num_keypoints": sum(visibility > 0 for _, _, visibility in points)}


def segmentation(shape: Shape, size: Size) -> list[list[float]] | Entry:
    """Polygons stay polygons. An empty mask is RLE, since pycocotools fails on an empty list."""
    if isinstance(shape, Polygons) and shape.rings:
        return [ring.ravel().tolist() for ring in shape.rings]
    return run_lengths(shape, size)


def run_lengths(shape: Shape, size: Size) -> Entry:
    return {"size": list(size), "counts": run_length_string(shape, size)}


def xywh(boxes: np.ndarray) -> list[list[float]]:
    """Of (N, 4) xyxy boxes."""
    return [[left, top, right - left, bottom - top] for left, top, right, bottom in boxes.tolist()]


def image_id(given: Any, key: str) -> Id:
    """A source without ids has its keys for them."""
    return key if given is None else np.asarray(given).item()
