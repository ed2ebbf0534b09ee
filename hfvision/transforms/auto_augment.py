"""Transforms that draw their own steps from a table. Geometric ones among those move every kind of target."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from hfvision.data.item import Item
from hfvision.errors import at_least, one_of
from hfvision.render import warps
from hfvision.render.colors import (
    Autocontrast,
    Brightness,
    Contrast,
    Equalize,
    LiftShadows,
    Posterize,
    Saturation,
    Solarize,
)
from hfvision.render.fused_raster import Operation
from hfvision.render.image_filters import Sharpness
from hfvision.render.warps import Matrix, Warp, scale_and_shift
from hfvision.transforms import arguments
from hfvision.transforms.arguments import FillArgument, InterpolationLike
from hfvision.transforms.base import Context, Geometric
from hfvision.window import Size

__all__ = ["RandAugment", "TrivialAugmentWide"]

Policy = Literal["torchvision", "timm"]
_PolicyStep = Callable[[float, Size], Operation | Matrix | None]
"""A function of a strength from -1 to 1 and of the canvas. A step that has no direction ignores the sign."""


class _Limits(NamedTuple):
    """What the steps do at full strength. `shift` gives pixels from the length of a side."""

    shear: float
    shift: Callable[[int], float]
    degrees: float
    enhancement: float


def _common_steps(limits: _Limits) -> list[_PolicyStep]:
    def factor(strength: float) -> float:
        return 1 + strength * limits.enhancement

    return [
        lambda strength, size: Matrix(1, strength * limits.shear, 0, 0, 1, 0),
        lambda strength, size: Matrix(1, 0, 0, strength * limits.shear, 1, 0),
        lambda strength, size: scale_and_shift(shift_x=int(strength * limits.shift(size[1]))),
        lambda strength, size: scale_and_shift(shift_y=int(strength * limits.shift(size[0]))),
        lambda strength, size: warps.affine_matrix(size, strength * limits.degrees, (0, 0), 1, (0, 0), None),
        lambda strength, size: Brightness(factor(strength)),
        lambda strength, size: Saturation(factor(strength)),
        lambda strength, size: Contrast(factor(strength)),
        lambda strength, size: Sharpness(factor(strength)),
        lambda strength, size: Autocontrast(),
        lambda strength, size: Equalize(),
    ]


def _torchvision_steps(limits: _Limits, bits_lost: int) -> list[_PolicyStep]:
    return [
        *_common_steps(limits),
        lambda strength, size: Posterize(8 - round(abs(strength) * bits_lost)),
        lambda strength, size: Solarize(255 * (1 - abs(strength))),
        lambda strength, size: None,
    ]


_STEPS: dict[str, list[_PolicyStep]] = {
    "torchvision": _torchvision_steps(_Limits(0.3, lambda side: side * 150 / 331, 30, 0.9), bits_lost=4),
    "wide": _torchvision_steps(_Limits(0.99, lambda side: 32, 135, 0.99), bits_lost=6),
    "timm": [
        *_common_steps(_Limits(0.3, lambda side: side * 0.45, 30, 0.9)),
        lambda strength, size: Posterize(4 - int(abs(strength) * 4)),
        lambda strength, size: Solarize(256 - int(abs(strength) * 256)),
        lambda strength, size: LiftShadows(int(abs(strength) * 110)),
        lambda strength, size: Solarize(0),
    ],
}


class _AutoAugment(Geometric):
    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: InterpolationLike = "bilinear", fill: FillArgument = 0
    ) -> None:
        self.num_magnitude_bins = at_least(2, num_magnitude_bins, "num_magnitude_bins")
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)

    def _draw_step(self, table: str, magnitude: float, size: Size, rng: np.random.Generator) -> list[Operation]:
        """Draw one step of the table, and its direction."""
        strength = math.copysign(min(max(magnitude / (self.num_magnitude_bins - 1), 0), 1), rng.random() - 0.5)
        step = _STEPS[table][rng.integers(len(_STEPS[table]))](strength, size)
        if isinstance(step, Matrix):
            return [Warp(step, size, self.interpolation, fill=self.fill)]
        return [] if step is None else [step]


class RandAugment(_AutoAugment):
    """Apply several operations of one strength, drawn from shears, shifts, a rotation and colour changes.

    Unlike torchvision's, it moves boxes, masks and keypoints with the image.

    Args:
        num_ops: How many operations to draw.
        magnitude: The strength, from 0 to `num_magnitude_bins` - 1.
        num_magnitude_bins: The number of strength levels. The default is 31, or 11 with timm's policy.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        magnitude_std: The standard deviation of Gaussian noise that is added to each operation's magnitude.
        policy: "torchvision" draws from torchvision's operations. "timm" draws from those of timm's "inc1", and skips
            each drawn operation with probability 0.5.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: float = 9,
        num_magnitude_bins: int | None = None,
        interpolation: InterpolationLike = "bilinear",
        fill: FillArgument = 0,
        *,
        magnitude_std: float = 0.0,
        policy: Policy = "torchvision",
    ) -> None:
        self.num_ops = at_least(1, num_ops, "num_ops")
        self.policy = one_of(policy, "policy", Policy)
        usual_bins = 11 if policy == "timm" else 31
        super().__init__(usual_bins if num_magnitude_bins is None else num_magnitude_bins, interpolation, fill)
        self.magnitude = arguments.number(magnitude, "magnitude", 0, self.num_magnitude_bins - 1)
        self.magnitude_std = arguments.number(magnitude_std, "magnitude_std", lowest=0)

    def plan(self, item: Item[Any], context: Context) -> list[Operation]:
        rng = context.rng
        operations = list[Operation]()
        for _ in range(self.num_ops):
            if self.policy != "timm" or rng.random() < 0.5:
                magnitude = rng.normal(self.magnitude, self.magnitude_std)
                operations += self._draw_step(self.policy, magnitude, item.size, rng)
        return operations


class TrivialAugmentWide(_AutoAugment):
    """Apply one of RandAugment's operations, with a random strength from a wider range.

    Unlike torchvision's, it moves boxes, masks and keypoints with the image.

    Args:
        num_magnitude_bins: The number of strength levels to draw from.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """

    def plan(self, item: Item[Any], context: Context) -> list[Operation]:
        return self._draw_step("wide", int(context.rng.integers(self.num_magnitude_bins)), item.size, context.rng)
