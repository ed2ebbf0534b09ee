"""Transforms that change colours and leave the target alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hfvision.items.item import Item
from hfvision.transforms import arguments
from hfvision.transforms.base import Transform
from hfvision.transforms.recoloring import Brightness, ColorOperation, Contrast, Hue, Saturation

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

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> list[ColorOperation]:
        ranges = ((Brightness, self.brightness), (Contrast, self.contrast), (Saturation, self.saturation))
        operations: list[ColorOperation] = [kind(rng.uniform(*span)) for kind, span in ranges if span != (1, 1)]
        if self.hue != (0, 0):
            operations.append(Hue(rng.uniform(*self.hue)))
        return [operations[i] for i in rng.permutation(len(operations))]


def _factors(amount: Amount, name: str) -> arguments.Range:
    return arguments.spread(0 if amount is None else amount, name, centre=1, lowest=0)
