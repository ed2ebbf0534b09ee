"""Where a build goes: a local folder, or a prefix in remote storage."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import msgspec

from hfvision.errors import DataError, warn
from hfvision.shards.card import Card, parse_card, read_card
from hfvision.shards.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    Manifest,
    Skipped,
    StoredFile,
    built_files,
    parse_manifest,
)
from hfvision.shards.staging import (
    STAGING,
    commit,
    earlier_manifest,
    paths_of,
    reject_foreign_files,
    staging_folder,
)
from hfvision.writing.stores import Store

# Lists the files that are ours while no manifest does.
_CLAIM = f"{STAGING}/claimed.json"
_KEPT = f"{STAGING}/kept.json"  # the splits that stay, while there is no manifest
_WORK = f"{STAGING}/work"
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class LocalDestination:
    """Without `has_shards`, only indexes and a manifest will be written."""

    location: Path
    has_shards: bool

    def __str__(self) -> str:
        return str(self.location)

    def check(self) -> None:
        if self.location.is_file():
            raise DataError(f"{self} is a file. Choose a folder for the shards.")

    @contextmanager
    def staging(self, resume: bool) -> Iterator[Store]:
        """With `resume`, the files stay for the next attempt if this one fails."""
        with staging_folder(self.location, resume, self.has_shards) as folder:
            yield Store.local(folder)

    def commit(
        self, manifest: Manifest, card: str | None, kept: Collection[str], check_turn: Callable[[], None]
    ) -> None:
        check_turn()
        commit(self.location / STAGING, manifest, card)

    def card(self) -> Card:
        return read_card(self.location / CARD_NAME)

    def manifest(self) -> Manifest | None:
        return earlier_manifest(self.location)

    def read(self, file: StoredFile) -> bytes | None:
        return Store.local(self.location).read(file.path)

    def holds(self, file: StoredFile) -> bool:
        return Store.local(self.location).size(file.path) == file.bytes


def open_destination(
    out: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, has_shards: bool = True
) -> "Destination":
    text = os.fspath(out)
    if text.startswith(("file://", "local://")):
        text = fsspec.url_to_fs(text)[1]
    if "://" in text:
        return RemoteDestination(text, storage_options or {}, has_shards)
    if (url := re.match(r"(\w+):/", text)) and url[1] in fsspec.available_protocols():
        raise ValueError(f"out looks like a URL that lost a slash, as in a Path. Give it as text: '{url[1]}://...'.")
    if storage_options:
        raise ValueError(f"storage_options are for a URL such as s3://bucket/prefix, but out is the folder {text}.")
    return LocalDestination(Path(text).expanduser(), has_shards)


class RemoteDestination:
    """Remote storage has neither renames nor locks, so shards gather under a hidden prefix beside the earlier build.

    Then its manifest is removed, the shards are copied into place, and the new manifest is written. The gathered
    shards go last, so any step can be resumed. Where files are only added, the earlier manifest stays until the end.
    """

    def __init__(self, url: str, options: Mapping[str, Any], has_shards: bool) -> None:
        if url.lower().startswith(("http://", "https://")):
            raise ValueError(
                "out cannot be an HTTP address, which is read-only. Give a folder, or such as s3://bucket."
            )
        self.location, self.has_shards = url, has_shards
        self._store = Store.remote(url, options)

    def __str__(self) -> str:
        return self._store.shown

    def check(self) -> None:
        """Only a write shows that the bucket exists and that the keys allow one."""
        self._store.write(f"{STAGING}/probe", b"probe")
        self._store.remove(f"{STAGING}/probe")
        self._checked_own_files()

    @contextmanager
    def staging(self, resume: bool) -> Iterator[Store]:
        """The files of a failed attempt always stay, since they may be those of one that has taken over."""
        work = self._store / _WORK
        yield work
        _for_each(work.remove, work.names())

    def commit(
        self, manifest: Manifest, card: str | None, kept: Collection[str], check_turn: Callable[[], None]
    ) -> None:
        """`kept` are the paths of the earlier files that stay where they are."""
        check_turn()
        store, old, new = self._store, self._checked_own_files(), paths_of(manifest)
        store.write(_CLAIM, msgspec.json.encode(sorted(old | new)))
        only_adds = (earlier := self.manifest()) is not None and paths_of(earlier) <= set(kept)
        if not only_adds:
            self._withdraw(manifest, card, set(kept))
        _for_each(store.remove, old - new)
        _for_each(lambda name: store.copy(f"{_WORK}/{name}", name), new.difference(kept))
        check_turn()  # another build may have replaced shards before they were copied
        store.write(MANIFEST_NAME, manifest.to_bytes())
        if only_adds and card is not None:
            store.write(CARD_NAME, card.encode())
        store.remove(_CLAIM)
        store.remove(_KEPT)

    def _withdraw(self, manifest: Manifest, card: str | None, kept: set[str]) -> None:
        """Takes the earlier manifest away, before files that it lists are replaced."""
        if staying := {name: split for name, split in manifest.splits.items() if built_files([split]) <= kept}:
            self._store.write(_KEPT, msgspec.structs.replace(manifest, splits=staying).to_bytes())
        else:
            self._store.remove(_KEPT)
        self._store.remove(MANIFEST_NAME)
        if card is not None:  # it goes first: its row counts make `datasets` refuse a part of the shards
            self._store.write(CARD_NAME, card.encode())

    def card(self) -> Card:
        return parse_card(self._store.read(CARD_NAME), f"{self}/{CARD_NAME}")

    def manifest(self) -> Manifest | None:
        data = self._store.read(MANIFEST_NAME) or self._store.read(_KEPT)
        return None if data is None else parse_manifest(data, f"{self}/{MANIFEST_NAME}")

    def read(self, file: StoredFile) -> bytes | None:
        return self._store.read(file.path)

    def holds(self, file: StoredFile) -> bool:
        return self._store.size(file.path) == file.bytes

    def _checked_own_files(self) -> set[str]:
        ours = paths_of(self.manifest()) | set(msgspec.json.decode(self._store.read(_CLAIM) or b"[]"))
        reject_foreign_files(str(self), self._store.names(depth=2), ours, self.has_shards)
        return ours


Destination = LocalDestination | RemoteDestination


def warn_of_skipped(skipped: Sequence[Skipped], destination: Destination) -> None:
    if skipped:
        where = f"{destination}/{MANIFEST_NAME}"
        warn(f"Skipped for {len(skipped)} fault(s), listed in {where}. The first: {skipped[0].reason}")


def _for_each(request: Callable[[str], None], names: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        list(pool.map(request, sorted(names)))
    finally:
        pool.shutdown(cancel_futures=True)
