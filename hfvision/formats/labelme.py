"""LabelMe's and X-AnyLabeling's files: one JSON file of shapes for each image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from hfvision.data.masks import Patch
from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation, Shape, ShapeKind, corners, cut_holes, ellipse, picture_mask
from hfvision.formats.common.class_names import given_classes, plain_name
from hfvision.formats.common.driver import Document, DocumentFormat
from hfvision.formats.common.file import Derived, File, split_path
from hfvision.formats.common.objects import Coordinate
from hfvision.formats.common.parsers import convert_json, decode_base64, read_json
from hfvision.formats.common.report import Location, Reporter
from hfvision.window import Size

_MARK = r'"(shapes|imagePath|shape_type)"\s*:'
_IGNORED = "__ignore__"
_BACKGROUND = "_background_"
_STROKE = 10  # the width of a line, and of a point, in LabelMe's own masks
_KINDS: dict[str, ShapeKind] = {
    "polygon": "polygon",
    "quadrilateral": "polygon",
    "circle": "polygon",
    "rectangle": "box",
    "mask": "mask",
    "rotation": "turned_box",
    "oriented_rectangle": "turned_box",
    "line": "line",
    "linestrip": "line",
    "point": "point",
    "points": "dots",
    "cuboid": "box",
}
_POINT_COUNTS = {"rectangle": (2, 4), "circle": (2,), "mask": (2,), "rotation": (4,), "oriented_rectangle": (4,)}
_NO_ATTRIBUTES = ("version", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth", "lineColor", "fillColor")
_NO_SHAPE_ATTRIBUTES = ("label", "points", "shape_type", "mask", "direction", "line_color", "fill_color", "locked")


class _LabelMeShape(msgspec.Struct):
    label: str | int
    points: list[tuple[Coordinate, Coordinate]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[Any]
    flags: dict[str, Any] | None = None
    image_path: str | None = None
    image_data: str | None = None
    image_height: int | None = None
    image_width: int | None = None


def _embedded_image(file: File) -> bytes:
    """Decode the image inside a JSON file. That is done on each read, so that the images are never all in memory."""
    return decode_base64(read_json(file)["imageData"], f"The imageData of {file}")


def _parse(document: Document) -> Iterator[Annotation]:
    file = document.file
    report = document.report
    if not document.classes and not document.listed.optional:
        document.listed.classes += given_classes(document.files, None, "labels.txt")
        document.listed.tags += given_classes(document.files, None, "flags.txt")
        document.listed.optional.add(_BACKGROUND)
    given = read_json(file)
    parsed = convert_json(given, _LabelMeFile, file)
    image = _find_image(document, parsed)
    placed = [(Location(file, f"shape {number}"), shape) for number, shape in enumerate(parsed.shapes, 1)]
    shapes = report.read_all(placed, lambda pair: _read_shape(*pair, report), lambda pair: pair[0])
    for place in (shape.place for shape in shapes if shape.label == _IGNORED):
        report.warning("left_out", place, f"{place} is labelled {_IGNORED}, so it is no object.", _IGNORED)
    # Each shape is painted over those before it.
    layers = [(number, shape) for number, shape in enumerate(shapes) if shape.label != _IGNORED]
    kept = cut_holes(layers, lambda shape: shape.label == _BACKGROUND)
    tags = [plain_name(name) for name, is_set in (parsed.flags or {}).items() if is_set is True and name != _IGNORED]
    size = (parsed.image_height, parsed.image_width) if parsed.image_height and parsed.image_width else None
    attributes = _read_attributes(given, (*_NO_ATTRIBUTES, "flags"))
    attributes |= {name: value for name, value in (parsed.flags or {}).items() if not isinstance(value, bool)}
    yield Annotation(image, file, kept, tags, attributes, declared=size)


def _find_image(document: Document, parsed: _LabelMeFile) -> File:
    """Return the embedded image, if any. Else prefer the file of the same stem, since pairs are often renamed."""
    file = document.file
    named = parsed.image_path or file.stem
    base_name = "".join(split_path(named)[-1:])
    if not parsed.image_data:
        beside = document.images.find_any_suffix(f"{file.folder}/{file.stem}", file.folder, document.split)
        if beside and beside.folder == file.folder and beside.stem != base_name.rpartition(".")[0]:
            return beside
        return document.image(named, file, file.stem)
    document.report.account_for(*document.images.namesakes(base_name))
    name = file.stem + (File(base_name, "", 0, file.changed).suffix or ".png")
    path, location = (text.removesuffix(file.name) + name for text in (file.path, file.location))
    decoded_bytes = len(parsed.image_data) * 3 // 4
    member = Derived(partial(_embedded_image, file))
    return replace(file, path=path, location=location, size=decoded_bytes, member=member)


def _read_shape(place: Location, given: Any, report: Reporter) -> Shape:
    shape = convert_json(given, _LabelMeShape, place)
    name = (shape.shape_type or "polygon").lower()
    points = shape.points
    if name not in _KINDS:
        raise DataError(f"{place} has the shape_type {name!r}, which is none of {', '.join(_KINDS)}. Take it out.")
    if not points or len(points) not in _POINT_COUNTS.get(name, (len(points),)):
        raise DataError(f"{place} is a {name} with {len(points)} point(s). Draw it again.")
    xs, ys = zip(*points, strict=True)
    outline: Any = points
    if name == "cuboid":
        report.warning("bad_annotation", place, f"{place} is a cuboid, and becomes the box around it.", name)
    if _KINDS[name] == "box":
        outline = corners(min(xs), min(ys), max(xs), max(ys))
    elif name == "circle":
        outline = ellipse(xs[0], ys[0], radius := math.dist(*points), radius)
    elif name == "mask":
        outline = partial(_decode_mask, shape.mask or "", int(min(xs)), int(min(ys)), place)
    attributes = _read_attributes(given, _NO_SHAPE_ATTRIBUTES)
    group = None if shape.group_id == "" else shape.group_id
    kind = "dots" if name == "point" and len(points) > 1 else _KINDS[name]
    return Shape(kind, plain_name(shape.label), outline, place, group, attributes, width=_STROKE)


def _read_attributes(given: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name, value in given.items():
        if name in ("flags", "attributes") and name not in known and isinstance(value, dict):
            attributes |= value
        elif name not in known and value not in (None, "", [], {}):
            attributes[name] = value
    return attributes


def _decode_mask(text: str, left: int, top: int, place: Location, size: Size) -> Patch:
    name = f"The mask of {place}"
    return picture_mask(decode_base64(text, name), name, left, top, size)


_FORMAT = DocumentFormat(".json file with shapes", (".json",), _MARK, _parse, has_file_an_image=True)
DATASETS = {"labelme": _FORMAT.declare("boxes, masks, keypoints, rotated boxes, labels")}
