"""The COCO format: its objects, captions and panoptic files as rows, and LVIS."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np
from datasets import Image, List, Value

from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import present_values
from hfvision.errors import DataError
from hfvision.formats.coco.document import CocoFile, plain_id
from hfvision.formats.coco.layout import (
    CocoYear,
    ImageEntry,
    coco_contents,
    find_images,
    find_splits,
    id_type,
    unify_classes,
)
from hfvision.formats.coco.objects import KeypointSlots, ObjectReader, split_rotation
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.extra_fields import ExtraFields
from hfvision.formats.common.file_tree import FileTree, Fit, Listing, excerpt, has_all
from hfvision.formats.common.images import RowImage, encode_png
from hfvision.formats.common.mask_files import read_mask
from hfvision.formats.common.masks import MaskRules
from hfvision.formats.common.objects import ObjectFields, instance_objects, object_column
from hfvision.formats.common.pairs import ImageFinder
from hfvision.formats.common.parsers import convert_json
from hfvision.formats.common.records import Contents
from hfvision.formats.common.splits import MASK_FOLDERS, PathOption, lies_in
from hfvision.shards.schema import Row, corner_fields, keypoint_fields, mask_fields, object_features

_ID_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")
_NAME_OF_2014 = re.compile(r"^COCO_[a-z]+2014_")
_VOID = 0

# The MD5s of the annotations, the training images and the validation images.
_CHECKSUMS = {
    2014: ("0a379cfc70b0e71301e0f377548639bd", "0da8c0bd3d6becc4dcb32757491aca88", "a3d79f5ed8d289b7a7554ce06a5782b3"),
    2017: ("f4bbac642086de4f52a3fdda2de5fa2c", "cced6f7f71b7629ddf16f17bbcfab6b2", "442b8da7639aecaf257c1dceb8ba8c80"),
}

_MARKS = {
    "instances": r'"category_id"\s*:',
    "person_keypoints": r'"num_keypoints"|"keypoints"\s*:\s*\[\s*["\d]',
    "captions": r'(?s)(?=.*"image_id"\s*:)\A.*"caption"\s*:',
    "panoptic": r'"segments_info"',
}
_OTHER_TASKS = r"(^|/)(instances|captions|person_keypoints|panoptic|stuff|image_info|lvis)_[^/]*(\.json$|/)"
_ANY_COCO = r'"(file_name|coco_url|supercategory)"\s*:|"licenses"\s*:\s*\['


def read_objects(
    detail: Literal["boxes", "masks", "keypoints"],
    files: FileTree,
    *,
    year: CocoYear = None,
    ann_file: PathOption = None,
    image_dir: PathOption = None,
    rotated_boxes: bool = False,
    ignore_iscrowd: bool = False,
) -> Contents:
    """Read the objects of COCO files. `detail` is what an object has beside its box."""
    splits = find_splits(files, ann_file, "person_keypoints" if detail == "keypoints" else "instances", year)
    with_images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    return _object_contents(detail, files, splits, with_images, rotated_boxes, ignore_iscrowd)


def _object_contents(
    detail: Literal["boxes", "masks", "keypoints"],
    files: FileTree,
    all_splits: dict[str, CocoFile],
    splits: dict[str, CocoFile],
    rotated_boxes: bool = False,
    ignore_iscrowd: bool = False,
    id_lists: Collection[str] = (),
) -> Contents:
    """Make a dataset of the objects in `splits`, with the classes of all. `id_lists` are image fields that list ids."""
    metainfo = unify_classes(all_splits.values())
    keypoints = KeypointSlots(all_splits.values()) if detail == "keypoints" else None
    ids = id_type(a.id for split in splits.values() for a in split.annotations if a.id is not None)
    with_extras = (zip(split.annotations, split.annotation_extras, strict=False) for split in splits.values())
    extra_fields = ExtraFields((split_rotation(*pair)[1] for pairs in with_extras for pair in pairs), files)
    image_fields = _image_fields(splits, files, extra_fields.features, id_lists)
    fields = keypoint_fields(len(keypoints)) if keypoints else mask_fields() if detail == "masks" else {}
    metainfo = keypoints.add_to(metainfo) if keypoints else metainfo
    if rotated_boxes:
        fields = fields | corner_fields()
        metainfo = msgspec.structs.replace(metainfo, task="rotated_detection")
    objects = object_features(metainfo.classes, ids, fields | extra_fields.features)
    readers = {
        split.file: ObjectReader(split, keypoints, tuple(objects), extra_fields, ids, ignore_iscrowd)
        for split in splits.values()
    }

    def columns(entry: ImageEntry, image: RowImage) -> Row:
        return readers[entry.split.file].columns(entry, image)

    contents = coco_contents(files, splits, metainfo, {"objects": objects}, columns, image_fields)
    for reader in readers.values():
        reader.check()
    if "train" in splits and not any(split.annotations for split in splits.values()):
        message = f"Nothing is labelled in {splits['train'].file}, so its images count as showing no object."
        files.report.warning("no_annotation", splits["train"].file, f"{message} Export the annotations too.")
    return contents


def _image_fields(
    splits: dict[str, CocoFile], files: FileTree, taken: Collection[str] = (), id_lists: Collection[str] = ()
) -> ExtraFields:
    return ExtraFields((extras for split in splits.values() for extras in split.image_extras), files, taken, id_lists)


def read_captions(
    files: FileTree, *, year: CocoYear = None, ann_file: PathOption = None, image_dir: PathOption = None
) -> Contents:
    splits = find_splits(files, ann_file, "captions", year)
    splits = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    for split in splits.values():
        if lost := {name for extras in split.annotation_extras for name in extras}:
            message = f"Left out the captions' {', '.join(sorted(lost))} in {split.file}."
            files.report.warning("left_out", split.file, message)

    def columns(entry: ImageEntry, _: RowImage) -> Row:
        captions = [entry.split.annotations[number].caption for number in entry.numbers]
        if None in captions:
            place = entry.split.place(entry.numbers[captions.index(None)])
            raise DataError(f"{place} has no caption. Add one, or name the file of captions with ann_file.")
        return {"captions": captions}

    features = {"captions": List(Value("string"))}
    return coco_contents(files, splits, Metainfo(task="captioning"), features, columns, _image_fields(splits, files))


def _is_lvis(name: str, text: str) -> bool:
    """Tell from a file's name and an excerpt whether it belongs to LVIS."""
    return name.lower().startswith("lvis") or has_all(text, '"neg_category_ids"|"instance_count"')


def read_lvis(files: FileTree, *, ann_file: PathOption = None, image_dir: PathOption = None) -> Contents:
    """Read LVIS, passing over what often lies beside it: COCO's annotations, its lists of test images and minival."""
    lvis_files = [file for file in files if file.suffix == ".json" and _is_lvis(file.name, excerpt(file))]
    chosen = [file for file in lvis_files if not re.search("minival|image_info", file.stem)] or lvis_files
    searched = files if ann_file or not chosen else FileTree(files.root, chosen, (), files.report)
    splits = find_splits(searched, ann_file, "instances", None)
    names = {file.name for file in files}
    for image in (image for split in splits.values() for image in split.images):
        if image.file_name not in names:  # version 0.5 has the names of 2014 for the images of 2017
            image.file_name = _NAME_OF_2014.sub("", image.file_name)
    with_images = find_images(files, splits, image_dir, all_wanted=ann_file is not None)
    return _object_contents("masks", files, splits, with_images, id_lists=_ID_LISTS)


class _Segment(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
    category_id: int | str
    iscrowd: bool | int = 0


class _PanopticAnnotation(msgspec.Struct):
    file_name: str
    segments_info: list[_Segment]


def read_panoptic(files: FileTree, *, ann_file: PathOption = None, image_dir: PathOption = None) -> Contents:
    """Read a panoptic dataset as semantic masks of all classes, and objects for the classes that are things."""
    splits = find_splits(files, ann_file, "panoptic", None)
    metainfo = unify_classes(splits.values())
    stems = {split.file.stem for split in splits.values()}
    pictures = [file for file in files.with_outside() if file.suffix == ".png"]
    # Masks lie in a folder that has the name of their file. Images may be PNGs of the same names.
    masks = [file for file in pictures if stems & set(file.folder.split("/")) or lies_in(MASK_FOLDERS, file)]
    rest = files if image_dir else FileTree(files.root, set(files).difference(masks), (), files.report)
    with_images = find_images(rest, splits, image_dir, all_wanted=ann_file is not None)
    finder = ImageFinder(masks or pictures, files.report)
    files.report.account_for(*masks)
    things = _find_things(splits.values(), metainfo.classes)
    ignore_index = MaskRules(metainfo.classes).ignore_index
    metainfo = msgspec.structs.replace(metainfo, task="segmentation", ignore_index=ignore_index, things=things)
    features = {"semantic": Image(), "objects": object_features(metainfo.classes, fields=mask_fields())}
    columns = partial(_read_panoptic_columns, finder, metainfo)
    return coco_contents(files, with_images, metainfo, features, columns, _image_fields(splits, files))


def _find_things(splits: Iterable[CocoFile], classes: tuple[str, ...]) -> tuple[str, ...]:
    things = set()
    for split in splits:
        for category in split.categories or ():
            if category.isthing not in (0, 1):
                raise DataError(f"{split.file}: the category {category.name!r} needs an isthing of 0 or 1. Add it.")
            if category.isthing:
                things.add(split.labels.get(plain_id(category.id)))
    return tuple(name for label, name in enumerate(classes) if label in things)


def _read_panoptic_columns(finder: ImageFinder, metainfo: Metainfo, entry: ImageEntry, image: RowImage) -> Row:
    """Read an image's panoptic mask as the columns `semantic` and `objects`, which has only the things."""
    split = entry.split
    labels = split.labels
    if len(entry.numbers) > 1 or (split.annotations and not entry.numbers):
        place = split.image_place(entry.position)
        raise DataError(f"{place} has {len(entry.numbers)} annotations, not one. Correct that, or take the image out.")
    dtype = np.min_scalar_type(metainfo.ignore_index)
    if not entry.numbers:  # of a test split
        blank = np.full(image.size, metainfo.ignore_index, dtype)
        return {"semantic": encode_png(blank)} | object_column([], mask_fields())
    place = split.place(entry.numbers[0])
    annotation = convert_json(split.extras_of(entry.numbers[0]), _PanopticAnnotation, place)
    names = [f"{split.file.stem}/{annotation.file_name}", annotation.file_name]
    file = finder.require(names, split.file.folder, split.named_split, place)
    colors = read_mask(file, image).values
    ids = colors if colors.ndim == 2 else colors.astype(np.int32) @ np.array((1, 2**8, 2**16), np.int32)
    segments = {segment.id: segment for segment in annotation.segments_info}
    present = present_values(ids)
    if stray := set(present.tolist()) - segments.keys() - {_VOID}:
        message = f"{file} has the segment {min(stray)}, which {place} does not list. Use the mask that belongs to it."
        raise DataError(message).about("mask_value", file)
    if len(segments) < len(annotation.segments_info):
        raise DataError(f"{place} lists one id for several segments. Give each its own.")
    for absent in segments.keys() - set(present.tolist()):
        image.report.warning("bad_mask", place, f"{place} lists the segment {absent}, which {file} does not have.", "")
    if unknown := [part.category_id for part in segments.values() if plain_id(part.category_id) not in labels]:
        raise DataError(f"{place} has category_id {unknown[0]!r}, which is not in categories. Add that category.")
    label_of = {number: labels[plain_id(segment.category_id)] for number, segment in segments.items()}
    table = np.array([label_of.get(number, metainfo.ignore_index) for number in present.tolist()], dtype)

    def describe_thing(number: int) -> ObjectFields | None:
        is_thing = number in label_of and metainfo.classes[label_of[number]] in metainfo.things
        return {"category": label_of[number], "iscrowd": int(bool(segments[number].iscrowd))} if is_thing else None

    objects = object_column(instance_objects(ids, describe_thing), mask_fields())
    return {"semantic": encode_png(table[present.searchsorted(ids)])} | objects


def _downloads(options: Options) -> list[Download]:
    year = options.get("year") or 2017
    site = "http://images.cocodataset.org"
    annotations, train, validation = _CHECKSUMS[year]
    return [
        Download(f"{site}/annotations/annotations_trainval{year}.zip", annotations, ("train", "validation")),
        Download(f"{site}/zips/train{year}.zip", train, ("train",)),
        Download(f"{site}/zips/val{year}.zip", validation, ("validation",)),
    ]


def _find_kinds(listing: Listing) -> set[str]:
    """Return the kinds of annotations in a folder's JSON files. Official names count without a look inside."""
    kinds = {kind for kind in _MARKS if listing.has(rf"/{kind}_(train|val)\w*\.json$")}
    for file, text in listing.excerpts(".json"):
        if _is_lvis(file.name, text):
            kinds.add("lvis")
        elif has_all(text, _MARKS["panoptic"]):
            kinds.add("panoptic")
        else:
            kinds |= {kind for kind, mark in _MARKS.items() if has_all(text, mark)}
            if not kinds and has_all(text, _ANY_COCO):
                kinds.add("instances")
            if has_all(text, r'"segmentation"\s*:\s*(\{|\[\s*[\[\d])'):
                kinds.add("masks")
    return kinds


def _sniff(kind: str, listing: Listing) -> Fit:
    return Fit.FORMAT.when(kind in _find_kinds(listing))


def _declare(read: Callable[..., Contents], task: str, kind: str) -> Declaration:
    sniff = partial(_sniff, kind)
    return Declaration(
        read, task, _downloads, config_option="year", sniff=sniff, format="COCO", passes_over=_OTHER_TASKS
    )


DATASETS = {
    "coco_detection": _declare(partial(read_objects, "boxes"), "boxes", "instances"),
    "coco_segmentation": _declare(partial(read_objects, "masks"), "boxes, masks", "masks"),
    "coco_keypoints": _declare(partial(read_objects, "keypoints"), "boxes, keypoints", "person_keypoints"),
    "coco_captions": _declare(read_captions, "captions", "captions"),
    "coco_panoptic": Declaration(
        read_panoptic,
        "semantic, masks",
        splits=("train", "validation"),
        how_to_get="Get panoptic_annotations_trainval2017.zip from https://cocodataset.org, unpack it and the two "
        "archives in it, and put them beside the images of 2017.",
        sniff=partial(_sniff, "panoptic"),
        format="COCO",
        passes_over=_OTHER_TASKS,
    ),
    "lvis": Declaration(
        read_lvis,
        "boxes, masks",
        splits=("train", "validation"),
        how_to_get="Get its annotations from https://www.lvisdataset.org, and put them beside COCO's images of 2017.",
        sniff=partial(_sniff, "lvis"),
        passes_over=_OTHER_TASKS,
    ),
}
