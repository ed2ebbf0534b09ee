"""Writes one shard with its index, and encodes the images of its rows."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from datasets import Features
from msgspec.structs import replace

from hfvision.codecs.decode import has_regions
from hfvision.codecs.encoded import is_link
from hfvision.codecs.tiff import held_tiff
from hfvision.codecs.tiled_codec import encode_tiff, encode_tiled
from hfvision.data.file_raster import FileRaster
from hfvision.data.metainfo import Pixels
from hfvision.data.raster import ArrayRaster, Raster
from hfvision.errors import DataError
from hfvision.shards.containers import WRITERS, group_by_size
from hfvision.shards.index import IndexWriter
from hfvision.shards.manifest import INDEX_FOLDER, Format, ImageCodec, Shard, StoredFile, index_path
from hfvision.shards.schema import Row, image_columns, map_images, row_images

MAX_IMAGE_BYTES = 2**31 - 2**25  # Arrow and Parquet count the bytes of a group of rows in 31 bits
_JPEG_SETTINGS = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
_MAX_JPEG_SIDE = 65_500

DEFAULT_SHARD_SIZE = "256MB"
DEFAULT_SHARD_BYTES = 256 * 10**6
BYTES_PER_ROW: dict[Format, int] = {"arrow": 100, "parquet": 100, "tar": 2048}
"""About what a container adds."""

# Stock readers hold one group of rows in memory at a time, and so does the writer.
_GROUP_BYTES = 16 * 2**20
_GROUP_ROWS = 1000


def raster_columns(row: Row) -> list[str]:
    firsts = {name: value[0] if isinstance(value, list) and value else value for name, value in row.items()}
    return [name for name, first in firsts.items() if isinstance(first, Raster)]


def holds_floats(data: bytes) -> bool:
    """Tell whether a raster's file is a TIFF of floats, as which continuous values are stored."""
    return data.startswith(b"II*\0") and held_tiff(data, "A raster").dtype.kind == "f"


def encode_row(row: Row, codec: ImageCodec, pixels: Pixels) -> Row:
    """Encode each of a row's rasters as a file. Only photos can be lossy, and clip frames are never tiled."""
    for name in raster_columns(row):
        column_codec = "png" if name == "frames" and codec == "tiled" else codec
        row[name] = map_images(partial(_encode, column_codec, pixels, f"The {name} of {row['key']!r}"), row[name])
    return row


def unchanged_file(raster: Raster) -> FileRaster | None:
    """Return the file that has exactly the raster's values, if the raster knows one."""
    if isinstance(raster, ArrayRaster) and raster.decoded_from and (source := unchanged_file(raster.decoded_from)):
        is_same = np.array_equal(source.read_uncached(), raster.values, equal_nan=raster.dtype.kind == "f")
        return source if is_same else None
    return raster if isinstance(raster, FileRaster) and raster.is_whole_file else None


def _encode(codec: ImageCodec, pixels: Pixels, name: str, raster: Raster) -> bytes:
    is_photo = raster.kind == "photo"
    is_native = pixels == "native"
    if (source := unchanged_file(raster)) and _may_stay(source, codec):
        data = source.file.checked().tobytes()
    elif codec == "tiled" and (raster.kind != "continuous" or not _is_one_float(raster)):
        values = raster.to_array()
        values = values.repeat(3, axis=2) if is_photo and not is_native and values.shape[2] == 1 else values
        data = encode_tiled(values, raster.nodata, raster.place)
    elif not _fits_png(raster) or (is_photo and is_native and raster.place):
        data = encode_tiff(raster.to_array(), raster.nodata, raster.place)
    elif codec == "jpeg" and is_photo and not source and max(raster.size) <= _MAX_JPEG_SIDE:
        data = cv2.imencode(".jpg", raster.to_array()[..., ::-1], _JPEG_SETTINGS)[1].tobytes()
    else:
        data = cv2.imencode(".png", raster.to_array()[..., ::-1])[1].tobytes()
    if len(data) > MAX_IMAGE_BYTES:
        raise _too_large_error(name)
    return data


def _may_stay(source: FileRaster, codec: ImageCodec) -> bool:
    """Tell whether a file's bytes can be stored as they are under this codec."""
    return bool(source.link) or source.is_in_tiled_codec == (codec == "tiled")


def _fits_png(raster: Raster) -> bool:
    return raster.kind in ("photo", "labels") and raster.dtype.kind == "u" and raster.channels in (1, 3)


def _is_one_float(raster: Raster) -> bool:
    """Tell whether a raster is one band of floats. It stays a TIFF that Pillow reads, to be told from a mask."""
    return raster.channels == 1 and raster.dtype.kind == "f"


def check_sizes(row: Row, columns: list[str]) -> None:
    for name in columns:
        if isinstance(row[name], bytes) and len(row[name]) > MAX_IMAGE_BYTES:
            raise _too_large_error(f"The {name} of {row['key']!r}")


def _too_large_error(name: str) -> DataError:
    return DataError(f"{name} takes over 2 GB, which no shard holds. Save it as a tiled TIFF, to be read in place.")


def write_shard(folder: Path, name: str, container: Format, features: Features, rows: Iterable[Row]) -> Shard:
    """Write `rows` to `folder` as the shard `name`, such as "train-00000". Arrow without images is its own index."""
    shard_path = f"{name}.{container}"
    count = 0
    images = image_columns(features)
    linked_by_column: dict[str, bool] = {}

    def groups(index: IndexWriter | None) -> Iterator[list[Row]]:
        nonlocal count
        for group in group_by_size(rows, partial(row_bytes, images), _GROUP_BYTES, _GROUP_ROWS):
            if index is not None:
                index.add(group)
            for column in images:
                for data in filter(has_regions, (image for row in group for image in row_images(row, [column]))):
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
            index.write(folder / index_path(name), shard)
    stored = seal(folder, shard_path)
    written = Shard(stored.path, stored.bytes, stored.sha256, count, seal(folder, index_path(name)))
    return replace(written, by_region=tuple(sorted(linked_by_column)), has_links=any(linked_by_column.values()))


def row_bytes(images: list[str], row: Row) -> int:
    arrays = () if images else (value.nbytes for value in row.values() if isinstance(value, np.ndarray))
    return sum(map(len, row_images(row, images))) + sum(arrays)


def seal(folder: Path, path: str) -> StoredFile:
    """Flush a file to disk, and return its entry for the manifest."""
    with (folder / path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())  # flush it before a manifest lists it
        return StoredFile(path, file.tell(), digest)
