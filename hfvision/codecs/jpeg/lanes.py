"""Decodes rows of MCUs into planes of Y, Cb and Cr, three rows side by side.

In a Huffman stream each symbol waits for the one before. A seek table makes each row a stream of its own, so the
processor can overlap three of them, in a loop with hardly a branch that depends on the data. Each of those lanes
decodes a group of eight MCUs, has it transformed, and goes on with the next.

The data and the entries may be anything. Each symbol advances a lane by a coefficient or more and by 27 bits at most,
so a group ends whatever the bits are, and the buffers have room for the furthest that it can get.
"""

from typing import NamedTuple

import numpy as np

from hfvision.codecs.jpeg import idct
from hfvision.codecs.jpeg.huffman import MOST_BLOCK_BYTES, find_entry, peek, read_symbol, unstuff
from hfvision.codecs.jpeg.idct import BATCH_BYTES, inverse_dct_1, inverse_dct_2, inverse_dct_4, inverse_dct_8
from hfvision.codecs.jpeg.table import ENTRY_BYTES, HEAD_BYTES, Scan, component_of
from hfvision.compiling import inlined, pasted
from hfvision.vectors import address_of, load16, load32, never_inline, rarely, stack_array, store16, store32, store64

LANES = 3
GROUP = idct.BLOCKS
_MOST_MCU_BLOCKS = 6
_GROUP_BYTES = _MOST_MCU_BLOCKS * BATCH_BYTES
COEFFICIENT_BYTES = LANES * _GROUP_BYTES
LAYOUT_BYTES = 4 * 64 * (GROUP * _MOST_MCU_BLOCKS + 2)
SPARE_BIT_BYTES = GROUP * _MOST_MCU_BLOCKS * MOST_BLOCK_BYTES + 16
"""How far a lane may read beyond the data of its row."""

# The state of a lane. It decodes up to the coefficient END, where it has reached the MCU at NEXT_COLUMN.
_POSITION, _COEFFICIENT, _END, _ROW, _COLUMN, _NEXT_COLUMN, _LAST_POSITION, _DC = range(8)
_FIELDS = _DC + 3
_IDLE = -1


class Region(NamedTuple):
    """The MCUs to decode."""

    top: int
    left: int
    bottom: int
    right: int


class Planes(NamedTuple):
    """The addresses of a region's samples, the bytes of their rows, and the side that a block has in them."""

    luma: int
    blue: int
    red: int
    luma_stride: int
    chroma_stride: int
    luma_side: int
    chroma_side: int


class Memory(NamedTuple):
    """The addresses of a decode. Each lane has `room_bytes` of `rooms` for its row, and SPARE_BIT_BYTES after them."""

    lookup: int
    steps: int
    layout: int
    groups: int
    rooms: int
    room_bytes: int


@inlined
def lay_out_group(scan: Scan, selectors: np.ndarray, layout: int) -> None:
    """Write two uint16 for each coefficient of a group: its offset there, and the table of the symbol after it.

    Coefficients count from 64, in the order of the file. Those of one block beyond the group repeat its first.
    """
    for number in range(GROUP * scan.mcu_blocks + 1):
        mcu, block = number // scan.mcu_blocks % GROUP, number % scan.mcu_blocks
        component, slot = component_of(scan, block), block * GROUP + mcu
        if component == 0:
            slot = (block // scan.across * GROUP + mcu) * scan.across + block % scan.across
        start, first = layout + 4 * 64 * (number + 1), slot // GROUP * BATCH_BYTES + 4 * (slot % GROUP)
        store16(start - 2, selectors[component, 0])
        fields = first | (selectors[component, 1] << 16)
        for coefficient in range(64):
            store32(start + 4 * coefficient, fields + idct.BYTE_OFFSETS[coefficient])


@pasted
def decode_planes(
    data: np.ndarray, table: np.ndarray, scan: Scan, region: Region, planes: Planes, memory: Memory
) -> None:
    lanes, next_row, busy = stack_array(LANES, _FIELDS), region.top, LANES
    _clear(memory.groups, COEFFICIENT_BYTES)
    for number in range(LANES):
        lanes[number, _ROW] = lanes[number, _COEFFICIENT] = lanes[number, _END] = _IDLE
    while busy:
        busy = 0
        for number in range(LANES):
            lane, group = lanes[number], memory.groups + number * _GROUP_BYTES
            if lane[_COEFFICIENT] >= lane[_END]:
                if lane[_ROW] != _IDLE:
                    _end_stretch(lane, scan, region, group, memory.layout)
                    if (lane[_COLUMN] - region.left) % GROUP == 0 or lane[_COLUMN] == region.right:
                        _end_group(lane, scan, region, planes, group, memory.steps)
                room = memory.rooms + number * (memory.room_bytes + SPARE_BIT_BYTES)
                if lane[_ROW] == _IDLE or lane[_COLUMN] == region.right:
                    lane[_ROW] = next_row if next_row < region.bottom else _IDLE
                    next_row += 1
                    if lane[_ROW] != _IDLE:
                        _begin_row(lane, data, table, scan, region, room, memory.room_bytes)
                _begin_stretch(lane, scan, region, room)
            busy += lane[_ROW] != _IDLE
        if busy:
            _decode_symbols(lanes, memory.lookup, memory.layout, memory.groups)


@inlined
def _decode_symbols(lanes: np.ndarray, lookup: int, layout: int, groups: int) -> None:
    """Decode in all lanes until one of them reaches its end."""
    never_inline()  # within the whole kernel it takes up to twice as long
    p0, p1, p2 = lanes[0, _POSITION], lanes[1, _POSITION], lanes[2, _POSITION]
    c0, c1, c2 = lanes[0, _COEFFICIENT], lanes[1, _COEFFICIENT], lanes[2, _COEFFICIENT]
    end0, end1, end2 = lanes[0, _END], lanes[1, _END], lanes[2, _END]
    while c0 < end0 and c1 < end1 and c2 < end2:
        p0, c0 = _decode_two(p0, c0, end0, lookup, layout, groups)
        p1, c1 = _decode_two(p1, c1, end1, lookup, layout, groups + _GROUP_BYTES)
        p2, c2 = _decode_two(p2, c2, end2, lookup, layout, groups + 2 * _GROUP_BYTES)
    lanes[0, _POSITION], lanes[1, _POSITION], lanes[2, _POSITION] = p0, p1, p2
    lanes[0, _COEFFICIENT], lanes[1, _COEFFICIENT], lanes[2, _COEFFICIENT] = c0, c1, c2


@inlined
def _decode_two(position: int, coefficient: int, end: int, lookup: int, layout: int, group: int) -> tuple[int, int]:
    """Decode the two symbols that one word is sure to hold, or one if that is the last."""
    word = peek(position)
    for _ in range(2):
        entry = find_entry(lookup, load16(layout + 4 * coefficient + 2), word)
        bits, word, coefficient, value = read_symbol(entry, word, coefficient)
        store16(group + load16(layout + 4 * coefficient), value)
        position += bits
        if rarely(coefficient >= end):
            break
    return position, coefficient


@inlined
def _begin_row(
    lane: np.ndarray, data: np.ndarray, table: np.ndarray, scan: Scan, region: Region, room: int, room_bytes: int
) -> None:
    """Copy the data between two entries of the lane's row into its room, without stuffed bytes and restart markers."""
    entries = address_of(table) + HEAD_BYTES + ENTRY_BYTES * lane[_ROW] * -(-scan.columns // scan.spacing)
    first = entries + ENTRY_BYTES * (region.left // scan.spacing)
    last = entries + ENTRY_BYTES * -(-region.right // scan.spacing)
    source, out = address_of(data) + (load32(first) >> 3), room
    stop = min(address_of(data) + min((load32(last) >> 3) + 2, len(data)), source + room_bytes)
    while source < stop:
        source, out = unstuff(source, stop, out)
        source += 2
    lane[_POSITION], lane[_LAST_POSITION] = 8 * room + (load32(first) & 7), 8 * out
    lane[_COLUMN] = region.left - region.left % scan.spacing
    for component in range(3):
        lane[_DC + component] = load16(first + 4 + 2 * component)


@inlined
def _begin_stretch(lane: np.ndarray, scan: Scan, region: Region, room: int) -> None:
    """Set a lane to decode up to the end of its group, the region or its restart interval. An idle one only spins."""
    first, count = 0, GROUP
    if lane[_ROW] == _IDLE:
        lane[_POSITION] = 8 * room
    else:
        column = lane[_COLUMN]
        to_restart = scan.restart_interval - (lane[_ROW] * scan.columns + column) % scan.restart_interval
        first = (column - region.left) % GROUP
        count = min(GROUP - first, region.right - column, to_restart)
        lane[_POSITION], lane[_NEXT_COLUMN] = min(lane[_POSITION], lane[_LAST_POSITION]), column + count
    lane[_COEFFICIENT], lane[_END] = 64 * first * scan.mcu_blocks + 63, 64 * (first + count) * scan.mcu_blocks + 63


@inlined
def _end_stretch(lane: np.ndarray, scan: Scan, region: Region, group: int, layout: int) -> None:
    """Turn the DC differences of the decoded MCUs into values, and pass over a restart marker."""
    first = (lane[_COLUMN] - region.left) % GROUP
    for mcu in range(first, first + lane[_NEXT_COLUMN] - lane[_COLUMN]):
        for block in range(scan.mcu_blocks):
            address = group + load16(layout + 4 * 64 * (1 + mcu * scan.mcu_blocks + block))
            component = np.uint64(_DC + component_of(scan, block))
            lane[component] += load16(address)
            store16(address, lane[component])
    lane[_COLUMN] = lane[_NEXT_COLUMN]
    if (lane[_ROW] * scan.columns + lane[_COLUMN]) % scan.restart_interval == 0:
        lane[_POSITION] = (lane[_POSITION] + 7) & ~7
        lane[_DC] = lane[_DC + 1] = lane[_DC + 2] = 0


@pasted
def _end_group(lane: np.ndarray, scan: Scan, region: Region, planes: Planes, group: int, steps: int) -> None:
    """Transform a group into the planes, unless it lies left of the region, and clear it."""
    row, number = lane[_ROW] - region.top, (lane[_COLUMN] - 1 - region.left) // GROUP
    for batch in range(scan.mcu_blocks if number >= 0 else 0):
        component = component_of(scan, batch)
        if component == 0:
            plane, stride, side = planes.luma, planes.luma_stride, planes.luma_side
            y, x = row * scan.down + batch // scan.across, number * scan.across + batch % scan.across
            if x * GROUP >= (region.right - region.left) * scan.across:
                continue
        else:
            plane = planes.blue if component == 1 else planes.red
            stride, side, y, x = planes.chroma_stride, planes.chroma_side, row, number
        source, table = group + batch * BATCH_BYTES, steps + 128 * component
        out = plane + side * (y * stride + x * GROUP)
        if side == 8:
            inverse_dct_8(source, table, out, stride)
        elif side == 4:
            inverse_dct_4(source, table, out, stride)
        elif side == 2:
            inverse_dct_2(source, table, out, stride)
        else:
            inverse_dct_1(source, table, out)
    _clear(group, scan.mcu_blocks * BATCH_BYTES)


@inlined
def _clear(start: int, nbytes: int) -> None:
    for word in range(nbytes // 8):
        store64(start + 8 * word, 0)
