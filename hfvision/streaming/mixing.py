"""The stage that takes from several streams in fixed proportions."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from hfvision.hashing import GOLDEN, key_of
from hfvision.streaming.stages import Draws, Joined


@dataclass(frozen=True)
class Mixed(Joined):
    """Each part gives its share of an epoch, and goes on in the next epoch where it stopped, pass after pass.

    Think of the shares laid end to end, and dealt to the lanes in turn. Each lane then interleaves its parts evenly,
    each in its own order. So a lane here is one lane in every part. Without `weights`, each part gives all it has.
    """

    weights: tuple[float, ...] | None
    length: int | None

    @cached_property
    def part_lengths(self) -> list[int]:
        return [int(part.block_sizes.sum()) for part in self.parts]

    @cached_property
    def shares(self) -> list[int]:
        """The samples that each part gives to an epoch."""
        if self.weights is None:
            return self.part_lengths
        if any(weight and not length for weight, length in zip(self.weights, self.part_lengths, strict=True)):
            raise ValueError("A stream in the mix is empty, so it cannot give its share. Leave it out.")
        sums = np.cumsum([0, *self.weights])
        return np.diff(np.rint(sums / sums[-1] * (self.length or sum(self.part_lengths)))).astype(int).tolist()

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.shares)]

    @property
    def block_sizes(self) -> np.ndarray:
        return np.array(self.starts[-1:], np.int64)

    @property
    def identity(self) -> list[Any]:
        return ["mix", self.shares, *(part.identity for part in self.parts)]

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        part, number = self._find(position, epoch)
        passes, position = divmod(epoch * self.shares[part] + number, self.part_lengths[part])
        return self.parts[part].item(position, passes, rng)

    def _find(self, position: int, epoch: int) -> tuple[int, int]:
        """The part, and which sample of its share this is."""
        lanes = self.lane_count
        turn, phase = divmod(position, lanes)
        *begins, end = (-((phase - start) // lanes) for start in self.starts)
        for part, (begin, following) in enumerate(zip(begins, [*begins[1:], end], strict=True)):
            # Bresenham's line, begun at another point in each lane so that every batch has the proportions too.
            own, left = following - begin, end - begin
            earlier, rest = divmod(turn * own + ((key_of(epoch, part) + phase * GOLDEN) % 2**64 * left >> 64), left)
            if rest + own >= left:
                return part, (begin + earlier) * lanes + phase - self.starts[part]
            turn -= earlier
        raise IndexError(position)
