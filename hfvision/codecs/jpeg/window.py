"""The kernel that decodes one window: it finds the MCUs, sizes the buffers, and runs the lanes and the colours."""

import numpy as np

from hfvision.codecs.jpeg import idct
from hfvision.codecs.jpeg.color import PIXELS, Chroma, planes_to_rgb
from hfvision.codecs.jpeg.huffman import LOOKUP_BYTES, MOST_BLOCK_BYTES
from hfvision.codecs.jpeg.lanes import (
    COEFFICIENT_BYTES,
    GROUP,
    LANES,
    LAYOUT_BYTES,
    SPARE_BIT_BYTES,
    Memory,
    Planes,
    Region,
    decode_planes,
    lay_out_group,
)
from hfvision.codecs.jpeg.table import HEAD_BYTES, Scan, read_scan, read_tables
from hfvision.compiling import inlined, package_kernel
from hfvision.vectors import address_of, stack_array, store16
from hfvision.window import Window

DONE, NEEDS_ROOM, REFUSED = range(3)
BUFFERS = 7
_MARGIN = 2 * PIXELS  # after each row of a plane


@package_kernel
def decode_window(
    data: np.ndarray,
    table: np.ndarray,
    place: tuple[int, int, int, int, int],
    first_row: np.ndarray,
    stride: int,
    buffers: tuple[np.ndarray, ...],
    needed: np.ndarray,
) -> int:
    """Write RGB rows from `first_row` on. `place` is the window's top, left, height and width, and the reduction.

    Returns DONE; REFUSED if the table fits neither the file nor the window; or NEEDS_ROOM if one of the BUFFERS has
    fewer bytes than `needed` then says.
    """
    if len(table) < HEAD_BYTES:
        return REFUSED
    scan, is_sound = read_scan(table)
    window, reduced_by = Window(place[0], place[1], place[2], place[3]), place[4]
    if not is_sound or not fits(scan, window, reduced_by):
        return REFUSED
    region, inside, chroma, sides = locate(scan, window, reduced_by)

    rows, columns = region.bottom - region.top, region.right - region.left
    padded_columns = columns + -columns % GROUP
    luma_stride, chroma_stride = padded_columns * scan.across * sides[0] + _MARGIN, padded_columns * sides[1] + _MARGIN
    luma_bytes, chroma_bytes = rows * scan.down * sides[0] * luma_stride, rows * sides[1] * chroma_stride
    mcu_bytes = 2 * scan.mcu_blocks * MOST_BLOCK_BYTES + 4  # if every byte is stuffed, and a restart marker follows
    room_bytes = min((columns + 2 * scan.spacing) * mcu_bytes, len(data))
    sizes = (
        LOOKUP_BYTES,
        2 * 3 * 64,
        LAYOUT_BYTES,
        COEFFICIENT_BYTES,
        LANES * (room_bytes + SPARE_BIT_BYTES),
        luma_bytes + (scan.components - 1) * chroma_bytes,
        3 * (window.width + 3 * PIXELS),
    )
    is_enough = True
    for number in range(BUFFERS):
        needed[number] = sizes[number]
        is_enough &= sizes[number] <= len(buffers[number])
    if not is_enough:
        return NEEDS_ROOM

    lookup, steps, layout, groups, rooms, samples, lines = buffers
    memory = Memory(
        address_of(lookup), address_of(steps), address_of(layout), address_of(groups), address_of(rooms), room_bytes
    )
    selectors, zigzag_steps = stack_array(3, 2), stack_array(3, 64)
    if not read_tables(data, table, memory.lookup, selectors, zigzag_steps):
        return REFUSED
    for component in range(3):
        for number in range(64):
            store16(memory.steps + 128 * component + 2 * idct.PLACES[number], zigzag_steps[component, number])
    lay_out_group(scan, selectors, memory.layout)
    blue = address_of(samples) + luma_bytes
    planes = Planes(address_of(samples), blue, blue + chroma_bytes, luma_stride, chroma_stride, sides[0], sides[1])
    decode_planes(data, table, scan, region, planes, memory)
    planes_to_rgb(planes, chroma, inside, address_of(lines), address_of(first_row), stride)
    return DONE


@inlined
def fits(scan: Scan, window: Window, reduced_by: int) -> bool:
    """Tell whether a window ends within the reduced image."""
    height, width = -(-scan.height // reduced_by), -(-scan.width // reduced_by)
    return window.top + window.height <= height and window.left + window.width <= width


@inlined
def locate(scan: Scan, window: Window, reduced_by: int) -> tuple[Region, Window, Chroma, tuple[int, int]]:
    """Find a window's MCUs, its place in them, how chroma covers them, and the sides of a luma and a chroma block."""
    side = 8 // reduced_by
    # libjpeg reduces 4:2:0 chroma by half as much, so that it need not be upsampled.
    chroma_side = 2 * side if scan.down == 2 and side < 8 else side
    mcu_height, mcu_width = side * scan.down, side * scan.across
    down, across = mcu_height // chroma_side, mcu_width // chroma_side
    region = Region(  # upsampling looks one pixel further
        max(window.top - down + 1, 0) // mcu_height,
        max(window.left - across + 1, 0) // mcu_width,
        min(-(-(window.top + window.height + down - 1) // mcu_height), scan.rows),
        min(-(-(window.left + window.width + across - 1) // mcu_width), scan.columns),
    )
    chroma = Chroma(
        across if scan.components == 3 else 0,
        down,
        min(side - 1, 1),
        min(-(-scan.height // (reduced_by * down)), region.bottom * chroma_side) - region.top * chroma_side,
        min(-(-scan.width // (reduced_by * across)), region.right * chroma_side) - region.left * chroma_side,
    )
    top, left = window.top - region.top * mcu_height, window.left - region.left * mcu_width
    return region, Window(top, left, window.height, window.width), chroma, (side, chroma_side)
