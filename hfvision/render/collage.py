"""Several rasters on one canvas. A later warp is passed on to each, so only what shows is rendered, and only once."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from hfvision.items.masks import Patch
from hfvision.items.rasters import IMAGE_KINDS, Raster, missing_values
from hfvision.lazy import lazy
from hfvision.render.blending import as_valid
from hfvision.render.chain import Chain
from hfvision.render.fill import Frame, beyond
from hfvision.render.fusing import Composite, FusedRaster, warp_raster, with_operation
from hfvision.render.lowering import chain_clips, draws_of, filled, placed
from hfvision.render.mask_warping import warp_shapes
from hfvision.render.matrices import IDENTITY, enclosing_window, invert, map_bounds, moves_whole_pixels, scale_and_shift
from hfvision.render.plans import Draw
from hfvision.render.resampling import fill_value
from hfvision.render.warps import Fill, Warp, crop_to
from hfvision.window import Window


class Layer(NamedTuple):
    """Where one of several samples shows on their common canvas, over those before it.

    That is in `window`, or only in the pixels of `mask`. Below an `opacity` of 1, those before it show through.
    """

    window: Window
    mask: Patch | None = None
    opacity: float = 1.0


class Collage(Composite):
    """`rasters` all have the canvas's size. Where no layer shows, a photo has `background`.

    Only images are blended. Of other rasters, the one that has the larger part in the blend is taken.
    """

    def __init__(self, rasters: Sequence[Raster], layers: Sequence[Layer], background: Fill = (0, 0, 0)) -> None:
        self.size, self.kind, self.fill = rasters[0].size, rasters[0].kind, rasters[0].fill
        self._rasters, self._layers, self._background = rasters, layers, background

    @lazy
    def channels(self) -> int:
        return self._rasters[0].channels

    @lazy
    def dtype(self) -> np.dtype:
        return np.result_type(*(raster.dtype for raster in self._rasters))

    @lazy
    def nodata(self) -> float | None:
        return self._rasters[0].nodata

    def prepare(self) -> bool:
        are_ready = [raster.prepare() for raster in self._rasters]
        return all(are_ready)

    def read(self, window: Window) -> np.ndarray:
        self.read_into(window, out := np.empty((*window.size, self.channels), self.dtype))
        return out

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self.kind != "labels" and window.size != self.size:
            out[...] = self.to_array()[window.slices]  # a layer that is smoothed would have other pixels in a part
        else:
            FusedRaster(self, Chain(self.size, (crop_to(window),))).write(out)

    @lazy
    def draws(self) -> list[Draw] | None:
        return self.warped_draws(Chain(self.size))

    def warped_draws(self, chain: Chain) -> list[Draw] | None:
        if any(layer.mask or layer.opacity < 1 for layer in self._layers):
            return None
        canvas, clips, back = Window.whole(chain.size), chain_clips(chain), invert(chain.matrix)
        draws, limits = [filled(canvas, self._background, clips)], [(clip.back, clip.size) for clip in clips]
        for raster, (window, _, _) in zip(self._rasters, self._layers, strict=True):
            area = enclosing_window(map_bounds(chain.matrix, window.xyxy)).overlap(canvas)
            if not (area.is_empty or window.is_empty):
                own = [*limits, (scale_and_shift(1, 1, -window.left, -window.top) @ back, window.size)]
                draws += [placed(draw, area, own) for draw in draws_of(self._warped(raster, chain, area))]
        return draws

    def write_warped(self, chain: Chain, out: np.ndarray) -> None:
        out[...] = fill_value(self, self._background)
        for raster, layer in zip(self._rasters, self._layers, strict=True):
            if self.kind in IMAGE_KINDS:
                self._write_layer(raster, layer, chain, out)
            elif layer.opacity > 0.5:
                self._write_layer(raster, layer._replace(opacity=1.0), chain, out)
        for area, fill in chain.new_pixels:
            area.fill(out, fill_value(self, fill), Window.whole(chain.size))

    def _write_layer(self, raster: Raster, layer: Layer, chain: Chain, out: np.ndarray) -> None:
        window, shown = _shown_pixels(layer, chain)
        if window.is_empty:
            return
        part, raster = out[window.slices], self._warped(raster, chain, window)
        if layer.opacity < 1 and self.kind == "bands":
            _blend_bands(part, raster.to_array(), layer.opacity, self.nodata)
        elif layer.opacity < 1:
            # A layer that is blended covers the canvas, so the chain's own fill is all that is not shown.
            cv2.addWeighted(part, 1 - layer.opacity, raster.to_array(), layer.opacity, 0, dst=part)
        elif shown is None:
            raster.write(part)
        elif self.channels > 4:
            np.copyto(part, raster.to_array(), where=shown[..., None].astype(bool))
        else:
            cv2.copyTo(raster.to_array().astype(part.dtype, copy=False), shown, part)

    def _warped(self, raster: Raster, chain: Chain, window: Window) -> Raster:
        """The `window` of what the chain makes of `raster`."""
        matrix, sampler = scale_and_shift(1, 1, -window.left, -window.top) @ chain.matrix, chain.sampler
        if matrix == IDENTITY and window.size == raster.size:
            return raster
        if matrix.xx == matrix.yy == 1 and moves_whole_pixels(matrix):
            warp = crop_to(Window(-round(matrix.y0), -round(matrix.x0), *window.size), self._background)
        else:
            sampling = (sampler.interpolation, sampler.antialias) if sampler else ("bilinear", True)
            warp = Warp(matrix, window.size, *sampling, self._background)
        return (
            with_operation(raster, warp) if self.kind in IMAGE_KINDS else warp_raster(raster, Chain(self.size, (warp,)))
        )


def _shown_pixels(layer: Layer, chain: Chain) -> tuple[Window, np.ndarray | None]:
    """Where a layer shows on the chain's last canvas: a window and, unless it fills that, a uint8 mask in it."""
    if layer.mask is not None:
        (mask,) = warp_shapes([layer.mask], chain)
        return mask.window, mask.pixels
    around = enclosing_window(map_bounds(chain.matrix, layer.window.xyxy)).overlap(Window.whole(chain.size))
    if around.is_empty:
        return around, None
    to_layer = scale_and_shift(1, 1, -layer.window.left, -layer.window.top)
    back = to_layer @ invert(chain.matrix) @ scale_and_shift(1, 1, around.left, around.top)
    outside = beyond(back, layer.window.size, around.size)
    if not isinstance(outside, Frame):
        return around, 1 - outside.mask
    top, left, height, width = outside.inside
    return Window(top + around.top, left + around.left, height, width).overlap(around), None


def _blend_bands(under: np.ndarray, over: np.ndarray, opacity: float, nodata: float | None) -> None:
    """Blends into `under`. A pixel that is no-data in either image stays no-data."""
    gaps = [gap for own in (under, over) if (gap := missing_values(own, nodata)) is not None]
    under[...] = as_valid(under * np.float32(1 - opacity) + over * np.float32(opacity), under.dtype, nodata)
    for gap in gaps:
        under[gap] = np.nan if nodata is None else nodata
