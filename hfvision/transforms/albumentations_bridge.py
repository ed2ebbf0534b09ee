"""An albumentations transform as a step."""

import copy
import random
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hfvision.items import rotated
from hfvision.items.item import Item
from hfvision.items.objects import RotatedBoxTarget, objects_of
from hfvision.pipeline.context import Context
from hfvision.pipeline.history import History
from hfvision.pipeline.operations import reject_rotated_boxes, warn_if_sides_are_unknown
from hfvision.pipeline.seeding import seeded_globals
from hfvision.pipeline.transform import Transform
from hfvision.transforms.motion import Motion, probes

if TYPE_CHECKING:
    from albumentations import BaseCompose, BasicTransform

__all__ = ["FromAlbumentations"]

_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_READING_MASKS = ("CropNonEmptyMaskIfExists", "MaskDropout", "ConstrainedCoarseDropout")
_NONLINEAR = re.compile("Elastic|Distortion|Perspective|Piecewise|ThinPlate|GridShuffle")
_FAR_OUTSIDE = -1e4


class FromAlbumentations(Transform):
    """Run a transform of albumentations 2 as a step, seeded for each sample and not fused.

    Targets follow the same rules as under `FromTorchvision`. The image must keep its dtype, so leave out `Normalize`
    and `ToTensorV2`. Transforms that read the mask raise an error, and so does a reflecting border that repeats
    objects.

    Args:
        transform: An albumentations transform, or a list of them. A `Compose` needs no `bbox_params` or
            `keypoint_params`. If it has `bbox_params`, their limits, such as `min_visibility`, apply.

    Example:
        ```python
        import albumentations as A

        fogged = T.FromAlbumentations([A.RandomFog(p=0.3), A.CLAHE()])(image, rng=0)
        ```
    """

    def __init__(self, transform: "BasicTransform | BaseCompose | Sequence[BasicTransform | BaseCompose]") -> None:
        import albumentations

        compose: Any = transform if type(transform) is albumentations.Compose else None
        is_compose = compose is not None
        steps = compose.transforms if is_compose else transform if isinstance(transform, Sequence) else [transform]
        if not all(isinstance(step, albumentations.BasicTransform | albumentations.BaseCompose) for step in steps):
            raise TypeError(f"FromAlbumentations takes a transform of albumentations, or a list, not {transform!r}.")
        self.transform, leaves = transform, list(steps)
        for step in leaves:
            leaves += getattr(step, "transforms", ())
        names = [type(step).__name__ for step in leaves]
        if reading := next((name for name in names if name in _READING_MASKS), None):
            raise TypeError(f"{reading} reads the mask, which FromAlbumentations does not hand over. Leave it out.")
        self._nonlinear = next((name for name in names if _NONLINEAR.search(name)), None)
        still = albumentations.ImageOnlyTransform | albumentations.BaseCompose
        self._moving = next((type(step).__name__ for step in leaves if not isinstance(step, still)), None)
        stated = getattr(compose.processors.get("bboxes"), "params", None) if is_compose else None
        limits = {name: getattr(stated, name) for name in _BOX_FILTERS if stated}
        targets = {
            "bbox_params": albumentations.BboxParams("pascal_voc", clip=True, **limits),
            "keypoint_params": albumentations.KeypointParams("xy", remove_invisible=False),
        }
        chance = compose.p if is_compose else 1.0
        self._for_images = albumentations.Compose(copy.deepcopy(steps), p=chance)
        self._for_objects = albumentations.Compose(copy.deepcopy(steps), p=chance, **targets) if self._moving else None

    def __repr__(self) -> str:
        return f"FromAlbumentations({self.transform!r})"

    def _geometric_name(self) -> str | None:
        return self._moving

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        if len(item.lazy_image.shape) != 3:
            raise TypeError(f"FromAlbumentations takes one image, and cannot serve a {type(item).__name__}.")
        if self._nonlinear:
            reject_rotated_boxes(item, self._nonlinear)
        sent = _send(item) if self._moving else {}
        steps = self._for_objects if self._for_objects and "keypoints" in sent else self._for_images
        seed = int(context.rng.integers(2**63))
        steps.set_random_state(np.random.default_rng(seed), random.Random(seed))
        with seeded_globals(context.rng):
            result = steps(image=item.image.copy(), **sent)
        if not isinstance(pixels := result["image"], np.ndarray) or pixels.dtype != item.image.dtype:
            raise TypeError(
                f"The item's image is {item.image.dtype}. Leave out Normalize and ToTensorV2, "
                "and give Loader(normalize=)."
            )
        if not self._moving:
            return item.replace(image=pixels)
        size, target, rasters = (pixels.shape[0], pixels.shape[1]), item.target, item._rasters
        if sent:
            motion = Motion(_received(item, sent, result), item.size, size)
            target, rasters = motion.moved(target), motion.moved_rasters(item)
            if motion.is_mirror:
                warn_if_sides_are_unknown(item)
        history = History.of(item).after_unknown(self._moving, size)
        return item.replace(image=pixels, target=target, history=history, rasters=rasters)


def _numbered(rows: np.ndarray) -> np.ndarray:
    """Appends each row's index, which albumentations passes through, to show which rows survive."""
    return np.column_stack((rows, np.arange(len(rows)))).astype(np.float32)


def _send(item: Item[Any]) -> dict[str, np.ndarray]:
    """Rotated boxes go as their corners, after the other points."""
    found, objects = probes(item, always_sources=True), objects_of(item.target)
    sent = {"mask": np.dstack(list(found["sources"].astype(np.float32)))} if "sources" in found else {}
    if "points" in found:
        corners = objects.corners.reshape(-1, 2) - 0.5 if isinstance(objects, RotatedBoxTarget) else np.zeros((0, 2))
        sent["keypoints"] = _numbered(np.concatenate((found["points"], corners)))
        has_boxes = objects is not None and objects.boxes.shape[1] == 4
        sent["bboxes"] = _numbered(objects.boxes if objects is not None and has_boxes else np.zeros((0, 4)))
    return sent


def _received(item: Item[Any], sent: dict[str, np.ndarray], result: dict[str, Any]) -> dict[str, Any]:
    received = {"sources": np.moveaxis(np.rint(result["mask"]).astype(np.int32), 2, 0)} if "mask" in sent else {}
    if "keypoints" not in sent:
        return received
    points, found = np.full((len(sent["keypoints"]), 2), _FAR_OUTSIDE), np.reshape(result["keypoints"], (-1, 3))
    if len(found) > len(points):
        raise ValueError("A reflecting border has repeated the objects. Give border_mode=cv2.BORDER_CONSTANT.")
    points[found[:, 2].astype(np.intp)] = found[:, :2]
    if isinstance(objects := objects_of(item.target), RotatedBoxTarget):
        points, corners = np.split(points, [len(points) - 4 * len(objects)])
        kept = np.flatnonzero((corners.reshape(-1, 8) != _FAR_OUTSIDE).all(axis=1))
        boxes = rotated.from_corners(corners.reshape(-1, 4, 2)[kept] + 0.5)
    else:
        boxes, kept = np.split(np.reshape(result["bboxes"], (-1, 5)), [4], axis=1)
    return received | {"points": points, "boxes": boxes, "labels": kept.ravel().astype(np.intp)}
