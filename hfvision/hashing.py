"""Arithmetic that looks random, and gives the same numbers in every version of every library."""

from typing import Any

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def scramble(value: Any) -> Any:
    """SplitMix64's finaliser. NumPy's generators do not promise the same numbers in every version."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & MASK
    return value ^ value >> 31


def key_of(*numbers: Any) -> Any:
    """A 64-bit key that differs for every sequence of numbers, but by chance. Arrays of uint64 give an array."""
    key = 0
    for number in numbers:
        key = scramble((key ^ number) + GOLDEN & MASK)
    return key
