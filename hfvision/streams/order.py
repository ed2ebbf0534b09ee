"""The shuffled order of an epoch, as arithmetic: any position maps to its sample with no list of all samples.

The shards are shuffled, and so are the rows of each. That sequence is cut into equal lanes, each lane is shuffled
within windows of two shards, and the epoch takes from the lanes in turn. So a reader has few shards open at a
time, and each is used up once it is opened.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

import numpy as np

from hfvision.utils import GOLDEN, MASK, key_of, scramble

_LEAST_SIDE = 8  # a Feistel network on a smaller square favours some orders
_SHARDS_PER_WINDOW = 2
_SHARD_ORDER, _WITHIN_SHARD, _WITHIN_WINDOW, _WITHIN_GROUP = range(4)
_ROUND_FACTORS = tuple(scramble(number) | 1 for number in range(1, 5))


def permute(position: int, size: int, key: int) -> int:
    """Send `position` through a random permutation of range(size), chosen by `key`: a Feistel network on a square."""
    if size == 1:
        return 0
    side = _side(size)
    while True:  # the square is a little larger than the range: walk on until back inside
        left, right = divmod(position, side)
        for factor in _ROUND_FACTORS:
            value = (right + key) * factor & MASK
            left, right = right, (left + ((value ^ value >> 32) * GOLDEN >> 32)) % side
        position = left * side + right
        if position < size:
            return position


@lru_cache(1024)
def _side(size: int) -> int:
    return max(math.isqrt(size - 1) + 1, _LEAST_SIDE)


def permute_all(positions: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Do `permute` for each of (B,) int64 positions and sizes, and uint64 keys."""
    from hfvision.streams.order_kernels import permute_in_place

    sides = np.fromiter(map(_side, sizes.tolist()), np.uint64, len(sizes))
    factors = np.array((*_ROUND_FACTORS, GOLDEN), np.uint64)
    places = positions.astype(np.uint64)
    permute_in_place(places, sizes.astype(np.uint64), sides, keys, factors)
    return places.astype(np.int64)


@cache
def lane_numbers(lanes: int) -> np.ndarray:
    """Return the lane of each position of a turn."""
    # With the bits reversed, every second, fourth... position gives neighbouring lanes, which share their end shards.
    return np.argsort([f"{phase:032b}"[::-1] for phase in range(lanes)]).argsort()


class Order:
    """A permutation of the samples of consecutive shards with the given (S,) sizes."""

    def __init__(self, sizes: np.ndarray, lanes: int, key: int) -> None:
        self._sizes = sizes
        self._lanes = lanes
        self._key = key
        self._starts = sizes.cumsum() - sizes
        shards = _permutation(len(sizes), key_of(key, _SHARD_ORDER))
        self._shards = shards[sizes[shards] > 0]
        self._shuffled_ends = sizes[self._shards].cumsum()
        self._ends = self._shuffled_ends.tolist()
        total = int(sizes.sum())
        self._window_edges = [0, *self._ends[_SHARDS_PER_WINDOW - 1 : -1 : _SHARDS_PER_WINDOW], total]
        self._edge_array = np.array(self._window_edges)
        counts = (total - np.arange(lanes) + lanes - 1) // lanes
        by_lane = counts[lane_numbers(lanes).argsort()]
        stops = by_lane.cumsum()[lane_numbers(lanes)]
        self._lane_edges = list(zip((stops - counts).tolist(), stops.tolist(), strict=True))
        self._latest_windows = [(0, 0, 0)] * lanes
        self._shard_facts = lru_cache(4 * lanes)(self._facts_of_shard)

    def __getitem__(self, position: int) -> int:
        turn, phase = divmod(position, self._lanes)
        place = self._lane_edges[phase][0] + turn
        start, stop, key = self._latest_windows[phase]
        if not start <= place < stop:
            start, stop = self._window(phase, place)
            key = key_of(self._key, _WITHIN_WINDOW, start)
            self._latest_windows[phase] = start, stop, key
        return self._sample(start, stop - start, place - start, key)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Look up (B,) int64 positions at once."""
        lane_starts, lane_stops = np.array(self._lane_edges)[positions % self._lanes].T
        edges = self._edge_array
        places = lane_starts + positions // self._lanes
        windows = edges.searchsorted(places, "right")
        starts = np.maximum(edges[windows - 1], lane_starts)
        stops = np.minimum(edges[windows], lane_stops)
        keys = key_of(self._key, _WITHIN_WINDOW, starts.astype(np.uint64))
        places = starts + permute_all(places - starts, stops - starts, keys)
        ranks = self._shuffled_ends.searchsorted(places, "right")
        shards = self._shards[ranks]
        ends = self._shuffled_ends[ranks]
        sizes = self._sizes[shards]
        keys = key_of(self._key, _WITHIN_SHARD, shards.astype(np.uint64))
        rows = places - (ends - sizes)
        is_whole = (starts <= ends - sizes) & (ends <= stops)
        return self._starts[shards] + np.where(is_whole, rows, permute_all(rows, sizes, keys))

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Yield each opening of a shard: the shard, the first position of its window, and the one after the last."""
        for phase, (lane_start, lane_stop) in enumerate(self._lane_edges):
            stop = lane_start
            while stop < lane_stop:
                start, stop = self._window(phase, stop)
                first, last = ((place - lane_start) * self._lanes + phase for place in (start, stop - 1))
                yield from ((shard, first, last + 1) for shard in self._shards[self._ranks(start, stop)].tolist())

    def _window(self, phase: int, place: int) -> tuple[int, int]:
        """Return the start and the stop of the window around a place in the shuffled shards."""
        lane_start, lane_stop = self._lane_edges[phase]
        number = bisect_right(self._window_edges, place)
        return max(self._window_edges[number - 1], lane_start), min(self._window_edges[number], lane_stop)

    def _ranks(self, start: int, stop: int) -> slice:
        """Find where among the shuffled shards those of a window are."""
        first, last = self._shuffled_ends.searchsorted((start, stop - 1), "right").tolist()
        return slice(first, last + 1)

    def _sample(self, start: int, count: int, offset: int, key: int) -> int:
        """Find the sample at `offset` in the window of `count` places from `start` of the shuffled shards."""
        place = start + permute(offset, count, key)
        first_place, first_sample, size, shard_key = self._shard_facts(bisect_right(self._ends, place))
        # A window that holds the whole shard mixes its rows by itself.
        is_whole = start <= first_place and first_place + size <= start + count
        return first_sample + (place - first_place if is_whole else permute(place - first_place, size, shard_key))

    def _facts_of_shard(self, rank: int) -> tuple[int, int, int, int]:
        """Return a shuffled shard's first place, its first sample, its size and its key."""
        shard = self._shards.item(rank)
        size = self._sizes.item(shard)
        return self._ends[rank] - size, self._starts.item(shard), size, key_of(self._key, _WITHIN_SHARD, shard)


class GroupedOrder(Order):
    """An order in which each group of samples, such as the tiles of one image, stays together in its lane.

    A group is split only where a window ends in it. `group_lengths` gives those of a shard.
    """

    def __init__(self, sizes: np.ndarray, lanes: int, key: int, group_lengths: Callable[[int], np.ndarray]) -> None:
        super().__init__(sizes, lanes, key)
        self._group_lengths = group_lengths
        self._groups = lru_cache(2 * lanes)(self._shuffled_groups)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return np.array([self[position] for position in positions.tolist()])

    def _sample(self, start: int, count: int, offset: int, key: int) -> int:
        ends, parts = self._groups(start, count, key)
        number = int(ends.searchsorted(offset, "right"))
        first_sample, length, skipped, taken = parts[number].tolist()
        within = skipped + offset - (ends.item(number) - taken)
        return first_sample + permute(within, length, key_of(self._key, _WITHIN_GROUP, first_sample))

    def _shuffled_groups(self, start: int, count: int, key: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where each group of a window ends there, and its first sample, length, skipped and taken count."""
        ranks = self._ranks(start, start + count)
        groups = []
        for shard in self._shards[ranks].tolist():
            lengths = self._group_lengths(shard).astype(np.int64)
            stored = np.column_stack((self._starts[shard] + lengths.cumsum() - lengths, lengths))
            groups.append(stored[_permutation(len(stored), key_of(self._key, _WITHIN_SHARD, shard))])
        first_samples, lengths = np.concatenate(groups).T
        begins = self._shuffled_ends[ranks][-1] - lengths.sum() + lengths.cumsum() - lengths - start
        taken = (begins + lengths).clip(0, count) - begins.clip(0, count)
        parts = np.column_stack((first_samples, lengths, (-begins).clip(0), taken))[taken > 0]
        parts = parts[_permutation(len(parts), key)]
        return parts[:, 3].cumsum(), parts


def _permutation(size: int, key: int) -> np.ndarray:
    return scramble(np.arange(size, dtype=np.uint64) * np.uint64(GOLDEN) + np.uint64(key)).argsort()
