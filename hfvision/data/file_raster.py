"""The raster of an image file, its decoders, and the links to TIFFs that are read in place."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import numpy as np

from hfvision.codecs.decode import decode_labels, decode_native, decode_photo, decode_reduced, plain_layout
from hfvision.codecs.encoded import Encoded, Link, OpenStore, checksum, is_link, parse_link, pixel_key
from hfvision.codecs.geo_info import GeoInfo
from hfvision.codecs.headers import KEEP_NATIVE, MAX_PIXELS, TIFF_MAGICS, reversed_axes
from hfvision.codecs.jpeg.libjpeg import can_reduce
from hfvision.codecs.seek_tables import SeekableJpeg, decode_region
from hfvision.codecs.tiff import DamagedChunkError, TiffImage, held_tiff, rgb_tiff, tiff_geo_info
from hfvision.codecs.tiled_codec import TiledTiff, tiff_summary
from hfvision.data.raster import (
    ArrayRaster,
    Raster,
    RasterKind,
    Reduced,
    check_bands,
    image_kind,
    present_values,
    renumber,
)
from hfvision.errors import DataError, ShardError, check_utf_8
from hfvision.utils import lazy
from hfvision.window import Window

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".svs")
_UINT8 = np.dtype(np.uint8)
_LEAST_TO_REDUCE = 2**20  # pixels. A smaller JPEG spends its time on entropy decoding, which no scale shortens
_FILES_KEPT = 128
_SAMPLES = 8
_SAMPLE_BYTES = 4096

ReadMode = Literal["rgb", "native", "mask", "continuous", "depth", "labels"]
"""An image as 8-bit RGB or as it is stored, a target's mask as a build stores it, or a further raster of that kind."""


class FileRaster(Raster):
    """An image file, or some bands of one of its levels. Its bytes are not touched until something needs them.

    A plain file, the usual one, is a photo or a mask that is neither a link nor another writer's tiled TIFF. It needs
    no look at its header, and is cached with all its bands.
    """

    _reduced_by = 1

    def __init__(
        self,
        file: Encoded,
        reading: ReadMode = "rgb",
        fill: float | None = None,
        bands: tuple[int, ...] | None = None,
        level: int = 0,
    ) -> None:
        self.file = file
        self.size = file.size
        self.reading = "labels" if reading == "mask" and file.by_region else reading
        self._chosen = bands
        self._level = level
        self._is_plain = reading in ("rgb", "mask") and not file.by_region
        if fill is not None:
            self.fill = fill
        if self._is_plain and reading == "rgb":  # every sample asks for these, and a lazy attribute costs a call
            self.kind = "photo"
            self.channels = 3
            self.dtype = _UINT8
            self.nodata = None
            self.fill = fill or 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tiff", "_decoder", "levels")}

    @property
    def is_whole_file(self) -> bool:
        return self._chosen is None and not self._level and self._reduced_by == 1

    @property
    def is_in_tiled_codec(self) -> bool:
        if self._is_plain:
            return self.reads_windows
        return bool((summary := tiff_summary(self.file.data.data)) and summary.is_ours)

    @lazy
    def link(self) -> Link | None:
        if self._is_plain or not is_link(self.file.data.data):
            return None
        return parse_link(self.file.checked().data, self.file.name)

    @lazy
    def kind(self) -> RasterKind:
        if self.reading in ("rgb", "native"):
            return image_kind(self.channels, self.dtype, self.nodata)
        return "labels" if self.reading in ("mask", "labels") else "continuous"

    @lazy
    def channels(self) -> int:
        return len(self._bands)

    @lazy
    def dtype(self) -> np.dtype:
        return self._layout[1]

    @lazy
    def nodata(self) -> float | None:
        stated = self._tiff.nodata if self.reading not in ("rgb", "labels") and self._tiff else None
        return 0 if stated is None and self.reading == "depth" else stated

    @lazy
    def fill(self) -> float:
        return self.nodata or 0

    @lazy
    def reads_windows(self) -> bool:
        if not self._is_plain:
            return bool(self._tiff and self._tiff.is_tiled)
        return isinstance(self._decoder, TiledTiff) if self.file.tiled is None else self.file.tiled

    @lazy
    def place(self) -> GeoInfo | None:
        if not self._tiff:
            return None if self.reading == "mask" else tiff_geo_info(self.file)
        height, width = self.file.size
        place = self._tiff.place
        return place and place.moved((width / self.size[1], 0, 0, 0, height / self.size[0], 0))

    @lazy
    def levels(self) -> Sequence[Raster]:
        if not self._tiff:
            return ()
        levels = []
        for number in range(self._level + 1, len(self._tiff.sizes)):
            level = FileRaster(self.file, self.reading, bands=self._chosen, level=number)
            vars(level).update(size=self._tiff.sizes[number], _tiff=self._tiff)
            levels.append(level)
        return levels

    @property
    def seeks(self) -> bool:
        return self.reading in ("rgb", "native") and self.file.seek_table is not None

    @property
    def seekable_jpeg(self) -> SeekableJpeg | None:
        is_for_gpu = self._is_plain and self.seeks and not self.is_cached
        return SeekableJpeg(self.file, self._reduced_by) if is_for_gpu else None

    @property
    def is_cached(self) -> bool:
        if (store := self.file.store) is None or self.link:
            return False
        return store.has_room(self._nbytes) or store.find(self._key) is not None

    def reduced(self, factor: int) -> Reduced | None:
        is_photo = self._is_plain and self.reading == "rgb"
        if not is_photo or math.prod(self.size) < _LEAST_TO_REDUCE or not can_reduce(self.file.data):
            return None
        height, width = self.size
        raster = FileRaster(self.file)
        raster.size = (-(-height // factor), -(-width // factor))
        raster._reduced_by = factor
        is_mirrored, is_upside_down = reversed_axes(self.file.orientation)
        return Reduced(raster, (-width % factor * is_mirrored, -height % factor * is_upside_down))

    def with_bands(self, bands: Sequence[int]) -> Raster:
        if self._is_plain:
            return super().with_bands(bands)
        chosen = tuple(bands) if self._chosen is None else tuple(self._chosen[band] for band in bands)
        raster = FileRaster(self.file, self.reading, bands=chosen, level=self._level)
        raster.size = self.size
        return raster

    def with_values(self, values: np.ndarray) -> Raster:
        raster = ArrayRaster(values, self.kind, self.fill, self.nodata, self.place)
        raster.decoded_from = self
        self._drop_kept_pixels()  # `values` may be those, and an edit to them must not pass for the file's content
        return raster

    def read(self, window: Window) -> np.ndarray:
        if (store := self.file.store) is None or self.link:
            return self._decode(window)
        if (stored := store.find(self._key)) is not None:
            return (stored if self._is_plain else stored.view(self.dtype))[window.slices]
        if not store.has_room(self._nbytes):
            return self._decode(window)
        pixels = self._decode(Window.whole(self.size))
        store.add(self._key, pixels.view(f"u{pixels.itemsize}"))
        self._drop_kept_pixels()
        return pixels[window.slices]

    def read_into(self, window: Window, out: np.ndarray) -> None:
        pixels = self._decoder.read(window, out) if self._is_plain and not self.is_cached else self.read(window)
        if pixels is not out:
            out[...] = pixels

    def to_array(self) -> np.ndarray:
        values = self.read(Window.whole(self.size))
        return values if values.flags.writeable else values.copy()

    def read_uncached(self) -> np.ndarray:
        pixels = self.read(Window.whole(self.size))
        self._drop_kept_pixels()
        return pixels

    @lazy
    def _decoder(self) -> "_Decoder":
        if self.seeks:
            return _JpegDecoder(self.file, self._reduced_by)
        if not self._is_plain:
            return _TiffDecoder(self, self._tiff) if self._tiff else _WholeDecoder(self.file, self.reading)
        if self.file.tiled is not False and (tiled := TiledTiff.open(self.file)):
            return tiled
        return _PhotoDecoder(self.file, self._reduced_by) if self.reading == "rgb" else _WholeDecoder(self.file, "mask")

    def _decode(self, window: Window) -> np.ndarray:
        pixels = self._decoder.read(window)
        has_its_bands = self._is_plain or self._tiff or self._bands == range(pixels.shape[2])
        return pixels if has_its_bands else pixels.take(self._bands, axis=2)

    def _drop_kept_pixels(self) -> None:
        if isinstance(decoder := vars(self).get("_decoder"), _WholeDecoder):
            decoder.pixels = None

    @lazy
    def _linked(self) -> "LinkSource | None":
        return _open_link(self.link.url, self.file.open_store) if self.link else None

    @lazy
    def _tiff(self) -> TiffImage | None:
        """The header of a TIFF that is read by region, or None for any other file."""
        if self._is_plain:
            return None
        if self.link and self._linked:
            linked = _linked_tiff(self._linked, self.link.fingerprint)
            if self.reading == "rgb" and not linked.rgb_bands:
                raise not_rgb(linked, str(self._linked))
            return linked
        data = self.file.data.data
        if bytes(data[:4]) not in TIFF_MAGICS:
            return None
        try:
            tiff = rgb_tiff(data, self.file.name) if self.reading == "rgb" else held_tiff(data, self.file.name)
        except DataError:  # it may be the shard, or its copy in the cache, that is damaged
            tiff = held_tiff(self.file.checked().data, self.file.name)
        if tiff and tiff.sizes[0] != self.file.size:
            raise self.file.damaged()
        return tiff

    @lazy
    def _layout(self) -> tuple[int, np.dtype]:
        """The number of bands and the dtype that the file is read with. Without a header to tell, it is decoded."""
        if self.reading == "rgb":
            return 3, _UINT8
        if self._tiff:
            return self._tiff.bands, self._tiff.dtype
        if not self._is_plain and (layout := plain_layout(self.file.data.data)):
            return layout
        pixel = (self if self._is_plain else self._decoder).read(Window(0, 0, 1, 1))
        return pixel.shape[2], pixel.dtype

    @lazy
    def _bands(self) -> Sequence[int]:
        count = self._layout[0]
        return range(count) if self._chosen is None else check_bands(self._chosen, count, self.file.name)

    @property
    def _nbytes(self) -> int:
        """The room that it asks of the cache. A mask counts as a photo, since only decoding tells its layout."""
        return math.prod(self.size) * (3 if self._is_plain else self.channels * self.dtype.itemsize)

    @lazy
    def _key(self) -> int:
        xxh3 = checksum(self.file.data.data) if self.file.xxh3 is None else self.file.xxh3
        if self._is_plain:
            return pixel_key(xxh3, self._reduced_by if self.reading == "rgb" else 0)
        return pixel_key(xxh3, checksum(repr((self.reading, self._chosen, self._level)).encode()))


class _Decoder(Protocol):
    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        """Return the (h, w, C) pixels of a window: in `out` if that is of use, and otherwise in another array."""


@dataclass
class _JpegDecoder:
    """Decodes only the window, of a JPEG that has a seek table."""

    _file: Encoded
    _reduced_by: int

    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        return decode_region(self._file, window, self._reduced_by, out)


class _PhotoDecoder(_JpegDecoder):
    """Decodes any other photo from its top, and stops below the window if its format allows that."""

    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        if self._reduced_by > 1:
            return decode_reduced(self._file, window.bottom, self._reduced_by)[window.slices]
        return decode_photo(self._file, window.bottom)[window.slices]


@dataclass
class _WholeDecoder:
    """Decodes all of a file and keeps the pixels, since a crop may look at a mask before it is cut."""

    _file: Encoded
    _reading: ReadMode
    pixels: np.ndarray | None = None

    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        if (pixels := self.pixels) is None:
            if self._reading == "mask":
                pixels = decode_labels(self._file)
            elif self._reading == "rgb":
                pixels = decode_photo(self._file, self._file.size[0])
            else:
                pixels = decode_native(self._file, as_indices=self._reading == "labels")
            self.pixels = pixels
        return pixels[window.slices]


class _TiffDecoder:
    """Decodes the chunks that a window touches, in a raster's level and bands of a held or a linked TIFF."""

    def __init__(self, raster: FileRaster, tiff: TiffImage) -> None:
        self._file = raster.file
        self._tiff = tiff
        self._link = raster.link
        self._linked = raster._linked
        self._level = raster._level
        self._is_rgb = raster.reading == "rgb"
        self._bands = raster._bands
        if self._is_rgb and tiff.rgb_bands:
            self._bands = [tiff.rgb_bands[band] for band in self._bands]

    def read(self, window: Window, out: np.ndarray | None = None) -> np.ndarray:
        if math.prod(window.size) > MAX_PIXELS:
            raise ValueError(
                f"{self._file.name} is too large to read {window.width}x{window.height} of its pixels at once. "
                "Take tiles or crops of it, or resize it if it has levels."
            )
        pixels = self._read_linked(window, self._linked) if self._linked else self._read_held(window)
        if self._is_rgb and pixels.itemsize > 1:
            return (pixels >> 8).astype(np.uint8)
        return _link_labels(pixels, self._link) if self._link and self._link.labels else pixels

    def _read_linked(self, window: Window, source: "LinkSource") -> np.ndarray:
        try:
            return self._tiff.read(self._level, window, self._bands, source.read_ranges)
        except DamagedChunkError as error:
            message = f"{source} cannot be decoded at {tuple(window)}: {error}. Replace it, or take it out."
            raise DataError(message).about("unreadable_image") from None

    def _read_held(self, window: Window) -> np.ndarray:
        # To check the whole file would touch all of it, so that is done once, and not where each chunk has a checksum.
        file = self._file
        data = file.data if file.is_checked or self._tiff.has_checksums else file.checked()
        for is_last_try in (False, True):
            try:
                return self._tiff.read(self._level, window, self._bands, lambda at: [data.data[a:b] for a, b in at])  # noqa: B023
            except DamagedChunkError:
                data = data if is_last_try else file.checked()
        raise file.damaged()


def _link_labels(values: np.ndarray, link: Link) -> np.ndarray:
    """Turn the values of a linked mask into labels."""
    if stray := [value for value in present_values(values).tolist() if link.labels[value] < 0]:
        raise DataError(
            f"{link.url} has the value {stray[0]}, which is none of the classes nor the ignore index. "
            "Check classes, reduce_zero_label and label_map, and build again."
        ).about("mask_value")
    return renumber(values, np.array(link.labels).astype(np.uint8))


class LinkSource(Protocol):
    """The bytes behind a link. `url` has no secrets, and `path` is None for a remote file."""

    url: str
    path: Path | None

    def open(self) -> tuple[IO[bytes], int]: ...

    def read_ranges(self, ranges: list[tuple[int, int]]) -> Sequence[Any]: ...


_LinkOpener = Callable[[str, OpenStore | None], LinkSource]
_open_link: _LinkOpener


def set_link_opener(opener: _LinkOpener) -> None:
    """Set what opens a link's path or URL. The package does so on import, as `data` may not import `storage`."""
    global _open_link
    _open_link = opener


@lru_cache(_FILES_KEPT)
def _header_slot(name: str, version: object) -> list[TiffImage]:
    """Return the list that holds a file's header once it is parsed. Only that tells a remote file's version."""
    return []


def _linked_tiff(source: LinkSource, fingerprint: int | None = None) -> TiffImage:
    """Return the header of a linked TIFF. The latest are kept, so a process parses each once. No file stays open."""
    try:
        status = source.path.stat() if source.path else None
        version = (status.st_size, status.st_mtime_ns) if status else fingerprint
        known = [] if version is None else _header_slot(str(source), version)
        tiff = known[0] if known else _parse_tiff(source)
    except FileNotFoundError:
        raise ShardError(f"{source} is missing. It is read in place: put it back, or build the shards again.") from None
    _header_slot(str(source), version if status else tiff.fingerprint)[:] = [tiff]
    if fingerprint not in (None, tiff.fingerprint):
        raise ShardError(f"{source} has changed since it was linked. Put the old one back, or build the shards again.")
    return tiff


def _parse_tiff(source: LinkSource) -> TiffImage:
    file, size = source.open()
    with file:
        tiff = TiffImage(file, size, str(source))
    if not tiff.is_compressed:  # its chunks have the same lengths whatever they show
        starts = (size * number // _SAMPLES for number in range(_SAMPLES))
        samples = source.read_ranges([(start, min(start + _SAMPLE_BYTES, size)) for start in starts])
        tiff.fingerprint = checksum(b"".join(samples), tiff.fingerprint)
    return tiff


def is_tiff_name(place: object) -> bool:
    if not isinstance(place, str | os.PathLike):
        return False
    return os.fspath(place).partition("?")[0].rstrip("/").lower().endswith(TIFF_SUFFIXES)


def link_to(place: str | os.PathLike[str], open_store: OpenStore | None = None) -> tuple[Link, TiffImage]:
    """Read the header of the TIFF at a path or a URL, and return a link to the file with that header."""
    source = _open_link(os.fspath(place), open_store)
    if source.path and not source.path.is_file():
        raise DataError(f"{source.path} is no file. Check the path.")
    check_utf_8(source.url)
    tiff = _linked_tiff(source)
    return Link(source.url, *tiff.sizes[0], tiff.fingerprint), tiff


def linked_file(link: Link, open_store: OpenStore | None = None) -> Encoded:
    data = np.frombuffer(link.to_bytes(), np.uint8)
    return Encoded(data, (link.height, link.width), 1, link.url, by_region=True, open_store=open_store)


def not_rgb(tiff: TiffImage, name: object) -> DataError:
    message = (
        f"{name} has {tiff.bands} band(s) of {tiff.dtype} that cannot be read in place as 8-bit RGB. {KEEP_NATIVE}."
    )
    return DataError(message).about("unreadable_image", name)
