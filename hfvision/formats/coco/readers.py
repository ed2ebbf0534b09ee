"""COCO's objects and captions as rows."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Literal

import msgspec
from datasets import List, Value

from hfvision.errors import DataError
from hfvision.formats.coco.classes import unify_classes
from hfvision.formats.coco.entries import Entry, entries, id_type
from hfvision.formats.coco.keypoints import Keypoints
from hfvision.formats.coco.layout import SplitFile, Year, find_images, find_splits
from hfvision.formats.coco.objects import ObjectReader, rotation_and_rest
from hfvision.formats.files.file import File
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.splits import PathOption
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.extra_fields import ExtraFields
from hfvision.formats.records.findings import warn_or_note
from hfvision.formats.records.images import ExifOrientation
from hfvision.formats.records.leaks import warn_of_split_fields
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row, corner_fields, image_features, keypoint_fields, mask_fields, object_features


def read_objects(
    detail: Literal["boxes", "masks", "keypoints"],
    files: FileTree,
    *,
    year: Year = None,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
    rotated_boxes: bool = False,
    ignore_iscrowd: bool = False,
) -> Contents:
    """`detail` is what an object has beside its box."""
    splits = find_splits(files, ann_file, "person_keypoints" if detail == "keypoints" else "instances", year)
    images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    return object_contents(detail, files, splits, images, exif_orientation, rotated_boxes, ignore_iscrowd)


def object_contents(
    detail: Literal["boxes", "masks", "keypoints"],
    files: FileTree,
    splits: dict[str, SplitFile],
    images: dict[str, list[File | None]],
    exif_orientation: ExifOrientation,
    rotated_boxes: bool = False,
    ignore_iscrowd: bool = False,
    id_lists: Collection[str] = (),
) -> Contents:
    """`id_lists` are the fields of images that list category ids."""
    classes = unify_classes(splits)
    keypoints = Keypoints(splits.values()) if detail == "keypoints" else None
    read = [splits[name] for name in images]
    _warn_of_split_fields(splits)
    image_ids = id_type(image.id for split in read for image in split.document.images)
    object_ids = id_type(a.id for split in read for a in split.annotations if a.id is not None)

    with_extras = (zip(split.annotations, split.document.annotation_extras, strict=False) for split in read)
    extra_fields = ExtraFields((rotation_and_rest(*pair)[1] for pairs in with_extras for pair in pairs), files.root)
    image_fields = image_fields_of(read, files, extra_fields.features, id_lists)
    fields = keypoint_fields(len(keypoints)) if keypoints else mask_fields() if detail == "masks" else {}
    metainfo = keypoints.described(classes.metainfo) if keypoints else classes.metainfo
    if rotated_boxes:
        fields, metainfo = fields | corner_fields(), msgspec.structs.replace(metainfo, task="rotated_detection")
    objects = object_features(metainfo.classes, object_ids, fields | extra_fields.features)

    settings = (tuple(objects), extra_fields, image_fields, image_ids, object_ids, exif_orientation, ignore_iscrowd)
    records = {
        name: ObjectReader(splits[name], classes.labels[name], keypoints, *settings).records(image_files)
        for name, image_files in images.items()
    }
    features = image_features(image_id=Value(image_ids), objects=objects, **image_fields.features)
    return Contents(features, metainfo, records, classes.deviating_ids())


def _warn_of_split_fields(splits: dict[str, SplitFile]) -> None:
    if train := splits.get("train"):
        warn_of_split_fields(train.document.image_extras, train.file)


def image_fields_of(
    splits: Iterable[SplitFile], files: FileTree, taken: Collection[str] = (), id_lists: Collection[str] = ()
) -> ExtraFields:
    return ExtraFields(
        (extras for split in splits for extras in split.document.image_extras), files.root, taken, id_lists
    )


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
    image_fields = image_fields_of(splits.values(), files)
    _warn_of_split_fields(splits)
    for split in splits.values():
        if lost := {name for extras in split.document.annotation_extras for name in extras}:
            warn_or_note("left_out", split.file, f"Left out the captions' {', '.join(sorted(lost))} in {split.file}.")

    def row(entry: Entry) -> Row:
        captions = [entry.split.annotations[number].caption for number in entry.numbers]
        if None in captions:
            place = entry.split.place(entry.numbers[captions.index(None)])
            raise DataError(f"{place} has no caption. Add one, or name the file of captions with ann_file.")
        return entry.row(exif_orientation, ids, image_fields) | {"captions": captions}

    records = {
        name: [Record(entry.file.size, partial(row, entry), entry.file) for entry in entries(splits[name], image_files)]
        for name, image_files in images.items()
    }
    features = image_features(image_id=Value(ids), captions=List(Value("string")), **image_fields.features)
    return Contents(features, Metainfo(task="captioning"), records)
