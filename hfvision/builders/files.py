"""The files of a dataset. Builders read only what is listed here, so no annotation can lead outside the folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from hfvision.errors import DataError

_CLUTTER = frozenset(("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir"))


@dataclass(frozen=True, slots=True)
class File:
    """`path` is relative to the tree, with forward slashes. `location` is where the user finds the file."""

    path: str
    location: str
    size: int
    changed: tuple[int, int]

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def suffix(self) -> str:
        """In lower case, with its dot."""
        stem, dot, suffix = self.name.rpartition(".")
        return dot + suffix.lower() if stem else ""

    @property
    def stem(self) -> str:
        return self.name[: len(self.name) - len(self.suffix)]

    def read(self) -> bytes:
        try:
            return Path(self.location).read_bytes()
        except OSError as error:
            raise DataError(f"{self} cannot be read: {error.strerror}. Check the file and its permissions.") from None


class FileTree:
    """All files under `root`, in the order of their paths, without hidden ones and other clutter."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            problem = "is a file, not a folder" if root.exists() else "does not exist"
            raise DataError(f"{root} {problem}. Set data_dir (--data-dir) to the folder that holds the dataset.")
        self.root = root
        self._files = {file.path: file for file in sorted(_walk(str(root), "", ()), key=lambda file: file.path)}
        self._outside: list[File] = []

    def __iter__(self) -> Iterator[File]:
        return iter(self._files.values())

    def file_option(self, option: str, value: str) -> File:
        """The file that the user names in an option."""
        if file := self._files.get(Path(value).as_posix()):
            return file
        path = self._named_path(option, value)
        if not path.is_file():
            raise DataError(f"{option} must name a file, but {path} is a folder.")
        inside = path.is_relative_to(self.root)
        file = _file(path.relative_to(self.root).as_posix() if inside else path.name, str(path), path.stat())
        self._outside.append(file)
        return file

    def folder_option(self, option: str, value: str) -> list[File]:
        """The files under the folder that the user names in an option, with paths relative to it."""
        path = self._named_path(option, value)
        if not path.is_dir():
            raise DataError(f"{option} must name a folder, but {path} is a file.")
        files = list(FileTree(path))
        self._outside.extend(files)
        return files

    def fingerprint(self) -> str:
        """Changes when any file that a builder may have read does."""
        digest = xxhash.xxh3_128()
        for file in (*self, *self._outside):
            digest.update(repr((file.location, file.size, file.changed)).encode())
        return digest.hexdigest()

    def _named_path(self, option: str, value: str) -> Path:
        """An option's path is relative to the dataset's folder or, failing that, to the working directory."""
        for path in (self.root / Path(value).expanduser(), Path(value).absolute()):
            if path.exists():
                return path
        raise DataError(f"{option}={value!r} does not exist. Give a path inside {self.root}, or an absolute one.")


def _file(path: str, location: str, status: os.stat_result) -> File:
    return File(path, location, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[File]:
    """Follows links, since datasets are often put together from them, but not in circles."""
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in above):
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        if above and Path(folder).name == "lost+found":
            return
        raise DataError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield _file(prefix + entry.name, entry.path, entry.stat())
