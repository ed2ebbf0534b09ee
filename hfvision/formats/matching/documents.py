"""Finds the files that each annotate many images, and the images that those may name."""

from collections.abc import Callable, Collection, Iterable

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.listing import excerpt
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.lists import listed_splits
from hfvision.formats.matching.splits import PathOption


def find_documents(
    files: FileTree, ann_file: PathOption, suffixes: Collection[str], fits: Callable[[str], object], what: str
) -> dict[File, str | None]:
    """Each with the split that the user or its path gives it. `fits` is asked about the excerpt of each candidate."""
    if isinstance(ann_file, dict):
        return {file: split for split, file in listed_splits(files, "ann_file", ann_file).items()}
    if ann_file is not None:
        found: Iterable[File] = [files.file_option("ann_file", ann_file)]
    elif not (found := [file for file in files if file.suffix in suffixes and fits(excerpt(file))]):
        raise DataError(f"{files.root} holds no {what}. Check data_dir, or name the file with ann_file.")
    return {file: files.split_of(f"{file.folder}/{file.stem}") for file in found}


def searched_files(files: FileTree, image_dir: str | None) -> Iterable[File]:
    return files if image_dir is None else files.folder_option("image_dir", image_dir).files
