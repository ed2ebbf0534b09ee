"""The stage that makes a sample of each tile."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hfvision.items.item import Item
from hfvision.items.objects import BoxTarget, objects_of
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stages.parts import ImageParts
from hfvision.targets.object_facts import list_parts
from hfvision.tiling.levels import level_size
from hfvision.tiling.rules import TileRules
from hfvision.window import Window


class Tiled(ImageParts):
    facts_of_image = ("source_key", "image_id", "label")

    def __init__(self, parent: Stage, rules: TileRules) -> None:
        self._rules = rules
        self._kept: list[np.ndarray] = []  # with keep_empty, the number of each tile among all of its image's
        first = parent.raw_item(0, 0) if parent.length else None
        self._has_upright_boxes = first is not None and isinstance(objects_of(first.target), BoxTarget)
        super().__init__(parent)

    @property
    def identity(self) -> list[Any]:
        rules = self._rules
        numbers = *rules.tiling.overlap, rules.min_area_ratio, rules.keep_empty, rules.include_whole, rules.pad
        return [
            "tile",
            rules.tiling.size,
            [float(n) for n in numbers],
            str(rules.seed),
            *filter(None, [rules.level]),
            self.parent.identity,
        ]

    def _cut(self, item: Item[Any], part: Window) -> Item[Any]:
        return self._rules.cut(item, part)

    def _pixels_read(self, item: Item[Any], parts: Sequence[Window]) -> float:
        return (len(parts) - 1) * math.prod(parts[0].size) + math.prod(parts[-1].size)  # the last may be all of it

    def _shown(self, part: Window) -> Window | None:
        return None if self._rules.level else part

    def _parts(self, image: int, item: Item[Any]) -> Sequence[Window]:
        windows = self._rules.windows(level_size(item, self._rules.level))
        if not self._kept:
            return windows
        block, row = self.parent.blocks.find(image)
        start = self._group(block).starts[row]
        return [windows[number] for number in self._kept[block][start : start + self._counts[block][row]]]

    def _kept_tiles(self, block: int, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many tiles each image of a block keeps, and the numbers of them all."""
        if len(sizes) and self._has_upright_boxes and not self._rules.level:
            from hfvision.tiling.empty_tiles import kept_tiles

            facts = self.parent.facts(block, ("key", "boxes"))
            offsets, boxes = list_parts(facts["boxes"].cast(pa.list_(pa.list_(pa.float32(), 4))))
            keys = facts["key"].cast(pa.binary()).to_numpy(zero_copy_only=False)
            return kept_tiles(self._rules, keys, sizes, boxes.flatten().to_numpy().reshape(-1, 4), offsets)
        numbers = [self._rules.kept_numbers(item) for item in self.parent.raw_items(block)]
        return np.array(list(map(len, numbers)), np.int32), np.fromiter(chain.from_iterable(numbers), np.int64)

    def _count_parts(self, block: int, sizes: np.ndarray) -> np.ndarray:
        if self._rules.keep_empty < 1:
            counts, numbers = self._kept_tiles(block, sizes)
            self._kept.append(numbers.astype(np.min_scalar_type(numbers.max(initial=0))))
            return counts
        if self._rules.level and len(sizes):
            sizes = np.array([level_size(item, self._rules.level) for item in self.parent.raw_items(block)])
        _, firsts, positions = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_index=True, return_inverse=True)
        counts = np.array([len(self._rules.windows(size)) for size in sizes[firsts].tolist()], np.int32)
        return counts[positions.ravel()]
