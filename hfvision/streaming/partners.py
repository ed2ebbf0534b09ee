"""Which samples a sample is mixed with.

They are drawn from the positions of the epoch shortly before it, in its own lane. So they are new in each epoch and the
same for any workers and ranks, their shards are open, and each image is needed by a few samples at about one time.
"""

from collections.abc import Iterator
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
        self._given, self._keys, self._unused = [(position, cycle)], {own.key}, self._candidates()

    def __call__(self) -> Item[Any]:
        for found in self._unused:
            partner = self._mapped.parent.item(*found, self._context)
            if partner.key not in self._keys:
                self._given.append(found)
                self._keys.add(partner.key)
                return partner
        again = self._given[self._context.rng.integers(len(self._given))]
        return self._mapped.parent.item(*again, self._context)

    def _candidates(self) -> Iterator[tuple[int, int]]:
        place = self._place
        stride, count = partner_distances(place.stage)
        # At the start of an epoch, those after it make up for the ones that are not there.
        before = range(place.position - stride, -1, -stride)
        positions = chain(before, range(place.position + stride, place.stage.length, stride))
        pool = self._context.rng.permutation(list(islice(positions, count))).tolist()
        for position in islice(chain(pool, positions), _FARTHEST):
            found = place._replace(position=position).within(self._mapped)
            if found is not None and not (place.skip_keys and self._is_skipped(*found)):
                yield found

    def _is_skipped(self, position: int, cycle: int) -> bool:
        sample = self._mapped.raw_item(position, cycle)
        return sample.key in self._place.skip_keys or sample.source_key in self._place.skip_keys
