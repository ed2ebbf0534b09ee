"""The part of an item, or of a target, that lies in one window."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hfvision.items import rotated
from hfvision.items.item import Deferred, Item
from hfvision.items.labels import Label
from hfvision.items.masks import Patch
from hfvision.items.objects import Objects, box_areas, clip_boxes
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline.history import History
from hfvision.pipeline.target_plan import warp_semantic
from hfvision.pipeline.transform import apply_operations
from hfvision.render import fusing, geometry
from hfvision.render.chain import Chain
from hfvision.render.mask_warping import warp_extras
from hfvision.render.object_warping import move_keypoints
from hfvision.render.warps import crop_to
from hfvision.window import Size, Window


def staying(boxes: np.ndarray, window: Window, min_area_ratio: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of (N, 4) or (N, 5) boxes that have enough inside: their positions, what is inside, and its share of each."""
    boxes = boxes.astype(np.float64)
    boxes[:, :4] -= (window.left, window.top) * 2
    if boxes.shape[1] == 5:
        inside, shares = rotated.clip_rotated(boxes, window.size)
    else:
        inside = clip_boxes(boxes, window.size)
        shares = box_areas(inside) / np.maximum(box_areas(boxes), 1e-12)
    has_area = (np.minimum(inside[:, 2] - inside[:, 0], inside[:, 3] - inside[:, 1]) > 1e-3) & (shares > 0)
    kept = np.flatnonzero(has_area & (shares >= min_area_ratio - 1e-7))
    return kept, inside[kept], shares[kept]


def slice_target(target: Any, window: Window, canvas: Size, min_area_ratio: float) -> Any:
    chain = Chain(canvas, (crop_to(window),))
    if isinstance(target, Objects):
        return _slice_objects(target, window, chain, min_area_ratio)
    if isinstance(target, MaskTarget):
        instances = (
            None if target.instances is None else _slice_objects(target.instances, window, chain, min_area_ratio)
        )
        return warp_semantic(target.replace(instances=None), chain).replace(instances=instances)
    return target.replace(extras=warp_extras(target.extras, chain)) if isinstance(target, Label) else target


def _slice_objects(target: Objects, window: Window, chain: Chain, min_area_ratio: float) -> Objects:
    """The box alone decides, so that a dataset gives the same tiles with and without its masks."""
    kept, boxes, shares = staying(target.boxes, window, min_area_ratio)
    target = target[kept]
    area, masks = target.area * shares, None
    if target.shapes is not None:
        patches = [shape.cut(target.canvas_size, window) for shape in target.shapes]
        masks = [p if p.window.is_empty else Patch(p.window.relative_to(window), p.pixels) for p in patches]
        for i in np.flatnonzero(shares < 1):
            area[i] = area[i] if target.shapes[i].is_blank else np.count_nonzero(masks[i].pixels)
    return target._fitted(
        boxes=boxes.astype(np.float32),
        canvas_size=window.size,
        area=area.astype(np.float32),
        shapes=None if masks is None else tuple(masks),
        keypoints=None if target.keypoints is None else move_keypoints(target.keypoints, (), chain).astype(np.float32),
        extras=warp_extras(target.extras, chain),
    )


@dataclass(eq=False)
class _SlicedTarget(Deferred[Any]):
    source: Any
    window: Window
    min_area_ratio: float

    def __post_init__(self) -> None:
        self.canvas_size = self.window.size

    def resolve(self) -> Any:
        return slice_target(self.source, self.window, self.source.canvas_size, self.min_area_ratio)


def slice_item(item: Item[Any], window: Window, min_area_ratio: float, pad_to: Size | None = None) -> Item[Any]:
    """Nothing is read yet. With `pad_to`, a smaller tile is padded to that size, right and bottom."""
    crop, target = crop_to(window), item.target
    if hasattr(target, "canvas_size"):
        target = _SlicedTarget(target, window, min_area_ratio)
    else:
        target = slice_target(target, window, item.size, min_area_ratio)
    tile = item.replace(
        image=fusing.extend(item.picture, crop),
        target=target,
        key=f"{item.key}@{window.top},{window.left},{window.height}x{window.width}",
        source_key=item.key,
        window=window,
        history=History.of(item).then((crop,), window.size),
    )
    margins = (0, 0, max(pad_to[1] - window.width, 0), max(pad_to[0] - window.height, 0)) if pad_to else (0, 0, 0, 0)
    return apply_operations(tile, [geometry.pad(window.size, margins, (0, 0, 0))] if any(margins) else [])


def decoded_once(item: Item[Any]) -> Item[Any]:
    """The item for cutting several tiles from: decoded now, unless a tile can decode only its own part."""
    return item if item.picture.reads_windows else item.replace(image=item.picture.read(Window.whole(item.size)))
