"""A COCO JSON file as typed structs. Segmentations, most of its bytes, stay unparsed until their row is made."""

import codecs
import re
from contextlib import suppress
from typing import Any

import msgspec

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.records.findings import Place, purpose, reject

Id = int | str
_LooseId = int | float | str
NULL = msgspec.Raw(b"null")


class Image(msgspec.Struct, gc=False):
    id: _LooseId
    file_name: str
    height: int | None = None
    width: int | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: _LooseId
    category_id: _LooseId | None = None
    id: _LooseId | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: msgspec.Raw = NULL
    keypoints: msgspec.Raw = NULL
    caption: str | None = None


class UnreadableImage(Image):
    """Keeps the place of an entry whose fault has been logged."""


class UnreadableAnnotation(Annotation):
    """The same. Its image is known, if `image_id` could be read."""


class Category(msgspec.Struct):
    id: _LooseId
    name: str | int
    supercategory: str | int | None = None
    color: msgspec.Raw = NULL
    keypoints: list[str | int] | None = None
    skeleton: list[list[int]] | None = None


class Document(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


class _RawDocument(msgspec.Struct):
    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw] | None = None
    categories: list[Category] | None = None


class _Keys(msgspec.Struct):
    images: msgspec.Raw = msgspec.Raw()
    annotations: msgspec.Raw = msgspec.Raw()
    categories: msgspec.Raw = msgspec.Raw()


def plain_id(value: _LooseId | None) -> Id:
    """7, 7.0 and "7" are one id. What is no 64-bit integer is text."""
    if type(value) is not int:
        text = str(value).strip()
        if not re.fullmatch(r"-?[0-9]{1,19}(\.0*)?", text):
            return text
        value = int(text.partition(".")[0])
    return value if -(2**63) <= value < 2**63 else str(value)


def read_document(file: File, *, required: bool) -> Document | None:
    """None if the file is JSON of another kind and not `required`."""
    data = file.read(limits.COCO_JSON).removeprefix(codecs.BOM_UTF8)
    try:
        try:
            # Not strict, so that 12.0 and "12" pass as 12.
            return msgspec.json.decode(data, type=Document, strict=False)
        except msgspec.ValidationError as error:
            if _looks_like_coco(data):
                with suppress(msgspec.ValidationError):
                    if purpose():
                        return _record_by_record(file, msgspec.json.decode(data, type=_RawDocument, strict=False))
                raise DataError(f"{file} is not valid COCO: {error}. Correct that record.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(
            f"{file} is not valid JSON: {_explain(error, data)}. Repair it or export it again, as UTF-8."
            + ("" if required else " If it is no annotation file, name the right one with ann_file.")
        ) from None
    if required:
        raise DataError(f"{file} is not a COCO annotation file: it needs the lists images, annotations and categories.")
    return None


def _record_by_record(file: File, raw: _RawDocument) -> Document:
    def read(name: str, number: int, record: msgspec.Raw) -> Any:
        try:
            return msgspec.json.decode(record, type=Image if name == "images" else Annotation, strict=False)
        except msgspec.ValidationError as error:
            place = Place(file, f"{name}[{number}]")
            reject("bad_annotation", place, f"{place} is not valid COCO: {error}. Correct that record.")
        fields = msgspec.json.decode(record)
        known = fields.get("id" if name == "images" else "image_id") if isinstance(fields, dict) else None
        image_id = known if isinstance(known, int | float | str) else str(place)
        return UnreadableImage(image_id, "") if name == "images" else UnreadableAnnotation(image_id)

    annotations = [read("annotations", *entry) for entry in enumerate(raw.annotations or ())]
    return Document([read("images", *entry) for entry in enumerate(raw.images)], annotations, raw.categories)


def _looks_like_coco(data: bytes) -> bool:
    keys = msgspec.json.decode(data, type=_Keys | list[msgspec.Raw] | str | float | bool | None)
    return isinstance(keys, _Keys) and sum(bool(len(raw)) for raw in msgspec.structs.astuple(keys)) >= 2


def _explain(error: Exception, data: bytes) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if not (position := re.search(r"\(byte (\d+)\)", str(error))):
        return "it is empty or cut off" if "truncated" in str(error) else str(error)
    byte = int(position[1])
    line, near = data.count(b"\n", 0, byte) + 1, data[max(byte - 30, 0) : byte + 15].decode(errors="replace")
    is_no_number = data.startswith((b"NaN", b"Infinity"), byte)  # as Python's json writes them
    problem = "NaN or Infinity" if is_no_number else str(error).removeprefix("JSON is malformed: ")
    return f"{problem} on line {line}, near {near!r}"
