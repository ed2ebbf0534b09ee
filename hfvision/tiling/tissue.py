"""Tells tiles that show something from background."""

from functools import reduce

import cv2
import numpy as np

from hfvision.items.rasters import Raster, missing_values
from hfvision.tiling.rules import Grid
from hfvision.window import Size

_BLANK_LEVELS = 15, 220
_LEAST_TILE_SIDE = 8  # pixels of the coarse level
_CELLS_A_TILE = 4


def shown_pixels(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """(h, w) bool, of (h, w, C) pixels. Background is no-data or 0 in every band and, in 8 bits, white or black."""
    if pixels.dtype == np.uint8:
        bands = list(np.moveaxis(pixels, 2, 0))  # NumPy is slow to reduce along so short an axis
        shown = (reduce(np.maximum, bands) >= _BLANK_LEVELS[0]) & (reduce(np.minimum, bands) <= _BLANK_LEVELS[1])
    else:
        shown = pixels.any(axis=2)
    missing = missing_values(pixels, nodata)
    return shown if missing is None else shown & ~missing.all(axis=2)


def coarse_shares(image: Raster, size: Size, tiles: Grid) -> np.ndarray | None:
    """(T,): about the share of each tile that is no background, by the coarsest level of `image` that can tell.

    The tiles lie on a level of that `size`. None if there is no coarser level.
    """
    side = min(tiles.size)
    levels = [own for own in image.levels if own.size[0] < size[0] and side * own.size[0] >= _LEAST_TILE_SIDE * size[0]]
    if not levels:
        return None
    level = levels[-1]
    # Cells keep the sums small where the file has no level that is small.
    cell = max(side * level.size[0] // size[0] // (_CELLS_A_TILE * _LEAST_TILE_SIDE), 1)
    shown = np.vstack([shown_pixels(strip, level.nodata)[:, ::cell] for strip in level.strips()])[::cell]
    sums = cv2.integral(np.ascontiguousarray(shown).view(np.uint8))
    (tops, bottoms), (lefts, rights) = (
        (
            np.floor(np.array(starts) * scale).astype(int),
            np.ceil((np.array(starts) + length) * scale).astype(int).clip(max=most),
        )
        for starts, length, most, scale in zip(
            (tiles.tops, tiles.lefts), tiles.size, shown.shape, np.divide(shown.shape, size), strict=True
        )
    )
    rows = sums[bottoms] - sums[tops]
    return ((rows[:, rights] - rows[:, lefts]) / np.outer(bottoms - tops, rights - lefts)).ravel()
