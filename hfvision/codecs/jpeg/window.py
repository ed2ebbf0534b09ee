"""The kernel that decodes one window: Huffman lanes into planes of Y, Cb and Cr, and those into RGB.

In a Huffman stream each symbol waits for the one before. A seek table makes each row a stream of its own, so the
processor can overlap three of them, in a loop with hardly a branch that depends on the data. Each of those lanes
decodes a group of eight MCUs, has it transformed, and goes on with the next.

The data and the entries may be anything. Each symbol advances a lane by a coefficient or more and by 27 bits at most,
so a group ends whatever the bits are, and the buffers have room for the furthest that it can get.
"""

from typing import NamedTuple

import numpy as np

from hfvision.codecs.jpeg import idct
from hfvision.codecs.jpeg.huffman import LOOKUP_BYTES, MOST_BLOCK_BYTES, find_entry, peek, read_symbol, unstuff
from hfvision.codecs.jpeg.idct import BATCH_BYTES, inverse_dct_1, inverse_dct_2, inverse_dct_4, inverse_dct_8
from hfvision.codecs.jpeg.seek_table import ENTRY_BYTES, HEAD_BYTES, Scan, component_of, read_scan, read_tables
from hfvision.numba_tools import (
    Scalar,
    Vector,
    address_of,
    inlined,
    interleave,
    load8,
    load16,
    load32,
    never_inline,
    package_kernel,
    pasted,
    rarely,
    stack_array,
    store8,
    store16,
    store32,
    store64,
    vector_function,
)
from hfvision.window import Window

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

PIXELS = 32
"""How many pixels are converted at once. A row of a plane has twice as many bytes to spare."""

DONE, NEEDS_ROOM, REFUSED = range(3)
BUFFERS = 7
_MARGIN = 2 * PIXELS  # after each row of a plane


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


class Chroma(NamedTuple):
    """How the chroma planes cover the luma plane.

    Attributes:
        across, down: 1 or 2 pixels for a sample. `across` is 0 for a grey image.
        reach: 1 if a sample is blended with its neighbours, and 0 if it is repeated.
        height, width: The samples that lie within the image. Those at the edge are their own neighbours.
    """

    across: int
    down: int
    reach: int
    height: int
    width: int


def _load_samples(address: Scalar, count: int) -> Vector:
    return address.load(8, count).resize(16, is_signed=False)


def _scaled(samples: Vector, factor: int) -> Vector:
    """Multiply by `factor` / 65536 and round, in steps that fit 16 bits."""
    return ((((samples + samples).resize(32) * factor) >> 16).resize(16) + 1) >> 1


@vector_function
def _convert(luma: Scalar, blue: Scalar, red: Scalar, out: Scalar) -> None:
    """Apply the weights of JFIF, in 65536ths. Whole multiples are added apart, so that the rest fits 16 bits."""
    y, cb, cr = _load_samples(luma, PIXELS), _load_samples(blue, PIXELS) - 128, _load_samples(red, PIXELS) - 128
    green = ((cb.resize(32) * -22554 + cr.resize(32) * 18734 + 32768) >> 16).resize(16) - cr
    differences = cr + _scaled(cr, 26345), green, cb + cb + _scaled(cb, -14942)
    out.store(interleave(*((y + difference).clamp(0, 255).resize(8) for difference in differences)))


@vector_function
def _upsample(near: Scalar, far: Scalar, reach: Scalar, left_bias: Scalar, right_bias: Scalar, out: Scalar) -> None:
    """Make two pixels of each sample. The nearer row and column each count three times as much as the farther."""
    count = PIXELS // 2
    left, middle, right = (
        _load_samples(near + reach * side, count) * 3 + _load_samples(far + reach * side, count) for side in (-1, 0, 1)
    )
    even = (middle * 3 + left + left_bias.repeat(16, count)) >> 4
    odd = (middle * 3 + right + right_bias.repeat(16, count)) >> 4
    out.store(even | (odd << 8))


@pasted
def planes_to_rgb(planes: Planes, chroma: Chroma, window: Window, lines: int, out: int, stride: int) -> None:
    """Convert a window of the planes into RGB rows at `out`. `lines` has 3 * (width + 3 * PIXELS) bytes of scratch."""
    blue_line, length = lines, window.width + 3 * PIXELS
    red_line, last_pixels = blue_line + length, blue_line + 2 * length
    left_bias, right_bias = (8, 7) if chroma.down == 2 else (4, 8)
    for address in range(blue_line, last_pixels):
        store8(address, 128)  # which a grey image keeps
    for row in range(chroma.height if chroma.across == 2 else 0):
        for plane in (planes.blue, planes.red):
            first = plane + row * planes.chroma_stride
            store8(first - 1, load8(first))
            store8(first + chroma.width, load8(first + chroma.width - 1))
    for y in range(window.top, window.top + window.height):
        luma, blue, red = planes.luma + y * planes.luma_stride + window.left, blue_line, red_line
        if chroma.across == 1:
            offset = y * planes.chroma_stride + window.left
            blue, red = planes.blue + offset, planes.red + offset
        elif chroma.across == 2:
            row = y // chroma.down
            other = min(max(row + (y % 2 * 2 - 1) * (chroma.down - 1), 0), chroma.height - 1)
            for plane, line in ((planes.blue, blue_line), (planes.red, red_line)):
                near = plane + row * planes.chroma_stride + window.left // 2
                far = near + (other - row) * planes.chroma_stride
                for x in range(0, window.width + 1, PIXELS):
                    _upsample(near + x // 2, far + x // 2, chroma.reach, left_bias, right_bias, line + x)
            blue, red = blue_line + window.left % 2, red_line + window.left % 2
        for start in range(0, window.width, PIXELS):
            x = max(min(start, window.width - PIXELS), 0)  # the last ones overlap those before
            _convert(luma + x, blue + x, red + x, out + 3 * x if window.width >= PIXELS else last_pixels)
        for byte in range(3 * window.width if window.width < PIXELS else 0):
            store8(out + byte, load8(last_pixels + byte))
        out += stride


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
