"""FER2013, in its three CSV layouts."""

from collections import defaultdict
from functools import partial

import numpy as np
from datasets import Value

from hfvision.errors import DataError, choices
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree, Fit, by_text
from hfvision.formats.common.packed_arrays import label_contents, pixel_row
from hfvision.formats.common.parsers import Line, whole_number
from hfvision.formats.common.records import Contents, Record
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import split_of
from hfvision.formats.common.tables import Table
from hfvision.shards.schema import Row

_CLASSES = ("Angry", "Disgust", "Fear", "Happy", "Sad", "Surprise", "Neutral")
_SIDE = 48
_USAGES = {
    "training": ("Training", "train"),
    "publictest": ("PublicTest", "test"),
    "privatetest": ("PrivateTest", "test"),
}
# They hold the same faces, so the first that is there counts.
_LAYOUTS = (("fer2013.csv",), ("icml_face_data.csv",), ("train.csv", "test.csv"))


def read(files: FileTree) -> Contents:
    splits: dict[str, list[Record]] = defaultdict(list)
    for file in _find_tables(files):
        table = Table(file, files.report, ("emotion", "pixels"))
        split = split_of(file.stem) or "train"
        if not table.has("pixels") or (not table.has("emotion") and split != "test"):
            raise DataError(f"{file} needs a first line that names the columns emotion and pixels. Add it.")
        has_usage = table.has("usage")
        for number, (line, cells) in enumerate(table):
            with files.report.catching("bad_annotation", line):
                usage, row_split = _parse_usage(cells["usage"], line) if has_usage else (None, split)
                columns = {"label": _parse_label(cells.get("emotion", ""), line), "usage": usage}
                load = partial(_make_row, f"{file.stem}/{number:05d}", cells["pixels"], line, columns)
                splits[row_split].append(Record(_SIDE**2, load, line))
    return label_contents(_CLASSES, splits, usage=Value("string"))


def _find_tables(files: FileTree) -> list[File]:
    for names in _LAYOUTS:
        if found := [file for name in names if (file := files.one(name, name))]:
            return found
    if not (lone := single_file([file for file in files if file.suffix == ".csv"], "the table of faces")):
        raise DataError(f"{files.root} holds no fer2013.csv, icml_face_data.csv or train.csv. Check data_dir.")
    return [lone]


def _parse_usage(text: str, line: Line) -> tuple[str, str]:
    if (usage := _USAGES.get(text.lower())) is None:
        raise DataError(f"{line} has the usage {text[:40]!r}. {choices(text, (name for name, _ in _USAGES.values()))}")
    return usage


def _parse_label(text: str, line: Line) -> int | None:
    if (label := whole_number(text, line) if text else None) not in (None, *range(len(_CLASSES))):
        raise DataError(f"{line} has the emotion {label}, but they run from 0 to {len(_CLASSES) - 1}. Correct it.")
    return label


def _make_row(key: str, pixels: str, line: Line, columns: Row, _: Reporter) -> Row:
    cells = pixels.split()
    if len(cells) != _SIDE**2:
        raise DataError(f"{line} has {len(cells)} pixels, not {_SIDE**2}. The file may be cut off: correct the row.")
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([-1])
    if (values != values.clip(0, 255).round()).any():
        raise DataError(f"{line} has pixels that are no whole numbers from 0 to 255. Correct the row.")
    return pixel_row(key, values.astype(np.uint8).reshape(_SIDE, _SIDE)) | columns


DATASETS = {
    "fer2013": Declaration(
        read,
        "label",
        splits=("train", "test"),
        sniff=by_text(".csv", r"\bpixels\b", r"(\d{1,3} ){200}", fit=Fit.DATASET),
        how_to_get="Log in at Kaggle, open the competition "
        "challenges-in-representation-learning-facial-expression-recognition-challenge, and put fer2013.tar.gz, "
        "icml_face_data.csv, or train.csv with test.csv into a folder.",
        official_names="fer2013.*",
        passes_over=r"(fer2013|icml_face_data|train|test|example_submission)\.(csv|bib)$",
    )
}
