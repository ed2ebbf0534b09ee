"""Reads a table, be it CSV, JSON Lines or Parquet, and finds the roles of its columns."""

import ast
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Reversible, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from hfvision.errors import DataError, choices
from hfvision.formats.common import limits
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.extra_fields import Cell
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import excerpt
from hfvision.formats.common.parsers import Line, parse_json, read_lines, stream_lines
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import is_split_name, split_of
from hfvision.shards.schema import standard_name

TableRow = Mapping[str, Any]

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_USUAL_NAMES = {
    "image": "filename file_name fname file image image_name image_path path filepath file_path imageid image_id frame",
    "label": "label class category class_name target",  # of an image
    "caption": "caption captions text prompt description sentence",
    # Where classname stands beside Open Images' ids, it has the names.
    "category": "class label classname labelname label_name class_name category name class_id category_id "
    "categories labels",
    "xmin": "xmin x_min x1 left xtl",
    "ymin": "ymin y_min y1 top ytl",
    "xmax": "xmax x_max x2 right xbr",
    "ymax": "ymax y_max y2 bottom ybr",
    "cx": "cx x_center center_x xc",
    "cy": "cy y_center center_y yc",
    "x": "x bbox_x",
    "y": "y bbox_y",
    "w": "w bbox_width bbox_w box_width",
    "h": "h bbox_height bbox_h box_height",
    "bbox": "bbox box bboxes boxes",
    "angle": "angle rotation theta",
    "width": "width image_width img_width",
    "height": "height image_height img_height",
}
ROLES = {role: tuple(names.split()) for role, names in _USUAL_NAMES.items()}
"""The usual names of each role's column, the likeliest first."""

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
SPLIT_FLAG = re.compile(r"is_?(train|training|val|valid|validation|test|testing)(_?(set|image|split))?")
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}


def column_name(text: str) -> str:
    return "_".join(text.lower().split())


def _delimiter(line: str) -> str:
    return max(_DELIMITERS, key=line.count)


def _commonest_delimiter(lines: Reversible[str]) -> str:
    """Return the delimiter of most lines. In a tie the later line wins, since the first may be a title."""
    found = Counter(_delimiter(line) for line in reversed(lines) if _delimiter(line) in line)
    return max(found, key=lambda delimiter: found[delimiter], default=",")


def header_cells(line: str) -> list[str]:
    """Return a line's non-empty cells as column names, well enough to tell a header from a title."""
    line = re.sub(r'"([^"]*)"', lambda quoted: re.sub(f"[{_DELIMITERS}]", " ", quoted[1]), line)
    return list(filter(None, map(column_name, line.split(_delimiter(line)))))


class Table:
    """A table. Iterating gives each row's place and cells. `header` is `titles` in lower case, with _ for spaces.

    The header of a CSV file is the early line with the most of the `expected` columns, so a title may stand above it.
    If no line has at least `fewest` of them, it is the first.
    """

    def __init__(
        self, file: File, report: Reporter, expected: Collection[str] = (), limit: int = limits.TEXT, fewest: int = 1
    ) -> None:
        self.file = file
        self.is_typed = file.suffix in (".jsonl", ".parquet")
        self._report = report
        self._limit = limit
        report.account_for(file)
        if self.is_typed:
            self._rows = [(line, {column_name(name): row[name] for name in row}) for line, row in self._typed_rows()]
            self.titles = list(dict.fromkeys(name for _, row in self._rows for name in row))
        else:
            self._source = file.rereadable(limit)
            self._find_header(expected, fewest)
            self.titles = next(self.without_header(), (None, []))[1]
        self.header = list(map(column_name, self.titles))

    def _typed_rows(self) -> Iterable[tuple[Line, TableRow]]:
        if self.file.suffix == ".jsonl":
            return self._report.read_each(read_lines(self.file), lambda line: (line, parse_json(line.text, dict, line)))
        try:
            rows = msgspec.to_builtins(pq.read_table(pa.BufferReader(self.file.read())).to_pylist())
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.file} is not valid Parquet: {error}. Write it again.") from None
        return ((Line(self.file, number, ""), row) for number, row in enumerate(rows, 1))

    def _find_header(self, expected: Collection[str], fewest: int) -> None:
        """Find the line at which a CSV file's table starts, and its delimiter."""
        lines = enumerate(stream_lines(self._source, self._limit), 1)
        early = dict(islice(((number, line) for number, line in lines if header_cells(line)), _TITLE_LINES + 1))
        first = 1
        stated = ""
        if early.get(1, "").lower().startswith("sep="):  # Excel's way to name the delimiter
            first = 2
            stated = early.pop(1)[4:5].strip("\n")
        early = dict(islice(early.items(), _TITLE_LINES))
        counts = {number: len(set(expected).intersection(header_cells(line))) for number, line in early.items()}
        if max(counts.values(), default=0) >= fewest:
            self._start = max(counts, key=lambda number: counts[number])
            self._delimiter = stated or _delimiter(early[self._start])
        else:
            self._start = min(early, default=first)
            self._delimiter = stated or _commonest_delimiter(early.values())
        width = max(len(header_cells(early.get(self._start, ""))), 2)
        if full := [number for number in early if number < self._start and len(header_cells(early[number])) >= width]:
            line = Line(self.file, full[0], "")
            message = f"Left out {len(full)} row(s) above the header as a title, such as {line}."
            self._report.warning("left_out", line, f"{message} If they are data, move the header to the top.")

    def has(self, column: str) -> bool:
        if column and self.header.count(column) > 1:
            raise DataError(f"{self.file} has several columns named {column!r}. Rename all but one.")
        return column in self.header

    def check_not_empty(self) -> None:
        if not self.header and not excerpt(self.file).strip():
            raise DataError(f"{self.file} is empty. Export it again, or move it away.")

    def __iter__(self) -> Iterator[tuple[Line, TableRow]]:
        if self.is_typed:
            yield from self._rows
            return
        for line, cells in self.ragged_rows():
            if len(cells) < len(self.header) - self.header.count("") or any(cells[len(self.header) :]):
                problem = f"{line} has {len(cells)} cells, but the header has {len(self.header)}"
                remedy = "The file may be cut off. Correct the row, or take it out."
                self._report.error("bad_annotation", line, f"{problem}. {remedy}")
            else:
                yield line, name_cells(self.header, cells)

    def ragged_rows(self) -> Iterator[tuple[Line, list[str]]]:
        """Yield the rows of a CSV file after the header, whatever their length."""
        return islice(self.without_header(), 1, None)

    def without_header(self) -> Iterator[tuple[Line, list[str]]]:
        """Yield all rows of a CSV file, the first too, as for a table that has no header."""
        has_ended = False

        def lines() -> Iterator[str]:
            nonlocal has_ended
            yield from islice(stream_lines(self._source, self._limit), self._start - 1, None)
            has_ended = True

        reader = csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True)
        start = self._start
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    if has_ended:  # the reader looks beyond a row's line only within a quotation
                        raise csv.Error("a quotation is never closed")
                    yield Line(self.file, start, ""), cells
                start = self._start + reader.line_num
        except csv.Error as error:
            raise DataError(f"{self.file}, line {start}: {error}. Check its quotation marks.") from None


def name_cells(header: Sequence[str], cells: Sequence[str]) -> TableRow:
    return dict.fromkeys(header, Cell()) | dict(zip(header, map(Cell, cells), strict=False))


def cell_text(row: TableRow, column: str | None) -> str:
    return "" if column is None or row.get(column) is None else str(row[column])


def class_text(value: object) -> str:
    """Return the class in a cell. A whole number may be written as 1.0 by pandas, or as 1.0E+01 by a spreadsheet."""
    name = plain_name(value)
    is_float = re.fullmatch(r"\d{1,15}\.0+|\d(\.\d+)?[eE]\+0\d", name)
    return str(int(float(name))) if is_float and float(name).is_integer() else name


def nested_value(value: Any) -> Any:
    """Return the list or dict that a cell spells out, as JSON or as Python does. Any other value stays as it is."""
    if isinstance(value, Cell) and value.startswith(("[", "{")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(str(value))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return msgspec.to_builtins(ast.literal_eval(value))
    return value


def find_roles(header: Sequence[str], chosen: Mapping[str, str | None], file: File) -> dict[str, str]:
    """Map each role to its column: the one that the user chose, or else the first with a usual name. None drops it."""
    named = {role: column_name(name) for role, name in chosen.items() if name}
    for name in named.values():
        if name not in header:
            raise DataError(f"{file} has no column {name!r}. {choices(name, header)}")
    free = set(header) - set(named.values())
    usual = {role: next((name for name in names if name in free), None) for role, names in ROLES.items()}
    return {role: name for role, name in usual.items() if name and role not in chosen} | named


def find_rival(rows: Sequence[TableRow], taken: str, others: Iterable[str]) -> str | None:
    """Find a column that gives other classes than `taken`. One that only spells them differently is no rival."""
    for other in others:
        pairs = {(cell_text(row, taken), cell_text(row, other)) for row in rows if cell_text(row, other)}
        if any(len(set(values)) < len(pairs) for values in zip(*pairs, strict=True)):
            return other
    return None


def find_split_columns(rows: Sequence[TableRow], names: Sequence[str], split: str | None, is_alone: bool) -> list[str]:
    """Find `split` or, in a table for training, flags such as `is_test`. A lone table may name its splits anywhere."""
    if "split" in names:
        return ["split"]
    if split not in (None, "train"):
        return []
    flags = [name for name in names if SPLIT_FLAG.fullmatch(name.lower()) and (is_alone or name != "is_valid")]
    if flags := [name for name in flags if all(cell_text(row, name).lower() in _FLAGS for row in rows)]:
        return flags
    for name in names if is_alone else ():
        if all(split_of(cell_text(row, name), alone=True) for row in rows) and len({row[name] for row in rows}) > 1:
            return [name]
    return []


def stated_split(row: TableRow, columns: Sequence[str], place: object) -> str:
    """Return the split that the columns of `find_split_columns` give a row, or ""."""
    flags = {standard_name(found[1]): name for name in columns if (found := SPLIT_FLAG.fullmatch(name.lower()))}
    if flags:
        chosen = [split for split, name in flags.items() if _FLAGS[cell_text(row, name).lower()]]
        if len(chosen) > 1:
            raise DataError(f"{place} is marked for both {' and '.join(chosen)}. Keep one.")
        return next(iter(chosen or (split for split in ("train", "test", "validation") if split not in flags)), "")
    split = standard_name(cell_text(row, next(iter(columns), None)).lower())
    split = {"validate": "validation", "unassigned": "train"}.get(split, split)  # AutoML's words
    if split and not is_split_name(split):
        raise DataError(f"{place} has the split {split!r}. Use letters, digits and _.")
    return split
