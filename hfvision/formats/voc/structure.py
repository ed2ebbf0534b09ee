"""Checks that a VOC file has the format's fields, beyond the few that are needed to read it."""

import re
from xml.etree.ElementTree import Element

from hfvision.formats.files.file import File
from hfvision.formats.matching.image_finder import folded, path_parts
from hfvision.formats.records.findings import Place, note, purpose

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
    for number, element in enumerate(objects, 1):
        fields = _OBJECT_FIELDS | dict.fromkeys(_CORNERS, _COUNT if strict else _TEXT)
        _check_fields(element, Place(file, f"object {number}"), fields, strict)


def _check_fields(parent: Element, place: Place, fields: dict[str, tuple[str, str]], strict: bool) -> None:
    for path, (pattern, meaning) in fields.items():
        text = (parent.findtext(path) or "").strip()
        if not text and (strict or path in _EXPECTED):
            note("voc_structure", place, f"{place} lacks <{path}>. Add it.", "error" if strict else "warning")
        elif text and not re.fullmatch(pattern, text, re.DOTALL | re.ASCII):
            is_error = strict or (path == "segmented" and text.lower() not in ("0.0", "1.0", "true", "false"))
            message = f"{place}: <{path}> is {meaning}, not {text[:40]!r}. Correct it."
            note("voc_structure", place, message, "error" if is_error else "warning")
