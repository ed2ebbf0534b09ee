"""`hfvision verify`: checks every byte of a shard folder."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import typer
from tqdm import tqdm

from hfvision.cli.common import ProgressOption, ShardFolder, StorageOptions, parse_storage_options, plain_messages
from hfvision.errors import ShardError
from hfvision.shards.external import ShardLocator
from hfvision.shards.folders import Folder, RemoteFolder, map_checked, open_folder, open_index
from hfvision.shards.manifest import Shard, StoredFile


def verify(folder: ShardFolder, storage_option: StorageOptions = None, progress: ProgressOption = True) -> None:
    """Check the size and the checksum of every file of a shard folder. The exit code is 1 if any is damaged."""
    problems = []
    with plain_messages():
        files = list(_list_files(open_folder(folder, parse_storage_options(storage_option))))
        total = sum(file.bytes for _, file, _ in files)
        with tqdm(total=total, unit="B", unit_scale=True, disable=not progress) as bar:
            for holder, file, indexed in files:
                try:
                    _verify_file(holder, file, indexed)
                except ShardError as error:
                    problems.append(str(error))
                bar.update(file.bytes)
    for problem in problems:
        typer.echo(f"Error: {problem}", err=True)
    count = len(files)
    typer.echo(f"{len(problems)} of {count} files are damaged." if problems else f"All {count} files are intact.")
    raise typer.Exit(1 if problems else 0)


def _list_files(folder: Folder) -> Iterator[tuple[Folder, StoredFile, Shard | None]]:
    """Yield each file of the manifest with the folder that holds it and, for an index, with its shard."""
    locator = ShardLocator(folder)
    for shard in folder.manifest().shards():
        if not shard.is_own_index:
            yield locator.of(shard), shard, None
        yield locator.of_index(shard), shard.index, shard
        if shard.seek_tables:
            yield folder, shard.seek_tables, None


def _verify_file(folder: Folder, file: StoredFile, indexed: Shard | None) -> None:
    """Raise ShardError if a file is missing, cut or changed. A remote file bypasses the cache."""
    if isinstance(folder, RemoteFolder):
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, "copy")
            folder.download(file, copy)
            data = pa.py_buffer(copy.read_bytes() if indexed else b"")
    else:
        data = map_checked(folder, file, folder.remedy)
    if indexed:
        open_index(data, indexed, folder)
