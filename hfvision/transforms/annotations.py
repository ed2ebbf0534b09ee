"""Transforms of the target that leave the image alone."""

from typing import Any

import numpy as np

from hfvision.items.item import Item
from hfvision.items.metainfo import IGNORE_INDEX, TRIMAP, Metainfo
from hfvision.items.objects import Objects, objects_of, with_objects
from hfvision.items.rasters import RenumberedRaster
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform
from hfvision.targets.detection import Detection
from hfvision.targets.table import sample_kind, with_target

__all__ = ["ClampKeyPoints", "PolygonsToMasks", "TrimapToMasks"]

_TRIMAP_LABELS = np.array([IGNORE_INDEX, 0, 1, 2, *[IGNORE_INDEX] * (2**16 - 4)], np.uint8)


class _OfObjects(Transform):
    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        objects = objects_of(item.target)
        if objects is None or (changed := self._change(objects)) is None:
            raise TypeError(f"{type(self).__name__} needs {self._needs}, which this {type(item).__name__} lacks.")
        return item.replace(target=with_objects(item.target, changed))

    _needs: str

    def _change(self, objects: Objects) -> Objects | None:
        raise NotImplementedError


class PolygonsToMasks(_OfObjects):
    """Fill the objects' polygons now, as pycocotools does, so that later steps move pixels and not points.

    `target.masks` does not need this step. Without it polygons are filled once, at output size, which is faster.
    """

    _needs = "objects with polygons or masks, as coco_segmentation has"

    def _change(self, objects: Objects) -> Objects | None:
        return None if objects.shapes is None else Detection().rendered(objects)


class ClampKeyPoints(_OfObjects):
    """Move keypoints that are off the canvas to its nearest pixel. Their visibility stays 0."""

    _needs = "objects with keypoints"

    def _change(self, objects: Objects) -> Objects | None:
        if objects.keypoints is None:
            return None
        height, width = objects.canvas_size
        return objects.replace(keypoints=objects.keypoints.clip(0, (width - 1, height - 1, np.inf)))


class TrimapToMasks(Transform):
    """Make an ImageWithMasks of an item that has a trimap. Its classes are pet, background and border.

    `target.class_masks(range(3))` then gives one-hot planes, and an image's label is in `target.extras`.
    """

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        target, kind = item.target, sample_kind(item)
        if "trimap" not in kind.extras(target).rasters():
            raise TypeError(f"TrimapToMasks needs a trimap, as oxford_pet has, which this {type(item).__name__} lacks.")
        extras = kind.image_extras(target)
        label = {"label": int(target)} if isinstance(target, int) else {}
        masks = MaskTarget(RenumberedRaster(extras["trimap"], _TRIMAP_LABELS, IGNORE_INDEX), extras=extras | label)
        return with_target(item, masks).replace(metainfo=item.metainfo and self._metainfo(item.metainfo))

    def _metainfo(self, before: Metainfo) -> Metainfo:
        return TRIMAP
