"""Checks of the arguments that users give, so that a mistake shows where it is made."""

import operator
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, get_args

from hfvision.errors import DataError, choices, printable

Function = TypeVar("Function", bound=Callable[..., Any])


def one_of(value: Any, name: str, known: Any) -> Any:
    """Return the value if it is among `known`, a Literal or a collection, and otherwise raise."""
    if value not in (allowed := get_args(known) or tuple(known)):
        raise ValueError(f"There is no {name} {value!r}. {choices(str(value), map(str, allowed))}")
    return value


def at_least(lowest: int, value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or value < lowest:
        raise ValueError(f"{name} must be a whole number of {lowest} or more, not {value!r}.")
    return operator.index(value)


def share(value: float, name: str) -> float:
    if not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise ValueError(f"{name} is a number from 0 to 1, not {value!r}.")
    return value


def explains(**remedies: str) -> Callable[[Function], Function]:
    """Reject keywords that users bring from other libraries, each with its remedy."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if foreign := sorted(kwargs.keys() & remedies):
                name = function.__qualname__.removesuffix(".__init__")
                raise TypeError(f"{name} takes no {foreign[0]}. {remedies[foreign[0]]}")
            return function(*args, **kwargs)

        return run

    return decorate


def parse_size(size: float | str, name: str) -> int:
    text = f"{size:f}" if isinstance(size, float) else str(size)
    if match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        if count := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise ValueError(f"{name} is a positive number of bytes, or text such as '500MB', not {size!r}.")


def check_utf_8(path: object) -> None:
    """Raise for a path that a manifest or a link could not hold."""
    if re.search("[\\udc80-\\udcff]", str(path)):
        raise DataError(f"The path {printable(path)} is not UTF-8, so it cannot be stored. Rename it.")
