"""A file that all processes of a user on one machine can find, and that is gone with the last of them."""

import hashlib
import os
import socket
import struct
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from hfvision.errors import warn
from hfvision.streaming.shared_memory import nameless_file, write_at

_CREDENTIALS = struct.Struct("3i")
_CONNECTION_TRIES, _CONNECTION_PAUSE = 20, 0.01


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
