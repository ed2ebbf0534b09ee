"""Local copies of remote files, in one folder of bounded size that all processes of a machine share.

A copy is named by its checksum and size. Its modification time tells until when it is wanted, and the earliest goes
first when room is needed. A download holds a lock on its unfinished file, so that one left by a kill is recognised. A
ledger has the bytes that are taken and the downloads under way, so the folder is listed only to make room.
"""

import hashlib
import math
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
import pyarrow as pa

from hfvision.storage.locks import hold_lock, is_fresh, is_locked

_MOUNTS = Path("/proc/self/mounts")
_NETWORK = re.compile(r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb3|afs|panfs|wekafs|fuse\.(?!.*overlay).*")
_MEMORY = ("tmpfs", "ramfs")
_LASTING_TEMPORARY = "/var/tmp"

# For how many seconds a copy counts as wanted.
DONE = 0
SOON = 10
IN_USE = 20
OPEN = 30
_WORTH_MAPPING = 2**19  # bytes; of a larger image often only a part is decoded
_DEFAULT_LIMIT = 100 * 10**9
_ENTRY = re.compile(r"[0-9a-f]{64}-(\d+)(\.\w+\.part)?")
_LEDGER = "hfvision.ledger"
_MOST_TIME_FOR_LISTING = 0.1  # a share of all time
_SLOW_LISTING = 0.25  # seconds
_THIS_MACHINE = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


def on_local_disk(folder: Path) -> Path:
    """Return `folder`, or a stand-in on a local disk if it is on a network file system, as on a cluster."""
    if not _NETWORK.fullmatch(_file_system(folder)):
        return folder
    for parent in map(Path, (tempfile.gettempdir(), _LASTING_TEMPORARY)):
        if not _NETWORK.fullmatch(kind := _file_system(parent)) and kind not in _MEMORY:
            stand_in = parent / f"{folder.name}-{os.getuid()}"
            with suppress(OSError):
                stand_in.mkdir(0o700, exist_ok=True)
                if stand_in.lstat().st_uid == os.getuid():
                    return stand_in
    return folder


def _file_system(folder: Path) -> str:
    """Return the type of the folder's file system, as Linux names it, or "" on other systems."""
    lines = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    kinds = {Path(point.replace(r"\040", " ")): kind for _, point, kind, *_ in map(str.split, lines)}
    real = folder.resolve()
    return next((kinds[point] for point in (real, *real.parents) if point in kinds), "")


class Cached(Protocol):
    @property
    def sha256(self) -> str: ...

    @property
    def bytes(self) -> int: ...


class Piece(NamedTuple):
    """The name in the cache of something that is no whole file, such as one image."""

    sha256: str
    bytes: int


class _Copy(NamedTuple):
    until: float
    bytes: int
    name: str


class _Ledger(msgspec.Struct):
    """The bytes that the cache takes, with its unfinished files, `parts`, counted in full.

    `bytes` is too high after files were removed. Before `next_listing`, in seconds since 1970, no process lists the
    folder for a copy that it can do without.
    """

    bytes: int
    parts: list[str]
    next_listing: float = 0


class Claim(NamedTuple):
    """An unfinished file: ours to fill, or one that another download is filling."""

    path: Path
    ours: bool

    def is_held(self) -> bool:
        """Tell whether its download is under way. Some file systems show a lock only on the machine that holds it."""
        return is_locked(self.path) or (f".{_THIS_MACHINE}_" not in self.path.name and is_fresh(self.path))


class Cache:
    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder = folder.resolve()
        self._oldest: deque[_Copy] = deque()  # as of the last listing
        self._next_listing = 0.0
        try:
            with self._locked() as ledger:
                self.limit = limit or min(_DEFAULT_LIMIT, (shutil.disk_usage(folder).free + ledger.bytes) // 2)
        except PermissionError:
            raise PermissionError(
                f"The cache in {folder} cannot be written by this user. Choose another cache_dir or, to share it, make "
                f"the folder and its {_LEDGER} writable for all its users."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_oldest": deque(), "_next_listing": 0.0}

    def path(self, file: Cached) -> Path:
        return self.folder / f"{file.sha256}-{file.bytes}"

    def want(self, file: Cached, seconds: float, at_least: bool = False) -> bool:
        """Mark the copy as wanted for so long from now. Return False if there is none."""
        path = self.path(file)
        until = time.time() + seconds
        try:
            if not at_least or path.stat().st_mtime < until:
                with suppress(PermissionError):  # another user's copy serves all the same
                    os.utime(path, (until, until))
        except FileNotFoundError:
            return False
        return True

    def read(self, file: Cached, place: slice) -> np.ndarray | None:
        """Read a stretch of the copy as uint8, or return None if there is no whole copy.

        A short stretch is not mapped, since making and ending a map for each image slows all the work around it.
        """
        with suppress(FileNotFoundError), self.path(file).open("rb", buffering=0) as copy:
            if os.fstat(copy.fileno()).st_size == file.bytes:
                self.want(file, IN_USE, at_least=True)
                if place.stop - place.start < _WORTH_MAPPING:
                    return np.frombuffer(os.pread(copy.fileno(), place.stop - place.start, place.start), np.uint8)
                with pa.memory_map(str(self.path(file))) as mapped:
                    return np.frombuffer(mapped.read_buffer(), np.uint8)[place]
        return None

    def add(self, file: Cached, data: bytes | memoryview | Path) -> None:
        """Keep a copy, unless that would displace one that is still wanted."""
        with self.claim(file, DONE) as claim:
            if claim and claim.ours:
                if isinstance(data, Path):
                    shutil.copyfile(data, claim.path)
                else:
                    claim.path.write_bytes(data)
                self.keep(file, claim, DONE)

    def get_or_make(self, name: str, make: Callable[[], bytes | memoryview]) -> np.ndarray:
        """Return the bytes that are kept under a name, as uint8. One process makes them while the others wait."""
        key = hashlib.sha256(ascii(name).encode()).hexdigest()
        length = Piece(hashlib.sha256(key.encode()).hexdigest(), 8)  # an entry of its own, since a copy's name has it

        def read() -> np.ndarray | None:
            if (stored_length := self.read(length, slice(0, 8))) is None:
                return None
            size = int.from_bytes(stored_length.tobytes())
            return self.read(Piece(key, size), slice(0, size))

        if (kept := read()) is not None:
            return kept
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with hold_lock(self.folder / "locks" / key[:2]):
            if (kept := read()) is not None:
                return kept
            if len(data := make()) + length.bytes > self.limit:
                raise ValueError(f"The cache of {self.limit} bytes is too small for {len(data)}. Raise cache_bytes.")
            for piece, content in (Piece(key, len(data)), data), (length, len(data).to_bytes(8)):
                with self.claim(piece) as claim:
                    if claim and claim.ours:
                        with claim.path.open("wb") as file:
                            file.write(content)
                            file.flush()
                            os.fsync(file.fileno())  # no checksum would tell of a copy that a crash left empty
                        self.keep(piece, claim)
        return np.frombuffer(data, np.uint8)

    @contextmanager
    def claim(self, file: Cached, displace: float = math.inf, waits: bool = True) -> Iterator[Claim | None]:
        """Reserve room for a file, at the cost of copies that are wanted for less than `displace` seconds.

        Yield None if the copy is there by now, or if there is no such room. With `waits`, yield the claim of another
        download of the file if there is one. End our own claim with `keep`.
        """
        with ExitStack() as stack:
            with self._locked() as ledger:
                name = self.path(file).name
                claim = None
                if waits and (other := next((part for part in ledger.parts if part.startswith(f"{name}.")), None)):
                    claim = Claim(self.folder / other, ours=False)
                elif not self._has_whole(file) and self._make_room(ledger, file.bytes, displace):
                    claim = Claim(self.folder / f"{name}.{_THIS_MACHINE}_{secrets.token_hex(4)}.part", ours=True)
                    stack.enter_context(hold_lock(claim.path))
                    stack.callback(claim.path.unlink, missing_ok=True)
                    ledger.bytes += file.bytes
                    ledger.parts.append(claim.path.name)
            yield claim

    def keep(self, file: Cached, claim: Claim, seconds: float = IN_USE) -> None:
        with self._locked() as ledger:  # or a listing under way could miss it under both names
            with suppress(PermissionError):  # in a folder like /tmp, where another user's copy came first
                claim.path.replace(self.path(file))
            self.want(file, seconds)
            ledger.parts = [part for part in ledger.parts if part != claim.path.name]

    def _has_whole(self, file: Cached) -> bool:
        with suppress(FileNotFoundError):
            return self.path(file).stat().st_size == file.bytes
        return False

    def _make_room(self, ledger: _Ledger, nbytes: int, displace: float) -> bool:
        """Evict the oldest copies until `nbytes` fit. A large folder is listed seldom, so the last listing serves."""
        now = time.time()
        may_list = now >= self._next_listing and (displace != DONE or now >= ledger.next_listing)
        if ledger.bytes + nbytes > self.limit and may_list:
            ledger.bytes, ledger.parts, ledger.next_listing = msgspec.structs.astuple(self._list_folder())
        spare = []
        excess = ledger.bytes + nbytes - self.limit
        while excess > 0 and self._oldest and self._oldest[0].until < now + displace:
            copy = self._oldest.popleft()
            with suppress(FileNotFoundError):
                if (self.folder / copy.name).stat().st_mtime <= copy.until:
                    spare.append(copy)
                    excess -= copy.bytes
        if excess > 0:
            self._oldest.extendleft(reversed(spare))
            return False
        for copy in spare:
            (self.folder / copy.name).unlink(missing_ok=True)
            ledger.bytes -= copy.bytes
        return True

    def _list_folder(self) -> _Ledger:
        """Count the cache's own files, and remove those that are cut or abandoned.

        In a folder like /tmp, only its owner can remove a file, so each user has the whole limit.
        """
        begun = time.time()
        ledger = _Ledger(0, [])
        copies = []
        is_sticky = bool(self.folder.stat().st_mode & 0o1000)
        for entry in list(os.scandir(self.folder)):
            if match := _ENTRY.fullmatch(entry.name):
                with suppress(FileNotFoundError, PermissionError):
                    status = entry.stat()
                    size = int(match[1])
                    if match[2] and Claim(Path(entry), ours=False).is_held():
                        ledger.bytes += size
                        ledger.parts.append(entry.name)
                    elif match[2] or status.st_size != size:
                        Path(entry).unlink()
                    elif not is_sticky or status.st_uid == os.geteuid():
                        ledger.bytes += size
                        copies.append(_Copy(status.st_mtime, size, entry.name))
        self._oldest = deque(sorted(copies))
        seconds = time.time() - begun
        self._next_listing = begun + seconds / _MOST_TIME_FOR_LISTING
        ledger.next_listing = self._next_listing if seconds > _SLOW_LISTING else 0
        return ledger

    @contextmanager
    def _locked(self) -> Iterator[_Ledger]:
        """Lock the ledger and yield it, without the downloads that have ended. Changes to it are saved."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with hold_lock(self.folder / _LEDGER) as descriptor:
            try:
                ledger = msgspec.json.decode(os.pread(descriptor, os.fstat(descriptor).st_size, 0), type=_Ledger)
            except msgspec.DecodeError:  # it is new, or a kill cut it off
                ledger = self._list_folder()
            for part in list(ledger.parts):
                if (match := _ENTRY.fullmatch(part)) and not Claim(self.folder / part, ours=False).is_held():
                    with suppress(FileNotFoundError, PermissionError):
                        (self.folder / part).unlink()
                    ledger.parts.remove(part)
                    ledger.bytes -= int(match[1])
            try:
                yield ledger
            finally:
                os.ftruncate(descriptor, os.pwrite(descriptor, msgspec.json.encode(ledger), 0))
