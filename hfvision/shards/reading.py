"""Random access to the rows of one split of a shard folder."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from hfvision.errors import DataError, choices
from hfvision.items.encoded import STALE_SHARD_REMEDY, Encoded
from hfvision.shards.index import Index
from hfvision.shards.manifest import MANIFEST_NAME, Shard, StoredFile, read_manifest
from hfvision.shards.schema import Row, map_images
from hfvision.shards.staging import current_path

# Well above what the lanes of a shuffle have open. A mapped file holds no descriptor, and no private memory.
_OPEN_SHARDS = 256


class ShardReader:
    """`split` may be None if the folder has only one."""

    def __init__(self, folder: Path, split: str | None) -> None:
        self._folder = folder.absolute()
        manifest_path = current_path(self._folder, MANIFEST_NAME)
        if not manifest_path.is_file():
            problem = f"has no {MANIFEST_NAME}, so it holds no finished build" if folder.exists() else "does not exist"
            raise DataError(
                f"{folder} {problem}. Make shards with `hfvision build NAME --data-dir DIR --out {folder}`."
            )
        manifest = read_manifest(manifest_path)
        split = choose_split(split, list(manifest.splits), str(folder))
        self._shards = manifest.splits[split].shards
        self.metainfo = manifest.split_metainfo(split)
        self.shard_rows = np.array([shard.rows for shard in self._shards], np.int64)
        self._open = lru_cache(_OPEN_SHARDS)(self._open_shard)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_open"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._open = lru_cache(_OPEN_SHARDS)(self._open_shard)

    def row(self, shard: int, number: int) -> Row:
        """The row, from the index alone: the bytes of its images are not touched yet."""
        index, data, path = self._open(shard)
        row = index[number]
        name = f"Image {row['key']!r} in {path}"

        def encoded(place: dict[str, int]) -> Encoded:
            image = data[place["offset"] : place["offset"] + place["length"]]
            return Encoded(image, (row["height"], row["width"]), place["orientation"], name, place["xxh3"])

        for column in index.image_columns:
            row[column] = map_images(encoded, row[column])
        return row

    def column(self, shard: int, name: str) -> pa.Array:
        return self._open(shard)[0].columns[name]

    def _open_shard(self, number: int) -> tuple[Index, np.ndarray, Path]:
        shard: Shard = self._shards[number]
        data, index = self._map(shard), self._map(shard.index)
        if hashlib.sha256(index).hexdigest() != shard.index.sha256:
            raise DataError(f"{self._folder / shard.index.path} does not match its checksum. {STALE_SHARD_REMEDY}")
        return Index(index), np.frombuffer(data, np.uint8), self._folder / shard.path

    def _map(self, file: StoredFile) -> pa.Buffer:
        path = current_path(self._folder, file.path)
        if not path.is_file():
            raise DataError(f"{path} is missing. {STALE_SHARD_REMEDY}")
        with pa.memory_map(str(path)) as mapped:
            if mapped.size() != file.bytes:
                raise DataError(
                    f"{path} has {mapped.size()} bytes, but was written with {file.bytes}. {STALE_SHARD_REMEDY}"
                )
            return mapped.read_buffer()


def choose_split(split: str | None, splits: list[str], where: str) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        raise DataError(f"{where} has the splits {', '.join(splits)}. Choose one with split=.")
    if str(split) not in splits:
        raise DataError(f"{where} has no split {str(split)!r}. {choices(str(split), splits)}")
    return str(split)
