"""What hfvision raises and warns about when the data, not the program, is at fault."""

import difflib
import warnings
from collections.abc import Iterable


class DataError(ValueError):
    """Input that cannot be read without guessing. The message names the file, the record and the remedy."""


class ShardError(DataError):
    """A whole file of a shard folder is missing, cut or changed. Skipping samples does not get around that."""


class DataWarning(UserWarning):
    """Input that was read, but has a flaw or was read only in part."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    names = list(known)
    close = difflib.get_close_matches(wrong, names, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(names) or '(none)'}."
