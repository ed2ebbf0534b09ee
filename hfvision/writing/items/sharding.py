"""Cuts rows into shards as they come, and stores those."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from hfvision.errors import DataError
from hfvision.formats.records.items import EncodedRow, ItemRows, spool_row
from hfvision.shards.card import Columns, card_columns, merged_columns
from hfvision.shards.manifest import Format, Shard, format_version
from hfvision.shards.schema import SOURCE_SIZE
from hfvision.shards.shard_writer import BYTES_PER_ROW, write_shard
from hfvision.shards.spool import Spool
from hfvision.writing.adding import stored_parts
from hfvision.writing.attempts import Attempt


@dataclass
class Sharder:
    """`limit` is in bytes. The other attributes describe all the shards so far, and `columns` the earlier ones too."""

    attempt: Attempt
    container: Format
    limit: int
    columns: Columns = field(default_factory=list)
    version: int = 1
    parts: tuple[str, ...] = ()

    def shards(self, encoded: Iterator[EncodedRow], rows: ItemRows, names: Iterator[str]) -> Iterator[Shard]:
        """`rows` is what makes them."""
        while (first := next(encoded, None)) is not None:
            yield self._shard(chain([first], encoded), rows, next(names))

    def _shard(self, encoded: Iterator[EncodedRow], rows: ItemRows, name: str) -> Shard:
        with self.attempt.store.scratch() as scratch, Spool(rows.column, scratch) as spool:
            for row in encoded:
                spool_row(spool, row)
                if spool.ends[-1] + len(spool) * BYTES_PER_ROW[self.container] >= self.limit:
                    break
            assert rows.metainfo
            features, arrays = spool.features(rows.metainfo), tuple(sorted(spool.arrays.items()))
            try:
                self.columns = merged_columns(self.columns, card_columns(features, self.container, spool.frames))
            except ValueError as error:
                raise DataError(f"The column {error}, such as those of {name}. Give it one type throughout.") from None
            self.parts = stored_parts(features.arrow_schema)
            shard = write_shard(scratch, name, self.container, features, spool.rows(features))
            self.attempt.check_turn()
            for path in {file.path for file in shard.own_files}:
                self.attempt.store.take(path, scratch / path)
        shard = msgspec.structs.replace(shard, arrays=arrays)
        self.version = max(self.version, format_version(rows.metainfo, [shard], SOURCE_SIZE in features))
        return shard
