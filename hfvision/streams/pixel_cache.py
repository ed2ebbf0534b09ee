"""Decoded pixels that processes share: one table from key to image, and two policies for what stays in it.

`KeepingCache` is that of `Stream.cache`. `EvictingCache` holds the images of tiles and mosaics for a short time.
"""

import hashlib
import math
import mmap
import os
import resource
import sys
import time
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hfvision.data.raster import PixelUse, Raster
from hfvision.errors import warn
from hfvision.streams.shared_memory import Map, SharedFile, SharedSlots, file_size_limit, thread_lock
from hfvision.utils import code_digest
from hfvision.window import Window

_ENTRY = np.dtype([(name, "i8") for name in ("offset", "height", "width", "channels", "dtype_code")])
_ROW_BYTES = 8 + _ENTRY.itemsize  # with the key
_TABLE_LOCK = 2**20  # the lower numbers are for single rows


class _PixelCache:
    """A table of images at the start of a shared file. Each row has a key, which is 0 while it is free, and an entry.

    A policy chooses the rows and the places of the pixels. It has the rest of the file, `_tail`, for itself.
    """

    def __init__(self, file: SharedFile, rows: int) -> None:
        self._file = file
        self._memory = np.frombuffer(mmap.mmap(file.descriptor, 0), np.uint8)
        keys, entries, self._tail = np.split(self._memory, [rows * 8, rows * _ROW_BYTES])
        self._keys = keys.view(np.uint64).data  # a memoryview, which reads single numbers faster
        self._entries = entries.view(_ENTRY)

    def _write_entry(self, row: int, pixels: np.ndarray, offset: int = 0) -> None:
        self._entries[row] = offset, *pixels.shape, ord(pixels.dtype.char)

    def _view_pixels(self, row: int, memory: np.ndarray | Map) -> np.ndarray:
        """View the (H, W, C) pixels of a row in the memory that they were written to."""
        offset, height, width, channels, dtype_code = self._entries.item(row)
        return np.ndarray((height, width, channels), chr(dtype_code), memory, offset)


_COUNTERS = _BYTES_USED, _ROWS_USED, _IS_FULL = range(3)
_MOST_SHARE_FOR_TABLE = 0.02


class KeepingCache(_PixelCache):
    """Keeps every image until it is full. All processes of a machine that open it with the same settings share it.

    The rows are a hash table, and the pixels follow it in the order in which they came. Nothing is ever replaced, so
    readers take no lock, and an epoch in random order finds the share of its images that fitted.
    """

    _threads = thread_lock()

    def __init__(self, settings: tuple[str, int, int, str | None], file: SharedFile) -> None:
        _, images, self._limit, self._folder = self._settings = settings
        # An image may have masks or frames, and several scales.
        self._rows = max(min(max(8 * images, 2**18), int(self._limit * _MOST_SHARE_FOR_TABLE) // _ROW_BYTES), 1)
        self._start = (self._rows + 1) * _ROW_BYTES  # the counters take the room of one more row
        super().__init__(file, self._rows)
        if self._folder:
            self._reserve_table()
        self._counters = self._tail[: 8 * len(_COUNTERS)].data.cast("Q")
        self._pixels = np.frombuffer(self._memory.data.toreadonly(), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """Hand the file to a worker that is being started. Any other copy looks for it by the settings."""
        return open_cache, (*self._settings, self._file if get_spawning_popen() else None)

    def find(self, key: int) -> np.ndarray | None:
        """Return a read-only (H, W, C) view of the pixels, if they are there."""
        row = self._find_row(key)
        return self._view_pixels(row, self._pixels) if self._keys[row] == key else None

    def stack(self, keys: list[int], shape: tuple[int, ...]) -> tuple[np.ndarray, list[int]]:
        """Copy many uint8 images of one shape into one array, and list the places of those that are missing."""
        stored_offsets = self._entries["offset"].data
        offsets = [stored_offsets[row] if self._keys[row := self._find_row(key)] == key else 0 for key in keys]
        missing = [number for number, offset in enumerate(offsets) if not offset]
        if len(missing) == len(keys):
            return np.empty((len(keys), *shape), np.uint8), missing
        return sliding_window_view(self._pixels, math.prod(shape))[offsets].reshape(len(keys), *shape), missing

    def has_room(self, nbytes: int) -> bool:
        bytes_used, rows_used, is_full = self._counters
        return self._start + bytes_used + nbytes <= self._limit and rows_used + 1 <= 0.75 * self._rows and not is_full

    def add(self, key: int, pixels: np.ndarray) -> None:
        """Keep (H, W, C) pixels, if they fit. A process that is killed meanwhile leaves no entry."""
        with self._threads, self._file.lock(_TABLE_LOCK):
            row = self._find_row(key)
            if self._keys[row] == key or not self.has_room(pixels.nbytes):
                return
            offset = self._start + self._counters[_BYTES_USED]
            try:
                self._file.write(pixels, offset)
            except OSError as error:
                self._counters[_IS_FULL] = 1
                warn(f"The cache in {self._folder or 'memory'} ends at {offset} bytes: {error}. Give it a lower limit.")
                return
            self._counters[_BYTES_USED] += pixels.nbytes + -pixels.nbytes % 8
            self._counters[_ROWS_USED] += 1
            self._write_entry(row, pixels, offset)
            self._keys[row] = key  # last, since it tells readers that the rest is there

    def _reserve_table(self) -> None:
        """Claim the table's space now. To touch a mapped page that a full disk cannot hold would end the process."""
        try:
            if sys.platform == "linux":
                os.posix_fallocate(self._file.descriptor, 0, self._start)
        except OSError as error:
            message = f"{self._folder} cannot hold a cache: {error.strerror}. Free some space, or give another folder."
            raise OSError(error.errno, message) from error

    def _find_row(self, key: int) -> int:
        """Return the row where the key is, or would be put."""
        row = key % self._rows
        while self._keys[row] not in (0, key):
            row = (row + 1) % self._rows
        return row


_open_caches = weakref.WeakValueDictionary[tuple[Any, ...], KeepingCache]()


def cache_for(lengths: dict[str, int], limit: int, folder: Path | None) -> KeepingCache:
    """Open the cache that all streams of some sources share. `lengths` has the length of each by its identity."""
    if limit > file_size_limit():
        warn(f"The cache ends at {file_size_limit():,} bytes, since `ulimit -f` allows no larger file. Raise that.")
    if limit > (room := _address_room()):
        warn(f"The cache ends at {room:,} bytes, a quarter of the address space that `ulimit -v` allows. Raise that.")
        limit = room
    # Another version of hfvision on this machine may lay the file out in another way.
    identity = hashlib.sha256("".join([code_digest(), *sorted(lengths)]).encode()).hexdigest()
    return open_cache(identity, sum(lengths.values()), max(limit, mmap.PAGESIZE), str(folder) if folder else None)


def _address_room() -> int:
    """Return how many bytes a cache may map. It follows the limit alone, so that all ranks choose the same size."""
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return UNCOUNTED if allowed == resource.RLIM_INFINITY else allowed // 4


def open_cache(
    identity: str, images: int, limit: int, folder: str | None, file: SharedFile | None = None
) -> KeepingCache:
    """Open the cache of any other process of this user that has the same settings, or else a new one."""
    limit = min(limit, file_size_limit())
    settings = identity, images, limit, folder
    if (cache := _open_caches.get(settings)) is None:
        file = file or SharedFile.open_on_machine(repr(settings), limit, folder)
        cache = _open_caches[settings] = KeepingCache(settings, file)
    return cache


LABEL_PIXEL_BYTES = 3
UNCOUNTED = 2**62
"""The `uses` of an image that is never used up."""
_MOST_SLOTS = 4096
_MOST_FILES = 48
_Memory = tuple[SharedSlots, SharedFile]
_USAGE = np.dtype([(name, "i8") for name in ("uses_left", "last_use", "held", "nbytes")])
"""`held` is the memory that a slot has touched. `nbytes` is the size of its pixels, and 0 until they are all there."""


class DecodeRequest(NamedTuple):
    """A raster to decode. `key` stands for it, and is not 0. It is read `uses` times, for `pixels` in all."""

    key: int
    raster: Raster
    uses: int
    pixels: float = math.inf


def pixel_bytes(raster: Raster) -> int:
    """Count the bytes of a decoded pixel. Labels get the most that they can take, since only decoding would tell."""
    return LABEL_PIXEL_BYTES if raster.kind == "labels" else raster.channels * raster.dtype.itemsize


class EvictingCache(_PixelCache):
    """Decodes an image once for all workers. It evicts those used up, and the oldest beyond `limit` or `most_images`.

    Neighbouring batches hold parts of the same images and are made by different workers, so a cache in each would
    decode every image once a worker. Each row has a slot for its pixels, and a lock that its decoder and readers hold.
    """

    _threads = thread_lock()  # not that of a KeepingCache, which a decoder may add to

    def __init__(
        self, limit: int = 10**9, most_images: int = _MOST_SLOTS, in_flight: int = 0, memory: _Memory | None = None
    ) -> None:
        self.limit = limit
        self._in_flight = in_flight
        self._most_images = most_images
        self._least_images = most_images
        self._slots, file = memory or (SharedSlots.create(_MOST_SLOTS, _MOST_FILES), None)
        rows = self._slots.count
        super().__init__(file or SharedFile.create(rows * (_ROW_BYTES + _USAGE.itemsize)), rows)
        self._usage = self._tail.view(_USAGE)
        self._last_rows = [0] * _MOST_SLOTS  # where this process has found a key, by its remainder

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the memory with a worker that is being started. Any other copy gets its own."""
        memory = (self._slots, self._file) if get_spawning_popen() else None
        return type(self), (self.limit, self._most_images, self._in_flight, memory)

    def allow_images(self, count: int) -> None:
        """Keep that many more images, for the batches that a Loader has in flight. The largest such figure counts."""
        self._most_images = max(self._most_images, self._least_images + count)

    def allow(self, nbytes: float) -> None:
        """Raise the limit to at least that. It holds for workers that start afterwards."""
        self.limit = max(self.limit, round(nbytes))

    def allow_in_flight(self, nbytes: float) -> None:
        """Allow for that much more, for the batches that a Loader has in flight. The largest such figure counts."""
        self._in_flight = max(self._in_flight, round(nbytes))

    def read(
        self, request: DecodeRequest, window: Window, out: np.ndarray | None = None, decode: bool = True
    ) -> np.ndarray | None:
        """Copy what `lend` gives, into `out` if that is given. Return None where it gives nothing."""
        copies = list[np.ndarray]()
        self.lend(request, window, lambda pixels: copies.append(_copy_pixels(pixels, out)), decode)
        return copies[0] if copies else None

    def lend(self, request: DecodeRequest, window: Window, use: PixelUse, decode: bool = True) -> bool:
        """Call `use` with a window of the image, which stays in the cache meanwhile. Wait if it is being decoded.

        Without `decode` it returns False for an image that nobody has begun to decode.
        """
        with self._threads:
            while True:
                row = self._provide(request) if decode else self._find_row(request.key)
                if row is None:
                    if decode:
                        use(request.raster.read_uncached()[window.slices])
                    return decode
                with self._file.lock(row, shared=True):
                    if self._keys[row] == request.key and (nbytes := self._usage["nbytes"].item(row)):
                        use(self._view_pixels(row, self._slots.borrow(row, nbytes))[window.slices])
                        self._usage["last_use"][row] = time.monotonic_ns()
                        break
                if not decode:
                    return False
            if request.uses != UNCOUNTED:
                with self._file.lock(_TABLE_LOCK):
                    if self._keys[row] == request.key:
                        self._usage["uses_left"][row] -= 1
            return True

    def prepare(self, request: DecodeRequest) -> bool:
        """Decode the image, unless another process has begun to. Tell whether the pixels are there."""
        with self._threads:
            row = self._provide(request)
            return row is None or bool(self._usage["nbytes"][row])

    def _find_row(self, key: int) -> int | None:
        if self._keys[row := self._last_rows[key % _MOST_SLOTS]] != key:
            row = self._last_rows[key % _MOST_SLOTS] = int(np.equal(self._keys, np.uint64(key)).argmax())
        return row if self._keys[row] == key else None

    def _provide(self, request: DecodeRequest) -> int | None:
        """Return the row that has the image or is getting it, or None if every row is being written or read."""
        usage = self._usage
        if (row := self._find_row(request.key)) is not None and usage["nbytes"][row]:
            return row  # a reader makes sure under the row's lock
        nbytes = math.prod(request.raster.size) * pixel_bytes(request.raster)
        with self._file.lock(_TABLE_LOCK):
            if (row := self._find_row(request.key)) is None:
                row = self._make_room(nbytes)
            elif usage["nbytes"][row] or not self._file.try_lock(row):
                return row  # or else its decoder has failed or died, and this process takes over
            if row is None:
                return None
            has_memory = usage["held"][row] >= nbytes
            usage[row] = request.uses, time.monotonic_ns(), max(usage["held"][row], nbytes), 0
            self._keys[row] = request.key  # second, so that a kill leaves no new key on old pixels
        try:
            raster = request.raster
            if has_memory and raster.kind == "photo" and raster.seeks:  # whose decoder can write there itself
                pixels = np.ndarray(raster.shape, np.uint8, self._slots.borrow(row, nbytes))
                raster.write(pixels)
            else:
                pixels = raster.read_uncached()
                self._slots.write(row, pixels)
            self._write_entry(row, pixels)
            usage["nbytes"][row] = pixels.nbytes
        finally:
            self._file.unlock(row)
        return row

    def _make_room(self, nbytes: int) -> int | None:
        """Choose a row and lock it. A used-up one comes first, as fresh memory costs a page fault for every 4 kB."""
        usage = self._usage
        held = usage["held"]
        is_used = held > 0
        used = is_used.nonzero()[0]
        spare = self.limit + self._in_flight - sum(held[used].tolist())
        is_wanted = usage["uses_left"][used] > 0
        oldest = used[np.lexsort((usage["last_use"][used], is_wanted))].tolist()
        done = len(used) - np.count_nonzero(is_wanted)
        fresh = (~is_used[: self._most_images]).nonzero()[0][:1].tolist()
        choices = [*oldest[:done], *fresh, *oldest[done:]] if spare >= nbytes else [*oldest, *fresh]
        if (chosen := next(filter(self._file.try_lock, choices), None)) is None:
            return None
        spare -= max(nbytes - int(held[chosen]), 0)
        for row in oldest:
            if spare >= 0:
                break
            if row != chosen and self._file.try_lock(row):
                spare += int(held[row])
                self._keys[row] = 0
                self._slots.release(row, int(held[row]))
                usage[row] = 0
                self._file.unlock(row)
        return chosen


def _copy_pixels(pixels: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return pixels.copy()
    out[...] = pixels
    return out
