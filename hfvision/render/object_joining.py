"""The objects of several samples on one canvas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hfvision.errors import warn
from hfvision.items import rotated
from hfvision.items.extras import Extras
from hfvision.items.masks import Patch, Polygons, as_patch
from hfvision.items.objects import Objects
from hfvision.items.rasters import Raster
from hfvision.render.collage import Collage, Layer
from hfvision.window import Window

_HIDDEN = 1


def join_objects(parts: Sequence[Objects], layers: Sequence[Layer]) -> Objects:
    """Each part is on the common canvas already. An opaque layer hides the objects of those before it."""
    parts = list(parts)
    for number, layer in enumerate(layers):
        for earlier in range(number if layer.opacity == 1 else 0):
            if not layer.window.overlap(layers[earlier].window).is_empty:
                parts[earlier] = _covered(parts[earlier], layer)
    first, names = parts[0], ["boxes", "labels", "area", "iscrowd"]
    names += [] if first.keypoints is None else ["keypoints"]
    return first._fitted(
        **{name: np.concatenate([getattr(part, name) for part in parts]) for name in names},
        _shown=np.concatenate([np.ones(len(part)) * part._shown for part in parts]),
        shapes=None if first.shapes is None else tuple(shape for part in parts for shape in part.shapes or ()),
        extras=join_extras([part.extras for part in parts], layers, of_objects=True),
    )


def join_extras(parts: Sequence[Extras], layers: Sequence[Layer], of_objects: bool = False) -> Extras:
    """Rasters are joined, and so are arrays if they are `of_objects`. All other values are the first part's."""
    joined: dict[str, Any] = {}
    for name, value in parts[0].stored.items():
        values = [part.stored.get(name) for part in parts]
        if not (isinstance(value, Raster) or (of_objects and isinstance(value, np.ndarray))):
            joined[name] = value
        elif any(own is None for own in values):
            warn(f"Left out the extra {name!r}, since only some of the mixed samples have it.")
        else:
            joined[name] = Collage(values, layers) if isinstance(value, Raster) else np.concatenate(values)  # type: ignore[arg-type]
    return Extras(joined)


def _covered(objects: Objects, layer: Layer) -> Objects:
    """Hides what a layer covers, and drops fully covered objects. An object without a mask counts as its box."""
    cover = layer.mask or Patch(layer.window, np.ones(layer.window.size, np.uint8))
    canvas, is_upright = objects.canvas_size, objects.boxes.shape[1] == 4
    corners = rotated.to_corners(np.pad(objects.boxes, ((0, 0), (0, int(is_upright)))))
    boxes, area, shares = objects.boxes.copy(), objects.area.copy(), np.ones(len(objects))
    shapes = list(objects.shapes or ())
    is_near = (corners.max(axis=1) > cover.window.xyxy[:2]) & (corners.min(axis=1) < cover.window.xyxy[2:])
    for number in np.flatnonzero(is_near.all(axis=1)):
        has_mask = bool(shapes) and not shapes[number].is_blank
        before = as_patch(shapes[number], canvas) if has_mask else Polygons((corners[number],)).drawn(canvas)
        after = _without(before, cover)
        count_before, count = np.count_nonzero(before.pixels), np.count_nonzero(after.pixels)
        if count == count_before:
            continue
        shares[number] = count / count_before
        area[number] = count if has_mask else area[number] * shares[number]
        if has_mask:
            shapes[number] = after
        if is_upright:
            boxes[number] = np.clip(after.window.xyxy, np.tile(boxes[number, :2], 2), np.tile(boxes[number, 2:], 2))
    return objects._fitted(
        boxes=boxes,
        area=area,
        _shown=objects._shown * shares,
        shapes=None if objects.shapes is None else tuple(shapes),
        keypoints=None if objects.keypoints is None else _with_hidden_keypoints(objects.keypoints, cover),
    )[(shares > 0) & (boxes[:, 2:4] > boxes[:, :2]).all(axis=1)]


def _without(patch: Patch, cover: Patch) -> Patch:
    shared: Window = patch.window.overlap(cover.window)
    if shared.is_empty:
        return patch
    pixels = patch.pixels.copy()
    pixels[shared.relative_to(patch.window).slices] &= 1 - cover.pixels[shared.relative_to(cover.window).slices]
    return Patch(patch.window, pixels).trimmed()


def _with_hidden_keypoints(keypoints: np.ndarray, cover: Patch) -> np.ndarray:
    places = np.rint(keypoints[..., :2]).astype(np.intp) - cover.window.xyxy[:2]
    is_covered = ((places >= 0) & (places < cover.window.size[::-1])).all(axis=2)
    columns, rows = places[is_covered].T
    is_covered[is_covered] = cover.pixels[rows, columns]
    keypoints = keypoints.copy()
    keypoints[is_covered, 2] = np.minimum(keypoints[is_covered, 2], _HIDDEN)
    return keypoints
