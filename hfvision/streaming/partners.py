"""Which samples a sample is mixed with.

They are drawn from the positions of the epoch shortly before it, in its own lane. So they are new in each epoch and the
same for any workers and ranks, their shards are open, and each image is needed by a few samples at about one time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from hfvision.items.item import Item
from hfvision.pipeline.context import Context
from hfvision.streaming.stages.base import Stage

POOL = 128
"""So many samples of all lanes together are the candidates at one time."""
_LEAST_POOL = 4  # of one lane
# In a mix of streams, only the samples of the stream that the step is mapped over are candidates.
_FARTHEST = 4096


class Place(NamedTuple):
    """A sample's position in the last stage of its stream. Those with `skip_keys` must not be its partners."""

    stage: Stage
    position: int
    cycle: int
    skip_keys: frozenset[str] = frozenset()

    def within(self, wanted: Stage) -> tuple[int, int] | None:
        """The sample's position and cycle in that stage, if it comes from there."""
        stage, position, cycle, _ = self
        while stage is not wanted and stage.parents:
            stage, position, cycle = stage.locate(position, cycle)
        return (position, cycle) if stage is wanted else None


def partner_distances(stage: Stage) -> tuple[int, int]:
    """How many positions apart the candidates are, and how many there are. A short stream is one lane."""
    lanes = stage.lane_count if stage.length > 2 * max(POOL, _LEAST_POOL * stage.lane_count) else 1
    return lanes, max(POOL // lanes, _LEAST_POOL)


class Partners:
    """Called for each partner of one sample. It gives them as the parent of `mapped` does, and each once if it can."""

    def __init__(self, mapped: Stage, position: int, cycle: int, context: Context, own: Item[Any]) -> None:
        place = context._place
        if place is None or place.within(mapped) is None:
            place = Place(mapped, position, cycle)
        self._mapped, self._place, self._context = mapped, place, context
        self._given, self._keys, self._unused = [(place, position, cycle)], {own.key}, self._candidates()
        self._images = {own.source_key}

    def __call__(self) -> Item[Any]:
        for found in self._unused:
            if (partner := self._item(*found)).key not in self._keys:
                self._given.append(found)
                self._keys.add(partner.key)
                self._images.add(partner.source_key)
                return partner
        return self._item(*self._given[self._context.rng.integers(len(self._given))])

    def _item(self, place: Place, position: int, cycle: int) -> Item[Any]:
        """With its own place, since it may draw partners too."""
        return self._mapped.parent.item(position, cycle, replace(self._context, _place=place))

    def _candidates(self) -> Iterator[tuple[Place, int, int]]:
        place = self._place
        stride, count = partner_distances(place.stage)
        # At the start of an epoch, those after it make up for the ones that are not there.
        before = range(place.position - stride, -1, -stride)
        positions = chain(before, range(place.position + stride, place.stage.length, stride))
        pool = self._context.rng.permutation(list(islice(positions, count))).tolist()
        of_same_images = []
        for found in self._usable(pool):
            if self._mapped.shared_decoding and self._mapped.raw_item(*found[1:]).source_key in self._images:
                of_same_images.append(found)
            else:
                yield found
        yield from chain(of_same_images, self._usable(islice(positions, _FARTHEST)))

    def _usable(self, positions: Iterable[int]) -> Iterator[tuple[Place, int, int]]:
        for position in positions:
            place = self._place._replace(position=position)
            if (found := place.within(self._mapped)) is not None and not (place.skip_keys and self._is_skipped(*found)):
                yield place, *found

    def _is_skipped(self, position: int, cycle: int) -> bool:
        sample = self._mapped.raw_item(position, cycle)
        return sample.key in self._place.skip_keys or sample.source_key in self._place.skip_keys
