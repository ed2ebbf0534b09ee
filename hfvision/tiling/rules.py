"""Which tiles an image gives. They lie at the places that SAHI gives them."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import objects_of
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline import arguments
from hfvision.render.object_warping import boxes_inside
from hfvision.targets.table import task_kind
from hfvision.tiling.levels import at_level, level_size, scaled_window
from hfvision.tiling.slicing import slice_item
from hfvision.validation import share
from hfvision.window import Size, Window

# SAHI's automatic sizes: up to so many pixels, the short side has so many tiles without overlap, and they get this one.
_AUTOMATIC = ((2**21, 1, 0.8), (2**24, 2, 0.4), (float("inf"), 4, 0.4))
_NOT_WORTH_TILING = 2**19
_MOST_MASK_PIXELS = 2**26
_BACKGROUND = re.compile(r"_*(back ?ground|bg|void|unlabell?ed|none|nothing|others?|clutter|0)_*", re.IGNORECASE)


class Grid(Sequence[Window]):
    """Windows of one size, row by row, and then any `further` ones. A slide has too many to make them all."""

    def __init__(self, tops: list[int], lefts: list[int], size: Size, further: tuple[Window, ...] = ()) -> None:
        self.tops, self.lefts, self.size, self._further = tops, lefts, size, further

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts) + len(self._further)

    def __getitem__(self, number: int) -> Window:  # type: ignore[override]
        row, column = divmod(number, len(self.lefts))
        if row >= len(self.tops):
            return self._further[number - len(self.tops) * len(self.lefts)]
        return Window(self.tops[row], self.lefts[column], *self.size)


@dataclass(frozen=True)
class Tiling:
    """`size` and `overlap` are given for (height, width). Without a size, each image gets SAHI's automatic one."""

    size: Size | None
    overlap: tuple[float, float]

    @classmethod
    def checked(cls, size: int | Sequence[int] | str | None, overlap: float | Sequence[float]) -> Self:
        shares = arguments.numbers(overlap, "overlap", (1, 2))
        if not all(0 <= share < 1 for share in shares):
            raise ValueError(
                f"overlap is the share of a tile that its neighbour covers: from 0 to below 1, not {overlap}."
            )
        automatic = size is None or (isinstance(size, str) and size == "auto")
        return cls(None if automatic else arguments.size(size), (shares[0], shares[-1]))

    def tile_size(self, image: Size) -> Size:
        return self._for(image)[0]

    def starts(self, image: Size) -> tuple[np.ndarray, np.ndarray]:
        """The top of each row of tiles, and the left of each column. The last ones move back, to end with the image."""
        tops, lefts = (
            np.append(np.arange(0, length - side, side - int(share * side)), max(length - side, 0))
            for length, side, share in zip(image, *self._for(image), strict=True)
        )
        return tops, lefts

    def windows(self, image: Size) -> Grid:
        """Row by row. An image that is smaller than a tile gives a smaller one."""
        (tops, lefts), (height, width) = self.starts(image), self.tile_size(image)
        size = min(height, image[0]), min(width, image[1])
        return Grid(tops.tolist(), lefts.tolist(), size)

    def _for(self, image: Size) -> tuple[Size, tuple[float, float]]:
        height, width = image
        if self.size is not None or height * width <= _NOT_WORTH_TILING:
            return self.size or image, self.overlap
        count, share = next((count, share) for most, count, share in _AUTOMATIC if height * width <= most)
        size = max(height // (count * (1 + (height > width))), 1), max(width // (count * (1 + (width > height))), 1)
        return size, (share, share)


@dataclass(frozen=True)
class TileRules:
    """The arguments of `Stream.tile`."""

    tiling: Tiling
    min_area_ratio: float
    keep_empty: float
    include_whole: bool
    pad: bool
    seed: int
    level: int = 0

    def __post_init__(self) -> None:
        share(self.min_area_ratio, "min_area_ratio")
        share(self.keep_empty, "keep_empty")

    def cut(self, item: Item[Any], window: Window) -> Item[Any]:
        """`window` is in the pixels of the level. The tile is named for its place at level 0."""
        shown, place = item, window
        if self.level:
            shown = at_level(item, self.level)
            place = scaled_window(window, shown.size, item.size)
        pad_to = self.tiling.tile_size(shown.size) if self.pad else None
        return slice_item(shown, window, self.min_area_ratio, pad_to, place)

    def windows(self, size: Size) -> Grid:
        grid = self.tiling.windows(size)
        has_whole = self.include_whole and len(grid) > 1
        return Grid(grid.tops, grid.lefts, grid.size, (Window.whole(size),)) if has_whole else grid

    def kept_windows(self, item: Item[Any]) -> Sequence[Window]:
        windows = self.windows(level_size(item, self.level))
        return windows if self.keep_empty == 1 else [windows[number] for number in self.kept_numbers(item)]

    def kept_numbers(self, item: Item[Any]) -> list[int]:
        """The positions among `windows` of the tiles that stay."""
        key, shows_something = key_of(operator.index(self.seed), checksum(item.key.encode())), self._test_of(item)
        size = level_size(item, self.level)
        return [
            number
            for number, window in enumerate(self.windows(size))
            if key_of(key, *window) < self.keep_empty * 2**64 or shows_something(scaled_window(window, size, item.size))
        ]

    def _test_of(self, item: Item[Any]) -> Callable[[Window], bool]:
        """Objects decide where the target has a list of them, and otherwise a semantic mask does."""
        if (objects := objects_of(item.target)) is not None:
            return lambda window: bool(len(boxes_inside(objects.boxes, window, self.min_area_ratio)[0]))
        if not isinstance(target := item.target, MaskTarget):
            raise ValueError(
                f"keep_empty chooses among tiles without objects, but this {type(item).__name__} has no objects at "
                "all, and no mask. Leave it out."
            )
        classes = item.metainfo.classes if item.metainfo else ()
        background = 0 if not classes or _BACKGROUND.fullmatch(classes[0]) else target.ignore_index
        semantic, ignored = target.lazy_semantic, target.ignore_index

        def shown(labels: np.ndarray) -> np.ndarray:
            return (labels != background) & (labels != ignored)

        if semantic.reads_windows and math.prod(semantic.size) > _MOST_MASK_PIXELS:
            return lambda window: bool(shown(semantic.read(window)).any())
        is_shown = shown(semantic.read_uncached())
        return lambda window: bool(is_shown[window.slices].any())


def check_tileable(metainfo: Metainfo, result: str = "tiles") -> None:
    classifies = task_kind(metainfo).classifies
    if classifies is None or (classifies == "tags" and result == "bags"):
        raise ValueError(f"A dataset for {metainfo.task} gives no {result}.")
