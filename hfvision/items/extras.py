"""The fields of a target that only some datasets have."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hfvision.items.further_rasters import array_raster, is_depth, storable_values
from hfvision.items.rasters import ArrayRaster, Raster, label_raster
from hfvision.window import Size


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
