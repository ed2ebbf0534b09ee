"""Files that list images by name, one a line or a row."""

from collections import defaultdict
from collections.abc import Iterable

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.files.text import Line, read_lines
from hfvision.formats.files.tree import FileTree
from hfvision.formats.matching.image_finder import path_parts
from hfvision.formats.matching.pairing import Pair
from hfvision.formats.matching.splits import ROLE_FOLDERS, by_split, split_of
from hfvision.formats.records.findings import read_valid


def listed_splits(files: FileTree, option: str, lists: str | dict[str, str]) -> dict[str, File]:
    """The lists of images that the user names: one a split, or one whose name may tell its split."""
    if isinstance(lists, dict):
        return {split: files.file_option(option, path) for split, path in by_split(option, lists).items()}
    file = files.file_option(option, lists)
    return {(split_of(file.stem) or "train").replace("trainval", "train"): file}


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
        return read_valid(read_lines(file), lambda line: (line, self.find(line.text, line, split)), "missing_image")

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
        """The paths agree in their last `shared` parts, before which the list has the folder `named`.

        That may be another machine's folder, but a missing image must not be replaced by a namesake.
        """
        own = path_parts(pair.image.path)[:-shared]
        if not own or named in ROLE_FOLDERS:
            return True
        if named in self._folders or split_of(named) not in (None, split_of(pair.image.folder)):
            return False
        return shared > 1 or own[-1] in ROLE_FOLDERS
