"""The image and the masks of a tile, read from the decoded whole that all workers share."""

from typing import Any

import numpy as np

from hfvision.items.index_maps import IndexMap
from hfvision.items.pictures import Picture
from hfvision.streaming.decode_cache import DecodedImages, Wanted
from hfvision.window import Window


class _Shared:
    """A whole image of which only one tile's `window` is read. That is fetched once, and counts as one use."""

    def __init__(self, source: Any, decoded: DecodedImages, wanted: Wanted, window: Window) -> None:
        vars(self).update(
            {name: getattr(source, name) for name in ("size", "channels", "fill") if hasattr(source, name)}
        )
        self._decoded, self._wanted, self._window = decoded, wanted, window
        self._windowed = source if source.reads_windows else None
        self._pixels: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A tile that is sent to another process takes its pixels along."""
        self.read(self._window)
        return vars(self) | {"_decoded": None, "_wanted": None, "_windowed": None}

    def read(self, window: Window) -> np.ndarray:
        if self._pixels is None:
            self._pixels = self._fetch(None)
        inside = window.overlap(self._window)  # a warp that shows nothing reads some pixel, for its dtype
        return self._pixels[:1, :1] if inside.is_empty else self._pixels[inside.relative_to(self._window).slices]

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self._pixels is None and window == self._window:
            self._fetch(out)
        else:
            out[...] = self.read(window)

    def _fetch(self, out: np.ndarray | None) -> np.ndarray:
        """From the tiled codec itself, unless a worker has prepared the whole image."""
        pixels = self._decoded.read(self._wanted, self._window, out, decode=self._windowed is None)
        if pixels is None:
            assert self._windowed
            pixels = np.empty((*self._window.size, 3), np.uint8) if out is None else out
            self._windowed.read_into(self._window, pixels)
        return pixels

    def prepare(self) -> bool:
        return self._decoded.prepare(self._wanted)


class SharedPicture(_Shared, Picture):
    pass


class SharedMap(_Shared, IndexMap):
    pass
