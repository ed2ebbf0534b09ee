"""VOC's class and object masks as rows."""

from functools import partial

import numpy as np
from datasets import Image, Value

from hfvision.errors import DataError
from hfvision.formats.files.file import File, only
from hfvision.formats.files.text import read_lines, whole_number
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.pairing import Pair, match, plain_stems
from hfvision.formats.records.class_names import Classes, Palette, distinct_names, given_classes
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.findings import warn_or_note
from hfvision.formats.records.images import ExifOrientation, Sample, encode_png, image_files, image_records
from hfvision.formats.records.mask_files import read_mask
from hfvision.formats.records.objects import Object, instance_objects, object_column
from hfvision.formats.records.semantic import MaskRules, semantic_contents
from hfvision.formats.voc import layout
from hfvision.items.metainfo import IGNORE_INDEX, Color
from hfvision.shards.schema import Row, image_features, mask_fields, object_features
from hfvision.window import Size


def read_segmentation(
    files: FileTree,
    *,
    year: layout.Year = None,
    classes: Classes = None,
    palette: Palette = None,
    instances: bool = True,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    found, official_folder = layout.of_year(files, year)
    splits = find_masks(files, found, "SegmentationClass", "segmentation")
    rules = _rules(files, classes, palette, official_folder)
    object_masks = _images_under(found, "segmentationobject") if instances else []
    if not object_masks:
        return semantic_contents(splits, rules, exif_orientation)
    masks = {pair.annotation: pair.stem for pairs in splits.values() for pair in pairs if pair.annotation}
    partners = match(masks, plain_stems(object_masks))
    if lacking := [mask for mask in masks if mask not in partners]:
        warn_or_note(
            "no_annotation",
            lacking[0],
            f"{len(lacking)} of {len(masks)} class masks, such as {lacking[0]}, have no object mask, so their images "
            "have no instances. For class masks alone, set instances=False.",
        )

    def sample(image: File, mask: File) -> Sample:
        columns = partial(_columns, image, mask, partners.get(mask), rules)
        return Sample(image, columns, mask=mask, extra_bytes=3 * mask.size)

    samples = {split: [sample(image, mask) for image, mask, _ in pairs if mask] for split, pairs in splits.items()}
    objects = object_features(rules.classes, fields=mask_fields())
    features = image_features(image_id=Value("int64"), semantic=Image(), instance=Image(), objects=objects)
    return Contents(features, rules.metainfo(), image_records(samples, exif_orientation, with_ids=True))


def find_masks(tree: FileTree, files: list[File], folder: str, list_folder: str) -> dict[str, list[Pair]]:
    masks = _images_under(files, folder.lower(), f"{folder.lower()}png")
    if not masks:
        raise DataError(f"{tree.root} holds no masks in a folder {folder}. Check data_dir, or use segmentation_folder.")
    return layout.find_splits(tree, files, masks, list_folder, unlabelled_test=False)


def _images_under(files: list[File], *folders: str) -> list[File]:
    return [file for file in image_files(files) if not set(folders).isdisjoint(file.folder.lower().split("/"))]


def _rules(files: FileTree, classes: Classes, palette: Palette, official_folder: bool) -> MaskRules:
    names, colors = given_classes(files, classes, "class_names.txt"), tuple(palette or ())
    if not names and (label_map := only(files.named("labelmap.txt"), "the list of classes")):
        names, listed_colors = _read_label_map(label_map)
        colors = colors or listed_colors
    if not names and not official_folder:
        warn_or_note(
            "mask_value",
            files.root,
            f"{files.root} has no class_names.txt, so its masks are taken to have VOC's classes. "
            "If not, give `classes`.",
        )
    names = names or ("background", *layout.CLASSES)
    return MaskRules(names, colors or tuple(map(layout.color, range(len(names)))))


def _read_label_map(file: File) -> tuple[tuple[str, ...], tuple[Color, ...]]:
    """CVAT's lines of name:red,green,blue:parts:actions."""
    names, colors = [], []
    for line in read_lines(file):
        name, levels, *_ = (*line.text.split(":"), "")
        if levels.count(",") != 2:
            raise DataError(f"{line} is not of the form name:red,green,blue. Correct it, or give `classes`.")
        red, green, blue = (whole_number(level, line) for level in levels.split(","))
        if not 0 <= min(red, green, blue) <= max(red, green, blue) <= 255:
            raise DataError(f"{line} has a colour outside 0 to 255. Correct it.")
        names.append(name)
        colors.append((red, green, blue))
    return distinct_names(names, file), tuple(colors)


def _columns(image: File, mask: File, object_mask: File | None, rules: MaskRules, size: Size) -> Row:
    """An object has the class that most of its pixels have. Without an object mask, all is void."""
    semantic, ids = rules.labels(mask, size, image), np.full(size, IGNORE_INDEX, np.uint16)
    if object_mask:
        ids[:] = read_mask(object_mask, size, image, _OBJECT_COLORS)

    def describe(value: int) -> Object | None:
        labels = semantic[(ids == value) & (semantic != rules.ignore_index)]
        is_object = len(labels) and value not in (0, IGNORE_INDEX)
        return {"category": int(np.bincount(labels).argmax())} if is_object else None

    objects = object_column(list(instance_objects(ids, describe)), mask_fields())
    return {"semantic": encode_png(semantic), "instance": encode_png(ids)} | objects


_OBJECT_COLORS = {layout.color(value): value for value in range(256)}
