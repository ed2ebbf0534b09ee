"""Finds the annotation file of each split, and the image file of each entry in it."""

import re
from collections import defaultdict
from dataclasses import dataclass

from hfvision.builders.coco.document import Document, Id, Image, plain_id, read_document
from hfvision.builders.files import File, FileTree
from hfvision.builders.image_finder import ImageFinder
from hfvision.builders.splits import PathOption, by_split, in_order, split_of
from hfvision.errors import DataError, warn

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff)_(train|val)\d{4}|image_info_test-dev\d{4}")
_OFFICIAL = re.compile(r"(instances|captions|person_keypoints|image_info)_[a-z]+\d{4}")
_OFFICIAL_UNLABELLED = re.compile(r"image_info_(test|unlabeled)\d{4}")
_ANN_FILE_REMEDY = (
    'Choose with ann_file (--ann-file): one file, or one a split as in {"train": ..., "validation": ...}.'
)


@dataclass
class SplitFile:
    """`named_split` is the split that the file's name or the user gives it, if any."""

    file: File
    document: Document
    named_split: str | None

    def uses(self, category_id: Id) -> bool:
        return any(plain_id(annotation.category_id) == category_id for annotation in self.document.annotations or ())


def find_splits(files: FileTree, ann_file: PathOption) -> dict[str, SplitFile]:
    if isinstance(ann_file, dict):
        splits = {name: _chosen(files, path, name) for name, path in by_split("ann_file", ann_file).items()}
    elif ann_file is not None:
        splits = _assign([_chosen(files, ann_file)])
    else:
        splits = _assign(_discover(files))
    return {name: splits[name] for name in in_order(splits)}


def _split_file(file: File, document: Document, split: str | None = None) -> SplitFile:
    return SplitFile(file, document, split_of(f"{file.folder}/{file.stem}") or split)


def _chosen(files: FileTree, path: str, split: str | None = None) -> SplitFile:
    file = files.file_option("ann_file", path)
    document = read_document(file, required=True)
    assert document is not None
    return _split_file(file, document, split if split and split_of(split) else None)


def _discover(files: FileTree) -> list[SplitFile]:
    candidates = [file for file in files if file.suffix == ".json" and not _OTHER_TASKS.fullmatch(file.stem)]
    found = [
        _split_file(file, document)
        for file in candidates
        if (document := read_document(file, required=False))
        and (document.annotations is not None or document.categories or _OFFICIAL_UNLABELLED.fullmatch(file.stem))
    ]
    if not found:
        raise DataError(
            f"{files.root} holds no COCO annotation file: a .json with images, annotations and categories. "
            "Check data_dir, or name the file with ann_file."
        )
    return found


def _assign(found: list[SplitFile]) -> dict[str, SplitFile]:
    grouped: dict[str | None, list[SplitFile]] = defaultdict(list)
    for split_file in found:
        grouped[split_file.named_split].append(split_file)
    whole = grouped.pop("trainval", [])
    if whole and "train" not in grouped:
        grouped["train"] = whole
    unnamed = grouped.pop(None, [])
    if not grouped:
        grouped["train"] = unnamed
    elif unnamed and "train" in grouped:
        warn(f"Left out {_names(unnamed)}: the name tells no split. {_ANN_FILE_REMEDY}")
    elif unnamed:
        raise DataError(f"The name of {_names(unnamed)} tells no split, unlike the others. {_ANN_FILE_REMEDY}")
    for split, rivals in grouped.items():
        if len(rivals) > 1:
            raise DataError(f"Several files could be the {split} split: {_names(rivals)}. {_ANN_FILE_REMEDY}")
    return {split: rivals[0] for split, rivals in grouped.items() if split}


def _names(split_files: list[SplitFile]) -> str:
    more = f" and {len(split_files) - 5} more" if len(split_files) > 5 else ""
    return ", ".join(str(split_file.file) for split_file in split_files[:5]) + more


def find_images(
    files: FileTree, splits: dict[str, SplitFile], image_dir: PathOption, *, all_wanted: bool
) -> dict[str, list[File]]:
    """For each split, the file of each of its images.

    People fetch the official annotations of all splits and the images of one. So unless `all_wanted`, an official
    split that has not one image is left out, with a warning.
    """
    folders = dict.fromkeys(splits, image_dir) if not isinstance(image_dir, dict) else {}
    if isinstance(image_dir, dict):
        folders = by_split("image_dir", image_dir)
        if unknown := set(folders) - set(splits):
            raise DataError(f"image_dir names the split {min(unknown)!r}, but the splits are {', '.join(splits)}.")
    finders = {
        folder: ImageFinder(files if folder is None else files.folder_option("image_dir", folder))
        for folder in {folders.get(name) for name in splits}
    }
    found, absent = {}, {}
    for name, split in splits.items():
        folder = folders.get(name)
        images = _match(split, finders[folder], near=split.file.folder if folder is None else "")
        if None not in images:
            found[name] = [image for image in images if image]
            continue
        absent[name] = _missing(split, images, finders[folder], folder or str(files.root))
        if all_wanted or any(images) or not _OFFICIAL.fullmatch(split.file.stem):
            raise absent[name]
    if absent and not any(found.values()):
        raise next(iter(absent.values()))
    for name, error in absent.items():
        warn(f"Left out the {name} split, which has none of its images. {error}")
    return found


def _match(split: SplitFile, finder: ImageFinder, near: str) -> list[File | None]:
    images: list[File | None] = []
    first_use: dict[str, Image] = {}
    for number, image in enumerate(split.document.images):
        try:
            file = finder.find(image.file_name.strip(), near, split.named_split)
        except DataError as error:
            raise DataError(f"{split.file}: images[{number}]: {error}. Name the folder with image_dir.") from None
        if file and (other := first_use.setdefault(file.path, image)).file_name != image.file_name:
            raise DataError(
                f"{split.file}: images[{number}] is {image.file_name!r} and another is {other.file_name!r}, but "
                f"only {file} is there for both. Add the missing image, or take its entry out."
            )
        images.append(file)
    return images


def _missing(split: SplitFile, images: list[File | None], finder: ImageFinder, searched: str) -> DataError:
    number = images.index(None)
    image = split.document.images[number]
    namesakes = finder.namesakes(image.file_name.strip())
    return DataError(
        f"{split.file}: images[{number}] (id {image.id!r}) names {image.file_name!r}, which is not in {searched} "
        f"({images.count(None)} of {len(images)} images are missing). "
        + (f"{namesakes[0]} has that name, but seems to belong to another folder or split. " if namesakes else "")
        + "Add the image, take its entry out, or name the images' folder with image_dir (--image-dir)."
    )
