"""Fetches a dataset's official files through `datasets`' download manager, and verifies them."""

import hashlib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import datasets
import fsspec

from hfvision.errors import DataError
from hfvision.formats.files.archives import Archive, archive_stem
from hfvision.formats.files.file import File, Span
from hfvision.formats.files.tree import FileTree, local_file

MIRROR_VARIABLE = "HFVISION_MIRROR"
HUB = "https://huggingface.co/datasets"
_HASHES = {32: "md5", 40: "sha1", 64: "sha256"}


class Download(NamedTuple):
    """`checksum` is an MD5, SHA-1 or SHA-256 in hex. `name` is for an address whose end does not tell the format."""

    url: str
    checksum: str | None
    splits: tuple[str, ...] = ()
    name: str = ""


@dataclass(frozen=True)
class Fetcher:
    """With `in_place`, a zip that is not in the cache is read at its address, a member at a time."""

    mirror: str | None = None
    in_place: bool = False
    config: datasets.DownloadConfig = field(default_factory=datasets.DownloadConfig)

    def tree(self, downloads: Iterable[Download], splits: Collection[str] | None) -> FileTree:
        files, archives = [], []
        for download in downloads:
            if splits is None or not download.splits or set(download.splits) & set(splits):
                file, source = self._fetch(download)
                if archive_stem(file.name):
                    archives.append(Archive(file, source))
                else:
                    files.append(replace(file, member=Span(source, 0, file.size)))
        return FileTree(self._cache, files, archives, splits)

    @property
    def _cache(self) -> Path:
        return Path(self.config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH)

    def _fetch(self, download: Download) -> tuple[File, str]:
        """The file under its address, and where its bytes are."""
        url, path = download.url, urlsplit(download.url).path
        if self.mirror:
            url = self.mirror.rstrip("/") + path
        name = download.name or path.rpartition("/")[2]
        in_place = self.in_place and name.endswith(".zip") and not self._is_cached(url)
        config = self.config.copy()
        config.cache_dir, config.use_etag, config.download_desc = self._cache, False, name
        try:
            if in_place and (size := _size_if_seekable(url)):
                return File(name, url, size, (0, 0)), url
            local = Path(datasets.DownloadManager(download_config=config).download(url))
        except Exception as error:  # each protocol's library has errors of its own
            raise DataError(
                f"{url} could not be downloaded ({type(error).__name__}: {error}). Try again, name a mirror with the "
                f"option mirror or {MIRROR_VARIABLE}, or get the file yourself and give its folder as data_dir."
            ) from error
        self._verify(local, url, (download.checksum or "").lower())
        return replace(local_file(name, local), location=url), str(local)

    def _receipt(self, url: str) -> Path:
        """Holds the path of the file that was fetched from `url` and, on a second line, how it was when verified."""
        return self._cache / f"{hashlib.sha256(url.encode()).hexdigest()}.verified"

    def _is_cached(self, url: str) -> bool:
        return self._receipt(url).exists() and Path(self._receipt(url).read_text().partition("\n")[0]).is_file()

    def _verify(self, path: Path, url: str, checksum: str) -> None:
        """Once for each file, since hashing takes a minute for the largest. An empty `checksum` accepts any."""
        receipt, status = self._receipt(url), path.stat()
        state = f"{path}\n{status.st_size} {status.st_mtime_ns} {checksum}"
        if receipt.exists() and receipt.read_text() == state:
            return
        if checksum and (found := _file_checksum(path, _HASHES[len(checksum)])) != checksum:
            if path.is_relative_to(self._cache):
                path.unlink(missing_ok=True)
            raise DataError(
                f"{url} has the checksum {found}, not {checksum}: it is cut off, damaged or another file. Try again "
                "or use another mirror. If you trust the file, get it yourself and give its folder as data_dir."
            )
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(state)


def _file_checksum(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def is_checksum(text: str) -> bool:
    return len(text) in _HASHES and not text.lower().strip("0123456789abcdef")


def _size_if_seekable(url: str) -> int | None:
    if datasets.config.HF_HUB_OFFLINE or not url.startswith("http"):
        return None
    filesystem, path = fsspec.url_to_fs(url, client_kwargs={"trust_env": True})
    with filesystem.open(path, block_size=1) as file:
        try:
            file.seek(-1, os.SEEK_END)
            file.read(1)
        except ValueError:  # the server does not give parts of files
            return None
        return file.size
