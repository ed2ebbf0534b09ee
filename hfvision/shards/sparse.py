"""Reads the images of a remote shard by range, where a machine needs only a few of them."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hfvision.codecs.encoded import Fetchable, checksum
from hfvision.storage.faults import DamagedError, NoRangesError
from hfvision.storage.ranges import read_ranges
from hfvision.timing import timed

if TYPE_CHECKING:
    from hfvision.shards.folders import RemotePart


class _Piece(NamedTuple):
    """The name of one image in the cache."""

    sha256: str
    bytes: int


@dataclass(eq=False)
class _SparsePart:
    """`part` would fetch the whole shard. It serves if the server has no ranges, or if a range arrives wrong."""

    batch: "_Batch"
    part: "RemotePart"
    xxh3: int
    data: np.ndarray | None = None

    @property
    def piece(self) -> _Piece:
        _, file, place = self.part
        return _Piece(hashlib.sha256(f"{file.sha256} {place.start}".encode()).hexdigest(), place.stop - place.start)

    def fetch(self, anew: bool) -> np.ndarray:
        if self.data is None:
            self.batch.fetch_waiting()
        return self.part.fetch(anew) if self.data is None else self.data

    def accept(self, data: np.ndarray | None) -> bool:
        if data is not None and checksum(data.data) == self.xxh3:
            self.data = data
        return self.data is not None


class _Batch:
    """All samples of a batch are planned before the first is decoded, so their ranges can be fetched together."""

    def __init__(self, shards: Collection[str]) -> None:
        self.shards = shards
        self.parts: dict[tuple[str, int], _SparsePart] = {}
        self.waiting: list[_SparsePart] = []

    @timed("fetch")
    def fetch_waiting(self) -> None:
        waiting, self.waiting = self.waiting, []
        missing = [
            own for own in waiting if not own.accept(own.part.folder.cache.read(own.piece, slice(0, own.piece.bytes)))
        ]
        wanted = [
            (folder.store, file.path, (place.start, place.stop))
            for folder, file, place in (own.part for own in missing)
        ]
        # The download of the whole shard will tell what is wrong with a file that is missing or cut.
        with suppress(NoRangesError, FileNotFoundError, DamagedError):
            for own, data in zip(missing, read_ranges(wanted), strict=True):
                if own.accept(np.frombuffer(data, np.uint8)):
                    with own.part.folder.explaining(own.part.file):
                        own.part.folder.cache.path(own.piece).unlink(missing_ok=True)  # one that was damaged
                        own.part.folder.cache.add(own.piece, data)


_batch = ContextVar[_Batch | None]("batch", default=None)


@contextmanager
def reading_by_range(shards: Collection[str]) -> Iterator[None]:
    """While one batch is made, read these shards by range. `shards` are their SHA-256 checksums."""
    token = _batch.set(batch := _Batch(shards))
    try:
        yield
    finally:
        _batch.reset(token)
        batch.parts.clear()  # they refer to the batch, and must not wait for the garbage collector
        batch.waiting.clear()


def is_read_by_range(part: object) -> bool:
    return isinstance(part, _SparsePart)


def announced_part(part: "RemotePart", xxh3: int) -> Fetchable:
    """The part itself, unless its shard is to be read by range and the cache does not have all of it."""
    batch, (folder, file, place) = _batch.get(), part
    if batch is None or file.sha256 not in batch.shards or folder.cache.path(file).exists():
        return part
    if (key := (file.sha256, place.start)) not in batch.parts:
        batch.parts[key] = _SparsePart(batch, part, xxh3)
        batch.waiting.append(batch.parts[key])
    return batch.parts[key]
