"""Calls the kernels with arguments that they can trust, and with their buffers."""

import struct
import threading
from typing import NamedTuple

import numpy as np

from hfvision.codecs.jpeg.huffman import LOOKUP_BYTES, MOST_BLOCK_BYTES
from hfvision.codecs.jpeg.packing import HEAD, SEGMENT, most_packed_bytes, pack_window
from hfvision.codecs.jpeg.segments import Baseline
from hfvision.codecs.jpeg.table import ENTRY_BYTES, empty_table
from hfvision.codecs.jpeg.walk import UNUSUAL, walk_scan
from hfvision.codecs.jpeg.window import BUFFERS, DONE, NEEDS_ROOM, decode_window
from hfvision.window import Window

_MOST_FILE_BYTES = 2**29  # an entry counts bits in 32 of its own
_BAND_PIXELS = 2**21  # a larger window is decoded in bands, so that its planes stay small
_LEAST_BAND_ROWS = 256


def allocate(nbytes: int) -> np.ndarray:
    return np.empty(nbytes, np.uint8)


class Scratch(threading.local):
    """The buffers of one thread. They only grow."""

    def __init__(self) -> None:
        self.buffers, self.needed = (allocate(0),) * BUFFERS, np.zeros(BUFFERS, np.int64)

    def grow(self) -> None:
        pairs = zip(self.buffers, self.needed.tolist(), strict=True)
        self.buffers = tuple(buffer if len(buffer) >= nbytes else allocate(nbytes) for buffer, nbytes in pairs)


scratch = Scratch()


def walk_file(data: np.ndarray, header: Baseline) -> tuple[int, bytes]:
    """Return the outcome of `walk_scan`, with the seek table, which is of use if that is WHOLE."""
    if len(data) >= _MOST_FILE_BYTES:
        return UNUSUAL, b""
    table, bits = empty_table(header, len(data)), allocate(len(data) - header.start + MOST_BLOCK_BYTES + 16)
    return walk_scan(_read_only(data), header.start, _read_only(table), allocate(LOOKUP_BYTES), bits), table.tobytes()


def image_size(table: np.ndarray) -> tuple[int, ...]:
    """Return the stored (height, width) that a table is for, with which its head begins."""
    return struct.unpack("<2H", table[:4].tobytes().ljust(4))


def decode_into(data: np.ndarray, table: np.ndarray, window: Window, reduced_by: int, out: np.ndarray) -> bool:
    """Fill `out` with a window of the stored image, which is first reduced by 1, 2, 4 or 8.

    `out` is (h, w, 3) uint8 with contiguous rows. Returns False if the table does not fit. With a forged one that
    does, the pixels are wrong, but nothing else is.
    """
    top, left, height, width = window
    fits = (
        out.shape == (height, width, 3) and out.strides[1:] == (3, 1) and out.dtype == np.uint8 and out.flags.writeable
    )
    if not fits or min(top, left, height - 1, width - 1) < 0 or reduced_by not in (1, 2, 4, 8):
        raise ValueError(f"{window}, reduced by {reduced_by}, cannot be decoded into {out.dtype} {out.shape}.")
    band = max(_BAND_PIXELS // width, _LEAST_BAND_ROWS)
    for row in range(0, height, band):
        place = int(top + row), int(left), int(min(band, height - row)), int(width), reduced_by
        arguments = _read_only(data), _read_only(table), place, out[row], out.strides[0]
        while (outcome := decode_window(*arguments, scratch.buffers, scratch.needed)) == NEEDS_ROOM:
            scratch.grow()
        if outcome != DONE:
            return False
    return True


class PackedWindow(NamedTuple):
    """The bytes that a GPU decodes, with the threads and the bytes of planes that this takes."""

    data: np.ndarray
    segments: int
    plane_bytes: int


def pack(data: np.ndarray, table: np.ndarray, window: Window, reduced_by: int) -> PackedWindow | None:
    """Pack the window that `decode_into` would decode. Returns None if the table does not fit."""
    top, left, height, width = map(int, window)
    if min(top, left, height - 1, width - 1) < 0 or reduced_by not in (1, 2, 4, 8):
        raise ValueError(f"{window}, reduced by {reduced_by}, cannot be decoded.")
    out = allocate(most_packed_bytes(data, table))
    heads, segments = np.ndarray(1, HEAD, out), np.ndarray(len(table) // ENTRY_BYTES, SEGMENT, out, HEAD.itemsize)
    nbytes = pack_window(_read_only(data), _read_only(table), (top, left, height, width, reduced_by), heads, segments)
    return PackedWindow(out[:nbytes], int(heads["segments"][0]), int(heads["plane_bytes"][0])) if nbytes else None


def _read_only(array: np.ndarray) -> np.ndarray:
    """Numba would compile a kernel again for an array that can be written."""
    return np.frombuffer(array.data.toreadonly(), np.uint8) if array.flags.writeable else array
