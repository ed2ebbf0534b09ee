"""Decodes a window of a JPEG, or packs it for a GPU, with arguments and buffers that the kernels can trust.

The entries of the seek table cut each row of MCUs into segments, and each becomes the work of one thread. A packed
window is a HEAD, a SEGMENT for each of those, the Huffman look-up, and the segments' data without stuffed bytes and
restart markers.
"""

import struct
import threading
from typing import NamedTuple

import numpy as np

from hfvision.codecs.jpeg.huffman import LOOKUP_BYTES, MOST_BLOCK_BYTES, unstuff
from hfvision.codecs.jpeg.seek_table import (
    ENTRY_BYTES,
    HEAD_BYTES,
    UNUSUAL,
    empty_table,
    read_scan,
    read_tables,
    walk_scan,
)
from hfvision.codecs.jpeg.segments import Baseline
from hfvision.codecs.jpeg.window import BUFFERS, DONE, NEEDS_ROOM, decode_window, fits, locate
from hfvision.numba_tools import address_of, load16, load32, package_kernel, stack_array
from hfvision.window import Window

HEAD = np.dtype(
    [
        *((name, "i8") for name in ("segments", "lookup", "bits", "last_word", "plane_bytes")),
        *((name, "i4") for name in ("components", "across", "down", "restart_interval", "scan_columns")),
        *((name, "i4") for name in ("first_row", "first_column", "rows", "columns", "luma_side", "chroma_side")),
        *((name, "i4") for name in ("chroma_across", "chroma_down", "chroma_reach", "chroma_height", "chroma_width")),
        *((name, "i4") for name in ("window_top", "window_left")),
        ("selectors", "i4", 6),
        ("steps", "u2", 3 * 64),
    ],
    align=True,
)
"""`lookup` and `bits` are offsets in the packed window. The other fields are those of `Scan`, `Region` and `Chroma`."""
SEGMENT = np.dtype([("position", "u4"), ("row", "u2"), ("column", "u2"), ("mcus", "u2"), ("dc", "i2", 3)], align=True)
"""`position` counts bits from the head's `bits`."""

_HEAD_BYTES, _SEGMENT_BYTES = HEAD.itemsize, SEGMENT.itemsize
_SPARE_BYTES = 2  # after a segment, for its last byte and for one that may be stuffed after that

_MOST_FILE_BYTES = 2**29  # an entry counts bits in 32 of its own
_BAND_PIXELS = 2**21  # a larger window is decoded in bands, so that its planes stay small
_LEAST_BAND_ROWS = 256


def most_packed_bytes(data: np.ndarray, table: np.ndarray) -> int:
    """Return the room that any window of a file needs."""
    entries = len(table) // ENTRY_BYTES
    return _HEAD_BYTES + (_SEGMENT_BYTES + _SPARE_BYTES) * entries + LOOKUP_BYTES + len(data) + 8


@package_kernel
def pack_window(
    data: np.ndarray, table: np.ndarray, place: tuple[int, int, int, int, int], heads: np.ndarray, segments: np.ndarray
) -> int:
    """Pack a window, and return its bytes, or 0 if the table fits neither the file nor the window.

    `place` is as for `decode_window`. `heads` and `segments` show the start of a buffer of `most_packed_bytes`.
    """
    if len(table) < HEAD_BYTES:
        return 0
    scan, is_sound = read_scan(table)
    window, reduced_by = Window(place[0], place[1], place[2], place[3]), place[4]
    if not is_sound or not fits(scan, window, reduced_by):
        return 0
    region, inside, chroma, sides = locate(scan, window, reduced_by)
    first_entry, last_entry = region.left // scan.spacing, -(-region.right // scan.spacing)

    head = heads[0]
    head.segments = (region.bottom - region.top) * (last_entry - first_entry)
    head.components, head.across, head.down = scan.components, scan.across, scan.down
    head.restart_interval, head.scan_columns = scan.restart_interval, scan.columns
    head.first_row, head.rows = region.top, region.bottom - region.top
    head.first_column, head.columns = region.left, region.right - region.left
    head.luma_side, head.chroma_side = sides
    head.chroma_across, head.chroma_down, head.chroma_reach = chroma.across, chroma.down, chroma.reach
    head.chroma_height, head.chroma_width = chroma.height, chroma.width
    head.window_top, head.window_left = inside.top, inside.left
    mcu_samples = scan.across * scan.down * sides[0] * sides[0] + (scan.components - 1) * sides[1] * sides[1]
    head.plane_bytes = head.rows * head.columns * mcu_samples

    head.lookup = _HEAD_BYTES + _SEGMENT_BYTES * head.segments
    selectors, steps = stack_array(3, 2), stack_array(3, 64)
    lookup_entries = read_tables(data, table, address_of(heads) + head.lookup, selectors, steps)
    if not lookup_entries:
        return 0
    for component in range(3):
        head.selectors[2 * component] = selectors[component, 0]
        head.selectors[2 * component + 1] = selectors[component, 1]
        for number in range(64):
            head.steps[64 * component + number] = steps[component, number]

    head.bits = head.lookup + 4 * lookup_entries
    bits = out = address_of(heads) + head.bits
    count, reached = 0, 0
    for row in range(region.top, region.bottom):
        for number in range(first_entry, last_entry):
            entry = address_of(table) + HEAD_BYTES + ENTRY_BYTES * (row * -(-scan.columns // scan.spacing) + number)
            start, stop = load32(entry), load32(entry + ENTRY_BYTES)
            if start < reached or stop < start:  # segments that overlap would need more room than the file has
                return 0
            segment, column = segments[count], number * scan.spacing
            segment.position = 8 * (out - bits) + (start & 7)
            segment.row, segment.column, segment.mcus = row, column, min(scan.spacing, region.right - column)
            for component in range(3):
                segment.dc[component] = load16(entry + 4 + 2 * component)
            source, end = address_of(data) + (start >> 3), address_of(data) + min((stop >> 3) + _SPARE_BYTES, len(data))
            while source < end:
                source, out = unstuff(source, end, out)
                source += 2
            count, reached = count + 1, stop
    head.last_word = (out - bits) // 4
    return head.bits + 4 * (head.last_word + 1)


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
    """Return a read-only view, since Numba would compile a kernel again for an array that can be written."""
    return np.frombuffer(array.data.toreadonly(), np.uint8) if array.flags.writeable else array
