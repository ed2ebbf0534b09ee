"""Fetches a dataset's official files into the cache of `datasets`, and verifies them."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import datasets
from tqdm.auto import tqdm

from hfvision.errors import DataError
from hfvision.formats.common.file import File, Span
from hfvision.formats.common.file_tree import Archive, FileTree, RemoteZip, archive_stem, local_file
from hfvision.formats.common.report import Reporter
from hfvision.storage.clients import DamagedError, DownloadState, OfflineError
from hfvision.storage.hub import as_hub_url, options_for
from hfvision.storage.locks import hold_lock
from hfvision.storage.store import Store
from hfvision.storage.urls import join_url, local_path, shown_url

MIRROR_VARIABLE = "HFVISION_MIRROR"
HUB = "https://huggingface.co/datasets"
_HASHES = {32: "md5", 40: "sha1", 64: "sha256"}


class Download(NamedTuple):
    """One official file.

    Attributes:
        checksum: An MD5, SHA-1 or SHA-256 in hex.
        name: For an address whose end does not tell the format.
        mirrors: Further addresses of the file, which are tried in turn if `url` fails.
    """

    url: str
    checksum: str | None
    splits: tuple[str, ...] = ()
    name: str = ""
    mirrors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fetcher:
    """Fetches official files. `mirror` has the user's hosts, parted by spaces.

    With `in_place`, a zip that is not in the cache is read at its address, a member at a time.
    """

    mirror: str | None = None
    in_place: bool = False
    config: datasets.DownloadConfig = field(default_factory=datasets.DownloadConfig)

    def tree(self, downloads: Iterable[Download], splits: Collection[str] | None, report: Reporter) -> FileTree:
        files = []
        archives = []
        for download in downloads:
            if splits is None or not download.splits or set(download.splits) & set(splits):
                file, source = self._fetch(download)
                if archive_stem(file.name):
                    archives.append(Archive(file, source))
                else:
                    files.append(replace(file, member=Span(str(source), 0, file.size)))
        return FileTree(self._cache, files, archives, report, splits)

    @property
    def _cache(self) -> Path:
        return Path(self.config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH)

    def _fetch(self, download: Download) -> tuple[File, str | RemoteZip]:
        """Fetch a file from the first address that works. Return it, named by that address, and where its bytes are."""
        path = urlsplit(download.url).path
        urls = [download.url, *download.mirrors]
        if self.mirror:
            hosts = [self.mirror] if local_path(self.mirror) else self.mirror.split()
            urls = [join_url(host, path.lstrip("/")) for host in hosts]
        name = download.name or path.rpartition("/")[2]
        checksum = (download.checksum or "").lower()
        failures = []
        for url in sorted(urls, key=lambda url: not self._existing_copy(url)):
            try:
                if self.in_place and name.endswith(".zip") and (remote := self._in_place(url)):
                    return File(name, shown_url(url), remote.size, (0, 0)), remote
                local = self._local_copy(url, name, checksum)
                return replace(local_file(name, local), location=shown_url(url)), str(local)
            except DamagedError as error:
                failures.append(f"{error}: it is cut off, damaged or another file.")
            except (OSError, ValueError) as error:
                failures.append(f"{shown_url(url)} could not be downloaded: {error}")
        raise DataError(
            f"{' '.join(failures)} Try again, name a mirror with the option mirror or {MIRROR_VARIABLE}, or get the "
            "file yourself and give its folder as data_dir."
        )

    def _in_place(self, url: str) -> RemoteZip | None:
        if self._existing_copy(url) or local_path(url):
            return None
        store, name = self._store(url)
        size, _, has_ranges = store.info(name)
        return RemoteZip(store, name, size) if size and has_ranges else None

    def _local_copy(self, url: str, name: str, checksum: str) -> Path:
        """Return the path of a verified copy. It is hashed only once, since that takes a minute for the largest."""
        cached = self._cache_path(url)
        receipt = cached.with_suffix(".verified")
        kept = None if self.config.force_download else self._existing_copy(url)
        if kept and receipt.exists() and receipt.read_text() == _state(kept, checksum):
            return kept
        self._cache.mkdir(parents=True, exist_ok=True)
        with hold_lock(cached.with_suffix(".downloading")):
            kept = None if self.config.force_download else self._existing_copy(url)  # of the lock's last holder
            if given := local_path(url):
                _check(checksum, copy := given.absolute(), f"{url} ")
            elif kept and _has_checksum(checksum, kept):
                copy = kept
            else:
                self._download(url, copy := cached, name, checksum)
            receipt.write_text(_state(copy, checksum))
        return copy

    def _download(self, url: str, path: Path, shown_name: str, checksum: str) -> None:
        """Download to `path`. After a failure the next run resumes, if a checksum can vouch for the result."""
        store, name = self._store(url)
        unfinished = path.with_suffix(".incomplete")
        # Unless the download is forced, a copy that is there has failed its checksum.
        (unfinished if self.config.force_download else path).unlink(missing_ok=True)
        is_quiet = self.config.disable_tqdm or not datasets.is_progress_bar_enabled()
        with tqdm(desc=shown_name, unit="B", unit_scale=True, delay=1, disable=is_quiet) as bar:

            def report(nbytes: int, size: int | None) -> None:
                bar.total = size
                bar.update(nbytes - bar.n)

            store.download(name, DownloadState(unfinished, None, bool(checksum), report), partial(_check, checksum))
        unfinished.replace(path)

    def _store(self, url: str) -> tuple[Store, str]:
        if datasets.config.HF_HUB_OFFLINE:
            raise OSError(f"it is not in {self._cache}, and {OfflineError()}.")
        return Store.of_file(as_hub_url(url), options_for(as_hub_url(url), self.config))

    def _cache_path(self, url: str) -> Path:
        """Return the path that `datasets` gives its copy of a URL."""
        return self._cache / hashlib.sha256(url.encode()).hexdigest()

    def _existing_copy(self, url: str) -> Path | None:
        """Return the path of an existing copy. A receipt has that path, and below it the state that was verified."""
        copies = [cached := self._cache_path(url)]
        with suppress(FileNotFoundError):
            copies.append(Path(cached.with_suffix(".verified").read_text().partition("\n")[0]))
        return next((copy for copy in reversed(copies) if copy.is_file()), None)


def is_checksum(text: str) -> bool:
    return len(text) in _HASHES and not text.lower().strip("0123456789abcdef")


def _state(path: Path, checksum: str) -> str:
    status = path.stat()
    return f"{path}\n{status.st_size} {status.st_mtime_ns} {checksum}"


def _check(checksum: str, path: Path, subject: str = "") -> None:
    """Raise DamagedError unless the file has the checksum. An empty one accepts any file."""
    with path.open("rb") as file:
        if checksum and (found := hashlib.file_digest(file, _HASHES[len(checksum)]).hexdigest()) != checksum:
            raise DamagedError(f"{subject}has the checksum {found}, not {checksum}")


def _has_checksum(checksum: str, path: Path) -> bool:
    with suppress(DamagedError):
        _check(checksum, path)
        return True
    return False
