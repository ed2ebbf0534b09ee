"""Colour operations, and their application with as few passes over the pixels as keeps their meaning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

GRAY_WEIGHTS = np.array((0.2989, 0.587, 0.114))
_IDENTITY = np.eye(4)
_TO_GRAY = np.block([[np.tile(GRAY_WEIGHTS, (3, 1)), np.zeros((3, 1))], [_IDENTITY[3]]])
_TO_BLACK = np.diag((0.0, 0, 0, 1))

MeanGray = Callable[[], float]


class ColorOperation:
    """Changes each pixel of a photo by itself. One that `is_smooth` gives much the same before and after resampling."""

    is_smooth = True

    def apply(self, pixels: np.ndarray) -> None:
        """Change (H, W, C) uint8 pixels in place."""
        raise NotImplementedError


class LinearColorOperation(ColorOperation):
    """One that is a matrix, and is folded with its neighbours in the place of `apply`."""

    def matrix(self, mean_gray: MeanGray) -> np.ndarray:
        """(4, 4), on (r, g, b, 1)."""
        raise NotImplementedError


def _blend(factor: float, other: np.ndarray) -> np.ndarray:
    """The (4, 4) matrix on (r, g, b, 1) that gives `factor` of a pixel and the rest of what `other` makes of it."""
    return factor * _IDENTITY + (1 - factor) * other


@dataclass(frozen=True)
class Brightness(LinearColorOperation):
    factor: float

    def matrix(self, mean_gray: MeanGray) -> np.ndarray:
        return _blend(self.factor, _TO_BLACK)


@dataclass(frozen=True)
class Saturation(LinearColorOperation):
    factor: float

    def matrix(self, mean_gray: MeanGray) -> np.ndarray:
        return _blend(self.factor, _TO_GRAY)


@dataclass(frozen=True)
class Contrast(LinearColorOperation):
    factor: float

    def matrix(self, mean_gray: MeanGray) -> np.ndarray:
        to_mean = _TO_BLACK.copy()
        to_mean[:3, 3] = mean_gray()
        return _blend(self.factor, to_mean)


@dataclass(frozen=True)
class Hue(ColorOperation):
    """Turn the hue by `turns` of the colour circle."""

    turns: float

    def apply(self, pixels: np.ndarray) -> None:
        if pixels.shape[2] == 1 or not self.turns:
            return
        hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)
        # OpenCV's full circle has 256 steps on the way there and 255 on the way back.
        turned = np.rint((np.arange(256) / 256 + self.turns) % 1 * 255).astype(np.uint8)
        cv2.insertChannel(cv2.LUT(cv2.extractChannel(hsv, 0), turned), hsv, 0)
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=pixels)


@dataclass(frozen=True)
class Gamma(ColorOperation):
    gamma: float
    gain: float = 1

    def apply(self, pixels: np.ndarray) -> None:
        table = np.rint(255 * self.gain * (np.arange(256) / 255) ** self.gamma).clip(0, 255).astype(np.uint8)
        cv2.LUT(pixels, table, dst=pixels)


@dataclass(frozen=True)
class ChannelOrder(LinearColorOperation):
    order: tuple[int, ...]

    def matrix(self, mean_gray: MeanGray) -> np.ndarray:
        return _IDENTITY[[*self.order, 3]]


def recolor(pixels: np.ndarray, operations: Sequence[ColorOperation]) -> None:
    """Apply `operations` in place to (H, W, C) uint8 pixels. Linear ones fold where no clamping falls between."""
    pending = _IDENTITY

    def mean_gray() -> float:
        means = cv2.mean(pixels)
        mean = (*(means[:3] if pixels.shape[2] == 3 else means[:1] * 3), 1)
        return float(GRAY_WEIGHTS @ (pending @ mean)[:3])

    for operation in operations:
        if not isinstance(operation, LinearColorOperation) or _may_clamp(pending):
            _apply_matrix(pixels, pending)
            pending = _IDENTITY
        if isinstance(operation, LinearColorOperation):
            pending = operation.matrix(mean_gray) @ pending
        else:
            operation.apply(pixels)
    _apply_matrix(pixels, pending)


def _may_clamp(matrix: np.ndarray) -> bool:
    for *weights, offset in matrix[:3].tolist():
        lowest = offset + 255 * sum(weight for weight in weights if weight < 0)
        highest = offset + 255 * sum(weight for weight in weights if weight > 0)
        if lowest < -0.5 or highest > 255.5:
            return True
    return False


def _apply_matrix(pixels: np.ndarray, matrix: np.ndarray) -> None:
    if matrix is _IDENTITY:
        return
    rows = matrix[:3] if pixels.shape[2] == 3 else np.array([[matrix[0, :3].sum(), matrix[0, 3]]])
    cv2.transform(pixels, rows, dst=pixels)
