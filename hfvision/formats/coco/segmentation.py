"""An annotation's `segmentation`, in any of its forms, as a row stores it."""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from hfvision.codecs import rle
from hfvision.formats.files import limits
from hfvision.formats.records.objects import Coordinate, check_outline
from hfvision.items.masks import Polygons, as_patch, stored_shape
from hfvision.window import Size


class SegmentationError(ValueError):
    pass


class _Rle(msgspec.Struct):
    counts: list[Annotated[int, msgspec.Meta(ge=0)]] | str
    size: tuple[int, int] | None = None


_DECODER = msgspec.json.Decoder(list[list[Coordinate] | Coordinate] | _Rle | None, strict=False)


class StoredMask(NamedTuple):
    """Rings of flat x, y numbers or a compressed RLE string. Both are empty where the object has no mask."""

    polygons: list[list[float]]
    rle: str

    def measure(self, size: Size) -> tuple[tuple[float, ...], float] | None:
        """The xywh box and the area, or None if there is no mask."""
        shape = stored_shape(self.polygons, self.rle)
        if isinstance(shape, Polygons) and shape.is_blank:
            return None
        patch = as_patch(shape, size)
        left, top, right, bottom = patch.window.xyxy
        if isinstance(shape, Polygons):
            points = np.concatenate(shape.rings)
            (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
        return (left, top, right - left, bottom - top), float(np.count_nonzero(patch.pixels))


def parse_segmentation(raw: msgspec.Raw, size: Size) -> StoredMask:
    """Raises SegmentationError, saying what is wrong, for one that does not fit an image of `size`."""
    try:
        value = _DECODER.decode(raw)
    except msgspec.ValidationError as error:
        raise SegmentationError(f"its segmentation is neither polygons nor RLE ({error})") from None
    if isinstance(value, _Rle):
        return StoredMask([], _counts(value, size))
    rings = [ring for ring in value or () if isinstance(ring, list)]
    if value and len(rings) != len(value):
        if rings:
            raise SegmentationError("its segmentation mixes rings with single numbers")
        rings = [value]  # one ring without the list around it
    if any(len(ring) % 2 for ring in rings):
        raise SegmentationError("a ring of its polygon has an odd count of numbers, so they are no x, y pairs")
    try:
        check_outline(rings)
    except ValueError as error:
        raise SegmentationError(str(error)) from None
    return StoredMask(rings, "")


def _counts(mask: _Rle, size: Size) -> str:
    if mask.size not in (None, size):
        raise SegmentationError(
            f"its RLE has the size {list(mask.size)}, but the image has [height, width] {list(size)}"
        )
    if len(mask.counts) > limits.RLE_LENGTH:
        raise SegmentationError(f"its RLE is {len(mask.counts):,} long, and the limit is {limits.RLE_LENGTH:,}")
    try:
        runs = rle.expand(mask.counts).tolist() if isinstance(mask.counts, str) else mask.counts
    except ValueError as error:
        raise SegmentationError(f"its RLE cannot be read: {error}") from None
    if min(runs, default=0) < 0:
        raise SegmentationError("its RLE has a run of negative length")
    if sum(runs) != size[0] * size[1]:
        raise SegmentationError(f"the runs of its RLE cover {sum(runs)} pixels, but the image has {size[0] * size[1]}")
    return mask.counts if isinstance(mask.counts, str) else rle.compress(runs, size)
