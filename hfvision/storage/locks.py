"""Locks between processes and between users, which end with their holder, also on a file system without flock."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HEARTBEAT_SECONDS = 2
_STALE_SECONDS = 20
_POLL_SECONDS = 0.002


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Waits for the lock, and gives a descriptor of the file to read and write. The file is made if need be."""
    descriptor = _open_shared(path)
    try:
        if try_flock(descriptor, fcntl.LOCK_EX):
            try:
                yield descriptor
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a worker forked meanwhile has it too
        else:
            with _marked(_marker(path)):
                yield descriptor
    finally:
        os.close(descriptor)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not try_flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB) and is_fresh(_marker(path))
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False


def try_flock(descriptor: int, mode: int) -> bool:
    """Call flock. Returns False where it is unsupported, as on Lustre by default. May raise BlockingIOError."""
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def is_fresh(path: Path) -> bool:
    """Whether it was written a moment ago."""
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime < _STALE_SECONDS
    return False


def _open_shared(path: Path) -> int:
    """Whoever may write to the folder may read and write the file, whatever the umask of its maker."""
    while True:
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDWR)  # with O_CREAT, Linux refuses another user's file in a folder like /tmp
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            writers = path.parent.stat().st_mode & 0o022
            with suppress(OSError):  # some file systems have no modes
                os.fchmod(descriptor, os.fstat(descriptor).st_mode | writers | writers << 1)
            return descriptor


def _marker(path: Path) -> Path:
    return path.with_name(f"{path.name}.held")


@contextmanager
def _marked(marker: Path) -> Iterator[None]:
    """Holds a marker file, and touches it now and then, so that one left by a kill is recognised."""
    while True:
        with suppress(FileExistsError):
            marker.touch(exist_ok=False)
            break
        with suppress(FileNotFoundError):
            if time.time() - marker.stat().st_mtime > _STALE_SECONDS:
                marker.unlink()
        time.sleep(_POLL_SECONDS)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with suppress(FileNotFoundError):
                os.utime(marker)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        marker.unlink(missing_ok=True)
