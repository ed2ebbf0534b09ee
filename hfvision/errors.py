"""What hfvision raises and warns about when the data, not the program, is at fault."""

import difflib
import warnings
from collections.abc import Iterable
from typing import Literal, Self

Kind = Literal[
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
    "left_out",
]

_SAMPLE_NOTE = "Raised for the sample"


class DataError(ValueError):
    """Input that cannot be read without guessing. The message names the file, the record and the remedy."""

    kind: Kind | None = None
    place: object = None

    def about(self, kind: Kind, place: object = None) -> Self:
        """Tells a check what kind of fault this is, and in which file."""
        self.kind, self.place = kind, None if place is None else str(place)
        return self


class ShardError(DataError):
    """A whole file of a shard folder is missing, cut or changed. Skipping samples does not get around that."""


class DataWarning(UserWarning):
    """Input that was read, but has a flaw or was read only in part."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def guess(wrong: str, known: Iterable[str]) -> str:
    """Empty if no name is close."""
    return "".join(f"Did you mean {close!r}? " for close in difflib.get_close_matches(wrong, list(known), n=1))


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    names = list(known)
    return f"{guess(wrong, names)}Choose from: {', '.join(names) or '(none)'}."


def printable(text: object) -> str:
    """With control characters escaped, so that a name from a file cannot act on a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def name_sample(error: Exception, key: str, culprit: object) -> None:
    """Adds the sample's key to the traceback. The error keeps its type and its message, so it is caught as before."""
    if not any(note.startswith(_SAMPLE_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_SAMPLE_NOTE} {key!r}, in {culprit}.")
