"""What an item has beside its image and target: extra fields, and named rasters such as depth."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.tiff import DTYPES
from hfvision.data.file_raster import FileRaster
from hfvision.data.metainfo import Pixels, RasterRole
from hfvision.data.raster import IMAGE_KINDS, ArrayRaster, Raster, image_raster, label_raster
from hfvision.utils import is_tensor, to_numpy
from hfvision.window import Size, Window

_MISSING = {"f": np.nan, "i": -1, "O": None}  # by the kind of dtype
_NO_IMAGE = re.compile(r"weight|mask|label|valid|class|(^|_)ids?$", re.IGNORECASE)
_OF_IMAGE = re.compile(r"(ima?ge?|im|ori|orig|original|pad)_(id|size|shape)")
_OF_OBJECTS: dict[str, np.ndarray] = {
    "scores": np.zeros(0, np.float32),
    "id": np.zeros(0, np.int64),
    "track_id": np.zeros(0, np.int64),
}

BandLayout = tuple[int, np.dtype]
"""The number of bands, and their dtype."""


def is_depth(name: str) -> bool:
    return bool(re.fullmatch(r"(\w+_)?(depth|disparity)(s|_?map)?", name, re.IGNORECASE))


def may_describe_image(name: str) -> bool:
    """Tell whether a list of texts with this name is commonly about a whole image."""
    return bool(re.search("caption|sentence|keyword|tags", name, re.IGNORECASE))


def likely_role(name: str, layout: BandLayout, image_layout: BandLayout | None) -> RasterRole:
    """Guess a raster's kind from its name and layout. One band of integers may hold ids, so it counts as labels.

    A target knows no image, so it gives None for that. Its bands of integers may then be class colours, and are labels.
    """
    bands, dtype = layout
    if bands == 1 and is_depth(name):
        return "depth"
    if layout == image_layout and (bands > 1 or not _NO_IMAGE.search(name)):
        return "image"
    return "continuous" if dtype.kind == "f" or (bands > 1 and image_layout) else "labels"


def role_of(raster: Raster) -> RasterRole:
    if raster.kind in IMAGE_KINDS:
        return "image"
    if raster.kind == "labels":
        return "labels"
    return "depth" if raster.nodata == 0 else "continuous"


def storable_values(values: np.ndarray, name: str) -> np.ndarray:
    """Convert the values to one of the dtypes that an image may have."""
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or not values.size:
        raise ValueError(
            f"The raster {name!r} is numbers of shape (H, W) or (H, W, C), not {values.dtype} {values.shape}."
        )
    if values.dtype in DTYPES:
        return values
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    for dtype in DTYPES:
        if np.array_equal(narrow := values.astype(dtype), values):
            return narrow
    raise ValueError(f"The raster {name!r} has whole numbers up to {values.max()}, which float32 cannot hold.")


def array_raster(values: np.ndarray, role: RasterRole, nodata: float | None = None) -> Raster:
    """Wrap an array as a raster of that kind. The image's `nodata` also holds for measurements in which it occurs."""
    if role == "image":
        return image_raster(values, nodata)
    if role != "labels" and nodata and (values == nodata).any():
        return ArrayRaster(values, "continuous", nodata, nodata)
    return ArrayRaster(values, "labels" if role == "labels" else "continuous", 0, 0 if role == "depth" else None)


def wrap_array(name: str, values: np.ndarray, image: Raster | None = None, role: RasterRole | None = None) -> Raster:
    """Wrap a further array of the `image`'s item, or with None of a target, as a raster of its likely kind."""
    if image is None:
        role = likely_role(name, _band_layout(values), None)
        # Shards store a target's labels as masks, which have fewer dtypes and are padded with the ignore index.
        return label_raster(values) if role == "labels" else array_raster(storable_values(values, name), role)
    values = storable_values(values, name)
    role = role or likely_role(name, _band_layout(values), (image.channels, image.dtype))
    return array_raster(values, role, image.nodata if role != "image" or values.dtype == image.dtype else None)


def _band_layout(values: np.ndarray) -> BandLayout:
    return np.atleast_3d(values).shape[2], values.dtype


def file_raster(file: Encoded, role: RasterRole, pixels: Pixels) -> Raster:
    """Wrap an encoded file as a raster of the given kind. The item's own image has the kind "image"."""
    return FileRaster(file, pixels if role == "image" else role)


class LeftBehind(Raster):
    """Stands for a raster whose image a function has resized without it. To read it is an error."""

    kind = "labels"

    def __init__(self, name: str, key: str, size: Size) -> None:
        self._name = name
        self._key = key
        self.size = size

    def read(self, window: Window) -> np.ndarray:
        raise ValueError(
            f"A function gave the image of {self._key!r} another size without its extra {self._name!r}, which no "
            "longer fits it. Resize with one of hfvision's transforms. Or keep the bare label, with "
            "target_transform=lambda label: int(label) or item.replace(target=int(item.target))."
        )


def missing_field(example: np.ndarray, count: int) -> np.ndarray:
    """Make a field like `example` for `count` objects that lack it: NaN, -1, False, None or no text."""
    values = np.zeros((count, *example.shape[1:]), example.dtype)
    if example.dtype.kind in _MISSING:
        values[...] = _MISSING[example.dtype.kind]
    return values


class Extras(Mapping[str, Any]):
    """A read-only dict. A raster in it, such as a trimap, follows the transforms and is decoded on first use.

    `stored` has the rasters unread. Only a `Raster` there is one: `wrap_rasters` decides once for each new array, and
    `plain` names the arrays that are no rasters and the lists that belong to the image, whatever size the image or
    number of objects they meet later.
    """

    def __init__(self, values: Mapping[str, Any] | None = None, plain: frozenset[str] = frozenset()) -> None:
        if type(values) is Extras:
            plain |= values.plain
            values = values.stored
        self.stored: dict[str, Any] = dict(values or {})
        self.plain: frozenset[str] = plain

    @classmethod
    def of_image(cls, values: Mapping[str, Any]) -> "Extras":
        """Wrap values whose lists are known to belong to the whole image."""
        return cls(values, frozenset(name for name, value in values.items() if not isinstance(value, np.ndarray)))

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
        added = Extras(other)
        return Extras(self.stored | added.stored, self.plain.difference(added.stored) | added.plain)

    def __repr__(self) -> str:
        return f"Extras({self.stored!r})"

    def rasters(self) -> dict[str, Raster]:
        return {name: value for name, value in self.stored.items() if isinstance(value, Raster)}

    def map_rasters(self, change: Callable[[str, Raster], Raster]) -> "Extras":
        """Return the extras with `change(name, raster)` in the place of each raster."""
        rasters = self.rasters()
        return self | {name: change(name, raster) for name, raster in rasters.items()} if rasters else self

    def wrap_rasters(self, canvas: Size, objects: int | None = None) -> "Extras":
        """Wrap each new array of the canvas's size as a raster. `objects` is their number, in a box target."""
        arrays = [name for name, value in self.stored.items() if isinstance(value, np.ndarray)]
        if self.plain.issuperset(arrays):
            return self
        rasters = {
            name: wrap_array(name, self.stored[name])
            for name in arrays
            if name not in self.plain and _is_raster(name, self.stored[name], canvas, objects)
        }
        return Extras(self.stored | rasters, frozenset(arrays).difference(rasters))

    def pictures_as_arrays(self, canvas: Size, key: str) -> "Extras":
        """Make an array of each Pillow image and tensor of the canvas's size, which must now move with the image."""
        arrays = {}
        for name, value in self.stored.items():
            if isinstance(value, PIL.Image.Image) and value.size[::-1] == canvas:
                arrays[name] = np.array(value)
            elif is_tensor(value) and value.shape[-2:] == canvas:
                if value.shape[:-2].numel() > 1:
                    raise TypeError(
                        f"The extra {name!r} of {key!r} has the image's size, but a tensor of shape "
                        f"{tuple(value.shape)} cannot move with the image. Give it as an (H, W, C) NumPy array."
                    )
                arrays[name] = to_numpy(value).reshape(canvas)
        return self | arrays if arrays else self

    def sort_lists(self, objects: int, fields: Mapping[str, np.ndarray] = {}) -> tuple["Extras", frozenset[str]]:
        """Make an array of each new list or tensor that plainly has an entry for each of so many objects.

        `fields` are those that the objects had before. Also returns the names of the others of that length.
        """
        known = {**_OF_OBJECTS, **fields}
        arrays = {}
        in_doubt = []
        for name, value in self.stored.items():
            if name in self.plain or _length(value) != objects or (_OF_IMAGE.fullmatch(name) and name not in fields):
                continue
            if name in known:
                arrays[name] = np.array(to_numpy(value)) if objects else known[name][:0]
            elif _is_text(value) and not may_describe_image(name):
                arrays[name] = np.array(value, object if None in value else str)
            elif objects:
                in_doubt.append(name)
        return Extras(self.stored | arrays, self.plain.union(arrays)), frozenset(in_doubt)


def _length(value: Any) -> int | None:
    """Return the length of a list, a tuple or a tensor, and None for any other value."""
    return len(value) if isinstance(value, list | tuple) or (is_tensor(value) and value.ndim) else None


def _is_text(values: Any) -> bool:
    return not is_tensor(values) and all(value is None or isinstance(value, str) for value in values)


def _is_raster(name: str, values: np.ndarray, canvas: Size, objects: int | None) -> bool:
    """Tell whether a new array is a raster. Raises if it could as well have a row for each object."""
    if values.shape[:2] != canvas:
        return False
    if len(values) != objects:
        return True
    if values.dtype.kind not in "biuf" or values.ndim > 3:
        return False
    if is_depth(name):
        return True
    raise ValueError(
        f"The extra {name!r} of shape {values.shape} has the image's size, and also a row for each of the {objects} "
        f"objects. If it moves with the image, give it to the item as rasters={{{name!r}: values}}. If it belongs to "
        "the objects, give it another axis: values[:, None]."
    )
