"""The stages whose samples are bags. Asked for a sample before any transform, they tell of it and decode nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.bags.of_tiles import BagRules, stacked_images
from hfvision.bags.stored import row_bag
from hfvision.streaming.order import mix
from hfvision.streaming.stages import Draws, Rows, SameBlocks, Stage


@dataclass(frozen=True)
class Bagged(SameBlocks):
    rules: BagRules

    @property
    def identity(self) -> list[Any]:
        return ["bags", self.rules.tiling.size, self.before.identity]

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        item = self.before.item(position, epoch, rng)
        return item if rng is None else self.rules.bag(item, rng)


class StoredBags(Rows):
    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        row = self.source.row(*self._blocks.find(position))
        return {"key": row["key"], "instances": len(row["X"]), "Y": row["Y"]} if rng is None else row_bag(row)


class ToyBags:
    """A bag has the same members in every epoch. Their transforms draw afresh."""

    runs = None
    lane_count = 1

    def __init__(
        self, before: Stage, pools: Sequence[np.ndarray], count: int, positive: int, sizes: tuple[int, int], seed: int
    ) -> None:
        """`pools` are the positions of the negative and of the positive instances; `sizes` leaves out its top."""
        self._before, self._pools, self._sizes, self._seed = before, pools, sizes, seed
        self._is_positive = np.random.default_rng(mix(seed)).permutation(count) < positive
        self.block_sizes = np.array([count], np.int64)
        self._facts = [count, positive, [int(size) for size in sizes], str(seed), [len(pool) for pool in pools]]

    @property
    def identity(self) -> list[Any]:
        return ["toy bags", *self._facts, self._before.identity]

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        choice = np.random.default_rng(mix(self._seed, position))
        size = int(choice.integers(*self._sizes))
        positives = int(choice.integers(1, max(size // 2, 2))) if self._is_positive[position] else 0
        if rng is None:
            return {"key": f"bag/{position:05d}", "instances": size, "Y": int(positives > 0)}
        counts, order = (size - positives, positives), choice.permutation(size)
        members = np.concatenate(
            [choice.choice(p, n, n > len(p)) for p, n in zip(self._pools, counts, strict=True) if n]
        )
        labels = torch.tensor(order >= counts[0]).long()
        images = stacked_images(self._before.item(member, 0, rng) for member in members[order].tolist())
        return TensorDict({"X": images, "Y": labels.max(), "y_inst": labels})
