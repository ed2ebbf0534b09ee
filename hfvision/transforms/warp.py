"""Transforms that mirror, turn, shear and distort the image."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np

from hfvision.data.item import ClipWithTargets, ImageWithBoxes, ImageWithMasks, Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.targets import BoxTarget, all_objects, with_all_objects
from hfvision.errors import share
from hfvision.render import warps
from hfvision.render.warps import Matrix, Warp, scale_and_shift
from hfvision.targets.registry import with_target
from hfvision.transforms import arguments
from hfvision.transforms.arguments import FillArgument, InterpolationLike
from hfvision.transforms.base import Context, Geometric
from hfvision.transforms.operations import can_mirror, reject_rotated_boxes, reject_unknown_sides
from hfvision.window import Size

__all__ = [
    "ElasticTransform",
    "RandomAffine",
    "RandomHorizontalFlip",
    "RandomPerspective",
    "RandomRotate90",
    "RandomRotation",
    "RandomVerticalFlip",
]


_INWARDS = np.array(((1, 1), (-1, 1), (-1, -1), (1, -1)))
_MOST_ELASTIC_SIDE = 2**15 - 2  # OpenCV's limit


class _RandomFlip(Geometric):
    # The recipes' flips pass over poses whose sides are not known.
    _is_optional = False

    def __init__(self, p: float = 0.5) -> None:
        self.p = share(p, "p")

    def _draw(self, item: Item[Any], context: Context) -> bool:
        is_drawn = context.rng.random() < self.p
        if self._is_optional:
            return is_drawn and can_mirror(item)
        if self.p:
            reject_unknown_sides(item)  # whatever the draw
        return is_drawn


class RandomHorizontalFlip(_RandomFlip):
    """Mirror the image and its target from left to right, at random.

    Left and right keypoints swap places, as the target's `flip_pairs` say. Poses whose pairs are not known raise an
    error. For points that have no sides, give `flip_pairs=[(0, 0)]`.

    Args:
        p: The probability of applying the transform.
    """

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        return [Warp(scale_and_shift(-1, 1, item.size[1], 0), item.size)] if self._draw(item, context) else []


class RandomVerticalFlip(_RandomFlip):
    """Mirror the image and its target from top to bottom, at random.

    Keypoints are treated as by `RandomHorizontalFlip`.

    Args:
        p: The probability of applying the transform.
    """

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        return [Warp(scale_and_shift(1, -1, 0, item.size[0]), item.size)] if self._draw(item, context) else []


class RandomRotate90(Geometric):
    """Rotate by 0, 90, 180 or 270 degrees, chosen at random.

    The canvas rotates too, so no pixel is lost or interpolated.

    Args:
        p: The probability of applying the transform.
    """

    def __init__(self, p: float = 1.0) -> None:
        self.p = share(p, "p")

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        height, width = item.size
        quarters = context.rng.integers(4) if context.rng.random() < self.p else 0
        if quarters % 2:
            matrix = Matrix(0, 1, 0, -1, 0, width) if quarters == 1 else Matrix(0, -1, height, 1, 0, 0)
            return [Warp(matrix, (width, height))]
        return [Warp(scale_and_shift(-1, -1, width, height), item.size)] if quarters else []


class _AffineTransform(Geometric):
    """The base class of rotations. With `rotated_boxes` the boxes turn too, and otherwise they stay upright."""

    def __init__(
        self, interpolation: InterpolationLike, fill: Any, center: Sequence[float] | None, rotated_boxes: bool
    ) -> None:
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)
        self.center = arguments.point(center, "center")
        self.rotated_boxes = rotated_boxes

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        return super().apply(self._convert_item(item), context)

    def _convert_item(self, item: Item[Any]) -> Item[Any]:
        if self.rotated_boxes and isinstance(item, ClipWithTargets) and (frames := all_objects(item.target)):
            turned = [frame.to_rotated() if isinstance(frame, BoxTarget) else frame for frame in frames]
            return item.replace(target=with_all_objects(item.target, turned))
        if self.rotated_boxes and isinstance(item, ImageWithBoxes):
            item = with_target(item, item.target.to_rotated())
            return item.replace(metainfo=item.metainfo and self._metainfo(item.metainfo))
        if self.rotated_boxes and isinstance(item, ImageWithMasks) and isinstance(item.target.instances, BoxTarget):
            return item.replace(target=item.target.replace(instances=item.target.instances.to_rotated()))
        return item

    def _metainfo(self, before: Metainfo) -> Metainfo:
        turns = self.rotated_boxes and before.task == "detection"
        return msgspec.structs.replace(before, task="rotated_detection") if turns else before


class RandomRotation(_AffineTransform):
    """Rotate by a random angle.

    Args:
        degrees: The range of angles as (min, max), or one number d for (-d, d). Positive is counter-clockwise.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        expand: Whether to enlarge the canvas so that nothing is cut off.
        center: The centre of rotation as (x, y), in pixels. The default is the middle of the image.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        rotated_boxes: Whether boxes rotate with the image, which turns an `ImageWithBoxes` into an
            `ImageWithRotatedBoxes`. Otherwise they stay upright and enclose their object.

    Example:
        ```python
        item = hfvision.ImageWithBoxes(image, hfvision.BoxTarget([[200, 200, 300, 250]], [0], image.shape[:2]))
        T.RandomRotation(30, rotated_boxes=True)(item, rng=0).target.boxes  # (1, 5): xyxy and degrees
        ```
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: InterpolationLike = "bilinear",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: FillArgument = 0,
        *,
        rotated_boxes: bool = False,
    ) -> None:
        self.degrees = arguments.spread(degrees, "degrees")
        self.expand = expand
        super().__init__(interpolation, fill, center, rotated_boxes)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        angle = context.rng.uniform(*self.degrees)
        return [warps.rotate(item.size, angle, self.expand, self.center, self.interpolation, self.fill)]


class AffineParameters(NamedTuple):
    angle: float
    translate: tuple[float, float]
    scale: float
    shear: tuple[float, float]


class RandomAffine(_AffineTransform):
    """Shear, scale, rotate and then shift by random amounts. The canvas keeps its size.

    Args:
        degrees: The range of angles as (min, max), or one number d for (-d, d). Positive is clockwise, as in
            torchvision's `RandomAffine`.
        translate: The largest shifts along x and y, as fractions of the width and height.
        scale: The range of the scale factor, as (min, max).
        shear: The range of the shear along x in degrees, given like `degrees`, or (x min, x max, y min, y max).
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        center: The centre of rotation as (x, y), in pixels. The default is the middle of the image.
        rotated_boxes: Whether boxes rotate with the image or stay upright, as for `RandomRotation`.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: InterpolationLike = "bilinear",
        fill: FillArgument = 0,
        center: Sequence[float] | None = None,
        *,
        rotated_boxes: bool = False,
        antialias: bool = True,
    ) -> None:
        self.antialias = antialias
        self.degrees = arguments.spread(degrees, "degrees")
        self.translate = arguments.point(translate, "translate") or (0.0, 0.0)
        if not all(0 <= shift <= 1 for shift in self.translate):
            raise ValueError(f"translate holds shares of the width and height, from 0 to 1, not {translate!r}.")
        self.scale = (1.0, 1.0) if scale is None else arguments.positive_range(scale, "scale")
        angles = arguments.numbers(0 if shear is None else shear, "shear", (1, 2, 4))
        self.shear = tuple(bound for part in (angles[:2], angles[2:] or 0) for bound in arguments.spread(part, "shear"))
        if max(map(abs, self.shear)) >= 90:
            raise ValueError(f"shear must stay under 90 degrees, not {shear!r}.")
        super().__init__(interpolation, fill, center, rotated_boxes)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        matrix = warps.affine_matrix(item.size, *self._draw_parameters(item.size, context.rng), self.center)
        return [Warp(matrix, item.size, self.interpolation, self.antialias, self.fill)]

    def _draw_parameters(self, size: Size, rng: np.random.Generator) -> AffineParameters:
        reach_x = self.translate[0] * size[1]
        reach_y = self.translate[1] * size[0]
        ranges = self.degrees, (-reach_x, reach_x), (-reach_y, reach_y), self.scale, self.shear[:2], self.shear[2:]
        # These are the values of six calls of rng.uniform, which is slow.
        drawn = zip(ranges, rng.random(len(ranges)).tolist(), strict=True)
        angle, x, y, scale, shear_x, shear_y = (low + (high - low) * share for (low, high), share in drawn)
        return AffineParameters(angle, (round(x), round(y)), scale, (shear_x, shear_y))


class RandomPerspective(Geometric):
    """Distort the perspective by moving each corner of the image inwards by a random amount.

    Rotated boxes raise an error, because they would no longer be rectangles.

    Args:
        distortion_scale: The largest move of a corner, as a fraction of half the width and half the height.
        p: The probability of applying the transform.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: InterpolationLike = "bilinear",
        fill: FillArgument = 0,
    ) -> None:
        self.distortion_scale = share(distortion_scale, "distortion_scale")
        self.p = share(p, "p")
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        reject_rotated_boxes(item, type(self).__name__)
        if context.rng.random() >= self.p:
            return []
        warp = warps.perspective(item.size, *self._draw_corners(item.size, context.rng), self.interpolation, self.fill)
        return [warp] if warp else []  # corners that make no convex shape leave the image as it is

    def _draw_corners(self, size: Size, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        corners = (_INWARDS < 0) * (size[1] - 1, size[0] - 1)
        reach = [int(self.distortion_scale * (side // 2)) + 1 for side in size[::-1]]
        return corners, corners + _INWARDS * rng.integers(reach, size=(4, 2))


class ElasticTransform(Geometric):
    """Displace the pixels by a smooth random field.

    Rotated boxes raise an error, because they would no longer be rectangles.

    Args:
        alpha: The strength of the displacement, on torchvision's scale: one number, or (x, y).
        sigma: The standard deviation of the Gaussian that smooths the field, in pixels: one number, or (x, y).
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """

    def __init__(
        self,
        alpha: float | Sequence[float] = 50.0,
        sigma: float | Sequence[float] = 5.0,
        interpolation: InterpolationLike = "bilinear",
        fill: FillArgument = 0,
    ) -> None:
        self.alpha = arguments.pair(alpha, "alpha")
        self.sigma = arguments.pair(sigma, "sigma")
        if min(self.sigma) < 0:
            raise ValueError(f"sigma must not be negative, but is {sigma!r}.")
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        reject_rotated_boxes(item, type(self).__name__)
        if max(item.size) > _MOST_ELASTIC_SIDE:
            raise ValueError(
                f"ElasticTransform takes images of up to {_MOST_ELASTIC_SIDE:,} pixels a side, not {max(item.size):,}. "
                "Tile, crop or resize before it."
            )
        offsets = partial(_smooth_noise, item.size, self.alpha, self.sigma, int(context.rng.integers(2**63)))
        return [warps.displace(item.size, offsets, self.interpolation, self.fill)]


def _smooth_noise(size: Size, alpha: tuple[float, ...], sigma: tuple[float, ...], seed: int) -> np.ndarray:
    """Return (H, W, 2) float32 offsets in pixels, at the strength that torchvision gives these numbers."""
    planes = []
    noises = np.random.default_rng(seed).random((2, *size), np.float32)
    for strength, axis_sigma, noise in zip(alpha, sigma, noises, strict=True):
        kernel = int(8 * axis_sigma + 1) | 1
        planes.append(cv2.GaussianBlur(noise - 0.5, (kernel, kernel), sigma[0], sigmaY=sigma[1]) * np.float32(strength))
    return cv2.merge(planes)
