"""COCO's object instances as rows."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from datasets import Value

from hfvision.builders.coco.classes import unify_classes
from hfvision.builders.coco.document import Annotation, Id, Image, plain_id
from hfvision.builders.coco.layout import SplitFile, find_images, find_splits
from hfvision.builders.coco.segmentation import parse_segmentation
from hfvision.builders.contents import Contents, Record
from hfvision.builders.files import File, FileTree
from hfvision.builders.images import ExifOrientation, image_row
from hfvision.builders.splits import PathOption
from hfvision.errors import DataError, warn
from hfvision.items.window import Size
from hfvision.shards.schema import Row, image_features, mask_fields, object_features

_BYTES_PER_OBJECT = 100


def read_detection(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    return _read(files, ann_file, image_dir, exif_orientation, with_masks=False)


def read_segmentation(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    return _read(files, ann_file, image_dir, exif_orientation, with_masks=True)


def _read(
    files: FileTree, ann_file: PathOption, image_dir: PathOption, exif_orientation: ExifOrientation, with_masks: bool
) -> Contents:
    splits = find_splits(files, ann_file)
    classes = unify_classes(splits)
    images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    documents = [splits[name].document for name in images]
    image_id_type = _id_type(image.id for document in documents for image in document.images)
    object_id_type = _id_type(a.id for document in documents for a in document.annotations or () if a.id is not None)
    objects = object_features(classes.metainfo.classes, object_id_type, **(mask_fields() if with_masks else {}))
    records = {
        name: _SplitReader(
            splits[name], classes.labels[name], tuple(objects), image_id_type, object_id_type, exif_orientation
        ).records(image_files)
        for name, image_files in images.items()
    }
    features = image_features(image_id=Value(image_id_type), objects=objects)
    return Contents(
        features, classes.metainfo, records, classes.deviating_ids(), left_out=tuple(splits.keys() - images.keys())
    )


def _id_type(ids: Iterable[int | float | str]) -> str:
    return "int64" if all(isinstance(plain_id(value), int) for value in ids) else "string"


def _stored_id(value: int | float | str, id_type: str) -> Id:
    return str(value) if id_type == "string" else plain_id(value)


@dataclass
class _SplitReader:
    split: SplitFile
    labels: dict[Id, int]
    fields: tuple[str, ...]
    image_id_type: str
    object_id_type: str
    exif_orientation: ExifOrientation
    _told_of_short_rings: bool = False

    def records(self, files: list[File]) -> list[Record]:
        images, annotations = self.split.document.images, self.split.document.annotations or []
        groups = self._group(images, annotations)
        with_masks = "polygons" in self.fields
        if (
            with_masks
            and annotations
            and all(len(annotation.segmentation) <= len("null") for annotation in annotations)
        ):
            warn(f"{self.split.file} has no segmentation, so all its masks are empty. For boxes, use coco_detection.")
        uses = Counter(image.file_name for image in images)
        records = []
        for image, file, numbers in zip(images, files, groups, strict=True):
            key = image.file_name if uses[image.file_name] == 1 else f"{image.file_name}#{image.id}"
            mask_bytes = sum(len(annotations[number].segmentation) for number in numbers) if with_masks else 0
            nbytes = file.size + len(numbers) * _BYTES_PER_OBJECT + mask_bytes
            records.append(Record(nbytes, partial(self._row, image, file, key, numbers)))
        return records

    def _group(self, images: list[Image], annotations: list[Annotation]) -> list[list[int]]:
        """For each image, the positions of its annotations. Their own ids are not relied on: they often repeat."""
        groups: dict[Id, list[int]] = {}
        for number, image in enumerate(images):
            if (image_id := plain_id(image.id)) in groups:
                raise DataError(
                    f"{self.split.file}: images[{number}] ({image.file_name!r}) repeats the id {image.id!r}, so "
                    "annotations cannot be told apart. Give each image its own id."
                )
            groups[image_id] = []
        for number, annotation in enumerate(annotations):
            if (group := groups.get(plain_id(annotation.image_id))) is None:
                raise DataError(
                    f"{self._place(number)} has image_id {annotation.image_id!r}, which is not in images. "
                    "Add that image, or take the annotation out."
                )
            if plain_id(annotation.category_id) not in self.labels:
                raise DataError(
                    f"{self._place(number)} has category_id {annotation.category_id!r}, which is not in categories. "
                    "Add that category, or correct the annotation."
                )
            group.append(number)
        return list(groups.values())

    def _row(self, image: Image, file: File, key: str, numbers: list[int]) -> Row:
        declared = (image.height, image.width) if image.height and image.width else None
        row = image_row(file, key, self.exif_orientation, declared, f"{self.split.file} (image id {image.id!r})")
        objects = []
        for number in numbers:
            try:
                objects.append(self._object(number, (row["height"], row["width"])))
            except ValueError as error:
                raise DataError(f"{self._place(number)}, on {key!r}: {error}. Correct it, or take it out.") from None
        row["image_id"] = _stored_id(image.id, self.image_id_type)
        row["objects"] = {field: [values[field] for values in objects] for field in self.fields}
        return row

    def _object(self, number: int, size: Size) -> dict[str, Any]:
        annotation = self._annotation(number)
        bbox, area = annotation.bbox, annotation.area
        values: dict[str, Any] = {}
        if "polygons" in self.fields or not bbox or area is None:
            segmentation = parse_segmentation(annotation.segmentation, size)
            values = segmentation._asdict()
            self._tell_of_short_rings(number, segmentation.polygons)
            if (not bbox or area is None) and (measured := segmentation.measure(size)):
                bbox, area = bbox or measured[0], measured[1] if area is None else area
        if not bbox:
            raise ValueError("it has neither a bbox nor a segmentation")
        if len(bbox) != 4 or not math.isfinite(sum(bbox) + (area or 0)):
            raise ValueError(f"its bbox must be x, y, width, height and its area a number, not {list(bbox)} and {area}")
        return values | {
            "id": _stored_id(number + 1 if annotation.id is None else annotation.id, self.object_id_type),
            "bbox": [float(value) for value in bbox],
            "category": self.labels[plain_id(annotation.category_id)],
            "area": float(max(bbox[2], 0) * max(bbox[3], 0)) if area is None else area,
            "iscrowd": int(bool(annotation.iscrowd)),
        }

    def _tell_of_short_rings(self, number: int, rings: list[list[float]]) -> None:
        if not self._told_of_short_rings and any(0 < len(ring) < 6 for ring in rings):
            self._told_of_short_rings = True
            warn(f"{self._place(number)} has a ring of fewer than three points. Masks ignore all such rings.")

    def _annotation(self, number: int) -> Annotation:
        return (self.split.document.annotations or [])[number]

    def _place(self, number: int) -> str:
        return f"{self.split.file}: annotations[{number}] (id {self._annotation(number).id!r})"
