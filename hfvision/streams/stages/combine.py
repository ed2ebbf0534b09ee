"""The stages that take from several parents: one after another, or in fixed proportions."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from hfvision.codecs.encoded import PixelStore
from hfvision.data.item import Item
from hfvision.streams.stages.base import Partition, ShardSpan, Stage
from hfvision.utils import GOLDEN, key_of


@dataclass(eq=False)
class Concatenated(Stage):
    parts: tuple[Stage, ...]
    only_reorders = True

    @property
    def parents(self) -> tuple[Stage, ...]:
        return self.parts

    def with_parents(self, parents: Sequence[Stage]) -> Stage:
        return self if tuple(parents) == self.parts else replace(self, parts=tuple(parents))

    def with_store(self, store: PixelStore) -> Stage:
        return self.with_parents([part.with_store(store) for part in self.parts])

    @property
    def identity(self) -> list[Any]:
        return ["concat", *(part.identity for part in self.parts)]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return np.concatenate([part.block_sizes for part in self.parts])

    @cached_property
    def _positions(self) -> Partition:
        return Partition(np.array([part.length for part in self.parts]))

    @cached_property
    def _block_numbers(self) -> Partition:
        return Partition(np.array([len(part.block_sizes) for part in self.parts]))

    def _find(self, position: int, cycle: int) -> tuple[int, int, int]:
        """As `locate`, with the number of the part."""
        return *self._positions.find(position), cycle

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        number, position, cycle = self._find(position, cycle)
        return self.parts[number], position, cycle

    def locate_block(self, block: int) -> tuple[Stage, int]:
        number, block = self._block_numbers.find(block)
        return self.parts[number], block

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        for part, start in zip(self.parts, self._positions.starts.tolist(), strict=True):
            yield from (span.moved(start) for span in part.spans(cycle))

    def unshuffled_position(self, position: int, cycle: int) -> int:
        number, position, cycle = self._find(position, cycle)
        start = sum(part.unshuffled_length for part in self.parts[:number])
        return start + self.parts[number].unshuffled_position(position, cycle)

    def with_shuffled_parents(self, shuffle: Callable[[Stage, int], Stage], seed: int) -> Stage:
        return Mixed(self._shuffled_parts(shuffle, seed), None, None)

    def _shuffled_parts(self, shuffle: Callable[[Stage, int], Stage], seed: int) -> tuple[Stage, ...]:
        return tuple(shuffle(part, key_of(seed, number)) for number, part in enumerate(self.parts))


@dataclass(eq=False)
class Mixed(Concatenated):
    """Each part gives its share of a cycle, and goes on in the next one where it stopped.

    Think of the shares laid end to end, and dealt to the lanes in turn. Each lane then interleaves its parts evenly,
    each in its own order. So a lane here is one lane in every part. Without `weights`, each part gives all it has.
    """

    weights: tuple[float, ...] | None
    given_length: int | None
    has_table = False
    contains_mix = True

    @cached_property
    def shares(self) -> list[int]:
        """The samples that each part gives to a cycle."""
        lengths = [part.length for part in self.parts]
        if self.weights is None:
            return lengths
        if any(weight and not length for weight, length in zip(self.weights, lengths, strict=True)):
            raise ValueError("A stream in the mix is empty, so it cannot give its share. Leave it out.")
        sums = np.cumsum([0, *self.weights])
        return np.diff(np.rint(sums / sums[-1] * (self.given_length or sum(lengths)))).astype(int).tolist()

    @cached_property
    def _share_starts(self) -> list[int]:
        return [0, *accumulate(self.shares)]

    @cached_property
    def block_sizes(self) -> np.ndarray:
        return np.array([sum(self.shares)], np.int64)

    @property
    def identity(self) -> list[Any]:
        return ["mix", self.shares, *(part.identity for part in self.parts)]

    def _find(self, position: int, cycle: int) -> tuple[int, int, int]:
        number, place = self._find_in_shares(position, cycle)
        own_cycle, own_position = divmod(cycle * self.shares[number] + place, self.parts[number].length)
        return number, own_position, own_cycle

    def _find_in_shares(self, position: int, cycle: int) -> tuple[int, int]:
        """The part, and which sample of its share this is."""
        lanes = self.lane_count
        turn, phase = divmod(position, lanes)
        *begins, end = (-((phase - start) // lanes) for start in self._share_starts)
        for part, (begin, following) in enumerate(zip(begins, [*begins[1:], end], strict=True)):
            # Bresenham's line, begun at another point in each lane so that every batch has the proportions too.
            own = following - begin
            left = end - begin
            head_start = (key_of(cycle, part) + phase * GOLDEN) % 2**64 * left // 2**64
            earlier, rest = divmod(turn * own + head_start, left)
            if rest + own >= left:
                return part, (begin + earlier) * lanes + phase - self._share_starts[part]
            turn -= earlier
        raise IndexError(position)

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        lanes = self.lane_count
        for part, share, start in zip(self.parts, self.shares, self._share_starts, strict=False):
            for span in _spans_between(part, cycle * share, (cycle + 1) * share):
                own_lanes = 1 if lanes % span.lanes else span.lanes
                # A lane may be a turn or two ahead of the even pace, or behind it.
                begin = max((span.start - lanes) * self.length // share, 0)
                end = min((span.stop + lanes) * self.length // share, self.length)
                yield ShardSpan(begin, end, (span.phase + start) % own_lanes, own_lanes, span.files)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        if any(share < part.length for share, part in zip(self.shares, self.parts, strict=True)):
            raise ValueError("An epoch of this mix leaves images out, which would count as missed. Use concat.")
        return super().whole_images()

    def pushed_to(self) -> Iterator[tuple[Stage, int]]:
        if self.weights is not None:
            raise ValueError("The weights of a mix fix its shares. Balance or part each stream before they are mixed.")
        return super().pushed_to()

    def unshuffled(self) -> Stage:
        return Concatenated(tuple(part.unshuffled() for part in self.parts))

    def with_shuffled_parents(self, shuffle: Callable[[Stage, int], Stage], seed: int) -> Stage:
        return self.with_parents(self._shuffled_parts(shuffle, seed))


def _spans_between(part: Stage, first: int, stop: int) -> Iterator[ShardSpan]:
    """Of the samples from `first` to before `stop` of the part's cycles laid end to end. They count from `first`."""
    if first == stop:
        return
    for cycle in range(first // part.length, (stop - 1) // part.length + 1):
        spans = (span.moved(cycle * part.length - first) for span in part.spans(cycle))
        yield from (span for span in spans if span.stop > 0 and span.start < stop - first)
