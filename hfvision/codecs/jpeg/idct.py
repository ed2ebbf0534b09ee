"""The inverse DCT of eight blocks at once, to 8, 4, 2 or 1 pixels a side.

The weights and the rounding are those of libjpeg's accurate method. Each element of a vector belongs to another block,
so nothing is transposed. Frequencies go in pairs, since a processor weighs and adds two int16 in one step.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hfvision.numba_tools import Scalar, Vector, address_of, interleave, pasted, stack_array, vector_function

BLOCKS = 8
BATCH_BYTES = 64 * BLOCKS * 2
_PAIR_BYTES = 4 * BLOCKS
_ROW_WORDS = 4 * _PAIR_BYTES // 8
_PAIRS = (0, 4), (2, 6), (1, 3), (5, 7)

ZIGZAG = sorted(np.ndindex(8, 8), key=lambda place: (sum(place), place[1 - sum(place) % 2]))
_ORDER = [frequency for pair in _PAIRS for frequency in pair]
PLACES = np.array([8 * _ORDER.index(column) + _ORDER.index(row) for row, column in ZIGZAG])
"""Where each coefficient of the file's zigzag order lies among a block's 64: by column and row, each in pairs."""
BYTE_OFFSETS = (_PAIR_BYTES * (PLACES // 2) + 2 * (PLACES % 2)).astype(np.int32)
"""Where each coefficient lies in the first block of a batch, which is (32 pairs, BLOCKS, 2) int16."""

# For the first half of the samples, the weight of each of _PAIRS. The second half mirrors it, with odd ones negated.
_WEIGHTS = {
    8: (
        ((8192, 8192), (10703, 4433), (11363, 9633), (6437, 2260)),
        ((8192, -8192), (4433, -10704), (9633, -2259), (-11362, -6436)),
        ((8192, -8192), (-4433, 10704), (6437, -11362), (2261, 9633)),
        ((8192, 8192), (-10703, -4433), (2260, -6436), (9633, -11363)),
    ),
    4: (
        ((16384, 0), (15137, -6270), (20995, 7373), (-4926, -4176)),
        ((16384, 0), (-15137, 6270), (8697, -17799), (11893, -1730)),
    ),
    2: (((-32768, 0), (0, 0), (-29692, 10426), (-6967, 5906)),),  # negated, since 32768 is no int16
}
WEIGHT_BITS = {8: 13, 4: 14, 2: 15, 1: 13}
_BITS_BETWEEN_PASSES = 2


def weight_matrix(side: int) -> list[list[int]]:
    """Return the weights of the eight frequencies for each of `side` samples."""
    if side == 1:
        return [[1 << WEIGHT_BITS[1]] + [0] * 7]
    first_half = np.reshape(_WEIGHTS[side], (-1, 8))[:, np.argsort(_ORDER)] * (-1 if side == 2 else 1)
    return np.vstack((first_half, first_half[::-1] * ((1, -1) * 4))).tolist()


def _samples(pairs: Sequence[Vector], side: int, shift: int, added: int) -> list[Vector]:
    """Transform along one axis, round away `shift` bits, and add a constant."""
    first, second = [], []
    sign = -1 if side == 2 else 1
    bias = (1 << (shift - 1)) + (added << shift)
    for weights in _WEIGHTS[side]:
        mean, curve, low, high = (pair.dot_pairs(*weight) for pair, weight in zip(pairs, weights, strict=True))
        even, odd = mean * sign + bias + curve, (low + high) * sign
        first.append((even + odd) >> shift)
        second.append((even - odd) >> shift)
    return first + second[::-1]


def _pair(first: Vector, second: Vector) -> Vector:
    """Interleave two vectors of int32 as int16."""
    low, high = first.view(16), (second << 16).view(16)
    return low.take([n + 2 * BLOCKS * (n % 2) for n in range(2 * BLOCKS)], high)


def _dequantized(batch: Scalar, steps: Scalar, pair: int) -> Vector:
    two_steps = (steps + 4 * pair).load(32, 1).take([0] * BLOCKS).view(16)
    return (batch + _PAIR_BYTES * pair).load(16, 2 * BLOCKS) * two_steps


def _store_row(samples: Sequence[Vector], out: Scalar) -> None:
    """Store one row of pixels of each block, side by side. `samples` has a vector for each column."""
    words, bits = [sample.clamp(0, 255) for sample in samples], 8
    while len(words) > 1 and bits < 32:
        words, bits = [low | (high << bits) for low, high in zip(words[::2], words[1::2], strict=True)], 2 * bits
    out.store(interleave(*words) if len(words) > 1 else words[0].resize(bits))


def _inverse_dct(side: int) -> Callable[[int, int, int, int], None]:
    """Make the function for one size. `steps` are the 64 uint16 of a quantisation table, at their PLACES."""

    @vector_function
    def transform_two_columns(batch: Scalar, steps: Scalar, out: Scalar) -> None:
        columns = [[_dequantized(batch, steps, 4 * column + pair) for pair in range(4)] for column in range(2)]
        first, second = (_samples(pairs, side, WEIGHT_BITS[side] - _BITS_BETWEEN_PASSES, 0) for pairs in columns)
        for y in range(side):
            (out + 4 * _PAIR_BYTES * y).store(_pair(first[y], second[y]))

    @vector_function
    def transform_row(row: Scalar, out: Scalar) -> None:
        pairs = [(row + _PAIR_BYTES * pair).load(16, 2 * BLOCKS) for pair in range(4)]
        _store_row(_samples(pairs, side, WEIGHT_BITS[side] + _BITS_BETWEEN_PASSES + 3, 128), out)

    def transform(batch: int, steps: int, out: int, stride: int) -> None:
        rows = address_of(stack_array(8, _ROW_WORDS))
        for pair in range(4):
            transform_two_columns(batch + 8 * _PAIR_BYTES * pair, steps + 32 * pair, rows + _PAIR_BYTES * pair)
        for y in range(side):
            transform_row(rows + 4 * _PAIR_BYTES * y, out + stride * y)

    return pasted(transform)


inverse_dct_8, inverse_dct_4, inverse_dct_2 = map(_inverse_dct, (8, 4, 2))


@vector_function
def inverse_dct_1(batch: Scalar, steps: Scalar, out: Scalar) -> None:
    _store_row([((_dequantized(batch, steps, 0).dot_pairs(1, 0) + 4) >> 3) + 128], out)
