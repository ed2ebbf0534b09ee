"""COCO's panoptic files: a class for every pixel, and an object for each segment of a thing."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

import msgspec
import numpy as np
from datasets import Image, Value

from hfvision.errors import DataError
from hfvision.formats.coco.classes import unify_classes
from hfvision.formats.coco.document import Id, plain_id
from hfvision.formats.coco.entries import Entry, entries, id_type
from hfvision.formats.coco.layout import SplitFile, find_images, find_splits
from hfvision.formats.coco.readers import image_fields_of
from hfvision.formats.files.documents import converted
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.image_finder import ImageFinder
from hfvision.formats.matching.splits import MASK_FOLDERS, PathOption, lies_in
from hfvision.formats.records.contents import Contents, Record
from hfvision.formats.records.findings import remark
from hfvision.formats.records.images import ExifOrientation, encode_png
from hfvision.formats.records.mask_files import read_picture
from hfvision.formats.records.objects import Object, instance_objects, object_column
from hfvision.formats.records.semantic import MaskRules
from hfvision.items.metainfo import Metainfo
from hfvision.items.rasters import present_values
from hfvision.shards.schema import Row, image_features, mask_fields, object_features
from hfvision.window import Size

_VOID = 0
_BYTES_PER_ROW = 10_000


class _Segment(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
    category_id: int | str
    iscrowd: bool | int = 0


class _Annotation(msgspec.Struct):
    file_name: str
    segments_info: list[_Segment]


def read_panoptic(
    files: FileTree,
    *,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    splits = find_splits(files, ann_file, "panoptic", None)
    classes, stems = unify_classes(splits), {split.file.stem for split in splits.values()}
    pictures = [file for file in files.with_outside() if file.suffix == ".png"]
    # Masks lie in a folder that has the name of their file. Images may be PNGs of the same names.
    masks = [file for file in pictures if stems & set(file.folder.split("/")) or lies_in(MASK_FOLDERS, file)]
    rest = files if image_dir else FileTree(files.root, set(files).difference(masks), ())
    images = find_images(rest, splits, image_dir, all_wanted=ann_file is not None)
    ids = id_type(image.id for name in images for image in splits[name].document.images)
    image_fields, finder = image_fields_of(splits.values(), files), ImageFinder(masks or pictures)
    facts = {"things": _things(splits, classes.labels, classes.metainfo), "task": "segmentation"}
    ignore_index = MaskRules(classes.metainfo.classes).ignore_index
    metainfo = msgspec.structs.replace(classes.metainfo, ignore_index=ignore_index, **facts)

    def row(split: str, entry: Entry) -> Row:
        own = entry.row(exif_orientation, ids, image_fields)
        return own | _columns(entry, (own["height"], own["width"]), finder, classes.labels[split], metainfo)

    records = {
        name: [
            Record(entry.file.size + _BYTES_PER_ROW, partial(row, name, entry), entry.file)
            for entry in entries(splits[name], own)
        ]
        for name, own in images.items()
    }
    objects = object_features(metainfo.classes, fields=mask_fields())
    features = image_features(image_id=Value(ids), semantic=Image(), objects=objects, **image_fields.features)
    return Contents(features, metainfo, records, classes.deviating_ids())


def _things(
    splits: Mapping[str, SplitFile], labels: Mapping[str, Mapping[Id, int]], metainfo: Metainfo
) -> tuple[str, ...]:
    things = set()
    for name, split in splits.items():
        for category in split.document.categories or ():
            if category.isthing not in (0, 1):
                raise DataError(f"{split.file}: the category {category.name!r} needs an isthing of 0 or 1. Add it.")
            things |= {labels[name].get(plain_id(category.id))} if category.isthing else set()
    return tuple(name for label, name in enumerate(metainfo.classes) if label in things)


def _columns(entry: Entry, size: Size, finder: ImageFinder, labels: Mapping[Id, int], metainfo: Metainfo) -> Row:
    split = entry.split
    if len(entry.numbers) > 1 or (split.annotations and not entry.numbers):
        place = split.image_place(entry.position)
        raise DataError(f"{place} has {len(entry.numbers)} annotations, not one. Correct that, or take the image out.")
    dtype = np.min_scalar_type(metainfo.ignore_index)
    if not entry.numbers:  # of a test split
        return {"semantic": encode_png(np.full(size, metainfo.ignore_index, dtype))} | object_column([], mask_fields())
    place, extras = split.place(entry.numbers[0]), split.document.annotation_extras
    annotation = converted(extras[entry.numbers[0]] if extras else {}, _Annotation, place)
    file = finder.required(
        [f"{split.file.stem}/{annotation.file_name}", annotation.file_name], split.file.folder, split.named_split, place
    )
    colors = read_picture(file, size, entry.file)
    ids = colors if colors.ndim == 2 else colors.astype(np.int32) @ np.array((1, 2**8, 2**16), np.int32)
    segments, present = {segment.id: segment for segment in annotation.segments_info}, present_values(ids)
    if stray := set(present.tolist()) - segments.keys() - {_VOID}:
        message = f"{file} has the segment {min(stray)}, which {place} does not list. Use the mask that belongs to it."
        raise DataError(message).about("mask_value", file)
    if len(segments) < len(annotation.segments_info):
        raise DataError(f"{place} lists one id for several segments. Give each its own.")
    for absent in segments.keys() - set(present.tolist()):
        remark("bad_mask", place, f"{place} lists the segment {absent}, which {file} does not have.")
    if unknown := [own.category_id for own in segments.values() if plain_id(own.category_id) not in labels]:
        raise DataError(f"{place} has category_id {unknown[0]!r}, which is not in categories. Add that category.")
    label_of = {number: labels[plain_id(segment.category_id)] for number, segment in segments.items()}
    table = np.array([label_of.get(number, metainfo.ignore_index) for number in present.tolist()], dtype)

    def thing(number: int) -> Object | None:
        is_thing = number in label_of and metainfo.classes[label_of[number]] in metainfo.things
        return {"category": label_of[number], "iscrowd": int(bool(segments[number].iscrowd))} if is_thing else None

    objects = object_column(list(instance_objects(ids, thing)), mask_fields())
    return {"semantic": encode_png(table[present.searchsorted(ids)])} | objects
