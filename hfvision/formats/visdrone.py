"""VisDrone's boxes: left, top, width, height, score, category, truncation, occlusion."""

from functools import partial

from datasets import Value

from hfvision.data.metainfo import with_classes
from hfvision.errors import DataError
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, Fit, Listing
from hfvision.formats.common.images import Sample, find_label_files
from hfvision.formats.common.objects import ObjectFields, box_object, detection_contents, object_column
from hfvision.formats.common.parsers import Line, number, read_label_lines, whole_number
from hfvision.formats.common.records import Contents
from hfvision.formats.common.report import read_all_valid, remark
from hfvision.formats.common.split_lists import apply_loose_lists
from hfvision.formats.common.splits import USUAL_SPLITS, PathOption
from hfvision.shards.schema import Row
from hfvision.window import Size

_CLASSES = (
    *("ignored region", "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle"),
    *("bus", "motor", "others"),
)
_FIELDS = {"truncation": Value("int8"), "occlusion": Value("int8")}


def read(files: FileTree, *, image_dir: PathOption = None, ann_dir: PathOption = None) -> Contents:
    pairs = apply_loose_lists(files, find_label_files(files, image_dir, ann_dir))
    splits = pairs.annotated_splits(keep_unlabelled_splits=True)
    samples = {
        split: [Sample(p.image, partial(_read_columns, p.annotation), annotation=p.annotation) for p in pairs]
        for split, pairs in splits.items()
    }
    metainfo = with_classes("detection", _CLASSES, category_ids=tuple(range(len(_CLASSES))))
    return detection_contents(metainfo, samples, fields=_FIELDS)


def _read_columns(file: File | None, size: Size) -> Row:
    return object_column(read_all_valid(read_label_lines(file), _parse_object), _FIELDS)


def _parse_object(line: Line) -> ObjectFields:
    """Parse a row. A score of 0 marks what evaluation leaves out, so it becomes a crowd."""
    cells = line.text.rstrip(", ").split(",")  # some official rows end in a comma
    if len(cells) != 8:
        raise DataError(f"{line} has {len(cells)} values between commas, not 8. Correct it, or take it out.")
    left, top, width, height, score = (number(cell, line) for cell in cells[:5])
    category, truncation, occlusion = (whole_number(cell, line) for cell in cells[5:])
    if category not in range(len(_CLASSES)) or not {truncation, occlusion} <= {-1, 0, 1, 2}:
        raise DataError(f"{line} must end in a category from 0 to 11, and two levels from 0 to 2. Correct it.")
    if score == 0 and 0 < category < _CLASSES.index("others"):
        remark("crowds", line, f"{line} has a score of 0, so it is a crowd, which is ignored. An object has 1.")
    iscrowd = int(category == 0 or score == 0)
    box = left, top, left + width, top + height
    return box_object(box, category, iscrowd=iscrowd, truncation=truncation, occlusion=occlusion)


def sniff(listing: Listing) -> Fit:
    return Fit.FORMAT.when(listing.shows(".txt", r"\A\s*(-?[\d.]+, ?){7}-?\d+,?\s*$"))


DATASETS = {
    "visdrone": Declaration(
        read,
        "boxes",
        splits=USUAL_SPLITS,
        sniff=sniff,
        how_to_get="Get VisDrone2019-DET-train.zip and the other splits from "
        "https://github.com/VisDrone/VisDrone-Dataset, and put them into one folder, unpacked or not.",
    ),
}
