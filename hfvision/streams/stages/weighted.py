"""The stage that draws samples by a weight for each."""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from hfvision.data.item import Item
from hfvision.streams.stages.base import Pinned, ShardSpan, Stage, Traits, inherit_traits, training_epoch
from hfvision.streams.stages.select import Shuffled, Subset, unshuffle
from hfvision.utils import GOLDEN, key_of, scramble, to_numpy

_CYCLES_KEPT = 4
_DRAWS = 1  # keeps their key apart from that of the order


class Sampled(Pinned):
    """In each cycle, `length` draws with replacement. They are shuffled as any stream is, so few shards are open.

    `weights`, or a function from the epoch to them, are for the samples of `stage` in its cycle `shown`.
    """

    def __init__(self, stage: Stage, shown: int, weights: Any, length: int, seed: int) -> None:
        self.parent, positions = unshuffle(stage, np.arange(stage.length), shown)
        self._positions = None if self.parent is stage else positions  # in the parent, for each weight
        self.block_sizes = np.array([length], np.int64)
        self.seed = seed
        self.lanes: int | None = None
        self.follows_function = callable(weights)
        self._weights: Any = weights if self.follows_function else self._checked(weights)
        # Copies of this stage over other parents share these, so that `weights_of` reaches them all.
        self._of_pass: list[np.ndarray] = []
        self._drawn: dict[int, Shuffled] = {}

    def reseeded(self, seed: int, lanes: int | None) -> Stage:
        stage = self.with_parents(self.parents)
        vars(stage).update(seed=seed, lanes=lanes, _drawn={}, _of_pass=[])
        vars(stage).pop("lane_count", None)
        return stage

    @contextmanager
    def weights_of(self, epoch: int) -> Iterator[None]:
        """Ask the function once for all cycles of a pass, of which there are several beneath a mix or a repeat."""
        self._drawn.clear()
        self._of_pass.append(self._checked(self._weights(epoch)))
        try:
            yield
        finally:
            self._of_pass.pop()

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents, has_columns=False, is_shuffled=True, is_interleaved=True)

    @cached_property
    def lane_count(self) -> int:
        return Shuffled(self.parent, self.seed, self.lanes).lane_count

    @property
    def identity(self) -> list[Any]:
        weights = "" if self.follows_function else hashlib.sha256(np.asarray(self._weights).tobytes()).hexdigest()
        return ["sample", str(self.seed), self.lane_count, self.length, weights, self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        subset, position, _ = self._samples(cycle).locate(position, cycle)
        return self.parent, subset.locate(position, cycle)[1], cycle

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        return self._samples(cycle).spans(cycle)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        raise ValueError(
            "An epoch of sample() leaves images out, which would count as missed. Score the stream before it."
        )

    def unshuffled(self) -> Stage:
        return self.parent

    def unshuffled_position(self, position: int, cycle: int) -> int:
        return self.locate(position, cycle)[1]

    def _samples(self, cycle: int) -> Shuffled:
        """Return the samples of a cycle, in their order."""
        if cycle not in self._drawn:
            if len(self._drawn) >= _CYCLES_KEPT:
                del self._drawn[next(iter(self._drawn))]
            by_block = np.split(self._draw(cycle), self.parent.blocks.starts[1:])
            self._drawn[cycle] = Shuffled(Subset(self.parent, by_block.__getitem__), self.seed, self.lane_count)
        return self._drawn[cycle]

    def _draw(self, cycle: int) -> np.ndarray:
        """Count how often each of the parent's samples is drawn."""
        weights = self._of_pass[-1] if self._of_pass else self._weights
        weights = self._checked(weights(training_epoch(cycle))) if callable(weights) else weights
        key = np.uint64(key_of(self.seed, _DRAWS, cycle))
        bits = scramble(np.arange(self.length, dtype=np.uint64) * np.uint64(GOLDEN) + key)
        uniforms = (bits >> np.uint64(11)) / 2**53
        ends = weights.cumsum()
        chosen = (ends / ends[-1]).searchsorted(uniforms, "right")
        return np.bincount(chosen, minlength=len(weights)).astype(np.int32)

    def _checked(self, given: Any) -> np.ndarray:
        """Check the weights, and return them as float64 for the parent's samples."""
        weights = to_numpy(given).astype(np.float64)
        count = self.parent.length if self._positions is None else len(self._positions)
        if weights.shape != (count,):
            raise ValueError(f"sample takes one weight for each of the {count} samples, not the shape {weights.shape}.")
        if not (np.isfinite(weights).all() and weights.min(initial=0) >= 0 and weights.any()):
            raise ValueError("The weights of sample are finite numbers of 0 or more, and not all 0.")
        return weights if self._positions is None else np.bincount(self._positions, weights, self.parent.length)


def sampled_by_function(stage: Stage) -> list[Sampled]:
    """List the stages of a stream whose weights come from a function."""
    itself = [stage] if isinstance(stage, Sampled) and stage.follows_function else []
    return itself + [found for parent in stage.parents for found in sampled_by_function(parent)]
