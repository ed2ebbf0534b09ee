"""The stages of a stream. Each finds the item at a position, in any epoch, by asking the stage before it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hfvision.items.item import Item
from hfvision.shards.rows import to_item
from hfvision.streaming.classes import GONE, Relabeling
from hfvision.streaming.order import Order, mix
from hfvision.streaming.sources import RowSource
from hfvision.transforms.base import Transform, run_step

_ORDERS_KEPT = 8
UNLABELLED = -2

Draws = np.random.Generator | None
"""The sample's random generator. None asks for the item as it is before any transform."""


class Stage(Protocol):
    @property
    def block_sizes(self) -> np.ndarray:
        """(S,) int64: the samples, as consecutive blocks that are each read from one shard."""

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]: ...


class _Blocks:
    """Finds a position among consecutive blocks of the given (S,) sizes."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.starts = sizes.cumsum() - sizes

    def find(self, position: int) -> tuple[int, int]:
        """The block, and the position within it."""
        block = int(self.starts.searchsorted(position, "right")) - 1
        return block, position - self.starts.item(block)


@dataclass(frozen=True)
class Rows:
    source: RowSource

    @property
    def block_sizes(self) -> np.ndarray:
        return self.source.shard_rows

    @cached_property
    def _blocks(self) -> _Blocks:
        return _Blocks(self.block_sizes)

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        return to_item(self.source.row(*self._blocks.find(position)), self.source.metainfo)

    def labels(self, block: int) -> np.ndarray:
        """The class of each image of a block, for classification."""
        labels = self.source.column(block, "label").fill_null(-1).to_numpy()
        return np.where(labels < 0, UNLABELLED, labels)


@dataclass(frozen=True)
class _SameBlocks:
    before: Any

    @property
    def block_sizes(self) -> np.ndarray:
        return self.before.block_sizes


@dataclass(frozen=True)
class Mapped(_SameBlocks):
    step: Transform

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        item = self.before.item(position, epoch, rng)
        return item if rng is None else run_step(self.step, item, rng)


@dataclass(frozen=True)
class Relabeled(_SameBlocks):
    relabeling: Relabeling

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        return self.relabeling(self.before.item(position, epoch, rng))

    def labels(self, block: int) -> np.ndarray:
        labels = self.before.labels(block)
        return np.where(labels == UNLABELLED, labels, self.relabeling.labels[labels.clip(0)])


class Selected:
    """The images of a classification stream whose class is not gone."""

    def __init__(self, before: Relabeled) -> None:
        self._before = before
        blocks = range(len(before.block_sizes))
        self._kept = [np.flatnonzero(before.labels(block) != GONE).astype(np.int32) for block in blocks]
        self.block_sizes = np.array([len(kept) for kept in self._kept], np.int64)
        self._blocks, self._blocks_before = _Blocks(self.block_sizes), _Blocks(before.block_sizes)

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        block, number = self._blocks.find(position)
        return self._before.item(self._blocks_before.starts.item(block) + self._kept[block].item(number), epoch, rng)

    def labels(self, block: int) -> np.ndarray:
        return self._before.labels(block)[self._kept[block]]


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

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        copy, position = divmod(position, self._once)
        # Each copy is an epoch of its own, so a shuffle before the repeat gives it a new order.
        return self.before.item(position, epoch * self.times + copy, rng)


@dataclass(frozen=True)
class Shuffled(_SameBlocks):
    seed: int
    lanes: int
    _orders: dict[int, Order] = field(default_factory=dict, init=False, repr=False, compare=False)

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        if (order := self._orders.get(epoch)) is None:
            if len(self._orders) >= _ORDERS_KEPT:
                self._orders.clear()
            order = self._orders[epoch] = Order(self.block_sizes, self.lanes, mix(self.seed, epoch))
        return self.before.item(order[position], epoch, rng)


@dataclass(frozen=True)
class Joined:
    parts: tuple[Stage, ...]

    @property
    def block_sizes(self) -> np.ndarray:
        return np.concatenate([part.block_sizes for part in self.parts])

    @cached_property
    def _parts(self) -> _Blocks:
        return _Blocks(np.array([part.block_sizes.sum() for part in self.parts]))

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        part, position = self._parts.find(position)
        return self.parts[part].item(position, epoch, rng)


def beneath_order(stage: Stage, change: Callable[[Any], Stage]) -> Stage:
    """Apply `change` below every shuffle, repeat and join, where a position means the same sample in all epochs."""
    if isinstance(stage, Shuffled | Repeated):
        return replace(stage, before=beneath_order(stage.before, change))
    if isinstance(stage, Joined):
        return Joined(tuple(beneath_order(part, change) for part in stage.parts))
    return change(stage)


def is_transformed(stage: Stage) -> bool:
    """For a stage beneath the order: whether a transform comes before it."""
    return isinstance(stage, Mapped) or (isinstance(stage, Relabeled) and is_transformed(stage.before))
