"""Transforms that blur, sharpen or damage the image, and leave the target alone."""

from collections.abc import Sequence
from typing import Any, Literal

from hfvision.items.item import Item
from hfvision.pipeline import arguments
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform
from hfvision.render.filters import Blur, Erase, Filter, JpegLoss, Noise, Sharpness
from hfvision.transforms.cropping import random_sides, random_window
from hfvision.validation import share

__all__ = ["JPEG", "GaussianBlur", "GaussianNoise", "RandomAdjustSharpness", "RandomErasing"]

_ERASING_TRIES = 10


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


class RandomAdjustSharpness(Transform):
    """With probability `p`, blur the image (at a `sharpness_factor` of 0), leave it (1) or sharpen it (2)."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = arguments.number(sharpness_factor, "sharpness_factor", lowest=0)
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [Sharpness(self.sharpness_factor)] if context.rng.random() < self.p else []


class GaussianNoise(Transform):
    """Add noise to each value, and clamp the sum. `mean` and `sigma` are on a scale of 0 to 1."""

    def __init__(self, mean: float = 0.0, sigma: float = 0.1) -> None:
        self.mean, self.sigma = arguments.number(mean, "mean", -1, 1), arguments.number(sigma, "sigma", 0, 1)

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [Noise(255 * self.mean, 255 * self.sigma, int(context.rng.integers(2**63)))]


class JPEG(Transform):
    """Compress the image and decode it again. `quality` is from 1 to 100: one number, or (min, max) of a random one."""

    def __init__(self, quality: int | Sequence[int]) -> None:
        low, high = arguments.value_range((arguments.numbers(quality, "quality", (1, 2)) * 2)[:2], "quality", 1, 100)
        self.quality = int(low), int(high)

    def plan(self, item: Item[Any], context: Context) -> list[Filter]:
        return [JpegLoss(int(context.rng.integers(*self.quality, endpoint=True)))]
