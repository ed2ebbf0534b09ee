"""Gathers the operations on an image into fused runs, and renders them when the pixels are wanted."""

from dataclasses import dataclass

import numpy as np

from hfvision.items.pictures import Frames, Picture
from hfvision.render.chain import Chain
from hfvision.render.filters import Border, Filter, Filtered
from hfvision.render.matrices import footprint, invert, is_axis_aligned
from hfvision.render.nonlinear import EdgePad
from hfvision.render.recoloring import ColorOperation, recolor
from hfvision.render.resampling import ANTIALIAS_FROM, resample
from hfvision.render.warps import Warp
from hfvision.window import Window

Operation = Warp | ColorOperation | Filter


@dataclass(eq=False)
class FusedRun(Picture):
    """`source`, resampled once by `chain`, then recoloured."""

    source: Picture
    chain: Chain
    colors: tuple[ColorOperation, ...] = ()

    def __post_init__(self) -> None:
        self.size, self.channels = self.chain.size, self.source.channels

    def read(self, window: Window) -> np.ndarray:
        return self.to_array()[window.slices]

    def prepare(self) -> bool:
        return self.source.prepare()

    def write(self, out: np.ndarray) -> None:
        resample(self.source, self.chain, out)
        recolor(out, self.colors)


@dataclass(eq=False)
class _Recolored(Picture):
    """`source`, recoloured as if it were only the part in `window`. Nothing outside that may be read."""

    source: Picture
    window: Window
    colors: tuple[ColorOperation, ...]

    def __post_init__(self) -> None:
        self.size, self.channels = self.source.size, self.source.channels

    def read(self, window: Window) -> np.ndarray:
        pixels = self.source.read(self.window).copy()
        recolor(pixels, self.colors)
        return pixels[window.relative_to(self.window).slices]


def extend(picture: Picture, operation: Operation) -> Picture:
    """The picture after one more operation. No pixel is touched."""
    if isinstance(picture, Frames):
        return Frames([extend(frame, operation) for frame in picture.pictures])
    if isinstance(operation, Filter):
        return Filtered(picture, operation)
    run = picture if isinstance(picture, FusedRun) else FusedRun(picture, Chain(picture.size))
    if not isinstance(operation, Warp):
        return FusedRun(run.source, run.chain, (*run.colors, operation))
    if isinstance(operation, EdgePad) and not run.chain.sampler:
        return Filtered(picture, Border(operation))  # far cheaper than following each pixel, and as exact
    if _samples_alike(run.chain, operation):
        if not run.colors:
            return FusedRun(run.source, run.chain.then(operation))
        if _commutes_with_color(run.chain):
            return FusedRun(_Recolored(run.source, run.chain.source_window, run.colors), run.chain.then(operation))
    return FusedRun(run, Chain(run.size, (operation,)))


def _samples_alike(chain: Chain, warp: Warp) -> bool:
    sampler = chain.sampler if warp.resamples else None
    return sampler is None or (sampler.interpolation, sampler.antialias) == (warp.interpolation, warp.antialias)


def _commutes_with_color(chain: Chain) -> bool:
    """Whether recolouring the source window equals recolouring the chain's result.

    Both must show the same pixels, or contrast would find another mean. A strong reduction averages pixels, and
    clamping before that is not the same as clamping after.
    """
    matrix = chain.matrix
    return is_axis_aligned(matrix) and not chain.has_new_pixels and max(footprint(invert(matrix))) < ANTIALIAS_FROM
