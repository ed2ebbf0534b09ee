"""Decodes a JPEG with libjpeg-turbo, and the usual kind only as far down as it is needed."""

import imagecodecs
import numpy as np
import simplejpeg

from hfvision.codecs.jpeg.segments import (
    END_OF_IMAGE,
    JPEG_MAGIC,
    OTHER_SEGMENTS,
    SEQUENTIAL_FRAMES,
    START_OF_SCAN,
    jpeg_segments,
)

_USUAL_SUBSAMPLINGS = "444", "422", "420", "Gray"  # others lose colour when they are reduced
_ARITHMETIC_FRAMES = {0xC9, 0xCA}  # whose scans may leave out the zeros at their end
# Colour is smoothed between rows, so the last row of a shortened image would differ.
_SPARE_ROWS = 2


def decode_jpeg(data: np.ndarray, rows: int, reduced_by: int = 1) -> np.ndarray | None:
    """Decode at least `rows` rows as (H, W, 3) RGB. Return None for a file that needs a general decoder.

    The library cannot be told to stop, so it gets a copy of the file that declares a smaller height. `reduced_by` is
    1, 2, 4 or 8, for a file that `can_reduce`; `rows` then counts the reduced ones.
    """
    view = data.data
    if (reduced_by == 1 and view[-2:] != END_OF_IMAGE) or (frame := _frame_header(view)) is None:
        return None
    height, width = (int.from_bytes(view[frame + start : frame + start + 2]) for start in (5, 7))
    if (enough := (rows + _SPARE_ROWS) * reduced_by) < height:
        view = memoryview(bytearray(view))
        height = enough
        view[frame + 5 : frame + 7] = height.to_bytes(2)
    try:
        if reduced_by == 1:
            return imagecodecs.jpeg8_decode(view, outcolorspace="RGB")
        least = {"min_height": -(-height // reduced_by), "min_width": -(-width // reduced_by)}
        return simplejpeg.decode_jpeg(view, **least, strict=False)
    except (imagecodecs.Jpeg8Error, ValueError):
        return None


def can_reduce(data: np.ndarray) -> bool:
    """Tell whether it is a usual baseline JPEG that is not cut off. Cameras may put a preview after its end."""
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
    """Find the frame header, if it is that of a baseline file of 8 bits with one or three components."""
    for marker, start, _ in jpeg_segments(view):
        if marker not in OTHER_SEGMENTS:
            is_baseline = marker in SEQUENTIAL_FRAMES and start + 10 < len(view)
            return start if is_baseline and view[start + 4] == 8 and view[start + 9] in (1, 3) else None
    return None


def ends_early(data: bytes) -> bool:
    """Tell whether a file that has no seek table, such as a progressive one, has its end marker within its scan.

    Decoders only warn of that, and make the rest grey. They pass over bytes that follow a whole scan, so a scan is
    short if bytes that are put before the marker change the picture.
    """
    starts = {marker: start for marker, start, _ in jpeg_segments(data)}
    if (end := data.find(END_OF_IMAGE, starts.get(START_OF_SCAN, len(data)))) < 0 or starts.keys() & _ARITHMETIC_FRAMES:
        return False
    padded = data[:end] + bytes(range(1, 255)) + END_OF_IMAGE
    try:
        return not np.array_equal(imagecodecs.jpeg8_decode(data), imagecodecs.jpeg8_decode(padded))
    except imagecodecs.Jpeg8Error:  # a kind of file that only the general decoder reads
        return False
