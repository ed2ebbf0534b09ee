"""Writes one planned shard, or keeps the one that an earlier attempt finished. Both executors run this."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Self

import msgspec
import xxhash

from hfvision.errors import DataError, Tally
from hfvision.formats.files.file import storable
from hfvision.formats.records.contents import Record
from hfvision.formats.records.findings import Finding, collecting, counting, leaving_out
from hfvision.formats.records.images import decoded_row
from hfvision.formats.registry.source import SourceDataset
from hfvision.shards.manifest import Format, Shard, Skipped, StoredFile
from hfvision.shards.schema import Row
from hfvision.shards.shard_writer import shard_paths, write_shard
from hfvision.storage.store import Store
from hfvision.writing.attempts import Attempt
from hfvision.writing.building.planning import PlannedShard
from hfvision.writing.building.storing import Storing
from hfvision.writing.software import software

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


@dataclass(frozen=True)
class BuildJob:
    """One attempt at a build. It pickles small, and the attempt's store holds its work."""

    source: SourceDataset
    container: Format
    storing: Storing
    attempt: Attempt
    settings: str
    fingerprint: str

    @classmethod
    def of(cls, source: SourceDataset, container: Format, storing: Storing, attempt: Attempt) -> Self:
        features, options = source.contents.features.to_dict(), sorted(source.options.items())
        settings = (source.name, options, features, container, storing, source.skips, software())
        # A fingerprint that never matches has every kept shard compared row by row.
        fingerprint = attempt.name if source.has_users_reader else source.fingerprint()
        return cls(source, container, storing, attempt, _digest(settings), fingerprint)

    @property
    def store(self) -> Store:
        return self.attempt.store

    def paths(self, plan: Sequence[PlannedShard]) -> set[str]:
        """The paths in the store that the planned shards use. Other files there are stale."""
        return {path for own in plan for path in (_receipt_path(own), *shard_paths(own.name, self.container))}

    def shard(self, planned: PlannedShard, advance: Advance) -> Written:
        if kept := self._kept(planned, advance):
            advance(len(planned.rows))
            return kept
        return self._write(planned, advance)

    def _write(self, planned: PlannedShard, advance: Advance) -> Written:
        features, reading = self.storing.features(self.source.contents.features), Reading(self.source)

        def rows() -> Iterator[Row]:
            count = 0
            for row in self._rows(planned, reading):
                yield self.storing.row(row, features, self.source.contents.metainfo)
                advance(1)
                count += 1
            advance(len(planned.rows) - count)

        with self.store.scratch() as scratch:
            shard, stored = None, rows()
            if first := next(stored, None):
                shard = write_shard(scratch, planned.name, self.container, features, chain([first], stored))
                shard = msgspec.structs.replace(shard, arrays=self.source.contents.arrays)
            written = reading.written(shard)
            self.attempt.check_turn()
            self.store.remove(_receipt_path(planned))  # an old receipt must not mark the new files as finished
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
            self.attempt.check_turn()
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
            return decoded_row(record, self._source.contents.metainfo)
        self.skipped += listed(self._source, findings)
        return None


def listed(source: SourceDataset, findings: Iterable[Finding]) -> list[Skipped]:
    """The manifest's entries for findings. The data folder is cut from paths, since shards travel elsewhere."""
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
        raise DataError(
            f"{source.with_other_format(error)} `{command}`{options} lists all faults at once{skip}."
        ) from None
