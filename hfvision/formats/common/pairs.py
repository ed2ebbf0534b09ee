"""Finds the image that an annotation names, and pairs images with the annotation files of the same name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from hfvision.errors import DataError
from hfvision.formats.common.file import File, split_path
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import (
    DEPTH_WORDS,
    PHOTO_FOLDERS,
    PathOption,
    by_split,
    group_by_split,
    role_and_rest,
    split_of,
    warn_if_merged,
)
from hfvision.shards.schema import standard_name

MAX_PARTS = 100  # each ending of a path is tried

# VOC has these beside SegmentationClass, so they must not count as further folders of masks.
_VOC_FOLDERS = "segmentationobject|segmentationclass(png|npy|context)"
_OTHER_ROLES = re.compile(f"{_VOC_FOLDERS}|{PHOTO_FOLDERS}|{DEPTH_WORDS}")
_UPLOAD_PREFIX = re.compile(r"^([0-9a-f]{8}(-|__))+")

Stems = dict[File, str]
"""Files, each with the part of its name that it shares with its partner."""


def fold_name(text: str) -> str:
    """Normalise a name for comparison. Windows and macOS ignore case, and macOS stores accents apart."""
    return unicodedata.normalize("NFC", text).casefold()


def path_parts(name: str) -> list[str]:
    """Split a path into normalised parts, without the spaces around them, which tables and lists do not keep."""
    return [part.strip() for part in split_path(fold_name(name))[-MAX_PARTS:]]


def as_number(name: str) -> str | None:
    """Return a name of digits without its leading zeros, which a spreadsheet drops, or None for any other name."""
    return name.lstrip("0") or "0" if name.isdecimal() else None


class ImageFinder:
    """Annotation tools write names such as `..\\label\\12.jpg` or `/home/user/images/a.jpg`: only their ends hold.

    `image_dir` is the option that chose the files, if one did.
    """

    def __init__(self, files: Iterable[File], report: Reporter, image_dir: str | None = None) -> None:
        self.files = list(files)
        self.remedy = f"correct image_dir={image_dir!r}" if image_dir else "name the images' folder with image_dir"
        self._report = report
        self._by_name: dict[str, list[File]] = defaultdict(list)
        folders = set()
        self._suffixes = set[str]()
        for file in self.files:
            self._by_name[fold_name(file.name).strip()].append(file)
            folders.add(file.folder)
            self._suffixes.add(file.suffix)
        self._folder_names = {fold_name(folder.rpartition("/")[2]) for folder in folders}
        self._by_ending: dict[str, dict[tuple[str, ...], list[File]]] = {}

    def namesakes(self, name: str) -> list[File]:
        parts = path_parts(name)
        return self._by_name.get(parts[-1], []) if parts else []

    def find(self, name: str, near: str, split: str | None) -> File | None:
        """Return the file that `name` means in an annotation of `split` that lies in the folder `near`, or None.

        Raises DataError, without saying where the name stands, if several files fit equally well.
        """
        parts = path_parts(name)
        files = self._closest_files(parts, split) or self._uploaded_files(parts, split)
        preferences: tuple[Callable[[File], int], ...] = (
            lambda file: split is not None and split_of(file.folder) == split,
            lambda file: path_parts(file.path) == path_parts(near) + parts,
            lambda file: file.path.startswith(f"{near}/"),
            lambda file: split_path(name)[-1] == file.name,
            lambda file: name.strip().endswith(file.name),
        )
        for rank in preferences:
            if len(files) > 1:
                best = max(map(rank, files))
                files = [file for file in files if rank(file) == best]
        self._report.account_for(*files)
        return _only_candidate(name, files)

    def find_any_suffix(self, name: str, near: str, split: str | None) -> File | None:
        """Find the file for a name that may lack its suffix."""
        if file := self.find(name, near, split):
            return file
        files = [file for suffix in sorted(self._suffixes) if (file := self.find(name + suffix, near, split))]
        return _only_candidate(name, files)

    def require(self, names: Sequence[str], near: str, split: str | None, place: object) -> File:
        """Return the file of the first name that has one, or raise DataError. The names stand at `place`."""
        try:
            file = next(filter(None, (self.find_any_suffix(name, near, split) for name in names)), None)
            file = file or self._find_by_number(names[0], near, split)
        except DataError as error:
            raise DataError(f"{place}: {error}. Keep one, or {self.remedy}.").about("missing_image") from None
        if file is None:
            raise DataError(
                f"{place} names {names[0]!r}, but there is no such image. Add it, take the entry out, or {self.remedy}."
            ).about("missing_image")
        return file

    @cached_property
    def _by_number(self) -> dict[Any, list[File]]:
        return _group_files(plain_stems(self.files), lambda file, stem: as_number(stem))

    def _find_by_number(self, name: str, near: str, split: str | None) -> File | None:
        number = as_number(name)
        names = sorted({file.name for file in self._by_number.get(number, [])}) if number else []
        return _only_candidate(name, [file for padded in names if (file := self.find(padded, near, split))])

    def _closest_files(self, parts: list[str], split: str | None) -> list[File]:
        """Return the candidates whose paths share the most parts with the end of `parts`.

        A missing image must not be replaced by its namesake from another folder or split.
        """
        least = 2 if len(parts) > 1 and parts[-2] in self._folder_names else 1
        for depth in range(len(parts), least - 1, -1):
            ending = self._files_ending_in(parts[-depth:])
            if files := [file for file in ending if self._fits_split(file, parts, split)]:
                return files
        return []

    @cached_property
    def _by_upload_name(self) -> dict[Any, list[File]]:
        return _group_files({file: file.name for file in self.files}, lambda file, name: _upload_name(name))

    def _uploaded_files(self, parts: list[str], split: str | None) -> list[File]:
        """Return the files that are the named one before its upload to Label Studio, or after it."""
        files = self._by_upload_name.get(_upload_name(parts[-1]), []) if parts else []
        return [file for file in files if _is_one_upload(parts[-1], file.name) and self._fits_split(file, parts, split)]

    def _files_ending_in(self, parts: list[str]) -> list[File]:
        """Return the files whose paths end in `parts`. Namesakes are indexed, as video frames have thousands."""
        namesakes = self._by_name.get(parts[-1], [])
        if len(parts) == 1 or len(namesakes) < 2:
            return [file for file in namesakes if _shared_ending(parts, file) == len(parts)]
        if parts[-1] not in self._by_ending:
            endings = self._by_ending[parts[-1]] = defaultdict(list)
            for file in namesakes:
                file_parts = path_parts(file.path)
                for start in range(len(file_parts) - 1):
                    endings[*file_parts[start:]].append(file)
        return self._by_ending[parts[-1]].get(tuple(parts), [])

    def _fits_split(self, file: File, parts: list[str], split: str | None) -> bool:
        depth = _shared_ending(parts, file)
        spelt_out = split_of("/".join(parts[-depth:-1]))
        return split is None or split_of(file.folder) in (None, split, "trainval", spelt_out)


def _upload_name(name: str) -> str:
    """Return what is left of a name when Label Studio has renamed an upload, and its prefix is taken off again."""
    return re.sub(r"[^-\w.]", "", _UPLOAD_PREFIX.sub("", fold_name(unquote(name))).replace(" ", "_"))


def _is_one_upload(first: str, second: str) -> bool:
    """Tell whether just one of two names has an upload's prefix. Two that have one are different uploads."""
    return bool(_UPLOAD_PREFIX.match(first)) != bool(_UPLOAD_PREFIX.match(second))


def _only_candidate(name: str, files: list[File]) -> File | None:
    if len(files) > 1:
        raise DataError(f"{name!r} could be {' or '.join(map(str, files[:5]))}")
    return files[0] if files else None


def _shared_ending(parts: list[str], file: File) -> int:
    """Count the parts at the end of the two paths that are the same."""
    if len(parts) == 1:
        return 1
    pairs = list(zip(reversed(parts), reversed(path_parts(file.path)), strict=False))
    return next((depth for depth, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


class Pair(NamedTuple):
    image: File
    annotation: File | None
    stem: str


@dataclass
class FilePairs:
    """Images with their annotation files and the splits that their paths name. `orphans` have no image."""

    found: list[tuple[str | None, Pair]]
    orphans: list[File]
    files: FileTree

    def __iter__(self) -> Iterator[Pair]:
        return (pair for _, pair in self.found)

    @property
    def splits(self) -> dict[str, list[Pair]]:
        """The pairs of each split. Where there are splits, a loose picture with no annotation is no sample."""
        report = self.files.report
        named = {(split, pair.annotation is not None) for split, pair in self.found if split}
        has_only_bare_test = named == {("test", False)}
        if not named or has_only_bare_test:
            warn_if_merged({pair.image.folder for pair in self if pair.annotation}, self.files.root, report)
        samples = [(split, pair) for split, pair in self.found if split or pair.annotation or not named]
        if has_only_bare_test:
            samples = [(split or "train", pair) for split, pair in samples]
        return group_by_split(samples, lambda pair: pair.image, "Move it into the folder of a split.", report)

    def orphan_messages(self) -> Iterator[tuple[File, str]]:
        for file in self.orphans:
            yield file, f"{file} has no image of its name. Add the image, or take the file out."

    def annotated_splits(self, keep_unlabelled_test: bool = False) -> dict[str, list[Pair]]:
        """Return the splits without the images that nobody annotated, which would be learnt as background."""
        for file, message in self.orphan_messages():
            self.files.report.error("missing_image", file, message)
        kept = {}
        for split, pairs in self.splits.items():
            annotated = [pair for pair in pairs if pair.annotation]
            if annotated or (keep_unlabelled_test and split == "test"):
                kept[split] = annotated or pairs
        return kept


def plain_stems(files: Iterable[File]) -> Stems:
    return {file: file.stem for file in files}


def match_files(images: Stems, annotations: Stems, report: Reporter) -> dict[File, File]:
    """Return the annotation file of each image that has one.

    Two files are partners if their paths differ only in folders such as `images` and `labels`. Otherwise they are if no
    other file has their stem and they do not lie in different splits. Files that leave a doubt are reported, and
    taken out of both arguments.
    """
    partners: dict[File, File] = {}
    by_address = _group_files(images, _address)
    for address, found in _group_files(annotations, _address).items():
        if address in by_address and len(rivals := by_address[address] + found) > 2:
            message = (
                f"It is not clear which of {', '.join(map(str, rivals))} belong together. "
                "Keep one image and one annotation file of that name, or name their folders."
            )
            report.error("missing_image", found[0], message)
            report.account_for(*rivals)
            for file in rivals:
                (images if file in images else annotations).pop(file, None)
        elif address in by_address:
            partners[by_address[address][0]] = found[0]
    by_stem = _group_files(images, lambda file, stem: fold_name(stem))
    for stem, found in _group_files(annotations, lambda file, stem: fold_name(stem)).items():
        if len(found) == 1 and len(namesakes := by_stem.get(stem, [])) == 1:
            splits = {split_of(namesakes[0].folder), split_of(found[0].folder)}
            if len(splits - {None}) < 2:
                partners[namesakes[0]] = found[0]
    unpaired = {file: stem for file, stem in images.items() if file not in partners}
    uploads = _group_files(unpaired, lambda file, stem: _upload_name(stem))
    for file in annotations.keys() - set(partners.values()):
        found = uploads.get(_upload_name(annotations[file]), [])
        if len(found) == 1 and found[0] not in partners and _is_one_upload(found[0].name, file.name):
            partners[found[0]] = file
    report.account_for(*partners, *partners.values())
    return partners


def _address(file: File, stem: str) -> tuple[str, ...]:
    """Return what is left of a file's path without the folders that name its role."""
    folders = (part for part in fold_name(file.folder).split("/") if not _OTHER_ROLES.fullmatch(part))
    return *(standard_name(rest) for part in folders if (rest := role_and_rest(part)[1])), fold_name(stem)


def _group_files(stems: Stems, key: Callable[[File, str], object]) -> dict[object, list[File]]:
    groups = defaultdict(list)
    for file, stem in stems.items():
        groups[key(file, stem)].append(file)
    return groups


def find_pairs(
    files: FileTree,
    folders: dict[str, PathOption],
    images_among: Callable[[list[File], bool], Stems],
    annotations_among: Callable[[list[File], bool], Stems],
) -> FilePairs:
    """Pair a tree's images with their annotation files.

    `folders` has the two options that name the images' and the annotations' folder, in that order. The two functions
    pick their files from a list, and are told whether the user named its folder.
    """
    per_split = {name: by_split(name, value) for name, value in folders.items() if isinstance(value, dict)}
    if len({frozenset(paths) for paths in per_split.values()}) > 1:
        raise DataError(f"{' and '.join(folders)} must name the same splits.")
    found: list[tuple[str | None, Pair]] = []
    orphans: list[File] = []
    for split in next(iter(per_split.values()), [None]):
        paths: dict[str, Any] = folders | {name: per_split[name][split] for name in per_split if split}
        image_folder, label_folder = (files.folder_option(name, path) for name, path in paths.items())
        image_path, label_path = paths.values()
        annotations = annotations_among(label_folder.files, label_path is not None)
        taken = {file.location for file in annotations}
        images = images_among([f for f in image_folder.files if f.location not in taken], image_path is not None)
        partners = match_files(images, annotations, files.report)
        if len(per_split) != 1:  # with one folder for all splits, each leaves the others' files over
            used = set(partners.values())
            orphans += [file for file in annotations if file not in used]
        for image, stem in images.items():
            partner = partners.get(image)
            told = split_of(f"{label_folder.path}/{partner.folder}") if partner else None
            if partner or len(per_split) != 1 or next(iter(folders)) in per_split:
                image_split = split or told or files.split_of(f"{image_folder.path}/{image.folder}")
                found.append((image_split, Pair(image, partner, stem)))
    return FilePairs(found, orphans, files)
