"""Decodes the usual kind of JPEG only as far down as it is needed."""

import imagecodecs
import numpy as np

_BASELINE = (0xC0, 0xC1)
_NO_FRAME_HEADER = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
# Colour is smoothed between rows, so the last row of a shortened image would differ.
_SPARE_ROWS = 2


def decode_jpeg(data: np.ndarray, rows: int) -> np.ndarray | None:
    """(H, W, 3) RGB with at least `rows` rows, or all. None for a file that needs a decoder for the general case.

    The library cannot be told to stop, so it gets a copy of the file that declares a smaller height.
    """
    view = data.data
    if view[-2:] != b"\xff\xd9" or (frame := _frame_header(view)) is None:
        return None
    if rows + _SPARE_ROWS < int.from_bytes(view[frame + 5 : frame + 7]):
        view = memoryview(bytearray(view))
        view[frame + 5 : frame + 7] = (rows + _SPARE_ROWS).to_bytes(2)
    try:
        return imagecodecs.jpeg8_decode(view, outcolorspace="RGB")
    except imagecodecs.Jpeg8Error:
        return None


def _frame_header(view: memoryview) -> int | None:
    """Where it begins, if it is that of a baseline file of 8 bits, with one or three components."""
    position = 2
    while position + 10 < len(view) and view[position] == 0xFF:
        if view[position + 1] not in _NO_FRAME_HEADER:
            is_usual = view[position + 1] in _BASELINE and view[position + 4] == 8 and view[position + 9] in (1, 3)
            return position if is_usual else None
        position += 2 + (view[position + 2] << 8 | view[position + 3])
    return None
