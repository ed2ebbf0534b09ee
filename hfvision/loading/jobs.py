"""The making of one batch, in a worker or in the training process."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hfvision import timing
from hfvision.errors import STOPPED, DataError, ShardError
from hfvision.items.rasters import Raster
from hfvision.loading.collation import Allocate, collate, pack
from hfvision.streaming.epochs import Epochs
from hfvision.targets.batch_fields import BatchFields

_STAND_INS = 24
_STAND_INS_FROM_THE_LANE = 7


class PackedBatch(NamedTuple):
    """A batch without its buffer of `nbytes`. `skipped` has the error of each replaced sample, by its place."""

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

    def make(self, epochs: Epochs, allocate: Allocate) -> tuple[PackedBatch, np.ndarray]:
        try:
            return self._make(epochs, allocate)
        except StopIteration as error:  # from a user's function that runs only as the batch is rendered
            raise RuntimeError(STOPPED) from error

    def _make(self, epochs: Epochs, allocate: Allocate) -> tuple[PackedBatch, np.ndarray]:
        positions = [position % epochs.stage.length for position in self.positions]
        skipped: dict[int, str] = {}
        try:
            fields, buffer = pack(self._samples(epochs, positions), allocate)
        except DataError as error:
            if not self.skips or isinstance(error, ShardError):
                raise
            found = [self._valid_sample(epochs, position) for position in positions]
            skipped = {place: fault for place, (_, fault) in enumerate(found) if fault}
            fields, buffer = pack([sample for sample, _ in found], allocate)
        return PackedBatch(fields, len(buffer), skipped, timing.take_seconds()), buffer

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

    def _valid_sample(self, epochs: Epochs, position: int) -> tuple[Any, str]:
        """The sample or, if it cannot be read, the first stand-in that can, and the sample's error."""
        fault = ""
        for distance in (0, *_stand_in_distances(epochs.stage.lane_count)):
            try:
                sample = epochs.item(position, self.epoch, stand_in=(position + distance) % epochs.stage.length)
                collate([sample])
            except ShardError:
                raise
            except DataError as error:
                fault = fault or str(error)
            else:
                return sample, fault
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
