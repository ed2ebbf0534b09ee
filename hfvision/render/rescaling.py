"""The operation that takes an image's own values to a fixed range."""

from dataclasses import dataclass

import numpy as np

from hfvision.items.rasters import Raster, image_kind, missing_values
from hfvision.render.blending import as_valid
from hfvision.render.filters import Filter, FilteredRaster
from hfvision.window import Window


@dataclass(frozen=True)
class Rescaling(Filter):
    """`low` and `high` have one value, or one for each band. See `transforms.Rescale`."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    clip: bool
    dtype: np.dtype
    takes_bands = True

    def applied_to(self, source: Raster) -> Raster:
        if (count := max(len(self.low), len(self.high))) not in (1, source.channels):
            raise ValueError(f"Rescale has values for {count} bands, but the image has {source.channels}.")
        raster = FilteredRaster(source, self)
        raster.dtype, raster.fill = self.dtype, 0
        raster.nodata = 0 if self.dtype.kind == "f" and source.nodata is not None else None
        raster.kind = image_kind(source.channels, self.dtype, raster.nodata)
        return raster

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        return self.filtered_bands(pixels, window, None)

    def filtered_bands(self, pixels: np.ndarray, window: Window, nodata: float | None) -> np.ndarray:
        low, high = np.array(self.low, np.float32), np.array(self.high, np.float32)
        values = pixels.astype(np.float32)
        if (missing := missing_values(pixels, nodata)) is not None:
            values[missing] = 0
        values -= low
        values /= high - low
        if self.clip:
            values.clip(0, 1, out=values)
        if self.dtype.kind == "f":
            values = as_valid(values, self.dtype, None if nodata is None else 0)
        else:
            values = as_valid(values * 255, self.dtype, None)
        if missing is not None:
            values[missing] = 0
        return values
