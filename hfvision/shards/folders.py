"""A shard folder, here or at a URL, as the source of its manifest and of its files' bytes."""

import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import fsspec
import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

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


def open_folder(
    place: str | os.PathLike[str],
    storage_options: dict[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> "LocalFolder | RemoteFolder":
    limit = None if cache_bytes is None else parse_size(cache_bytes, "cache_bytes")
    protocol, path = fsspec.core.split_protocol(os.fspath(place))
    if protocol in (None, "file", "local"):
        return LocalFolder(Path(path).expanduser())
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hfvision-shards") if cache_dir is None else Path(cache_dir)
    return RemoteFolder(Remote(os.fspath(place), storage_options or {}, timeout), Cache(folder.expanduser(), limit))


class LocalFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def __str__(self) -> str:
        return str(self._folder)

    def manifest(self) -> Manifest:
        if not (path := current_path(self._folder, MANIFEST_NAME)).is_file():
            raise _no_build(self) if self._folder.exists() else DataError(f"{self} does not exist. {_HOW}")
        card = current_path(self._folder, CARD_NAME)
        return _checked_manifest(path.read_bytes(), str(path), lambda: card.read_bytes() if card.exists() else None)

    def map(self, file: StoredFile) -> pa.Buffer:
        path = current_path(self._folder, file.path)
        if not path.is_file():
            raise ShardError(f"{path} is missing. {STALE_SHARD_REMEDY}")
        with pa.memory_map(str(path)) as mapped:
            _check_size(path, mapped.size(), file)
            return mapped.read_buffer()

    def parts(self, file: StoredFile) -> Parts:
        data, is_cut = np.frombuffer(self.map(file), np.uint8), self.watch(file)

        def part(place: slice) -> np.ndarray:
            if is_cut():
                self.map(file)  # which tells of it
            return data[place]

        return part

    def watch(self, file: StoredFile) -> Callable[[], bool]:
        return _watch(self._folder / file.path, current_path(self._folder, file.path), file)


class RemoteFolder:
    def __init__(self, remote: Remote, cache: Cache) -> None:
        self.remote, self.cache = remote, cache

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
        return np.frombuffer(self.folder.map(self.file), np.uint8)[self.place]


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


def _check_size(path: Path | str, size: int, file: StoredFile) -> None:
    if size != file.bytes:
        raise ShardError(f"{path} has {size} bytes, but was written with {file.bytes}. {STALE_SHARD_REMEDY}")


def _no_build(folder: object) -> DataError:
    return DataError(f"{folder} has no {MANIFEST_NAME}, so it holds no finished build. {_HOW}")


def damaged_files(folder: LocalFolder | RemoteFolder, manifest: Manifest, progress: bool) -> Iterator[str]:
    """A message for each file that is missing, cut or changed. Remote files are read anew, not from the cache."""
    files = {file.path: file for file in manifest.files()}.values()
    indexed = {shard.index.path: shard for split in manifest.splits.values() for shard in split.shards}
    with tqdm(total=sum(file.bytes for file in files), unit="B", unit_scale=True, disable=not progress) as bar:
        for file in files:
            try:
                _verify(folder, file, indexed.get(file.path))
            except ShardError as error:
                yield str(error)
            bar.update(file.bytes)


def _verify(folder: LocalFolder | RemoteFolder, file: StoredFile, indexed: Shard | None) -> None:
    """`indexed` is the shard whose index the file is."""
    if isinstance(folder, RemoteFolder):
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "copy")
            folder.remote.retrying(file.path, partial(folder.download, file, copy), Path(scratch))
            data = pa.py_buffer(copy.read_bytes() if indexed else b"")
    elif hashlib.sha256(data := folder.map(file)).hexdigest() != file.sha256:
        raise ShardError(f"{folder}/{file.path} does not match its checksum. Copy or build the folder again.")
    if indexed:
        checked_index(data, indexed, folder)
