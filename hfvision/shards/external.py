"""Shards that lie outside the folder of their manifest: where they are now, and their images' bytes."""

import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfvision.errors import ShardError
from hfvision.shards.folders import Folder, LocalFolder, Parts, RemoteFolder, folder_at, map_checked
from hfvision.shards.manifest import ExternalLocation, Shard, StoredFile
from hfvision.storage.store import Store
from hfvision.storage.urls import folder_and_name, local_path
from hfvision.timing import timed

_ROWS_AT_ONCE = 32
_READ_BYTES = 2**20
_REMEDY = "If it was changed or moved since it was indexed, run hfvision.index again."
_POLL_SECONDS = 0.02


def table_schema(data: pa.Buffer, name: str) -> pa.Schema:
    with _explain_errors(name):
        return pq.read_schema(data) if _starts_with(data, b"PAR1") else _arrow_reader(data).schema


def table_batches(data: pa.Buffer, name: str, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the record batches of a Parquet or Arrow file. Each has at least the given columns."""
    with _explain_errors(name):
        if _starts_with(data, b"PAR1"):
            file = pq.ParquetFile(data, buffer_size=_READ_BYTES, pre_buffer=False)
            for group in range(file.num_row_groups):
                yield from file.iter_batches(_ROWS_AT_ONCE, [group], columns and list(columns), use_threads=False)
            return
        reader = _arrow_reader(data)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader
        for batch in batches:
            yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def image_files(batch: pa.RecordBatch, column: str) -> list[bytes | None]:
    """Return the image files in a column of bytes or of `datasets.Image`."""
    return [value["bytes"] if isinstance(value, dict) else value for value in batch[column].to_pylist()]


def _arrow_reader(data: pa.Buffer) -> pa.RecordBatchReader:
    """Open either Arrow format: `datasets` saves the stream format, and other tools the file format."""
    return pa.ipc.open_file(data) if _starts_with(data, b"ARROW1") else pa.ipc.open_stream(data)


def _starts_with(data: pa.Buffer, magic: bytes) -> bool:
    return data[: len(magic)].to_pybytes() == magic


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ShardError(f"{name} is no Parquet or Arrow file, or is damaged: {error}. Copy it again.") from None


class ShardLocator:
    """Finds the folder that holds each shard of the manifest in `folder`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._found: dict[tuple[str, str | None], Folder] = {}
        self._stores: dict[str, Store] = {}

    def of(self, shard: Shard) -> Folder:
        if (outside := shard.outside) is None:
            return self._folder
        access = self._folder.access
        address = access.addresses.get(f"{outside.folder}/{shard.path}")
        place = address or outside.folder, outside.relative
        if place not in self._found:
            self._found[place] = folder_at(address, access) if address else self._find(outside, shard.path)
        return self._found[place]

    def of_index(self, shard: Shard) -> Folder:
        return self.of(shard) if shard.is_own_index else self._folder

    def of_link(self, url: str) -> tuple[Store, str]:
        """Return the folder of a linked file, and its name there."""
        if local_path(url):
            return Store.of_file(url)
        place, name = folder_and_name(url)
        if place not in self._stores:
            self._stores[place] = Store.at(place, self._options_for(url), self._folder.access.timeout)
        return self._stores[place], name

    def parts(self, shard: Shard) -> Parts:
        """Open the bytes that the shard's index points into: the shard's, or its unpacked images."""
        holder = self.of(shard)
        if shard.outside and isinstance(holder, LocalFolder):
            _check_unchanged(holder, shard, shard.outside.changed)
        if shard.outside and shard.outside.unpacked:
            unpacked = shard.outside.unpacked
            return lambda place, xxh3: _UnpackedPart(holder, shard, unpacked, place)
        return holder.parts(shard)

    def _find(self, outside: ExternalLocation, name: str) -> Folder:
        folder = self._folder
        access = self._folder.access
        if outside.relative is not None and isinstance(folder, LocalFolder):
            near = (folder.path / outside.relative).resolve()
            if (near / name).exists():
                return LocalFolder(near, access, _REMEDY)
        elif outside.relative is not None and isinstance(folder, RemoteFolder):
            parts = urlsplit(folder.store.url)
            path = posixpath.normpath(posixpath.join(parts.path.lstrip("/"), outside.relative))
            if not path.startswith(".."):
                url = f"{parts.scheme}://{parts.netloc}/{'' if path == '.' else path}{parts.query and '?'}{parts.query}"
                return folder_at(url, access)
        if (local := local_path(outside.folder)) is not None:
            return LocalFolder(local, access, _REMEDY)
        options = self._options_for(outside.folder) | folder.store.pin_for(outside.folder)
        return RemoteFolder(Store.at(outside.folder, options, access.timeout), access)

    def _options_for(self, url: str) -> dict[str, Any]:
        """Return the storage options that may go to `url`. A remote folder's go to no other protocol or web server."""
        home = urlsplit(str(self._folder)) if isinstance(self._folder, RemoteFolder) else None
        other = urlsplit(url)
        if home and (home.scheme != other.scheme or (home.scheme.startswith("http") and home.netloc != other.netloc)):
            return {}
        return self._folder.access.storage_options


def _check_unchanged(holder: LocalFolder, shard: Shard, changed: int) -> None:
    """Raise if a file has changed. One with a new time may be a copy, so it is hashed, and the cache notes that."""
    holder.map(shard)  # which checks its size
    status = (holder.path / shard.path).stat()
    if status.st_mtime_ns == changed:
        return
    mark = holder.access.cache.folder / "checked" / f"{shard.sha256}-{status.st_ino}-{status.st_ctime_ns}"
    if not mark.exists():
        map_checked(holder, shard, _REMEDY)
        with suppress(OSError):
            mark.parent.mkdir(exist_ok=True)
            mark.touch()


class _UnpackedPart(NamedTuple):
    """An image of a compressed shard. A shuffle reads rows in any order, so the shard is unpacked once for all."""

    holder: Folder
    shard: Shard
    file: StoredFile
    place: slice

    def fetch(self, anew: bool) -> np.ndarray:
        cache = self.holder.access.cache
        if anew:
            cache.path(self.file).unlink(missing_ok=True)
        while (data := cache.read(self.file, self.place)) is None:
            self._unpack()
        return data

    @timed("fetch")
    def _unpack(self) -> None:
        cache = self.holder.access.cache
        if self.file.bytes > cache.limit:
            raise ValueError(
                f"The cache of {cache.limit} bytes is too small: the images of {self.holder}/{self.shard.path}, which "
                f"is compressed, need {self.file.bytes} bytes. Raise cache_bytes."
            )
        data = self.holder.map(self.shard)  # first, since a remote one needs room too
        with cache.claim(self.file) as claim:
            if claim and claim.ours:
                self._write(data, claim.path)
                cache.keep(self.file, claim)
                return
        time.sleep(_POLL_SECONDS)

    def _write(self, data: pa.Buffer, path: Path) -> None:
        assert self.shard.outside
        name = f"{self.holder}/{self.shard.path}"
        columns = self.shard.outside.columns
        with path.open("wb") as out:
            for batch in table_batches(data, name, columns):
                for files in zip(*(image_files(batch, column) for column in columns), strict=True):
                    out.writelines(filter(None, files))
            if out.tell() != self.file.bytes:
                raise ShardError(f"{name} has other images than its index. {_REMEDY}")
