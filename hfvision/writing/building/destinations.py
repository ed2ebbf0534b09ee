"""Where a build goes: a local folder, or a prefix in remote storage."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from hfvision.errors import DataError
from hfvision.shards.card import Card, read_card
from hfvision.shards.manifest import CARD_NAME, MANIFEST_NAME, Manifest, read_manifest
from hfvision.shards.staging import STAGING, commit, staging_folder
from hfvision.writing.building.remote_destination import RemoteDestination
from hfvision.writing.building.stores import Store


@dataclass(frozen=True)
class LocalDestination:
    location: Path

    def __str__(self) -> str:
        return str(self.location)

    def check(self) -> None:
        if self.location.is_file():
            raise DataError(f"{self} is a file. Choose a folder for the shards.")

    @contextmanager
    def staging(self, must_keep: Collection[str]) -> Iterator[Store]:
        with staging_folder(self.location, must_keep, resume=True) as folder:
            yield Store.local(folder)

    def commit(self, manifest: Manifest, card: str, check_turn: Callable[[], None]) -> None:
        check_turn()
        commit(self.location / STAGING, manifest, card)

    def card(self) -> Card:
        return read_card(self.location / CARD_NAME)

    def manifest(self) -> Manifest:
        return read_manifest(self.location / MANIFEST_NAME)


def open_destination(
    out: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> LocalDestination | RemoteDestination:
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
