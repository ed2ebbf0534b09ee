"""Operations on the image alone that need its pixels where they are, and so end a fused sequence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product

import cv2
import imagecodecs
import numpy as np

from hfvision.codecs.geo_info import GeoInfo
from hfvision.data.raster import DerivedRaster, Raster, image_kind, missing_values
from hfvision.render.colors import GRAY_WEIGHTS
from hfvision.render.opencv import as_valid, run_on_bands
from hfvision.render.warps import EdgePad, Fill
from hfvision.utils import lazy
from hfvision.window import Window

_NOISE_BLOCK = 256
_JPEG_BLOCK = 16
_BORDERS = {"edge": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101, "symmetric": cv2.BORDER_REFLECT}


class Filter(ABC):
    """It keeps the size and the channels, unless `shape` says otherwise. Most are only for photos."""

    takes_bands = False

    def shape(self, source: Raster) -> tuple[int, ...]:
        """(H, W, C) of the result."""
        return source.shape

    def needed(self, window: Window) -> Window | None:
        """The source window that a window of the result needs, unclipped. None means the whole source."""
        return window

    def applied_to(self, source: Raster) -> Raster:
        return FilteredRaster(source, self)

    def filtered_bands(self, pixels: np.ndarray, window: Window, nodata: float | None) -> np.ndarray:
        """As `filtered`, for an image that is no photo."""
        return self.filtered(pixels, window)

    @abstractmethod
    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        """A new array, from the (h, w, C) pixels in that window of the source."""


class FilteredRaster(DerivedRaster):
    def __init__(self, source: Raster, operation: Filter) -> None:
        height, width, self.channels = operation.shape(source)
        super().__init__(source, (height, width))
        self._operation = operation

    def read(self, window: Window) -> np.ndarray:
        whole = Window.whole(self.source.size)
        wanted = self._operation.needed(window)
        needed = whole if wanted is None else wanted.overlap(whole)
        if self.source.kind == "photo":
            result = self._operation.filtered(self.source.read(needed), needed)
        else:
            result = self._operation.filtered_bands(self.source.read(needed), needed, self.source.nodata)
        return np.atleast_3d(result)[window.relative_to(needed).slices]


@dataclass(frozen=True)
class Blur(Filter):
    """Both are given along x, then y."""

    kernel_size: tuple[int, int]
    sigma: tuple[float, float]
    takes_bands = True

    def needed(self, window: Window) -> Window:
        return _grown(window, max(self.kernel_size) // 2)

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        return cv2.GaussianBlur(pixels, self.kernel_size, self.sigma[0], sigmaY=self.sigma[1])

    def filtered_bands(self, pixels: np.ndarray, window: Window, nodata: float | None) -> np.ndarray:
        def blur(given: np.ndarray, out: np.ndarray) -> None:
            out[...] = np.atleast_3d(self.filtered(given, window))

        run_on_bands(blur, pixels, nodata, out := np.empty_like(pixels), blends=True)
        if (missing := missing_values(pixels, nodata)) is not None:
            # Nothing has moved, so no-data stays just where it was, and a lone valid pixel keeps its value.
            np.copyto(out, pixels, where=missing | np.isnan(out) | (out == nodata))
        return out


@dataclass(frozen=True)
class Erase(Filter):
    """`value` is a colour, or the seed of noise."""

    window: Window
    value: Fill | int

    def needed(self, window: Window) -> Window:
        """With all of the rectangle if it has noise, which is drawn from its corner on."""
        if not isinstance(self.value, int) or self.window.overlap(window).is_empty:
            return window
        lefts, tops, rights, bottoms = zip(window.xyxy, self.window.xyxy, strict=True)
        return Window.between(min(lefts), min(tops), max(rights), max(bottoms))

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        out = pixels.copy()
        inside = self.window.overlap(window)
        part = out[:0] if inside.is_empty else out[inside.relative_to(window).slices]
        if isinstance(self.value, int):
            part[...] = np.random.default_rng(self.value).integers(256, size=part.shape, dtype=np.uint8)
        else:
            part[...] = self.value if pixels.shape[2] == 3 else self.value[0]
        return out

    @property
    def takes_bands(self) -> bool:  # type: ignore[override]
        """Noise and colours are for photos."""
        return not isinstance(self.value, int) and len(set(self.value)) == 1


@dataclass(frozen=True)
class Channels(Filter):
    """Three channels to one of grey, or one to three equal ones."""

    count: int

    def shape(self, source: Raster) -> tuple[int, ...]:
        return *source.size, self.count

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        return pixels.repeat(self.count, axis=2) if pixels.shape[2] == 1 else cv2.transform(pixels, GRAY_WEIGHTS[None])


@dataclass(frozen=True)
class Border(Filter):
    pad: EdgePad

    def shape(self, source: Raster) -> tuple[int, ...]:
        return *self.pad.size, source.channels

    def needed(self, window: Window) -> None:
        return None

    def applied_to(self, source: Raster) -> Raster:
        return _BorderedRaster(source, self)

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        left, top, right, bottom = self.pad.margins
        return cv2.copyMakeBorder(pixels, top, bottom, left, right, _BORDERS[self.pad.mode])


class _BorderedRaster(FilteredRaster):
    @lazy
    def place(self) -> GeoInfo | None:
        assert isinstance(self._operation, Border)
        return self.source.place and self.source.place.moved(self._operation.pad.inverse)


@dataclass(frozen=True)
class Sharpness(Filter):
    """A `factor` of 0 blurs, 1 changes nothing and 2 sharpens. The outermost pixels stay, as in Pillow."""

    factor: float

    def needed(self, window: Window) -> Window:
        return _grown(window, 1)

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        out = pixels.copy()
        weights = np.full((3, 3), (1 - self.factor) / 13, np.float32)
        weights[1, 1] = self.factor + 5 * weights[0, 0]
        out[1:-1, 1:-1] = cv2.filter2D(pixels, -1, weights).reshape(out.shape)[1:-1, 1:-1]
        return out


@dataclass(frozen=True)
class Noise(Filter):
    """`mean` and `sigma` are in levels of 0 to 255."""

    mean: float
    sigma: float
    seed: int

    def needed(self, window: Window) -> Window:
        return _on_grid(window, _NOISE_BLOCK)

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        """Each block of the image has a generator of its own, so that any part can be made alone."""
        out = np.empty_like(pixels)
        for top, left in product(range(0, window.height, _NOISE_BLOCK), range(0, window.width, _NOISE_BLOCK)):
            block = Window(top, left, _NOISE_BLOCK, _NOISE_BLOCK).slices
            rng = np.random.default_rng((self.seed, window.top + top, window.left + left))
            noise = rng.standard_normal(pixels[block].shape, np.float32) * self.sigma + (self.mean + 0.5)
            out[block] = (noise + pixels[block]).clip(0, 255)
        return out


@dataclass(frozen=True)
class JpegLoss(Filter):
    quality: int

    def needed(self, window: Window) -> Window:
        return _on_grid(_grown(window, 2), _JPEG_BLOCK)  # colour is smoothed between blocks

    def filtered(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        plain = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(plain, level=self.quality))


def _grown(window: Window, by: int) -> Window:
    return Window(window.top - by, window.left - by, window.height + 2 * by, window.width + 2 * by)


def _on_grid(window: Window, side: int) -> Window:
    left, top, right, bottom = window.xyxy
    return Window.between(left - left % side, top - top % side, right + -right % side, bottom + -bottom % side)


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
        raster.dtype = self.dtype
        raster.fill = 0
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
