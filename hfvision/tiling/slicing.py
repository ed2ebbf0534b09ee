"""The part of an item, or of a target, that lies in one window."""

import math
import re
from functools import partial
from typing import Any

from hfvision.items.item import Deferred, Item
from hfvision.items.rasters import LARGE_PIXELS, read_once
from hfvision.pipeline.history import History
from hfvision.pipeline.operations import apply_operations, followed
from hfvision.render import geometry
from hfvision.render.chain import Chain
from hfvision.render.fusing import with_operation
from hfvision.render.warps import crop_to
from hfvision.targets.base import TargetKind
from hfvision.targets.table import sample_kind
from hfvision.window import Size, Window


def slice_target(kind: TargetKind, target: Any, window: Window, canvas: Size, min_area_ratio: float) -> Any:
    return kind.cut(target, window, Chain(canvas, (crop_to(window),)), min_area_ratio)


def slice_item(
    item: Item[Any], window: Window, min_area_ratio: float, pad_to: Size | None = None, place: Window | None = None
) -> Item[Any]:
    """Nothing is read yet. With `pad_to`, a smaller tile is padded to that size, right and bottom.

    `place` is the window by which the tile is known, if that is another.
    """
    place = place or window
    crop, kind = crop_to(window), sample_kind(item, "There are no tiles of")
    cut = partial(slice_target, kind, item.target, window, item.size, min_area_ratio)
    tile = item.replace(
        image=with_operation(item.lazy_image, crop),
        target=Deferred(window.size, cut) if kind.has_geometry else cut(),
        key=f"{item.key}@{place.top},{place.left},{place.height}x{place.width}",
        source_key=item.key,
        window=place,
        history=History.of(item).then((crop,), window.size),
        rasters={name: followed(raster, (crop,)) for name, raster in item._rasters.items()},
    )
    margins = (0, 0, max(pad_to[1] - window.width, 0), max(pad_to[0] - window.height, 0)) if pad_to else (0, 0, 0, 0)
    return apply_operations(tile, [geometry.pad(window.size, margins, (0, 0, 0))] if any(margins) else [])


def decoded_once(item: Item[Any]) -> Item[Any]:
    """The item for cutting several tiles from: decoded now, unless a tile can decode only its own part."""
    image = item.lazy_image
    if math.prod(image.size) > LARGE_PIXELS and image.seeks:
        image = read_once(image, reads=0)
    elif not image.reads_windows:
        image = image.with_values(image.to_array())
    return item.replace(image=image)._with_rasters(lambda _, raster: read_once(raster))


def is_tile_key(key: str) -> bool:
    return bool(re.search(r"@\d+,\d+,\d+x\d+$", key))
