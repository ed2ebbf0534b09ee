"""The reporter, which every reader tells of the faults that it finds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from hfvision.errors import DataError, FaultKind, Tally, warn

Given = TypeVar("Given")
Read = TypeVar("Read")
Severity = Literal["error", "warning"]
OnError = Literal["raise", "skip"]
ReportMode = Literal["raise", "skip", "check", "strict"]


class Location(NamedTuple):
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
    kind: FaultKind
    file: str
    record: str
    message: str


class ReportedError(DataError):
    """Gives up on an image for faults that the reporter has already."""


class OptionError(DataError):
    """Is found in one record, but asks for an option that concerns them all. So it is never skipped."""


@dataclass
class Reporter:
    """Decides what a fault leads to. With "raise" an error is raised, with "skip" it is listed, and a check lists all.

    Attributes:
        tally: Counts the warnings that have a topic. Its owner tells them.
        accounted: The locations of the files that a reader has taken, or that a warning has named.
    """

    mode: ReportMode = "raise"
    tally: Tally = field(default_factory=Tally)
    findings: list[Finding] = field(default_factory=list)
    accounted: set[str] = field(default_factory=set)

    @property
    def is_checking(self) -> bool:
        return self.mode in ("check", "strict")

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def account_for(self, *files: Any) -> None:
        """Note that these files are not passed over. What is no file, such as None, has no effect."""
        self.accounted.update(file.location for file in files if hasattr(file, "location"))

    def warning(
        self, kind: FaultKind, place: object, message: str, topic: str | None = None, severity: Severity = "warning"
    ) -> None:
        """Tell of something suspect. All cases of one kind and `topic` give one warning, with their count."""
        self.account_for(place)
        if self.is_checking:
            self._list(severity, kind, place, message)
        elif topic is None:
            warn(message)
        else:
            self.tally.add(f"{kind} {topic}", message)

    def error(self, kind: FaultKind, place: object, message: str, whole_file: bool = False) -> None:
        """Raise DataError, or list it. The caller then leaves the record out."""
        with self.catching(kind, place, whole_file):
            raise DataError(message)

    @contextmanager
    def catching(self, kind: FaultKind, place: object, whole_file: bool = False) -> Iterator[None]:
        """End only this block at a DataError, if errors are listed. Only a check goes on without a `whole_file`."""
        try:
            yield
        except DataError as error:
            if isinstance(error, OptionError) and not whole_file:
                raise
            error.skippable |= not whole_file
            if self.mode == "raise" or (whole_file and not self.is_checking):
                raise
            self.account_for(place)
            if not isinstance(error, ReportedError):
                self._list("error", error.kind or kind, error.place or place, str(error))

    def read_each(
        self,
        given: Iterable[Given],
        read: Callable[[Given], Read],
        place: Callable[[Given], object] = lambda entry: entry,
        kind: FaultKind = "bad_annotation",
    ) -> list[Read]:
        """Read each entry. If errors are listed, those that raise DataError are left out."""
        if self.mode == "raise":
            entries = list(given)  # an error in this concerns no single entry, so skipping would not help
            with self.catching(kind, None):  # only marks the error
                return list(map(read, entries))
        results = []
        for entry in given:
            with self.catching(kind, place(entry)):
                results.append(read(entry))
        return results

    def read_splits(
        self, splits: Mapping[str, Iterable[Given]], read: Callable[[Given], Read], place: Callable[[Given], object]
    ) -> dict[str, list[Read]]:
        """Read each entry of each split, as `read_each` does."""
        return {split: self.read_each(entries, read, place) for split, entries in splits.items()}

    def read_all(
        self, given: Iterable[Given], read: Callable[[Given], Read], place: Callable[[Given], object] = lambda x: x
    ) -> list[Read]:
        """Read all objects of an image, or skip it: a dropped object would be learnt as background."""
        entries = list(given)
        if len(results := self.read_each(entries, read, place)) < len(entries):
            raise ReportedError
        return results

    def _list(self, severity: Severity, kind: FaultKind, place: Any, message: str) -> None:
        """Add a finding at `place`, which is a file, or has a `file` and a `record`."""
        file = getattr(place, "file", place)
        self.findings.append(Finding(severity, kind, str(file), getattr(place, "record", ""), message))
