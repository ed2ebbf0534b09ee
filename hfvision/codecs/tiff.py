"""The tiled codec: lossless TIFF in zstd-compressed chunks, of which a window decodes only those that it touches."""

import io
import math
import struct
from collections.abc import Iterator
from typing import Self

import imagecodecs
import numpy as np
import zstandard

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.timing import timed
from hfvision.window import Window

CHUNK_SIDE = 128
_MAGIC = b"II*\0"
_ZSTD, _HORIZONTAL_DIFFERENCES = 50000, 2
# Short matches save next to nothing in a photograph's differences, and take nearly half of the time to decode them.
_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, chain_log=6, search_log=1, window_log=17
)
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _SAMPLES, _PREDICTOR = 256, 257, 258, 259, 277, 317
_CHUNK_WIDTH, _CHUNK_HEIGHT, _OFFSETS, _LENGTHS = 322, 323, 324, 325
# A private tag with the low half of each chunk's XXH3, since checking the whole file would touch all of it.
_CHECKSUMS = 65117
_TAG_TYPES = {3: "<u2", 4: "<u4"}


def encode_tiled(pixels: np.ndarray) -> bytes:
    """Of (H, W, 3) uint8 RGB, or (H, W, 1) uint8 or uint16."""
    import tifffile

    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    chunks, compressor = [], zstandard.ZstdCompressor(compression_params=_ZSTD_PARAMETERS)
    for top in range(0, pixels.shape[0], CHUNK_SIDE):
        for left in range(0, pixels.shape[1], CHUNK_SIDE):
            part, chunk = pixels[top : top + CHUNK_SIDE, left : left + CHUNK_SIDE], _empty_chunk(pixels)
            chunk[: part.shape[0], : part.shape[1]] = part
            chunk[:, 1:] = np.diff(chunk, axis=1)
            chunks.append(compressor.compress(chunk.tobytes()))
    file, checksums = io.BytesIO(), [checksum(chunk) & 0xFFFFFFFF for chunk in chunks]
    tifffile.imwrite(
        file,
        iter(chunks),
        shape=pixels.shape,
        dtype=pixels.dtype,
        byteorder="<",
        bigtiff=False,
        photometric="rgb" if pixels.ndim == 3 else "minisblack",
        tile=(CHUNK_SIDE, CHUNK_SIDE),
        compression=_ZSTD,
        predictor=_HORIZONTAL_DIFFERENCES,
        metadata=None,
        software=False,
        extratags=[(_CHECKSUMS, "I", len(checksums), checksums, True)],
    )
    return file.getvalue()


def _empty_chunk(like: np.ndarray) -> np.ndarray:
    return np.zeros((CHUNK_SIDE, CHUNK_SIDE, *like.shape[2:]), like.dtype)


class TiledTiff:
    """Reads windows of a file from `encode_tiled`. Opening one with tifffile would cost more than decoding a crop."""

    def __init__(self, file: Encoded, tags: dict[int, np.ndarray]) -> None:
        self._file, self._across = file, -(-file.size[1] // CHUNK_SIDE)
        self._places = np.column_stack((tags[_OFFSETS], tags[_LENGTHS], tags[_CHECKSUMS]))
        self._dtype, self._channels = np.dtype(f"u{tags[_BITS].item(0) // 8}"), tags[_SAMPLES].item(0)

    @classmethod
    def open(cls, file: Encoded) -> Self | None:
        """None for any other file."""
        data = file.data
        if data[:4].tobytes() != _MAGIC:
            return None
        try:
            tags = _read_tags(data)
            layout = [
                tags[tag].item(0) for tag in (_HEIGHT, _WIDTH, _CHUNK_HEIGHT, _CHUNK_WIDTH, _COMPRESSION, _PREDICTOR)
            ]
            count = -(-file.size[0] // CHUNK_SIDE) * -(-file.size[1] // CHUNK_SIDE)
            complete = all(len(tags[tag]) == count for tag in (_OFFSETS, _LENGTHS, _CHECKSUMS))
            ours = layout == [*file.size, CHUNK_SIDE, CHUNK_SIDE, _ZSTD, _HORIZONTAL_DIFFERENCES]
            return cls(file, tags) if ours and complete else None
        except (KeyError, IndexError, TypeError, ValueError, struct.error):
            return None

    @timed("decode")
    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        """(h, w, C), in `out` if that is given."""
        out = np.empty((*window.size, self._channels), self._dtype) if out is None else out
        stored, decompress = self._file.data.data, zstandard.ZstdDecompressor().decompress
        shape, columns = (CHUNK_SIDE, CHUNK_SIDE, self._channels), list(_spans(window.left, window.right))
        nbytes = math.prod(shape) * self._dtype.itemsize
        for row, inner_rows, outer_rows in _spans(window.top, window.bottom):
            for column, inner_columns, outer_columns in columns:
                offset, length, expected = self._places[row * self._across + column].tolist()
                if checksum(data := stored[offset : offset + length]) & 0xFFFFFFFF != expected:
                    stored = self._file.renewed().data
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


def _spans(start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each chunk's number, the part of it that lies from `start` to `stop`, and where it lies there."""
    for number in range(start // CHUNK_SIDE, (stop - 1) // CHUNK_SIDE + 1) if start < stop else ():
        edge = number * CHUNK_SIDE
        first, last = max(edge, start), min(edge + CHUNK_SIDE, stop)
        yield number, slice(first - edge, last - edge), slice(first - start, last - start)


def _read_tags(data: np.ndarray) -> dict[int, np.ndarray]:
    """The tags of the first image that are lists of integers."""
    (start,) = struct.unpack_from("<I", data.data, 4)
    tags = {}
    for entry in range(start + 2, start + 2 + 12 * struct.unpack_from("<H", data.data, start)[0], 12):
        tag, kind, count, offset = struct.unpack_from("<HHII", data.data, entry)
        if kind in _TAG_TYPES:
            inline = count * np.dtype(_TAG_TYPES[kind]).itemsize <= 4
            tags[tag] = np.frombuffer(data.data, _TAG_TYPES[kind], count, entry + 8 if inline else offset)
    return tags
