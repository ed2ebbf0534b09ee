"""Cityscapes: label ids become train ids, and instance ids become objects."""

import re
from functools import partial
from typing import Literal

import msgspec
import numpy as np
from datasets import Image, List, Value

from hfvision.data.metainfo import IGNORE_INDEX, hex_colors
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents
from hfvision.formats.common.mask_files import read_mask
from hfvision.formats.common.masks import MaskRules, mask_values
from hfvision.formats.common.objects import (
    Coordinate,
    ObjectFields,
    check_outline,
    detection_features,
    instance_objects,
    object_column,
)
from hfvision.formats.common.parsers import read_text
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import USUAL_SPLITS, group_by_split, split_of
from hfvision.shards.schema import Row, mask_fields

CityscapesTarget = Literal["semantic", "instance", "polygon", "color"]

# The label id, name and colour of each train id.
_CLASSES = (
    (7, "road", "804080"),
    (8, "sidewalk", "F423E8"),
    (11, "building", "464646"),
    (12, "wall", "66669C"),
    (13, "fence", "BE9999"),
    (17, "pole", "999999"),
    (19, "traffic light", "FAAA1E"),
    (20, "traffic sign", "DCDC00"),
    (21, "vegetation", "6B8E23"),
    (22, "terrain", "98FB98"),
    (23, "sky", "4682B4"),
    (24, "person", "DC143C"),
    (25, "rider", "FF0000"),
    (26, "car", "00008E"),
    (27, "truck", "000046"),
    (28, "bus", "003C64"),
    (31, "train", "005064"),
    (32, "motorcycle", "0000E6"),
    (33, "bicycle", "770B20"),
)
_LABEL_IDS = 34
_FIRST_THING = 24
_IDS_PER_LABEL = 1000
_TRAIN_IDS = {label_id: train_id for train_id, (label_id, _, _) in enumerate(_CLASSES)}
_RULES = MaskRules(
    tuple(name for _, name, _ in _CLASSES),
    hex_colors(" ".join(color for _, _, color in _CLASSES)),
    label_map={label_id: _TRAIN_IDS.get(label_id, IGNORE_INDEX) for label_id in range(_LABEL_IDS)},
)
_ENDINGS = {"semantic": "labelIds.png", "instance": "instanceIds.png", "polygon": "polygons.json", "color": "color.png"}
_TRAIN_IDS_ENDING = "labelTrainIds.png"
_TRAIN_IDS_RULES = MaskRules(_RULES.classes, _RULES.palette)
_IMAGE_ENDING = "_leftimg8bit.png"
_UNANNOTATED_SPLITS = {"fine": ("train_extra", "demo"), "coarse": ("test", "demo")}


class _Polygon(msgspec.Struct):
    label: str
    polygon: list[tuple[Coordinate, Coordinate]]
    deleted: int = 0


class _PolygonFile(msgspec.Struct):
    objects: list[_Polygon]


def read(
    files: FileTree,
    *,
    mode: Literal["fine", "coarse"] = "fine",
    target_type: CityscapesTarget | list[CityscapesTarget] = "semantic",
) -> Contents:
    """Read the images with their semantic masks, and with whatever `target_type` adds."""
    report = files.report
    kinds: set[str] = {"semantic", *([target_type] if isinstance(target_type, str) else target_type)}
    by_name = {file.name.lower(): file for file in files}
    images = [(_find_split(file), file) for file in by_name.values() if file.name.lower().endswith(_IMAGE_ENDING)]
    if not images:
        raise DataError(f"{files.root} holds no *_leftImg8bit.png. Put leftImg8bit_trainvaltest.zip there.")
    _check_masks_without_images(by_name, {split for split, _ in images}, mode, report)
    make_sample = partial(_make_sample, mode, sorted(kinds), by_name)
    splits = {}
    wanted = [entry for entry in images if entry[0] not in _UNANNOTATED_SPLITS[mode]]
    for split, found in group_by_split(wanted, str, "Move it into the folder of a split.", report).items():
        masks = (_annotation_name(image, mode, "semantic", by_name).lower() for image in found)
        if split == "test" and by_name.keys().isdisjoint(masks):
            report.warning("left_out", files.root, f"Left out the test split of {files.root}, which has no masks.")
            continue
        splits[split] = report.read_each(found, make_sample, kind="no_annotation")
    columns = {"semantic": Image()}
    if "instance" in kinds:
        columns |= {"instance": Image()} | detection_features(_RULES.classes, mask_fields())
    if "polygon" in kinds:
        columns["polygons"] = {"label": List(Value("string")), "points": List(List(Value("float64")))}
    if "color" in kinds:
        columns["color"] = Image()
    return image_contents(files, _RULES.metainfo(), splits, columns)


def _check_masks_without_images(
    by_name: dict[str, File], with_images: set[str | None], mode: str, report: Reporter
) -> None:
    """Reject masks that lack their image. Only warn if a whole split lacks them, as train_extra often does."""
    ending = re.compile(rf"_gt{mode}_label(train)?ids\.png$")
    absent = {}
    for name, mask in by_name.items():
        if ending.search(name) and ending.sub(_IMAGE_ENDING, name) not in by_name:
            if (split := _find_split(mask)) is None or split in with_images:
                message = f"{mask} has no image of its name. Unpack the images again, or take it out."
                report.error("missing_image", mask, message)
            else:
                absent[split] = mask
    for split, mask in absent.items():
        message = f"Left out the {split} split, which has masks such as {mask} but none of its images."
        report.warning("left_out", mask, message)


def _find_split(image: File) -> str | None:
    if named := re.search("(?:^|/)(train_extra|demo)(?:Video)?/", image.path):
        return named[1]
    # The archive's own name, trainvaltest, is no split.
    return next(filter(None, (split_of(part, alone=True) for part in reversed(image.folder.split("/")))), None)


def _annotation_name(image: File, mode: str, kind: str, by_name: dict[str, File]) -> str:
    """Return the file name of one kind of an image's annotation. Train ids serve where there are no label ids."""
    start = f"{image.name[: -len(_IMAGE_ENDING)]}_gt{mode.title()}_"
    name = start + _ENDINGS[kind]
    other = start + _TRAIN_IDS_ENDING
    return other if kind == "semantic" and name.lower() not in by_name and other.lower() in by_name else name


def _make_sample(mode: str, kinds: list[str], by_name: dict[str, File], image: File) -> Sample:
    names = {kind: _annotation_name(image, mode, kind, by_name) for kind in kinds}
    for name in names.values():
        if name.lower() not in by_name:
            raise DataError(
                f"{image} has no {name}. Put gtFine_trainvaltest.zip, or gtCoarse.zip for mode='coarse', into data_dir."
            )
    annotations = {kind: by_name[name.lower()] for kind, name in names.items()}
    return Sample(image, partial(_read_columns, annotations), extra_bytes=sum(f.size for f in annotations.values()))


def _read_columns(annotations: dict[str, File], image: RowImage) -> Row:
    mask = annotations["semantic"]
    rules = _TRAIN_IDS_RULES if mask.name.lower().endswith(_TRAIN_IDS_ENDING.lower()) else _RULES
    row: Row = {"semantic": encode_png(rules.labels(mask, image))}
    if file := annotations.get("instance"):
        ids = mask_values(read_mask(file, image), file).astype(np.uint16)
        row["instance"] = encode_png(ids)
        row |= object_column(instance_objects(ids, _describe_instance), mask_fields())
    if file := annotations.get("polygon"):
        row["polygons"] = _read_polygons(file)
    if file := annotations.get("color"):
        row["color"] = encode_png(_read_colors(file, image))
    return row


def _describe_instance(value: int) -> ObjectFields | None:
    """Return the object for an instance id, or None for stuff, caravans and trailers. A bare label id is a crowd."""
    label_id = value // _IDS_PER_LABEL or value
    if label_id < _FIRST_THING or label_id not in _TRAIN_IDS:
        return None
    return {"category": _TRAIN_IDS[label_id], "iscrowd": int(value < _IDS_PER_LABEL)}


def _read_polygons(file: File) -> Row:
    text = read_text(file, limits.ONE_IMAGES_ANNOTATION)
    try:
        objects = msgspec.json.decode(text, type=_PolygonFile, strict=False).objects
        kept = [found for found in objects if not found.deleted]
        rings = [[value for xy in found.polygon for value in xy] for found in kept]
        for ring in rings:
            check_outline([ring])
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is cut off, or is no Cityscapes polygon file: {error}. Get it again.") from None
    return {"label": [found.label for found in kept], "points": rings}


def _read_colors(file: File, image: RowImage) -> np.ndarray:
    colors = read_mask(file, image).values
    if colors.ndim != 3:
        raise DataError(f"{file} is no RGB picture. Get it again, or leave 'color' out of target_type.")
    return colors


DATASETS = {
    "cityscapes": Declaration(
        read,
        "semantic, masks",
        splits=(*USUAL_SPLITS, "train_extra"),
        how_to_get="Log in at https://www.cityscapes-dataset.com/downloads/ and put leftImg8bit_trainvaltest.zip and "
        "gtFine_trainvaltest.zip into one folder, unpacked or not. For mode='coarse', add gtCoarse.zip and "
        "leftImg8bit_trainextra.zip.",
        config_option="mode",
        passes_over=r"_(gtfine|gtcoarse)_|_(left|right)img|_disparity|_camera|_vehicle",
        sniff=by_paths(r"_leftimg8bit\.png$", "_gt(fine|coarse)_"),
    )
}
