"""What a format looks at to tell whether a folder is its own: the names of the files, and a few kilobytes of some."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from itertools import chain, islice, zip_longest

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.tree import FileTree

_EXCERPT_BYTES = 2048
_FILES_READ = 12  # of each suffix


class Fit(IntEnum):
    """How well a reader fits a folder. A dataset such as Oxford Pet outranks the format that its boxes are in."""

    NONE = 0
    IMAGES = 1
    MASKS = 2
    FORMAT = 3
    DATASET = 4

    def when(self, condition: object) -> "Fit":
        return self if condition else Fit.NONE


class Listing:
    def __init__(self, files: FileTree) -> None:
        self.files = files
        self._paths = "\n".join(f"/{file.path}" for file in files).lower()
        self._excerpts: dict[str, list[tuple[File, str]]] = {}

    def has(self, pattern: str) -> bool:
        """Whether it occurs in a path, which is in lower case and begins with a slash."""
        return bool(re.search(pattern, self._paths, re.MULTILINE))

    def shows(self, suffix: str, *patterns: str) -> bool:
        """Whether the excerpts of one file with that suffix have all the patterns."""
        return any(has_all(text, *patterns) for _, text in self.excerpts(suffix))

    def excerpts(self, suffix: str) -> list[tuple[File, str]]:
        """Of a few files that are not empty, from as many folders as there are."""
        if suffix not in self._excerpts:
            by_folder = defaultdict(list)
            for file in self.files:
                if file.suffix == suffix and file.size:
                    by_folder[file.folder].append(file)
            in_turn = filter(None, chain.from_iterable(zip_longest(*by_folder.values())))
            self._excerpts[suffix] = [(file, excerpt(file)) for file in islice(in_turn, _FILES_READ)]
        return self._excerpts[suffix]


def excerpt(file: File) -> str:
    """Parts of a text file, from its start on. Empty if it cannot be read, of which a reader will tell."""
    with suppress(DataError, OSError):
        text = b"\n".join(file.excerpts(_EXCERPT_BYTES)).decode("utf-8-sig", errors="replace")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return ""


def has_all(text: str, *patterns: str) -> bool:
    return all(re.search(pattern, text, re.MULTILINE | re.IGNORECASE) for pattern in patterns)


def dataset_with(*patterns: str) -> Callable[[Listing], Fit]:
    """The sniff of a dataset that is known by its paths, which have each of these patterns."""
    return partial(_has_paths, patterns)


def _has_paths(patterns: tuple[str, ...], listing: Listing) -> Fit:
    return Fit.DATASET.when(all(map(listing.has, patterns)))
