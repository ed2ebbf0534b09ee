"""Writes one shard with its index, and its images in the build's codec."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from datasets import Features, Image

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.tiff import encode_tiled
from hfvision.errors import DataError
from hfvision.items.rasters import EncodedRaster
from hfvision.shards.containers import WRITERS
from hfvision.shards.index import IndexWriter
from hfvision.shards.manifest import INDEX_FOLDER, Format, ImageCodec, Shard, StoredFile
from hfvision.shards.schema import Row, image_columns, row_images

# Stock readers hold one group of rows in memory at a time, and so does the writer.
_GROUP_BYTES = 16 * 2**20
_GROUP_ROWS = 1000
_MAX_IMAGE_BYTES = 2**31 - 2**25  # Arrow and Parquet count the bytes of a group of rows in 31 bits


def shard_paths(name: str, container: Format) -> tuple[str, str]:
    """Of the shard and of its index."""
    return f"{name}.{container}", f"{INDEX_FOLDER}/{name}.idx"


def write_shard(folder: Path, name: str, container: Format, features: Features, rows: Iterable[Row]) -> Shard:
    """Write `rows` to `folder` as the shard `name`, such as "train-00000". Arrow without images is its own index."""
    shard_path, index_path = shard_paths(name, container)
    count, images = 0, image_columns(features)

    def groups(index: IndexWriter | None) -> Iterator[list[Row]]:
        nonlocal count
        for group in row_groups(rows, lambda row: sum(map(len, row_images(row, images))), _GROUP_BYTES):
            if index is not None:
                index.add(group)
            count += len(group)
            yield group

    if container == "arrow" and not images:
        WRITERS[container](folder / shard_path, features, groups(None))
        stored = _seal(folder, shard_path)
        return Shard(stored.path, stored.bytes, stored.sha256, count, stored)
    (folder / INDEX_FOLDER).mkdir(exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as scratch:
        index = IndexWriter(features, scratch)
        WRITERS[container](folder / shard_path, features, groups(index))
        with (folder / shard_path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as shard:
            index.write(folder / index_path, shard)
    stored = _seal(folder, shard_path)
    return Shard(stored.path, stored.bytes, stored.sha256, count, _seal(folder, index_path))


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


def _seal(folder: Path, path: str) -> StoredFile:
    with (folder / path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())  # on disk before a manifest vouches for it
        return StoredFile(path, file.tell(), digest)


def stored_row(row: Row, features: Features, codec: ImageCodec) -> Row:
    """With "tiled", the image is stored as upright RGB and its masks as they are, all without loss."""
    for name in (name for name, feature in features.items() if isinstance(feature, Image)):
        if codec == "tiled":
            file = Encoded.from_bytes(row[name], f"The {name} of {row['key']!r}")
            row[name] = encode_tiled(EncodedRaster(file, "photo" if name == "image" else "labels").to_array())
        if len(row[name]) > _MAX_IMAGE_BYTES:
            raise DataError(f"The {name} of {row['key']!r} takes over 2 GB, which no shard holds. Cut it into parts.")
    return row
