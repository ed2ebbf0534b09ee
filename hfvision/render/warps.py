"""Geometric operations: affine matrices, affine and nonlinear warps, and the warp of each geometric transform.

Coordinates are continuous: pixel i spans i to i + 1. A matrix maps forwards. It is a tuple, since NumPy takes ten times
as long for so few numbers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import cv2
import numpy as np

from hfvision.utils import lazy
from hfvision.window import Size, Window

Bounds = tuple[float, float, float, float]

# In pixels: far above the rounding errors of a few matrix products, far below anything visible.
TOLERANCE = 1e-6
_new = tuple.__new__

Interpolation = Literal["nearest", "bilinear", "bicubic"]
Fill = tuple[int, int, int]
Margins = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
_Point = Sequence[float]

_KERNEL_REACH = {"nearest": 0, "bilinear": 1, "bicubic": 2}
_INVERSION_ROUNDS = 12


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
        """Map (..., 2) x, y points from the old canvas to the new one."""
        return map_points(self.matrix, points)

    def backward(self, points: np.ndarray) -> np.ndarray:
        """Map (H, W, 2) float32 points from the new canvas to the old one."""
        return cv2.transform(points, self.inverse.array)

    def inverted(self, old_size: Size) -> "Warp":
        return replace(self, matrix=self.inverse, size=old_size)

    def source_edges(self, left: int, top: int, right: int, bottom: int) -> tuple[int, int, int, int]:
        """Return the edges of the old canvas's pixels that those of the new one are sampled from, without clipping."""
        inverse = self.inverse
        margin = _KERNEL_REACH[self.interpolation] * math.ceil(max(footprint(inverse))) if self.resamples else 0
        low_x, low_y, high_x, high_y = map_bounds(inverse, (left, top, right, bottom))
        return (
            math.floor(low_x + TOLERANCE) - margin,
            math.floor(low_y + TOLERANCE) - margin,
            math.ceil(high_x - TOLERANCE) + margin,
            math.ceil(high_y - TOLERANCE) + margin,
        )


class Crop(Warp):
    """A shift by whole pixels, which needs no arithmetic but on windows."""

    resamples = False

    @lazy
    def inverse(self) -> Matrix:
        return scale_and_shift(1, 1, -self.matrix.x0, -self.matrix.y0)

    def source_edges(self, left: int, top: int, right: int, bottom: int) -> tuple[int, int, int, int]:
        x, y = int(self.matrix.x0), int(self.matrix.y0)
        return left - x, top - y, right - x, bottom - y


class LastResize(Warp):
    """A resize of the whole canvas that joins the resampling before it, and so comes before its colour operations."""


def crop_to(window: Window, fill: Fill = (0, 0, 0)) -> Warp:
    """Return the crop to a window, which may reach beyond the canvas."""
    return Crop(scale_and_shift(1, 1, -window.left, -window.top), window.size, "bilinear", True, fill)


def pixel_centres(size: Size) -> np.ndarray:
    """Return the x, y of each pixel's centre, as (H, W, 2) float32."""
    centres = np.empty((*size, 2), np.float32)
    centres[..., 0] = np.arange(0.5, size[1])
    centres[..., 1] = np.arange(0.5, size[0])[:, None]
    return centres


def shift_points(points: np.ndarray, x: float, y: float) -> np.ndarray:
    """Shift (H, W, 2) float32 points without NumPy's broadcasting, which is slow along so short an axis."""
    return cv2.transform(points, scale_and_shift(1, 1, x, y).array)


@dataclass(eq=False, kw_only=True)
class _Perspective(Warp):
    """A warp by a (3, 3) `homography`, which maps forwards, with a positive third coordinate all over the canvas."""

    is_affine: ClassVar[bool] = False
    homography: np.ndarray

    def forward(self, points: np.ndarray) -> np.ndarray:
        mapped = points @ self.homography[:, :2].T + self.homography[:, 2]
        return mapped[..., :2] / np.maximum(mapped[..., 2:], 1e-9)

    def backward(self, points: np.ndarray) -> np.ndarray:
        return cv2.perspectiveTransform(points, np.linalg.inv(self.homography))

    def inverted(self, old_size: Size) -> Warp:
        return replace(self, matrix=self.inverse, size=old_size, homography=np.linalg.inv(self.homography))


@dataclass(eq=False, kw_only=True)
class _Displacement(Warp):
    """A warp in which each pixel shows what lay an offset away. `make_offsets` gives (H, W, 2) float32 x, y."""

    is_affine: ClassVar[bool] = False
    make_offsets: Callable[[], np.ndarray]
    undoes: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_offsets"}

    def forward(self, points: np.ndarray) -> np.ndarray:
        # OpenCV takes fewer than 2^15 rows and columns.
        rows = np.resize(points.astype(np.float32), (-(-points.size // 512) or 1, 256, 2))
        moved = self._pull(rows) if self.undoes else self._push(rows)
        return moved.ravel()[: points.size].reshape(points.shape).astype(np.float64)

    def backward(self, points: np.ndarray) -> np.ndarray:
        return self._push(points) if self.undoes else self._pull(points)

    def inverted(self, old_size: Size) -> Warp:
        return replace(self, undoes=not self.undoes)

    @lazy
    def _offsets(self) -> np.ndarray:
        return self.make_offsets()

    def _offsets_at(self, points: np.ndarray) -> np.ndarray:
        indices = shift_points(points, -0.5, -0.5)
        return cv2.remap(self._offsets, indices, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def _pull(self, points: np.ndarray) -> np.ndarray:
        return points + self._offsets_at(points)

    def _push(self, points: np.ndarray) -> np.ndarray:
        """Find the points that `_pull` takes to these. Damped steps settle even where the field is steep."""
        found = points - self._offsets_at(points)
        for _ in range(_INVERSION_ROUNDS):
            found += 0.7 * (points - self._pull(found))
        return found


@dataclass(eq=False, kw_only=True)
class EdgePad(Warp):
    """Padding with the image's own pixels. To a target they are new pixels like any other."""

    is_affine: ClassVar[bool] = False
    margins: Margins
    mode: Literal["edge", "reflect", "symmetric"]
    resamples = False

    @property
    def for_targets(self) -> Warp:
        return Warp(self.matrix, self.size)

    def backward(self, points: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.margins
        points = shift_points(points, -left, -top)
        for axis, length in enumerate((self.size[1] - left - right, self.size[0] - top - bottom)):
            # "reflect" mirrors about the centres of the outer pixels, and "symmetric" about their edges.
            low, high = (0, length) if self.mode == "symmetric" else (0.5, length - 0.5)
            values = points[..., axis]
            if self.mode != "edge" and high > low:
                values = high - np.abs((values - low) % (2 * (high - low)) - (high - low))
            points[..., axis] = values.clip(0.5, length - 0.5)
        return points


def resize(old: Size, new: Size, interpolation: Interpolation, antialias: bool) -> Warp:
    height, width = max(new[0], 1), max(new[1], 1)
    return Warp(scale_and_shift(width / old[1], height / old[0]), (height, width), interpolation, antialias)


def center_crop(old: Size, new: Size) -> Warp:
    """Return the crop of the middle. A canvas that is too small is padded, with any odd pixel right and below."""
    top, left = (
        round((has - wants) / 2) if has >= wants else -((wants - has) // 2) for has, wants in zip(old, new, strict=True)
    )
    return crop_to(Window(top, left, *new))


def pad(old: Size, margins: Margins, fill: Fill, mode: PaddingMode = "constant") -> Warp:
    left, top, right, bottom = margins
    warp = crop_to(Window(-top, -left, old[0] + top + bottom, old[1] + left + right), fill)
    if mode == "constant" or not any(margins):
        return warp
    return EdgePad(warp.matrix, warp.size, margins=margins, mode=mode)


def affine_matrix(
    size: Size, angle: float, translate: _Point, scale: float, shear: _Point, center: _Point | None
) -> Matrix:
    """Shear, scale and turn clockwise about `center`, then shift. Angles are in degrees."""
    x, y = center or (size[1] / 2, size[0] / 2)
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    slant_x, slant_y = (math.tan(math.radians(degrees)) for degrees in shear)
    turn = Matrix(cos, -sin, 0, sin, cos, 0)
    shear_x_then_y = Matrix(1, -slant_x, 0, -slant_y, 1 + slant_x * slant_y, 0)
    place = scale_and_shift(scale, scale, x + translate[0], y + translate[1])
    return place @ turn @ shear_x_then_y @ scale_and_shift(1, 1, -x, -y)


def rotate(
    size: Size, angle: float, expand: bool, center: _Point | None, interpolation: Interpolation, fill: Fill
) -> Warp:
    """Return a counter-clockwise turn. With `expand` the canvas grows about its middle, and `center` is ignored."""
    matrix = affine_matrix(size, -angle, (0, 0), 1, (0, 0), None if expand else center)
    if not expand:
        return Warp(matrix, size, interpolation, fill=fill)
    left, top, right, bottom = (round(edge, 4) for edge in map_bounds(matrix, (0, 0, size[1], size[0])))
    height, width = math.ceil(bottom) - math.floor(top), math.ceil(right) - math.floor(left)
    if angle % 90 == 0:
        height, width = round(bottom - top), round(right - left)
    centring = scale_and_shift(1, 1, (width - size[1]) / 2, (height - size[0]) / 2)
    return Warp(centring @ matrix, (height, width), interpolation, fill=fill)


def perspective(
    size: Size, starts: np.ndarray, ends: np.ndarray, interpolation: Interpolation, fill: Fill
) -> Warp | None:
    """Return the warp of the (4, 2) points `starts` to `ends`, or None if it would fold or flatten the canvas."""
    homography = cv2.getPerspectiveTransform(starts.astype(np.float32), ends.astype(np.float32))
    corners = np.array([(x, y, 1) for x in (0, size[1]) for y in (0, size[0])])
    centre = corners.mean(axis=0)
    depth = homography[2] @ centre
    if not depth or (corners @ homography[2] / depth).min() < 1e-6:
        return None
    homography = homography / depth
    lands = (homography @ centre)[:2]
    slope = homography[:2, :2] - np.outer(lands, homography[2, :2])
    if not abs(np.linalg.det(slope)) > 1e-9:
        return None
    tangent = Matrix(*np.column_stack((slope, lands - slope @ centre[:2])).ravel().tolist())
    return _Perspective(tangent, size, interpolation, fill=fill, homography=homography)


def displace(size: Size, make_offsets: Callable[[], np.ndarray], interpolation: Interpolation, fill: Fill) -> Warp:
    return _Displacement(IDENTITY, size, interpolation, fill=fill, make_offsets=make_offsets)
