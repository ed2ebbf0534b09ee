"""Which tiles an image gives to a stream or to a host's pipeline."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from hfvision.codecs.encoded import checksum
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import objects_of
from hfvision.render.object_warping import boxes_inside
from hfvision.targets.table import task_kind
from hfvision.tiling.slicing import slice_item
from hfvision.tiling.windows import Tiling
from hfvision.validation import share
from hfvision.window import Size, Window


@dataclass(frozen=True)
class TileRules:
    """The arguments of `Stream.tile`."""

    tiling: Tiling
    min_area_ratio: float
    keep_empty: float
    include_whole: bool
    pad: bool
    seed: int

    def __post_init__(self) -> None:
        share(self.min_area_ratio, "min_area_ratio")
        share(self.keep_empty, "keep_empty")

    def cut(self, item: Item[Any], window: Window) -> Item[Any]:
        return slice_item(item, window, self.min_area_ratio, self.tiling.tile_size(item.size) if self.pad else None)

    def windows(self, size: Size) -> list[Window]:
        windows = self.tiling.windows(size)
        return [*windows, Window.whole(size)] if self.include_whole and len(windows) > 1 else windows

    def count(self, size: Size) -> int:
        """`len(windows(size))`, without making them."""
        count = math.prod(map(len, self.tiling.starts(size)))
        return count + 1 if self.include_whole and count > 1 else count

    def kept_windows(self, item: Item[Any]) -> list[Window]:
        if self.keep_empty == 1:
            return self.windows(item.size)
        if (objects := objects_of(item.target)) is None:
            raise ValueError(
                f"keep_empty chooses among tiles without objects, but this {type(item).__name__} has no objects at "
                "all. Leave it out."
            )
        key = key_of(operator.index(self.seed), checksum(item.key.encode()))
        return [
            window
            for window in self.windows(item.size)
            if key_of(key, *window) < self.keep_empty * 2**64
            or len(boxes_inside(objects.boxes, window, self.min_area_ratio)[0])
        ]


def check_tileable(metainfo: Metainfo, result: str = "tiles") -> None:
    if task_kind(metainfo).classifies is None:
        raise ValueError(f"A dataset for {metainfo.task} gives no {result}.")
