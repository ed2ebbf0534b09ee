"""What hfvision raises and warns about, and the checks of users' arguments."""

import difflib
import logging
import operator
import pickle
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Literal, Self, TypeVar, get_args

FaultKind = Literal[
    "unreadable_dataset",
    "missing_image",
    "unreadable_image",
    "size_mismatch",
    "no_annotation",
    "bad_annotation",
    "box_outside",
    "box_inverted",
    "box_empty",
    "bad_polygon",
    "bad_mask",
    "mask_value",
    "repeated_id",
    "similar_classes",
    "image_in_two_splits",
    "voc_structure",
    "wrong_scale",
    "repeated_object",
    "repeated_image",
    "crowds",
    "lost_pixels",
    "unclear_split",
    "left_out",
]

PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)

STOPPED = "A function raised StopIteration, as a bare next(...) does when nothing is left. Give that a default."
_SAMPLE_NOTE = "Raised for the sample"


Function = TypeVar("Function", bound=Callable[..., Any])


class DataError(ValueError):
    """Raised for input that cannot be read without guessing.

    It is a `ValueError`. The message names the file, the record and the remedy.
    """

    kind: FaultKind | None = None
    place: object = None
    skippable = False  # whether a build with on_error="skip" gets past it

    def about(self, kind: FaultKind, place: object = None) -> Self:
        """Record for a check what kind of fault this is, and in which file."""
        self.kind = kind
        self.place = None if place is None else str(place)
        return self


class ShardError(DataError):
    """Raised when a whole file of a shard folder is missing, cut or changed. Skipping samples does not help."""


class DataWarning(UserWarning):
    """Issued for input that was read, but has a flaw or was read only in part."""


class _StderrHandler(logging.Handler):
    """Writes to whatever stderr is at the time. One that is full, closed or None is no reason to stop."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


logger = logging.getLogger("hfvision")
"""Takes the messages that are no warnings. As those of `datasets`, they go to stderr and not to the root logger."""
logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


@dataclass
class Tally:
    """Counts flaws that may occur in many records, so that each topic gets one warning.

    `cases` has the count and the first case of each topic.
    """

    cases: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, topic: str, case: str, count: int = 1) -> None:
        before, first = self.cases.get(topic, (0, case))
        self.cases[topic] = before + count, first

    def update(self, other: "Tally") -> None:
        for topic, (count, first) in other.cases.items():
            self.add(topic, first, count)

    def warn(self, listed_by: str | None = "hfvision check") -> None:
        hint = f"; `{listed_by}` lists each" if listed_by else ""
        for count, first in self.cases.values():
            warn(f"{first} ({count} such case{'s' * (count > 1)} in all{hint}.)")


class FirstCases(Tally):
    """Warns at the first case of each topic, since a stream has no end at which to report a count."""

    def add(self, topic: str, case: str, count: int = 1) -> None:
        if topic not in self.cases:
            warn(f"{case} Further such cases are not told.")
        super().add(topic, case, count)


def guess(wrong: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence, or an empty string if no known name is close."""
    return "".join(f"Did you mean {close!r}? " for close in difflib.get_close_matches(wrong, list(known), n=1))


def choices(wrong: str, known: Iterable[str]) -> str:
    """Return the end of a message about a name that is not among `known`."""
    names = list(known)
    return f"{guess(wrong, names)}Choose from: {', '.join(names) or '(none)'}."


def printable(text: object) -> str:
    """Escape control characters, so that a name from a file cannot act on a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def name_sample(error: Exception, key: str, culprit: object) -> None:
    """Add the sample's key to the traceback. The error keeps its type and its message, so it is caught as before.

    A StopIteration is raised as another error instead, since the loop around it would take it for its end.
    """
    note = f"{_SAMPLE_NOTE} {key!r}, in {textwrap.shorten(str(culprit), 200, placeholder=' ...')}."
    if isinstance(error, StopIteration):
        raise RuntimeError(f"{STOPPED} {note}") from error
    if not any(known.startswith(_SAMPLE_NOTE) for known in getattr(error, "__notes__", ())):
        with suppress(AttributeError):  # a frozen dataclass
            error.add_note(note)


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
