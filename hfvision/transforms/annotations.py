"""Transforms of the target that leave the image alone."""

from functools import partial
from typing import Any

import numpy as np

from hfvision.data.item import Item
from hfvision.data.masks import as_patch
from hfvision.data.metainfo import IGNORE_INDEX, TRIMAP, Metainfo
from hfvision.data.raster import RenumberedRaster
from hfvision.data.rotated_boxes import AngleConvention, in_convention
from hfvision.data.targets import MaskTarget, Objects, RotatedBoxTarget, all_objects, with_all_objects
from hfvision.errors import one_of, share
from hfvision.render.objects import ObjectLimits, filter_objects
from hfvision.targets.base import image_extras, target_extras
from hfvision.targets.registry import with_target
from hfvision.transforms import arguments
from hfvision.transforms.base import Context, Transform
from hfvision.transforms.draft import BoxDraft, TargetStep

__all__ = ["ClampKeyPoints", "FilterObjects", "NormalizeAngles", "PolygonsToMasks", "TrimapToMasks"]

_TRIMAP_LABELS = np.array([IGNORE_INDEX, 0, 1, 2, *[IGNORE_INDEX] * (2**16 - 4)], np.uint8)


def compute_masks(target: Any) -> Any:
    """Return the target with its masks as pixels, so that later warps start from those."""
    if isinstance(target, MaskTarget):
        return target.replace(semantic=target.semantic, instances=compute_masks(target.instances))
    if isinstance(target, Objects) and target.shapes is not None:
        return target.replace(masks=[as_patch(shape, target.canvas_size) for shape in target.shapes])
    return target


class _ObjectTransform(Transform):
    _needs: str

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        changed = [objects for objects in map(self._change_objects, all_objects(item.target)) if objects is not None]
        if not changed:
            raise TypeError(f"{type(self).__name__} needs {self._needs}, which this {type(item).__name__} lacks.")
        return item.replace(target=with_all_objects(item.target, changed))

    def _change_objects(self, objects: Objects) -> Objects | None:
        """Return the new objects, or None if they lack what `_needs` names."""
        raise NotImplementedError


class PolygonsToMasks(_ObjectTransform):
    """Fill the objects' polygons now, as pycocotools does, so that later steps move pixels and not points.

    `target.masks` does not need this step. Without it polygons are filled once, at output size, which is faster.
    """

    _needs = "objects with polygons or masks, as coco_segmentation has"

    def _change_objects(self, objects: Objects) -> Objects | None:
        return None if objects.shapes is None else compute_masks(objects)


class ClampKeyPoints(_ObjectTransform):
    """Move keypoints that are off the canvas to its nearest pixel. Their visibility stays 0."""

    _needs = "objects with keypoints"

    def _change_objects(self, objects: Objects) -> Objects | None:
        if objects.keypoints is None:
            return None
        height, width = objects.canvas_size
        return objects.replace(keypoints=objects.keypoints.clip(0, (width - 1, height - 1, np.inf)))


class FilterObjects(_ObjectTransform):
    """Drop objects that the earlier steps have left too small, too thin or too heavily cut.

    Args:
        min_size: The smallest width and height of a box, in pixels.
        min_area_ratio: The smallest fraction of an object's box that must be left after crops, tiling and mixing.
        max_aspect_ratio: The largest ratio of a box's long side to its short side. None sets no limit.
        crowds: Whether to keep objects that are marked `iscrowd`.

    Example:
        ```python
        augment = T.Compose([T.RandomCrop(256), T.FilterObjects(4, min_area_ratio=0.3, crowds=False)])
        ```
    """

    _needs = "objects"

    def __init__(
        self,
        min_size: float = 1.0,
        *,
        min_area_ratio: float = 0.0,
        max_aspect_ratio: float | None = None,
        crowds: bool = True,
    ) -> None:
        self.min_size = arguments.number(min_size, "min_size", lowest=0)
        self.min_area_ratio = share(min_area_ratio, "min_area_ratio")
        self.crowds = crowds
        self.max_aspect_ratio = (
            None if max_aspect_ratio is None else arguments.number(max_aspect_ratio, "max_aspect_ratio", lowest=1)
        )

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        if isinstance(item, BoxDraft):
            step = TargetStep(partial(super().apply, context=context), limits=self._limits())
            return item.with_target_step(step, item.metainfo)
        return super().apply(item, context)

    def _change_objects(self, objects: Objects) -> Objects:
        return filter_objects(objects, self._limits())

    def _limits(self) -> ObjectLimits:
        return ObjectLimits(self.min_size, self.min_area_ratio, self.max_aspect_ratio or 0, self.crowds)


class NormalizeAngles(_ObjectTransform):
    """Rewrite rotated boxes in one angle convention, without changing the pixels that they cover.

    Put it after all geometric steps. Angles stay counter-clockwise.

    Args:
        convention: With "le90", the width is the long side and the angle lies in [-90, 90) degrees. With "le135", the
            width is the long side and the angle lies in [-45, 135). With "oc", the angle lies in (0, 90] and either
            side may be the longer one.
    """

    _needs = "rotated boxes"

    def __init__(self, convention: AngleConvention = "le90") -> None:
        self.convention = one_of(convention, "convention", AngleConvention)

    def _change_objects(self, objects: Objects) -> Objects | None:
        if not isinstance(objects, RotatedBoxTarget):
            return None
        return objects.replace(boxes=in_convention(objects.boxes, self.convention))


class TrimapToMasks(Transform):
    """Make an ImageWithMasks of an item that has a trimap. Its classes are pet, background and border.

    `target.class_masks(range(3))` then gives one-hot planes, and an image's label is in `target.extras`.
    """

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        target = item.target
        if "trimap" not in target_extras(target).rasters():
            raise TypeError(f"TrimapToMasks needs a trimap, as oxford_pet has, which this {type(item).__name__} lacks.")
        extras = image_extras(target)
        label = {"label": int(target)} if isinstance(target, int) else {}
        masks = MaskTarget(RenumberedRaster(extras["trimap"], _TRIMAP_LABELS, IGNORE_INDEX), extras=extras | label)
        return with_target(item, masks).replace(metainfo=item.metainfo and self._metainfo(item.metainfo))

    def _metainfo(self, before: Metainfo) -> Metainfo:
        return TRIMAP
