"""Rasters that read through an `EvictingCache`, for images that several samples need, such as tiles or mosaics."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.codecs.geo_info import GeoInfo
from hfvision.codecs.seek_tables import SeekableJpeg
from hfvision.data.item import Item
from hfvision.data.raster import LARGE_PIXELS, Frames, PixelUse, Raster, Reduced
from hfvision.streams.pixel_cache import UNCOUNTED, DecodeRequest, EvictingCache
from hfvision.targets.base import map_item_rasters
from hfvision.utils import key_of, lazy
from hfvision.window import Window

_TINY_PIXELS = 2**14  # decoded faster than fetched


def is_worth_sharing(image: Raster) -> bool:
    return math.prod(image.size) > _TINY_PIXELS and not isinstance(image, Frames)


def shared_raster(
    name: str,
    source: Raster,
    cache: EvictingCache,
    key: int,
    uses: int = UNCOUNTED,
    pixels: float = math.inf,
    window: Window | None = None,
) -> Raster:
    """Wrap the raster `name` of an image, with the arguments of `with_shared_rasters`."""
    if isinstance(source, Frames):
        share = partial(shared_raster, cache=cache, key=key, uses=uses, pixels=pixels, window=window)
        frames = enumerate(source.frames)
        return Frames(
            [frame if isinstance(frame, _SharedRaster) else share(f"{name} {n}", frame) for n, frame in frames]
        )
    # Overlapping tiles would decode the same chunks of the tiled codec again and again.
    if source.reads_windows and (name != "image" or math.prod(source.size) > LARGE_PIXELS or source.levels):
        return source
    request = DecodeRequest(key_of(key, checksum(name.encode())) or 1, source, uses, pixels)
    return _SharedRaster(cache, request) if window is None else _SharedWindow(cache, request, window)


def with_shared_rasters(
    item: Item[Any],
    cache: EvictingCache,
    key: int,
    uses: int = UNCOUNTED,
    pixels: float = math.inf,
    window: Window | None = None,
) -> Item[Any]:
    """Wrap an item's rasters. `key` stands for the image, which is here read only in any given `window`.

    If that is known, it is read `uses` times, for that many `pixels` in all.
    """
    share = partial(shared_raster, cache=cache, key=key, uses=uses, pixels=pixels, window=window)
    return map_item_rasters(item, share)


class _SharedRaster(Raster):
    """A raster whose every read copies a window from the cache, and counts as one use."""

    def __init__(self, cache: EvictingCache, request: DecodeRequest) -> None:
        source = request.raster
        self.size = source.size
        self.kind = source.kind
        self.fill = source.fill
        self.nodata = source.nodata
        if source.kind != "labels":
            self.channels = source.channels
            self.dtype = source.dtype
        self._cache = cache
        self._request = request

    @lazy
    def place(self) -> GeoInfo | None:
        return self._request.raster.place

    @lazy
    def levels(self) -> Sequence[Raster]:
        return self._request.raster.levels

    @property
    def seekable_jpeg(self) -> SeekableJpeg | None:
        return self._request.raster.seekable_jpeg

    @property
    def _is_read_directly(self) -> bool:
        """Whether the cache is of no use. This is asked late, since it loads the seek table of a JPEG."""
        _, source, uses, pixels = self._request
        if source.is_cached:
            return True
        return source.seeks if math.prod(self.size) > LARGE_PIXELS else source.is_cheaper_by_window(uses, pixels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give another process the source itself."""
        return _same, (self._request.raster,)

    def read(self, window: Window) -> np.ndarray:
        return self._fetch(window, None)

    def read_into(self, window: Window, out: np.ndarray) -> None:
        self._fetch(window, out)

    def lend(self, window: Window, use: PixelUse) -> None:
        source = self._request.raster
        if self._is_read_directly or not self._cache.lend(self._request, window, use, not source.reads_windows):
            source.lend(window, use)

    def to_array(self) -> np.ndarray:
        return np.require(super().to_array(), requirements="W")

    def prepare(self) -> bool:
        return self._is_read_directly or self._cache.prepare(self._request)

    def reduced(self, factor: int) -> Reduced | None:
        key, source, uses, pixels = self._request
        if uses != UNCOUNTED or (reduced := source.reduced(factor)) is None:
            return None
        request = DecodeRequest(key_of(key, factor), reduced.raster, uses, pixels)
        return reduced._replace(raster=_SharedRaster(self._cache, request))

    def _fetch(self, window: Window, out: np.ndarray | None) -> np.ndarray:
        """Read a window. A source that reads windows gives it itself, unless a worker has prepared the whole image."""
        source = self._request.raster
        is_direct = self._is_read_directly
        if is_direct and out is None:
            return source.read(window)
        pixels = None if is_direct else self._cache.read(self._request, window, out, not source.reads_windows)
        if pixels is None:
            pixels = np.empty((*window.size, self.channels), self.dtype) if out is None else out
            source.read_into(window, pixels)
        return pixels


class _SharedWindow(_SharedRaster):
    """A whole raster of which only one tile's `window` is read. That is fetched once."""

    def __init__(self, cache: EvictingCache, request: DecodeRequest, window: Window) -> None:
        super().__init__(cache, request)
        self._window = window
        self._pixels: np.ndarray | None = None

    @property
    def seekable_jpeg(self) -> SeekableJpeg | None:
        return super().seekable_jpeg if self._pixels is None else None

    def reduced(self, factor: int) -> None:
        """Offer no reduced decoding, since the image is decoded once for all tiles."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Send the tile's pixels along to another process."""
        self.read(self._window)
        state = vars(self) | {"_cache": None, "_request": None, "place": self.place, "levels": self.levels}
        return object.__new__, (_SharedWindow,), state

    def read(self, window: Window) -> np.ndarray:
        if self._pixels is None:
            self._pixels = self._fetch(self._window, None)
        inside = window.overlap(self._window)  # the dtype is found by reading some pixel
        return self._pixels[:1, :1] if inside.is_empty else self._pixels[inside.relative_to(self._window).slices]

    def lend(self, window: Window, use: PixelUse) -> None:
        use(self.read(window))

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self._pixels is None and window == self._window:
            self._fetch(window, out)
        else:
            out[...] = self.read(window)


def _same(raster: Raster) -> Raster:
    return raster
