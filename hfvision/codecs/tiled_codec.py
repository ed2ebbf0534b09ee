"""The tiled codec: lossless TIFF in zstd-compressed chunks, of which a window decodes only those that it touches."""

import io
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import imagecodecs
import numpy as np
import zstandard

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.geo_info import GeoInfo
from hfvision.codecs.headers import TIFF_MAGICS
from hfvision.timing import timed
from hfvision.window import Size, Window

CHUNK_SIDE = 128
_MAGIC = b"II*\0"
_ZSTD = 50000
_DEFLATE = 8
_HORIZONTAL_DIFFERENCES = 2
# Short matches barely shrink a photograph's pixel differences, yet they take nearly half of the decoding time.
_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, chain_log=6, search_log=1, window_log=17
)
_WIDTH = 256
_HEIGHT = 257
_BITS = 258
_COMPRESSION = 259
_SAMPLES = 277
_PREDICTOR = 317
_CHUNK_WIDTH = 322
_CHUNK_HEIGHT = 323
_OFFSETS = 324
_LENGTHS = 325
_LAYOUT_TAGS = _HEIGHT, _WIDTH, _CHUNK_HEIGHT, _CHUNK_WIDTH, _COMPRESSION, _PREDICTOR
# A private tag with the low half of each chunk's XXH3, since checking the whole file would touch all of it.
CHECKSUMS_TAG = 65117
NODATA_TAG = 42113
_MOST_INTERLEAVED_BANDS = 3
_INTEGER_BYTES = {3: 2, 4: 4, 9: 4, 16: 8}  # by the type of a tag
_DAMAGED_TAGS = (KeyError, IndexError, TypeError, ValueError, OverflowError, struct.error)


def encode_tiled(pixels: np.ndarray, nodata: float | None = None, place: GeoInfo | None = None) -> bytes:
    """Encode (H, W, C) pixels in the tiled codec. More than three bands are stored apart, so each reads alone."""
    pixels = np.atleast_3d(pixels)
    is_planar = pixels.shape[2] > _MOST_INTERLEAVED_BANDS
    has_differences = pixels.dtype.kind != "f"
    chunks = []
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD_PARAMETERS)
    for plane in np.moveaxis(pixels, 2, 0) if is_planar else [pixels]:
        for window in _chunk_windows(plane.shape, CHUNK_SIDE):
            chunk = _padded(plane[window.slices], CHUNK_SIDE)
            if has_differences:
                chunk[:, 1:] = np.diff(chunk, axis=1)
            chunks.append(compressor.compress(chunk.tobytes()))
    checksums = [checksum(chunk) & 0xFFFFFFFF for chunk in chunks]
    stored, settings = _tiff_layout(pixels, nodata, place)
    settings["extratags"].append((CHECKSUMS_TAG, "I", len(checksums), checksums, True))
    settings |= {"shape": stored.shape, "dtype": stored.dtype, "tile": (CHUNK_SIDE, CHUNK_SIDE)}
    return _write_tiff(iter(chunks), _ZSTD, has_differences, settings)


def encode_tiff(pixels: np.ndarray, nodata: float | None, place: GeoInfo | None) -> bytes:
    """Encode (H, W, C) pixels as a TIFF in strips, with a compression that every reader knows."""
    stored, settings = _tiff_layout(pixels, nodata, place)
    return _write_tiff(stored, _DEFLATE, pixels.dtype.kind != "f", settings)


def write_by_windows(
    file: IO[bytes] | Path,
    size: Size,
    dtype: np.dtype,
    read: Callable[[Window], np.ndarray],
    nodata: float | None = None,
    place: GeoInfo | None = None,
) -> None:
    """Write one band as a tiled TIFF that every reader knows. `read` gives a window's (h, w) values."""
    import tifffile

    side = 2 * CHUNK_SIDE
    blank = zlib.compress(bytes(side * side * dtype.itemsize))

    def chunks() -> Iterator[bytes]:
        for window in _chunk_windows(size, side):
            part = read(window)
            yield zlib.compress(_padded(part.astype(dtype, copy=False), side).data, 1) if part.any() else blank

    _, settings = _tiff_layout(np.zeros((1, 1, 1), dtype), nodata, place)
    settings |= {"shape": size, "dtype": dtype, "tile": (side, side), "metadata": None, "software": False}
    tifffile.imwrite(file, chunks(), compression=_DEFLATE, bigtiff=math.prod(size) * dtype.itemsize > 2**31, **settings)


def _chunk_windows(shape: tuple[int, ...], side: int) -> Iterator[Window]:
    """Yield the window of each chunk of an image, row by row. Those at the edges may be smaller."""
    height, width = shape[:2]
    for top, left in product(range(0, height, side), range(0, width, side)):
        yield Window(top, left, min(side, height - top), min(side, width - left))


def _padded(part: np.ndarray, side: int) -> np.ndarray:
    chunk = np.zeros((side, side, *part.shape[2:]), part.dtype)
    chunk[: part.shape[0], : part.shape[1]] = part
    return chunk


def _tiff_layout(pixels: np.ndarray, nodata: float | None, place: GeoInfo | None) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the pixels with their axes as tifffile takes them, and the settings that describe them."""
    settings = place.tiff_settings() if place else {"extratags": []}
    if nodata is not None:
        settings["extratags"].append((NODATA_TAG, "s", 0, repr(nodata), True))
    settings["photometric"] = "rgb" if pixels.shape[2] == 3 and pixels.dtype == np.uint8 else "minisblack"
    if pixels.shape[2] > _MOST_INTERLEAVED_BANDS:
        return np.moveaxis(pixels, 2, 0), settings | {"planarconfig": "separate"}
    return (pixels[..., 0], settings) if pixels.shape[2] == 1 else (pixels, settings | {"planarconfig": "contig"})


def _write_tiff(data: Any, compression: int, has_differences: bool, settings: dict[str, Any]) -> bytes:
    import tifffile

    plain = {"byteorder": "<", "bigtiff": False, "metadata": None, "software": False}
    predictor = _HORIZONTAL_DIFFERENCES if has_differences else None
    file = io.BytesIO()
    tifffile.imwrite(file, data, compression=compression, predictor=predictor, **plain, **settings)
    return file.getvalue()


class TiffSummary(NamedTuple):
    size: Size
    is_tiled: bool
    is_ours: bool


def tiff_summary(data: bytes | memoryview) -> TiffSummary | None:
    """Read only the first page's list of tags, which is quick. Return None for no TIFF, or a damaged one."""
    if bytes(data[:4]) not in TIFF_MAGICS:
        return None
    try:
        tags = _integer_tags(data)
        height, width = (np.frombuffer(data, *tags[tag]).item(0) for tag in (_HEIGHT, _WIDTH))
    except _DAMAGED_TAGS:
        return None
    return TiffSummary((height, width), _CHUNK_WIDTH in tags, CHECKSUMS_TAG in tags)


def _integer_tags(data: bytes | memoryview) -> dict[int, tuple[str, int, int]]:
    """Return the dtype, the count and the offset of the values of each integer tag of the first page."""
    order = "<" if data[:2] == b"II" else ">"
    is_big = b"+" in bytes(data[:4])
    offset_code, count_code, offset_bytes = ("Q", "Q", 8) if is_big else ("I", "H", 4)
    (start,) = struct.unpack_from(order + offset_code, data, offset_bytes)
    (entries,) = struct.unpack_from(order + count_code, data, start)
    start = start + struct.calcsize(count_code)
    entry = struct.Struct(f"{order}HH2{offset_code}")
    tags = {}
    for end in range(start + entry.size, start + (entries + 1) * entry.size, entry.size):
        tag, kind, count, offset = entry.unpack_from(data, end - entry.size)
        if width := _INTEGER_BYTES.get(kind):
            is_inline = count * width <= offset_bytes
            tags[tag] = f"{order}u{width}", count, end - offset_bytes if is_inline else offset
    return tags


class TiledTiff:
    """Reads windows of a photo or a mask from `encode_tiled`. To open it with tifffile costs more than a crop."""

    def __init__(self, file: Encoded, tags: dict[int, np.ndarray]) -> None:
        self._file = file
        self._across = -(-file.size[1] // CHUNK_SIDE)
        self._places = np.column_stack((tags[_OFFSETS], tags[_LENGTHS], tags[CHECKSUMS_TAG]))
        self._dtype = np.dtype(f"u{tags[_BITS].item(0) // 8}")
        self._channels = tags[_SAMPLES].item(0)

    @classmethod
    def open(cls, file: Encoded) -> Self | None:
        """Open a file in the tiled codec, or return None for any other."""
        data = file.data
        if data[:4].tobytes() != _MAGIC:
            return None
        try:
            tags = {tag: np.frombuffer(data.data, *place) for tag, place in _integer_tags(data.data).items()}
            layout = [tags[tag].item(0) for tag in _LAYOUT_TAGS]
            count = -(-file.size[0] // CHUNK_SIDE) * -(-file.size[1] // CHUNK_SIDE)
            complete = all(len(tags[tag]) == count for tag in (_OFFSETS, _LENGTHS, CHECKSUMS_TAG))
            ours = layout == [*file.size, CHUNK_SIDE, CHUNK_SIDE, _ZSTD, _HORIZONTAL_DIFFERENCES]
            return cls(file, tags) if ours and complete else None
        except _DAMAGED_TAGS:
            return None

    @timed("decode")
    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        """Decode a window as (h, w, C), into `out` if that is given."""
        out = np.empty((*window.size, self._channels), self._dtype) if out is None else out
        stored = self._file.data.data
        decompress = zstandard.ZstdDecompressor().decompress
        shape = (CHUNK_SIDE, CHUNK_SIDE, self._channels)
        columns = list(chunk_spans(window.left, window.right))
        nbytes = math.prod(shape) * self._dtype.itemsize
        for row, inner_rows, outer_rows in chunk_spans(window.top, window.bottom):
            for column, inner_columns, outer_columns in columns:
                offset, length, expected = self._places[row * self._across + column].tolist()
                if checksum(data := stored[offset : offset + length]) & 0xFFFFFFFF != expected:
                    stored = self._file.fetch_again().data
                    if checksum(data := stored[offset : offset + length]) & 0xFFFFFFFF != expected:
                        raise self._file.damaged()
                if len(chunk := decompress(data)) != nbytes:
                    raise self._file.damaged()
                differences = np.ndarray(shape, self._dtype, chunk)[inner_rows, : inner_columns.stop]
                if inner_columns.start:
                    out[outer_rows, outer_columns] = imagecodecs.delta_decode(differences, axis=1)[:, inner_columns]
                else:
                    imagecodecs.delta_decode(differences, axis=1, out=out[outer_rows, outer_columns])
        return out


def chunk_spans(start: int, stop: int, side: int = CHUNK_SIDE) -> Iterator[tuple[int, slice, slice]]:
    """Yield the chunks from `start` to `stop` on one axis: number, slice in the chunk, slice in the result."""
    for number in range(start // side, (stop - 1) // side + 1) if start < stop else ():
        edge = number * side
        first, last = max(edge, start), min(edge + side, stop)
        yield number, slice(first - edge, last - edge), slice(first - start, last - start)
