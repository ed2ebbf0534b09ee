"""Transforms that move pixels, and with them the target."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hfvision.items.item import Item
from hfvision.items.window import Size, Window
from hfvision.transforms import arguments
from hfvision.transforms.base import Transform
from hfvision.transforms.warps import Interpolation, Warp, scale_and_shift


def _crop(window: Window) -> Warp:
    return Warp(scale_and_shift(1, 1, -window.left, -window.top), window.size)


def _resize(old: Size, new: Size, interpolation: Interpolation, antialias: bool) -> Warp:
    return Warp(scale_and_shift(new[1] / old[1], new[0] / old[0]), new, interpolation, antialias)


class Resize(Transform):
    """Resize to (height, width), or so that the short edge has one given length.

    `max_size` limits the long edge in the second case. With `size=None` the long edge becomes `max_size`.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self.size = () if size is None else arguments.sides(size, "size")
        self.interpolation = arguments.interpolation(interpolation)
        self.max_size = None if max_size is None else arguments.sides([max_size], "max_size")[0]
        self.antialias = antialias
        if size is None and max_size is None:
            raise ValueError("Resize needs size, max_size or both.")
        if self.size and max_size is not None and (len(self.size) == 2 or max_size < self.size[0]):
            raise ValueError(f"max_size={max_size} needs size to be one number that is no larger, not {size!r}.")

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> list[Warp]:
        return [_resize(item.size, self._new_size(item.size), self.interpolation, self.antialias)]

    def _new_size(self, old: Size) -> Size:
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        short, long = sorted(old)
        if self.size:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.max_size and (long > self.max_size or not self.size):
            short, long = max(int(self.max_size * short / long), 1), self.max_size
        return (long, short) if old[1] <= old[0] else (short, long)


class RandomResizedCrop(Transform):
    """Crop a random part and resize it to `size`.

    The part has a share of the area within `scale`, and a width over height within `ratio`.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size = arguments.size(size)
        self.scale = arguments.value_range(scale, "scale", lowest=0)
        self.ratio = arguments.positive_range(ratio, "ratio")
        self.interpolation = arguments.interpolation(interpolation)
        self.antialias = antialias

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> list[Warp]:
        window = self._draw(item.size, rng)
        return [_crop(window), _resize(window.size, self.size, self.interpolation, self.antialias)]

    def _draw(self, size: Size, rng: np.random.Generator) -> Window:
        full_height, full_width = size
        for _ in range(10):
            area = full_height * full_width * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= full_height and 0 < width <= full_width:
                top, left = rng.integers(full_height - height + 1), rng.integers(full_width - width + 1)
                return Window(int(top), int(left), height, width)
        # No draw fitted: take the largest central part whose ratio is allowed.
        height = max(min(full_height, round(full_width / self.ratio[0])), 1)
        width = max(min(full_width, round(full_height * self.ratio[1])), 1)
        return Window((full_height - height) // 2, (full_width - width) // 2, height, width)


class RandomHorizontalFlip(Transform):
    """Mirror left and right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.probability(p)

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> list[Warp]:
        return [Warp(scale_and_shift(-1, 1, item.size[1], 0), item.size)] if rng.random() < self.p else []


class _AffineDraw(NamedTuple):
    angle: float
    translate: tuple[int, int]
    scale: float
    shear: tuple[float, float]


class RandomAffine(Transform):
    """Shear, scale and turn about `center`, then shift. The canvas keeps its size.

    Args:
        degrees: (min, max) or plus and minus one number. Positive is clockwise, as in torchvision's RandomAffine.
        translate: The largest shift along x and y, as shares of the width and height.
        scale: (min, max).
        shear: Degrees along x, given as `degrees` is, or (x min, x max, y min, y max).
        fill: The grey level or RGB colour of new pixels.
        center: (x, y) in pixels; the middle of the canvas by default.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "bilinear",
        fill: int | Sequence[int] = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = arguments.spread(degrees, "degrees")
        self.translate = (0.0, 0.0) if translate is None else arguments.numbers(translate, "translate", (2,))
        if not all(0 <= share <= 1 for share in self.translate):
            raise ValueError(f"translate holds shares of the width and height, from 0 to 1, not {translate!r}.")
        self.scale = (1.0, 1.0) if scale is None else arguments.positive_range(scale, "scale")
        angles = arguments.numbers(0 if shear is None else shear, "shear", (1, 2, 4))
        self.shear = tuple(bound for part in (angles[:2], angles[2:] or 0) for bound in arguments.spread(part, "shear"))
        if max(map(abs, self.shear)) >= 90:
            raise ValueError(f"shear must stay under 90 degrees, not {shear!r}.")
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)
        self.center = None if center is None else arguments.numbers(center, "center", (2,))

    def _plan(self, item: Item[Any], rng: np.random.Generator) -> list[Warp]:
        x, y = self.center or (item.size[1] / 2, item.size[0] / 2)
        return [Warp(_affine_matrix(self._draw(item.size, rng), x, y), item.size, self.interpolation, fill=self.fill)]

    def _draw(self, size: Size, rng: np.random.Generator) -> _AffineDraw:
        reach_x, reach_y = self.translate[0] * size[1], self.translate[1] * size[0]
        return _AffineDraw(
            angle=rng.uniform(*self.degrees),
            translate=(round(rng.uniform(-reach_x, reach_x)), round(rng.uniform(-reach_y, reach_y))),
            scale=rng.uniform(*self.scale),
            shear=(rng.uniform(self.shear[0], self.shear[1]), rng.uniform(self.shear[2], self.shear[3])),
        )


def _affine_matrix(draw: _AffineDraw, centre_x: float, centre_y: float) -> np.ndarray:
    cos, sin = math.cos(math.radians(draw.angle)), math.sin(math.radians(draw.angle))
    slant_x, slant_y = (math.tan(math.radians(angle)) for angle in draw.shear)
    turn = np.array(((cos, -sin, 0), (sin, cos, 0), (0, 0, 1)))
    shear_x_then_y = np.array(((1, -slant_x, 0), (-slant_y, 1 + slant_x * slant_y, 0), (0, 0, 1)))
    place = scale_and_shift(draw.scale, draw.scale, centre_x + draw.translate[0], centre_y + draw.translate[1])
    return place @ turn @ shear_x_then_y @ scale_and_shift(1, 1, -centre_x, -centre_y)
