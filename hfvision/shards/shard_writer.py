"""Writes one shard with its index."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Features
from msgspec.structs import replace

from hfvision.codecs.links import is_link
from hfvision.codecs.opening import has_regions
from hfvision.shards.containers import WRITERS
from hfvision.shards.index import IndexWriter
from hfvision.shards.manifest import INDEX_FOLDER, Format, Shard, StoredFile
from hfvision.shards.schema import Row, image_columns, row_images

DEFAULT_SHARD_SIZE, DEFAULT_SHARD_BYTES = "256MB", 256 * 10**6
BYTES_PER_ROW: dict[Format, int] = {"arrow": 100, "parquet": 100, "tar": 2048}
"""About what a container adds."""

# Stock readers hold one group of rows in memory at a time, and so does the writer.
_GROUP_BYTES = 16 * 2**20
_GROUP_ROWS = 1000


def shard_paths(name: str, container: Format) -> tuple[str, str]:
    """The paths of a shard and of its index."""
    return f"{name}.{container}", f"{INDEX_FOLDER}/{name}.idx"


def write_shard(folder: Path, name: str, container: Format, features: Features, rows: Iterable[Row]) -> Shard:
    """Write `rows` to `folder` as the shard `name`, such as "train-00000". Arrow without images is its own index."""
    shard_path, index_path = shard_paths(name, container)
    count, images = 0, image_columns(features)
    linked_by_column: dict[str, bool] = {}

    def groups(index: IndexWriter | None) -> Iterator[list[Row]]:
        nonlocal count
        for group in row_groups(rows, partial(row_bytes, images), _GROUP_BYTES):
            if index is not None:
                index.add(group)
            for column in images:
                for data in filter(has_regions, (own for row in group for own in row_images(row, [column]))):
                    linked_by_column[column] = linked_by_column.get(column, False) or is_link(data)
            count += len(group)
            yield group

    if container == "arrow" and not images:
        WRITERS[container](folder / shard_path, features, groups(None))
        stored = seal(folder, shard_path)
        return Shard(stored.path, stored.bytes, stored.sha256, count, stored)
    (folder / INDEX_FOLDER).mkdir(exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as scratch:
        index = IndexWriter(features, scratch)
        WRITERS[container](folder / shard_path, features, groups(index))
        with (folder / shard_path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as shard:
            index.write(folder / index_path, shard)
    stored = seal(folder, shard_path)
    written = Shard(stored.path, stored.bytes, stored.sha256, count, seal(folder, index_path))
    return replace(written, by_region=tuple(sorted(linked_by_column)), has_links=any(linked_by_column.values()))


def row_bytes(images: list[str], row: Row) -> int:
    arrays = () if images else (value.nbytes for value in row.values() if isinstance(value, np.ndarray))
    return sum(map(len, row_images(row, images))) + sum(arrays)


def row_groups(rows: Iterable[Row], nbytes: Callable[[Row], int], limit: int) -> Iterator[list[Row]]:
    """A group ends with the row that brings it to `limit` bytes."""
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        if (size := size + nbytes(row)) >= limit or len(group) == _GROUP_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group


def seal(folder: Path, path: str) -> StoredFile:
    with (folder / path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())  # flush it before a manifest lists it
        return StoredFile(path, file.tell(), digest)
