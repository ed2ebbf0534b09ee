"""Tells which of a folder's stored splits a build makes again."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import msgspec
import pyarrow as pa
import xxhash

from hfvision.codecs.encoded import checksum
from hfvision.errors import DataError, Tally
from hfvision.formats.records.contents import Record
from hfvision.formats.records.findings import counting
from hfvision.formats.registry.source import SourceDataset
from hfvision.items.metainfo import Metainfo
from hfvision.parallel import parallel_map
from hfvision.shards.index import Index
from hfvision.shards.manifest import Origin, Split
from hfvision.targets.base import Relabeling
from hfvision.targets.object_facts import relabel_column
from hfvision.targets.table import task_kind
from hfvision.writing.building.storing import Storing
from hfvision.writing.destinations import Destination

_RECORDS_TRIED = 100
_STORAGE_OPTIONS = ("pixels", "in_place")


def origin_of(source: SourceDataset) -> Origin:
    """Name a source. The path is hashed, since shards travel to people who need not know it."""
    options = sorted((name, value) for name, value in source.options.items() if name not in _STORAGE_OPTIONS)
    files = [option for option in options if option[0].endswith(("_file", "_dir"))]
    folder = source.data_dir and source.data_dir.resolve(), files
    return Origin(source.name, *(xxhash.xxh3_64_hexdigest(ascii(fact).encode()) for fact in (folder, options)))


class Rebuild:
    """Compares a source with the splits that `destination` has."""

    def __init__(self, source: SourceDataset, storing: Storing, destination: Destination, stored: Metainfo) -> None:
        self._source, self._storing, self._destination, self._stored = source, storing, destination, stored
        self._origin = origin_of(source)
        self._made: dict[tuple[str, ...], set[int]] = {}

    def makes_again(self, split: Split) -> bool:
        """Tell whether the split is of this source, or else has only images and targets that this source gives too."""
        assert split.origin
        contents, kind = self._source.contents, task_kind(self._source.contents.metainfo)
        if split.origin == self._origin or split.origin.name != self._origin.name:
            return split.origin == self._origin
        if split.origin.folder == self._origin.folder:  # the same files, read in another way
            return self._share_made(split, ("image",)) == 1
        names_masks_alike = kind.classifies != "pixels" or self._stored.classes == contents.metainfo.classes
        return names_masks_alike and self._share_made(split, ("image", kind.column)) == 1

    def has_moved(self, name: str, split: Split) -> bool:
        """Tell whether the source has no such split now, and most of its images are in those that are built."""
        is_lost = split.origin == self._origin and self._source.splits is None and name not in self._source.all_splits
        return is_lost and self._share_made(split, ("image",)) > 0.5

    def staleness(self, name: str, split: Split, skipped: int) -> str | None:
        """Warn of a split that stays, if the source has other images for it. They may have moved to another split."""
        source = self._source
        if source.data_dir is None or split.origin not in (self._origin, Origin(source.name)):
            return None  # official files do not change, and those of other splits are not here
        records = source.all_splits.get(name, ())
        if 0 <= len(records) - split.rows <= skipped and len(self._missing_keys(split, records)) <= skipped:
            return None
        stays = f"The {name} split in {self._destination} stays as it was built, but {source.data_dir} has"
        if not records:
            return f"{stays} no images for it now. To be rid of it, build into another folder."
        return f"{stays} other images for it now, so it may share some with the new splits. Build it again too."

    def _missing_keys(self, split: Split, records: Sequence[Record]) -> set[str]:
        """Find the keys of a sample of records that the stored split lacks."""
        keys = set()
        for record in records[:: -(-len(records) // _RECORDS_TRIED)]:
            with suppress(DataError):
                keys.add(record.load()["key"])
        for shard in split.shards:
            keys.difference_update(self._destination.index(shard).column("key").to_pylist())
        return keys

    def _share_made(self, split: Split, columns: tuple[str, ...]) -> float:
        """Find the share of the stored rows whose `columns` the build gives too. This reads the whole source."""
        if columns not in self._made:
            records = chain.from_iterable(self._source.contents.splits.values())
            self._made[columns] = set(parallel_map(partial(self._digest_of_record, columns), records))
        found = 0
        for shard in split.shards:
            with suppress(DataError, KeyError, pa.ArrowException):  # the index is lost, or has other columns
                index = self._destination.index(shard)
                rows = zip(*(self._stored_values(index, name).to_pylist() for name in columns), strict=True)
                found += sum(_digest(row) in self._made[columns] for row in rows)
        return found / split.rows

    def _stored_values(self, index: Index, name: str) -> pa.Array:
        values, metainfo = index.column(name), self._source.contents.metainfo
        if name in index.image_columns:
            return values.field("xxh3")
        has_labels = task_kind(metainfo).classifies is not None
        return relabel_column(values, Relabeling(self._stored, metainfo).labels) if has_labels else values

    def _digest_of_record(self, columns: tuple[str, ...], record: Record) -> int:
        contents = self._source.contents
        with suppress(*[DataError] * self._source.skips), counting(Tally()):  # flaws are told as shards are written
            row = self._storing.row(record.load(), contents.features, contents.metainfo)
            return _digest(
                checksum(row[name])
                if isinstance(row.get(name), bytes)
                else pa.scalar(row.get(name), contents.features.arrow_schema.field(name).type).as_py()
                for name in columns
            )
        return -1


def _digest(values: Iterable[object]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(list(values)))
