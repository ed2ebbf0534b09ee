"""Gathers the operations on a raster, and chooses the renderer that runs them when its pixels are wanted."""

from collections.abc import Iterable
from typing import Literal, cast

import numpy as np

from hfvision.codecs.geo_info import GeoInfo
from hfvision.data.extras import Extras
from hfvision.data.raster import DerivedRaster, Frames, Raster
from hfvision.render.batch_plan import (
    ANTIALIAS_FROM,
    Lowerable,
    RenderCommand,
    add_color_steps,
    is_rgb,
    pack_commands,
    warp_commands,
)
from hfvision.render.chain import Chain
from hfvision.render.colors import ColorOperation, leading_steps, recolor
from hfvision.render.image_filters import EdgePaddedRaster, Filter
from hfvision.render.masks import warp_labels
from hfvision.render.numba_renderer import render_on_cpu
from hfvision.render.opencv import resample
from hfvision.render.warps import EdgePad, LastResize, Warp, crop_to, footprint, invert, is_axis_aligned
from hfvision.utils import lazy
from hfvision.window import Window

Operation = Warp | ColorOperation | Filter
Renderer = Literal["numba", "layers", "labels", "opencv"]


class NoPhotoError(TypeError):
    """Raised when a step that needs a photo gets another kind of image. It takes (step, image), or a message."""

    def __init__(self, step: str, image: Raster | None = None) -> None:
        if image is not None:
            nodata = "" if image.nodata is None else f" and the no-data value {image.nodata}"
            step += (
                f" is for 8-bit photos, and this image has {image.channels} band(s) of {image.dtype}{nodata}. Leave it "
                'out, or make a photo of one or three bands first, with Rescale(low, high, dtype="uint8").'
            )
        super().__init__(step)


class Composite(Lowerable):
    """A raster that is made of layers, and can pass an affine chain on to them.

    Its layers `are_plain` if each is an opaque rectangle.
    """

    are_plain: bool

    @lazy
    def commands(self) -> list[RenderCommand]:
        chain = Chain(self.size)
        return self.warped_commands(chain) if choose_renderer(self, chain) == "numba" else []

    def warped_commands(self, chain: Chain) -> list[RenderCommand]:
        """Return the commands that make the warped layers, which are plain RGB photos."""
        raise NotImplementedError

    def write_warped(self, chain: Chain, out: np.ndarray) -> None:
        """Render the warped layers one by one into the (H, W, C) array `out`."""
        raise NotImplementedError


def choose_renderer(source: Raster, chain: Chain) -> Renderer:
    """Choose what resamples `source` by `chain`. This is the only place that does so.

    "numba" runs render commands, which a GPU can run too. With "layers", a renderer is chosen for each layer of a
    composite. "labels" takes the nearest value, and "opencv" does all the rest.
    """
    has_masks_or_blends = isinstance(source, Composite) and not source.are_plain
    if chain.is_bilinear_affine and is_rgb(source) and not has_masks_or_blends:
        return "numba"
    if isinstance(source, Composite) and chain.is_affine:
        return "layers"
    return "labels" if source.kind == "labels" else "opencv"


class FusedRaster(DerivedRaster, Lowerable):
    """A raster that resamples `source` once by `chain`, and then recolours it."""

    def __init__(self, source: Raster, chain: Chain, colors: tuple[ColorOperation, ...] = ()) -> None:
        super().__init__(source, chain.size)
        self.chain = chain
        self.colors = colors

    @lazy
    def _plan(self) -> tuple[Renderer, list[RenderCommand], tuple[ColorOperation, ...]]:
        """The renderer, its commands if it takes any, and the colour operations that are left to run after it."""
        source = self.source
        chain = self.chain
        if (renderer := choose_renderer(source, chain)) != "numba":
            return renderer, [], self.colors
        commands = source.warped_commands(chain) if isinstance(source, Composite) else warp_commands(source, chain)
        steps = leading_steps(self.colors)
        return renderer, add_color_steps(commands, self.size, steps), self.colors[len(steps) :]

    @lazy
    def place(self) -> GeoInfo | None:
        if self.source.place is None or not all(warp.for_targets.is_affine for warp in self.chain.warps):
            return None
        return self.source.place.moved(invert(self.chain.matrix))

    @lazy
    def commands(self) -> list[RenderCommand]:
        _, commands, colors_left = self._plan
        return [] if colors_left else commands

    def prepare(self) -> bool:
        renderer, commands, _ = self._plan
        if renderer != "numba":
            return self.source.prepare()
        are_ready = [command.source.raster.prepare() for command in commands if command.source]
        return all(are_ready)

    def read(self, window: Window) -> np.ndarray:
        if self.kind == "labels":
            chain = self.chain.then(crop_to(window))
            if choose_renderer(self.source, chain) == "labels":
                return warp_labels(self.source, chain)
        elif window.size != self.size and self._renders_parts():
            chain = self.chain.then(crop_to(window))
        else:
            return super().read(window)
        out = np.empty((*window.size, self.channels), self.dtype)
        FusedRaster(self.source, chain, self.colors).write(out)
        return out

    def _renders_parts(self) -> bool:
        """Tell whether a part that is rendered alone has the pixels that it has in the whole."""
        may_smooth = isinstance(self.source, Composite) or max(footprint(invert(self.chain.matrix))) >= ANTIALIAS_FROM
        return self.chain.is_bilinear_affine and not may_smooth and not any(color.needs_all for color in self.colors)

    def to_array(self) -> np.ndarray:
        return self.read(Window.whole(self.size)) if self.kind == "labels" else super().to_array()

    def write(self, out: np.ndarray) -> None:
        if self.kind == "photo" and self.channels == 1 and leading_steps(self.colors):
            # A grey photo is rendered as RGB, so that it is rounded as three equal channels would be.
            out[...] = FusedRaster(_GrayAsRGB(self.source), self.chain, self.colors).to_array()[..., :1]
            return
        renderer, commands, colors_left = self._plan
        if renderer == "numba":
            render_on_cpu(pack_commands([commands]), out[None])
        elif renderer == "layers":
            cast(Composite, self.source).write_warped(self.chain, out)
        elif renderer == "labels":
            out[...] = warp_labels(self.source, self.chain)
        else:
            resample(self.source, self.chain, out)
        recolor(out, colors_left)


class _GrayAsRGB(DerivedRaster):
    def __init__(self, source: Raster) -> None:
        super().__init__(source, source.size)
        self.channels = 3

    def read(self, window: Window) -> np.ndarray:
        return self.source.read(window).repeat(3, axis=2)


class _RecoloredRaster(DerivedRaster):
    """A raster that is recoloured as if `window` were all of it. Nothing outside that may be read."""

    def __init__(self, source: Raster, window: Window, colors: tuple[ColorOperation, ...]) -> None:
        super().__init__(source, source.size)
        self._window = window
        self._colors = colors

    def read(self, window: Window) -> np.ndarray:
        needed = self._window if any(color.needs_all for color in self._colors) else window
        pixels = self.source.read(needed).copy()
        recolor(pixels, self._colors)
        return pixels[window.relative_to(needed).slices]


def with_operation(image: Raster, operation: Operation) -> Raster:
    """Return the image after one more operation. No pixel is touched."""
    if isinstance(image, Frames):
        return Frames([with_operation(frame, operation) for frame in image.frames])
    fused = image if isinstance(image, FusedRaster) else FusedRaster(image, Chain(image.size))
    if isinstance(operation, Warp):
        if isinstance(operation, EdgePad) and not fused.chain.sampler:
            return EdgePaddedRaster(image, operation)  # far cheaper than following each pixel, and as exact
        return _with_warp(fused, operation)
    if not isinstance(operation, ColorOperation | Filter):
        raise TypeError(f"A plan holds AffineWarp, ColorMatrix or ColorFunction, not a {type(operation).__name__}.")
    if image.kind != "photo" and not (isinstance(operation, Filter) and operation.takes_bands):
        raise NoPhotoError(type(operation).__name__, image)
    if isinstance(operation, Filter):
        return operation.wrap(image)
    return FusedRaster(fused.source, fused.chain, (*fused.colors, operation))


def with_operations(image: Raster, operations: Iterable[Operation]) -> Raster:
    """Return the image after several operations. No pixel is touched."""
    operations = tuple(operations)
    if count := _count_leading_warps(image, operations):
        image = FusedRaster(image, Chain(image.size, cast(tuple[Warp, ...], operations[:count])))
    for operation in operations[count:]:
        image = with_operation(image, operation)
    return image


def _count_leading_warps(image: Raster, operations: tuple[Operation, ...]) -> int:
    """Count the first operations that can begin a chain together, which saves making a raster for each."""
    if isinstance(image, FusedRaster | Frames):
        return 0
    sampling = None
    for number, warp in enumerate(operations):
        if not isinstance(warp, Warp) or not warp.is_affine:
            return number
        if warp.resamples:
            sampling = sampling or (warp.interpolation, warp.antialias)
            if sampling != (warp.interpolation, warp.antialias):
                return number
    return len(operations)


def _with_warp(fused: FusedRaster, warp: Warp) -> FusedRaster:
    """Add a warp to the chain if that gives the same pixels, or else begin a new chain."""
    chain = fused.chain
    if isinstance(warp, LastResize):
        return FusedRaster(fused.source, chain.then(warp), fused.colors)
    if _samples_alike(chain, warp):
        if not fused.colors:
            return FusedRaster(fused.source, chain.then(warp))
        if _commutes(chain, fused.colors):
            return FusedRaster(_RecoloredRaster(fused.source, chain.source_window, fused.colors), chain.then(warp))
    return FusedRaster(fused, Chain(fused.size, (warp,)))


def warp_raster(raster: Raster, chain: Chain) -> Raster:
    """Warp a raster of a target. Nothing is read yet, so a transform that looks at the target costs no resampling."""
    if isinstance(raster, FusedRaster):
        return FusedRaster(raster.source, raster.chain.then(*chain.warps))
    return FusedRaster(raster, chain)


def warp_extras(extras: Extras, chain: Chain) -> Extras:
    return extras.map_rasters(lambda _, raster: warp_raster(raster, chain)) if extras.stored else extras


def _samples_alike(chain: Chain, warp: Warp) -> bool:
    sampler = chain.sampler if warp.resamples else None
    return sampler is None or (sampler.interpolation, sampler.antialias) == (warp.interpolation, warp.antialias)


def _commutes(chain: Chain, colors: tuple[ColorOperation, ...]) -> bool:
    """Tell whether recolouring the source window equals recolouring the chain's result.

    Both must show the same pixels, or contrast would find another mean. A strong reduction averages pixels, and
    clamping before that is not the same as clamping after.
    """
    if chain.sampler and not all(color.is_smooth for color in colors):
        return False
    matrix = chain.matrix
    return is_axis_aligned(matrix) and not chain.has_new_pixels and max(footprint(invert(matrix))) < ANTIALIAS_FROM
