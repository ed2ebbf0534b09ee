"""The stages that keep some samples of a parent, which has the same order in every cycle."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hfvision.items.item import Item
from hfvision.streaming.stages.base import Stage, Table
from hfvision.targets.base import Facts

_ROWS_FOR_AN_ITEM = 200  # about so many rows of a column take as long as one item


class Subset(Stage):
    """Block b holds the parent's block b, with each sample as many times as `copies(b)` says."""

    stops_reordering = True

    def __init__(self, parent: Stage, copies: Callable[[int], np.ndarray]) -> None:
        self.parent, sizes = parent, parent.block_sizes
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

    def table(self, block: int, columns: Sequence[str]) -> Table:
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
        self.parent, self._positions, self._seed_positions = parent, positions, seed_positions
        parent_blocks = parent.blocks.starts.searchsorted(positions, "right") - 1
        self.block_sizes = _stretch_lengths(parent_blocks)
        self._parent_blocks = parent_blocks[self.blocks.starts]

    @classmethod
    def of(cls, stage: Stage, positions: np.ndarray, cycle: int) -> "Selection":
        """The samples that `stage` has at these positions in that cycle."""
        parent, stored = stage.unshuffled(), positions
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

    def table(self, block: int, columns: Sequence[str]) -> Table:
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
