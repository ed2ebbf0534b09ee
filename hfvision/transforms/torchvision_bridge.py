"""Items to and from torchvision's tv_tensors, and its v2 transforms as steps. torch is loaded on first use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hfvision import ops
from hfvision.items import rotated
from hfvision.items.extras import Extras
from hfvision.items.index_maps import ArrayMap
from hfvision.items.item import Clip, ImageWithCaptions, ImageWithLabel, Item, with_target
from hfvision.items.labels import Label
from hfvision.items.metainfo import IGNORE_INDEX
from hfvision.items.semantic import MaskTarget, Outline
from hfvision.items.targets import BoxTarget, Objects, RotatedBoxTarget, box_areas, clip_boxes, objects_of
from hfvision.items.tensors import to_numpy
from hfvision.items.window import Size
from hfvision.transforms.base import Transform
from hfvision.transforms.history import History
from hfvision.transforms.object_warping import swap_sides

_STILL_MODULES = ("_color", "_misc", "_augment", "_container", "_meta", "_type_conversion")
# torchvision fills a mask with 0, or with the image's fill. Values are lifted above both to tell new pixels apart.
_LIFT = 1000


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
    pixels = _pixels(image)
    if pixels.ndim == 4:
        return Clip(pixels, **details)
    if not isinstance(target, Mapping):
        return (ImageWithCaptions if isinstance(target, list) else ImageWithLabel)(pixels, target, **details)
    item, objects = ImageWithLabel(pixels, None, **details), None
    if "boxes" in target:
        boxes = _boxes(target["boxes"])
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


def _pixels(image: Any) -> np.ndarray:
    if hasattr(image, "getbands"):
        return np.atleast_3d(np.array(image))
    if (pixels := to_numpy(image)).dtype != np.uint8:
        raise TypeError(f"An item's image is uint8, not {pixels.dtype}. For floats, use Loader(normalize=...).")
    return np.moveaxis(pixels, -3, -1)


def _boxes(boxes: Any) -> np.ndarray:
    return to_numpy(ops.box_convert(boxes, out_fmt="xyxyr" if np.shape(boxes)[-1] > 4 else "xyxy"))


class FromTorchvision(Transform):
    """A torchvision v2 transform as a step. It ends a fused run, and its draws are seeded as ours are.

    The item keeps our rules: new pixels of a semantic mask get the ignore index, vanished objects are dropped,
    keypoints off the canvas get visibility 0, and a mirror swaps left and right.
    """

    def __init__(self, transform: Any) -> None:
        from torchvision.transforms import v2

        if not isinstance(transform, v2.Transform):
            raise TypeError(f"FromTorchvision takes a transform of torchvision.transforms.v2, not {transform!r}.")
        self.transform = transform

    def _geometric_step(self) -> str | None:
        """One of a kind that is not known to leave pixels in place counts too."""
        steps = [self.transform]
        for step in steps:
            steps += getattr(step, "transforms", ())
            library, _, module = type(step).__module__.rpartition(".")
            if library != "torchvision.transforms.v2" or module not in _STILL_MODULES:
                return type(step).__name__
        return None

    def _apply(self, item: Item[Any], rng: np.random.Generator) -> Item[Any]:
        import torch

        moving = self._geometric_step()
        image, sent = _send(item, bool(moving))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            image, received = self.transform(image, sent)
        pixels = _pixels(image)
        size = pixels.shape[-3], pixels.shape[-2]
        history = History.of(item).after_unknown(moving, size) if moving else item.history
        return item.replace(image=pixels, target=_receive(item.target, received, size), history=history)


def _send(item: Item[Any], moving: bool) -> tuple[Any, dict[str, Any]]:
    """Labels are sent as positions, to learn which objects a transform has kept."""
    import torch
    from torchvision import tv_tensors

    target, objects = item.target, objects_of(item.target)
    image, fields = to_tv_tensors(item)
    sent = {name: fields[name] for name in ("boxes", "masks") if objects is not None and name in fields}
    if objects is not None:
        sent["labels"] = torch.arange(len(objects))
    if not moving:
        return image, sent
    planes = {name: picture.to_array() for name, picture in getattr(target, "extras", Extras()).maps().items()}
    planes |= {"semantic": target.semantic} if isinstance(target, MaskTarget) else {}
    lifted = {
        name: np.moveaxis(np.atleast_3d(plane), 2, 0)[None, None].astype(np.int32) + _LIFT
        for name, plane in planes.items()
    }
    sent["planes"] = {name: tv_tensors.Mask(plane) for name, plane in lifted.items()}
    points = [
        np.empty((0, 2)) if objects is None or objects.keypoints is None else objects.keypoints[..., :2].reshape(-1, 2)
    ]
    points += [outline.points for outline in getattr(target, "polygons", None) or ()]
    if sum(map(len, points)):
        triangle = np.array(((0, 0), (1, 0), (0, 1))) * np.array(item.size[::-1]) / 4 + np.array(item.size[::-1]) / 3
        sent["points"] = tv_tensors.KeyPoints(
            np.concatenate([triangle, *points], dtype=np.float32), canvas_size=item.size
        )
    return image, sent


def _receive(target: Any, received: dict[str, Any], size: Size) -> Any:
    def plane(name: str, fill: int) -> ArrayMap:
        values = np.moveaxis(to_numpy(received["planes"][name])[0, 0], 0, 2) - _LIFT
        return ArrayMap(np.where(values < 0, fill, values).squeeze(2) if values.shape[2] == 1 else values.clip(0), fill)

    moved = "planes" in received
    points = to_numpy(received.get("points", np.zeros((3, 2)))).astype(np.float64)
    mirrored, points = bool(np.linalg.det(points[1:3] - points[0]) < 0), points[3:]
    changes: dict[str, Any] = {}
    if moved and hasattr(target, "extras"):
        changes["extras"] = target.extras | {name: plane(name, old.fill) for name, old in target.extras.maps().items()}
    if (objects := objects_of(target)) is not None:
        if objects is target:
            objects = objects.replace(**changes)
        objects, points = _receive_objects(objects, received, size, points if moved else None, mirrored)
    if not isinstance(target, MaskTarget):
        return objects if objects is not None else target.replace(**changes) if changes else target
    if moved:
        changes["semantic"] = plane("semantic", target.ignore_index)
        parts = np.split(points, np.cumsum([len(outline.points) for outline in target.polygons or ()])[:-1])
        changes["polygons"] = target.polygons and [
            Outline(old.label, new) for old, new in zip(target.polygons, parts, strict=True)
        ]
    return target.replace(instances=objects, **changes)


def _receive_objects(
    objects: Objects, received: dict[str, Any], size: Size, points: np.ndarray | None, mirrored: bool
) -> tuple[Objects, Any]:
    """The objects that are left, and the points that are not their keypoints."""
    if objects.keypoints is not None and points is not None:
        keypoints, count = objects.keypoints.copy(), objects.keypoints[..., 0].size
        moved, points = points[:count].reshape(keypoints[..., :2].shape), points[count:]
        keypoints[..., :2] = np.where(keypoints.any(axis=2, keepdims=True), moved, 0)
        keypoints[((moved < -0.5) | (moved >= np.subtract(size[::-1], 0.5))).any(axis=2), 2] = 0
        objects = objects.replace(keypoints=swap_sides(keypoints, objects.flip_pairs) if mirrored else keypoints)
    objects, boxes = objects[to_numpy(received["labels"])], _boxes(received["boxes"])
    boxes, shares = (clip_boxes(boxes, size), 1) if boxes.shape[1] == 4 else rotated.clip_rotated(boxes, size)
    masks = to_numpy(received["masks"]) == 1 if "masks" in received else None
    area = objects.area * box_areas(boxes) / np.maximum(box_areas(objects.boxes), 1e-12)
    return objects.replace(boxes=boxes, area=area, masks=masks, canvas_size=size)[box_areas(boxes) * shares > 0], points
