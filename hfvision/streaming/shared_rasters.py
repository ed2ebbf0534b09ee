"""Items whose rasters are decoded once for all the samples and processes that need them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.codecs.jpeg.seek_tables import SeekableJpeg
from hfvision.codecs.places import Place
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.rasters import LARGE_PIXELS, Frames, Raster, Reduced
from hfvision.lazy import lazy
from hfvision.streaming.decode_cache import DecodeCache, DecodeRequest
from hfvision.targets.table import sample_kind
from hfvision.window import Window

_TINY_PIXELS = 2**14  # decoded faster than fetched
_UNCOUNTED = 2**62


def is_worth_sharing(item: Item[Any]) -> bool:
    return math.prod(item.size) > _TINY_PIXELS and not isinstance(item.lazy_image, Frames)


def with_shared_rasters(
    item: Item[Any],
    cache: DecodeCache,
    key: int,
    uses: int = _UNCOUNTED,
    pixels: float = math.inf,
    window: Window | None = None,
) -> Item[Any]:
    """Wrap an item's rasters. `key` stands for the image, which is here read only in any given `window`.

    If that is known, it is read `uses` times, for that many `pixels` in all.
    """

    def shared(name: str, source: Raster) -> Raster:
        # Overlapping tiles would decode the same chunks of the tiled codec again and again.
        if source.reads_windows and (name != "image" or math.prod(item.size) > LARGE_PIXELS or source.levels):
            return source
        request = DecodeRequest(key_of(key, checksum(name.encode())) or 1, source, uses, pixels)
        return SharedRaster(cache, request) if window is None else _SharedWindow(cache, request, window)

    target = sample_kind(item).map_rasters(item.target, shared)
    return item._moved(shared("image", item.lazy_image), target, item.history)._with_rasters(shared)


class SharedRaster(Raster):
    """Each read copies a window from the cache, and counts as one use."""

    def __init__(self, cache: DecodeCache, request: DecodeRequest) -> None:
        source = request.raster
        self.size, self.kind, self.fill, self.nodata = source.size, source.kind, source.fill, source.nodata
        if source.kind != "labels":
            self.channels, self.dtype = source.channels, source.dtype
        self._cache, self._request = cache, request

    @lazy
    def place(self) -> Place | None:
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
        """Another process gets the source itself."""
        return _same, (self._request.raster,)

    def read(self, window: Window) -> np.ndarray:
        return self._fetch(window, None)

    def read_into(self, window: Window, out: np.ndarray) -> None:
        self._fetch(window, out)

    def to_array(self) -> np.ndarray:
        return np.require(super().to_array(), requirements="W")

    def prepare(self) -> bool:
        return self._is_read_directly or self._cache.prepare(self._request)

    def reduced(self, factor: int) -> Reduced | None:
        key, source, uses, pixels = self._request
        if uses != _UNCOUNTED or (reduced := source.reduced(factor)) is None:
            return None
        return reduced._replace(
            raster=SharedRaster(self._cache, DecodeRequest(key_of(key, factor), reduced.raster, uses, pixels))
        )

    def _fetch(self, window: Window, out: np.ndarray | None) -> np.ndarray:
        """A source that reads windows gives them itself, unless a worker has prepared the whole image."""
        source, is_direct = self._request.raster, self._is_read_directly
        if is_direct and out is None:
            return source.read(window)
        pixels = None if is_direct else self._cache.read(self._request, window, out, not source.reads_windows)
        if pixels is None:
            pixels = np.empty((*window.size, self.channels), self.dtype) if out is None else out
            source.read_into(window, pixels)
        return pixels


class _SharedWindow(SharedRaster):
    """A whole raster of which only one tile's `window` is read. That is fetched once."""

    def __init__(self, cache: DecodeCache, request: DecodeRequest, window: Window) -> None:
        super().__init__(cache, request)
        self._window = window
        self._pixels: np.ndarray | None = None

    @property
    def seekable_jpeg(self) -> SeekableJpeg | None:
        return super().seekable_jpeg if self._pixels is None else None

    def reduced(self, factor: int) -> None:
        """Its image is decoded once, for all tiles."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A tile that is sent to another process takes its pixels along."""
        self.read(self._window)
        return (
            object.__new__,
            (_SharedWindow,),
            vars(self) | {"_cache": None, "_request": None, "place": self.place, "levels": self.levels},
        )

    def read(self, window: Window) -> np.ndarray:
        if self._pixels is None:
            self._pixels = self._fetch(self._window, None)
        inside = window.overlap(self._window)  # the dtype is found by reading some pixel
        return self._pixels[:1, :1] if inside.is_empty else self._pixels[inside.relative_to(self._window).slices]

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self._pixels is None and window == self._window:
            self._fetch(window, out)
        else:
            out[...] = self.read(window)


def _same(raster: Raster) -> Raster:
    return raster
