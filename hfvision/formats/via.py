"""The VGG Image Annotator's exports, as JSON or CSV, and its projects. The user names the attribute of the class."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from hfvision.errors import DataError, choices
from hfvision.formats.common.annotations import ONE_CLASS, Annotation, Shape, ShapeKind, corners, ellipse
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.driver import Document, DocumentFormat
from hfvision.formats.common.extra_fields import Cell
from hfvision.formats.common.file_tree import excerpt, has_all
from hfvision.formats.common.objects import Coordinate
from hfvision.formats.common.parsers import convert_json, parse_json, read_json
from hfvision.formats.common.report import Location
from hfvision.formats.common.tables import ROLES, Table

_MARK = r'"(shape_attributes|file_attributes|_via_settings)"|region[_ ](shape[_ ])?attributes'
_USUAL_FIELDS = (*ROLES["category"], "type")
_UNANSWERED = re.compile(r'(?<=":)undefined(?=[,}])')  # VIA writes that into the JSON of its tables
_CSV_COLUMNS = ("region_shape_attributes", "region_attributes", "file_attributes")


class _Region(msgspec.Struct):
    shape_attributes: dict[str, Any]
    region_attributes: dict[str, Any] = {}


class _Entry(msgspec.Struct):
    filename: str
    regions: list[_Region] = []
    file_attributes: dict[str, Any] = {}


class _Attribute(msgspec.Struct):
    options: dict[str, str] | list[Any] = {}


class _Project(msgspec.Struct, rename={"attributes": "_via_attributes"}):
    attributes: dict[str, dict[str, _Attribute]] = {}


def _parse(document: Document, *, label_field: str | None = None) -> Iterator[Annotation]:
    """Read the entries of an export or a project. Without any region, their answers are the images' tags."""
    entries = _read_table(document) if document.file.suffix == ".csv" else _read_entries(document)
    regions = [region for _, entry in entries for region in entry.regions]
    answered = [region.region_attributes for region in regions] or [entry.file_attributes for _, entry in entries]
    by_key = label_field is None and bool(regions) and _are_keys_classes(answered)
    field = None if by_key or label_field == "" else _find_label_field(answered, label_field, document)
    only_class = document.classes[0] if len(document.classes) == 1 else None
    if regions and label_field is None and not only_class:
        _check_other_files(document, has_classes=by_key or bool(field))
    titles = _option_titles(document).get(field, {})

    def read_shape(place: Location, region: Any) -> Shape:
        attributes = _answers(region.region_attributes)
        label = only_class or ONE_CLASS
        if by_key:
            (label,) = region.region_attributes
            attributes = {}
        elif field in attributes and plain_name(attributes[field]):
            label = attributes.pop(field)
        elif field and not only_class:
            remedy = "Fill that in, or take the region out. If all have one class, give just its name with `classes`."
            raise DataError(f"{place} has no {field!r}, which is its class. {remedy}")
        kind, outline = _read_outline(region.shape_attributes, place)
        return Shape(kind, plain_name(titles.get(str(label), label)), outline, place, None, attributes)

    for place, entry in entries:
        with document.report.catching("bad_annotation", place):
            image = document.image(entry.filename, place)
            placed = [(Location(place.file, f"{place.record}, region {n}"), r) for n, r in enumerate(entry.regions, 1)]
            shapes = document.report.read_all(placed, lambda pair: read_shape(*pair), lambda pair: pair[0])
            attributes = _answers(entry.file_attributes)
            tags = [plain_name(attributes.pop(field))] if field in attributes and field and not regions else []
            yield Annotation(image, place, shapes, [titles.get(tag, tag) for tag in tags], attributes)


def _read_entries(document: Document) -> list[tuple[Location, _Entry]]:
    given = read_json(document.file, dict[str, Any])
    entries = []
    for key, value in convert_json(given.get("_via_img_metadata", given), dict[str, Any], document.file).items():
        if isinstance(value, dict) and isinstance(value.get("regions"), dict):  # as in version 1
            value["regions"] = list(value["regions"].values())
        entries.append((place := Location(document.file, f"entry {key!r}"), convert_json(value, _Entry, place)))
    return entries


def _read_table(document: Document) -> list[tuple[Location, _Entry]]:
    """Read the CSV export, which has a row for each region, with JSON in its cells."""
    entries: dict[str, tuple[Location, Any]] = {}
    table = Table(document.file, document.report, _CSV_COLUMNS)
    if not table.has(_CSV_COLUMNS[0]):
        raise DataError(f"{document.file} has no column {_CSV_COLUMNS[0]}. Export it again.")
    for line, row in table:
        texts = (_UNANSWERED.sub('""', row.get(name) or "{}") for name in _CSV_COLUMNS)
        shape, answers, about = (parse_json(text, dict[str, Any], line) for text in texts)
        name = row.get("filename") or row.get("#filename", "")
        _, entry = entries.setdefault(name, (Location(document.file, line.record), _Entry(name, [], about)))
        if shape:
            entry.regions.append(_Region(shape, answers))
    return list(entries.values())


def _answers(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that are filled in. Ticked boxes become their names."""
    texts = {
        name: ", ".join(filter(value.get, value)) if isinstance(value, dict) else value
        for name, value in attributes.items()
    }
    return {name: Cell(value) if isinstance(value, str) else value for name, value in texts.items() if value != ""}


def _are_keys_classes(answered: list[dict[str, Any]]) -> bool:
    """Tell whether people have made an attribute for each class: each region has just one, with one value."""
    pairs = {(name, str(value)) for attributes in answered for name, value in attributes.items()}
    names = {name.lower() for name, _ in pairs}
    has_one_each = all(len(given) == 1 for given in answered)
    return has_one_each and len(pairs) == len(names) > 1 and names.isdisjoint(_USUAL_FIELDS)


def _check_other_files(document: Document, has_classes: bool) -> None:
    """Refuse files of which only some give their regions classes."""
    firsts = document.shared.setdefault("has_classes", {})
    firsts.setdefault(has_classes, document.file)
    if len(firsts) > 1:
        raise DataError(
            f"The regions of {firsts[True]} have classes, but those of {firsts[False]} have none. Fill them in or, if "
            "all have one class, give just its name with `classes`."
        )


def _option_titles(document: Document) -> dict[str | None, dict[str, str]]:
    """Return the titles that the folder's projects give to options that are numbers, for each attribute."""
    if "titles" not in document.shared:
        titles = document.shared["titles"] = defaultdict(dict)
        for file in document.files:
            if file.suffix == ".json" and has_all(excerpt(file), '"_via_settings"'):
                for name, attribute in chain(*(kind.items() for kind in read_json(file, _Project).attributes.values())):
                    options = attribute.options if isinstance(attribute.options, dict) else {}
                    numbered = {key: title for key, title in options.items() if key.isdecimal() and title}
                    if len(set(numbered.values())) == len(numbered):  # or two classes would become one
                        titles[name] |= numbered
    return document.shared["titles"]


def _find_label_field(answered: list[dict[str, Any]], chosen: str | None, document: Document) -> str | None:
    names = list(dict.fromkeys(name for attributes in answered for name in _answers(attributes)))
    if chosen and names and chosen not in names:
        raise DataError(f"{document.file} has no attribute {chosen!r}. {choices(chosen, names)}")
    usual = [name for name in names if name.lower() in _USUAL_FIELDS]
    if not chosen and len(names) > 1 and len(usual) != 1:
        raise DataError(f"Each of {', '.join(names)} in {document.file} may be the class. Choose with label_field.")
    return chosen or next(iter(usual or names), None)


def _read_outline(given: dict[str, Any], place: Location) -> tuple[ShapeKind, Any]:
    def numbers(*names: str) -> list[float]:
        return [convert_json(given.get(name), Coordinate, f"{place}, {name}") for name in names]

    match name := given.get("name"):
        case "rect":
            left, top, width, height = numbers("x", "y", "width", "height")
            return "box", corners(left, top, left + width, top + height)
        case "circle" | "ellipse":
            x, y, across, down = numbers("cx", "cy", *(("r", "r") if name == "circle" else ("rx", "ry")))
            return "polygon", ellipse(x, y, across, down, math.degrees(*numbers("theta")) if "theta" in given else 0)
        case "point":
            return "point", [tuple(numbers("cx", "cy"))]
        case "polygon" | "polyline":
            xs, ys = (convert_json(given.get(f"all_points_{axis}"), list[Coordinate], place) for axis in "xy")
            if len(xs) != len(ys):
                raise DataError(f"{place} has {len(xs)} x for {len(ys)} y. Draw it again, or take it out.")
            points = list(zip(xs, ys, strict=True))
            # People outline objects with the polyline tool too, and end where they began.
            reach = [math.dist(points[0], point) for point in points]
            is_closed = len(points) > 3 and reach[-1] < 0.1 * max(reach)
            return "polygon" if name == "polygon" or is_closed else "line", points
    raise DataError(f"{place} is a {name!r}, which is no shape of VIA's. Take it out.")


DATASETS = {"via": DocumentFormat("export of VIA", (".json", ".csv"), _MARK, _parse).declare("boxes, masks, labels")}
