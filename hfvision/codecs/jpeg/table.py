"""The layout of a seek table, and the reading of its head, which may have been forged.

The head repeats what the kernels need of the file's header, so that it need not be parsed for each crop. An entry
follows for every `spacing` MCUs of each row, and one for the end of the scan. An entry is a uint32 position in the
file, in bits, and the int16 DC value of each component there.
"""

import struct
from typing import NamedTuple

import numpy as np

from hfvision.codecs.jpeg.huffman import FIRST_LONG_ENTRY, TABLE_ENTRIES, add_table
from hfvision.codecs.jpeg.segments import Baseline
from hfvision.compiling import inlined
from hfvision.vectors import address_of, load8, load16, load32

_HEAD = struct.Struct("<7H9I")
HEAD_BYTES = _HEAD.size
ENTRY_BYTES = 10
_TABLE_OFFSETS = 14  # where they are in the head
_LEAST_SPACING_PIXELS = 32
_SHARE_OF_FILE = 0.048
_FIXED_BYTES = 110  # the head, the last entry, and what a file of tables adds


class Scan(NamedTuple):
    """As `Baseline`, with the MCUs' `rows` and `columns`. Without markers, `restart_interval` is all of them."""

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
