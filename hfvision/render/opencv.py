"""Resamples with OpenCV what is no RGB photo, or is not bilinear and affine, and keeps no-data out of the mix."""

import math
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from hfvision.data.raster import Raster, missing_values
from hfvision.render.batch_plan import RenderSource, choose_source, prefilter
from hfvision.render.chain import Chain
from hfvision.render.warps import (
    TOLERANCE,
    Fill,
    Interpolation,
    Matrix,
    enclosing_window,
    invert,
    is_axis_aligned,
    map_bounds,
    scale_and_shift,
    shift_points,
)
from hfvision.window import Window

_Kernel = Callable[[np.ndarray, np.ndarray], object]  # takes (h, w, C) pixels, and the (H, W, C) array for its result

_BANDS_AT_ONCE = 4  # many of OpenCV's kernels take no more
_WARP_FLAGS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_RESIZE_FLAGS = {**_WARP_FLAGS, "nearest": cv2.INTER_NEAREST_EXACT}
_BORDER = 2  # as far as the widest kernel reaches


def run_on_bands(kernel: _Kernel, pixels: np.ndarray, nodata: float | None, out: np.ndarray, blends: bool) -> None:
    """Run a kernel on any number of bands. If it `blends`, a result is a mean of valid values alone.

    The result is no-data where half or more of what went into it was.
    """
    for first in range(0, pixels.shape[2], _BANDS_AT_ONCE):
        given = pixels[..., first : first + _BANDS_AT_ONCE]
        wanted = out[..., first : first + _BANDS_AT_ONCE]
        if not blends:
            wanted[...] = _run_as(kernel, given, given.dtype, wanted)
        elif (missing := missing_values(given, nodata)) is None:
            wanted[...] = as_valid(_run_as(kernel, given, np.float32, wanted), out.dtype, nodata)
        else:
            weights = _run_as(kernel, ~missing, np.float32, wanted)
            means = _run_as(kernel, np.where(missing, 0, given), np.float32, wanted) / np.maximum(weights, 0.5)
            wanted[...] = as_valid(means, out.dtype, nodata)
            wanted[weights <= 0.5] = np.nan if nodata is None else nodata


def _run_as(kernel: _Kernel, pixels: np.ndarray, dtype: np.dtype | type, like: np.ndarray) -> np.ndarray:
    result = np.zeros(like.shape, dtype)
    kernel(np.ascontiguousarray(pixels, dtype), result)
    return result


def as_valid(values: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    """Cast float32 values to `dtype`. A valid value that equals no-data moves to the next one, as in GDAL."""
    if dtype.kind == "f":
        if nodata is not None:  # next to 0 lie numbers that are slow to compute with
            values[values == nodata] = np.nextafter(np.float32(nodata), 0) if nodata else np.finfo(dtype).tiny
        return values
    rounded = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    if nodata is not None:
        rounded[rounded == nodata] = nodata - 1 if nodata == np.iinfo(dtype).max else nodata + 1
    return rounded


def resample(source: Raster, chain: Chain, out: np.ndarray) -> None:
    """Write `source`, warped by `chain`, into the (H, W, C) array `out`."""
    if chain.only_shifts and len(fills := {warp.fill for warp in chain.warps}) <= 1:
        _copy(source, chain, fills.pop() if fills else (0, 0, 0), out)
        return
    window = chain.source_window
    if window.is_empty:
        out[...] = 0
    else:
        sampler = chain.sampler
        interpolation = sampler.interpolation if sampler else "nearest"
        antialias = bool(sampler and sampler.antialias) and interpolation != "nearest"
        sampled, back = choose_source(source, window, invert(chain.matrix), antialias, may_reduce=chain.is_affine)
        pixels = sampled.raster.read(sampled.window)
        kernel = partial(_sample, sampled, back, chain, interpolation)
        if source.kind == "photo":
            kernel(pixels, out)
        else:
            run_on_bands(kernel, pixels, source.nodata, out, blends=interpolation != "nearest")
    for area, fill in chain.new_pixels:
        area.fill(out, fill_value(source, fill), Window.whole(chain.size))


def _sample(
    sampled: RenderSource, back: Matrix, chain: Chain, interpolation: Interpolation, pixels: np.ndarray, out: np.ndarray
) -> None:
    shrunk_by = 1, 1
    if sampled.spans:
        pixels, shrunk_by = prefilter(pixels, sampled.spans, sampled.reduced_by)
    matrix = invert(back) @ scale_and_shift(*shrunk_by)
    if not chain.is_affine:
        _remap(pixels, chain.sources, shrunk_by, interpolation, out)
    elif target := _resize_target(pixels, matrix, out):
        _resize(pixels, matrix, interpolation, out[target.slices])
    else:
        _warp(pixels, matrix, interpolation, out)


def _copy(source: Raster, chain: Chain, fill: Fill, out: np.ndarray) -> None:
    """Render a chain of crops, and of pads that all have one `fill`, by copying."""
    window = chain.source_window
    if window.size != chain.size:
        out[...] = fill_value(source, fill)
    if not window.is_empty:
        top, left = window.top + int(chain.matrix.y0), window.left + int(chain.matrix.x0)
        source.read_into(window, out[top : top + window.height, left : left + window.width])


def fill_value(source: Raster, fill: Fill) -> float | Fill:
    """Return the value of new pixels: the transform's `fill` for integer images without no-data, else the raster's.

    It is one number where that will do, since NumPy fills with it many times faster.
    """
    if source.kind != "photo" and (source.kind != "bands" or source.nodata is not None or source.dtype.kind == "f"):
        return source.fill
    if source.channels == 1 or fill[0] == fill[1] == fill[2]:
        return int(fill[0])
    if source.channels != 3:
        raise ValueError(f"An image of {source.channels} bands takes one number as its fill, not the colour {fill}.")
    return fill


def warp_affine(
    pixels: np.ndarray, matrix: Matrix, flags: int, out: np.ndarray, border: int = cv2.BORDER_CONSTANT
) -> None:
    """Run OpenCV's affine warp in our coordinates. OpenCV puts the centre of pixel i at i, not at i + 0.5."""
    back = scale_and_shift(1, 1, -0.5, -0.5) @ invert(matrix) @ scale_and_shift(1, 1, 0.5, 0.5)
    cv2.warpAffine(
        pixels, back.array, (out.shape[1], out.shape[0]), dst=out, flags=flags | cv2.WARP_INVERSE_MAP, borderMode=border
    )


def _resize_target(pixels: np.ndarray, matrix: Matrix, out: np.ndarray) -> Window | None:
    """Return the window of `out` that `pixels` fill exactly, if a plain resize can do the work."""
    if not is_axis_aligned(matrix):
        return None
    bounds = map_bounds(matrix, (0, 0, pixels.shape[1], pixels.shape[0]))
    target = enclosing_window(bounds)
    fits = target.overlap(Window(0, 0, *out.shape[:2])) == target and not target.is_empty
    return target if fits and math.dist(bounds, target.xyxy) < 2 * TOLERANCE else None


def _resize(pixels: np.ndarray, matrix: Matrix, interpolation: Interpolation, out: np.ndarray) -> None:
    mirrored = matrix.xx < 0
    upside_down = matrix.yy < 0
    if mirrored or upside_down:
        pixels = cv2.flip(pixels, -1 if mirrored and upside_down else int(mirrored))
    cv2.resize(pixels, (out.shape[1], out.shape[0]), dst=out, interpolation=_RESIZE_FLAGS[interpolation])


def _warp(pixels: np.ndarray, matrix: Matrix, interpolation: Interpolation, out: np.ndarray) -> None:
    # Repeating the edge beforehand is cheaper than OpenCV's BORDER_REPLICATE.
    pixels = cv2.copyMakeBorder(pixels, _BORDER, _BORDER, _BORDER, _BORDER, cv2.BORDER_REPLICATE)
    warp_affine(pixels, matrix @ scale_and_shift(1, 1, -_BORDER, -_BORDER), _WARP_FLAGS[interpolation], out)


def _remap(
    pixels: np.ndarray, sources: np.ndarray, shrunk_by: tuple[int, int], interpolation: Interpolation, out: np.ndarray
) -> None:
    if interpolation == "nearest":
        out[...] = np.atleast_3d(take_pixels(pixels, sources))
        return
    indices = cv2.transform(sources, scale_and_shift(1 / shrunk_by[0], 1 / shrunk_by[1], -0.5, -0.5).array)
    cv2.remap(pixels, indices, None, _WARP_FLAGS[interpolation], out, cv2.BORDER_REPLICATE)


def take_pixels(pixels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the pixel under each of (H, W, 2) float32 points, or else the nearest on the edge."""
    indices = shift_points(points, 1e-3 - 0.5, 1e-3 - 0.5)  # a point on an edge belongs to the pixel after it
    return cv2.remap(pixels, indices, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
