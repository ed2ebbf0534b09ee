"""The layout of a seek table, and the walk through a scan that fills it and proves that no MCU is missing.

The head repeats what the kernels need of the file's header, so that it need not be parsed for each crop. An entry
follows for every `spacing` MCUs of each row, and one for the end of the scan. An entry is a uint32 position in the
file, in bits, and the int16 DC value of each component there.
"""

import struct
from typing import NamedTuple

import numpy as np

from hfvision.codecs.jpeg.huffman import (
    FIRST_LONG_ENTRY,
    NO_CODE,
    TABLE_ENTRIES,
    add_table,
    find_entry,
    peek,
    read_symbol,
    unstuff,
)
from hfvision.codecs.jpeg.segments import Baseline
from hfvision.numba_tools import (
    address_of,
    inlined,
    load8,
    load16,
    load32,
    package_kernel,
    stack_array,
    store16,
    store32,
)

_HEAD = struct.Struct("<7H9I")
HEAD_BYTES = _HEAD.size
ENTRY_BYTES = 10
_TABLE_OFFSETS = 14  # where they are in the head
_LEAST_SPACING_PIXELS = 32
_SHARE_OF_FILE = 0.048
_FIXED_BYTES = 110  # the head, the last entry, and what a file of tables adds

WHOLE, CUT_OFF, UNUSUAL = range(3)

# The sum of a block's squared coefficients equals that of its pixels, which is at most 1024 squared. Up to this, no
# step of the inverse DCT overflows the 16 bits in which libjpeg-turbo holds it.
_MOST_ENERGY = 2000**2
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9


class Scan(NamedTuple):
    """A `Baseline` for kernels, with the MCUs' `rows` and `columns`. Without markers, `restart_interval` is all."""

    height: int
    width: int
    components: int
    across: int
    down: int
    restart_interval: int
    spacing: int
    rows: int
    columns: int
    mcu_blocks: int


def empty_table(header: Baseline, file_bytes: int) -> np.ndarray:
    """Make a table with its head, and with room for as many entries as the file is worth."""
    rows, columns = -(-header.height // (8 * header.down)), -(-header.width // (8 * header.across))
    per_row = max(int(_SHARE_OF_FILE * file_bytes - _FIXED_BYTES) // (ENTRY_BYTES * rows), 1)
    spacing = max(-(-columns // per_row), _LEAST_SPACING_PIXELS // (8 * header.across))
    offsets = [offset for component in (header.tables * 3)[:3] for offset in component]
    table = np.zeros(HEAD_BYTES + ENTRY_BYTES * (rows * -(-columns // spacing) + 1), np.uint8)
    sampling = len(header.tables), header.across, header.down
    _HEAD.pack_into(table.data, 0, header.height, header.width, *sampling, header.restart_interval, spacing, *offsets)
    return table


@inlined
def read_scan(table: np.ndarray) -> tuple[Scan, bool]:
    """Read the head of a table that has one, and tell whether its fields and its length agree."""
    head = address_of(table)
    height, width, components = load16(head), load16(head + 2), load16(head + 4)
    across, down, spacing = max(load16(head + 6), 1), max(load16(head + 8), 1), max(load16(head + 12), 1)
    rows, columns = -(-height // (8 * down)), -(-width // (8 * across))
    interval, mcu_blocks = load16(head + 10), across * down + components - 1
    is_sound = (components == 3 and down <= across <= 2) or (components == 1 and mcu_blocks == 1)
    is_sound &= len(table) == HEAD_BYTES + ENTRY_BYTES * (rows * -(-columns // spacing) + 1)
    interval = interval if interval else rows * columns
    return Scan(height, width, components, across, down, interval, spacing, rows, columns, mcu_blocks), is_sound


@inlined
def component_of(scan: Scan, block: int) -> int:
    return max(block - scan.across * scan.down + 1, 0)


@inlined
def read_tables(data: np.ndarray, table: np.ndarray, lookup: int, selectors: np.ndarray, steps: np.ndarray) -> int:
    """Read the file's tables from where the head says. Returns the entries of `lookup`, or 0 if a table is wrong.

    The Huffman tables go into `lookup`, and the first entry of each component's DC and AC table into the (3, 2)
    `selectors`. `steps` gets the (3, 64) quantisation steps, in zigzag order.
    """
    free = int(FIRST_LONG_ENTRY)  # or Numba would compile add_table for that constant too
    for component in range(3):
        offsets = address_of(table) + _TABLE_OFFSETS + 12 * component
        if not _read_steps(data, load32(offsets), steps[component]):
            return 0
        for is_ac in range(2):
            offset = load32(offsets + 4 + 4 * is_ac)
            if component and offset == load32(offsets - 8 + 4 * is_ac):  # which saves room in the processor's cache
                selectors[component, is_ac] = selectors[component - 1, is_ac]
                continue
            selectors[component, is_ac] = first = (2 * component + is_ac) * TABLE_ENTRIES
            if offset + 17 > len(data):
                return 0
            free = add_table(address_of(data) + offset, address_of(data) + len(data), is_ac == 1, lookup, first, free)
            if free < 0:
                return 0
    return free


@inlined
def _read_steps(data: np.ndarray, offset: int, steps: np.ndarray) -> bool:
    """Read a quantisation table, whose first byte tells whether a step has two bytes."""
    start = address_of(data) + offset + 1
    is_wide = offset >= len(data) or load8(start - 1) >= 16
    if offset + 1 + (128 if is_wide else 64) > len(data):
        return False
    for number in range(64):
        if is_wide:
            steps[number] = 256 * load8(start + 2 * number) + load8(start + 2 * number + 1)
        else:
            steps[number] = load8(start + number)
    return True


@package_kernel
def walk_scan(data: np.ndarray, scan_start: int, table: np.ndarray, lookup: np.ndarray, bits: np.ndarray) -> int:
    """Fill in the entries of an empty table. Returns WHOLE, CUT_OFF, or UNUSUAL if only libjpeg knows the pixels.

    `lookup` has LOOKUP_BYTES, and `bits` has room for the scan and one more block.
    """
    scan, selectors, steps = read_scan(table)[0], stack_array(3, 2), stack_array(3, 64)
    if not read_tables(data, table, address_of(lookup), selectors, steps):
        return UNUSUAL
    file, start, out = address_of(data), address_of(bits), address_of(table) + HEAD_BYTES
    stop, marker, dc = file + len(data), file + scan_start - 2, stack_array(1, 3)[0]
    position, end, counted, source, energy = 0, 0, 0, 0, 0
    left_in_interval, restarts = 0, -1
    for _row in range(scan.rows):
        left_to_entry = 0
        for _ in range(scan.columns):
            if left_in_interval == 0:
                if restarts >= 0 and _marker_at(marker, stop) != _FIRST_RESTART + restarts % 8:
                    return CUT_OFF if marker + 1 >= stop or _marker_at(marker, stop) == _END_OF_IMAGE else UNUSUAL
                if (position + 7) >> 3 != end:
                    return UNUSUAL
                source, counted, position = marker + 2, start, 8 * start
                marker, end = unstuff(source, stop, start)
                dc[0] = dc[1] = dc[2] = 0
                left_in_interval, restarts = scan.restart_interval, restarts + 1
            if left_to_entry == 0:
                source += _stuffed_length(counted, position >> 3)
                counted, left_to_entry = position >> 3, scan.spacing
                store32(out, 8 * (source - file) + (position & 7))
                for component in range(3):
                    store16(out + 4 + 2 * component, dc[component])
                out += ENTRY_BYTES
            for block in range(scan.mcu_blocks):
                component = component_of(scan, block)
                tables = address_of(lookup), selectors[component, 0], selectors[component, 1]
                position, dc[component], block_energy = _walk_block(position, dc[component], steps[component], tables)
                if block_energy < 0 or position > 8 * end:
                    return CUT_OFF if position + 16 > 8 * end else UNUSUAL
                energy = max(energy, block_energy)
            left_in_interval -= 1
            left_to_entry -= 1
    store32(out, 8 * (marker - file))
    return WHOLE if energy <= _MOST_ENERGY and _marker_at(marker, stop) == _END_OF_IMAGE else UNUSUAL


@inlined
def _walk_block(position: int, dc: int, steps: np.ndarray, tables: tuple[int, int, int]) -> tuple[int, int, int]:
    """Return the position after a block, its DC value and its energy. That is -1 if its bits are no block."""
    lookup, dc_table, ac_table = tables
    word = peek(position)
    entry = find_entry(lookup, dc_table, word)
    if entry == NO_CODE:
        return position, dc, -1
    bits, _, coefficient, difference = read_symbol(entry, word, -1)
    dc = _signed(dc + difference)
    energy = _squared(dc * steps[0])
    while coefficient < 63:
        # The word is read from before the last symbol, so that this need not wait for that symbol's length.
        word = peek(position) << bits
        position += bits
        entry = find_entry(lookup, ac_table, word)
        bits, _, coefficient, value = read_symbol(entry, word, coefficient)
        if coefficient > 63:  # as after NO_CODE
            return position, dc, -1
        energy += _squared(_signed(value) * steps[coefficient & 63])
    return position + bits, dc, energy


@inlined
def _squared(value: int) -> int:
    return value * value


@inlined
def _signed(value: int) -> int:
    """Read the low 16 bits as int16."""
    return (value << 48) >> 48


@inlined
def _stuffed_length(start: int, stop: int) -> int:
    """Count the bytes that a stretch of unstuffed data takes in the file."""
    length = stop - start
    for address in range(start, stop):
        length += load8(address) == 255
    return length


@inlined
def _marker_at(address: int, stop: int) -> int:
    return load8(address + 1) if address + 1 < stop else 0
