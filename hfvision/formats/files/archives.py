"""The files inside zip and tar archives. No member is ever written out under its own name."""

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import xxhash
from tqdm.auto import tqdm

from hfvision.errors import DataError
from hfvision.formats.files import limits
from hfvision.formats.files.file import File, Member, Span, is_clutter, split_path, storable
from hfvision.formats.records.findings import warn_or_note
from hfvision.storage.ranges import RangeFile
from hfvision.storage.store import Store

_ARCHIVE = re.compile(r"(.+?)\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile),
    *(struct.error, ValueError, OverflowError),
)
_LOCAL_HEADER_BYTES = 512  # without the name; only the header itself tells the length of its extra fields
_PEEK_BYTES = 2**25


class RemoteZip(NamedTuple):
    """One that is read at its address."""

    store: Store
    name: str
    size: int


@dataclass(frozen=True)
class Archive:
    """`file` is the archive as the user knows it. `source` is its path on disk, unless it is a remote zip."""

    file: File
    source: str | RemoteZip

    @property
    def stem(self) -> str:
        return archive_stem(self.file.name) or self.file.name

    def members(self) -> list[File]:
        """With their paths inside the archive."""
        with _explained(str(self.file)):
            found = list(self._zip_members() if self.file.suffix == ".zip" else self._tar_members())
        return [
            File(path, f"{self.file}/{path}", size, self.file.changed, member)
            for name, size, member in found
            if (path := _plain_path(name))
        ]

    def first_members(self) -> Iterator[tuple[str, int]]:
        """The paths and sizes of all members or, where they must be decompressed to tell, of the first few."""
        with _explained(str(self.file)):
            if self.file.suffix in (".zip", ".tar"):
                yield from ((member.path, member.size) for member in self.members())
                return
            with tarfile.open(str(self.source)) as tar:
                for info in tar:
                    if info.isfile() and (path := _plain_path(info.name)):
                        yield path, info.size
                    if info.offset_data + info.size > _PEEK_BYTES:
                        return

    def _zip_members(self) -> Iterator[tuple[str, int, Member]]:
        for info in _open_zip(self.source, self.file.changed, os.getpid()).infolist():
            if not info.filename.endswith("/"):
                yield _zip_name(info), info.file_size, _ZipMember(self, info)

    def _tar_members(self) -> Iterator[tuple[str, int, Member]]:
        path, spans, unread = self._plain_tar(), {}, []
        with tarfile.open(path, "r:") as tar:
            for info in tar:
                if info.isreg() and not info.issparse():
                    spans[info.name] = Span(path, info.offset_data, info.size)
                elif info.islnk() and info.linkname in spans:
                    spans[info.name] = spans[info.linkname]
                elif (info.issym() or info.issparse()) and _plain_path(info.name):
                    unread.append(info.name)
            # tarfile ends quietly where an archive is cut between two members.
            if Span(path, tar.offset, tarfile.BLOCKSIZE).read() != bytes(tarfile.BLOCKSIZE):
                raise EOFError("its end is missing")
        if unread:
            message = f"Left out {len(unread)} link(s) or sparse file(s) in {self.file}, such as {unread[0]!r}."
            warn_or_note("left_out", self.file, f"{message} To read them, unpack it first.")
        return ((name, span.size, span) for name, span in spans.items())

    def _plain_tar(self) -> str:
        """A compressed tar cannot be read out of order, so it is decompressed once, into the cache of `datasets`."""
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
        with _explained(f"{self.info.filename} in {self.archive.file}"):
            if self.info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):  # zipfile sets these no bound
                raise NotImplementedError("it is compressed with bzip2 or LZMA")
            _check_inflation(
                min(self.info.compress_size, self.archive.file.size), self.info.file_size, limits.FREELY_INFLATED
            )
            archive, start = (
                _open_zip(self.archive.source, self.archive.file.changed, os.getpid()),
                self.info.header_offset,
            )
            if isinstance(archive.fp, RangeFile):
                header = _LOCAL_HEADER_BYTES + len(self.info.filename.encode())
                archive.fp.announce(start, start + header + self.info.compress_size)
            with archive.open(self.info) as member:
                # Without a count, it would inflate all that there is, whatever size the archive has declared.
                return member.read(self.info.file_size + 1)

    def excerpts(self, length: int) -> list[bytes]:
        if self.info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            return [b""]
        with _explained(f"{self.info.filename} in {self.archive.file}"):
            archive = _open_zip(self.archive.source, self.archive.file.changed, os.getpid())
            with archive.open(self.info) as member:
                return [member.read(3 * length)]


def _check_inflation(packed: int, unpacked: int, free: int) -> None:
    if unpacked > max(packed * limits.INFLATION, free):
        raise NotImplementedError(f"it grows beyond the limit of {limits.INFLATION} times its packed size")


def archive_stem(name: str) -> str | None:
    """The name without its suffixes, or None if it is not that of an archive."""
    return match[1] if (match := _ARCHIVE.fullmatch(name)) else None


@lru_cache(16)
def _open_zip(source: str | RemoteZip, changed: tuple[int, int], process: int) -> zipfile.ZipFile:
    """One for each process, since forked ones would share its position."""
    return zipfile.ZipFile(source if isinstance(source, str) else RangeFile(*source))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without the flag that says so."""
    flagged = info.flag_bits & 0x800
    return info.filename if flagged else info.filename.encode("cp437").decode(errors="surrogateescape")


def _plain_path(name: str) -> str:
    """Empty for clutter."""
    parts = split_path(name)
    return "" if any(map(is_clutter, parts)) else storable("/".join(parts))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if not isinstance(error, _DAMAGE) and str(error) != "Invalid data stream":  # bz2 has no error of its own
            raise
        raise DataError(f"{name} is cut off or damaged: {error}. Get the archive again, or move it away.") from None
    except (NotImplementedError, RuntimeError) as error:  # a password, or a rare kind of compression
        raise DataError(f"{name} cannot be read in its archive: {error}. Unpack it first.") from None
