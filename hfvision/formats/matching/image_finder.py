"""Finds the image that an annotation names, among the files of the dataset and nowhere else."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable

from hfvision.errors import DataError
from hfvision.formats.files.file import File, split_path
from hfvision.formats.matching.splits import split_of

MAX_PARTS = 100  # each ending of a path is tried


def folded(text: str) -> str:
    # Windows and macOS ignore letter case, and macOS stores accents apart from their letters.
    return unicodedata.normalize("NFC", text).casefold()


def path_parts(name: str) -> list[str]:
    return split_path(folded(name))[-MAX_PARTS:]


class ImageFinder:
    """Annotation tools write names such as `..\\label\\12.jpg` or `/home/user/images/a.jpg`: only their ends hold."""

    def __init__(self, files: Iterable[File]) -> None:
        self._by_name: dict[str, list[File]] = defaultdict(list)
        folders = set()
        for file in files:
            self._by_name[folded(file.name)].append(file)
            folders.add(file.folder)
        self._folder_names = {folded(folder.rpartition("/")[2]) for folder in folders}

    def namesakes(self, name: str) -> list[File]:
        parts = path_parts(name)
        return self._by_name.get(parts[-1], []) if parts else []

    def find(self, name: str, near: str, split: str | None) -> File | None:
        """The file that `name` means in an annotation of `split` that lies in the folder `near`.

        Raises DataError, without saying where the name stands, if several files fit equally well.
        """
        parts = path_parts(name)
        depths = {file: _shared_ending(parts, file) for file in self.namesakes(name)}
        files = [file for file, depth in depths.items() if self._may_be(file, parts, depth, split)]
        preferences: tuple[Callable[[File], int], ...] = (
            depths.__getitem__,
            lambda file: split is not None and split_of(file.folder) == split,
            lambda file: path_parts(file.path) == path_parts(near) + parts,
            lambda file: file.path.startswith(f"{near}/"),
            lambda file: name.endswith(file.name),
        )
        for rank in preferences:
            if len(files) > 1:
                best = max(map(rank, files))
                files = [file for file in files if rank(file) == best]
        if len(files) > 1:
            raise DataError(f"{name!r} could be {' or '.join(map(str, files[:5]))}")
        return files[0] if files else None

    def _may_be(self, file: File, parts: list[str], depth: int, split: str | None) -> bool:
        """A missing image must not be replaced by its namesake from another folder or split."""
        if depth == 1 and len(parts) > 1 and parts[-2] in self._folder_names:
            return False
        spelt_out = split_of("/".join(parts[-depth:-1]))
        return split is None or split_of(file.folder) in (None, split, "trainval", spelt_out)


def _shared_ending(parts: list[str], file: File) -> int:
    """How many parts at the end of the two paths are the same."""
    if len(parts) == 1:
        return 1
    pairs = list(zip(reversed(parts), reversed(path_parts(file.path)), strict=False))
    return next((depth for depth, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
