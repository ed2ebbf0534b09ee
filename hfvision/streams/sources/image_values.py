"""An image or a mask in any of the forms that a host gives: bytes, a path, a Pillow image, an array or a tensor."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from hfvision.codecs.decode import encoded_file, native_pixels, upright_pixels
from hfvision.codecs.encoded import Encoded
from hfvision.data import file_raster
from hfvision.data.extras import storable_values
from hfvision.data.metainfo import Pixels
from hfvision.data.raster import ArrayRaster, Raster, image_raster, label_raster, present_values
from hfvision.errors import DataError, ShardError
from hfvision.formats.common.masks import MaskRules, picture_values
from hfvision.storage.hub import read_image_at
from hfvision.storage.store import RangeFile, Store, read_ranges
from hfvision.storage.urls import local_path, shown_url
from hfvision.timing import timed
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Window


def file_bytes(value: Any, name: str) -> bytes | None:
    """Return the bytes of an image's file, or None if the image is already decoded."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if value is None:
        raise DataError(f"{name} is missing. Take the row out of the dataset.")
    if not isinstance(value, str):
        return value if isinstance(value, bytes) else None
    try:
        return read_image_at(value) if "://" in value else Path(value).read_bytes()
    except OSError as error:
        raise DataError(f"{name} cannot be read from {value}: {error}. Put the file back, or take it out.") from None


def row_image(value: Any, name: str, pixels: Pixels) -> Encoded | Raster:
    if (data := file_bytes(value, name)) is not None:
        return encoded_file(data, name, pixels == "native")
    if pixels == "native":
        return image_raster(native_values(value, name))
    if isinstance(value, PIL.Image.Image):
        return ArrayRaster(upright_pixels(value))
    return ArrayRaster(np.atleast_3d(decoded_values(value, name))[..., :3])


def native_values(value: Any, name: str) -> np.ndarray:
    """Convert a decoded image to (H, W) or (H, W, C), with its values as they are. A tensor has channels first."""
    if isinstance(value, PIL.Image.Image):
        return native_pixels(value)
    return storable_values(to_numpy(value.movedim(0, -1) if is_tensor(value) and value.ndim == 3 else value), name)


def decoded_values(value: Any, name: str) -> np.ndarray:
    """Convert a decoded image to integers. A tensor has channels first, and floats run from 0 to 1."""
    if isinstance(value, PIL.Image.Image):
        values = np.asarray(PIL.ImageOps.exif_transpose(value))
        return values.astype(np.uint8) if values.dtype == bool else values
    if is_tensor(value):
        value = to_numpy(value.movedim(0, -1) if value.ndim == 3 else value)
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3):
        raise DataError(f"{name} is no image, but a {type(value).__name__}. Cast its column to datasets.Image().")
    if value.dtype.kind != "f":
        return value
    if value.min() < 0 or value.max() > 1:
        raise DataError(f"{name} has floats from {value.min()} to {value.max()}. Normalise after hfvision's step.")
    return np.rint(value * 255).astype(np.uint8)


def one_plane(values: np.ndarray, name: str) -> np.ndarray:
    """Return the (H, W) values of a mask that may have been saved or decoded as grey RGB."""
    if values.ndim == 2:
        return values
    if (values[..., :3] != values[..., :1]).any():
        raise DataError(
            f"{name} is a colour picture, and its colours stand for no class. Turn it into a grey or palette image "
            "of labels, or build the masks with `segmentation_folder`, which takes a palette."
        )
    return np.ascontiguousarray(values[..., 0])


class ForeignMask(Raster):
    """A mask in any lossless codec, of which a palette gives its indices. It is decoded and checked on first use."""

    kind = "labels"

    def __init__(self, value: Any, name: str, rules: MaskRules) -> None:
        self._name = name
        self._classes = len(rules.classes)
        self.fill = rules.ignore_index
        self.file = value if isinstance(value, Encoded) else None
        self._values: np.ndarray | None = None
        if self.file is None and (data := file_bytes(value, name)) is not None:
            self.file = encoded_file(data, name)
        if self.file is None:
            self._values = self._check_labels(decoded_values(value, name))
            self.size = self._values.shape[0], self._values.shape[1]
        else:
            self.size = self.file.size

    def read(self, window: Window) -> np.ndarray:
        self._values = self.read_uncached()
        return self._values[window.slices]

    def read_uncached(self) -> np.ndarray:
        if self._values is not None:
            return self._values
        assert self.file is not None
        return self._check_labels(picture_values(self.file.checked().tobytes(), self._name, self.file.orientation))

    def _check_labels(self, values: np.ndarray) -> np.ndarray:
        values = label_raster(one_plane(values, self._name), int(self.fill)).values
        if self._classes:
            present = present_values(values)
            if len(stray := present[(present >= self._classes) & (present != self.fill)]):
                raise DataError(
                    f"{self._name} has the value {stray[0]}, which is none of the {self._classes} classes nor the "
                    f"ignore index {self.fill}. Give classes= a name for each value from 0."
                )
        return values


class FileInPlace:
    """A file at a path or a URL, of which only ranges are read. `open_store` gives its folder and its name there."""

    def __init__(self, place: str, open_store: Callable[[str], tuple[Store, str]] | None = None) -> None:
        path = local_path(place)
        self.path = path.absolute() if path else None
        self.url = str(self.path) if self.path else shown_url(place)
        self._store, self._name = (open_store or Store.of_file)(self.url if path else place)

    def __str__(self) -> str:
        return self.url if self.path else f"{self._store}/{self._name}"

    def open(self) -> tuple[Any, int]:
        """Open the file for a parser that seeks, and return it with its size."""
        if self.path:
            return self.path.open("rb"), self.path.stat().st_size
        size, _, has_ranges = self._store.info(self._name)
        if size is None or not has_ranges:
            raise ShardError(f"The server of {self} gives no ranges, so it cannot be read in place. Download it.")
        return RangeFile(self._store, self._name, size), size

    @timed("fetch")
    def read_ranges(self, ranges: list[tuple[int, int]]) -> Sequence[Any]:
        if self.path is None:
            return read_ranges([(self._store, self._name, span) for span in ranges])
        with self.path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in ranges]


file_raster.open_link = FileInPlace
