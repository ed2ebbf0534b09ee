"""Operations on the image alone that need its pixels where they are, and so end a fused sequence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import imagecodecs
import numpy as np

from hfvision.items.rasters import DerivedRaster, Raster
from hfvision.render.nonlinear import EdgePad
from hfvision.render.recoloring import GRAY_WEIGHTS
from hfvision.render.warps import Fill
from hfvision.window import Window

_BORDERS = {"edge": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101, "symmetric": cv2.BORDER_REFLECT}


class Filter(ABC):
    def shape(self, source: Raster) -> tuple[int, ...]:
        """(H, W, C) of the result."""
        return source.shape

    @abstractmethod
    def write(self, source: Raster, out: np.ndarray) -> None: ...


class FilteredRaster(DerivedRaster):
    def __init__(self, source: Raster, operation: Filter) -> None:
        height, width, self.channels = operation.shape(source)
        super().__init__(source, (height, width))
        self._operation = operation

    def write(self, out: np.ndarray) -> None:
        self._operation.write(self.source, out)


@dataclass(frozen=True)
class Blur(Filter):
    """Both are given along x, then y."""

    kernel_size: tuple[int, int]
    sigma: tuple[float, float]

    def write(self, source: Raster, out: np.ndarray) -> None:
        cv2.GaussianBlur(source.to_array(), self.kernel_size, self.sigma[0], dst=out, sigmaY=self.sigma[1])


@dataclass(frozen=True)
class Erase(Filter):
    """`value` is a colour, or the seed of noise."""

    window: Window
    value: Fill | int

    def write(self, source: Raster, out: np.ndarray) -> None:
        source.write(out)
        part = out[self.window.overlap(Window.whole(source.size)).slices]
        if isinstance(self.value, int):
            part[...] = np.random.default_rng(self.value).integers(256, size=part.shape, dtype=np.uint8)
        else:
            part[...] = self.value[: source.channels]


@dataclass(frozen=True)
class Channels(Filter):
    """Three channels to one of grey, or one to three equal ones."""

    count: int

    def shape(self, source: Raster) -> tuple[int, ...]:
        return *source.size, self.count

    def write(self, source: Raster, out: np.ndarray) -> None:
        pixels = source.to_array()
        out[...] = pixels if source.channels == 1 else np.atleast_3d(cv2.transform(pixels, GRAY_WEIGHTS[None]))


@dataclass(frozen=True)
class Border(Filter):
    pad: EdgePad

    def shape(self, source: Raster) -> tuple[int, ...]:
        return *self.pad.size, source.channels

    def write(self, source: Raster, out: np.ndarray) -> None:
        left, top, right, bottom = self.pad.margins
        cv2.copyMakeBorder(source.to_array(), top, bottom, left, right, _BORDERS[self.pad.mode], dst=out)


@dataclass(frozen=True)
class Sharpness(Filter):
    """A `factor` of 0 blurs, 1 changes nothing and 2 sharpens. The outermost pixels stay, as in Pillow."""

    factor: float

    def write(self, source: Raster, out: np.ndarray) -> None:
        source.write(out)
        weights = np.full((3, 3), (1 - self.factor) / 13, np.float32)
        weights[1, 1] = self.factor + 5 * weights[0, 0]
        out[1:-1, 1:-1] = cv2.filter2D(out, -1, weights).reshape(out.shape)[1:-1, 1:-1]


@dataclass(frozen=True)
class Noise(Filter):
    """`mean` and `sigma` are in levels of 0 to 255."""

    mean: float
    sigma: float
    seed: int

    def write(self, source: Raster, out: np.ndarray) -> None:
        values = np.random.default_rng(self.seed).standard_normal(out.shape, np.float32)
        values *= self.sigma
        values += source.to_array()
        values += self.mean + 0.5
        out[...] = values.clip(0, 255, out=values)


@dataclass(frozen=True)
class JpegLoss(Filter):
    quality: int

    def write(self, source: Raster, out: np.ndarray) -> None:
        file = imagecodecs.jpeg8_encode(np.ascontiguousarray(source.to_array()), level=self.quality)
        out[...] = imagecodecs.jpeg8_decode(file).reshape(out.shape)
