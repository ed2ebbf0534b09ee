"""A shard folder, here or at a URL, as the source of its manifest and of its files' bytes."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import STALE_SHARD_REMEDY, Bytes, Fetchable, checksum
from hfvision.errors import DataError, ShardError, parse_size
from hfvision.shards.card import parse_card
from hfvision.shards.index import Index
from hfvision.shards.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    DamagedManifestError,
    Manifest,
    Shard,
    StoredFile,
    parse_manifest,
)
from hfvision.shards.staging import LAST_WHOLE_REVISION, REMOTE_STAGING, current_path
from hfvision.storage.clients import DISK_FULL, DamagedError, DownloadState, MissingError, NoRangesError
from hfvision.storage.disk_cache import IN_USE, Cache, Claim, Piece, on_local_disk
from hfvision.storage.hub import is_repository
from hfvision.storage.store import DEFAULT_TIMEOUT, Store, read_ranges
from hfvision.storage.urls import local_path
from hfvision.timing import timed

_POLL_SECONDS = 0.02
_MOST_LOSSES = 20
_HOW = "Make shards with `hfvision build NAME --data-dir DIR --out FOLDER`, and name that folder."

Parts = Callable[[slice, int], Bytes]
"""A function that reads a stretch of one file, given its place and its XXH3 checksum."""


class NoBuildError(DataError):
    """A folder has no manifest."""


@dataclass(eq=False)
class _RangePart:
    """An image that is fetched by range. If that fails or gives wrong bytes, `part` fetches the whole shard."""

    batch: "_PlannedRanges"
    part: "_RemotePart"
    xxh3: int
    data: np.ndarray | None = None

    @property
    def piece(self) -> Piece:
        _, file, place = self.part
        return Piece(hashlib.sha256(f"{file.sha256} {place.start}".encode()).hexdigest(), place.stop - place.start)

    def fetch(self, anew: bool) -> np.ndarray:
        if self.data is None:
            self.batch.fetch_waiting()
        return self.part.fetch(anew) if self.data is None else self.data

    def read_cached(self) -> bool:
        return self.accept(self.part.folder.cache.read(self.piece, slice(0, self.piece.bytes)))

    def accept(self, data: np.ndarray | None) -> bool:
        if data is not None and checksum(data.data) == self.xxh3:
            self.data = data
        return self.data is not None


class _PlannedRanges:
    """The images that one batch reads by range. All are planned before any is decoded, and so are fetched together."""

    def __init__(self, shards: Collection[str]) -> None:
        self.shards = shards
        self.parts: dict[tuple[str, int], _RangePart] = {}
        self.waiting: list[_RangePart] = []

    @timed("fetch")
    def fetch_waiting(self) -> None:
        waiting = self.waiting
        self.waiting = []
        missing = [image for image in waiting if not image.read_cached()]
        parts = (image.part for image in missing)
        wanted = [(folder.store, file.path, (place.start, place.stop)) for folder, file, place in parts]
        # The download of the whole shard will tell what is wrong with a file that is missing or cut.
        with suppress(NoRangesError, FileNotFoundError, DamagedError):
            for image, data in zip(missing, read_ranges(wanted), strict=True):
                if image.accept(np.frombuffer(data, np.uint8)):
                    folder = image.part.folder
                    with folder.explain_errors(image.part.file):
                        folder.cache.path(image.piece).unlink(missing_ok=True)  # one that was damaged
                        folder.cache.add(image.piece, data)


_batch = ContextVar[_PlannedRanges | None]("batch", default=None)
_whole_files = ContextVar[set[object] | None]("whole_files", default=None)


@contextmanager
def reading_one_batch(shards: Collection[str]) -> Iterator[None]:
    """Read these shards, named by their SHA-256 checksums, by range, and check each mapped file only once."""
    whole_token = _whole_files.set(set())
    batch = _PlannedRanges(shards)
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)
        _whole_files.reset(whole_token)
        batch.parts.clear()  # they refer to the batch, and must not wait for the garbage collector
        batch.waiting.clear()


def is_read_by_range(part: object) -> bool:
    return isinstance(part, _RangePart)


def _plan_range(part: "_RemotePart", xxh3: int) -> Fetchable:
    """Add a part to the batch's ranges if its shard is read by range and is not cached. Else return it as it is."""
    batch = _batch.get()
    folder, file, place = part
    if batch is None or file.sha256 not in batch.shards or folder.cache.path(file).exists():
        return part
    if (key := (file.sha256, place.start)) not in batch.parts:
        batch.parts[key] = _RangePart(batch, part, xxh3)
        batch.waiting.append(batch.parts[key])
    return batch.parts[key]


@dataclass
class Access:
    """How remote files are reached and kept.

    `addresses` has the URL of the folder, with its token or signature, for each file that is indexed without that.
    """

    storage_options: dict[str, Any]
    cache_dir: str | os.PathLike[str] | None
    cache_bytes: int | None
    timeout: float
    addresses: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: float | str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> "Access":
        limit = None if cache_bytes is None else parse_size(cache_bytes, "cache_bytes")
        return cls(dict(storage_options or {}), cache_dir, limit, timeout)

    @property
    def cache_folder(self) -> Path:
        if self.cache_dir is not None:
            return Path(self.cache_dir).expanduser()
        return on_local_disk(Path(datasets.config.HF_DATASETS_CACHE, "hfvision-shards").expanduser())

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_folder, self.cache_bytes)

    def store(self, place: str) -> Store:
        return Store.at(place, self.storage_options, self.timeout)


def open_folder(place: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> "Folder":
    return folder_at(place, Access.parse(storage_options))


def folder_at(place: str | os.PathLike[str], access: Access) -> "Folder":
    if (path := local_path(place)) is not None:
        return LocalFolder(path, access)
    return RemoteFolder(access.store(os.fspath(place)), access)


class LocalFolder:
    """A shard folder on this machine. Its files are mapped into memory."""

    def __init__(self, folder: Path, access: Access, remedy: str = STALE_SHARD_REMEDY) -> None:
        self.path = folder.absolute()
        self.store = Store.local(self.path)
        self.access = access
        self.remedy = remedy

    def __str__(self) -> str:
        return str(self.path)

    def manifest(self) -> Manifest:
        if not (path := current_path(self.path, MANIFEST_NAME)).is_file():
            raise _no_build(self) if self.path.exists() else DataError(f"{self} does not exist. {_HOW}")
        card = current_path(self.path, CARD_NAME)
        return parse_manifest(path.read_bytes(), str(path), lambda: parse_card(card.read_bytes()).header)

    def map(self, file: StoredFile) -> pa.Buffer:
        path = current_path(self.path, file.path)
        if not path.is_file():
            raise ShardError(f"{path} is missing. {self.remedy}")
        with pa.memory_map(str(path)) as mapped:
            if (size := mapped.size()) != file.bytes:
                raise ShardError(f"{path} has {size} bytes, but was written with {file.bytes}. {self.remedy}")
            return mapped.read_buffer()

    def stamp(self, file: StoredFile) -> int | None:
        """Return a number that changes with the file, or None if the file is missing."""
        with suppress(FileNotFoundError):
            status = (self.path / file.path).stat()
            return hash((status.st_ino, status.st_size, status.st_ctime_ns))
        return None

    def parts(self, file: StoredFile) -> Parts:
        data = np.frombuffer(self.map(file), np.uint8)
        is_cut = self.watch(file)

        def part(place: slice, xxh3: int) -> np.ndarray:
            if is_cut():
                self.map(file)  # raises the proper error
            return data[place]

        return part

    def watch(self, file: StoredFile) -> Callable[[], bool]:
        return _watch(self.path / file.path, current_path(self.path, file.path), file)


class RemoteFolder:
    """A shard folder at a URL. Its files are read from copies in the cache."""

    def __init__(self, store: Store, access: Access) -> None:
        self.store = store
        self.access = access
        self.cache = access.cache
        self._has_ranges: bool | None = None
        self._is_staged = False

    def __str__(self) -> str:
        return str(self.store)

    def manifest(self) -> Manifest:
        """Fetch the manifest. If the storage has revisions, the folder is read at this one from here on.

        A manifest that seems damaged is fetched once more, since that may have happened on its way.
        """
        self.store = self.store.at_current_revision(MANIFEST_NAME)

        def read_optional(name: str) -> bytes | None:
            with suppress(PermissionError):  # buckets refuse what they do not have
                return self.store.read(name)
            return None

        def fetch() -> Manifest:
            data = self.store.read(MANIFEST_NAME)
            if data is None and is_repository(self.store.url) and (revision := read_optional(LAST_WHOLE_REVISION)):
                self.store = self.store.at_revision(revision.decode())
                data = self.store.read(MANIFEST_NAME)
            if data is None:
                # A commit is under way or was cut short, if its files are still staged.
                if (data := read_optional(f"{REMOTE_STAGING}/{MANIFEST_NAME}")) is None:
                    raise _no_build(self)
                self._is_staged = True
                self._has_ranges = False
            return parse_manifest(data, f"{self}/{MANIFEST_NAME}", lambda: parse_card(read_optional(CARD_NAME)).header)

        with suppress(DamagedManifestError):
            return fetch()
        return fetch()

    def watch(self, file: StoredFile) -> Callable[[], bool]:
        return _watch(self.cache.path(file), self.cache.path(file), file)

    def has_ranges(self, file: StoredFile) -> bool:
        """Tell whether the server gives ranges, by asking for one byte of a file that the cache lacks."""
        if self._has_ranges is None and not self.cache.path(file).exists():
            try:
                self._has_ranges = self.store.info(file.path).has_ranges
            except OSError:
                self._has_ranges = False
        return self._has_ranges is not False

    def map(self, file: StoredFile) -> pa.Buffer:
        losses = 0
        while losses <= _MOST_LOSSES:
            with suppress(FileNotFoundError), pa.memory_map(str(self.cache.path(file))) as mapped:
                if mapped.size() == file.bytes:
                    self.cache.want(file, IN_USE, at_least=True)
                    return mapped.read_buffer()
            if self.fetch(file):
                losses += 1
            else:
                time.sleep(_POLL_SECONDS)  # other downloads have all the room, and will end
        raise self.lost_error(file)

    def lost_error(self, file: StoredFile) -> OSError:
        return OSError(
            f"The copy of {self}/{file.path} keeps vanishing from {self.cache.folder}. Raise cache_bytes, or choose a "
            "cache_dir that nothing else cleans."
        )

    def parts(self, file: StoredFile) -> Parts:
        """Return lazy parts of a file. Each is mapped only while it is read, since a mapping pins its disk space."""
        return lambda place, xxh3: _plan_range(_RemotePart(self, file, place), xxh3)

    @timed("fetch")
    def fetch(self, file: StoredFile, displace: float = math.inf) -> bool:
        """Bring a file into the cache. False if that would displace one that is wanted for `displace` seconds."""
        if file.bytes > self.cache.limit:
            raise ValueError(
                f"The cache of {self.cache.limit} bytes is too small: {self}/{file.path} alone needs {file.bytes} "
                "bytes. Raise cache_bytes, or build smaller shards."
            )
        waits = True
        losses = 0
        while losses <= _MOST_LOSSES:
            try:
                with self.explain_errors(file), self.cache.claim(file, displace, waits) as claim:
                    if claim is None:
                        return self.cache.path(file).exists()
                    if claim.ours:
                        self.download(file, claim.path)
                        self.cache.keep(file, claim)
                        return True
                    waits = _ends_in_time(claim, self.access.timeout)
            except FileNotFoundError:  # the cache's folder was removed meanwhile
                losses += 1
        raise self.lost_error(file)

    def discard(self, file: StoredFile) -> None:
        """Remove a damaged copy. It was right when it arrived, so it is worth fetching again."""
        self.cache.path(file).unlink(missing_ok=True)

    def download(self, file: StoredFile, path: Path) -> None:
        with self.explain_errors(file):
            staged = f"{REMOTE_STAGING}/{file.path}"
            name = staged if self._is_staged and self.store.size(staged) == file.bytes else file.path
            self.store.download(name, DownloadState(path, file.bytes, is_verified=True), partial(_check_copy, file))

    @contextmanager
    def explain_errors(self, file: StoredFile) -> Iterator[None]:
        try:
            yield
        except MissingError:
            raise ShardError(
                f"{self}/{file.path} is missing. Check the address, or build or upload it again."
            ) from None
        except DamagedError as error:
            remedy = "If it was built again, open the stream again. Otherwise upload it again."
            raise ShardError(f"{error}. {remedy}") from None
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            raise OSError(
                f"The disk of {self.cache.folder} is full ({error}), so {self}/{file.path} cannot be cached. "
                "Free some room, lower cache_bytes, or choose another cache_dir."
            ) from None


Folder = LocalFolder | RemoteFolder


class _RemotePart(NamedTuple):
    folder: RemoteFolder
    file: StoredFile
    place: slice

    def fetch(self, anew: bool) -> np.ndarray:
        if anew:
            self.folder.discard(self.file)
        for _ in range(_MOST_LOSSES):
            if (data := self.folder.cache.read(self.file, self.place)) is not None:
                return data
            self.folder.map(self.file)  # which fetches it
        raise self.folder.lost_error(self.file)


def _watch(path: Path, mapped_from: Path, file: StoredFile) -> Callable[[], bool]:
    """Return a function that tells whether a mapped file has been cut. Reading beyond the cut would end the process.

    A file that was replaced or removed stays whole.
    """
    text = str(path)
    inode = None
    with suppress(FileNotFoundError):
        inode = mapped_from.stat().st_ino

    def is_cut() -> bool:
        if (whole := _whole_files.get()) is not None and is_cut in whole:
            return False
        try:
            status = os.stat(text)  # noqa: PTH116 - faster
        except FileNotFoundError:
            return False
        if status.st_size != file.bytes and status.st_ino == inode:
            return True
        if whole is not None:
            whole.add(is_cut)
        return False

    return is_cut


def map_checked(folder: Folder, file: StoredFile, remedy: str = STALE_SHARD_REMEDY) -> pa.Buffer:
    """Map a file, and raise unless it matches its checksum."""
    data = folder.map(file)
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise ShardError(f"{folder}/{file.path} does not match its checksum. {remedy}")
    return data


def open_index(data: pa.Buffer, shard: Shard, folder: object) -> Index:
    """Open an index, and raise unless it has as many rows as the manifest says."""
    if len(index := Index(data)) != shard.rows:
        raise ShardError(
            f"{folder}/{MANIFEST_NAME} gives {shard.path} {shard.rows} rows, but it has {len(index)}, so the manifest "
            "has been changed. Copy the folder again, or build into a new one."
        )
    return index


def _check_copy(file: StoredFile, path: Path) -> None:
    with path.open("rb") as copy:
        if (size := path.stat().st_size) != file.bytes:
            raise DamagedError(f"has {size} bytes, but was written with {file.bytes}")
        if hashlib.file_digest(copy, "sha256").hexdigest() != file.sha256:
            raise DamagedError("does not match its checksum")
        os.fsync(copy.fileno())  # flush first, since the final name marks it as complete


def _ends_in_time(claim: Claim, timeout: float) -> bool:
    """Wait for another process's download. Return False if it writes nothing for `timeout` seconds."""
    begun = time.time()
    with suppress(FileNotFoundError):
        while claim.is_held():
            if time.time() - max(claim.path.stat().st_mtime, begun) > timeout:
                return False
            time.sleep(_POLL_SECONDS)
    return True


def _no_build(folder: object) -> DataError:
    return NoBuildError(f"{folder} has no {MANIFEST_NAME}, so it holds no finished build. {_HOW}")
