"""Checks of the arguments that transforms share, so that a mistake shows where it is made."""

import math
from collections.abc import Sequence
from enum import Enum
from numbers import Integral, Real
from typing import Any

from hfvision.errors import one_of
from hfvision.render.warps import Fill, Interpolation, Margins
from hfvision.window import Size

Range = tuple[float, float]
Sides = int | Sequence[int]
FillArgument = int | Sequence[int] | None
"""A grey level or (red, green, blue), as users give it."""
InterpolationLike = str | int | Enum
"""A name such as "bilinear", torchvision's InterpolationMode, or Pillow's constant."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert a number, a sequence, an array or a tensor to a tuple of plain numbers."""
    values = value.tolist() if hasattr(value, "tolist") else value
    return tuple(v.item() if hasattr(v, "item") else v for v in (values if hasattr(values, "__len__") else (values,)))


def numbers(value: Any, name: str, lengths: Sequence[int]) -> tuple[float, ...]:
    """Return one number or several as a tuple of finite floats, of one of the `lengths`."""
    values = _as_tuple(value)
    if len(values) not in lengths or not all(isinstance(v, Real) and math.isfinite(v) for v in values):
        raise ValueError(f"{name} takes {' or '.join(map(str, lengths))} number(s), not {value!r}.")
    return tuple(float(v) for v in values)


def number(value: Any, name: str, lowest: float = -math.inf, highest: float = math.inf) -> float:
    (result,) = numbers(value, name, (1,))
    if not lowest <= result <= highest:
        raise ValueError(f"{name} is a number from {lowest} to {highest}, not {value!r}.")
    return result


def pair(value: Any, name: str) -> Range:
    """Return two numbers. One number stands for both."""
    values = numbers(value, name, (1, 2))
    return values[0], values[-1]


def sides(value: Any, name: str) -> tuple[int, ...]:
    """Return one length or two, in whole pixels."""
    values = _as_tuple(value)
    if len(values) not in (1, 2) or not all(isinstance(v, Integral) and int(v) > 0 for v in values):
        raise ValueError(f"{name} is a positive integer or (height, width), not {value!r}.")
    return tuple(int(v) for v in values)


def size(value: Any) -> Size:
    """Return (height, width). One number stands for a square."""
    values = sides(value, "size")
    return values[0], values[-1]


def value_range(value: Any, name: str, lowest: float = -math.inf, highest: float = math.inf) -> Range:
    low, high = numbers(value, name, (2,))
    if not lowest <= low <= high <= highest:
        raise ValueError(f"{name} is (min, max) with {lowest} <= min <= max <= {highest}, not {value!r}.")
    return low, high


def positive_range(value: Any, name: str) -> Range:
    low, high = value_range(value, name)
    if low <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}.")
    return low, high


def spread(value: Any, name: str, centre: float = 0, lowest: float = -math.inf, highest: float = math.inf) -> Range:
    """Return (min, max) as given, or `centre` minus and plus one number."""
    values = numbers(value, name, (1, 2))
    if len(values) == 1:
        if values[0] < 0:
            raise ValueError(f"{name} must not be negative when it is one number, but is {value!r}.")
        values = max(centre - values[0], lowest), centre + values[0]
    return value_range(values, name, lowest, highest)


def interpolation(value: Any) -> Interpolation:
    """Return the name of an interpolation, given as that, as torchvision's mode or as Pillow's constant."""
    name = str(getattr(value, "value", value)).removesuffix("-exact")
    name = {"0": "nearest", "2": "bilinear", "3": "bicubic"}.get(name, name)
    return one_of(name, "interpolation", Interpolation)


def padding(value: Any) -> Margins:
    """Return (left, top, right, bottom), given as that, as (left and right, top and bottom) or as one number."""
    values = numbers(value, "padding", (1, 2, 4))
    if not all(v >= 0 and v.is_integer() for v in values):
        raise ValueError(f"padding is in whole pixels from 0, not {value!r}. To take pixels away, crop.")
    left, top, right, bottom = (int(v) for v in values * (4 // len(values)))
    return left, top, right, bottom


def point(value: Any, name: str) -> tuple[float, ...] | None:
    return None if value is None else numbers(value, name, (2,))


def fill(value: Any, name: str = "fill") -> Fill:
    values = numbers(0 if value is None else value, name, (1, 3))
    if not all(0 <= v <= 255 and v.is_integer() for v in values):
        raise ValueError(f"{name} is a grey level or (red, green, blue), in whole numbers to 255, not {value!r}.")
    red, green, blue = (int(v) for v in values * (3 // len(values)))
    return red, green, blue
