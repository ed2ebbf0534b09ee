"""Chooses the other samples that a transform such as `Mosaic` mixes a sample with."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from hfvision.data.item import Item
from hfvision.streams.stages.base import Stage
from hfvision.transforms.base import Context

_POOL = 128  # the candidates for a partner, in all lanes together
_LEAST_POOL = 4  # of one lane
# In a mix of streams, only the samples of the stream that the step is mapped over are candidates.
_FARTHEST = 4096
PARTNERS_CACHED = _POOL + _POOL // 4


class StreamPosition(NamedTuple):
    """A sample's position in the last stage of its stream. Those with `skip_keys` must not be its partners."""

    stage: Stage
    position: int
    cycle: int
    skip_keys: frozenset[str] = frozenset()

    def within(self, wanted: Stage) -> tuple[int, int] | None:
        """Return the sample's position and cycle in that stage, if it comes from there."""
        stage, position, cycle, _ = self
        while stage is not wanted and stage.parents:
            stage, position, cycle = stage.locate(position, cycle)
        return (position, cycle) if stage is wanted else None


def partner_distances(stage: Stage) -> tuple[int, int]:
    """Return how many positions apart the candidates are, and their number. A short stream is one lane."""
    lanes = stage.lane_count
    if stage.length <= 2 * max(_POOL, _LEAST_POOL * lanes):
        lanes = 1
    return lanes, max(_POOL // lanes, _LEAST_POOL)


class Partners:
    """The partners of one sample. Each call gives one as the parent of `mapped` does, and a new one if it can.

    They are drawn from the positions shortly before the sample, in its lane. So they are new in each epoch and the same
    for any workers and ranks, their shards are open, and each image is needed by a few samples at about one time.
    """

    def __init__(self, mapped: Stage, position: int, cycle: int, context: Context, sample: Item[Any]) -> None:
        place = context._place
        if place is None or place.within(mapped) is None:
            place = StreamPosition(mapped, position, cycle)
        self._mapped = mapped
        self._place = place
        self._context = context
        self._given = [(place, position, cycle)]
        self._keys = {sample.key}
        self._images = {sample.source_key}
        self._unused = self._candidates()

    def __call__(self) -> Item[Any]:
        for found in self._unused:
            if (partner := self._item(*found)).key not in self._keys:
                self._given.append(found)
                self._keys.add(partner.key)
                self._images.add(partner.source_key)
                return partner
        return self._item(*self._given[self._context.rng.integers(len(self._given))])

    def _item(self, place: StreamPosition, position: int, cycle: int) -> Item[Any]:
        """Read a partner. It gets its own place, since it may draw partners too."""
        return self._mapped.parent.item(position, cycle, self._context._at(place))

    def _candidates(self) -> Iterator[tuple[StreamPosition, int, int]]:
        """Yield the near positions in random order, those that show an image again last, and then farther ones."""
        place = self._place
        stride, count = partner_distances(place.stage)
        # At the start of an epoch, those after it make up for the ones that are not there.
        before = range(place.position - stride, -1, -stride)
        positions = chain(before, range(place.position + stride, place.stage.length, stride))
        pool = self._context.rng.permutation(list(islice(positions, count))).tolist()
        of_same_images = []
        for found in self._usable_candidates(pool):
            if self._mapped.traits.shared_decoding and self._mapped.raw_item(*found[1:]).source_key in self._images:
                of_same_images.append(found)
            else:
                yield found
        yield from chain(of_same_images, self._usable_candidates(islice(positions, _FARTHEST)))

    def _usable_candidates(self, positions: Iterable[int]) -> Iterator[tuple[StreamPosition, int, int]]:
        for position in positions:
            place = StreamPosition(self._place.stage, position, self._place.cycle, self._place.skip_keys)
            found = place.within(self._mapped)
            if found is not None and not (place.skip_keys and self._is_skipped(*found)):
                yield place, *found

    def _is_skipped(self, position: int, cycle: int) -> bool:
        sample = self._mapped.raw_item(position, cycle)
        return sample.key in self._place.skip_keys or sample.source_key in self._place.skip_keys
