"""The stage that draws samples by a weight for each."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hfvision.data.item import Item
from hfvision.streams.stages.base import Pinned, ShardSpan, Stage, Traits, inherit_traits, training_epoch
from hfvision.streams.stages.select import Shuffled, Subset
from hfvision.utils import GOLDEN, key_of, scramble, to_numpy

_CYCLES_KEPT = 4
_DRAWS = 1  # keeps their key apart from that of the order

Weights = Any | Callable[[int], Any]


class Sampled(Pinned):
    """In each cycle, `length` draws with replacement. They are shuffled as any stream is, so few shards are open.

    `weights` are for the samples of `stage` in its cycle `shown`.
    """

    def __init__(self, stage: Stage, shown: int, weights: Weights, length: int, seed: int) -> None:
        self.parent = stage.unshuffled()
        self.block_sizes = np.array([length], np.int64)
        self.seed = seed
        self.lanes: int | None = None
        self._places = None
        if self.parent is not stage:
            self._places = np.array([stage.unshuffled_position(position, shown) for position in range(stage.length)])
        self.follows_function = callable(weights)
        self._weights: Any = weights if self.follows_function else self._checked(weights)
        # Copies of this stage over other parents share the counts, so that `weights_of` reaches them all.
        self._of_pass: list[np.ndarray] = []
        self._counts: dict[int, np.ndarray] = {}
        self._orders: dict[int, tuple[np.ndarray, Stage]] = {}

    def with_parents(self, parents: Any) -> Stage:
        stage: Any = super().with_parents(parents)
        stage._orders = {}
        return stage

    def reseeded(self, seed: int, lanes: int | None) -> Stage:
        stage: Any = self.with_parents(self.parents)
        vars(stage).update(seed=seed, lanes=lanes, _counts={}, _of_pass=[])
        vars(stage).pop("lane_count", None)
        return stage

    @contextmanager
    def weights_of(self, epoch: int) -> Iterator[None]:
        """Ask the function once for all cycles of a pass, of which there are several beneath a mix or a repeat."""
        self._counts.clear()
        self._of_pass.append(self._checked(self._weights(epoch)))
        try:
            yield
        finally:
            self._of_pass.pop()

    @cached_property
    def traits(self) -> Traits:
        return replace(inherit_traits(self.parents), has_columns=False, is_shuffled=True, is_interleaved=True)

    @cached_property
    def lane_count(self) -> int:
        return Shuffled(self.parent, self.seed, self.lanes).lane_count

    @property
    def identity(self) -> list[Any]:
        weights = "" if self.follows_function else hashlib.sha256(np.asarray(self._weights).tobytes()).hexdigest()
        return ["sample", str(self.seed), self.lane_count, self.length, weights, self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        stage = self.drawn(cycle)
        while stage is not self.parent:
            stage, position, cycle = stage.locate(position, cycle)
        return stage, position, cycle

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        return self.drawn(cycle).spans(cycle)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        raise ValueError(
            "An epoch of sample() leaves images out, which would count as missed. Score the stream before it."
        )

    def unshuffled(self) -> Stage:
        return self.parent

    def unshuffled_position(self, position: int, cycle: int) -> int:
        return self.locate(position, cycle)[1]

    def drawn(self, cycle: int) -> Stage:
        """Return the samples of a cycle, in their order."""
        if (counts := self._counts.get(cycle)) is None:
            if len(self._counts) >= _CYCLES_KEPT:
                self._orders.pop(oldest := next(iter(self._counts)), None)
                del self._counts[oldest]
            counts = self._counts[cycle] = self._draw(cycle)
        if cycle not in self._orders or self._orders[cycle][0] is not counts:
            by_block = np.split(counts, self.parent.blocks.starts[1:])
            self._orders = {
                kept_cycle: order for kept_cycle, order in self._orders.items() if kept_cycle in self._counts
            }
            self._orders[cycle] = (
                counts,
                Shuffled(Subset(self.parent, by_block.__getitem__), self.seed, self.lane_count),
            )
        return self._orders[cycle][1]

    def _draw(self, cycle: int) -> np.ndarray:
        """Count how often each of the parent's samples is drawn."""
        weights = self._of_pass[-1] if self._of_pass else self._weights
        weights = self._checked(weights(training_epoch(cycle))) if callable(weights) else weights
        numbers = np.arange(self.length, dtype=np.uint64) * np.uint64(GOLDEN) + np.uint64(
            key_of(self.seed, _DRAWS, cycle)
        )
        ends = weights.cumsum()
        chosen = (ends / ends[-1]).searchsorted((scramble(numbers) >> np.uint64(11)) / 2**53, "right")
        return np.bincount(chosen, minlength=len(weights)).astype(np.int32)

    def _checked(self, given: Any) -> np.ndarray:
        """Check the weights, and return them as float64 for the parent's samples."""
        weights = to_numpy(given).astype(np.float64)
        count = self.parent.length if self._places is None else len(self._places)
        if weights.shape != (count,):
            raise ValueError(f"sample takes one weight for each of the {count} samples, not the shape {weights.shape}.")
        if not (np.isfinite(weights).all() and weights.min(initial=0) >= 0 and weights.any()):
            raise ValueError("The weights of sample are finite numbers of 0 or more, and not all 0.")
        return weights if self._places is None else np.bincount(self._places, weights, self.parent.length)


def sampled_by_function(stage: Stage) -> list[Sampled]:
    """List the stages of a stream whose weights come from a function."""
    itself = [stage] if isinstance(stage, Sampled) and stage.follows_function else []
    return itself + [found for parent in stage.parents for found in sampled_by_function(parent)]
