"""The images that several samples need, such as tiles or mosaics, decoded once for all processes.

Neighbouring batches hold parts of the same images and are made by different workers, so a cache in each would decode
every image once a worker. This one is shared memory under record locks, which end with a process that is killed.
"""

import math
import time
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.codecs.geo_info import GeoInfo
from hfvision.codecs.seek_tables import SeekableJpeg
from hfvision.data.item import Item
from hfvision.data.raster import LARGE_PIXELS, Frames, Raster, Reduced
from hfvision.streams.shared_memory import RecordLocks, SharedSlots, thread_lock
from hfvision.targets.base import map_rasters
from hfvision.utils import key_of, lazy
from hfvision.window import Window

_SLOTS = 4096
_TABLE = _SLOTS
_MOST_FILES = 48
_ENTRY = np.dtype(
    [("key", "u8"), ("uses_left", "i8"), ("last_use", "i8"), ("held", "i8"), ("channels", "i4"), ("dtype", "i4")]
)
"""`held` is the memory that a slot has touched, and `dtype` is NumPy's character code, or 0 until it has pixels."""
LABEL_PIXEL_BYTES = 3
_IMAGE_CACHE_BYTES = 10**9
_TINY_PIXELS = 2**14  # decoded faster than fetched
_UNCOUNTED = 2**62
_threads = thread_lock()


class DecodeRequest(NamedTuple):
    """A raster to decode. `key` stands for it, and is not 0. It is read `uses` times, for `pixels` in all."""

    key: int
    raster: Raster
    uses: int
    pixels: float = math.inf


def pixel_bytes(raster: Raster) -> int:
    """Count the bytes of a decoded pixel. Labels get the most that they can take, since only decoding would tell."""
    return LABEL_PIXEL_BYTES if raster.kind == "labels" else raster.channels * raster.dtype.itemsize


class DecodeCache:
    """Decoded images, each in a slot that is free after its last use. Beyond `limit` bytes, the oldest is evicted."""

    def __init__(
        self, limit: int, files: Sequence[SharedSlots] | None = None, in_flight: int = 0, most_images: int = _SLOTS
    ) -> None:
        self._in_flight = in_flight
        self._most_images = most_images
        self._pool = most_images
        self.limit = limit
        self._index, self._slots = files or (SharedSlots.create(1), SharedSlots.create(_SLOTS, _MOST_FILES))
        self._locks = RecordLocks(self._index.descriptors[0])  # not on the pixels' files, whose maps come and go
        self._table = self._index.buffer(0, self._slots.count * _ENTRY.itemsize).view(_ENTRY)

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the memory with a worker that is being started. Any other copy gets its own."""
        files = (self._index, self._slots) if get_spawning_popen() else None
        return type(self), (self.limit, files, self._in_flight, self._most_images)

    @classmethod
    def of_images(cls, count: int) -> "DecodeCache":
        """Make a cache for images whose uses are not counted. It keeps the `count` that were used last."""
        return cls(_IMAGE_CACHE_BYTES, most_images=count)

    def allow_images(self, count: int) -> None:
        """Keep that many more images, for the batches that a Loader has in flight. The largest such figure counts."""
        self._most_images = max(self._most_images, self._pool + count)

    def allow(self, nbytes: float) -> None:
        """Raise the limit to at least that. It holds for workers that start afterwards."""
        self.limit = max(self.limit, round(nbytes))

    def allow_in_flight(self, nbytes: float) -> None:
        """Allow for that much more, for the batches that a Loader has in flight. The largest such figure counts."""
        self._in_flight = max(self._in_flight, round(nbytes))

    def read(
        self, request: DecodeRequest, window: Window, out: np.ndarray | None = None, decode: bool = True
    ) -> np.ndarray | None:
        """Copy a window of the image, into `out` if that is given. Wait if another process is decoding it.

        Without `decode` it gives None for an image that nobody has begun to decode.
        """
        with _threads:
            while True:
                slot = self._provide(request) if decode else self._find(request)
                if slot is None:
                    return _copy_pixels(request.raster.read_uncached()[window.slices], out) if decode else None
                with self._locks.hold(slot, shared=True):
                    key, _, _, _, channels, code = self._table[slot].tolist()
                    if key == request.key and code:
                        shape = (*request.raster.size, channels)
                        dtype = np.dtype(chr(code))
                        pixels = self._slots.borrow(slot, math.prod(shape) * dtype.itemsize)
                        part = _copy_pixels(np.ndarray(shape, dtype, pixels)[window.slices], out)
                        break
                if not decode:
                    return None
            with self._locks.hold(_TABLE):
                if self._table["key"][slot] == request.key:
                    self._table["uses_left"][slot] -= 1
                    self._table["last_use"][slot] = time.monotonic_ns()
            return part

    def prepare(self, request: DecodeRequest) -> bool:
        """Decode the image, unless another process has begun to. Tell whether the pixels are there."""
        with _threads:
            slot = self._provide(request)
            return slot is None or bool(self._table["dtype"][slot])

    def _find(self, request: DecodeRequest) -> int | None:
        slot = int((self._table["key"] == request.key).argmax())
        return slot if self._table["key"][slot] == request.key else None

    def _provide(self, request: DecodeRequest) -> int | None:
        """Return the slot that has the image or is getting it, or None if every slot is being written or read."""
        if (found := self._find(request)) is not None and self._table["dtype"][found]:
            return found  # a reader makes sure under the slot's lock
        nbytes = math.prod(request.raster.size) * pixel_bytes(request.raster)
        with self._locks.hold(_TABLE):
            for known in np.flatnonzero(self._table["key"] == request.key).tolist():
                # If it is not there and nobody holds the lock, its decoder has failed or died.
                if self._table["dtype"][known] or not self._locks.try_acquire(known):
                    return known
                self._table[known] = 0, 0, 0, self._table["held"][known], 0, 0
                self._locks.release(known)
            if (slot := self._make_room(nbytes)) is None:
                return None
            held = max(self._table["held"][slot], nbytes)
            self._table[slot] = request.key, request.uses, time.monotonic_ns(), held, 0, 0
        try:
            pixels = request.raster.read_uncached()
            self._slots.write(slot, np.ascontiguousarray(pixels).data.cast("B"))
            self._table["channels"][slot] = pixels.shape[2]
            self._table["dtype"][slot] = ord(pixels.dtype.char)
        finally:
            self._locks.release(slot)
        return slot

    def _make_room(self, nbytes: int) -> int | None:
        """Choose a slot and lock it. A used-up one comes first, as fresh memory costs a page fault for every 4 kB."""
        table = self._table
        held = self._table["held"]
        used = np.flatnonzero(held)
        spare = self.limit + self._in_flight - int(held.sum())
        oldest = used[np.lexsort((table["last_use"][used], table["uses_left"][used] > 0))].tolist()
        done = int((table["uses_left"][used] <= 0).sum())
        fresh = np.flatnonzero(held[: self._most_images] == 0)[:1].tolist()
        choices = [*oldest[:done], *fresh, *oldest[done:]] if spare >= nbytes else [*oldest, *fresh]
        if (chosen := next(filter(self._locks.try_acquire, choices), None)) is None:
            return None
        spare -= max(nbytes - int(held[chosen]), 0)
        for slot in oldest:
            if spare >= 0:
                break
            if slot != chosen and self._locks.try_acquire(slot):
                spare += int(held[slot])
                self._slots.release(slot, int(held[slot]))
                table[slot] = 0
                self._locks.release(slot)
        return chosen


def _copy_pixels(pixels: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return pixels.copy()
    out[...] = pixels
    return out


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

    def share(name: str, source: Raster) -> Raster:
        # Overlapping tiles would decode the same chunks of the tiled codec again and again.
        if source.reads_windows and (name != "image" or math.prod(item.size) > LARGE_PIXELS or source.levels):
            return source
        request = DecodeRequest(key_of(key, checksum(name.encode())) or 1, source, uses, pixels)
        return _SharedRaster(cache, request) if window is None else _SharedWindow(cache, request, window)

    target = map_rasters(item.target, share)
    return item._moved(share("image", item.lazy_image), target, item.history)._with_rasters(share)


class _SharedRaster(Raster):
    """A raster whose every read copies a window from the cache, and counts as one use."""

    def __init__(self, cache: DecodeCache, request: DecodeRequest) -> None:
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

    def to_array(self) -> np.ndarray:
        return np.require(super().to_array(), requirements="W")

    def prepare(self) -> bool:
        return self._is_read_directly or self._cache.prepare(self._request)

    def reduced(self, factor: int) -> Reduced | None:
        key, source, uses, pixels = self._request
        if uses != _UNCOUNTED or (reduced := source.reduced(factor)) is None:
            return None
        return reduced._replace(
            raster=_SharedRaster(self._cache, DecodeRequest(key_of(key, factor), reduced.raster, uses, pixels))
        )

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

    def __init__(self, cache: DecodeCache, request: DecodeRequest, window: Window) -> None:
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

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self._pixels is None and window == self._window:
            self._fetch(window, out)
        else:
            out[...] = self.read(window)


def _same(raster: Raster) -> Raster:
    return raster
