"""What a labelling tool has for each image, as a dataset: figures become objects, and tags the image's labels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from datasets import List, Value

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File
from hfvision.formats.matching.splits import group_by_split, split_of, warn_if_merged
from hfvision.formats.records.class_names import label_finder
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.extra_fields import ExtraFields
from hfvision.formats.records.figures import Figure, figures_object
from hfvision.formats.records.findings import read_all_valid, read_valid, reject, remark
from hfvision.formats.records.images import ExifOrientation, Sample, fixed_columns, image_records
from hfvision.formats.records.labels import labelled_contents, target_column
from hfvision.formats.records.objects import Object, object_column, sides_by_name
from hfvision.items.metainfo import with_classes
from hfvision.shards.schema import Row, corner_fields, image_features, keypoint_fields, mask_fields, object_features
from hfvision.window import Size

LabelType = Literal["objects", "tags"] | None
"""What the items are labelled by. By default that is their tags only if nothing is drawn."""

_BYTES_PER_FIGURE = 200


class Drawing(NamedTuple):
    """All that is annotated on one image. `declared` is the size that `place` states, and with `is_exact` must have."""

    image: File
    place: object
    figures: Sequence[Figure] = ()
    tags: Sequence[str] = ()
    attributes: Mapping[str, Any] = {}
    split: str | None = None
    declared: Size | None = None
    is_exact: bool = True


@dataclass(frozen=True)
class Drawings:
    """`root` is for messages. `listed` are the tool's own classes in its order, and `bones` pairs of keypoints."""

    root: object
    drawings: Sequence[Drawing]
    listed: Sequence[str] = ()
    bones: Sequence[tuple[str, str]] = ()

    def contents(
        self,
        classes: tuple[str, ...],
        label_type: LabelType,
        rotated_boxes: bool | None,
        exif_orientation: ExifOrientation,
    ) -> Contents:
        splits = self._splits()
        drawings = [drawing for own in splits.values() for drawing in own]
        has_figures, has_tags = any(own.figures for own in drawings), any(own.tags for own in drawings)
        if label_type == "tags" or (label_type is None and has_tags and not has_figures):
            return self._by_tags(splits, drawings, classes, exif_orientation)
        return self._by_objects(splits, drawings, classes, rotated_boxes, exif_orientation)

    def _splits(self) -> dict[str, list[Drawing]]:
        seen: dict[tuple[str, str | None], Drawing] = {}
        for drawing in self.drawings:
            split = drawing.split or split_of(drawing.image.folder)
            if (first := seen.setdefault((drawing.image.location, split), drawing)) is not drawing:
                message = f"{drawing.image} is annotated by {first.place} and by {drawing.place}."
                reject("repeated_id", drawing.place, f"{message} Keep one, or name one file with ann_file.")
        if not any(split for _, split in seen):
            warn_if_merged({drawing.image.folder for drawing in seen.values()}, self.root)
        entries = ((split, drawing) for (_, split), drawing in seen.items())
        return group_by_split(entries, lambda drawing: drawing.place, "Move it into the folder of a split.")

    def _names(self, classes: tuple[str, ...], used: Iterable[str]) -> tuple[str, ...]:
        if not (names := classes or (*self.listed, *sorted(set(used) - set(self.listed)))):
            raise DataError(f"Nothing is labelled in {self.root}. Check data_dir, or give `classes`.")
        return names

    def _by_tags(
        self, splits: dict[str, list[Drawing]], drawings: list[Drawing], classes: tuple[str, ...], exif: ExifOrientation
    ) -> Contents:
        names = self._names(classes, (tag for drawing in drawings for tag in drawing.tags))
        label_of, extras = label_finder(names), ExtraFields((drawing.attributes for drawing in drawings), self.root)
        has_several = any(len(set(drawing.tags)) > 1 for drawing in drawings)

        def sample(drawing: Drawing) -> Sample:
            target = target_column((label_of(tag, drawing.place) for tag in drawing.tags), has_several)
            return Sample(drawing.image, fixed_columns(**target, **extras.of(drawing.attributes)))

        samples = {
            split: read_valid(own, sample, "bad_annotation", lambda own: own.place) for split, own in splits.items()
        }
        return labelled_contents(names, has_several, samples, extras.features, exif)

    def _by_objects(
        self,
        splits: dict[str, list[Drawing]],
        drawings: list[Drawing],
        classes: tuple[str, ...],
        rotated_boxes: bool | None,
        exif: ExifOrientation,
    ) -> Contents:
        figures = [figure for drawing in drawings for figure in drawing.figures]
        names, kinds = self._names(classes, (figure.label for figure in figures)), {figure.kind for figure in figures}
        keypoints = tuple(dict.fromkeys(name for figure in figures for name in figure.keypoint_names))
        if len(keypoints) > limits.KEYPOINTS:
            raise DataError(f"{self.root} names more than the limit of {limits.KEYPOINTS:,} keypoints. Correct it.")
        has_masks = bool(kinds - {"box", "turned_box", "pose"})
        is_rotated = "turned_box" in kinds and not has_masks if rotated_boxes is None else rotated_boxes
        fields = (mask_fields() if has_masks else {}) | (corner_fields() if is_rotated else {})
        fields |= keypoint_fields(len(keypoints)) if keypoints else {}
        for figure in figures if not (is_rotated or has_masks) else ():
            if figure.kind == "turned_box":
                message = f"{figure.place} is turned, and becomes the upright box around it."
                remark(
                    "bad_annotation", figure.place, f"{message} To keep the angle, set rotated_boxes=True.", "rotation"
                )
        tags = {"tags": List(Value("string"))} if any(drawing.tags for drawing in drawings) else {}
        extras = ExtraFields((figure.attributes for figure in figures), self.root, tags)
        image_extras = ExtraFields((drawing.attributes for drawing in drawings), self.root, {*extras.features, *tags})
        slots = {name: slot for slot, name in enumerate(keypoints)}
        reader = _ObjectReader(label_finder(names), fields, slots, extras, image_extras, bool(tags))
        samples = {
            split: read_valid(own, reader.sample, "bad_annotation", lambda own: own.place)
            for split, own in splits.items()
        }
        bones = tuple(
            dict.fromkeys((slots[start], slots[end]) for start, end in self.bones if {start, end} <= slots.keys())
        )
        facts = {"keypoint_names": keypoints, "skeleton": bones, **sides_by_name(keypoints)} if keypoints else {}
        objects = object_features(names, fields=fields | extras.features)
        return Contents(
            image_features(image_id=Value("int64"), objects=objects, **tags, **image_extras.features),
            with_classes("rotated_detection" if is_rotated else "detection", names, **facts),
            image_records(samples, exif, with_ids=True),
        )


class _ObjectReader(NamedTuple):
    label_of: Any
    fields: dict[str, Any]
    slots: dict[str, int]
    extras: ExtraFields
    image_extras: ExtraFields
    has_tags: bool

    def sample(self, drawing: Drawing) -> Sample:
        groups: dict[object, list[Figure]] = defaultdict(list)
        for number, figure in enumerate(drawing.figures):
            groups[number if figure.group is None else (figure.label, figure.group)].append(figure)
        objects = list(groups.values())
        read_all_valid(objects, lambda own: self.label_of(own[0].label, own[0].place), lambda own: own[0].place)
        return Sample(
            drawing.image,
            partial(self._columns, drawing, objects),
            drawing.declared,
            str(drawing.place) if drawing.is_exact else "",
            extra_bytes=_BYTES_PER_FIGURE * len(drawing.figures),
            places=[own[0].place for own in objects],
        )

    def _columns(self, drawing: Drawing, objects: list[list[Figure]], size: Size) -> Row:
        if (stated := drawing.declared) and not math.isclose(stated[0] * size[1], stated[1] * size[0], rel_tol=0.05):
            message = (
                f"{drawing.place} was drawn on {stated[1]}x{stated[0]}, but {drawing.image} is {size[1]}x{size[0]}."
            )
            remark("size_mismatch", drawing.place, f"{message} Check that it is the image that was annotated.")

        def read(figures: list[Figure]) -> Object:
            attributes = {name: value for figure in reversed(figures) for name, value in figure.attributes.items()}
            label = self.label_of(figures[0].label, figures[0].place)
            return figures_object(figures, size, label, self.fields, self.slots) | self.extras.of(attributes)

        row = object_column(
            read_all_valid(objects, read, lambda own: own[0].place), (*self.fields, *self.extras.features)
        )
        return row | ({"tags": list(drawing.tags)} if self.has_tags else {}) | self.image_extras.of(drawing.attributes)


def remark_on_unannotated(images: Iterable[File], drawings: Iterable[Drawing], what: str) -> None:
    annotated = {drawing.image.location for drawing in drawings}
    for image in images:
        if image.location not in annotated:
            remark("no_annotation", image, f"{image} is in no {what}, so a build leaves it out.")
