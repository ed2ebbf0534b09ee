"""Items to and from torchvision's tv_tensors. torch is loaded on first use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hfvision import ops
from hfvision.items.item import Clip, ImageWithCaptions, ImageWithLabel, Item, Label
from hfvision.items.metainfo import IGNORE_INDEX
from hfvision.items.objects import BoxTarget, Objects, RotatedBoxTarget, objects_of
from hfvision.items.semantic import MaskTarget
from hfvision.items.tensors import to_numpy
from hfvision.targets.table import with_target


def to_tv_tensors(item: Item[Any]) -> tuple[Any, Any]:
    """An Image (C, H, W) or Video, and the target as torchvision's v2 transforms take it.

    That is a label or captions as they are, and otherwise a dict of `boxes` (XYXY, or CXCYWHR if rotated), `labels`,
    `area`, `iscrowd`, `masks`, `keypoints` (N, K, 2) with `visibility` (N, K), and `semantic`, as far as they apply.
    """
    import torch
    from torchvision import tv_tensors

    pixels = torch.tensor(item.image).movedim(-1, -3)
    image, target = tv_tensors.Video(pixels) if isinstance(item, Clip) else tv_tensors.Image(pixels), item.target
    if not isinstance(target, Objects | MaskTarget):
        return image, int(target) if isinstance(target, Label) else target
    fields: dict[str, Any] = {}
    if isinstance(target, MaskTarget):
        semantic = target.semantic
        fields["semantic"] = tv_tensors.Mask(semantic.astype(np.uint8 if semantic.dtype == np.uint8 else np.int32))
    if (objects := objects_of(target)) is not None:
        turned = isinstance(objects, RotatedBoxTarget)
        boxes = ops.box_convert(objects, out_fmt="cxcywhr" if turned else "xyxy")
        fields |= {name: torch.tensor(getattr(objects, name)) for name in ("labels", "area", "iscrowd")}
        fields["boxes"] = tv_tensors.BoundingBoxes(boxes, format="CXCYWHR" if turned else "XYXY", canvas_size=item.size)
        if objects.masks is not None:
            fields["masks"] = tv_tensors.Mask(objects.masks.copy())
        if objects.keypoints is not None:
            fields["keypoints"] = tv_tensors.KeyPoints(objects.keypoints[..., :2].copy(), canvas_size=item.size)
            fields["visibility"] = torch.tensor(objects.keypoints[..., 2])
    return image, fields


def from_tv_tensors(image: Any, target: Any = None, **details: Any) -> Item[Any]:
    """The reverse of `to_tv_tensors`, for boxes of any format. `details` are the item's `key`, `metainfo` and so on."""
    is_native = getattr(details.get("metainfo"), "pixels", None) == "native"
    pixels = pixels_of(image, to_numpy(image).dtype if is_native else np.uint8)
    if pixels.ndim == 4:
        return Clip(pixels, **details)
    if not isinstance(target, Mapping):
        return (ImageWithCaptions if isinstance(target, list) else ImageWithLabel)(pixels, target, **details)
    item, objects = ImageWithLabel(pixels, None, **details), None
    if "boxes" in target:
        boxes = to_numpy(ops.as_boxes(target["boxes"]))
        fields: dict[str, Any] = {
            name: to_numpy(target[name]) for name in ("area", "iscrowd", "masks", "keypoints") if name in target
        }
        if "visibility" in target:
            fields["keypoints"] = np.dstack((fields["keypoints"], to_numpy(target["visibility"])))
        pairs = item.metainfo.flip_pairs if item.metainfo else ()
        kind = BoxTarget if boxes.shape[1] == 4 else RotatedBoxTarget
        objects = kind(boxes, to_numpy(target["labels"]), item.size, flip_pairs=pairs, **fields)
    if "semantic" in target:
        ignore = item.metainfo.ignore_index if item.metainfo else IGNORE_INDEX
        return with_target(item, MaskTarget(to_numpy(target["semantic"]), ignore_index=ignore, instances=objects))
    if objects is None:
        raise ValueError(f"A target needs `boxes` or `semantic`, but has {', '.join(target) or 'nothing'}.")
    return with_target(item, objects)


def pixels_of(image: Any, dtype: DTypeLike = np.uint8) -> np.ndarray:
    if hasattr(image, "getbands"):
        return np.atleast_3d(np.array(image))
    if (pixels := to_numpy(image)).dtype != dtype:
        raise TypeError(
            f"The item's image is {np.dtype(dtype)}, not {pixels.dtype}. For floats, use Loader(normalize=...)."
        )
    return np.moveaxis(pixels, -3, -1)
