"""Tables with a row for each box, or with the Hub's column of objects."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, Literal, NamedTuple

from hfvision.errors import DataError, choices
from hfvision.formats.common import limits
from hfvision.formats.common.annotations import ONE_CLASS, Annotation, Points, Shape, as_points, turned_box
from hfvision.formats.common.class_names import by_number, distinct_names, plain_name
from hfvision.formats.common.driver import Document, DocumentFormat
from hfvision.formats.common.extra_fields import MISSING, Cell
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree, excerpt, has_all
from hfvision.formats.common.images import is_image_name
from hfvision.formats.common.pairs import path_parts
from hfvision.formats.common.parsers import SPREADSHEET_ERROR, Line, number, stated_size
from hfvision.formats.common.report import OptionError, Reporter
from hfvision.formats.common.tables import (
    ROLES,
    TABLE_SUFFIXES,
    Table,
    TableRow,
    cell_text,
    class_text,
    column_name,
    find_rival,
    find_roles,
    find_split_columns,
    header_cells,
    name_cells,
    nested_value,
    stated_split,
)
from hfvision.window import Size

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
AngleFormat = Literal["cw_degrees", "ccw_degrees", "cw_radians", "ccw_radians"]
ColumnsOption = dict[str, str | None] | list[str] | None
"""The column for some roles, or the names of all columns of a table that has no header."""

_Rows = list[tuple[Line, TableRow]]
_NESTED_COLUMNS = ("objects", "annotations", *ROLES["bbox"])
_KNOWN_COLUMNS = {*_NESTED_COLUMNS, *chain(*(ROLES[role] for role in ROLES.keys() - {"label", "caption", "angle"}))}
_NESTED = re.compile(r"\A(\{|\[\s*[\[({])")
_NO_CLASS_COLUMN = re.compile(r"num_\w+|\w+_count|area|score|confidence|is_?crowd")
_NUMBER_OR_FLAG = re.compile(r"[-+\d.,e%]*|true|false|yes|no|nan?|n/a", re.IGNORECASE)
_FEWEST_KNOWN_COLUMNS = 2  # of a header; a row may have a class such as "box"
_FOUR_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_BOX_FORMS: tuple[tuple[tuple[str, ...], BoxFormat | None], ...] = (
    (("xmin", "ymin", "xmax", "ymax"), "xyxy"),
    (("cx", "cy", "w", "h"), "cxcywh"),
    (("xmin", "ymin", "w", "h"), "xywh"),
    (("x", "y", "w", "h"), None),
    (("bbox",), None),
)
_OPEN_IMAGES = ("imageid", "labelname")
_MAKESENSE_BOX = ["bbox_x", "bbox_y", "bbox_width", "bbox_height"]
_MAKESENSE = ["label_name", *_MAKESENSE_BOX, "image_name", "image_width", "image_height"]
_RETINANET = ["image", "xmin", "ymin", "xmax", "ymax", "label"]
_AUTOML = ["image", "label", "xmin", "ymin", "", "", "xmax", "ymax", "", ""]
_AUTOML_BOX = r"[^,]+(,[\d.]+){2}(,[\d.]*){2}(,[\d.]+){2}"
_NUMBER = r"""( *[,;\t|] *"?-?[\d.]+(e[-+]?\d+)?"?)"""
_FLAGS = r"([,;\t|] *(-?1|0)(\.0)? *){5}$"  # of five classes, where a box and its class would stand
# The tables without a header, each by one of its lines.
_LAYOUTS = {
    rf"^(train(ing)?|validat(e|ion)|test|unassigned|),[^,]+,{_AUTOML_BOX}": ["split", *_AUTOML],
    rf"^\w+://[^,]+,{_AUTOML_BOX}": _AUTOML,
    rf"^[^,;\t|\n]+{_NUMBER}{{4}} *[,;\t|][^,;\t|\n]+\.[a-z]\w{{2,3}}\"?{_NUMBER}{{2}}$": _MAKESENSE,
    rf"""^[^\n]+\.[a-z]\w{{2,3}}"?(?!{_FLAGS}){_NUMBER}{{4}} *[,;\t|][^,;\t|\n]+[,;\t|]?$""": _RETINANET,
}


class _Layout(NamedTuple):
    """The names of a table's columns. `box` has four, eight, or one that lists four. `size` is (height, width)."""

    image: str
    label: str | None
    box: tuple[str, ...]
    box_format: BoxFormat
    size: tuple[str, ...]
    angle: str | None


def _parse(
    document: Document,
    *,
    columns: ColumnsOption = None,
    box_format: BoxFormat | None = None,
    normalized_boxes: bool | None = None,
    angle_format: AngleFormat | None = None,
) -> Iterator[Annotation]:
    """Read a table's rows as the shapes of their images."""
    file = document.file
    report = document.report
    roles = columns if isinstance(columns, dict) else {}
    chosen = {"category" if role == "label" else role: name for role, name in roles.items()}
    header, rows = _read_rows(document, columns, chosen)
    is_open_images = set(_OPEN_IMAGES) <= set(header)
    layout = _find_layout(header, rows, chosen, box_format, file)
    _refuse_thousands_points(rows, layout)
    rows = _with_decimal_points(rows, layout)
    used = (layout.image, layout.label, *layout.box, *layout.size, layout.angle, "")
    unused = [name for name in header if name not in used]
    split_columns = find_split_columns([row for _, row in rows], unused, document.split, document.is_alone)
    others = [name for name in unused if name not in split_columns]
    _check_label_column(document, layout, rows, others, is_certain="category" in chosen or is_open_images)
    if normalized_boxes is None:
        normalized_boxes = is_open_images or header[-len(_AUTOML) :] == _AUTOML or _refuse_shares(rows, layout, file)
    titles = _read_open_images_names(document) if is_open_images else {}
    drawn = {class_text(cell_text(row, layout.label)) for _, row in rows if _box_cells(row, layout)}

    def read_shape(line: Line, row: TableRow) -> Shape | None:
        label = class_text(cell_text(row, layout.label) if layout.label else [*document.classes, ONE_CLASS][0])
        if not (cells := _box_cells(row, layout)) and (not layout.label or not label or label not in drawn):
            return None  # it names an image without objects
        cells = cells or [cell_text(row, name) for name in layout.box]
        if len(cells) not in (4, len(layout.box)) or not all(cells) or not label or SPREADSHEET_ERROR.fullmatch(label):
            raise DataError(f"{line} must have four coordinates and a class, or none of them. Correct it.")
        numbers = [number(cell, line) for cell in cells]
        if header is _RETINANET and not box_format and (numbers[2] < numbers[0] or numbers[3] < numbers[1]):
            problem = "the box is inverted if its numbers are two corners, so the last two may be a size"
            raise OptionError(f"{line}: {problem}. Say which they are with box_format: xyxy, xywh or cxcywh.")
        degrees = _read_angle(row, layout.angle, angle_format, line)
        outline = partial(_outline, numbers, layout.box_format, degrees)
        extras = {name: row.get(name) for name in others}
        fields = {"iscrowd": _is_group(extras.pop("isgroupof"), line)} if "isgroupof" in extras else {}
        kind: Literal["box", "turned_box"] = "turned_box" if degrees or len(numbers) > 4 else "box"
        at = outline if normalized_boxes else outline((1, 1))
        return Shape(kind, titles.get(label, label), at, line, attributes=extras, fields=fields)

    by_image = defaultdict(list)
    for line, row in rows:
        by_image[cell_text(row, layout.image)].append((line, row))
    for name, image_rows in by_image.items():
        line, first = image_rows[0]
        with report.catching("bad_annotation", line):
            if len(stated := {stated_split(row, split_columns, at) for at, row in image_rows}) > 1:
                raise DataError(f"{line}: the rows of {name!r} have the splits {sorted(stated)}. Give them one.")
            split = stated.pop() or document.split
            if is_open_images and not document.images.find_any_suffix(name, file.folder, split):
                message = f"{line} names {name!r}, which this split lacks, so a build leaves it out."
                report.warning("missing_image", line, message, "")
                continue
            image = document.image(name, line, split=split)
            height, width = [cell_text(first, column) for column in layout.size] or ("", "")
            size = stated_size(height, width, line)
            shapes = report.read_all(image_rows, lambda pair: read_shape(*pair), lambda pair: pair[0])
            yield Annotation(image, line, list(filter(None, shapes)), split=split, declared=size)
    if not document.classes:
        document.listed.classes += _class_order(document, titles, drawn)


def _read_rows(document: Document, columns: ColumnsOption, chosen: Mapping[str, str | None]) -> tuple[list[str], _Rows]:
    """Read a table's header, or find its layout if it has none, and a row for each box."""
    file = document.file
    text = excerpt(file)
    known = set() if isinstance(columns, list) else {*_KNOWN_COLUMNS, *map(column_name, filter(None, chosen.values()))}
    is_open_images = has_all(text, *_OPEN_IMAGES)
    limit = limits.OPEN_IMAGES_TABLE if is_open_images else limits.TEXT
    table = Table(file, document.report, known, limit, _FEWEST_KNOWN_COLUMNS)
    table.check_not_empty()
    if table.is_typed or len(known.intersection(table.header)) >= _FEWEST_KNOWN_COLUMNS:
        for name in known:
            table.has(name)  # raises if the column is there twice
        rows = list(_drop_absent_images(table, document) if is_open_images and not table.is_typed else table)
        return _unfold(table.header, rows, document.report)
    usual = next((header for pattern, header in _LAYOUTS.items() if has_all(text, pattern)), _RETINANET)
    header = list(map(column_name, columns)) if isinstance(columns, list) else usual
    other_way = "`columns`" if isinstance(columns, list) else "name the columns with `columns`"
    remedy = f"It is read as {', '.join(header)}. Correct it, or {other_way}."

    def read(given: tuple[Line, list[str]]) -> tuple[Line, TableRow]:
        line, cells = given
        is_short = len(cells) < len(header) and "" not in header and not (len(cells) == 1 and is_image_name(cells[0]))
        if is_short or any(cells[len(header) :]):
            raise DataError(f"{line} has {len(cells)} cell(s), in a table with no known header. {remedy}")
        if header is _RETINANET and re.fullmatch(r"[\d.]+", name_cells(header, cells)["label"]):
            problem = "has five numbers, so the class may be the first or the last"
            raise DataError(f"{line} {problem}. {remedy} If they are no boxes, use image_folder with label_column.")
        return line, name_cells(header, cells)

    return header, document.report.read_each(table.without_header(), read, lambda given: given[0])


def _unfold(header: list[str], rows: _Rows, report: Reporter) -> tuple[list[str], _Rows]:
    """Return a header and a row for each box, where one cell has all boxes of an image."""
    named = (name for name in _NESTED_COLUMNS if name in header)
    column = next((name for name in named if any(_NESTED.search(cell_text(row, name)) for _, row in rows)), None)
    if column is None:
        return header, rows
    by_row = report.read_each(rows, lambda pair: (*pair, _objects_in(*pair, column)), lambda pair: pair[0])
    inner = dict.fromkeys(name for _, _, objects in by_row for found in objects for name in found)
    # An object's width must not be taken from its image, but a row without objects still names that.
    outer = [name for name in header if name != column and (name not in inner or name in ROLES["image"])]
    boxes: _Rows = [(line, {n: row.get(n) for n in outer} | box) for line, row, objects in by_row for box in objects]
    return list(dict.fromkeys([*outer, *inner])), boxes


def _objects_in(line: Line, row: TableRow, column: str) -> list[dict[str, Any]]:
    """Return the objects of a cell: a list of dicts, a dict of lists, or boxes with their fields in other cells."""
    objects = nested_value(row.get(column))
    if not objects or (isinstance(objects, str) and objects in MISSING):
        return [{}]
    if isinstance(objects, list) and all(isinstance(box, list | tuple) for box in objects):
        cells = {name: cell for name in row if isinstance(cell := nested_value(row[name]), list) and name != column}
        fields = {name: cell for name, cell in cells.items() if len(cell) == len(objects) or name in ROLES["category"]}
        objects = fields | {column if column in ROLES["bbox"] else "bbox": objects}
    if isinstance(objects, dict):
        lengths = {len(values) for values in objects.values() if isinstance(values, list)}
        if len(lengths) > 1:
            raise DataError(f"{line}: the lists of its objects have different lengths. Correct it.")
        count = max(lengths, default=1)
        lists = [values if isinstance(values, list) else [values] * count for values in objects.values()]
        objects = [dict(zip(objects, values, strict=True)) for values in zip(*lists, strict=True)] or [{}]
    if not isinstance(objects, list) or not all(isinstance(found, dict) for found in objects):
        raise DataError(f"{line}: its objects are neither a dict of lists nor a list of dicts. Correct it.")
    return [{column_name(str(name)): value for name, value in found.items()} for found in objects]


def _drop_absent_images(table: Table, document: Document) -> Iterator[tuple[Line, TableRow]]:
    """Leave out Open Images' rows for the images that were not downloaded, with one warning for them all."""
    names = {part for image in document.images.files for name in (image.name, image.stem) for part in path_parts(name)}
    kept = 0
    absent = 0
    first_absent = None
    for name, group in groupby(table, lambda row: row[1]["imageid"]):
        is_present = not names.isdisjoint(path_parts(name)[-1:])
        for line, row in group:
            if not is_present:
                absent += 1
                first_absent = first_absent or (line, name)
                continue
            if (kept := kept + 1) > limits.OPEN_IMAGES_BOXES:
                raise DataError(
                    f"{line}: the images that are there have more than {limits.OPEN_IMAGES_BOXES:,} boxes, which is "
                    "the limit. Build a part of them at a time with image_dir, and join the folders with index."
                )
            yield line, row
    if first_absent:
        line, name = first_absent
        message = f"{line} names {name!r}, which is not there. A build leaves out this table's {absent:,} such row(s)."
        document.report.warning("missing_image", line, message)


def _find_layout(
    header: list[str], rows: _Rows, chosen: Mapping[str, str | None], box_format: BoxFormat | None, file: File
) -> _Layout:
    """Find the columns of the image, the class, the box and the image's size, and the format of the box."""
    for role in chosen.keys() - ROLES.keys():
        raise DataError(f"columns has the key {role!r}, which is no role. {choices(role, ROLES)}")
    found = find_roles(header, chosen, file)
    if not {"xmax", "bbox", "w"} & found.keys() and {"width", "height"} <= found.keys():  # then they are the box's
        found["w"], found["h"] = found.pop("width"), found.pop("height")
    roles, stated = next((form for form in _BOX_FORMS if set(form[0]) <= found.keys()), ((), None))
    if not roles or "image" not in found:
        raise DataError(
            f"{file} has the columns {', '.join(header)}, among which no {'box' if not roles else 'image'} is known. "
            f"Name each of them in columns, as in {{'image': 'photo', 'label': 'kind', 'xmin': 'a', ...}}."
        )
    has_corners = set(_FOUR_CORNERS) <= set(header) and "xmax" not in chosen
    box = _FOUR_CORNERS if has_corners else tuple(found[role] for role in roles)
    size = (found["height"], found["width"]) if {"width", "height"} <= found.keys() else ()
    layout = _Layout(found["image"], found.get("category"), box, stated or "xywh", size, found.get("angle"))
    numbers = [(row, _numbers(_box_cells(row, layout))) for _, row in rows[:1000]]
    boxes = [(row, values) for row, values in numbers if len(values) == 4]
    if not (box_format or stated or set(_MAKESENSE) <= set(header) or _equals(boxes, "area", lambda x, y, w, h: w * h)):
        raise DataError(
            f"{file}: {', '.join(box)} may be two corners, a corner with a size, or a centre with a size. "
            "Say which with box_format: xyxy, xywh or cxcywh."
        )
    is_of_box = size and _equals(boxes, size[1], lambda x1, y1, x2, y2: x2 - x1) and any(box[0] > 1 for _, box in boxes)
    return layout._replace(box_format=box_format or layout.box_format, size=() if is_of_box else size)


def _equals(boxes: Sequence[tuple[TableRow, list[float]]], column: str, derive: Callable[..., float]) -> bool:
    """Tell whether a column has, for all boxes, about the value that their numbers give."""
    pairs = [(_numbers([cell_text(row, column)]), derive(*box)) for row, box in boxes]
    return bool(pairs) and all(cell and math.isclose(cell[0], value, rel_tol=0.01, abs_tol=1) for cell, value in pairs)


def _numbers(cells: Iterable[str]) -> list[float]:
    """Parse the cells that are numbers, to judge a table by. The others are refused when their rows are read."""
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"-?\d{1,15}([.,]\d*)?", cell)]


def _box_cells(row: TableRow, layout: _Layout) -> list[str]:
    """Return the cells of a row's box, or none if they are all missing, all 0 or all -1."""
    cells = [cell_text(row, name) for name in layout.box]
    cells = re.split(r"\s*[,;\s]\s*", cells[0].strip("[]() ")) if len(cells) == 1 else cells
    marks = {"" if cell in MISSING else cell.removesuffix(".0") for cell in cells}
    return [] if marks in ({""}, {"0"}, {"-1"}) else cells


def _refuse_thousands_points(rows: _Rows, layout: _Layout) -> None:
    """Refuse numbers such as 1.005 if no other has a decimal point or reaches 1000, since they may be thousands."""
    dotted = []
    highest = 0.0
    for line, row in rows:
        for cell in _box_cells(row, layout):
            if re.fullmatch(r"[1-9]\.\d{3}(,\d+)?", cell):
                dotted.append((line, cell))
            elif "." in cell or (highest := max([highest, *_numbers([cell])])) >= 1000:
                return
    if dotted and highest > 2:
        line, cell = dotted[0]
        remedy = "If it does, write the numbers without. If it is a decimal point, add a 0 to that number."
        raise DataError(f"{line}: the point in {cell!r} may part thousands. {remedy}")


def _with_decimal_points(rows: _Rows, layout: _Layout) -> _Rows:
    """Replace decimal commas, unless a comma may as well part thousands."""
    cells = [cell_text(row, name) for _, row in rows for name in layout.box] if len(layout.box) > 1 else []
    if any("." in cell for cell in cells) or all(re.fullmatch(r"[^,]*|[1-9]\d?,\d{3}", cell) for cell in cells):
        return rows

    def mend(name: str, cell: str) -> str:
        is_number = name not in (layout.image, layout.label) and re.fullmatch(r"-?\d+,\d+", str(cell))
        return Cell(cell.replace(",", ".")) if is_number else cell

    return [(line, {name: mend(name, cell) for name, cell in row.items()}) for line, row in rows]


def _check_label_column(document: Document, layout: _Layout, rows: _Rows, others: list[str], is_certain: bool) -> None:
    """Refuse a table in which no column, or more than one, may give the classes."""
    measures = filter(_NO_CLASS_COLUMN.fullmatch, others)
    numeric = {name for name in measures if all(_NUMBER_OR_FLAG.fullmatch(cell_text(row, name)) for _, row in rows)}
    others = [name for name in others if name not in numeric]
    if not layout.label and others and len(document.classes) != 1:
        raise DataError(
            f"{document.file} has no known column of classes. If it is among {', '.join(others)}, name it, as in "
            f"columns={{'label': {others[0]!r}}}. If all boxes have one class, give just its name with `classes`."
        )
    rivals = [name for name in ROLES["category"] if name in others and name != "name" and not is_certain]
    if layout.label and (rival := find_rival([row for _, row in rows], layout.label, rivals)):
        message = f"The columns {layout.label!r} and {rival!r} of {document.file} give different classes."
        raise DataError(f"{message} Choose one with columns={{'label': ...}}.")


def _refuse_shares(rows: _Rows, layout: _Layout, file: File) -> Literal[False]:
    """Refuse coordinates that look like shares of the image's sides."""
    numbers = [value for _, row in rows for value in _numbers(_box_cells(row, layout))]
    if numbers and max(numbers) < 2 and any(value % 1 for value in numbers):
        raise DataError(
            f"No coordinate in {file} reaches 2, so they may be shares of the image's sides. Say so with "
            "normalized_boxes=True, or give False for pixels."
        )
    return False


def _read_angle(row: TableRow, column: str | None, angle_format: AngleFormat | None, line: Line) -> float:
    """Return the degrees by which a box is turned clockwise about its centre."""
    text = cell_text(row, column)
    angle = 0.0 if not text or text in MISSING else number(text, line)
    if angle and not angle_format:
        raise OptionError(
            f"{line} has the {column} {text}. If that turns its box, say how with angle_format: cw_degrees, "
            "ccw_degrees, cw_radians or ccw_radians. If not, give columns={'angle': None}."
        )
    degrees = math.degrees(angle) if angle_format and angle_format.endswith("radians") else angle
    return -degrees if angle_format and angle_format.startswith("ccw") else degrees


def _outline(numbers: Sequence[float], box_format: BoxFormat, degrees: float, size: Size) -> Points:
    """Return the corners of a box. Its numbers are multiplied by the sides of `size`."""
    points = [(x * size[1], y * size[0]) for x, y in as_points(numbers)]
    if len(points) > 2:
        return points
    (x, y), (third, fourth) = points
    if box_format == "cxcywh":
        x, y = x - third / 2, y - fourth / 2
    right, bottom = (third, fourth) if box_format == "xyxy" else (x + third, y + fourth)
    return turned_box(x, y, right, bottom, degrees)


def _is_group(cell: Any, line: Line) -> int:
    """Read Open Images' IsGroupOf as `iscrowd`. Its -1 means unknown."""
    if (value := Cell(cell).typed()) not in (None, -1, 0, 1):
        raise DataError(f"{line} has the IsGroupOf {cell!r}, which is not 0, 1 or -1. Correct it.")
    return int(value == 1)


def _class_order(document: Document, titles: dict[str, str], used: set[str]) -> Iterable[str]:
    """Return the classes in the order of Open Images' list or of RetinaNet's table of labels. Empty if neither fits."""
    files = document.files
    report = document.report
    if titles and (unlisted := sorted(used - titles.keys())):
        message = f"The list of classes in {files.root} lacks {len(unlisted)}, such as {unlisted[0]!r}."
        report.warning("bad_annotation", files.root, f"{message} They come last, named as the table has them.")
    for file in (file for file in files if re.fullmatch(r"class(es|2id|_?map(ping)?)\.csv", file.name.lower())):
        labels = {plain_name(name): label for name, label in _first_two_cells(file, files) if label.isdecimal()}
        if titles:
            continue
        if used <= labels.keys():
            return sorted(labels, key=lambda name: int(labels[name]))
        message = f"{file} gives no label for the class {min(used - labels.keys())!r}, so its order is not followed."
        report.warning("left_out", file, f"{message} Add a row with that name and a number.")
    return titles.values()


def _read_open_images_names(document: Document) -> dict[str, str]:
    """Map ids such as /m/01g317 to class names, preferring the list of the classes that have boxes.

    FiftyOne saves that list as classes.csv, once for each split.
    """
    files = document.files
    found = [file for file in files if "class-descriptions" in file.name.lower() and file.suffix == ".csv"]
    found = [file for file in found if "boxable" in file.name.lower()] or found or files.named("classes.csv")
    lists = {tuple(pair for pair in _first_two_cells(file, files) if pair[0].startswith("/")): file for file in found}
    lists.pop((), None)
    file = single_file(list(lists.values()), "the names of the classes", "Keep one.")
    pairs = next(iter(lists), ())
    names = distinct_names((name or class_id for class_id, name in pairs), file, document.report)
    return dict(zip((class_id for class_id, _ in pairs), names, strict=True))


def _first_two_cells(file: File, files: FileTree) -> list[tuple[str, str]]:
    return [(cells[0], cells[1] if len(cells) > 1 else "") for _, cells in Table(file, files.report).without_header()]


def _is_box_header(names: Collection[str]) -> bool:
    """Recognise a header. Three coordinates are enough, so that a table without the fourth is refused, not ignored."""
    roles = {role for role, usual in ROLES.items() if any(name in names for name in usual)}
    has_box = bool(roles & {"xmin", "cx", "x"}) and len(roles - {"image", "label", "caption", "category", "angle"}) >= 3
    return "image" in roles and (has_box or "bbox" in roles)


def _is_box_table(text: str) -> bool:
    if text.lstrip().startswith(("{", "PAR1")) or has_all(text, r'"file_name"\s*:'):
        # It must have the names of files, and not the images themselves.
        return has_all(text, "file_?name", r"\bb?box(es)?\b") and not has_all(text, r"\bbytes\b")
    has_header = any(_is_box_header(header_cells(line)) for line in text.splitlines())
    has_nested = has_all(text, r"\A.*\b(objects|annotations)\b", r"""\{.*['"](bbox|x|x_?min)['"]+\s*:""")
    return has_header or has_nested or any(has_all(text, pattern) for pattern in _LAYOUTS)


_FORMAT = DocumentFormat("table of boxes", TABLE_SUFFIXES, _is_box_table, _parse, sort_key=by_number)
DATASETS = {"box_csv": _FORMAT.declare("boxes, rotated boxes", passes_over="class-descriptions")}
