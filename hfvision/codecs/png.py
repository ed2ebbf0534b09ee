"""PNG files: their chunks, and decoding the usual kinds with libdeflate, in a third of the time that zlib takes."""

import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np

PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
PNG_BITS = 24  # offsets in the file
PNG_COLOR_TYPE = 25
_HEADER = struct.Struct(">12x4sIIBBxxB")
_CHUNK = struct.Struct(">I4s")
_CHANNELS = {0: 1, 2: 3}
_SUB_FILTER = 1
_MOST_BYTES = 2**26  # the fast path holds up to four copies of the pixels, so it is for small images


def png_chunks(data: bytes | memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each chunk with where it starts and ends, its length and its checksum included."""
    start = len(PNG_MAGIC)
    while start + _CHUNK.size <= len(data):
        length, name = _CHUNK.unpack_from(data, start)
        yield name, start, start + length + 12
        start += length + 12


def decode_png(data: np.ndarray, rows: int) -> np.ndarray | None:
    """Decode the first `rows` rows of an 8-bit grey or RGB file. Return None for any other, huge or damaged one."""
    view = data.data
    try:
        name, width, height, bits, kind, interlaced = _HEADER.unpack_from(view)
        if name != b"IHDR" or bits != 8 or kind not in _CHANNELS or interlaced or rows > height:
            return None
        line_bytes = 1 + width * _CHANNELS[kind]
        if height * line_bytes > _MOST_BYTES:
            return None
        filtered = imagecodecs.deflate_decode(_pixel_data(view), out=np.empty(height * line_bytes, np.uint8).data)
        lines = np.frombuffer(filtered, np.uint8).reshape(height, line_bytes)[:rows]
        if lines[:, 0].tobytes().count(_SUB_FILTER) == rows:  # as OpenCV writes them
            return imagecodecs.delta_decode(lines[:, 1:].reshape(rows, width, -1), axis=1)
        return imagecodecs.png_decode(_uncompressed_file(view, lines)).reshape(rows, width, -1)
    except (struct.error, ValueError, imagecodecs.DeflateError, imagecodecs.PngError):
        return None


def _pixel_data(view: memoryview) -> bytes | memoryview:
    parts = []
    for name, start, end in png_chunks(view):
        if name == b"IDAT":
            parts.append(view[start + 8 : end - 4])
        elif name == b"IEND":
            return parts[0] if len(parts) == 1 else b"".join(parts)
    raise ValueError("The file is cut off.")


def _uncompressed_file(view: memoryview, lines: np.ndarray) -> bytes:
    """Wrap filtered lines as an uncompressed PNG, so that libpng undoes the filters that NumPy cannot."""
    header = b"".join((view[16:20], len(lines).to_bytes(4), view[24:29]))
    chunks = {b"IHDR": header, b"IDAT": imagecodecs.deflate_encode(lines.data, 0), b"IEND": b""}
    parts: list[bytes | memoryview] = [view[:8]]
    for name, body in chunks.items():
        checksum = imagecodecs.deflate_crc32(body, imagecodecs.deflate_crc32(name)) if body else 0xAE426082
        parts += [_CHUNK.pack(len(body), name), body, checksum.to_bytes(4)]
    return b"".join(parts)
