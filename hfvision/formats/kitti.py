"""KITTI's 2D boxes. What it says of an object in three dimensions stays in the object's fields."""

import re

from datasets import Value

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common.class_names import ClassesOption, given_classes, label_finder, plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import ExifOrientation, Sample, find_label_files
from hfvision.formats.common.objects import ObjectFields, box_object, detection_contents, fixed_objects
from hfvision.formats.common.pairs import Pair
from hfvision.formats.common.parsers import Line, number, read_label_lines, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import read_all_valid, read_valid
from hfvision.formats.common.split_lists import apply_loose_lists
from hfvision.formats.common.splits import PathOption

_DONT_CARE = "DontCare"
_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", _DONT_CARE)
_NUMBER = re.compile(r"[-+.]*\d")
_FIELDS_3D = ("height_3d", "width_3d", "length_3d", "x_3d", "y_3d", "z_3d", "rotation_y")
_NUMBER_COUNT = 7 + len(_FIELDS_3D)
_FLOAT = Value("float64")
_FIELDS = {"truncated": _FLOAT, "occluded": Value("int8"), "alpha": _FLOAT} | dict.fromkeys(_FIELDS_3D, _FLOAT)

_KittiObject = tuple[Line, str, ObjectFields]


def read(
    files: FileTree,
    *,
    image_dir: PathOption = None,
    ann_dir: PathOption = None,
    classes: ClassesOption = None,
    exif_orientation: ExifOrientation = "auto",
) -> Contents:
    pairs = apply_loose_lists(files, find_label_files(files, image_dir, ann_dir, ("calib", "planes")))
    splits = pairs.annotated_splits(keep_unlabelled_splits=True)
    label_files = (pair.annotation for pairs in splits.values() for pair in pairs)
    objects = dict(read_valid(label_files, lambda file: (file, _read_objects(file)), "bad_annotation"))
    used = {name for found in objects.values() for _, name, _ in found}
    names = given_classes(files, classes) or (_CLASSES if used <= set(_CLASSES) else tuple(sorted(used)))
    has_scores = any("score" in values for found in objects.values() for _, _, values in found)
    label_of = label_finder(names)
    fields = _FIELDS | ({"score": _FLOAT} if has_scores else {})

    def to_object(found: _KittiObject) -> ObjectFields:
        line, name, values = found
        return {"score": -1.0} | values | {"category": label_of(name, line)}

    def to_sample(pair: Pair) -> Sample:
        parsed = objects[pair.annotation]
        columns = fixed_objects(read_all_valid(parsed, to_object, lambda found: found[0]), fields)
        return Sample(pair.image, columns, places=[line for line, _, _ in parsed])

    samples = {
        split: read_valid((pair for pair in pairs if pair.annotation in objects), to_sample, "bad_annotation")
        for split, pairs in splits.items()
    }
    return detection_contents(with_classes("detection", names), samples, exif_orientation, fields)


def _read_objects(file: File | None) -> list[_KittiObject]:
    return read_all_valid(read_label_lines(file), _parse_object)


def _parse_object(line: Line) -> _KittiObject:
    """Parse a row. DontCare marks what evaluation leaves out, so it becomes a crowd."""
    words = line.text.split()
    count = next((count for count, word in enumerate(words) if count and _NUMBER.match(word)), 1)
    name = " ".join(words[:count])
    cells = words[count:]
    if len(cells) not in (_NUMBER_COUNT, _NUMBER_COUNT + 1):
        raise DataError(
            f"{line} has {len(cells)} values after its class, not {_NUMBER_COUNT}, or those and a score. Correct it."
        )
    if len(cells) > _NUMBER_COUNT and cells[0].isdecimal() and "." in cells[1] and "." not in cells[2]:
        raise DataError(f"{line}: the class may be {name!r} or '{name} {cells[0]}'. Write its name without a space.")
    truncated, _, alpha, *box = (number(cell, line) for cell in cells[:7])
    fields = dict(zip((*_FIELDS_3D, "score"), (number(cell, line) for cell in cells[7:]), strict=False))
    if (occluded := whole_number(cells[1], line)) not in range(-1, 4):
        raise DataError(
            f"{line}: its third value tells how much is hidden, from -1 to 3, and is {occluded}. Correct it."
        )
    iscrowd = int(name.lower() == _DONT_CARE.lower())
    name = plain_name(name.strip("\"'"))
    return (
        line,
        name,
        box_object(box, 0, iscrowd=iscrowd, truncated=truncated, occluded=occluded, alpha=alpha, **fields),
    )


def sniff(listing: Listing) -> Fit:
    class_and_numbers = rf"\A\s*[^\W\d][\w -]*?([ \t]+-?[\d.]+(e-?\d+)?){{{_NUMBER_COUNT},{_NUMBER_COUNT + 1}}}\s*$"
    return Fit.FORMAT.when(listing.shows(".txt", class_and_numbers))


DATASETS = {
    "kitti": Declaration(
        read,
        "boxes",
        splits=("train", "test"),
        how_to_get="Log in at https://www.cvlibs.net/datasets/kitti/, and put data_object_image_2.zip and "
        "data_object_label_2.zip into one folder, unpacked or not.",
        sniff=sniff,
    )
}
