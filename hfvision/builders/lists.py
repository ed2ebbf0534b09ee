"""Files that list images by name, one a line or a row."""

from collections import defaultdict
from collections.abc import Iterable

from hfvision.builders.files import File, only
from hfvision.builders.findings import caution, sound
from hfvision.builders.image_finder import path_parts
from hfvision.builders.pairing import ROLE_FOLDERS, Pair, Pairs
from hfvision.builders.splits import by_split, group_by_split, split_of
from hfvision.builders.text import Line, read_lines
from hfvision.builders.tree import FileTree
from hfvision.errors import DataError


def listed_splits(files: FileTree, option: str, lists: str | dict[str, str]) -> dict[str, File]:
    """The lists of images that the user names: one a split, or one whose name may tell its split."""
    if isinstance(lists, dict):
        return {split: files.file_option(option, path) for split, path in by_split(option, lists).items()}
    file = files.file_option(option, lists)
    return {(split_of(file.stem) or "train").replace("trainval", "train"): file}


def split_lists(files: FileTree) -> list[tuple[str, File]]:
    """Files such as train.txt, each with its split."""
    return [(split, file) for file in files if file.suffix == ".txt" and (split := split_of(file.stem, alone=True))]


def splits_from_lists(
    lists: list[tuple[str, File]], pairs: list[Pair], where: object, remedy: str
) -> dict[str, list[Pair]]:
    """Empty if the lists name none of the images. `remedy` is for two lists of one split."""
    splits = {}
    for split, rivals in group_by_split(lists, str, "").items():
        only(rivals, f"the list of the {split} split", remedy)
        splits[split] = listed_if_there(rivals[0], pairs)
    return reporting_unlisted(splits, pairs, where) if any(splits.values()) else {}


def splits_from_loose_lists(files: FileTree, pairs: list[Pair]) -> dict[str, list[Pair]]:
    """For images whose folders tell no split: from the lists beside or above them.

    Another list of held-out images gives a warning, since its images would be trained on.
    """
    stems, folders = {pair.stem for pair in pairs}, {f"{pair.image.folder}/" for pair in pairs}
    lists = [(split, file) for split, file in split_lists(files) if file.stem not in stems]
    near = [
        (split, file)
        for split, file in lists
        if not file.folder or all(folder.startswith(f"{file.folder}/") for folder in folders)
    ]
    splits = splits_from_lists(near, pairs, files.root, "Keep one.")
    if not splits and (unread := [file for split, file in lists if split in ("validation", "test")]):
        message = f"{unread[0]} is not read as a split, so all images are in train."
        caution("left_out", unread[0], f"{message} Put the lists into {files.root}, with one image's name a line.")
    return splits


def following_loose_lists(files: FileTree, pairs: Pairs) -> Pairs:
    if any(split for split, _ in pairs.found) or not (splits := splits_from_loose_lists(files, list(pairs))):
        return pairs
    return Pairs([(split, pair) for split, listed in splits.items() for pair in listed], pairs.orphans)


def listed_if_there(file: File, pairs: list[Pair]) -> list[Pair]:
    """Empty if not one of the list's images is there, as with a test split that was not fetched."""
    finder = PairFinder(pairs)
    is_there = any(finder.candidates(line.text, file.folder) for line in read_lines(file))
    return [pair for _, pair in finder.listed(file)] if is_there else []


def reporting_unlisted(splits: dict[str, list[Pair]], pairs: list[Pair], where: object) -> dict[str, list[Pair]]:
    listed = {pair.image for found in splits.values() for pair in found}
    if splits and (rest := [pair.image for pair in pairs if pair.annotation and pair.image not in listed]):
        message = f"Left out {len(rest)} labelled image(s) that are in no split of {where}, such as {rest[0]}."
        caution("left_out", where, message)
    return splits


class PairFinder:
    """Finds the pair that a line names: by its stem, its file name, or the end of its path."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._by_ending: dict[tuple[str, ...], list[Pair]] = defaultdict(list)
        self._folders: set[str] = set()
        for pair in pairs:
            folders = path_parts(pair.image.folder)
            self._folders.update(folders)
            for name in {*path_parts(pair.stem), *path_parts(pair.image.name)}:
                for start in range(len(folders) + 1):
                    self._by_ending[*folders[start:], name].append(pair)

    def listed(self, file: File) -> list[tuple[Line, Pair]]:
        split = split_of(file.stem)
        return sound(read_lines(file), lambda line: (line, self.find(line.text, line, split)), "missing_image")

    def candidates(self, name: str, near: str) -> list[Pair]:
        """Those that share the longest end with `name`, which is first taken as a path from the folder `near`."""
        parts = path_parts(name.strip("\"'"))
        if near and (beside := self._by_ending.get((*path_parts(near), *parts))):
            return beside
        for start in range(len(parts)):
            if found := self._by_ending.get(tuple(parts[start:])):
                return [pair for pair in found if not start or self._may_be(pair, parts[start - 1], len(parts) - start)]
        return []

    def find(self, name: str, line: Line, split: str | None = None) -> Pair:
        found = self.candidates(name, line.file.folder)
        if len(found) > 1:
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
        """The paths agree in their last `shared` parts, before which the list has the folder `named`.

        That may be another machine's folder, but a missing image must not be replaced by a namesake.
        """
        own = path_parts(pair.image.path)[:-shared]
        if not own or named in ROLE_FOLDERS:
            return True
        if named in self._folders or split_of(named) not in (None, split_of(pair.image.folder)):
            return False
        return shared > 1 or own[-1] in ROLE_FOLDERS
