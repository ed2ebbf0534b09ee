"""Blends the logits of overlapping tiles into those of the whole image."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any, Literal

import cv2
import numpy as np

from hfvision.errors import one_of
from hfvision.utils import to_numpy
from hfvision.window import Size, Window

_MOST_BYTES_IN_MEMORY = 2**28
_BYTES_AT_ONCE = 2**25
Blend = Literal["gaussian", "mean"]


class Stitcher:
    """A weighted mean of tiles. "gaussian" trusts a tile's middle most, where the model saw the most context.

    Each value of the result is the mean over a square of `stride` pixels. A large result lies in a temporary file.
    """

    def __init__(self, canvas: Size, tile: Size, windows: Sequence[Window], blend: Blend, stride: int = 1) -> None:
        self._size = (-(-canvas[0] // stride), -(-canvas[1] // stride))
        self._stride = stride
        sharpness = 6 if one_of(blend, "blend", Blend) == "gaussian" else 0
        profiles = [np.exp(-0.5 * (np.arange(0.5, side) / side - 0.5) ** 2 * sharpness**2) for side in tile]
        self._weights = np.outer(*profiles).astype(np.float32)
        # The weights of all tiles on each row and column, so that overlaps do not outweigh the rest of a square.
        self._totals = [np.zeros(length + side, np.float32) for length, side in zip(canvas, tile, strict=True)]
        for axis, (total, profile) in enumerate(zip(self._totals, profiles, strict=True)):
            for start in {window[axis] for window in windows}:
                total[start : start + len(profile)] += profile
        self._sums = np.zeros((0, *self._size), np.float32)  # the last plane has the weights
        self._mapped: mmap.mmap | None = None

    def add(self, logits: Any, window: Window) -> None:
        """Add a tile's (C, h, w) logits of any resolution, or (C,). Padding beyond `window` is left out."""
        planes = to_numpy(logits).astype(np.float32)
        planes = planes[:, None, None] if planes.ndim == 1 else planes
        if planes.ndim != 3 or len(self._sums) not in (0, len(planes) + 1):
            raise ValueError(f"The logits of each tile are (C, h, w) or (C,) with the same C, not {planes.shape}.")
        if not len(self._sums):
            self._allocate((len(planes) + 1, *self._size))
        for total, plane in zip(self._sums, planes, strict=False):
            self._add(total, cv2.resize(plane, self._weights.shape[::-1]) * self._weights, window)
        self._add(self._sums[-1], self._weights, window)

    def result(self) -> np.ndarray:
        """Return the mean, as (C, H, W) float32."""
        rows = max(_BYTES_AT_ONCE // self._sums[:, 0].nbytes, 1)
        for top in range(0, self._size[0], rows):
            self._sums[:-1, top : top + rows] /= self._sums[-1, top : top + rows]
            self._release()
        return self._sums[:-1]

    def read(self, window: Window) -> np.ndarray:
        """Copy a window of the `result`, and keep none of it in memory."""
        part = self._sums[(slice(-1), *window.slices)].copy()
        self._release()
        return part

    def _add(self, total: np.ndarray, weighted: np.ndarray, window: Window) -> None:
        cells = weighted[: window.height, : window.width]
        stride = self._stride
        for axis, start in enumerate(window[:2] if stride > 1 else ()):
            cells = cells / np.expand_dims(self._totals[axis][start : start + cells.shape[axis]], 1 - axis)
            edges = np.arange(-(start % stride), cells.shape[axis], stride)
            cells = np.add.reduceat(cells, edges.clip(0), axis)
        total[Window(window.top // stride, window.left // stride, *cells.shape).slices] += cells
        self._release()

    def _allocate(self, shape: tuple[int, ...]) -> None:
        if (nbytes := 4 * math.prod(shape)) <= _MOST_BYTES_IN_MEMORY:
            self._sums = np.zeros(shape, np.float32)
            return
        if nbytes > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise OSError(
                f"The logits need {nbytes:,} bytes, and {tempfile.gettempdir()} has {free:,}. "
                "Give a larger stride= or a coarser level=, or set TMPDIR."
            )
        with tempfile.TemporaryFile() as file:
            file.truncate(nbytes)
            self._mapped = mmap.mmap(file.fileno(), nbytes)
        self._sums = np.ndarray(shape, np.float32, self._mapped)

    def _release(self) -> None:
        """Drop the mapped pages from this process's memory. The file keeps what was written."""
        if self._mapped is not None:
            self._mapped.madvise(mmap.MADV_DONTNEED)
