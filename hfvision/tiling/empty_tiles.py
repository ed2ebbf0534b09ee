"""Which tiles `keep_empty` keeps, for many images at once."""

import operator
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hfvision import hashing
from hfvision.codecs.encoded import checksum
from hfvision.compiling import kernel
from hfvision.tiling.rules import TileRules
from hfvision.window import Size


def kept_tiles(
    rules: TileRules, keys: Sequence[bytes], sizes: np.ndarray, boxes: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `TileRules.kept_numbers`: how many tiles each of N images keeps, and the numbers of them all.

    `sizes` is (N, 2). Image i has the upright boxes from `offsets[i]` to before `offsets[i + 1]` of the (M, 4) `boxes`.
    """
    distinct, kinds = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_inverse=True)
    listed = [_windows(rules, divmod(size, 2**32)) for size in distinct.tolist()]
    lengths = np.array(list(map(len, listed)))
    counts = lengths[kinds]
    images = np.arange(len(sizes)).repeat(counts)
    numbers = np.arange(len(images)) - (counts.cumsum() - counts)[images]
    windows = np.vstack(listed).take((lengths.cumsum() - lengths)[kinds][images] + numbers, axis=0)
    is_kept = _have_objects(windows, images, boxes, offsets, float(rules.min_area_ratio))
    if rules.keep_empty:
        empty = np.flatnonzero(~is_kept)
        is_kept[empty] = _stay_by_chance(rules, [keys[image] for image in images[empty].tolist()], windows[empty])
    return np.bincount(images[is_kept], minlength=len(sizes)).astype(np.int32), numbers[is_kept]


@lru_cache(4096)
def _windows(rules: TileRules, size: Size) -> np.ndarray:
    """(T, 4) top, left, height, width."""
    return np.array(list(rules.windows(size)), np.int64)


def _stay_by_chance(rules: TileRules, keys: Sequence[bytes], windows: np.ndarray) -> np.ndarray:
    """Of T tiles, each with the key of its image."""
    checksums = np.fromiter(map(checksum, keys), np.uint64, len(keys))
    of_images = hashing.key_of(operator.index(rules.seed), checksums)
    return hashing.key_of(of_images, *windows.T.astype(np.uint64)) < np.uint64(np.ceil(rules.keep_empty * 2**64))


@kernel
def _have_objects(
    windows: np.ndarray, images: np.ndarray, boxes: np.ndarray, offsets: np.ndarray, min_area_ratio: float
) -> np.ndarray:
    """(T,) bool: whether `boxes_inside` would find an object in each tile."""
    found = np.zeros(len(windows), np.bool_)
    for tile in range(len(windows)):
        top, left, height, width = windows[tile, 0], windows[tile, 1], windows[tile, 2], windows[tile, 3]
        for box in range(offsets[images[tile]], offsets[images[tile] + 1]):
            x1, y1 = np.float64(boxes[box, 0]), np.float64(boxes[box, 1])
            x2, y2 = np.float64(boxes[box, 2]), np.float64(boxes[box, 3])
            inside_width, inside_height = min(x2, left + width) - max(x1, left), min(y2, top + height) - max(y1, top)
            share = inside_width * inside_height / max((x2 - x1) * (y2 - y1), 1e-12)
            if min(inside_width, inside_height) > 1e-3 and share >= min_area_ratio - 1e-7:
                found[tile] = True
                break
    return found
