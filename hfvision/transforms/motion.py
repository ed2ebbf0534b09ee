"""Moves a target to follow another library's transform.

Probes, which are a grid of coordinates and some points, go through that transform with the image, and show where the
pixels went.
"""

from typing import Any

import cv2
import numpy as np

from hfvision import ops
from hfvision.items import rotated
from hfvision.items.item import Item, Label
from hfvision.items.objects import Objects, box_areas, clip_boxes, objects_of
from hfvision.items.rasters import ArrayRaster, Raster
from hfvision.items.semantic import MaskTarget, Outline
from hfvision.items.tensors import to_numpy
from hfvision.render.object_warping import swap_sides
from hfvision.targets.table import sample_kind
from hfvision.window import Size

# Libraries fill a mask with 0, or with the image's fill. Coordinates are lifted above both to tell new pixels apart.
_LIFT = 1000


def probes(item: Item[Any], always_sources: bool = False) -> dict[str, np.ndarray]:
    """The probes that the target needs: `sources`, (3, H, W) int32, and `points`, (P, 2) float32 x, y.

    `sources` is one plane of coordinates for all masks. It has three channels, since those take an RGB fill.
    """
    target, objects, (height, width) = item.target, objects_of(item.target), item.size
    found = {}
    has_masks = objects is not None and (always_sources or objects.shapes is not None or objects.keypoints is not None)
    if has_masks or item._rasters or isinstance(target, MaskTarget) or sample_kind(item).extras(target).rasters():
        found["sources"] = np.indices((1, height, width), np.int32)[:, 0] + _LIFT
    if objects is not None or isinstance(target, MaskTarget):
        points = [np.array(((0, 0), (1, 0), (0, 1))) * (width / 4, height / 4) + (width / 3, height / 3)]
        points += [] if objects is None or objects.keypoints is None else [objects.keypoints[..., :2].reshape(-1, 2)]
        points += [outline.points for outline in getattr(target, "polygons", None) or ()]
        found["points"] = np.concatenate(points, dtype=np.float32)
    return found


class Motion:
    """What a transform did to the `probes`.

    `received` holds the transformed probes, the surviving `boxes`, and their former indices as `labels`.
    """

    def __init__(self, received: dict[str, Any], old_size: Size, size: Size) -> None:
        self._received, self._size = received, size
        self._sources = to_numpy(received["sources"]) - _LIFT if "sources" in received else np.zeros((3, 0, 0), int)
        points = to_numpy(received.get("points", np.zeros((3, 2)))).astype(np.float64)
        self._axes, self._points = points[1:3] - points[0], points[3:]
        growth = _growth(self._sources) or np.linalg.det(self._axes) * 16 / (old_size[0] * old_size[1])
        self.is_mirror, self._growth = growth < 0, abs(growth)

    def moved_rasters(self, item: Item[Any]) -> dict[str, Raster]:
        return {name: self._map(raster) for name, raster in item._rasters.items()}

    def moved(self, target: Any) -> Any:
        if not hasattr(target, "extras"):
            return target
        extras = target.extras | {name: self._map(raster) for name, raster in target.extras.rasters().items()}
        if isinstance(target, Label):
            return target.replace(extras=extras)
        if isinstance(target, Objects):
            return self._objects(target.replace(extras=extras))
        instances = None if target.instances is None else self._objects(target.instances)
        polygons = target.polygons and [Outline(label, self._next(points)) for label, points in target.polygons]
        return target.replace(
            semantic=self._map(target.lazy_semantic), instances=instances, polygons=polygons, extras=extras
        )

    def _next(self, old: np.ndarray) -> np.ndarray:
        """Takes the next moved points off the queue, in the shape of `old`."""
        moved, self._points = np.split(self._points, [old.size // 2])
        return moved.reshape(old.shape)

    def _plane(self, values: np.ndarray, fill: float) -> np.ndarray:
        moved = values[self._sources[1].clip(0), self._sources[2].clip(0)]
        moved[self._sources[0] != 0] = fill
        return moved

    def _map(self, raster: Raster) -> Raster:
        return ArrayRaster(self._plane(raster.to_array(), raster.fill), raster.kind, raster.fill, raster.nodata)

    def _objects(self, objects: Objects) -> Objects:
        last = np.subtract(self._size[::-1], 1)
        if objects.keypoints is not None:
            keypoints, points = objects.keypoints.copy(), self._next(objects.keypoints[..., :2])
            # Libraries turn a point as a pixel's corner, so one on the edge may end up just beyond it.
            inside = ((points >= -0.5) & (points <= last + 1.001)).all(axis=2, keepdims=True)
            # A keypoint that was cropped away may land on later padding, where it must stay invisible.
            is_shown = cv2.dilate((self._sources[0] == 0).view(np.uint8), np.ones((5, 5), np.uint8))
            columns, rows = np.moveaxis(np.nan_to_num(points).round().clip(0, last).astype(np.intp), 2, 0)
            inside &= is_shown[rows, columns, None] > 0
            is_labelled = keypoints.any(axis=2, keepdims=True)
            keypoints[..., :2] = np.where(inside, np.minimum(points, last), points) * is_labelled
            keypoints[..., 2:] *= inside
            objects = objects.replace(keypoints=swap_sides(keypoints, objects.flip_pairs if self.is_mirror else ()))
        objects, boxes = objects[self._received["labels"]], to_numpy(ops.as_boxes(self._received["boxes"]))
        boxes, shares = (
            (clip_boxes(boxes, self._size), 1) if boxes.shape[1] == 4 else rotated.clip_rotated(boxes, self._size)
        )
        area = objects.area * box_areas(boxes) / np.maximum(box_areas(objects.boxes), 1e-12)
        masks = None if objects.masks is None else np.zeros((len(objects), *self._size), np.uint8)
        if masks is not None and objects.masks is not None:
            bounds = boxes if boxes.shape[1] == 4 else rotated.upright_bounds(boxes)
            refit = (bounds[:, :2] <= 0).any(axis=1) | (bounds[:, 2:] >= last + 1).any(axis=1)
            refit |= abs(self._axes[0, 1]) + abs(self._axes[1, 0]) > 1e-3
            for i, plane in enumerate(objects.masks):
                masks[i] = self._plane(plane, 0)
                if refit[i] and plane.any():
                    area[i] = masks[i].sum()
                    if boxes.shape[1] == 4 or not masks[i].any():
                        boxes[i, :4] = ops.masks_to_boxes(masks[i : i + 1])[0]
        moved = objects.replace(boxes=boxes, area=area, masks=masks, canvas_size=self._size)
        whole_areas = np.maximum(box_areas(objects.boxes) * self._growth, 1e-12)
        moved._shown = objects._shown * np.minimum(box_areas(boxes) / whole_areas, 1)
        return moved[box_areas(boxes) * shares > 0]


def _growth(sources: np.ndarray) -> float:
    """How areas have grown, by the affine map that fits best. It is negative for a mirror, and 0 if nothing tells."""
    step = max(min(sources.shape[1:]) // 32, 1)
    rows, columns = (own * step for own in np.nonzero(sources[0, ::step, ::step] == 0))
    places = np.column_stack((rows, columns, np.ones(len(rows))))
    fit, _, rank, _ = np.linalg.lstsq(places, sources[1:, rows, columns].T)
    return 1 / shrinking if rank == 3 and abs(shrinking := float(np.linalg.det(fit[:2]))) > 1e-9 else 0
