"""Where a build goes: a local folder, a prefix in remote storage, or a repository on the Hub."""

import hashlib
import os
import posixpath
import re
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import msgspec

from hfvision.errors import DataError, check_utf_8, logger, warn
from hfvision.parallel import parallel_map
from hfvision.shards.card import Card, parse_card
from hfvision.shards.external import ShardLocator
from hfvision.shards.folders import open_folder
from hfvision.shards.index import Index
from hfvision.shards.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    Manifest,
    Shard,
    Skipped,
    StoredFile,
    parse_manifest,
)
from hfvision.shards.staging import (
    LAST_WHOLE_REVISION,
    REMOTE_STAGING,
    STAGING,
    commit,
    paths_of,
    reject_foreign_files,
    staging_folder,
)
from hfvision.storage.hub import HubClient, OvertakenError, is_repository
from hfvision.storage.store import Store
from hfvision.storage.urls import is_protocol, local_path

REQUESTS_AT_ONCE = 16
_CLAIM = f"{STAGING}/claimed.json"  # lists the files that are ours while no manifest does
_KEPT = f"{STAGING}/kept.json"  # the splits that stay, while the Hub has no manifest
_PART = f"{STAGING}/part.txt"  # tells a commit of ours from any other
_FILES_PER_FOLDER = 9990  # the Hub's limit, with room for the manifest, the card and the owner's files
_FILES_PER_COMMIT = 256  # the Hub ends a request after a minute, and checks each file of a commit


class Destination:
    """A folder that is written to. Without `has_shards`, it gets only indexes and a manifest."""

    def __init__(self, location: Path | str, options: Mapping[str, Any], has_shards: bool) -> None:
        self.location = location
        self.options = dict(options)
        self.has_shards = has_shards
        self._store = Store.local(location) if isinstance(location, Path) else Store.at(location, options)

    def __str__(self) -> str:
        return str(self._store)

    @property
    def is_shared_with_forks(self) -> bool:
        """Whether this process sees what a forked one writes. fsspec's memory file system is copied by a fork."""
        return not self._store.url.startswith("memory://")

    def check(self) -> None:
        """Raise at once if nothing can be written here."""
        raise NotImplementedError

    def staging(self, keeps_files: Callable[[], bool]) -> AbstractContextManager[Store]:
        """Open the store in which new files gather. After an error, `keeps_files` tells whether they are of use."""
        raise NotImplementedError

    def commit(self, manifest: Manifest, card: str | None, staged: set[str], check_turn: Callable[[], None]) -> None:
        """Make `manifest` the folder's. Those of its files that are not `staged` are in place already."""
        raise NotImplementedError

    def card(self) -> Card:
        return parse_card(self._store.read(CARD_NAME), f"{self}/{CARD_NAME}")

    def manifest(self) -> Manifest | None:
        data = self._store.read(MANIFEST_NAME) or self._store.read(_KEPT)
        return None if data is None else parse_manifest(data, f"{self}/{MANIFEST_NAME}")

    def holds(self, file: StoredFile) -> bool:
        return self._store.size(file.path) == file.bytes

    def locator(self) -> ShardLocator:
        return ShardLocator(open_folder(self.location, self.options))

    def index(self, shard: Shard) -> Index:
        return Index(self.locator().of_index(shard).map(shard.index))


class LocalDestination(Destination):
    location: Path

    def check(self) -> None:
        if self.location.is_file():
            raise DataError(f"{self} is a file. Choose a folder for the shards.")

    @contextmanager
    def staging(self, keeps_files: Callable[[], bool]) -> Iterator[Store]:
        with staging_folder(self.location, keeps_files, self.has_shards) as folder:
            yield Store.local(folder)

    def commit(self, manifest: Manifest, card: str | None, staged: set[str], check_turn: Callable[[], None]) -> None:
        check_turn()
        commit(self.location / STAGING, manifest, card)


def open_destination(
    out: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, has_shards: bool = True
) -> Destination:
    text = os.fspath(out)
    if (folder := local_path(text)) is None:
        if text.lower().startswith(("http://", "https://")):
            raise ValueError("out cannot be an HTTP address, which is read-only. Give a folder or a bucket.")
        return (HubDestination if is_repository(text) else RemoteDestination)(text, storage_options or {}, has_shards)
    if (url := re.match(r"(\w+):/(?!/)", text)) and is_protocol(url[1]):
        raise ValueError(f"out looks like a URL that lost a slash, as in a Path. Give it as text: '{url[1]}://...'.")
    if storage_options:
        raise ValueError(f"storage_options are for a URL such as s3://bucket/prefix, but out is the folder {text}.")
    check_utf_8(folder.absolute())
    return LocalDestination(folder, {}, has_shards)


class RemoteDestination(Destination):
    """A prefix in remote storage. With neither renames nor locks, files gather in a hidden one and are then copied.

    Where files are only added, the earlier manifest stays until the new one replaces it. Otherwise the new one is
    staged and the earlier one removed. From then on readers use the staged files, and any writer finishes the copying.
    """

    def check(self) -> None:
        """Write a probe, since only that shows that the bucket exists and that the keys allow writing."""
        self._store.write(f"{STAGING}/probe", b"probe")
        self._store.remove(f"{STAGING}/probe")
        self._find_our_files()

    @contextmanager
    def staging(self, keeps_files: Callable[[], bool]) -> Iterator[Store]:
        """Open the hidden prefix. A failed attempt leaves its files, since another may have taken them over."""
        work = self._store / REMOTE_STAGING
        if self._store.read(MANIFEST_NAME) is None and (data := work.read(MANIFEST_NAME)):
            manifest = parse_manifest(data, f"{work}/{MANIFEST_NAME}")
            self._move_into_place(manifest, paths_of(manifest).intersection(work.names()), lambda: None)
        yield work
        _for_each(work.remove, work.names())

    def commit(self, manifest: Manifest, card: str | None, staged: set[str], check_turn: Callable[[], None]) -> None:
        check_turn()
        store = self._store
        new = paths_of(manifest)
        earlier = self.manifest()
        if lost := staged.difference((store / REMOTE_STAGING).names()):
            raise DataError(f"{self}/{REMOTE_STAGING}/{min(lost)} has gone, so nothing was changed. Write again.")
        store.write(_CLAIM, msgspec.json.encode(sorted(self._find_our_files() | new)))
        if card is not None:
            store.write(f"{REMOTE_STAGING}/{CARD_NAME}", card.encode())
        if earlier is None or not paths_of(earlier) <= new - staged:
            store.write(f"{REMOTE_STAGING}/{MANIFEST_NAME}", manifest.to_bytes())
            store.remove(MANIFEST_NAME)
        self._move_into_place(manifest, staged, check_turn)

    def _move_into_place(self, manifest: Manifest, staged: set[str], check_turn: Callable[[], None]) -> None:
        """Copy the staged files and write the manifest. This is safe to interrupt and to repeat."""
        store = self._store
        card = self._store.read(f"{REMOTE_STAGING}/{CARD_NAME}")
        if card and store.read(MANIFEST_NAME) is None:  # its row counts make `datasets` refuse a part of the shards
            store.write(CARD_NAME, card)
        _for_each(store.remove, self._find_our_files() - paths_of(manifest))
        _for_each(lambda name: store.copy(f"{REMOTE_STAGING}/{name}", name), staged)
        check_turn()  # another build may have replaced shards before they were copied
        store.write(MANIFEST_NAME, manifest.to_bytes())
        if card:
            store.write(CARD_NAME, card)
        for name in (f"{REMOTE_STAGING}/{MANIFEST_NAME}", _CLAIM, _KEPT):
            store.remove(name)

    def _find_our_files(self) -> set[str]:
        """Return the files that hfvision wrote here. Raise if another's file is in the way."""
        ours = paths_of(self.manifest()) | set(msgspec.json.decode(self._store.read(_CLAIM) or b"[]"))
        reject_foreign_files(str(self), self._store.names(depth=2), ours, self.has_shards)
        return ours


class HubDestination(RemoteDestination):
    """A repository on the Hub. Commits are limited, so files gather in a local folder and are committed together."""

    def __init__(self, url: str, options: Mapping[str, Any], has_shards: bool) -> None:
        super().__init__(url, options, has_shards)
        name = hashlib.sha256(str(self).encode()).hexdigest()[:32]
        self._local = Path(datasets.config.HF_DATASETS_CACHE, "hfvision-uploads", name).expanduser()
        self._sizes: dict[str, int] | None = None
        self._listing = threading.Lock()

    def check(self) -> None:
        if self._store.request("", HubClient.prepare_commits):
            logger.info("Created the private repository of %s. Its settings on the Hub make it public.", self)
        self._find_our_files()

    @contextmanager
    def staging(self, keeps_files: Callable[[], bool]) -> Iterator[Store]:
        with staging_folder(self._local, keeps_files) as folder:
            yield Store.local(folder)

    def holds(self, file: StoredFile) -> bool:
        with self._listing:
            if self._sizes is None:
                self._sizes = self._store.request("", HubClient.sizes)
        return self._sizes.get(file.path) == file.bytes

    def commit(self, manifest: Manifest, card: str | None, staged: set[str], check_turn: Callable[[], None]) -> None:
        """Upload and commit. Files beyond one commit's limit go first, and are claimed until the last commit.

        Meanwhile, readers are sent to the last revision that had a manifest.
        """
        check_turn()
        store = self._store
        new = paths_of(manifest)
        for folder, count in Counter(map(posixpath.dirname, new)).most_common(1):
            if count > _FILES_PER_FOLDER:
                raise DataError(
                    f"{self}/{folder} would have {count:,} files, and the Hub takes 10,000 in a folder. Nothing was "
                    "uploaded. Give a larger shard_size."
                )
        earlier = self.manifest()
        files = [(name, self._local / STAGING / name) for name in sorted(staged)]
        kept = new - staged
        *first, last = [dict(files[n : n + _FILES_PER_COMMIT]) for n in range(0, len(files) or 1, _FILES_PER_COMMIT)]
        for part in (*first, last):
            store.request("", partial(HubClient.upload, files=part))
        parent = store.request("", lambda client: client.version(MANIFEST_NAME))
        if self.manifest() != earlier:
            raise self._overtaken_error()
        old = self._find_our_files()
        withdraws = earlier is not None and not paths_of(earlier) <= kept
        for number, part in enumerate(first):
            marks: dict[str, Path | bytes] = {
                _PART: uuid.uuid4().hex.encode(),
                _CLAIM: msgspec.json.encode(sorted(old | new)),
            }
            if withdraws and (staying := _manifest_of_kept(manifest, kept)):
                marks[_KEPT] = staying
            if withdraws and parent and not number and store.read(MANIFEST_NAME):
                marks[LAST_WHOLE_REVISION] = parent.encode()
            removed = [MANIFEST_NAME] if withdraws else []
            parent = self._commit(marks | part, removed, f"Add shards, part {number + 1} of {len(first) + 1}", parent)
        last_files: dict[str, Path | bytes] = {MANIFEST_NAME: manifest.to_bytes(), **last}
        if card is not None:
            last_files[CARD_NAME] = card.encode()
        gone = {*(old - new), _CLAIM, _KEPT, _PART, LAST_WHOLE_REVISION}
        self._commit(last_files, gone, "Write shards with hfvision", parent)
        self._sizes = None
        if ignored := next((file for file in manifest.files() if not self.holds(file)), None):
            raise DataError(
                f"The Hub has left out {self}/{ignored.path}. Take it out of the .gitignore, and run again."
            )

    def _commit(
        self, files: Mapping[str, Path | bytes], removed: Collection[str], message: str, parent: str | None
    ) -> str:
        try:
            return self._store.request("", lambda client: client.commit(files, removed, message, parent))
        except OvertakenError:
            raise self._overtaken_error() from None

    def _overtaken_error(self) -> DataError:
        return DataError(f"Another build has changed {self} meanwhile. Run this one again to go on from that.")


def _manifest_of_kept(manifest: Manifest, kept: Collection[str]) -> bytes | None:
    """Serialise a manifest of the splits whose files are all `kept`. Return None if there are no such splits."""
    splits = {
        name: split
        for name, split in manifest.splits.items()
        if all(file.path in kept for shard in split.shards for file in shard.own_files)
    }
    return msgspec.structs.replace(manifest, splits=splits).to_bytes() if splits else None


def warn_of_skipped(skipped: Sequence[Skipped], destination: Destination) -> None:
    if skipped:
        where = f"{destination}/{MANIFEST_NAME}"
        warn(f"Skipped for {len(skipped)} fault(s), listed in {where}. The first: {skipped[0].reason}")


def _for_each(request: Callable[[str], None], names: Iterable[str]) -> None:
    list(parallel_map(request, sorted(names), REQUESTS_AT_ONCE))
