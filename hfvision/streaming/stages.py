"""The stages of a stream. Each finds the item at a position, in any epoch, by asking the stage before it."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hfvision.hashing import key_of
from hfvision.pipeline.functions import run_step
from hfvision.pipeline.transform import Transform
from hfvision.shards.rows import to_item
from hfvision.sources.opening import RowSource
from hfvision.streaming.classes import Relabeling
from hfvision.streaming.decode_cache import DecodedImages
from hfvision.streaming.order import Order, RunOrder

_ORDERS_KEPT = 4
_DEFAULT_LANES = (64, 32, 16, 8, 4, 3, 2)
_USUAL_LANES = 16
_SHARDS_PER_LANE = 16
_OPEN_IMAGE_BYTES = 600 * 10**6
UNLABELLED = -2

Draws = np.random.Generator | None
"""The sample's random generator. None asks for the item as it is before any transform."""


@dataclass(frozen=True)
class Runs:
    """Tells a shuffle which neighbouring samples are tiles of one image, and so belong together.

    Attributes:
        lengths: The number of samples of each image in a block.
        image_bytes: What the image of an average sample takes when it is decoded.
        sample_bytes: The decoded bytes that fall to one sample.
        caches: Where the decoded images are.
    """

    lengths: Callable[[int], np.ndarray]
    image_bytes: float
    sample_bytes: float
    caches: tuple[DecodedImages, ...]


class Stage(Protocol):
    @property
    def runs(self) -> Runs | None: ...

    @property
    def block_sizes(self) -> np.ndarray:
        """(S,) int64: the samples, as consecutive blocks that are each read from one shard."""

    @property
    def lane_count(self) -> int:
        """Positions that are a multiple of this apart are read from the same few shards."""

    @property
    def identity(self) -> list[Any]:
        """Plain values that tell this stage's samples and their order from any other's. Saved states rely on them."""

    def item(self, position: int, epoch: int, rng: Draws) -> Any: ...


class Blocks:
    """Finds a position among consecutive blocks of the given (S,) sizes."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.starts = sizes.cumsum() - sizes
        self._searched = self.starts.astype(np.int64).data

    def __reduce__(self) -> tuple[Any, ...]:
        return _blocks_at, (self.starts,)

    def find(self, position: int) -> tuple[int, int]:
        """The block, and the position within it."""
        block = bisect_right(self._searched, position) - 1
        return block, position - self._searched[block]


def _blocks_at(starts: np.ndarray) -> Blocks:
    return Blocks(np.diff(starts, append=starts[-1:]))


@dataclass(frozen=True)
class Rows:
    source: RowSource
    runs = None
    lane_count = 1

    @property
    def block_sizes(self) -> np.ndarray:
        return self.source.shard_rows

    @property
    def identity(self) -> list[Any]:
        return ["rows", self.source.identity]

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.block_sizes)

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        return to_item(self.source.row(*self._blocks.find(position)), self.source.metainfo)

    def column(self, block: int, name: str) -> np.ndarray:
        """The `height`, `width` or `label` of each sample of a block."""
        values = self.source.column(block, name).fill_null(-1).to_numpy()
        return np.where(values < 0, UNLABELLED, values)


@dataclass(frozen=True)
class SameBlocks:
    before: Any

    @property
    def block_sizes(self) -> np.ndarray:
        return self.before.block_sizes

    @property
    def runs(self) -> Runs | None:
        return self.before.runs

    @property
    def lane_count(self) -> int:
        return self.before.lane_count

    @property
    def identity(self) -> list[Any]:
        return self.before.identity


@dataclass(frozen=True)
class Mapped(SameBlocks):
    step: Transform

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        item = self.before.item(position, epoch, rng)
        if rng is None:
            return item
        return run_step(self.step, item, rng)


@dataclass(frozen=True)
class Relabeled(SameBlocks):
    relabeling: Relabeling

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        return self.relabeling(self.before.item(position, epoch, rng))

    def column(self, block: int, name: str) -> np.ndarray:
        values = self.before.column(block, name)
        return (
            np.where(values == UNLABELLED, values, self.relabeling.labels[values.clip(0)])
            if name == "label"
            else values
        )


@dataclass(frozen=True)
class Repeated:
    before: Stage
    times: int

    @property
    def block_sizes(self) -> np.ndarray:
        return np.tile(self.before.block_sizes, self.times)

    @property
    def runs(self) -> Runs | None:
        runs, blocks = self.before.runs, len(self.before.block_sizes)
        return runs and replace(runs, lengths=lambda block: runs.lengths(block % blocks))

    @property
    def lane_count(self) -> int:
        return self.before.lane_count

    @property
    def identity(self) -> list[Any]:
        return ["repeat", self.times, self.before.identity]

    @cached_property
    def once(self) -> int:
        return int(self.before.block_sizes.sum())

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        copy, position = divmod(position, self.once)
        # Each copy is an epoch of its own, so a shuffle before the repeat gives it a new order.
        return self.before.item(position, epoch * self.times + copy, rng)


@dataclass(frozen=True)
class Shuffled(SameBlocks):
    """Without `lanes`, there are more for many shards, but no more than keep the decoded images of tiles in bounds."""

    seed: int
    lanes: int | None
    _orders: dict[int, Order] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        runs = self.before.runs
        for cache in runs.caches if runs else ():
            # A lane has one image open, and workers that are ahead may have begun its next.
            cache.allow(2.5 * self.lane_count * runs.image_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_orders": {}}

    @property
    def runs(self) -> None:
        return None

    @property
    def identity(self) -> list[Any]:
        return ["shuffle", str(self.seed), self.lane_count, self.before.identity]

    @cached_property
    def lane_count(self) -> int:
        image_bytes = self.before.runs.image_bytes if self.before.runs else 0
        most = max(len(self.block_sizes) // _SHARDS_PER_LANE, _USUAL_LANES)
        fitting = (lanes for lanes in _DEFAULT_LANES if lanes <= most and lanes * image_bytes <= _OPEN_IMAGE_BYTES)
        return self.lanes or next(fitting, _DEFAULT_LANES[-1])

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        return self.before.item(self.order(epoch)[position], epoch, rng)

    def order(self, epoch: int) -> Order:
        if (order := self._orders.get(epoch)) is None:
            if len(self._orders) >= _ORDERS_KEPT:
                self._orders.clear()
            runs, arguments = self.before.runs, (self.block_sizes, self.lane_count, key_of(self.seed, epoch))
            order = self._orders[epoch] = RunOrder(*arguments, runs.lengths) if runs else Order(*arguments)
        return order


@dataclass(frozen=True)
class Joined:
    parts: tuple[Stage, ...]

    @property
    def block_sizes(self) -> np.ndarray:
        return np.concatenate([part.block_sizes for part in self.parts])

    @property
    def runs(self) -> Runs | None:
        parts = [(part.runs, part.block_sizes) for part in self.parts]
        if not (tiled := [runs for runs, _ in parts if runs]):
            return None
        owners = Blocks(np.array([len(sizes) for _, sizes in parts]))

        def lengths(block: int) -> np.ndarray:
            part, block = owners.find(block)
            runs, sizes = parts[part]
            return runs.lengths(block) if runs else np.ones(sizes[block], np.int32)

        sizes = max(runs.image_bytes for runs in tiled), max(runs.sample_bytes for runs in tiled)
        return Runs(lengths, *sizes, tuple(cache for runs in tiled for cache in runs.caches))

    @cached_property
    def lane_count(self) -> int:
        return max(part.lane_count for part in self.parts)

    @property
    def identity(self) -> list[Any]:
        return ["concat", *(part.identity for part in self.parts)]

    @cached_property
    def _parts(self) -> Blocks:
        return Blocks(np.array([part.block_sizes.sum() for part in self.parts]))

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        part, position = self._parts.find(position)
        return self.parts[part].item(position, epoch, rng)
