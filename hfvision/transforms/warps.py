"""The geometric operation, and what a chain of them amounts to.

Coordinates are continuous: pixel i spans i to i + 1. A matrix is (3, 3) float64 and maps (x, y, 1) forwards.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from hfvision.items.window import Size, Window

Interpolation = Literal["nearest", "bilinear", "bicubic"]
Fill = tuple[int, int, int]
Bounds = tuple[float, float, float, float]

# In pixels: far above the rounding errors of a few matrix products, far below anything visible.
TOLERANCE = 1e-6
_KERNEL_REACH = {"nearest": 0, "bilinear": 1, "bicubic": 2}


def scale_and_shift(scale_x: float = 1, scale_y: float = 1, shift_x: float = 0, shift_y: float = 0) -> np.ndarray:
    return np.array(((scale_x, 0, shift_x), (0, scale_y, shift_y), (0, 0, 1)), np.float64)


def invert(matrix: np.ndarray) -> np.ndarray:
    (a, b, c), (d, e, f), _ = matrix.tolist()
    det = a * e - b * d
    return np.array(((e / det, -b / det, (b * f - c * e) / det), (-d / det, a / det, (c * d - a * f) / det), (0, 0, 1)))


def is_axis_aligned(matrix: np.ndarray) -> bool:
    return abs(matrix.item(0, 1)) + abs(matrix.item(1, 0)) < 1e-12


def moves_whole_pixels(matrix: np.ndarray) -> bool:
    """Whether every pixel lands on one pixel, as under crops, flips and quarter turns."""
    (a, b, c), (d, e, f), _ = matrix.tolist()
    if abs(abs(a) + abs(b) - 1) + abs(abs(d) + abs(e) - 1) > 1e-9:
        return False
    return abs(a * b) + abs(d * e) + abs(c - round(c)) + abs(f - round(f)) < 1e-9


def map_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(..., 2) x, y points."""
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def map_bounds(matrix: np.ndarray, bounds: Bounds) -> Bounds:
    """The xyxy bounds of a mapped xyxy rectangle."""
    (a, b, c), (d, e, f), _ = matrix.tolist()
    left, top, right, bottom = bounds
    x, y, half_width, half_height = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    x, y = a * x + b * y + c, d * x + e * y + f
    reach_x, reach_y = abs(a) * half_width + abs(b) * half_height, abs(d) * half_width + abs(e) * half_height
    return x - reach_x, y - reach_y, x + reach_x, y + reach_y


def enclosing_window(bounds: Bounds, margin: int = 0) -> Window:
    left, top, right, bottom = bounds
    return Window.between(
        math.floor(left + TOLERANCE) - margin,
        math.floor(top + TOLERANCE) - margin,
        math.ceil(right - TOLERANCE) + margin,
        math.ceil(bottom - TOLERANCE) + margin,
    )


def footprint(inverse: np.ndarray) -> tuple[float, float]:
    """How many source pixels one output pixel spans, along the source's x and y."""
    (a, b, _), (d, e, _), _ = inverse.tolist()
    return math.hypot(a, b), math.hypot(d, e)


@dataclass(frozen=True, eq=False)
class Warp:
    """Map the canvas by `matrix` onto a new one of `size`. What falls outside is gone; new pixels get `fill`."""

    matrix: np.ndarray
    size: Size
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    fill: Fill = (0, 0, 0)

    @cached_property
    def inverse(self) -> np.ndarray:
        return invert(self.matrix)

    @cached_property
    def resamples(self) -> bool:
        return not moves_whole_pixels(self.matrix)

    def source_window(self, window: Window) -> Window:
        """The pixels of the old canvas, were it endless, that those in `window` of the new one are made from."""
        margin = _KERNEL_REACH[self.interpolation] * math.ceil(max(footprint(self.inverse))) if self.resamples else 0
        return enclosing_window(map_bounds(self.inverse, window.xyxy), margin)


@dataclass(frozen=True, eq=False)
class Chain:
    """Warps applied one after another to a canvas of `source_size`."""

    source_size: Size
    warps: tuple[Warp, ...] = ()

    def then(self, warp: Warp) -> "Chain":
        return Chain(self.source_size, (*self.warps, warp))

    @property
    def size(self) -> Size:
        return self.warps[-1].size if self.warps else self.source_size

    @cached_property
    def matrix(self) -> np.ndarray:
        matrix = scale_and_shift()
        for warp in self.warps:
            matrix = warp.matrix @ matrix
        return matrix

    @property
    def sampler(self) -> Warp | None:
        """The warp whose interpolation the chain uses: the first that resamples."""
        return next((warp for warp in self.warps if warp.resamples), None)

    @cached_property
    def source_window(self) -> Window:
        """The source pixels that the result is made from. Nothing that a crop removed is among them."""
        window = Window.whole(self.size)
        for warp, old_size in self._backwards():
            window = warp.source_window(window).overlap(Window.whole(old_size))
            if window.is_empty:
                break
        return window

    def cuts(self) -> Iterator[tuple[np.ndarray, Size]]:
        """The chain as fewer (matrix, canvas size) steps. A step that is upright and cuts nothing joins the next."""
        matrix, old_size = scale_and_shift(), self.source_size
        for number, warp in enumerate(self.warps, 1):
            matrix = warp.matrix @ matrix
            if number == len(self.warps) or not is_axis_aligned(matrix) or _overhangs(matrix, old_size, warp.size):
                yield matrix, warp.size
                matrix, old_size = scale_and_shift(), warp.size

    def new_pixels(self) -> list[tuple[np.ndarray, Fill]]:
        """For each warp that left gaps, in order: an (H, W) bool mask of them in the result, and its fill."""
        return [(_beyond(back, old_size, self.size), warp.fill) for warp, back, old_size in reversed(self._gaps)]

    @property
    def has_new_pixels(self) -> bool:
        return bool(self._gaps)

    @cached_property
    def _gaps(self) -> list[tuple[Warp, np.ndarray, Size]]:
        gaps, back = [], scale_and_shift()
        for warp, old_size in self._backwards():
            back = warp.inverse @ back
            if _overhangs(back, self.size, old_size) and _overhangs(warp.inverse, warp.size, old_size):
                gaps.append((warp, back, old_size))
        return gaps

    def _backwards(self) -> Iterator[tuple[Warp, Size]]:
        """Each warp with the size of the canvas before it, last first."""
        old_sizes = [self.source_size, *(warp.size for warp in self.warps)][:-1]
        return zip(reversed(self.warps), reversed(old_sizes), strict=True)


def _overhangs(matrix: np.ndarray, size: Size, canvas: Size) -> bool:
    """Whether `matrix` maps any part of a canvas of `size` outside `canvas`."""
    left, top, right, bottom = map_bounds(matrix, (0, 0, size[1], size[0]))
    return min(left, top, canvas[1] - right, canvas[0] - bottom) < -TOLERANCE


def _beyond(back: np.ndarray, canvas: Size, size: Size) -> np.ndarray:
    """A bool mask of `size`: the pixels whose centre `back` maps outside `canvas`.

    The others form one span in each row, so the work is per row, not per pixel.
    """
    height, width = size
    centres = np.arange(0.5, height)
    first, last = np.zeros(height), np.full(height, float(width))
    for (per_x, per_y, offset), limit in zip(back.tolist(), canvas[::-1], strict=False):
        at_zero = per_y * centres + (offset + TOLERANCE)
        if abs(per_x) < 1e-12:
            last[(at_zero < 0) | (at_zero >= limit)] = 0
        else:
            enters, leaves = (0, limit) if per_x > 0 else (limit, 0)
            first = np.maximum(first, (enters - at_zero) / per_x)
            last = np.minimum(last, (leaves - at_zero) / per_x)
    starts = np.minimum(np.ceil(first - 0.5), width)
    stops = np.maximum(np.ceil(last - 0.5), starts)
    lengths = np.empty((height, 3), np.intp)
    lengths[:, 0], lengths[:, 1], lengths[:, 2] = starts, stops - starts, width - stops
    return np.tile((True, False, True), height).repeat(lengths.ravel()).reshape(size)
