"""The files of a dataset. Builders read only what is listed here, so no annotation can lead outside the folder."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from hfvision.errors import DataError
from hfvision.formats.files.archives import Archive, archive_stem
from hfvision.formats.files.file import File, is_clutter, storable
from hfvision.formats.matching.splits import split_of
from hfvision.formats.records.findings import warn_or_note

_IN_EVERY_ARCHIVE = re.compile(r"(^|/)(readme|licen|class)[^/]*$|\.(ya?ml|names)$", re.IGNORECASE)


class Folder(NamedTuple):
    """`files` have paths relative to the folder. `path` is its own within the tree, or its name if it is outside."""

    path: str
    files: list[File]


class FileTree:
    """Files in the order of their paths, without hidden ones and other clutter. Archives appear as if unpacked.

    `root` is where options' relative paths start. Files were fetched for `splits` only, if that is given.
    """

    def __init__(
        self, root: Path, files: Iterable[File], archives: Iterable[Archive], splits: Collection[str] | None = None
    ) -> None:
        self.root, self._splits = root, splits
        self._files = {file.path: file for file in files}
        for archive in archives:
            self._files = {file.path: file for file in self._placed(archive)} | self._files
        self._files = dict(sorted(self._files.items()))
        self._outside: list[File] = []

    @classmethod
    def scan(cls, root: Path, own: str = "") -> Self:
        """`root` is a folder or one archive.

        Where names in it match the pattern `own`, its other folders and archives are left alone, as other datasets.
        """
        if root.is_file() and archive_stem(root.name):
            return cls(root, Archive(local_file(root.name, root), str(root)).members(), ())
        if not root.is_dir():
            problem = "is a file, not a folder" if root.exists() else "does not exist"
            raise DataError(f"{root} {problem}. Set data_dir (--data-dir) to the folder that holds the dataset.")
        ours = {path.name for path in root.iterdir() if own and re.fullmatch(own, path.name, re.IGNORECASE)}
        others = {path.name for path in root.iterdir() if ours and (path.is_dir() or archive_stem(path.name))} - ours
        found = list(_walk(str(root), "", (), others))
        loose = [file for file in found if not archive_stem(file.name)]
        archives = sorted((Archive(f, f.location) for f in found if archive_stem(f.name)), key=lambda a: a.file.path)
        return cls(root, loose, _still_packed(archives, loose))

    def __iter__(self) -> Iterator[File]:
        return iter(self._files.values())

    def named(self, *names: str) -> list[File]:
        """The files that have one of these lower-case names, in any folder and letter case."""
        return [file for file in self if file.name.lower() in names]

    def wants(self, split: str | None) -> bool:
        return self._splits is None or split is None or split in self._splits

    def split_of(self, path: str) -> str | None:
        """The split that a path within the tree names or, failing that, the tree's own folder if it is just that."""
        return split_of(path) or split_of(self.root.name, alone=True)

    def file_option(self, option: str, value: str) -> File:
        """The file that the user names in an option."""
        if file := self._files.get(Path(value).as_posix()):
            return file
        path = self._named_path(option, value)
        if not path.is_file():
            raise DataError(f"{option} must name a file, but {path} is a folder.")
        self._outside.append(local_file(self._path_within(path), path))
        return self._outside[-1]

    def folder_option(self, option: str, value: str) -> Folder:
        """The folder that the user names in an option."""
        prefix = Path(value).as_posix() + "/"
        if inside := [replace(file, path=file.path[len(prefix) :]) for file in self if file.path.startswith(prefix)]:
            return Folder(prefix[:-1], inside)
        path = self._named_path(option, value)
        if not path.is_dir() and not archive_stem(path.name):
            raise DataError(f"{option} must name a folder, but {path} is a file.")
        files = list(FileTree.scan(path))
        self._outside.extend(files)
        return Folder(self._path_within(path), files)

    def with_outside(self) -> list[File]:
        """Every file that a builder may have read: the tree's, and those that options named."""
        return [*self, *self._outside]

    def fingerprint(self) -> str:
        """Changes when any file that a builder may have read does."""
        digest = xxhash.xxh3_128()
        for file in self.with_outside():
            digest.update(repr((file.location, file.size, file.changed)).encode())
        return digest.hexdigest()

    def _named_path(self, option: str, value: str) -> Path:
        """An option's path is relative to the dataset's folder or, failing that, to the working directory."""
        for path in (self.root / Path(value).expanduser(), Path(value).absolute()):
            if path.exists():
                return path
        raise DataError(f"{option}={value!r} does not exist. Give a path inside {self.root}, or an absolute one.")

    def _path_within(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else path.name

    def _placed(self, archive: Archive) -> list[File]:
        """An archive of one folder appears beside itself. Others, and one whose name alone tells the split, get a
        folder of that name."""
        members, beside = archive.members(), f"{archive.file.folder}/".lstrip("/")
        tops = {member.path.partition("/")[0] if member.folder else "" for member in members}
        adds_split = split_of(archive.stem) not in (None, "trainval") and not any(map(split_of, tops))
        clashes = any(self._files.get(beside + member.path, member).size != member.size for member in members)
        prefix = f"{beside}{archive.stem}/" if len(tops) > 1 or "" in tops or adds_split or clashes else beside
        return [replace(member, path=prefix + member.path) for member in members]


def local_file(path: str, location: str | Path, status: os.stat_result | None = None) -> File:
    status = status or Path(location).stat()
    return File(storable(path), str(location), status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def _still_packed(archives: list[Archive], loose: list[File]) -> list[Archive]:
    """Downloads are often kept beside what was unpacked from them. Then the unpacked files count, edits and all."""
    if not archives or not loose:
        return archives
    by_ending = defaultdict(list)
    for file in loose:
        parts = file.path.split("/")
        for start in range(len(parts)):
            by_ending["/".join(parts[start:])].append(file)

    def is_loose(archive: Archive, path: str, size: int) -> bool:
        """Where the archive would put it, or with the same size under some other folder."""
        beside, split = f"{archive.file.folder}/".lstrip("/"), split_of(f"{archive.stem}/{path}")
        return any(
            file.path == f"{beside}{archive.stem}/{path}"
            or (
                split_of(file.path) in (None, split, split_of(path))
                and (file.size == size or file.path == beside + path)
            )
            for file in by_ending.get(path, ())
        )

    packed = []
    for archive in archives:
        members = [(path, size) for path, size in archive.first_members() if not _IN_EVERY_ARCHIVE.search(path)]
        absent = [path for path, size in members if not is_loose(archive, path, size)]
        if len(absent) == len(members):
            packed.append(archive)
        elif absent:
            warn_or_note(
                "left_out",
                archive.file,
                f"{archive.file} has been unpacked, so only the unpacked files are read, but {absent[0]} and "
                f"{len(absent) - 1} more are not among them. Unpack it again or, if that is meant, move it away.",
            )
    return packed


def _walk(folder: str, prefix: str, above: tuple[str, ...], skipped: Collection[str] = ()) -> Iterator[File]:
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
        if is_clutter(entry.name) or entry.name in skipped:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield local_file(prefix + entry.name, entry.path, entry.stat())
