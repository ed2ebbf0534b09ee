"""The marker segments before a JPEG's first scan, and what they say of a file that can be decoded by region."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

JPEG_MAGIC = b"\xff\xd8\xff"
END_OF_IMAGE = b"\xff\xd9"
APP1 = 0xE1
START_OF_SCAN = 0xDA
SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_HUFFMAN_TABLES = 0xC4
_QUANTIZATION_TABLES = 0xDB
_RESTART_INTERVAL = 0xDD
_ADOBE = 0xEE
OTHER_SEGMENTS = frozenset((_HUFFMAN_TABLES, _QUANTIZATION_TABLES, _RESTART_INTERVAL, 0xFE, *range(0xE0, 0xF0)))
"""The markers that may come before the frame header."""

_LUMA_SAMPLINGS = (0x11, 0x21, 0x22)  # 4:4:4, 4:2:2 and 4:2:0, where chroma has 0x11
_WIDTHS = range(17, 65_501)  # libjpeg smooths the chroma of a narrower image otherwise, and refuses a wider one
_HEIGHTS = range(1, 65_501)


class Baseline(NamedTuple):
    """The header of a baseline file of 8 bits that is grey, or YCbCr in 4:4:4, 4:2:2 or 4:2:0, in one scan.

    Attributes:
        across, down: The luma blocks of a minimum coded unit (MCU). One block each of Cb and Cr follows them.
        restart_interval: The MCUs between restart markers, or 0.
        tables: For each component, where its quantisation table, its DC table and its AC table begin in the file.
        start: Where the entropy-coded data begins.
    """

    height: int
    width: int
    across: int
    down: int
    restart_interval: int
    tables: list[tuple[int, int, int]]
    start: int


def jpeg_segments(data: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """Yield the marker of each segment with where it starts and ends, up to and with the start of the first scan."""
    start = 2
    while start + 4 <= len(data):
        marker = data[start + 1]
        if data[start] != 0xFF or marker in (0x00, 0xFF):  # padding between segments
            start += 1
            continue
        end = start + 2 + (data[start + 2] << 8 | data[start + 3])
        yield marker, start, end
        if marker == START_OF_SCAN:
            return
        start = end


def read_baseline(data: bytes | memoryview) -> Baseline | None:
    """Parse a file's header. Returns None for any other kind of file, and for a header that is in any way odd."""
    frame = b""
    restart_interval = 0
    is_rgb = False
    tables: dict[tuple[int, int], int] = {}
    with suppress(LookupError, ValueError):  # a table or a field is missing or wrong
        for marker, start, end in jpeg_segments(data) if data[:3] == JPEG_MAGIC else ():
            if len(body := data[start + 4 : end]) != end - start - 4:
                return None
            if marker in (_HUFFMAN_TABLES, _QUANTIZATION_TABLES):
                tables |= {(marker, name): start + 4 + offset for name, offset in _tables(marker, body)}
            elif marker == _RESTART_INTERVAL:
                high, low = body
                restart_interval = high << 8 | low
            elif marker == _ADOBE and body[:5] == b"Adobe":
                is_rgb |= body[11] == 0
            elif marker in SEQUENTIAL_FRAMES and not frame:
                frame = bytes(body)
            elif marker == START_OF_SCAN:
                across, down = _luma_blocks(frame, is_rgb)
                height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
                is_usual = frame[0] == 8 and height in _HEIGHTS and width in _WIDTHS
                used = _used_tables(frame, bytes(body), tables)
                return Baseline(height, width, across, down, restart_interval, used, end) if is_usual else None
            elif marker not in OTHER_SEGMENTS:
                return None
    return None


def _tables(marker: int, body: bytes | memoryview) -> Iterator[tuple[int, int]]:
    """Yield the name of each table in a segment, with its offset.

    A Huffman table is a byte for its class and number, how many codes there are of each length from 1 to 16, and their
    symbols. A quantisation table is a byte for its precision and number, and 64 steps of one or two bytes.
    """
    start = 0
    while start < len(body):
        first = body[start]
        is_huffman = marker == _HUFFMAN_TABLES
        length = 17 + sum(body[start + 1 : start + 17]) if is_huffman else 65 + 64 * (first >> 4)
        if first & ~0x13 or length > min(len(body) - start, 17 + 256):
            raise ValueError
        yield first if is_huffman else first & 3, start
        start += length


def _luma_blocks(frame: bytes, is_rgb: bool) -> tuple[int, int]:
    """Count the luma blocks across and down an MCU. Raises ValueError for components of any other kind."""
    names = frame[6::3]
    samplings = frame[7::3]
    if len(frame) != 6 + 3 * frame[5] or len(set(names)) != len(names):
        raise ValueError
    if len(names) == 1 and all(1 <= factor <= 4 for factor in divmod(samplings[0], 16)):
        return 1, 1
    if samplings[0] not in _LUMA_SAMPLINGS or samplings[1:] != b"\x11\x11" or is_rgb or names == b"RGB":
        raise ValueError
    return divmod(samplings[0], 16)


def _used_tables(frame: bytes, scan: bytes, tables: dict[tuple[int, int], int]) -> list[tuple[int, int, int]]:
    if scan[0] != frame[5] or scan[1:-3:2] != frame[6::3] or len(scan) != 4 + 2 * scan[0]:
        raise ValueError  # the components are in several scans
    return [
        (tables[_QUANTIZATION_TABLES, steps], tables[_HUFFMAN_TABLES, dc], tables[_HUFFMAN_TABLES, 0x10 | ac])
        for steps, (dc, ac) in zip(frame[8::3], (divmod(numbers, 16) for numbers in scan[2:-3:2]), strict=True)
    ]
