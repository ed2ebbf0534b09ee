"""How each kind of target follows a chain of warps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hfvision.items.item import Deferred, ImageWithBoxes, Item
from hfvision.items.targets import BoxTarget, box_areas, clip_boxes
from hfvision.transforms.mask_warping import warp_shapes
from hfvision.transforms.warps import Chain, Warp, is_axis_aligned

# In pixels. Boxes are float32, so one that ends on the edge of a crop may seem to reach this far into it.
_SLIVER = 1e-3


@dataclass(eq=False)
class _WarpedTarget(Deferred[Any]):
    source: Any
    chain: Chain
    follow: Callable[[Any, Chain], Any]

    def resolve(self) -> Any:
        return self.follow(self.source, self.chain)


def extend(item: Item[Any], warp: Warp) -> Deferred[Any]:
    """The item's target after one more warp, to be worked out on first use."""
    target = item.lazy_target
    if isinstance(target, _WarpedTarget):
        return _WarpedTarget(target.source, target.chain.then(warp), target.follow)
    return _WarpedTarget(item.target, Chain(item.size, (warp,)), follower(item))


def follower(item: object) -> Callable[[Any, Chain], Any]:
    for item_class in type(item).__mro__:
        if item_class in _FOLLOWERS:
            return _FOLLOWERS[item_class]
    known = ", ".join(item_class.__name__ for item_class in _FOLLOWERS)
    raise TypeError(f"hfvision's transforms cannot serve a {type(item).__name__}. They take these items: {known}.")


def _warp_objects(target: BoxTarget, chain: Chain) -> BoxTarget:
    """Boxes are clipped after each step that cuts the canvas. Masks take the whole chain at once."""
    boxes, area = target.boxes.astype(np.float64), target.area.astype(np.float64)
    present, kept_share, turned = np.ones(len(target), bool), np.ones(len(target)), False
    for matrix, size in chain.cuts():
        (a, b, _), (d, e, _), _ = matrix.tolist()
        moved = _enclose_corners(boxes, matrix)
        boxes = clip_boxes(moved, size)
        sides = boxes[:, 2:] - boxes[:, :2]
        present &= np.minimum(sides[:, 0], sides[:, 1]) > _SLIVER
        kept_share *= sides[:, 0] * sides[:, 1] / np.maximum(box_areas(moved), 1e-12)
        area *= abs(a * e - b * d)
        turned |= not is_axis_aligned(matrix)
    area *= kept_share

    shapes = None if target.shapes is None else list(target.shapes)
    if shapes is not None:
        indices, cut = np.flatnonzero(present), kept_share < 1 - 1e-6
        for i, patch in zip(indices, warp_shapes([shapes[i] for i in indices], chain), strict=True):
            if not patch.window.is_empty:
                if turned or cut[i]:
                    boxes[i], area[i] = patch.window.xyxy, np.count_nonzero(patch.pixels)
            elif cut[i] and not shapes[i].is_blank:
                present[i] = False  # a corner of the box is left, but nothing of the object
            shapes[i] = patch
    warped = target.replace(boxes=boxes, area=area, canvas_size=chain.size, masks=shapes)
    return warped if present.all() else warped[present]


def _enclose_corners(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The (N, 4) upright xyxy boxes around the mapped corners of (N, 4) boxes."""
    linear = matrix[:2, :2].T
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ linear + matrix[:2, 2]
    reaches = (boxes[:, 2:] - boxes[:, :2]) / 2 @ np.abs(linear)
    return np.concatenate((centres - reaches, centres + reaches), axis=1)


_FOLLOWERS: dict[type, Callable[[Any, Chain], Any]] = {ImageWithBoxes: _warp_objects}
