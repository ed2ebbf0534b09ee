"""The annotations of one COCO file, with their masks and keypoints, as the `objects` of rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from hfvision.codecs import rle
from hfvision.data.masks import Polygons, as_patch, stored_shape
from hfvision.data.metainfo import Metainfo
from hfvision.data.rotated_boxes import to_corners
from hfvision.errors import DataError
from hfvision.formats.coco.document import Annotation, Category, CocoFile, CocoId, UnknownFields, plain_id
from hfvision.formats.coco.layout import ImageEntry, stored_id
from hfvision.formats.common import limits
from hfvision.formats.common.extra_fields import Cell, ExtraFields
from hfvision.formats.common.images import RowImage
from hfvision.formats.common.objects import (
    Coordinate,
    ObjectFields,
    box_ring,
    check_outline,
    is_crowd,
    ring_object,
    sides_by_name,
    visibilities,
)
from hfvision.formats.common.report import Reporter
from hfvision.shards.schema import Row
from hfvision.window import Size

_Number = Annotated[float, msgspec.Meta(gt=-limits.NUMBER, lt=limits.NUMBER)]
_KEYPOINTS_DECODER = msgspec.json.Decoder(list[_Number | list[_Number]] | None, strict=False)
_NUMBER_OR_TEXT = re.compile(rb'\d|"\w')


class SegmentationError(ValueError):
    """A segmentation is malformed, or does not fit its image."""


class _Rle(msgspec.Struct):
    counts: list[Annotated[int, msgspec.Meta(ge=0)]] | str
    size: tuple[int, int] | None = None


_SEGMENTATION_DECODER = msgspec.json.Decoder(list[list[Coordinate] | Coordinate] | _Rle | None, strict=False)


class StoredMask(NamedTuple):
    """An object's mask as rings of flat x, y numbers or as a compressed RLE string. Both are empty if it has none."""

    polygons: list[list[float]]
    rle: str

    def measure(self, size: Size) -> tuple[tuple[float, ...], float] | None:
        """Return the xywh box and the area in pixels, or None if there is no mask."""
        shape = stored_shape(self.polygons, self.rle)
        if isinstance(shape, Polygons) and shape.is_blank:
            return None
        patch = as_patch(shape, size)
        left, top, right, bottom = patch.window.xyxy
        if isinstance(shape, Polygons):
            points = np.concatenate(shape.rings)
            left, top = points.min(axis=0).tolist()
            right, bottom = points.max(axis=0).tolist()
        return (left, top, right - left, bottom - top), float(np.count_nonzero(patch.pixels))


def parse_segmentation(raw: msgspec.Raw, size: Size) -> StoredMask:
    """Parse polygons or RLE. Raise SegmentationError if they are malformed, or do not fit an image of `size`."""
    try:
        value = _SEGMENTATION_DECODER.decode(raw)
    except msgspec.ValidationError as error:
        raise SegmentationError(f"its segmentation is neither polygons nor RLE ({error})") from None
    if isinstance(value, _Rle):
        return StoredMask([], _compress_rle(value, size))
    rings = [ring for ring in value or () if isinstance(ring, list)]
    if value and len(rings) != len(value):
        if rings:
            raise SegmentationError("its segmentation mixes rings with single numbers")
        rings = [value]  # one ring without the list around it
    if any(len(ring) % 2 for ring in rings):
        raise SegmentationError("a ring of its polygon has an odd count of numbers, so they are no x, y pairs")
    try:
        check_outline(rings)
    except ValueError as error:
        raise SegmentationError(str(error)) from None
    return StoredMask(rings, "")


def _compress_rle(mask: _Rle, size: Size) -> str:
    if mask.size not in (None, size):
        raise SegmentationError(
            f"its RLE has the size {list(mask.size)}, but the image has [height, width] {list(size)}"
        )
    if len(mask.counts) > limits.RLE_LENGTH:
        raise SegmentationError(f"its RLE is {len(mask.counts):,} long, and the limit is {limits.RLE_LENGTH:,}")
    try:
        runs = rle.expand(mask.counts).tolist() if isinstance(mask.counts, str) else mask.counts
    except ValueError as error:
        raise SegmentationError(f"its RLE cannot be read: {error}") from None
    if min(runs, default=0) < 0:
        raise SegmentationError("its RLE has a run of negative length")
    if sum(runs) != size[0] * size[1]:
        raise SegmentationError(f"the runs of its RLE cover {sum(runs)} pixels, but the image has {size[0] * size[1]}")
    return mask.counts if isinstance(mask.counts, str) else rle.compress(runs, size)


class KeypointSlots:
    """One list of keypoints for all categories, shared by name. An object has visibility 0 in those it lacks."""

    def __init__(self, splits: Iterable[CocoFile]) -> None:
        self._slots: dict[str, int] = {}
        self._skeleton: dict[tuple[int, int], None] = {}
        self._of_category: dict[tuple[object, CocoId], list[int]] = {}
        for split in splits:
            counts = _usual_counts(split)
            for category in split.categories or ():
                category_id = plain_id(category.id)
                self._of_category[split.file, category_id] = self._add(split, category, counts.get(category_id))
        if not self._slots:
            raise DataError(
                f"No annotation in {', '.join(dict.fromkeys(str(file) for file, _ in self._of_category))} has "
                "keypoints. Use coco_detection."
            )

    def __len__(self) -> int:
        return len(self._slots)

    def add_to(self, metainfo: Metainfo) -> Metainfo:
        names = tuple(self._slots)
        fields = {"keypoint_names": names, "skeleton": tuple(self._skeleton)} | sides_by_name(names)
        return msgspec.structs.replace(metainfo, **fields)

    def read(self, split: CocoFile, number: int, report: Reporter) -> list[float]:
        """Return an annotation's flat x, y, visibility for every slot. Raise ValueError if it is malformed."""
        annotation = split.annotations[number]
        slots = self._of_category[split.file, plain_id(annotation.category_id)]
        values = _flat_keypoints(annotation)
        flat = [0.0] * (3 * len(self))
        if values and len(values) != 3 * len(slots):
            raise ValueError(
                f"its keypoints must be x, y and a visibility for each of its category's {len(slots)}, "
                f"not these {len(values)} numbers"
            )
        values[2::3] = visibilities(values[2::3], split.place(number), report)
        for position, slot in enumerate(slots if values else ()):
            flat[3 * slot : 3 * slot + 3] = values[3 * position : 3 * position + 3]
        return flat

    def _add(self, split: CocoFile, category: Category, count: int | None) -> list[int]:
        """Add a category's keypoints and return their slots. `count`, from its annotations, outranks its names."""
        subject = f"{split.file}: the category {category.name!r}"
        names = _keypoint_names(category.keypoints, count, subject, split)
        slots = [self._slots.setdefault(name, len(self._slots)) for name in names]
        if len(self._slots) > limits.KEYPOINTS:
            raise DataError(f"{split.file} names more than the limit of {limits.KEYPOINTS:,} keypoints. Correct it.")
        given = category.skeleton if isinstance(category.skeleton, list) else []
        bones = [bone for bone in map(_parse_bone, given) if bone]
        first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, some tools from 0
        bones = [(start - first, end - first) for start, end in bones if max(start, end) - first < len(slots)]
        if len(bones) < len(given) or (category.skeleton and not given):
            message = f"{subject} has entries in its skeleton that are no pairs of its keypoints. They are not drawn."
            split.report.warning("bad_annotation", split.file, message, "skeleton")
        self._skeleton |= dict.fromkeys((slots[start], slots[end]) for start, end in bones)
        return slots


def _flat_keypoints(annotation: Annotation) -> list[float]:
    """Return an annotation's keypoints flat, also where the file has a list for each."""
    values = _KEYPOINTS_DECODER.decode(annotation.keypoints) or []
    return [number for value in values for number in (value if isinstance(value, list) else (value,))]


def _usual_counts(split: CocoFile) -> dict[CocoId, int]:
    """Count the keypoints that most annotations of each category have. Counting commas is quicker than parsing."""
    commas = ((plain_id(a.category_id), bytes(a.keypoints).count(b",")) for a in split.annotations)
    counts = Counter((category, (count + 1) // 3) for category, count in commas if count % 3 == 2)
    return dict(key for key, _ in reversed(counts.most_common()))


def _keypoint_names(given: Any, count: int | None, subject: str, split: CocoFile) -> list[str]:
    """Return `count` distinct keypoint names: those given, or numbers if there are not that many."""
    names = [str(name).strip() for name in given] if isinstance(given, list) else []
    if count not in (None, len(names)):
        message = f"{subject} names {len(names)} keypoints, but its annotations have {count}, so they are numbered."
        split.report.warning("bad_annotation", split.file, f"{message} Name each.", "keypoint names")
        return list(map(str, range(count or 0)))
    if repeated := {name for name, uses in Counter(names).items() if uses > 1}:
        message = f"{subject} has several keypoints named {min(repeated)!r}, so their numbers are added."
        split.report.warning("bad_annotation", split.file, message, "repeated keypoint names")
    return [f"{name} ({slot})" if name in repeated else name for slot, name in enumerate(names)]


def _parse_bone(entry: Any) -> tuple[int, int] | None:
    try:
        start, end = msgspec.convert(entry, tuple[int, int], strict=False)
    except msgspec.ValidationError:
        return None
    return (start, end) if min(start, end) >= 0 else None


@dataclass
class ObjectReader:
    """A reader of one split. `fields` are an object's, with the `extra_fields` that COCO does not define."""

    split: CocoFile
    keypoints: KeypointSlots | None
    fields: tuple[str, ...]
    extra_fields: ExtraFields
    id_type: str
    ignore_iscrowd: bool

    def __post_init__(self) -> None:
        self._has_corners = _has_corners(self.split)

    def check(self) -> None:
        """Report what is wrong with the file as a whole, before any row is read."""
        split = self.split
        used = map(plain_id, {annotation.category_id for annotation in split.annotations})
        if split.report.mode == "raise" and not split.labels.keys() >= set(used):
            split.report.read_each(range(len(split.annotations)), self._find_label)
        if "polygons" in self.fields:
            _report_absent_masks(split)
        if not self.ignore_iscrowd:
            _warn_of_crowds(split)

    def _find_label(self, number: int) -> int:
        category = self.split.annotations[number].category_id
        if (label := self.split.labels.get(plain_id(category))) is None:
            raise DataError(
                f"{self.split.place(number)} has category_id {category!r}, which is not in categories. "
                "Add that category, or correct the annotation."
            )
        return label

    def columns(self, entry: ImageEntry, image: RowImage) -> Row:
        def read(number: int) -> ObjectFields:
            label = self._find_label(number)
            try:
                return self._read_object(number, image.size, image.report) | {"category": label}
            except ValueError as error:
                fault = DataError(f"{self.split.place(number)}, on {entry.key!r}: {error}. Correct it, or take it out.")
                raise fault.about("bad_polygon" if isinstance(error, SegmentationError) else "bad_annotation") from None

        objects = image.report.read_all(entry.numbers, read, self.split.place)
        return {"objects": {field: [values[field] for values in objects] for field in self.fields}}

    def _read_object(self, number: int, size: Size, report: Reporter) -> ObjectFields:
        """Return an annotation's fields, and derive a missing box or area. Raise ValueError if it is malformed."""
        annotation = self.split.annotations[number]
        bbox = annotation.bbox
        area = annotation.area
        if self._has_corners and bbox and len(bbox) == 4 and not _is_area_of_sides(bbox, area):
            bbox = (bbox[0], bbox[1], bbox[2] - bbox[0], bbox[3] - bbox[1])
        found: ObjectFields = {"keypoints": self.keypoints.read(self.split, number, report)} if self.keypoints else {}
        if "polygons" in self.fields or not bbox or area is None:
            segmentation = parse_segmentation(annotation.segmentation, size)
            found |= segmentation._asdict()
            if (not bbox or area is None) and (measured := segmentation.measure(size)):
                bbox = bbox or measured[0]
                area = measured[1] if area is None else area
        if self.keypoints:
            bbox = self._box_of_pose(bbox, found["keypoints"], number, report)
        if not bbox:
            raise ValueError("it has neither a bbox nor a segmentation")
        if len(bbox) != 4 or not sum(map(abs, bbox)) + abs(area or 0) < limits.NUMBER:
            raise ValueError(f"its bbox must be x, y, width, height and its area a number, not {list(bbox)} and {area}")
        if annotation.iscrowd not in (None, 0, 1):
            raise ValueError(f"its iscrowd is 0 or 1, not {annotation.iscrowd}")
        found |= {
            "id": stored_id(number + 1 if annotation.id is None else annotation.id, self.id_type),
            "bbox": [float(value) for value in bbox],
            "area": float(max(bbox[2], 0) * max(bbox[3], 0)) if area is None else area,
        }
        degrees, extras = split_rotation(annotation, self.split.extras_of(number))
        is_marked = annotation.iscrowd and not _is_brush_mask(annotation, extras)
        found["iscrowd"] = int(not self.ignore_iscrowd and bool(is_marked or (extras and is_crowd(extras))))
        if degrees or "corners" in self.fields:
            found = _turn_object(found, degrees, self.split.place(number), "corners" in self.fields, report)
        if "polygons" in self.fields and min(found["bbox"][2:]) > 0 and not _has_segmentation(annotation):
            found["polygons"] = [found.get("corners") or box_ring(found["bbox"])]
            check_outline(found["polygons"])
        return found | self.extra_fields.of(extras)

    def _box_of_pose(
        self, bbox: tuple[float, ...] | None, flat: list[float], number: int, report: Reporter
    ) -> tuple[float, ...]:
        """Return a pose's xywh box. MMPose allows objects without a box, or with a score after it."""
        if bbox and len(bbox) == 5:
            place = self.split.place(number)
            message = f"{place} has a fifth number in its bbox, which is left out."
            report.warning("bad_annotation", place, message, "bbox")
            return bbox[:4]
        if bbox:
            return bbox
        labelled = [flat[at : at + 2] for at in range(0, len(flat), 3) if flat[at + 2]]
        xs, ys = zip(*labelled, strict=True) if labelled else ((0.0,), (0.0,))
        return min(xs), min(ys), max(xs) - min(xs) + bool(labelled), max(ys) - min(ys) + bool(labelled)


def split_rotation(annotation: Annotation, extras: UnknownFields) -> tuple[float, UnknownFields]:
    """Return CVAT's rotation of a box in degrees, and the other extras. A segmentation is already turned."""
    given: Any = extras.get("rotation")
    degrees = Cell(given).typed() if isinstance(given, str) else given
    if type(degrees) not in (int, float) or (degrees and _has_segmentation(annotation)):
        return 0.0, extras
    return float(degrees), {name: value for name, value in extras.items() if name != "rotation"}


def _turn_object(
    found: ObjectFields, degrees: float, place: object, rotated_boxes: bool, report: Reporter
) -> ObjectFields:
    """Return the object with its box turned clockwise about its centre, as CVAT's `rotation` means it.

    Its `bbox` is then the upright one around its `corners`.
    """
    left, top, width, height = found["bbox"]
    if not degrees % 360 or min(width, height) < 0:
        return found | {"corners": box_ring(found["bbox"])}
    if not rotated_boxes:
        message = f"{place} is turned by {degrees:g} degrees, and becomes the upright box around that."
        report.warning("bad_annotation", place, f"{message} To keep the angle, set rotated_boxes=True.", "rotation")
    corners = to_corners(np.array([[left, top, left + width, top + height, -degrees]])).ravel().tolist()
    return found | {"bbox": ring_object(corners, 0)["bbox"], "corners": corners}


def _is_brush_mask(annotation: Annotation, extras: UnknownFields) -> bool:
    """Tell whether CVAT wrote it as RLE, for which it always sets iscrowd. Its real crowds have an attribute."""
    return "occluded" in extras and bytes(annotation.segmentation).startswith(b"{")


def _has_segmentation(annotation: Annotation) -> bool:
    return bool(_NUMBER_OR_TEXT.search(memoryview(annotation.segmentation)))


def _report_absent_masks(split: CocoFile) -> None:
    objects = ((number, found) for number, found in enumerate(split.annotations) if found.category_id is not None)
    without_mask = [number for number, annotation in objects if not _has_segmentation(annotation)]
    if without_mask and len(without_mask) == len(split.annotations):
        message = f"{split.file} has no segmentation, so there are no masks. For boxes, use coco_detection."
        split.report.error("no_annotation", split.file, message, whole_file=True)
        return
    for place in map(split.place, without_mask):
        split.report.warning("no_annotation", place, f"{place} has no segmentation, so its box is its mask.", "mask")


def _warn_of_crowds(split: CocoFile) -> None:
    """Warn if crowds seem to be single objects. In COCO itself, one object in a hundred is a crowd."""
    marked = ((number, annotation) for number, annotation in enumerate(split.annotations) if annotation.iscrowd)
    crowds = sum(not _is_brush_mask(annotation, split.extras_of(number)) for number, annotation in marked)
    if 2 * crowds > len(split.annotations):
        message = (
            f"{crowds} of the {len(split.annotations)} objects in {split.file} are crowds, which evaluation "
            "ignores and most models do not train on. If they are single objects, set ignore_iscrowd=True."
        )
        split.report.warning("crowds", split.file, message)


def _has_corners(split: CocoFile) -> bool:
    """Tell whether the areas show that most boxes are xyxy, not xywh, and warn if so."""
    count = sum(map(_shows_corners, split.annotations))
    if 2 * count <= len(split.annotations):
        return False
    is_proven = count > 1  # one area may fit by chance
    message = (
        f"The areas of {count} of the {len(split.annotations)} objects in {split.file} fit a bbox of two corners, "
        f"{'so it is read as that' if is_proven else 'but it is read as COCO defines it'}. "
        "Other tools take it for x, y, width, height."
    )
    split.report.warning("wrong_scale", split.file, message)
    return is_proven


def _is_area_of_sides(bbox: Sequence[float], area: float | None) -> bool:
    return area is not None and abs(bbox[2] * bbox[3] - area) < 1e-3 * area


def _shows_corners(annotation: Annotation) -> bool:
    """Tell whether the area fits the bbox only as two corners. A mask's area may by chance, so its extent must too."""
    if not (bbox := annotation.bbox) or len(bbox) != 4 or not (area := annotation.area):
        return False
    x, y, third, fourth = bbox
    if not (third > x and abs((third - x) * (fourth - y) - area) < 1e-3 * area < abs(third * fourth - area)):
        return False
    try:
        rings = parse_segmentation(annotation.segmentation, (0, 0)).polygons
    except SegmentationError:  # as any RLE is without the image's size
        return False
    return all(max(ring[::2]) <= third + 1 and max(ring[1::2]) <= fourth + 1 for ring in rings if ring)
