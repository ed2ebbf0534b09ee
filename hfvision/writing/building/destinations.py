"""Where a build goes: a local folder, or a prefix in remote storage."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import msgspec

from hfvision.errors import DataError
from hfvision.shards.card import Card, parse_card, read_card
from hfvision.shards.manifest import CARD_NAME, MANIFEST_NAME, Manifest, StoredFile, parse_manifest
from hfvision.shards.staging import (
    STAGING,
    built_files,
    commit,
    earlier_manifest,
    reject_foreign_files,
    staging_folder,
)
from hfvision.writing.building.stores import Store

# Lists the files that are ours while no manifest does.
_CLAIM = f"{STAGING}/claimed.json"
_KEPT = f"{STAGING}/kept.json"  # the splits that stay, while there is no manifest
_WORK = f"{STAGING}/work"
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class LocalDestination:
    location: Path

    def __str__(self) -> str:
        return str(self.location)

    def check(self) -> None:
        if self.location.is_file():
            raise DataError(f"{self} is a file. Choose a folder for the shards.")

    @contextmanager
    def staging(self) -> Iterator[Store]:
        with staging_folder(self.location, resume=True) as folder:
            yield Store.local(folder)

    def commit(self, manifest: Manifest, card: str, kept: Collection[str], check_turn: Callable[[], None]) -> None:
        check_turn()
        commit(self.location / STAGING, manifest, card)

    def card(self) -> Card:
        return read_card(self.location / CARD_NAME)

    def manifest(self) -> Manifest | None:
        return earlier_manifest(self.location)

    def holds(self, file: StoredFile) -> bool:
        return Store.local(self.location).size(file.path) == file.bytes


def open_destination(
    out: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> "LocalDestination | RemoteDestination":
    text = os.fspath(out)
    if text.startswith(("file://", "local://")):
        text = fsspec.url_to_fs(text)[1]
    if "://" in text:
        return RemoteDestination(text, storage_options or {})
    if (url := re.match(r"(\w+):/", text)) and url[1] in fsspec.available_protocols():
        raise ValueError(f"out looks like a URL that lost a slash, as in a Path. Give it as text: '{url[1]}://...'.")
    if storage_options:
        raise ValueError(f"storage_options are for a URL such as s3://bucket/prefix, but out is the folder {text}.")
    return LocalDestination(Path(text).expanduser())


class RemoteDestination:
    """Remote storage has neither renames nor locks, so shards gather under a hidden prefix beside the earlier build.

    Then its manifest is removed, the shards are copied into place, and the new manifest is written. The gathered
    shards go last, so any step can be resumed.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if url.lower().startswith(("http://", "https://")):
            raise ValueError(
                "out cannot be an HTTP address, which is read-only. Give a folder, or such as s3://bucket."
            )
        self.location = url
        self._store = Store.remote(url, options)

    def __str__(self) -> str:
        return self._store.shown

    def check(self) -> None:
        """Only a write shows that the bucket exists and that the keys allow one."""
        self._store.write(f"{STAGING}/probe", b"probe")
        self._store.remove(f"{STAGING}/probe")
        self._checked_own_files()

    @contextmanager
    def staging(self) -> Iterator[Store]:
        work = self._store / _WORK
        yield work
        _for_each(work.remove, work.names())

    def commit(self, manifest: Manifest, card: str, kept: Collection[str], check_turn: Callable[[], None]) -> None:
        """`kept` are the splits of the earlier build that stay where they are."""
        check_turn()
        staying = msgspec.structs.replace(manifest, splits={name: manifest.splits[name] for name in kept})
        store, old, new = self._store, self._checked_own_files(), built_files(manifest)
        store.write(_CLAIM, msgspec.json.encode(sorted(old | new)))
        if kept:
            store.write(_KEPT, staying.to_bytes())
        else:
            store.remove(_KEPT)
        store.remove(MANIFEST_NAME)
        # The card goes first: its row counts make `datasets` refuse a part of the shards.
        store.write(CARD_NAME, card.encode())
        _for_each(store.remove, old - new)
        _for_each(lambda name: store.copy(f"{_WORK}/{name}", name), new - built_files(staying))
        check_turn()  # another build may have replaced shards before they were copied
        store.write(MANIFEST_NAME, manifest.to_bytes())
        store.remove(_CLAIM)
        store.remove(_KEPT)

    def card(self) -> Card:
        return parse_card(self._store.read(CARD_NAME), f"{self}/{CARD_NAME}")

    def manifest(self) -> Manifest | None:
        data = self._store.read(MANIFEST_NAME) or self._store.read(_KEPT)
        return None if data is None else parse_manifest(data, f"{self}/{MANIFEST_NAME}")

    def holds(self, file: StoredFile) -> bool:
        return self._store.size(file.path) == file.bytes

    def _checked_own_files(self) -> set[str]:
        ours = built_files(self.manifest()) | set(msgspec.json.decode(self._store.read(_CLAIM) or b"[]"))
        reject_foreign_files(str(self), self._store.names(depth=2), ours)
        return ours


def _for_each(request: Callable[[str], None], names: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        list(pool.map(request, sorted(names)))
    finally:
        pool.shutdown(cancel_futures=True)
