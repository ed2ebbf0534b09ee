"""The stages that take from several parents: one after another, or in proportions that a resumed run may change."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.item import Item
from hfvision.streams.stages.base import Partition, ShardSpan, Stage, Traits, inherit_traits
from hfvision.streams.stages.select import Shuffled
from hfvision.streams.stages.weighted import Sampled
from hfvision.targets.registry import ViewSet
from hfvision.transforms.base import Context
from hfvision.utils import GOLDEN, key_of


@dataclass(eq=False)
class Concatenated(Stage):
    """The samples of several parts, one part after another."""

    parts: tuple[Stage, ...]

    @property
    def parents(self) -> tuple[Stage, ...]:
        return self.parts

    def with_parents(self, parents: Sequence[Stage]) -> Stage:
        return self if tuple(parents) == self.parts else replace(self, parts=tuple(parents))

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parts, only_reorders=True)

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

    def _route(self, position: int, cycle: int) -> tuple[int, Stage, int, int]:
        """Return the number of the part that has this sample, and what `locate` does."""
        number, position = self._positions.find(position)
        return number, self.parts[number], position, cycle

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self._route(position, cycle)[1:]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        number, part, position, cycle = self._route(position, cycle)
        return _from_source(part.item(position, cycle, context), number)

    def raw_item(self, position: int, cycle: int) -> Any:
        number, part, position, cycle = self._route(position, cycle)
        return _from_source(part.raw_item(position, cycle), number)

    def locate_block(self, block: int) -> tuple[Stage, int]:
        number, block = self._block_numbers.find(block)
        return self.parts[number], block

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        for part, start in zip(self.parts, self._positions.starts.tolist(), strict=True):
            yield from (span.shift(start) for span in part.spans(cycle))

    def unshuffled_position(self, position: int, cycle: int) -> int:
        number, part, position, cycle = self._route(position, cycle)
        return self._stored_starts[number] + part.unshuffled_position(position, cycle)

    @cached_property
    def _stored_starts(self) -> list[int]:
        return [0, *accumulate(part.unshuffled().length for part in self.parts)]


def _from_source(sample: Any, number: int) -> Any:
    """Note in a sample that has just been made which part it comes from."""
    for item in sample.by_place().values() if isinstance(sample, ViewSet) else (sample,):
        if isinstance(item, Item) and item.provenance.source != number:
            item.provenance = item.provenance._replace(source=number)
    return sample


@dataclass(eq=False)
class Mixed(Concatenated):
    """A mix, in which each part gives its share of a cycle, and goes on in the next one where it stopped.

    Think of the shares laid end to end, and dealt to the lanes in turn. Each lane then interleaves its parts evenly,
    each in its own order. So a lane here is one lane in every part. Without `weights`, each part gives all it has.
    """

    weights: tuple[float, ...] | None
    given_length: int | None

    @cached_property
    def traits(self) -> Traits:
        passes = 1 if self.weights is None else None
        return inherit_traits(self.parts, only_reorders=True, passes=passes, has_columns=False, is_interleaved=True)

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

    def _route(self, position: int, cycle: int) -> tuple[int, Stage, int, int]:
        number, place = self._find_in_shares(position, cycle)
        part = self.parts[number]
        part_cycle, part_position = divmod(cycle * self.shares[number] + place, part.length)
        return number, part, part_position, part_cycle

    def _find_in_shares(self, position: int, cycle: int) -> tuple[int, int]:
        """Return the part that has this position, and which sample of its share this is."""
        turn, phase = divmod(position, self.lane_count)
        return next((part, place) for part, place, is_due in self._deal(turn, phase, cycle) if is_due)

    def next_in_lanes(self, position: int, cycle: int) -> list[tuple[int, ...]]:
        """Return for each part which sample of its share each lane takes next, from a position on."""
        lanes = self.lane_count
        by_lane = []
        for phase in range(lanes):
            next_turn = -((phase - position) // lanes)
            by_lane.append([place for _, place, _ in self._deal(next_turn, phase, cycle)])
        return list(zip(*by_lane, strict=True))

    def _deal(self, turn: int, phase: int, cycle: int) -> Iterator[tuple[int, int, bool]]:
        """Yield each part with its next sample in a lane. The first that is due has the turn."""
        lanes = self.lane_count
        *begins, end = (-((phase - start) // lanes) for start in self._share_starts)
        for part, (begin, following) in enumerate(zip(begins, [*begins[1:], end], strict=True)):
            # Bresenham's line, begun at another point in each lane so that every batch has the proportions too.
            count = following - begin
            left = max(end - begin, 1)
            head_start = (key_of(cycle, part) + phase * GOLDEN) % 2**64 * left // 2**64
            earlier, rest = divmod(turn * count + head_start, left)
            yield part, (begin + earlier) * lanes + phase - self._share_starts[part], rest + count >= left
            turn -= earlier

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        shares = zip(self.parts, self.shares, strict=True)
        return self.spread([_spans_between(part, cycle * share, (cycle + 1) * share) for part, share in shares])

    def spread(self, of_shares: Sequence[Iterator[ShardSpan]]) -> Iterator[ShardSpan]:
        """Move the spans within each part's share to their positions in the mix."""
        lanes = self.lane_count
        for spans, share, start in zip(of_shares, self.shares, self._share_starts, strict=False):
            for span in spans:
                span_lanes = 1 if lanes % span.lanes else span.lanes
                # A lane may be a turn or two ahead of the even pace, or behind it.
                begin = max((span.start - lanes) * self.length // share, 0)
                end = min((span.stop + lanes) * self.length // share, self.length)
                yield ShardSpan(begin, end, (span.phase + start) % span_lanes, span_lanes, span.files)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        if any(share < part.length for share, part in zip(self.shares, self.parts, strict=True)):
            raise ValueError("An epoch of this mix leaves images out, which would count as missed. Use concat.")
        return super().whole_images()

    def unshuffled(self) -> Stage:
        return Concatenated(tuple(part.unshuffled() for part in self.parts))


def shuffle_stage(stage: Stage, seed: int, lanes: int | None) -> Stage:
    """Shuffle a stage in place of any earlier shuffle. A mix keeps its proportions, so its parts are shuffled."""
    if not stage.traits.is_interleaved:
        return Shuffled(stage.unshuffled(), seed, lanes)
    if isinstance(stage, Sampled):
        return stage.reseeded(seed, lanes)
    if not isinstance(stage, Concatenated):
        return stage.with_parents([shuffle_stage(stage.parent, seed, lanes)])
    parts = tuple(shuffle_stage(part, key_of(seed, number), lanes) for number, part in enumerate(stage.parts))
    return stage.with_parents(parts) if isinstance(stage, Mixed) else Mixed(parts, None, None)


def _spans_between(part: Stage, first: int, stop: int) -> Iterator[ShardSpan]:
    """Yield the spans from `first` to before `stop` of the part's cycles laid end to end, counted from `first`."""
    if first == stop:
        return
    for cycle in range(first // part.length, (stop - 1) // part.length + 1):
        spans = (span.shift(cycle * part.length - first) for span in part.spans(cycle))
        yield from (span for span in spans if span.stop > 0 and span.start < stop - first)


class Remainder(NamedTuple):
    """What is left of a part's cycles from `cycle` on, when they are laid end to end.

    Attributes:
        start: The first index that has not been used.
        used: The later indexes that have been, in rising order. Lanes do not advance quite evenly.
        earlier: The part as it was in the first of those cycles, where it has had an append since.
    """

    cycle: int = 0
    start: int = 0
    used: tuple[int, ...] = ()
    earlier: tuple[Stage, ...] = ()

    def index_after(self, number: int) -> int:
        """Return the index of the sample that is left after `number` others."""
        index = self.start + number
        if not self.used or index >= self.used[-1]:
            return index + len(self.used)
        for used in self.used:
            index += used <= index
        return index

    def locate(self, index: int, part: Stage) -> tuple[Stage, int, int]:
        """Return the part as it was at an index, with the position and the cycle there."""
        for cycle, stage in enumerate(self.earlier, self.cycle):
            if index < stage.length:
                return stage, index, cycle
            index -= stage.length
        cycles, position = divmod(index, part.length)
        return part, position, self.cycle + len(self.earlier) + cycles

    def after(self, first: int, further: list[int], part: Stage) -> "Remainder":
        """Use up the `first` samples that are left, and those with the numbers `further`.

        Every cycle that has been begun is in `earlier` then, so that it ends with the rows that it began with.
        """
        if not part.length:
            return self
        start = self.index_after(first)
        used = sorted({index for index in self.used if index > start}.union(map(self.index_after, further)))
        _, position, cycle = self.locate(start, part)
        shift = start - position
        begun = []
        index = shift
        while index <= max(used, default=start - 1):
            begun.append(self.locate(index, part)[0])
            index += begun[-1].length
        return Remainder(cycle, position, tuple(index - shift for index in used), tuple(begun))

    def spans(self, first: int, stop: int, part: Stage) -> Iterator[ShardSpan]:
        """Yield the spans of the samples with the numbers from `first` to before `stop`, counted from `first`."""
        begin = index = self.start + len(self.used) + first
        while index < begin + stop - first:
            stage, position, cycle = self.locate(index, part)
            taken = min(stage.length - position, begin + stop - first - index)
            offset = cycle * stage.length + position
            yield from (span.shift(index - begin) for span in _spans_between(stage, offset, offset + taken))
            index += taken


@dataclass(eq=False)
class ResumedMix(Mixed):
    """A mix that takes `remainders` of its parts from the last `rest` positions of `first_cycle` on."""

    first_cycle: int
    rest: int
    remainders: tuple[Remainder, ...]

    @cached_property
    def _rest(self) -> Mixed:
        return Mixed(self.parts, tuple(self.shares), self.rest)

    def _counted(self, cycle: int) -> tuple[Mixed, list[int]]:
        """Return the mix that deals a cycle's positions, and how many samples each part has given before it."""
        if cycle == self.first_cycle:
            return self._rest, [0] * len(self.parts)
        shares = zip(self._rest.shares, self.shares, strict=True)
        return self, [of_rest + (cycle - self.first_cycle - 1) * share for of_rest, share in shares]

    def _route(self, position: int, cycle: int) -> tuple[int, Stage, int, int]:
        if cycle < self.first_cycle:
            return super()._route(position, cycle)
        mix, before = self._counted(cycle)
        # Only the partners of a mosaic lie before the rest, and any sample will do for those.
        number, place = mix._find_in_shares((position - self.length) % mix.length, cycle)
        remainder = self.remainders[number]
        return number, *remainder.locate(remainder.index_after(before[number] + place), self.parts[number])

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        if cycle < self.first_cycle:
            return super().spans(cycle)
        mix, before = self._counted(cycle)
        of_parts = [
            remainder.spans(given, given + share, part)
            for remainder, given, share, part in zip(self.remainders, before, mix.shares, self.parts, strict=True)
        ]
        return (span.shift(self.length - mix.length) for span in mix.spread(of_parts))


def remainders_at(mix: Mixed, position: int, cycle: int) -> tuple[Remainder, ...]:
    """Work out what is left of each part when a mix has given everything before a position of a cycle."""
    remainders = (Remainder(),) * len(mix.parts)
    dealer = mix
    before = [cycle * share for share in mix.shares]
    if isinstance(mix, ResumedMix) and cycle >= mix.first_cycle:
        remainders = mix.remainders
        dealer, before = mix._counted(cycle)
    following = dealer.next_in_lanes(position - mix.length + dealer.length, cycle)
    left = []
    for number, next_places in enumerate(following):
        lanes = len(next_places)
        first = min(*next_places, dealer.shares[number])
        further = [place for next_place in next_places for place in range(next_place - lanes, first, -lanes)]
        numbers = [before[number] + place for place in further]
        left.append(remainders[number].after(before[number] + first, numbers, mix.parts[number]))
    return tuple(left)
