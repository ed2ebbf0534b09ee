"""Local copies of remote files, in one folder of bounded size that all processes of a machine share.

A copy is named by its checksum and size. Its modification time tells until when it is wanted, and the earliest goes
first when room is needed. A download holds a lock on its unfinished file, so that one left by a kill is recognised.
"""

import fcntl
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfvision.shards.manifest import StoredFile

# For how many seconds a copy counts as wanted.
DONE, SOON, IN_USE, OPEN = 0, 10, 20, 30
_WORTH_MAPPING = 2**19  # bytes; of a larger image often only a part is decoded
_DEFAULT_LIMIT = 100 * 10**9
_ENTRY = re.compile(r"[0-9a-f]{64}-(\d+)(\.\w+\.part)?")


class _Copy(NamedTuple):
    until: float
    bytes: int
    path: Path


class Claim(NamedTuple):
    """An unfinished file: ours to fill, or one that another download is filling."""

    path: Path
    ours: bool

    def is_held(self) -> bool:
        """Whether its download is still under way."""
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


class Cache:
    def __init__(self, folder: Path, limit: int | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.resolve()
        with self._locked():
            held = sum(entry.bytes for entry in self._entries())
            self.limit = limit or min(_DEFAULT_LIMIT, (shutil.disk_usage(folder).free + held) // 2)

    def path(self, file: StoredFile) -> Path:
        return self.folder / f"{file.sha256}-{file.bytes}"

    def want(self, file: StoredFile, seconds: float, at_least: bool = False) -> bool:
        """Mark the copy as wanted for so long from now. False if there is none."""
        path, until = self.path(file), time.time() + seconds
        try:
            if not at_least or path.stat().st_mtime < until:
                with suppress(PermissionError):  # another user's copy serves all the same
                    os.utime(path, (until, until))
        except FileNotFoundError:
            return False
        return True

    def read(self, file: StoredFile, place: slice) -> np.ndarray | None:
        """A stretch of the copy, as uint8. None if there is no whole copy.

        A short one is read, since making and ending a map for each image slows all the work around it.
        """
        with suppress(FileNotFoundError), self.path(file).open("rb", buffering=0) as copy:
            if os.fstat(copy.fileno()).st_size == file.bytes:
                self.want(file, IN_USE, at_least=True)
                if place.stop - place.start < _WORTH_MAPPING:
                    return np.frombuffer(os.pread(copy.fileno(), place.stop - place.start, place.start), np.uint8)
                with pa.memory_map(str(self.path(file))) as mapped:
                    return np.frombuffer(mapped.read_buffer(), np.uint8)[place]
        return None

    @contextmanager
    def claim(self, file: StoredFile, displace: float = math.inf) -> Iterator[Claim | None]:
        """Room for a file, made at the cost of copies that are wanted for less than `displace` seconds.

        It gives None if the copy is there by now, or if there is no such room. End our own claim with `keep`.
        """
        with ExitStack() as stack:
            with self._locked():
                entries, name = self._entries(), self.path(file).name
                same = next((entry for entry in entries if entry.path.name.startswith(name)), None)
                if same is not None:
                    claim = Claim(same.path, ours=False) if same.until == math.inf else None
                elif self._make_room(entries, file.bytes, time.time() + displace):
                    claim = Claim(self.folder / f"{name}.{secrets.token_hex(4)}.part", ours=True)
                    stack.enter_context(_holding(claim.path))
                    stack.callback(claim.path.unlink, missing_ok=True)
                else:
                    claim = None
            yield claim

    def keep(self, file: StoredFile, claim: Claim) -> None:
        with self._locked():  # or a listing under way could miss it under both names
            claim.path.replace(self.path(file))
            self.want(file, IN_USE)

    def _make_room(self, entries: list[_Copy], nbytes: int, before: float) -> bool:
        excess = sum(entry.bytes for entry in entries) + nbytes - self.limit
        spare = sorted(entry for entry in entries if entry.until < before)
        if excess > sum(entry.bytes for entry in spare):
            return False
        for entry in spare:
            if excess <= 0:
                break
            entry.path.unlink(missing_ok=True)
            excess -= entry.bytes
        return True

    def _entries(self) -> list[_Copy]:
        """Our own files only. A download under way counts in full, and is wanted for ever."""
        entries = []
        for path in self.folder.iterdir():
            if match := _ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status, size = path.stat(), int(match[1])
                    if Claim(path, ours=False).is_held() if match[2] else status.st_size == size:
                        entries.append(_Copy(math.inf if match[2] else status.st_mtime, size, path))
                    else:
                        path.unlink()
        return entries

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with _holding(self.folder / "hfvision.lock"):
            yield


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough, as a worker forked meanwhile has it open too
