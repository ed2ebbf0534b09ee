"""The stages that give one parent's samples in another order, several times, or only some of them."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np

from hfvision.data.item import Item
from hfvision.streams.order import GroupedOrder, Order
from hfvision.streams.pixel_cache import EvictingCache
from hfvision.streams.stages.base import (
    INDEX_COLUMNS,
    SUBSET_IDENTITY,
    Columns,
    Pinned,
    ShardSpan,
    Stage,
    Traits,
    block_of,
    columns_from_items,
    inherit_traits,
    remote_shard,
)
from hfvision.transforms.base import Context
from hfvision.utils import key_of

_ROWS_FOR_AN_ITEM = 200  # about so many rows of a column take as long as one item

_ORDERS_KEPT = 4
_DEFAULT_LANES = (64, 32, 16, 8, 4, 3, 2)
_USUAL_LANES = 16
_SHARDS_PER_LANE = 16
_OPEN_IMAGE_BYTES = 600 * 10**6


class _Chosen(Pinned):
    """Some of the parent's samples."""

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        samples = (self.raw_item(position, 0) for position in range(self.length))
        kept = {key for sample in samples for key in (sample.key, sample.source_key)}  # a stored tile is a whole image
        return ((origin, item) for origin, item in self.parent.whole_images() if item.key in kept)


class Subset(_Chosen):
    """The parent's samples, each as many times as `copies(block)` says, in the parent's blocks."""

    def __init__(self, parent: Stage, copies: Callable[[int], np.ndarray]) -> None:
        self.parent = parent
        sizes = parent.block_sizes
        self._rows = [np.arange(size, dtype=np.int32).repeat(copies(block)) for block, size in enumerate(sizes)]
        self.block_sizes = np.array([len(rows) for rows in self._rows], np.int64)

    def with_parents(self, parents: Sequence[Stage]) -> Self:
        stage = super().with_parents(parents)
        count = len(stage.parent.block_sizes)
        stage._rows = self._rows[:count]
        stage.block_sizes = self.block_sizes[:count]
        return stage

    @property
    def identity(self) -> list[Any]:
        digest = hashlib.sha256(self.block_sizes.tobytes())
        for rows in self._rows:
            digest.update(rows.tobytes())
        return [SUBSET_IDENTITY, digest.hexdigest(), self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        block, number = self.blocks.find(position)
        return self.parent, self.parent.blocks.starts.item(block) + self._rows[block].item(number), cycle

    def columns(self, block: int, names: Collection[str]) -> Columns:
        return {name: values.take(self._rows[block]) for name, values in self.parent.columns(block, names).items()}

    def group_lengths(self, block: int) -> np.ndarray:
        return np.diff(self._rows[block].searchsorted(self.parent.group_lengths(block).cumsum()), prepend=0)


class Selection(_Chosen):
    """The parent's samples at (N,) `positions`, in that order. Each keeps the draws of its entry in `seed_positions`.

    A block is a stretch of them that lies in one block of the parent.
    """

    def __init__(self, parent: Stage, positions: np.ndarray, seed_positions: np.ndarray) -> None:
        self.parent = parent
        self._positions = positions
        self._seed_positions = seed_positions
        parent_blocks = block_of(parent, positions)
        self.block_sizes = _stretch_lengths(parent_blocks)
        self._parent_blocks = parent_blocks[self.blocks.starts]

    @classmethod
    def of(cls, stage: Stage, positions: np.ndarray, cycle: int) -> "Selection":
        """Select the samples that `stage` has at these positions in that cycle."""
        return cls(*unshuffle(stage, positions, cycle), stage.seed_position(positions))

    @property
    def identity(self) -> list[Any]:
        return ["select", hashlib.sha256(self._positions.tobytes()).hexdigest(), self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._positions.item(position), cycle

    def seed_position(self, position: Any) -> Any:
        return self._seed_positions[position]

    def locate_block(self, block: int) -> tuple[Stage, int]:
        return self.parent, self._parent_blocks.item(block)

    def columns(self, block: int, names: Collection[str]) -> Columns:
        is_short = self.block_sizes[block] * _ROWS_FOR_AN_ITEM < self.parent.block_sizes[self._parent_blocks[block]]
        if is_short and not INDEX_COLUMNS.issuperset(names):
            return columns_from_items(self, block, names)
        return {name: values.take(self._rows(block)) for name, values in super().columns(block, names).items()}

    def group_lengths(self, block: int) -> np.ndarray:
        return _stretch_lengths(super().group_lengths(block).cumsum().searchsorted(self._rows(block), "right"))

    def unshuffled(self) -> Stage:
        order = self._positions.argsort(kind="stable")
        return Selection(self.parent, self._positions[order], self._seed_positions[order])

    def unshuffled_position(self, position: int, cycle: int) -> int:
        return self._ranks.item(position)

    @cached_property
    def _ranks(self) -> np.ndarray:
        return self._positions.argsort(kind="stable").argsort()

    def _rows(self, block: int) -> np.ndarray:
        """Return where the block's samples are in the parent's block."""
        start = self.blocks.starts[block]
        parent_start = self.parent.blocks.starts[self._parent_blocks[block]]
        return self._positions[start : start + self.block_sizes[block]] - parent_start


def unshuffle(stage: Stage, positions: np.ndarray, cycle: int) -> tuple[Stage, np.ndarray]:
    """Return the stage in its stored order, and where that has the samples at (N,) positions of a cycle."""
    stored = stage.unshuffled()
    if stored is stage:
        return stage, positions
    return stored, np.array([stage.unshuffled_position(position, cycle) for position in positions.tolist()], np.int64)


def _stretch_lengths(numbers: np.ndarray) -> np.ndarray:
    """Measure the stretches of equal values in (N,) numbers from 0."""
    return np.diff(np.flatnonzero(np.diff(numbers, prepend=-1)), append=len(numbers))


@dataclass(eq=False)
class Shuffled(Stage):
    """A new order in each cycle. By default, many shards get more lanes, unless tiles hold too many images open."""

    parent: Stage
    seed: int
    lanes: int | None

    def __post_init__(self) -> None:
        if decoding := self.traits.shared_decoding:
            for cache in decoding.caches:
                # A lane has one image open, and workers that are ahead may have begun its next.
                cache.allow(2.5 * self.lane_count * decoding.image_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "order"}

    @property
    def identity(self) -> list[Any]:
        return ["shuffle", str(self.seed), self.lane_count, self.parent.identity]

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents, only_reorders=True, has_columns=False, is_shuffled=True)

    @cached_property
    def lane_count(self) -> int:
        decoding = self.parent.traits.shared_decoding
        image_bytes = decoding.image_bytes if decoding else 0
        most = max(len(self.block_sizes) // _SHARDS_PER_LANE, _USUAL_LANES)
        fitting = (lanes for lanes in _DEFAULT_LANES if lanes <= most and lanes * image_bytes <= _OPEN_IMAGE_BYTES)
        return self.lanes or next(fitting, _DEFAULT_LANES[-1])

    @cached_property
    def order(self) -> Callable[[int], Order]:
        """A function from a cycle to its order."""
        return lru_cache(_ORDERS_KEPT)(partial(_make_order, self.parent, self.lane_count, self.seed))

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self.order(cycle)[position], cycle

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        lanes = self.lane_count
        for block, start, stop in self.order(cycle).spans():
            if shard := remote_shard(self, block):
                yield ShardSpan(start, stop, start % lanes, lanes, shard)

    def unshuffled(self) -> Stage:
        return self.parent.unshuffled()


def _make_order(stage: Stage, lanes: int, seed: int, cycle: int) -> Order:
    arguments = stage.block_sizes, lanes, key_of(seed, cycle)
    return GroupedOrder(*arguments, stage.group_lengths) if stage.traits.shared_decoding else Order(*arguments)


@dataclass(eq=False)
class Repeated(Stage):
    """Copies of the parent, end to end. Each is a cycle of its own, so a shuffle beneath gives it a new order."""

    parent: Stage
    times: int

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents, only_reorders=True, passes=self.times)

    @property
    def identity(self) -> list[Any]:
        return ["repeat", self.times, self.parent.identity]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return np.tile(self.parent.block_sizes, self.times)

    def locate(self, position: Any, cycle: Any) -> tuple[Stage, Any, Any]:
        copy, position = divmod(position, self.parent.length)
        return self.parent, position, cycle * self.times + copy

    def locate_block(self, block: int) -> tuple[Stage, int]:
        return self.parent, block % len(self.parent.block_sizes)

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        for copy in range(self.times):
            for span in self.parent.spans(cycle * self.times + copy):
                yield span.shift(copy * self.parent.length)

    @cached_property
    def _stored_length(self) -> int:
        return self.parent.unshuffled().length

    def unshuffled_position(self, position: int, cycle: int) -> int:
        copy = position // self.parent.length
        return copy * self._stored_length + super().unshuffled_position(position, cycle)


@dataclass(eq=False)
class RepeatedTogether(Repeated):
    """A repeat in which a sample's copies follow one another and share one decoding, even after a shuffle."""

    def __post_init__(self) -> None:
        self._cache = EvictingCache(most_images=self.times)

    @property
    def identity(self) -> list[Any]:
        return ["repeat together", self.times, self.parent.identity]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return self.parent.block_sizes * self.times

    @cached_property
    def traits(self) -> Traits:
        repeated = super().traits
        caches = (*repeated.image_caches, self._cache)
        return replace(repeated, has_columns=False, is_interleaved=True, image_caches=caches)

    @cached_property
    def lane_count(self) -> int:
        return self.parent.lane_count * self.times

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
        return copy * self._stored_length + Stage.unshuffled_position(self, position, cycle)
