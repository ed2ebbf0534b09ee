"""The stages whose samples are bags. Asked for a sample before any transform, they tell of it and decode nothing."""

from dataclasses import dataclass
from typing import Any

from hfvision.bags.stored import row_bag
from hfvision.streaming.stages import Draws, Rows, SameBlocks
from hfvision.tiling.bags import BagRules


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
