"""Render commands, and the plain arrays of a batch's commands that the Numba and CUDA renderers take.

An RGB image is made by one or more commands, in order. Each samples a source bilinearly into an area of the image,
recolours what it has sampled, and stores it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from hfvision.data.raster import Raster
from hfvision.render.chain import Chain
from hfvision.render.warps import (
    IDENTITY,
    TOLERANCE,
    Fill,
    Matrix,
    enclosing_window,
    footprint,
    invert,
    map_bounds,
    scale_and_shift,
)
from hfvision.window import Size, Window

MATRIX, CONTRAST, HSV = range(3)
ANTIALIAS_FROM = 2 - TOLERANCE
_MOST_REDUCTION = 8
_NO_WINDOW = Window(0, 0, 0, 0)
_NO_SIZE = 0, 0

# The records of `Plans`, which the Numba and CUDA kernels read by name.
_NUMBERS = "image", "source", "top", "left", "height", "width", "first_clip", "last_clip", "first_color", "last_color"
COMMAND = np.dtype([*((name, "i8") for name in _NUMBERS), ("window", "i8", 4), ("back", "f8", 6)], align=True)
CLIP_RECT = np.dtype(
    [("back", "f8", 6), ("height", "i8"), ("width", "i8"), ("is_filled", "?"), ("fill", "u1", 3)], align=True
)
COLOR = np.dtype([("kind", "i4"), ("values", "f4", 12)], align=True)


class ColorStep(NamedTuple):
    """One colour change, described by 12 `values`. Its result is clamped.

    A MATRIX has its (3, 4) entries. CONTRAST is a matrix whose last column is multiplied by the area's mean grey, and
    so is the first step of a command without a source. HSV has the turn in sixths of the circle, and the gains of
    saturation and value.
    """

    kind: int
    values: Sequence[float]


class ClipRect(NamedTuple):
    """A limit on a command. Pixels whose centres `back` maps outside `size` get the recoloured `fill`, if any."""

    back: Matrix
    size: Size
    fill: Fill | None


class RenderSource(NamedTuple):
    """The window of a raster that a command samples. The pixels at its edge are repeated.

    It is first smoothed if it has `spans`: how many source pixels go into one of the image, along x and y. They count
    the original's pixels if the raster is `reduced_by` some factor.
    """

    raster: Raster
    window: Window
    spans: tuple[float, float] | None = None
    reduced_by: int = 1


class RenderCommand(NamedTuple):
    """An order to sample `source` into `area` of an image, or without a source to recolour that area in place.

    Coordinates count from the area's corner, and `back` maps them into the source's window. Each clip works on what the
    clips before it have left.
    """

    area: Window
    source: RenderSource | None = None
    back: Matrix = IDENTITY
    clips: tuple[ClipRect, ...] = ()
    colors: tuple[ColorStep, ...] = ()


class Plans(NamedTuple):
    """The rendering work of a batch. `commands` has a COMMAND record for each command, and `keys` name the images.

    A command holds its ranges in `clips` and `colors`, and the number of its source or -1. Sources are used in their
    order. A command's `window` is its part of its source's window, as top, left, height and width.
    """

    sources: Sequence[RenderSource]
    commands: np.ndarray
    clips: np.ndarray
    colors: np.ndarray
    keys: Sequence[str] = ()


def pack_commands(images: Sequence[Sequence[RenderCommand]], keys: Sequence[str] = ()) -> Plans:
    """Pack the commands of each image into the arrays that a renderer takes."""
    sources = list[RenderSource]()
    rows = []
    clips = list[tuple[object, ...]]()
    colors = list[tuple[object, ...]]()
    for image, commands in enumerate(images):
        for area, source, back, new_clips, new_colors in commands:
            ranges = len(clips), len(clips) + len(new_clips), len(colors), len(colors) + len(new_colors)
            window = (0, 0, *source.window.size) if source else _NO_WINDOW
            rows.append((image, len(sources) if source else -1, *area, *ranges, window, back))
            if source:
                sources.append(source)
            clips += [(clip.back, *clip.size, clip.fill is not None, clip.fill or (0, 0, 0)) for clip in new_clips]
            colors += map(tuple, new_colors)
    return Plans(sources, np.array(rows, COMMAND), np.array(clips, CLIP_RECT), np.array(colors, COLOR), keys)


def choose_source(
    raster: Raster, window: Window, back: Matrix, antialias: bool, may_reduce: bool = True
) -> tuple[RenderSource, Matrix]:
    """Choose the pixels to sample: the raster's `window`, or that of a pyramid level or of a reduced JPEG.

    `back` maps the result to the raster. The matrix that is returned maps it to the chosen window.
    """
    spans = footprint(back)
    if not antialias or max(spans) < ANTIALIAS_FROM:
        return RenderSource(raster, window), scale_and_shift(1, 1, -window.left, -window.top) @ back
    if may_reduce and raster.levels and (level := _fitting_level(raster, min(spans))):
        to_level = scale_and_shift(level.size[1] / raster.size[1], level.size[0] / raster.size[0])
        window = enclosing_window(map_bounds(to_level, window.xyxy)).overlap(Window.whole(level.size))
        return choose_source(level, window, to_level @ back, antialias, may_reduce=False)
    factor = min(2 ** int(math.log2(max(min(spans), 1) + TOLERANCE)), _MOST_REDUCTION)
    if may_reduce and factor > 1 and (reduced := raster.reduced(factor)):
        to_reduced = scale_and_shift(1 / factor, 1 / factor, reduced.margin[0] / factor, reduced.margin[1] / factor)
        raster = reduced.raster
        window = enclosing_window(map_bounds(to_reduced, window.xyxy))
        back = to_reduced @ back
    else:
        factor = 1
    return RenderSource(raster, window, spans, factor), scale_and_shift(1, 1, -window.left, -window.top) @ back


def _fitting_level(raster: Raster, reduction: float) -> Raster | None:
    """Return the smallest pyramid level with enough detail. Its sides are rounded, so it may be a pixel short."""
    height, width = (side / reduction - 1 for side in raster.size)
    fitting = [level for level in raster.levels if level.size[0] >= height and level.size[1] >= width]
    return fitting[-1] if fitting else None


def choose_smoothing(spans: tuple[float, float], reduced_by: int) -> tuple[tuple[int, int], tuple[float, float]]:
    """Choose the filter for a reduction by `spans`, of which the decoder has made a part. All are along x and y.

    Returns the powers of two by which to shrink, and the outer weights of a three-tap blur that follows. The blur adds
    what is missing to the variance of the triangle filter that torchvision and Pillow use.
    """
    shrink = [1, 1]
    blur = [0.0, 0.0]
    for axis, span in enumerate(spans):
        while span / (reduced_by * shrink[axis]) >= ANTIALIAS_FROM:
            shrink[axis] *= 2
        factor = reduced_by * shrink[axis]
        wanted = (span / factor) ** 2 / 6
        from_halving = (1 - factor**-2) / 12
        from_bilinear = 1 / 6
        blur[axis] = max(wanted - from_halving - from_bilinear, 0) / 2
    return (shrink[0], shrink[1]), (blur[0], blur[1])


def prefilter(
    pixels: np.ndarray, spans: tuple[float, float], reduced_by: int = 1
) -> tuple[np.ndarray, tuple[int, int]]:
    """Remove detail that a strong reduction would turn into moire. Return the pixels, and their x and y reduction."""
    shrink, blur = choose_smoothing(spans, reduced_by)
    for halvings in range(max(shrink).bit_length() - 1):  # halving is the only fast area filter in OpenCV
        step_x, step_y = (2 if factor >> halvings > 1 else 1 for factor in shrink)
        extra_rows, extra_columns = pixels.shape[0] % step_y, pixels.shape[1] % step_x
        if extra_rows or extra_columns:
            pixels = cv2.copyMakeBorder(pixels, 0, extra_rows, 0, extra_columns, cv2.BORDER_REPLICATE)
        pixels = cv2.resize(pixels, (pixels.shape[1] // step_x, pixels.shape[0] // step_y))
    if any(blur) and pixels.dtype == np.uint8:
        from hfvision.render.numba_kernels import blur_rows

        rows = np.require(pixels.reshape(len(pixels), -1), requirements=("C", "W"))
        pixels = blur_rows(rows, rows.shape[1] // pixels.shape[1], *blur).reshape(pixels.shape)
    elif any(blur):
        across, down = (np.array((side, 1 - 2 * side, side), np.float32) for side in blur)
        pixels = cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)
    return np.atleast_3d(pixels), shrink


class Lowerable(Raster):
    """A raster that render commands may be able to make. `commands` is empty if they cannot."""

    commands: list[RenderCommand]


def is_rgb(raster: Raster) -> bool:
    return raster.kind == "photo" and raster.shape[2:] == (3,) and raster.dtype == np.uint8


def commands_of(raster: Raster) -> list[RenderCommand]:
    """Return the commands that make an RGB photo. One that has none, such as a blurred one, is copied by one."""
    if isinstance(raster, Lowerable) and raster.commands:
        return raster.commands
    whole = Window.whole(raster.size)
    return [RenderCommand(whole, RenderSource(raster, whole))]


def fill_command(area: Window, fill: Fill, clips: tuple[ClipRect, ...] = ()) -> RenderCommand:
    """Return a command that gives one colour to what the `clips` leave of the area."""
    return RenderCommand(area, clips=(*clips, ClipRect(IDENTITY, _NO_SIZE, fill)))


def chain_clips(chain: Chain) -> tuple[ClipRect, ...]:
    return tuple(ClipRect(back, old_size, warp.fill) for warp, back, old_size in chain.filling_warps)


def warp_commands(source: Raster, chain: Chain) -> list[RenderCommand]:
    """Return the commands that warp an RGB photo by a bilinear, affine chain."""
    window = chain.source_window
    whole = Window.whole(chain.size)
    clips = chain_clips(chain)
    if window.is_empty:
        return [fill_command(whole, (0, 0, 0), clips)]
    if chain.only_shifts:  # the source can write itself into its place
        area = Window(window.top + int(chain.matrix.y0), window.left + int(chain.matrix.x0), *window.size)
        copy = RenderCommand(area, RenderSource(source, window))
        return [copy] if area == whole else [fill_command(whole, (0, 0, 0), clips), copy]
    antialias = chain.sampler is not None and chain.sampler.antialias
    return [RenderCommand(whole, *choose_source(source, window, invert(chain.matrix), antialias), clips)]


def place_command(command: RenderCommand, area: Window, limits: Sequence[tuple[Matrix, Size]]) -> RenderCommand:
    """Move a layer's command to `area` of a canvas, and clip it to what each of the `limits` maps into its size."""
    moved = Window(command.area.top + area.top, command.area.left + area.left, command.area.height, command.area.width)
    to_canvas = scale_and_shift(1, 1, moved.left, moved.top)
    clips = (*(ClipRect(back @ to_canvas, size, None) for back, size in limits), *command.clips)
    return RenderCommand(moved, command.source, command.back, clips, command.colors)


def add_color_steps(commands: list[RenderCommand], size: Size, steps: Sequence[ColorStep]) -> list[RenderCommand]:
    """Append colour steps to an image's commands. Contrast needs the image so far, and so begins a new command."""
    if not steps:
        return commands
    starts = [number for number, step in enumerate(steps) if step.kind == CONTRAST]
    if starts[:1] != [0] and any(map(_is_in_place, commands)):
        starts.insert(0, 0)
    first, *later = (tuple(steps[start:stop]) for start, stop in zip([0, *starts], [*starts, len(steps)], strict=True))
    joined = [RenderCommand(area, source, back, clips, run + first) for area, source, back, clips, run in commands]
    return joined + [RenderCommand(Window.whole(size), colors=run) for run in later]


def _is_in_place(command: RenderCommand) -> bool:
    return command.source is None and not (command.clips and command.clips[-1].size == _NO_SIZE)
