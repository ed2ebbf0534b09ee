"""Joins the predictions that neighbouring tiles have made of one object."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from hfvision import ops
from hfvision.evaluation.coco_fields import Entry, xywh

_LEAST_IOU = 0.5


class TileResults(NamedTuple):
    """`bounds` are the tile's xyxy, in the whole image's pixels as the entries are."""

    bounds: Sequence[float]
    entries: list[Entry]


def stitched(tiles: Sequence[TileResults]) -> list[Entry]:
    """Two predictions are of one object if they agree where their tiles overlap. Those of one tile never are.

    The best matches are joined first. An object gets the box around its parts, and their best score.
    """
    groups = {
        (tile, number): {tile: entry} for tile, own in enumerate(tiles) for number, entry in enumerate(own.entries)
    }
    members = {id(group): [place] for place, group in groups.items()}
    for _, first, second in sorted(_matches(tiles), reverse=True):
        kept, other = groups[first], groups[second]
        if not kept.keys() & other.keys():
            kept |= other
            members[id(kept)] += (moved := members.pop(id(other)))
            groups |= dict.fromkeys(moved, kept)
    return [_joined(list(groups[places[0]].values())) for places in members.values()]


def _corners(entries: Sequence[Entry]) -> np.ndarray:
    boxes = np.array([entry["bbox"] for entry in entries], np.float64).reshape(-1, 4)
    return np.hstack((boxes[:, :2], boxes[:, :2] + boxes[:, 2:]))


def _matches(tiles: Sequence[TileResults]) -> Iterator[tuple[float, tuple[int, int], tuple[int, int]]]:
    """The IoU in the overlap, and the tile and the number of both predictions."""
    boxes = [_corners(tile.entries) for tile in tiles]
    labels = [np.array([entry["category_id"] for entry in tile.entries]) for tile in tiles]
    for first, second in combinations((number for number, tile in enumerate(tiles) if tile.entries), 2):
        ours, theirs = tiles[first].bounds, tiles[second].bounds
        low, high = tuple(map(max, ours[:2], theirs[:2])), tuple(map(min, ours[2:], theirs[2:]))
        if low[0] < high[0] and low[1] < high[1]:
            ious = ops.box_iou(*(boxes[own].clip(low * 2, high * 2) for own in (first, second)))
            for row, column in np.argwhere((ious >= _LEAST_IOU) & (labels[first][:, None] == labels[second])).tolist():
                yield float(ious[row, column]), (first, row), (second, column)


def _joined(parts: list[Entry]) -> Entry:
    if len(parts) == 1:
        return parts[0]
    parts, corners = sorted(parts, key=lambda entry: -entry["score"]), _corners(parts)
    (box,) = xywh(np.hstack((corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)))[None])
    joined = parts[0] | {"bbox": box}
    if "segmentation" in joined:
        mask = coco_mask.merge([part["segmentation"] for part in parts])
        joined["segmentation"] = mask | {"counts": mask["counts"].decode()}
    if "keypoints" in joined:
        points = np.reshape([part["keypoints"] for part in parts], (len(parts), -1, 3))
        joined["keypoints"] = points[points[..., 2].argmax(axis=0), np.arange(points.shape[1])].ravel().tolist()
    return joined
