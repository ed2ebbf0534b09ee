"""Changes the labels, keys or ids of a staged shard. Images are copied as they are."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Features, Value
from msgspec.structs import replace

from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo
from hfvision.shards.index import Index, table_bytes
from hfvision.shards.manifest import Format
from hfvision.shards.schema import Row, map_images, with_class_names
from hfvision.shards.summary import NO_ID, summarize
from hfvision.storage.clients import Transfer
from hfvision.targets.object_facts import relabel_column
from hfvision.targets.table import task_kind
from hfvision.writing.tasks import Part, Schema, Staging

_ROWS_AT_ONCE = 1000


class Amendment(NamedTuple):
    """What changes in a part. None stands for no change.

    Attributes:
        name: The stem of the part's files in the folder.
        labels: The new label of each old one.
        keys, ids: The key and the image id of each row.
        objects: For an index without any object, the type of the other shards' objects.
    """

    part: Part
    name: str
    labels: np.ndarray | None
    keys: list[str] | None
    ids: np.ndarray | None
    objects: pa.DataType | None

    @property
    def changes_rows(self) -> bool:
        return any(change is not None for change in (self.labels, self.keys, self.ids, self.objects))


def amend(staging: Staging, container: Format, metainfo: Metainfo, amendment: Amendment) -> Part:
    """Store a part under its final name. Of a shard outside the folder, only the index changes."""
    part, store = amendment.part, staging.store
    if not amendment.changes_rows and (part.shard.outside is None or part.shard.is_own_index):
        return part
    if part.shard.is_own_index:
        raise DataError(f"The bags of {part} have keys that others have too. Write them with distinct keys.")
    data = store.read(part.shard.index.path) or b""
    if amendment.changes_rows:
        data = table_bytes(_amended_table(pa.ipc.open_file(data).read_all(), amendment, task_kind(metainfo).column))
    index = Index(pa.py_buffer(data))
    if part.shard.outside:
        stored, tables = staging.add_index(amendment.name, data), part.shard.seek_tables
        tables = tables and staging.add_seek_file(amendment.name, store.read(tables.path) or b"")
        return replace(part, shard=replace(part.shard, index=stored, seek_tables=tables), summary=summarize(index))

    features = Features.from_dict(
        with_class_names(part.schema.features, part.schema.metainfo.classes, metainfo.classes)
    )
    if amendment.ids is not None:
        features["image_id"] = Value("int64")
    with store.scratch() as scratch:
        store.download(part.shard.path, Transfer(scratch / "shard"))
        with (scratch / "shard").open("rb") as file:
            shard, summary = staging.add_shard(amendment.name, container, features, _rows(data, index, file))
    schema = Schema(metainfo, features.to_dict(), part.schema.frames)
    return replace(part, shard=replace(shard, arrays=part.shard.arrays), schema=schema, summary=summary)


def _rows(data: bytes, index: Index, shard: IO[bytes]) -> Iterator[Row]:
    def read_image(reference: dict[str, Any]) -> bytes:
        shard.seek(reference["offset"])
        return shard.read(reference["length"])

    for batch in pa.ipc.open_file(data).read_all().to_batches(_ROWS_AT_ONCE):
        for row in batch.to_pylist():
            yield row | {name: map_images(read_image, row[name]) for name in index.image_columns}


def _amended_table(table: pa.Table, amendment: Amendment, target: str) -> pa.Table:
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
