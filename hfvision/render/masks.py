"""Masks under a chain of warps. Each is made once, at output size; an instance's only around its object."""

import math
from collections.abc import Sequence
from typing import Any, cast

import cv2
import numpy as np

from hfvision.data.masks import CompactMask, Patch, Polygons
from hfvision.data.raster import Raster
from hfvision.render.chain import Chain
from hfvision.render.opencv import take_pixels, warp_affine
from hfvision.render.warps import (
    TOLERANCE,
    Matrix,
    crop_to,
    enclosing_window,
    invert,
    is_axis_aligned,
    map_bounds,
    moves_whole_pixels,
    scale_and_shift,
)
from hfvision.utils import lazy
from hfvision.window import Size, Window

_WORTH_TRANSPOSING = 32
_MOST_PIXELS_AT_ONCE = 2**24


class _WarpedPatch(Patch):
    """A mask under a chain, rendered at its first use. A later warp starts from `source` again."""

    source: CompactMask
    chain: Chain

    def __init__(self, source: CompactMask, chain: Chain) -> None:
        vars(self).update(source=source, chain=chain)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WarpedPatch, (self.source, self.chain)

    @lazy
    def _drawn(self) -> Patch:
        return _warp_shape(self.source, self.chain)

    @property
    def window(self) -> Window:
        return self._drawn.window

    @property
    def pixels(self) -> np.ndarray:
        return self._drawn.pixels

    @property
    def _is_drawn_by_window(self) -> bool:
        """Whether it is an outline on a slide, all of which might not fit into memory."""
        chain = self.chain
        is_slide = math.prod(chain.size) > _MOST_PIXELS_AT_ONCE
        return is_slide and isinstance(self.source, Polygons) and chain.is_affine and not chain.has_new_pixels

    @property
    def is_blank(self) -> bool:
        return self.source.is_blank if self._is_drawn_by_window else super().is_blank

    def cut(self, canvas: Size, window: Window) -> Patch:
        if self._is_drawn_by_window:
            return cast(Polygons, self.source).drawn_in(window, self.chain.matrix)
        return super().cut(canvas, window)


def warp_shapes(shapes: Sequence[CompactMask], chain: Chain) -> list[Patch]:
    """Warp instance masks onto the chain's last canvas, each in its smallest window."""
    whole_chains: dict[Chain, Chain] = {}
    patches: list[Patch] = []
    for shape in shapes:
        if not isinstance(shape, _WarpedPatch):
            patches.append(_WarpedPatch(shape, chain))
            continue
        if shape.chain not in whole_chains:
            whole_chains[shape.chain] = shape.chain.then(*chain.warps)
        patches.append(_WarpedPatch(shape.source, whole_chains[shape.chain]))
    return patches


def _warp_shape(shape: CompactMask, chain: Chain) -> Patch:
    matrix = chain.matrix
    canvas = Window.whole(chain.size)
    if not chain.is_affine:
        patch = _remap_patch(shape.cut(chain.source_size, chain.source_window), chain)
    elif isinstance(shape, Polygons) and not moves_whole_pixels(matrix):
        patch = shape.drawn(chain.size, matrix)
    else:
        patch = _warp_patch(shape.cut(chain.source_size, chain.source_window), matrix, canvas)
    if not patch.window.is_empty:
        patch = Patch(patch.window, np.ascontiguousarray(patch.pixels))
        chain.clear_new_pixels(patch.pixels, patch.window)
    return patch.trimmed()


def _remap_patch(patch: Patch, chain: Chain) -> Patch:
    if patch.window.is_empty:
        return Patch.empty()
    plane = np.zeros(chain.source_window.size, np.uint8)
    plane[patch.window.relative_to(chain.source_window).slices] = patch.pixels
    return Patch(Window.whole(chain.size), take_pixels(plane, chain.sources))


def _warp_patch(patch: Patch, matrix: Matrix, canvas: Window) -> Patch:
    window = enclosing_window(map_bounds(matrix, patch.window.xyxy)).overlap(canvas)
    if patch.window.is_empty or window.is_empty:
        return Patch.empty()
    local = scale_and_shift(1, 1, -window.left, -window.top) @ matrix
    local = local @ scale_and_shift(1, 1, patch.window.left, patch.window.top)
    # With a rim of zeros, which is what the pixels beyond the patch take.
    return Patch(window, _sample_nearest(np.pad(patch.pixels, 1), local @ scale_and_shift(1, 1, -1, -1), window.size))


def _sample_nearest(plane: np.ndarray, matrix: Matrix, size: Size) -> np.ndarray:
    """Warp a plane to `size`. Each pixel takes the value under its centre, or else the nearest on the edge."""
    if not is_axis_aligned(matrix):
        out = np.empty((*size, *plane.shape[2:]), plane.dtype)
        warp_affine(plane, matrix, cv2.INTER_NEAREST, out, cv2.BORDER_REPLICATE)
        return out
    # By index, since OpenCV rounds a centre that falls on an edge now up, now down.
    back = invert(matrix)
    rows, columns = (
        np.floor(scale * np.arange(0.5, length) + shift + TOLERANCE).astype(np.intp)
        for scale, shift, length in ((back.yy, back.y0, size[0]), (back.xx, back.x0, size[1]))
    )
    if plane.ndim == 3 or len(rows) < _WORTH_TRANSPOSING:
        return plane.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    # NumPy takes whole rows at once, but columns value by value.
    return cv2.transpose(cv2.transpose(plane.take(rows, 0, mode="clip")).take(columns, 0, mode="clip"))


def warp_labels(source: Raster, chain: Chain) -> np.ndarray:
    """Return the (H, W, C) values of `source` on the chain's last canvas. No two of them are blended."""
    part = chain.source_window
    if part.is_empty:
        return np.full((*chain.size, source.channels), source.fill, source.dtype)
    is_too_large = math.prod(part.size) > _MOST_PIXELS_AT_ONCE and source.reads_windows
    if is_too_large and chain.is_affine and chain.size != (1, 1):
        return _warp_in_halves(source, chain)
    values = source.read(part)
    values = values[..., 0] if values.shape[2] == 1 else values  # a plane has faster kernels
    if chain.is_affine:
        values = _sample_nearest(values, chain.matrix @ scale_and_shift(1, 1, part.left, part.top), chain.size)
    else:
        values = take_pixels(values, chain.sources)
    for area, _ in chain.new_pixels:
        area.fill(values, source.fill, Window.whole(chain.size))
    return np.atleast_3d(values)


def _warp_in_halves(source: Raster, chain: Chain) -> np.ndarray:
    """Warp a slide's mask half by half. Its pyramid is not used, since many tools make that by blending labels."""
    height, width = chain.size
    if is_tall := height >= width:
        halves = Window(0, 0, height // 2, width), Window.between(0, height // 2, width, height)
    else:
        halves = Window(0, 0, height, width // 2), Window.between(width // 2, 0, width, height)
    return np.concatenate([warp_labels(source, chain.then(crop_to(half))) for half in halves], 0 if is_tall else 1)
