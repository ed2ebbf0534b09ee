"""The transforms with explicit parameters, under the names and arguments of torchvision's v2 functions.

Each takes an item, a target alone or a bare image, and gives the same kind. On items they fuse, as transforms do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from hfvision.items.item import Item
from hfvision.items.tensors import to_numpy
from hfvision.pipeline import arguments
from hfvision.pipeline.arguments import Color, Sides
from hfvision.pipeline.context import Context
from hfvision.pipeline.functions import moves_pixels
from hfvision.pipeline.operations import reject_rotated_boxes
from hfvision.pipeline.transform import Geometric, Transform
from hfvision.render import geometry
from hfvision.render.filters import Blur, Erase
from hfvision.render.fusing import Operation
from hfvision.render.geometry import PaddingMode
from hfvision.render.warps import Warp, crop_to
from hfvision.transforms import color, cropping, filtering, resizing
from hfvision.transforms.affine import (
    AffineDraw,
    RandomAffine,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
)
from hfvision.transforms.containers import Compose
from hfvision.transforms.padding import Letterbox, Pad, PadToSize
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


class _Fixed(Transform):
    def __init__(self, *operations: Operation) -> None:
        self.operations = operations

    def plan(self, item: Item[Any], context: Context) -> Sequence[Operation]:
        return self.operations


class _Nonlinear(Geometric):
    def __init__(self, name: str, make: Callable[[Size], Warp]) -> None:
        self.name, self.make = name, make

    def plan(self, item: Item[Any], context: Context) -> list[Warp]:
        reject_rotated_boxes(item, self.name)
        return [self.make(item.size)]


class _Affine(RandomAffine):
    def __init__(self, draw: AffineDraw, **settings: Any) -> None:
        super().__init__(0, scale=(draw.scale, draw.scale), shear=np.repeat(draw.shear, 2).tolist(), **settings)
        self.draw = draw

    def _draw(self, size: Size, rng: np.random.Generator) -> AffineDraw:
        return self.draw


@moves_pixels
def resize(
    subject: Any,
    size: Sides | None,
    interpolation: Any = "bilinear",
    max_size: int | None = None,
    antialias: bool = True,
) -> Any:
    """To (height, width), or by the short edge. With `size=None`, the long edge becomes `max_size`."""
    return resizing.Resize(size, interpolation, max_size, antialias)(subject)


@moves_pixels
def crop(subject: Any, top: int, left: int, height: int, width: int) -> Any:
    """In whole pixels from 0. What lies beyond the canvas is padded."""
    return _Fixed(crop_to(_window(top, left, height, width)))(subject)


@moves_pixels
def center_crop(subject: Any, output_size: Sides) -> Any:
    """To (height, width). What lacks is padded."""
    return cropping.CenterCrop(output_size)(subject)


@moves_pixels
def resized_crop(
    subject: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Sides,
    interpolation: Any = "bilinear",
    antialias: bool = True,
) -> Any:
    """`crop`, then `resize`."""
    cut = _Fixed(crop_to(_window(top, left, height, width)))
    return Compose([cut, resizing.Resize(size, interpolation, antialias=antialias)])(subject)


@moves_pixels
def pad(subject: Any, padding: Sides, fill: Color = 0, padding_mode: PaddingMode = "constant") -> Any:
    """`padding` is one number, (left and right, top and bottom), or (left, top, right, bottom)."""
    return Pad(padding, fill, padding_mode)(subject)


@moves_pixels
def pad_to_size(
    subject: Any, size: Sides = 1, *, fill: Color = 0, padding_mode: PaddingMode = "constant", **options: Any
) -> Any:
    """With the options of PadToSize."""
    return PadToSize(size, fill=fill, padding_mode=padding_mode, **options)(subject)


@moves_pixels
def letterbox(subject: Any, size: Sides, *, fill: Color = 114, **options: Any) -> Any:
    """With the options of Letterbox."""
    return Letterbox(size, fill=fill, **options)(subject)


@moves_pixels
def hflip(subject: Any) -> Any:
    """Mirror left and right."""
    return RandomHorizontalFlip(1)(subject)


@moves_pixels
def vflip(subject: Any) -> Any:
    """Mirror top and bottom."""
    return RandomVerticalFlip(1)(subject)


horizontal_flip, vertical_flip = hflip, vflip


@moves_pixels
def rotate(
    subject: Any,
    angle: float,
    interpolation: Any = "bilinear",
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Color = 0,
    *,
    rotated_boxes: bool = False,
) -> Any:
    """`angle` is in degrees, counter-clockwise."""
    return RandomRotation((angle, angle), interpolation, expand, center, fill, rotated_boxes=rotated_boxes)(subject)


@moves_pixels
def affine(
    subject: Any,
    angle: float = 0,
    translate: Sequence[float] = (0, 0),
    scale: float = 1,
    shear: float | Sequence[float] = 0,
    interpolation: Any = "bilinear",
    fill: Color = 0,
    center: Sequence[float] | None = None,
    *,
    rotated_boxes: bool = False,
) -> Any:
    """`angle` is in degrees, clockwise. `translate` is x, y in pixels; `shear` is in degrees along x, or x and y."""
    (degrees,), (x, y) = arguments.numbers(angle, "angle", (1,)), arguments.numbers(translate, "translate", (2,))
    shears = (*arguments.numbers(shear, "shear", (1, 2)), 0.0)
    draw = AffineDraw(degrees, (x, y), scale, (shears[0], shears[1]))
    return _Affine(draw, interpolation=interpolation, fill=fill, center=center, rotated_boxes=rotated_boxes)(subject)


@moves_pixels
def perspective(
    subject: Any, startpoints: Any, endpoints: Any, interpolation: Any = "bilinear", fill: Color = 0
) -> Any:
    """Take four x, y points to four others."""
    starts, ends = to_numpy(startpoints), to_numpy(endpoints)
    sampling = arguments.interpolation(interpolation), arguments.fill(fill)

    def make(size: Size) -> Warp:
        warp = geometry.perspective(size, starts, ends, *sampling) if starts.shape == ends.shape == (4, 2) else None
        if warp is None:
            raise ValueError(
                "startpoints and endpoints must be four x, y corners each, of shapes that do not fold over."
            )
        return warp

    return _Nonlinear("perspective", make)(subject)


@moves_pixels
def elastic(subject: Any, displacement: Any, interpolation: Any = "bilinear", fill: Color = 0) -> Any:
    """`displacement` is (1, H, W, 2) x, y: where each pixel comes from, in units of half the width and height."""
    field = to_numpy(displacement)
    sampling = arguments.interpolation(interpolation), arguments.fill(fill)

    def make(size: Size) -> Warp:
        if field.shape not in ((1, *size, 2), (*size, 2)):
            raise ValueError(f"displacement must have shape {(1, *size, 2)}, not {field.shape}.")
        offsets = (field.reshape(*size, 2) * (size[1] / 2, size[0] / 2)).astype(np.float32)
        return geometry.displace(size, partial(np.asarray, offsets), *sampling)

    return _Nonlinear("elastic", make)(subject)


def adjust_brightness(subject: Any, brightness_factor: float) -> Any:
    """A factor of 0 gives black, and 1 changes nothing."""
    return color.ColorJitter(brightness=(brightness_factor,) * 2)(subject)


def adjust_contrast(subject: Any, contrast_factor: float) -> Any:
    """A factor of 0 gives the mean grey, and 1 changes nothing."""
    return color.ColorJitter(contrast=(contrast_factor,) * 2)(subject)


def adjust_saturation(subject: Any, saturation_factor: float) -> Any:
    """A factor of 0 takes all colour out, and 1 changes nothing."""
    return color.ColorJitter(saturation=(saturation_factor,) * 2)(subject)


def adjust_hue(subject: Any, hue_factor: float) -> Any:
    """By a share of the colour circle, from -0.5 to 0.5."""
    return color.ColorJitter(hue=(hue_factor,) * 2)(subject)


def adjust_gamma(subject: Any, gamma: float, gain: float = 1) -> Any:
    """Raise each value, on a scale of 0 to 1, to the power `gamma`, and multiply it by `gain`."""
    return color.RandomGamma((gamma, gamma), gain)(subject)


def rgb_to_grayscale(subject: Any, num_output_channels: Literal[1, 3] = 1) -> Any:
    """With one channel, or three equal ones."""
    return color.Grayscale(num_output_channels)(subject)


def gaussian_blur(subject: Any, kernel_size: Sides, sigma: float | Sequence[float] | None = None) -> Any:
    """Both are one number, or along x and y. By default `sigma` follows from the kernel's size."""
    kernel = filtering.GaussianBlur(kernel_size).kernel_size
    sigmas = arguments.numbers([0.15 * side + 0.35 for side in kernel] if sigma is None else sigma, "sigma", (1, 2))
    arguments.positive_range((min(sigmas), max(sigmas)), "sigma")
    return _Fixed(Blur(kernel, (sigmas[0], sigmas[-1])))(subject)


def erase(subject: Any, i: int, j: int, h: int, w: int, v: Color = 0) -> Any:
    """Paint the `h` rows from `i` and the `w` columns from `j` with a grey level or an RGB colour."""
    return _Fixed(Erase(_window(i, j, h, w), arguments.fill(v, "v")))(subject)


def _window(top: int, left: int, height: int, width: int) -> Window:
    if not all(value.is_integer() for value in arguments.numbers((top, left), "(top, left)", (2,))):
        raise ValueError(f"top and left are in whole pixels, not {top!r} and {left!r}.")
    return Window(int(top), int(left), *arguments.size((height, width)))
