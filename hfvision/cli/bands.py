"""The range, mean and deviation of each band of native images."""

import math
from typing import Any

import numpy as np

from hfvision.errors import DataError
from hfvision.items.rasters import Raster

_MOST_PIXELS = 2**28


class BandStatistics:
    """Of all values but no-data. A larger pyramid counts by its largest level of up to 2**28 pixels."""

    def __init__(self) -> None:
        self._layout: tuple[int, np.dtype] | None = None
        self._bands: list[_Band] = []

    def add(self, image: Raster, key: str) -> None:
        if self._layout is None:
            self._layout, self._bands = (image.channels, image.dtype), [_Band() for _ in range(image.channels)]
        if (image.channels, image.dtype) != self._layout:
            raise DataError(
                f"{key!r} has {image.channels} band(s) of {image.dtype}, "
                f"but the images before it have {self._layout[0]} "
                f"of {self._layout[1]}. A batch needs them alike: keep them apart."
            )
        levels = [image, *image.levels]
        level = next((own for own in levels if math.prod(own.size) <= _MOST_PIXELS), levels[-1])
        for strip in level.strips():
            for band, values in zip(self._bands, strip.reshape(-1, image.channels).T, strict=True):
                band.add(values[np.isfinite(values) & (values != image.nodata)], len(values))

    def facts(self) -> dict[str, Any]:
        return {"dtype": str(self._layout[1]), "bands": [band.facts() for band in self._bands]} if self._layout else {}


class _Band:
    def __init__(self) -> None:
        self._count = self._missing = 0
        self._mean = self._squares = 0.0
        self._low, self._high = math.inf, -math.inf

    def add(self, valid: np.ndarray, total: int) -> None:
        self._missing += total - len(valid)
        if not len(valid):
            return
        # Means and sums of squared deviations are joined, since plain sums of squares lose digits.
        count, step = self._count + len(valid), float(valid.mean(dtype=np.float64)) - self._mean
        self._squares += float(valid.var(dtype=np.float64)) * len(valid) + step**2 * self._count * len(valid) / count
        self._mean += step * len(valid) / count
        self._count, self._low, self._high = (
            count,
            min(self._low, valid.min().item()),
            max(self._high, valid.max().item()),
        )

    def facts(self) -> dict[str, Any]:
        values = self._low, self._high, self._mean, math.sqrt(self._squares / max(self._count, 1))
        named = dict(zip(("min", "max", "mean", "std"), values if self._count else [None] * 4, strict=True))
        return named | {"nodata_pixels": self._missing}
