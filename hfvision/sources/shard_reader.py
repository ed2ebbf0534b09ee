"""Random access to the rows of one split of a shard folder."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import STALE_SHARD_REMEDY, Encoded
from hfvision.errors import ShardError
from hfvision.shards.cache import SOON
from hfvision.shards.folders import LocalFolder, Parts, RemoteFolder, checked_index
from hfvision.shards.index import Index
from hfvision.shards.manifest import Shard
from hfvision.shards.schema import Row, map_images
from hfvision.shards.split_names import choose_split

# Well above what the lanes of a shuffle have open. A mapped file holds no descriptor, and no private memory.
_OPEN_SHARDS = 2048
_INDEXES_AT_ONCE = 16

RemoteShard = tuple[RemoteFolder, Shard]


class _OpenShard(NamedTuple):
    rows: Index
    parts: Parts
    path: str
    index_is_cut: Callable[[], bool]


class ShardReader:
    """`split` may be None if the folder has only one."""

    def __init__(self, folder: LocalFolder | RemoteFolder, split: str | None) -> None:
        manifest = folder.manifest()
        split = choose_split(split, list(manifest.splits), str(folder))
        self.folder, self.split, self.shards = folder, split, manifest.splits[split].shards
        self.metainfo = manifest.split_metainfo(split)
        self.shard_rows = np.array([shard.rows for shard in self.shards], np.int64)
        self._tiled = manifest.image_codec == "tiled"
        self._opened: dict[int, _OpenShard] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    @property
    def identity(self) -> str:
        """The same wherever the folder lies. An index has the checksums of its images."""
        return hashlib.sha256("".join(shard.index.sha256 for shard in self.shards).encode()).hexdigest()

    def row(self, shard: int, number: int) -> Row:
        """The row, from the index alone: the bytes of its images are not touched yet."""
        index, part, path, _ = self._shard(shard)
        row = index[number]
        name, size = f"Image {row['key']!r} in {path}", (row.get("height", 0), row.get("width", 0))

        def encoded(tiled: bool, place: dict[str, int]) -> Encoded:
            image = part(slice(place["offset"], place["offset"] + place["length"]))
            return Encoded(image, size, place["orientation"], name, place["xxh3"], tiled)

        for column in index.image_columns:
            row[column] = map_images(partial(encoded, self._tiled and column != "frames"), row[column])
        return row

    def column(self, shard: int, name: str) -> pa.Array:
        """For a walk through all the shards, so the indexes that follow are fetched along with this one."""
        if isinstance(self.folder, RemoteFolder) and not self.folder.cache.path(self.shards[shard].index).exists():
            with ThreadPoolExecutor(_INDEXES_AT_ONCE) as pool:
                following = (own.index for own in self.shards[shard : shard + _INDEXES_AT_ONCE])
                list(pool.map(partial(self.folder.fetch, displace=SOON), following))
        return self._shard(shard).rows.column(name)

    def remote_shard(self, shard: int) -> RemoteShard | None:
        return (self.folder, self.shards[shard]) if isinstance(self.folder, RemoteFolder) else None

    def _shard(self, number: int) -> _OpenShard:
        opened = self._opened.get(number)
        return self._open(number) if opened is None or opened.index_is_cut() else opened

    def _open(self, number: int) -> _OpenShard:
        shard, folder = self.shards[number], self.folder
        parts, index = folder.parts(shard), folder.map(shard.index)
        if hashlib.sha256(index).hexdigest() != shard.index.sha256:
            if isinstance(folder, LocalFolder):
                raise ShardError(f"{folder}/{shard.index.path} does not match its checksum. {STALE_SHARD_REMEDY}")
            folder.discard(shard.index)
            index = folder.map(shard.index)
        if isinstance(folder, RemoteFolder):
            # The map of an index that has left the cache would keep its disk space taken.
            oldest = list(self._opened)[:_INDEXES_AT_ONCE]
            self._close([known for known in oldest if not folder.cache.path(self.shards[known].index).exists()])
        if len(self._opened) >= _OPEN_SHARDS:
            self._close(list(self._opened)[:1])
        rows = checked_index(index, shard, folder)
        opened = self._opened[number] = _OpenShard(rows, parts, f"{folder}/{shard.path}", folder.watch(shard.index))
        return opened

    def _close(self, numbers: list[int]) -> None:
        for number in numbers:
            self._opened.pop(number, None)
