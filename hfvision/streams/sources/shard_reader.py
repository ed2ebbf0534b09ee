"""Random access to the rows of one split of a shard folder, as dicts or straight from the index's arrays."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import STALE_SHARD_REMEDY, Encoded
from hfvision.data.extras import is_depth
from hfvision.data.file_raster import FileRaster
from hfvision.data.metainfo import Metainfo, Pixels, with_pixels
from hfvision.data.raster import LARGE_PIXELS
from hfvision.errors import ShardError
from hfvision.parallel import parallel_map
from hfvision.shards.external import ShardLocator
from hfvision.shards.folders import LocalFolder, Parts, RemoteFolder, is_read_by_range, open_index
from hfvision.shards.index import Index, value_reader
from hfvision.shards.manifest import StoredFile
from hfvision.shards.schema import SOURCE_SIZE, Restored, Row, choose_split, map_images, row_images
from hfvision.shards.seek_file import SeekFile
from hfvision.storage.disk_cache import SOON
from hfvision.streams.sources.image_values import ForeignMask
from hfvision.targets.base import KNOWN_COLUMNS, TILE_COLUMNS
from hfvision.targets.detection import list_parts
from hfvision.window import Size

_IMAGE_COLUMNS = frozenset(("key", "image", "height", "width", "image_id", SOURCE_SIZE))
_TARGET_COLUMNS = {"classification": "label", "detection": "objects"}
# Well above what the lanes of a shuffle have open. A mapped file holds no descriptor, and no private memory.
_OPEN_SHARDS = 2048
_INDEXES_AT_ONCE = 16

RemoteShard = tuple[tuple[RemoteFolder, StoredFile], ...]
"""The files of a shard that must be fetched (seek tables, index and the shard itself), each with its folder."""

WrapImage = Callable[[str, Size, dict[str, int]], Encoded]
"""Makes the file of an image from its row's key and size, and its entry in the index."""


class RowSource(Protocol):
    """What a stream needs of the place where its rows are stored."""

    metainfo: Metainfo
    shard_rows: np.ndarray

    @property
    def identity(self) -> str: ...

    def row(self, shard: int, number: int) -> Row: ...

    def column(self, shard: int, name: str) -> pa.Array:
        """Return the height, width, label or CONTENT of each row, even if the rows must be read for it."""

    def stored_column(self, shard: int, name: str) -> pa.Array | None:
        """Return any column, or None unless it is stored as the rows give it."""

    def plain_columns(self, shard: int) -> list[pa.Array]:
        """Return the stored columns that hold no images."""

    def remote_shard(self, shard: int) -> RemoteShard | None: ...


class FlatRows:
    """One record batch of an index. Each function takes the number of a row in it.

    Attributes:
        extras: A function for each further column, which holds one number or text.
        labels: For classification, each row's label, or a negative number.
        objects: For detection, each field of all objects. Row i has those from `offsets[i]` to `offsets[i + 1]`.
        fields: What must be equal for rows to share a batch.
    """

    def __init__(self, batch: pa.RecordBatch, metainfo: Metainfo, wrap_image: WrapImage) -> None:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        target = columns.pop(_TARGET_COLUMNS[metainfo.task])
        self.metainfo = metainfo
        self.key = value_reader(columns["key"])
        self.heights = columns["height"].to_numpy().data  # a memoryview reads single numbers fastest
        self.widths = columns["width"].to_numpy().data
        self.contents = columns["image"].field("xxh3").to_numpy().data
        self.image_id = value_reader(columns["image_id"]) if "image_id" in columns else None
        self.source_size = value_reader(columns[SOURCE_SIZE]) if SOURCE_SIZE in columns else None
        self.extras = {name: value_reader(values) for name, values in columns.items() if name not in _IMAGE_COLUMNS}
        self.objects: dict[str, np.ndarray] = {}
        if metainfo.task == "classification":
            self.labels = target.cast(pa.int64()).fill_null(-1).to_numpy().data
        else:
            self.offsets = list_parts(target.field("bbox"))[0].data
            self.objects = {field.name: _numbers(target.field(field.name)) for field in target.type}
        kinds = [(name, values.dtype.str, values.shape[1:]) for name, values in self.objects.items()]
        self.fields = repr((metainfo.task, list(self.extras), kinds, metainfo.flip_pairs))
        self._image = value_reader(columns["image"])
        self._wrap_image = wrap_image

    @classmethod
    def of(cls, batch: pa.RecordBatch, metainfo: Metainfo, wrap_image: WrapImage) -> "FlatRows | None":
        """Wrap a batch, if each row is an RGB image with a label or with boxes, and only plain further values."""
        column = _TARGET_COLUMNS.get(metainfo.task)
        if column not in batch.schema.names or metainfo.pixels != "rgb" or metainfo.rasters:
            return None
        for name in set(batch.schema.names) - _IMAGE_COLUMNS - {column}:
            if name in KNOWN_COLUMNS or name in TILE_COLUMNS or not _is_plain(batch[name]):
                return None
        if column == "objects" and not _are_plain_objects(batch[column], metainfo):
            return None
        return cls(batch, metainfo, wrap_image)

    def image(self, number: int, key: str, size: Size) -> Encoded:
        return self._wrap_image(key, size, self._image(number))


def _is_plain(values: pa.Array) -> bool:
    return not values.null_count and (_is_number(values.type) or pa.types.is_string(values.type))


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _are_plain_objects(objects: pa.StructArray, metainfo: Metainfo) -> bool:
    """Tell whether all objects have all fields, each as a fixed count of numbers, and any keypoints known sides."""
    names = {field.name for field in objects.type}
    if objects.null_count or "corners" in names or ("keypoints" in names and not metainfo.flip_pairs):
        return False
    offsets, _ = list_parts(objects.field("bbox"))
    for name in names:
        lists = objects.field(name)
        if lists.null_count or not np.array_equal(list_parts(lists)[0], offsets):
            return False
        values = lists.flatten()
        if pa.types.is_fixed_size_list(values.type) and not values.null_count:
            values = values.flatten()
        if values.null_count or not _is_number(values.type):
            return False
    return True


def _numbers(lists: pa.Array) -> Any:
    """Return the values of all lists as one (M,) or (M, D) array."""
    values = lists.flatten()
    if pa.types.is_fixed_size_list(values.type):
        return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), values.type.list_size)
    return values.to_numpy(zero_copy_only=False)


class _ImageFiles(NamedTuple):
    parts: Parts
    path: str
    seek_file: SeekFile | None


class _OpenShard(NamedTuple):
    """`flat` has an entry for each record batch of the index, once they are asked for."""

    rows: Index
    files: _ImageFiles
    index_is_cut: Callable[[], bool]
    flat: list[FlatRows | None]


class _WalkedIndex(NamedTuple):
    shard: int
    rows: Index
    is_cut: Callable[[], bool]


class ShardReader:
    """Reads a split, which may be None if it is the only one. Without `pixels`, images are read as the folder says."""

    def __init__(self, folder: LocalFolder | RemoteFolder, split: str | None, pixels: Pixels | None = None) -> None:
        manifest = folder.manifest()
        split = choose_split(split, list(manifest.splits), str(folder))
        self.folder = folder
        self.split = split
        self.shards = manifest.splits[split].shards
        self.metainfo = with_pixels(manifest.split_metainfo(split), pixels, folder)
        self.shard_rows = np.array([shard.rows for shard in self.shards], np.int64)
        self._locator = ShardLocator(folder)
        self._tiled = manifest.image_codec == "tiled"
        self._opened: dict[int, _OpenShard] = {}  # no lru_cache, which cannot drop a shard that is cut or evicted
        self._checked: dict[int, int | None] = {}
        self._latest: _WalkedIndex | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}, "_checked": {}, "_latest": None}

    def first_shards(self, count: int) -> "ShardReader":
        reader = copy.copy(self)
        reader.shards = self.shards[:count]
        reader.shard_rows = self.shard_rows[:count]
        return reader

    @property
    def identity(self) -> str:
        """A digest of the indexes, which have their images' checksums. It is the same wherever the folder lies."""
        return hashlib.sha256("".join(shard.index.sha256 for shard in self.shards).encode()).hexdigest()

    @property
    def origins(self) -> set[object]:
        """What the splits of one dataset have in common."""
        return {self.folder.path.resolve() if isinstance(self.folder, LocalFolder) else str(self.folder)}

    def row(self, shard: int, number: int) -> Row:
        """Return a row from the index alone, without its null extras. The bytes of its images are not touched yet."""
        opened = self._shard(shard)
        index = opened.rows
        row = index[number]
        stored = self.shards[shard]
        size = (row.get("height", 0), row.get("width", 0))
        for column in index.image_columns:
            wrap = partial(_wrap_image, opened.files, self._is_tiled(shard) and column != "frames", row["key"], size)
            row[column] = map_images(wrap, row[column])
        if stored.by_region:
            for file in row_images(row, stored.by_region):
                file.by_region = True
                file.open_store = self._locator.of_link
        for column in index.nullable:
            if row[column] is None and column != "label":
                del row[column]
        for column, form in stored.arrays:
            if column in row:
                row[column] = _restore_extra(column, row[column], form)
        if stored.outside and stored.outside.is_foreign and "semantic" in row:
            name = f"The mask of Image {row['key']!r} in {opened.files.path}"
            row["semantic"] = ForeignMask(row["semantic"], name, self.metainfo, stored.outside.mask_rule)
        return row

    def flat_rows(self, shard: int, numbers: Iterable[int]) -> list[tuple[FlatRows | None, int]]:
        """Find rows in the arrays of their index. Those that only `row` can read have None."""
        opened = self._shard(shard)
        if not opened.flat:
            stored = self.shards[shard]
            wrap = partial(_wrap_image, opened.files, self._is_tiled(shard))
            is_plain = not (stored.arrays or stored.by_region) and opened.rows.image_columns == ["image"]
            opened.flat.extend(
                [FlatRows.of(part, self.metainfo, wrap) if is_plain else None for part in opened.rows.batches]
            )
        return [(opened.flat[batch], number) for batch, number in map(opened.rows.find, numbers)]

    def _is_tiled(self, shard: int) -> bool:
        return outside.tiled if (outside := self.shards[shard].outside) else self._tiled

    def column(self, shard: int, name: str) -> pa.Array:
        return self._index_in_pass(shard).column(name)

    def stored_column(self, shard: int, name: str) -> pa.Array | None:
        index = self._index_in_pass(shard)
        is_plain = name not in index.image_columns and (name, "json") not in self.shards[shard].arrays
        return index.column(name) if name in index.schema.names and is_plain else None

    def plain_columns(self, shard: int) -> list[pa.Array]:
        index = self._shard(shard).rows
        return [index.column(name) for name in index.schema.names if name not in index.image_columns]

    def _index_in_pass(self, shard: int) -> Index:
        """Return a shard's index in a pass over all shards. The next indexes are fetched and checked with it."""
        if shard not in self._checked:
            following = range(len(self.shards))[shard : shard + _INDEXES_AT_ONCE]
            workers = _INDEXES_AT_ONCE if isinstance(self.folder, RemoteFolder) else None
            list(parallel_map(self._check_ahead, following, workers))
        if shard in self._opened:
            return self._shard(shard).rows
        # The shard itself is not needed, and to open thousands would take longer than to read their columns.
        if self._latest is None or self._latest.shard != shard or self._latest.is_cut():
            stored = self.shards[shard]
            folder = self._locator.of_index(stored)
            rows = open_index(self._map_index(shard), stored, folder)
            self._latest = _WalkedIndex(shard, rows, folder.watch(stored.index))
        return self._latest.rows

    def _check_ahead(self, number: int) -> None:
        file = self.shards[number].index
        folder = self._locator.of_index(self.shards[number])
        with suppress(ShardError):  # the error is raised when that shard is read
            if isinstance(folder, LocalFolder):
                self._map_index(number)
            elif not folder.cache.path(file).exists():
                folder.fetch(file, displace=SOON)

    def _map_index(self, number: int) -> pa.Buffer:
        """Map an index and verify its checksum. A local file is hashed once, for as long as it stays the same."""
        file = self.shards[number].index
        folder = self._locator.of_index(self.shards[number])
        stamp = folder.stamp(file) if isinstance(folder, LocalFolder) else None
        index = folder.map(file)
        if (stamp is None or self._checked.get(number) != stamp) and hashlib.sha256(index).hexdigest() != file.sha256:
            if isinstance(folder, LocalFolder):
                raise ShardError(f"{folder}/{file.path} does not match its checksum. {STALE_SHARD_REMEDY}")
            folder.discard(file)
            index = folder.map(file)
        self._checked[number] = stamp
        return index

    def remote_shard(self, shard: int) -> RemoteShard | None:
        stored = self.shards[shard]
        files = {
            file.path: (self._locator.of_index(stored), file) for file in (stored.seek_tables, stored.index) if file
        }
        files.setdefault(stored.path, (self._locator.of(stored), stored))
        return tuple((folder, file) for folder, file in files.values() if isinstance(folder, RemoteFolder)) or None

    def _shard(self, number: int) -> _OpenShard:
        opened = self._opened.get(number)
        return self._open(number) if opened is None or opened.index_is_cut() else opened

    def _open(self, number: int) -> _OpenShard:
        shard = self.shards[number]
        folder = self._locator.of_index(shard)
        parts = self._locator.parts(shard)
        index = self._map_index(number)
        if isinstance(folder, RemoteFolder):
            # The map of an index that has left the cache would keep its disk space taken.
            for known in list(self._opened)[:_INDEXES_AT_ONCE]:
                if not folder.cache.path(self.shards[known].index).exists():
                    self._opened.pop(known, None)
        if len(self._opened) >= _OPEN_SHARDS:
            oldest, *_ = self._opened
            self._opened.pop(oldest, None)
        rows = open_index(index, shard, folder)
        path = f"{self._locator.of(shard)}/{shard.path}"
        seek_file = SeekFile(folder, shard.seek_tables) if shard.seek_tables else None
        files = _ImageFiles(parts, path, seek_file)
        opened = self._opened[number] = _OpenShard(rows, files, folder.watch(shard.index), [])
        return opened


def _wrap_image(files: _ImageFiles, tiled: bool, key: str, size: Size, place: dict[str, int]) -> Encoded:
    image = files.parts(slice(place["offset"], place["offset"] + place["length"]), place["xxh3"])
    # A machine that reads few images of a shard would fetch more bytes of tables than it saves time.
    tables = None if is_read_by_range(image) and size[0] * size[1] <= LARGE_PIXELS else files.seek_file
    name = f"Image {key!r} in {files.path}"
    return Encoded(image, size, place["orientation"], name, place["xxh3"], tiled, seek_tables=tables)


def _restore_extra(column: str, value: Any, form: str) -> Any:
    """Restore an extra to the type that it was written with. `form` is from `Shard.arrays`."""
    kind, _, dtype = form.partition(" ")
    if kind == "raster":
        return FileRaster(value, "depth" if is_depth(column) else "continuous")
    if kind == "json":
        return json.loads(value)
    if kind == "array":
        return Restored(np.array(value, dtype))
    import torch

    return Restored(torch.from_numpy(np.array(value, dtype)))
