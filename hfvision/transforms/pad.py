"""Transforms that enlarge the canvas. In a semantic mask its new pixels get the ignore index, in every mode."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hfvision.data.item import Item
from hfvision.render import warps
from hfvision.render.warps import Margins, PaddingMode, Warp
from hfvision.transforms import arguments
from hfvision.transforms.arguments import FillArgument, InterpolationLike
from hfvision.transforms.base import Context, Geometric
from hfvision.validation import at_least, one_of, share
from hfvision.window import Size

__all__ = ["Letterbox", "Pad", "PadToSize", "RandomZoomOut"]

Position = Literal["top_left", "center", "random"]


class Pad(Geometric):
    """Add a border around the image.

    Args:
        padding: The border in pixels: one number, (left and right, top and bottom), or (left, top, right, bottom).
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        padding_mode: "constant" pads with `fill`, "edge" repeats the outer pixels, and "reflect" and "symmetric" mirror
            the image without and with its outer pixels.
    """

    def __init__(
        self, padding: int | Sequence[int], fill: FillArgument = 0, padding_mode: PaddingMode = "constant"
    ) -> None:
        self.padding = arguments.padding(padding)
        self.fill = arguments.fill(fill)
        self.padding_mode = one_of(padding_mode, "padding_mode", PaddingMode)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        return [warps.pad(item.size, self.padding, self.fill, self.padding_mode)]


class PadToSize(Geometric):
    """Pad the image to a minimum size, and then up to a multiple.

    Args:
        size: The minimum (height, width) in pixels, or one number for a square.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as for `Pad`.
        position: Where the image lies on the new canvas: "top_left", "center" or "random".
        multiple: The height and width are rounded up to a multiple of this number.
    """

    def __init__(
        self,
        size: int | Sequence[int] = 1,
        *,
        fill: FillArgument = 0,
        padding_mode: PaddingMode = "constant",
        position: Position = "top_left",
        multiple: int = 1,
    ) -> None:
        self.size = arguments.size(size)
        self.fill = arguments.fill(fill)
        self.padding_mode = one_of(padding_mode, "padding_mode", PaddingMode)
        self.position = one_of(position, "position", Position)
        self.multiple = at_least(1, multiple, "multiple")

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        height, width = (
            -(-max(sides) // self.multiple) * self.multiple for sides in zip(item.size, self.size, strict=True)
        )
        margins = _margins(item.size, (height, width), self.position, context.rng)
        return [warps.pad(item.size, margins, self.fill, self.padding_mode)]


class Letterbox(Geometric):
    """Resize the image to fit a canvas without changing its aspect ratio, and pad the rest.

    Args:
        size: The (height, width) of the result in pixels, or one number for a square.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        position: Where the image lies on the new canvas: "top_left", "center" or "random".
        enlarge: Whether an image that is smaller than the canvas is scaled up.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.

    Example:
        ```python
        T.Letterbox(640)(image).shape  # (640, 640, 3)
        ```
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        fill: FillArgument = 114,
        position: Position = "center",
        enlarge: bool = True,
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size = arguments.size(size)
        self.fill = arguments.fill(fill)
        self.position = one_of(position, "position", Position)
        self.enlarge = enlarge
        self.interpolation = arguments.interpolation(interpolation)
        self.antialias = antialias

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        height, width = item.size
        factor = min(self.size[0] / height, self.size[1] / width, np.inf if self.enlarge else 1)
        fit = warps.resize(
            item.size, (round(height * factor), round(width * factor)), self.interpolation, self.antialias
        )
        return [fit, warps.pad(fit.size, _margins(fit.size, self.size, self.position, context.rng), self.fill)]


class RandomZoomOut(Geometric):
    """Place the image at a random position on a larger canvas.

    Args:
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        side_range: The range of the factor by which the canvas's sides grow, as (min, max), from 1 up.
        p: The probability of applying the transform.
    """

    def __init__(self, fill: FillArgument = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5) -> None:
        self.fill = arguments.fill(fill)
        self.side_range = arguments.value_range(side_range, "side_range", lowest=1)
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        if context.rng.random() >= self.p:
            return []
        factor = context.rng.uniform(*self.side_range)
        canvas = int(item.size[0] * factor), int(item.size[1] * factor)
        return [warps.pad(item.size, _margins(item.size, canvas, "random", context.rng), self.fill)]


def _margins(old: Size, new: Size, position: Position, rng: np.random.Generator) -> Margins:
    spare = new[1] - old[1], new[0] - old[0]
    if position == "random":
        left, top = (int(rng.integers(room + 1)) for room in spare)
    else:
        left, top = (room // 2 if position == "center" else 0 for room in spare)
    return left, top, spare[0] - left, spare[1] - top
