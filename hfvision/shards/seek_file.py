"""The file beside a shard's index that holds the seek tables of its JPEGs, found by the images' checksums.

It has, as little-endian uint64: the number of tables, the checksums in ascending order, and where each record starts
and the last one ends. A record is a table after its own checksum, which is seeded with that of the image.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.seek_tables import CutOffError, make_seek_table
from hfvision.errors import DataError, ShardError, Tally, warn
from hfvision.shards.external import ShardLocator
from hfvision.shards.folders import Folder, Parts, map_checked, open_folder
from hfvision.shards.index import Index
from hfvision.shards.manifest import Shard, StoredFile
from hfvision.shards.schema import row_images

_WORD = 8
_LEAST_FILE_BYTES = 4096  # libjpeg-turbo is done with a smaller file before a table is found
_MOST_SHARE = 0.049
_MOST_IMAGES_LISTED = 5_000_000  # at 12 bytes each, in every worker


class SeekFileWriter:
    """Collects the tables of one shard."""

    def __init__(self) -> None:
        self._records: dict[int, bytes] = {}

    def add(self, data: bytes | memoryview, name: str) -> None:
        """Keep the table of an image, if it has one that is worth its bytes. Raises if the image is cut off."""
        table = make_seek_table(data, name)
        if table and len(data) >= _LEAST_FILE_BYTES and len(table) + 5 * _WORD <= _MOST_SHARE * len(data):
            xxh3 = checksum(data)
            self._records[xxh3] = xxhash.xxh3_64_digest(table, seed=xxh3) + table

    def to_bytes(self) -> bytes:
        """Return the file, which is empty if there is no table."""
        checksums = sorted(self._records)
        records = [self._records[xxh3] for xxh3 in checksums]
        starts = np.cumsum([_WORD * (2 * len(records) + 2), *map(len, records)]).tolist()
        return b"".join([np.array([len(records), *checksums, *starts], "<u8").tobytes(), *records]) if records else b""


def read_seek_file(shard: Shard, folder: Folder) -> bytes:
    """Return a shard's whole file of tables, or nothing if it has none or that is missing or damaged."""
    if shard.seek_tables:
        with suppress(ShardError, PermissionError):
            return map_checked(folder, shard.seek_tables).to_pybytes()
    return b""


def make_seek_file(shard: Shard, locator: ShardLocator, remarks: Tally) -> bytes:
    """Make the file for a stored shard. An image that is cut off is in the shard either way, so it gets a remark."""
    index = Index(locator.of_index(shard).map(shard.index))
    part = locator.parts(shard)
    tables = SeekFileWriter()
    for number in range(len(index)):
        row = index[number]
        name = f"Image {row['key']!r} in {shard.path}"
        for place in row_images(row, index.image_columns):
            source = part(slice(place["offset"], place["offset"] + place["length"]), place["xxh3"])
            try:
                tables.add(Encoded(source, (0, 0), 1, name, place["xxh3"]).checked().data, name)
            except CutOffError as error:
                remarks.add("cut off", str(error))
    return tables.to_bytes()


class SeekFile:
    """Looks up the seek tables of one shard's images. The file is not opened before one is wanted."""

    def __init__(self, folder: Folder, file: StoredFile) -> None:
        self._folder = folder
        self._file = file
        self._parts: Parts | None = None
        self._count = 0
        self._is_damaged = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SeekFile, (self._folder, self._file)

    def find(self, xxh3: int) -> np.ndarray | None:
        """Return an image's table, if it has one."""
        return self._unless_damaged(self._find, xxh3)

    def checksums(self) -> np.ndarray:
        """Return the (N,) uint64 checksums of the images that have tables."""
        directory = self._unless_damaged(self._directory)
        return np.zeros(0, np.uint64) if directory is None else directory[: self._count]

    def _unless_damaged(self, read: Callable[..., np.ndarray | None], *arguments: int) -> np.ndarray | None:
        """Read from the file. A fault in it costs only speed, so it is a warning."""
        try:
            return None if self._is_damaged else read(*arguments)
        except (ShardError, PermissionError):  # buckets refuse what they do not have
            self._is_damaged = True
            warn(
                f"{self._folder}/{self._file.path} is missing or damaged, so its JPEGs are decoded more slowly. "
                "`hfvision seek-tables` makes it again."
            )
            return None

    def _directory(self) -> np.ndarray:
        self._count = self._count or int.from_bytes(self._read(0, _WORD), "little")
        return self._read(_WORD, _WORD * (2 * self._count + 2)).view("<u8")

    def _find(self, xxh3: int) -> np.ndarray | None:
        directory = self._directory()
        count = self._count
        number = int(directory[:count].searchsorted(np.uint64(xxh3)))
        if number == count or directory.item(number) != xxh3:
            return None
        record = self._read(directory.item(count + number), directory.item(count + number + 1)).tobytes()
        table = np.frombuffer(record, np.uint8)[_WORD:]  # a copy, which cannot change while a kernel reads it
        if record[:_WORD] != xxhash.xxh3_64_digest(table.data, seed=xxh3):
            raise ShardError
        return table

    def _read(self, start: int, stop: int) -> np.ndarray:
        if not 0 <= start < stop <= self._file.bytes:
            raise ShardError
        self._parts = self._parts or self._folder.parts(self._file)
        part = self._parts(slice(start, stop), 0)
        return part if isinstance(part, np.ndarray) else part.fetch(anew=False)


class SeekFiles:
    """Looks up seek tables for rows that do not tell which of some local files they are from."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    def __reduce__(self) -> tuple[Any, ...]:
        return SeekFiles, (self._paths,)

    @cached_property
    def _files(self) -> list[SeekFile]:
        """The seek files of the paths that are shards. There are none if they hold too many images."""
        paths = set(self._paths)
        files = []
        images = 0
        for path in {path.parent for path in paths}:
            with suppress(DataError):  # it is no shard folder
                folder = open_folder(path)
                for shard in folder.manifest().shards():
                    if shard.seek_tables and path / shard.path in paths:
                        files.append(SeekFile(folder, shard.seek_tables))
                        images += shard.rows
        return files if images <= _MOST_IMAGES_LISTED else []

    @cached_property
    def _owners(self) -> tuple[np.ndarray, np.ndarray]:
        """All checksums in ascending order, and the number of the file that has each."""
        listed = [file.checksums() for file in self._files]
        checksums = np.concatenate([np.zeros(0, np.uint64), *listed])
        order = checksums.argsort()
        return checksums[order], np.arange(len(listed), dtype=np.int32).repeat(list(map(len, listed)))[order]

    def find(self, xxh3: int) -> np.ndarray | None:
        """Return an image's table, if it has one."""
        checksums, owners = self._owners
        number = checksums.searchsorted(np.uint64(xxh3))
        return self._files[owners[number]].find(xxh3) if number < len(owners) else None
