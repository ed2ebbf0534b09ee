"""Images whose values are labels or ids, such as semantic masks. They are never blended, and are read on demand."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.png import decode_png
from hfvision.codecs.tiff import MaybeTiled
from hfvision.items.metainfo import IGNORE_INDEX
from hfvision.timing import timed
from hfvision.window import Size, Window


class IndexMap:
    """An (H, W) uint8 or uint16 array, or (H, W, 3) of class colours. Pixels that a transform adds get `fill`."""

    size: Size
    fill: int
    reads_windows = False
    """Whether reading a window costs only that window."""

    def read(self, window: Window) -> np.ndarray:
        """The values inside `window`. They may be a view: do not write to them."""
        raise NotImplementedError

    def to_array(self) -> np.ndarray:
        return self.read(Window.whole(self.size))

    def decode(self) -> np.ndarray:
        """As `to_array`, but nothing is kept."""
        return self.to_array()


class ArrayMap(IndexMap):
    def __init__(self, values: ArrayLike, fill: int = IGNORE_INDEX) -> None:
        array = np.asarray(values)
        if not array.size or array.dtype.kind not in "biu" or (array.ndim != 2 and array.shape[2:] != (3,)):
            raise ValueError(f"A mask of labels holds integers with shape (H, W), not {array.dtype} {array.shape}.")
        if array.dtype not in (np.uint8, np.uint16):
            if array.min() < 0 or array.max() >= 2**16:
                raise ValueError(
                    f"A mask's labels run from 0 to 65535, not from {array.min()} to {array.max()}. "
                    f"Mark pixels of no class with {fill}."
                )
            array = array.astype(np.uint8 if array.max() < 2**8 else np.uint16)
        self.values = array.astype(np.uint16, copy=False) if fill >= 2**8 else array
        self.size, self.fill = (array.shape[0], array.shape[1]), fill

    def read(self, window: Window) -> np.ndarray:
        return self.values[window.slices]


class EncodedMap(MaybeTiled, IndexMap):  # type: ignore[override]
    """A grey or colour PNG file, or one in the tiled codec. A PNG is decoded once, as a crop may look at it first."""

    def __init__(self, file: Encoded, fill: int) -> None:
        self.file, self.size, self.fill = file, file.size, fill
        self._values: np.ndarray | None = None

    def read(self, window: Window) -> np.ndarray:
        if self.blocks is not None:
            return self.blocks.read(window)
        if self._values is None:
            self._values = self.decode()
        return self._values[window.slices]

    @timed("decode")
    def decode(self) -> np.ndarray:
        data = self.file.checked()
        if (values := decode_png(data, self.size[0])) is not None and values.shape[1] == self.size[1]:
            return values if values.shape[2] == 3 else values[..., 0]
        values = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
        if values is None or values.shape[:2] != self.size:
            raise self.file.damaged()
        return values if values.ndim == 2 else cv2.cvtColor(values, cv2.COLOR_BGRA2RGB)


@dataclass(eq=False)
class RenumberedMap(IndexMap):
    """`source` with each value v replaced by `table[v]`."""

    source: IndexMap
    table: np.ndarray
    fill: int

    def __post_init__(self) -> None:
        self.size, self.reads_windows = self.source.size, self.source.reads_windows

    def read(self, window: Window) -> np.ndarray:
        return renumber(self.source.read(window), self.table)

    def decode(self) -> np.ndarray:
        return renumber(self.source.decode(), self.table)


def renumber(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[values]`, for a table with an entry for every value of that dtype."""
    return cv2.LUT(values, table[:256]) if values.dtype == table.dtype == np.uint8 else table[values]


def present_values(values: np.ndarray) -> np.ndarray:
    """As np.unique, but it sorts only the first value of each run, and masks have long runs."""
    flat = values.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))
