"""The public operations for `Transform.plan`, and how an item records operations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike

from hfvision.data.item import Deferred, Item
from hfvision.data.raster import IMAGE_KINDS, Raster
from hfvision.data.targets import RotatedBoxTarget, objects_of
from hfvision.errors import warn
from hfvision.render.batch_plan import MATRIX, ColorStep
from hfvision.render.chain import Chain
from hfvision.render.colors import ColorOperation
from hfvision.render.filters import Rescaling
from hfvision.render.fused_raster import Operation, warp_raster, with_operations
from hfvision.render.warps import Matrix, Warp, determinant
from hfvision.targets.base import TargetKind, target_extras
from hfvision.targets.registry import sample_kind
from hfvision.transforms import arguments
from hfvision.transforms.arguments import InterpolationLike
from hfvision.transforms.history import History
from hfvision.utils import is_tensor, to_numpy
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
    image = with_operations(item.lazy_image, operations)
    warps = tuple([operation.for_targets for operation in operations if isinstance(operation, Warp)])
    target = _warp_target(item, warps) if warps else item.lazy_target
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
    if item.metainfo and item.metainfo.unknown and any(determinant(warp.matrix) < 0 for warp in warps):
        warn_if_sides_are_unknown(item)
    if isinstance(target, _WarpedTarget):
        return _WarpedTarget(target.source, target.chain.then(*warps), target.kind)
    target = item.target
    kind = sample_kind(item)
    extras = target_extras(target).stored
    _warn_of_pictures_left_behind(extras, item.size)
    if kind.has_geometry:
        return _WarpedTarget(target, Chain(item.size, warps), kind)
    return kind.warp(target, Chain(item.size, warps)) if extras else target


def warn_if_sides_are_unknown(item: Item[Any]) -> None:
    """Warn, for an item that is being mirrored, if its left and right keypoints are not known."""
    if item.metainfo and "flip_pairs" in item.metainfo.unknown:
        warn(
            "A flip swaps no keypoints, since the dataset does not tell which are left and right. Add flip_idx to its "
            "YAML file or name them in its categories, and build again. Otherwise leave the flip out."
        )


def _warn_of_pictures_left_behind(extras: dict[str, Any], size: Size) -> None:
    for name, value in extras.items():
        if not isinstance(value, np.ndarray) and (
            value.size[::-1] == size
            if isinstance(value, PIL.Image.Image)
            else is_tensor(value) and value.shape[-2:] == size
        ):
            warn(
                f"The extra {name!r} has the image's size, but does not move with it. Give it as an (H, W) NumPy array."
            )


def reject_rotated_boxes(item: Item[Any], name: str) -> None:
    """Raise TypeError if the item has rotated boxes, which the nonlinear warp `name` would bend."""
    target = item.lazy_target.source if isinstance(item.lazy_target, _WarpedTarget) else item.target
    if isinstance(objects_of(target), RotatedBoxTarget):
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
