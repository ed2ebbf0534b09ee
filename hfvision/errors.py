"""What hfvision raises and warns about when the data, not the program, is at fault."""

import difflib
import textwrap
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Self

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

STOPPED = "A function raised StopIteration, as a bare next(...) does when nothing is left. Give that a default."
_SAMPLE_NOTE = "Raised for the sample"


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
