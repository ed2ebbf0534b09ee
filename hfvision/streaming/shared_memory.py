"""Memory that the processes of a Loader share, and keep for many uses.

Fresh shared memory costs a page fault for every 4 kB, about as much as decoding the images. The slots here are
regions of one sparse, nameless file: it counts against no /dev/shm limit, and is gone with its last process.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

_SLOT_BYTES = 2**36  # only addresses: a page takes memory when it is first written
_CLOSE_ON_EXEC = 1


class SharedSlots:
    """Numbered buffers of memory, the same in every process that is started with this object."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._maps: dict[int, mmap.mmap] = {}
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, count: int) -> "SharedSlots":
        descriptor = _nameless_file()
        os.ftruncate(descriptor, count * _SLOT_BYTES)
        return cls(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (DupFd(self.descriptor),)

    def mapped(self, slot: int, nbytes: int) -> mmap.mmap:
        """A new map of a slot, which holds a descriptor until it is closed or dropped."""
        return mmap.mmap(self.descriptor, nbytes, offset=slot * _SLOT_BYTES)

    def write(self, slot: int, data: memoryview) -> None:
        """Faster than writing to a new map, which takes a fault for every page."""
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:], slot * _SLOT_BYTES + done)

    def buffer(self, slot: int, nbytes: int) -> np.ndarray:
        """The first `nbytes` of a slot, as a new uint8 array."""
        if nbytes > _SLOT_BYTES:
            raise ValueError(f"A batch of {nbytes / 2**30:.0f} GiB is too large. Use smaller images or batches.")
        if slot not in self._maps or len(self._maps[slot]) < nbytes:
            # With room to grow, since mapping anew faults anew.
            length = min(max(1 << nbytes.bit_length(), 2**20), _SLOT_BYTES)
            self._maps[slot] = self.mapped(slot, length)
        return np.frombuffer(self._maps[slot], np.uint8, nbytes)


def _nameless_file() -> int:
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    # Not os.memfd_create, which conda's Python lacks. A file on ext4 would end at 16 TiB, and be written to disk.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"hfvision-batches", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _reopen(descriptor: Any) -> SharedSlots:
    return SharedSlots(descriptor.detach())
