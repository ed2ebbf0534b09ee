"""The stages that give one parent's samples in another order, or several times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from hfvision.hashing import key_of
from hfvision.pipeline.context import Context
from hfvision.streaming.decode_cache import DecodeCache
from hfvision.streaming.order import GroupedOrder, Order
from hfvision.streaming.stages.base import ShardSpan, Stage

_ORDERS_KEPT = 4
_DEFAULT_LANES = (64, 32, 16, 8, 4, 3, 2)
_USUAL_LANES = 16
_SHARDS_PER_LANE = 16
_OPEN_IMAGE_BYTES = 600 * 10**6


def shuffled(stage: Stage, seed: int, lanes: int | None) -> Stage:
    """An earlier shuffle adds nothing, but hides which samples lie together. A mix has its parts shuffled."""
    if stage.contains_mix:
        return stage.with_shuffled_parents(partial(shuffled, lanes=lanes), seed)
    return Shuffled(stage.unshuffled(), seed, lanes)


@dataclass(eq=False)
class Shuffled(Stage):
    """Without `lanes`, there are more for many shards, but no more than keep the decoded images of tiles in bounds."""

    parent: Stage
    seed: int
    lanes: int | None
    only_reorders = True
    has_table = False
    is_shuffled = True

    def __post_init__(self) -> None:
        self._orders: dict[int, Order] = {}
        if decoding := self.shared_decoding:
            for cache in decoding.caches:
                # A lane has one image open, and workers that are ahead may have begun its next.
                cache.allow(2.5 * self.lane_count * decoding.image_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_orders": {}}

    @property
    def identity(self) -> list[Any]:
        return ["shuffle", str(self.seed), self.lane_count, self.parent.identity]

    @cached_property
    def lane_count(self) -> int:
        image_bytes = decoding.image_bytes if (decoding := self.shared_decoding) else 0
        most = max(len(self.block_sizes) // _SHARDS_PER_LANE, _USUAL_LANES)
        fitting = (lanes for lanes in _DEFAULT_LANES if lanes <= most and lanes * image_bytes <= _OPEN_IMAGE_BYTES)
        return self.lanes or next(fitting, _DEFAULT_LANES[-1])

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._order(cycle)[position], cycle

    def locate_all(self, positions: np.ndarray, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = np.empty_like(positions)
        for cycle in np.unique(cycles).tolist():
            places[cycles == cycle] = self._order(cycle).take(positions[cycles == cycle])
        return places, cycles

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        for block, start, stop in self._order(cycle).spans():
            if shard := self.remote_shard(block):
                yield ShardSpan(start, stop, start % self.lane_count, self.lane_count, shard)

    def unshuffled(self) -> Stage:
        return self.parent.unshuffled()

    def _order(self, cycle: int) -> Order:
        if (order := self._orders.get(cycle)) is None:
            if len(self._orders) >= _ORDERS_KEPT:
                self._orders.clear()
            arguments = self.block_sizes, self.lane_count, key_of(self.seed, cycle)
            order = GroupedOrder(*arguments, self.parent.group_lengths) if self.shared_decoding else Order(*arguments)
            self._orders[cycle] = order
        return order


@dataclass(eq=False)
class Repeated(Stage):
    """Each copy is a cycle of its own, so a shuffle beneath the repeat gives it a new order."""

    parent: Stage
    times: int
    only_reorders = True

    @property
    def identity(self) -> list[Any]:
        return ["repeat", self.times, self.parent.identity]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return np.tile(self.parent.block_sizes, self.times)

    def locate(self, position: Any, cycle: Any) -> tuple[Stage, Any, Any]:
        copy, position = divmod(position, self.parent.length)
        return self.parent, position, cycle * self.times + copy

    def locate_all(self, positions: np.ndarray, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.locate(positions, cycles)[1:]

    def locate_block(self, block: int) -> tuple[Stage, int]:
        return self.parent, block % len(self.parent.block_sizes)

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        for copy in range(self.times):
            for span in self.parent.spans(cycle * self.times + copy):
                yield span.moved(copy * self.parent.length)

    def pushed_to(self) -> Iterator[tuple[Stage, int]]:
        return ((stage, times * self.times) for stage, times in self.parent.pushed_to())

    def unshuffled_position(self, position: int, cycle: int) -> int:
        copy = position // self.parent.length
        return copy * self.parent.unshuffled_length + super().unshuffled_position(position, cycle)


@dataclass(eq=False)
class RepeatedTogether(Repeated):
    """The copies of a sample follow one another, and share one decoding. A later shuffle keeps them together."""

    has_table = False
    contains_mix = True

    def __post_init__(self) -> None:
        self._cache = DecodeCache.of_images(self.times)

    @property
    def identity(self) -> list[Any]:
        return ["repeat together", self.times, self.parent.identity]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return self.parent.block_sizes * self.times

    @cached_property
    def lane_count(self) -> int:
        return self.parent.lane_count * self.times

    @cached_property
    def image_caches(self) -> tuple[DecodeCache, ...]:
        return *self.parent.image_caches, self._cache

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, position // self.times, cycle

    def item(self, position: int, cycle: int, context: Context) -> Any:
        return super().item(position, cycle, replace(context, _decode_cache=context._decode_cache or self._cache))

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        times = self.times
        for start, stop, phase, lanes, files in self.parent.spans(cycle):
            for copy in range(times):
                yield ShardSpan(start * times, stop * times, phase * times + copy, lanes * times, files)

    def unshuffled(self) -> Stage:
        return Repeated(self.parent.unshuffled(), self.times)

    def unshuffled_position(self, position: int, cycle: int) -> int:
        copy = position % self.times
        return copy * self.parent.unshuffled_length + Stage.unshuffled_position(self, position, cycle)
