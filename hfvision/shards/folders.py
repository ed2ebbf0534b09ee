"""A shard folder, here or at a URL, as the source of its manifest and of its files' bytes."""

import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import fsspec
import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import STALE_SHARD_REMEDY, Bytes
from hfvision.errors import DataError, ShardError
from hfvision.shards.cache import IN_USE, Cache, Claim
from hfvision.shards.card import contradiction
from hfvision.shards.index import Index
from hfvision.shards.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    DamagedManifestError,
    Manifest,
    Shard,
    StoredFile,
    damaged_manifest,
    has_checksum,
    parse_manifest,
)
from hfvision.shards.remote import DamagedError, Remote
from hfvision.shards.staging import current_path
from hfvision.timing import timed
from hfvision.validation import parse_size

DEFAULT_TIMEOUT = 60.0
_MAX_MANIFEST_BYTES = 2**30
_POLL_SECONDS = 0.02
_HOW = "Make shards with `hfvision build NAME --data-dir DIR --out FOLDER`, and name that folder."

Parts = Callable[[slice], Bytes]
"""Gives a stretch of one file."""


@dataclass
class Access:
    """How remote files are reached and kept."""

    storage_options: dict[str, Any]
    cache_dir: str | os.PathLike[str] | None
    cache_bytes: int | None
    timeout: float

    @cached_property
    def cache(self) -> Cache:
        default = Path(datasets.config.HF_DATASETS_CACHE, "hfvision-shards")
        return Cache(Path(default if self.cache_dir is None else self.cache_dir).expanduser(), self.cache_bytes)


def open_folder(
    place: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> "LocalFolder | RemoteFolder":
    limit = None if cache_bytes is None else parse_size(cache_bytes, "cache_bytes")
    access = Access(dict(storage_options or {}), cache_dir, limit, timeout)
    if (path := local_path(place)) is not None:
        return LocalFolder(path, access)
    return RemoteFolder(Remote(os.fspath(place), access.storage_options, timeout), access)


def local_path(place: str | os.PathLike[str]) -> Path | None:
    protocol, path = fsspec.core.split_protocol(os.fspath(place))
    return Path(path).expanduser() if protocol in (None, "file", "local") else None


class LocalFolder:
    def __init__(self, folder: Path, access: Access, remedy: str = STALE_SHARD_REMEDY) -> None:
        self.path, self.access, self.remedy = folder.absolute(), access, remedy

    def __str__(self) -> str:
        return str(self.path)

    def manifest(self) -> Manifest:
        if not (path := current_path(self.path, MANIFEST_NAME)).is_file():
            raise _no_build(self) if self.path.exists() else DataError(f"{self} does not exist. {_HOW}")
        card = current_path(self.path, CARD_NAME)
        return _checked_manifest(path.read_bytes(), str(path), lambda: card.read_bytes() if card.exists() else None)

    def map(self, file: StoredFile) -> pa.Buffer:
        path = current_path(self.path, file.path)
        if not path.is_file():
            raise ShardError(f"{path} is missing. {self.remedy}")
        with pa.memory_map(str(path)) as mapped:
            if (size := mapped.size()) != file.bytes:
                raise ShardError(f"{path} has {size} bytes, but was written with {file.bytes}. {self.remedy}")
            return mapped.read_buffer()

    def stamp(self, file: StoredFile) -> int | None:
        """A number that changes with the file, or None if there is none."""
        with suppress(FileNotFoundError):
            status = (self.path / file.path).stat()
            return hash((status.st_ino, status.st_size, status.st_ctime_ns))
        return None

    def parts(self, file: StoredFile) -> Parts:
        data, is_cut = np.frombuffer(self.map(file), np.uint8), self.watch(file)

        def part(place: slice) -> np.ndarray:
            if is_cut():
                self.map(file)  # which tells of it
            return data[place]

        return part

    def watch(self, file: StoredFile) -> Callable[[], bool]:
        return _watch(self.path / file.path, current_path(self.path, file.path), file)


class RemoteFolder:
    def __init__(self, remote: Remote, access: Access) -> None:
        self.remote, self.access, self.cache = remote, access, access.cache

    def __str__(self) -> str:
        return str(self.remote)

    def manifest(self) -> Manifest:
        """One that seems damaged is fetched once more, since that may have happened on its way."""
        read_card = partial(self._read, CARD_NAME)

        def fetch() -> Manifest:
            if (data := self._read(MANIFEST_NAME)) is None:
                raise _no_build(self)
            return _checked_manifest(data, f"{self}/{MANIFEST_NAME}", read_card)

        with suppress(DamagedManifestError):
            return fetch()
        return fetch()

    def _read(self, name: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, name)
            try:
                self.remote.retrying(name, partial(self.remote.download, name, path, _MAX_MANIFEST_BYTES), path.parent)
            except ShardError:
                return None
            except PermissionError:  # buckets refuse what they do not have
                if name == MANIFEST_NAME:
                    raise
                return None
            return path.read_bytes()

    def watch(self, file: StoredFile) -> Callable[[], bool]:
        return _watch(self.cache.path(file), self.cache.path(file), file)

    def map(self, file: StoredFile) -> pa.Buffer:
        while True:
            with suppress(FileNotFoundError), pa.memory_map(str(self.cache.path(file))) as mapped:
                if mapped.size() == file.bytes:
                    self.cache.want(file, IN_USE, at_least=True)
                    return mapped.read_buffer()
            if not self.fetch(file):
                time.sleep(_POLL_SECONDS)  # other downloads have all the room, and will end

    def parts(self, file: StoredFile) -> Parts:
        """They are fetched when they are read, and mapped only for so long: a map would keep the disk space taken."""
        return partial(_RemotePart, self, file)

    @timed("fetch")
    def fetch(self, file: StoredFile, displace: float = math.inf) -> bool:
        """Bring a file into the cache. False if that would displace one that is wanted for `displace` seconds."""
        if file.bytes > self.cache.limit:
            raise ValueError(
                f"The cache of {self.cache.limit} bytes is too small: {self}/{file.path} alone needs {file.bytes} "
                "bytes. Raise cache_bytes, or build smaller shards."
            )
        return self.remote.retrying(file.path, partial(self._try_fetch, file, displace), self.cache.folder)

    def discard(self, file: StoredFile) -> None:
        """A copy was right when it arrived, so one that is damaged now is worth fetching again."""
        self.cache.path(file).unlink(missing_ok=True)

    def _try_fetch(self, file: StoredFile, displace: float) -> bool:
        while True:
            with self.cache.claim(file, displace) as claim:
                if claim is None:
                    return self.cache.path(file).exists()
                if claim.ours:
                    self.download(file, claim.path)
                    self.cache.keep(file, claim)
                    return True
            self.remote.watch(claim.path, partial(_has_ended, claim))

    def download(self, file: StoredFile, path: Path) -> None:
        """One try, after which `path` has the right bytes."""
        self.remote.download(file.path, path, file.bytes)
        with path.open("rb") as copy:
            if (size := path.stat().st_size) != file.bytes:
                raise DamagedError(f"has {size} bytes, but was written with {file.bytes}")
            if hashlib.file_digest(copy, "sha256").hexdigest() != file.sha256:
                raise DamagedError("does not match its checksum")
            os.fsync(copy.fileno())  # on disk before its name vouches for it


class _RemotePart(NamedTuple):
    folder: RemoteFolder
    file: StoredFile
    place: slice

    def fetch(self, anew: bool) -> np.ndarray:
        if anew:
            self.folder.discard(self.file)
        while (data := self.folder.cache.read(self.file, self.place)) is None:
            self.folder.map(self.file)  # which fetches it
        return data


def _checked_manifest(data: bytes, path: str, read_card: Callable[[], bytes | None]) -> Manifest:
    """A manifest of the first release has no checksum, but the card repeats its metainfo and its counts."""
    manifest = parse_manifest(data, path)
    if not has_checksum(data) and (reason := contradiction(read_card(), manifest)):
        raise damaged_manifest(path, reason)
    return manifest


def _watch(path: Path, mapped_from: Path, file: StoredFile) -> Callable[[], bool]:
    """Tells whether a mapped file has been cut since. To read beyond the cut would end the process.

    One that was replaced or removed stays whole.
    """
    text, inode = str(path), None
    with suppress(FileNotFoundError):
        inode = mapped_from.stat().st_ino

    def is_cut() -> bool:
        try:
            status = os.stat(text)  # noqa: PTH116 - faster
        except FileNotFoundError:
            return False
        return status.st_size != file.bytes and status.st_ino == inode

    return is_cut


def checked_index(data: pa.Buffer, shard: Shard, folder: object) -> Index:
    if len(index := Index(data)) != shard.rows:
        raise ShardError(
            f"{folder}/{MANIFEST_NAME} gives {shard.path} {shard.rows} rows, but it has {len(index)}, so the manifest "
            "has been changed. Copy the folder again, or build into a new one."
        )
    return index


def _has_ended(claim: Claim) -> bool:
    time.sleep(_POLL_SECONDS)
    return not claim.is_held()


def _no_build(folder: object) -> DataError:
    return DataError(f"{folder} has no {MANIFEST_NAME}, so it holds no finished build. {_HOW}")
