"""Compares every file of a shard folder with its manifest."""

import hashlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from hfvision.errors import ShardError
from hfvision.shards.folders import LocalFolder, RemoteFolder
from hfvision.shards.manifest import Manifest, StoredFile


def damaged_files(folder: LocalFolder | RemoteFolder, manifest: Manifest, progress: bool) -> Iterator[str]:
    """A message for each file that is missing, cut or changed. Remote files are read anew, not from the cache."""
    files = {file.path: file for file in manifest.files()}.values()
    with tqdm(total=sum(file.bytes for file in files), unit="B", unit_scale=True, disable=not progress) as bar:
        for file in files:
            try:
                _verify(folder, file)
            except ShardError as error:
                yield str(error)
            bar.update(file.bytes)


def _verify(folder: LocalFolder | RemoteFolder, file: StoredFile) -> None:
    if isinstance(folder, RemoteFolder):
        with tempfile.TemporaryDirectory() as scratch:
            folder.remote.retrying(file.path, partial(folder.download, file, Path(scratch, "copy")), Path(scratch))
    elif hashlib.sha256(folder.map(file)).hexdigest() != file.sha256:
        raise ShardError(f"{folder}/{file.path} does not match its checksum. Copy or build the folder again.")
