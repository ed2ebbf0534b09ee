"""What is to be rendered, as plain arrays. This is the seam between planning and a renderer.

An RGB image is made by one or more draws, in order. A draw samples a source bilinearly into an area of the image,
recolours what it has sampled, and stores it. An image that is made in any other way, such as a blurred one, is itself
the source of one draw that only copies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hfvision.items.rasters import Raster
from hfvision.render.matrices import IDENTITY, Matrix
from hfvision.render.warps import Fill
from hfvision.window import Size, Window

MATRIX, CONTRAST, HSV = range(3)
_NO_WINDOW = Window(0, 0, 0, 0)


class ColorStep(NamedTuple):
    """One colour change, described by 12 `values`. Its result is clamped.

    Those of a MATRIX are its (3, 4) entries. CONTRAST is a matrix whose last column counts the mean grey of the area,
    and so is the first step of a draw without a source. HSV has the turn in sixths of the circle, and the gains of
    saturation and value.
    """

    kind: int
    values: Sequence[float]


class Clip(NamedTuple):
    """Takes from a draw the pixels whose centres `back` maps outside `size`. They get any `fill`, recoloured."""

    back: Matrix
    size: Size
    fill: Fill | None


class Source(NamedTuple):
    """The `window` of a raster. A draw repeats the pixels at its edge.

    It is first smoothed if it has `spans`: along x and y, how many pixels go into one of the image. Those are pixels
    of the original, if the raster is that `reduced_by` some factor.
    """

    raster: Raster
    window: Window
    spans: tuple[float, float] | None = None
    reduced_by: int = 1


class Draw(NamedTuple):
    """Coordinates count from the corner of `area`. `back` maps them to those in the source's window.

    Each clip works on what those before it have left. Without a source, the rest is recoloured in place.
    """

    area: Window
    source: Source | None = None
    back: Matrix = IDENTITY
    clips: tuple[Clip, ...] = ()
    colors: tuple[ColorStep, ...] = ()


_NUMBERS = "image", "source", "top", "left", "height", "width", "first_clip", "last_clip", "first_color", "last_color"
DRAW = np.dtype([*((name, "i8") for name in _NUMBERS), ("window", "i8", 4), ("back", "f8", 6)], align=True)
CLIP = np.dtype([("back", "f8", 6), ("height", "i8"), ("width", "i8"), ("is_filled", "?"), ("fill", "u1", 3)], True)
COLOR = np.dtype([("kind", "i4"), ("values", "f4", 12)], align=True)


class Plans(NamedTuple):
    """The rendering work of a batch. Each draw holds its ranges in `clips` and `colors`, and its source or -1.

    Sources are used in their order. A draw's `window` is its own part of its source's, as top, left, height and width.
    `keys` name the images in messages.
    """

    sources: Sequence[Source]
    draws: np.ndarray
    clips: np.ndarray
    colors: np.ndarray
    keys: Sequence[str] = ()


def as_arrays(images: Sequence[Sequence[Draw]], keys: Sequence[str] = ()) -> Plans:
    """Packs the draws of each image into the arrays that a renderer takes."""
    sources, draws, clips, colors = list[Source](), [], list[tuple[object, ...]](), list[tuple[object, ...]]()
    for image, own in enumerate(images):
        for area, source, back, own_clips, own_colors in own:
            stretches = len(clips), len(clips) + len(own_clips), len(colors), len(colors) + len(own_colors)
            window = (0, 0, *source.window.size) if source else _NO_WINDOW
            draws.append((image, len(sources) if source else -1, *area, *stretches, window, back))
            sources += [source] if source else []
            clips += [(clip.back, *clip.size, clip.fill is not None, clip.fill or (0, 0, 0)) for clip in own_clips]
            colors += map(tuple, own_colors)
    return Plans(sources, np.array(draws, DRAW), np.array(clips, CLIP), np.array(colors, COLOR), keys)
