"""The compiled loops over COCO's run-length code."""

import numpy as np

from hfvision.numba_tools import kernel

_DIGIT_BITS, _FIRST_DIGIT, _DIGIT, _MORE, _NEGATIVE = 5, 48, 0x1F, 0x20, 0x10


@kernel
def decode_mask(counts: np.ndarray, height: int, width: int) -> np.ndarray:
    """Decode the bytes of a valid compressed string to an (H, W) uint8 mask.

    It marks where each run begins, and then carries the marks down the columns, a whole row at a time.
    """
    mask = np.zeros((height, width), np.uint8)
    runs = digits = run = last = before_last = row = column = 0
    for character in counts:
        code = character - _FIRST_DIGIT
        run |= (code & _DIGIT) << _DIGIT_BITS * digits
        digits += 1
        if code & _MORE:
            continue
        run -= (1 << _DIGIT_BITS * digits) if code & _NEGATIVE else 0
        run += before_last if runs > 2 else 0
        crossed, row = divmod(row + run, height)
        if runs % 2:
            mask[0, column + 1 : column + crossed + 1] = 1
        column += crossed
        if column < width:
            mask[row, column] ^= 1
        runs, digits, before_last, last, run = runs + 1, 0, last, run, 0
    for row in range(1, height):
        above, current = mask[row - 1], mask[row]
        for column in range(width):
            current[column] ^= above[column]
    return mask
