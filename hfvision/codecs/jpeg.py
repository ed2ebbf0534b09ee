"""JPEG files: their segments, and decoding the usual kind only as far down as it is needed."""

from collections.abc import Iterator

import imagecodecs
import numpy as np
import simplejpeg

JPEG_MAGIC = b"\xff\xd8\xff"
_USUAL_SUBSAMPLINGS = "444", "422", "420", "Gray"  # others lose colour when they are reduced
END_OF_IMAGE = b"\xff\xd9"
APP1, START_OF_SCAN = 0xE1, 0xDA
_BASELINE = (0xC0, 0xC1)
_NO_FRAME_HEADER = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
# Colour is smoothed between rows, so the last row of a shortened image would differ.
_SPARE_ROWS = 2


def jpeg_segments(data: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """The marker of each segment with where it starts and ends, up to and with the start of the first scan."""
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


def decode_jpeg(data: np.ndarray, rows: int, reduced_by: int = 1) -> np.ndarray | None:
    """(H, W, 3) RGB with at least `rows` rows, or all. None for a file that needs a decoder for the general case.

    The library cannot be told to stop, so it gets a copy of the file that declares a smaller height. `reduced_by` is
    1, 2, 4 or 8, for a file that `can_reduce`; `rows` then counts the reduced ones.
    """
    view = data.data
    if (reduced_by == 1 and view[-2:] != END_OF_IMAGE) or (frame := _frame_header(view)) is None:
        return None
    height, width = (int.from_bytes(view[frame + start : frame + start + 2]) for start in (5, 7))
    if (enough := (rows + _SPARE_ROWS) * reduced_by) < height:
        view, height = memoryview(bytearray(view)), enough
        view[frame + 5 : frame + 7] = height.to_bytes(2)
    try:
        if reduced_by == 1:
            return imagecodecs.jpeg8_decode(view, outcolorspace="RGB")
        least = {"min_height": -(-height // reduced_by), "min_width": -(-width // reduced_by)}
        return simplejpeg.decode_jpeg(view, **least, strict=False)
    except (imagecodecs.Jpeg8Error, ValueError):
        return None


def can_reduce(data: np.ndarray) -> bool:
    """Whether it is a usual baseline JPEG that is not cut off. Cameras may put a preview after its end."""
    view = data.data
    if view[:3] != JPEG_MAGIC or _frame_header(view) is None:
        return False
    try:
        if simplejpeg.decode_jpeg_header(view)[3] not in _USUAL_SUBSAMPLINGS:
            return False
    except (ValueError, KeyError):  # it refuses harmless oddities that the other decoders pass over
        return False
    if view[-2:] == END_OF_IMAGE:
        return True
    scan = next((start for marker, start, _ in jpeg_segments(view) if marker == START_OF_SCAN), len(view))
    return END_OF_IMAGE in view[scan:].tobytes()


def _frame_header(view: memoryview) -> int | None:
    """Where it begins, if it is that of a baseline file of 8 bits, with one or three components."""
    for marker, start, _ in jpeg_segments(view):
        if marker not in _NO_FRAME_HEADER:
            is_baseline = marker in _BASELINE and start + 10 < len(view)
            return start if is_baseline and view[start + 4] == 8 and view[start + 9] in (1, 3) else None
    return None


def ends_early(data: bytes, pixels: np.ndarray) -> bool:
    """Whether the file has its end marker before all of its scan. `pixels` are those that it decodes to.

    Decoders only warn of that, and make the rest grey. They pass over bytes that follow a whole scan, so a scan is
    short if bytes that are put before the marker change the picture.
    """
    is_baseline = _frame_header(memoryview(data)) is not None
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    if is_baseline and not (corners == 128).all(axis=1).any():
        return False
    scan = next((start for marker, start, _ in jpeg_segments(data) if marker == START_OF_SCAN), len(data))
    if (end := data.find(END_OF_IMAGE, scan)) < 0:
        return False
    padded = data[:end] + bytes(range(1, 255)) + END_OF_IMAGE
    try:
        return not np.array_equal(imagecodecs.jpeg8_decode(data), imagecodecs.jpeg8_decode(padded))
    except imagecodecs.Jpeg8Error:  # a kind of file that only the general decoder reads
        return False
