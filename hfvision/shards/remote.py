"""Downloads from any fsspec URL, with retries, in bounded time."""

import errno
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec

from hfvision.errors import ShardError

_LOGIN = re.compile(r"(?<=://)([^/]*)@")
_QUERY = re.compile(r"\?(.*)")


Result = TypeVar("Result")

_TRIES = 6
_STALLS = 3
_POLL_SECONDS = 0.02
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_USE_RETRYING = frozenset(range(400, 500)) - {408, 429}
# A forked worker must not close the connections that it inherited, as dropping their filesystem would.
_filesystems: list[Any] = []


class StalledError(TimeoutError):
    pass


class DamagedError(OSError):
    """What arrived is not what the manifest describes."""


_FEWER_TRIES: dict[type, int] = {StalledError: _STALLS, DamagedError: 2}


class Remote:
    """A folder at a URL. A download is given up after about `timeout` seconds in which nothing arrives."""

    def __init__(self, url: str, options: dict[str, Any], timeout: float) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout is a positive number of seconds, not {timeout!r}.")
        self.url, self._options, self._timeout = url, options, timeout
        self._connections: dict[int, tuple[Any, str]] = {}
        self._connection()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self._options, self._timeout)

    def __str__(self) -> str:
        return shown_url(self.url)

    def download(self, name: str, path: Path, most_bytes: int) -> None:
        """One try. It runs in a thread that can be left behind, since fsspec has no timeout for all its protocols."""
        filesystem, root = self._connection()
        base, mark, query = root.partition("?")
        progress, outcome = _Progress(most_bytes), Future[None]()

        def run() -> None:
            try:
                filesystem.get_file(f"{base.rstrip('/')}/{name}{mark}{query}", str(path), callback=progress)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        threading.Thread(target=run, daemon=True).start()
        try:
            self.watch(path, lambda: bool(wait([outcome], _POLL_SECONDS).done))
        finally:
            progress.most_bytes = -1
        outcome.result()

    def watch(self, path: Path, finished: Callable[[], bool]) -> None:
        """Wait for a download into `path` for as long as something arrives."""
        written, since = None, time.monotonic()
        while not finished():
            if (now_written := _last_write(path)) != written:
                written, since = now_written, time.monotonic()
            elif time.monotonic() - since > self._timeout / _STALLS:
                raise StalledError(f"the server stalled, and sent nothing for {self._timeout / _STALLS:.3g} s")

    def retrying(self, name: str, attempt: Callable[[], Result], disk: Path) -> Result:
        """Tries again after longer and longer pauses. `disk` is the folder that `attempt` writes to."""
        where, failures = f"{self}/{name}", 0
        while True:
            try:
                return attempt()
            except Exception as error:  # each protocol has errors of its own
                if isinstance(error, FileNotFoundError) and not str(error.filename).startswith(str(disk)):
                    raise ShardError(f"{where} is missing. Check the address, or build or upload it again.") from None
                if getattr(error, "errno", None) in _DISK_FULL:
                    raise OSError(
                        f"The disk of {disk} is full ({error}), so {where} cannot be cached. "
                        "Free some room, lower cache_bytes, or choose another cache_dir."
                    ) from None
                failures += _TRIES // _FEWER_TRIES.get(type(error), _TRIES)
                refused = isinstance(error, PermissionError) or getattr(error, "status", None) in _NO_USE_RETRYING
                if refused or failures >= _TRIES:
                    raise _final(where, error, refused) from None
            time.sleep(self._timeout * 2.0 ** (failures - _TRIES - 2))

    def _connection(self) -> tuple[Any, str]:
        if (process := os.getpid()) not in self._connections:
            options = self._options
            if self.url.startswith(("http://", "https://")):
                import aiohttp

                # By default it cuts off any download after five minutes, and knows no proxy.
                client = {"timeout": aiohttp.ClientTimeout(total=None, sock_read=self._timeout), "trust_env": True}
                options = options | {"client_kwargs": client | options.get("client_kwargs", {})}
            try:
                self._connections[process] = filesystem, _ = fsspec.core.url_to_fs(self.url, **options)
            except ImportError as error:
                raise ValueError(f"{self} needs a package that is not installed. {error}") from None
            if not any(filesystem is known for known in _filesystems):
                _filesystems.append(filesystem)
        return self._connections[process]


class _Progress(fsspec.Callback):
    """Ends a download that brings too much, or that was given up."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self.most_bytes = most_bytes

    def call(self, *_: Any, **__: Any) -> None:
        if self.value > self.most_bytes:
            raise DamagedError(f"has more than {self.most_bytes} bytes")


def _last_write(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _final(where: str, error: Exception, refused: bool) -> Exception:
    if isinstance(error, DamagedError):
        return ShardError(f"{where} {error}. If it was built again, open the stream again. Otherwise upload it again.")
    # The text of an HTTP error repeats the address, with any token in it.
    cause = f"HTTP {error.status} {getattr(error, 'message', '')}" if hasattr(error, "status") else str(error)
    if refused:
        return PermissionError(f"{where} was refused: {cause}. Check the address and storage_options.")
    return ConnectionError(
        f"{where} could not be fetched in several tries: {cause or type(error).__name__}. "
        "Check the server and the network, or raise the stream's timeout."
    )


def shown_url(url: str) -> str:
    """Without its login and its query, either of which may be a token."""
    return _QUERY.sub("", _LOGIN.sub("", url)).rstrip("/")


def url_secrets(url: str) -> set[str]:
    """The password or token, and the query, as they are written and as a library may repeat them."""
    found = [*(login.split(":", 1)[-1] for login in _LOGIN.findall(url)), *_QUERY.findall(url)]
    return {*found, *map(unquote, found)}
