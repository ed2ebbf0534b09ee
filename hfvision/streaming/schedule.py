"""Which positions of a stream make up each step of one rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A step takes the next `batch_size * world_size` positions and deals them to the ranks in turn.

    So its samples do not depend on how many ranks share them, and a rank keeps to the same lanes of a shuffle.
    Positions from `length` on are padding, added only so that all ranks get equally many.
    """

    length: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool

    def __len__(self) -> int:
        steps, rest = divmod(self.length, self.batch_size * self.world_size)
        return steps + (rest > 0 and not self.drop_last)

    def positions(self, step: int) -> range:
        start = step * self.batch_size * self.world_size
        count = min(self.batch_size, -(-(self.length - start) // self.world_size))
        return range(start + self.rank, start + count * self.world_size, self.world_size)
