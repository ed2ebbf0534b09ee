"""XML as elements, with tags in lower case and without namespaces or attributes."""

from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File


def read_xml(file: File) -> Element:
    data = file.read(limits.ONE_IMAGES_ANNOTATION).lstrip(b" \t\r\n")
    builder, parser = TreeBuilder(), expat.ParserCreate(namespace_separator="}")
    open_tags: list[str] = []

    def start(tag: str, attributes: object) -> None:
        open_tags.append(tag.rpartition("}")[2].lower())
        if len(open_tags) > limits.XML_DEPTH:
            raise ValueError(f"it is nested more than {limits.XML_DEPTH} deep")
        builder.start(open_tags[-1], {})

    def refuse_entity(name: str, *_: object) -> NoReturn:
        raise ValueError(f"it has the entity {name[:40]!r}, and only XML's own are read")

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: builder.end(open_tags.pop())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise DataError(f"{file} is not valid XML: {error}. Repair it or export it again, as UTF-8.") from None
    return builder.close()
