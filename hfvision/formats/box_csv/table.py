"""One table of boxes, with its rows gathered by image."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hfvision.errors import DataError
from hfvision.formats.box_csv import open_images
from hfvision.formats.box_csv.columns import KNOWN, RETINANET, ROLES, BoxFormat, Columns, find_layout
from hfvision.formats.files.file import File
from hfvision.formats.files.text import SPREADSHEET_ERROR, Line, Table, column_name, number
from hfvision.formats.matching.split_columns import split_column
from hfvision.formats.records.class_names import plain_name, warn_of_rival_columns
from hfvision.formats.records.extra_fields import Cell
from hfvision.formats.records.findings import read_valid
from hfvision.formats.records.images import is_image_name

ONE_CLASS = "object"
_FEWEST_KNOWN_COLUMNS = 2  # of a header; a row may have a class such as "box"


class Box(NamedTuple):
    line: Line
    label: str
    numbers: tuple[float, ...]
    iscrowd: int
    extras: dict[str, Any]


class ImageRows(NamedTuple):
    """Those that name one image."""

    table: "BoxTable"
    name: str
    rows: list[tuple[Line, dict[str, str]]]


class BoxTable:
    """`is_assumed` tells that neither a header nor the user has said how its coordinates are meant."""

    def __init__(
        self,
        file: File,
        split: str | None,
        columns: Columns,
        box_format: BoxFormat | None,
        images: Sequence[File],
        is_alone: bool,
    ) -> None:
        self.file, self.split, chosen = file, split, columns if isinstance(columns, dict) else {}
        known = set() if isinstance(columns, list) else {*KNOWN, *map(column_name, chosen.values())}
        table = Table(file, known, open_images.size_limit(file), _FEWEST_KNOWN_COLUMNS)
        if len(known.intersection(table.header)) < _FEWEST_KNOWN_COLUMNS:
            header = list(map(column_name, columns)) if isinstance(columns, list) else RETINANET
            rows = _without_header(table, header, is_named=isinstance(columns, list))
        else:
            header, rows = table.header, iter(table)
        self.is_assumed = header is RETINANET and box_format is None
        self.layout = find_layout(header, chosen, box_format, file)
        for name in filter(None, self.layout.used):
            table.has(name)  # which refuses a column that is there twice
        self.is_open_images = open_images.has_its_columns(header)
        if self.is_open_images:
            rows = open_images.rows_of_present(rows, self.layout.image, images)
        self.images: dict[str, ImageRows] = {}
        for line, row in rows:
            name = row[self.layout.image]
            self.images.setdefault(name, ImageRows(self, name, [])).rows.append((line, row))
        kept = [row for own in self.images.values() for _, row in own.rows]
        unused = [name for name in header if name not in self.layout.used]
        self.split_column = split_column(kept, unused, split, is_alone)
        self.others = [name for name in unused if name != self.split_column]
        if "label" not in chosen and self.layout.label:
            rivals = [name for name in ROLES["label"] if name in self.others]
            warn_of_rival_columns(kept, self.layout.label, rivals, file, "columns={'label': ...}")

    def box(self, line: Line, row: dict[str, str]) -> Box | None:
        """None for a row that only names an image, which then shows nothing."""
        layout = self.layout
        cells, label = [row[name] for name in layout.box], row[layout.label] if layout.label else ONE_CLASS
        if not any(cells) and not (layout.label and label):
            return None
        cells = re.split(r"\s*[,;\s]\s*", cells[0].strip("[]() ")) if len(cells) == 1 else cells
        if len(cells) != 4 or not plain_name(label) or SPREADSHEET_ERROR.fullmatch(label):
            raise DataError(f"{line} must have four coordinates and a class, or none of them. Correct it.")
        extras = {name: Cell(row[name]) for name in self.others}
        iscrowd = _is_group(extras.pop("isgroupof"), line) if self.is_open_images and "isgroupof" in extras else 0
        return Box(line, plain_name(label), tuple(number(cell, line) for cell in cells), iscrowd, extras)


def _is_group(cell: Cell, line: Line) -> int:
    """Open Images writes -1 where it is not known."""
    if (value := cell.typed()) not in (None, -1, 0, 1):
        raise DataError(f"{line} has the IsGroupOf {cell!r}, which is not 0, 1 or -1. Correct it.")
    return int(value == 1)


def _without_header(table: Table, header: list[str], is_named: bool) -> Iterator[tuple[Line, dict[str, str]]]:
    """Unless the user has named the columns, they are RetinaNet's."""

    def row(given: tuple[Line, list[str]]) -> tuple[Line, dict[str, str]]:
        line, cells = given
        remedy = (
            f"A table with no known header has {', '.join(header)}. Correct it, or name the columns with `columns`."
        )
        if (
            any(cells[len(header) :])
            or 1 < len(cells) < len(header)
            or (len(cells) == 1 and not is_image_name(cells[0]))
        ):
            raise DataError(f"{line} has {len(cells)} cell(s). {remedy}")
        named = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        if not is_named and re.fullmatch(r"[\d.]+", named["label"]):
            raise DataError(f"{line} has five numbers, so the class may be the first or the last. {remedy}")
        return line, named

    return iter(read_valid(table.without_header(), row, "bad_annotation", lambda given: given[0]))
