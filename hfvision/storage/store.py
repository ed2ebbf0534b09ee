"""`Store`: a folder, on this machine or at a URL, with one rule for retrying and one for messages."""

import io
import os
import re
import tempfile
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from hfvision.errors import ShardError
from hfvision.parallel import parallel_map
from hfvision.storage import clients
from hfvision.storage.clients import (
    Client,
    DamagedError,
    DownloadState,
    GoogleClient,
    Info,
    LocalClient,
    MissingError,
    NoRangesError,
    S3Client,
    WebClient,
)
from hfvision.storage.hub import HubClient, OvertakenError, is_repository, is_same_revision
from hfvision.storage.retries import Retries
from hfvision.storage.urls import folder_and_name, join_url, local_path, redact_secrets, shown_url
from hfvision.timing import timed

DEFAULT_TIMEOUT = 60.0
_SILENCES_PER_TIMEOUT = 3
_COMMIT = re.compile("[0-9a-f]{40}")
_CLIENTS: dict[str, type[Client]] = {
    **dict.fromkeys(("http", "https"), WebClient),
    **dict.fromkeys(("s3", "s3a"), S3Client),
    **dict.fromkeys(("gs", "gcs"), GoogleClient),
}

Result = TypeVar("Result")

_BLOCK_BYTES = 2**18
_KEPT_BYTES = 2**27
_MOST_BRIDGED_BYTES = 2**14
_MOST_REQUEST_BYTES = 2**24
_REQUESTS_AT_ONCE = 8

ByteRange = tuple[int, int]
"""From the first byte to before the second."""


class Store:
    """A folder whose files are named with forward slashes. Its messages hold no secret of the URL or the options.

    A request is tried again after longer and longer pauses, until nothing has arrived for about `timeout` seconds.
    Each process makes a client of its own, so none that was made before a fork is used after it.
    """

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float, shown: str) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}.")
        self.url = url
        self.timeout = timeout
        self._options = dict(options)
        self._shown = shown
        self._clients: dict[int, Client] = {}

    @classmethod
    def local(cls, folder: Path) -> Self:
        return cls(folder.absolute().as_posix(), {}, DEFAULT_TIMEOUT, str(folder))

    @classmethod
    def at(cls, place: str, options: Mapping[str, Any] | None = None, timeout: float = DEFAULT_TIMEOUT) -> Self:
        """Open a path or a URL, with `options` for its fsspec file system. Refuse a protocol that is not installed."""
        if (folder := local_path(place)) is not None:
            return cls.local(folder)
        store = cls(place, options or {}, timeout, shown_url(place))
        store._client()
        return store

    @classmethod
    def of_file(cls, place: str, options: Mapping[str, Any] | None = None) -> tuple[Self, str]:
        """Return the folder of a file, and its name there."""
        if (path := local_path(place)) is not None:
            return cls.local(path.parent), path.name
        folder, name = folder_and_name(place)
        return cls.at(folder, options), name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self._options, self.timeout, self._shown)

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> Self:
        url = f"{self.url}/{name}" if self.is_local else join_url(self.url, name)
        return type(self)(url, self._options, self.timeout, f"{self}/{name}")

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")

    def at_current_revision(self, name: str) -> Self:
        """Return the folder at its current revision, if its storage has revisions. `name` is any file in it."""
        version = self.request(name, lambda client: client.version(name))
        return self.at_revision(version) if version else self

    def at_revision(self, revision: str) -> Self:
        return type(self)(self.url, self._options | {"revision": revision}, self.timeout, str(self))

    def pin_for(self, url: str) -> dict[str, Any]:
        """Return the options with which another folder of the same repository is read at the revision of this one."""
        is_pinned = "revision" in self._options and is_same_revision(self.url, url)
        return {"revision": self._options["revision"]} if is_pinned else {}

    def read(self, name: str) -> bytes | None:
        with suppress(MissingError):
            return self.request(name, lambda client: client.read(name))
        return None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Read the bytes from `start` to before `stop`. Raise NoRangesError if the server gives only whole files."""

        def read(client: Client) -> bytes:
            if len(data := client.read_range(name, start, stop)) != stop - start:
                raise DamagedError(f"ends before byte {stop}")
            return data

        return self.request(name, read) if stop > start else b""

    def download(self, name: str, transfer: DownloadState, check: Callable[[Path], None] | None = None) -> None:
        """Fill `transfer.path`. `check` raises DamagedError for a wrong file, which then gets one more try."""

        def download(client: Client) -> None:
            try:
                client.download(name, transfer)
                if check:
                    check(transfer.path)
            except DamagedError:
                with suppress(FileNotFoundError):  # a library may delete what it could not finish
                    os.truncate(transfer.path, 0)
                raise

        self.request(name, download, transfer)

    def info(self, name: str) -> Info:
        return self.request(name, lambda client: client.info(name))

    def stamp(self, name: str) -> tuple[Any, ...] | None:
        """Return what changes whenever a file does, or None if the storage tells nothing of the kind."""
        if self.is_local:
            status = Path(self.url, name).stat()
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if is_repository(self.url) and _COMMIT.fullmatch(revision := self._options.get("revision") or ""):
            return (revision,)
        size, marks, _ = self.info(name)
        return (size, *marks) if marks else None

    def size(self, name: str) -> int | None:
        with suppress(MissingError):
            return self.info(name).size
        return None

    def names(self, depth: int | None = None) -> list[str]:
        return self.request("", lambda client: client.names(depth))

    def write(self, name: str, data: bytes) -> None:
        self.request(name, lambda client: client.write(name, data))

    def take(self, name: str, file: Path) -> None:
        """Store a file from `scratch`."""
        self.request(name, lambda client: client.take(name, file))

    def copy(self, source: str, name: str) -> None:
        def copy(client: Client) -> None:
            try:
                client.copy(source, name)
            except NotImplementedError:  # SFTP and FTP servers do not copy
                with self.scratch() as scratch:
                    client.download(source, DownloadState(scratch / "file"))
                    client.take(name, scratch / "file")

        self.request(name, copy)

    def remove(self, name: str) -> None:
        with suppress(MissingError):
            self.request(name, lambda client: client.remove(name))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield an empty local folder. In a local store it lies inside, so that its files need only be renamed."""
        with tempfile.TemporaryDirectory(prefix="hfvision-", dir=self.url if self.is_local else None) as folder:
            yield Path(folder)

    def request(self, name: str, send: Callable[[Any], Result], transfer: DownloadState | None = None) -> Result:
        """Call `send` with this process's client, and retry. A download that gets further starts its tries anew."""
        client = self._client()
        retries = Retries(self.timeout)
        while True:
            furthest = transfer.furthest if transfer else 0
            try:
                return send(client)
            except Exception as error:  # each protocol's library has errors of its own
                is_disk_error = transfer and _is_disk_error(error, transfer.path)
                if is_disk_error or isinstance(error, NoRangesError | OvertakenError):
                    raise
                if transfer and transfer.furthest > furthest and not isinstance(error, DamagedError):
                    retries = Retries(self.timeout)
                if (pause := retries.pause_after(error, client.tries)) is None:
                    raise self._explain_error(error, name, client) from None
            time.sleep(pause)

    def _explain_error(self, error: Exception, name: str, client: Client) -> Exception:
        where = f"{self}/{name}".removesuffix("/")
        url = "" if self.is_local else self.url
        cause = redact_secrets(clients.describe_error(error), url, self._options).rstrip(".")
        if isinstance(error, DamagedError):
            return DamagedError(f"{where} {error}")
        if isinstance(error, FileNotFoundError):
            return MissingError(f"{where} is missing. Check the address, and that the bucket or folder exists.")
        if self.is_local:
            return OSError(f"{where} cannot be used ({cause}). Check the permissions and the free space.")
        if clients.is_refusal(error):
            return PermissionError(f"{where} was refused: {cause}. {client.refusal_remedy}")
        if isinstance(error, clients.OfflineError):
            return ConnectionError(f"{where} cannot be reached, since {cause}. Unset it.")
        if not clients.is_transient(error):
            return OSError(f"{where} cannot be used ({cause}). {client.refusal_remedy}")
        return ConnectionError(
            f"{where} could not be fetched or stored in several tries: {cause}. "
            "Check the server and the network, or raise the stream's timeout."
        )

    def _client(self) -> Client:
        if (process := os.getpid()) not in self._clients:
            protocol = self.url.partition("://")[0].lower()
            kind = LocalClient if self.is_local else HubClient if is_repository(self.url) else _CLIENTS.get(protocol)
            try:
                client = (kind or Client)(self.url, self._options, self.timeout / _SILENCES_PER_TIMEOUT)
            except ImportError as error:
                remedy = {S3Client: "pip install s3fs", GoogleClient: "pip install gcsfs"}.get(kind, error)  # type: ignore[arg-type]
                raise ImportError(f"{self} needs a package that is not installed: {remedy}") from None
            except Exception as error:
                kind_of_error = ValueError if isinstance(error, ValueError | TypeError) else OSError
                cause = redact_secrets(str(error), self.url, self._options).rstrip(".")
                raise kind_of_error(f"{self} cannot be used: {cause}. {Client.refusal_remedy}") from None
            self._clients[process] = client
        return self._clients[process]


def _is_disk_error(error: Exception, path: Path) -> bool:
    return isinstance(error, OSError) and (error.errno in clients.DISK_FULL or str(error.filename) == str(path))


@dataclass
class _RangeRequest:
    store: Store
    name: str
    start: int
    stop: int

    def send(self) -> memoryview:
        return memoryview(self.store.read_range(self.name, self.start, self.stop))

    def can_take(self, store: Store, name: str, start: int, stop: int) -> bool:
        # To bridge a gap is worth it for a header, and not for an image that another machine reads.
        is_near = start - self.stop <= min(_MOST_BRIDGED_BYTES, stop - start)
        return (store, name) == (self.store, self.name) and is_near and stop - self.start <= _MOST_REQUEST_BYTES


def read_ranges(wanted: Sequence[tuple[Store, str, ByteRange]]) -> list[memoryview]:
    """Read each range. Neighbours in one file share a request, and the requests run side by side."""
    requests: list[_RangeRequest] = []
    places = {}  # for each range, the number of its request and its place in the response
    for number in sorted(range(len(wanted)), key=lambda number: (id(wanted[number][0]), wanted[number][1:])):
        store, name, (start, stop) = wanted[number]
        if not requests or not requests[-1].can_take(store, name, start, stop):
            requests.append(_RangeRequest(store, name, start, stop))
        request = requests[-1]
        request.stop = max(request.stop, stop)
        places[number] = len(requests) - 1, slice(start - request.start, stop - request.start)
    bodies = list(parallel_map(_RangeRequest.send, requests, _REQUESTS_AT_ONCE))
    return [bodies[request_number][place] for _, (request_number, place) in sorted(places.items())]


class RangeFile(io.RawIOBase):
    """A remote file for a parser that seeks. With `reads_ahead` it is read in blocks, and keeps the latest 128 MB."""

    def __init__(self, store: Store, name: str, size: int, reads_ahead: bool = True) -> None:
        self._reads_ahead = reads_ahead
        self._store = store
        self.name = name
        self._size = size
        self._position = 0
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._announced = 0, b""

    def announce(self, start: int, stop: int) -> None:
        """Fetch the range of the next reads. In a file too large to keep, whole blocks around it would be wasted."""
        if self._size > _KEPT_BYTES or not self._reads_ahead:
            self._announced = start, self._store.read_range(self.name, start, min(stop, self._size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        start = self._position
        stop = min(start + len(out), self._size)
        if stop <= start:
            return 0
        first, data = self._announced
        is_announced = first <= start <= stop <= first + len(data)
        if not is_announced and not self._reads_ahead:
            first = start
            data = self._store.read_range(self.name, start, stop)
        elif not is_announced:
            numbers = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
            first = numbers.start * _BLOCK_BYTES
            data = self._read_blocks(numbers)
        out[: stop - start] = memoryview(data)[start - first : stop - first]
        self._position = stop
        return stop - start

    def _read_blocks(self, numbers: range) -> bytes:
        if missing := [number for number in numbers if number not in self._blocks]:
            stop = min((missing[-1] + 1) * _BLOCK_BYTES, self._size)
            data = self._store.read_range(self.name, missing[0] * _BLOCK_BYTES, stop)
            for number, offset in enumerate(range(0, len(data), _BLOCK_BYTES), missing[0]):
                self._blocks[number] = data[offset : offset + _BLOCK_BYTES]
        for number in numbers:
            self._blocks.move_to_end(number)
        blocks = b"".join(self._blocks[number] for number in numbers)
        while len(self._blocks) * _BLOCK_BYTES > _KEPT_BYTES:
            self._blocks.popitem(last=False)
        return blocks

    def close(self) -> None:
        self._blocks.clear()
        super().close()


class FileInPlace:
    """A file at a path or a URL, of which only ranges are read. `open_store` gives its folder and its name there."""

    def __init__(self, place: str, open_store: Callable[[str], tuple[Store, str]] | None = None) -> None:
        path = local_path(place)
        self.path = path.absolute() if path else None
        self.url = str(self.path) if self.path else shown_url(place)
        self._store, self._name = (open_store or Store.of_file)(self.url if path else place)

    def __str__(self) -> str:
        return self.url if self.path else f"{self._store}/{self._name}"

    def open(self) -> tuple[Any, int]:
        """Open the file for a parser that seeks, and return it with its size."""
        if self.path:
            return self.path.open("rb"), self.path.stat().st_size
        size, _, has_ranges = self._store.info(self._name)
        if size is None or not has_ranges:
            raise ShardError(f"The server of {self} gives no ranges, so it cannot be read in place. Download it.")
        return RangeFile(self._store, self._name, size), size

    @timed("fetch")
    def read_ranges(self, ranges: list[tuple[int, int]]) -> Sequence[Any]:
        if self.path is None:
            return read_ranges([(self._store, self._name, span) for span in ranges])
        with self.path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in ranges]
