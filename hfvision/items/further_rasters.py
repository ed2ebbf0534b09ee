"""The named rasters that an item has beside its image, such as a second date, depth or weights."""

import re

import numpy as np

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.regions import DTYPES
from hfvision.items.file_raster import FileRaster
from hfvision.items.metainfo import Pixels, RasterRole
from hfvision.items.rasters import IMAGE_KINDS, ArrayRaster, EncodedRaster, Raster, image_raster

_NO_IMAGE = re.compile(r"weight|mask|label|valid|class|(^|_)ids?$", re.IGNORECASE)

Layout = tuple[int, np.dtype]
"""The number of bands, and their dtype."""


def is_depth(name: str) -> bool:
    return bool(re.fullmatch(r"(\w+_)?(depth|disparity)(s|_?map)?", name, re.IGNORECASE))


def likely_role(name: str, own: Layout, of_image: Layout) -> RasterRole:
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
