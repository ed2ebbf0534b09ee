"""Transforms that blur, sharpen or damage the image, and leave the target alone."""

from collections.abc import Sequence
from typing import Any, Literal

from hfvision.data.item import Item
from hfvision.render.filters import Blur, Erase, Filter, JpegLoss, Noise, Sharpness
from hfvision.transforms import arguments
from hfvision.transforms.base import Context, Transform
from hfvision.transforms.crop import random_sides, random_window
from hfvision.validation import share

__all__ = ["JPEG", "GaussianBlur", "GaussianNoise", "RandomAdjustSharpness", "RandomErasing"]

_ERASING_TRIES = 10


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
        self.sigma = arguments.positive_range((arguments.numbers(sigma, "sigma", (1, 2)) * 2)[:2], "sigma")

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


class RandomAdjustSharpness(Transform):
    """Sharpen or soften the image, at random.

    Args:
        sharpness_factor: 0 blurs the image, 1 leaves it unchanged and 2 sharpens it.
        p: The probability of applying the transform.
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = arguments.number(sharpness_factor, "sharpness_factor", lowest=0)
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [Sharpness(self.sharpness_factor)] if context.rng.random() < self.p else []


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
        low, high = arguments.value_range((arguments.numbers(quality, "quality", (1, 2)) * 2)[:2], "quality", 1, 100)
        self.quality = int(low), int(high)

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [JpegLoss(int(context.rng.integers(*self.quality, endpoint=True)))]
