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
    """An operation that makes a window of its result from a window of its source. Most are only for photos."""

    takes_bands = False

    def channels(self, source: Raster) -> int:
        """Count the channels of the result."""
        return source.channels

    def source_window(self, window: Window) -> Window:
        """Return the unclipped source window that a window of the result needs."""
        return window

    def wrap(self, source: Raster) -> Raster:
        return FilteredRaster(source, self)

    def apply_to_bands(self, pixels: np.ndarray, window: Window, nodata: float | None) -> np.ndarray:
        """Filter a window of an image that is no photo."""
        return self.apply(pixels, window)

    @abstractmethod
    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        """Filter the (h, w, C) pixels of that window of a photo, into a new array."""


class FilteredRaster(DerivedRaster):
    def __init__(self, source: Raster, operation: Filter) -> None:
        super().__init__(source, source.size)
        self.channels = operation.channels(source)
        self._operation = operation

    def read(self, window: Window) -> np.ndarray:
        needed = self._operation.source_window(window).overlap(Window.whole(self.size))
        if self.source.kind == "photo":
            result = self._operation.apply(self.source.read(needed), needed)
        else:
            result = self._operation.apply_to_bands(self.source.read(needed), needed, self.source.nodata)
        return np.atleast_3d(result)[window.relative_to(needed).slices]


class EdgePaddedRaster(DerivedRaster):
    """A raster that is padded with its own pixels."""

    def __init__(self, source: Raster, pad: EdgePad) -> None:
        super().__init__(source, pad.size)
        self._pad = pad

    @lazy
    def place(self) -> GeoInfo | None:
        return self.source.place and self.source.place.moved(self._pad.inverse)

    def read(self, window: Window) -> np.ndarray:
        left, top, right, bottom = self._pad.margins
        pixels = self.source.read(Window.whole(self.source.size))
        padded = cv2.copyMakeBorder(pixels, top, bottom, left, right, _BORDERS[self._pad.mode])
        return np.atleast_3d(padded)[window.slices]


@dataclass(frozen=True)
class Blur(Filter):
    """A Gaussian blur. `kernel_size` and `sigma` are along x, then y."""

    kernel_size: tuple[int, int]
    sigma: tuple[float, float]
    takes_bands = True

    def source_window(self, window: Window) -> Window:
        return _grow(window, max(self.kernel_size) // 2)

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        return cv2.GaussianBlur(pixels, self.kernel_size, self.sigma[0], sigmaY=self.sigma[1])

    def apply_to_bands(self, pixels: np.ndarray, window: Window, nodata: float | None) -> np.ndarray:
        def blur(given: np.ndarray, out: np.ndarray) -> None:
            out[...] = np.atleast_3d(self.apply(given, window))

        out = np.empty_like(pixels)
        run_on_bands(blur, pixels, nodata, out, blends=True)
        if (missing := missing_values(pixels, nodata)) is not None:
            # Nothing has moved, so no-data stays just where it was, and a lone valid pixel keeps its value.
            np.copyto(out, pixels, where=missing | np.isnan(out) | (out == nodata))
        return out


@dataclass(frozen=True)
class Erase(Filter):
    """A rectangle that is painted over. `value` is a colour, or the seed of noise.

    The noise is uniform, or `normal` with that mean and standard deviation in each channel.
    """

    window: Window
    value: Fill | int
    normal: tuple[Fill, Fill] | None = None

    def source_window(self, window: Window) -> Window:
        """Include all of a rectangle of noise, since that is generated from its corner on."""
        if not isinstance(self.value, int) or self.window.overlap(window).is_empty:
            return window
        lefts, tops, rights, bottoms = zip(window.xyxy, self.window.xyxy, strict=True)
        return Window.between(min(lefts), min(tops), max(rights), max(bottoms))

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        out = pixels.copy()
        inside = self.window.overlap(window)
        part = out[:0] if inside.is_empty else out[inside.relative_to(window).slices]
        if isinstance(self.value, int) and self.normal:
            mean, deviation = np.array(self.normal, np.float32)[:, : part.shape[2]]
            noise = np.random.default_rng(self.value).standard_normal(part.shape, np.float32)
            part[...] = (noise * deviation + (mean + 0.5)).clip(0, 255)
        elif isinstance(self.value, int):
            part[...] = np.random.default_rng(self.value).integers(256, size=part.shape, dtype=np.uint8)
        else:
            part[...] = self.value if pixels.shape[2] == 3 else self.value[0]
        return out

    @property
    def takes_bands(self) -> bool:  # type: ignore[override]
        """Whether it paints one number. Noise and colours are for photos."""
        return not isinstance(self.value, int) and len(set(self.value)) == 1


@dataclass(frozen=True)
class Channels(Filter):
    """A conversion of three channels to one of grey, or of one to three equal ones."""

    count: int

    def channels(self, source: Raster) -> int:
        return self.count

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        return pixels.repeat(self.count, axis=2) if pixels.shape[2] == 1 else cv2.transform(pixels, GRAY_WEIGHTS[None])


@dataclass(frozen=True)
class Sharpness(Filter):
    """Pillow's sharpening: a `factor` of 0 blurs, 1 changes nothing and 2 sharpens. The outermost pixels stay."""

    factor: float

    def source_window(self, window: Window) -> Window:
        return _grow(window, 1)

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        out = pixels.copy()
        weights = np.full((3, 3), (1 - self.factor) / 13, np.float32)
        weights[1, 1] = self.factor + 5 * weights[0, 0]
        out[1:-1, 1:-1] = cv2.filter2D(pixels, -1, weights).reshape(out.shape)[1:-1, 1:-1]
        return out


@dataclass(frozen=True)
class Noise(Filter):
    """Gaussian noise, whose `mean` and `sigma` are in levels of 0 to 255."""

    mean: float
    sigma: float
    seed: int

    def source_window(self, window: Window) -> Window:
        return _snap_to_grid(window, _NOISE_BLOCK)

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        """Add noise from one generator for each block of the image, so that any part can be made alone."""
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

    def source_window(self, window: Window) -> Window:
        return _snap_to_grid(_grow(window, 2), _JPEG_BLOCK)  # colour is smoothed between blocks

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        plain = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(plain, level=self.quality))


@dataclass(frozen=True)
class Rescaling(Filter):
    """The filter of `transforms.Rescale`. `low` and `high` have one value, or one for each band."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    clip: bool
    dtype: np.dtype
    takes_bands = True

    def wrap(self, source: Raster) -> Raster:
        if (count := max(len(self.low), len(self.high))) not in (1, source.channels):
            raise ValueError(f"Rescale has values for {count} bands, but the image has {source.channels}.")
        raster = FilteredRaster(source, self)
        raster.dtype = self.dtype
        raster.fill = 0
        raster.nodata = 0 if self.dtype.kind == "f" and source.nodata is not None else None
        raster.kind = image_kind(source.channels, self.dtype, raster.nodata)
        return raster

    def apply(self, pixels: np.ndarray, window: Window) -> np.ndarray:
        return self.apply_to_bands(pixels, window, None)

    def apply_to_bands(self, pixels: np.ndarray, window: Window, nodata: float | None) -> np.ndarray:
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


def _grow(window: Window, by: int) -> Window:
    return Window(window.top - by, window.left - by, window.height + 2 * by, window.width + 2 * by)


def _snap_to_grid(window: Window, side: int) -> Window:
    left, top, right, bottom = window.xyxy
    return Window.between(left - left % side, top - top % side, right + -right % side, bottom + -bottom % side)
