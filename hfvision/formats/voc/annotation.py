"""One VOC XML file: its objects, and whether it has the format's other fields."""

import re
import xml.etree.ElementTree as ElementTree
from typing import Any, Literal, NamedTuple
from xml.etree.ElementTree import Element

from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.files.documents import read_xml
from hfvision.formats.files.file import File
from hfvision.formats.files.text import number, whole_number
from hfvision.formats.matching.image_finder import folded, path_parts
from hfvision.formats.records.class_names import plain_name
from hfvision.formats.records.extra_fields import Cell
from hfvision.formats.records.findings import Place, is_checking, note, purpose, read_all_valid, remark
from hfvision.formats.records.objects import Object, upright
from hfvision.window import Size

Origin = Literal[0, 1]
FIELDS = {"difficult": Value("int8"), "truncated": Value("int8"), "pose": Value("string")}
_FLAGS = {"": 0, "0": 0, "0.0": 0, "false": 0, "no": 0, "unspecified": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
_FLAG, _COUNT, _TEXT = ("[01]", "0 or 1"), (r"0*[1-9]\d*", "a positive whole number"), (".*", "text")
_FILE_FIELDS = {
    **dict.fromkeys(("folder", "filename", "path", "source/database"), _TEXT),
    **dict.fromkeys(("size/width", "size/height", "size/depth"), _COUNT),
    "segmented": _FLAG,
}
_CORNERS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
_OBJECT_FIELDS = {"name": _TEXT, "pose": _TEXT, "truncated": _FLAG, "difficult": _FLAG}
# Official files lack some of the others.
_EXPECTED = ("filename", "size/width", "size/height")


class VocObject(NamedTuple):
    """`extras` are its other tags, and CVAT's attributes. Of those, `rotation` is in degrees clockwise."""

    place: Place
    name: str
    corners: tuple[float, ...]
    fields: dict[str, int | str]
    extras: dict[str, Any]
    rotation: float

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
                remark("box_outside", self.place, f"{box} reaches outside the image, so it is clipped.")
            left, top = max(left - 1, 0), max(top - 1, 0)
        return upright((left, top, right, bottom), category, **self.fields)


class VocFile(NamedTuple):
    """`size` is None where the file gives none, or 0."""

    size: Size | None
    database: str
    objects: list[VocObject]


def read_annotation(file: File) -> VocFile:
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
    return VocFile((height, width) if height and width else None, _text(root, "source/database"), objects)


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
    corners = tuple(number(text, f"{place}, <{path}>") for path, text in texts.items())
    extras = _extras(element)
    is_angle = isinstance(given := extras.get("rotation"), Cell) and type(given.typed()) in (int, float)
    rotation = number(extras.pop("rotation"), f"{place}, rotation") if is_angle else 0.0
    return VocObject(place, name, corners, fields, extras, rotation)


def _extras(element: Element) -> dict[str, Any]:
    others = (child for child in element if child.tag not in (*_OBJECT_FIELDS, "bndbox", "part", "attributes"))
    extras = {child.tag: _nested(child) if len(child) else Cell((child.text or "").strip()) for child in others}
    for attribute in element.findall("attributes/attribute"):
        extras[_text(attribute, "name")] = Cell(_text(attribute, "value"))
    return extras


def _nested(element: Element) -> Any:
    if not len(element):
        return (element.text or "").strip()
    if len({child.tag for child in element}) < len(element):
        return [{child.tag: _nested(child)} for child in element]
    return {child.tag: _nested(child) for child in element}


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def check_structure(root: Element, file: File) -> None:
    strict = purpose() == "strict"
    _check_fields(root, Place(file), _FILE_FIELDS, strict)
    named = "".join(path_parts((root.findtext("filename") or "").strip())[-1:])
    if named and folded(file.stem) not in (named, named.rpartition(".")[0]):
        message = f"{file} has the <filename> {named!r}, but is paired with the image of its own name. Correct one."
        note("voc_structure", file, message)
    objects = root.findall("object")
    if strict and not objects:
        note("voc_structure", file, f"{file} has no <object>. Add one, or take the file out.", "error")
    for position, element in enumerate(objects, 1):
        fields = _OBJECT_FIELDS | dict.fromkeys(_CORNERS, _COUNT if strict else _TEXT)
        _check_fields(element, Place(file, f"object {position}"), fields, strict)


def _check_fields(parent: Element, place: Place, fields: dict[str, tuple[str, str]], strict: bool) -> None:
    for path, (pattern, meaning) in fields.items():
        text = (parent.findtext(path) or "").strip()
        if not text and (strict or path in _EXPECTED):
            note("voc_structure", place, f"{place} lacks <{path}>. Add it.", "error" if strict else "warning")
        elif text and not re.fullmatch(pattern, text, re.DOTALL | re.ASCII):
            is_error = strict or (path == "segmented" and text.lower() not in ("0.0", "1.0", "true", "false"))
            message = f"{place}: <{path}> is {meaning}, not {text[:40]!r}. Correct it."
            note("voc_structure", place, message, "error" if is_error else "warning")
