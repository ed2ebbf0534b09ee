"""Transforms that change the colours of pixels, and leave the target alone."""

from collections.abc import Sequence
from typing import Any, Literal

from hfvision.items.item import Item
from hfvision.pipeline import arguments
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform
from hfvision.render.filters import Channels, Filter
from hfvision.render.recoloring import (
    Brightness,
    ChannelOrder,
    ColorOperation,
    Contrast,
    Gamma,
    HSVShift,
    Hue,
    Saturation,
)
from hfvision.render.tones import Autocontrast, Equalize, Posterize, Solarize
from hfvision.validation import at_least, one_of, share

__all__ = [
    "ColorJitter",
    "Grayscale",
    "RandomAutocontrast",
    "RandomEqualize",
    "RandomGamma",
    "RandomGrayscale",
    "RandomHSV",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomSolarize",
]


Amount = float | Sequence[float] | None


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    The first three are factors: (min, max), or 1 plus and minus one number. `hue` is a share of the colour circle:
    (min, max) within -0.5 to 0.5, or plus and minus one number.
    """

    def __init__(
        self, brightness: Amount = None, contrast: Amount = None, saturation: Amount = None, hue: Amount = None
    ) -> None:
        self.brightness = _factors(brightness, "brightness")
        self.contrast = _factors(contrast, "contrast")
        self.saturation = _factors(saturation, "saturation")
        self.hue = arguments.spread(0 if hue is None else hue, "hue", 0, -0.5, 0.5)

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        ranges = ((Brightness, self.brightness), (Contrast, self.contrast), (Saturation, self.saturation))
        operations: list[ColorOperation] = [kind(context.rng.uniform(*span)) for kind, span in ranges if span != (1, 1)]
        if self.hue != (0, 0):
            operations.append(Hue(context.rng.uniform(*self.hue)))
        return [operations[i] for i in context.rng.permutation(len(operations))]


def _factors(amount: Amount, name: str) -> arguments.Range:
    return arguments.spread(0 if amount is None else amount, name, centre=1, lowest=0)


class RandomPhotometricDistort(ColorJitter):
    """SSD's colour changes. Each happens with probability `p`, and so does a shuffle of the channels.

    Contrast comes before saturation and hue or after them, by a coin. The arguments are (min, max), as in ColorJitter.
    """

    def __init__(
        self,
        brightness: Amount = (0.875, 1.125),
        contrast: Amount = (0.5, 1.5),
        saturation: Amount = (0.5, 1.5),
        hue: Amount = (-0.05, 0.05),
        p: float = 0.5,
    ) -> None:
        super().__init__(brightness, contrast, saturation, hue)
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        ranges: list[Any] = [(Brightness, self.brightness), (Saturation, self.saturation), (Hue, self.hue)]
        ranges.insert(1 if context.rng.random() < 0.5 else 3, (Contrast, self.contrast))
        operations = [kind(context.rng.uniform(*span)) for kind, span in ranges if context.rng.random() < self.p]
        if context.rng.random() < self.p:
            operations.append(ChannelOrder(tuple(context.rng.permutation(3).tolist())))
        return operations


class RandomGamma(Transform):
    """Raise each value, on a scale of 0 to 1, to a random power within `gamma`, and multiply it by `gain`."""

    def __init__(self, gamma: Sequence[float] = (0.8, 1.25), gain: float = 1.0) -> None:
        self.gamma = arguments.value_range(gamma, "gamma", lowest=0)
        (self.gain,) = arguments.numbers(gain, "gain", (1,))

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        return [Gamma(context.rng.uniform(*self.gamma), self.gain)]


class Grayscale(Transform):
    """Make the image grey, with one channel or three equal ones."""

    def __init__(self, num_output_channels: Literal[1, 3] = 1) -> None:
        self.num_output_channels = one_of(num_output_channels, "num_output_channels", Literal[1, 3])

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation | Filter]:
        if item.lazy_image.channels != self.num_output_channels:
            return [Channels(self.num_output_channels)]
        return [Saturation(0)] if self.num_output_channels == 3 else []


class RandomGrayscale(Transform):
    """Make the image grey with probability `p`. It keeps its channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        return [Saturation(0)] if context.rng.random() < self.p else []


class RandomHSV(Transform):
    """YOLO's colour change, in one pass.

    Args:
        hue: It turns by up to this share of the colour circle, either way.
        saturation, value: Each is multiplied by a factor within 1 plus and minus this.
    """

    def __init__(self, hue: float = 0.015, saturation: float = 0.7, value: float = 0.4) -> None:
        self.hue, self.saturation, self.value = (
            share(hue, "hue"),
            share(saturation, "saturation"),
            share(value, "value"),
        )

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        turns, saturation, value = (context.rng.uniform(-1, 1, 3) * (self.hue, self.saturation, self.value)).tolist()
        return [HSVShift(turns, 1 + saturation, 1 + value)]


class _Sometimes(Transform):
    def __init__(self, p: float = 0.5) -> None:
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        return [self._operation()] if context.rng.random() < self.p else []

    def _operation(self) -> ColorOperation:
        raise NotImplementedError


class RandomSolarize(_Sometimes):
    """With probability `p`, invert all values from `threshold` on, which is a level from 0 to 255."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = arguments.number(threshold, "threshold", 0, 256)
        if 0 < self.threshold < 1:
            raise ValueError(
                f"threshold is a level from 0 to 255, not a share such as {threshold}. Multiply it by 255."
            )
        super().__init__(p)

    def _operation(self) -> ColorOperation:
        return Solarize(self.threshold)


class RandomPosterize(_Sometimes):
    """With probability `p`, keep only the highest `bits` of each value's eight."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = int(arguments.number(at_least(0, bits, "bits"), "bits", 0, 8))
        super().__init__(p)

    def _operation(self) -> ColorOperation:
        return Posterize(self.bits)


class RandomEqualize(_Sometimes):
    """With probability `p`, flatten the histogram of each channel."""

    def _operation(self) -> ColorOperation:
        return Equalize()


class RandomAutocontrast(_Sometimes):
    """With probability `p`, stretch each channel so that it reaches from 0 to 255."""

    def _operation(self) -> ColorOperation:
        return Autocontrast()
