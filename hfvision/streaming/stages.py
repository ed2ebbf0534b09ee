"""The stages of a stream. Each finds the item at a position, in any epoch, by asking the stage before it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hfvision.items.item import Item
from hfvision.shards.rows import to_item
from hfvision.streaming.order import Order, mix
from hfvision.streaming.sources import RowSource
from hfvision.transforms.base import Step, run_step

_ORDERS_KEPT = 8


class Stage(Protocol):
    @property
    def block_sizes(self) -> np.ndarray:
        """(S,) int64: the samples, as consecutive blocks that are each read from one shard."""

    def item(self, position: int, epoch: int, rng: np.random.Generator) -> Item[Any]: ...


@dataclass(frozen=True)
class Rows:
    source: RowSource

    @property
    def block_sizes(self) -> np.ndarray:
        return self.source.shard_rows

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.block_sizes.cumsum() - self.block_sizes

    def item(self, position: int, epoch: int, rng: np.random.Generator) -> Item[Any]:
        shard = int(self._starts.searchsorted(position, "right")) - 1
        return to_item(self.source.row(shard, position - self._starts.item(shard)), self.source.metainfo)


@dataclass(frozen=True)
class Mapped:
    before: Stage
    step: Step

    @property
    def block_sizes(self) -> np.ndarray:
        return self.before.block_sizes

    def item(self, position: int, epoch: int, rng: np.random.Generator) -> Item[Any]:
        return run_step(self.step, self.before.item(position, epoch, rng), rng)


@dataclass(frozen=True)
class Repeated:
    before: Stage
    times: int

    @property
    def block_sizes(self) -> np.ndarray:
        return np.tile(self.before.block_sizes, self.times)

    @cached_property
    def _once(self) -> int:
        return int(self.before.block_sizes.sum())

    def item(self, position: int, epoch: int, rng: np.random.Generator) -> Item[Any]:
        copy, position = divmod(position, self._once)
        # Each copy is an epoch of its own, so a shuffle before the repeat gives it a new order.
        return self.before.item(position, epoch * self.times + copy, rng)


@dataclass(frozen=True)
class Shuffled:
    before: Stage
    seed: int
    lanes: int
    _orders: dict[int, Order] = field(default_factory=dict, repr=False, compare=False)

    @property
    def block_sizes(self) -> np.ndarray:
        return self.before.block_sizes

    def item(self, position: int, epoch: int, rng: np.random.Generator) -> Item[Any]:
        if (order := self._orders.get(epoch)) is None:
            if len(self._orders) >= _ORDERS_KEPT:
                self._orders.clear()
            order = self._orders[epoch] = Order(self.block_sizes, self.lanes, mix(self.seed, epoch))
        return self.before.item(order[position], epoch, rng)
