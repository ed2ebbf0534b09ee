"""Tiles and transforms for samples that a host hands over one by one."""

import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.pipeline.context import sample_draws
from hfvision.pipeline.functions import Step, checked_step, run_step
from hfvision.pipeline.transform import Transform
from hfvision.tiling.rules import TileRules, check_tileable
from hfvision.tiling.slicing import decoded_once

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
        if self.tiles:
            check_tileable(before)
        return before if self.step is None else self.step._metainfo(before)

    def items(self, item: Item[Any], seed: int) -> Iterator[Item[Any]]:
        """What one image gives. `seed` is a 64-bit number that stands for this visit of it."""
        for number, part in enumerate(self._tiles(item, self.tiles) if self.tiles else [item]):
            yield self.transformed(part, seed, number)

    def transformed(self, item: Item[Any], epoch: int, position: int) -> Item[Any]:
        return item if self.step is None else run_step(self.step, item, sample_draws(self.seed, epoch, position))

    @staticmethod
    def _tiles(item: Item[Any], rules: TileRules) -> Iterator[Item[Any]]:
        windows = rules.kept_windows(item)
        item = decoded_once(item) if len(windows) > 1 else item
        return (rules.cut(item, window) for window in windows)


def worker_info() -> Any:
    """torch's, in a worker of a DataLoader, and otherwise None."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()
