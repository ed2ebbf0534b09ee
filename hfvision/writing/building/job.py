"""Writes one planned shard, or keeps the one that an earlier attempt finished. Both executors run this."""

import shlex
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from typing import Self

import cv2
import msgspec
import xxhash

from hfvision.errors import DataError, Tally
from hfvision.formats.files.file import storable
from hfvision.formats.records.contents import Record
from hfvision.formats.records.findings import Finding, collecting, counting, leaving_out
from hfvision.formats.records.images import decoded_row
from hfvision.formats.registry.source import SourceDataset, code_digest
from hfvision.shards.manifest import Format, ImageCodec, Shard, Skipped, StoredFile
from hfvision.shards.schema import Row
from hfvision.shards.shard_writer import shard_paths, stored_row, write_shard
from hfvision.writing.building.planning import PlannedShard
from hfvision.writing.building.stores import Store

_ATTEMPT = "attempt"
_LIBRARIES = ("datasets", "imagecodecs", "msgspec", "pillow", "pyarrow", "pycocotools", "tifffile")

Advance = Callable[[int], object]
"""Is told how many more rows are done. It may raise, to stop the work."""


class Written(msgspec.Struct, frozen=True):
    """There is no `shard` if all its rows were skipped. `remarks` are on the flaws of its rows."""

    shard: Shard | None
    skipped: tuple[Skipped, ...]
    remarks: Tally

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return (self.shard, self.shard.index) if self.shard else ()


class _Receipt(msgspec.Struct, frozen=True):
    """Written once a shard is stored. `settings` is a digest of how it was made, and the next two of from what."""

    settings: str
    inputs: str
    rows: str
    written: Written


def software() -> dict[str, str]:
    """The code that the bytes of a shard depend on."""
    return {"hfvision": code_digest(), "opencv": cv2.__version__} | {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class BuildJob:
    """One attempt at a build. It pickles small, and `store` holds its work."""

    source: SourceDataset
    container: Format
    codec: ImageCodec
    store: Store
    settings: str
    fingerprint: str
    attempt: str

    @classmethod
    def of(cls, source: SourceDataset, container: Format, codec: ImageCodec, store: Store) -> Self:
        features = source.contents.features.to_dict()
        settings = (source.name, sorted(source.options.items()), features, container, codec, source.skips, software())
        attempt = uuid.uuid4().hex
        # A fingerprint that never matches has every kept shard compared row by row.
        fingerprint = attempt if source.has_users_reader else source.fingerprint()
        return cls(source, container, codec, store, _digest(settings), fingerprint, attempt)

    @contextmanager
    def running(self, plan: Sequence[PlannedShard]) -> Iterator[None]:
        """Marks the store as this attempt's, and clears it of what the plan has no use for."""
        self.store.write(_ATTEMPT, self.attempt.encode())
        try:
            wanted = {path for p in plan for path in (_receipt_path(p), *shard_paths(p.name, self.container))}
            for name in set(self.store.names()) - wanted - {_ATTEMPT}:
                self.store.remove(name)
            yield
        finally:
            self.remove_mark()

    def remove_mark(self) -> None:
        with suppress(OSError):  # must not hide why the build failed
            if self.sees_mark():
                self.store.remove(_ATTEMPT)

    def sees_mark(self) -> bool:
        return self.store.read(_ATTEMPT) == self.attempt.encode()

    def check_turn(self) -> None:
        """Where there are no locks, the later of two builds goes on."""
        if not self.sees_mark():
            raise DataError(f"Another build has taken over {self.store.shown}. Wait for it, or choose another folder.")

    def shard(self, planned: PlannedShard, advance: Advance) -> Written:
        if kept := self._kept(planned, advance):
            advance(len(planned.rows))
            return kept
        return self._write(planned, advance)

    def _write(self, planned: PlannedShard, advance: Advance) -> Written:
        features, reading = self.source.contents.features, Reading(self.source)

        def rows() -> Iterator[Row]:
            count = 0
            for row in self._rows(planned, reading):
                yield stored_row(row, features, self.codec)
                advance(1)
                count += 1
            advance(len(planned.rows) - count)

        with self.store.scratch() as scratch:
            shard, stored = None, rows()
            if first := next(stored, None):
                shard = write_shard(scratch, planned.name, self.container, features, chain([first], stored))
            written = reading.written(shard)
            self.check_turn()
            self.store.remove(_receipt_path(planned))  # an old one must never vouch for the new files
            for file in written.files:
                self.store.take(file.path, scratch / file.path)
        self._sign(planned, reading.digest.hexdigest(), written)
        return written

    def _kept(self, planned: PlannedShard, advance: Advance) -> Written | None:
        try:
            receipt = msgspec.json.decode(self.store.read(_receipt_path(planned)) or b"", type=_Receipt)
        except msgspec.DecodeError:  # there is none, or a kill cut it off
            return None
        written = receipt.written
        if receipt.settings != self.settings or any(self.store.size(f.path) != f.bytes for f in written.files):
            return None
        if receipt.inputs != self._inputs(planned):
            # Often one bad file was mended. Any file may bear on any row, so only the rows tell if it did on these.
            reading = Reading(self.source)
            for _ in self._rows(planned, reading):
                advance(0)
            if reading.digest.hexdigest() != receipt.rows:
                return None
            self.check_turn()
            self._sign(planned, receipt.rows, written := reading.written(written.shard))
        return written

    def _rows(self, planned: PlannedShard, reading: "Reading") -> Iterator[Row]:
        records = self.source.contents.splits[planned.split]
        return reading.rows(records[position] for position in planned.rows)

    def _sign(self, planned: PlannedShard, rows: str, written: Written) -> None:
        receipt = _Receipt(self.settings, self._inputs(planned), rows, written)
        self.store.write(_receipt_path(planned), msgspec.json.encode(receipt))

    def _inputs(self, planned: PlannedShard) -> str:
        return _digest((self.fingerprint, planned.rows))


def _receipt_path(planned: PlannedShard) -> str:
    return f"{planned.name}.receipt"


def _digest(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


class Reading:
    """One pass over records. It keeps a digest of their rows, what it left out, and the remarks on the rest."""

    def __init__(self, source: SourceDataset) -> None:
        self._source = source
        self.digest = xxhash.xxh3_128()
        self.skipped: list[Skipped] = []
        self.remarks = Tally()

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        for record in records:
            with counting(self.remarks):
                row = self._row(record)
            if row is not None:
                self.digest.update(msgspec.msgpack.encode(row, enc_hook=lambda array: array.tolist()))
                yield row

    def written(self, shard: Shard | None) -> Written:
        return Written(shard, tuple(self.skipped), self.remarks)

    def _row(self, record: Record) -> Row | None:
        """If the source skips, each image is decoded to be sure of it."""
        if not self._source.skips:
            with pointing_to_check(self._source), leaving_out("bad_annotation", None):
                return record.read()
        with collecting("skip") as findings, leaving_out("bad_annotation", record.place(None)):
            return decoded_row(record)
        self.skipped += listed(self._source, findings)
        return None


def listed(source: SourceDataset, findings: Iterable[Finding]) -> list[Skipped]:
    """Without the folder of the data, which is of no use where the shards go."""
    root = f"{source.find_files().root}/"

    def relative(text: str) -> str:
        return storable(text.replace(root, "").replace(root[:-1], "data_dir"))

    return [Skipped(relative(finding.file), finding.record, relative(finding.message)) for finding in findings]


@contextmanager
def pointing_to_check(source: SourceDataset) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        command = f"hfvision check {source.name}"
        if source.data_dir:
            command += f" --data-dir {shlex.quote(str(source.data_dir))}"
        options = " with the same options" if source.options else ""
        skip = ", and --on-error skip leaves out images that cannot be read" if error.skippable else ""
        raise DataError(f"{error} `{command}`{options} lists all faults at once{skip}.") from None
