"""Colour operations, and their application with as few passes over the pixels as keeps their meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import cv2
import numpy as np

from hfvision.render.batch_plan import CONTRAST, HSV, MATRIX, ColorStep, RenderCommand, add_color_steps, pack_commands
from hfvision.render.numba_renderer import render_on_cpu
from hfvision.window import Window

GRAY_WEIGHTS = np.array((0.2989, 0.587, 0.114))
_RED, _GREEN, _BLUE = GRAY_WEIGHTS.tolist()
_LEVELS = np.arange(256)


class ColorOperation:
    """A change of each pixel of a photo by itself.

    A subclass implements `step` if a renderer can run it along with a warp, and else `apply`. One that `is_smooth`
    gives much the same before and after resampling. One that `needs_all` depends on the image's mean or histogram.
    """

    is_smooth = True
    needs_all = False

    def step(self) -> ColorStep | None:
        return None

    def apply(self, pixels: np.ndarray) -> None:
        """Change (H, W, C) uint8 pixels in place."""
        raise NotImplementedError


def _diagonal(factor: float, offset: float) -> tuple[float, ...]:
    return factor, 0, 0, offset, 0, factor, 0, offset, 0, 0, factor, offset


@dataclass(frozen=True)
class Brightness(ColorOperation):
    factor: float

    def step(self) -> ColorStep:
        return ColorStep(MATRIX, _diagonal(self.factor, 0))


@dataclass(frozen=True)
class Saturation(ColorOperation):
    factor: float

    def step(self) -> ColorStep:
        kept = self.factor
        red, green, blue = ((1 - kept) * weight for weight in (_RED, _GREEN, _BLUE))
        return ColorStep(MATRIX, (red + kept, green, blue, 0, red, green + kept, blue, 0, red, green, blue + kept, 0))


@dataclass(frozen=True)
class Contrast(ColorOperation):
    factor: float
    needs_all = True

    def step(self) -> ColorStep:
        return ColorStep(CONTRAST, _diagonal(self.factor, 1 - self.factor))


@dataclass(frozen=True)
class Hue(ColorOperation):
    turns: float

    def step(self) -> ColorStep:
        return HSVShift(self.turns, 1, 1).step()


@dataclass(frozen=True)
class HSVShift(ColorOperation):
    """Turn the hue by `turns` of the colour circle, and multiply saturation and value."""

    turns: float
    saturation: float
    value: float

    def step(self) -> ColorStep:
        return ColorStep(HSV, (self.turns % 1 * 6, self.saturation, self.value, *[0] * 9))


@dataclass(frozen=True)
class ChannelOrder(ColorOperation):
    order: tuple[int, ...]

    def step(self) -> ColorStep:
        return ColorStep(MATRIX, np.eye(4)[list(self.order)].ravel().tolist())


def leading_steps(operations: Sequence[ColorOperation]) -> list[ColorStep]:
    """Return the kernel steps of the operations, up to the first operation that has none."""
    steps = []
    for operation in operations:
        if (step := operation.step()) is None:
            break
        steps.append(step)
    return steps


def recolor(pixels: np.ndarray, operations: Sequence[ColorOperation]) -> None:
    """Apply `operations` in place to (H, W, C) uint8 pixels."""
    for has_steps, run in groupby(operations, lambda operation: operation.step() is not None):
        if has_steps:
            _run_steps(pixels, leading_steps(list(run)))
        else:
            for operation in run:
                operation.apply(pixels)


def _run_steps(pixels: np.ndarray, steps: list[ColorStep]) -> None:
    """Run kernel steps on the pixels in place. A grey image goes through them as three equal channels."""
    size = (pixels.shape[0], pixels.shape[1])
    colored = pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
    commands = add_color_steps([RenderCommand(Window.whole(size))], size, steps)
    render_on_cpu(pack_commands([[command for command in commands if command.colors]]), colored[None])
    if colored is not pixels:
        pixels[...] = colored[..., :1]


class _LookupTable(ColorOperation):
    is_smooth = False

    def table(self) -> np.ndarray:
        """Return the (256,) new level for each old one."""
        raise NotImplementedError

    def apply(self, pixels: np.ndarray) -> None:
        cv2.LUT(pixels, self.table().astype(np.uint8), dst=pixels)


@dataclass(frozen=True)
class Gamma(_LookupTable):
    gamma: float
    gain: float = 1
    is_smooth = True

    def table(self) -> np.ndarray:
        return np.rint(255 * self.gain * (_LEVELS / 255) ** self.gamma).clip(0, 255)


@dataclass(frozen=True)
class Solarize(_LookupTable):
    """Invert the levels from `threshold` on."""

    threshold: float

    def table(self) -> np.ndarray:
        return np.where(self.threshold <= _LEVELS, 255 - _LEVELS, _LEVELS)


@dataclass(frozen=True)
class LiftShadows(_LookupTable):
    """Add `levels` to the darker half of the scale."""

    levels: int

    def table(self) -> np.ndarray:
        return np.where(_LEVELS < 128, _LEVELS + self.levels, _LEVELS).clip(0, 255)


@dataclass(frozen=True)
class Posterize(_LookupTable):
    bits: int

    def table(self) -> np.ndarray:
        return _LEVELS >> (8 - self.bits) << (8 - self.bits)


class _ByHistogram(ColorOperation):
    is_smooth = False
    needs_all = True

    def table(self, counts: np.ndarray) -> np.ndarray:
        """Return the (256,) new levels of one channel, from its (256,) histogram."""
        raise NotImplementedError

    def apply(self, pixels: np.ndarray) -> None:
        counts = (cv2.calcHist([pixels], [channel], None, [256], [0, 256]) for channel in range(pixels.shape[2]))
        tables = np.dstack([self.table(histogram.ravel().astype(np.int64)) for histogram in counts])
        cv2.LUT(pixels, tables.clip(0, 255).astype(np.uint8), dst=pixels)


class Autocontrast(_ByHistogram):
    def table(self, counts: np.ndarray) -> np.ndarray:
        low, high = np.flatnonzero(counts)[[0, -1]]
        return _LEVELS if low == high else (_LEVELS - low) * 255 // (high - low)


class Equalize(_ByHistogram):
    """Equalise the histogram by Pillow's rule, which leaves the brightest level out of the count."""

    def table(self, counts: np.ndarray) -> np.ndarray:
        step = counts[counts > 0][:-1].sum() // 255
        return (counts.cumsum() - counts + step // 2) // step if step else _LEVELS
