"""Affine maps of the canvas.

Coordinates are continuous: pixel i spans i to i + 1. A matrix is (3, 3) float64 and maps (x, y, 1) forwards.
"""

import math

import numpy as np

from hfvision.items.window import Window

Bounds = tuple[float, float, float, float]

# In pixels: far above the rounding errors of a few matrix products, far below anything visible.
TOLERANCE = 1e-6


def scale_and_shift(scale_x: float = 1, scale_y: float = 1, shift_x: float = 0, shift_y: float = 0) -> np.ndarray:
    return np.array(((scale_x, 0, shift_x), (0, scale_y, shift_y), (0, 0, 1)), np.float64)


def invert(matrix: np.ndarray) -> np.ndarray:
    (a, b, c), (d, e, f), _ = matrix.tolist()
    det = a * e - b * d
    return np.array(((e / det, -b / det, (b * f - c * e) / det), (-d / det, a / det, (c * d - a * f) / det), (0, 0, 1)))


def determinant(matrix: np.ndarray) -> float:
    (a, b, _), (d, e, _), _ = matrix.tolist()
    return a * e - b * d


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
