"""Memory that the processes of a Loader share, and keep for many uses.

Fresh shared memory costs a page fault for every 4 kB, about as much as decoding the images. The slots here are
regions of one sparse, nameless file: it counts against no /dev/shm limit, and is gone with its last process.
"""

import ctypes
import hashlib
import mmap
import os
import socket
import struct
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import numpy as np

from hfvision.errors import warn

_SLOT_BYTES = 2**36  # only addresses: a page takes memory when it is first written
_CLOSE_ON_EXEC = 1
_CREDENTIALS = struct.Struct("3i")
_CONNECTION_TRIES, _CONNECTION_PAUSE = 20, 0.01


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
        _write(self.descriptor, data, slot * _SLOT_BYTES)

    def buffer(self, slot: int, nbytes: int) -> np.ndarray:
        """The first `nbytes` of a slot, as a new uint8 array."""
        if nbytes > _SLOT_BYTES:
            raise ValueError(f"A batch of {nbytes / 2**30:.0f} GiB is too large. Use smaller images or batches.")
        if slot not in self._maps or len(self._maps[slot]) < nbytes:
            # With room to grow, since mapping anew faults anew.
            length = min(max(1 << nbytes.bit_length(), 2**20), _SLOT_BYTES)
            self._maps[slot] = self.mapped(slot, length)
        return np.frombuffer(self._maps[slot], np.uint8, nbytes)


class MachineFile:
    """A sparse file without a name, which other processes of this user on this machine can find.

    The process that made it listens at an abstract socket, which is no file either and ends with it. That socket only
    tells the others its process id, through which they open the file. Systems other than Linux share nothing.
    """

    def __init__(self, descriptor: int, beacon: socket.socket | None = None) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        if beacon:
            weakref.finalize(self, beacon.close)

    @classmethod
    def open(cls, purpose: str, nbytes: int, folder: str | None) -> "MachineFile":
        """In memory, or on the disk of `folder`."""
        name = f"hfvision-{hashlib.sha256(f'{os.getuid()} {purpose}'.encode()).hexdigest()[:32]}"
        descriptor = _nameless_file(name, folder)
        os.ftruncate(descriptor, nbytes)
        if sys.platform != "linux":
            return cls(descriptor)
        beacon = socket.socket(socket.AF_UNIX)
        try:
            beacon.bind(f"\0{name}")
        except OSError:
            beacon.close()
            return cls(_replaced_by_first(descriptor, name))
        beacon.listen(socket.SOMAXCONN)
        return cls(descriptor, beacon)

    def write(self, data: memoryview, offset: int) -> None:
        _write(self.descriptor, data, offset)


def _replaced_by_first(descriptor: int, name: str) -> int:
    """A descriptor of the file of the process that listens at `name`. If that cannot be had, the given one."""
    for _ in range(_CONNECTION_TRIES):
        with socket.socket(socket.AF_UNIX) as visitor, suppress(OSError):
            visitor.setblocking(False)
            visitor.connect(f"\0{name}")
            process, user, _ = _CREDENTIALS.unpack(
                visitor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            for link in Path(f"/proc/{process}/fd").iterdir() if user == os.getuid() else ():
                with suppress(OSError):
                    if name in str(link.readlink()):
                        theirs = os.open(link, os.O_RDWR)
                        os.close(descriptor)
                        return theirs
        time.sleep(_CONNECTION_PAUSE)  # it may not listen yet
    warn("Another process has this cache but cannot share it, as from another container. This one keeps its own.")
    return descriptor


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def _nameless_file(name: str = "hfvision-batches", folder: str | None = None) -> int:
    if folder is not None or sys.platform != "linux":
        descriptor, path = tempfile.mkstemp(prefix=name, dir=folder)
        Path(path).unlink()
        return descriptor
    # Not os.memfd_create, which conda's Python lacks. A file on ext4 would end at 16 TiB, and be written to disk.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _reopen(descriptor: Any) -> SharedSlots:
    return SharedSlots(descriptor.detach())
