"""Takes from a source the detail that a strong reduction cannot show: in the decoder where it can, else by a filter."""

import math

import cv2
import numpy as np

from hfvision.items.rasters import Raster
from hfvision.render.matrices import TOLERANCE, Matrix, enclosing_window, footprint, map_bounds, scale_and_shift
from hfvision.render.plans import Source
from hfvision.window import Window

ANTIALIAS_FROM = 2 - TOLERANCE
_MOST_REDUCTION = 8


def sampled_source(
    raster: Raster, window: Window, back: Matrix, antialias: bool, may_reduce: bool = True
) -> tuple[Source, Matrix]:
    """What to read for a map `back` to the raster, of which `window` is used. With the map to the source's window."""
    spans = footprint(back)
    if not antialias or max(spans) < ANTIALIAS_FROM:
        return Source(raster, window), scale_and_shift(1, 1, -window.left, -window.top) @ back
    if may_reduce and raster.levels and (level := _fitting_level(raster, min(spans))):
        to_level = scale_and_shift(level.size[1] / raster.size[1], level.size[0] / raster.size[0])
        window = enclosing_window(map_bounds(to_level, window.xyxy)).overlap(Window.whole(level.size))
        return sampled_source(level, window, to_level @ back, antialias, may_reduce=False)
    factor = min(2 ** int(math.log2(max(min(spans), 1) + TOLERANCE)), _MOST_REDUCTION)
    if may_reduce and factor > 1 and (reduced := raster.reduced(factor)):
        to_reduced = scale_and_shift(1 / factor, 1 / factor, reduced.margin[0] / factor, reduced.margin[1] / factor)
        raster, window, back = reduced.raster, enclosing_window(map_bounds(to_reduced, window.xyxy)), to_reduced @ back
    else:
        factor = 1
    return Source(raster, window, spans, factor), scale_and_shift(1, 1, -window.left, -window.top) @ back


def _fitting_level(raster: Raster, reduction: float) -> Raster | None:
    """The smallest pyramid level with enough detail. Its sides are rounded, so it may be a pixel short."""
    height, width = (side / reduction - 1 for side in raster.size)
    return next(
        (level for level in reversed(raster.levels) if level.size[0] >= height and level.size[1] >= width), None
    )


def smoothing(spans: tuple[float, float], reduced_by: int) -> tuple[tuple[int, int], tuple[float, float]]:
    """Choose the filter for a reduction by `spans`, of which the decoder has made a part. All are along x and y.

    Returns the powers of two by which to shrink, and the outer weights of a three-tap blur that follows. The blur adds
    what is missing to the variance of the triangle filter that torchvision and Pillow use.
    """
    shrink, blur = [1, 1], [0.0, 0.0]
    for axis, span in enumerate(spans):
        while span / (reduced_by * shrink[axis]) >= ANTIALIAS_FROM:
            shrink[axis] *= 2
        factor = reduced_by * shrink[axis]
        wanted, from_halving, from_bilinear = (span / factor) ** 2 / 6, (1 - factor**-2) / 12, 1 / 6
        blur[axis] = max(wanted - from_halving - from_bilinear, 0) / 2
    return (shrink[0], shrink[1]), (blur[0], blur[1])


def prefilter(
    pixels: np.ndarray, spans: tuple[float, float], reduced_by: int = 1
) -> tuple[np.ndarray, tuple[int, int]]:
    """Remove detail that a strong reduction would turn into moire. Returns smaller pixels, and by how much they are."""
    shrink, blur = smoothing(spans, reduced_by)
    for halvings in range(max(shrink).bit_length() - 1):  # halving is the only fast area filter in OpenCV
        step_x, step_y = (2 if factor >> halvings > 1 else 1 for factor in shrink)
        extra_rows, extra_columns = pixels.shape[0] % step_y, pixels.shape[1] % step_x
        if extra_rows or extra_columns:
            pixels = cv2.copyMakeBorder(pixels, 0, extra_rows, 0, extra_columns, cv2.BORDER_REPLICATE)
        pixels = cv2.resize(pixels, (pixels.shape[1] // step_x, pixels.shape[0] // step_y))
    if any(blur):
        across, down = (np.array((side, 1 - 2 * side, side), np.float32) for side in blur)
        pixels = cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)
    return np.atleast_3d(pixels), shrink
