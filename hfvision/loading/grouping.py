"""Reorders an epoch so that the images of a step have about one shape, and need little padding."""

import math
from functools import lru_cache

import numpy as np

from hfvision.hashing import key_of
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.order import permute
from hfvision.streaming.stages.base import Stage

_WINDOW_POSITIONS = 4096
_WINDOW_STEPS = 16


class AspectGroups:
    """Sorts each window of the epoch by the stored images' width over height, and then shuffles its steps.

    Each lane is sorted by itself, so a position stays in its lane, and a rank reads the shards that it would read
    anyway. The result depends on the size of a step, but not on how many ranks share it. The last positions, which fill
    no step, stay where they are, so `drop_last` favours no shape.

    Attributes:
        window: No sample moves further than so many positions.
        lanes: A sample moves by a multiple of this.
    """

    def __init__(self, epochs: Epochs, step_size: int) -> None:
        stage = epochs.stage
        if stage.shared_decoding:
            raise ValueError("group_by is for whole images. Tiles and objects have their size already. Leave it out.")
        self.lanes = stage.lane_count if stage.length > _WINDOW_POSITIONS else 1
        self._epochs, self._group = epochs, math.lcm(step_size, self.lanes)
        self.window = self._group * math.ceil(max(_WINDOW_POSITIONS, _WINDOW_STEPS * step_size) / self._group)
        self._end = stage.length - stage.length % self._group
        self._sorted_lane = lru_cache(4 * self.lanes)(self._sort_lane)
        self._aspects = lru_cache(4 * stage.lane_count + 64)(_aspects)

    def position(self, position: int, epoch: int) -> int:
        """The position in the stream of the sample that grouping moves to `position`."""
        if position >= self._end:
            return position
        start, epoch = position - position % self.window, self._epochs.actual(epoch)
        group, within = divmod(position - start, self._group)
        if self._epochs.stage.is_shuffled:
            count = (min(start + self.window, self._end) - start) // self._group
            group = permute(group, count, key_of(self._epochs.seed, epoch, start))
        rank, lane = divmod(group * self._group + within, self.lanes)
        return self._sorted_lane(start, lane, epoch)[rank]

    def _sort_lane(self, start: int, lane: int, epoch: int) -> list[int]:
        positions = range(start + lane, min(start + self.window, self._end), self.lanes)
        return sorted(positions, key=lambda position: self._aspect(position, epoch))

    def _aspect(self, position: int, cycle: int) -> float:
        stage = self._epochs.stage
        while not stage.has_table:
            stage, position, cycle = stage.locate(position, cycle)
        block, row = stage.blocks.find(position)
        return self._aspects(stage, block).item(row)


def _aspects(stage: Stage, block: int) -> np.ndarray:
    table = stage.table(block, ["height", "width"])
    return table["width"] / table["height"]
