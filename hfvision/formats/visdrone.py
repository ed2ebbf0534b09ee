"""VisDrone's boxes: left, top, width, height, score, category, truncation, occlusion."""

from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Shape, corners
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.driver import LabelFileFormat
from hfvision.formats.common.file_tree import by_text
from hfvision.formats.common.parsers import Line, number, whole_number
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import USUAL_SPLITS

_CLASSES = (
    *("ignored region", "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle"),
    *("bus", "motor", "others"),
)
_FIELDS = {"truncation": Value("int8"), "occlusion": Value("int8")}


def _parse_line(line: Line, report: Reporter) -> Shape:
    """Parse a row. A score of 0 marks what evaluation leaves out, so it becomes a crowd."""
    cells = line.text.rstrip(", ").split(",")  # some official rows end in a comma
    if len(cells) != 8:
        raise DataError(f"{line} has {len(cells)} values between commas, not 8. Correct it, or take it out.")
    left, top, width, height, score = (number(cell, line) for cell in cells[:5])
    category, truncation, occlusion = (whole_number(cell, line) for cell in cells[5:])
    if category not in range(len(_CLASSES)) or not {truncation, occlusion} <= {-1, 0, 1, 2}:
        raise DataError(f"{line} must end in a category from 0 to 11, and two levels from 0 to 2. Correct it.")
    if score == 0 and 0 < category < _CLASSES.index("others"):
        message = f"{line} has a score of 0, so it is a crowd, which is ignored. An object has 1."
        report.warning("crowds", line, message, "")
    fields = {"iscrowd": int(category == 0 or score == 0), "truncation": truncation, "occlusion": occlusion}
    return Shape("box", _CLASSES[category], corners(left, top, left + width, top + height), line, fields=fields)


def _all_classes(used: set[str]) -> tuple[str, ...]:
    return _CLASSES


DATASETS = {
    "visdrone": Declaration(
        LabelFileFormat(_parse_line, _FIELDS, _all_classes, category_ids=tuple(range(len(_CLASSES)))),
        "boxes",
        splits=USUAL_SPLITS,
        sniff=by_text(".txt", r"\A\s*(-?[\d.]+, ?){7}-?\d+,?\s*$"),
        how_to_get="Get VisDrone2019-DET-train.zip and the other splits from "
        "https://github.com/VisDrone/VisDrone-Dataset, and put them into one folder, unpacked or not.",
    ),
}
