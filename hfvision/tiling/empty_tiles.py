"""Which tiles `keep_empty` keeps, for many images at once."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.hashing import GOLDEN, key_of, scramble
from hfvision.items.objects import box_areas
from hfvision.tiling.rules import TileRules
from hfvision.window import Size

_MOST_PAIRS = 2**20


def kept_tiles(
    rules: TileRules, keys: Sequence[bytes], sizes: np.ndarray, boxes: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `TileRules.kept_numbers`: how many tiles each of N images keeps, and the numbers of them all.

    `sizes` is (N, 2). Image i has the upright boxes from `offsets[i]` to before `offsets[i + 1]` of the (M, 4) `boxes`.
    """
    distinct, kinds = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_inverse=True)
    listed = [_windows(rules, divmod(size, 2**32)) for size in distinct.tolist()]
    lengths = np.array([own.shape[1] for own in listed])
    images, numbers = _spread(lengths[kinds])
    windows = np.hstack(listed).take((lengths.cumsum() - lengths)[kinds][images] + numbers, axis=1)
    is_kept = _stays_by_chance(rules, keys, images, windows)
    # Most tiles that have an object show it among their first few, so the rounds take more and more of them.
    pending, counts, done = np.flatnonzero(~is_kept), np.diff(offsets), 0
    while len(pending := pending[~is_kept[pending] & (counts[images[pending]] > done)]):
        step = max(min(3 * done, _MOST_PAIRS // len(pending)), 1)
        tiles, objects = _spread(np.minimum(counts[images[pending]] - done, step))
        tiles = pending[tiles]
        own = boxes.take(offsets[images[tiles]] + done + objects, axis=0)
        is_kept[tiles[_have_enough_inside(own, windows.take(tiles, axis=1), rules.min_area_ratio)]] = True
        done += step
    return np.bincount(images[is_kept], minlength=len(sizes)).astype(np.int32), numbers[is_kept]


@lru_cache(4096)
def _windows(rules: TileRules, size: Size) -> np.ndarray:
    """(4, T) top, left, height, width."""
    return np.array(rules.windows(size), np.int64).T


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` entries of each owner i: the owner of each entry, and its number from 0 there."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _stays_by_chance(rules: TileRules, keys: Sequence[bytes], images: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """This is `key_of` for arrays."""
    if not rules.keep_empty:
        return np.zeros(len(images), bool)
    checksums = np.fromiter(map(checksum, keys), np.uint64, len(keys))
    of_images = scramble((checksums ^ np.uint64(key_of(operator.index(rules.seed)))) + np.uint64(GOLDEN))
    hashes = scramble(of_images + np.uint64(GOLDEN))[images]
    for numbers in windows.view(np.uint64):
        hashes = scramble((hashes ^ numbers) + np.uint64(GOLDEN))
    return hashes < np.uint64(math.ceil(rules.keep_empty * 2**64))


def _have_enough_inside(boxes: np.ndarray, windows: np.ndarray, min_area_ratio: float) -> np.ndarray:
    """As `boxes_inside`, for (P, 4) boxes that each have their own of the (4, P) windows."""
    top, left, height, width = windows
    inside_width = np.minimum(boxes[:, 2], left + width) - np.maximum(boxes[:, 0], left)
    inside_height = np.minimum(boxes[:, 3], top + height) - np.maximum(boxes[:, 1], top)
    shares = inside_width * inside_height / np.maximum(box_areas(boxes.astype(np.float64)), 1e-12)
    return (np.minimum(inside_width, inside_height) > 1e-3) & (shares >= min_area_ratio - 1e-7)
