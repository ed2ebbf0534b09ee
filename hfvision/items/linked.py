"""TIFFs that are read where they lie, on this machine or by range at a URL."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.links import Link
from hfvision.codecs.regions import TiffImage
from hfvision.errors import DataError, ShardError
from hfvision.storage.ranges import RangeFile, read_ranges
from hfvision.storage.store import Store
from hfvision.storage.urls import local_path, shown_url
from hfvision.timing import timed
from hfvision.validation import check_utf_8

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".svs")
_FILES_KEPT = 128
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_parsed: dict[tuple[Any, ...], TiffImage] = {}
_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

OpenStore = Callable[[str], tuple[Store, str]]


def is_tiff_name(place: object) -> bool:
    return isinstance(place, str | os.PathLike) and shown_url(os.fspath(place)).lower().endswith(TIFF_SUFFIXES)


class LinkedFile:
    """The layouts of the latest files are kept, so a process parses each once. No file stays open."""

    def __init__(self, store: Store, name: str, fingerprint: int | None = None) -> None:
        self._store, self._name, self._fingerprint = store, name, fingerprint
        self._path = Path(store.url, name) if store.is_local else None

    def __str__(self) -> str:
        return str(self._path or f"{self._store}/{self._name}")

    def tiff(self) -> TiffImage:
        try:
            status = self._path.stat() if self._path else None
            version = (status.st_size, status.st_mtime_ns) if status else self._fingerprint
            with _lock:
                known = _parsed.pop((str(self), version), None)
            tiff = known or self._parse()
        except FileNotFoundError:
            raise ShardError(
                f"{self} is missing. It is read in place: put it back, or build the shards again."
            ) from None
        with _lock:
            _parsed[str(self), version if status else tiff.fingerprint] = tiff
            if len(_parsed) > _FILES_KEPT:
                del _parsed[next(iter(_parsed))]
        if self._fingerprint not in (None, tiff.fingerprint):
            raise ShardError(
                f"{self} has changed since it was linked. Put the old one back, or build the shards again."
            )
        return tiff

    @timed("fetch")
    def ranges(self, wanted: list[tuple[int, int]]) -> Sequence[Any]:
        if self._path is None:
            return read_ranges([(self._store, self._name, own) for own in wanted])
        with self._path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in wanted]

    def _parse(self) -> TiffImage:
        if self._path:
            with self._path.open("rb") as file:
                tiff = TiffImage(file, size := os.fstat(file.fileno()).st_size, str(self))
        else:
            size, _, has_ranges = self._store.info(self._name)  # type: ignore[assignment]
            if size is None or not has_ranges:
                raise ShardError(f"The server of {self} gives no ranges, so it cannot be read in place. Download it.")
            with RangeFile(self._store, self._name, size) as remote:
                tiff = TiffImage(remote, size, str(self))  # type: ignore[arg-type]
        if not tiff.is_compressed:  # its chunks have the same lengths whatever they show
            starts = (size * number // _SAMPLES for number in range(_SAMPLES))
            samples = self.ranges([(start, min(start + _SAMPLE_BYTES, size)) for start in starts])
            tiff.fingerprint = checksum(b"".join(samples), tiff.fingerprint)
        return tiff


def link_to(place: str | os.PathLike[str], open_store: OpenStore = Store.of_file) -> tuple[Link, TiffImage]:
    """It reads the file's tags."""
    path = local_path(place)
    if path and not path.is_file():
        raise DataError(f"{path} is no file. Check the path.")
    url = str(path.absolute()) if path else shown_url(os.fspath(place))
    check_utf_8(url)
    tiff = LinkedFile(*open_store(url if path else os.fspath(place))).tiff()
    return Link(url, *tiff.sizes[0], tiff.fingerprint), tiff


def linked_file(link: Link, open_store: OpenStore | None = None) -> Encoded:
    data = np.frombuffer(link.to_bytes(), np.uint8)
    return Encoded(data, (link.height, link.width), 1, link.url, by_region=True, open_store=open_store)
