"""Finds the image that an annotation names, among the files of the dataset and nowhere else."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from hfvision.errors import DataError
from hfvision.formats.files.file import File, split_path
from hfvision.formats.matching.splits import split_of

MAX_PARTS = 100  # each ending of a path is tried


def folded(text: str) -> str:
    # Windows and macOS ignore letter case, and macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", text).casefold()


def path_parts(name: str) -> list[str]:
    """Without the spaces around each part, which tables and lists do not keep."""
    return [part.strip() for part in split_path(folded(name))[-MAX_PARTS:]]


class ImageFinder:
    """Annotation tools write names such as `..\\label\\12.jpg` or `/home/user/images/a.jpg`: only their ends hold."""

    def __init__(self, files: Iterable[File]) -> None:
        self._by_name: dict[str, list[File]] = defaultdict(list)
        folders, self._suffixes = set(), set[str]()
        for file in files:
            self._by_name[folded(file.name).strip()].append(file)
            folders.add(file.folder)
            self._suffixes.add(file.suffix)
        self._folder_names = {folded(folder.rpartition("/")[2]) for folder in folders}
        self._by_ending: dict[str, dict[tuple[str, ...], list[File]]] = {}

    def namesakes(self, name: str) -> list[File]:
        parts = path_parts(name)
        return self._by_name.get(parts[-1], []) if parts else []

    def find(self, name: str, near: str, split: str | None) -> File | None:
        """The file that `name` means in an annotation of `split` that lies in the folder `near`.

        Raises DataError, without saying where the name stands, if several files fit equally well.
        """
        parts = path_parts(name)
        files = self._closest(parts, split)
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
        if len(files) > 1:
            raise DataError(f"{name!r} could be {' or '.join(map(str, files[:5]))}")
        return files[0] if files else None

    def find_any_suffix(self, name: str, near: str, split: str | None) -> File | None:
        """The same for a name that may lack its suffix."""
        if file := self.find(name, near, split):
            return file
        files = [file for suffix in sorted(self._suffixes) if (file := self.find(name + suffix, near, split))]
        if len(files) > 1:
            raise DataError(f"{name!r} could be {' or '.join(map(str, files[:5]))}")
        return files[0] if files else None

    def required(self, names: Sequence[str], near: str, split: str | None, place: object) -> File:
        """The file of the first of these names that has one. They stand at `place`."""
        try:
            file = next(filter(None, (self.find_any_suffix(name, near, split) for name in names)), None)
        except DataError as error:
            raise DataError(f"{place}: {error}. Name the folder with image_dir.").about("missing_image") from None
        if file is None:
            raise DataError(
                f"{place} names {names[0]!r}, but there is no such image. Add it, take the entry out, or name the "
                "images' folder with image_dir."
            ).about("missing_image")
        return file

    def _closest(self, parts: list[str], split: str | None) -> list[File]:
        """Of the files that may be meant, those whose paths share the most parts with the end of `parts`.

        A missing image must not be replaced by its namesake from another folder or split.
        """
        least = 2 if len(parts) > 1 and parts[-2] in self._folder_names else 1
        for depth in range(len(parts), least - 1, -1):
            ending = self._ending_in(parts[-depth:])
            if files := [file for file in ending if self._fits_split(file, parts, split)]:
                return files
        return []

    def _ending_in(self, parts: list[str]) -> list[File]:
        """Frames of videos have the same few names in thousands of folders, so those are indexed by their endings."""
        namesakes = self._by_name.get(parts[-1], [])
        if len(parts) == 1 or len(namesakes) < 2:
            return [file for file in namesakes if _shared_ending(parts, file) == len(parts)]
        if parts[-1] not in self._by_ending:
            endings = self._by_ending[parts[-1]] = defaultdict(list)
            for file in namesakes:
                own = path_parts(file.path)
                for start in range(len(own) - 1):
                    endings[*own[start:]].append(file)
        return self._by_ending[parts[-1]].get(tuple(parts), [])

    def _fits_split(self, file: File, parts: list[str], split: str | None) -> bool:
        depth = _shared_ending(parts, file)
        spelt_out = split_of("/".join(parts[-depth:-1]))
        return split is None or split_of(file.folder) in (None, split, "trainval", spelt_out)


def _shared_ending(parts: list[str], file: File) -> int:
    """How many parts at the end of the two paths are the same."""
    if len(parts) == 1:
        return 1
    pairs = list(zip(reversed(parts), reversed(path_parts(file.path)), strict=False))
    return next((depth for depth, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
