"""Which tiles an image gives to a stream or to a host's pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from hfvision.codecs.encoded import checksum
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.metainfo import GEOMETRIC_TASKS, Metainfo
from hfvision.items.objects import objects_of
from hfvision.tiling.slicing import slice_item, staying
from hfvision.tiling.windows import Tiling
from hfvision.validation import share
from hfvision.window import Size, Window


@dataclass(frozen=True)
class TileRules:
    tiling: Tiling
    min_area_ratio: float
    keep_empty: float
    include_whole: bool
    pad: bool
    seed: int

    @classmethod
    def checked(
        cls,
        size: int | Sequence[int] | str | None,
        overlap: float | Sequence[float],
        min_area_ratio: float,
        keep_empty: float,
        include_whole: bool,
        pad: bool,
        seed: int,
    ) -> Self:
        shares = share(min_area_ratio, "min_area_ratio"), share(keep_empty, "keep_empty")
        return cls(Tiling.checked(size, overlap), *shares, include_whole, pad, seed)

    def cut(self, item: Item[Any], window: Window) -> Item[Any]:
        return slice_item(item, window, self.min_area_ratio, self.tiling.tile_size(item.size) if self.pad else None)

    def windows(self, size: Size) -> list[Window]:
        windows = self.tiling.windows(size)
        return windows + [Window.whole(size)] * (self.include_whole and len(windows) > 1)

    def kept_windows(self, item: Item[Any]) -> list[Window]:
        if self.keep_empty == 1:
            return self.windows(item.size)
        if (objects := objects_of(item.target)) is None:
            raise ValueError(
                f"keep_empty chooses among tiles without objects, but this {type(item).__name__} has no objects at "
                "all. Leave it out."
            )
        key = key_of(self.seed, checksum(item.key.encode()))
        return [
            window
            for window in self.windows(item.size)
            if key_of(key, *window) < self.keep_empty * 2**64
            or len(staying(objects.boxes, window, self.min_area_ratio)[0])
        ]


def check_tileable(metainfo: Metainfo, result: str = "tiles") -> None:
    if metainfo.task not in (*GEOMETRIC_TASKS, "classification"):
        raise ValueError(f"A dataset for {metainfo.task} gives no {result}.")
