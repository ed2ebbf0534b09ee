"""What a chain of warps amounts to: its matrix, the source pixels that it reads, and the pixels that it fills."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from hfvision.render.warps import (
    IDENTITY,
    TOLERANCE,
    Crop,
    Fill,
    Matrix,
    Warp,
    is_axis_aligned,
    map_bounds,
    pixel_centres,
    shift_points,
)
from hfvision.utils import lazy
from hfvision.window import Size, Window


class Frame(NamedTuple):
    """The pixels around the window `inside`."""

    inside: Window

    def fill(self, pixels: np.ndarray, value: object, part: Window) -> None:
        """Set these pixels to a number or a colour, in an (H, W, ...) array that holds that `part` of the canvas."""
        top, left, height, width = self.inside.overlap(part).relative_to(part)
        if not height or not width:
            top = left = height = width = 0
        pixels[:top] = pixels[top + height :] = pixels[:, :left] = pixels[:, left + width :] = value


class _Scattered(NamedTuple):
    """The pixels where the (H, W) uint8 `mask` is 1."""

    mask: np.ndarray

    def fill(self, pixels: np.ndarray, value: object, part: Window) -> None:
        where = self.mask[part.slices].view(bool)
        if pixels.ndim == 3 and pixels.strides[2] == pixels.itemsize:
            pixel = f"V{pixels.shape[2] * pixels.itemsize}"  # one element a pixel lets NumPy skip whole spans
            value = np.full(pixels.shape[2], value, pixels.dtype).view(pixel)
            pixels = pixels.view(pixel)[..., 0]
        np.copyto(pixels, np.asarray(value, pixels.dtype), where=where if pixels.ndim == 2 else where[..., None])


_FillArea = Frame | _Scattered


def pixels_outside(back: Matrix, canvas: Size, size: Size) -> _FillArea:
    """Return the pixels of a result of `size` whose centre `back` maps outside `canvas`.

    The others form one span in each row, so the work is per row, not per pixel.
    """
    height, width = size
    if is_axis_aligned(back):
        left, right = _span(back.xx, back.x0, canvas[1])
        top, bottom = _span(back.yy, back.y0, canvas[0])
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
    lengths = np.empty((height, 3), np.intp)
    values = np.ones((height, 3), np.uint8)
    lengths[:, 0] = starts
    lengths[:, 1] = stops - starts
    lengths[:, 2] = width - stops
    values[:, 1] = 0
    return _Scattered(values.ravel().repeat(lengths.ravel()).reshape(size))


def _span(scale: float, shift: float, limit: int) -> tuple[int, int]:
    """Return the first pixel whose centre lands from 0 to before `limit`, and the one after the last."""
    low, high = -(shift + TOLERANCE) / scale - 0.5, (limit - shift - TOLERANCE) / scale - 0.5
    return (math.ceil(low), math.ceil(high)) if scale > 0 else (math.ceil(high), math.ceil(low))


class Chain:
    """Warps applied one after another to a canvas of `source_size`. It is never changed.

    Attributes:
        size: The size of the last canvas.
        matrix: Exact for an affine chain. For another it tells the scale, and whether it mirrors.
        sampler: The warp whose interpolation the chain uses: the first that resamples.
    """

    def __init__(self, source_size: Size, warps: tuple[Warp, ...] = ()) -> None:
        self.source_size = self.size = source_size
        self.warps = warps
        self.matrix = IDENTITY
        self.is_affine = True
        self.sampler: Warp | None = None
        for warp in warps:
            self._add(warp)

    def then(self, *warps: Warp) -> "Chain":
        chain = object.__new__(Chain)
        chain.source_size = self.source_size
        chain.warps = self.warps + warps
        chain.size = self.size
        chain.matrix = self.matrix
        chain.is_affine = self.is_affine
        chain.sampler = self.sampler
        for warp in warps:
            chain._add(warp)
        return chain

    def _add(self, warp: Warp) -> None:
        self.size = warp.size
        self.matrix = warp.matrix if self.matrix is IDENTITY else warp.matrix @ self.matrix
        self.is_affine = self.is_affine and warp.is_affine
        if self.sampler is None and warp.resamples:
            self.sampler = warp

    @lazy
    def source_window(self) -> Window:
        """The source pixels that the result is made from. Nothing that a crop removed is among them."""
        left = top = 0
        bottom, right = self.size
        for warp, (height, width) in self._backwards():
            if not warp.is_affine:
                left, top, right, bottom = 0, 0, width, height
                continue
            left, top, right, bottom = warp.source_edges(left, top, right, bottom)
            left, right = (left if left > 0 else 0), (right if right < width else width)
            top, bottom = (top if top > 0 else 0), (bottom if bottom < height else height)
            if left >= right or top >= bottom:
                break
        return Window.between(left, top, right, bottom)

    @property
    def is_bilinear_affine(self) -> bool:
        return self.is_affine and (self.sampler is None or self.sampler.interpolation == "bilinear")

    @property
    def only_shifts(self) -> bool:
        """Whether all its warps are crops and pads."""
        return all(type(warp) is Crop for warp in self.warps)

    def forward(self, points: np.ndarray) -> np.ndarray:
        for warp in self.warps:
            points = warp.forward(points)
        return points

    def cuts(self) -> Iterator[Warp]:
        """Yield the chain as fewer warps: one that is upright and cuts nothing is joined to the next."""
        if not self.is_affine:
            yield from self.warps
            return
        matrix = IDENTITY
        old_size = self.source_size
        for number, warp in enumerate(self.warps, 1):
            matrix = warp.matrix @ matrix
            if number == len(self.warps) or not is_axis_aligned(matrix) or _overhangs(matrix, old_size, warp.size):
                yield Warp(matrix, warp.size)
                matrix = IDENTITY
                old_size = warp.size

    @lazy
    def new_pixels(self) -> list[tuple[_FillArea, Fill]]:
        """The area in the result and the fill of each warp that brings in new pixels, in order."""
        if not self.is_affine:
            return self._traced[1]
        return [
            (pixels_outside(back, old_size, self.size), warp.fill)
            for warp, back, old_size in reversed(self.filling_warps)
        ]

    def clear_new_pixels(self, mask: np.ndarray, window: Window) -> None:
        """Set the new pixels to 0, in a contiguous uint8 mask that holds that window of the result."""
        if not self.is_affine:
            for area, _ in self.new_pixels:
                area.fill(mask, 0, window)
        elif self.filling_warps:
            from hfvision.render.box_kernels import clear_outside

            clear_outside(mask, window.top, window.left, self._clips)

    @lazy
    def _clips(self) -> np.ndarray:
        return np.array([(*back, *old_size) for _, back, old_size in self.filling_warps], np.float64)

    @property
    def has_new_pixels(self) -> bool:
        return not self.is_affine or bool(self.filling_warps)

    @property
    def sources(self) -> np.ndarray:
        """The (H, W, 2) float32 point in `source_window` that each pixel of the result comes from."""
        return self._traced[0]

    @lazy
    def _traced(self) -> tuple[np.ndarray, list[tuple[_FillArea, Fill]]]:
        """The sources and the new pixels of a nonlinear chain, found by following every pixel back through it."""
        points = pixel_centres(self.size)
        areas = list[tuple[_FillArea, Fill]]()
        for warp, (height, width) in self._backwards():
            points = warp.backward(points)
            if not warp.is_affine or _overhangs(warp.inverse, warp.size, (height, width)):
                outside = cv2.inRange(points, (0, 0), (width - 1e-3, height - 1e-3)) == 0
                if outside.any():
                    areas.append((_Scattered(outside.view(np.uint8)), warp.fill))
        return shift_points(points, -self.source_window.left, -self.source_window.top), areas[::-1]

    @lazy
    def filling_warps(self) -> list[tuple[Warp, Matrix, Size]]:
        """The warps that bring in new pixels, last first, each with the way back to its input and that input's size."""
        warps = []
        back = IDENTITY
        passed = list[Warp]()  # most bring in nothing, and the way back need not reach those that come first
        for warp, old_size in self._backwards():
            passed.append(warp)
            if _overhangs(warp.inverse, warp.size, old_size):
                for later in passed:
                    back = later.inverse @ back
                passed.clear()
                if _overhangs(back, self.size, old_size):
                    warps.append((warp, back, old_size))
        return warps

    def _backwards(self) -> list[tuple[Warp, Size]]:
        """Return each warp with the size of the canvas before it, last first."""
        warps = self.warps
        return [(warps[n], warps[n - 1].size if n else self.source_size) for n in range(len(warps) - 1, -1, -1)]


def _overhangs(matrix: Matrix, size: Size, canvas: Size) -> bool:
    """Tell whether `matrix` maps any part of a canvas of `size` outside `canvas`."""
    xx, xy, x0, yx, yy, y0 = matrix
    height, width = size
    if xy or yx:
        left, top, right, bottom = map_bounds(matrix, (0, 0, width, height))
    else:
        left, right = (x0, x0 + xx * width) if xx > 0 else (x0 + xx * width, x0)
        top, bottom = (y0, y0 + yy * height) if yy > 0 else (y0 + yy * height, y0)
    return left < -TOLERANCE or top < -TOLERANCE or right > canvas[1] + TOLERANCE or bottom > canvas[0] + TOLERANCE
