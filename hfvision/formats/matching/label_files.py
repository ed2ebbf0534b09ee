"""Finds the text file of each image, for the formats that have one line an object."""

from collections.abc import Collection

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.image_finder import folded
from hfvision.formats.matching.pairing import Pairs, Stems, find_pairs, plain_stems
from hfvision.formats.matching.splits import IMAGE_FOLDERS, LABEL_FOLDERS, PathOption, lies_in, split_of
from hfvision.formats.records.images import image_files

_NO_LABELS = ("classes", "class_names", "labels", "readme", "license")


def find_label_files(
    files: FileTree, image_dir: PathOption, ann_dir: PathOption, other_folders: Collection[str] = ()
) -> Pairs:
    """`other_folders` have text files of the images' names that are no labels."""
    image_stems = {folded(file.stem) for file in image_files(files)}

    def images(found: list[File], folder_is_named: bool) -> Stems:
        found = image_files(found)
        usual = [file for file in found if lies_in(IMAGE_FOLDERS, file)]
        return plain_stems(found if folder_is_named else usual or found)

    def is_label(file: File, folder_is_named: bool) -> bool:
        if file.folder_name in ("meta", *other_folders):  # DOTA v2 has the origin of each image there
            return False
        if folded(file.stem) in image_stems:
            return True
        if file.stem.lower().partition(".")[0] in _NO_LABELS or split_of(file.stem, alone=True):
            return False
        return folder_is_named or lies_in(LABEL_FOLDERS, file)

    def labels(found: list[File], folder_is_named: bool) -> Stems:
        return plain_stems(file for file in found if file.suffix == ".txt" and is_label(file, folder_is_named))

    pairs = find_pairs(files, {"image_dir": image_dir, "ann_dir": ann_dir}, images, labels)
    unlabelled = {pair.stem for pair in pairs if not pair.annotation}
    if astray := [file for file in pairs.orphans if file.stem in unlabelled]:
        namesakes = ", ".join(str(file) for file in astray if file.stem == astray[0].stem)
        raise DataError(
            f"It is not clear which image and which of {namesakes} belong together. Name the folders with image_dir "
            "and ann_dir, for each split if need be."
        )
    if not any(pair.annotation for pair in pairs):
        raise DataError(
            f"No image in {files.root} has a .txt file of its name. Check data_dir, or name the two folders with "
            "image_dir and ann_dir."
        )
    return pairs
