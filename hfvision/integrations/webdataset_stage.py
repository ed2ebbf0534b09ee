"""`webdataset_stage`: tiles and transforms inside a WebDataset pipeline."""

import os
import re
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import Features

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.headers import Header, read_orientation, turn_upright
from hfvision.codecs.jpeg.libjpeg import ends_early
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.seek_tables import make_seek_table
from hfvision.data.file_raster import FileRaster
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import ArrayRaster, Raster
from hfvision.errors import DataError, ShardError, warn
from hfvision.integrations.sample_pipeline import HostPipeline, RecentItems, TileSize, worker_info
from hfvision.integrations.webdataset_sample import as_sample
from hfvision.shards.folders import open_folder
from hfvision.shards.index import Index
from hfvision.shards.manifest import MANIFEST_NAME, Shard, StoredFile, parse_manifest
from hfvision.shards.seek_file import SeekFile
from hfvision.storage.store import Store
from hfvision.streams.sources.columns import ColumnOptions
from hfvision.streams.sources.dataset_rows import ForeignRows, HfvisionRows, TarSamples, sample_features
from hfvision.streams.sources.image_values import decoded_values
from hfvision.targets.base import map_item_rasters
from hfvision.tiling.rules import TileRules, Tiling
from hfvision.transforms.containers import TransformLike
from hfvision.transforms.history import stored_item
from hfvision.utils import key_of

_SHARDS_KEPT = 1024
_SEEK_FILES_KEPT = 64  # each is an open file
_MOST_SKIPS_AT_START = 1000  # or a resampled pipeline with a wrong option would never give a sample, nor end
_TAR_MAGIC = slice(257, 262)
_OUR_JSON = re.compile(rb'\{"key":"(?:[^"\\]|\\.)*","height":\d+,"width":')
_SAMPLES_SEEN = 16  # to find the roles of the members
_SHAPES_KEPT = 1024

Handler = Callable[[Exception], bool | None]


class TarShard:
    """A tar that a manifest lists."""

    def __init__(self, folder: str, store: Store, shard: Shard, metainfo: Metainfo) -> None:
        self.folder = folder
        self.store = store
        self.shard = shard
        self.metainfo = metainfo

    @cached_property
    def orientations(self) -> np.ndarray:
        """The EXIF orientation of each image, as (rows,) uint8."""
        if (data := self.store.read(self.shard.index.path)) is None:
            raise DataError(f"{self.store}/{self.shard.index.path} is missing. Copy or build the folder again.")
        return Index(pa.py_buffer(data)).column("image").field("orientation").to_numpy().copy()


class TarShards:
    """A cache of the tars' manifest entries. Each pass makes a new one, so that it notices a rebuilt folder.

    `cuts` gets an error for each tar that is found to be cut off. The samples before the cut can still be read.
    """

    def __init__(self) -> None:
        self.cuts: list[DataError] = []
        self._seek_file = lru_cache(_SEEK_FILES_KEPT)(_open_seek_file)
        self._shards_in = lru_cache(_SHARDS_KEPT)(_read_manifest)
        self.find = lru_cache(_SHARDS_KEPT)(self._find)

    def _find(self, url: str, local_path: str | None) -> TarShard | None:
        """Return a tar's entry, or None if no manifest lists it. `local_path` is the copy that webdataset reads."""
        name = url.rpartition("/")[2]
        folder = url.removesuffix(name)
        if url.startswith("pipe:") or name not in (listed := self._shards_in(folder)):
            if _lacks_end(path := Path(local_path or re.sub("^file:(//)?", "", url))):
                fault = f"{path} lacks the end of a tar, so it is cut off and samples are missing. Copy it again."
                self.cuts.append(DataError(fault))
            return None
        found = listed[name]
        shard = found.shard
        size = Path(local_path).stat().st_size if local_path else found.store.size(name)
        # Python's tarfile ends quietly at a cut between two members, or inside a header.
        if size not in (None, shard.bytes):
            fault = f"{local_path or url} has {size} bytes, but was written with {shard.bytes}. Copy or build it again."
            self.cuts.append(DataError(fault))
        # A new one, so that its orientations are not kept for ever.
        return TarShard(found.folder, found.store, shard, found.metainfo)

    def seekable(self, shard: TarShard, data: Any, name: str) -> Encoded | None:
        """Return an image's file with its seek table, or None if the shard has none for these very bytes."""
        if shard.shard.seek_tables is None or not isinstance(data, bytes):
            return None
        if (table := self._seek_file(shard.folder, shard.shard.seek_tables).find(checksum(data))) is None:
            return None
        from hfvision.codecs.jpeg.regions import image_size  # loads Numba

        height, width = image_size(table)
        header = Header((height, width), read_orientation(data, name))
        array = np.frombuffer(data, np.uint8)
        return Encoded(array, header.upright_size, header.orientation, name, tiled=False, _seek_table=table)


def _open_seek_file(folder: str, file: StoredFile) -> SeekFile:
    return SeekFile(open_folder(folder), file)


def _lacks_end(path: Path) -> bool:
    """Tell whether it is a plain tar on this machine that lacks its closing zeros."""
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it takes a command or URL of any length
        return False
    with path.open("rb") as file:
        if file.read(tarfile.BLOCKSIZE)[_TAR_MAGIC] != b"ustar":  # compressed, so its decoder finds a cut
            return False
        file.seek(max(path.stat().st_size - tarfile.BLOCKSIZE, 0))
        return any(file.read())


def _read_manifest(folder: str) -> dict[str, TarShard]:
    folder = re.sub("^file:(?!//)", "", folder)  # as webdataset takes it
    try:
        store = Store.at(folder)
    except ValueError:  # a scheme that only webdataset opens
        return {}
    data = None
    with suppress(PermissionError):  # buckets refuse what they do not have
        data = store.read(MANIFEST_NAME)
    if data is None:
        return {}
    manifest = parse_manifest(data, f"{store}/{MANIFEST_NAME}")
    listed: dict[str, TarShard] = {}
    for name, split in manifest.splits.items():
        metainfo = manifest.split_metainfo(name)
        listed |= {shard.path: TarShard(folder, store, shard, metainfo) for shard in split.shards if not shard.outside}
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
    box_format: str | None = None,
    normalized_boxes: bool = False,
    reduce_zero_label: bool = False,
    columns: Mapping[str, str | None] | None = None,
    classes: Sequence[str] | None = None,
    handler: Handler | None = None,
) -> Callable[[Iterable[Any]], Iterator[Item[Any]]]:
    """Make a stage for `WebDataset.compose` that turns samples into tiled and transformed items.

    It reads hfvision's tars, and any others as `hfvision.index` does. Shuffle the samples before the stage. They may be
    raw or decoded, but raw is faster, since an image is then decoded only as far as needed.

    Each item is also a dict, for `to_tuple`, `map_dict` and `batched`. Its members are named as a mapped row's columns,
    such as "image" and "label", and "jpg" and "cls" stand for those two. Until it is batched, it also answers to
    "png", "txt", "mask.png", "target" and the name of any extra. It unpacks as `image, target`, so take its names from
    `keys()`. Once `map_dict` has changed a member, it is only a dict.

    Each pass draws afresh. The stage does not know the epoch, so a function's `epoch` parameter needs a default.
    Transforms that mix images choose among the worker's last 64 samples.

    The `hfvision.json` beside hfvision's own tars gives their metainfo and sizes. Without it, a truncated tar is
    found only if it is a local or cached file. An array that webdataset decoded has no EXIF, so only that manifest can
    turn it upright.

    Args:
        pipeline: A transform, or a function from item to item.
        tile: The side of a tile, (height, width) or "auto". None keeps the images whole.
        overlap: The share of a tile that its neighbour covers. This and the next four are as for `Stream.tile`.
        min_area_ratio: An object stays in a tile that holds this share of its box's area.
        keep_empty: The chance that a tile without objects stays.
        include_whole: Add each image that has several tiles as one more sample.
        pad: Pad an image that is smaller than a tile.
        seed: Seeds the transforms and `keep_empty`.
        metainfo: For hfvision's tars that have no `hfvision.json` beside them. For other tars it gives the class names.
        box_format: "xywh", "xyxy" or "cxcywh". It is needed for the boxes of tars that hfvision did not write.
        normalized_boxes: Whether those boxes run from 0 to 1.
        reduce_zero_label: Whether 0 in the source's masks means no class, so that the other values drop by 1.
        columns: Which member, or field of the `json` member, holds what, as for `map_dataset`.
        classes: The name of each label, from 0.
        handler: Gets the error of each bad sample, as `webdataset.warn_and_continue` does. If it returns true, the
            sample is skipped, and otherwise the pass ends. Images and masks are then checked in the stage, so that
            none fails later. Warnings tell how many samples were skipped. None raises the error.
    """
    if not isinstance(metainfo, Metainfo | None):
        raise TypeError(f"metainfo is an hfvision.Metainfo, such as a stream's, not a {type(metainfo).__name__}.")
    if handler is not None and not callable(handler):
        raise TypeError(f"handler is a function, such as webdataset.warn_and_continue, not {handler!r}.")
    tiles = TileRules(Tiling.from_arguments(tile, overlap), min_area_ratio, keep_empty, include_whole, pad, seed)
    run = HostPipeline.from_options(pipeline, tiles, is_tiled=tile is not None)
    names = metainfo.classes if classes is None and metainfo and metainfo.classes else classes
    stated = ColumnOptions(box_format, normalized_boxes, columns, classes, reduce_zero_label=reduce_zero_label)
    return _SamplesToItems(run, metainfo, replace(stated, classes=names), stated.fits_our_rows, handler)


class _SamplesToItems:
    """The stage itself. Without `detects_ours`, even hfvision's tars are read by the columns that the user named."""

    def __init__(
        self,
        run: HostPipeline,
        metainfo: Metainfo | None,
        layout: ColumnOptions,
        detects_ours: bool,
        handler: Handler | None,
    ) -> None:
        self._handler = handler
        self._run = run
        self._metainfo = metainfo
        self._detects_ours = detects_ours
        self._passes = 0
        self._samples = TarSamples(layout)
        self._rows: ForeignRows | None = None
        self._first_rows: list[dict[str, Any]] = []
        self._features = Features()
        self._shapes: set[Any] = set()

    def __call__(self, samples: Iterable[Any]) -> Iterator[Item[Any]]:
        skips = _ErrorHandling(self._handler)
        try:
            yield from self._one_pass(_Lookahead(samples), skips)
        finally:  # `with_epoch` closes a pass before its end
            skips.tell()

    def _one_pass(self, following: "_Lookahead", skips: "_ErrorHandling") -> Iterator[Item[Any]]:
        # A worker that persists counts its passes. One that does not starts from 0 again, but with a new seed.
        worker = worker_info()
        shards = TarShards()
        recent = RecentItems()
        self._passes += 1
        this_pass = self._passes, worker.seed if worker else 0
        checked = None
        for number, sample in enumerate(following):
            if not isinstance(sample, Mapping):
                raise TypeError(
                    f"webdataset_stage takes samples as dicts, not as {type(sample).__name__}. "
                    "Put it before to_tuple and batched."
                )
            url = sample.get("__url__")
            shard = None if url is None else shards.find(str(url), sample.get("__local_path__"))
            if shards.cuts and not skips.goes_on_after_cut(shards.cuts.pop()):
                return
            is_ours = self._detects_ours and (shard is not None or _looks_like_ours(sample))
            try:
                item = self._read_ours(sample, shard, shards) if is_ours else self._read_foreign(sample, following)
                if (metainfo := item.metainfo or Metainfo()) is not checked:
                    with _setting_up():
                        self._run.metainfo(metainfo)  # refuses a task that has no tiles
                    checked = metainfo
                item = item if self._handler is None else map_item_rasters(item, _sound_raster)
                # The key and the shard tell ranks apart, which may have the same seeds.
                name = f"{str(url).rpartition('/')[2]} {item.key}"
                seed = key_of(*this_pass, number, checksum(name.encode()))
                for result in self._run.items(item, seed, epoch=None, recent=recent):
                    yield as_sample(result, url)
            except Exception as error:
                if not skips.goes_on(error, number, _name_sample(sample)):
                    return

    def _read_ours(self, sample: Mapping[str, Any], shard: TarShard | None, shards: TarShards) -> Item[Any]:
        url = sample.get("__url__")
        where = _name_sample(sample)
        if (metainfo := shard.metainfo if shard else self._metainfo) is None:
            raise ShardError(
                f"No {MANIFEST_NAME} beside {url} lists it, though hfvision seems to have built it. Put the manifest "
                "there, or give metainfo=. For any other tar, name its target with columns=."
            )
        if self._metainfo not in (None, metainfo):
            raise ShardError(f"The manifest of {url} has other metainfo than was given. Leave metainfo= out.")
        if missing := {"jpg", "json"} - sample.keys():
            raise DataError(f"The {where} has no {min(missing)} member. Keep all members, under their names.")
        file = shard and shards.seekable(shard, sample["jpg"], f"The image in {where}")
        sample = {**sample, "jpg": file} if file else _turn_sample_upright(sample, shard, where)
        return stored_item(HfvisionRows(metainfo, None).row(sample, where), metainfo)

    def _read_foreign(self, sample: Mapping[str, Any], following: "_Lookahead") -> Item[Any]:
        where = _name_sample(sample)
        values = self._samples.values(sample, where)
        if self._rows is None:
            seen = [values]
            self._first_rows = seen
            for later in following.peek(0 if "cls" in sample else _SAMPLES_SEEN):
                with suppress(DataError):  # its turn will come
                    seen.append(self._samples.values(later, ""))
            self._features = sample_features(seen)
            with _setting_up():
                self._rows = self._rows_for(self._features, values)
        # Any sample may bring a member or a field, or a float where the others have whole numbers.
        if (shape := _shape_of(values)) not in self._shapes:
            if (features := sample_features([values], self._features)) != self._features:
                rows = self._rows_for(features, values)
                if self._rows.target.column is not None and rows.metainfo.task != self._rows.metainfo.task:
                    raise DataError(
                        f"The {where} is for {rows.metainfo.task}, and those before it are for "
                        f"{self._rows.metainfo.task}. Correct it, or name the target with columns=."
                    )
                self._rows = rows
                self._features = features
            if len(self._shapes) < _SHAPES_KEPT:
                self._shapes.add(shape)
        return stored_item(self._rows.row(values, where), self._rows.metainfo)

    def _rows_for(self, features: Features, values: dict[str, Any]) -> ForeignRows:
        return ForeignRows(features, self._samples.layout, first_rows=[*self._first_rows[1:], values])


class _ErrorHandling:
    """Asks the handler about the errors of one pass, and tells how many samples were skipped."""

    def __init__(self, handler: Handler | None) -> None:
        self._handler = handler
        self._count = 0
        self._told = 0
        self._latest = ""

    def goes_on_after_cut(self, error: DataError) -> bool:
        if self._handler is None:
            raise error
        if goes_on := bool(self._handler(error)):
            warn(f"{error} webdataset_stage goes on with the samples that it has.")
        return goes_on

    def goes_on(self, error: Exception, number: int, where: str) -> bool:
        """Tell whether to go on after the error of the pass's sample `number`. Raise what skipping cannot mend."""
        is_hopeless = self._count == number == _MOST_SKIPS_AT_START
        if is_hopeless:
            error.add_note(f"None of the {number} samples before it could be read either.")
        if self._handler is None or is_hopeless or isinstance(error, ShardError) or hasattr(error, "is_of_setup"):
            raise error
        if not self._handler(error):
            return False
        self._count += 1
        self._latest = f"The latest is the {where}: {error}"
        if self._count >= 10 * self._told:  # a resampled pass has no end at which to tell
            self.tell()
        return True

    def tell(self) -> None:
        if (count := self._count) > self._told:
            self._told = count
            warn(f"webdataset_stage has skipped {count} sample{'s' * (count > 1)} in this pass. {self._latest}")


@contextmanager
def _setting_up() -> Iterator[None]:
    """Mark an error as one of the options and not of a sample, so that no handler passes over it."""
    try:
        yield
    except Exception as error:
        vars(error)["is_of_setup"] = True
        raise


def _sound_raster(name: str, raster: Raster) -> Raster:
    """Decode a raster now, so that it cannot fail later. A JPEG is only walked, which also gives its seek table."""
    if isinstance(raster, FileRaster):
        file = raster.file
        if raster.seeks or raster.link:  # a linked file may be larger than the memory
            return raster
        if (data := file.data.tobytes()).startswith(JPEG_MAGIC):
            if raster.kind == "photo" and (table := make_seek_table(data, file.name)):
                file._seek_table = np.frombuffer(table, np.uint8)
                return raster
            if ends_early(data):
                raise file.damaged()
    return raster if isinstance(raster, ArrayRaster) else raster.with_values(raster.to_array())


def _shape_of(value: Any) -> Any:
    """Return a hashable summary of a value's types. Values with the same one have the same features."""
    if isinstance(value, dict):
        return tuple(value), tuple(map(_shape_of, value.values()))
    if isinstance(value, list | tuple):
        return frozenset(map(_shape_of, value))
    return (str(value.dtype), value.ndim, 0 in value.shape) if hasattr(value, "ndim") else type(value)


class _Lookahead:
    def __init__(self, samples: Iterable[Any]) -> None:
        self._rest = iter(samples)
        self._taken = deque[Any]()

    def __iter__(self) -> Iterator[Any]:
        for sample in self._rest:
            yield sample
            while self._taken:
                yield self._taken.popleft()

    def peek(self, count: int) -> list[Any]:
        self._taken.extend(islice(self._rest, count))
        return list(self._taken)


def _name_sample(sample: Mapping[str, Any]) -> str:
    return f"sample {sample.get('__key__')!r} of {sample.get('__url__')}"


def _looks_like_ours(sample: Mapping[str, Any]) -> bool:
    """Recognise a sample that hfvision wrote: its JSON begins with the key and the size."""
    if "cls" in sample or (member := sample.get("json")) is None:
        return False
    if isinstance(member, Mapping):
        return list(member)[:3] == ["key", "height", "width"]
    return isinstance(member, bytes) and bool(_OUR_JSON.match(member))


def _turn_sample_upright(sample: Mapping[str, Any], shard: TarShard | None, where: str) -> Mapping[str, Any]:
    """Apply the EXIF orientation to an image that webdataset decoded to an array, so that its annotations fit."""
    if shard is None or isinstance(sample["jpg"], bytes | PIL.Image.Image):
        return sample
    orientation = shard.orientations[int(sample["__key__"].rpartition("-")[2])]
    return {**sample, "jpg": turn_upright(decoded_values(sample["jpg"], f"The image in {where}"), orientation)}
