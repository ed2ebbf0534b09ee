"""The shuffled order of an epoch, as arithmetic: any position maps to its sample with no list of all samples.

The shards are shuffled, and so are the rows of each. That sequence is cut into equal lanes, each lane is shuffled
within windows of about two shards, and the epoch takes from the lanes in turn. So a reader has few shards open at a
time, and each is used up once it is opened.
"""

import numpy as np

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 6
_MIN_HALF_BITS = 3  # a Feistel network over fewer bits favours some orders
_SHARDS_PER_WINDOW = 2
_SHARD_ORDER, _WITHIN_SHARD, _WITHIN_WINDOW = range(3)


def _scramble(value: int) -> int:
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
        offset = permute(offset - window_start, window_size, mix(self._key, _WITHIN_WINDOW, lane, window))
        place = lane_start + window_start + offset
        rank = int(self._shuffled_ends.searchsorted(place, "right"))
        shard = self._shards.item(rank)
        size = self._sizes.item(shard)
        row = place - (self._shuffled_ends.item(rank) - size)
        return self._starts.item(shard) + permute(row, size, mix(self._key, _WITHIN_SHARD, shard))


def _part(total: int, count: int, number: int) -> tuple[int, int]:
    """Start and size of one of `count` parts that differ by at most 1, the larger ones first."""
    size, larger = divmod(total, count)
    return number * size + min(number, larger), size + (number < larger)


def _part_at(total: int, count: int, position: int) -> int:
    size, larger = divmod(total, count)
    return position // (size + 1) if position < larger * (size + 1) else (position - larger) // size
