"""Objects under a chain of warps: their boxes, masks and keypoints together."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hfvision.data import rotated_boxes
from hfvision.data.masks import CompactMask, Patch
from hfvision.data.metainfo import FlipPairs
from hfvision.data.targets import MANY_OBJECTS, Objects, box_areas, clip_boxes, widen_flat_boxes
from hfvision.render.chain import Chain
from hfvision.render.fused_raster import warp_extras
from hfvision.render.masks import warp_shapes
from hfvision.render.warps import IDENTITY, Matrix, Warp, determinant, is_axis_aligned, map_points
from hfvision.timing import timed
from hfvision.window import Window

# In pixels. Boxes are float32, so one that ends on the edge of a crop may seem to reach this far into it.
_SLIVER = 1e-3
_WARP, _LIMITS, _STOP = range(3)
_OUTLINE = np.array([point for t in np.linspace(0, 1, 65) for point in ((t, 0), (t, 1), (0, t), (1, t))])


class _MovedBoxes(NamedTuple):
    """Each object's new box, whether any of it is left, the share of it that is, and how its area was scaled."""

    boxes: np.ndarray
    present: np.ndarray
    kept_share: Any
    growth: Any


class ObjectLimits(NamedTuple):
    """The arguments of `FilterObjects`. A `max_aspect_ratio` of 0 sets no limit."""

    min_size: float
    min_area_ratio: float
    max_aspect_ratio: float
    crowds: bool


def filter_objects(objects: Objects, limits: ObjectLimits) -> Objects:
    from hfvision.render.box_kernels import apply_limits

    kept = np.ones(len(objects), bool)
    shown = np.ones(len(objects)) * objects._shown
    apply_limits(objects.boxes, shown, objects.iscrowd, np.array(limits, np.float64), kept)
    return objects[kept]


class WarpTable:
    """The steps of several images, as rows of nine numbers for `box_kernels.move_objects`."""

    def __init__(self) -> None:
        self.numbers: list[float] = []
        self.offsets = [0]

    def add_warp(self, warp: Warp) -> None:
        self.numbers += (_WARP, *warp.matrix, *warp.size)

    def add_limits(self, limits: ObjectLimits) -> None:
        self.numbers += (_LIMITS, *limits, 0, 0, 0, 0)

    def add_stop(self) -> None:
        """End a chain of warps, as reading an item's target does."""
        self.numbers += (_STOP, 0, 0, 0, 0, 0, 0, 0, 0)

    def end_image(self) -> None:
        self.offsets.append(len(self.numbers) // 9)


class ObjectTable(NamedTuple):
    """The upright objects of several images, with the `fields` of a BoxTarget. It is changed in place.

    Attributes:
        offsets: (N + 1,) where the objects of each image begin.
        sizes: (N, 2) the height and width of each image.
        present: (M,) bool, False for an object that has been dropped.
    """

    fields: dict[str, np.ndarray]
    offsets: np.ndarray
    sizes: np.ndarray
    present: np.ndarray

    def relabel(self, image: int, labels: np.ndarray) -> None:
        """Give one image's objects new labels, and drop those that get a negative one."""
        span = slice(self.offsets[image], self.offsets[image + 1])
        new = labels.take(self.fields["labels"][span], mode="clip")
        self.fields["labels"][span] = new
        self.present[span] &= new >= 0

    def move(self, table: WarpTable, flip_pairs: FlipPairs) -> None:
        """Take each image's objects through its steps of the table."""
        from hfvision.render.box_kernels import move_objects

        fields = self.fields
        keypoints = fields.get("keypoints", np.zeros((len(self.present), 0, 3), np.float32))
        mirrored = swap_sides(np.arange(keypoints.shape[1])[None], flip_pairs if keypoints.shape[1] else ())[0]
        objects = fields["boxes"], fields["area"], fields["iscrowd"], keypoints, self.present
        steps = np.array(table.numbers, np.float64).reshape(-1, 9)
        move_objects(objects, self.offsets, self.sizes, steps, np.array(table.offsets), np.ascontiguousarray(mirrored))

    def kept(self, images_per_sample: list[int]) -> tuple[dict[str, np.ndarray], list[int]]:
        """Return the fields of the objects that are present, and their number in each sample."""
        rows = np.flatnonzero(self.present)
        ends = rows.searchsorted(self.offsets[list(accumulate(images_per_sample, initial=0))])
        return {name: values.take(rows, 0) for name, values in self.fields.items()}, np.diff(ends).tolist()


def warp_objects(target: Objects, chain: Chain) -> Objects:
    """Warp objects. Boxes are clipped after each step that cuts the canvas, and masks take the whole chain at once."""
    if len(target) > MANY_OBJECTS and chain.is_affine and chain.source_window.size != target.canvas_size:
        target = target._near(chain.source_window)
    upright = target.boxes.shape[1] == 4
    boxes, present, kept_share, growth = move_boxes(widen_flat_boxes(target.boxes, target.keypoints), chain)
    area = target.area * growth * kept_share

    shapes: list[CompactMask] | None = None
    if target.shapes is not None:
        shapes = list(target.shapes)
        indices = np.flatnonzero(present)
        cut = kept_share < 1 - 1e-6
        turned = not all(warp.is_affine and is_axis_aligned(warp.matrix) for warp in chain.warps)
        for i, patch in zip(indices, warp_shapes([shapes[i] for i in indices], chain), strict=True):
            if (turned or cut[i]) and not patch.window.is_empty:
                area[i] = np.count_nonzero(patch.pixels)
                boxes[i] = patch.window.xyxy if upright else boxes[i]
            elif cut[i] and not shapes[i].is_blank:
                present[i] = False  # a corner of the box is left, but nothing of the object
            shapes[i] = patch
    keypoints = None if target.keypoints is None else move_keypoints(target.keypoints, target.flip_pairs, chain)
    return target._fitted(
        boxes=boxes.astype(np.float32),
        area=area.astype(np.float32),
        canvas_size=(int(chain.size[0]), int(chain.size[1])),
        shapes=shapes,
        _shown=target._shown * kept_share,
        keypoints=None if keypoints is None else keypoints.astype(np.float32),
        extras=warp_extras(target.extras, chain),
    )[present]


@timed("plan")
def move_boxes(boxes: np.ndarray, chain: Chain) -> _MovedBoxes:
    """Warp (N, 4) xyxy or (N, 5) xyxyr boxes."""
    return _move_upright(boxes, chain) if boxes.shape[1] == 4 else move_rotated(boxes, chain)


def _move_upright(boxes: np.ndarray, chain: Chain) -> _MovedBoxes:
    boxes = boxes.astype(np.float64, order="C")
    if chain.is_affine:
        narrowest, kept_share = _move_and_clip(boxes, chain.cuts())
        return _MovedBoxes(boxes, narrowest > _SLIVER, kept_share, abs(determinant(chain.matrix)))
    present = np.ones(len(boxes), bool)
    kept_share = np.ones(len(boxes))
    growth = 1.0
    for warp in chain.warps:
        if warp.is_affine:
            growth *= abs(determinant(warp.matrix))
        else:
            areas = box_areas(boxes)
            boxes = _enclose_outline(boxes, warp)
            growth = growth * box_areas(boxes) / np.maximum(areas, 1e-12)
        narrowest, share = _move_and_clip(boxes, [warp if warp.is_affine else Warp(IDENTITY, warp.size)])
        present = present & (narrowest > _SLIVER)
        kept_share = kept_share * share
    return _MovedBoxes(boxes, present, kept_share, growth)


def _move_and_clip(boxes: np.ndarray, warps: Iterable[Warp]) -> tuple[np.ndarray, np.ndarray]:
    from hfvision.render.box_kernels import move_and_clip

    return move_and_clip(boxes, np.array([(*warp.matrix, *warp.size) for warp in warps], np.float64).reshape(-1, 8))


def _enclose_outline(boxes: np.ndarray, warp: Warp) -> np.ndarray:
    """Return the upright boxes around the outlines of (N, 4) xyxy boxes under a nonlinear warp."""
    if not len(boxes):
        return boxes
    points = warp.forward(boxes[:, None, :2] + _OUTLINE * (boxes[:, None, 2:] - boxes[:, None, :2]))
    return np.concatenate((points.min(axis=1), points.max(axis=1)), axis=1).astype(np.float64)


def move_rotated(boxes: np.ndarray, chain: Chain) -> _MovedBoxes:
    """Warp (N, 5) xyxyr boxes, and clip them after each step."""
    present = np.ones(len(boxes), bool)
    kept_share = np.ones(len(boxes))
    growth = np.ones(len(boxes))
    for warp in chain.warps:
        boxes, shares = rotated_boxes.clip_rotated(_map_rotated(boxes, warp.matrix), warp.size)
        present &= (shares > 0) & (boxes[:, 2:4] - boxes[:, :2] > _SLIVER).all(axis=1)
        kept_share *= shares
        growth *= abs(determinant(warp.matrix))
    return _MovedBoxes(boxes, present, kept_share, growth)


def _map_rotated(boxes: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Map (N, 5) boxes. Where one becomes a parallelogram, enclose that in a box along its long side."""
    corners = map_points(matrix, rotated_boxes.to_corners(boxes))
    tall = boxes[:, 3] - boxes[:, 1] > boxes[:, 2] - boxes[:, 0] + _SLIVER
    side = np.where(tall[:, None], corners[:, 3], corners[:, 1]) - corners[:, 0]
    direction = np.degrees(np.arctan2(-side[:, 1], side[:, 0])) + 90 * tall
    # Pick the equivalent angle nearest to the old one, so that rotations add up and a mirror turns r into -r.
    before, period = (boxes[:, 4], 360) if determinant(matrix) > 0 else (-boxes[:, 4], 180)
    return rotated_boxes.enclosing_at(corners, before + (direction - before + period / 2) % period - period / 2)


def unmove_rotated(boxes: np.ndarray, back: Chain) -> np.ndarray:
    """Map (N, 5) boxes `back`, and undo the enclosing of `_map_rotated`. Enclosing twice would inflate them."""
    if not back.is_affine:
        raise ValueError("Rotated boxes have no way back through a perspective or elastic step.")
    warp = Warp(back.matrix, back.size)
    boxes = boxes.astype(np.float64)
    result = _map_rotated(boxes, warp.matrix)
    corners = rotated_boxes.to_corners(boxes)
    sides = corners[:, (1, 3)] - corners[:, :1]
    for i in np.flatnonzero(box_areas(boxes) > 0):
        for axis in np.argsort(-np.hypot(*sides[i].T)):
            along = sides[i, axis] @ warp.matrix.linear
            across = sides[i, 1 - axis] @ warp.matrix.linear
            direction = along / np.hypot(*along)
            normal = np.array((-direction[1], direction[0]))
            thickness = abs(across @ normal)
            slant = normal @ warp.inverse.linear @ sides[i, axis]
            length = np.hypot(*along) * (1 - thickness * abs(slant) / (sides[i, axis] @ sides[i, axis]))
            if length >= thickness - _SLIVER:
                angle = np.degrees(np.arctan2(-direction[1], direction[0])) + 90 * axis
                centre = warp.forward(corners[i].mean(axis=0))
                halves = np.array((thickness, length) if axis else (length, thickness)) / 2
                result[i, :4] = *(centre - halves), *(centre + halves)
                result[i, 4] += (angle - result[i, 4] + 90) % 180 - 90
                break
    return rotated_boxes.clip_rotated(result, back.size)[0]


def move_keypoints(keypoints: np.ndarray, flip_pairs: FlipPairs, chain: Chain) -> np.ndarray:
    """Warp (N, K, 3) keypoints. An unlabelled keypoint stays all zeros."""
    keypoints = keypoints.astype(np.float64)
    points = keypoints[..., :2] + 0.5
    visibility = keypoints[..., 2]
    unlabelled = ~keypoints.any(axis=2, keepdims=True)
    for warp in chain.cuts() if points.size else ():
        points = warp.forward(points)
        visibility[((points < 0) | (points >= warp.size[::-1])).any(axis=2)] = 0
    keypoints[..., :2] = np.where(unlabelled, 0, points - 0.5)
    return swap_sides(keypoints, flip_pairs) if determinant(chain.matrix) < 0 else keypoints


def swap_sides(keypoints: np.ndarray, flip_pairs: FlipPairs) -> np.ndarray:
    order = np.arange(keypoints.shape[1])
    for left, right in flip_pairs:
        order[left] = right
        order[right] = left
    return keypoints[:, order]


def boxes_inside(boxes: np.ndarray, window: Window, min_area_ratio: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the boxes that have enough area in the window. Return their indices, their parts inside, and the shares."""
    boxes = boxes.astype(np.float64)
    boxes[:, :4] -= (window.left, window.top) * 2
    if boxes.shape[1] == 5:
        inside, shares = rotated_boxes.clip_rotated(boxes, window.size)
    else:
        inside = clip_boxes(boxes, window.size)
        shares = box_areas(inside) / np.maximum(box_areas(boxes), 1e-12)
    has_area = (np.minimum(inside[:, 2] - inside[:, 0], inside[:, 3] - inside[:, 1]) > _SLIVER) & (shares > 0)
    kept = np.flatnonzero(has_area & (shares >= min_area_ratio - 1e-7))
    return kept, inside[kept], shares[kept]


def cut_objects(target: Objects, window: Window, chain: Chain, min_area_ratio: float) -> Objects:
    """Cut out a tile's objects. The box decides, as in the index, unless the tile has nothing of the mask."""
    target = target._near(window)
    kept, boxes, shares = boxes_inside(widen_flat_boxes(target.boxes, target.keypoints), window, min_area_ratio)
    target = target[kept]
    area = target.area * shares
    masks = None
    present = np.ones(len(target), bool)
    if target.shapes is not None:
        patches = [shape.cut(target.canvas_size, window) for shape in target.shapes]
        masks = [p if p.window.is_empty else Patch(p.window.relative_to(window), p.pixels) for p in patches]
        for i in np.flatnonzero(shares < 1).tolist():
            if not target.shapes[i].is_blank:
                area[i] = np.count_nonzero(masks[i].pixels)
                present[i] = area[i] > 0
    inside = target._fitted(
        boxes=boxes.astype(np.float32),
        canvas_size=window.size,
        _shown=target._shown * shares,
        area=area.astype(np.float32),
        shapes=None if masks is None else tuple(masks),
        keypoints=None if target.keypoints is None else move_keypoints(target.keypoints, (), chain).astype(np.float32),
        extras=warp_extras(target.extras, chain),
    )
    return inside if present.all() else inside[present]


def unwarp_objects(objects: Objects, back: Chain, flip_pairs: FlipPairs) -> Objects:
    """Map predictions to the original canvas. `back` is the inverse of the warps, and `flip_pairs` are the item's."""
    numbered = objects.extras | {"_row": np.arange(len(objects))}
    moved = warp_objects(objects.replace(flip_pairs=objects.flip_pairs or flip_pairs, extras=numbered), back)
    extras = dict(moved.extras.stored)
    rows = extras.pop("_row")
    boxes = moved.boxes if objects.boxes.shape[1] == 4 else unmove_rotated(objects.boxes[rows], back)
    return moved.replace(boxes=boxes, extras=extras)
