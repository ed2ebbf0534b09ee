"""Joins the logits of overlapping tiles."""

from typing import Any, Literal

import cv2
import numpy as np

from hfvision.items.tensors import to_numpy
from hfvision.validation import one_of
from hfvision.window import Size, Window

Blend = Literal["gaussian", "mean"]


class Stitcher:
    """A weighted mean of tiles. "gaussian" trusts a tile's middle most, where the model saw the most context."""

    def __init__(self, canvas: Size, tile: Size, blend: Blend) -> None:
        self._canvas, self._weights = canvas, np.ones(tile, np.float32)
        if one_of(blend, "blend", Blend) == "gaussian":
            down, across = (np.exp(-0.5 * (np.arange(0.5, side) / side - 0.5) ** 2 * 6**2) for side in tile)
            self._weights *= np.outer(down, across)
        self._total, self._sums = np.zeros(canvas, np.float32), np.zeros((0, *canvas), np.float32)

    def add(self, logits: Any, window: Window) -> None:
        """(C, h, w) logits that cover the tile's size, at any resolution. Padding beyond `window` is left out."""
        planes, (height, width) = to_numpy(logits).astype(np.float32), self._weights.shape
        if planes.ndim != 3 or len(self._sums) not in (0, len(planes)):
            raise ValueError(f"The logits of each tile are (C, h, w) with the same C, not {planes.shape}.")
        if not len(self._sums):
            self._sums = np.zeros((len(planes), *self._canvas), np.float32)
        inside = Window.whole(window.size).slices
        for total, plane in zip(self._sums, planes, strict=True):
            total[window.slices] += (cv2.resize(plane, (width, height)) * self._weights)[inside]
        self._total[window.slices] += self._weights[inside]

    def result(self) -> np.ndarray:
        """(C, H, W) float32."""
        return np.divide(self._sums, self._total, out=self._sums)
