"""Lists that name images, and the splits that those give."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from hfvision.errors import DataError
from hfvision.formats.common.annotations import Annotation
from hfvision.formats.common.file import File, single_file
from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.pairs import FilePairs, Pair, as_number, path_parts
from hfvision.formats.common.parsers import Line, read_lines
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import HELD_OUT, ROLE_FOLDERS, group_by_split, split_of

_Lists = list[tuple[str, File]]
"""Each file with its split."""

_LIST_WORD = re.compile(r"[_-]?(list|ids|files|images|set|split)$", re.IGNORECASE)
_LABELS = re.compile(r"[\s,;][^.]*$")


class PairFinder:
    """Finds the pair that a line names: by its stem, its file name, or the end of its path."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._by_ending: dict[tuple[str, ...], list[Pair]] = defaultdict(list)
        self._by_number: dict[str | None, list[Pair]] = defaultdict(list)
        self._folders: set[str] = set()
        for pair in pairs:
            if number := as_number(pair.stem):
                self._by_number[number].append(pair)
            folders = path_parts(pair.image.folder)
            self._folders.update(folders)
            for name in {*path_parts(pair.stem), *path_parts(pair.image.name)}:
                for start in range(len(folders) + 1):
                    self._by_ending[*folders[start:], name].append(pair)

    @classmethod
    def of_images(cls, images: Iterable[File]) -> Self:
        return cls(Pair(image, None, image.stem) for image in images)

    def read_list(self, lines: Iterable[Line], report: Reporter, split: str | None) -> dict[Line, Pair]:
        """Return the pair that each line of a split's list names."""
        found = report.read_each(lines, lambda line: (line, self.find(line.text, line, split)), kind="missing_image")
        return dict(found)

    def candidates(self, name: str, near: str) -> list[Pair]:
        """Return the pairs whose paths share the longest end with `name`, first taken as a path from `near`."""
        parts = path_parts(name.strip("\"'"))
        if near and (beside := self._by_ending.get((*path_parts(near), *parts))):
            return beside
        for start in range(len(parts)):
            if found := self._by_ending.get(tuple(parts[start:])):
                return [pair for pair in found if not start or self._may_be(pair, parts[start - 1], len(parts) - start)]
        return []

    def find(self, name: str, line: Line, split: str | None = None) -> Pair:
        found = self.candidates(name, line.file.folder) or self._by_number.get(as_number(name), [])
        if len(found) > 1:
            found = [pair for pair in found if pair.image.name == pair.image.name.strip()] or found
            whole = [pair for pair in found if len(path_parts(pair.image.path)) == len(path_parts(name))]
            found = [pair for pair in found if split and split_of(pair.image.folder) == split] or whole or found
        if not found:
            message = f"{line} names {name!r}, but there is no such image. Add it, or take the line out."
            raise DataError(message).about("missing_image")
        if len(found) > 1:
            rivals = " or ".join(str(pair.image) for pair in found[:5])
            raise DataError(f"{line}: {name!r} could be {rivals}. Write the folder before the name.")
        return found[0]

    def _may_be(self, pair: Pair, named: str, shared: int) -> bool:
        """Return whether a list may mean this pair, whose path agrees only in the last `shared` parts.

        Before those the list has the folder `named`. That may be another machine's folder, but a missing image must not
        be replaced by a namesake.
        """
        folders = path_parts(pair.image.path)[:-shared]
        if not folders or named in ROLE_FOLDERS:
            return True
        if named in self._folders or split_of(named) not in (None, split_of(pair.image.folder)):
            return False
        return shared > 1 or folders[-1] in ROLE_FOLDERS


def split_lists(files: Iterable[File], suffix: str = ".txt") -> _Lists:
    """Find files such as train.txt and val_list.txt."""
    texts = (file for file in files if file.suffix == suffix)
    return [(split, file) for file in texts if (split := split_of(_LIST_WORD.sub("", file.stem), alone=True))]


def read_lists(lists: _Lists, pairs: list[Pair], remedy: str, report: Reporter) -> dict[str, list[Pair]]:
    """Return each split's listed pairs, or {} if no list names an image. `remedy` is for two lists of one split."""
    splits = {}
    for split, rivals in group_by_split(lists, lambda file: file, "", report).items():
        single_file(rivals, f"the list of the {split} split", remedy)
        splits[split] = read_optional_list(rivals[0], pairs, report)
    return splits if any(splits.values()) else {}


def _splits_from_loose_lists(files: FileTree, pairs: list[Pair]) -> dict[str, list[Pair]]:
    """Split images that would all be trained on by the lists beside or above them. Return {} if there are none.

    Without a list for training, that split has the images that no other has.
    """
    stems = {pair.stem for pair in pairs}
    folders = {f"{pair.image.folder}/" for pair in pairs}
    unread = (file for file in files if file.location not in files.report.accounted)
    found = split_lists(files) or split_lists(unread, ".csv")
    lists = [(split, file) for split, file in found if file.stem not in stems]
    near = [
        (split, file)
        for split, file in lists
        if not file.folder or all(folder.startswith(f"{file.folder}/") for folder in folders)
    ]
    has_train = any(split == "train" for split, _ in near)
    named = near if has_train else [(split.replace("trainval", "train"), file) for split, file in near]
    splits = {split: listed for split, listed in read_lists(named, pairs, "Keep one.", files.report).items() if listed}
    for split, file in lists:
        if split not in splits and (split in HELD_OUT or not file.size):
            _report_unread(file, (split, file) in near, files, splits.get("train", pairs))
    if not splits:
        return {}
    held = {pair.image for split, listed in splits.items() if split != "train" for pair in listed}
    if not has_train:
        splits["train"] = [pair for pair in splits.get("train", pairs) if pair.image not in held]
    return warn_of_unlisted(splits, pairs, files.root, files.report)


def _report_unread(file: File, is_near: bool, files: FileTree, train: list[Pair]) -> None:
    """Warn of a list of held-out images that is not read. Refuse it if those would be trained on."""
    if not (lines := read_lines(file)):
        reason = "it is empty. Fill it, or take it out"
    elif not is_near:
        reason = f"it does not lie beside or above all the images. Move the lists into {files.root}"
    else:
        reason = f"it names none of the images, as in {lines[0].text[:80]!r}. Write only an image's name on each line"
    message = f"{file} is not read as a split, since {reason}."
    if _naming_lines(file, PairFinder(train)):
        message += " As it is, its images would be trained on."
        files.report.error("unclear_split", file, message, whole_file=True)
    else:
        files.report.warning("left_out", file, message)


def apply_loose_lists(pairs: FilePairs) -> FilePairs:
    """Split the pairs by lists such as val.txt, unless their folders hold some images out already."""
    if any(split in HELD_OUT for split, _ in pairs.found):
        return pairs
    splits = _splits_from_loose_lists(pairs.files, list(pairs))
    found: list[tuple[str | None, Pair]] = [(split, pair) for split, listed in splits.items() for pair in listed]
    return replace(pairs, found=found) if splits else pairs


def annotations_by_loose_lists(files: FileTree, annotations: Iterable[Annotation]) -> dict[str, list[Annotation]]:
    """Split annotations by lists such as val.txt. Return {} if there are none."""
    by_image = {entry.image: entry for entry in annotations}
    splits = _splits_from_loose_lists(files, [Pair(image, image, image.stem) for image in by_image])
    return {split: [by_image[pair.image] for pair in pairs] for split, pairs in splits.items()}


def read_optional_list(file: File, pairs: list[Pair], report: Reporter) -> list[Pair]:
    """Return the listed pairs, or none if all are missing, as with a test split that was not fetched."""
    report.account_for(file)
    finder = PairFinder(pairs)
    return list(finder.read_list(_naming_lines(file, finder), report, split_of(file.stem)).values())


def _naming_lines(file: File, finder: PairFinder) -> list[Line]:
    """Return a list's lines without the labels that may follow the names, or none if no line names an image."""
    lines = read_lines(file)
    if file.suffix == ".csv":  # its first column counts, which may have a header, and a row for each box
        by_name = {re.split("[,;\t]", line.text)[0]: line for line in lines}
        lines = [line._replace(text=name) for name, line in by_name.items()]
        lines = lines[1:] if lines and not finder.candidates(lines[0].text, file.folder) else lines
    if not any(finder.candidates(line.text, file.folder) for line in lines):
        lines = [line._replace(text=_LABELS.sub("", line.text)) for line in lines]
    return lines if any(finder.candidates(line.text, file.folder) for line in lines) else []


def warn_of_unlisted(
    splits: dict[str, list[Pair]], pairs: list[Pair], where: object, report: Reporter
) -> dict[str, list[Pair]]:
    """Warn of labelled images that are in no split, and return the splits."""
    listed = {pair.image for found in splits.values() for pair in found}
    if splits and (rest := [pair.image for pair in pairs if pair.annotation and pair.image not in listed]):
        message = f"Left out {len(rest)} labelled image(s) that are in no split of {where}, such as {rest[0]}."
        report.account_for(*rest)
        report.warning("left_out", where, message)
    return splits
