"""Where a build goes: a local folder, a prefix in remote storage, or a repository on the Hub."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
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
from hfvision.storage.hub import HubClient, is_repository
from hfvision.storage.store import Store
from hfvision.storage.urls import is_http, is_protocol, local_path

# Lists the files that are ours while no manifest does.
_CLAIM = f"{STAGING}/claimed.json"
_KEPT = f"{STAGING}/kept.json"  # the splits that stay, while there is no manifest
_WORK = f"{STAGING}/work"
_REQUESTS_AT_ONCE = 16
_FILES_PER_COMMIT = 256  # the Hub ends a request after a minute, and checks each file of a commit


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
    if (folder := local_path(text)) is None:
        return (HubDestination if is_repository(text) else RemoteDestination)(text, storage_options or {}, has_shards)
    if (url := re.match(r"(\w+):/(?!/)", text)) and is_protocol(url[1]):
        raise ValueError(f"out looks like a URL that lost a slash, as in a Path. Give it as text: '{url[1]}://...'.")
    if storage_options:
        raise ValueError(f"storage_options are for a URL such as s3://bucket/prefix, but out is the folder {text}.")
    return LocalDestination(folder, has_shards)


class RemoteDestination:
    """Remote storage has neither renames nor locks, so shards gather under a hidden prefix beside the earlier build.

    Then its manifest is removed, the shards are copied into place, and the new manifest is written. The gathered
    shards go last, so any step can be resumed. Where files are only added, the earlier manifest stays until the end.
    """

    def __init__(self, url: str, options: Mapping[str, Any], has_shards: bool) -> None:
        if is_http(url):
            raise ValueError(
                "out cannot be an HTTP address, which is read-only. Give a folder, or such as s3://bucket."
            )
        self.location, self.has_shards = url, has_shards
        self._store = Store.at(url, options)

    def __str__(self) -> str:
        return str(self._store)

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
        if staying := _staying(manifest, kept):
            self._store.write(_KEPT, staying)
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


class HubDestination(RemoteDestination):
    """The Hub limits commits, so the files gather in a local folder, and are then uploaded and committed together."""

    def __init__(self, url: str, options: Mapping[str, Any], has_shards: bool) -> None:
        super().__init__(url, options, has_shards)
        name = hashlib.sha256(str(self).encode()).hexdigest()[:32]
        self._local = Path(datasets.config.HF_DATASETS_CACHE, "hfvision-uploads", name).expanduser()
        self._earlier: bytes | None = None
        self._sizes: dict[str, int] | None = None

    def check(self) -> None:
        if self._store.request("", HubClient.prepare_commits):
            print(f"Created the private repository of {self}. Its settings on the Hub make it public.", file=sys.stderr)
        self._earlier = self._store.read(MANIFEST_NAME)
        self._checked_own_files()

    @contextmanager
    def staging(self, resume: bool) -> Iterator[Store]:
        with staging_folder(self._local, resume) as folder:
            yield Store.local(folder)
            shutil.rmtree(folder)

    def holds(self, file: StoredFile) -> bool:
        if self._sizes is None:
            self._sizes = self._store.request("", HubClient.sizes)
        return self._sizes.get(file.path) == file.bytes

    def commit(
        self, manifest: Manifest, card: str | None, kept: Collection[str], check_turn: Callable[[], None]
    ) -> None:
        """Files that do not fit into one commit go first, and until the last commit the folder claims them."""
        check_turn()
        store, new = self._store, paths_of(manifest)
        files = [(name, self._local / STAGING / name) for name in sorted(new.difference(kept))]
        *first, last = [dict(files[n : n + _FILES_PER_COMMIT]) for n in range(0, len(files) or 1, _FILES_PER_COMMIT)]
        for part in (*first, last):
            store.request("", partial(HubClient.upload, files=part))
        if store.read(MANIFEST_NAME) != self._earlier:
            raise DataError(f"Another build has changed {self} meanwhile. Run this one again to go on from that.")
        old, earlier = self._checked_own_files(), self.manifest()
        for number, part in enumerate(first):
            marks: dict[str, Path | bytes] = {_CLAIM: msgspec.json.encode(sorted(old | new))}
            withdraws = earlier is not None and not paths_of(earlier) <= set(kept)
            if withdraws and (staying := _staying(manifest, kept)):
                marks[_KEPT] = staying
            self._commit(
                marks | part, [MANIFEST_NAME] * withdraws, f"Add shards, part {number + 1} of {len(first) + 1}"
            )
        last_files: dict[str, Path | bytes] = {**last, MANIFEST_NAME: manifest.to_bytes()}
        if card is not None:
            last_files[CARD_NAME] = card.encode()
        self._commit(last_files, {*(old - new), _CLAIM, _KEPT}, "Write shards with hfvision")
        self._sizes = None
        if ignored := next((file for file in manifest.files() if not self.holds(file)), None):
            raise DataError(
                f"The Hub has left out {self}/{ignored.path}. Take it out of the .gitignore, and run again."
            )

    def _commit(self, files: Mapping[str, Path | bytes], removed: Collection[str], message: str) -> None:
        self._store.request("", partial(HubClient.commit, files=files, removed=removed, message=message))


Destination = LocalDestination | RemoteDestination


def _staying(manifest: Manifest, kept: Collection[str]) -> bytes | None:
    """A manifest of the splits whose files all stay, if there are any."""
    splits = {name: split for name, split in manifest.splits.items() if built_files([split]) <= set(kept)}
    return msgspec.structs.replace(manifest, splits=splits).to_bytes() if splits else None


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
