"""Checks of the arguments that users give, so that a mistake shows where it is made."""

import operator
from typing import Any, get_args

from hfvision.errors import choices


def one_of(value: Any, name: str, known: Any) -> Any:
    """`known` is a Literal or a collection."""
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
