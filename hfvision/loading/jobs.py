"""The making of one batch, in a worker or in the training process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hfvision import timing
from hfvision.errors import DataError, ShardError
from hfvision.items.pictures import Picture
from hfvision.loading.block_layout import BlockLayout
from hfvision.loading.collation import collate, pack
from hfvision.streaming.stream import Stream, draws, item_at, untouched_at

_STAND_INS = 24


class Made(NamedTuple):
    """A batch without its block. `skipped` has the error of each sample that was replaced, by its place."""

    packed: BlockLayout
    skipped: dict[int, str]
    seconds: dict[timing.Work, float]


@dataclass
class Job:
    """Positions past the end of the stream start over. `following` are the rank's next ones, if tiles share images."""

    epoch: int
    positions: Sequence[int]
    skips: bool = False
    following: Sequence[int] = ()

    def make(self, stream: Stream, allocate: Callable[[int], np.ndarray]) -> tuple[Made, np.ndarray]:
        skipped: dict[int, str] = {}
        try:
            packed, block = pack(self._items(stream), allocate)
        except DataError as error:
            if not self.skips or isinstance(error, ShardError):
                raise
            found = [self._sound_item(stream, position % len(stream)) for position in self.positions]
            skipped = {place: fault for place, (_, fault) in enumerate(found) if fault}
            packed, block = pack([item for item, _ in found], allocate)
        return Made(packed, skipped, timing.take_seconds()), block

    @timing.timed("plan")
    def decode_ahead(self, stream: Stream) -> None:
        """Decode the images of these tiles that no other worker has begun and, rather than wait for the rest, those of
        the next batches."""

        def picture(position: int) -> Picture:
            return untouched_at(stream, position % len(stream), self.epoch).picture

        with suppress(DataError):  # the batch that has the bad image reports it
            awaited = [own for own in map(picture, self.positions) if not own.prepare()]
            for position in self.following:
                if not (awaited := [own for own in awaited if not own.prepare()]):
                    break
                picture(position).prepare()

    @timing.timed("plan")
    def _items(self, stream: Stream) -> list[Any]:
        return [item_at(stream, position % len(stream), self.epoch) for position in self.positions]

    def _sound_item(self, stream: Stream, position: int) -> tuple[Any, str]:
        """The sample or, if it cannot be read, the first stand-in that can, and the sample's error."""
        fault = ""
        for candidate in _candidates(position, stream._stage.lane_count, len(stream)):
            try:
                item = stream._stage.item(candidate, self.epoch, draws(stream, position, self.epoch))
                collate([item])
            except ShardError:
                raise
            except DataError as error:
                fault = fault or str(error)
            else:
                return item, fault
        raise DataError(f"{fault} The {_STAND_INS} samples that could stand in for it cannot be read either.")


def _candidates(position: int, lanes: int, length: int) -> Iterator[int]:
    """First from the same lane, whose shards are open, and then from ever further away."""
    yield position
    for number in range(_STAND_INS):
        yield (position + (lanes << number // 2) + (number if number > 6 else number % 2 * 2 * lanes)) % length
