"""The tasks of `index`: each reads one tar, Parquet or Arrow file and makes its index. No image is decoded."""

import hashlib
import mmap
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash
from datasets import Features
from msgspec.structs import replace

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, ShardError, Tally
from hfvision.formats.common.report import Reporter
from hfvision.shards.external import ShardLocator, image_files, table_batches, table_schema
from hfvision.shards.folders import Folder, LocalFolder, map_checked, open_folder
from hfvision.shards.index import PREFIX_BYTES, ImageLocator, ImageSignature, Index, index_bytes, row_reader, summarize
from hfvision.shards.manifest import MANIFEST_NAME, ExternalLocation, Format, Shard, Skipped, StoredFile
from hfvision.shards.schema import Row, choose_split
from hfvision.shards.seek_file import SeekFileWriter, read_seek_file
from hfvision.shards.writer import Spool
from hfvision.storage.clients import DownloadState, MissingError
from hfvision.storage.disk_cache import Cache
from hfvision.storage.store import Store
from hfvision.storage.urls import local_path
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.dataset_rows import ForeignRows, TarSamples, sample_features
from hfvision.streams.sources.loose_files import tar_samples
from hfvision.streams.sources.parquet_reader import table_features
from hfvision.targets.registry import task_kind
from hfvision.utils import software_versions
from hfvision.writer.index_files import SourceFile
from hfvision.writer.tasks import Job, NewShard, Schema, Staging, Task, TaskResult, hash_facts

_RELEASE_BYTES = 16 * 2**20

_ScannedSample = tuple[str, Callable[[], tuple[Mapping[str, Any], list[int]]]]
"""A sample's name for messages, and what gives its values with the offsets of its pictures."""

_POSITION_KEY = re.compile(r"\d{8}(-[0-9a-f]{8})?")  # as `write` names an item without a key


@dataclass
class _ScannedFile:
    """What a file holds. `index` is empty if it has no rows, and `arrays` are as in `Shard`."""

    file: StoredFile
    outside: ExternalLocation
    index: bytes = b""
    schema: Schema | None = None
    arrays: tuple[tuple[str, str], ...] = ()
    has_generated_keys: bool = False
    skipped: list[Skipped] = field(default_factory=list)
    remarks: Tally = field(default_factory=Tally)
    seek_tables: bytes = b""


@dataclass(frozen=True)
class Scanner:
    """Reads one file from end to end, and makes its index and its seek tables."""

    layout: ColumnOptions
    skips: bool
    storage_options: dict[str, Any]
    makes_seek_tables: bool
    cache: Cache | None = None  # keeps the downloads, for a stream that reads them next

    def __call__(self, file: SourceFile) -> _ScannedFile:
        with self._local_copy(file) as path:
            before = path.stat()
            if not before.st_size:
                raise ShardError(f"{file} is empty. Copy it again, or leave it out.")
            with path.open("rb") as opened:
                stored = StoredFile(file.name, before.st_size, hashlib.file_digest(opened, "sha256").hexdigest())
            outside = ExternalLocation("", changed=0 if file.is_remote else before.st_mtime_ns, is_foreign=True)
            scan = self._scan_tar if file.container == "tar" else self._scan_table
            result = scan(path, str(file), _ScannedFile(stored, outside))
            if (after := path.stat()).st_mtime_ns != before.st_mtime_ns or after.st_size != before.st_size:
                raise ShardError(f"{file} changed while it was read. Index it when it is finished.")
            if self.cache and file.is_remote:
                self.cache.add(stored, path)
            return result

    @contextmanager
    def _local_copy(self, file: SourceFile) -> Iterator[Path]:
        if not file.is_remote:
            yield Path(file.folder, file.name)
            return
        store = Store.at(file.folder, self.storage_options)
        with store.scratch() as scratch:
            try:
                store.download(file.name, DownloadState(scratch / "copy"))
            except MissingError as error:
                raise ShardError(str(error)) from None
            yield scratch / "copy"

    def _scan_tar(self, path: Path, name: str, scan: _ScannedFile) -> _ScannedFile:
        samples = TarSamples(self.layout)
        # Any sample may bring a member or a field, or a float where the others have whole numbers.
        if not (features := sample_features(self._readable_values(samples, path, name))):
            return scan
        rows = self._rows(features, samples.layout, name, self._readable_values(samples, path, name))

        def read(members: dict[str, Any], offsets: dict[str, int], where: str) -> tuple[dict[str, Any], list[int]]:
            pictures = samples.image_member(members, where), *list(rows.picture_columns.values())[1:]
            return samples.values(members, where), [offsets.get(member, 0) for member in pictures]

        def entries() -> Iterator[_ScannedSample]:
            for members, offsets in tar_samples(path, name):
                where = f"sample {members['__key__']!r} of {name}"
                yield where, partial(read, members, offsets, where)

        return self._index_samples(rows, entries(), name, scan)

    def _readable_values(self, samples: TarSamples, path: Path, name: str) -> Iterator[dict[str, Any]]:
        first_error = None
        has_any = False
        for members, _ in tar_samples(path, name):
            try:
                yield samples.values(members, f"sample {members['__key__']!r} of {name}")
                has_any = True
            except DataError as error:
                first_error = first_error or error
        if first_error and not (has_any and self.skips):
            raise first_error

    def _scan_table(self, path: Path, name: str, scan: _ScannedFile) -> _ScannedFile:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = pa.py_buffer(mapped)
        first_rows = _without_paths(table_batches(data, name))
        rows = self._rows(table_features(table_schema(data, name), name), self.layout, name, first_rows)
        columns = tuple(rows.picture_columns.values())
        with suppress(_CompressedError):
            entries = _table_entries(data, name, columns, _InPlaceOffsets(mapped, columns))
            # A scan of its own, or what it notes before it fails would count twice.
            return self._index_samples(rows, entries, name, _ScannedFile(scan.file, scan.outside))
        unpacked = _UnpackedOffsets(mapped)
        scan = self._index_samples(rows, _table_entries(data, name, columns, unpacked), name, scan)
        scan.outside = replace(scan.outside, unpacked=unpacked.file(scan.file.path), columns=columns)
        return scan

    @staticmethod
    def _rows(features: Features, layout: ColumnOptions, name: str, first_rows: Iterator[Row]) -> ForeignRows:
        try:
            return ForeignRows(features, layout, grows=True, first_rows=first_rows)
        except DataError as error:
            raise DataError(f"{name}: {error}") from None

    def _index_samples(
        self, rows: ForeignRows, entries: Iterator[_ScannedSample], name: str, scan: _ScannedFile
    ) -> _ScannedFile:
        tables = SeekFileWriter()
        report = Reporter(tally=scan.remarks)
        with Spool(task_kind(rows.metainfo).column, takes_any_type=True) as spool:
            for where, read in entries:
                try:
                    values, offsets = read()
                    row = rows.row(values, where, report)
                    if self.makes_seek_tables and isinstance(row["image"], Encoded):
                        tables.add(row["image"].data.data, f"The image in {where}")
                    row = _with_references(row, dict(zip(rows.picture_columns, offsets, strict=True)), where)
                except DataError as error:
                    if not self.skips:
                        raise DataError(f"{error} `index` with on_error='skip' leaves such samples out.") from None
                    scan.skipped.append(Skipped(name, where.removesuffix(f" of {name}"), str(error)))
                    continue
                if rows.target.column and rows.target.value(values) is None:
                    message = f"The {where} has no {rows.target.column}, so it has no target."
                    report.warning("no_annotation", name, message, "")
                spool.add(row, rows.picture_columns)
            scan.schema = Schema(rows.current_metainfo(), has_unordered_classes=rows.target.labels.are_names)
            features = spool.features(scan.schema.metainfo)
            scan.arrays = tuple(sorted(spool.arrays.items()))
            scan.index = index_bytes(spool.rows(features), features) if len(spool) else b""
        scan.has_generated_keys = rows.has_generated_keys
        scan.outside = replace(scan.outside, mask_rule=rows.target.mask_rule)
        scan.seek_tables = tables.to_bytes()
        return scan


def _with_references(row: Row, offsets: dict[str, int], where: str) -> Row:
    """Replace a row's pictures by their offset, length, checksum and orientation."""
    files = {column: row[column] for column in offsets}
    if "semantic" in row:
        files["semantic"] = row["semantic"].file
    for column, file in files.items():
        if not isinstance(file, Encoded):
            raise DataError(f"The {column} in {where} is an array, and no image file. Copy it with hfvision.write.")
        if file.size != files["image"].size:
            raise DataError(
                f"The mask in {where} has (height, width) {file.size}, and its image {files['image'].size}."
            )
        row[column] = offsets[column], len(file.data), checksum(file.data.data), file.orientation
    return row | ({"label": None} if row.get("label") == -1 else {})


def _without_paths(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    """Yield rows with pictures as their bytes alone, so that no file is opened which a table names."""
    for batch in batches:
        rows = row_reader(batch)
        for row in (rows[number] for number in range(len(batch))):
            pictures = {name: value for name, value in row.items() if isinstance(value, dict) and "path" in value}
            yield row | {name: picture.get("bytes") for name, picture in pictures.items()}


def _table_entries(
    data: pa.Buffer, name: str, columns: tuple[str, ...], offset_of: Callable[[str, bytes], int]
) -> Iterator[_ScannedSample]:
    number = 0
    for batch in table_batches(data, name):
        others = batch.drop_columns(list(columns))
        values = row_reader(others) if others.num_columns else [{}] * len(batch)
        files = [image_files(batch, column) for column in columns]
        for position, row_files in enumerate(zip(*files, strict=True)):
            pictures = dict(zip(columns, row_files, strict=True))
            offsets = [offset_of(column, file) if file else 0 for column, file in pictures.items()]
            yield f"row {number} of {name}", partial(_table_entry, values[position], pictures, offsets, number, name)
            number += 1


def _table_entry(
    values: Row, pictures: dict[str, bytes | None], offsets: list[int], number: int, name: str
) -> tuple[Row, list[int]]:
    if lacking := [column for column, file in pictures.items() if not file]:
        raise DataError(
            f"Row {number} of {name} has no bytes in {lacking[0]!r}, but at most the path of a file. Load the dataset "
            "with `datasets`, and give that to hfvision.stream or hfvision.write."
        )
    return values | pictures, offsets


class _CompressedError(Exception):
    """An image's bytes are not in the file as they are."""


class _InPlaceOffsets:
    """Gives the offset of each image in the file."""

    def __init__(self, mapped: mmap.mmap, columns: tuple[str, ...]) -> None:
        self._locators = {column: ImageLocator(mapped) for column in columns}
        self._known: dict[int, int] = {}

    def __call__(self, column: str, file: bytes) -> int:
        image = ImageSignature(file[:PREFIX_BYTES], len(file), checksum(file), 1)
        # Parquet stores an image that repeats only once.
        if (offset := self._known.get(image.xxh3) or self._locators[column].find(image)) is None:
            raise _CompressedError
        self._known[image.xxh3] = offset
        return offset


class _UnpackedOffsets:
    """Gives the offset that each image has when all are unpacked, one after another."""

    def __init__(self, mapped: mmap.mmap) -> None:
        self._mapped = mapped
        self._digest = hashlib.sha256()
        self._length = 0

    def __call__(self, column: str, file: bytes) -> int:
        if self._length // _RELEASE_BYTES != (self._length + len(file)) // _RELEASE_BYTES:
            self._mapped.madvise(mmap.MADV_DONTNEED)  # or the whole file would count as this process's memory
        self._digest.update(file)
        self._length += len(file)
        return self._length - len(file)

    def file(self, name: str) -> StoredFile:
        return StoredFile(f"{name}.images", self._length, self._digest.hexdigest())


class _JoinedShard(NamedTuple):
    """A shard of a folder that hfvision wrote. `holder` has the shard, and `index_holder` its index."""

    holder: Folder
    index_holder: Folder
    shard: Shard
    container: Format
    metainfo: Metainfo
    skipped: tuple[Skipped, ...]

    def __str__(self) -> str:
        return f"{self.holder}/{self.shard.path}"


def _make_task(source: SourceFile | _JoinedShard, split: str) -> Task:
    """Make a task that is named after its file, so that its result is found again when other files come or go."""
    return Task(f"scan-{xxhash.xxh3_128_intdigest(ascii((str(source), split)).encode())}", split, range(1), source)


def plan_tasks(source: SourceFile, options: dict[str, Any]) -> Iterator[Task]:
    """Yield the task for a file, or one for each shard of a shard folder. A folder's only split can be renamed."""
    if source.name != MANIFEST_NAME:
        yield _make_task(source, source.split)
        return
    folder = open_folder(source.folder, options if source.is_remote else None)
    manifest = folder.manifest()
    locator = ShardLocator(folder)
    names = {name: name for name in manifest.splits}
    skipped = manifest.skipped
    if source.split:
        names = {choose_split(None if len(names) == 1 else source.split, list(names), str(folder)): source.split}
    for name, new_name in names.items():
        metainfo = manifest.split_metainfo(name)
        for shard in manifest.splits[name].shards:
            holder = locator.of(shard)
            outside = shard.outside or ExternalLocation("", tiled=manifest.image_codec == "tiled")
            moved = replace(shard, outside=replace(outside, changed=_modification_time(holder, shard)))
            joined = _JoinedShard(holder, locator.of_index(shard), moved, manifest.format, metainfo, skipped)
            yield _make_task(joined, new_name)
            skipped = ()


def _modification_time(holder: Folder, shard: Shard) -> int:
    """Return a local shard's modification time in nanoseconds, or 0 for a remote one."""
    if not isinstance(holder, LocalFolder):
        return 0
    holder.map(shard)  # which checks its size
    return shard.outside.changed if shard.outside else (holder.path / shard.path).stat().st_mtime_ns


@dataclass
class IndexJob(Job):
    """Indexes one file for each task. `out` is the folder of the new manifest, if that is local."""

    scanner: Scanner
    out: Path | None

    @cached_property
    def settings(self) -> str:  # type: ignore[override]
        return hash_facts((self.scanner.layout, self.scanner.skips, self.out, software_versions()))

    def stamp(self, task: Task) -> str:
        """Describe the file's version. If nothing tells whether it has changed, the text is new on each call."""
        if isinstance(file := task.source, SourceFile):
            with suppress(OSError):  # the scan reports the error
                if stamp := Store.at(file.folder, self.scanner.storage_options).stamp(file.name):
                    return ascii(stamp)
        return uuid.uuid4().hex

    def run(self, task: Task, staging: Staging, earlier: TaskResult | None) -> TaskResult:
        result = self._join(task, staging) if isinstance(task.source, _JoinedShard) else self._scan(task, staging)
        staging.advance(1)
        return result

    def _scan(self, task: Task, staging: Staging) -> TaskResult:
        file: SourceFile = task.source
        scan = self.scanner(file)
        if not scan.index or scan.schema is None:
            scan.remarks.add("empty", f"{file} has no samples.")
            return TaskResult((), tuple(scan.skipped), scan.remarks)
        outside = self._record_folder(scan.outside, str(file).removesuffix(f"/{file.name}"))
        index = Index(pa.py_buffer(scan.index))
        stored = staging.add_index(task.name, scan.index)
        shard = Shard(file.name, scan.file.bytes, scan.file.sha256, len(index), stored, scan.arrays, outside)
        shard = replace(shard, seek_tables=staging.add_seek_file(task.name, scan.seek_tables))
        new = NewShard(task.split, shard, scan.schema, summarize(index), scan.has_generated_keys)
        return TaskResult((new,), tuple(scan.skipped), scan.remarks)

    def _join(self, task: Task, staging: Staging) -> TaskResult:
        joined: _JoinedShard = task.source
        shard = joined.shard
        data = map_checked(joined.index_holder, shard.index, "Copy or write the folder again.")
        assert shard.outside
        index = Index(data)
        has_position_keys = all(map(_POSITION_KEY.fullmatch, index.column("key").to_pylist()))
        is_generated = has_position_keys and not shard.outside.is_foreign
        stored = shard.index if shard.is_own_index else staging.add_index(task.name, data.to_pybytes())
        tables = read_seek_file(shard, joined.index_holder) if staging.makes_seek_tables else b""
        shard = replace(shard, index=stored, outside=self._record_folder(shard.outside, str(joined.holder)))
        shard = replace(shard, seek_tables=staging.add_seek_file(task.name, tables))
        new = NewShard(task.split, shard, Schema(joined.metainfo), summarize(index), is_generated)
        return TaskResult((new,), joined.skipped)

    def _record_folder(self, outside: ExternalLocation, folder: str) -> ExternalLocation:
        """Record the shard's folder, and the way to it from `out` if both are local."""
        out = self.out if local_path(folder) else None
        relative = os.path.relpath(Path(folder).resolve(), out.resolve()) if out else None
        return replace(outside, folder=folder, relative=relative)
