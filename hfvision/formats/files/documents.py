"""Annotation files that are XML or JSON."""

import codecs
from typing import Any, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import msgspec

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File


def read_xml(file: File, limit: int = limits.ONE_IMAGES_ANNOTATION) -> Element:
    """Its tags are in lower case, and without their namespaces."""
    data = file.read(limit).lstrip(b" \t\r\n")
    builder, parser = TreeBuilder(), expat.ParserCreate(namespace_separator="}")
    open_tags: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag.rpartition("}")[2].lower())
        if len(open_tags) > limits.XML_DEPTH:
            raise ValueError(f"it is nested more than {limits.XML_DEPTH} deep")
        builder.start(open_tags[-1], {name.lower(): value for name, value in attributes.items()})

    def reject_entity(name: str, *_: object) -> NoReturn:
        raise ValueError(f"it has the entity {name[:40]!r}, and only XML's own are read")

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: builder.end(open_tags.pop())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise DataError(f"{file} is not valid XML: {error}. Repair it or export it again, as UTF-8.") from None
    return builder.close()


def read_json(file: File, limit: int) -> Any:
    try:
        return msgspec.json.decode(file.read(limit).removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{file} is not valid JSON: {error}. Repair it or export it again, as UTF-8.") from None


def converted(value: Any, kind: Any, place: object) -> Any:
    """A part of a JSON file as that type. "12" passes as 12."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{place}: {error}. Correct it, or take it out.") from None
