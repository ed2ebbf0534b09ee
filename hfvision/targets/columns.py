"""The columns that the rows of every kind of target share: images, masks and extras."""

from typing import Any, TypeVar

import numpy as np

from hfvision.codecs.encoded import Encoded
from hfvision.errors import DataError
from hfvision.items.metainfo import IGNORE_INDEX, Metainfo
from hfvision.items.rasters import EncodedRaster, Raster
from hfvision.shards.schema import Row

KNOWN_COLUMNS = frozenset(("key", "image", "height", "width", "image_id", "objects", "semantic", "polygons"))
KNOWN_FIELDS = frozenset(("bbox", "category", "area", "iscrowd", "polygons", "rle", "keypoints", "corners"))
# What new pixels get: no instance, and the colour of what is unlabelled.
_FILLS = {"instance": 0, "color": 0}

_Sized = TypeVar("_Sized", Encoded, Raster)


def stored_image(image: Encoded | Raster, row: Row) -> Raster:
    return EncodedRaster(_fitting(image, row)) if isinstance(image, Encoded) else _fitting(image, row)


def stored_mask(column: str, row: Row, metainfo: Metainfo) -> Raster:
    mask = _fitting(row[column], row)
    return EncodedRaster(mask, "labels", mask_fill(column, metainfo)) if isinstance(mask, Encoded) else mask


def mask_fill(column: str, metainfo: Metainfo) -> int:
    """What the pixels that a transform adds get in a column of masks."""
    return metainfo.ignore_index if column == "semantic" else _FILLS.get(column, IGNORE_INDEX)


def stored_extras(row: Row, metainfo: Metainfo, *own_columns: str) -> dict[str, Any]:
    """The columns that belong to one dataset. Lists stay lists, since an array would be taken for an object field."""
    extras = {name: value for name, value in row.items() if name not in KNOWN_COLUMNS and name not in own_columns}
    for name, value in extras.items():
        if isinstance(value, Encoded | Raster):
            extras[name] = stored_mask(name, row, metainfo)
        elif isinstance(value, np.ndarray):
            extras[name] = value.tolist()
    return extras


def _fitting(image: _Sized, row: Row) -> _Sized:
    if image.size != (row["height"], row["width"]):
        name = image.name if isinstance(image, Encoded) else f"An image of {row['key']!r}"
        raise DataError(
            f"{name} is {image.size[1]}x{image.size[0]}, but its row says {row['width']}x{row['height']}, "
            "so the annotations would not fit. Resize with hfvision.transforms, which moves them too."
        )
    return image
