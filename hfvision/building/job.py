"""Writes one planned shard, or keeps the one that an earlier attempt finished. Both executors run this."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Self

import cv2
import msgspec
import xxhash

from hfvision.builders.source import SourceDataset, code_digest
from hfvision.building.planning import PlannedShard
from hfvision.building.stores import Store
from hfvision.errors import DataError
from hfvision.shards.codecs import stored_row
from hfvision.shards.manifest import Format, ImageCodec, Shard
from hfvision.shards.schema import Row
from hfvision.shards.writing import shard_paths, write_shard

_ATTEMPT = "attempt"
_LIBRARIES = ("datasets", "imagecodecs", "msgspec", "pillow", "pyarrow", "pycocotools", "tifffile")

Advance = Callable[[int], object]
"""Is told how many more rows are done. It may raise, to stop the work."""


class _Receipt(msgspec.Struct, frozen=True):
    """Written once a shard is stored. `settings` is a digest of how it was made, and the next two of from what."""

    settings: str
    inputs: str
    rows: str
    shard: Shard


def software() -> dict[str, str]:
    """The code that the bytes of a shard depend on."""
    return {"hfvision": code_digest(), "opencv": cv2.__version__} | {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class Job:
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
        settings = (source.name, sorted(source.options.items()), features, container, codec, software())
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
            with suppress(OSError):  # must not hide why the build failed
                if self.sees_mark():
                    self.store.remove(_ATTEMPT)

    def sees_mark(self) -> bool:
        return self.store.read(_ATTEMPT) == self.attempt.encode()

    def check_turn(self) -> None:
        """Where there are no locks, the later of two builds goes on."""
        if not self.sees_mark():
            raise DataError(f"Another build has taken over {self.store.shown}. Wait for it, or choose another folder.")

    def shard(self, planned: PlannedShard, advance: Advance) -> Shard:
        if kept := self._kept(planned, advance):
            advance(len(planned.rows))
            return kept
        return self._write(planned, advance)

    def _write(self, planned: PlannedShard, advance: Advance) -> Shard:
        features, digest = self.source.contents.features, xxhash.xxh3_128()

        def rows() -> Iterator[Row]:
            for row in self._rows(planned, digest):
                yield stored_row(row, features, self.codec)
                advance(1)

        with self.store.scratch() as scratch:
            shard = write_shard(scratch, planned.name, self.container, features, rows())
            self.check_turn()
            self.store.remove(_receipt_path(planned))  # an old one must never vouch for the new files
            for file in (shard, shard.index):
                self.store.take(file.path, scratch / file.path)
        self._sign(planned, digest.hexdigest(), shard)
        return shard

    def _kept(self, planned: PlannedShard, advance: Advance) -> Shard | None:
        try:
            receipt = msgspec.json.decode(self.store.read(_receipt_path(planned)) or b"", type=_Receipt)
        except msgspec.DecodeError:  # there is none, or a kill cut it off
            return None
        shard = receipt.shard
        if receipt.settings != self.settings or any(self.store.size(f.path) != f.bytes for f in (shard, shard.index)):
            return None
        if receipt.inputs != self._inputs(planned):
            # Often one bad file was mended. Any file may bear on any row, so only the rows tell if it did on these.
            digest = xxhash.xxh3_128()
            for _ in self._rows(planned, digest):
                advance(0)
            if digest.hexdigest() != receipt.rows:
                return None
            self.check_turn()
            self._sign(planned, receipt.rows, shard)
        return shard

    def _rows(self, planned: PlannedShard, digest: xxhash.xxh3_128) -> Iterator[Row]:
        """As the source gives them. Each is added to `digest`."""
        records = self.source.contents.splits[planned.split]
        for position in planned.rows:
            row = records[position].load()
            digest.update(msgspec.msgpack.encode(row, enc_hook=lambda array: array.tolist()))
            yield row

    def _sign(self, planned: PlannedShard, rows: str, shard: Shard) -> None:
        receipt = _Receipt(self.settings, self._inputs(planned), rows, shard)
        self.store.write(_receipt_path(planned), msgspec.json.encode(receipt))

    def _inputs(self, planned: PlannedShard) -> str:
        return _digest((self.fingerprint, planned.rows))


def _receipt_path(planned: PlannedShard) -> str:
    return f"{planned.name}.receipt"


def _digest(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())
