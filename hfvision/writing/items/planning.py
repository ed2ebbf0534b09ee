"""Cuts a stream into shards before it is read, so that each task can write its own."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

_MOST_ROWS_MEASURED = 64
# Several shards keep several workers busy, but tiny ones are a burden to readers.
_SHARDS_FOR_WORKERS = 8
_LEAST_SHARD_BYTES = 8 * 10**6
_LEAST_SHARD_ROWS = 512


def estimate_row_sizes(count: int, measure: Callable[[int], int]) -> np.ndarray:
    """Estimate the bytes of each of `count` rows from those of a few, spread evenly. Returns (count,) float64."""
    measured = np.linspace(0, count - 1, min(count, 4 + count // 32, _MOST_ROWS_MEASURED)).round().astype(int)
    return np.interp(np.arange(count), measured, [measure(position) for position in measured.tolist()])


def shards_needed(sizes: np.ndarray, limit: int) -> int:
    return min(len(sizes), math.ceil(sizes.sum() / limit))


def cut_evenly(sizes: np.ndarray, limit: int) -> list[range]:
    """Cut rows into shards of about equal size, and at most about `limit` bytes. The workers have no part in this."""
    total = sizes.sum()
    for_workers = min(_SHARDS_FOR_WORKERS, max(total // _LEAST_SHARD_BYTES, len(sizes) // _LEAST_SHARD_ROWS))
    shard_of_row = (sizes.cumsum() - sizes / 2) // (total / max(math.ceil(total / limit), for_workers))
    starts = np.flatnonzero(np.diff(shard_of_row, prepend=-1)).tolist()
    return [range(*ends) for ends in pairwise([*starts, len(sizes)])]
