"""The making of one batch, in a worker or in the training process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision import timing
from hfvision.errors import STOPPED, DataError, ShardError, warn
from hfvision.items.rasters import Raster
from hfvision.loading.collation import Allocate, collate, pack
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.stages.base import Stage
from hfvision.targets.batch_fields import BatchFields

_STAND_INS = 24
_STAND_INS_FROM_THE_LANE = 7


class PackedBatch(NamedTuple):
    """A batch without its buffer of `nbytes`. `skipped` has the error of each replaced sample, by its place.

    That is empty for one that was left out by its key.
    """

    fields: BatchFields
    nbytes: int
    skipped: dict[int, str]
    seconds: dict[timing.Work, float]


@dataclass
class BatchJob:
    """Positions past the end of the stream start over. `following` are the rank's next ones, if tiles share images."""

    epoch: int
    positions: Sequence[int]
    skips: bool = False
    following: Sequence[int] = ()
    skip_keys: frozenset[str] = frozenset()

    def make(self, epochs: Epochs, allocate: Allocate) -> tuple[PackedBatch, np.ndarray]:
        try:
            return self._make(epochs, allocate)
        except StopIteration as error:  # from a user's function that runs only as the batch is rendered
            raise RuntimeError(STOPPED) from error

    def _make(self, epochs: Epochs, allocate: Allocate) -> tuple[PackedBatch, np.ndarray]:
        positions = [position % epochs.stage.length for position in self.positions]
        if not any(self._is_left_out(epochs, position) for position in positions):
            try:
                fields, buffer = pack(self._samples(epochs, positions), allocate)
                return PackedBatch(fields, len(buffer), {}, timing.take_seconds()), buffer
            except DataError as error:
                if not self.skips or isinstance(error, ShardError):
                    raise
        found = [self._valid_sample(epochs, position) for position in positions]
        skipped = {place: fault for place, (_, fault) in enumerate(found) if fault is not None}
        fields, buffer = pack([sample for sample, _ in found], allocate)
        return PackedBatch(fields, len(buffer), skipped, timing.take_seconds()), buffer

    def _is_left_out(self, epochs: Epochs, position: int) -> bool:
        if not self.skip_keys:
            return False
        try:
            sample = epochs.raw_item(position, self.epoch)
        except DataError:  # the sample itself will tell
            return False
        return sample.key in self.skip_keys or sample.source_key in self.skip_keys

    @timing.timed("plan")
    def decode_ahead(self, epochs: Epochs) -> None:
        """Decode the images of these tiles that no other worker has begun and, rather than wait for the rest, those of
        the next batches."""

        def image(position: int) -> Raster:
            return epochs.raw_item(position % epochs.stage.length, self.epoch).lazy_image

        with suppress(DataError):  # the batch that has the bad image reports it
            awaited = [own for own in map(image, self.positions) if not own.prepare()]
            for position in self.following:
                awaited = [own for own in awaited if not own.prepare()]
                if not awaited:
                    break
                image(position).prepare()

    @timing.timed("plan")
    def _samples(self, epochs: Epochs, positions: list[int]) -> list[Any]:
        return [epochs.item(position, self.epoch) for position in positions]

    def _valid_sample(self, epochs: Epochs, position: int) -> tuple[Any, str | None]:
        """The sample and None. Or the first stand-in that can take its place, and the error that made it needed."""
        fault, length = None, epochs.stage.length
        places = ((position + distance) % length for distance in (0, *_stand_in_distances(epochs.stage.lane_count)))
        # Where many keys are left out, all of those may be.
        further = ((position + distance) % length for distance in range(1, length if self.skip_keys else 0))
        for place in chain(places, further):
            if self._is_left_out(epochs, place):
                fault = fault or ""
                continue
            try:
                sample = epochs.item(position, self.epoch, stand_in=place)
                if self.skips:
                    collate([sample])
            except DataError as error:
                if not self.skips or isinstance(error, ShardError):
                    raise
                fault = fault or str(error)
            else:
                return sample, fault
        if not fault:
            raise ValueError("skip_keys leaves out every sample of the stream. Keep some.")
        raise DataError(f"{fault} The {_STAND_INS} samples that could stand in for it cannot be read either.")


def _stand_in_distances(lanes: int) -> Iterator[int]:
    """They double with every second try. The first keep to the sample's lane, whose shards are open."""
    for number in range(_STAND_INS):
        distance = lanes * 2 ** (number // 2)
        if number >= _STAND_INS_FROM_THE_LANE:
            yield distance + number
        elif number % 2:
            yield distance + 2 * lanes
        else:
            yield distance


def checked_skip_keys(given: Iterable[str], stage: Stage) -> frozenset[str]:
    """A mistyped key would leave nothing out, so the indexes are searched for each."""
    keys = frozenset(given)
    if isinstance(given, str) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"skip_keys is a list of keys, as in batch.keys, not {given!r:.80}.")
    unseen = set(keys)
    for source in stage.sources():
        for block in np.flatnonzero(source.block_sizes).tolist():
            if unseen:
                own = source.facts if source.has_table else source.facts_of_items
                # A tile's key is that of its image, an @ and its window.
                images = {key: key.rpartition("@")[0] for key in unseen}
                stored = own(block, ["key"])["key"]
                found = set(stored.filter(pc.is_in(stored, pa.array([*images, *images.values()]))).to_pylist())
                unseen = {key for key, image in images.items() if key not in found and image not in found}
    if unseen:
        warn(f"{len(unseen)} of skip_keys name no sample of the stream, such as {min(unseen)!r}.")
    return keys
