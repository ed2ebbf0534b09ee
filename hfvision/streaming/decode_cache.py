"""The images that several samples need, such as tiles or mosaics, decoded once for all processes.

Neighbouring batches hold parts of the same images and are made by different workers, so a cache in each would decode
every image once a worker. This one is shared memory under record locks, which end with a process that is killed.
"""

import fcntl
import math
import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np

from hfvision.items.rasters import Raster
from hfvision.streaming.shared_memory import SharedSlots
from hfvision.window import Window

_SLOTS = 4096
_TABLE = _SLOTS
_MOST_FILES = 48
_ENTRY = np.dtype(
    [("key", "u8"), ("uses_left", "i8"), ("last_use", "i8"), ("held", "i8"), ("channels", "i4"), ("dtype", "i4")]
)
"""`held` is the memory that a slot has touched, and `dtype` is NumPy's character code, or 0 until it has pixels."""
LABEL_PIXEL_BYTES = 3
_IMAGE_CACHE_BYTES = 10**9
_MAPS_KEPT = 24
_maps: dict[tuple[int, int], mmap.mmap] = {}
# Record locks do not keep the threads of one process apart.
_threads = threading.Lock()
os.register_at_fork(after_in_child=_threads._at_fork_reinit)  # type: ignore[attr-defined]


class DecodeRequest(NamedTuple):
    """`key` stands for the raster, and is not 0. The raster is read `uses` times, for `pixels` in all."""

    key: int
    raster: Raster
    uses: int
    pixels: float = math.inf


def pixel_bytes(raster: Raster) -> int:
    """For labels it is the most that they can take, since only decoding would tell."""
    return LABEL_PIXEL_BYTES if raster.kind == "labels" else raster.channels * raster.dtype.itemsize


class DecodeCache:
    """A slot is free once all its tiles were read. Beyond `limit` bytes, the one that waited longest is given up."""

    def __init__(
        self,
        limit: int,
        files: tuple[SharedSlots, SharedSlots] | None = None,
        in_flight: int = 0,
        most_images: int = _SLOTS,
    ) -> None:
        self._in_flight, self._most_images, self._pool = in_flight, most_images, most_images
        # The locks are on the table's file: closing a map of the pixels would end any that were on theirs.
        self.limit, (self._index, self._slots) = (
            limit,
            files or (SharedSlots.create(1), SharedSlots.create(_SLOTS, _MOST_FILES)),
        )
        self._table = self._index.buffer(0, self._slots.count * _ENTRY.itemsize).view(_ENTRY)
        weakref.finalize(self, _drop_maps, id(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """It is shared with a worker that is being started. Any other copy has its own memory."""
        files = (self._index, self._slots) if get_spawning_popen() else None
        return type(self), (self.limit, files, self._in_flight, self._most_images)

    @classmethod
    def of_images(cls, count: int) -> "DecodeCache":
        """For images whose uses are not counted. It keeps those that were used last."""
        return cls(_IMAGE_CACHE_BYTES, most_images=count)

    def allow_images(self, count: int) -> None:
        """Keep that many more, for the batches that a Loader has in flight. The largest such figure counts."""
        self._most_images = max(self._most_images, self._pool + count)

    def allow(self, nbytes: float) -> None:
        """Raise the limit to at least that. It holds for workers that start afterwards."""
        self.limit = max(self.limit, round(nbytes))

    def allow_in_flight(self, nbytes: float) -> None:
        """Allow for that much more, for the batches that a Loader has in flight. The largest such figure counts."""
        self._in_flight = max(self._in_flight, round(nbytes))

    def read(
        self, request: DecodeRequest, window: Window, out: np.ndarray | None = None, decode: bool = True
    ) -> np.ndarray | None:
        """A copy of the window, in `out` if that is given. It waits if another process is decoding the image.

        Without `decode` it gives None for an image that nobody has begun to decode.
        """
        with _threads:
            while True:
                slot = self._provide(request) if decode else self._find(request)
                if slot is None:
                    return _copied(request.raster.read_uncached()[window.slices], out) if decode else None
                with self._locked(slot, fcntl.LOCK_SH):
                    key, _, _, _, channels, code = self._table[slot].tolist()
                    if key == request.key and code:
                        shape, dtype = (*request.raster.size, channels), np.dtype(chr(code))
                        pixels = self._mapped(slot, math.prod(shape) * dtype.itemsize)
                        part = _copied(np.ndarray(shape, dtype, pixels)[window.slices], out)
                        break
                if not decode:
                    return None
            with self._locked(_TABLE):
                if self._table["key"][slot] == request.key:
                    self._table["uses_left"][slot] -= 1
                    self._table["last_use"][slot] = time.monotonic_ns()
            return part

    def prepare(self, request: DecodeRequest) -> bool:
        """Decode it now, unless another process has begun to. Tells whether the pixels are there."""
        with _threads:
            slot = self._provide(request)
            return slot is None or bool(self._table["dtype"][slot])

    def _find(self, request: DecodeRequest) -> int | None:
        slot = int((self._table["key"] == request.key).argmax())
        return slot if self._table["key"][slot] == request.key else None

    def _mapped(self, slot: int, nbytes: int) -> mmap.mmap:
        """A new map takes a fault for every page that is read, so the last few are kept. Each holds a descriptor."""
        known = _maps.pop(key := (id(self), slot), None)
        _maps[key] = pixels = known if known and len(known) >= nbytes else self._slots.mapped(slot, nbytes)
        for old in list(_maps)[:-_MAPS_KEPT]:
            _maps.pop(old, None)
        return pixels

    def _provide(self, request: DecodeRequest) -> int | None:
        """The slot that has the image or is getting it. None if every slot is being written or read."""
        if (found := self._find(request)) is not None and self._table["dtype"][found]:
            return found  # a reader makes sure under the slot's lock
        nbytes = math.prod(request.raster.size) * pixel_bytes(request.raster)
        with self._locked(_TABLE):
            for known in np.flatnonzero(self._table["key"] == request.key).tolist():
                # If it is not there and nobody holds the lock, its decoder has failed or died.
                if self._table["dtype"][known] or not self._try_lock(known):
                    return known
                self._table[known] = 0, 0, 0, self._table["held"][known], 0, 0
                self._unlock(known)
            if (slot := self._make_room(nbytes)) is None:
                return None
            held = max(self._table["held"][slot], nbytes)
            self._table[slot] = request.key, request.uses, time.monotonic_ns(), held, 0, 0
        try:
            pixels = request.raster.read_uncached()
            self._slots.write(slot, np.ascontiguousarray(pixels).data.cast("B"))
            self._table["channels"][slot] = pixels.shape[2]
            self._table["dtype"][slot] = ord(pixels.dtype.char)
        finally:
            self._unlock(slot)
        return slot

    def _make_room(self, nbytes: int) -> int | None:
        """A slot, locked. One that is done with comes first, as fresh memory costs a page fault for every 4 kB."""
        table, held = self._table, self._table["held"]
        used, spare = np.flatnonzero(held), self.limit + self._in_flight - int(held.sum())
        oldest = used[np.lexsort((table["last_use"][used], table["uses_left"][used] > 0))].tolist()
        done = int((table["uses_left"][used] <= 0).sum())
        fresh = np.flatnonzero(held[: self._most_images] == 0)[:1].tolist()
        choices = [*oldest[:done], *fresh, *oldest[done:]] if spare >= nbytes else [*oldest, *fresh]
        if (chosen := next(filter(self._try_lock, choices), None)) is None:
            return None
        spare -= max(nbytes - int(held[chosen]), 0)
        for slot in oldest:
            if spare >= 0:
                break
            if slot != chosen and self._try_lock(slot):
                spare += int(held[slot])
                self._release(slot, int(held[slot]))
                table[slot] = 0
                self._unlock(slot)
        return chosen

    def _release(self, slot: int, nbytes: int) -> None:
        """Give a slot's memory back to the system, where that can be done."""
        if hasattr(mmap, "MADV_REMOVE"):
            with self._slots.mapped(slot, nbytes) as pixels:
                pixels.madvise(mmap.MADV_REMOVE)

    @contextmanager
    def _locked(self, slot: int, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
        fcntl.lockf(self._index.descriptors[0], mode, 1, slot)
        try:
            yield
        finally:
            self._unlock(slot)

    def _try_lock(self, slot: int) -> bool:
        try:
            fcntl.lockf(self._index.descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, slot: int) -> None:
        fcntl.lockf(self._index.descriptors[0], fcntl.LOCK_UN, 1, slot)


def _drop_maps(owner: int) -> None:
    for key in [key for key in list(_maps) if key[0] == owner]:
        _maps.pop(key, None)


def _copied(pixels: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return pixels.copy()
    out[...] = pixels
    return out
