"""The stages of a stream. Each finds the item at a position, in any epoch, by asking the stage before it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hfvision.shards.rows import to_item
from hfvision.streaming.classes import GONE, Relabeling
from hfvision.streaming.decoded import DecodedImages
from hfvision.streaming.order import Order, RunOrder, mix
from hfvision.streaming.sources import RowSource
from hfvision.transforms.base import Transform, run_step

_ORDERS_KEPT = 8
_DEFAULT_LANES = (16, 8, 4, 3, 2)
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

    def item(self, position: int, epoch: int, rng: Draws) -> Any: ...


class Blocks:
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
    runs = None

    @property
    def block_sizes(self) -> np.ndarray:
        return self.source.shard_rows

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


class Selected:
    """The images of a classification stream whose class is not gone."""

    def __init__(self, before: Relabeled) -> None:
        self._before = before
        blocks = range(len(before.block_sizes))
        self._kept = [np.flatnonzero(before.column(block, "label") != GONE).astype(np.int32) for block in blocks]
        self.block_sizes = np.array([len(kept) for kept in self._kept], np.int64)
        self._blocks, self._blocks_before = Blocks(self.block_sizes), Blocks(before.block_sizes)

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        block, number = self._blocks.find(position)
        return self._before.item(self._blocks_before.starts.item(block) + self._kept[block].item(number), epoch, rng)

    def column(self, block: int, name: str) -> np.ndarray:
        return self._before.column(block, name)[self._kept[block]]

    @property
    def runs(self) -> Runs | None:
        return self._before.runs and replace(self._before.runs, lengths=self._run_lengths)

    def _run_lengths(self, block: int) -> np.ndarray:
        assert self._before.runs
        return np.diff(self._kept[block].searchsorted(self._before.runs.lengths(block).cumsum()), prepend=0)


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

    @cached_property
    def _once(self) -> int:
        return int(self.before.block_sizes.sum())

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        copy, position = divmod(position, self._once)
        # Each copy is an epoch of its own, so a shuffle before the repeat gives it a new order.
        return self.before.item(position, epoch * self.times + copy, rng)


@dataclass(frozen=True)
class Shuffled(SameBlocks):
    """Without `lanes`, there are as many as keep the decoded images of tiles within bounds."""

    seed: int
    lanes: int | None
    _orders: dict[int, Order] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        runs = self.before.runs
        for cache in runs.caches if runs else ():
            # A lane has one image open, and workers that are ahead may have begun its next.
            cache.allow(2.5 * self._lanes * runs.image_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_orders": {}}

    @property
    def runs(self) -> None:
        return None

    @property
    def _lanes(self) -> int:
        image_bytes = self.before.runs.image_bytes if self.before.runs else 0
        return self.lanes or next(
            (n for n in _DEFAULT_LANES if n * image_bytes <= _OPEN_IMAGE_BYTES), _DEFAULT_LANES[-1]
        )

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        if (order := self._orders.get(epoch)) is None:
            if len(self._orders) >= _ORDERS_KEPT:
                self._orders.clear()
            runs, arguments = self.before.runs, (self.block_sizes, self._lanes, mix(self.seed, epoch))
            order = self._orders[epoch] = RunOrder(*arguments, runs.lengths) if runs else Order(*arguments)
        return self.before.item(order[position], epoch, rng)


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
    def _parts(self) -> Blocks:
        return Blocks(np.array([part.block_sizes.sum() for part in self.parts]))

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        part, position = self._parts.find(position)
        return self.parts[part].item(position, epoch, rng)


def beneath_order(stage: Stage, change: Callable[[Any], Stage]) -> Stage:
    """Apply `change` below every shuffle, repeat and join, where a position means the same sample in all epochs."""
    if isinstance(stage, Shuffled | Repeated):
        return replace(stage, before=beneath_order(stage.before, change))
    if isinstance(stage, Joined):
        return Joined(tuple(beneath_order(part, change) for part in stage.parts))
    return change(stage)


def has_index(stage: Any) -> bool:
    """For a stage beneath the order: whether its samples are still as the index describes them."""
    return has_index(stage.before) if isinstance(stage, Relabeled) else hasattr(stage, "column")


def unshuffled(stage: Any) -> Any:
    """For a shuffle that follows. An earlier one adds nothing to it, but hides which samples lie together."""
    if isinstance(stage, Shuffled):
        return stage.before
    if isinstance(stage, Joined):
        return Joined(tuple(map(unshuffled, stage.parts)))
    return replace(stage, before=unshuffled(stage.before)) if isinstance(stage, SameBlocks | Repeated) else stage


def shared_images(stage: Stage) -> Runs | None:
    """Of the tiles whose images are decoded once for all workers, if there are any."""
    runs = unshuffled(stage).runs
    return runs if runs and runs.image_bytes else None
