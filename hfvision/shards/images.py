"""The images of a row, from rasters or from a source's bytes to the bytes that a shard stores."""

import io
from functools import partial

import cv2
import numpy as np
import PIL.Image

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.headers import open_image
from hfvision.codecs.tiff import encode_tiled
from hfvision.errors import DataError
from hfvision.items.rasters import ArrayRaster, EncodedRaster, FloatRaster, Raster
from hfvision.shards.manifest import ImageCodec
from hfvision.shards.schema import Row, map_images

_MAX_IMAGE_BYTES = 2**31 - 2**25  # Arrow and Parquet count the bytes of a group of rows in 31 bits
_JPEG_SETTINGS = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
_MAX_JPEG_SIDE = 65_500


def raster_columns(row: Row) -> list[str]:
    firsts = {name: value[0] if isinstance(value, list) and value else value for name, value in row.items()}
    return [name for name, first in firsts.items() if isinstance(first, Raster)]


def file_raster(column: str, key: str, data: bytes) -> Raster:
    file = Encoded.from_bytes(data, f"The {column} of {key!r}")
    if column in ("image", "frames"):
        return EncodedRaster(file)
    return FloatRaster(file) if holds_floats(data) else EncodedRaster(file, "labels")


def holds_floats(data: bytes) -> bool:
    """Whether a raster's file is one that `encoded_row` makes of continuous values."""
    return data.startswith(b"II*\0") and open_image(data).mode == "F"


def encoded_row(row: Row, codec: ImageCodec) -> Row:
    """With the bytes of a file for each raster. Masks are never lossy, and the frames of a clip never tiled."""
    for name in raster_columns(row):
        own = "png" if name == "frames" and codec == "tiled" else codec
        row[name] = map_images(partial(_encode, own, f"The {name} of {row['key']!r}"), row[name])
    return row


def unchanged_file(raster: Raster) -> EncodedRaster | None:
    """The file that has just these values, if the raster knows one."""
    if isinstance(raster, ArrayRaster) and (source := raster.decoded_from):
        return source if np.array_equal(source.read_uncached(), raster.values) else None
    return raster if isinstance(raster, EncodedRaster) else None


def _encode(codec: ImageCodec, name: str, raster: Raster) -> bytes:
    if (source := unchanged_file(raster)) and source.reads_windows == (codec == "tiled"):
        data = source.file.checked().tobytes()
    elif raster.kind == "continuous":
        PIL.Image.fromarray(raster.to_plane()).save(file := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
        data = file.getvalue()
    elif codec == "tiled":
        values = raster.to_array()
        data = encode_tiled(values.repeat(3, axis=2) if raster.kind == "photo" and values.shape[2] == 1 else values)
    elif codec == "jpeg" and raster.kind == "photo" and not source and max(raster.size) <= _MAX_JPEG_SIDE:
        data = cv2.imencode(".jpg", raster.to_array()[..., ::-1], _JPEG_SETTINGS)[1].tobytes()
    else:
        data = cv2.imencode(".png", raster.to_array()[..., ::-1])[1].tobytes()
    if len(data) > _MAX_IMAGE_BYTES:
        raise too_large(name)
    return data


def check_sizes(row: Row, columns: list[str]) -> None:
    for name in columns:
        if isinstance(row[name], bytes) and len(row[name]) > _MAX_IMAGE_BYTES:
            raise too_large(f"The {name} of {row['key']!r}")


def too_large(name: str) -> DataError:
    return DataError(f"{name} takes over 2 GB, which no shard holds. Cut it into parts.")
