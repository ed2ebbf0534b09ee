"""The raster of a file that is read with its own bands and bits, or region by region."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hfvision.codecs.decode import decode_native, decode_photo, plain_layout
from hfvision.codecs.encoded import Encoded, Link, checksum, is_link, parse_link, pixel_key
from hfvision.codecs.geo_info import GeoInfo
from hfvision.codecs.headers import KEEP_NATIVE, MAX_PIXELS, TIFF_MAGICS
from hfvision.codecs.jpeg.seek_tables import decode_region
from hfvision.codecs.tiff import DamagedChunkError, TiffImage, held_tiff, rgb_tiff
from hfvision.data.raster import (
    ArrayRaster,
    Raster,
    RasterKind,
    checked_bands,
    image_kind,
    present_values,
    renumber,
    tiff_place,
)
from hfvision.errors import DataError, ShardError
from hfvision.storage.store import RangeFile, Store, read_ranges
from hfvision.storage.urls import local_path, shown_url
from hfvision.timing import timed
from hfvision.utils import lazy
from hfvision.validation import check_utf_8
from hfvision.window import Window

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".svs")
_FILES_KEPT = 128
_SAMPLES = 8
_SAMPLE_BYTES = 4096
_parsed: dict[tuple[Any, ...], TiffImage] = {}
_lock = threading.Lock()

OpenStore = Callable[[str], tuple[Store, str]]

ReadMode = Literal["rgb", "native", "continuous", "depth", "labels"]
"""An image as 8-bit RGB or as it is stored, or the stored values of a raster that is no image."""


os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def is_tiff_name(place: object) -> bool:
    return isinstance(place, str | os.PathLike) and shown_url(os.fspath(place)).lower().endswith(TIFF_SUFFIXES)


class LinkedFile:
    """The layouts of the latest files are kept, so a process parses each once. No file stays open."""

    def __init__(self, store: Store, name: str, fingerprint: int | None = None) -> None:
        self._store = store
        self._name = name
        self._fingerprint = fingerprint
        self._path = Path(store.url, name) if store.is_local else None

    def __str__(self) -> str:
        return str(self._path or f"{self._store}/{self._name}")

    def tiff(self) -> TiffImage:
        try:
            status = self._path.stat() if self._path else None
            version = (status.st_size, status.st_mtime_ns) if status else self._fingerprint
            with _lock:
                known = _parsed.pop((str(self), version), None)
            tiff = known or self._parse()
        except FileNotFoundError:
            raise ShardError(
                f"{self} is missing. It is read in place: put it back, or build the shards again."
            ) from None
        with _lock:
            _parsed[str(self), version if status else tiff.fingerprint] = tiff
            if len(_parsed) > _FILES_KEPT:
                del _parsed[next(iter(_parsed))]
        if self._fingerprint not in (None, tiff.fingerprint):
            raise ShardError(
                f"{self} has changed since it was linked. Put the old one back, or build the shards again."
            )
        return tiff

    @timed("fetch")
    def ranges(self, wanted: list[tuple[int, int]]) -> Sequence[Any]:
        if self._path is None:
            return read_ranges([(self._store, self._name, own) for own in wanted])
        with self._path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in wanted]

    def _parse(self) -> TiffImage:
        if self._path:
            with self._path.open("rb") as file:
                tiff = TiffImage(file, size := os.fstat(file.fileno()).st_size, str(self))
        else:
            size, _, has_ranges = self._store.info(self._name)  # type: ignore[assignment]
            if size is None or not has_ranges:
                raise ShardError(f"The server of {self} gives no ranges, so it cannot be read in place. Download it.")
            with RangeFile(self._store, self._name, size) as remote:
                tiff = TiffImage(remote, size, str(self))  # type: ignore[arg-type]
        if not tiff.is_compressed:  # its chunks have the same lengths whatever they show
            starts = (size * number // _SAMPLES for number in range(_SAMPLES))
            samples = self.ranges([(start, min(start + _SAMPLE_BYTES, size)) for start in starts])
            tiff.fingerprint = checksum(b"".join(samples), tiff.fingerprint)
        return tiff


def link_to(place: str | os.PathLike[str], open_store: OpenStore = Store.of_file) -> tuple[Link, TiffImage]:
    """It reads the file's tags."""
    path = local_path(place)
    if path and not path.is_file():
        raise DataError(f"{path} is no file. Check the path.")
    url = str(path.absolute()) if path else shown_url(os.fspath(place))
    check_utf_8(url)
    tiff = LinkedFile(*open_store(url if path else os.fspath(place))).tiff()
    return Link(url, *tiff.sizes[0], tiff.fingerprint), tiff


def linked_file(link: Link, open_store: OpenStore | None = None) -> Encoded:
    data = np.frombuffer(link.to_bytes(), np.uint8)
    return Encoded(data, (link.height, link.width), 1, link.url, by_region=True, open_store=open_store)


class FileRaster(Raster):
    """Its size is known at once. All else is learnt from the file when it is asked for."""

    def __init__(self, file: Encoded, reading: ReadMode, bands: tuple[int, ...] | None = None, level: int = 0) -> None:
        self.file = file
        self.reading = reading
        self.size = file.size
        self._chosen = bands
        self._level = level
        self._is_checked = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tiff", "levels")}

    @property
    def is_whole_file(self) -> bool:
        return self._chosen is None and not self._level

    @lazy
    def link(self) -> Link | None:
        return parse_link(self.file.checked().data, self.file.name) if is_link(self.file.data.data) else None

    @lazy
    def kind(self) -> RasterKind:
        if self.reading in ("rgb", "native"):
            return image_kind(self.channels, self.dtype, self.nodata)
        return "labels" if self.reading == "labels" else "continuous"

    @lazy
    def channels(self) -> int:
        return len(self._bands)

    @lazy
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.reading == "rgb" else self._layout[1]

    @lazy
    def nodata(self) -> float | None:
        stated = self._tiff.nodata if self.reading not in ("rgb", "labels") and self._tiff else None
        return 0 if stated is None and self.reading == "depth" else stated

    @lazy
    def fill(self) -> float:
        return self.nodata or 0

    @lazy
    def reads_windows(self) -> bool:
        return bool(self._tiff and self._tiff.is_tiled)

    @property
    def seeks(self) -> bool:
        return self.reading in ("rgb", "native") and self.file.seek_table is not None

    @lazy
    def place(self) -> GeoInfo | None:
        if not self._tiff:
            return tiff_place(self.file)
        (height, width), place = self.file.size, self._tiff.place
        return place and place.moved((width / self.size[1], 0, 0, 0, height / self.size[0], 0))

    @lazy
    def levels(self) -> Sequence[Raster]:
        levels = []
        for number, size in list(enumerate(self._tiff.sizes if self._tiff else ()))[self._level + 1 :]:
            levels.append(level := FileRaster(self.file, self.reading, self._chosen, number))
            vars(level).update(size=size, _tiff=self._tiff, _is_checked=self._is_checked)
        return levels

    def with_bands(self, bands: Sequence[int]) -> Raster:
        chosen = tuple(bands) if self._chosen is None else tuple(self._chosen[band] for band in bands)
        raster = FileRaster(self.file, self.reading, chosen, self._level)
        raster.size = self.size
        return raster

    def with_values(self, values: np.ndarray) -> Raster:
        raster = super().with_values(values)
        assert isinstance(raster, ArrayRaster)
        raster.decoded_from = self
        return raster

    @property
    def is_cached(self) -> bool:
        store = self.file.store
        return (
            store is not None and (store.has_room(self._nbytes) or store.find(self._key) is not None) and not self.link
        )

    def read(self, window: Window) -> np.ndarray:
        if not self.is_cached:
            return self._decoded(window)
        assert self.file.store
        if (stored := self.file.store.find(self._key)) is not None:
            return stored.view(self.dtype)[window.slices]
        pixels = self._decoded(Window.whole(self.size))
        self.file.store.add(self._key, pixels.view(f"u{pixels.itemsize}"))
        return pixels[window.slices]

    def to_array(self) -> np.ndarray:
        return np.require(super().to_array(), requirements="W")

    def read_uncached(self) -> np.ndarray:
        pixels = self.read(Window.whole(self.size))
        vars(self).pop("_picture", None)
        return pixels

    @lazy
    def _linked(self) -> LinkedFile | None:
        if self.link is None:
            return None
        store, name = (self.file.open_store or Store.of_file)(self.link.url)
        return LinkedFile(store, name, self.link.fingerprint)

    @lazy
    def _tiff(self) -> TiffImage | None:
        """None for a file that is decoded whole."""
        data = self.file.data.data
        name = str(self._linked or self.file.name)
        if self._linked:
            tiff = self._linked.tiff()
            if self.reading == "rgb" and not tiff.rgb_bands:
                raise not_rgb(tiff, name)
            return tiff
        if bytes(data[:4]) not in TIFF_MAGICS:
            return None
        try:
            tiff = rgb_tiff(data, name) if self.reading == "rgb" else held_tiff(data, name)  # type: ignore[assignment]
        except DataError:  # it may be the shard, or its copy in the cache, that is damaged
            tiff = held_tiff(self.file.checked().data, name)
        if tiff and tiff.sizes[0] != self.file.size:
            raise self.file.damaged()
        return tiff

    @lazy
    def _layout(self) -> tuple[int, np.dtype]:
        """The bands and the dtype of the file."""
        if self._tiff:
            return self._tiff.bands, self._tiff.dtype
        return plain_layout(self.file.data.data) or (self._picture.shape[2], self._picture.dtype)

    @lazy
    def _bands(self) -> Sequence[int]:
        count = 3 if self.reading == "rgb" else self._layout[0]
        return range(count) if self._chosen is None else checked_bands(self._chosen, count, self.file.name)

    @lazy
    def _picture(self) -> np.ndarray:
        if self.reading == "rgb":
            return decode_photo(self.file, self.size[0])
        return decode_native(self.file, as_indices=self.reading == "labels")

    @property
    def _nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @lazy
    def _key(self) -> int:
        xxh3 = checksum(self.file.data.data) if self.file.xxh3 is None else self.file.xxh3
        return pixel_key(xxh3, checksum(repr((self.reading, self._chosen, self._level)).encode()))

    def _decoded(self, window: Window) -> np.ndarray:
        if self.seeks:
            pixels = decode_region(self.file, window)
            return pixels if self._bands == range(3) else pixels.take(self._bands, axis=2)
        if (tiff := self._tiff) is None:
            return self._picture[window.slices] if self._chosen is None else self._picture[*window.slices, self._bands]
        if math.prod(window.size) > MAX_PIXELS:
            raise ValueError(
                f"{self.file.name} is too large to read {window.width}x{window.height} of its pixels at once. "
                "Take tiles "
                "or crops of it, or resize it if it has levels."
            )
        bands = self._bands
        if self.reading == "rgb" and tiff.rgb_bands:
            bands = [tiff.rgb_bands[band] for band in bands]
        pixels = self._regions(tiff, window, bands)
        if self.reading == "rgb" and pixels.itemsize > 1:
            return (pixels >> 8).astype(np.uint8)
        return self._renumbered(pixels, self.link) if self.link and self.link.labels else pixels

    def _regions(self, tiff: TiffImage, window: Window, bands: Sequence[int]) -> np.ndarray:
        if self._linked:
            try:
                return tiff.read(self._level, window, bands, self._linked.ranges)
            except DamagedChunkError as error:
                message = f"{self._linked} cannot be decoded at {tuple(window)}: {error}. Replace it, or take it out."
                raise DataError(message).about("unreadable_image") from None
        # To check the whole file would touch all of it, so that is done once, and not where each chunk has a checksum.
        data = self.file.data if self._is_checked or tiff.has_checksums else self.file.checked()
        self._is_checked = True
        for is_last_try in (False, True):
            try:
                return tiff.read(self._level, window, bands, lambda wanted: [data.data[a:b] for a, b in wanted])  # noqa: B023
            except DamagedChunkError:
                data = data if is_last_try else self.file.checked()
        raise self.file.damaged()

    @staticmethod
    def _renumbered(values: np.ndarray, link: Link) -> np.ndarray:
        if stray := [value for value in present_values(values).tolist() if link.labels[value] < 0]:
            raise DataError(
                f"{link.url} has the value {stray[0]}, which is none of the classes nor the ignore index. "
                "Check classes, reduce_zero_label and label_map, and build again."
            ).about("mask_value")
        return renumber(values, np.array(link.labels).astype(np.uint8))


def not_rgb(tiff: TiffImage, name: object) -> DataError:
    message = (
        f"{name} has {tiff.bands} band(s) of {tiff.dtype} that cannot be read in place as 8-bit RGB. {KEEP_NATIVE}."
    )
    return DataError(message).about("unreadable_image", name)
