"""Random access to the rows of Parquet files that others wrote, with no index: a row group is read at its first use."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features, Image, Value
from tqdm.auto import tqdm

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.errors import DataError, ShardError
from hfvision.parallel import parallel_map
from hfvision.shards.index import row_reader
from hfvision.shards.schema import CONTENT, Row, describe
from hfvision.storage.disk_cache import Cache
from hfvision.storage.store import RangeFile, Store
from hfvision.streams.sources.columns import ColumnOptions, columns_on_path, is_picture_name
from hfvision.streams.sources.dataset_rows import ForeignRows
from hfvision.streams.sources.target_columns import read_column

_BATCH_ROWS = 32
_FILES_AT_ONCE = 16
_TAIL_BYTES = 8  # the footer's length, and the magic
_MAGIC = b"PAR1"
_LABEL_PARTITION = re.compile(r"/(labels?|class|cls|category)=[^/]*/", re.IGNORECASE)


def table_features(schema: pa.Schema, path: str) -> Features:
    """Read a table's features. Without the metadata of `datasets`, images are still known by their two fields."""
    if (partition := _LABEL_PARTITION.search(path)) and partition[1] not in schema.names:
        raise DataError(
            f"{path} lacks the column {partition[1]!r}, whose value is in the name of its folder. Write the tables "
            "without that partition, or stream datasets.Dataset(pyarrow.parquet.read_table(FOLDER))."
        )
    features = Features.from_arrow_schema(schema)
    for name, feature in features.items():
        is_bytes = isinstance(feature, Value) and feature.dtype.endswith("binary")
        if (isinstance(feature, dict) and feature.keys() == {"bytes", "path"}) or (is_bytes and is_picture_name(name)):
            features[name] = Image()
    return features


class ParquetFile:
    """One version of a file. What is read of it is kept in the cache, the row groups as Arrow that is mapped."""

    def __init__(self, store: Store, name: str, cache: Cache) -> None:
        self.store = store
        self._name = name
        self._cache = cache
        self._stamp = store.stamp(name)
        self._key = f"{self} {self._stamp or uuid.uuid4()}"
        with self._explain_errors():
            kept = cache.get_or_make(self._key, self._read_footer).tobytes()
            self._size = int.from_bytes(kept[:8])
            self.footer = pq.read_metadata(pa.BufferReader(kept[8:]))
        self.digest = checksum(kept)
        schema = self.footer.schema.to_arrow_schema().with_metadata(self.footer.metadata or {})
        self.features = table_features(schema, str(self))

    def __str__(self) -> str:
        return f"{self.store}/{self._name}"

    def batches(self, group: int, columns: Sequence[str] | None = None) -> pa.RecordBatchFileReader:
        """Open a row group, or some of its columns, as batches of equal length."""
        data = self._cache.get_or_make(f"{self._key} {group} {columns}", partial(self._unpack, group, columns))
        return pa.ipc.open_file(pa.py_buffer(data))

    def extremes(self, name: str) -> set[Any]:
        """Return the least and the greatest value of a column in each row group, as far as the footer has them."""
        paths = [self.footer.schema.column(number).path for number in range(self.footer.num_columns)]
        groups = map(self.footer.row_group, range(self.footer.num_row_groups)) if name in paths else ()
        known = (group.column(paths.index(name)).statistics for group in groups)
        values = {value for stated in known if stated and stated.has_min_max for value in (stated.min, stated.max)}
        feature = self.features.get(name)
        return {feature.int2str(value) for value in values if value >= 0} if hasattr(feature, "names") else values

    def _read_footer(self) -> bytes:
        size = self.store.info(self._name).size or 0
        tail = self.store.read_range(self._name, max(size - _TAIL_BYTES, 0), size)
        start = size - _TAIL_BYTES - int.from_bytes(tail[:4], "little")
        if not tail.endswith(_MAGIC) or start < 0:
            raise pa.ArrowInvalid("its footer is missing")
        return size.to_bytes(8) + _MAGIC + self.store.read_range(self._name, start, size)

    def _unpack(self, group: int, columns: Sequence[str] | None) -> memoryview:
        source = RangeFile(self.store, self._name, self._size, reads_ahead=False)
        if columns is None:
            described = self.footer.row_group(group)
            chunks = [described.column(number) for number in range(described.num_columns)]
            starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
            self._check_unchanged()
            source.announce(min(starts), max(starts) + chunks[np.argmax(starts)].total_compressed_size)
        with self._explain_errors():
            file = pq.ParquetFile(source, metadata=self.footer, pre_buffer=False)
            try:
                batches = list(file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False))
            finally:
                self._check_unchanged()
        if any(len(batch) != _BATCH_ROWS for batch in batches[:-1]):
            raise DataError(f"The rows of {self} are too large to read by row group. Use hfvision.index.")
        out = pa.BufferOutputStream()
        with pa.ipc.new_file(out, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        return memoryview(out.getvalue())

    def _check_unchanged(self) -> None:
        if self._stamp and self.store.stamp(self._name) != self._stamp:
            raise ShardError(f"{self} has changed since the stream was opened. Open it again.")

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            if not isinstance(error, pa.ArrowException) and type(error) is not OSError:
                raise  # of the storage
            raise ShardError(f"{self} is no Parquet file, or is damaged: {error}. Copy it again.") from None


def _groups(files: Sequence[ParquetFile]) -> list[tuple[ParquetFile, int]]:
    groups = ((file, group) for file in files for group in range(file.footer.num_row_groups))
    return [(file, group) for file, group in groups if file.footer.row_group(group).num_rows]


def _as_dataset(table: pa.Table) -> Dataset:
    return Dataset(table, fingerprint="parquet")  # or it would hash the table


class ParquetReader:
    """A split whose `files` have the same features. Each row group is a shard. `others` are the other splits' files.

    The attributes are those of `DatasetReader`.
    """

    def __init__(
        self, files: Sequence[ParquetFile], others: Sequence[ParquetFile], split: str, options: ColumnOptions
    ) -> None:
        self.split = split
        self._groups = _groups(files)
        self._features = files[0].features
        if not self._groups:
            raise DataError(f"{files[0]} and the rest have no rows. Check the files.")
        self.shard_rows = np.array([file.footer.row_group(group).num_rows for file, group in self._groups], np.int64)
        self._pictures = [name for name, feature in self._features.items() if isinstance(feature, Image)]
        first = self._batches(0).read_all()
        self._check_embedded(first, str(files[0]))
        splits = [_as_dataset(first)]
        self._rows = ForeignRows(self._features, options, splits, first_rows=self._values())
        target = self._rows.target
        has_labels = target.metainfo.task in ("classification", "multilabel", "detection") and target.column is not None
        if has_labels and not target.labels.are_stated:
            splits += self._all_targets([*files, *others])
            self._rows = ForeignRows(self._features, options, splits, first_rows=self._values())
        self.metainfo = self._rows.metainfo
        self.has_generated_keys = self._rows.has_generated_keys
        self.has_stated_classes = self._rows.target.labels.are_stated
        self.origins: set[object] = {str(file.store) for file in (*files, *others)}
        facts = [file.digest for file in files], describe(self.metainfo), options.box_format, options.normalized_boxes
        self.identity = hashlib.sha256(repr((facts, sorted((options.columns or {}).items()))).encode()).hexdigest()

    def _values(self) -> Iterator[Row]:
        for shard, (file, _) in enumerate(self._groups):
            batches = self._batches(shard)
            for batch in map(batches.get_batch, range(batches.num_record_batches)):
                self._check_embedded(batch, str(file))
                yield from map(row_reader(batch).__getitem__, range(len(batch)))

    def _all_targets(self, files: Sequence[ParquetFile]) -> list[Dataset]:
        """Read the targets' columns of all splits, since only they tell which classes there are."""
        used = {name for path in self._rows.target.used for name in columns_on_path(self._features, path)}
        names = [name for name in self._features if name in used]
        groups = _groups([file for file in files if file.features.keys() >= set(names)])
        tables = parallel_map(lambda place: place[0].batches(place[1], names).read_all(), groups, _FILES_AT_ONCE)
        by_schema: dict[str, list[pa.Table]] = {}
        for table in tqdm(tables, "classes", len(groups), unit=" row groups", delay=1):
            by_schema.setdefault(str(table.schema.types), []).append(table)
        return [_as_dataset(pa.concat_tables(alike, promote_options="default")) for alike in by_schema.values()]

    def _batches(self, shard: int, columns: Sequence[str] | None = None) -> pa.RecordBatchFileReader:
        file, group = self._groups[shard]
        return file.batches(group, columns)

    def _check_embedded(self, rows: pa.Table | pa.RecordBatch, where: str) -> None:
        """Refuse a picture that is only a path, since a table from elsewhere must not name files of this machine."""
        for name in self._pictures:
            if any(isinstance(one, dict) and one["path"] and not one["bytes"] for one in rows[name].to_pylist()):
                raise DataError(
                    f"{where} has no bytes in {name!r}, but the path of a file. Load the dataset with `datasets`, and "
                    "give that to hfvision.stream or hfvision.write."
                )

    def row(self, shard: int, number: int) -> Row:
        file, group = self._groups[shard]
        where = f"row {number} of row group {group} of {file}"
        one = self._batches(shard).get_batch(number // _BATCH_ROWS).slice(number % _BATCH_ROWS, 1)
        self._check_embedded(one, f"The {where}")
        return self._rows.row(row_reader(one)[0], where)

    def column(self, shard: int, name: str) -> pa.Array:
        if (stored := self._rows.column(name, partial(self._read_column, shard))) is not None:
            return stored
        fact: Callable[[Row], Any] = _content if name == CONTENT else lambda row: row.get(name, -1)
        return pa.array([fact(self.row(shard, number)) for number in range(self.shard_rows[shard])], pa.int64())

    def stored_column(self, shard: int, name: str) -> pa.Array | None:
        return self._rows.stored_column(name, self._features, partial(self._read_column, shard))

    def plain_columns(self, shard: int) -> list[pa.Array]:
        columns = (self.stored_column(shard, name) for name in self._features)
        return [column for column in columns if column is not None]

    def remote_shard(self, shard: int) -> None:
        return None

    def _read_column(self, shard: int, path: str) -> pa.Array:
        names = columns_on_path(self._features, path)
        return read_column(_as_dataset(self._batches(shard, names).read_all()), path)


def _content(row: Row) -> int:
    return checksum(row["image"].data.data) >> 1 if isinstance(row["image"], Encoded) else -1
