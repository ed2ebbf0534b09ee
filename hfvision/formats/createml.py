"""Apple's Create ML files: a list of images with boxes, each given by its centre and its size."""

from collections.abc import Iterator
from typing import Any

import msgspec

from hfvision.formats.common.annotations import Annotation, Shape, corners
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.driver import Document, DocumentFormat
from hfvision.formats.common.objects import Coordinate
from hfvision.formats.common.parsers import convert_json, read_json
from hfvision.formats.common.report import Location

_MARK = (
    r'(\A\s*\[|"image(filename)?"\s*:)(?s:.*)"coordinates"\s*:\s*\{'
    r'|\A\s*\[(?s:.*)"image(filename)?"\s*:[^{]*"annotations?"\s*:\s*\[\s*\]'
)


class _Box(msgspec.Struct):
    x: Coordinate
    y: Coordinate
    width: Coordinate
    height: Coordinate


class _Object(msgspec.Struct):
    label: str | int
    coordinates: _Box


def _parse(document: Document) -> Iterator[Annotation]:
    entries = read_json(document.file, list[dict[str, Any]])
    for number, entry in enumerate(entries, 1):
        with document.report.catching("bad_annotation", place := Location(document.file, f"image {number}")):
            # Apple's manual has the second names, and the labelling tools write the first.
            image = document.image(convert_json(entry.get("image", entry.get("imagefilename")), str, place), place)
            shapes = list[Shape]()
            for found in convert_json(entry.get("annotations", entry.get("annotation")), list[_Object], place):
                x, y, width, height = msgspec.structs.astuple(found.coordinates)
                outline = corners(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
                at = Location(document.file, f"{place.record}, object {len(shapes) + 1}")
                shapes.append(Shape("box", plain_name(found.label), outline, at))
            yield Annotation(image, place, shapes)


DATASETS = {"createml": DocumentFormat("JSON file of Create ML", (".json",), _MARK, _parse).declare("boxes")}
