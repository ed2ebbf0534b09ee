"""Transforms that recolour, blur, sharpen or damage the image, and leave the target alone."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hfvision.data.item import Item
from hfvision.errors import at_least, one_of, share
from hfvision.render.colors import (
    Autocontrast,
    Brightness,
    ChannelOrder,
    ColorOperation,
    Contrast,
    Equalize,
    Gamma,
    HSVShift,
    Hue,
    Posterize,
    Saturation,
    Solarize,
)
from hfvision.render.image_filters import Blur, Channels, Erase, Filter, JpegLoss, Noise, Rescaling, Sharpness
from hfvision.render.warps import Fill
from hfvision.transforms import arguments
from hfvision.transforms.base import Context, Transform
from hfvision.transforms.crop_pad import random_sides, random_window

__all__ = [
    "JPEG",
    "ColorJitter",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "RandomAdjustSharpness",
    "RandomAutocontrast",
    "RandomEqualize",
    "RandomErasing",
    "RandomGamma",
    "RandomGrayscale",
    "RandomHSV",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomSolarize",
    "Rescale",
]

_ERASING_TRIES = 10

Amount = float | Sequence[float] | None


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    A property whose argument is None stays as it is.

    Args:
        brightness: The range of the brightness factor as (min, max), or one number b for (1 - b, 1 + b).
        contrast: The range of the contrast factor, given like `brightness`.
        saturation: The range of the saturation factor, given like `brightness`.
        hue: The range of the hue shift as (min, max), or one number h for (-h, h). The shift is a fraction of the
            colour circle, from -0.5 to 0.5.

    Example:
        ```python
        jittered = T.ColorJitter(brightness=0.4, hue=0.05)(image, rng=0)
        ```
    """

    def __init__(
        self, brightness: Amount = None, contrast: Amount = None, saturation: Amount = None, hue: Amount = None
    ) -> None:
        self.brightness = _factor_range(brightness, "brightness")
        self.contrast = _factor_range(contrast, "contrast")
        self.saturation = _factor_range(saturation, "saturation")
        self.hue = arguments.spread(0 if hue is None else hue, "hue", 0, -0.5, 0.5)

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        ranges = ((Brightness, self.brightness), (Contrast, self.contrast), (Saturation, self.saturation))
        operations: list[ColorOperation] = [kind(context.rng.uniform(*span)) for kind, span in ranges if span != (1, 1)]
        if self.hue != (0, 0):
            operations.append(Hue(context.rng.uniform(*self.hue)))
        return [operations[i] for i in context.rng.permutation(len(operations))]


def _factor_range(amount: Amount, name: str) -> arguments.Range:
    return arguments.spread(0 if amount is None else amount, name, centre=1, lowest=0)


class RandomPhotometricDistort(ColorJitter):
    """Apply SSD's random colour changes and channel shuffle.

    Half the time contrast changes before saturation and hue, and otherwise after them.

    Args:
        brightness: The range of the brightness factor, as (min, max).
        contrast: The range of the contrast factor, as (min, max).
        saturation: The range of the saturation factor, as (min, max).
        hue: The range of the hue shift, as (min, max) fractions of the colour circle.
        p: The probability of each of the four changes, and of shuffling the channels.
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
    """Raise each value, on a scale of 0 to 1, to a random power.

    Args:
        gamma: The range of the power, as (min, max). A power above 1 darkens the image.
        gain: The factor that multiplies the result.
    """

    def __init__(self, gamma: Sequence[float] = (0.8, 1.25), gain: float = 1.0) -> None:
        self.gamma = arguments.value_range(gamma, "gamma", lowest=0)
        self.gain = arguments.number(gain, "gain")

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        return [Gamma(context.rng.uniform(*self.gamma), self.gain)]


class Grayscale(Transform):
    """Convert the image to grey.

    Args:
        num_output_channels: 1 for a single channel, or 3 for three equal ones.
    """

    def __init__(self, num_output_channels: Literal[1, 3] = 1) -> None:
        self.num_output_channels = one_of(num_output_channels, "num_output_channels", Literal[1, 3])

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation | Filter]:
        if item.lazy_image.channels != self.num_output_channels:
            return [Channels(self.num_output_channels)]
        return [Saturation(0)] if self.num_output_channels == 3 else []


class _RandomOperation(Transform):
    """The base class of transforms that apply one fixed operation, at random."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation | Filter]:
        return [self._operation()] if context.rng.random() < self.p else []

    def _operation(self) -> ColorOperation | Filter:
        raise NotImplementedError


class RandomGrayscale(_RandomOperation):
    """Convert the image to grey at random, keeping its number of channels.

    Args:
        p: The probability of applying the transform.
    """

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _operation(self) -> ColorOperation:
        return Saturation(0)


class RandomHSV(Transform):
    """Apply YOLO's random change of hue, saturation and value, in one pass over the pixels.

    Args:
        hue: The largest hue shift in either direction, as a fraction of the colour circle.
        saturation: Saturation is multiplied by a factor from 1 - `saturation` to 1 + `saturation`.
        value: Value is multiplied by a factor from 1 - `value` to 1 + `value`.
    """

    def __init__(self, hue: float = 0.015, saturation: float = 0.7, value: float = 0.4) -> None:
        self.hue = share(hue, "hue")
        self.saturation = share(saturation, "saturation")
        self.value = share(value, "value")

    def plan(self, item: Item[Any], context: Context) -> list[ColorOperation]:
        turns, saturation, value = (context.rng.uniform(-1, 1, 3) * (self.hue, self.saturation, self.value)).tolist()
        return [HSVShift(turns, 1 + saturation, 1 + value)]


class RandomSolarize(_RandomOperation):
    """Invert the bright values of the image, at random.

    Args:
        threshold: The lowest value that is inverted, from 0 to 255.
        p: The probability of applying the transform.
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = arguments.number(threshold, "threshold", 0, 256)
        if 0 < self.threshold < 1:
            raise ValueError(
                f"threshold is a level from 0 to 255, not a share such as {threshold}. Multiply it by 255."
            )
        super().__init__(p)

    def _operation(self) -> ColorOperation:
        return Solarize(self.threshold)


class RandomPosterize(_RandomOperation):
    """Reduce the bit depth of each channel, at random.

    Args:
        bits: How many of the 8 bits to keep, starting with the highest.
        p: The probability of applying the transform.
    """

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = int(arguments.number(at_least(0, bits, "bits"), "bits", 0, 8))
        super().__init__(p)

    def _operation(self) -> ColorOperation:
        return Posterize(self.bits)


class RandomEqualize(_RandomOperation):
    """Equalise the histogram of each channel, at random.

    Args:
        p: The probability of applying the transform.
    """

    def _operation(self) -> ColorOperation:
        return Equalize()


class RandomAutocontrast(_RandomOperation):
    """Stretch each channel to the full range of 0 to 255, at random.

    Args:
        p: The probability of applying the transform.
    """

    def _operation(self) -> ColorOperation:
        return Autocontrast()


class Rescale(Transform):
    """Map pixel values from `low` to `high` linearly onto 0 to 1. No-data and NaN become 0.

    Args:
        low: The value that becomes 0, in the image's own units: one number, or one for each band.
        high: The value that becomes 1, given like `low`.
        clip: Whether values outside the range become 0 and 1.
        dtype: The type of the result. "uint8" gives 0 to 255; with one or three bands, the colour transforms accept
            that result.
    """

    def __init__(
        self,
        low: float | Sequence[float],
        high: float | Sequence[float],
        *,
        clip: bool = True,
        dtype: Literal["float32", "uint8"] = "float32",
    ) -> None:
        lows = np.array(low, np.float64, ndmin=1)
        highs = np.array(high, np.float64, ndmin=1)
        have_one_length = lows.ndim == highs.ndim == 1 and (1 in (len(lows), len(highs)) or len(lows) == len(highs))
        spans = highs - lows if have_one_length else np.zeros(0)
        if not spans.size or not (np.isfinite(spans) & (spans > 0)).all():
            raise ValueError(
                f"low and high are one number or one for each band, with low below high, not {low} and {high}."
            )
        self.low = tuple(lows.tolist())
        self.high = tuple(highs.tolist())
        self.clip = clip
        self.dtype = one_of(dtype, "dtype", ("float32", "uint8"))
        if dtype == "uint8" and not clip:
            raise ValueError("uint8 holds nothing beyond low and high. Leave out clip=False.")

    def plan(self, item: Item[Any], context: Context) -> list[Rescaling]:
        return [Rescaling(self.low, self.high, self.clip, np.dtype(self.dtype))]


class GaussianBlur(Transform):
    """Blur the image with a Gaussian kernel.

    Args:
        kernel_size: The odd size of the kernel in pixels: one number, or (x, y).
        sigma: The standard deviation in pixels: one number, or (min, max) to draw it at random.
    """

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        sides = arguments.sides(kernel_size, "kernel_size")
        if not all(side % 2 for side in sides):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}.")
        self.kernel_size = sides[0], sides[-1]
        self.sigma = arguments.positive_range(arguments.pair(sigma, "sigma"), "sigma")

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        sigma = context.rng.uniform(*self.sigma)
        return [Blur(self.kernel_size, (sigma, sigma))]


class RandomErasing(Transform):
    """Paint over a random rectangle of the image. The target stays as it is.

    Args:
        p: The probability of applying the transform.
        scale: The range of the rectangle's area, as (min, max) fractions of the image's area.
        ratio: The range of the rectangle's height divided by its width, as (min, max).
        value: A grey level or (red, green, blue) from 0 to 255, or "random" for uniform noise in that range.
    """

    _normal: tuple[Fill, Fill] | None = None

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
                return [Erase(window, self.value or int(context.rng.integers(2**63)), self._normal)]
        return []


class RandomAdjustSharpness(_RandomOperation):
    """Sharpen or soften the image, at random.

    Args:
        sharpness_factor: 0 blurs the image, 1 leaves it unchanged and 2 sharpens it.
        p: The probability of applying the transform.
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = arguments.number(sharpness_factor, "sharpness_factor", lowest=0)
        super().__init__(p)

    def _operation(self) -> Filter:
        return Sharpness(self.sharpness_factor)


class GaussianNoise(Transform):
    """Add Gaussian noise to each value, and clamp the result.

    Args:
        mean: The mean of the noise, on a scale where white is 1.
        sigma: The standard deviation of the noise, on the same scale.
    """

    def __init__(self, mean: float = 0.0, sigma: float = 0.1) -> None:
        self.mean = arguments.number(mean, "mean", -1, 1)
        self.sigma = arguments.number(sigma, "sigma", 0, 1)

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [Noise(255 * self.mean, 255 * self.sigma, int(context.rng.integers(2**63)))]


class JPEG(Transform):
    """Add compression artefacts by encoding the image as a JPEG and decoding it again.

    Args:
        quality: The JPEG quality from 1 to 100: one number, or (min, max) to draw it at random.
    """

    def __init__(self, quality: int | Sequence[int]) -> None:
        low, high = arguments.value_range(arguments.pair(quality, "quality"), "quality", 1, 100)
        self.quality = int(low), int(high)

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [JpegLoss(int(context.rng.integers(*self.quality, endpoint=True)))]
