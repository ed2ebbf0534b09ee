"""Compiled twins of `order.permute` and `sample_rng`, for the many positions of a batch of tiny images."""

import numpy as np

from hfvision.numba_tools import kernel

_ONE, _HALF_BITS, _LOW_HALF = np.uint64(1), np.uint64(32), np.uint64(2**32 - 1)
_PCG_HIGH, _PCG_LOW = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)


@kernel
def _high_product(first: np.uint64, second: np.uint64) -> np.uint64:
    """Return the upper 64 bits of the product."""
    a, b, c, d = first >> _HALF_BITS, first & _LOW_HALF, second >> _HALF_BITS, second & _LOW_HALF
    middle = a * d + (b * d >> _HALF_BITS)
    return a * c + (middle >> _HALF_BITS) + ((b * c + (middle & _LOW_HALF)) >> _HALF_BITS)


@kernel
def permute_in_place(
    positions: np.ndarray, sizes: np.ndarray, sides: np.ndarray, keys: np.ndarray, factors: np.ndarray
) -> None:
    """Permute the positions. All is uint64. `factors` are those of the rounds, and last the one of every round."""
    for number in range(len(positions)):
        position, side, golden = positions[number], sides[number], factors[-1]
        while True:
            left, right = position // side, position % side
            for factor in factors[:-1]:
                value = (right + keys[number]) * factor
                value ^= value >> _HALF_BITS
                mixed = (_high_product(value, golden) % side << _HALF_BITS) + (value * golden >> _HALF_BITS)
                left, right = right, (left + mixed) % side
            position = left * side + right
            if position < sizes[number]:
                break
        positions[number] = position


@kernel
def _advance(high: np.uint64, low: np.uint64, step_high: np.uint64, step_low: np.uint64) -> tuple[np.uint64, ...]:
    new_low = low * _PCG_LOW + step_low
    carry = np.uint64(new_low < step_low)
    return _high_product(low, _PCG_LOW) + high * _PCG_LOW + low * _PCG_HIGH + step_high + carry, new_low


@kernel
def first_uniforms(seeds: np.ndarray, count: int) -> np.ndarray:
    """Draw the (count, B) first values of PCG64's `Generator.random`, for (B, 4) uint64 words of seed sequences."""
    uniforms = np.empty((count, len(seeds)))
    for number in range(len(seeds)):
        start_high, start_low, stream_high, stream_low = seeds[number]
        step_high, step_low = stream_high << _ONE | stream_low >> np.uint64(63), stream_low << _ONE | _ONE
        low = step_low + start_low
        high, low = _advance(step_high + start_high + np.uint64(low < step_low), low, step_high, step_low)
        for draw in range(count):
            high, low = _advance(high, low, step_high, step_low)
            word, turn = high ^ low, high >> np.uint64(58)
            word = word >> turn | word << (np.uint64(64) - turn & np.uint64(63))
            uniforms[draw, number] = (word >> np.uint64(11)) * 2.0**-53
    return uniforms
