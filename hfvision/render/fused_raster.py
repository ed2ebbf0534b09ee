"""Gathers the operations on a raster, so that it is resampled once when its pixels are wanted."""

from collections.abc import Iterable

import numpy as np

from hfvision.codecs.geo_info import GeoInfo
from hfvision.data.extras import Extras
from hfvision.data.raster import DerivedRaster, Frames, Raster
from hfvision.render.batch_plan import (
    ANTIALIAS_FROM,
    Lowerable,
    RenderCommand,
    as_arrays,
    can_lower,
    is_rgb,
    recolored,
    warped_draws,
)
from hfvision.render.chain import Chain
from hfvision.render.colors import ColorOperation, leading_steps, recolor
from hfvision.render.filters import Border, Filter
from hfvision.render.masks import warp_labels
from hfvision.render.matrices import footprint, invert, is_axis_aligned
from hfvision.render.numba_renderer import render_on_cpu
from hfvision.render.opencv import resample
from hfvision.render.warps import EdgePad, LastResize, Warp, crop_to
from hfvision.utils import lazy
from hfvision.window import Window

Operation = Warp | ColorOperation | Filter


class NoPhotoError(TypeError):
    """A step that needs a photo got another kind of image. It takes (step, image), or a message."""

    def __init__(self, step: str, image: Raster | None = None) -> None:
        if image is not None:
            nodata = "" if image.nodata is None else f" and the no-data value {image.nodata}"
            step += (
                f" is for 8-bit photos, and this image has {image.channels} band(s) of {image.dtype}{nodata}. Leave it "
                'out, or make a photo of one or three bands first, with Rescale(low, high, dtype="uint8").'
            )
        super().__init__(step)


class Composite(Lowerable):
    """A raster that is made of several others, and can pass a warp on to them."""

    def write_warped(self, chain: Chain, out: np.ndarray) -> None:
        """`chain` is affine."""
        raise NotImplementedError

    def warped_draws(self, chain: Chain) -> list[RenderCommand] | None:
        """The same for an RGB photo, if draws can make it."""
        raise NotImplementedError


class FusedRaster(DerivedRaster, Lowerable):
    """`source`, resampled once by `chain` as its kind demands, then recoloured."""

    def __init__(self, source: Raster, chain: Chain, colors: tuple[ColorOperation, ...] = ()) -> None:
        super().__init__(source, chain.size)
        self.chain = chain
        self.colors = colors

    @lazy
    def _lowered(self) -> tuple[list[RenderCommand] | None, tuple[ColorOperation, ...]]:
        """With the colour operations that are left to do after the draws."""
        source = self.source
        chain = self.chain
        if not (can_lower(chain) and is_rgb(source)):
            return None, self.colors
        if (
            draws := source.warped_draws(chain) if isinstance(source, Composite) else warped_draws(source, chain)
        ) is None:
            return None, self.colors
        steps = leading_steps(self.colors)
        return recolored(draws, self.size, steps), self.colors[len(steps) :]

    @lazy
    def place(self) -> GeoInfo | None:
        if self.source.place is None or not all(warp.for_targets.is_affine for warp in self.chain.warps):
            return None
        return self.source.place.moved(invert(self.chain.matrix))

    @lazy
    def draws(self) -> list[RenderCommand] | None:
        return None if self._lowered[1] else self._lowered[0]

    def prepare(self) -> bool:
        if (draws := self._lowered[0]) is None:
            return self.source.prepare()
        are_ready = [draw.source.raster.prepare() for draw in draws if draw.source]
        return all(are_ready)

    def read(self, window: Window) -> np.ndarray:
        if self.kind != "labels":
            is_part = window.size != self.size and self._renders_parts()
            part = FusedRaster(self.source, self.chain.then(crop_to(window)), self.colors) if is_part else None
            return part.to_array() if part else super().read(window)
        chain = self.chain.then(crop_to(window))
        if not (isinstance(self.source, Composite) and chain.is_affine):
            return warp_labels(self.source, chain)
        self.source.write_warped(chain, out := np.empty((*window.size, self.channels), self.dtype))
        return out

    def _renders_parts(self) -> bool:
        """Whether a part that is rendered alone has the pixels that it has in the whole."""
        may_smooth = isinstance(self.source, Composite) or max(footprint(invert(self.chain.matrix))) >= ANTIALIAS_FROM
        return can_lower(self.chain) and not may_smooth and not any(color.needs_all for color in self.colors)

    def to_array(self) -> np.ndarray:
        return self.read(Window.whole(self.size)) if self.kind == "labels" else super().to_array()

    def write(self, out: np.ndarray) -> None:
        if self.kind == "labels":
            out[...] = self.to_array()
            return
        if self.channels == 1 and self.kind == "photo" and leading_steps(self.colors):
            # A grey image takes this route too, so that it is rounded as three equal channels would be.
            out[...] = FusedRaster(_GrayAsRGB(self.source), self.chain, self.colors).to_array()[..., :1]
            return
        draws, colors = self._lowered
        if draws:
            render_on_cpu(as_arrays([draws]), out[None])
        elif isinstance(self.source, Composite) and self.chain.is_affine:
            self.source.write_warped(self.chain, out)
        else:
            resample(self.source, self.chain, out)
        recolor(out, colors)


class _GrayAsRGB(DerivedRaster):
    def __init__(self, source: Raster) -> None:
        super().__init__(source, source.size)
        self.channels = 3

    def read(self, window: Window) -> np.ndarray:
        return self.source.read(window).repeat(3, axis=2)


class _RecoloredRaster(DerivedRaster):
    """`source`, recoloured as if it were only the part in `window`. Nothing outside that may be read."""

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
    """The image after one more operation. No pixel is touched."""
    if isinstance(image, Frames):
        return Frames([with_operation(frame, operation) for frame in image.frames])
    fused = image if isinstance(image, FusedRaster) else FusedRaster(image, Chain(image.size))
    if isinstance(operation, Warp):
        if isinstance(operation, EdgePad) and not fused.chain.sampler:
            return Border(operation).applied_to(image)  # far cheaper than following each pixel, and as exact
        return _with_warp(fused, operation)
    if not isinstance(operation, ColorOperation | Filter):
        raise TypeError(f"A plan holds AffineWarp, ColorMatrix or ColorFunction, not a {type(operation).__name__}.")
    if image.kind != "photo" and not (isinstance(operation, Filter) and operation.takes_bands):
        raise NoPhotoError(type(operation).__name__, image)
    if isinstance(operation, Filter):
        return operation.applied_to(image)
    return FusedRaster(fused.source, fused.chain, (*fused.colors, operation))


def with_operations(image: Raster, operations: Iterable[Operation]) -> Raster:
    for operation in operations:
        image = with_operation(image, operation)
    return image


def _with_warp(fused: FusedRaster, warp: Warp) -> FusedRaster:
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
    """For a raster of a target. Nothing is read yet, so a transform that looks at the target costs no resampling."""
    if isinstance(raster, FusedRaster):
        return FusedRaster(raster.source, raster.chain.then(*chain.warps))
    return FusedRaster(raster, chain)


def warp_extras(extras: Extras, chain: Chain) -> Extras:
    rasters = extras.rasters()
    return extras | {name: warp_raster(raster, chain) for name, raster in rasters.items()} if rasters else extras


def _samples_alike(chain: Chain, warp: Warp) -> bool:
    sampler = chain.sampler if warp.resamples else None
    return sampler is None or (sampler.interpolation, sampler.antialias) == (warp.interpolation, warp.antialias)


def _commutes(chain: Chain, colors: tuple[ColorOperation, ...]) -> bool:
    """Whether recolouring the source window equals recolouring the chain's result.

    Both must show the same pixels, or contrast would find another mean. A strong reduction averages pixels, and
    clamping before that is not the same as clamping after.
    """
    if chain.sampler and not all(color.is_smooth for color in colors):
        return False
    matrix = chain.matrix
    return is_axis_aligned(matrix) and not chain.has_new_pixels and max(footprint(invert(matrix))) < ANTIALIAS_FROM
