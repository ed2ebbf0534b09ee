"""Annotation files that are lines of text."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.records.findings import reject, warn_or_note

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20

SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z¡¿][A-Z_/0-9Ø]+[!?]|N/?[ADV]\b|#{4,}(?=[,;\t ]+[-\d]|$))")
"""Such as #DIV/0!, #N/A or the #### of a narrow column, in the commonest languages."""
_COMMENT = re.compile(rf"(?!{SPREADSHEET_ERROR.pattern}(?<!#$))#(?!\S*\.(?i:jpe?g|png|bmp|tiff?|webp)\b)")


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


def read_lines(file: File, limit: int = limits.TEXT, comment: re.Pattern[str] = _COMMENT) -> list[Line]:
    """Without blank lines and comments, which begin with a # that is no part of an error value or an image's name."""
    # Files that were joined have byte-order marks within.
    texts = (text.lstrip("\ufeff").strip() for text in io.StringIO(read_text(file, limit), newline=None))
    return [Line(file, number, text) for number, text in enumerate(texts, 1) if text and not comment.match(text)]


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


def _delimiter(line: str) -> str:
    return max(_DELIMITERS, key=line.count)


def _cells(line: str) -> list[str]:
    """Those that are not empty, as names of columns. Good enough to tell a header from a title."""
    line = re.sub(r'"([^"]*)"', lambda quoted: re.sub(f"[{_DELIMITERS}]", " ", quoted[1]), line)
    return list(filter(None, map(column_name, line.split(_delimiter(line)))))


class Table:
    """A CSV file. Iterating gives each row's place and cells. `header` is `titles` in lower case, with _ for spaces.

    The header is the early line with the most of the `expected` columns, so a title may stand above it.
    """

    def __init__(self, file: File, expected: Collection[str]) -> None:
        self.file = file
        self._lines = read_text(file).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        stated = self._lines[0].lower().partition("sep=")[2][:1] if self._lines[0].lower().startswith("sep=") else ""
        if stated:  # Excel's way to name the delimiter
            self._lines[0] = ""
        start = self._header_line(set(expected))
        self._delimiter = stated or _delimiter(self._lines[start])
        self._remove_titles(start)
        self.titles = next(self._rows(), (None, []))[1]
        self.header = list(map(column_name, self.titles))
        self._repeated = {name for name, count in Counter(self.header).items() if name and count > 1}

    def _header_line(self, expected: set[str]) -> int:
        written = islice((number for number, line in enumerate(self._lines) if _cells(line)), _TITLE_LINES)
        return max(written, key=lambda number: len(expected.intersection(_cells(self._lines[number]))), default=0)

    def _remove_titles(self, start: int) -> None:
        width = len(_cells(self._lines[start]))
        if full := [number for number in range(start) if len(_cells(self._lines[number])) >= max(width, 2)]:
            line = Line(self.file, full[0] + 1, "")
            message = f"Left out {len(full)} row(s) above the header as a title, such as {line}."
            warn_or_note("left_out", line, f"{message} If they are data, move the header to the top.")
        self._lines[:start] = [""] * start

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

    def without_header(self) -> Iterator[tuple[Line, list[str]]]:
        """All rows, of a table whose first is none."""
        return self._rows()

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
