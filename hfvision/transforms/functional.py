"""The transforms with explicit parameters, under the names and arguments of torchvision's v2 functions.

Each takes an item, a target alone or a bare image, and gives the same kind. On items they fuse, as transforms do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hfvision.data.item import Item
from hfvision.render import warps
from hfvision.render.fused_raster import Operation
from hfvision.render.image_filters import Blur, Erase
from hfvision.render.warps import PaddingMode, Warp, crop_to
from hfvision.transforms import arguments, color_and_blur
from hfvision.transforms.arguments import FillArgument, InterpolationLike, Sides
from hfvision.transforms.base import Context, Geometric, Transform
from hfvision.transforms.containers import Compose, moves_pixels
from hfvision.transforms.crop_pad import CenterCrop, Letterbox, Pad, PadToSize
from hfvision.transforms.operations import reject_rotated_boxes
from hfvision.transforms.resize import Resize
from hfvision.transforms.warp import (
    AffineParameters,
    RandomAffine,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
)
from hfvision.utils import to_numpy
from hfvision.window import Size, Window

__all__ = [
    "adjust_brightness",
    "adjust_contrast",
    "adjust_gamma",
    "adjust_hue",
    "adjust_saturation",
    "affine",
    "center_crop",
    "crop",
    "elastic",
    "erase",
    "gaussian_blur",
    "hflip",
    "horizontal_flip",
    "letterbox",
    "pad",
    "pad_to_size",
    "perspective",
    "resize",
    "resized_crop",
    "rgb_to_grayscale",
    "rotate",
    "vertical_flip",
    "vflip",
]

Subject = TypeVar("Subject")
"""An item, a target, an (H, W, C) array or a Pillow image."""


class _Fixed(Transform):
    def __init__(self, *operations: Operation) -> None:
        self.operations = operations

    def plan(self, item: Item[Any], context: Context) -> Sequence[Operation]:
        return self.operations


class _Nonlinear(Geometric):
    def __init__(self, name: str, make: Callable[[Size], Warp]) -> None:
        self.name = name
        self.make = make

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        reject_rotated_boxes(item, self.name)
        return [self.make(item.size)]


class _FixedAffine(RandomAffine):
    def __init__(self, parameters: AffineParameters, **settings: Any) -> None:
        super().__init__(0, scale=(parameters.scale,) * 2, shear=np.repeat(parameters.shear, 2).tolist(), **settings)
        self.parameters = parameters

    def _draw_parameters(self, size: Size, rng: np.random.Generator) -> AffineParameters:
        return self.parameters


@moves_pixels
def resize(
    subject: Subject,
    size: Sides | None,
    interpolation: InterpolationLike = "bilinear",
    max_size: int | None = None,
    antialias: bool = True,
) -> Subject:
    """Resize to a fixed size, or by the short or long edge.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        size: (height, width) in pixels, or one number for the short edge, which keeps the aspect ratio. With None, the
            long edge becomes `max_size`.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        max_size: The limit on the long edge in pixels, when `size` is one number or None.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.

    Example:
        ```python
        from hfvision.transforms import functional as F

        F.resize(image, (240, 320)).shape  # (240, 320, 3)
        ```
    """
    return Resize(size, interpolation, max_size, antialias)(subject)


@moves_pixels
def crop(subject: Subject, top: int, left: int, height: int, width: int) -> Subject:
    """Crop a rectangle. Any part of it that lies outside the image is padded with black.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        top: The rectangle's first row, counted from 0.
        left: The rectangle's first column, counted from 0.
        height: The rectangle's height in pixels.
        width: The rectangle's width in pixels.
    """
    return _Fixed(crop_to(_parse_window(top, left, height, width)))(subject)


@moves_pixels
def center_crop(subject: Subject, output_size: Sides) -> Subject:
    """Crop the centre. An image that is too small is padded with black.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        output_size: The (height, width) of the result in pixels, or one number for a square.
    """
    return CenterCrop(output_size)(subject)


@moves_pixels
def resized_crop(
    subject: Subject,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Sides,
    interpolation: InterpolationLike = "bilinear",
    antialias: bool = True,
) -> Subject:
    """Crop a rectangle and resize it.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        top: The rectangle's first row, counted from 0.
        left: The rectangle's first column, counted from 0.
        height: The rectangle's height in pixels.
        width: The rectangle's width in pixels.
        size: The (height, width) of the result in pixels, or one number for its short edge.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        antialias: Whether to smooth the image where it shrinks by a factor of 2 or more.
    """
    cut = _Fixed(crop_to(_parse_window(top, left, height, width)))
    return Compose([cut, Resize(size, interpolation, antialias=antialias)])(subject)


@moves_pixels
def pad(subject: Subject, padding: Sides, fill: FillArgument = 0, padding_mode: PaddingMode = "constant") -> Subject:
    """Add a border around the image.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        padding: The border in pixels: one number, (left and right, top and bottom), or (left, top, right, bottom).
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as for `Pad`.
    """
    return Pad(padding, fill, padding_mode)(subject)


@moves_pixels
def pad_to_size(
    subject: Subject, size: Sides = 1, *, fill: FillArgument = 0, padding_mode: PaddingMode = "constant", **options: Any
) -> Subject:
    """Pad to a minimum size.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        size: The minimum (height, width) in pixels, or one number for a square.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as for `Pad`.
        **options: `position` and `multiple`, as for `PadToSize`.
    """
    return PadToSize(size, fill=fill, padding_mode=padding_mode, **options)(subject)


@moves_pixels
def letterbox(subject: Subject, size: Sides, *, fill: FillArgument = 114, **options: Any) -> Subject:
    """Resize to fit a canvas without changing the aspect ratio, and pad the rest.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        size: The (height, width) of the result in pixels, or one number for a square.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        **options: `position`, `enlarge`, `interpolation` and `antialias`, as for `Letterbox`.
    """
    return Letterbox(size, fill=fill, **options)(subject)


@moves_pixels
def hflip(subject: Subject) -> Subject:
    """Mirror from left to right. `horizontal_flip` is another name for it.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
    """
    return RandomHorizontalFlip(1)(subject)


@moves_pixels
def vflip(subject: Subject) -> Subject:
    """Mirror from top to bottom. `vertical_flip` is another name for it.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
    """
    return RandomVerticalFlip(1)(subject)


horizontal_flip = hflip
vertical_flip = vflip


@moves_pixels
def rotate(
    subject: Subject,
    angle: float,
    interpolation: InterpolationLike = "bilinear",
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: FillArgument = 0,
    *,
    rotated_boxes: bool = False,
) -> Subject:
    """Rotate by an angle.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        angle: The angle in degrees, counter-clockwise.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        expand: Whether to enlarge the canvas so that nothing is cut off.
        center: The centre of rotation as (x, y), in pixels. The default is the middle of the image.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        rotated_boxes: Whether boxes rotate with the image or stay upright, as for `RandomRotation`.

    Example:
        ```python
        from hfvision.transforms import functional as F

        rotated = F.rotate(image, 30, expand=True, fill=114)
        ```
    """
    return RandomRotation((angle, angle), interpolation, expand, center, fill, rotated_boxes=rotated_boxes)(subject)


@moves_pixels
def affine(
    subject: Subject,
    angle: float = 0,
    translate: Sequence[float] = (0, 0),
    scale: float = 1,
    shear: float | Sequence[float] = 0,
    interpolation: InterpolationLike = "bilinear",
    fill: FillArgument = 0,
    center: Sequence[float] | None = None,
    *,
    rotated_boxes: bool = False,
) -> Subject:
    """Shear, scale, rotate and then shift. The canvas keeps its size.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        angle: The angle in degrees, clockwise.
        translate: The shift as (x, y), in pixels.
        scale: The scale factor.
        shear: The shear in degrees: one number for x, or (x, y).
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
        center: The centre of rotation as (x, y), in pixels. The default is the middle of the image.
        rotated_boxes: Whether boxes rotate with the image or stay upright, as for `RandomRotation`.
    """
    x, y = arguments.numbers(translate, "translate", (2,))
    shears = (*arguments.numbers(shear, "shear", (1, 2)), 0.0)
    parameters = AffineParameters(arguments.number(angle, "angle"), (x, y), scale, (shears[0], shears[1]))
    step = _FixedAffine(parameters, interpolation=interpolation, fill=fill, center=center, rotated_boxes=rotated_boxes)
    return step(subject)


@moves_pixels
def perspective(
    subject: Subject,
    startpoints: ArrayLike,
    endpoints: ArrayLike,
    interpolation: InterpolationLike = "bilinear",
    fill: FillArgument = 0,
) -> Subject:
    """Apply the perspective map that takes four points to four others. Rotated boxes raise an error.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        startpoints: (4, 2) x, y points in the input, in pixels.
        endpoints: (4, 2) x, y points at which they land.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """
    starts = to_numpy(startpoints)
    ends = to_numpy(endpoints)
    sampling = arguments.interpolation(interpolation), arguments.fill(fill)

    def make(size: Size) -> Warp:
        warp = warps.perspective(size, starts, ends, *sampling) if starts.shape == ends.shape == (4, 2) else None
        if warp is None:
            raise ValueError(
                "startpoints and endpoints must be four x, y corners each, of shapes that do not fold over."
            )
        return warp

    return _Nonlinear("perspective", make)(subject)


@moves_pixels
def elastic(
    subject: Subject, displacement: ArrayLike, interpolation: InterpolationLike = "bilinear", fill: FillArgument = 0
) -> Subject:
    """Displace the pixels by a given field. Rotated boxes raise an error.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        displacement: A (1, H, W, 2) or (H, W, 2) array or tensor. It holds the x, y offset from each pixel to its
            source, in units of half the width and half the height.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant for one of these.
        fill: The colour of new pixels: a grey level or (red, green, blue), from 0 to 255.
    """
    field = to_numpy(displacement)
    sampling = arguments.interpolation(interpolation), arguments.fill(fill)

    def make(size: Size) -> Warp:
        if field.shape not in ((1, *size, 2), (*size, 2)):
            raise ValueError(f"displacement must have shape {(1, *size, 2)}, not {field.shape}.")
        offsets = (field.reshape(*size, 2) * (size[1] / 2, size[0] / 2)).astype(np.float32)
        return warps.displace(size, partial(np.asarray, offsets), *sampling)

    return _Nonlinear("elastic", make)(subject)


def adjust_brightness(subject: Subject, brightness_factor: float) -> Subject:
    """Scale the brightness.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        brightness_factor: 0 gives black, 1 changes nothing and 2 doubles each value.
    """
    return color_and_blur.ColorJitter(brightness=(brightness_factor,) * 2)(subject)


def adjust_contrast(subject: Subject, contrast_factor: float) -> Subject:
    """Scale the contrast.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        contrast_factor: 0 gives the image's mean grey, 1 changes nothing and 2 doubles the contrast.
    """
    return color_and_blur.ColorJitter(contrast=(contrast_factor,) * 2)(subject)


def adjust_saturation(subject: Subject, saturation_factor: float) -> Subject:
    """Scale the saturation.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        saturation_factor: 0 gives a grey image, 1 changes nothing and 2 doubles the saturation.
    """
    return color_and_blur.ColorJitter(saturation=(saturation_factor,) * 2)(subject)


def adjust_hue(subject: Subject, hue_factor: float) -> Subject:
    """Shift the hue.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        hue_factor: The shift as a fraction of the colour circle, from -0.5 to 0.5.
    """
    return color_and_blur.ColorJitter(hue=(hue_factor,) * 2)(subject)


def adjust_gamma(subject: Subject, gamma: float, gain: float = 1) -> Subject:
    """Raise each value, on a scale of 0 to 1, to a power.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        gamma: The power. A power above 1 darkens the image.
        gain: The factor that multiplies the result.
    """
    return color_and_blur.RandomGamma((gamma, gamma), gain)(subject)


def rgb_to_grayscale(subject: Subject, num_output_channels: Literal[1, 3] = 1) -> Subject:
    """Convert the image to grey.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        num_output_channels: 1 for a single channel, or 3 for three equal ones.
    """
    return color_and_blur.Grayscale(num_output_channels)(subject)


def gaussian_blur(subject: Subject, kernel_size: Sides, sigma: float | Sequence[float] | None = None) -> Subject:
    """Blur the image with a Gaussian kernel.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        kernel_size: The odd size of the kernel in pixels: one number, or (x, y).
        sigma: The standard deviation in pixels: one number, or (x, y). The default is 0.15 * `kernel_size` + 0.35.
    """
    kernel = color_and_blur.GaussianBlur(kernel_size).kernel_size
    sigmas = arguments.pair([0.15 * side + 0.35 for side in kernel] if sigma is None else sigma, "sigma")
    arguments.positive_range((min(sigmas), max(sigmas)), "sigma")
    return _Fixed(Blur(kernel, sigmas))(subject)


def erase(subject: Subject, i: int, j: int, h: int, w: int, v: FillArgument = 0) -> Subject:
    """Paint over a rectangle of the image. The target stays as it is.

    Args:
        subject: An item, a target, an (H, W, C) array or a Pillow image. The result is of the same kind.
        i: The rectangle's first row, counted from 0.
        j: The rectangle's first column, counted from 0.
        h: The rectangle's height in pixels.
        w: The rectangle's width in pixels.
        v: A grey level or (red, green, blue), from 0 to 255.
    """
    return _Fixed(Erase(_parse_window(i, j, h, w), arguments.fill(v, "v")))(subject)


def _parse_window(top: int, left: int, height: int, width: int) -> Window:
    if not all(value.is_integer() for value in arguments.numbers((top, left), "(top, left)", (2,))):
        raise ValueError(f"top and left are in whole pixels, not {top!r} and {left!r}.")
    return Window(int(top), int(left), *arguments.size((height, width)))
