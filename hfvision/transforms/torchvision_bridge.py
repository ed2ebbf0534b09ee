"""A torchvision v2 transform as a step."""

import copy
from typing import Any

import numpy as np

from hfvision import ops
from hfvision.errors import warn
from hfvision.items import rotated
from hfvision.items.item import Item, Label
from hfvision.items.objects import Objects, box_areas, clip_boxes, objects_of, with_objects
from hfvision.items.rasters import Raster
from hfvision.items.semantic import MaskTarget, Outline
from hfvision.items.tensors import to_numpy
from hfvision.pipeline.context import Context
from hfvision.pipeline.history import History
from hfvision.pipeline.operations import warn_if_sides_are_unknown
from hfvision.pipeline.transform import Part, Transform
from hfvision.pipeline.tv_tensors import pixels_of, to_tv_tensors
from hfvision.render.object_warping import swap_sides
from hfvision.targets.table import sample_kind
from hfvision.window import Size

__all__ = ["FromTorchvision"]

_STILL_MODULES = ("_color", "_misc", "_augment", "_container", "_meta", "_type_conversion")
# torchvision fills a mask with 0, or with the image's fill. Coordinates are lifted above both to tell new pixels apart.
_LIFT = 1000


class FromTorchvision(Transform):
    """A torchvision v2 transform as a step. It is not fused, and its draws are seeded as ours are.

    New pixels of a semantic mask get the ignore index, boxes are fitted to turned or cut masks, vanished objects are
    dropped, keypoints off the canvas get visibility 0, and a mirror swaps left and right.
    """

    _image_only = False

    def __init__(self, transform: Any) -> None:
        from torchvision.transforms import v2

        if not isinstance(transform, v2.Transform):
            raise TypeError(f"FromTorchvision takes a transform of torchvision.transforms.v2, not {transform!r}.")
        self.transform = transform

    def _given(self, part: Part) -> Transform:
        adapted = copy.copy(self)
        adapted._image_only = part == "image"
        return adapted

    def _steps(self) -> list[Any]:
        steps = [self.transform]
        for step in steps:
            steps += getattr(step, "transforms", ())
        return steps

    def _geometric_name(self) -> str | None:
        """One of a kind that is not known to leave pixels in place counts too."""
        for step in self._steps():
            library, _, module = type(step).__module__.rpartition(".")
            if library != "torchvision.transforms.v2" or module not in _STILL_MODULES:
                return type(step).__name__
        return None

    def _takes_only_images(self) -> bool:
        """RandAugment and its kin refuse masks."""
        from torchvision.transforms import v2

        policies = v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix
        return any(isinstance(step, policies) for step in self._steps())

    def _without_rasters(self, label: Label, is_resized: bool) -> Label:
        """Those that a step for the image alone does not move. In the hook for the image, the target stays as it is."""
        rasters = label.extras.rasters()
        if not rasters or (self._image_only and not is_resized):
            return label
        names = ", ".join(map(repr, rasters))
        warn(f"Left out the extra {names}, which torchvision's automatic augmentations cannot move.")
        return label.replace(extras={name: value for name, value in label.extras.stored.items() if name not in rasters})

    def _apply(self, item: Item[Any], context: Context) -> Item[Any]:
        import torch

        moving, target = self._geometric_name(), item.target
        if moving and sample_kind(item).has_geometry and not isinstance(target, Objects | MaskTarget):
            raise TypeError(f"torchvision's {moving} cannot move the target of a {type(item).__name__}.")
        leaves_label = isinstance(target, Label) and self._takes_only_images()
        image, sent = _send(item, bool(moving) and not leaves_label, sends_objects=not self._image_only)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(context.rng.integers(2**63)))
            image, received = self.transform(image, sent) if sent else (self.transform(image), {})
        pixels = pixels_of(image)
        size = pixels.shape[-3], pixels.shape[-2]
        if leaves_label:
            target = self._without_rasters(target, size != item.size)
        elif received and moving:
            motion = _Motion(received, size)
            target = motion.moved(target)
            if motion.is_mirror:
                warn_if_sides_are_unknown(item)
        elif received:
            target = _kept(target, received)
        history = History.of(item).after_unknown(moving, size) if moving else item.history
        return item.replace(image=pixels, target=target, history=history)


def _send(item: Item[Any], moving: bool, sends_objects: bool) -> tuple[Any, dict[str, Any]]:
    """Labels go as positions, to learn which objects stay. Masks go as one plane of coordinates for them all."""
    import torch
    from torchvision import tv_tensors

    target, objects, (height, width) = item.target, objects_of(item.target), item.size
    plain = item if objects is None else item.replace(target=with_objects(target, objects.replace(masks=None)))
    image, fields = to_tv_tensors(plain)
    sent: dict[str, Any] = {}
    if objects is not None and sends_objects:
        sent |= {"boxes": fields["boxes"], "labels": torch.arange(len(objects))}
    if not moving:
        return image, sent
    has_masks = objects is not None and objects.shapes is not None
    if has_masks or isinstance(target, MaskTarget) or sample_kind(item).extras(target).rasters():
        # Three channels take an RGB fill. A first axis that is not as long as the labels is never filtered with them.
        planes = np.indices((1, height, width), np.int32)[None, :, 0] + _LIFT
        sent["sources"] = tv_tensors.Mask(planes.repeat(2 if objects is not None and len(objects) == 1 else 1, axis=0))
    if objects is not None or isinstance(target, MaskTarget):
        points = [np.array(((0, 0), (1, 0), (0, 1))) * (width / 4, height / 4) + (width / 3, height / 3)]
        points += [] if objects is None or objects.keypoints is None else [objects.keypoints[..., :2].reshape(-1, 2)]
        points += [outline.points for outline in getattr(target, "polygons", None) or ()]
        sent["points"] = tv_tensors.KeyPoints(np.concatenate(points, dtype=np.float32), canvas_size=item.size)
    return image, sent


def _kept(target: Any, received: dict[str, Any]) -> Any:
    objects = objects_of(target)
    assert objects is not None
    return with_objects(target, objects[received["labels"]])


class _Motion:
    """What a transform did to the things that `_send` gave it."""

    def __init__(self, received: dict[str, Any], size: Size) -> None:
        self._received, self._size = received, size
        self._sources = to_numpy(received["sources"])[0] - _LIFT if "sources" in received else np.zeros((3, 0, 0), int)
        points = to_numpy(received.get("points", np.zeros((3, 2)))).astype(np.float64)
        self._axes, self._points = points[1:3] - points[0], points[3:]
        self.is_mirror = np.linalg.det(self._axes) < 0

    def moved(self, target: Any) -> Any:
        extras = target.extras | {name: self._map(raster) for name, raster in target.extras.rasters().items()}
        if isinstance(target, Label):
            return target.replace(extras=extras)
        if isinstance(target, Objects):
            return self._objects(target.replace(extras=extras))
        instances = None if target.instances is None else self._objects(target.instances)
        polygons = target.polygons and [Outline(label, self._next(points)) for label, points in target.polygons]
        return target.replace(
            semantic=self._map(target.lazy_semantic), instances=instances, polygons=polygons, extras=extras
        )

    def _next(self, old: np.ndarray) -> np.ndarray:
        """The moved points that follow, in the shape of the old ones."""
        moved, self._points = np.split(self._points, [old.size // 2])
        return moved.reshape(old.shape)

    def _plane(self, values: np.ndarray, fill: float) -> np.ndarray:
        moved = values[self._sources[1].clip(0), self._sources[2].clip(0)]
        moved[self._sources[0] != 0] = fill
        return moved

    def _map(self, raster: Raster) -> Raster:
        return raster.with_values(self._plane(raster.to_array(), raster.fill))

    def _objects(self, objects: Objects) -> Objects:
        last = np.subtract(self._size[::-1], 1)
        if objects.keypoints is not None:
            keypoints, points = objects.keypoints.copy(), self._next(objects.keypoints[..., :2])
            # torchvision turns a point as a pixel's corner, so one on the edge may end up just beyond it.
            inside = ((points >= -0.5) & (points <= last + 1.001)).all(axis=2, keepdims=True)
            is_labelled = keypoints.any(axis=2, keepdims=True)
            keypoints[..., :2] = np.where(inside, np.minimum(points, last), points) * is_labelled
            keypoints[..., 2:] *= inside
            objects = objects.replace(keypoints=swap_sides(keypoints, objects.flip_pairs if self.is_mirror else ()))
        objects, boxes = objects[self._received["labels"]], to_numpy(ops.as_boxes(self._received["boxes"]))
        boxes, shares = (
            (clip_boxes(boxes, self._size), 1) if boxes.shape[1] == 4 else rotated.clip_rotated(boxes, self._size)
        )
        area = objects.area * box_areas(boxes) / np.maximum(box_areas(objects.boxes), 1e-12)
        masks = None if objects.masks is None else np.zeros((len(objects), *self._size), np.uint8)
        if masks is not None and objects.masks is not None:
            bounds = boxes if boxes.shape[1] == 4 else rotated.upright_bounds(boxes)
            refit = (bounds[:, :2] <= 0).any(axis=1) | (bounds[:, 2:] >= last + 1).any(axis=1)
            refit |= abs(self._axes[0, 1]) + abs(self._axes[1, 0]) > 1e-3
            for i, plane in enumerate(objects.masks):
                masks[i] = self._plane(plane, 0)
                if refit[i] and plane.any():
                    area[i] = masks[i].sum()
                    if boxes.shape[1] == 4 or not masks[i].any():
                        boxes[i, :4] = ops.masks_to_boxes(masks[i : i + 1])[0]
        moved = objects.replace(boxes=boxes, area=area, masks=masks, canvas_size=self._size)
        return moved[box_areas(boxes) * shares > 0]
