"""Packs what a GPU needs to decode one window of a JPEG. `render/gpu/jpeg.cu` reads it.

The entries of the seek table cut each row of MCUs into segments, and each becomes the work of one thread. A packed
window is a HEAD, a SEGMENT for each of those, the Huffman look-up, and the segments' data without stuffed bytes and
restart markers.
"""

import numpy as np

from hfvision.codecs.jpeg.huffman import LOOKUP_BYTES, unstuff
from hfvision.codecs.jpeg.table import ENTRY_BYTES, HEAD_BYTES, read_scan, read_tables
from hfvision.codecs.jpeg.window import fits, locate
from hfvision.compiling import package_kernel
from hfvision.vectors import address_of, load16, load32, stack_array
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
