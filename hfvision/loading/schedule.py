"""Which positions of a stream make up each step of one rank."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from hfvision.loading.grouping import AspectGroups
from hfvision.streaming.order import lane_numbers


@dataclass(frozen=True)
class Schedule:
    """A step takes the next `batch_size * world_size` positions, sorts them by lane and gives each rank a stretch.

    So its samples do not depend on how many ranks share them, and a rank keeps to the same few lanes of a shuffle, next
    to those of its neighbours. Positions from `length` on are padding, added only so that all ranks get equally many.
    `sparse_shards` are the checksums of the remote shards that this machine reads by range.
    """

    length: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    lanes: int = 1
    groups: AspectGroups | None = field(default=None, compare=False)
    sparse_shards: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    def __len__(self) -> int:
        steps, rest = divmod(self.length, self.step_size)
        return steps + 1 if rest and not self.drop_last else steps

    def positions(self, step: int) -> list[int]:
        start = step * self.step_size
        count = min(self.batch_size, -(-(self.length - start) // self.world_size))
        return (start + _share(start % self.lanes, count, self.rank, self.world_size, self.lanes)).tolist()

    def samples(self, step: int, epoch: int) -> list[int]:
        """The stream's positions for the samples of a step. Padding wraps around to the start of the stream."""
        positions = [position % self.length for position in self.positions(step)]
        return [self.groups.position(own, epoch) for own in positions] if self.groups else positions

    def valid(self, step: int) -> np.ndarray:
        """For each position of a step, whether it is no padding."""
        is_full = (step + 1) * self.step_size <= self.length
        return np.ones(self.batch_size, bool) if is_full else np.less(self.positions(step), self.length)

    def phases(self) -> set[int]:
        """The remainders, modulo `lanes`, of the positions that this rank takes in full steps."""
        firsts = {step * self.step_size % self.lanes for step in range(min(self.lanes, len(self)))}
        shares = (first + _share(first, self.batch_size, self.rank, self.world_size, self.lanes) for first in firsts)
        return {phase for share in shares for phase in (share % self.lanes).tolist()}


@lru_cache(1024)
def _share(first_phase: int, count: int, rank: int, world_size: int, lanes: int) -> np.ndarray:
    by_lane = lane_numbers(lanes)[(first_phase + np.arange(count * world_size)) % lanes].argsort(kind="stable")
    return np.sort(by_lane[rank * count : (rank + 1) * count])
