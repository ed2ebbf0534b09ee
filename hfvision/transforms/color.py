"""Transforms that change the values of pixels, and leave the target alone."""

from collections.abc import Sequence
from typing import Any, Literal

from hfvision.items.item import Item
from hfvision.pipeline import arguments
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform
from hfvision.render.filters import Blur, Channels, Erase, Filter
from hfvision.render.recoloring import Brightness, ChannelOrder, ColorOperation, Contrast, Gamma, Hue, Saturation
from hfvision.transforms.cropping import random_sides, random_window
from hfvision.validation import one_of, share

__all__ = [
    "ColorJitter",
    "GaussianBlur",
    "Grayscale",
    "RandomErasing",
    "RandomGamma",
    "RandomGrayscale",
    "RandomPhotometricDistort",
]

_ERASING_TRIES = 10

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


class GaussianBlur(Transform):
    """`kernel_size` is odd: one number, or along x and y. `sigma` is one number, or (min, max) of a random one."""

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        sides = arguments.sides(kernel_size, "kernel_size")
        if not all(side % 2 for side in sides):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}.")
        self.kernel_size = sides[0], sides[-1]
        self.sigma = arguments.positive_range((arguments.numbers(sigma, "sigma", (1, 2)) * 2)[:2], "sigma")

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        sigma = context.rng.uniform(*self.sigma)
        return [Blur(self.kernel_size, (sigma, sigma))]


class RandomErasing(Transform):
    """With probability `p`, paint over a rectangle with `value`: a grey level, an RGB colour, or "random" for noise.

    It has a share of the area within `scale`, and a height over width within `ratio`. The target stays as it is.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: int | Sequence[int] | Literal["random"] = 0,
    ) -> None:
        self.p = share(p, "p")
        self.scale = arguments.value_range(scale, "scale", 0, 1)
        self.ratio = arguments.positive_range(ratio, "ratio")
        self.value = None if isinstance(value, str) and value == "random" else arguments.fill(value, "value")

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        if context.rng.random() >= self.p:
            return []
        for _ in range(_ERASING_TRIES):
            height, width = random_sides(item.size, self.scale, self.ratio, context.rng)
            if height < item.size[0] and width < item.size[1]:
                window = random_window((height, width), item.size, context.rng)
                return [Erase(window, self.value or int(context.rng.integers(2**63)))]
        return []
