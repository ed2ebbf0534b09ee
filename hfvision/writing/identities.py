"""Keeps the images of a split apart when rows from several sources meet in it."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import xxhash

from hfvision.errors import warn
from hfvision.shards.index import Index
from hfvision.shards.manifest import Manifest
from hfvision.shards.schema import Row
from hfvision.writing.destinations import Destination


def stored_indexes(destination: Destination, manifest: Manifest | None, split: str) -> Iterator[tuple[str, Index]]:
    """The name and the index of each shard that a split has already."""
    for shard in manifest.splits[split].shards if manifest and split in manifest.splits else ():
        if data := destination.read(shard.index):
            yield shard.path, Index(pa.py_buffer(data))


def image_ids(index: Index) -> np.ndarray:
    """(N,) int64: the distinct ids under which images with objects are scored. Text ids are not among them."""
    if {"image_id", "objects"} <= set(index.schema.names) and pa.types.is_integer(index.schema.field("image_id").type):
        return index.column("image_id").drop_null().unique().to_numpy().astype(np.int64)
    return np.empty(0, np.int64)


def key_hashes(index: Index) -> np.ndarray:
    """(rows,) uint64."""
    return np.fromiter(
        map(xxhash.xxh3_64_intdigest, index.column("key").cast(pa.binary()).to_pylist()), np.uint64, len(index)
    )


def first_repeat(values: list[np.ndarray]) -> int | None:
    """A value that is in two of the arrays."""
    joined = np.sort(np.concatenate([np.unique(own) for own in values]))
    repeats = joined[1:][joined[1:] == joined[:-1]]
    return int(repeats[0]) if len(repeats) else None


def warn_of_new_ids(split: str, taken: int, first: int) -> None:
    warn(
        f"Two images of the {split} split had the image id {taken}, so the added images are numbered from {first}. "
        "Score them against coco_ground_truth, not against the source's file."
    )


class AppendedIds:
    """Rows keep their ids until one is taken. From there on they get the numbers that follow the highest."""

    def __init__(self, split: str, stored: Iterable[Index]) -> None:
        self._split = split
        self._taken = np.sort(np.concatenate([np.empty(0, np.int64), *map(image_ids, stored)]))
        self._highest, self._renumbers = int(self._taken.max(initial=0)), False

    def make_distinct(self, row: Row) -> None:
        if not len(self._taken) or not isinstance(own := row.get("image_id"), int | np.integer):
            return
        if not self._renumbers and self._taken.take(self._taken.searchsorted(own), mode="clip") == own:
            self._renumbers = True
            if "window" not in row:  # the ids of tiles are ours anyway
                warn_of_new_ids(self._split, int(own), self._highest + 1)
        row["image_id"] = self._highest + 1 if self._renumbers else own
        self._highest = max(self._highest, row["image_id"])
