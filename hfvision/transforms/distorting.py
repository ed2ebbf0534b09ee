"""Nonlinear transforms. They refuse rotated boxes, which would be no rectangles afterwards."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from hfvision.items.item import Item
from hfvision.pipeline import arguments
from hfvision.pipeline.arguments import Color, InterpolationLike
from hfvision.pipeline.context import Context
from hfvision.pipeline.operations import reject_rotated_boxes
from hfvision.pipeline.transform import Geometric
from hfvision.render import geometry
from hfvision.render.warps import Warp
from hfvision.validation import share
from hfvision.window import Size

__all__ = ["ElasticTransform", "RandomPerspective"]

_INWARDS = np.array(((1, 1), (-1, 1), (-1, -1), (1, -1)))


class RandomPerspective(Geometric):
    """Distort the perspective by moving each corner of the image inwards by a random amount.

    Rotated boxes raise an error, because they would no longer be rectangles.

    Args:
        distortion_scale: The largest move of a corner, as a fraction of half the width and half the height.
        p: The probability of applying the transform.
        interpolation: How the image is resampled: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's
            constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: InterpolationLike = "bilinear",
        fill: Color = 0,
    ) -> None:
        self.distortion_scale = share(distortion_scale, "distortion_scale")
        self.p = share(p, "p")
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        reject_rotated_boxes(item, type(self).__name__)
        if context.rng.random() >= self.p:
            return []
        warp = geometry.perspective(item.size, *self._draw(item.size, context.rng), self.interpolation, self.fill)
        return [warp] if warp else []  # corners that make no convex shape leave the image as it is

    def _draw(self, size: Size, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        corners = (_INWARDS < 0) * (size[1] - 1, size[0] - 1)
        reach = [int(self.distortion_scale * (side // 2)) + 1 for side in size[::-1]]
        return corners, corners + _INWARDS * rng.integers(reach, size=(4, 2))


class ElasticTransform(Geometric):
    """Displace the pixels by a smooth random field.

    Rotated boxes raise an error, because they would no longer be rectangles.

    Args:
        alpha: The strength of the displacement, on torchvision's scale: one number, or (x, y).
        sigma: The standard deviation of the Gaussian that smooths the field, in pixels: one number, or (x, y).
        interpolation: How the image is resampled: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's
            constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """

    def __init__(
        self,
        alpha: float | Sequence[float] = 50.0,
        sigma: float | Sequence[float] = 5.0,
        interpolation: InterpolationLike = "bilinear",
        fill: Color = 0,
    ) -> None:
        self.alpha = (arguments.numbers(alpha, "alpha", (1, 2)) * 2)[:2]
        self.sigma = (arguments.numbers(sigma, "sigma", (1, 2)) * 2)[:2]
        if min(self.sigma) < 0:
            raise ValueError(f"sigma must not be negative, but is {sigma!r}.")
        self.interpolation = arguments.interpolation(interpolation)
        self.fill = arguments.fill(fill)

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        reject_rotated_boxes(item, type(self).__name__)
        offsets = partial(_smooth_noise, item.size, self.alpha, self.sigma, int(context.rng.integers(2**63)))
        return [geometry.displace(item.size, offsets, self.interpolation, self.fill)]


def _smooth_noise(size: Size, alpha: tuple[float, ...], sigma: tuple[float, ...], seed: int) -> np.ndarray:
    """(H, W, 2) float32 in pixels, at the strength that torchvision gives these numbers."""
    planes, noises = [], np.random.default_rng(seed).random((2, *size), np.float32)
    for strength, own_sigma, noise in zip(alpha, sigma, noises, strict=True):
        kernel = int(8 * own_sigma + 1) | 1
        planes.append(cv2.GaussianBlur(noise - 0.5, (kernel, kernel), sigma[0], sigmaY=sigma[1]) * np.float32(strength))
    return cv2.merge(planes)
