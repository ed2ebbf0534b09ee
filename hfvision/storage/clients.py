"""Single requests to a web server or through a protocol's fsspec library, and the ways in which they fail."""

import errno
import os
import re
import string
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

import fsspec
from fsspec.asyn import sync

from hfvision.storage.urls import join_url, split_query

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TOO_MANY_REQUESTS = 429
_REFUSALS = frozenset(range(400, 500)) - {408, TOO_MANY_REQUESTS}

_CHANGE_MARKS = ("ETag", "etag", "LastModified", "mtime", "created", "blob_id")
# A forked worker must not close the connections that it inherited, as dropping their filesystem would.
_filesystems: dict[int, Any] = {}

_CHUNK_BYTES = 2**20
_MOST_READ_BYTES = 2**30
_PARTIAL = 206
_NOT_FOUND = 404
_BEYOND_THE_END = 416


class MissingError(FileNotFoundError):
    """The storage has no such file."""


class DamagedError(OSError):
    """What arrived is not what was expected. The message follows the file's name, as in "has 5 bytes"."""


class NoRangesError(OSError):
    """The server gives only whole files."""


class OfflineError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("HF_HUB_OFFLINE is set")


class StatusError(OSError):
    """An HTTP answer that is no success."""

    def __init__(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {reason}")
        self.status = status
        self.headers = headers


def status_of(error: Exception) -> int | None:
    """Return an error's HTTP status, from wherever aiohttp, gcsfs or huggingface_hub keeps it."""
    for owner, name in (error, "status"), (error, "code"), (getattr(error, "response", None), "status_code"):
        if isinstance(status := getattr(owner, name, None), int):
            return status
    return None


def is_refusal(error: Exception) -> bool:
    is_forbidden = str(error).startswith("Forbidden:")  # gcsfs has no class for it
    lacks_keys = type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError")
    return isinstance(error, PermissionError) or status_of(error) in _REFUSALS or is_forbidden or lacks_keys


def is_transient(error: Exception) -> bool:
    """Tell whether another try could succeed."""
    is_mistake = isinstance(error, TypeError | ValueError | NotImplementedError | OfflineError)
    return not (is_mistake or is_refusal(error) or getattr(error, "errno", None) == errno.EINVAL)


def asked_pause(error: Exception) -> float | None:
    """Return the seconds that a server asks us to wait, by Retry-After or by the Hub's RateLimit."""
    headers: Any = getattr(getattr(error, "response", error), "headers", None) or {}
    if status_of(error) == TOO_MANY_REQUESTS and (reset := re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))):
        return float(reset[1])
    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        return float(asked)
    with suppress(ValueError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    return None


def describe_error(error: Exception) -> str:
    if isinstance(error, StatusError | OfflineError):
        return str(error)
    if "timeout" in type(error).__name__.lower():
        return f"the server stalled ({type(error).__name__})"
    return f"{type(error).__name__}: {error}"


class Info(NamedTuple):
    """A file's size, if the server tells it, and `marks` that change when the file does, if the storage has any."""

    size: int | None
    marks: tuple[Any, ...]
    has_ranges: bool = True


@dataclass
class DownloadState:
    """One download into `path`, over all its tries.

    Attributes:
        most_bytes: A longer file is damaged.
        is_verified: A checksum will tell if the file changed between two tries.
        report: Is told the bytes so far, and the size of the file if that is known.
        furthest: The most bytes that any try has reached.
        version: What the server said of the file's version when the download began.
    """

    path: Path
    most_bytes: int | None = None
    is_verified: bool = False
    report: Callable[[int, int | None], object] | None = None
    furthest: int = 0
    version: str | None = None

    def reached(self, nbytes: int, size: int | None) -> None:
        if self.most_bytes is not None and nbytes > self.most_bytes:
            raise DamagedError(f"has more than {self.most_bytes} bytes")
        self.furthest = max(self.furthest, nbytes)
        if self.report:
            self.report(nbytes, size)


class Client:
    """A folder at a URL, for the process that made it. `silence` is the seconds that a request waits for a byte.

    Attributes:
        tries: How often a request is worth making. A library that retries by itself gets fewer.
    """

    tries: ClassVar[int] = 6
    refusal_remedy: ClassVar[str] = "Check the address and storage_options (--storage-option)."

    def __init__(self, url: str, options: Mapping[str, Any], silence: float) -> None:
        self.filesystem, self._root = self._connect(url, dict(options), silence)
        _filesystems[id(self.filesystem)] = self.filesystem

    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        """Return the file system and the folder's path in it. fsspec would keep that of a Hub bucket across a fork."""
        return fsspec.url_to_fs(url, **options | ({"skip_instance_cache": True} if url.startswith("hf:") else {}))

    def path(self, name: str) -> str:
        return join_url(self._root, name)

    def version(self, name: str) -> str | None:
        """Return the folder's current revision, if the storage has revisions. `name` is any file in the folder."""
        return None

    def download(self, name: str, transfer: DownloadState) -> None:
        self.filesystem.invalidate_cache()
        self.filesystem.get_file(self.path(name), str(transfer.path), callback=_DownloadCallback(transfer))

    def read(self, name: str) -> bytes:
        self.filesystem.invalidate_cache()  # other machines write here too
        return self.filesystem.cat_file(self.path(name))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self.filesystem.cat_file(self.path(name), start=start, end=stop)

    def info(self, name: str) -> Info:
        self.filesystem.invalidate_cache()
        info = self.filesystem.info(self.path(name))
        return Info(info.get("size"), tuple(info[mark] for mark in _CHANGE_MARKS if info.get(mark)))

    def names(self, depth: int | None) -> list[str]:
        self.filesystem.invalidate_cache()
        root = self._root.rstrip("/")
        return [path.removeprefix(root).lstrip("/") for path in self.filesystem.find(root, maxdepth=depth)]

    def write(self, name: str, data: bytes) -> None:
        self.filesystem.pipe_file(self._path_to_write(name), data)

    def take(self, name: str, file: Path) -> None:
        self.filesystem.put_file(str(file), self._path_to_write(name))

    def copy(self, source: str, name: str) -> None:
        self.filesystem.cp_file(self.path(source), self._path_to_write(name))

    def remove(self, name: str) -> None:
        self.filesystem.rm_file(self.path(name))

    def _path_to_write(self, name: str) -> str:
        # Other paths start with a bucket. Those have no folders, and `makedirs` would create a mistyped bucket.
        if (path := self.path(name)).startswith("/"):
            self.filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path


class LocalClient(Client):
    tries = 1

    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        return fsspec.filesystem("file"), url

    def path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def take(self, name: str, file: Path) -> None:
        file.replace(self._path_to_write(name))


class S3Client(Client):
    tries = 2

    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        config = {"read_timeout": silence, "connect_timeout": silence, "retries": {"mode": "standard"}}
        self._ranges_at_once = options.get("max_concurrency", 1)
        return fsspec.url_to_fs(url, **options | {"config_kwargs": config | (options.get("config_kwargs") or {})})

    def download(self, name: str, transfer: DownloadState) -> None:
        # With several ranges at once, s3fs holds up to 500 MB in memory, and does not resume one that is cut.
        self.filesystem.get_file(
            self.path(name),
            str(transfer.path),
            callback=_DownloadCallback(transfer),
            max_concurrency=self._ranges_at_once,
        )


class _DownloadCallback(fsspec.Callback):
    def __init__(self, transfer: DownloadState) -> None:
        super().__init__()
        self._transfer = transfer

    def call(self, *_: Any, **__: Any) -> None:
        self._transfer.reached(self.value, self.size)


class Response(NamedTuple):
    status: int
    reason: str
    headers: Mapping[str, str]
    chunks: Iterator[bytes]

    @property
    def start(self) -> int:
        """Where in the file the body begins."""
        found = re.match(r"bytes (\d+)-", self.headers.get("Content-Range", ""))
        return int(found[1]) if found and self.status == _PARTIAL else 0

    @property
    def size(self) -> int | None:
        """The size of the whole file, even if the response holds only a range."""
        if self.status in (_PARTIAL, _BEYOND_THE_END):
            told = self.headers.get("Content-Range", "").rpartition("/")[2]
        else:
            is_plain = self.headers.get("Content-Encoding", "identity") == "identity"
            told = self.headers.get("Content-Length", "") if is_plain else ""
        return int(told) if told.isdecimal() else None

    @property
    def version(self) -> str | None:
        """The file's version for an If-Range header, which does not accept a weak ETag."""
        etag = self.headers.get("ETag", "")
        return etag if etag.startswith('"') else self.headers.get("Last-Modified")


class HttpClient(Client):
    """A client that makes the requests of its downloads itself, so that one which breaks off goes on by range."""

    def download(self, name: str, transfer: DownloadState) -> None:
        """Download a file. A partial `transfer.path` is continued only if a change of the file would be noticed."""
        with transfer.path.open("ab", buffering=0) as file:
            offset = file.tell() if transfer.is_verified or transfer.version else 0
            headers = {"Range": f"bytes={offset}-"} if offset else {}
            if offset and transfer.version:
                headers["If-Range"] = transfer.version
            with self._get(name, headers) as response:
                if response.status == _BEYOND_THE_END:
                    if response.size == offset:
                        return
                    file.truncate(0)
                    raise ConnectionError("the file has become shorter")
                if response.start not in (0, offset):
                    file.truncate(0)
                    raise ConnectionError("the server sent another range than the one asked for")
                offset = response.start
                file.truncate(offset)
                transfer.version = response.version
                for chunk in response.chunks:
                    offset += len(chunk)
                    transfer.reached(offset, response.size)
                    while chunk:
                        chunk = chunk[file.write(chunk) :]
                if response.size not in (None, offset):
                    raise ConnectionError(f"the connection ended after {offset} of {response.size} bytes")

    @contextmanager
    def _get(self, name: str, headers: dict[str, str]) -> Iterator[Response]:
        # The offsets of a range are those of the bytes as they are sent.
        with self._request(name, {"Accept-Encoding": "identity"} | headers) as response:
            if response.status >= 300 and not (response.status == _BEYOND_THE_END and "Range" in headers):
                raise self._error(response)
            yield response

    def _error(self, response: Response) -> OSError:
        if response.status == _NOT_FOUND:
            return FileNotFoundError()
        return StatusError(response.status, response.reason, response.headers)

    def _request(self, name: str, headers: dict[str, str]) -> AbstractContextManager[Response]:
        raise NotImplementedError


class WebClient(HttpClient):
    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        import aiohttp

        # By default it cuts off any download after five minutes, and knows no proxy.
        timeout = aiohttp.ClientTimeout(None, sock_read=silence, sock_connect=silence)
        client = {"timeout": timeout, "trust_env": True, "read_bufsize": _CHUNK_BYTES}
        return fsspec.filesystem("http", **options | {"client_kwargs": client | options.get("client_kwargs", {})}), url

    def read(self, name: str) -> bytes:
        with self._get(name, {}) as response:
            return _body(response, _MOST_READ_BYTES)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with self._get(name, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            if response.status == _BEYOND_THE_END:
                return b""
            if response.status != _PARTIAL or response.start != start:
                raise NoRangesError
            return _body(response, stop - start)

    def info(self, name: str) -> Info:
        """Look up a file with a GET of one byte, since a signed URL is not valid for HEAD."""
        with self._get(name, {"Range": "bytes=0-0"}) as response:
            if response.status == _PARTIAL:
                _body(response, 1)  # so that the connection can be used again
            marks = tuple(filter(None, map(response.headers.get, ("ETag", "Last-Modified"))))
            return Info(response.size, marks, response.status == _PARTIAL)

    def _request(self, name: str, headers: dict[str, str]) -> AbstractContextManager[Response]:
        from yarl import URL

        filesystem = self.filesystem
        settings = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | headers}
        address, query = split_query(self.path(name))
        url = filesystem.encode_url(address)
        if query:  # a signature holds only for the very letters that were signed
            url = URL(quote(address + query, safe=string.punctuation), encoded=True)

        async def get() -> Any:
            return await (await filesystem.set_session()).get(url, **settings)

        return _aiohttp_response(filesystem, get)


class GoogleClient(HttpClient):
    """A client for Google Cloud Storage that speaks only HTTP, since gRPC crashes or hangs after a fork.

    Zonal buckets need gcsfs' default class, with gRPC, for which a user sets gcsfs' own variable.
    """

    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        import aiohttp
        from gcsfs.core import GCSFileSystem

        options = {"requests_timeout": aiohttp.ClientTimeout(None, sock_read=silence, sock_connect=silence)} | options
        if "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ:
            return fsspec.url_to_fs(url, **options)
        return GCSFileSystem(**options), url.partition("://")[2]

    def _request(self, name: str, headers: dict[str, str]) -> AbstractContextManager[Response]:
        """Ask for a file with the session and keys of gcsfs. Its own download starts anew after every break."""
        filesystem = self.filesystem

        async def get() -> Any:
            await filesystem._set_session()
            settings = {"params": filesystem._get_params({}), "timeout": filesystem.requests_timeout}
            return await filesystem.session.get(
                filesystem.url(self.path(name)), headers=filesystem._get_headers(headers), **settings
            )

        return _aiohttp_response(filesystem, get)


@contextmanager
def _aiohttp_response(filesystem: Any, get: Callable[[], Any]) -> Iterator[Response]:
    response = sync(filesystem.loop, get)
    try:
        chunks = iter(partial(sync, filesystem.loop, response.content.readany), b"")
        yield Response(response.status, response.reason or "", response.headers, chunks)
    finally:
        filesystem.loop.call_soon_threadsafe(response.release)  # which hangs up on a body that was not read


def _body(response: Response, most_bytes: int) -> bytes:
    body = bytearray()
    for chunk in response.chunks:
        body += chunk
        if len(body) > most_bytes:
            raise DamagedError(f"has more than {most_bytes} bytes")
    return bytes(body)
