"""`Stream.cache`: decoded pixels that all processes of a machine share, in one file that has no name.

The file begins with a hash table, and the pixels follow in the order in which they came. Nothing is ever replaced, so
readers take no lock, and an epoch in random order finds the share of its images that fitted. The system removes the
file with the last process that has it open, however that ends.
"""

import hashlib
import mmap
import os
import sys
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hfvision.errors import warn
from hfvision.streams.shared_memory import MachineFile, RecordLocks, file_size_limit, thread_lock, write_at
from hfvision.streams.stages.base import Stage, sources

# The table's first row has the bytes used, the rows used, and whether the storage is full.
_COLUMNS = _KEY, _OFFSET, _HEIGHT, _WIDTH, _CHANNELS, _ITEM_SIZE = range(6)
_USED, _COUNT, _IS_FULL = range(3)
_ROW_BYTES = 8 * len(_COLUMNS)
_MOST_SHARE_FOR_TABLE = 0.02
_threads = thread_lock()
_open_caches: "weakref.WeakValueDictionary[tuple[Any, ...], PixelCache]" = weakref.WeakValueDictionary()


def cache_for(stage: Stage, limit: int, folder: Path | None) -> "PixelCache":
    """Open the cache that all streams of the stage's sources share."""
    lengths = {str(source.identity): source.length for source in sources(stage)}
    if limit > file_size_limit():
        warn(f"The cache ends at {file_size_limit():,} bytes, since `ulimit -f` allows no larger file. Raise that.")
    identity = hashlib.sha256("".join(sorted(lengths)).encode()).hexdigest()
    return _open_cache(identity, sum(lengths.values()), max(limit, mmap.PAGESIZE), str(folder) if folder else None)


def private_cache(rows: int, limit: int) -> "PixelCache":
    """Make a cache in memory, which only the processes that are handed it share."""
    return _open_cache(uuid.uuid4().hex, rows, limit, None)


def _open_cache(identity: str, rows: int, limit: int, folder: str | None) -> "PixelCache":
    """Open the cache of any other process of this user that has the same settings, or else a new one."""
    settings = identity, rows, (limit := min(limit, file_size_limit())), folder
    if (cache := _open_caches.get(settings)) is None:
        cache = _open_caches[settings] = PixelCache(settings, MachineFile.open(repr(settings), limit, folder))
    return cache


class PixelCache:
    def __init__(self, settings: tuple[str, int, int, str | None], file: MachineFile) -> None:
        _, rows, self._limit, self._folder = self._settings = settings
        # A row may have masks or frames, and an image several scales.
        self._slots = max(min(max(8 * rows, 2**18), int(self._limit * _MOST_SHARE_FOR_TABLE) // _ROW_BYTES), 1)
        self._file = file
        self._start = (self._slots + 1) * _ROW_BYTES
        if self._folder:
            self._reserve_table()
        mapped = mmap.mmap(file.descriptor, self._limit)
        self._numbers = memoryview(mapped)[: self._start].cast("Q")
        self._bytes = np.frombuffer(memoryview(mapped).toreadonly(), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen():
            return _inherit_cache, (self._settings, DupFd(self._file.descriptor))
        return _open_cache, self._settings

    def find(self, key: int) -> np.ndarray | None:
        """Return a read-only (H, W, C) view of the pixels, if they are there."""
        row = self._row(key)
        if self._numbers[row + _KEY] != key:
            return None
        _, offset, height, width, channels, item_size = self._numbers[row : row + len(_COLUMNS)]
        return np.ndarray((height, width, channels), f"u{item_size}", self._bytes, offset)

    def stacked(self, keys: list[int], shape: tuple[int, ...]) -> tuple[np.ndarray, list[int]]:
        """Copy many uint8 images of one shape into one array, and list the places of those that are missing."""
        numbers = self._numbers
        nbytes = int(np.prod(shape))
        offsets = [numbers[row + _OFFSET] if numbers[row := self._row(key)] == key else 0 for key in keys]
        missing = [number for number, offset in enumerate(offsets) if not offset]
        if len(missing) == len(keys):
            return np.empty((len(keys), *shape), np.uint8), missing
        return sliding_window_view(self._bytes, nbytes)[offsets].reshape(len(keys), *shape), missing

    def has_room(self, nbytes: int) -> bool:
        numbers = self._numbers
        fits = self._start + numbers[_USED] + nbytes <= self._limit and 4 * (numbers[_COUNT] + 1) <= 3 * self._slots
        return fits and not numbers[_IS_FULL]

    def add(self, key: int, pixels: np.ndarray) -> None:
        """Keep (H, W, C) unsigned integers, if they fit. A process that is killed meanwhile leaves no entry."""
        data = np.ascontiguousarray(pixels).data.cast("B")
        numbers = self._numbers
        with _threads, RecordLocks(self._file.descriptor).hold(0):
            if pixels.dtype.kind != "u" or numbers[row := self._row(key)] == key or not self.has_room(len(data)):
                return
            offset = self._start + numbers[_USED]
            try:
                write_at(self._file.descriptor, data, offset)
            except OSError as error:
                numbers[_IS_FULL] = 1
                warn(f"The cache in {self._folder or 'memory'} ends at {offset} bytes: {error}. Give it a lower limit.")
                return
            numbers[_USED] += len(data) + -len(data) % 8
            numbers[_COUNT] += 1
            for column, value in zip(_COLUMNS[1:], (offset, *pixels.shape, pixels.itemsize), strict=True):
                numbers[row + column] = value
            numbers[row + _KEY] = key  # last, since it tells readers that the rest is there

    def _reserve_table(self) -> None:
        """Claim the table's space now. To touch a mapped page that a full disk cannot hold would end the process."""
        try:
            if sys.platform == "linux":
                os.posix_fallocate(self._file.descriptor, 0, self._start)
        except OSError as error:
            message = f"{self._folder} cannot hold a cache: {error.strerror}. Free some space, or give another folder."
            raise OSError(error.errno, message) from error

    def _row(self, key: int) -> int:
        """Find where among the table's numbers the key is, or would be put."""
        slot = key % self._slots
        while self._numbers[(slot + 1) * len(_COLUMNS)] not in (0, key):
            slot = (slot + 1) % self._slots
        return (slot + 1) * len(_COLUMNS)


def _inherit_cache(settings: tuple[str, int, int, str | None], descriptor: Any) -> PixelCache:
    return _open_caches.setdefault(settings, PixelCache(settings, MachineFile(descriptor.detach())))
