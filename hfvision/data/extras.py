"""What an item has beside its image and target: extra fields, and named rasters such as depth."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.tiff import DTYPES
from hfvision.data.file_raster import FileRaster
from hfvision.data.metainfo import Pixels, RasterRole
from hfvision.data.raster import IMAGE_KINDS, ArrayRaster, EncodedRaster, Raster, image_raster, label_raster
from hfvision.window import Size

_NO_IMAGE = re.compile(r"weight|mask|label|valid|class|(^|_)ids?$", re.IGNORECASE)

BandLayout = tuple[int, np.dtype]
"""The number of bands, and their dtype."""


def is_depth(name: str) -> bool:
    return bool(re.fullmatch(r"(\w+_)?(depth|disparity)(s|_?map)?", name, re.IGNORECASE))


def likely_role(name: str, own: BandLayout, of_image: BandLayout) -> RasterRole:
    """Guess a raster's kind from its name and layout. One band of integers may hold ids, so it counts as labels."""
    if own[0] == 1 and is_depth(name):
        return "depth"
    if own == of_image and (own[0] > 1 or not _NO_IMAGE.search(name)):
        return "image"
    return "continuous" if own[0] > 1 or own[1].kind == "f" else "labels"


def role_of(raster: Raster) -> RasterRole:
    if raster.kind in IMAGE_KINDS:
        return "image"
    return "labels" if raster.kind == "labels" else "continuous" if raster.nodata != 0 else "depth"


def storable_values(values: np.ndarray, name: str) -> np.ndarray:
    """Convert the values to one of the dtypes that an image may have."""
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or not values.size:
        raise ValueError(
            f"The raster {name!r} is numbers of shape (H, W) or (H, W, C), not {values.dtype} {values.shape}."
        )
    if values.dtype in DTYPES or values.dtype.kind == "f":
        return values if values.dtype in DTYPES else values.astype(np.float32)
    for dtype in DTYPES:
        if np.array_equal(narrow := values.astype(dtype), values):
            return narrow
    raise ValueError(f"The raster {name!r} has whole numbers up to {values.max()}, which float32 cannot hold.")


def array_raster(values: np.ndarray, role: RasterRole, nodata: float | None = None) -> Raster:
    """`nodata` is that of the item's image. It also holds for a raster of measurements in which it occurs."""
    if role == "image":
        return image_raster(values, nodata)
    if role != "labels" and nodata and (values == nodata).any():
        return ArrayRaster(values, "continuous", nodata, nodata)
    return ArrayRaster(values, "labels" if role == "labels" else "continuous", 0, 0 if role == "depth" else None)


def file_raster(file: Encoded, role: RasterRole, pixels: Pixels) -> Raster:
    """Wrap an encoded file as a raster of the given kind. The item's own image has the kind "image"."""
    if role != "image":
        return FileRaster(file, role)
    return FileRaster(file, pixels) if pixels == "native" or file.by_region else EncodedRaster(file)


class Extras(Mapping[str, Any]):
    """A read-only dict. A raster in it, such as a trimap, follows the transforms and is decoded on first use.

    `stored` has the rasters as they are, unread.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.stored: dict[str, Any] = dict(values.stored if type(values) is Extras else values or {})

    def __getitem__(self, name: str) -> Any:
        value = self.stored[name]
        return value.to_plane() if isinstance(value, Raster) else value

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __or__(self, other: Mapping[str, Any]) -> "Extras":
        return Extras(self.stored | Extras(other).stored)

    def __repr__(self) -> str:
        return f"Extras({self.stored!r})"

    def rasters(self) -> dict[str, Raster]:
        return {name: value for name, value in self.stored.items() if isinstance(value, Raster)}

    def on_canvas(self, canvas: Size, objects: int | None = None) -> "Extras":
        """With arrays of the canvas's shape taken as rasters, unless they have one entry for each of `objects`."""
        rasters = {
            name: _as_raster(name, value)
            for name, value in self.stored.items()
            if isinstance(value, np.ndarray) and value.shape[:2] == canvas and len(value) != objects
        }
        return self | rasters if rasters else self


def _as_raster(name: str, values: np.ndarray) -> Raster:
    """Depth and other floats are interpolated and padded with 0. Other integers are labels."""
    if is_depth(name) and values.ndim == 2 and values.dtype.kind != "b":
        return array_raster(storable_values(values, name), "depth")
    if values.dtype.kind == "f" and values.ndim <= 3:
        return ArrayRaster(values.astype(np.float32, copy=False), "continuous")
    return label_raster(values)
