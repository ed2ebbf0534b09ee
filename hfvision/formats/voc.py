"""The Pascal VOC format: its folders and lists, its XML files of boxes and its masks, with those of Pascal Context."""

import re
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from datasets import Image, Value

from hfvision.data.metainfo import IGNORE_INDEX, Color
from hfvision.errors import DataError
from hfvision.formats.ade20k import PALETTE
from hfvision.formats.common.annotations import Annotation, Shape, corners, shape_contents, shape_labels, turned_box
from hfvision.formats.common.class_names import (
    ClassesOption,
    Palette,
    distinct_names,
    given_classes,
    parse_names,
    plain_name,
)
from hfvision.formats.common.declaration import Declaration, Options
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.extra_fields import Cell
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree, Fit, by_paths, by_text
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents, image_files
from hfvision.formats.common.mask_files import read_mask
from hfvision.formats.common.masks import MaskRules, mask_values, semantic_contents
from hfvision.formats.common.objects import ObjectFields, detection_features, instance_objects, object_column
from hfvision.formats.common.pairs import Pair, Stems, find_pairs, fold_name, match_files, path_parts, plain_stems
from hfvision.formats.common.parsers import number, read_lines, read_xml, stated_size, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import Location, Reporter
from hfvision.formats.common.split_lists import PairFinder, apply_loose_lists
from hfvision.formats.common.splits import HELD_OUT, group_by_split, split_of, tells_of_held_out
from hfvision.shards.schema import Row, mask_fields
from hfvision.window import Size

VocYear = Literal[2007, 2008, 2009, 2010, 2011, 2012] | None

_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_CONTEXT_CLASSES = parse_names(
    """
    background, aeroplane, bag, bed, bedclothes, bench, bicycle, bird, boat, book, bottle, building, bus, cabinet,
    car, cat, ceiling, chair, cloth, computer, cow, cup, curtain, dog, door, fence, floor, flower, food, grass,
    ground, horse, keyboard, light, motorbike, mountain, mouse, person, plate, platform, pottedplant, road, rock,
    sheep, shelves, sidewalk, sign, sky, snow, sofa, table, track, train, tree, truck, tvmonitor, wall, water, window,
    wood
    """
)
_YEAR_FOLDER = re.compile(r"(?:^|/)VOC(20\d\d)(?=/|$)", re.IGNORECASE)
_OFFICIAL_STEM = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")
_NO_PHOTOS = re.compile(r"segmentation(class|object)|(segmentation|visuali[sz]ation)[^/]*$", re.IGNORECASE)

FirstPixel = Literal[0, 1]
FIELDS = {"difficult": Value("int8"), "truncated": Value("int8"), "pose": Value("string")}
_FLAGS = {"": 0, "0": 0, "0.0": 0, "false": 0, "no": 0, "unspecified": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
_FLAG = ("[01]", "0 or 1")
_COUNT = (r"0*[1-9]\d*", "a positive whole number")
_TEXT = (".*", "text")
_FILE_FIELDS = {
    **dict.fromkeys(("folder", "filename", "path", "source/database"), _TEXT),
    **dict.fromkeys(("size/width", "size/height", "size/depth"), _COUNT),
    "segmented": _FLAG,
}
_CORNERS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
_OBJECT_FIELDS = {"name": _TEXT, "pose": _TEXT, "truncated": _FLAG, "difficult": _FLAG}
# Official files lack some of the other fields.
_EXPECTED = ("filename", "size/width", "size/height")

_OFFICIAL_NAMES = r"VOC(devkit|trainval|test|20\d\d).*"
# The official photos serve several challenges, and so most are in no list of one.
_PASSED_OVER = r"(^|/)((imagesets|segmentation(class|object)\w*|\w*visuali[sz]ation)/|jpegimages/20[01]\d_\d{6}\.jpg)"
_RELEASES = {
    2007: ("06-Nov-2007", "c52e279531787c972589f7e41ab4ae64"),
    2008: ("14-Jul-2008", "2629fa636546599198acfcfbfcf1904a"),
    2009: ("11-May-2009", "a3e00b113cfcfebf17e343f59da3caa1"),
    2010: ("03-May-2010", "da459979d0c395079b5c75ee67908abb"),
    2011: ("25-May-2011", "6c3384ef61512963050cb5d687e5bf1e"),
    2012: ("11-May-2012", "6cd6e144f989b92b3379bac3b3de84fd"),
}


def label_color(label: int) -> Color:
    """Return a label's colour in VOC's masks: its bits are dealt to the channels, from the highest bit down."""
    red, green, blue = (sum((label >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3))
    return red, green, blue


def _select_year(files: FileTree, year: int | None) -> tuple[list[File], bool]:
    """Return the files without those of other years, and whether they lie in a folder such as VOC2012."""
    years = {folder: _year_of(f"{files.root.name}/{folder}") for folder in {file.folder for file in files}}
    found = sorted(set(filter(None, years.values())))
    if found and (year not in found if year else len(found) > 1):
        raise DataError(f"{files.root} holds VOC {' and '.join(map(str, found))}. Choose among them with year.")
    return [file for file in files if not year or years[file.folder] in (None, year)], bool(found)


def _year_of(folder: str) -> int | None:
    years = _YEAR_FOLDER.findall(folder)
    return int(years[-1]) if years else None


def _find_splits(
    tree: FileTree, files: list[File], annotations: list[File], list_folder: str, unlabelled_test: bool
) -> dict[str, list[Pair]]:
    """Pair the files, and split them by the lists in ImageSets/`list_folder`, or else by folders or other lists.

    With `unlabelled_test`, test images need no annotation. Otherwise a test split with none is left out.
    """
    report = tree.report
    images = _find_photos(files)
    texts = [file for file in files if file.suffix == ".txt" and file.folder_name in (list_folder, "imagesets")]
    lists = [(split, file) for file in texts if (split := split_of(file.stem, alone=True))]
    if not lists:
        folders = dict.fromkeys(("image_dir", "ann_dir"))
        by_name = find_pairs(tree, folders, lambda *_: images, lambda *_: plain_stems(annotations))
        by_folders = apply_loose_lists(by_name).annotated_splits()
        _report_unread_lists(texts, report, holds_out=not by_folders.keys().isdisjoint(HELD_OUT))
        return by_folders
    splits = {}
    for split, rivals in group_by_split(lists, str, "", report).items():
        single_file(rivals, f"the list of the {split} split")
        if not tree.wants(split):
            continue
        root = re.split("(?i)imagesets/", rivals[0].path)[0]
        near = {file: stem for file, stem in images.items() if file.path.startswith(root)}
        partners = match_files(near, plain_stems(file for file in annotations if file.path.startswith(root)), report)
        finder = PairFinder(Pair(image, partners.get(image), stem) for image, stem in near.items())
        pairs = finder.read_list(read_lines(rivals[0]), report, None)
        if split != "test" or any(pair.annotation for pair in pairs.values()):
            for line, pair in list(pairs.items()):
                if not pair.annotation and not (split == "test" and unlabelled_test):
                    message = f"{line} names {pair.stem!r}, which has no annotation file. Add it, or take the line out."
                    report.error("no_annotation", line, message)
                    del pairs[line]
        elif not unlabelled_test:
            continue
        splits[split] = list(pairs.values())
    listed = {pair.annotation for pairs in splits.values() for pair in pairs}
    if all(tree.wants(split) for split, _ in lists) and (rest := [file for file in annotations if file not in listed]):
        problem = f"{len(rest)} annotation file(s) are in no list of a split, so a build leaves them out"
        report.account_for(*rest)
        report.warning("left_out", rest[0], f"{problem}: {rest[0]}, ...")
    return splits


def _report_unread_lists(lists: list[File], report: Reporter, holds_out: bool) -> None:
    """Warn of lists whose names are no splits. Refuse one such as eval.txt, whose images would be trained on."""
    names = ", ".join(map(str, lists[:5]))
    problem = f"The lists {names} are not read as splits, since no name is that of one."
    message = f"{problem} Name them train.txt, val.txt or test.txt, or take them out."
    if not holds_out and any(tells_of_held_out(file.stem) for file in lists):
        report.error("unclear_split", lists[0], message, whole_file=True)
    elif len(lists) > 1:
        report.warning("unclear_split", lists[0], message)


def _find_photos(files: list[File]) -> Stems:
    images = [file for file in image_files(files) if not _NO_PHOTOS.search(file.folder)]
    return plain_stems([file for file in images if "jpegimages/" in file.path.lower()] or images)


class VocFile(NamedTuple):
    """One annotation file. `size` is None where it gives none, or 0."""

    size: Size | None
    database: str
    shapes: list[Shape]


def read_annotation(file: File, origin: FirstPixel, report: Reporter) -> VocFile:
    """Parse one XML file. `origin` is the number of its first pixel."""
    root = read_xml(file)
    if root.tag != "annotation":
        message = f"{file} starts with <{root.tag}>, not <annotation>. Export it in the VOC format, or move it."
        raise DataError(message).about("voc_structure")
    for wrapper in root.findall("*//object/.."):
        message = f"{file} has objects inside <{wrapper.tag}>. Put them directly into <annotation>."
        raise DataError(message).about("voc_structure")
    if report.is_checking:
        _check_structure(root, file, report)
    size = stated_size(_text(root, "size/height"), _text(root, "size/width"), file)
    # Direct children only: a person's <part> has a name and a box too.
    placed = ((element, Location(file, f"object {i}")) for i, element in enumerate(root.findall("object"), 1))
    objects = report.read_all(placed, lambda pair: _read_object(*pair, origin, report), lambda pair: pair[1])
    return VocFile(size, _text(root, "source/database"), objects)


def _read_object(element: Element, place: Location, origin: FirstPixel, report: Reporter) -> Shape:
    texts = {path: _text(element, path) for path in ("name", *_CORNERS)}
    if lacking := [path for path, text in texts.items() if not text]:
        raise DataError(f"{place} lacks <{lacking[0]}>. Add it, or take the object out.")
    if repeated := [path for path in texts if len(element.findall(path)) > 1]:
        raise DataError(f"{place} has <{repeated[0]}> more than once. Write one <object> for each name and box.")
    name = plain_name(texts.pop("name"))
    fields: dict[str, int | str] = {"pose": _text(element, "pose") or "Unspecified"}
    for flag in ("difficult", "truncated"):
        if (value := _FLAGS.get(_text(element, flag).lower())) is None:
            raise DataError(f"{place}: <{flag}> is 0 or 1, not {_text(element, flag)!r}. Correct it.")
        fields[flag] = value
    box = tuple(number(text, f"{place}, <{path}>") for path, text in texts.items())
    left, top, right, bottom = _count_from_zero(box, place, report) if origin else box
    extras = _read_extras(element)
    is_angle = isinstance(given := extras.get("rotation"), Cell) and type(given.typed()) in (int, float)
    rotation = number(extras.pop("rotation"), f"{place}, rotation") if is_angle else 0.0
    if not rotation % 360 or right < left or bottom < top:
        return Shape("box", name, corners(left, top, right, bottom), place, attributes=extras, fields=fields)
    outline = turned_box(left, top, right, bottom, rotation)
    return Shape("turned_box", name, outline, place, attributes=extras, fields=fields)


def _count_from_zero(box: tuple[float, ...], place: Location, report: Reporter) -> tuple[float, ...]:
    """Move a box's minima, since VOC counts pixels from 1 and includes both ends."""
    left, top, right, bottom = box
    subject = f"{place}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})"
    if report.is_checking and (left == right or top == bottom):
        report.warning("box_empty", place, f"{subject} is empty, or one pixel across. Correct it, or take it out.")
    if min(right, bottom) < 0:  # wholly outside, and a floor would turn it inside out
        return left - 1, top - 1, right, bottom
    if min(left, top) < 0:
        report.warning("box_outside", place, f"{subject} reaches outside the image, so it is clipped.", "")
    return max(left - 1, 0), max(top - 1, 0), right, bottom


def _read_extras(element: Element) -> dict[str, Any]:
    others = (child for child in element if child.tag not in (*_OBJECT_FIELDS, "bndbox", "part", "attributes"))
    extras = {child.tag: _read_nested(child) if len(child) else Cell((child.text or "").strip()) for child in others}
    for attribute in element.findall("attributes/attribute"):
        extras[_text(attribute, "name")] = Cell(_text(attribute, "value"))
    return extras


def _read_nested(element: Element) -> Any:
    if not len(element):
        return (element.text or "").strip()
    if len({child.tag for child in element}) < len(element):
        return [{child.tag: _read_nested(child)} for child in element]
    return {child.tag: _read_nested(child) for child in element}


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _check_structure(root: Element, file: File, report: Reporter) -> None:
    """Note, for a check, each field that is missing or malformed."""
    strict = report.mode == "strict"
    _check_fields(root, Location(file), _FILE_FIELDS, report)
    named = "".join(path_parts(_text(root, "filename"))[-1:])
    if named and fold_name(file.stem) not in (named, named.rpartition(".")[0]):
        message = f"{file} has the <filename> {named!r}, but is paired with the image of its own name. Correct one."
        report.warning("voc_structure", file, message)
    objects = root.findall("object")
    if strict and not objects:
        report.error("voc_structure", file, f"{file} has no <object>. Add one, or take the file out.")
    for position, element in enumerate(objects, 1):
        fields = _OBJECT_FIELDS | dict.fromkeys(_CORNERS, _COUNT if strict else _TEXT)
        _check_fields(element, Location(file, f"object {position}"), fields, report)


def _check_fields(parent: Element, place: Location, fields: dict[str, tuple[str, str]], report: Reporter) -> None:
    strict = report.mode == "strict"
    for path, (pattern, meaning) in fields.items():
        text = _text(parent, path)
        if not text and (strict or path in _EXPECTED):
            message = f"{place} lacks <{path}>. Add it."
            report.warning("voc_structure", place, message, severity="error" if strict else "warning")
        elif text and not re.fullmatch(pattern, text, re.DOTALL | re.ASCII):
            is_error = strict or (path == "segmented" and text.lower() not in ("0.0", "1.0", "true", "false"))
            message = f"{place}: <{path}> is {meaning}, not {text[:40]!r}. Correct it."
            report.warning("voc_structure", place, message, severity="error" if is_error else "warning")


def read_detection(
    files: FileTree,
    *,
    year: VocYear = None,
    classes: ClassesOption = None,
    origin: FirstPixel = 1,
    rotated_boxes: bool = False,
) -> Contents:
    """Read the boxes of the XML files."""
    found, official_folder = _select_year(files, year)
    xmls = [file for file in found if file.suffix == ".xml"]
    if not xmls:
        raise DataError(f"{files.root} holds no VOC annotation file (.xml). Check data_dir.")
    databases = set()

    def read(pair: Pair) -> Annotation:
        xml = pair.annotation
        size, database, shapes = read_annotation(xml, origin, files.report) if xml else (None, "", [])
        databases.add(database)
        return Annotation(pair.image, xml or pair.image, shapes, declared=size)

    pairs = _find_splits(files, found, xmls, "main", unlabelled_test=True)
    splits = files.report.read_splits(pairs, read, attrgetter("annotation"))
    names = tuple(name for name in given_classes(files, classes, "class_names.txt") if name != "_background_")
    is_official = official_folder or any(database.startswith("The VOC") for database in databases)
    if not names and is_official and shape_labels(splits) <= set(_CLASSES):  # also for an excerpt
        palette = map(label_color, range(1, len(_CLASSES) + 1))
        return shape_contents(files, splits, _CLASSES, rotated_boxes, FIELDS, palette=palette)
    return shape_contents(files, splits, names or tuple(sorted(shape_labels(splits))), rotated_boxes, FIELDS)


def read_segmentation(
    files: FileTree,
    *,
    year: VocYear = None,
    classes: ClassesOption = None,
    palette: Palette = None,
    instances: bool = True,
) -> Contents:
    """Read the masks of classes and, with `instances`, the objects of those in SegmentationObject."""
    found, official_folder = _select_year(files, year)
    splits = _find_masks(files, found, "SegmentationClass", "segmentation")
    has_official_names = all(_OFFICIAL_STEM.fullmatch(pair.stem) for pairs in splits.values() for pair in pairs)
    rules = _mask_rules(files, classes, palette, official_folder or has_official_names or year is not None)
    object_masks = _images_under(found, "segmentationobject", "segmentationobjectpng") if instances else []
    if not object_masks:
        return semantic_contents(files, splits, rules)
    masks = {pair.annotation: pair.stem for pairs in splits.values() for pair in pairs if pair.annotation}
    partners = match_files(masks, plain_stems(object_masks), files.report)
    if lacking := [mask for mask in masks if mask not in partners]:
        problem = f"{len(lacking)} of {len(masks)} class masks, such as {lacking[0]}, have no object mask"
        message = f"{problem}, so each of their classes is one crowd. For class masks alone, set instances=False."
        files.report.warning("no_annotation", lacking[0], message)

    def to_sample(image: File, mask: File) -> Sample:
        columns = partial(_read_mask_columns, mask, partners.get(mask), rules)
        return Sample(image, columns, mask=mask, extra_bytes=3 * mask.size)

    samples = {split: [to_sample(image, mask) for image, mask, _ in pairs if mask] for split, pairs in splits.items()}
    columns = {"image_id": Value("int64"), "semantic": Image(), "instance": Image()}
    return image_contents(files, rules.metainfo(), samples, columns | detection_features(rules.classes, mask_fields()))


def read_context(files: FileTree, *, num_classes: Literal[59, 60] = 59) -> Contents:
    """Read Pascal Context, which has the colours of ADE20K. With 59 classes, the background is left out."""
    first = len(_CONTEXT_CLASSES) - num_classes
    rules = MaskRules(_CONTEXT_CLASSES[first:], PALETTE[first : len(_CONTEXT_CLASSES)], reduce_zero_label=bool(first))
    splits = _find_masks(files, _select_year(files, 2010)[0], "SegmentationClassContext", "segmentationcontext")
    return semantic_contents(files, splits, rules)


def _find_masks(tree: FileTree, files: list[File], folder: str, list_folder: str) -> dict[str, list[Pair]]:
    """Pair the photos with the masks in `folder`, and split them."""
    masks = _images_under(files, folder.lower(), f"{folder.lower()}png") or _images_under(files, f"{folder.lower()}npy")
    if not masks:
        raise DataError(f"{tree.root} holds no masks in a folder {folder}. Check data_dir, or use segmentation_folder.")
    return _find_splits(tree, files, masks, list_folder, unlabelled_test=False)


def _images_under(files: list[File], *folders: str) -> list[File]:
    pictures = image_files(files, with_arrays=True)
    return [file for file in pictures if not set(folders).isdisjoint(file.folder.lower().split("/"))]


def _mask_rules(files: FileTree, classes: ClassesOption, palette: Palette, is_official: bool) -> MaskRules:
    names = given_classes(files, classes, "class_names.txt")
    colors = tuple(palette or ())
    if not names and (label_map := files.one("labelmap.txt", "the list of classes")):
        names, listed_colors = _read_label_map(label_map, files.report)
        colors = colors or listed_colors
    if not names and not is_official:
        problem = f"{files.root} has no class_names.txt, so the classes of its masks are not known."
        remedy = "Give `classes`, with the background first, or `year` if they are VOC's own."
        files.report.error("mask_value", files.root, f"{problem} {remedy}", whole_file=True)
    names = names or ("background", *_CLASSES)
    return MaskRules(names, colors or tuple(map(label_color, range(len(names)))), follows_colors=bool(colors))


def _read_label_map(file: File, report: Reporter) -> tuple[tuple[str, ...], tuple[Color, ...]]:
    """Read the classes and colours from CVAT's lines of name:red,green,blue:parts:actions."""
    names = []
    colors = []
    for line in read_lines(file):
        name, levels, *_ = (*line.text.split(":"), "")
        if levels.count(",") != 2:
            raise DataError(f"{line} is not of the form name:red,green,blue. Correct it, or give `classes`.")
        red, green, blue = (whole_number(level, line) for level in levels.split(","))
        if not 0 <= min(red, green, blue) <= max(red, green, blue) <= 255:
            raise DataError(f"{line} has a colour outside 0 to 255. Correct it.")
        names.append(name)
        colors.append((red, green, blue))
    return distinct_names(names, file, report), tuple(colors)


def _read_mask_columns(mask: File, object_mask: File | None, rules: MaskRules, image: RowImage) -> Row:
    """Read the masks and objects of a row. An object has its commonest class.

    Without an object mask each class is one crowd, since its objects must not be learnt as background.
    """
    semantic = rules.labels(mask, image)
    ids = np.full(image.size, IGNORE_INDEX, np.uint16)
    if object_mask:
        ids[:] = mask_values(read_mask(object_mask, image), object_mask, _OBJECT_COLORS)

    def describe(value: int) -> ObjectFields | None:
        labels = semantic[(ids == value) & (semantic != rules.ignore_index)]
        is_object = len(labels) and value not in (0, IGNORE_INDEX)
        return {"category": int(np.bincount(labels).argmax())} if is_object else None

    def describe_crowd(label: int) -> ObjectFields | None:
        return None if label in (0, rules.ignore_index) else {"category": label, "iscrowd": 1}

    found = instance_objects(ids, describe) if object_mask else instance_objects(semantic, describe_crowd)
    return {"semantic": encode_png(semantic), "instance": encode_png(ids)} | object_column(found, mask_fields())


_OBJECT_COLORS = {label_color(value): value for value in range(256)}


def _downloads(options: Options) -> list[Download]:
    """Return a year's archives. Only 2007 has test images that need no login."""
    year = options.get("year") or 2012
    date, checksum = _RELEASES[year]
    site = f"https://thor.robots.ox.ac.uk/pascal/VOC/voc{year}"
    test = Download(f"{site}/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f", ("test",))
    trainval = Download(f"{site}/VOCtrainval_{date}.tar", checksum, ("train", "validation"))
    return [trainval, test] if year == 2007 else [trainval]


_declare = partial(
    Declaration, downloads=_downloads, config_option="year", official_names=_OFFICIAL_NAMES, format="VOC"
)

DATASETS = {
    "voc_detection": _declare(
        read_detection, "boxes", sniff=by_text(".xml", r"<annotation[\s>]"), passes_over=_PASSED_OVER
    ),
    "voc_segmentation": _declare(
        read_segmentation,
        "semantic, masks",
        sniff=by_paths(r"/segmentationclass(png|npy)?/", fit=Fit.FORMAT),
        passes_over=rf"{_PASSED_OVER}|\.xml$|voc2007/jpegimages/",
    ),
    "pascal_context": Declaration(
        read_context,
        "semantic",
        splits=("train", "validation"),
        how_to_get="Its masks are no download: convert trainval_merged.json with MMSegmentation's pascal_context.py, "
        "which writes SegmentationClassContext and ImageSets/SegmentationContext into VOCdevkit/VOC2010.",
        config_option="num_classes",
        sniff=by_paths("/segmentationclasscontext/"),
        official_names=_OFFICIAL_NAMES,
        passes_over=rf"{_PASSED_OVER}|\.xml$|trainval_merged",
    ),
}
