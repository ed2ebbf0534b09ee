"""Transforms that scale the image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hfvision.data.item import Item
from hfvision.errors import at_least
from hfvision.render import warps
from hfvision.render.warps import Warp
from hfvision.transforms import arguments
from hfvision.transforms.arguments import InterpolationLike
from hfvision.transforms.base import Context, Geometric
from hfvision.window import Size

__all__ = ["RandomResize", "RandomShortestSize", "Resize", "ScaleJitter"]


class _Resizing(Geometric):
    def __init__(self, interpolation: InterpolationLike, antialias: bool) -> None:
        self.interpolation = arguments.interpolation(interpolation)
        self.antialias = antialias

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        return [warps.resize(item.size, self._new_size(item.size, context.rng), self.interpolation, self.antialias)]

    def _new_size(self, old: Size, rng: np.random.Generator) -> Size:
        raise NotImplementedError


class Resize(_Resizing):
    """Resize the image to a fixed size, or by its short or long edge.

    Args:
        size: (height, width) in pixels, or one number for the short edge, which keeps the aspect ratio. With None, the
            long edge becomes `max_size`.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        max_size: The limit on the long edge in pixels, when `size` is one number or None.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.

    Example:
        ```python
        T.Resize((240, 320))(image)  # exactly 240 by 320
        T.Resize(800, max_size=1333)(image)  # a short edge of 800, unless the long one would pass 1333
        T.Resize(None, max_size=640)(image)  # a long edge of 640
        ```
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: InterpolationLike = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self.size = () if size is None else arguments.sides(size, "size")
        self.max_size = None if max_size is None else at_least(1, max_size, "max_size")
        super().__init__(interpolation, antialias)
        if size is None and max_size is None:
            raise ValueError("Resize needs size, max_size or both.")
        if self.size and max_size is not None and (len(self.size) == 2 or max_size < self.size[0]):
            raise ValueError(f"max_size={max_size} needs size to be one number that is no larger, not {size!r}.")

    def _new_size(self, old: Size, rng: np.random.Generator) -> Size:
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        return _size_from_edges(old, self.size[0] if self.size else None, self.max_size)


class RandomResize(_Resizing):
    """Resize the image so that its short edge has a random length.

    Args:
        min_size: The smallest length of the short edge, in pixels.
        max_size: The exclusive upper bound on the short edge, in pixels.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.
    """

    def __init__(
        self, min_size: int, max_size: int, interpolation: InterpolationLike = "bilinear", antialias: bool = True
    ) -> None:
        self.min_size, self.max_size = arguments.sides((min_size, max_size), "(min_size, max_size)")
        super().__init__(interpolation, antialias)
        if min_size >= max_size:
            raise ValueError(f"min_size must be below max_size, not {min_size} and {max_size}.")

    def _new_size(self, old: Size, rng: np.random.Generator) -> Size:
        return _size_from_edges(old, int(rng.integers(self.min_size, self.max_size)), None)


class RandomShortestSize(_Resizing):
    """Resize the image so that its short edge has one of several lengths.

    Args:
        min_size: The length of the short edge in pixels, or the lengths to draw from.
        max_size: The limit on the long edge, in pixels.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.
    """

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        lengths = min_size if isinstance(min_size, Sequence) and min_size else [min_size]
        self.min_size = [at_least(1, length, "min_size") for length in lengths]
        self.max_size = None if max_size is None else at_least(1, max_size, "max_size")
        super().__init__(interpolation, antialias)

    def _new_size(self, old: Size, rng: np.random.Generator) -> Size:
        return _size_from_edges(old, self.min_size[rng.integers(len(self.min_size))], self.max_size)


class ScaleJitter(_Resizing):
    """Fit the image into a size, keeping its aspect ratio, and then scale it by a random factor.

    Args:
        target_size: (height, width) in pixels, or one number for a square. torchvision takes (width, height) here.
        scale_range: The range of the factor, as (min, max).
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.
    """

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.target_size = arguments.size(target_size)
        self.scale_range = arguments.positive_range(scale_range, "scale_range")
        super().__init__(interpolation, antialias)

    def _new_size(self, old: Size, rng: np.random.Generator) -> Size:
        factor = min(self.target_size[0] / old[0], self.target_size[1] / old[1]) * rng.uniform(*self.scale_range)
        return int(old[0] * factor + 1e-9), int(old[1] * factor + 1e-9)


def _size_from_edges(old: Size, short_edge: int | None, max_long_edge: int | None) -> Size:
    short, long = sorted(old)
    if short_edge:
        short, long = short_edge, int(short_edge * long / short)
    if max_long_edge and (long > max_long_edge or not short_edge):
        short = int(max_long_edge * short / long)
        long = max_long_edge
    return (long, short) if old[1] <= old[0] else (short, long)
