"""Colour operations that are tables of levels, fixed or made from a histogram."""

from dataclasses import dataclass

import cv2
import numpy as np

from hfvision.render.recoloring import ColorOperation

_LEVELS = np.arange(256)


class _Table(ColorOperation):
    is_smooth = False

    def table(self) -> np.ndarray:
        """(256,): the new level for each old one."""
        raise NotImplementedError

    def apply(self, pixels: np.ndarray) -> None:
        cv2.LUT(pixels, self.table().astype(np.uint8), dst=pixels)


@dataclass(frozen=True)
class Solarize(_Table):
    """Inverts the levels from `threshold` on."""

    threshold: float

    def table(self) -> np.ndarray:
        return np.where(self.threshold <= _LEVELS, 255 - _LEVELS, _LEVELS)


@dataclass(frozen=True)
class LiftShadows(_Table):
    """Adds `levels` to the darker half of the scale."""

    levels: int

    def table(self) -> np.ndarray:
        return np.where(_LEVELS < 128, _LEVELS + self.levels, _LEVELS).clip(0, 255)


@dataclass(frozen=True)
class Posterize(_Table):
    bits: int

    def table(self) -> np.ndarray:
        return _LEVELS >> (8 - self.bits) << (8 - self.bits)


class _ByHistogram(ColorOperation):
    is_smooth = False
    needs_all = True

    def table(self, counts: np.ndarray) -> np.ndarray:
        """The (256,) new levels of one channel, from its (256,) histogram."""
        raise NotImplementedError

    def apply(self, pixels: np.ndarray) -> None:
        counts = (cv2.calcHist([pixels], [channel], None, [256], [0, 256]) for channel in range(pixels.shape[2]))
        tables = np.dstack([self.table(own.ravel().astype(np.int64)) for own in counts])
        cv2.LUT(pixels, tables.clip(0, 255).astype(np.uint8), dst=pixels)


class Autocontrast(_ByHistogram):
    def table(self, counts: np.ndarray) -> np.ndarray:
        low, high = np.flatnonzero(counts)[[0, -1]]
        return _LEVELS if low == high else (_LEVELS - low) * 255 // (high - low)


class Equalize(_ByHistogram):
    """By Pillow's rule, which leaves the brightest level out of the count."""

    def table(self, counts: np.ndarray) -> np.ndarray:
        step = counts[counts > 0][:-1].sum() // 255
        return (counts.cumsum() - counts + step // 2) // step if step else _LEVELS
