"""Affine maps of the canvas.

Coordinates are continuous: pixel i spans i to i + 1. A matrix maps forwards. It is a tuple, since NumPy takes ten times
as long for so few numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from hfvision.window import Window

Bounds = tuple[float, float, float, float]

# In pixels: far above the rounding errors of a few matrix products, far below anything visible.
TOLERANCE = 1e-6
_new = tuple.__new__


class Matrix(NamedTuple):
    """The map from (x, y) to (xx * x + xy * y + x0, yx * x + yy * y + y0)."""

    xx: float
    xy: float
    x0: float
    yx: float
    yy: float
    y0: float

    def __matmul__(self, first: "Matrix") -> "Matrix":
        a, b, c, d, e, f = self
        g, h, i, j, k, m = first
        return _new(
            Matrix, (a * g + b * j, a * h + b * k, a * i + b * m + c, d * g + e * j, d * h + e * k, d * i + e * m + f)
        )

    @property
    def array(self) -> np.ndarray:
        """The entries as a (2, 3) float64 array."""
        return np.array((self[:3], self[3:]), np.float64)

    @property
    def linear(self) -> np.ndarray:
        """The (2, 2) float64 matrix without the shift, to multiply rows of x, y by."""
        return np.array(((self.xx, self.yx), (self.xy, self.yy)), np.float64)


IDENTITY = Matrix(1, 0, 0, 0, 1, 0)


def scale_and_shift(scale_x: float = 1, scale_y: float = 1, shift_x: float = 0, shift_y: float = 0) -> Matrix:
    return _new(Matrix, (scale_x, 0, shift_x, 0, scale_y, shift_y))


def invert(matrix: Matrix) -> Matrix:
    a, b, c, d, e, f = matrix
    det = a * e - b * d
    return _new(Matrix, (e / det, -b / det, (b * f - c * e) / det, -d / det, a / det, (c * d - a * f) / det))


def determinant(matrix: Matrix) -> float:
    return matrix.xx * matrix.yy - matrix.xy * matrix.yx


def is_axis_aligned(matrix: Matrix) -> bool:
    return abs(matrix.xy) + abs(matrix.yx) < 1e-12


def moves_whole_pixels(matrix: Matrix) -> bool:
    """Tell whether every pixel lands on one pixel, as under crops, flips and quarter turns."""
    a, b, c, d, e, f = matrix
    if abs(abs(a) + abs(b) - 1) + abs(abs(d) + abs(e) - 1) > 1e-9:
        return False
    return abs(a * b) + abs(d * e) + abs(c - round(c)) + abs(f - round(f)) < 1e-9


def map_points(matrix: Matrix, points: np.ndarray) -> np.ndarray:
    """Map (..., 2) x, y points."""
    return points @ matrix.linear + (matrix.x0, matrix.y0)


def map_bounds(matrix: Matrix, bounds: Bounds) -> Bounds:
    """Map an xyxy rectangle, and return the xyxy bounds of the result."""
    a, b, c, d, e, f = matrix
    left, top, right, bottom = bounds
    x, y = (left + right) / 2, (top + bottom) / 2
    half_width, half_height = (right - left) / 2, (bottom - top) / 2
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


def footprint(inverse: Matrix) -> tuple[float, float]:
    """Return how many source pixels one output pixel spans, along the source's x and y."""
    return math.hypot(inverse.xx, inverse.xy), math.hypot(inverse.yx, inverse.yy)
