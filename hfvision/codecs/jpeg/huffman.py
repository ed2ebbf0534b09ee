"""Reads the entropy-coded data of a scan: removes its stuffed bytes, and looks up its Huffman codes.

A look-up entry describes one symbol, with a byte for each of: the bits of its code and its value together; how many
coefficients it advances; the bits of its value; and 63 if it ends the block. An entry whose first byte is 0 points to
the entries of longer codes instead.
"""

import numpy as np

from hfvision.numba_tools import (
    address_of,
    inlined,
    load8,
    load16,
    load32,
    load64,
    rarely,
    rotate_left,
    store8,
    store32,
    store64,
    swap_bytes,
    trailing_zeros,
)

SHORT_BITS = 10
_LONG_ENTRIES = 1 << (16 - SHORT_BITS)
TABLE_ENTRIES = 1 << SHORT_BITS
_MOST_TABLES = 6
# The 256 codes of a table have at most 129 different first bits if they are long.
LOOKUP_BYTES = 4 * _MOST_TABLES * (TABLE_ENTRIES + 129 * _LONG_ENTRIES)
FIRST_LONG_ENTRY = _MOST_TABLES * TABLE_ENTRIES

_MOST_VALUE_BITS = 11
MOST_BLOCK_BYTES = 64 * (16 + _MOST_VALUE_BITS) // 8
NO_CODE = 1 | (64 << 8)
"""Where the bits are no code. It still takes a bit, and advances beyond the block, so any data leads to an end."""

_EACH_BYTE = 0x0101_0101_0101_0101
_HIGH_BITS = -0x7F7F_7F7F_7F7F_7F80

# The value for `1 << size | bits`. The lower half of each size stands for negative numbers.
_VALUES = np.array(
    [0] + [bits - ((1 << size) - 1) * (2 * bits < 1 << size) for size in range(12) for bits in range(1 << size)],
    np.int16,
)


@inlined
def add_table(table: int, stop: int, is_ac: bool, lookup: int, first: int, free: int) -> int:
    """Enter the Huffman table at an address before `stop` into the look-up, from the entry `first`.

    Its long codes take entries from `free`. Returns the next free one, or -1 if libjpeg would refuse the table.
    """
    symbols, code = table + 17, 0  # the code is left-aligned in 16 bits
    stop = min(stop, symbols + 256)
    _fill(lookup, first, TABLE_ENTRIES, NO_CODE)
    for length in range(1, 17):
        span = 1 << (16 - length)
        for _ in range(load8(table + length)):
            if symbols >= stop or code + span >= 1 << 16 or (load8(symbols) > 15 and not is_ac):
                return -1
            entry, prefix = _entry(load8(symbols), length, is_ac), first + code // _LONG_ENTRIES
            start, count = prefix, span // _LONG_ENTRIES
            if length > SHORT_BITS:
                if code % _LONG_ENTRIES == 0:
                    store32(lookup + 4 * prefix, free << 8)
                    _fill(lookup, free, _LONG_ENTRIES, NO_CODE)
                    free += _LONG_ENTRIES
                start, count = free - _LONG_ENTRIES + code % _LONG_ENTRIES, span
            _fill(lookup, start, count, entry)
            code += span
            symbols += 1
    return free


@inlined
def _fill(lookup: int, start: int, count: int, entry: int) -> None:
    for number in range(start, start + count):
        store32(lookup + 4 * number, entry)


@inlined
def _entry(symbol: int, length: int, is_ac: bool) -> int:
    zeros, size = symbol >> 4, symbol & 15
    if size > _MOST_VALUE_BITS:
        return NO_CODE
    if is_ac and size == 0 and zeros != 15:
        return length | (1 << 8) | (63 << 24)
    return (length + size) | ((zeros + 1) << 8) | (size << 16)


@inlined
def peek(position: int) -> int:
    """Read a word whose highest 57 bits are those from `position`, which is an address in bits."""
    return swap_bytes(load64(position >> 3)) << (position & 7)


@inlined
def find_entry(lookup: int, table: int, word: int) -> int:
    """Look up the code that `word` begins with. `table` is the first entry of its table."""
    entry = load32(lookup + 4 * (table + ((word >> (64 - SHORT_BITS)) & (TABLE_ENTRIES - 1))))
    if rarely(entry & 255 == 0):
        entry = load32(lookup + 4 * ((entry >> 8) + ((word >> 48) & (_LONG_ENTRIES - 1))))
    return entry


@inlined
def read_symbol(entry: int, word: int, coefficient: int) -> tuple[int, int, int, int]:
    """Return a symbol's bits, the word after it, the coefficient that it sets, and that one's value as uint16."""
    word, first = rotate_left(word, entry), 1 << ((entry >> 16) & 63)
    value = load16(address_of(_VALUES) + 2 * ((word & (first - 1)) | first))
    return entry & 255, word, (coefficient + ((entry >> 8) & 255)) | (entry >> 24), value


@inlined
def unstuff(source: int, stop: int, out: int) -> tuple[int, int]:
    """Copy data without the 0 that follows each 255, up to a marker or `stop`. Returns where both then stand.

    It writes no more than `stop - source` bytes.
    """
    while source < stop:
        if source + 8 <= stop:
            word = load64(source)
            store64(out, word)
            full_bytes = (~word - _EACH_BYTE) & word & _HIGH_BITS  # its lowest bit marks the first 255
            if full_bytes == 0:
                source += 8
                out += 8
                continue
            source += trailing_zeros(full_bytes) >> 3
            out += trailing_zeros(full_bytes) >> 3
        byte = load8(source)
        if byte == 255 and (source + 1 == stop or load8(source + 1) != 0):
            break
        store8(out, byte)
        source += 1 + (byte == 255)
        out += 1
    return source, out
