"""Tiles and transforms for samples that `datasets` or WebDataset hands over one by one."""

import operator
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import read_once
from hfvision.tiling.rules import TileRules, check_tileable, decode_once
from hfvision.transforms.base import Context, Transform, run_transform, sample_rng
from hfvision.transforms.containers import TransformLike, as_transform, draws_partners

_RECENT_ITEMS = 64

TileSize = int | Sequence[int] | str | None


@dataclass(frozen=True)
class HostPipeline:
    """The tiling and the transform that run inside another library's data pipeline."""

    transform: Transform | None
    tiles: TileRules | None
    seed: int

    @classmethod
    def from_options(cls, pipeline: TransformLike | None, tiles: TileRules, is_tiled: bool) -> Self:
        """Check the user's arguments. `tiles` gives the seed, and its rules apply only if `is_tiled`."""
        if not is_tiled and (tiles.keep_empty != 1 or tiles.include_whole or tiles.pad):
            raise ValueError("keep_empty, include_whole and pad are about tiles. Give their size with tile=.")
        transform = None if pipeline is None else as_transform(pipeline)
        return cls(transform, tiles if is_tiled else None, operator.index(tiles.seed))

    def metainfo(self, before: Metainfo) -> Metainfo:
        """Return the metainfo of the items that come out."""
        if self.tiles:
            check_tileable(before)
        return before if self.transform is None else self.transform._metainfo(before)

    @property
    def mixes(self) -> bool:
        return self.transform is not None and draws_partners(self.transform)

    def items(
        self, item: Item[Any], reading_seed: int, epoch: int | None, recent: "RecentItems | None" = None
    ) -> Iterator[Item[Any]]:
        """Yield an image's transformed tiles. `reading_seed` is a 64-bit number that differs at each read of it."""
        for number, part in enumerate(self._cut_tiles(item, self.tiles) if self.tiles else [item]):
            context = Context(sample_rng(self.seed, reading_seed, number), epoch)
            if recent is not None and self.mixes:
                part = recent.add(part)
                context = context._with_partners(partial(recent.draw, context.rng))
            yield self.apply(part, context)

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        return item if self.transform is None else run_transform(self.transform, item, context)

    @staticmethod
    def _cut_tiles(item: Item[Any], rules: TileRules) -> Iterator[Item[Any]]:
        windows = rules.kept_windows(item)
        item = decode_once(item) if len(windows) > 1 else item
        return (rules.cut(item, window) for window in windows)


class RecentItems:
    """The partners of a pipeline that cannot look ahead: the last few items, each decoded once."""

    def __init__(self) -> None:
        self._items = deque[Item[Any]](maxlen=_RECENT_ITEMS)

    def add(self, item: Item[Any]) -> Item[Any]:
        item = item.replace(image=read_once(item.lazy_image))._with_rasters(lambda _, raster: read_once(raster))
        self._items.append(item)
        return item

    def draw(self, rng: np.random.Generator) -> Item[Any]:
        """Choose an item at random. The latest, which is being mixed, serves only if there is no other."""
        return self._items[rng.integers(max(len(self._items) - 1, 1))]


def worker_info() -> Any:
    """Return torch's `get_worker_info()` without importing torch. It is None outside a DataLoader's worker."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()
