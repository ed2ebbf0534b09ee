"""Memory that processes share: the buffers of a Loader, and the one file of all processes on a machine.

Fresh shared memory costs a page fault for every 4 kB, about as much as decoding the images. The slots here are
regions of one sparse, nameless file: it counts against no /dev/shm limit, and is gone with its last process. Where
`ulimit -f` allows no file of that size, they are spread over several.
"""

import ctypes
import hashlib
import mmap
import os
import resource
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
_SLOT_BYTES_UNDER_LIMIT = 2**32
_CLOSE_ON_EXEC = 1


_CREDENTIALS = struct.Struct("3i")
_CONNECTION_TRIES = 20
_CONNECTION_PAUSE = 0.01


class SharedSlots:
    """`count` numbered buffers of up to `slot_bytes`, the same in every process that is started with this object."""

    def __init__(self, descriptors: list[int], count: int, slot_bytes: int) -> None:
        self.descriptors = descriptors
        self.count = count
        self.slot_bytes = slot_bytes
        self._maps: dict[int, mmap.mmap] = {}
        for descriptor in descriptors:
            weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, count: int, most_files: int | None = None) -> "SharedSlots":
        """Each file holds a descriptor. If `most_files` are too few under `ulimit -f`, there are fewer slots."""
        slot_bytes = _SLOT_BYTES
        per_file = count
        if (limit := file_size_limit()) < count * _SLOT_BYTES:
            slot_bytes = max(min(limit, _SLOT_BYTES_UNDER_LIMIT) // mmap.PAGESIZE, 1) * mmap.PAGESIZE
            per_file = max(min(limit // slot_bytes, count), 1)
        files = min(-(-count // per_file), most_files or count)
        slots = cls([nameless_file() for _ in range(files)], min(count, files * per_file), slot_bytes)
        for descriptor in slots.descriptors:
            os.ftruncate(descriptor, per_file * slot_bytes)
        return slots

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, ([DupFd(descriptor) for descriptor in self.descriptors], self.count, self.slot_bytes)

    def mapped(self, slot: int, nbytes: int) -> mmap.mmap:
        """A new map of a slot, which holds a descriptor until it is closed or dropped."""
        descriptor, offset = self._place(slot, nbytes)
        return mmap.mmap(descriptor, nbytes, offset=offset)

    def write(self, slot: int, data: memoryview) -> None:
        """Faster than writing to a new map, which takes a fault for every page."""
        descriptor, offset = self._place(slot, len(data))
        write_at(descriptor, data, offset)

    def buffer(self, slot: int, nbytes: int) -> np.ndarray:
        """The first `nbytes` of a slot, as a new uint8 array."""
        if slot not in self._maps or len(self._maps[slot]) < nbytes:
            # With room to grow, since mapping anew faults anew.
            length = min(max(1 << nbytes.bit_length(), 2**20), self.slot_bytes)
            self._maps[slot] = self.mapped(slot, max(length, nbytes))
        return np.frombuffer(self._maps[slot], np.uint8, nbytes)

    def _place(self, slot: int, nbytes: int) -> tuple[int, int]:
        """The file of a slot, and its offset there."""
        if nbytes > self.slot_bytes:
            remedy = (
                "Raise `ulimit -f`, which limits shared memory too, or use" if self.slot_bytes < _SLOT_BYTES else "Use"
            )
            raise ValueError(
                f"A batch or image of {nbytes:,} bytes is too large for a shared buffer of {self.slot_bytes:,}. "
                f"{remedy} smaller images or batches."
            )
        number, file = divmod(slot, len(self.descriptors))
        return self.descriptors[file], number * self.slot_bytes


def file_size_limit() -> int:
    """What `ulimit -f` allows, in bytes. It counts the holes of a sparse file, and holds for files in memory too."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def nameless_file(name: str = "hfvision-batches", folder: str | None = None) -> int:
    if folder is not None or sys.platform != "linux":
        descriptor, path = tempfile.mkstemp(prefix=name, dir=folder)
        Path(path).unlink()
        return descriptor
    # Not os.memfd_create, which conda's Python lacks. A file on ext4 would end at 16 TiB, and be written to disk.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _reopen(descriptors: list[Any], count: int, slot_bytes: int) -> SharedSlots:
    return SharedSlots([descriptor.detach() for descriptor in descriptors], count, slot_bytes)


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
        descriptor = nameless_file(name, folder)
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
        write_at(self.descriptor, data, offset)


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
