"""Walks through a whole scan once, to note where decoding can begin and to prove that no MCU is missing."""

import numpy as np

from hfvision.codecs.jpeg.huffman import NO_CODE, find_entry, peek, read_symbol, unstuff
from hfvision.codecs.jpeg.table import ENTRY_BYTES, HEAD_BYTES, component_of, read_scan, read_tables
from hfvision.compiling import inlined, package_kernel
from hfvision.vectors import address_of, load8, stack_array, store16, store32

WHOLE, CUT_OFF, UNUSUAL = range(3)

# The sum of a block's squared coefficients equals that of its pixels, which is at most 1024 squared. Up to this, no
# step of the inverse DCT overflows the 16 bits in which libjpeg-turbo holds it.
_MOST_ENERGY = 2000**2
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9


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
