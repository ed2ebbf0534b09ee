"""Checks every byte of a shard folder, and of the shards outside it that it lists."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from tqdm.auto import tqdm

from hfvision.errors import ShardError
from hfvision.shards.folders import RemoteFolder, checked_index
from hfvision.shards.manifest import Manifest, Shard, StoredFile
from hfvision.shards.outside import Folder, Holders


def listed_files(folder: Folder, manifest: Manifest) -> list[tuple[Folder, StoredFile, Shard | None]]:
    """Each file with the folder that holds it, and with the shard whose index it is."""
    holders, files = Holders(folder), list[tuple[Folder, StoredFile, Shard | None]]()
    for shard in manifest.shards():
        if not shard.is_own_index:
            files.append((holders.of(shard), shard, None))
        files.append((holders.of_index(shard), shard.index, shard))
        if shard.seek_tables:
            files.append((folder, shard.seek_tables, None))
    return files


def damaged_files(folder: Folder, manifest: Manifest, progress: bool) -> Iterator[str]:
    """A message for each file that is missing, cut or changed. Remote files are read anew, not from the cache."""
    files = listed_files(folder, manifest)
    with tqdm(total=sum(file.bytes for _, file, _ in files), unit="B", unit_scale=True, disable=not progress) as bar:
        for holder, file, indexed in files:
            try:
                _verify(holder, file, indexed)
            except ShardError as error:
                yield str(error)
            bar.update(file.bytes)


def _verify(folder: Folder, file: StoredFile, indexed: Shard | None) -> None:
    if isinstance(folder, RemoteFolder):
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "copy")
            folder.download(file, copy)
            data = pa.py_buffer(copy.read_bytes() if indexed else b"")
    elif hashlib.sha256(data := folder.map(file)).hexdigest() != file.sha256:
        raise ShardError(f"{folder}/{file.path} does not match its checksum. {folder.remedy}")
    if indexed:
        checked_index(data, indexed, folder)
