"""The stages that give one parent's samples in another order, several times, or only some of them."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from hfvision.data.item import Item
from hfvision.streams.decode_cache import DecodeCache
from hfvision.streams.order import GroupedOrder, Order
from hfvision.streams.stages.base import ShardSpan, Stage, StoredColumns
from hfvision.targets.base import Facts
from hfvision.transforms.base import Context
from hfvision.utils import key_of

_ROWS_FOR_AN_ITEM = 200  # about so many rows of a column take as long as one item

_ORDERS_KEPT = 4
_DEFAULT_LANES = (64, 32, 16, 8, 4, 3, 2)
_USUAL_LANES = 16
_SHARDS_PER_LANE = 16
_OPEN_IMAGE_BYTES = 600 * 10**6


class Subset(Stage):
    """Block b holds the parent's block b, with each sample as many times as `copies(b)` says."""

    stops_reordering = True

    def __init__(self, parent: Stage, copies: Callable[[int], np.ndarray]) -> None:
        self.parent = parent
        sizes = parent.block_sizes
        self._rows = [np.arange(size, dtype=np.int32).repeat(copies(block)) for block, size in enumerate(sizes)]
        self.block_sizes = np.array([len(rows) for rows in self._rows], np.int64)

    @property
    def identity(self) -> list[Any]:
        digest = hashlib.sha256(self.block_sizes.tobytes())
        for rows in self._rows:
            digest.update(rows.tobytes())
        return ["pick", digest.hexdigest(), self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        block, number = self.blocks.find(position)
        return self.parent, self.parent.blocks.starts.item(block) + self._rows[block].item(number), cycle

    def table(self, block: int, columns: Sequence[str]) -> StoredColumns:
        return {name: values[self._rows[block]] for name, values in self.parent.table(block, columns).items()}

    def facts(self, block: int, names: Collection[str]) -> Facts:
        return {name: values.take(self._rows[block]) for name, values in self.parent.facts(block, names).items()}

    def group_lengths(self, block: int) -> np.ndarray:
        return np.diff(self._rows[block].searchsorted(self.parent.group_lengths(block).cumsum()), prepend=0)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        return _images_in(self)


class Selection(Stage):
    """The parent's samples at (N,) `positions`, in that order. Each keeps the draws of its entry in `seed_positions`.

    A block is a stretch of them that lies in one block of the parent.
    """

    stops_reordering = True

    def __init__(self, parent: Stage, positions: np.ndarray, seed_positions: np.ndarray) -> None:
        self.parent = parent
        self._positions = positions
        self._seed_positions = seed_positions
        parent_blocks = parent.blocks.starts.searchsorted(positions, "right") - 1
        self.block_sizes = _stretch_lengths(parent_blocks)
        self._parent_blocks = parent_blocks[self.blocks.starts]

    @classmethod
    def of(cls, stage: Stage, positions: np.ndarray, cycle: int) -> "Selection":
        """The samples that `stage` has at these positions in that cycle."""
        parent = stage.unshuffled()
        stored = positions
        if parent is not stage:
            stored = np.array([stage.unshuffled_position(own, cycle) for own in positions.tolist()], np.int64)
        return cls(parent, stored, stage.seed_position(positions))

    @property
    def identity(self) -> list[Any]:
        return ["select", hashlib.sha256(self._positions.tobytes()).hexdigest(), self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._positions.item(position), cycle

    def seed_position(self, position: Any) -> Any:
        return self._seed_positions[position]

    def locate_block(self, block: int) -> tuple[Stage, int]:
        return self.parent, self._parent_blocks.item(block)

    def table(self, block: int, columns: Sequence[str]) -> StoredColumns:
        return {name: values[self._rows(block)] for name, values in super().table(block, columns).items()}

    def facts(self, block: int, names: Collection[str]) -> Facts:
        if self.block_sizes[block] * _ROWS_FOR_AN_ITEM < self.parent.block_sizes[self._parent_blocks[block]]:
            return self.facts_of_items(block, names)
        return {name: values.take(self._rows(block)) for name, values in super().facts(block, names).items()}

    def group_lengths(self, block: int) -> np.ndarray:
        return _stretch_lengths(super().group_lengths(block).cumsum().searchsorted(self._rows(block), "right"))

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        return _images_in(self)

    def unshuffled(self) -> Stage:
        order = self._positions.argsort(kind="stable")
        return Selection(self.parent, self._positions[order], self._seed_positions[order])

    def unshuffled_position(self, position: int, cycle: int) -> int:
        return self._ranks.item(position)

    @cached_property
    def _ranks(self) -> np.ndarray:
        return self._positions.argsort(kind="stable").argsort()

    def _rows(self, block: int) -> np.ndarray:
        """Where the block's samples are in the parent's block."""
        start, parent_start = self.blocks.starts[block], self.parent.blocks.starts[self._parent_blocks[block]]
        return self._positions[start : start + self.block_sizes[block]] - parent_start


def _stretch_lengths(numbers: np.ndarray) -> np.ndarray:
    """Of the stretches of equal values in (N,) numbers from 0."""
    return np.diff(np.flatnonzero(np.diff(numbers, prepend=-1)), append=len(numbers))


def _images_in(subset: Stage) -> Iterator[tuple[Hashable, Item[Any]]]:
    samples = (subset.raw_item(position, 0) for position in range(subset.length))
    kept = {key for sample in samples for key in (sample.key, sample.source_key)}  # a stored tile is a whole image
    return ((origin, item) for origin, item in subset.parent.whole_images() if item.key in kept)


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
