"""Replaces the contents of a shard folder so that it holds one whole build at every instant.

A build writes into a hidden folder inside the target. Its manifest, written there last, is the point of no return:
before it readers see the old build, after it the new one, wherever each file is on its way into place.
"""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hfvision.errors import DataError
from hfvision.shards.manifest import CARD_NAME, INDEX_FOLDER, MANIFEST_NAME, Manifest, read_manifest
from hfvision.storage.locks import hold_lock

STAGING = ".hfvision-build"
REMOTE_STAGING = f"{STAGING}/work"
LAST_WHOLE_REVISION = f"{STAGING}/last-whole-revision.txt"  # on the Hub, while a write takes several commits
_SHARD_NAME = re.compile(rf"\w+-\d[^/]*\.(arrow|tar|parquet)|{INDEX_FOLDER}/\w+-\d+\.idx")


def current_path(folder: Path, name: str) -> Path:
    """Return where the newest finished build has the file `name`."""
    staging = folder / STAGING
    return staging / name if (staging / MANIFEST_NAME).exists() and (staging / name).exists() else folder / name


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Lock a folder against other writers. One that does not exist is created, and removed if it stays empty."""
    is_new = not folder.exists()
    if not is_new and not folder.is_dir():
        raise DataError(f"{folder} is a file. Choose a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with hold_lock(folder, wait=False):
        try:
            yield
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def staging_folder(folder: Path, keeps_files: Callable[[], bool], has_shards: bool = True) -> Iterator[Path]:
    """Lock `folder`, and yield a folder to write shards into. End with `commit`; otherwise `folder` stays as it was.

    The files of an unfinished build are still there. After an error, `keeps_files` tells whether they stay for the
    next. Without `has_shards`, only indexes will be written.
    """
    with claim_folder(folder):
        staging = folder / STAGING
        _settle(folder, resume=True)  # whatever a killed build left
        earlier = earlier_manifest(folder)
        paths = [*folder.glob("*"), *folder.glob(f"{INDEX_FOLDER}/*")]
        names = (path.relative_to(folder).as_posix() for path in paths)
        reject_foreign_files(str(folder), names, paths_of(earlier), has_shards)
        staging.mkdir(exist_ok=True)
        has_failed = True
        try:
            yield staging
            has_failed = False
        finally:
            _settle(folder, resume=has_failed and keeps_files())


def commit(staging: Path, manifest: Manifest, card: str | None) -> None:
    """Write the card and then the manifest into the staging folder, which makes its build the folder's."""
    unfinished = f"{MANIFEST_NAME}.part"
    cards = [] if card is None else [(CARD_NAME, card.encode())]
    for name, data in (*cards, (unfinished, manifest.to_bytes())):
        with (staging / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    (staging / unfinished).replace(staging / MANIFEST_NAME)


def _settle(folder: Path, resume: bool) -> None:
    """Move a committed build into place. Drop an unfinished one, unless to resume. Safe to interrupt and to repeat."""
    staging = folder / STAGING
    if (staging / MANIFEST_NAME).exists():
        new = [file.path for file in read_manifest(staging / MANIFEST_NAME).files()]
        (folder / INDEX_FOLDER).mkdir(exist_ok=True)
        for name in (*new, CARD_NAME):
            with suppress(FileNotFoundError):
                (staging / name).replace(folder / name)
        for name in paths_of(earlier_manifest(folder)).difference(new):
            (folder / name).unlink(missing_ok=True)
        (staging / MANIFEST_NAME).replace(folder / MANIFEST_NAME)
    elif resume and any(path.is_file() for path in staging.rglob("*")):
        return
    if staging.exists():
        shutil.rmtree(staging)


def earlier_manifest(folder: Path) -> Manifest | None:
    return read_manifest(folder / MANIFEST_NAME) if (folder / MANIFEST_NAME).exists() else None


def paths_of(manifest: Manifest | None) -> set[str]:
    return {file.path for file in manifest.files()} if manifest else set()


def reject_foreign_files(folder: str, names: Iterable[str], ours: Collection[str], has_shards: bool = True) -> None:
    """Raise for a file that hfvision did not write, if it would be overwritten or be taken for a shard."""
    for name in sorted(name for name in names if has_shards or name.startswith(f"{INDEX_FOLDER}/")):
        if (name == CARD_NAME and not ours) or (_SHARD_NAME.fullmatch(name) and name not in ours):
            raise DataError(
                f"{folder}/{name} is in the way, and is not from a finished hfvision build. Move it, or choose "
                "another folder."
            )
