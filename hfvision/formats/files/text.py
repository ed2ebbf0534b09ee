"""Annotation files that are lines of text."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.records.findings import reject

_DELIMITERS = ",;\t|"


class Line(NamedTuple):
    """A line without the space around it. It prints as its place."""

    file: File
    number: int
    text: str

    @property
    def record(self) -> str:
        return f"line {self.number}"

    def __str__(self) -> str:
        return f"{self.file}, {self.record}"


def read_text(file: File, limit: int = limits.TEXT) -> str:
    try:
        text = file.read(limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{file}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:  # as in UTF-16 with no byte-order mark, which would pass as UTF-8
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{file}, line {line}, has a NUL byte, so it is not plain UTF-8 text. Save the file as UTF-8.")
    return text


def read_lines(file: File, limit: int = limits.TEXT, comment: str = "#") -> list[Line]:
    """Without blank lines and comments. Files that were joined have byte-order marks within."""
    texts = (text.lstrip("\ufeff").strip() for text in io.StringIO(read_text(file, limit), newline=None))
    return [Line(file, number, text) for number, text in enumerate(texts, 1) if text and not text.startswith(comment)]


def read_label_lines(file: File | None) -> list[Line]:
    """Of the file with one image's objects, if it has one."""
    return read_lines(file, limits.ONE_IMAGES_ANNOTATION) if file else []


def number(text: str, place: object) -> float:
    try:
        value = float(text.strip().strip("\"'"))
    except ValueError:
        value = math.nan
    if not abs(value) < limits.NUMBER or "_" in text:
        raise DataError(f"{place}: {text[:40]!r} is not a number, written with a decimal point. Correct it.")
    return value


def whole_number(text: str, place: object) -> int:
    """12.0 passes as 12."""
    if not (value := number(text, place)).is_integer():
        raise DataError(f"{place}: {text[:40]!r} is not a whole number. Correct it.")
    return int(value)


def column_name(text: str) -> str:
    return "_".join(text.lower().split())


class Table:
    """A CSV file. Iterating gives each row's place and cells. `header` is in lower case, with _ for spaces."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._lines = read_text(file).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        first = next((line for line in self._lines if line.strip()), "")
        if self._lines[0].lower().startswith("sep="):  # Excel's way to name the delimiter
            self._lines[0] = ""
        self._delimiter = max(_DELIMITERS, key=first.count)
        self.header = [column_name(name) for name in next(self._rows(), (None, []))[1]]
        self._repeated = {name for name, count in Counter(self.header).items() if name and count > 1}

    def has(self, column: str) -> bool:
        if column in self._repeated:
            raise DataError(f"{self.file} has several columns named {column!r}. Rename all but one.")
        return column in self.header

    def __iter__(self) -> Iterator[tuple[Line, dict[str, str]]]:
        for line, cells in self.ragged():
            if len(cells) < len(self.header) - self.header.count("") or any(cells[len(self.header) :]):
                problem = f"{line} has {len(cells)} cells, but the header has {len(self.header)}"
                reject("bad_annotation", line, f"{problem}. The file may be cut off. Correct the row, or take it out.")
                continue
            yield line, dict.fromkeys(self.header, "") | dict(zip(self.header, cells, strict=False))

    def ragged(self) -> Iterator[tuple[Line, list[str]]]:
        """The rows after the header, whatever their length."""
        rows = self._rows()
        next(rows, None)
        return rows

    def _rows(self) -> Iterator[tuple[Line, list[str]]]:
        lines = (f"{line}\n" for line in (*self._lines, ""))
        reader, start = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True), 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    if reader.line_num > len(self._lines):  # only an open quotation reaches the added line
                        raise csv.Error("a quotation is never closed")
                    yield Line(self.file, start, ""), cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{self.file}, line {start}: {error}. Check its quotation marks.") from None
