"""Finds the annotation file of each split, and the image file of each entry in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from hfvision.errors import DataError
from hfvision.formats.coco.document import (
    Annotation,
    Document,
    Id,
    Image,
    UnreadableImage,
    plain_id,
    read_document,
)
from hfvision.formats.files.file import File, only
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.image_finder import ImageFinder
from hfvision.formats.matching.splits import PathOption, by_split, group_by_split, in_order, split_of, warn_if_merged
from hfvision.formats.records.findings import Place, collecting, leaving_out, reject, warn_or_note
from hfvision.shards.split_names import SPLIT_WORDS

Kind = Literal["instances", "person_keypoints", "captions", "panoptic"]
Year = Literal[2014, 2017] | None

_MARKS = {
    "instances": "a category_id",
    "person_keypoints": "keypoints",
    "captions": "a caption",
    "panoptic": "segments_info",
}
_OFFICIAL = re.compile(r"(instances|captions|person_keypoints|panoptic|stuff|image_info)_([a-z-]+)(\d{4})")
_USUAL = re.compile(rf"(instances|captions|person_keypoints|panoptic|stuff)_(default|{'|'.join(SPLIT_WORDS)})\d*")
_LVIS = re.compile(r"lvis_v[\d.]+_\w+")
_ANN_FILE_REMEDY = (
    'Choose with ann_file (--ann-file): one file, or one a split as in {"train": ..., "validation": ...}.'
)


@dataclass
class SplitFile:
    """`named_split` is the split that the file's name or the user gives it, if any."""

    file: File
    document: Document
    named_split: str | None

    @property
    def annotations(self) -> list[Annotation]:
        return self.document.annotations or []

    def place(self, number: int) -> Place:
        return Place(self.file, f"annotations[{number}] (id {self.annotations[number].id!r})")

    def image_place(self, number: int) -> Place:
        return Place(self.file, f"images[{number}] (id {self.document.images[number].id!r})")

    def uses(self, category_id: Id) -> bool:
        return any(plain_id(annotation.category_id) == category_id for annotation in self.annotations)


def find_splits(files: FileTree, ann_file: PathOption, kind: Kind, year: int | None) -> dict[str, SplitFile]:
    if isinstance(ann_file, dict):
        splits = {name: _chosen(files, path, name) for name, path in by_split("ann_file", ann_file).items()}
    elif ann_file is not None:
        splits = _assign([_chosen(files, ann_file)])
    else:
        splits = _assign(_discover(files, kind, year))
    return {name: splits[name] for name in in_order(splits)}


def _split_file(file: File, document: Document, split: str | None = None) -> SplitFile:
    return SplitFile(file, document, _named_split(file) or split)


def _chosen(files: FileTree, path: str, split: str | None = None) -> SplitFile:
    file = files.file_option("ann_file", path)
    document = read_document(file, required=True)
    assert document is not None
    return _split_file(file, document, split if split and split_of(split) else None)


def _discover(files: FileTree, kind: Kind, year: int | None) -> list[SplitFile]:
    """Official files are told apart by their names, so that none is parsed in vain; others by what they hold."""
    candidates = [file for file in files if file.suffix == ".json" and _may_hold(file.stem, kind, year)]
    found = []
    for file in _without_strangers([file for file in candidates if files.wants(split_of(file.stem))], kind):
        with leaving_out("unreadable_dataset", file, whole_file=True):
            if (
                (document := read_document(file, required=False))
                and (document.annotations is not None or document.categories or _OFFICIAL.fullmatch(file.stem))
                and _holds(document, kind)
            ):
                found.append(_split_file(file, document))
    if not found:
        raise DataError(
            f"{files.root} holds no COCO annotation file{f' of {year}' if year else ''}: a .json with images, and "
            f"annotations that have {_MARKS[kind]}. Check data_dir, or name the file with ann_file."
        )
    return found


def _without_strangers(candidates: list[File], kind: Kind) -> Iterator[File]:
    """A file that is named as COCO names them, such as instances_train.json, outranks others of its split.

    Beside one, a file that is no JSON at all does not refuse the dataset either, unless it may be another split.
    """
    usual = [file for file in candidates if (name := _USUAL.fullmatch(file.stem)) and name[1] == kind]
    taken = {_named_split(file) for file in usual}
    for file in candidates:
        split = _named_split(file)
        if not usual or file in usual or split not in (*taken, None):
            yield file
        elif not _USUAL.fullmatch(file.stem):  # else it is for another task
            try:
                with collecting("skip"):
                    document = read_document(file, required=False)
            except DataError:
                warn_or_note("left_out", file, f"Left out {file}, which cannot be read. {_ANN_FILE_REMEDY}")
                continue
            if split not in taken:
                yield file
            elif document and document.annotations:
                rival = next(own for own in usual if _named_split(own) == split)
                warn_or_note("left_out", file, f"Left out {file} in favour of {rival}. {_ANN_FILE_REMEDY}")


def _named_split(file: File) -> str | None:
    return split_of(f"{file.folder}/{file.stem}")


def _is_official(file: File) -> bool:
    return bool(_OFFICIAL.fullmatch(file.stem) or _LVIS.fullmatch(file.stem))


def _may_hold(stem: str, kind: Kind, year: int | None) -> bool:
    if not (official := _OFFICIAL.fullmatch(stem)):
        return True
    return official[1] in (kind, "image_info") and official[2] != "test-dev" and year in (None, int(official[3]))


def _holds(document: Document, kind: Kind) -> bool:
    annotations = document.annotations or ()
    if not annotations:
        return True
    is_panoptic = bool(document.annotation_extras) and "segments_info" in document.annotation_extras[0]
    if is_panoptic or kind == "panoptic":
        return is_panoptic and kind == "panoptic"
    if kind == "person_keypoints":
        return any(len(annotation.keypoints) > len("null") for annotation in annotations)
    return (annotations[0].caption is not None) if kind == "captions" else not _is_caption(annotations[0])


def _is_caption(annotation: Annotation) -> bool:
    return annotation.caption is not None and annotation.category_id is None


def _assign(found: list[SplitFile]) -> dict[str, SplitFile]:
    groups = group_by_split(((f.named_split, f) for f in found), lambda f: f.file, _ANN_FILE_REMEDY)
    for split, rivals in groups.items():
        are_official = all(_OFFICIAL.fullmatch(rival.file.stem) for rival in rivals)
        years = "For the official files, give year. " if are_official else ""
        only([rival.file for rival in rivals], f"the {split} split", years + _ANN_FILE_REMEDY)
    return {split: rivals[0] for split, rivals in groups.items()}


def find_images(
    files: FileTree, splits: dict[str, SplitFile], image_dir: PathOption, *, all_wanted: bool
) -> dict[str, list[File | None]]:
    """For each split, the file of each of its images, or None where a fault has been logged.

    People fetch the official annotations of all splits and the images of one. So unless `all_wanted`, an official
    split that has not one image is left out, with a warning.
    """
    folders = dict.fromkeys(splits, image_dir) if not isinstance(image_dir, dict) else {}
    if isinstance(image_dir, dict):
        folders = by_split("image_dir", image_dir)
        if unknown := set(folders) - set(splits):
            raise DataError(f"image_dir names the split {min(unknown)!r}, but the splits are {', '.join(splits)}.")
    finders = {
        folder: ImageFinder(files if folder is None else files.folder_option("image_dir", folder).files)
        for folder in {folders.get(name) for name in splits}
    }
    found, absent = {}, {}
    for name, split in splits.items():
        folder = folders.get(name)
        images, missing = _match(split, finders[folder], near=split.file.folder if folder is None else "")
        explain = partial(_missing, split, len(missing), finders[folder], folder or str(files.root))
        if missing and not (all_wanted or any(images) or not _is_official(split.file)):
            absent[name] = explain(missing[0])
            continue
        for number in missing:
            reject("missing_image", split.image_place(number), explain(number))
        found[name] = images
        if split.named_split is None and not all_wanted:
            warn_if_merged({image.folder for image in images if image}, files.root)
    if absent and not any(found.values()):
        raise DataError(next(iter(absent.values())))
    for name, message in absent.items():
        warn_or_note(
            "left_out", splits[name].file, f"Left out the {name} split, which has none of its images. {message}"
        )
    return found


def _match(split: SplitFile, finder: ImageFinder, near: str) -> tuple[list[File | None], list[int]]:
    """The file of each image, and the numbers of those that are missing."""
    images: list[File | None] = [None] * len(split.document.images)
    first_use: dict[str, Image] = {}
    missing = []
    for number, image in enumerate(split.document.images):
        try:
            file = finder.find(image.file_name, near, split.named_split)
        except DataError as error:
            place = split.image_place(number)
            reject("missing_image", place, f"{place}: {error}. Name the folder with image_dir.")
            continue
        if file is None:
            missing += [] if isinstance(image, UnreadableImage) else [number]
        elif (other := first_use.setdefault(file.path, image)).file_name != image.file_name:
            place = split.image_place(number)
            reject(
                "missing_image",
                place,
                f"{place} is {image.file_name!r} and another is {other.file_name!r}, but only {file} is there for "
                "both. Add the missing image, or take its entry out.",
            )
        else:
            images[number] = file
    return images, missing


def _missing(split: SplitFile, count: int, finder: ImageFinder, searched: str, number: int) -> str:
    images = split.document.images
    namesakes = finder.namesakes(images[number].file_name)
    return (
        f"{split.image_place(number)} names {images[number].file_name!r}, which is not in {searched} "
        f"({count} of {len(images)} images are missing). "
        + (f"{namesakes[0]} has that name, but seems to belong to another folder or split. " if namesakes else "")
        + "Add the image, take its entry out, or name the images' folder with image_dir (--image-dir)."
    )
