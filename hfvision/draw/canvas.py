"""What the drawing functions share: the picture to draw on, and the names and colours of classes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageColor

from hfvision.codecs.decoding import upright_pixels
from hfvision.items.item import Clip, Item
from hfvision.items.metainfo import Color, Metainfo, distinct_color
from hfvision.items.tensors import Array, is_tensor, to_numpy
from hfvision.ops import as_boxes
from hfvision.targets.table import geometric_kind

Colors = str | Color | Sequence[str | Color] | None
Drawable: TypeAlias = "Item[Any] | Array | PIL.Image.Image"


def drawable_pixels(image: Any) -> np.ndarray:
    """A new (H, W, 3) uint8 array, of an item, an (H, W, C) array, a (C, H, W) tensor or a Pillow image.

    Native pixels are stretched.
    """
    if isinstance(image, PIL.Image.Image):
        return upright_pixels(image)
    if isinstance(image, Clip) or not (isinstance(image, Item | np.ndarray) or is_tensor(image)):
        raise TypeError(f"There is no drawing on a {type(image).__name__}. Give an item with one image, or an image.")
    pixels = image.image if isinstance(image, Item) else to_numpy(image)
    pixels = np.moveaxis(pixels, 0, 2) if is_tensor(image) and pixels.ndim == 3 else np.atleast_3d(pixels)
    is_native = isinstance(image, Item) and image.lazy_image.kind == "bands"
    if is_native or (pixels.dtype in (np.uint16, np.int16) and pixels.ndim == 3):
        pixels = stretched(pixels, image.nodata if isinstance(image, Item) else None)
    elif pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)):
        raise ValueError(
            f"An image to draw on has 1 or 3 channels of uint8, or of floats from 0 to 1, not {pixels.dtype} "
            f"{pixels.shape}. Use it as it was before normalising, or draw its item."
        )
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), order="C")


def stretched(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """The first three bands, or else the first, as uint8. Each runs from its 2nd to its 98th percentile."""
    values = pixels[..., : 3 if pixels.shape[2] >= 3 else 1].astype(np.float32)
    is_valid = np.isfinite(values) & (values != nodata)
    for band, valid in zip(np.moveaxis(values, 2, 0), np.moveaxis(is_valid, 2, 0), strict=True):
        low, high = np.percentile(band[valid], (2, 98)) if valid.any() else (0, 1)
        band[valid] = (band[valid] - low) / (high - low or 1)
    return np.rint(np.where(is_valid, values.clip(0, 1), 0) * 255).astype(np.uint8)


def fields_of(image: Any, given: Any, name: str) -> dict[str, Any]:
    """The arrays to draw: `given` as a model's dict, a target or just the field `name`; or else the item's own."""
    source = image.target if given is None and isinstance(image, Item) else given
    if isinstance(source, Mapping):
        fields = {key: _array(key, value) for key, value in source.items() if value is not None}
    elif kind := geometric_kind(source):
        fields = kind.drawn(source, with_masks=name == "masks")
    else:
        fields = {} if given is None else {name: _array(name, given)}
    if name not in fields and not (name == "masks" and "semantic" in fields):
        raise TypeError(f"This {type(image if given is None else given).__name__} has no {name} to draw.")
    return fields


def _array(name: str, value: Any) -> np.ndarray:
    return to_numpy(as_boxes(value) if name == "boxes" else value)


def metainfo_of(image: Any, given: Metainfo | None) -> Metainfo:
    if not isinstance(given, Metainfo | None):
        raise TypeError(
            f"metainfo is a stream's, not a {type(given).__name__}. For names, give Metainfo(classes=tuple(names))."
        )
    return given or (image.metainfo if isinstance(image, Item) else None) or Metainfo()


def class_name(label: int | str, metainfo: Metainfo) -> str:
    return metainfo.classes[label] if isinstance(label, int) and 0 <= label < len(metainfo.classes) else str(label)


def class_color(label: int, metainfo: Metainfo) -> Color:
    return metainfo.palette[label] if 0 <= label < len(metainfo.palette) else distinct_color(label)


def chosen_colors(colors: Colors, defaults: list[Color]) -> list[Color]:
    """One colour for all, one for each, or else the defaults. A colour is (red, green, blue) or a CSS name."""
    if colors is None:
        return defaults
    one = isinstance(colors, str) or (len(colors) == 3 and np.ndim(colors[0]) == 0 and not isinstance(colors[0], str))
    listed: Any = [colors] * len(defaults) if one else colors
    if len(listed) < len(defaults):
        raise ValueError(f"There are {len(defaults)} things to draw, but {len(listed)} colors.")
    levels = (PIL.ImageColor.getrgb(color) if isinstance(color, str) else color for color in listed[: len(defaults)])
    return [(int(red), int(green), int(blue)) for red, green, blue, *_ in levels]


def line_width(pixels: np.ndarray) -> int:
    return max(round(max(pixels.shape[:2]) / 400), 1)
