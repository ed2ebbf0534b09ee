"""Transforms that mix a sample with partners: other samples of its stream, which have been through the same steps."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from hfvision.data.extras import Extras
from hfvision.data.item import ImageWithLabel, ImageWithLabels, ImageWithSoftLabels, Item
from hfvision.data.masks import Patch
from hfvision.data.metainfo import Metainfo
from hfvision.data.targets import objects_of, with_objects
from hfvision.errors import share
from hfvision.render import warps
from hfvision.render.collage import Collage, Layer
from hfvision.render.warps import Fill, Warp, crop_to
from hfvision.targets.base import TargetKind, sample_extras
from hfvision.targets.registry import sample_kind
from hfvision.transforms import arguments
from hfvision.transforms.arguments import FillArgument
from hfvision.transforms.base import Context, Geometric
from hfvision.transforms.draft import BoxDraft, Joined
from hfvision.transforms.history import History
from hfvision.transforms.operations import apply_operations
from hfvision.window import Size, Window

__all__ = ["CopyPaste", "CutMix", "MixUp", "Mosaic"]

MIXED_WITH = "mixed_with"
"""The extra that lists the keys of a sample's partners."""


class _Mixing(Geometric):
    needs_partners = True

    def _metainfo(self, before: Metainfo) -> Metainfo:
        has_labels = before.task in ("classification", "multilabel")
        return msgspec.structs.replace(before, task="soft_labels") if has_labels else before

    def _convert_item(self, item: Item[Any]) -> Item[Any]:
        """Turn labels into soft labels, with a share for each class."""
        if not isinstance(item, ImageWithLabel | ImageWithLabels):
            return item
        if not item.metainfo or not item.metainfo.classes:
            raise TypeError(f"{type(self).__name__} needs to know the classes, which this {type(item).__name__} lacks.")
        shares = np.zeros(len(item.metainfo.classes), np.float32)
        shares[sample_kind(item).labels(item.target)] = 1
        extras = sample_extras(item)
        # Soft labels have no extras, so a trimap goes on as a further raster of the item.
        rasters = {name: extras.pop(name) for name in Extras(extras).rasters()}
        details: dict[str, Any] = item.details() | {"metainfo": self._metainfo(item.metainfo), "extras": extras}
        details["rasters"] = {**item._rasters, **rasters}
        return ImageWithSoftLabels(item.lazy_image, shares, **details)

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        item = self._convert_item(item)
        if type(sample_kind(item)).join is TargetKind.join:
            raise TypeError(f"{type(self).__name__} cannot mix the targets of {type(item).__name__}.")
        if context._draw_partner is None:
            raise TypeError(
                f"{type(self).__name__} draws other samples from a stream, so it cannot serve one "
                f"{type(item).__name__} alone, a bag's tiles, or be called inside a function. Use stream.map."
            )
        return self._mix(item, context)

    def _mix(self, item: Item[Any], context: Context) -> Item[Any]:
        raise NotImplementedError

    def _draw_matching_partner(self, item: Item[Any], context: Context) -> Item[Any]:
        partner = self._convert_item(context.draw_partner())
        if isinstance(item, BoxDraft) and isinstance(partner, BoxDraft) and item.origin.fields == partner.origin.fields:
            return partner
        layout = _describe_layout(item)
        partner_layout = _describe_layout(partner)
        if partner_layout != layout:
            raise ValueError(
                f"{type(self).__name__} cannot mix {item.key!r}, which is {' with '.join(layout)}, and "
                f"{partner.key!r}, which is {' with '.join(partner_layout)}. Make them alike in the steps before."
            )
        return partner


class Mosaic(_Mixing):
    """Arrange the image and three other samples of the stream around a random centre.

    Each image is fitted into `size`, and the canvas is twice as high and wide. Follow it with a warp and a crop, as
    `recipes.yolo` does: only the pixels that they keep are computed.

    Args:
        size: The (height, width) in pixels that each image is fitted into, or one number for a square.
        center_range: The range of the centre's position, as (min, max) fractions of the canvas's sides.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        antialias: Whether to smooth an image where it shrinks by a factor of 2 or more.

    Example:
        ```python
        stream = hfvision.stream("shards/coco", "train").shuffle(seed=0).map(T.Mosaic(320))
        item = next(iter(stream))
        item.size, item.extras["mixed_with"]  # (640, 640), and the keys of the other three
        ```
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        center_range: Sequence[float] = (0.25, 0.75),
        fill: FillArgument = 114,
        antialias: bool = True,
    ) -> None:
        self.antialias = antialias
        self.size = arguments.size(size)
        self.center_range = arguments.value_range(center_range, "center_range", 0, 1)
        self.fill = arguments.fill(fill)

    def _mix(self, item: Item[Any], context: Context) -> Item[Any]:
        canvas = Window(0, 0, 2 * self.size[0], 2 * self.size[1])
        row, column = (int(context.rng.uniform(*self.center_range) * side) for side in canvas.size)
        parts = []
        layers = []
        for number, part in enumerate([item, *(self._draw_matching_partner(item, context) for _ in range(3))]):
            fit = _scale_warp(part.size, min(self.size[0] / part.size[0], self.size[1] / part.size[1]), self.antialias)
            is_below, is_right = divmod(number, 2)
            place = Window(row - (not is_below) * fit.size[0], column - (not is_right) * fit.size[1], *fit.size)
            parts.append(apply_operations(part, [fit, crop_to(canvas.relative_to(place), self.fill)]))
            layers.append(Layer(place.overlap(canvas)))
        join = partial(_join_mosaic, layers=layers, background=self.fill)
        drafts = [part for part in parts if isinstance(part, BoxDraft)]
        if len(drafts) < len(parts):
            return join(parts)
        joined = Joined(drafts, join, partial(Collage, layers=layers, background=self.fill))
        provenance = item.provenance.mixed_with(part.provenance for part in parts)
        return BoxDraft.of(joined, item.key, canvas.size, item.metainfo, provenance)


def _join_mosaic(parts: Sequence[Item[Any]], layers: Sequence[Layer], background: Fill) -> Item[Any]:
    mosaic = _join_items(parts, layers, background)
    return mosaic._moved(mosaic.lazy_image, mosaic.target, History.of(mosaic).after_unknown("Mosaic", mosaic.size))


class _Blending(_Mixing):
    def __init__(self, alpha: float = 1.0, *, p: float = 1.0) -> None:
        self.alpha = arguments.number(alpha, "alpha")
        if self.alpha <= 0:
            raise ValueError(f"alpha must be above 0, not {alpha!r}. To mix less often, lower p.")
        self.p = share(p, "p")


class MixUp(_Blending):
    """Blend the image with another sample of the stream.

    Labels and regression values are blended too. The objects of both images stay, and a semantic mask comes from the
    image with the larger weight. If the other image has another size, it is scaled to cover this one and cropped.

    Args:
        alpha: The image's own weight is drawn from Beta(`alpha`, `alpha`).
        p: The probability of applying the transform.
    """

    def _mix(self, item: Item[Any], context: Context) -> Item[Any]:
        if context.rng.random() >= self.p:
            return item
        whole = Window.whole(item.size)
        opacity = min(1 - context.rng.beta(self.alpha, self.alpha), 1 - 1e-9)
        partner = _scale_to_cover(self._draw_matching_partner(item, context), item.size)
        return _join_items([item, partner], [Layer(whole), Layer(whole, opacity=opacity)])


class CutMix(_Blending):
    """Replace a random rectangle of the image with that part of another sample of the stream.

    Labels and regression values are blended by the visible areas. Objects are cut at the rectangle's edge. If the other
    image has another size, it is scaled to cover this one and cropped.

    Args:
        alpha: The rectangle's fraction of the area is drawn from Beta(`alpha`, `alpha`).
        p: The probability of applying the transform.
    """

    def _mix(self, item: Item[Any], context: Context) -> Item[Any]:
        if context.rng.random() >= self.p:
            return item
        whole = Window.whole(item.size)
        factor = math.sqrt(context.rng.beta(self.alpha, self.alpha))
        height, width = (int(side * factor) for side in item.size)
        row, column = (int(context.rng.integers(side)) for side in item.size)
        window = Window(row - height // 2, column - width // 2, height, width).overlap(whole)
        if window.is_empty:
            return item
        partner = _scale_to_cover(self._draw_matching_partner(item, context), item.size)
        patch = apply_operations(partner, [crop_to(window), crop_to(whole.relative_to(window))])
        return _join_items([item, patch], [Layer(whole), Layer(window)])


class CopyPaste(_Mixing):
    """Paste objects from another sample of the stream, cut out along their masks.

    The objects keep their positions and hide what they cover: masks and boxes shrink, covered keypoints become hidden,
    and fully covered objects are dropped. If the other image has another size, it is scaled to cover this one and
    cropped.

    Args:
        p: The probability of applying the transform.
        object_share: The probability that each object is pasted. At least one is pasted, if there is any. Crowds never
            are.
    """

    def __init__(self, p: float = 1.0, *, object_share: float = 0.5) -> None:
        self.p = share(p, "p")
        self.object_share = share(object_share, "object_share")

    def _mix(self, item: Item[Any], context: Context) -> Item[Any]:
        if (objects := objects_of(item.target)) is None or objects.shapes is None:
            raise TypeError(f"CopyPaste needs objects with masks, which this {type(item).__name__} does not have.")
        if context.rng.random() >= self.p:
            return item
        partner = _scale_to_cover(self._draw_matching_partner(item, context), item.size)
        objects = objects_of(partner.target)
        assert objects is not None
        objects = objects[objects.iscrowd == 0]
        uniforms = context.rng.random(len(objects))
        objects = objects[uniforms <= max(self.object_share, uniforms.min(initial=1))]
        objects = objects[np.array([not shape.is_blank for shape in objects.shapes or ()], bool)]
        mask = Patch.union(objects.shapes or (), item.size)
        if mask.window.is_empty:
            return item
        partner = partner.replace(target=with_objects(partner.target, objects))
        return _join_items([item, partner], [Layer(Window.whole(item.size)), Layer(mask.window, mask)])


def _describe_layout(item: Item[Any]) -> tuple[str, ...]:
    image = item.lazy_image
    values = "" if image.kind == "photo" else f" of {image.dtype} and the no-data value {image.nodata}"
    rasters = (f"the raster {name!r}" for name in sorted(item._rasters))
    return type(item).__name__, f"{image.channels} channels{values}", *sample_kind(item).parts(item.target), *rasters


def _scale_warp(size: Size, factor: float, antialias: bool = True) -> Warp:
    return warps.resize(size, (round(size[0] * factor), round(size[1] * factor)), "bilinear", antialias)


def _scale_to_cover(item: Item[Any], size: Size) -> Item[Any]:
    if item.size == size:
        return item
    resize = _scale_warp(item.size, max(size[0] / item.size[0], size[1] / item.size[1]))
    return apply_operations(item, [resize, warps.center_crop(resize.size, size)])


def _join_items(parts: Sequence[Item[Any]], layers: Sequence[Layer], background: Fill = (0, 0, 0)) -> Item[Any]:
    """Return the first of the parts, with the images and targets of them all. The parts have one size."""
    first = parts[0]
    partners = list(first._extras.get(MIXED_WITH, ()))
    for part in parts[1:]:
        partners += [part.key, *part._extras.get(MIXED_WITH, ())]
    return first.replace(
        image=Collage([part.lazy_image for part in parts], layers, background),
        target=sample_kind(first).join([part.target for part in parts], layers),
        extras={**first._extras, MIXED_WITH: partners},
        provenance=first.provenance.mixed_with(part.provenance for part in parts),
        rasters={name: Collage([part._rasters[name] for part in parts], layers, background) for name in first._rasters},
    )
