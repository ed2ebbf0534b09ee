"""Single requests through a protocol's fsspec library, which does its own transfers and has its own timeouts."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import fsspec

from hfvision.storage.faults import DamagedError
from hfvision.storage.urls import joined

_CHANGE_MARKS = ("ETag", "etag", "LastModified", "mtime", "created", "blob_id")
# A forked worker must not close the connections that it inherited, as dropping their filesystem would.
_filesystems: dict[int, Any] = {}


class Info(NamedTuple):
    """`marks` change when the file does, and are empty if the storage does not tell. A web server may tell no size."""

    size: int | None
    marks: tuple[Any, ...]
    has_ranges: bool = True


@dataclass
class Transfer:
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
        """fsspec keeps one instance for each process and options. That of the Hub's buckets outlives a fork."""
        return fsspec.url_to_fs(url, **options | ({"skip_instance_cache": True} if url.startswith("hf:") else {}))

    def path(self, name: str) -> str:
        return joined(self._root, name)

    def version(self, name: str) -> str | None:
        """The folder's current revision, if the storage has revisions. `name` is any file in the folder."""
        return None

    def download(self, name: str, transfer: Transfer) -> None:
        self.filesystem.invalidate_cache()
        self.filesystem.get_file(self.path(name), str(transfer.path), callback=_Progress(transfer))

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

    def download(self, name: str, transfer: Transfer) -> None:
        # With several ranges at once, s3fs holds up to 500 MB in memory, and does not resume one that is cut.
        self.filesystem.get_file(
            self.path(name), str(transfer.path), callback=_Progress(transfer), max_concurrency=self._ranges_at_once
        )


class GoogleClient(Client):
    """gcsfs' default class opens a gRPC channel, and gRPC crashes or hangs in the forks of a process that has used it.

    Its plain class speaks HTTP alone. Zonal buckets need the other, for which a user sets gcsfs' own variable.
    """

    tries = 2

    def _connect(self, url: str, options: dict[str, Any], silence: float) -> tuple[Any, str]:
        import aiohttp
        from gcsfs.core import GCSFileSystem

        options = {"requests_timeout": aiohttp.ClientTimeout(None, sock_read=silence, sock_connect=silence)} | options
        if "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ:
            return fsspec.url_to_fs(url, **options)
        return GCSFileSystem(**options), url.partition("://")[2]


class _Progress(fsspec.Callback):
    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self._transfer = transfer

    def call(self, *_: Any, **__: Any) -> None:
        self._transfer.reached(self.value, self.size)
