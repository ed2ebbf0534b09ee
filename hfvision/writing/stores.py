"""A folder that a build reads and writes whole files in, on this machine or behind an fsspec URL."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from hfvision.shards.remote import shown_url, url_secrets

_CHANGE_MARKS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "created", "blob_id")
_NOT_SECRET = ("endpoint_url", "region_name")


@dataclass(frozen=True)
class Store:
    """Names are relative to it, with forward slashes. Messages name it as `shown`, and never hold `secrets`."""

    filesystem: fsspec.AbstractFileSystem = field(repr=False)
    path: str = field(repr=False)
    shown: str
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def local(cls, folder: Path) -> Self:
        return cls(LocalFileSystem(), folder.absolute().as_posix(), str(folder))

    @classmethod
    def remote(cls, url: str, options: Mapping[str, Any]) -> Self:
        shown = shown_url(url)
        secrets = tuple(sorted({*url_secrets(url), *_texts(options)} - {""}, key=len, reverse=True))
        with _explained(shown, secrets):
            # An instance of its own, since a shared one may remember listings from before.
            filesystem, path = fsspec.url_to_fs(url, **{**options, "skip_instance_cache": True})
        return cls(filesystem, path.rstrip("/"), shown, secrets)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}", shown=f"{self.shown}/{name}")

    def read(self, name: str) -> bytes | None:
        with self._at(name) as path, suppress(FileNotFoundError):
            return self.filesystem.cat_file(path)
        return None

    def size(self, name: str) -> int | None:
        with self._at(name) as path, suppress(FileNotFoundError):
            return self.filesystem.size(path)
        return None

    def stamp(self, name: str) -> str:
        """Changes when the file does. Empty if the storage does not tell."""
        with self._at(name) as path:
            info = self.filesystem.info(path)
        marks = [info[mark] for mark in _CHANGE_MARKS if info.get(mark)]
        return repr((info.get("size"), marks)) if marks else ""

    def names(self, depth: int | None = None) -> list[str]:
        with _explained(self.shown, self.secrets):
            found = self.filesystem.find(self.path, maxdepth=depth)
            self.filesystem.invalidate_cache()  # other machines write here too
        return [path.removeprefix(self.path).lstrip("/") for path in found]

    def write(self, name: str, data: bytes) -> None:
        with self._to_write(name) as path:
            self.filesystem.pipe_file(path, data)

    def take(self, name: str, file: Path) -> None:
        """Store a file from `scratch`."""
        with self._to_write(name) as path:
            if isinstance(self.filesystem, LocalFileSystem):
                file.replace(path)
            else:
                self.filesystem.put_file(str(file), path)

    def copy(self, source: str, name: str) -> None:
        with self._to_write(name) as path:
            try:
                self.filesystem.cp_file(f"{self.path}/{source}", path)
            except NotImplementedError:  # SFTP and FTP servers do not copy
                with self.scratch() as scratch:
                    self.filesystem.get_file(f"{self.path}/{source}", str(scratch / "file"))
                    self.filesystem.put_file(str(scratch / "file"), path)

    def remove(self, name: str) -> None:
        with self._at(name) as path, suppress(FileNotFoundError):
            self.filesystem.rm_file(path)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty local folder. In a local store it lies inside, so that its files need only be renamed."""
        parent = self.path if isinstance(self.filesystem, LocalFileSystem) else None
        with tempfile.TemporaryDirectory(prefix="hfvision-", dir=parent) as folder:
            yield Path(folder)

    @contextmanager
    def _at(self, name: str) -> Iterator[str]:
        with _explained(f"{self.shown}/{name}", self.secrets):
            yield f"{self.path}/{name}"

    @contextmanager
    def _to_write(self, name: str) -> Iterator[str]:
        with self._at(name) as path:
            # Other paths start with a bucket. Those have no folders, and `makedirs` would create a mistyped bucket.
            if path.startswith("/"):
                self.filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield path


@contextmanager
def _explained(shown: str, secrets: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        remedy = "pip install 'hfvision[s3]'" if shown.startswith(("s3:", "s3a:")) else str(error)
        raise ImportError(f"{shown} needs a package that is missing: {remedy}") from None
    except Exception as error:  # each protocol's library has errors of its own
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        for secret in secrets:
            reason = reason.replace(secret, "***")
        remedy = "the permissions and the free space"
        if "://" in shown:
            remedy = "that the bucket or folder exists and can be written, and storage_options (--storage-option)"
        raise OSError(f"{shown} cannot be used ({reason}). Check {remedy}.") from None


def _texts(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str) and key not in _NOT_SECRET:
            yield value
