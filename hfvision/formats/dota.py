"""DOTA's oriented objects: four corners in pixels, a class name, and maybe a difficulty."""

import re

from datasets import Value

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common.class_names import ClassesOption, given_classes, label_finder, plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import ExifOrientation, Sample, find_label_files
from hfvision.formats.common.objects import ObjectFields, detection_contents, fixed_objects, ring_object
from hfvision.formats.common.pairs import Pair
from hfvision.formats.common.parsers import Line, number, read_label_lines, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import read_all_valid, read_valid
from hfvision.formats.common.split_lists import apply_loose_lists
from hfvision.formats.common.splits import USUAL_SPLITS, PathOption
from hfvision.shards.schema import corner_fields

_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter", "container-crane", "airport", "helipad"),
)
_CLASSES_BY_VERSION = (15, 16, 18)
_HEADERS = ("imagesource", "gsd", "acquisition")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_FIELDS = {**corner_fields(), "difficult": Value("int8")}

_DotaObject = tuple[Line, list[float], str, int]


def read(
    files: FileTree,
    *,
    image_dir: PathOption = None,
    ann_dir: PathOption = None,
    classes: ClassesOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    pairs = apply_loose_lists(files, find_label_files(files, image_dir, ann_dir))
    splits = pairs.annotated_splits(keep_unlabelled_splits=True)
    label_files = (pair.annotation for pairs in splits.values() for pair in pairs)
    objects = dict(read_valid(label_files, lambda file: (file, _read_objects(file)), "bad_annotation"))
    used = {name for found in objects.values() for _, _, name, _ in found}
    names = given_classes(files, classes) or infer_classes(used)
    label_of = label_finder(names)

    def to_object(found: _DotaObject) -> ObjectFields:
        line, corners, name, difficult = found
        return ring_object(corners, label_of(name, line), corners=corners, difficult=difficult)

    def to_sample(pair: Pair) -> Sample:
        fields = read_all_valid(objects[pair.annotation], to_object, lambda found: found[0])
        return Sample(pair.image, fixed_objects(fields, _FIELDS), annotation=pair.annotation)

    samples = {
        split: read_valid((pair for pair in pairs if pair.annotation in objects), to_sample, "bad_annotation")
        for split, pairs in splits.items()
    }
    return detection_contents(with_classes("rotated_detection", names), samples, exif_orientation, _FIELDS)


def infer_classes(used: set[str]) -> tuple[str, ...]:
    """Return the classes of the first version of DOTA that has all these names, or else the names, sorted."""
    official = (_CLASSES[:count] for count in _CLASSES_BY_VERSION if used <= set(_CLASSES[:count]))
    return next(official, tuple(sorted(used)))


def _read_objects(file: File | None) -> list[_DotaObject]:
    lines = read_label_lines(file)
    return read_all_valid((line for line in lines if not line.text.lower().startswith(_HEADERS)), _parse_object)


def _parse_object(line: Line) -> _DotaObject:
    cells = [cell.strip('"') for cell in line.text.split()]
    if len(cells) < 9:
        raise DataError(f"{line} has {len(cells)} values, not 8 coordinates and a class. Correct it, or take it out.")
    has_difficulty = len(cells) > 9 and bool(_NUMBER.fullmatch(cells[-1]))
    name = " ".join(cells[8 : len(cells) - has_difficulty])
    difficult = whole_number(cells[-1], line) if has_difficulty else 0
    has_ninth_coordinate = len(cells) - has_difficulty > 9 and _NUMBER.fullmatch(cells[8])
    if difficult not in (0, 1, 2) or has_ninth_coordinate or not plain_name(name):
        raise DataError(f"{line} must end in a class and a difficulty of 0, 1 or 2. Correct it, or take it out.")
    return line, [number(cell, line) for cell in cells[:8]], plain_name(name), difficult


def sniff(listing: Listing) -> Fit:
    """Look for eight coordinates and a class. A numeric class counts only in labelTxt, since YOLO's rows look so."""
    class_start = r"\S" if listing.has("/labeltxt/") else r"[^\W\d]"
    return Fit.FORMAT.when(listing.shows(".txt", rf"^[ \t]*(-?[\d.]+[ \t]+){{8}}{class_start}"))


DATASETS = {
    "dota": Declaration(
        read,
        "rotated boxes",
        splits=USUAL_SPLITS,
        sniff=sniff,
        how_to_get="Get it from https://captain-whu.github.io/DOTA/, and give each split a folder with "
        "images and labelTxt.",
    ),
}
