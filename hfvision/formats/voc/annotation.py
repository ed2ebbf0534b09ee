"""One VOC XML file."""

import xml.etree.ElementTree as ElementTree
from typing import Literal, NamedTuple

from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.text import number, whole_number
from hfvision.formats.records.class_names import plain_name
from hfvision.formats.records.findings import Place, is_checking, note, read_all_valid
from hfvision.formats.records.objects import Object, upright
from hfvision.formats.voc.structure import check_structure
from hfvision.formats.voc.tree import read_xml
from hfvision.window import Size

Origin = Literal[0, 1]
FIELDS = {"difficult": Value("int8"), "truncated": Value("int8"), "pose": Value("string")}
_FLAGS = {"": 0, "0": 0, "0.0": 0, "false": 0, "no": 0, "unspecified": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


class VocObject(NamedTuple):
    place: Place
    name: str
    corners: tuple[float, ...]
    fields: dict[str, int | str]

    def stored(self, category: int, origin: Origin) -> Object:
        """VOC counts pixels from 1 and includes both ends, so only the minima change."""
        left, top, right, bottom = self.corners
        if origin:
            box = f"{self.place}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})"
            if left == right or top == bottom:
                note("box_empty", self.place, f"{box} is empty, or one pixel across. Correct it, or take it out.")
            if min(right, bottom) < 0:  # wholly outside, and a floor would turn it inside out
                return upright((left - 1, top - 1, right, bottom), category, **self.fields)
            if min(left, top) < 0:
                note("box_outside", self.place, f"{box} reaches outside the image, so it is clipped.")
            left, top = max(left - 1, 0), max(top - 1, 0)
        return upright((left, top, right, bottom), category, **self.fields)


class Annotation(NamedTuple):
    """`size` is None where the file gives none, or 0."""

    size: Size | None
    database: str
    objects: list[VocObject]


def read_annotation(file: File) -> Annotation:
    root = read_xml(file)
    if root.tag != "annotation":
        message = f"{file} starts with <{root.tag}>, not <annotation>. Export it in the VOC format, or move it."
        raise DataError(message).about("voc_structure")
    for wrapper in root.findall("*//object/.."):
        message = f"{file} has objects inside <{wrapper.tag}>. Put them directly into <annotation>."
        raise DataError(message).about("voc_structure")
    if is_checking():
        check_structure(root, file)
    height, width = (whole_number(_text(root, f"size/{tag}") or "0", f"{file}, <{tag}>") for tag in ("height", "width"))
    # Direct children only: a person's <part> has a name and a box too.
    placed = ((element, Place(file, f"object {i}")) for i, element in enumerate(root.findall("object"), 1))
    objects = read_all_valid(placed, lambda pair: _object(*pair), lambda pair: pair[1])
    return Annotation((height, width) if height and width else None, _text(root, "source/database"), objects)


def _object(element: ElementTree.Element, place: Place) -> VocObject:
    texts = {
        path: _text(element, path) for path in ("name", "bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
    }
    if lacking := [path for path, text in texts.items() if not text]:
        raise DataError(f"{place} lacks <{lacking[0]}>. Add it, or take the object out.")
    if repeated := [path for path in texts if len(element.findall(path)) > 1]:
        raise DataError(f"{place} has <{repeated[0]}> more than once. Write one <object> for each name and box.")
    name = plain_name(texts.pop("name"))
    fields: dict[str, int | str] = {"pose": _text(element, "pose") or "Unspecified"}
    for flag in ("difficult", "truncated"):
        if (value := _FLAGS.get(_text(element, flag).lower())) is None:
            raise DataError(f"{place}: <{flag}> is 0 or 1, not {_text(element, flag)!r}. Correct it.")
        fields[flag] = value
    return VocObject(place, name, tuple(number(text, f"{place}, <{path}>") for path, text in texts.items()), fields)


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
