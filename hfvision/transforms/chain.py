"""What a chain of warps amounts to."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from hfvision.items.window import Size, Window
from hfvision.transforms.matrices import TOLERANCE, is_axis_aligned, map_bounds, scale_and_shift
from hfvision.transforms.warps import Fill, Warp, pixel_centres, shifted


@dataclass(frozen=True, eq=False)
class Chain:
    """Warps applied one after another to a canvas of `source_size`."""

    source_size: Size
    warps: tuple[Warp, ...] = ()

    def then(self, *warps: Warp) -> "Chain":
        return Chain(self.source_size, (*self.warps, *warps))

    @property
    def size(self) -> Size:
        return self.warps[-1].size if self.warps else self.source_size

    @property
    def is_affine(self) -> bool:
        return all(warp.is_affine for warp in self.warps)

    @cached_property
    def matrix(self) -> np.ndarray:
        """Exact for an affine chain. For another it tells the scale, and whether it mirrors."""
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
            window = (
                warp.source_window(window).overlap(Window.whole(old_size)) if warp.is_affine else Window.whole(old_size)
            )
            if window.is_empty:
                break
        return window

    def forward(self, points: np.ndarray) -> np.ndarray:
        for warp in self.warps:
            points = warp.forward(points)
        return points

    def cuts(self) -> Iterator[Warp]:
        """The chain as fewer steps. A step that is upright and cuts nothing joins the next."""
        if not self.is_affine:
            yield from self.warps
            return
        matrix, old_size = scale_and_shift(), self.source_size
        for number, warp in enumerate(self.warps, 1):
            matrix = warp.matrix @ matrix
            if number == len(self.warps) or not is_axis_aligned(matrix) or _overhangs(matrix, old_size, warp.size):
                yield Warp(matrix, warp.size)
                matrix, old_size = scale_and_shift(), warp.size

    def new_pixels(self) -> list[tuple[np.ndarray, Fill]]:
        """For each warp that left gaps, in order: an (H, W) bool mask of them in the result, and its fill."""
        if not self.is_affine:
            return self._traced[1]
        return [(_beyond(back, old_size, self.size), warp.fill) for warp, back, old_size in reversed(self._gaps)]

    @property
    def has_new_pixels(self) -> bool:
        return not self.is_affine or bool(self._gaps)

    @property
    def sources(self) -> np.ndarray:
        """(H, W, 2) float32: where in `source_window` the centre of each pixel of the result comes from."""
        return self._traced[0]

    @cached_property
    def _traced(self) -> tuple[np.ndarray, list[tuple[np.ndarray, Fill]]]:
        """Follows every pixel back through the warps, which is what a chain that is no matrix needs."""
        points, gaps = pixel_centres(self.size), []
        for warp, (height, width) in self._backwards():
            points = warp.backward(points)
            if not warp.is_affine or _overhangs(warp.inverse, warp.size, (height, width)):
                gaps.append((cv2.inRange(points, (0, 0), (width - 1e-3, height - 1e-3)) == 0, warp.fill))
        corner = self.source_window.left, self.source_window.top
        return shifted(points, -corner[0], -corner[1]), [gap for gap in reversed(gaps) if gap[0].any()]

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
