"""An item at a level of its file's pyramid."""

from typing import Any

from hfvision.items.item import Item
from hfvision.pipeline.history import shrinking
from hfvision.pipeline.operations import apply_operations
from hfvision.render.matrices import enclosing_window, map_bounds, scale_and_shift
from hfvision.window import Size, Window


def level_size(item: Item[Any], level: int) -> Size:
    if not level:
        return item.size
    if level >= len(sizes := item.level_sizes):
        listed = ", ".join(f"{width}x{height}" for height, width in sizes)
        raise ValueError(
            f"{item.key!r} has no level {level}. Its levels, from 0, are {listed}. Only a pyramidal TIFF has several, "
            "before any transform."
        )
    return sizes[level]


def at_level(item: Item[Any], level: int) -> Item[Any]:
    """With the level's own pixels, and with its target and its rasters scaled to fit."""
    if not level:
        return item
    shrunk = apply_operations(item, [shrinking(item.size, level_size(item, level))])
    return shrunk._moved(item.lazy_image.levels[level - 1], shrunk.lazy_target, shrunk.history)


def scaled_window(window: Window, size: Size, other: Size) -> Window:
    """The pixels of a level of the size `other` that hold this window of a level of `size`."""
    if size == other:
        return window
    bounds = map_bounds(scale_and_shift(other[1] / size[1], other[0] / size[0]), window.xyxy)
    return enclosing_window(bounds).overlap(Window.whole(other))
