"""The annotations of one COCO file as the `objects` of rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hfvision.errors import DataError
from hfvision.formats.coco.document import Annotation, Extras, Id, plain_id
from hfvision.formats.coco.entries import Entry, entries, stored_id
from hfvision.formats.coco.keypoints import Keypoints
from hfvision.formats.coco.layout import SplitFile
from hfvision.formats.coco.segmentation import SegmentationError, parse_segmentation
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.records.contents import Record
from hfvision.formats.records.extra_fields import Cell, ExtraFields
from hfvision.formats.records.findings import purpose, read_all_valid, read_valid, remark, warn_or_note
from hfvision.formats.records.images import ExifOrientation
from hfvision.formats.records.objects import Object, turned
from hfvision.shards.schema import Row
from hfvision.window import Size

_BYTES_PER_OBJECT = 100
_NUMBER_OR_TEXT = re.compile(rb'\d|"\w')


@dataclass
class ObjectReader:
    """`fields` are those of an object in a row. `extra_fields` and `image_fields` are what COCO does not define."""

    split: SplitFile
    labels: dict[Id, int]
    keypoints: Keypoints | None
    fields: tuple[str, ...]
    extra_fields: ExtraFields
    image_fields: ExtraFields
    image_id_type: str
    object_id_type: str
    exif_orientation: ExifOrientation
    ignore_iscrowd: bool

    def records(self, files: list[File | None]) -> list[Record]:
        annotations, with_masks = self.split.annotations, "polygons" in self.fields
        records = []
        for entry in entries(self.split, files):
            mask_bytes = sum(len(annotations[number].segmentation) for number in entry.numbers) if with_masks else 0
            nbytes = entry.file.size + len(entry.numbers) * _BYTES_PER_OBJECT + mask_bytes
            records.append(Record(nbytes, partial(self._row, entry), entry.file, entry.object_place))
        if not purpose() and not self.labels.keys() >= set(map(plain_id, {a.category_id for a in annotations})):
            read_valid(range(len(annotations)), self._label, "bad_annotation")  # tells sooner than its row would
        if with_masks:
            _warn_of_absent_masks(self.split)
        if not self.ignore_iscrowd:
            _warn_of_crowds(self.split)
        _warn_of_corners(self.split)
        return records

    def _label(self, number: int) -> int:
        category = self.split.annotations[number].category_id
        if (label := self.labels.get(plain_id(category))) is None:
            raise DataError(
                f"{self.split.place(number)} has category_id {category!r}, which is not in categories. "
                "Add that category, or correct the annotation."
            )
        return label

    def _row(self, entry: Entry) -> Row:
        row = entry.row(self.exif_orientation, self.image_id_type, self.image_fields)

        def read(number: int) -> Object:
            label = self._label(number)
            try:
                return self._object(number, (row["height"], row["width"])) | {"category": label}
            except ValueError as error:
                fault = DataError(f"{self.split.place(number)}, on {entry.key!r}: {error}. Correct it, or take it out.")
                raise fault.about("bad_polygon" if isinstance(error, SegmentationError) else "bad_annotation") from None

        objects = read_all_valid(entry.numbers, read, self.split.place)
        return row | {"objects": {field: [values[field] for values in objects] for field in self.fields}}

    def _object(self, number: int, size: Size) -> Object:
        annotation = self.split.annotations[number]
        bbox, area = annotation.bbox, annotation.area
        found: Object = {"keypoints": self.keypoints.of(self.split, number)} if self.keypoints else {}
        if "polygons" in self.fields or not bbox or area is None:
            segmentation = parse_segmentation(annotation.segmentation, size)
            found |= segmentation._asdict()
            if (not bbox or area is None) and (measured := segmentation.measure(size)):
                bbox, area = bbox or measured[0], measured[1] if area is None else area
        if self.keypoints:
            bbox = self._box_of_pose(bbox, found["keypoints"], number)
        if not bbox:
            raise ValueError("it has neither a bbox nor a segmentation")
        if len(bbox) != 4 or not sum(map(abs, bbox)) + abs(area or 0) < limits.NUMBER:
            raise ValueError(f"its bbox must be x, y, width, height and its area a number, not {list(bbox)} and {area}")
        if annotation.iscrowd not in (None, 0, 1):
            raise ValueError(f"its iscrowd is 0 or 1, not {annotation.iscrowd}")
        found |= {
            "id": stored_id(number + 1 if annotation.id is None else annotation.id, self.object_id_type),
            "bbox": [float(value) for value in bbox],
            "area": float(max(bbox[2], 0) * max(bbox[3], 0)) if area is None else area,
            "iscrowd": int(bool(annotation.iscrowd) and not self.ignore_iscrowd),
        }
        all_extras = self.split.document.annotation_extras
        degrees, extras = rotation_and_rest(annotation, all_extras[number]) if all_extras else (0.0, {})
        if degrees or "corners" in self.fields:
            found = turned(found, degrees, self.split.place(number), "corners" in self.fields)
        return found | self.extra_fields.of(extras)

    def _box_of_pose(self, bbox: tuple[float, ...] | None, flat: list[float], number: int) -> tuple[float, ...]:
        """MMPose reads files whose objects have no box, or a score after it."""
        if bbox and len(bbox) == 5:
            place = self.split.place(number)
            remark("bad_annotation", place, f"{place} has a fifth number in its bbox, which is left out.", "bbox")
            return bbox[:4]
        if bbox:
            return bbox
        labelled = [flat[at : at + 2] for at in range(0, len(flat), 3) if flat[at + 2]]
        xs, ys = zip(*labelled, strict=True) if labelled else ((0.0,), (0.0,))
        return min(xs), min(ys), max(xs) - min(xs) + bool(labelled), max(ys) - min(ys) + bool(labelled)


def rotation_and_rest(annotation: Annotation, extras: Extras) -> tuple[float, Extras]:
    """The degrees by which CVAT has a box turned, and the other extras. A segmentation has been turned already."""
    given: Any = extras.get("rotation")
    degrees = Cell(given).typed() if isinstance(given, str) else given
    if type(degrees) not in (int, float) or (degrees and _has_segmentation(annotation)):
        return 0.0, extras
    return float(degrees), {name: value for name, value in extras.items() if name != "rotation"}


def _has_segmentation(annotation: Annotation) -> bool:
    return bool(_NUMBER_OR_TEXT.search(memoryview(annotation.segmentation)))


def _warn_of_absent_masks(split: SplitFile) -> None:
    bare = [n for n, a in enumerate(split.annotations) if not _has_segmentation(a) and a.category_id is not None]
    if bare and len(bare) == len(split.annotations):
        message = f"{split.file} has no segmentation, so all its masks are empty. For boxes, use coco_detection."
        warn_or_note("no_annotation", split.file, message)
        return
    for place in map(split.place, bare):
        remark("no_annotation", place, f"{place} has no segmentation, so its mask is empty.", "mask")


def _warn_of_crowds(split: SplitFile) -> None:
    """In COCO itself, one object in a hundred is a crowd."""
    crowds = [number for number, annotation in enumerate(split.annotations) if annotation.iscrowd]
    extras = split.document.annotation_extras
    is_from_cvat = bool(crowds and extras) and "occluded" in extras[crowds[0]]
    if is_from_cvat or 2 * len(crowds) > len(split.annotations):
        message = (
            f"{len(crowds)} of the {len(split.annotations)} objects in {split.file} are crowds, which evaluation "
            "ignores and most models do not train on. CVAT marks every brush mask so. If they are single objects, "
            "set ignore_iscrowd=True."
        )
        warn_or_note("crowds", split.file, message)


def _warn_of_corners(split: SplitFile) -> None:
    count = sum(_is_area_of_corners(a.bbox, a.area) for a in split.annotations if a.bbox and a.area)
    if 2 * count > len(split.annotations):
        message = (
            f"The areas of {count} of the {len(split.annotations)} objects in {split.file} show that their bbox is "
            "two corners. It is read as COCO defines it, as x, y, width, height. Convert the boxes."
        )
        warn_or_note("wrong_scale", split.file, message)


def _is_area_of_corners(bbox: Sequence[float], area: float) -> bool:
    if len(bbox) != 4:
        return False
    x, y, third, fourth = bbox
    return third > x and abs((third - x) * (fourth - y) - area) < 1e-3 * area < abs(third * fourth - area)
