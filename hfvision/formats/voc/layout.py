"""Finds the images of each split in a VOC folder, with or without its lists."""

import re
from typing import Literal

from hfvision.errors import DataError
from hfvision.formats.files.file import File, only
from hfvision.formats.files.text import Line, read_lines
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.lists import PairFinder
from hfvision.formats.matching.pairing import Pair, Stems, find_pairs, match, plain_stems
from hfvision.formats.matching.split_lists import following_loose_lists
from hfvision.formats.matching.splits import group_by_split, split_of
from hfvision.formats.records.findings import read_valid, reject, warn_or_note
from hfvision.formats.records.images import image_files
from hfvision.items.metainfo import Color

Year = Literal[2007, 2008, 2009, 2010, 2011, 2012] | None

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_YEAR_FOLDER = re.compile(r"(?:^|/)VOC(20\d\d)(?=/|$)", re.IGNORECASE)
_NO_PHOTOS = re.compile(r"segmentation(class|object)|(segmentation|visuali[sz]ation)[^/]*$", re.IGNORECASE)


def color(label: int) -> Color:
    """The colour map of VOC's masks: the bits of the label, dealt to the channels from the top."""
    red, green, blue = (sum((label >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3))
    return red, green, blue


def of_year(files: FileTree, year: int | None) -> tuple[list[File], bool]:
    """The files without those of other years, and whether they lie in a folder such as VOC2012."""
    years = {folder: _year(f"{files.root.name}/{folder}") for folder in {file.folder for file in files}}
    found = sorted(set(filter(None, years.values())))
    if found and (year not in found if year else len(found) > 1):
        raise DataError(f"{files.root} holds VOC {' and '.join(map(str, found))}. Choose among them with year.")
    return [file for file in files if not year or years[file.folder] in (None, year)], bool(found)


def _year(folder: str) -> int | None:
    years = _YEAR_FOLDER.findall(folder)
    return int(years[-1]) if years else None


def find_splits(
    tree: FileTree, files: list[File], annotations: list[File], list_folder: str, unlabelled_test: bool
) -> dict[str, list[Pair]]:
    """By the lists in ImageSets/`list_folder` if there are any, and else by the folders or by lists beside them.

    With `unlabelled_test`, test images need no annotation. Otherwise a test split with none is left out.
    """
    images = _photos(files)
    texts = [file for file in files if file.suffix == ".txt" and file.folder_name in (list_folder, "imagesets")]
    lists = [(split, file) for file in texts if (split := split_of(file.stem, alone=True))]
    if not lists:
        if len(texts) > 1:
            message = (
                f"The lists {', '.join(map(str, texts[:5]))} are not read as splits, since no name is that of one."
            )
            warn_or_note("unclear_split", texts[0], f"{message} Name them train.txt, val.txt or test.txt.")
        folders = dict.fromkeys(("image_dir", "ann_dir"))
        by_name = find_pairs(tree, folders, lambda *_: images, lambda *_: plain_stems(annotations))
        return following_loose_lists(tree, by_name).annotated()
    splits = {}
    for split, rivals in group_by_split(lists, str, "").items():
        only(rivals, f"the list of the {split} split")
        if not tree.wants(split):
            continue
        root = re.split("(?i)imagesets/", rivals[0].path)[0]
        pairs = _listed(rivals[0], images, [file for file in annotations if file.path.startswith(root)], root)
        if split != "test" or any(pair.annotation for pair in pairs.values()):
            for line, pair in list(pairs.items()):
                if not pair.annotation and not (split == "test" and unlabelled_test):
                    message = f"{line} names {pair.stem!r}, which has no annotation file. Add it, or take the line out."
                    reject("no_annotation", line, message)
                    del pairs[line]
        elif not unlabelled_test:
            continue
        splits[split] = list(pairs.values())
    listed = {pair.annotation for pairs in splits.values() for pair in pairs}
    if all(tree.wants(split) for split, _ in lists) and (rest := [file for file in annotations if file not in listed]):
        message = (
            f"{len(rest)} annotation file(s) are in no list of a split, so a build leaves them out: {rest[0]}, ..."
        )
        warn_or_note("left_out", rest[0], message)
    return splits


def _photos(files: list[File]) -> Stems:
    images = [file for file in image_files(files) if not _NO_PHOTOS.search(file.folder)]
    return plain_stems([file for file in images if "jpegimages/" in file.path.lower()] or images)


def _listed(list_file: File, images: Stems, annotations: list[File], root: str) -> dict[Line, Pair]:
    near = {file: stem for file, stem in images.items() if file.path.startswith(root)}
    partners = match(near, plain_stems(annotations))
    finder = PairFinder(Pair(image, partners.get(image), stem) for image, stem in near.items())
    return dict(read_valid(read_lines(list_file), lambda line: (line, finder.find(line.text, line)), "missing_image"))
