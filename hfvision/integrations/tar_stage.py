"""`webdataset_stage`: tiles and transforms inside a WebDataset pipeline."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import Features, Image, Value

from hfvision.codecs.encoded import checksum
from hfvision.codecs.headers import turn_upright
from hfvision.errors import DataError
from hfvision.hashing import key_of
from hfvision.integrations.host_pipeline import HostPipeline, TileSize, worker_info
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.pipeline.functions import TransformLike
from hfvision.shards.index import Index
from hfvision.shards.manifest import MANIFEST_NAME, Shard, parse_manifest
from hfvision.sources.hf_datasets.foreign import ForeignRows
from hfvision.sources.hf_datasets.images import decoded_values
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.own import OwnRows
from hfvision.targets.table import to_item
from hfvision.tiling.rules import TileRules, Tiling

_SHARDS_KEPT = 1024
_IMAGE_MEMBERS = ("jpg", "jpeg", "png", "webp", "ppm", "bmp", "tif", "tiff")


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


def webdataset_stage(
    pipeline: TransformLike | None = None,
    *,
    tile: TileSize = None,
    overlap: float | Sequence[float] = 0.2,
    min_area_ratio: float = 0.1,
    keep_empty: float = 1.0,
    include_whole: bool = False,
    pad: bool = False,
    seed: int = 0,
    metainfo: Metainfo | None = None,
) -> Callable[[Iterable[Any]], Iterator[Item[Any]]]:
    """A stage for `WebDataset.compose` that turns samples, raw or decoded, into tiled and transformed items.

    It reads hfvision's tars, and others' with an image and `cls`. Each pass draws afresh.

    Args:
        metainfo: For hfvision's tars where no manifest is beside them. For others' it gives the class names.
            The other arguments are those of `map_dataset`.
    """
    if not isinstance(metainfo, Metainfo | None):
        raise TypeError(f"metainfo is an hfvision.Metainfo, such as a stream's, not a {type(metainfo).__name__}.")
    tiles = TileRules(Tiling.checked(tile, overlap), min_area_ratio, keep_empty, include_whole, pad, seed)
    run = HostPipeline.checked(pipeline, tiles, is_tiled=tile is not None)
    return _SamplesToItems(run, metainfo)


class _SamplesToItems:
    def __init__(self, run: HostPipeline, metainfo: Metainfo | None) -> None:
        self._run, self._metainfo, self._passes = run, metainfo, 0
        classes = metainfo.classes if metainfo and metainfo.classes else None
        self._plain = ForeignRows(Features(image=Image(), label=Value("int64")), Layout(classes=classes))

    def __call__(self, samples: Iterable[Any]) -> Iterator[Item[Any]]:
        # A worker that persists counts its passes. One that does not starts from 0 again, but with a new seed.
        worker, shards = worker_info(), TarShards()
        self._passes += 1
        this_pass = self._passes, worker.seed if worker else 0
        for number, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise TypeError(
                    f"webdataset_stage takes samples as dicts, not as {type(sample).__name__}. "
                    "Put it before to_tuple and batched."
                )
            item = self._item(sample, shards)
            # The key and the shard tell ranks apart, which may have the same seeds.
            name = f"{str(sample.get('__url__')).rpartition('/')[2]} {item.key}"
            yield from self._run.items(item, key_of(*this_pass, number, checksum(name.encode())), epoch=None)

    def _item(self, sample: Mapping[str, Any], shards: TarShards) -> Item[Any]:
        url = sample.get("__url__")
        shard = None if url is None else shards.find(str(url), sample.get("__local_path__"))
        where = f"sample {sample.get('__key__')!r} of {url}"
        if shard is None and ("cls" in sample or "json" not in sample):
            return to_item(self._plain.row(_plain_values(sample, where), where), self._plain.metainfo)
        if (metainfo := shard.metainfo if shard else self._metainfo) is None:
            raise DataError(
                f"No {MANIFEST_NAME} beside {url} lists it. For a tar that hfvision built, put the manifest there or "
                "give metainfo=. Any other tar needs an image and a cls member."
            )
        if self._metainfo not in (None, metainfo):
            raise DataError(f"The manifest of {url} has other metainfo than was given. Leave metainfo= out.")
        if missing := {"jpg", "json"} - sample.keys():
            raise DataError(f"The {where} has no {min(missing)} member. Keep all members, under their names.")
        self._run.metainfo(metainfo)  # refuses a task that has no tiles
        return to_item(OwnRows(metainfo, None).row(_upright(sample, shard, where), where), metainfo)


def _upright(sample: Mapping[str, Any], shard: TarShard | None, where: str) -> Mapping[str, Any]:
    """webdataset decodes to arrays with no regard to EXIF, but the annotations belong to the upright picture."""
    if shard is None or isinstance(sample["jpg"], bytes | PIL.Image.Image):
        return sample
    orientation = shard.orientations[int(sample["__key__"].rpartition("-")[2])]
    return {**sample, "jpg": turn_upright(decoded_values(sample["jpg"], f"The image in {where}"), orientation)}


def _plain_values(sample: Mapping[str, Any], where: str) -> dict[str, Any]:
    images = [name for name in _IMAGE_MEMBERS if name in sample]
    if len(images) != 1 or "cls" not in sample:
        members = ", ".join(name for name in sample if not name.startswith("__"))
        raise DataError(f"The {where} has the members {members}. It needs one image and cls: rename or drop others.")
    try:
        return {"key": sample.get("__key__"), "image": sample[images[0]], "label": int(sample["cls"])}
    except (TypeError, ValueError):
        raise DataError(f"The {where} has the cls {sample['cls']!r}, which is no whole number. Correct it.") from None
