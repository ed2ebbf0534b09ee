"""What the manifest beside a tar says of it."""

from functools import cached_property, lru_cache
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

from hfvision.errors import DataError
from hfvision.items.metainfo import Metainfo
from hfvision.shards.index import Index
from hfvision.shards.manifest import MANIFEST_NAME, Shard, parse_manifest

_SHARDS_KEPT = 1024


class TarShard:
    def __init__(self, folder: str, shard: Shard, metainfo: Metainfo) -> None:
        self._folder, self._shard, self.metainfo = folder, shard, metainfo

    @cached_property
    def orientations(self) -> np.ndarray:
        """(rows,) uint8: the EXIF orientation of each image."""
        with fsspec.open(self._folder + self._shard.index.path) as file:
            return Index(pa.py_buffer(file.read())).column("image").field("orientation").to_numpy().copy()


class TarShards:
    """Serves one pass, so that the next sees a folder that was built again."""

    def __init__(self) -> None:
        self._listed = lru_cache(_SHARDS_KEPT)(_listed_shards)
        self.find = lru_cache(_SHARDS_KEPT)(self._find)

    def _find(self, url: str, local_path: str | None) -> TarShard | None:
        """None if no manifest lists it. `local_path` is the file that webdataset really reads, if there is one."""
        name = url.rpartition("/")[2]
        folder = url.removesuffix(name)
        if url.startswith("pipe:") or name not in (listed := self._listed(folder)):
            return None
        shard, metainfo = listed[name]
        files, path = fsspec.url_to_fs(url)
        size = Path(local_path).stat().st_size if local_path else files.size(path)
        # Python's tarfile ends quietly at a cut between two members, or inside a header.
        if size not in (None, shard.bytes):
            raise DataError(
                f"{local_path or url} has {size} bytes, but was written with {shard.bytes}. Copy or build it again."
            )
        return TarShard(folder, shard, metainfo)


def _listed_shards(folder: str) -> dict[str, tuple[Shard, Metainfo]]:
    try:
        files, path = fsspec.url_to_fs(folder + MANIFEST_NAME)
    except (ValueError, ImportError):  # a scheme that only webdataset opens
        return {}
    if not files.exists(path):
        return {}
    manifest = parse_manifest(files.cat_file(path), folder + MANIFEST_NAME)
    listed: dict[str, tuple[Shard, Metainfo]] = {}
    for name, split in manifest.splits.items():
        metainfo = manifest.split_metainfo(name)
        listed |= {shard.path: (shard, metainfo) for shard in split.shards}
    return listed
