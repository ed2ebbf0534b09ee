"""KITTI's 2D boxes. What it says of an object in three dimensions stays in the object's fields."""

import re

from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Shape, corners
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.driver import LabelFileFormat
from hfvision.formats.common.file_tree import by_text
from hfvision.formats.common.parsers import Line, number, whole_number
from hfvision.formats.common.report import Reporter

_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")
_NUMBER = re.compile(r"[-+.]*\d")
_FIELDS_3D = ("height_3d", "width_3d", "length_3d", "x_3d", "y_3d", "z_3d", "rotation_y")
_NUMBER_COUNT = 7 + len(_FIELDS_3D)
_ROW = rf"\A\s*[^\W\d][\w -]*?([ \t]+-?[\d.]+(e-?\d+)?){{{_NUMBER_COUNT},{_NUMBER_COUNT + 1}}}\s*$"
_FLOAT = Value("float64")
_FIELDS = {"truncated": _FLOAT, "occluded": Value("int8"), "alpha": _FLOAT} | dict.fromkeys(_FIELDS_3D, _FLOAT)


def _infer_classes(used: set[str]) -> tuple[str, ...]:
    return _CLASSES if used <= set(_CLASSES) else tuple(sorted(used))


def _parse_line(line: Line, report: Reporter) -> Shape:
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
    fields = dict(zip(_FIELDS_3D, (number(cell, line) for cell in cells[7:]), strict=False))
    if (occluded := whole_number(cells[1], line)) not in range(-1, 4):
        raise DataError(
            f"{line}: its third value tells how much is hidden, from -1 to 3, and is {occluded}. Correct it."
        )
    fields |= {"truncated": truncated, "occluded": occluded, "alpha": alpha, "iscrowd": int(name.lower() == "dontcare")}
    score = {"score": number(cells[-1], line)} if len(cells) > _NUMBER_COUNT else {}
    return Shape("box", plain_name(name.strip("\"'")), corners(*box), line, attributes=score, fields=fields)


DATASETS = {
    "kitti": Declaration(
        LabelFileFormat(_parse_line, _FIELDS, _infer_classes, other_folders=("calib", "planes")),
        "boxes",
        splits=("train", "test"),
        how_to_get="Log in at https://www.cvlibs.net/datasets/kitti/, and put data_object_image_2.zip and "
        "data_object_label_2.zip into one folder, unpacked or not.",
        sniff=by_text(".txt", _ROW),
        passes_over=r"(^|/)(calib|planes|velodyne|image_3|devkit\w*)/",
    )
}
