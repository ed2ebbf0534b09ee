"""What a builder does about a fault in one record: it raises, unless someone is collecting them all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from hfvision.errors import DataError, Kind, Tally, warn

Given = TypeVar("Given")
Read = TypeVar("Read")
Severity = Literal["error", "warning"]
OnError = Literal["raise", "skip"]
Purpose = Literal["skip", "check", "strict"]


class Place(NamedTuple):
    """A record in a file, such as "object 2"."""

    file: object
    record: str = ""

    def __str__(self) -> str:
        return f"{self.file}, {self.record}" if self.record else str(self.file)


@dataclass(frozen=True)
class Finding:
    """One fault that `check` found.

    Attributes:
        severity: "error" or "warning".
        kind: The kind of fault, such as "missing_image" or "box_outside".
        file: The file that has the fault.
        record: The place in the file, such as "line 3". It is empty if the fault concerns the whole file.
        message: A description that names the file, the record and the remedy.
    """

    severity: Severity
    kind: Kind
    file: str
    record: str
    message: str


@dataclass
class Log:
    purpose: Purpose
    findings: list[Finding] = field(default_factory=list)

    def add(self, severity: Severity, kind: Kind, place: Any, message: str) -> None:
        """`place` is a file, or has a `file` and a `record`."""
        file, record = getattr(place, "file", place), getattr(place, "record", "")
        self.findings.append(Finding(severity, kind, str(file), record, message))


class _LoggedError(DataError):
    """Gives up on an image for faults that are in the log already."""


_log: ContextVar[Log | None] = ContextVar("findings", default=None)
_tally: ContextVar[Tally | None] = ContextVar("remarks", default=None)


@contextmanager
def collecting(purpose: Purpose) -> Iterator[list[Finding]]:
    """For this thread."""
    token = _log.set(log := Log(purpose))
    try:
        yield log.findings
    finally:
        _log.reset(token)


@contextmanager
def counting(tally: Tally) -> Iterator[Tally]:
    """Remarks that this thread makes go into `tally`."""
    token = _tally.set(tally)
    try:
        yield tally
    finally:
        _tally.reset(token)


def purpose() -> Purpose | None:
    return log.purpose if (log := _log.get()) else None


def is_checking() -> bool:
    return purpose() in ("check", "strict")


@contextmanager
def leaving_out(kind: Kind, place: object, whole_file: bool = False) -> Iterator[None]:
    """While findings are collected, a DataError ends only this block. A build never goes on without a `whole_file`."""
    try:
        yield
    except DataError as error:
        error.skippable |= not whole_file
        if not (log := _log.get()) or (whole_file and not is_checking()):
            raise
        if not isinstance(error, _LoggedError):
            log.add("error", error.kind or kind, error.place or place, str(error))


def reject(kind: Kind, place: object, message: str) -> None:
    """If this returns, the caller leaves the record out."""
    with leaving_out(kind, place):
        raise DataError(message)


def read_valid(
    given: Iterable[Given], read: Callable[[Given], Read], kind: Kind, place: Callable[[Given], object] = lambda x: x
) -> list[Read]:
    """What can be read."""
    if not purpose():
        entries = list(given)  # an error in this concerns no single entry, so skipping would not help
        with leaving_out(kind, None):  # only marks the error
            return list(map(read, entries))
    results = []
    for entry in given:
        with leaving_out(kind, place(entry)):
            results.append(read(entry))
    return results


def read_all_valid(
    given: Iterable[Given], read: Callable[[Given], Read], place: Callable[[Given], object] = lambda x: x
) -> list[Read]:
    """For the objects of an image. Without one of them it would teach that they are background, so it needs all."""
    entries = list(given)
    if len(results := read_valid(entries, read, "bad_annotation", place)) < len(entries):
        raise _LoggedError
    return results


def note(kind: Kind, place: object, message: str, severity: Severity = "warning") -> None:
    """Of interest only to a check."""
    if (log := _log.get()) and is_checking():
        log.add(severity, kind, place, message)


def warn_or_note(kind: Kind, place: object, message: str) -> None:
    """A DataWarning, or a finding of a check."""
    if is_checking():
        note(kind, place, message)
    else:
        warn(message)


def remark(kind: Kind, place: object, message: str, topic: str = "", severity: Severity = "warning") -> None:
    """For a flaw that loses or changes something, and that many records may have.

    A check lists each case. Other readers give one warning for each kind and topic, with a count.
    """
    if is_checking():
        note(kind, place, message, severity)
    elif (tally := _tally.get()) is not None:
        tally.add(f"{kind} {topic}", message)
