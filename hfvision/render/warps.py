"""The geometric operation. Coordinates are continuous: pixel i spans i to i + 1."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import cv2
import numpy as np

from hfvision.lazy import lazy
from hfvision.render.matrices import (
    Matrix,
    enclosing_window,
    footprint,
    invert,
    map_bounds,
    map_points,
    moves_whole_pixels,
    scale_and_shift,
)
from hfvision.window import Size, Window

Interpolation = Literal["nearest", "bilinear", "bicubic"]
Fill = tuple[int, int, int]
Margins = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

_KERNEL_REACH = {"nearest": 0, "bilinear": 1, "bicubic": 2}


@dataclass(eq=False)
class Warp:
    """Map the canvas by `matrix` onto a new one of `size`. What falls outside is gone; new pixels get `fill`.

    A subclass that is not affine says how points move, and has the nearest affine map as its `matrix`.
    """

    is_affine: ClassVar[bool] = True

    matrix: Matrix
    size: Size
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    fill: Fill = (0, 0, 0)

    @lazy
    def inverse(self) -> Matrix:
        return invert(self.matrix)

    @lazy
    def resamples(self) -> bool:
        return not self.is_affine or not moves_whole_pixels(self.matrix)

    @property
    def for_targets(self) -> "Warp":
        return self

    def forward(self, points: np.ndarray) -> np.ndarray:
        """Where (..., 2) x, y points of the old canvas land."""
        return map_points(self.matrix, points)

    def backward(self, points: np.ndarray) -> np.ndarray:
        """Where (H, W, 2) float32 points of the new canvas come from."""
        return cv2.transform(points, self.inverse.array)

    def inverted(self, old_size: Size) -> "Warp":
        return replace(self, matrix=self.inverse, size=old_size)

    def source_window(self, window: Window) -> Window:
        """The window of the old canvas that `window` of the new one is sampled from, without clipping."""
        margin = _KERNEL_REACH[self.interpolation] * math.ceil(max(footprint(self.inverse))) if self.resamples else 0
        return enclosing_window(map_bounds(self.inverse, window.xyxy), margin)


class Crop(Warp):
    """A shift by whole pixels, which needs no arithmetic but on windows."""

    resamples = False

    def source_window(self, window: Window) -> Window:
        return Window(window.top - int(self.matrix.y0), window.left - int(self.matrix.x0), window.height, window.width)


class LastResize(Warp):
    """A resize of the whole canvas that joins the resampling before it, and so comes before its colour operations."""


def crop_to(window: Window, fill: Fill = (0, 0, 0)) -> Warp:
    """The window may reach beyond the canvas."""
    return Crop(scale_and_shift(1, 1, -window.left, -window.top), window.size, "bilinear", True, fill)


def pixel_centres(size: Size) -> np.ndarray:
    """(H, W, 2) float32 x, y."""
    centres = np.empty((*size, 2), np.float32)
    centres[..., 0], centres[..., 1] = np.arange(0.5, size[1]), np.arange(0.5, size[0])[:, None]
    return centres


def shifted(points: np.ndarray, x: float, y: float) -> np.ndarray:
    """Shifts (H, W, 2) float32 points without NumPy's broadcasting, which is slow along so short an axis."""
    return cv2.transform(points, scale_and_shift(1, 1, x, y).array)
