"""Steps that run a transform of albumentations or torchvision, or a function of Pillow images."""

import copy
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import PIL.Image

from hfvision import ops
from hfvision.data import rotated_boxes
from hfvision.data.extras import Extras
from hfvision.data.item import Item, Label
from hfvision.data.raster import ArrayRaster, Raster
from hfvision.data.targets import (
    BoxTarget,
    MaskTarget,
    Objects,
    Outline,
    RotatedBoxTarget,
    box_areas,
    clip_boxes,
    objects_of,
    with_objects,
)
from hfvision.render.fused_raster import NoPhotoError
from hfvision.render.objects import swap_sides
from hfvision.targets.registry import sample_kind
from hfvision.transforms.base import Context, ItemPart, Transform, from_pillow, seeded_globals, to_pillow
from hfvision.transforms.history import History
from hfvision.transforms.image_only_guard import has_places, is_flipped, reject_image_only_move
from hfvision.transforms.operations import reject_rotated_boxes, with_known_sides, with_pictures_as_rasters
from hfvision.transforms.tv_tensors import pixels_of, to_tv_tensors
from hfvision.utils import to_numpy
from hfvision.window import Size

if TYPE_CHECKING:
    from albumentations import BaseCompose, BasicTransform
    from torchvision.transforms import v2

__all__ = ["FromAlbumentations", "FromPIL", "FromTorchvision"]


# Libraries fill a mask with 0, or with the image's fill. Coordinates are lifted above both to tell new pixels apart.
_LIFT = 1000

_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_MASK_READERS = ("CropNonEmptyMaskIfExists", "MaskDropout", "ConstrainedCoarseDropout")
_NONLINEAR_NAMES = re.compile("Elastic|Distortion|Perspective|Piecewise|ThinPlate|GridShuffle")
_FAR_OUTSIDE = -1e4

_STILL_MODULES = ("_color", "_misc", "_augment", "_container", "_meta", "_type_conversion")

_POLICY_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_POLICY_METHOD = "_apply_image_or_video_transform"

_GEOMETRIC_NAMES = re.compile(
    r"\w*(Flip|Rotat|Affine|Perspective|Elastic|Crop|Resize|Augment|AugMix|mirror|flip|rotat)\w*"
)


def _make_probes(item: Item[Any], always_sources: bool = False) -> dict[str, np.ndarray]:
    """Make the probes that go through another library's transform with the image, to show where the pixels went.

    `sources` is (3, H, W) int32: one plane of coordinates for all masks. It has three channels, since those take an RGB
    fill. `points` is (P, 2) float32 x, y. Each is left out unless the target needs it.
    """
    target = item.target
    objects = objects_of(target)
    height, width = item.size
    probes = {}
    has_masks = objects is not None and (always_sources or objects.shapes is not None or objects.keypoints is not None)
    if has_masks or item.rasters or isinstance(target, MaskTarget):
        probes["sources"] = np.indices((1, height, width), np.int32)[:, 0] + _LIFT
    if objects is not None or isinstance(target, MaskTarget):
        points = [np.array(((0, 0), (1, 0), (0, 1))) * (width / 4, height / 4) + (width / 3, height / 3)]
        if objects is not None and objects.keypoints is not None:
            points.append(objects.keypoints[..., :2].reshape(-1, 2))
        points += [outline.points for outline in getattr(target, "polygons", None) or ()]
        probes["points"] = np.concatenate(points, dtype=np.float32)
    return probes


class _Motion:
    """What a transform did to the probes from `_make_probes`.

    `received` holds the transformed probes, the surviving `boxes`, and their former indices as `labels`.
    """

    def __init__(self, received: dict[str, Any], old_size: Size, size: Size) -> None:
        self._received = received
        self._size = size
        self._sources = to_numpy(received["sources"]) - _LIFT if "sources" in received else np.zeros((3, 0, 0), int)
        points = to_numpy(received.get("points", np.zeros((3, 2)))).astype(np.float64)
        self._axes = points[1:3] - points[0]
        self._points = points[3:]
        growth = _fit_growth(self._sources) or np.linalg.det(self._axes) * 16 / (old_size[0] * old_size[1])
        self._is_mirror = growth < 0
        self._growth = abs(growth)

    def move_item(self, item: Item[Any]) -> tuple[Any, dict[str, Raster]]:
        """Return the item's target and its further rasters, moved as the image was."""
        target = with_known_sides(item, item.target) if self._is_mirror else item.target
        return self._move_target(target), self._move_rasters(Extras(item._rasters)).stored

    def _move_target(self, target: Any) -> Any:
        if isinstance(target, Objects):
            return self._move_objects(target)
        if not hasattr(target, "extras"):
            return target
        extras = self._move_rasters(target.extras)
        if isinstance(target, Label):
            return target.replace(extras=extras)
        instances = None if target.instances is None else self._move_objects(target.instances)
        polygons = target.polygons and [Outline(label, self._take_points(points)) for label, points in target.polygons]
        return target.replace(
            semantic=self._move_raster(target.lazy_semantic), instances=instances, polygons=polygons, extras=extras
        )

    def _take_points(self, old: np.ndarray) -> np.ndarray:
        """Take the next moved points off the queue, in the shape of `old`."""
        moved, self._points = np.split(self._points, [old.size // 2])
        return moved.reshape(old.shape)

    def _move_plane(self, values: np.ndarray, fill: float) -> np.ndarray:
        moved = values[self._sources[1].clip(0), self._sources[2].clip(0)]
        moved[self._sources[0] != 0] = fill
        return moved

    def _move_raster(self, raster: Raster) -> Raster:
        return ArrayRaster(self._move_plane(raster.to_array(), raster.fill), raster.kind, raster.fill, raster.nodata)

    def _move_rasters(self, extras: Extras) -> Extras:
        return extras.map_rasters(lambda _, raster: self._move_raster(raster))

    def _move_keypoints(self, keypoints: np.ndarray) -> np.ndarray:
        last = np.subtract(self._size[::-1], 1)
        points = self._take_points(keypoints[..., :2])
        # Libraries turn a point as a pixel's corner, so one on the edge may end up just beyond it.
        inside = ((points >= -0.5) & (points <= last + 1.001)).all(axis=2, keepdims=True)
        # A keypoint that was cropped away may land on later padding, where it must stay invisible.
        is_shown = cv2.dilate((self._sources[0] == 0).view(np.uint8), np.ones((5, 5), np.uint8))
        columns, rows = np.moveaxis(np.nan_to_num(points).round().clip(0, last).astype(np.intp), 2, 0)
        inside &= is_shown[rows, columns, None] > 0
        is_labelled = keypoints.any(axis=2, keepdims=True)
        moved = keypoints.copy()
        moved[..., :2] = np.where(inside, np.minimum(points, last), points) * is_labelled
        moved[..., 2:] *= inside
        return moved

    def _move_objects(self, objects: Objects) -> Objects:
        objects = objects.replace(extras=self._move_rasters(objects.extras))
        if objects.keypoints is not None:
            keypoints = self._move_keypoints(objects.keypoints)
            objects = objects.replace(keypoints=swap_sides(keypoints, objects.flip_pairs if self._is_mirror else ()))
        objects = objects[self._received["labels"]]
        boxes = to_numpy(ops.as_boxes(self._received["boxes"]))
        if boxes.shape[1] == 4:
            boxes = clip_boxes(boxes, self._size)
            shares = np.ones(len(boxes))
        else:
            boxes, shares = rotated_boxes.clip_rotated(boxes, self._size)
        area = objects.area * box_areas(boxes) / np.maximum(box_areas(objects.boxes), 1e-12)
        masks = None
        if objects.masks is not None:
            masks = np.zeros((len(objects), *self._size), np.uint8)
            bounds = rotated_boxes.upright_bounds(boxes)
            refit = (bounds[:, :2] <= 0).any(axis=1) | (bounds[:, 2:] >= self._size[::-1]).any(axis=1)
            refit |= abs(self._axes[0, 1]) + abs(self._axes[1, 0]) > 1e-3
            for i, plane in enumerate(objects.masks):
                masks[i] = self._move_plane(plane, 0)
                if refit[i] and plane.any():
                    area[i] = masks[i].sum()
                    if boxes.shape[1] == 4 or not masks[i].any():
                        boxes[i, :4] = ops.masks_to_boxes(masks[i : i + 1])[0]
        moved = objects.replace(boxes=boxes, area=area, masks=masks, canvas_size=self._size)
        whole_areas = np.maximum(box_areas(objects.boxes) * self._growth, 1e-12)
        moved._shown = objects._shown * np.minimum(box_areas(boxes) / whole_areas, 1)
        return moved[box_areas(boxes) * shares > 0]


def _fit_growth(sources: np.ndarray) -> float:
    """Return the factor by which areas grew, under the best affine fit: negative for a mirror, and 0 if unknown."""
    step = max(min(sources.shape[1:]) // 32, 1)
    rows, columns = (indices * step for indices in np.nonzero(sources[0, ::step, ::step] == 0))
    places = np.column_stack((rows, columns, np.ones(len(rows))))
    fit, _, rank, _ = np.linalg.lstsq(places, sources[1:, rows, columns].T)
    shrinking = float(np.linalg.det(fit[:2])) if rank == 3 else 0
    return 1 / shrinking if abs(shrinking) > 1e-9 else 0


def _with_still_image(item: Item[Any], pixels: np.ndarray, name: str) -> Item[Any]:
    """Give the item the pixels from a step that is meant to leave them in place, and raise if they are flipped."""
    if has_places(item) and is_flipped(item.image, np.atleast_3d(pixels)):
        reject_image_only_move(item, name)
    return item.replace(image=pixels)


def _nested_steps(steps: Sequence[Any]) -> list[Any]:
    found = list(steps)
    for step in found:
        found += getattr(step, "transforms", ())
    return found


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
        steps = transform if isinstance(transform, Sequence) else [transform]
        if compose is not None:
            steps = compose.transforms
        if not all(isinstance(step, albumentations.BasicTransform | albumentations.BaseCompose) for step in steps):
            raise TypeError(f"FromAlbumentations takes a transform of albumentations, or a list, not {transform!r}.")
        self.transform = transform
        leaves = _nested_steps(steps)
        names = [type(step).__name__ for step in leaves]
        if reading := next((name for name in names if name in _MASK_READERS), None):
            raise TypeError(f"{reading} reads the mask, which FromAlbumentations does not hand over. Leave it out.")
        self._nonlinear = next((name for name in names if _NONLINEAR_NAMES.search(name)), None)
        still = albumentations.ImageOnlyTransform | albumentations.BaseCompose
        self._moving = next((type(step).__name__ for step in leaves if not isinstance(step, still)), None)
        stated = getattr(compose.processors.get("bboxes"), "params", None) if compose is not None else None
        limits = {name: getattr(stated, name) for name in _BOX_FILTERS if stated}
        targets = {
            "bbox_params": albumentations.BboxParams("pascal_voc", clip=True, **limits),
            "keypoint_params": albumentations.KeypointParams("xy", remove_invisible=False),
        }
        chance = 1.0 if compose is None else compose.p
        self._for_images = albumentations.Compose(copy.deepcopy(steps), p=chance)
        self._for_objects = albumentations.Compose(copy.deepcopy(steps), p=chance, **targets) if self._moving else None

    def __repr__(self) -> str:
        return f"FromAlbumentations({self.transform!r})"

    def _geometric_name(self) -> str | None:
        return self._moving

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        if len(item.lazy_image.shape) != 3:
            raise TypeError(f"FromAlbumentations takes one image, and cannot serve a {type(item).__name__}.")
        if self._nonlinear:
            reject_rotated_boxes(item, self._nonlinear)
        sent = {}
        if self._moving:
            item = with_pictures_as_rasters(item)
            sent = _to_albumentations(item)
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
            return _with_still_image(item, pixels, repr(self))
        size = (pixels.shape[0], pixels.shape[1])
        target = item.target
        rasters = item._rasters
        if sent:
            target, rasters = _Motion(_from_albumentations(item, sent, result), item.size, size).move_item(item)
        history = History.of(item).after_unknown(self._moving, size)
        return item.replace(image=pixels, target=target, history=history, rasters=rasters)


def _append_indices(rows: np.ndarray) -> np.ndarray:
    """Append each row's index, which albumentations passes through, to show which rows survive."""
    return np.column_stack((rows, np.arange(len(rows)))).astype(np.float32)


def _to_albumentations(item: Item[Any]) -> dict[str, np.ndarray]:
    """Return the targets to send to albumentations. Rotated boxes go as their corners, after the other points."""
    probes = _make_probes(item, always_sources=True)
    objects = objects_of(item.target)
    sent = {"mask": np.dstack(list(probes["sources"].astype(np.float32)))} if "sources" in probes else {}
    if "points" in probes:
        corners = objects.corners.reshape(-1, 2) - 0.5 if isinstance(objects, RotatedBoxTarget) else np.zeros((0, 2))
        sent["keypoints"] = _append_indices(np.concatenate((probes["points"], corners)))
        sent["bboxes"] = _append_indices(objects.boxes if isinstance(objects, BoxTarget) else np.zeros((0, 4)))
    return sent


def _from_albumentations(item: Item[Any], sent: dict[str, np.ndarray], result: dict[str, Any]) -> dict[str, Any]:
    received = {"sources": np.moveaxis(np.rint(result["mask"]).astype(np.int32), 2, 0)} if "mask" in sent else {}
    if "keypoints" not in sent:
        return received
    points = np.full((len(sent["keypoints"]), 2), _FAR_OUTSIDE)
    found = np.reshape(result["keypoints"], (-1, 3))
    if len(found) > len(points):
        raise ValueError("A reflecting border has repeated the objects. Give border_mode=cv2.BORDER_CONSTANT.")
    points[found[:, 2].astype(np.intp)] = found[:, :2]
    if isinstance(objects := objects_of(item.target), RotatedBoxTarget):
        points, corners = np.split(points, [len(points) - 4 * len(objects)])
        kept = np.flatnonzero((corners.reshape(-1, 8) != _FAR_OUTSIDE).all(axis=1))
        boxes = rotated_boxes.from_corners(corners.reshape(-1, 4, 2)[kept] + 0.5)
    else:
        boxes, kept = np.split(np.reshape(result["bboxes"], (-1, 5)), [4], axis=1)
    return received | {"points": points, "boxes": boxes, "labels": kept.ravel().astype(np.intp)}


class FromTorchvision(Transform):
    """Run a torchvision v2 transform as a step, seeded for each sample and not fused.

    Targets follow hfvision's rules: new pixels of a semantic mask get the ignore index, boxes are fitted to rotated or
    cut masks, vanished objects are dropped, keypoints off the canvas get visibility 0, and a mirror swaps left and
    right keypoints.

    torchvision still decides where a mask is sampled and where a keypoint lands, which differs from hfvision by up to
    half a source pixel, and which labels its edge padding mirrors.

    Args:
        transform: A transform from `torchvision.transforms.v2`. It must keep the image's dtype, so leave out `ToDtype`
            and `Normalize`.

    Example:
        ```python
        from torchvision.transforms import v2

        inverted = T.FromTorchvision(v2.RandomInvert(p=0.5))(image, rng=0)
        ```
    """

    _image_only = False

    def __init__(self, transform: "v2.Transform") -> None:
        from torchvision.transforms import v2

        if not isinstance(transform, v2.Transform):
            raise TypeError(f"FromTorchvision takes a transform of torchvision.transforms.v2, not {transform!r}.")
        self.transform = transform

    def _for_part(self, part: ItemPart) -> Transform:
        adapted = copy.copy(self)
        adapted._image_only = part == "image"
        return adapted

    def _geometric_name(self) -> str | None:
        """Name the first step that is not known to leave pixels in place."""
        for step in _nested_steps([self.transform]):
            library, _, module = type(step).__module__.rpartition(".")
            if library != "torchvision.transforms.v2" or module not in _STILL_MODULES:
                return type(step).__name__
        return None

    def _for_rasters(self, item: Item[Any]) -> "v2.Transform":
        """Return the transform, or a copy in which RandAugment and its kin also move the item's rasters."""
        from torchvision.transforms import v2

        kinds = v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix
        if not any(isinstance(step, kinds) for step in _nested_steps([self.transform])):
            return self.transform
        transform = copy.deepcopy(self.transform)
        for step in _nested_steps([transform]):
            if isinstance(step, kinds):
                if isinstance(step, v2.AugMix) or not hasattr(step, _POLICY_METHOD):  # AugMix blends several warps
                    reject_image_only_move(item, f"torchvision's {type(step).__name__}")
                step.forward = partial(_run_policy, step)
        return transform

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        import torch

        if moving := self._geometric_name():
            item = with_pictures_as_rasters(item)
        target = item.target
        if moving and sample_kind(item).has_geometry and not isinstance(target, Objects | MaskTarget):
            raise TypeError(f"torchvision's {moving} cannot move the target of a {type(item).__name__}.")
        rasters = item._rasters
        image, sent = _to_torchvision(item, bool(moving), sends_objects=not self._image_only)
        transform = self._for_rasters(item) if sent.keys() == {"sources"} else self.transform
        received: dict[str, Any] = {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(context.rng.integers(2**63)))
            if sent:
                image, received = transform(image, sent)
            else:
                image = transform(image)
        pixels = pixels_of(image, item.lazy_image.dtype)
        size = pixels.shape[-3], pixels.shape[-2]
        if not moving and has_places(item) and is_flipped(item.image, pixels):
            reject_image_only_move(item, repr(self.transform))
        if received and moving:
            if "sources" in received:
                received["sources"] = received["sources"][0]
            target, rasters = _Motion(received, item.size, size).move_item(item)
        elif received and (objects := objects_of(target)) is not None:
            target = with_objects(target, objects[received["labels"]])
        history = History.of(item).after_unknown(moving, size) if moving else item.history
        return item.replace(image=pixels, target=target, history=history, rasters=rasters)


def _run_policy(policy: Any, image: Any, sent: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Run RandAugment or one of its kin, which refuse masks, and repeat each of its warps on the `sources`."""
    from torchvision import tv_tensors
    from torchvision.transforms import InterpolationMode

    operate = partial(getattr(type(policy), _POLICY_METHOD), policy)
    sources = sent["sources"].float()

    def operate_on_both(pixels: Any, name: str, magnitude: float, **options: Any) -> Any:
        nonlocal sources
        if name in _POLICY_WARPS:
            sources = operate(sources, name, magnitude, interpolation=InterpolationMode.NEAREST, fill={"others": 0})
        return operate(pixels, name, magnitude, **options)

    setattr(policy, _POLICY_METHOD, operate_on_both)
    image = type(policy).forward(policy, image)
    return image, {"sources": tv_tensors.Mask(sources.int())}


def _to_torchvision(item: Item[Any], moving: bool, sends_objects: bool) -> tuple[Any, dict[str, Any]]:
    """Return the inputs for torchvision. Each object's index stands in for its label, to show which ones survive."""
    import torch
    from torchvision import tv_tensors

    target = item.target
    objects = objects_of(item.target)
    plain = item if objects is None else item.replace(target=with_objects(target, objects.replace(masks=None)))
    image, fields = to_tv_tensors(plain)
    sent: dict[str, Any] = {}
    if objects is not None and sends_objects:
        sent |= {"boxes": fields["boxes"], "labels": torch.arange(len(objects))}
    if not moving:
        return image, sent
    probes = _make_probes(item)
    if "sources" in probes:
        # torchvision filters masks along with the labels if their lengths match, so make the lengths differ.
        copies = 2 if objects is not None and len(objects) == 1 else 1
        sent["sources"] = tv_tensors.Mask(probes["sources"][None].repeat(copies, axis=0))
    if "points" in probes:
        sent["points"] = tv_tensors.KeyPoints(probes["points"], canvas_size=item.size)
    return image, sent


class FromPIL(Transform):
    """Run a function of Pillow images, such as one of timm's, as a step. It is not fused.

    The global generators of Python, NumPy and torch are seeded for each sample while the function runs. The target
    cannot follow the pixels. If the item has boxes, masks or further rasters, a function therefore raises an error when
    it changes the size, when it flips the image, or when its name says that it moves pixels, as "RandomAffine" does.

    Args:
        function: A function that takes a Pillow image and returns one.

    Example:
        ```python
        import PIL.ImageOps

        inverted = T.FromPIL(PIL.ImageOps.invert)(image)
        ```
    """

    def __init__(self, function: Callable[[PIL.Image.Image], PIL.Image.Image]) -> None:
        if not callable(function):
            raise TypeError(f"FromPIL takes a function of a Pillow image, not {function!r}.")
        self.function = function
        found = _GEOMETRIC_NAMES.search(getattr(function, "__name__", None) or repr(function))
        self._moving = found and found[0]

    def __repr__(self) -> str:
        return f"FromPIL({self.function!r})"

    def _geometric_name(self) -> str | None:
        return self._moving

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        if len(item.lazy_image.shape) != 3:
            raise TypeError(f"FromPIL takes one image, and cannot serve a {type(item).__name__}.")
        if item.lazy_image.kind != "photo":
            raise NoPhotoError("FromPIL", item.lazy_image)
        with seeded_globals(context.rng):
            result = self.function(to_pillow(item.image))
        if not isinstance(result, PIL.Image.Image):
            raise TypeError(
                f"The function of FromPIL must return a Pillow image, not a {type(result).__name__}. Leave out "
                "ToTensor and Normalize, and give Loader(normalize=)."
            )
        pixels = from_pillow(result)
        size = pixels.shape[0], pixels.shape[1]
        name = self._moving or "The function of FromPIL"
        if not (self._moving or size != item.size):
            return _with_still_image(item, pixels, name)
        item = with_pictures_as_rasters(item)
        if size == item.size or not isinstance(item.target, Label) or item._rasters:
            reject_image_only_move(item, name)  # a label sees for itself that its rasters no longer fit
        return item.replace(image=pixels, history=History.of(item).after_unknown(name, size))
