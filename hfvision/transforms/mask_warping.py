"""Instance masks under a chain of warps. Each is made once, at output size, and only around its object."""

from collections.abc import Sequence

import cv2
import numpy as np

from hfvision.items.masks import Patch, Polygons, Shape
from hfvision.items.window import Window
from hfvision.transforms.resampling import warp_affine
from hfvision.transforms.warps import (
    TOLERANCE,
    Chain,
    enclosing_window,
    invert,
    is_axis_aligned,
    map_bounds,
    moves_whole_pixels,
    scale_and_shift,
)


def warp_shapes(shapes: Sequence[Shape], chain: Chain) -> list[Patch]:
    """The masks on the chain's last canvas, each in its smallest window."""
    if not shapes:
        return []
    matrix, canvas = chain.matrix, Window.whole(chain.size)
    exact = moves_whole_pixels(matrix)
    gaps = [where for where, _ in chain.new_pixels()]
    patches = []
    for shape in shapes:
        if isinstance(shape, Polygons) and not exact:
            moved = Polygons(tuple(ring @ matrix[:2, :2].T + matrix[:2, 2] for ring in shape.rings))
            patch = moved.cut(chain.size, canvas)
        else:
            patch = _warp_patch(shape.cut(chain.source_size, chain.source_window), matrix, canvas)
        for where in gaps:
            patch.pixels[where[patch.window.slices]] = 0
        patches.append(patch.trimmed())
    return patches


def _warp_patch(patch: Patch, matrix: np.ndarray, canvas: Window) -> Patch:
    window = enclosing_window(map_bounds(matrix, patch.window.xyxy)).overlap(canvas)
    if patch.window.is_empty or window.is_empty:
        return Patch.empty()
    local = scale_and_shift(1, 1, -window.left, -window.top) @ matrix
    local = local @ scale_and_shift(1, 1, patch.window.left, patch.window.top)
    return Patch(window, sample_nearest(patch.pixels, local, window.size))


def sample_nearest(plane: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """An (H, W) plane warped to `size`: each pixel takes the value under its centre, and 0 beyond the plane."""
    if not is_axis_aligned(matrix):
        out = np.empty(size, plane.dtype)
        warp_affine(plane, matrix, cv2.INTER_NEAREST, out)
        return out
    # By index, since OpenCV rounds a centre that falls on an edge now up, now down.
    back, out = invert(matrix), np.pad(plane, 1)
    for axis, row in ((0, 1), (1, 0)):
        sources = np.floor(back[row, row] * np.arange(0.5, size[axis]) + back[row, 2] + TOLERANCE)
        out = out.take(sources.astype(np.intp) + 1, axis, mode="clip")
    return out
