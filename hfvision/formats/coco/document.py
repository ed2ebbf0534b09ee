"""A COCO JSON file as typed structs. Segmentations, most of its bytes, stay unparsed until their row is made."""

import codecs
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.file import File
from hfvision.formats.common.parsers import explain_json_errors
from hfvision.formats.common.report import Location, Reporter

CocoId = int | str
_LooseId = int | float | str
UnknownFields = Mapping[str, Any]
_NULL = msgspec.Raw(b"null")
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Image(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """An entry of `images`. LVIS names its file only by the end of `coco_url`. The last four fields are dropped."""

    id: _LooseId
    file_name: str = ""
    height: int | None = None
    width: int | None = None
    coco_url: Any = None
    flickr_url: Any = None
    license: Any = None
    date_captured: Any = None

    def __post_init__(self) -> None:
        if not self.file_name and isinstance(self.coco_url, str):
            self.file_name = "/".join(self.coco_url.split("/")[-2:])
        if not self.file_name and not isinstance(self, UnreadableImage):
            raise ValueError("Object missing required field `file_name`")
        self.coco_url = self.flickr_url = self.license = self.date_captured = None


class Annotation(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    image_id: _LooseId
    category_id: _LooseId | None = None
    id: _LooseId | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: msgspec.Raw = _NULL
    keypoints: msgspec.Raw = _NULL
    caption: str | None = None
    num_keypoints: Any = None


class _OpenImage(Image, forbid_unknown_fields=False):
    pass


class _OpenAnnotation(Annotation, forbid_unknown_fields=False):
    pass


class UnreadableImage(Image):
    """A placeholder for an image entry whose fault has been reported."""


class UnreadableAnnotation(Annotation):
    """A placeholder for an annotation whose fault has been reported. It keeps `image_id` if that could be read."""


class Category(msgspec.Struct):
    """An entry of `categories`. What is only drawn or named may be anything, so that a flaw there refuses nothing."""

    id: _LooseId
    name: str | int | float | None = None
    supercategory: Any = None
    color: msgspec.Raw = _NULL
    keypoints: Any = None
    skeleton: Any = None
    isthing: Any = None
    frequency: Any = None


@dataclass
class CocoFile:
    """A parsed file, which is that of one split.

    Attributes:
        image_extras, annotation_extras: Each entry's fields that COCO does not define, or empty if no entry has any.
        named_split: What its name or the user calls it, if anything.
        image_files: Once they are found, the file of each image, or None where a fault has been reported.
        labels: Once the classes are known, the label of each category id.
    """

    file: File
    report: Reporter
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category] | None
    has_annotation_list: bool
    image_extras: Sequence[UnknownFields] = ()
    annotation_extras: Sequence[UnknownFields] = ()
    named_split: str | None = None
    image_files: list[File | None] = field(default_factory=list)
    labels: dict[CocoId, int] = field(default_factory=dict)

    def place(self, number: int) -> Location:
        return Location(self.file, f"annotations[{number}] (id {self.annotations[number].id!r})")

    def image_place(self, number: int) -> Location:
        return Location(self.file, f"images[{number}] (id {self.images[number].id!r})")

    def extras_of(self, number: int) -> UnknownFields:
        return self.annotation_extras[number] if self.annotation_extras else {}

    def uses(self, category_id: CocoId) -> bool:
        return any(plain_id(annotation.category_id) == category_id for annotation in self.annotations)


class _PlainDocument(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


class _RawDocument(msgspec.Struct):
    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw] | None = None
    categories: list[Category] | None = None


class _TopLevelKeys(msgspec.Struct):
    images: msgspec.Raw = msgspec.Raw()
    annotations: msgspec.Raw = msgspec.Raw()
    categories: msgspec.Raw = msgspec.Raw()


class _RawExtras(Sequence[UnknownFields]):
    """Each entry's unknown fields, parsed on demand: a dict for each of millions of entries would take gigabytes."""

    def __init__(self, records: list[msgspec.Raw], known: Collection[str]) -> None:
        self._records = records
        self._known = frozenset(known)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: Any) -> Any:
        """Parse one entry's unknown fields. Each of CVAT's `attributes` becomes a field."""
        try:
            fields = _FIELDS.decode(self._records[number])
            extras = {name: msgspec.json.decode(raw) for name, raw in fields.items() if name not in self._known}
        except msgspec.ValidationError:  # the record has been refused
            return {}
        if isinstance(extras.get("attributes"), dict):
            attributes = extras.pop("attributes")
            extras |= {f"attributes_{name}" if name in extras else name: value for name, value in attributes.items()}
        return extras


def plain_id(value: _LooseId | None) -> CocoId:
    """Normalise an id, so that 7, 7.0 and "7" are one. What is no 64-bit integer becomes text."""
    if type(value) is not int:
        text = str(value).strip()
        if not re.fullmatch(r"-?[0-9]{1,19}(\.0*)?", text):
            return text
        value = int(text.partition(".")[0])
    return value if -(2**63) <= value < 2**63 else str(value)


def read_document(file: File, report: Reporter, *, required: bool) -> CocoFile | None:
    """Parse a COCO file. Return None if it is JSON of another kind and not `required`."""
    data = file.read(limits.COCO_JSON).removeprefix(codecs.BOM_UTF8)
    advice = "" if required else " If it is no annotation file, name the right one with ann_file."
    with explain_json_errors(file, data, advice):
        try:
            # Not strict, so that 12.0 and "12" pass as 12.
            plain = msgspec.json.decode(data, type=_PlainDocument, strict=False)
            annotations = plain.annotations
            return CocoFile(file, report, plain.images, annotations or [], plain.categories, annotations is not None)
        except msgspec.ValidationError:
            if _looks_like_coco(data):
                return _parse_each_record(file, data, report)
    if required:
        raise DataError(f"{file} is not a COCO annotation file: it needs the lists images, annotations and categories.")
    return None


def _parse_each_record(file: File, data: bytes, report: Reporter) -> CocoFile:
    """Parse a file that has unknown fields or faults, one record at a time."""
    try:
        raw = msgspec.json.decode(data, type=_RawDocument, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{file} is not valid COCO: {error}. Correct that record.") from None

    def read(name: str, number: int, record: msgspec.Raw) -> Any:
        try:
            return msgspec.json.decode(record, type=_OpenImage if name == "images" else _OpenAnnotation, strict=False)
        except msgspec.ValidationError as error:
            place = Location(file, f"{name}[{number}]")
            report.error("bad_annotation", place, f"{place} is not valid COCO: {error}. Correct that record.")
        fields = msgspec.json.decode(record)
        known = fields.get("id" if name == "images" else "image_id") if isinstance(fields, dict) else None
        image_id = known if isinstance(known, int | float | str) else str(place)
        return UnreadableImage(image_id, "") if name == "images" else UnreadableAnnotation(image_id)

    annotations = [read("annotations", *entry) for entry in enumerate(raw.annotations or ())]
    images = [read("images", *entry) for entry in enumerate(raw.images)]
    document = CocoFile(file, report, images, annotations, raw.categories, raw.annotations is not None)
    document.image_extras = _RawExtras(raw.images, Image.__struct_fields__)
    document.annotation_extras = _RawExtras(raw.annotations or [], Annotation.__struct_fields__)
    return document


def _looks_like_coco(data: bytes) -> bool:
    keys = msgspec.json.decode(data, type=_TopLevelKeys | list[msgspec.Raw] | str | float | bool | None)
    if not isinstance(keys, _TopLevelKeys):
        return False
    # The official lists of test images may have nothing else.
    return sum(bool(len(raw)) for raw in msgspec.structs.astuple(keys)) >= 2 or b'"file_name"' in bytes(keys.images)
