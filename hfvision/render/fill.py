"""The pixels of a result that a warp had no source for."""

import math
from typing import NamedTuple

import numpy as np

from hfvision.render.matrices import TOLERANCE, Matrix, is_axis_aligned
from hfvision.window import Size, Window


class Frame(NamedTuple):
    """All pixels outside `inside`."""

    inside: Window

    def fill(self, pixels: np.ndarray, value: object, part: Window) -> None:
        """`pixels` (H, W, ...) are that `part` of the canvas. `value` is one number, or one for each channel."""
        top, left, height, width = self.inside.overlap(part).relative_to(part)
        if not height or not width:
            top = left = height = width = 0
        pixels[:top] = pixels[top + height :] = pixels[:, :left] = pixels[:, left + width :] = value


class Scattered(NamedTuple):
    """The pixels where the (H, W) uint8 `mask` is 1."""

    mask: np.ndarray

    def fill(self, pixels: np.ndarray, value: object, part: Window) -> None:
        where = self.mask[part.slices].view(bool)
        if pixels.ndim == 3 and pixels.strides[2] == pixels.itemsize:
            pixel = f"V{pixels.shape[2] * pixels.itemsize}"  # one element a pixel lets NumPy skip whole spans
            pixels, value = pixels.view(pixel)[..., 0], np.full(pixels.shape[2], value, pixels.dtype).view(pixel)
        np.copyto(pixels, np.asarray(value, pixels.dtype), where=where if pixels.ndim == 2 else where[..., None])


FillArea = Frame | Scattered


def beyond(back: Matrix, canvas: Size, size: Size) -> FillArea:
    """The pixels of a result of `size` whose centre `back` maps outside `canvas`.

    The others form one span in each row, so the work is per row, not per pixel.
    """
    height, width = size
    if is_axis_aligned(back):
        (left, right), (top, bottom) = _span(back.xx, back.x0, canvas[1]), _span(back.yy, back.y0, canvas[0])
        return Frame(Window.between(left, top, right, bottom))
    centres = np.arange(0.5, height)
    first, last = np.zeros(height), np.full(height, float(width))
    for (per_x, per_y, offset), limit in ((back[:3], canvas[1]), (back[3:], canvas[0])):
        at_zero = per_y * centres + (offset + TOLERANCE)
        if abs(per_x) < 1e-12:
            last[(at_zero < 0) | (at_zero >= limit)] = 0
        else:
            enters, leaves = (0, limit) if per_x > 0 else (limit, 0)
            first = np.maximum(first, (enters - at_zero) / per_x)
            last = np.minimum(last, (leaves - at_zero) / per_x)
    starts = np.minimum(np.ceil(first - 0.5), width)
    stops = np.maximum(np.ceil(last - 0.5), starts)
    lengths, values = np.empty((height, 3), np.intp), np.ones((height, 3), np.uint8)
    lengths[:, 0], lengths[:, 1], lengths[:, 2], values[:, 1] = starts, stops - starts, width - stops, 0
    return Scattered(values.ravel().repeat(lengths.ravel()).reshape(size))


def _span(scale: float, shift: float, limit: int) -> tuple[int, int]:
    """The first pixel whose centre lands from 0 to before `limit`, and the one after the last."""
    low, high = -(shift + TOLERANCE) / scale - 0.5, (limit - shift - TOLERANCE) / scale - 0.5
    return (math.ceil(low), math.ceil(high)) if scale > 0 else (math.ceil(high), math.ceil(low))
