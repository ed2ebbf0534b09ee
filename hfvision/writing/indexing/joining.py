"""Makes the indexes of parts fit together, and stores them."""

import hashlib
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from hfvision.errors import warn
from hfvision.items.metainfo import Metainfo
from hfvision.shards.index import Index, table_bytes
from hfvision.shards.manifest import Manifest, Shard, Split, StoredFile
from hfvision.shards.shard_writer import shard_paths
from hfvision.storage.store import Store
from hfvision.writing import adding, identities
from hfvision.writing.destinations import Destination
from hfvision.writing.indexing.numbering import renumbered_index
from hfvision.writing.indexing.parts import Part


def stored_splits(
    parts: Sequence[Part], metainfo: Metainfo, store: Store, destination: Destination, extended: Manifest | None
) -> dict[str, Split]:
    """The new shards of each split. `extended` is the manifest that they are appended to."""
    model = _model(parts, destination, extended)
    splits = {}
    for name in dict.fromkeys(part.split for part in parts):
        own = [part for part in parts if part.split == name]
        next_id = _first_new_id(name, own, identities.stored_indexes(destination, extended, name))
        shards, names = list[Shard](), adding.shard_names(name, extended)
        for part in own:
            data = _like(renumbered_index(part, part.read_index(), metainfo), part.name, *model)
            if next_id is not None:
                data, next_id = _with_ids_from(data, next_id), next_id + part.shard.rows
            if part.shard.is_own_index:  # bags, which have no images
                shards.append(part.shard)
                continue
            store.write(path := shard_paths(next(names), part.container)[1], data)
            stored = StoredFile(path, len(data), hashlib.sha256(data).hexdigest())
            shards.append(msgspec.structs.replace(part.shard, index=stored))
        splits[name] = Split(tuple(shards), adding.own_ids(metainfo, own[0].metainfo))
    return adding.ordered_splits(splits, metainfo)


def _indexes(parts: Sequence[Part]) -> Iterator[tuple[str, Index]]:
    return ((part.name, Index(pa.py_buffer(part.read_index()))) for part in parts)


def _lacks_objects(index: Index) -> bool:
    return "objects" in index.schema.names and not len(index.column("objects").field("bbox").flatten())


def _model(parts: Sequence[Part], destination: Destination, extended: Manifest | None) -> tuple[str, pa.Schema]:
    """The name and the schema of the shard that the others must be like. One without objects shows nothing."""
    if extended and (data := destination.read(extended.shards()[0].index)):
        return str(destination), Index(pa.py_buffer(data)).schema
    telling = (pair for pair in _indexes(parts) if not _lacks_objects(pair[1]))
    name, index = next(telling, None) or next(_indexes(parts))
    return name, index.schema


def _like(data: bytes, name: str, model_name: str, model: pa.Schema) -> bytes:
    """An index without any object gets the fields of the model's objects, such as those of masks."""
    index = Index(pa.py_buffer(data))
    if "objects" in model.names and _lacks_objects(index):
        kind = model.field("objects").type
        empty = pa.repeat(pa.scalar({field.name: [] for field in kind}, kind), len(index))
        return _with_column(data, "objects", empty)
    adding.check_same_parts(adding.stored_parts(model), model_name, adding.stored_parts(index.schema), name)
    return data


def _first_new_id(split: str, parts: Sequence[Part], stored: Iterator[tuple[str, Index]]) -> int | None:
    """The id from which images are renumbered, or None if they keep theirs. Warns of repeated ids and keys."""
    earlier = [(name, identities.image_ids(index), identities.key_hashes(index)) for name, index in stored]
    added = [(name, identities.image_ids(index), identities.key_hashes(index)) for name, index in _indexes(parts)]
    names, ids, keys = zip(*earlier, *added, strict=True)
    if (repeat := identities.first_repeat(list(keys))) is not None:
        first, second = [number for number, own in enumerate(keys) if np.uint64(repeat) in own][:2]
        rows = [int(np.argmax(keys[number] == np.uint64(repeat))) for number in (first, second)]
        warn(
            f"Row {rows[0]} of {names[first]} and row {rows[1]} of {names[second]} have the same key. hold_out, "
            "with_targets and skip_keys take the samples that share a key as one."
        )
    earlier_ids = np.concatenate([np.empty(0, np.int64), *ids[: len(earlier)]])
    if (taken := identities.first_repeat([earlier_ids, *ids[len(earlier) :]])) is None:
        return None
    first_id = int(earlier_ids.max(initial=0)) + 1
    if not all("window" in index.schema.names for _, index in _indexes(parts)):  # the ids of tiles are ours anyway
        identities.warn_of_new_ids(split, taken, first_id)
    return first_id


def _with_ids_from(data: bytes, first: int) -> bytes:
    return _with_column(data, "image_id", pa.array(first + np.arange(len(Index(pa.py_buffer(data))))))


def _with_column(data: bytes, name: str, values: pa.Array) -> bytes:
    table = pa.ipc.open_file(data).read_all()
    if name not in table.column_names:
        return table_bytes(table.append_column(name, values))
    return table_bytes(table.set_column(table.column_names.index(name), name, values))
