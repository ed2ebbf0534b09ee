"""Runs a kernel that mixes neighbouring pixels on any number of bands, and keeps no-data out of the mix."""

from collections.abc import Callable

import numpy as np

from hfvision.items.rasters import missing_values

_BANDS_AT_ONCE = 4  # many of OpenCV's kernels take no more

Kernel = Callable[[np.ndarray, np.ndarray], object]
"""Is given (h, w, C) pixels, and the (H, W, C) array for its result."""


def run_on_bands(kernel: Kernel, pixels: np.ndarray, nodata: float | None, out: np.ndarray, blends: bool) -> None:
    """A result is no-data where half or more of what went into it was. Elsewhere it is a mean of valid values alone."""
    for first in range(0, pixels.shape[2], _BANDS_AT_ONCE):
        given, wanted = (own[..., first : first + _BANDS_AT_ONCE] for own in (pixels, out))
        if not blends:
            wanted[...] = _result(kernel, given, given.dtype, wanted)
        elif (missing := missing_values(given, nodata)) is None:
            wanted[...] = as_valid(_result(kernel, given, np.float32, wanted), out.dtype, nodata)
        else:
            weights = _result(kernel, ~missing, np.float32, wanted)
            means = _result(kernel, np.where(missing, 0, given), np.float32, wanted) / np.maximum(weights, 0.5)
            wanted[...] = as_valid(means, out.dtype, nodata)
            wanted[weights <= 0.5] = np.nan if nodata is None else nodata


def _result(kernel: Kernel, pixels: np.ndarray, dtype: np.dtype | type, like: np.ndarray) -> np.ndarray:
    kernel(np.ascontiguousarray(pixels, dtype), result := np.zeros(like.shape, dtype))
    return result


def as_valid(values: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    """Casts float32 values to `dtype`. A valid value that equals no-data moves to the next one, as in GDAL."""
    if dtype.kind == "f":
        if nodata is not None:  # next to 0 lie numbers that are slow to compute with
            values[values == nodata] = np.nextafter(np.float32(nodata), 0) if nodata else np.finfo(dtype).tiny
        return values
    rounded = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    if nodata is not None:
        rounded[rounded == nodata] = nodata - 1 if nodata == np.iinfo(dtype).max else nodata + 1
    return rounded
