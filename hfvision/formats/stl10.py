"""STL-10's binary files."""

from typing import Annotated

import msgspec

from hfvision.errors import DataError
from hfvision.formats.common.class_names import given_classes
from hfvision.formats.common.declaration import Declaration
from hfvision.formats.common.downloads import Download
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, by_paths
from hfvision.formats.common.packed_arrays import label_contents, parse_labels, pixel_records, whole_records
from hfvision.formats.common.parsers import read_lines, whole_number
from hfvision.formats.common.records import Contents, Record

_CLASSES = ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck")
_SIDE = 96
_SPLITS = ("train", "test", "unlabeled")


def read(files: FileTree, *, folds: Annotated[int, msgspec.Meta(ge=0, le=9)] | None = None) -> Contents:
    """Read the splits that are there. `folds` cuts train down to one of the ten official folds."""
    classes = given_classes(files, None, "class_names.txt") or _CLASSES
    splits = {}
    for split in _SPLITS:
        if files.wants(split) and (file := files.one(f"{split}_x.bin", f"the {split} images")):
            # Stored as channel, column, row.
            images = whole_records(file, file.array(), 3 * _SIDE**2).reshape(-1, 3, _SIDE, _SIDE).transpose(0, 3, 2, 1)
            labels = None
            if split != "unlabeled":
                label_file = _require_file(files, f"{split}_y.bin")
                labels = parse_labels(label_file, label_file.array(), len(images), len(classes), first=1)
            splits[split] = pixel_records(file.stem, images, {"label": labels})
    if not splits:
        raise DataError(f"{files.root} holds no train_X.bin, test_X.bin or unlabeled_X.bin. Check data_dir.")
    if folds is not None and "train" in splits:
        splits["train"] = _select_fold(_require_file(files, "fold_indices.txt"), folds, splits["train"])
    return label_contents(classes, splits)


def _require_file(files: FileTree, name: str) -> File:
    if not (file := files.one(name, name)):
        raise DataError(f"{files.root} lacks {name}. Unpack the archive again.")
    return file


def _select_fold(file: File, fold: int, records: list[Record]) -> list[Record]:
    lines = read_lines(file)
    if fold >= len(lines):
        raise DataError(f"{file} has {len(lines)} lines, so no fold {fold}. It may be cut off: get it again.")
    numbers = [whole_number(text, lines[fold]) for text in lines[fold].text.split()]
    if stray := [number for number in numbers if number not in range(len(records))]:
        raise DataError(f"{lines[fold]} names image {stray[0]}, but there are {len(records)}. Get the files again.")
    return [records[number] for number in numbers]


_URL = "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz"
_DOWNLOADS = [Download(_URL, "91f7769df0f17e558f3565bffb0c7dfb", _SPLITS)]
_SNIFF = by_paths(r"/(train|test|unlabeled)_x\.bin$")
DATASETS = {
    "stl10": Declaration(read, "label", _DOWNLOADS, official_names="stl10.*", sniff=_SNIFF, passes_over="fold_indices")
}
