"""Tables with a row for each box: those of TensorFlow, RetinaNet, Roboflow and Open Images, and any other."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hfvision.errors import DataError
from hfvision.formats.box_csv.columns import KNOWN, RETINANET, ROLES, BoxFormat, Columns, find_layout, is_header
from hfvision.formats.files.file import File, only
from hfvision.formats.files.listing import Fit, Listing, has_all
from hfvision.formats.files.text import SPREADSHEET_ERROR, Line, Table, column_name, number, whole_number
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.documents import find_documents, searched_files
from hfvision.formats.matching.image_finder import ImageFinder
from hfvision.formats.matching.splits import PathOption, group_by_split, is_split_name, split_of, warn_if_merged
from hfvision.formats.records.class_names import Classes, distinct_names, given_classes, label_finder, plain_name
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.extra_fields import Cell, ExtraFields
from hfvision.formats.records.findings import leaving_out, read_all_valid, read_valid, remark
from hfvision.formats.records.images import ExifOrientation, Sample, image_files, is_image_name
from hfvision.formats.records.objects import Object, detection_contents, object_column, upright
from hfvision.formats.registry.declaration import Declaration
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import Row
from hfvision.shards.split_names import standard_name
from hfvision.window import Size

_SUFFIXES = (".csv", ".tsv")
_CELL = r"""(^|[,;\t|]) *"?({})"? *([,;\t|]|$)"""
_FIRST_COORDINATES = (name.replace("_", "[_ ]") for role in ("xmin", "cx", "x", "bbox") for name in ROLES[role])
_HEADER = _CELL.format("|".join(_FIRST_COORDINATES))
_HEADERLESS = r"""^[^\n]+\.\w{3,4}"?( *[,;\t|] *"?-?[\d.]+(e[-+]?\d+)?"?){4} *[,;\t|][^,;\t|\n]+[,;\t|]?$"""
_ONE_CLASS = "object"


class _Box(NamedTuple):
    line: Line
    label: str
    numbers: tuple[float, ...]
    iscrowd: int
    extras: dict[str, Any]


class _Rows(NamedTuple):
    """Those that name one image."""

    table: "_BoxTable"
    name: str
    rows: list[tuple[Line, dict[str, str]]]


class _BoxTable:
    def __init__(self, file: File, split: str | None, columns: Columns, box_format: BoxFormat | None) -> None:
        self.file, self.split, chosen = file, split, columns if isinstance(columns, dict) else {}
        table = Table(file, {*KNOWN, *map(column_name, chosen.values())})
        if isinstance(columns, list) or not is_header(table.header, chosen):
            header = list(map(column_name, columns)) if isinstance(columns, list) else RETINANET
            rows = _without_header(Table(file, ()), header, is_named=isinstance(columns, list))
        else:
            header, rows = table.header, iter(table)
        self.layout = find_layout(header, chosen, box_format, file)
        for name in filter(None, self.layout.used):
            table.has(name)  # which refuses a column that is there twice
        self.others = [name for name in header if name not in self.layout.used and name != "split"]
        self.is_open_images = {"imageid", "labelname"} <= set(header)
        self.images: dict[str, _Rows] = {}
        for line, row in rows:
            name = row[self.layout.image]
            self.images.setdefault(name, _Rows(self, name, [])).rows.append((line, row))

    def box(self, line: Line, row: dict[str, str]) -> _Box | None:
        """None for a row that only names an image, which then shows nothing."""
        layout = self.layout
        cells, label = [row[name] for name in layout.box], row[layout.label] if layout.label else _ONE_CLASS
        if not any(cells) and not (layout.label and label):
            return None
        cells = re.split(r"\s*[,;\s]\s*", cells[0].strip("[]() ")) if len(cells) == 1 else cells
        if len(cells) != 4 or not plain_name(label) or SPREADSHEET_ERROR.fullmatch(label):
            raise DataError(f"{line} must have four coordinates and a class, or none of them. Correct it.")
        extras = {name: Cell(value) for name, value in row.items() if name not in layout.used and name != "split"}
        iscrowd = int(self.is_open_images and extras.pop("isgroupof", "") == "1")
        return _Box(line, plain_name(label), tuple(number(cell, line) for cell in cells), iscrowd, extras)


def read(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: str | None = None,
    columns: Columns = None,
    box_format: BoxFormat | None = None,
    normalized_boxes: bool | None = None,
    classes: Classes = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    found = find_documents(files, ann_file, _SUFFIXES, lambda text: columns or _fits(text), "CSV file of boxes")
    tables = []
    for file, split in _without_whole(found).items():
        with leaving_out("unreadable_dataset", file, whole_file=True):
            tables.append(_BoxTable(file, split, columns, box_format))
    given = given_classes(files, classes)
    if len(given) != 1 and (table := next((own for own in tables if own.others and not own.layout.label), None)):
        raise DataError(
            f"{table.file} has no known column of classes. If it is among {', '.join(table.others)}, name it, as in "
            f"columns={{'label': {table.others[0]!r}}}. If all boxes have one class, give its name with `classes`."
        )
    images = image_files(searched_files(files, image_dir))
    listed = (own for table in tables for own in table.images.values())
    entries = list(
        filter(
            None, read_valid(listed, partial(_entry, ImageFinder(images)), "bad_annotation", lambda own: own.rows[0][0])
        )
    )
    named = {Path(name).stem for table in tables for name in table.images}
    _check_images(entries, [image for image in images if image.stem not in named])
    boxes = [box for entry in entries for box in entry.boxes]
    in_shares = {table: _has_shares(table, entries, normalized_boxes) for table in tables}
    titles = _open_images_titles(files) if any(table.is_open_images for table in tables) else {}
    titles |= {_ONE_CLASS: given[0]} if len(given) == 1 and not any(table.layout.label for table in tables) else {}
    used = {titles.get(box.label, box.label) for box in boxes}
    names = given or _listed_classes(files, titles, used) or tuple(sorted(used, key=_natural))
    label_of, extras = label_finder(names), ExtraFields((box.extras for box in boxes), files.root)

    def stored(table: _BoxTable, size: Size, box: _Box) -> Object:
        xyxy = _corners(box.numbers, table.layout.box_format, size if in_shares[table] else (1, 1))
        label = label_of(titles.get(box.label, box.label), box.line)
        return upright(xyxy, label, iscrowd=box.iscrowd, **extras.of(box.extras))

    def columns_of(entry: _Entry, size: Size) -> Row:
        return object_column(
            read_all_valid(entry.boxes, partial(stored, entry.table, size), lambda box: box.line), extras.features
        )

    if not any(entry.split for entry in entries):
        warn_if_merged({entry.image.folder for entry in entries}, files.root)
    splits = group_by_split(
        ((own.split, own) for own in entries), lambda own: own.line, "Name each split's file with ann_file."
    )
    samples = {
        split: [
            Sample(e.image, partial(columns_of, e), e.size, str(e.line), places=[box.line for box in e.boxes])
            for e in own
        ]
        for split, own in splits.items()
    }
    return detection_contents(with_classes("detection", names), samples, exif_orientation, extras.features)


class _Entry(NamedTuple):
    table: _BoxTable
    line: Line
    image: File
    split: str | None
    size: Size | None
    boxes: list[_Box]


def _entry(finder: ImageFinder, listed: _Rows) -> _Entry | None:
    table, name, rows = listed
    line, first = rows[0]
    if len(stated := {standard_name(row.get("split", "")) for _, row in rows}) > 1 or not is_split_name(
        min(stated) or "none"
    ):
        raise DataError(
            f"{line}: the rows of {name!r} have the split(s) {sorted(stated)}. Give them one, of letters and digits."
        )
    split = stated.pop() or table.split
    if table.is_open_images and not finder.find_any_suffix(name, table.file.folder, split):
        # Its tables list millions of images, of which people fetch some.
        remark("missing_image", line, f"{line} names {name!r}, which is not there, so a build leaves it out.")
        return None
    image = finder.required([name], table.file.folder, split, line)
    height, width = [whole_number(first[column] or "0", line) for column in table.layout.size] or (0, 0)
    boxes = list(filter(None, read_all_valid(rows, lambda row: table.box(*row), lambda row: row[0])))
    return _Entry(
        table, line, image, split or split_of(image.folder), (height, width) if height and width else None, boxes
    )


def _check_images(entries: list[_Entry], images: list[File]) -> None:
    firsts: dict[tuple[File, str | None], _Entry] = {}
    for entry in entries:
        if (first := firsts.setdefault((entry.image, entry.split), entry)) is not entry:
            raise DataError(
                f"{entry.image} is named by {first.line} and by {entry.line}. Name it one way, in one table."
            )
    taken = {image for image, _ in firsts}
    for image in (image for image in images if image not in taken):
        remark("no_annotation", image, f"{image} is in no row of a table, so a build leaves it out.")


def _without_whole(found: dict[File, str | None]) -> dict[File, str | None]:
    """A table of all rows often lies beside those of the splits."""
    groups = group_by_split(
        ((split, file) for file, split in found.items()), str, "Name each split's file with ann_file."
    )
    return {file: found[file] and split for split, own in groups.items() for file in own}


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


def _has_shares(table: _BoxTable, entries: list[_Entry], stated: bool | None) -> bool:
    if stated is not None or table.is_open_images:
        return stated is not False
    numbers = [own for entry in entries if entry.table is table for box in entry.boxes for own in box.numbers]
    if numbers and max(numbers) < 2 and any(own % 1 for own in numbers):
        raise DataError(
            f"No coordinate in {table.file} reaches 2, so they may be shares of the image's sides. Say so with "
            "normalized_boxes=True, or give False for pixels."
        )
    return False


def _corners(numbers: tuple[float, ...], box_format: BoxFormat, size: Size) -> tuple[float, ...]:
    x, y, third, fourth = (own * side for own, side in zip(numbers, size[::-1] * 2, strict=True))
    if box_format == "cxcywh":
        x, y = x - third / 2, y - fourth / 2
    return (x, y, third, fourth) if box_format == "xyxy" else (x, y, x + third, y + fourth)


def _pairs(file: File) -> list[list[str]]:
    return [[*cells, ""][:2] for _, cells in Table(file, ()).without_header()]


def _open_images_titles(files: FileTree) -> dict[str, str]:
    """The name of each class, by its id such as /m/01g317. The list of the classes that have boxes comes first."""
    found = [file for file in files if "class-descriptions" in file.name.lower() and file.suffix == ".csv"]
    file = only(
        [own for own in found if "boxable" in own.name.lower()] or found, "the names of the classes", "Keep one."
    )
    pairs = [pair for pair in _pairs(file) if pair[0].startswith("/")] if file else []
    return dict(zip((own for own, _ in pairs), distinct_names((name or own for own, name in pairs), file), strict=True))


def _listed_classes(files: FileTree, titles: dict[str, str], used: set[str]) -> tuple[str, ...]:
    """Those of Open Images, or of RetinaNet's table of names and labels, if that has all which are used."""
    if titles:
        return (*titles.values(), *sorted(used - set(titles.values())))
    for file in (file for file in files if re.fullmatch(r"class(es|2id|_?map(ping)?)\.csv", file.name.lower())):
        labels = {plain_name(name): label for name, label in _pairs(file) if label.isdecimal()}
        if used <= labels.keys():
            return tuple(sorted(labels, key=lambda name: int(labels[name])))
    return ()


def _natural(name: str) -> tuple[int, str]:
    return len(name) if name.isdecimal() else 2**31, name


def _fits(text: str) -> bool:
    return has_all(text, _HEADER, _CELL.format("|".join(ROLES["image"]).replace("_", "[_ ]"))) or has_all(
        text, _HEADERLESS
    )


def sniff(listing: Listing) -> Fit:
    return Fit.FORMAT.when(any(_fits(text) for suffix in _SUFFIXES for _, text in listing.excerpts(suffix)))


DATASETS = {"box_csv": Declaration(read, "boxes", sniff=sniff)}
