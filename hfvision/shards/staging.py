"""Replaces the contents of a shard folder so that it holds one whole build at every instant.

A build writes into a hidden folder inside the target. Its manifest, written there last, is the point of no return:
before it readers see the old build, after it the new one, wherever each file is on its way into place.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hfvision.errors import DataError
from hfvision.shards.manifest import CARD_NAME, INDEX_FOLDER, MANIFEST_NAME, Manifest, read_manifest

_STAGING = ".hfvision-build"
_SHARD_NAME = re.compile(r"\w+-\d.*\.(arrow|tar|parquet)")


def current_path(folder: Path, name: str) -> Path:
    """Where the newest finished build has the file `name`."""
    staging = folder / _STAGING
    return staging / name if (staging / MANIFEST_NAME).exists() and (staging / name).exists() else folder / name


@contextmanager
def staging_folder(folder: Path, must_keep: Collection[str] = ()) -> Iterator[Path]:
    """An empty folder to write shards into. End with `commit`; otherwise `folder` stays as it was.

    `must_keep` names splits that the new build lacks by accident, so that an earlier build's must not be replaced.
    """
    created = not folder.exists()
    if not created and not folder.is_dir():
        raise DataError(f"{folder} is a file. Choose a folder for the shards.")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        staging = folder / _STAGING
        _settle(folder)  # whatever a killed build left
        _refuse_foreign_files(folder)
        _refuse_to_lose(folder, must_keep)
        staging.mkdir()
        try:
            yield staging
        finally:
            _settle(folder)
            if created and not any(folder.iterdir()):
                folder.rmdir()


def commit(staging: Path, manifest: Manifest, card: str) -> None:
    unfinished = f"{MANIFEST_NAME}.part"
    for name, data in ((CARD_NAME, card.encode()), (unfinished, manifest.to_bytes())):
        with (staging / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    (staging / unfinished).replace(staging / MANIFEST_NAME)


def _settle(folder: Path) -> None:
    """Move a committed build into place, or drop an unfinished one. Safe to interrupt and to repeat."""
    staging = folder / _STAGING
    if (staging / MANIFEST_NAME).exists():
        new = [file.path for file in read_manifest(staging / MANIFEST_NAME).files()]
        (folder / INDEX_FOLDER).mkdir(exist_ok=True)
        for name in (*new, CARD_NAME):
            with suppress(FileNotFoundError):
                (staging / name).replace(folder / name)
        for name in _built_files(folder).difference(new):
            (folder / name).unlink(missing_ok=True)
        (staging / MANIFEST_NAME).replace(folder / MANIFEST_NAME)
    if staging.exists():
        shutil.rmtree(staging)


def _built_files(folder: Path) -> set[str]:
    manifest = folder / MANIFEST_NAME
    return {file.path for file in read_manifest(manifest).files()} if manifest.exists() else set()


def _refuse_foreign_files(folder: Path) -> None:
    """Files that no build of ours wrote must not be overwritten, nor be taken for shards by stock readers."""
    ours = _built_files(folder)
    for path in sorted(folder.iterdir()):
        if (path.name == CARD_NAME and not ours) or (_SHARD_NAME.fullmatch(path.name) and path.name not in ours):
            raise DataError(
                f"{path} is in the way, and is not from a finished hfvision build. Move it, or choose another folder."
            )


def _refuse_to_lose(folder: Path, splits: Collection[str]) -> None:
    manifest = folder / MANIFEST_NAME
    if manifest.exists() and (lost := read_manifest(manifest).splits.keys() & splits):
        raise DataError(
            f"{folder} has shards of the {min(lost)} split, whose images are missing now, and a new build would "
            "delete them. Put the images back, or build into another folder."
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some cluster file systems have no locks. Building must still work there.
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DataError(f"Another build is writing to {folder}. Wait for it, or choose another.") from None
        yield
    finally:
        os.close(descriptor)
