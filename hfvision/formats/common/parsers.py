"""Parses annotation files: lines of text, numbers, XML and JSON."""

import base64
import codecs
import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import msgspec

from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.file import UTF16_MARKS, File
from hfvision.window import Size

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z¡¿][A-Z_/0-9Ø]+[!?]|N/?[ADV]\b|#{4,}(?=[,;\t ]+[-\d]|$))")
"""Such as #DIV/0!, #N/A or the #### of a narrow column, in the commonest languages."""
_COMMENT = re.compile(rf"(?!{SPREADSHEET_ERROR.pattern}(?<!#$))#(?!\S*\.(?i:jpe?g|png|bmp|tiff?|webp)\b)")


class Line(NamedTuple):
    """A line without the space around it. It prints as its place."""

    file: File
    number: int
    text: str

    @property
    def record(self) -> str:
        return f"line {self.number}"

    def __str__(self) -> str:
        return f"{self.file}, {self.record}"


def read_text(file: File, limit: int = limits.TEXT) -> str:
    return "".join(stream_lines(file, limit))


def stream_lines(file: File, limit: int) -> Iterator[str]:
    """Yield the lines of a UTF-8 file. Any other encoding raises DataError."""
    # Bad bytes are escaped, since a strict decoder reads ahead and cannot tell their line.
    with file.open(limit) as data, io.TextIOWrapper(data, "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if not line.isascii() and _UNDECODED_BYTE.search(line):
                raise DataError(f"{file}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
            if "\0" in line:  # UTF-16 with no byte-order mark would pass as UTF-8
                raise DataError(
                    f"{file}, line {number}, has a NUL byte, so it is not plain UTF-8 text. Save the file as UTF-8."
                )
            yield line


def read_lines(file: File, limit: int = limits.TEXT, comment: re.Pattern[str] = _COMMENT) -> list[Line]:
    """Return the lines that are neither blank nor comments. #N/A and #1.jpg do not begin a comment."""
    # Files that were joined have byte-order marks within.
    texts = (text.lstrip("\ufeff").strip() for text in stream_lines(file, limit))
    return [Line(file, number, text) for number, text in enumerate(texts, 1) if text and not comment.match(text)]


def read_label_lines(file: File | None) -> list[Line]:
    """Return the lines of the file with one image's objects, or none if it has no such file."""
    return read_lines(file, limits.ONE_IMAGES_ANNOTATION) if file else []


def number(text: str, place: object) -> float:
    try:
        value = float(text.strip().strip("\"'"))
    except ValueError:
        value = math.nan
    if not abs(value) < limits.NUMBER or "_" in text:
        raise DataError(f"{place}: {text[:40]!r} is not a number, written with a decimal point. Correct it.")
    return value


def whole_number(text: str, place: object) -> int:
    """Parse an integer. 12.0 passes as 12."""
    if not (value := number(text, place)).is_integer():
        raise DataError(f"{place}: {text[:40]!r} is not a whole number. Correct it.")
    return int(value)


def stated_size(height: str | None, width: str | None, place: object) -> Size | None:
    """Parse the size that a file states for an image. Return None if a side is missing or 0."""
    rows = whole_number(height or "0", f"{place}, height")
    columns = whole_number(width or "0", f"{place}, width")
    return (rows, columns) if rows and columns else None


def read_xml(file: File, limit: int = limits.ONE_IMAGES_ANNOTATION) -> Element:
    """Parse an XML file. Tags come in lower case, without their namespaces."""
    data = file.read(limit).lstrip(b" \t\r\n")
    builder = TreeBuilder()
    parser = expat.ParserCreate(namespace_separator="}")
    open_tags: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag.rpartition("}")[2].lower())
        if len(open_tags) > limits.XML_DEPTH:
            raise ValueError(f"it is nested more than {limits.XML_DEPTH} deep")
        builder.start(open_tags[-1], {name.lower(): value for name, value in attributes.items()})

    def reject_entity(name: str, *_: object) -> NoReturn:
        raise ValueError(f"it has the entity {name[:40]!r}, and only XML's own are read")

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: builder.end(open_tags.pop())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise DataError(f"{file} is not valid XML: {error}. Repair it or export it again, as UTF-8.") from None
    return builder.close()


def read_json(file: File, kind: Any = Any, limit: int = limits.TEXT) -> Any:
    """Parse a JSON file as that type, or raise DataError. "12" passes as 12."""
    data = file.read(limit).removeprefix(codecs.BOM_UTF8)
    with explain_json_errors(file, data):
        return msgspec.json.decode(data, type=kind, strict=False)


@contextmanager
def explain_json_errors(file: File, data: bytes, advice: str = "") -> Iterator[None]:
    """Turn an error in decoding a file's `data` into a DataError that shows the place."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise DataError(f"{file}: {error}. Correct it, or take it out.") from None
    except (msgspec.DecodeError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        problem = f"{file} is not valid JSON: {_describe_json_error(error, data)}"
        raise DataError(f"{problem}. Repair it or export it again, as UTF-8.{advice}") from None


def _describe_json_error(error: Exception, data: bytes) -> str:
    if isinstance(error, RecursionError):
        return f"it is nested too deeply ({error})"
    if data.startswith(UTF16_MARKS):
        return "it is in UTF-16"
    if not (position := re.search(r"\(byte (\d+)\)", str(error))):
        return "it is empty or cut off" if "truncated" in str(error) else str(error)
    byte = int(position[1])
    line = data.count(b"\n", 0, byte) + 1
    near = data[max(byte - 30, 0) : byte + 15].decode(errors="replace")
    is_no_number = data.startswith((b"NaN", b"Infinity"), byte)  # as Python's json writes them
    problem = "NaN or Infinity" if is_no_number else str(error).removeprefix("JSON is malformed: ")
    return f"{problem} on line {line}, near {near!r}"


def parse_json(text: str, kind: Any, place: object) -> Any:
    """Parse JSON text as that type, or raise DataError."""
    try:
        return msgspec.json.decode(str(text), type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(f"{place} is cut off, or is not the JSON that was expected: {error}. Correct it.") from None


def decode_base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise DataError(f"{name} is not valid base64: {error}. Save the file again in the tool.") from None


def convert_json(value: Any, kind: Any, place: object) -> Any:
    """Convert a part of a JSON file to that type, or raise DataError. "12" passes as 12."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{place}: {error}. Correct it, or take it out.") from None
