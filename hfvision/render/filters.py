"""Operations on the image alone that need its pixels where they are, and so end a fused run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from hfvision.items.pictures import Picture
from hfvision.render.nonlinear import EdgePad
from hfvision.render.recoloring import GRAY_WEIGHTS
from hfvision.render.warps import Fill
from hfvision.window import Window

_BORDERS = {"edge": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101, "symmetric": cv2.BORDER_REFLECT}


class Filter(ABC):
    def shape(self, source: Picture) -> tuple[int, ...]:
        """(H, W, C) of the result."""
        return source.shape

    @abstractmethod
    def write(self, source: Picture, out: np.ndarray) -> None: ...


class Filtered(Picture):
    def __init__(self, source: Picture, operation: Filter) -> None:
        self._source, self._operation = source, operation
        height, width, self.channels = operation.shape(source)
        self.size = height, width

    def read(self, window: Window) -> np.ndarray:
        return self.to_array()[window.slices]

    def write(self, out: np.ndarray) -> None:
        self._operation.write(self._source, out)


def _pixels(source: Picture) -> np.ndarray:
    return source.read(Window.whole(source.size))


@dataclass(frozen=True)
class Blur(Filter):
    """Both are given along x, then y."""

    kernel_size: tuple[int, int]
    sigma: tuple[float, float]

    def write(self, source: Picture, out: np.ndarray) -> None:
        cv2.GaussianBlur(_pixels(source), self.kernel_size, self.sigma[0], dst=out, sigmaY=self.sigma[1])


@dataclass(frozen=True)
class Erase(Filter):
    """`value` is a colour, or the seed of noise."""

    window: Window
    value: Fill | int

    def write(self, source: Picture, out: np.ndarray) -> None:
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

    def shape(self, source: Picture) -> tuple[int, ...]:
        return *source.size, self.count

    def write(self, source: Picture, out: np.ndarray) -> None:
        pixels = _pixels(source)
        out[...] = pixels if source.channels == 1 else np.atleast_3d(cv2.transform(pixels, GRAY_WEIGHTS[None]))


@dataclass(frozen=True)
class Border(Filter):
    pad: EdgePad

    def shape(self, source: Picture) -> tuple[int, ...]:
        return *self.pad.size, source.channels

    def write(self, source: Picture, out: np.ndarray) -> None:
        left, top, right, bottom = self.pad.margins
        cv2.copyMakeBorder(_pixels(source), top, bottom, left, right, _BORDERS[self.pad.mode], dst=out)
