"""One file of a dataset, on disk or inside an archive."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from hfvision.errors import DataError
from hfvision.formats.common import limits

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CLUTTER = frozenset(("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir"))


class Member(Protocol):
    """The bytes of a file that does not lie at its `location`."""

    def read(self) -> bytes: ...

    def excerpts(self, length: int) -> list[bytes]: ...


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of a file on disk."""

    path: str
    offset: int
    size: int

    def read(self) -> bytes:
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def excerpts(self, length: int) -> list[bytes]:
        """Return `length` bytes each from the start, the middle and the end."""
        if self.size <= 3 * length:
            return [self.read()]
        starts = 0, (self.size - length) // 2, self.size - length
        return [Span(self.path, self.offset + start, length).read() for start in starts]


@dataclass(frozen=True, slots=True)
class Derived:
    """Bytes that a function makes on each read, such as those of a video's frame."""

    make: Callable[[], bytes]

    def read(self) -> bytes:
        return self.make()

    def excerpts(self, length: int) -> list[bytes]:
        return [self.make()[: 3 * length]]


@dataclass(frozen=True, slots=True)
class File:
    """A dataset's file. `path` is relative to the tree, with forward slashes. `location` is where the user finds it."""

    path: str
    location: str
    size: int
    changed: tuple[int, int]
    member: Member | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def folder_name(self) -> str:
        """The innermost folder, in lower case."""
        return self.folder.rpartition("/")[2].lower()

    @property
    def suffix(self) -> str:
        """The suffix in lower case, with its dot."""
        stem, dot, suffix = self.name.rpartition(".")
        return dot + suffix.lower() if stem else ""

    @property
    def stem(self) -> str:
        return self.name[: len(self.name) - len(self.suffix)]

    def read(self, limit: int = limits.ANY_FILE) -> bytes:
        with self.open(limit) as file:
            return file.read()

    @contextmanager
    def open(self, limit: int = limits.ANY_FILE) -> Iterator[BinaryIO]:
        """Open the file, unless it has more than `limit` bytes. An archive's member is read into memory at once."""
        if self.size > limit:
            raise DataError(
                f"{self} has {self.size:,} bytes, and the limit for such a file is {limit:,}. "
                "Split it or, if it is no part of the dataset, move it away."
            )
        try:
            with io.BytesIO(self.member.read()) if self.member else Path(self.location).open("rb") as file:
                yield file
        except OSError as error:
            if error.errno is None:  # of a remote archive, and no fault of this file
                raise
            raise DataError(f"{self} cannot be read: {error.strerror}. Check the file and its permissions.") from None

    def rereadable(self, limit: int) -> "File":
        """Return a File that is cheap to open again: an archive's member keeps its bytes in memory."""
        return replace(self, member=Derived(partial(bytes, self.read(limit)))) if self.member else self

    def excerpts(self, length: int) -> list[bytes]:
        """Return about 3 * `length` bytes, from the start and from wherever else they are cheap to read."""
        return (self.member or Span(self.location, 0, self.size)).excerpts(length)

    def array(self) -> np.ndarray:
        """Return the bytes as a read-only uint8 array, memory-mapped if they lie uncompressed on disk."""
        span = self.member or Span(self.location, 0, self.size)
        if isinstance(span, Span) and span.size:
            return np.asarray(np.memmap(span.path, np.uint8, "r", span.offset, (span.size,)))
        return np.frombuffer(self.read(limits.PACKED_ARRAY), np.uint8)


def escape_name(name: str) -> str:
    """Escape a file name's bytes that are not UTF-8, as in %E9, so that different names stay different."""
    return name if name.isascii() else re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 255:X}", name)


def split_path(path: str) -> list[str]:
    """Split a Windows or POSIX path into its parts, without those that lead upwards."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def is_clutter(name: str) -> bool:
    """Return whether a file's or folder's name is hidden, or is junk such as `__MACOSX`."""
    return name.startswith(".") or name.lower() in _CLUTTER


def single_file(found: list[File], what: str, remedy: str = "Set data_dir to the folder of one.") -> File | None:
    """Return the one file that was found, or None. Raise DataError if there are several."""
    if len(found) > 1:
        raise DataError(f"Several files could be {what}: {', '.join(map(str, found[:5]))}. {remedy}")
    return found[0] if found else None
