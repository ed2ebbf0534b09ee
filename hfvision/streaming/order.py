"""The shuffled order of an epoch, as arithmetic: any position maps to its sample with no list of all samples.

The shards are shuffled, and so are the rows of each. That sequence is cut into equal lanes, each lane is shuffled
within windows of about two shards, and the epoch takes from the lanes in turn. So a reader has few shards open at a
time, and each is used up once it is opened.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 6
_MIN_HALF_BITS = 3  # a Feistel network over fewer bits favours some orders
_SHARDS_PER_WINDOW = 2
_SHARD_ORDER, _WITHIN_SHARD, _WITHIN_WINDOW, _WITHIN_RUN = range(4)


def _scramble(value: Any) -> Any:
    """SplitMix64's finaliser. NumPy's generators do not promise the same numbers in every version."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def mix(*numbers: int) -> int:
    """A 64-bit key that differs for every sequence of numbers, but by chance."""
    key = 0
    for number in numbers:
        key = _scramble((key ^ number) + _GOLDEN & _MASK)
    return key


def permute(position: int, size: int, key: int) -> int:
    """Where a random permutation of range(size), chosen by `key`, sends `position`."""
    if size == 1:
        return 0
    half = max(((size - 1).bit_length() + 1) // 2, _MIN_HALF_BITS)
    low = (1 << half) - 1
    while True:  # the network permutes a larger range: walk on until back inside
        left, right = position >> half, position & low
        for step in range(_ROUNDS):
            left, right = right, left + _scramble(key + (right << 3 | step) * _GOLDEN & _MASK) & low
        position = left << half | right
        if position < size:
            return position


class Order:
    """A permutation of the samples of consecutive shards with the given (S,) sizes."""

    def __init__(self, sizes: np.ndarray, lanes: int, key: int) -> None:
        self._sizes, self._lanes, self._key = sizes, lanes, key
        self._total = int(sizes.sum())
        self._starts = sizes.cumsum() - sizes
        order_key = mix(key, _SHARD_ORDER)
        self._shards = np.array([mix(order_key, shard) for shard in range(len(sizes))], np.uint64).argsort()
        self._shuffled_ends = sizes[self._shards].cumsum()
        self._window = max(_SHARDS_PER_WINDOW * self._total // len(sizes), 1)

    def __getitem__(self, position: int) -> int:
        offset, lane = divmod(position, self._lanes)
        lane_start, lane_size = _part(self._total, self._lanes, lane)
        window_count = max(lane_size // self._window, 1)
        window = _part_at(lane_size, window_count, offset)
        window_start, window_size = _part(lane_size, window_count, window)
        key = mix(self._key, _WITHIN_WINDOW, lane, window)
        return self._sample(lane_start + window_start, window_size, offset - window_start, key)

    def _sample(self, start: int, count: int, offset: int, key: int) -> int:
        """The sample at `offset` in the window of `count` places from `start` of the shuffled shards."""
        place = start + permute(offset, count, key)
        rank = int(self._shuffled_ends.searchsorted(place, "right"))
        shard = self._shards.item(rank)
        size = self._sizes.item(shard)
        row = place - (self._shuffled_ends.item(rank) - size)
        return self._starts.item(shard) + permute(row, size, mix(self._key, _WITHIN_SHARD, shard))


class RunOrder(Order):
    """The same, where the samples come in runs, the tiles of one image, that each stay together in their lane.

    A run is parted only where a window ends in it. `run_lengths` gives those of a shard.
    """

    def __init__(self, sizes: np.ndarray, lanes: int, key: int, run_lengths: Callable[[int], np.ndarray]) -> None:
        super().__init__(sizes, lanes, key)
        self._run_lengths = run_lengths
        self._runs = lru_cache(2 * lanes)(self._shuffled_runs)

    def _sample(self, start: int, count: int, offset: int, key: int) -> int:
        ends, parts = self._runs(start, count, key)
        number = int(ends.searchsorted(offset, "right"))
        first_sample, length, skipped, taken = parts[number].tolist()
        within = skipped + offset - (ends.item(number) - taken)
        return first_sample + permute(within, length, mix(self._key, _WITHIN_RUN, first_sample))

    def _shuffled_runs(self, start: int, count: int, key: int) -> tuple[np.ndarray, np.ndarray]:
        """For each run in a window: where it ends there; and its first sample, length, and the part of it inside."""
        first, last = self._shuffled_ends.searchsorted((start, start + count - 1), "right").tolist()
        runs = []
        for shard in self._shards[first : last + 1].tolist():
            lengths = self._run_lengths(shard).astype(np.int64)
            own = np.column_stack((self._starts[shard] + lengths.cumsum() - lengths, lengths))
            runs.append(own[_permutation(len(own), mix(self._key, _WITHIN_SHARD, shard))])
        first_samples, lengths = np.concatenate(runs).T
        begins = self._shuffled_ends[last] - lengths.sum() + lengths.cumsum() - lengths - start
        taken = (begins + lengths).clip(0, count) - begins.clip(0, count)
        parts = np.column_stack((first_samples, lengths, (-begins).clip(0), taken))[taken > 0]
        parts = parts[_permutation(len(parts), key)]
        return parts[:, 3].cumsum(), parts


def _permutation(size: int, key: int) -> np.ndarray:
    return _scramble(np.arange(size, dtype=np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)).argsort()


def _part(total: int, count: int, number: int) -> tuple[int, int]:
    """Start and size of one of `count` parts that differ by at most 1, the larger ones first."""
    size, larger = divmod(total, count)
    return number * size + min(number, larger), size + (number < larger)


def _part_at(total: int, count: int, position: int) -> int:
    size, larger = divmod(total, count)
    return position // (size + 1) if position < larger * (size + 1) else (position - larger) // size
