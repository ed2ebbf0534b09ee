"""Finds and refuses steps that move only an item's image, and so would leave its target behind."""

import operator
from functools import lru_cache
from typing import Any

import numpy as np

from hfvision.data.item import ClipWithTargets, Item
from hfvision.data.raster import ArrayRaster
from hfvision.data.targets import MaskTarget, objects_of
from hfvision.targets.base import target_extras
from hfvision.targets.registry import find_kind, sample_kind


def is_flipped(before: np.ndarray, after: np.ndarray) -> bool:
    """Tell whether the (H, W, C) image `after` is a flip or a turn of `before`, perhaps in other colours.

    It compares a grid of pixels that every flip maps onto itself. In doubt the answer is no.
    """
    if before is after or before.shape[:2] != after.shape[:2] or before.ndim != 3 or after.ndim != 3:
        return False
    rows, columns = _symmetric_grid(*before.shape[:2])
    old, new = (np.nan_to_num(pixels[rows, columns].mean(axis=2, dtype=np.float64)) for pixels in (before, after))
    if np.array_equal(old, new) or (likeness := _likeness(old, new)) is None:
        return False
    flips = [old[:, ::-1], old[::-1], old[::-1, ::-1]]
    if before.shape[0] == before.shape[1]:
        flips += [flip.T for flip in (old, *flips)]
    # An even slope looks the same flipped as inverted, so only a flip that is exact tells them apart.
    if any(np.array_equal(flip, new) for flip in flips) and not np.allclose(old + new, 255):
        return True
    return old.size >= 64 and likeness < 0.8 and any((_likeness(flip, new) or 0) > 0.97 for flip in flips)


@lru_cache(64)
def _symmetric_grid(height: int, width: int) -> tuple[np.ndarray, ...]:
    halves = [(np.arange(0.5, 8) * side / 16).astype(np.intp) for side in (height, width)]
    return np.ix_(*(np.union1d(half, side - 1 - half) for half, side in zip(halves, (height, width), strict=True)))


def _likeness(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the absolute correlation of two arrays, or None if one is even."""
    first = first - first.mean()
    second = second - second.mean()
    norm = float(np.vdot(first, first) * np.vdot(second, second)) ** 0.5
    return abs(float(np.vdot(first, second))) / norm if norm else None


def flips_only_the_image(item: Item[Any], given: Item[Any], changed: Item[Any]) -> bool:
    """Tell whether a function that was `given` a copy of `item` has flipped its image, and nothing else."""
    image = changed.lazy_image
    if given._pixels is None or not isinstance(image, ArrayRaster) or type(changed) is not type(item):
        return False
    if not find_kind(item) or not has_places(item) or not is_flipped(given._pixels, image.values):
        return False
    before = item.target
    after = changed.target
    if isinstance(before, MaskTarget):
        return after is given.target and np.array_equal(before.semantic, after.semantic)
    if isinstance(item, ClipWithTargets):
        return all(map(operator.is_, after, given.target))
    if objects_of(before) is not None:
        return after is given.target and np.array_equal(before.boxes, after.boxes)
    return all(np.array_equal(item.rasters[name], changed.rasters.get(name, ())) for name in item.rasters)


def has_places(item: Item[Any]) -> bool:
    """Tell whether the item has a target or a raster that must move with its image."""
    return sample_kind(item).has_geometry or bool(item.rasters)


def reject_image_only_move(item: Item[Any], name: str) -> None:
    """Raise TypeError if the step `name`, which moves only the image, leaves a target or a raster behind."""
    if not has_places(item):
        return
    left = f"the target of a {type(item).__name__}"
    remedy = ""
    if not sample_kind(item).has_geometry:
        left = "the rasters " + ", ".join(map(repr, item.rasters))
        target = "target=int(item.target), " if target_extras(item.target).rasters() else ""
        remedy = f" If they are not needed, first map `lambda item: item.replace({target}rasters=None)`."
    raise TypeError(
        f"{name} moves pixels of {item.key!r}, but cannot move {left}. Map one of hfvision's transforms instead, or "
        f"one that FromTorchvision or FromAlbumentations wraps.{remedy}"
    )
