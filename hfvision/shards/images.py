"""The images of a row, from rasters or from a source's bytes to the bytes that a shard stores."""

from functools import partial

import cv2
import numpy as np

from hfvision.codecs.regions import held_tiff
from hfvision.codecs.tiff import encode_tiff, encode_tiled, tiff_summary
from hfvision.errors import DataError
from hfvision.items.file_raster import FileRaster
from hfvision.items.metainfo import Pixels
from hfvision.items.rasters import ArrayRaster, EncodedRaster, Raster
from hfvision.shards.manifest import ImageCodec
from hfvision.shards.schema import Row, map_images

MAX_IMAGE_BYTES = 2**31 - 2**25  # Arrow and Parquet count the bytes of a group of rows in 31 bits
_JPEG_SETTINGS = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
_MAX_JPEG_SIDE = 65_500


def raster_columns(row: Row) -> list[str]:
    firsts = {name: value[0] if isinstance(value, list) and value else value for name, value in row.items()}
    return [name for name, first in firsts.items() if isinstance(first, Raster)]


def holds_floats(data: bytes) -> bool:
    """Whether a raster's file is one that `encoded_row` makes of continuous values."""
    return data.startswith(b"II*\0") and held_tiff(data, "A raster").dtype.kind == "f"


def encoded_row(row: Row, codec: ImageCodec, pixels: Pixels) -> Row:
    """The row with each raster encoded as a file. Only photos can be lossy, and clip frames are never tiled."""
    for name in raster_columns(row):
        own = "png" if name == "frames" and codec == "tiled" else codec
        row[name] = map_images(partial(_encode, own, pixels, f"The {name} of {row['key']!r}"), row[name])
    return row


def unchanged_file(raster: Raster) -> EncodedRaster | FileRaster | None:
    """The file that has just these values, if the raster knows one."""
    if isinstance(raster, ArrayRaster) and raster.decoded_from and (source := unchanged_file(raster.decoded_from)):
        is_same = np.array_equal(source.read_uncached(), raster.values, equal_nan=raster.dtype.kind == "f")
        return source if is_same else None
    if isinstance(raster, FileRaster):
        return raster if raster.is_whole_file else None
    return raster if isinstance(raster, EncodedRaster) else None


def _encode(codec: ImageCodec, pixels: Pixels, name: str, raster: Raster) -> bytes:
    is_photo, is_native = raster.kind == "photo", pixels == "native"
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
        raise too_large(name)
    return data


def _may_stay(source: EncodedRaster | FileRaster, codec: ImageCodec) -> bool:
    """Whether its bytes suit that codec."""
    if isinstance(source, EncodedRaster):
        return source.reads_windows == (codec == "tiled")
    summary = tiff_summary(source.file.data.data)
    return bool(source.link) or bool(summary and summary.is_ours) == (codec == "tiled")


def _fits_png(raster: Raster) -> bool:
    return raster.kind in ("photo", "labels") and raster.dtype.kind == "u" and raster.channels in (1, 3)


def _is_one_float(raster: Raster) -> bool:
    """Such a raster stays a TIFF that Pillow reads, since that is how a host's rows tell it from a mask."""
    return raster.channels == 1 and raster.dtype.kind == "f"


def check_sizes(row: Row, columns: list[str]) -> None:
    for name in columns:
        if isinstance(row[name], bytes) and len(row[name]) > MAX_IMAGE_BYTES:
            raise too_large(f"The {name} of {row['key']!r}")


def too_large(name: str) -> DataError:
    return DataError(f"{name} takes over 2 GB, which no shard holds. Save it as a tiled TIFF, to be read in place.")
