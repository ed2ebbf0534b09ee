"""An image or a mask in any of the forms that a host gives: bytes, a path, a Pillow image, an array or a tensor."""

import os
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from hfvision.codecs.decode import encoded_file, native_pixels, upright_pixels
from hfvision.codecs.encoded import Encoded
from hfvision.data.extras import array_raster, storable_values
from hfvision.data.metainfo import IGNORE_INDEX, Metainfo, Pixels, RasterRole
from hfvision.data.raster import ArrayRaster, Raster, image_raster, label_raster, present_values
from hfvision.errors import DataError
from hfvision.formats.common.mask_files import decode_mask
from hfvision.storage.hub import read_image_at
from hfvision.storage.urls import local_path
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Window


def file_bytes(value: Any, name: str) -> bytes | None:
    """Return the bytes of an image's file, or None if the image is already decoded."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if value is None:
        raise DataError(f"{name} is missing. Take the row out of the dataset.")
    if not isinstance(value, str | os.PathLike):
        return value if isinstance(value, bytes) else None
    value = os.fspath(value)
    try:
        return path.read_bytes() if (path := local_path(value)) else read_image_at(value)
    except OSError as error:
        raise DataError(f"{name} cannot be read from {value}: {error}. Put the file back, or take it out.") from None


def row_image(value: Any, name: str, pixels: Pixels) -> Encoded | Raster:
    if isinstance(value, Encoded):
        return value
    if (data := file_bytes(value, name)) is not None:
        return encoded_file(data, name, pixels == "native")
    if pixels == "native":
        return image_raster(native_values(value, name))
    if isinstance(value, PIL.Image.Image):
        return ArrayRaster(upright_pixels(value))
    return ArrayRaster(np.atleast_3d(decoded_values(value, name))[..., :3])


def row_raster(value: Any, name: str, pixels: Pixels, role: RasterRole) -> Encoded | Raster:
    """Wrap a further raster of a row, which may also be nested lists of numbers."""
    if role == "image":
        return row_image(value, name, pixels)
    if (data := file_bytes(value, name)) is not None:
        return encoded_file(data, name, is_native=True)
    return array_raster(native_values(np.array(value) if isinstance(value, list) else value, name), role)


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
    """A mask in any lossless codec, of which a palette gives its indices. It is decoded and checked on first use.

    `rule` turns its values into labels: "binary" makes 1 of 255, and "reduce" is `reduce_zero_label`. With
    "undecided", the first masks were blank, so each one has to show what its 255 means.
    """

    kind = "labels"

    def __init__(self, value: Any, name: str, metainfo: Metainfo, rule: str = "") -> None:
        self._name = name
        self._classes = len(metainfo.classes)
        self._reduces = rule == "reduce"
        self._is_binary = rule == "binary"
        self._is_undecided = rule == "undecided"
        self.fill = metainfo.ignore_index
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
        mask = decode_mask(self.file.checked().tobytes(), self._name)
        labels = self._check_labels(mask.values)
        return labels if mask.void is None else np.where(mask.void, labels.dtype.type(self.fill), labels)

    def _check_labels(self, values: np.ndarray) -> np.ndarray:
        values = label_raster(one_plane(values, self._name), int(self.fill)).values
        if self._is_undecided and IGNORE_INDEX in (present := present_values(values).tolist()):
            is_black_and_white = set(present) <= {0, IGNORE_INDEX}
            if is_black_and_white and self._classes:
                return values.clip(0, 1)
            if is_black_and_white or self._classes:
                raise DataError(
                    f"{self._name} has the value 255, and the first masks, which are blank, do not tell what that "
                    "means. If it is the foreground of masks that hold only 0 and 255, name two classes. If it marks "
                    "pixels of no class, give classes=[], or name more than two."
                )
        if self._is_binary:
            if others := set(present_values(values).tolist()) - {0, IGNORE_INDEX}:
                raise DataError(
                    f"{self._name} has the value {min(others)}, but the first masks hold only 0 and 255, which were "
                    "taken for two classes. If 255 marks pixels of no class, name all classes, or give classes=[]."
                )
            return values.clip(0, 1)
        if self._reduces:
            values = np.where((values == 0) | (values == self.fill), values.dtype.type(self.fill), values - 1)
        if self._classes:
            present = present_values(values)
            if len(stray := present[(present >= self._classes) & (present != self.fill)]):
                remedy = "1" if self._reduces else "0, or give reduce_zero_label=True if 0 means no class"
                raise DataError(
                    f"{self._name} has the value {int(stray[0]) + self._reduces}, which is none of the {self._classes} "
                    f"classes nor the ignore index {self.fill}. Give classes= a name for each value from {remedy}."
                )
        return values
