"""The tasks of `index`: each makes the index of one shard that stays where it is."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash
from msgspec.structs import replace

from hfvision.errors import ShardError
from hfvision.items.metainfo import Metainfo
from hfvision.shards.folders import LocalFolder, open_folder
from hfvision.shards.index import Index
from hfvision.shards.manifest import Format, Outside, Shard, Skipped
from hfvision.shards.outside import Folder, Holders
from hfvision.shards.seek_file import read_seek_file
from hfvision.shards.split_names import choose_split
from hfvision.shards.summary import summarize
from hfvision.software import software_versions
from hfvision.storage.store import Store
from hfvision.writing.indexing.listing import SourceFile
from hfvision.writing.indexing.scanning import Scanner
from hfvision.writing.tasks import Job, Part, Result, Schema, Staging, Task

_POSITION_KEY = re.compile(r"\d{8}(-[0-9a-f]{8})?")  # as `write` names an item without a key


class Joined(NamedTuple):
    """A shard of a folder that hfvision wrote. `holder` has the shard, and `index_holder` its index."""

    holder: Folder
    index_holder: Folder
    shard: Shard
    container: Format
    metainfo: Metainfo
    skipped: tuple[Skipped, ...]

    def __str__(self) -> str:
        return f"{self.holder}/{self.shard.path}"


def index_task(source: SourceFile | Joined, split: str) -> Task:
    """The task is named after its file, so that its result is found again when other files come or go."""
    return Task(f"scan-{xxhash.xxh3_128_intdigest(ascii((str(source), split)).encode())}", split, range(1), source)


def folder_tasks(source: SourceFile, options: dict[str, Any]) -> Iterator[Task]:
    """Yield a task for each shard of a folder that hfvision wrote. If it has one split, that can be renamed."""
    folder = open_folder(source.folder, options if source.is_remote else None)
    manifest, holders = folder.manifest(), Holders(folder)
    names, skipped = {name: name for name in manifest.splits}, manifest.skipped
    if source.split:
        names = {choose_split(None if len(names) == 1 else source.split, list(names), str(folder)): source.split}
    for name, new_name in names.items():
        metainfo = manifest.split_metainfo(name)
        for shard in manifest.splits[name].shards:
            holder = holders.of(shard)
            outside = shard.outside or Outside("", tiled=manifest.image_codec == "tiled")
            moved = replace(shard, outside=replace(outside, changed=_changed(holder, shard)))
            yield index_task(
                Joined(holder, holders.of_index(shard), moved, manifest.format, metainfo, skipped), new_name
            )
            skipped = ()


def _changed(holder: Folder, shard: Shard) -> int:
    if not isinstance(holder, LocalFolder):
        return 0
    holder.map(shard)  # which checks its size
    return shard.outside.changed if shard.outside else (holder.path / shard.path).stat().st_mtime_ns


@dataclass
class IndexJob(Job):
    """`out` is the folder of the new manifest, if that is local."""

    scanner: Scanner
    out: Path | None

    @cached_property
    def settings(self) -> str:  # type: ignore[override]
        facts = self.scanner.layout, self.scanner.skips, self.out, software_versions()
        return xxhash.xxh3_128_hexdigest(ascii(facts).encode())

    def stamp(self, task: Task) -> str:
        """It is new on each call if nothing tells whether the file has changed."""
        if isinstance(file := task.source, SourceFile) and not file.is_remote:
            status = Path(file.folder, file.name).stat()
            return f"{status.st_size} {status.st_mtime_ns}"
        with suppress(OSError):  # the download reports the error
            store = isinstance(file, SourceFile) and Store.at(file.folder, self.scanner.storage_options)
            if store and (info := store.info(file.name)).marks:
                return f"{info.size} {info.marks}"
        return uuid.uuid4().hex

    def run(self, task: Task, staging: Staging, earlier: Result | None) -> Result:
        result = (self._join if isinstance(task.source, Joined) else self._scan)(task, staging)
        staging.advance(1)
        return result

    def _scan(self, task: Task, staging: Staging) -> Result:
        file: SourceFile = task.source
        scan = self.scanner(file)
        if not scan.index or scan.schema is None:
            scan.remarks.add("empty", f"{file} has no samples.")
            return Result((), scan.skipped, scan.remarks)
        outside = self._placed(scan.outside, str(file).removesuffix(f"/{file.name}"))
        index, stored = Index(pa.py_buffer(scan.index)), staging.add_index(task.name, scan.index)
        shard = Shard(file.name, scan.file.bytes, scan.file.sha256, len(index), stored, scan.arrays, outside)
        shard = replace(shard, seek_tables=staging.add_seek_file(task.name, scan.seek_tables))
        part = Part(task.split, shard, scan.schema, summarize(index), scan.has_generated_keys)
        return Result((part,), scan.skipped, scan.remarks)

    def _join(self, task: Task, staging: Staging) -> Result:
        joined: Joined = task.source
        shard, data = joined.shard, joined.index_holder.map(joined.shard.index)
        if hashlib.sha256(data).hexdigest() != shard.index.sha256:
            raise ShardError(
                f"{joined.index_holder}/{shard.index.path} does not match its checksum. Copy or write the folder again."
            )
        assert shard.outside
        index = Index(data)
        has_position_keys = all(map(_POSITION_KEY.fullmatch, index.column("key").to_pylist()))
        is_generated = has_position_keys and not shard.outside.is_foreign
        stored = shard.index if shard.is_own_index else staging.add_index(task.name, data.to_pybytes())
        tables = read_seek_file(shard, joined.index_holder) if staging.makes_seek_tables else b""
        shard = replace(shard, index=stored, outside=self._placed(shard.outside, str(joined.holder)))
        shard = replace(shard, seek_tables=staging.add_seek_file(task.name, tables))
        part = Part(task.split, shard, Schema(joined.metainfo), summarize(index), is_generated)
        return Result((part,), joined.skipped)

    def _placed(self, outside: Outside, folder: str) -> Outside:
        out = None if "://" in folder else self.out
        relative = os.path.relpath(Path(folder).resolve(), out.resolve()) if out else None
        return replace(outside, folder=folder, relative=relative)
