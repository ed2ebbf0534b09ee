"""Tiles and transforms for samples that a host hands over one by one."""

import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.streaming.tiles import TileRules
from hfvision.tiling.slicing import slice_item
from hfvision.transforms.base import Transform
from hfvision.transforms.steps import Step, checked_step, run_step

TileSize = int | Sequence[int] | str | None


@dataclass(frozen=True)
class HostPipeline:
    step: Transform | None
    tiles: TileRules | None
    seed: int

    @classmethod
    def checked(
        cls,
        pipeline: Step | None,
        tile: TileSize,
        overlap: float | Sequence[float],
        min_area_ratio: float,
        keep_empty: float,
        include_whole: bool,
        pad: bool,
        seed: int,
    ) -> Self:
        step, seed = None if pipeline is None else checked_step(pipeline), operator.index(seed)
        if tile is None:
            if keep_empty != 1 or include_whole or pad:
                raise ValueError("keep_empty, include_whole and pad are about tiles. Give their size with tile=.")
            return cls(step, None, seed)
        return cls(step, TileRules.checked(tile, overlap, min_area_ratio, keep_empty, include_whole, pad, seed), seed)

    def metainfo(self, before: Metainfo) -> Metainfo:
        """That of the items that come out."""
        if self.tiles and before.task in ("captioning", "video"):
            raise ValueError(f"A dataset for {before.task} gives no tiles.")
        return before if self.step is None else self.step._metainfo(before)

    def items(self, item: Item[Any], seed: int) -> Iterator[Item[Any]]:
        """What one image gives."""
        for number, part in enumerate(self._tiles(item, self.tiles) if self.tiles else [item]):
            yield self.transformed(part, seed, number)

    def transformed(self, item: Item[Any], *numbers: int) -> Item[Any]:
        return (
            item if self.step is None else run_step(self.step, item, np.random.default_rng(key_of(self.seed, *numbers)))
        )

    @staticmethod
    def _tiles(item: Item[Any], rules: TileRules) -> Iterator[Item[Any]]:
        windows = rules.kept_windows(item)
        if len(windows) > 1 and not item.picture.reads_windows:
            item = item.replace(image=item.picture.to_array())  # once, not for each tile
        pad_to = rules.tiling.tile_size(item.size) if rules.pad else None
        return (slice_item(item, window, rules.min_area_ratio, pad_to) for window in windows)


def worker_info() -> Any:
    """torch's, in a worker of a DataLoader, and otherwise None."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()
