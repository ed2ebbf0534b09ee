"""DOTA's oriented objects: four corners in pixels, a class name, and maybe a difficulty."""

import re

from datasets import Value

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Shape, as_points
from hfvision.formats.common.class_names import plain_name
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.driver import LabelFileFormat
from hfvision.formats.common.file_tree import Fit, Listing, by_text
from hfvision.formats.common.parsers import Line, number, whole_number
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import USUAL_SPLITS

_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter", "container-crane", "airport", "helipad"),
)
_CLASSES_BY_VERSION = (15, 16, 18)
_HEADERS = ("imagesource", "gsd", "acquisition")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


def infer_classes(used: set[str]) -> tuple[str, ...]:
    """Return the classes of the first version of DOTA that has all these names, or else the names, sorted."""
    official = (_CLASSES[:count] for count in _CLASSES_BY_VERSION if used <= set(_CLASSES[:count]))
    return next(official, tuple(sorted(used)))


def _parse_line(line: Line, report: Reporter) -> Shape | None:
    if line.text.lower().startswith(_HEADERS):
        return None
    cells = [cell.strip('"') for cell in line.text.split()]
    if len(cells) < 9:
        raise DataError(f"{line} has {len(cells)} values, not 8 coordinates and a class. Correct it, or take it out.")
    has_difficulty = len(cells) > 9 and bool(_NUMBER.fullmatch(cells[-1]))
    name = plain_name(" ".join(cells[8 : len(cells) - has_difficulty]))
    difficult = whole_number(cells[-1], line) if has_difficulty else 0
    has_ninth_coordinate = len(cells) - has_difficulty > 9 and _NUMBER.fullmatch(cells[8])
    if difficult not in (0, 1, 2) or has_ninth_coordinate or not name:
        raise DataError(f"{line} must end in a class and a difficulty of 0, 1 or 2. Correct it, or take it out.")
    corners = as_points([number(cell, line) for cell in cells[:8]])
    return Shape("turned_box", name, corners, line, fields={"difficult": difficult})


def _sniff(listing: Listing) -> Fit:
    """Look for eight coordinates and a class. A numeric class counts only in labelTxt, since YOLO's rows look so."""
    class_start = r"\S" if listing.has("/labeltxt/") else r"[^\W\d]"
    return by_text(".txt", rf"^[ \t]*(-?[\d.]+[ \t]+){{8}}{class_start}")(listing)


DATASETS = {
    "dota": Declaration(
        LabelFileFormat(_parse_line, {"difficult": Value("int8")}, infer_classes, rotated_boxes=True),
        "rotated boxes",
        splits=USUAL_SPLITS,
        sniff=_sniff,
        passes_over=r"(^|/)meta/",
        how_to_get="Get it from https://captain-whu.github.io/DOTA/, and give each split a folder with "
        "images and labelTxt.",
    ),
}
