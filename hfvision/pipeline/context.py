"""What a transform is told about the sample that it works on."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.random.bit_generator import ISpawnableSeedSequence

_NUMBERS = struct.Struct("<3Q")


@dataclass(slots=True)
class Context:
    """The random generator and the epoch that `Transform.plan` gets for one sample.

    Attributes:
        rng: The sample's NumPy generator. A transform that draws only from it resumes exactly.
        epoch: The epoch of the training, from 0. It is None in a WebDataset pipeline, which knows of no epochs.
    """

    rng: np.random.Generator
    epoch: int | None
    # Gives another sample to mix with, which has been through the steps so far.
    _draw_partner: Callable[[], Any] | None = None
    # For the stages of a stream: the sample's place in the epoch, and where decoded images are shared.
    _place: Any = None
    _decode_cache: Any = None

    def _with_partners(self, draw: Callable[[], Any]) -> "Context":
        return Context(self.rng, self.epoch, draw, self._place, self._decode_cache)

    def _after(self, step: Callable[[Any, "Context"], Any]) -> "Context":
        """The context of the step that follows this one."""
        draw = self._draw_partner
        return self if draw is None else self._with_partners(lambda: step(draw(), self))


def sample_rng(seed: int, epoch: int, position: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_Seed(_NUMBERS.pack(seed % 2**64, epoch, position))))  # type: ignore[arg-type]


def seed_words(seed: int, epoch: int, positions: Iterable[int]) -> np.ndarray:
    """(B, 4) uint64, from which the generators of those samples start."""
    states = (_state(_NUMBERS.pack(seed % 2**64, epoch, position)) for position in positions)
    return np.frombuffer(b"".join(states), np.uint64).reshape(-1, 4)


def _state(numbers: bytes) -> bytes:
    return xxhash.xxh3_128_digest(numbers) + xxhash.xxh3_128_digest(numbers, 1)


class _Seed(ISpawnableSeedSequence):
    """A cheap replacement for NumPy's SeedSequence, which takes as long as planning a small sample."""

    def __init__(self, numbers: bytes) -> None:
        self._numbers, self._spawned = numbers, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(_state(self._numbers), dtype, n_words)

    def spawn(self, n_children: int) -> list[Any]:
        first, self._spawned = self._spawned, self._spawned + n_children
        return [_Seed(self._numbers + child.to_bytes(8)) for child in range(first, self._spawned)]
