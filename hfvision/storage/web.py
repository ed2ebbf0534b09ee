"""Files on a web server. fsspec neither resumes a download nor checks a range, so its session is used directly."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import fsspec
from fsspec.asyn import sync

from hfvision.storage.clients import Client, Info, Transfer
from hfvision.storage.faults import DamagedError, NoRangesError, StatusError

CHUNK_BYTES = 2**20
_MOST_READ_BYTES = 2**30
_PARTIAL, _NOT_FOUND, _BEYOND_THE_END = 206, 404, 416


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


class WebClient(Client):
    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        import aiohttp

        # By default it cuts off any download after five minutes, and knows no proxy.
        timeout = aiohttp.ClientTimeout(None, sock_read=silence, sock_connect=silence)
        client = {"timeout": timeout, "trust_env": True, "read_bufsize": CHUNK_BYTES}
        return fsspec.filesystem("http", **options | {"client_kwargs": client | options.get("client_kwargs", {})}), url

    def download(self, name: str, transfer: Transfer) -> None:
        """Download a file. A partial `transfer.path` is continued only if a change of the file would be noticed."""
        with transfer.path.open("ab", buffering=0) as file:
            offset = file.tell() if transfer.is_verified or transfer.version else 0
            headers = {"Range": f"bytes={offset}-"} if offset else {}
            with self._get(
                name, headers | ({"If-Range": transfer.version} if offset and transfer.version else {})
            ) as got:
                if got.status == _BEYOND_THE_END:
                    if got.size == offset:
                        return
                    file.truncate(0)
                    raise ConnectionError("the file has become shorter")
                if got.start not in (0, offset):
                    file.truncate(0)
                    raise ConnectionError("the server sent another range than the one asked for")
                file.truncate(offset := got.start)
                transfer.version = got.version
                for chunk in got.chunks:
                    transfer.reached(offset := offset + len(chunk), got.size)
                    while chunk:
                        chunk = chunk[file.write(chunk) :]
                if got.size not in (None, offset):
                    raise ConnectionError(f"the connection ended after {offset} of {got.size} bytes")

    def read(self, name: str) -> bytes:
        with self._get(name, {}) as got:
            return _body(got, _MOST_READ_BYTES)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with self._get(name, {"Range": f"bytes={start}-{stop - 1}"}) as got:
            if got.status == _BEYOND_THE_END:
                return b""
            if got.status != _PARTIAL or got.start != start:
                raise NoRangesError
            return _body(got, stop - start)

    def info(self, name: str) -> Info:
        """Look up a file with a GET of one byte, since a signed URL is not valid for HEAD."""
        with self._get(name, {"Range": "bytes=0-0"}) as got:
            if got.status == _PARTIAL:
                _body(got, 1)  # so that the connection can be used again
            marks = tuple(filter(None, map(got.headers.get, ("ETag", "Last-Modified"))))
            return Info(got.size, marks, got.status == _PARTIAL)

    @contextmanager
    def _get(self, name: str, headers: dict[str, str]) -> Iterator[Response]:
        # The offsets of a range are those of the bytes as they are sent.
        with self._request(name, {"Accept-Encoding": "identity"} | headers) as got:
            if got.status >= 300 and not (got.status == _BEYOND_THE_END and "Range" in headers):
                raise self._error(got)
            yield got

    def _error(self, got: Response) -> OSError:
        return FileNotFoundError() if got.status == _NOT_FOUND else StatusError(got.status, got.reason, got.headers)

    def _request(self, name: str, headers: dict[str, str]) -> AbstractContextManager[Response]:
        return _aiohttp_response(self.filesystem, self.path(name), headers)


@contextmanager
def _aiohttp_response(filesystem: Any, url: str, headers: dict[str, str]) -> Iterator[Response]:
    settings = filesystem.kwargs | {"headers": filesystem.kwargs.get("headers", {}) | headers}

    async def get() -> Any:
        return await (await filesystem.set_session()).get(filesystem.encode_url(url), **settings)

    response = sync(filesystem.loop, get)
    try:
        chunks = iter(partial(sync, filesystem.loop, response.content.readany), b"")
        yield Response(response.status, response.reason or "", response.headers, chunks)
    finally:
        filesystem.loop.call_soon_threadsafe(response.release)  # which hangs up on a body that was not read


def _body(got: Response, most_bytes: int) -> bytes:
    body = bytearray()
    for chunk in got.chunks:
        body += chunk
        if len(body) > most_bytes:
            raise DamagedError(f"has more than {most_bytes} bytes")
    return bytes(body)
