"""A summary of a shard's index: enough to join the shard to others without reading its rows."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hfvision.shards.index import Index

NO_ID = np.iinfo(np.int64).min
_TARGET_PARTS = {"bbox": "objects", "rle": "masks", "keypoints": "keypoints"}


class Summary(msgspec.Struct, frozen=True):
    """Takes 16 bytes a row. The ranges are as in `Shard`.

    Attributes:
        target_parts: In words, what the targets have beyond the least that their task needs.
        has_no_object: There is a column of objects, and it is empty in every row.
    """

    key_bytes: bytes
    id_bytes: bytes
    key_range: tuple[str, str]
    id_range: tuple[int, int] | None
    are_tiles: bool
    target_parts: tuple[str, ...]
    has_no_object: bool

    @property
    def keys(self) -> np.ndarray:
        """(rows,) uint64 hashes."""
        return np.frombuffer(self.key_bytes, np.uint64)

    @property
    def ids(self) -> np.ndarray:
        """(rows,) int64: the id under which each image with objects is scored. NO_ID for text and for none."""
        return np.frombuffer(self.id_bytes, np.int64)


def summarize(index: Index) -> Summary:
    keys, names = index.column("key"), index.schema.names
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, keys.cast(pa.binary()).to_pylist()), np.uint64, len(index))
    ids = np.full(len(index), NO_ID)
    if {"image_id", "objects"} <= set(names) and pa.types.is_integer(index.schema.field("image_id").type):
        ids = index.column("image_id").cast(pa.int64()).fill_null(NO_ID).to_numpy()
    return Summary(
        hashes.tobytes(),
        ids.tobytes(),
        (pc.min(keys).as_py(), pc.max(keys).as_py()),
        (int(ids[ids != NO_ID].min()), int(ids.max())) if ids.max() != NO_ID else None,
        "window" in names,
        target_parts(index.schema),
        "objects" in names and not len(index.column("objects").field("bbox").flatten()),
    )


def target_parts(schema: pa.Schema) -> tuple[str, ...]:
    fields = {field.name for field in schema.field("objects").type} if "objects" in schema.names else set()
    return tuple(word for name, word in _TARGET_PARTS.items() if name in fields)
