"""The tasks that make shards, and the hidden store in which their files and receipts gather."""

import hashlib
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import xxhash
from datasets import Features
from msgspec.structs import replace

from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, Tally
from hfvision.parallel import this_node
from hfvision.shards.index import Index, Summary, summarize
from hfvision.shards.manifest import INDEX_FOLDER, Format, Shard, Skipped, StoredFile, index_path
from hfvision.shards.schema import Row, image_columns, row_images
from hfvision.shards.seek_file import SeekFileWriter
from hfvision.shards.writer import seal, write_shard
from hfvision.storage.store import Store

_MARK = "attempt"
_SECONDS_BETWEEN_CHECKS = 1


def hash_facts(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


class Task(NamedTuple):
    """One unit of work. `name` is the stem of its files, `rows` are positions in the split, `source` is the job's."""

    name: str
    split: str
    rows: range = range(0)
    source: Any = None


class Schema(msgspec.Struct, frozen=True):
    """Describes the rows of a shard.

    Attributes:
        metainfo: The labels count its classes.
        features: As `Features.to_dict` gives them. None for a shard that lies outside the folder.
        frames: The length of the longest clip.
        has_unordered_classes: The classes are names that were numbered as they came.
    """

    metainfo: Metainfo
    features: dict[str, Any] | None = None
    frames: int = 0
    has_unordered_classes: bool = False


class NewShard(msgspec.Struct, frozen=True):
    """A shard that is to join a split. With `is_in_place`, the folder has its files already."""

    split: str
    shard: Shard
    schema: Schema
    summary: Summary
    has_generated_keys: bool = False
    is_in_place: bool = False

    def __str__(self) -> str:
        return f"{self.shard.outside.folder}/{self.shard.path}" if self.shard.outside else f"the new {self.shard.path}"


class TaskResult(msgspec.Struct, frozen=True):
    """What a task has made. `digest` is a hash of the rows that it has read, if its job compares those."""

    new_shards: tuple[NewShard, ...]
    skipped: tuple[Skipped, ...] = ()
    remarks: Tally = msgspec.field(default_factory=Tally)
    digest: str = ""


class _Receipt(msgspec.Struct, frozen=True):
    settings: str
    stamp: str
    result: TaskResult


@dataclass
class Staging:
    """The store of one attempt at writing. Its mark there tells tasks that they are still wanted."""

    store: Store
    makes_seek_tables: bool
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)
    on_rows: Callable[[int], object] | None = None
    _next_check: float = 0

    def start(self, reusable: set[str]) -> None:
        """Mark the store, and remove all earlier files but those of the tasks named in `reusable`."""
        self.store.write(_MARK, self.attempt.encode())
        for name in self.store.names():
            if name != _MARK and Path(name).stem not in reusable:
                self.store.remove(name)

    def stop(self) -> None:
        with suppress(OSError):  # must not hide why the attempt failed
            if self.is_marked():
                self.store.remove(_MARK)

    def is_marked(self) -> bool:
        return self.store.read(_MARK) == self.attempt.encode()

    def check_turn(self) -> None:
        """Raise unless this is the latest attempt. Where there are no locks, the later of two goes on."""
        if not self.is_marked():
            raise DataError(f"Another build has taken over {self.store}. Wait for it, or choose another folder.")

    def advance(self, rows: int) -> None:
        """Count finished rows, and raise if the attempt has been stopped."""
        if self.on_rows:
            self.on_rows(rows)
        if time.monotonic() >= self._next_check:
            self.check_turn()
            self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def add_shard(self, name: str, container: Format, features: Features, rows: Iterable[Row]) -> tuple[Shard, Summary]:
        """Write rows as a shard, with its index and its seek tables, and move those into the store."""
        tables = SeekFileWriter()
        images = image_columns(features) if self.makes_seek_tables else []

        def with_tables(row: Row) -> Row:
            for data in row_images(row, images):
                tables.add(data, f"The image of {row['key']!r}")
            return row

        with self.store.scratch() as scratch:
            shard = write_shard(scratch, name, container, features, map(with_tables, rows))
            with pa.memory_map(str(scratch / shard.index.path)) as index:
                summary = summarize(Index(index.read_buffer()))
            self.check_turn()
            self.store.remove(f"{name}.receipt")  # an old receipt must not vouch for the new files
            for path in {shard.path, shard.index.path}:
                self.store.take(path, scratch / path)
        return replace(shard, seek_tables=self.add_seek_file(name, tables.to_bytes())), summary

    def add_index(self, name: str, data: bytes) -> StoredFile:
        return self._add_file(index_path(name), data)

    def add_seek_file(self, name: str, data: bytes) -> StoredFile | None:
        return self._add_file(f"{INDEX_FOLDER}/{name}.seek", data) if data else None

    def _add_file(self, path: str, data: bytes) -> StoredFile:
        with self.store.scratch() as scratch:
            (scratch / "file").write_bytes(data)
            stored = replace(seal(scratch, "file"), path=path)
            self.check_turn()
            self.store.take(path, scratch / "file")
        return stored


class Job:
    """Runs tasks, on any machine. With `settings`, a digest of how it does so, its results outlast an interruption."""

    settings = ""

    def run(self, task: Task, staging: Staging, earlier: TaskResult | None) -> TaskResult:
        """Make the task's shards. `earlier` is what an interrupted attempt made of it under another stamp."""
        raise NotImplementedError

    def stamp(self, task: Task) -> str:
        """Return text that changes with the task's input."""
        return ""

    def check_node(self) -> None:
        """Raise if this Ray node sees another input than the driver."""


@dataclass
class TaskRunner:
    """Runs a task, unless an earlier attempt has finished it. It pickles small."""

    job: Job
    staging: Staging
    must_check_node: bool

    def __call__(self, task: Task) -> TaskResult:
        if self.must_check_node:
            self._check_node()
        if not self.job.settings:
            return self.job.run(task, self.staging, None)
        stamp = self.job.stamp(task)
        receipt = self._receipt(task)
        if receipt and receipt.stamp == stamp:
            self.staging.advance(len(task.rows))
            return receipt.result
        result = self.job.run(task, self.staging, receipt.result if receipt else None)
        self.staging.check_turn()
        self.staging.store.write(f"{task.name}.receipt", msgspec.json.encode(_Receipt(self._settings, stamp, result)))
        return result

    @property
    def _settings(self) -> str:
        return f"{self.job.settings} {self.staging.makes_seek_tables}"

    def _check_node(self) -> None:
        if not self.staging.is_marked():
            raise DataError(
                f"{this_node()} does not see this build's {self.staging.store}. Write into object storage, or into a "
                "folder that every node has at that path, and run one build there at a time."
            )
        self.job.check_node()
        self.must_check_node = False

    def _receipt(self, task: Task) -> _Receipt | None:
        try:
            receipt = msgspec.json.decode(self.staging.store.read(f"{task.name}.receipt") or b"", type=_Receipt)
        except msgspec.DecodeError:  # there is none, or a kill cut it off
            return None
        is_valid = receipt.settings == self._settings and all(map(self._is_whole, receipt.result.new_shards))
        return receipt if is_valid else None

    def _is_whole(self, new: NewShard) -> bool:
        store = self.staging.store
        shard = new.shard
        if shard.outside is None:  # it was flushed before its receipt
            return all(store.size(file.path) == file.bytes for file in shard.own_files)
        return all(hashlib.sha256(store.read(file.path) or b"").hexdigest() == file.sha256 for file in shard.own_files)
