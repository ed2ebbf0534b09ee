"""The public operations for `Transform.plan`, and how an item records operations."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from hfvision.data.item import Deferred, FrameTargets, Item
from hfvision.data.raster import IMAGE_KINDS, Raster
from hfvision.data.targets import Objects, RotatedBoxTarget, objects_of, with_objects
from hfvision.render.batch_plan import MATRIX, ColorStep
from hfvision.render.chain import Chain
from hfvision.render.colors import ColorOperation
from hfvision.render.fused_raster import Operation, warp_raster, with_operations
from hfvision.render.image_filters import Rescaling
from hfvision.render.warps import Matrix, Warp, determinant
from hfvision.targets.base import TargetKind, map_extras, target_extras
from hfvision.targets.registry import sample_kind
from hfvision.transforms import arguments
from hfvision.transforms.arguments import InterpolationLike
from hfvision.transforms.history import History
from hfvision.utils import to_numpy
from hfvision.window import Size


class _WarpedTarget(Deferred[Any]):
    def __init__(self, source: Any, chain: Chain, kind: TargetKind) -> None:
        super().__init__(chain.size, partial(kind.warp, source, chain))
        self.source = source
        self.chain = chain
        self.kind = kind


def apply_operations(item: Item[Any], operations: Iterable[Operation]) -> Item[Any]:
    """Record the operations on the item's image, target, rasters and history. Nothing is computed yet."""
    operations = tuple(operations)
    if not operations:
        return item
    if item._is_draft and (draft := cast(Any, item).with_operations(operations)) is not None:
        return draft
    target = item.lazy_target  # which completes a draft
    image = with_operations(item.lazy_image, operations)
    warps = tuple([operation.for_targets for operation in operations if isinstance(operation, Warp)])
    target = _warp_target(item, warps) if warps else target
    moved = item._moved(image, target, History.of(item).then(operations, image.size))
    return moved._with_rasters(lambda _, raster: follow_image(raster, operations)) if item._rasters else moved


def follow_image(raster: Raster, operations: Sequence[Operation]) -> Raster:
    """Apply the image's warps to a further raster. A second image is also padded and rescaled as the first is."""
    if raster.kind in IMAGE_KINDS:
        return with_operations(raster, (step for step in operations if isinstance(step, Warp | Rescaling)))
    warps = tuple(step.for_targets for step in operations if isinstance(step, Warp))
    return warp_raster(raster, Chain(raster.size, warps)) if warps else raster


def _warp_target(item: Item[Any], warps: tuple[Warp, ...]) -> Any:
    target = item.lazy_target
    if isinstance(target, _WarpedTarget):
        source = target.source
        kind = target.kind
        chain = target.chain.then(*warps)
    else:
        kind = sample_kind(item)
        if not kind.has_geometry and not target_extras(item.target).stored:
            return item.target
        source = with_pictures_as_rasters(item).target
        chain = Chain(item.size, warps)
        if not kind.has_geometry:
            return kind.warp(source, chain)
    return _WarpedTarget(with_known_sides(item, source) if determinant(chain.matrix) < 0 else source, chain, kind)


def _unwarped_objects(item: Item[Any]) -> Objects | None:
    """Return the item's objects as they are before the warps that wait, which saves computing those."""
    target = item.lazy_target.source if isinstance(item.lazy_target, _WarpedTarget) else item.target
    return objects_of(target[0] if isinstance(target, FrameTargets) else target)


def can_mirror(item: Item[Any]) -> bool:
    """Tell whether it is known which of the item's keypoints, if any, a mirror swaps."""
    objects = None if item._is_draft else _unwarped_objects(item)
    if objects is None or objects.keypoints is None or objects.flip_pairs or objects.keypoints.shape[1] < 2:
        return True
    metainfo = item.metainfo
    if metainfo is None or len(metainfo.keypoint_names) != objects.keypoints.shape[1]:
        return False
    return bool(metainfo.flip_pairs) or not ("flip_pairs" in metainfo.unknown or _name_a_side(*metainfo.keypoint_names))


@lru_cache(16)
def _name_a_side(*names: str) -> bool:
    return any(re.search("(?<![a-z])(left|right)|Left|Right|LEFT|RIGHT", name) for name in names)


def reject_unknown_sides(item: Item[Any]) -> None:
    """Raise ValueError if a mirror would leave the item's left keypoints on the right."""
    if not can_mirror(item):
        raise ValueError(
            f"The poses of {item.key!r} cannot be mirrored, since it is not known which keypoints are left and right. "
            "Leave the flip out, or give the pairs: as flip_idx in a YOLO dataset's YAML file, as names such as "
            "left_eye and right_eye, or with target.replace(flip_pairs=[(1, 2), ...]) in an earlier step. If the "
            "points have no sides, give flip_idx: [0, 1, 2, ...] or flip_pairs=[(0, 0)]."
        )


def with_known_sides(item: Item[Any], target: Any) -> Any:
    """Return the item's `target` for a mirror. If it has no pairs of keypoints, it gets those of the metainfo."""
    if isinstance(target, FrameTargets):
        return FrameTargets([with_known_sides(item, frame) for frame in target], target.canvas_size)
    objects = objects_of(target)
    if objects is None or objects.keypoints is None or objects.flip_pairs:
        return target
    reject_unknown_sides(item)
    if item.metainfo and item.metainfo.flip_pairs and objects.keypoints.shape[1] > 1:
        return with_objects(target, objects._fitted(flip_pairs=item.metainfo.flip_pairs))
    return target


def with_pictures_as_rasters(item: Item[Any]) -> Item[Any]:
    """Prepare an item for a move: a Pillow image or a tensor of its size in its target's extras becomes a raster."""

    def convert(target: Any) -> Any:
        return map_extras(target, lambda extras: extras.pictures_as_arrays(item.size, item.key))

    target = item.target
    if isinstance(target, FrameTargets):
        frames = list(map(convert, target))
        return item if all(map(operator.is_, frames, target)) else item.replace(target=frames)
    converted = convert(target)
    return item if converted is target else item.replace(target=converted)


def reject_rotated_boxes(item: Item[Any], name: str) -> None:
    """Raise TypeError if the item has rotated boxes, which the nonlinear warp `name` would bend."""
    if isinstance(_unwarped_objects(item), RotatedBoxTarget):
        raise TypeError(
            f"{name} cannot serve the rotated boxes of a {type(item).__name__}, since it is nonlinear. "
            "Put it before the step that makes them, or use target.to_upright()."
        )


class AffineWarp(Warp):
    """An operation for `Transform.plan` that maps the image and its target onto a new canvas.

    It shares one resampling with the geometric transforms around it.

    Args:
        matrix: A (2, 3) matrix, or a (3, 3) one whose last row is (0, 0, 1). It takes the old (x, y, 1) to the new (x,
            y), in pixels. Pixel i spans i to i + 1, so a mirror is `[[-1, 0, width], [0, 1, 0]]`.
        size: The (height, width) of the new canvas. Whatever lands outside it is cut off.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """

    def __init__(
        self,
        matrix: ArrayLike,
        size: int | Sequence[int],
        interpolation: InterpolationLike = "bilinear",
        antialias: bool = True,
        fill: arguments.FillArgument = 0,
    ) -> None:
        values = to_numpy(matrix).astype(np.float64)
        rows = values[:2] if values.shape == (3, 3) and np.allclose(values[2], (0, 0, 1), 0, 1e-12) else values
        if rows.shape != (2, 3) or not np.isfinite(rows).all() or abs(np.linalg.det(rows[:, :2])) < 1e-12:
            raise ValueError(f"matrix must be an affine map of shape (2, 3) with an inverse, not {values.tolist()}.")
        sampling = arguments.interpolation(interpolation), antialias, arguments.fill(fill)
        super().__init__(Matrix(*rows.ravel().tolist()), arguments.size(size), *sampling)

    def inverted(self, old_size: Size) -> Warp:
        return Warp(self.inverse, old_size)


class ColorMatrix(ColorOperation):
    """An operation for `Transform.plan` that mixes the channels of each pixel.

    It shares one pass over the pixels with the colour transforms around it.

    Args:
        matrix: A (3, 3) matrix that takes (red, green, blue) to the new values, or a (3, 4) one whose last column holds
            offsets on the scale of 0 to 255. Results are rounded and clamped. A grey image uses the first row.
    """

    def __init__(self, matrix: ArrayLike) -> None:
        values = to_numpy(matrix).astype(np.float64)
        if values.shape not in ((3, 3), (3, 4)) or not np.isfinite(values).all():
            raise ValueError(f"matrix must hold finite numbers in shape (3, 3) or (3, 4), not {values.tolist()}.")
        self._values = np.pad(values, ((0, 0), (0, 4 - values.shape[1]))).ravel().tolist()

    def step(self) -> ColorStep:
        return ColorStep(MATRIX, self._values)


class ColorFunction(ColorOperation):
    """An operation for `Transform.plan` that changes each pixel by a function of its own value.

    The function runs when the pixels are computed, and only on the part of the image that is visible by then.

    Args:
        function: A function from (h, w, C) uint8 pixels to the same shape and dtype. It may get any part of the image,
            so it must not depend on a pixel's neighbours or position. Draw random numbers in `plan`, not here.
    """

    is_smooth = False

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        if not callable(function):
            raise TypeError(f"ColorFunction takes a function of pixels, not a {type(function).__name__}.")
        self._function = function

    def apply(self, pixels: np.ndarray) -> None:
        result = np.atleast_3d(self._function(pixels))
        if (result.shape, result.dtype) != (pixels.shape, pixels.dtype):
            raise ValueError(f"A ColorFunction must return uint8 {pixels.shape}, not {result.dtype} {result.shape}.")
        pixels[...] = result
