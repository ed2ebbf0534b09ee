"""The files of a dataset, in folders and archives, and the listing by which a format recognises them."""

import bz2
import gzip
import lzma
import os
import re
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import datasets
import xxhash
from tqdm.auto import tqdm

from hfvision.data.metainfo import Pixels
from hfvision.errors import DataError
from hfvision.formats.common import limits
from hfvision.formats.common.file import (
    UTF16_MARKS,
    File,
    Member,
    Span,
    escape_name,
    is_clutter,
    single_file,
    split_path,
)
from hfvision.formats.common.report import Reporter
from hfvision.formats.common.splits import PathOption, by_split, in_order, split_of
from hfvision.storage.store import RangeFile, Store

ExifOrientation = Literal["auto", "apply", "ignore"]
"""Whether annotations belong to the upright picture ("apply"), to the stored one, or as the declared size shows."""

_ARCHIVE = re.compile(r"(.+?)\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_FORMAT_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)
_DAMAGE = (*_FORMAT_ERRORS, EOFError, struct.error, ValueError, OverflowError)
_LOCAL_HEADER_BYTES = 512  # without the name; only the header itself tells the length of its extra fields
_PEEK_BYTES = 2**25
_IN_EVERY_ARCHIVE = re.compile(r"(^|/)(readme|licen|class)[^/]*$|\.(ya?ml|names)$", re.IGNORECASE)
_EXCERPT_BYTES = 2048
_FILES_READ = 12  # of each suffix


class RemoteZip(NamedTuple):
    """A zip archive that is read at its URL, by ranges."""

    store: Store
    name: str
    size: int


@dataclass(frozen=True)
class Archive:
    """A zip or tar archive. No member is ever written out under its own name.

    `file` is the archive as the user knows it. `source` is its path on disk, unless it is a remote zip.
    """

    file: File
    source: str | RemoteZip

    @property
    def stem(self) -> str:
        return archive_stem(self.file.name) or self.file.name

    def members(self, report: Reporter) -> list[File]:
        """List the archive's files, with their paths inside it."""
        with self.explain_errors():
            found = list(self._zip_members() if self.file.suffix == ".zip" else self._tar_members(report))
        return [
            File(path, f"{self.file}/{path}", size, self.file.changed, member)
            for name, size, member in found
            if (path := _normalise_path(name))
        ]

    def first_members(self) -> Iterator[tuple[str, int]]:
        """Yield the paths and sizes of all members or, of a compressed tar, those of the first few."""
        with self.explain_errors():
            if self.file.suffix in (".zip", ".tar"):
                yield from ((member.path, member.size) for member in self.members(Reporter("check")))
                return
            with tarfile.open(str(self.source)) as tar:
                for info in tar:
                    if info.isfile() and (path := _normalise_path(info.name)):
                        yield path, info.size
                    if info.offset_data + info.size > _PEEK_BYTES:
                        return

    @contextmanager
    def explain_errors(self, member: str = "") -> Iterator[None]:
        """Turn the errors of a damaged or unsupported archive into a DataError with a remedy."""
        name = f"{member} in {self.file}" if member else self.file
        try:
            yield
        except (*_DAMAGE, OSError) as error:
            # gzip and bz2 report damage as an OSError with no errno. A server's failure may have none either.
            if not isinstance(error, _DAMAGE) and (error.errno is not None or isinstance(self.source, RemoteZip)):
                raise
            raise DataError(f"{name} is cut off or damaged: {error}. Get the archive again, or move it away.") from None
        except (NotImplementedError, RuntimeError) as error:  # a password, or a rare kind of compression
            raise DataError(f"{name} cannot be read in its archive: {error}. Unpack it first.") from None

    def open_zip(self) -> zipfile.ZipFile:
        return _open_zip(self.source, self.file.changed, os.getpid())

    def _zip_members(self) -> Iterator[tuple[str, int, Member]]:
        for info in self.open_zip().infolist():
            if not info.filename.endswith("/"):
                yield _zip_name(info), info.file_size, _ZipMember(self, info)

    def _tar_members(self, report: Reporter) -> Iterator[tuple[str, int, Member]]:
        path = self._uncompressed_tar()
        spans = {}
        unread = []
        with tarfile.open(path, "r:") as tar:
            for info in tar:
                if info.isreg() and not info.issparse():
                    spans[info.name] = Span(path, info.offset_data, info.size)
                elif info.islnk() and info.linkname in spans:
                    spans[info.name] = spans[info.linkname]
                elif (info.issym() or info.issparse()) and _normalise_path(info.name):
                    unread.append(info.name)
            # tarfile ends quietly where an archive is cut between two members.
            if Span(path, tar.offset, tarfile.BLOCKSIZE).read() != bytes(tarfile.BLOCKSIZE):
                raise EOFError("its end is missing")
        if unread:
            message = f"Left out {len(unread)} link(s) or sparse file(s) in {self.file}, such as {unread[0]!r}."
            report.warning("left_out", self.file, f"{message} To read them, unpack it first.")
        return ((name, span.size, span) for name, span in spans.items())

    def _uncompressed_tar(self) -> str:
        """Return the path of an uncompressed tar, for random access. It is made once, in the cache of `datasets`."""
        assert isinstance(self.source, str)
        start = Span(self.source, 0, 8).read()
        decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        if decompress is None:
            return self.source
        folder = Path(datasets.config.EXTRACTED_DATASETS_PATH)
        identity = repr((self.source, self.file.size, self.file.changed))
        plain = folder / f"{xxhash.xxh3_128_hexdigest(identity.encode())}.tar"
        if not plain.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch, Path(self.source).open("rb") as raw:
                with (
                    tqdm.wrapattr(raw, "read", self.file.size, desc=self.file.name, delay=1) as counted,
                    Path(scratch, "part").open("wb") as out,
                ):
                    inflated = decompress(counted)
                    while chunk := inflated.read(2**20):
                        out.write(chunk)
                        _check_inflation(self.file.size, out.tell(), limits.FREELY_INFLATED_TAR)
                Path(scratch, "part").replace(plain)
        return str(plain)


@dataclass(frozen=True, slots=True)
class _ZipMember:
    archive: Archive
    info: zipfile.ZipInfo

    def read(self) -> bytes:
        with self.archive.explain_errors(self.info.filename):
            if self.info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):  # zipfile sets these no bound
                raise NotImplementedError("it is compressed with bzip2 or LZMA")
            packed = min(self.info.compress_size, self.archive.file.size)
            _check_inflation(packed, self.info.file_size, limits.FREELY_INFLATED)
            archive = self.archive.open_zip()
            start = self.info.header_offset
            if isinstance(archive.fp, RangeFile):
                header = _LOCAL_HEADER_BYTES + len(self.info.filename.encode())
                archive.fp.announce(start, start + header + self.info.compress_size)
            with archive.open(self.info) as member:
                # Without a count, it would inflate all that there is, whatever size the archive has declared.
                return member.read(self.info.file_size + 1)

    def excerpts(self, length: int) -> list[bytes]:
        if self.info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            return [b""]
        with self.archive.explain_errors(self.info.filename), self.archive.open_zip().open(self.info) as member:
            return [member.read(3 * length)]


def _check_inflation(packed: int, unpacked: int, free: int) -> None:
    if unpacked > max(packed * limits.INFLATION, free):
        raise NotImplementedError(f"it grows beyond the limit of {limits.INFLATION} times its packed size")


def archive_stem(name: str) -> str | None:
    """Return an archive's name without its suffixes, or None for any other name."""
    return match[1] if (match := _ARCHIVE.fullmatch(name)) else None


@lru_cache(16)
def _open_zip(source: str | RemoteZip, changed: tuple[int, int], process: int) -> zipfile.ZipFile:
    """Open a zip once in each process, since forked ones would share its position."""
    return zipfile.ZipFile(source if isinstance(source, str) else RangeFile(*source))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Decode a member's name. macOS and Info-ZIP write UTF-8 without the flag that says so."""
    flagged = info.flag_bits & 0x800
    return info.filename if flagged else info.filename.encode("cp437").decode(errors="surrogateescape")


def _normalise_path(name: str) -> str:
    """Normalise a member's path. Return "" for junk such as `__MACOSX`."""
    parts = split_path(name)
    return "" if any(map(is_clutter, parts)) else escape_name("/".join(parts))


class SubFolder(NamedTuple):
    """A folder's files, with paths relative to it. `path` is its place in the tree, or its name if outside."""

    path: str
    files: list[File]


class ImageOptions(NamedTuple):
    """The options that every dataset has. See `build`, and the manual's page on formats."""

    pixels: Pixels | None = None
    in_place: bool | None = None
    exif_orientation: ExifOrientation = "auto"
    keep_unannotated: bool = False


class FileTree:
    """Files in the order of their paths, without hidden ones and other clutter. Archives appear as if unpacked.

    Readers open only what is listed here, so no annotation can lead outside the folder. `root` is where options'
    relative paths start. Files were fetched for `splits` only, if that is given. A file that is looked up by its
    name counts as read.
    """

    def __init__(
        self,
        root: Path,
        files: Iterable[File],
        archives: Iterable[Archive],
        report: Reporter,
        splits: Collection[str] | None = None,
    ) -> None:
        self.root = root
        self.report = report
        self.options = ImageOptions()
        self._splits = splits
        self._files = {file.path: file for file in files}
        for archive in archives:
            self._files = {file.path: file for file in self._place_members(archive)} | self._files
        self._files = dict(sorted(self._files.items()))
        self._outside: list[File] = []

    @classmethod
    def scan(cls, root: Path, report: Reporter, pattern: str = "") -> Self:
        """List a folder or one archive.

        Where names in it match `pattern`, its other folders and archives are left alone, as other datasets.
        """
        if root.is_file() and archive_stem(root.name):
            return cls(root, Archive(local_file(root.name, root), str(root)).members(report), (), report)
        if not root.is_dir():
            problem = "is a file, not a folder" if root.exists() else "does not exist"
            raise DataError(f"{root} {problem}. Set data_dir (--data-dir) to the folder that holds the dataset.")
        ours = {path.name for path in root.iterdir() if pattern and re.fullmatch(pattern, path.name, re.IGNORECASE)}
        others = {path.name for path in root.iterdir() if ours and (path.is_dir() or archive_stem(path.name))} - ours
        found = list(walk_files(str(root), "", (), others))
        loose = [file for file in found if not archive_stem(file.name)]
        archives = sorted((Archive(f, f.location) for f in found if archive_stem(f.name)), key=lambda a: a.file.path)
        return cls(root, loose, _drop_unpacked(archives, loose, report), report)

    def __iter__(self) -> Iterator[File]:
        return iter(self._files.values())

    def named(self, *names: str) -> list[File]:
        """Return the files that have one of these lower-case names, in any folder and letter case."""
        self.report.account_for(*(found := [file for file in self if file.name.lower() in names]))
        return found

    def one(self, name: str, what: str) -> File | None:
        """Return the file of that lower-case name, or None. Raise DataError if several could be `what` is sought."""
        return single_file(self.named(name), what)

    def wants(self, split: str | None) -> bool:
        """Tell whether the files of a split were fetched."""
        return self._splits is None or split is None or split in self._splits

    def split_of(self, path: str) -> str | None:
        """Return the split that a path in the tree names, or else the one that the root folder is named after."""
        return split_of(path) or split_of(self.root.name, alone=True)

    def file_option(self, option: str, value: str) -> File:
        """Return the file that the user names in an option."""
        if file := self._files.get(Path(value).as_posix()):
            self.report.account_for(file)
            return file
        path = self._named_path(option, value)
        if not path.is_file():
            raise DataError(f"{option} must name a file, but {path} is a folder.")
        self._outside.append(file := local_file(self._path_within(path), path))
        self.report.account_for(file)
        return file

    def folder_option(self, option: str, value: str | None) -> SubFolder:
        """Return the folder that the user names in an option, or else the whole tree."""
        if value is None:
            return SubFolder("", list(self))
        prefix = Path(value).as_posix() + "/"
        if inside := [replace(file, path=file.path[len(prefix) :]) for file in self if file.path.startswith(prefix)]:
            return SubFolder(prefix[:-1], inside)
        path = self._named_path(option, value)
        if not path.is_dir() and not archive_stem(path.name):
            raise DataError(f"{option} must name a folder, but {path} is a file.")
        files = list(FileTree.scan(path, self.report))
        self._outside.extend(files)
        return SubFolder(self._path_within(path), files)

    def annotation_files(
        self, ann_file: PathOption, usual: Iterable[File], split_of_file: Callable[[File], str | None]
    ) -> dict[File, str | None]:
        """Return the files that `ann_file` names, or else the `usual` ones, each with its split."""
        if not isinstance(ann_file, dict):
            named = usual if ann_file is None else [self.file_option("ann_file", ann_file)]
            return {file: split_of_file(file) for file in named}
        paths = by_split("ann_file", ann_file)
        found: dict[File, str | None] = {}
        for split in in_order(paths):
            file = self.file_option("ann_file", paths[split])
            if (first := found.setdefault(file, split)) != split:
                message = f"ann_file names {file} for {first} and for {split}, and it is read only for {first}."
                self.report.warning("image_in_two_splits", file, message)
        return found

    def with_outside(self) -> list[File]:
        """Return every file that a reader may have read: the tree's, and those that options named."""
        return [*self, *self._outside]

    def fingerprint(self) -> str:
        """Hash the location, size and times of every file that a reader may have read."""
        digest = xxhash.xxh3_128()
        for file in self.with_outside():
            digest.update(repr((file.location, file.size, file.changed)).encode())
        return digest.hexdigest()

    def _named_path(self, option: str, value: str) -> Path:
        """Resolve an option's path from the dataset's folder or, failing that, from the working directory."""
        for path in (self.root / Path(value).expanduser(), Path(value).absolute()):
            if path.exists():
                return path
        raise DataError(f"{option}={value!r} does not exist. Give a path inside {self.root}, or an absolute one.")

    def _path_within(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else path.name

    def _place_members(self, archive: Archive) -> list[File]:
        """Return an archive's members with their paths in the tree.

        An archive of one folder appears beside itself. Others, and one whose name alone tells the split, get a folder
        of the archive's name.
        """
        members = archive.members(self.report)
        beside = f"{archive.file.folder}/".lstrip("/")
        tops = {member.path.partition("/")[0] if member.folder else "" for member in members}
        adds_split = split_of(archive.stem) not in (None, "trainval") and not any(map(split_of, tops))
        clashes = any(self._files.get(beside + member.path, member).size != member.size for member in members)
        prefix = f"{beside}{archive.stem}/" if len(tops) > 1 or "" in tops or adds_split or clashes else beside
        return [replace(member, path=prefix + member.path) for member in members]


def local_file(path: str, location: str | Path, status: os.stat_result | None = None) -> File:
    status = status or Path(location).stat()
    return File(escape_name(path), str(location), status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def _drop_unpacked(archives: list[Archive], loose: list[File], report: Reporter) -> list[Archive]:
    """Return the archives that have not been unpacked. Of the others the unpacked files count, edits and all."""
    if not archives or not loose:
        return archives
    by_ending = defaultdict(list)
    for file in loose:
        parts = file.path.split("/")
        for start in range(len(parts)):
            by_ending["/".join(parts[start:])].append(file)

    def is_loose(archive: Archive, path: str, size: int) -> bool:
        """Return whether a member lies where the archive would put it, or elsewhere with the same size."""
        beside = f"{archive.file.folder}/".lstrip("/")
        split = split_of(f"{archive.stem}/{path}")
        for file in by_ending.get(path, ()):
            is_alike = file.size == size or file.path == beside + path
            is_of_split = split_of(file.path) in (None, split, split_of(path))
            if file.path == f"{beside}{archive.stem}/{path}" or (is_alike and is_of_split):
                return True
        return False

    packed = []
    for archive in archives:
        members = [(path, size) for path, size in archive.first_members() if not _IN_EVERY_ARCHIVE.search(path)]
        absent = [path for path, size in members if not is_loose(archive, path, size)]
        if len(absent) == len(members):
            packed.append(archive)
        elif absent:
            message = (
                f"{archive.file} has been unpacked, so only the unpacked files are read, but {absent[0]} and "
                f"{len(absent) - 1} more are not among them. Unpack it again or, if that is meant, move it away."
            )
            report.warning("left_out", archive.file, message)
    return packed


def walk_files(folder: str, prefix: str, above: tuple[str, ...], skipped: Collection[str] = ()) -> Iterator[File]:
    """Yield the files below a folder. Links are followed, as datasets are often made of them, but not in circles."""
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
            yield from walk_files(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield local_file(prefix + entry.name, entry.path, entry.stat())


class Fit(IntEnum):
    """How well a reader fits a folder. A dataset such as Oxford Pet outranks the format that its boxes are in."""

    NONE = 0
    IMAGES = 1
    MASKS = 2
    FORMAT = 3
    DATASET = 4

    def when(self, condition: object) -> "Fit":
        return self if condition else Fit.NONE


class Listing:
    """The paths of a folder and excerpts of a few files: all that a format's `sniff` may look at."""

    def __init__(self, files: FileTree) -> None:
        self.files = files
        self._paths = "\n".join(f"/{file.path}" for file in files).lower()
        self._excerpts: dict[str, list[tuple[File, str]]] = {}

    def has(self, pattern: str) -> bool:
        """Return whether the pattern occurs in a path. Paths are in lower case and begin with a slash."""
        return bool(re.search(pattern, self._paths, re.MULTILINE))

    def excerpts(self, suffix: str) -> list[tuple[File, str]]:
        """Return excerpts of a few non-empty files with that suffix, from as many folders as possible."""
        if suffix not in self._excerpts:
            by_folder = defaultdict(list)
            for file in self.files:
                if file.suffix == suffix and file.size:
                    by_folder[file.folder].append(file)
            in_turn = filter(None, chain.from_iterable(zip_longest(*by_folder.values())))
            self._excerpts[suffix] = [(file, excerpt(file)) for file in islice(in_turn, _FILES_READ)]
        return self._excerpts[suffix]


def excerpt(file: File) -> str:
    """Return parts of a text file, its start first. Return "" if it cannot be read, which its reader will report."""
    with suppress(DataError, OSError):
        data = b"\n".join(file.excerpts(_EXCERPT_BYTES))
        if data.startswith(UTF16_MARKS):  # its format must be recognised, so that the reader can tell what is wrong
            data = data[2:].replace(b"\0", b"")
        text = data.decode("utf-8-sig", errors="replace")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return ""


def has_all(text: str, *patterns: str) -> bool:
    return all(re.search(pattern, text, re.MULTILINE | re.IGNORECASE) for pattern in patterns)


def by_paths(*patterns: str, fit: Fit = Fit.DATASET) -> Callable[[Listing], Fit]:
    """Return a `sniff` that looks for each of these patterns in a folder's paths."""
    return partial(_has_paths, fit, patterns)


def by_text(suffix: str, *patterns: str, fit: Fit = Fit.FORMAT) -> Callable[[Listing], Fit]:
    """Return a `sniff` that looks for a file with that suffix, whose excerpts have all these patterns."""
    return partial(_has_text, fit, suffix, patterns)


def _has_paths(fit: Fit, patterns: tuple[str, ...], listing: Listing) -> Fit:
    return fit.when(all(map(listing.has, patterns)))


def _has_text(fit: Fit, suffix: str, patterns: tuple[str, ...], listing: Listing) -> Fit:
    return fit.when(any(has_all(text, *patterns) for _, text in listing.excerpts(suffix)))
