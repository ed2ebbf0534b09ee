"""The transform that takes an image's own values to a fixed range."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hfvision.items.item import Item
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform
from hfvision.render.rescaling import Rescaling
from hfvision.validation import one_of

__all__ = ["Rescale"]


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
        lows, highs = (np.array(own, np.float64, ndmin=1) for own in (low, high))
        fit = lows.ndim == highs.ndim == 1 and (1 in (len(lows), len(highs)) or len(lows) == len(highs))
        if not fit or not (spans := highs - lows).size or not (np.isfinite(spans) & (spans > 0)).all():
            raise ValueError(
                f"low and high are one number or one for each band, with low below high, not {low} and {high}."
            )
        self.low, self.high, self.clip = tuple(lows.tolist()), tuple(highs.tolist()), clip
        self.dtype = one_of(dtype, "dtype", ("float32", "uint8"))
        if dtype == "uint8" and not clip:
            raise ValueError("uint8 holds nothing beyond low and high. Leave out clip=False.")

    def plan(self, item: Item[Any], context: Context) -> list[Rescaling]:
        return [Rescaling(self.low, self.high, self.clip, np.dtype(self.dtype))]

    def _plans_from_size(self) -> bool:
        """The route for tiny images makes only uint8."""
        return False
