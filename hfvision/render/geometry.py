"""The warp of each geometric transform and function, given the canvas and explicit parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import cv2
import numpy as np

from hfvision.render.matrices import IDENTITY, Matrix, map_bounds, scale_and_shift
from hfvision.render.nonlinear import Displacement, EdgePad, Perspective
from hfvision.render.warps import Fill, Interpolation, Margins, Warp, crop_to
from hfvision.window import Size, Window

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
Point = Sequence[float]


def resize(old: Size, new: Size, interpolation: Interpolation, antialias: bool) -> Warp:
    height, width = max(new[0], 1), max(new[1], 1)
    return Warp(scale_and_shift(width / old[1], height / old[0]), (height, width), interpolation, antialias)


def center_crop(old: Size, new: Size) -> Warp:
    """A canvas that is too small is padded, with any odd pixel on the right and at the bottom."""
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
    size: Size, angle: float, translate: Point, scale: float, shear: Point, center: Point | None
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
    size: Size, angle: float, expand: bool, center: Point | None, interpolation: Interpolation, fill: Fill
) -> Warp:
    """Counter-clockwise. With `expand` the canvas grows about its middle, and `center` makes no difference."""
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
    """Takes four (4, 2) x, y points to four others. None if that would fold the canvas over, or flatten it."""
    homography = cv2.getPerspectiveTransform(starts.astype(np.float32), ends.astype(np.float32))
    corners = np.array([(x, y, 1) for x in (0, size[1]) for y in (0, size[0])])
    centre = corners.mean(axis=0)
    if not (depth := homography[2] @ centre) or (corners @ homography[2] / depth).min() < 1e-6:
        return None
    homography = homography / depth
    lands = (homography @ centre)[:2]
    slope = homography[:2, :2] - np.outer(lands, homography[2, :2])
    if not abs(np.linalg.det(slope)) > 1e-9:
        return None
    tangent = Matrix(*np.column_stack((slope, lands - slope @ centre[:2])).ravel().tolist())
    return Perspective(tangent, size, interpolation, fill=fill, homography=homography)


def displace(size: Size, make_offsets: Callable[[], np.ndarray], interpolation: Interpolation, fill: Fill) -> Warp:
    return Displacement(IDENTITY, size, interpolation, fill=fill, make_offsets=make_offsets)
