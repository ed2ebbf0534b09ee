"""Changes the labels, keys and ids of new shards, so that they fit each other and the rows that stay."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Features, Value
from msgspec.structs import replace

from hfvision.codecs.encoded import checksum
from hfvision.data.metainfo import Metainfo, with_classes
from hfvision.errors import DataError, warn
from hfvision.shards.index import NO_ID, Index, summarize, table_bytes
from hfvision.shards.manifest import Format, Shard
from hfvision.shards.schema import Row, map_images, with_class_names
from hfvision.storage.clients import DownloadState
from hfvision.targets.base import Relabeling
from hfvision.targets.class_maps import extend_metainfo
from hfvision.targets.detection import relabel_column
from hfvision.targets.registry import task_kind
from hfvision.utils import count_earlier_uses
from hfvision.writer.tasks import NewShard, Schema, Staging

_REPEAT_REMEDY = (
    "Keys are unique in a split. Leave out the repeats or rename them. To have keys made, give write items with "
    "key='', or give index columns={'key': None}."
)
_ROWS_AT_ONCE = 1000


def join_metainfo(stored: Metainfo | None, new: Metainfo, name: object, others: object) -> Metainfo:
    """Match classes by name. The stored ones keep their labels."""
    try:
        return new if stored is None else extend_metainfo(stored, new)
    except ValueError as error:
        raise DataError(
            f"{name} does not go with {others}: {error}. Keep them in two folders, or name the target with columns=."
        ) from None


def joint_metainfo(stored: Metainfo | None, new_shards: Sequence[NewShard]) -> Metainfo:
    """Join the metainfo of new shards. Classes that were found among the values are sorted, after any stored ones."""
    unordered = (new.schema.metainfo for new in new_shards if new.schema.has_unordered_classes)
    found = sorted({name for metainfo in unordered for name in metainfo.classes})
    joint = stored
    for new in new_shards:
        metainfo = new.schema.metainfo
        if new.schema.has_unordered_classes and (joint is None or not set(metainfo.classes) <= set(joint.classes)):
            metainfo = replace(metainfo, classes=tuple(found), palette=with_classes("", found).palette)
        joint = join_metainfo(joint, metainfo, new, "the folder" if stored else new_shards[0])
    assert joint
    # msgspec leaves out a default only if it is the very same object, which one from a worker is not.
    return replace(joint, task=sys.intern(joint.task), pixels=sys.intern(joint.pixels))


def unnamed_classes_error(name: object, destination: object, classes: Sequence[str], remedy: str) -> DataError:
    """Make the error for an append that would merge two datasets' classes only because they have the same numbers."""
    return DataError(
        f"The classes of {destination} and of {name} have no names, so a number may mean another class in each. If "
        f"the numbers mean the same, say so with classes={list(classes)!r:.200}. If not, {remedy}."
    )


def new_labels(old: Metainfo, joint: Metainfo, name: object) -> np.ndarray | None:
    """Return the joint label of each old one, or None if they are the same."""
    labels = Relabeling(old, joint).labels
    if np.array_equal(labels, np.arange(len(labels))) and old.ignore_index == joint.ignore_index:
        return None
    if task_kind(joint).classifies not in ("image", "tags", "objects"):
        raise DataError(
            f"{name} numbers its classes otherwise than the rest, and its masks or bags are stored as they are. "
            "Give all parts the same classes, or copy them with hfvision.write(hfvision.concat(...))."
        )
    return labels


def check_target_parts(fields: tuple[str, ...], name: object, others: tuple[str, ...], others_name: object) -> None:
    """Raise unless two shards have targets alike, as a batch needs."""
    if fields != others:
        first, second = (" and ".join(words) or "no objects" for words in (fields, others))
        raise DataError(f"There are {first} in {name}, but {second} in {others_name}. Keep them in two folders.")


def split_category_ids(source: Metainfo, joint: Metainfo) -> tuple[int | str, ...] | None:
    """Return the source's id for each joint class, or None if the joint metainfo has those already."""
    known = dict(zip(source.classes, source.category_ids, strict=False))
    if known.items() <= dict(zip(joint.classes, joint.category_ids, strict=False)).items():
        return None
    unused = itertools.count(max((value for value in known.values() if isinstance(value, int)), default=0) + 1)
    return tuple(known[name] if name in known else next(unused) for name in joint.classes)


class StoredRows:
    """The keys and ids that a split has already. Only the indexes whose ranges meet those of new shards are read."""

    def __init__(
        self, shards: Sequence[Shard], new_shards: Sequence[NewShard], open_index: Callable[[Shard], Index]
    ) -> None:
        # A suffix such as "#2" sorts before "$".
        keys = _span([(new.summary.key_range[0], new.summary.key_range[1] + "$") for new in new_shards])
        ids = _span([new.summary.id_range for new in new_shards])
        read = [
            summarize(open_index(shard))
            for shard in shards
            if shard.key_range is None or _overlap(shard.key_range, keys) or _overlap(shard.id_range, ids)
        ]
        self.keys = np.concatenate([np.empty(0, np.uint64), *(shard.keys for shard in read)])
        self.ids = np.concatenate([np.empty(0, np.int64), *(shard.ids for shard in read)])
        listed = [shard.id_range[1] for shard in shards if shard.id_range]
        self.highest_id = max([int(self.ids.max(initial=0)), *listed])


def _span(ranges: Sequence[tuple[Any, Any] | None]) -> tuple[Any, Any] | None:
    """Return the smallest range that covers all the given ones, both ends included."""
    ends = [end for known in ranges if known for end in known]
    return (min(ends), max(ends)) if ends else None


def _overlap(first: tuple[Any, Any] | None, second: tuple[Any, Any] | None) -> bool:
    return bool(first and second and first[0] <= second[1] and second[0] <= first[1])


def distinct_keys(
    new_shards: Sequence[NewShard], stored: StoredRows, index_of: Callable[[NewShard], Index]
) -> Iterator[list[str] | None]:
    """Yield new keys for each shard that needs them. A generated key that repeats gets a suffix such as "#2"."""
    hashes = np.concatenate([new.summary.keys for new in new_shards])
    repeats = count_earlier_uses(np.concatenate([stored.keys, hashes]))[len(stored.keys) :]
    taken = {*stored.keys.tolist(), *hashes.tolist()} if repeats.any() else set()
    for new, counts in zip(new_shards, _split_by_shard(repeats, new_shards), strict=True):
        keys = index_of(new).column("key").to_pylist() if counts.any() else []
        for row in counts.nonzero()[0].tolist():
            if not new.has_generated_keys:
                first = next(other for other in new_shards if new.summary.keys[row] in other.summary.keys)
                is_stored = new.summary.keys[row] in stored.keys
                where = f"the stored {new.split} split" if is_stored else f"an earlier row of {first}"
                raise DataError(f"Row {row} of {new} has the key {keys[row]!r}, as {where} has. {_REPEAT_REMEDY}")
            numbered = (f"{keys[row]}#{number}" for number in itertools.count(counts[row] + 1))
            keys[row] = next(key for key in numbered if checksum(key.encode()) not in taken)
            taken.add(checksum(keys[row].encode()))
        yield keys or None


def distinct_ids(new_shards: Sequence[NewShard], stored: StoredRows) -> list[np.ndarray]:
    """Return the image ids of each shard, with new ones from the first that is taken.

    Indexed files number their images apart from each other, so if any two clash, all are renumbered.
    """
    given = [new.summary.ids for new in new_shards]
    are_indexed = new_shards[0].shard.outside is not None
    if (clash := _first_clash(stored.ids, given, are_indexed)) is None:
        return given
    ids = np.concatenate(given)
    start = 0 if are_indexed else clash
    first = max(stored.highest_id, int(ids[:start].max(initial=NO_ID))) + 1
    if not all(new.summary.are_tiles for new in new_shards):  # the ids of tiles are ours anyway
        warn(
            f"Two images of the {new_shards[0].split} split had the image id {ids[clash]}, so the added images are "
            f"numbered from {first}. Score them against coco_ground_truth, not against the source's file."
        )
    ids[start:] = first + np.arange(len(ids) - start)
    return _split_by_shard(ids, new_shards)


def _first_clash(stored: np.ndarray, by_shard: Sequence[np.ndarray], among_shards: bool) -> int | None:
    """Find the first new row whose id is stored already, or with `among_shards` is in an earlier new shard."""
    ids = np.concatenate(by_shard)
    clashes = np.isin(ids, stored)
    if among_shards:
        within_shards = np.concatenate([count_earlier_uses(shard_ids) for shard_ids in by_shard])
        clashes |= count_earlier_uses(ids) > within_shards
    clashes &= ids != NO_ID
    return int(clashes.argmax()) if clashes.any() else None


def _split_by_shard(values: np.ndarray, new_shards: Sequence[NewShard]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([new.shard.rows for new in new_shards])[:-1])


class Amendment(NamedTuple):
    """What changes in a new shard. None stands for no change.

    Attributes:
        name: The stem of the shard's files in the folder.
        labels: The new label of each old one.
        keys, ids: The key and the image id of each row.
        objects: For an index without any object, the type of the other shards' objects.
    """

    new: NewShard
    name: str
    labels: np.ndarray | None
    keys: list[str] | None
    ids: np.ndarray | None
    objects: pa.DataType | None

    @property
    def changes_rows(self) -> bool:
        return any(change is not None for change in (self.labels, self.keys, self.ids, self.objects))


def amend(staging: Staging, container: Format, metainfo: Metainfo, amendment: Amendment) -> NewShard:
    """Store a shard under its final name, with its images unchanged. Of an indexed file, only the index changes."""
    new = amendment.new
    store = staging.store
    if not amendment.changes_rows and (new.shard.outside is None or new.shard.is_own_index):
        return new
    if new.shard.is_own_index:
        raise DataError(f"The bags of {new} have keys that others have too. Write them with distinct keys.")
    data = store.read(new.shard.index.path) or b""
    if amendment.changes_rows:
        data = table_bytes(_amend_table(pa.ipc.open_file(data).read_all(), amendment, task_kind(metainfo).column))
    index = Index(pa.py_buffer(data))
    if new.shard.outside:
        stored = staging.add_index(amendment.name, data)
        tables = new.shard.seek_tables
        tables = tables and staging.add_seek_file(amendment.name, store.read(tables.path) or b"")
        return replace(new, shard=replace(new.shard, index=stored, seek_tables=tables), summary=summarize(index))

    renamed = with_class_names(new.schema.features, new.schema.metainfo.classes, metainfo.classes)
    features = Features.from_dict(renamed)
    if amendment.ids is not None:
        features["image_id"] = Value("int64")
    with store.scratch() as scratch:
        store.download(new.shard.path, DownloadState(scratch / "shard"))
        with (scratch / "shard").open("rb") as file:
            shard, summary = staging.add_shard(amendment.name, container, features, _read_rows(data, index, file))
    schema = Schema(metainfo, features.to_dict(), new.schema.frames)
    shard = replace(shard, arrays=new.shard.arrays, is_warped=new.shard.is_warped)
    return replace(new, shard=shard, schema=schema, summary=summary)


def _read_rows(data: bytes, index: Index, shard: IO[bytes]) -> Iterator[Row]:
    def read_image(reference: dict[str, Any]) -> bytes:
        shard.seek(reference["offset"])
        return shard.read(reference["length"])

    for batch in pa.ipc.open_file(data).read_all().to_batches(_ROWS_AT_ONCE):
        for row in batch.to_pylist():
            yield row | {name: map_images(read_image, row[name]) for name in index.image_columns}


def _amend_table(table: pa.Table, amendment: Amendment, target: str) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if amendment.labels is not None:
        columns[target] = pa.chunked_array(relabel_column(chunk, amendment.labels) for chunk in table[target].chunks)
    if amendment.keys is not None:
        columns["key"] = pa.array(amendment.keys)
    if amendment.ids is not None:
        columns["image_id"] = pa.array(amendment.ids, mask=amendment.ids == NO_ID)
    if (kind := amendment.objects) is not None:
        columns["objects"] = pa.repeat(pa.scalar({field.name: [] for field in kind}, kind), len(table))
    return pa.table(columns)
