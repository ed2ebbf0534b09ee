"""COCO's objects and captions as rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from datasets import List, Value

from hfvision.errors import DataError, warn
from hfvision.formats.coco.classes import unify_classes
from hfvision.formats.coco.document import Id, plain_id
from hfvision.formats.coco.entries import Entry, entries, id_type, stored_id
from hfvision.formats.coco.keypoints import Keypoints
from hfvision.formats.coco.layout import SplitFile, Year, find_images, find_splits
from hfvision.formats.coco.segmentation import SegmentationError, parse_segmentation
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import is_checking, purpose, read_all_valid, warn_or_note
from hfvision.formats.records.images import ExifOrientation
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row, image_features, keypoint_fields, mask_fields, object_features
from hfvision.window import Size

_BYTES_PER_OBJECT = 100


def read_objects(
    detail: Literal["boxes", "masks", "keypoints"],
    files: FileTree,
    *,
    year: Year = None,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    """`detail` is what an object has beside its box."""
    splits = find_splits(files, ann_file, "person_keypoints" if detail == "keypoints" else "instances", year)
    classes = unify_classes(splits)
    keypoints = Keypoints(splits.values()) if detail == "keypoints" else None
    images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    image_ids = id_type(image.id for name in images for image in splits[name].document.images)
    object_ids = id_type(a.id for name in images for a in splits[name].annotations if a.id is not None)
    fields = keypoint_fields(len(keypoints)) if keypoints else mask_fields() if detail == "masks" else {}
    objects = object_features(classes.metainfo.classes, object_ids, **fields)
    records = {
        name: _SplitReader(
            splits[name], classes.labels[name], keypoints, tuple(objects), image_ids, object_ids, exif_orientation
        ).records(image_files)
        for name, image_files in images.items()
    }
    return Contents(
        image_features(image_id=Value(image_ids), objects=objects),
        keypoints.described(classes.metainfo) if keypoints else classes.metainfo,
        records,
        classes.deviating_ids(),
        left_out=tuple(splits.keys() - images.keys()),
    )


@dataclass
class _SplitReader:
    split: SplitFile
    labels: dict[Id, int]
    keypoints: Keypoints | None
    fields: tuple[str, ...]
    image_id_type: str
    object_id_type: str
    exif_orientation: ExifOrientation
    _told_of_short_rings: bool = False

    def records(self, files: list[File | None]) -> list[Record]:
        annotations, with_masks = self.split.annotations, "polygons" in self.fields
        records = []
        for entry in entries(self.split, files):
            mask_bytes = sum(len(annotations[number].segmentation) for number in entry.numbers) if with_masks else 0
            nbytes = entry.file.size + len(entry.numbers) * _BYTES_PER_OBJECT + mask_bytes
            records.append(Record(nbytes, partial(self._row, entry), entry.file, entry.object_place))
        if not purpose() and not self.labels.keys() >= set(map(plain_id, {a.category_id for a in annotations})):
            for number in range(len(annotations)):  # tells sooner than its row would
                self._label(number)
        if with_masks and annotations and all(len(a.segmentation) <= len("null") for a in annotations):
            message = f"{self.split.file} has no segmentation, so all its masks are empty."
            warn_or_note("no_annotation", self.split.file, f"{message} For boxes, use coco_detection.")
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
        row = entry.row(self.exif_orientation, self.image_id_type)

        def read(number: int) -> dict[str, Any]:
            label = self._label(number)
            try:
                return self._object(number, (row["height"], row["width"])) | {"category": label}
            except ValueError as error:
                fault = DataError(f"{self.split.place(number)}, on {entry.key!r}: {error}. Correct it, or take it out.")
                raise fault.about("bad_polygon" if isinstance(error, SegmentationError) else "bad_annotation") from None

        objects = read_all_valid(entry.numbers, read, self.split.place)
        return row | {"objects": {field: [values[field] for values in objects] for field in self.fields}}

    def _object(self, number: int, size: Size) -> dict[str, Any]:
        annotation = self.split.annotations[number]
        bbox, area = annotation.bbox, annotation.area
        values: dict[str, Any] = {"keypoints": self.keypoints.of(self.split, annotation)} if self.keypoints else {}
        if "polygons" in self.fields or not bbox or area is None:
            segmentation = parse_segmentation(annotation.segmentation, size)
            values |= segmentation._asdict()
            self._tell_of_short_rings(number, segmentation.polygons)
            if (not bbox or area is None) and (measured := segmentation.measure(size)):
                bbox, area = bbox or measured[0], measured[1] if area is None else area
        if not bbox:
            raise ValueError("it has neither a bbox nor a segmentation")
        if len(bbox) != 4 or not sum(map(abs, bbox)) + abs(area or 0) < limits.NUMBER:
            raise ValueError(f"its bbox must be x, y, width, height and its area a number, not {list(bbox)} and {area}")
        if annotation.iscrowd not in (None, 0, 1):
            raise ValueError(f"its iscrowd is 0 or 1, not {annotation.iscrowd}")
        return values | {
            "id": stored_id(number + 1 if annotation.id is None else annotation.id, self.object_id_type),
            "bbox": [float(value) for value in bbox],
            "area": float(max(bbox[2], 0) * max(bbox[3], 0)) if area is None else area,
            "iscrowd": int(bool(annotation.iscrowd)),
        }

    def _tell_of_short_rings(self, number: int, rings: list[list[float]]) -> None:
        if not (self._told_of_short_rings or is_checking()) and any(0 < len(ring) < 6 for ring in rings):
            self._told_of_short_rings = True
            warn(f"{self.split.place(number)} has a ring of fewer than three points. Masks ignore all such rings.")


def read_captions(
    files: FileTree,
    *,
    year: Year = None,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    splits = find_splits(files, ann_file, "captions", year)
    images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    ids = id_type(image.id for name in images for image in splits[name].document.images)

    def row(entry: Entry) -> Row:
        captions = [entry.split.annotations[number].caption for number in entry.numbers]
        if None in captions:
            place = entry.split.place(entry.numbers[captions.index(None)])
            raise DataError(f"{place} has no caption. Add one, or name the file of captions with ann_file.")
        return entry.row(exif_orientation, ids) | {"captions": captions}

    records = {
        name: [Record(entry.file.size, partial(row, entry), entry.file) for entry in entries(splits[name], image_files)]
        for name, image_files in images.items()
    }
    features = image_features(image_id=Value(ids), captions=List(Value("string")))
    return Contents(features, Metainfo(task="captioning"), records, left_out=tuple(splits.keys() - images.keys()))
