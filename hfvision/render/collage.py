"""Several rasters and their objects on one canvas, as Mosaic, MixUp and the like make them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from hfvision.data import rotated_boxes
from hfvision.data.extras import Extras, missing_field
from hfvision.data.masks import Patch, Polygons, as_patch
from hfvision.data.raster import IMAGE_KINDS, ArrayRaster, Raster, missing_values
from hfvision.data.targets import Objects, Outline
from hfvision.render.batch_plan import RenderCommand, chain_clips, commands_of, fill_command, place_command
from hfvision.render.chain import Chain, Frame, pixels_outside
from hfvision.render.fused_raster import Composite, FusedRaster, warp_raster, with_operation
from hfvision.render.masks import warp_shapes
from hfvision.render.opencv import as_valid, fill_value
from hfvision.render.warps import (
    IDENTITY,
    Fill,
    Warp,
    crop_to,
    enclosing_window,
    invert,
    map_bounds,
    moves_whole_pixels,
    scale_and_shift,
)
from hfvision.utils import lazy
from hfvision.window import Window

_HIDDEN = 1  # COCO's visibility of a keypoint that is labelled but covered


class Layer(NamedTuple):
    """The place where one of several samples shows on their common canvas, over those before it.

    That is in `window`, or only in the pixels of `mask`. Below an `opacity` of 1, those before it show through.
    """

    window: Window
    mask: Patch | None = None
    opacity: float = 1.0


class Collage(Composite):
    """A raster that shows each of `rasters` in its layer. All have the canvas's size, and photos a `background`.

    A later warp is passed on to each, so only what shows is rendered, and only once. Only images are blended. Other
    rasters take the layer that has the larger part in the blend.
    """

    def __init__(self, rasters: Sequence[Raster], layers: Sequence[Layer], background: Fill = (0, 0, 0)) -> None:
        self.size = rasters[0].size
        self.kind = rasters[0].kind
        self.fill = rasters[0].fill
        self._rasters = rasters
        self._layers = layers
        self._background = background
        self.are_plain = not any(layer.mask or layer.opacity < 1 for layer in layers)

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
        out = np.empty((*window.size, self.channels), self.dtype)
        self.read_into(window, out)
        return out

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self.kind != "labels" and window.size != self.size:
            out[...] = self.to_array()[window.slices]  # a layer that is smoothed would have other pixels in a part
        else:
            FusedRaster(self, Chain(self.size, (crop_to(window),))).write(out)

    def warped_commands(self, chain: Chain) -> list[RenderCommand]:
        canvas = Window.whole(chain.size)
        clips = chain_clips(chain)
        back = invert(chain.matrix)
        commands = [fill_command(canvas, self._background, clips)]
        limits = [(clip.back, clip.size) for clip in clips]
        for raster, (window, _, _) in zip(self._rasters, self._layers, strict=True):
            area = enclosing_window(map_bounds(chain.matrix, window.xyxy)).overlap(canvas)
            if not (area.is_empty or window.is_empty):
                bounds = [*limits, (scale_and_shift(1, 1, -window.left, -window.top) @ back, window.size)]
                shown = self._warp_layer(raster, chain, area)
                commands += [place_command(command, area, bounds) for command in commands_of(shown)]
        return commands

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
        part = out[window.slices]
        raster = self._warp_layer(raster, chain, window)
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

    def _warp_layer(self, raster: Raster, chain: Chain, window: Window) -> Raster:
        """Warp one layer's raster by the chain, and crop it to `window`."""
        matrix = scale_and_shift(1, 1, -window.left, -window.top) @ chain.matrix
        sampler = chain.sampler
        if matrix == IDENTITY and window.size == raster.size:
            return raster
        if matrix.xx == matrix.yy == 1 and moves_whole_pixels(matrix):
            warp = crop_to(Window(-round(matrix.y0), -round(matrix.x0), *window.size), self._background)
        else:
            sampling = (sampler.interpolation, sampler.antialias) if sampler else ("bilinear", True)
            warp = Warp(matrix, window.size, *sampling, self._background)
        if self.kind in IMAGE_KINDS:
            return with_operation(raster, warp)
        return warp_raster(raster, Chain(self.size, (warp,)))


def _shown_pixels(layer: Layer, chain: Chain) -> tuple[Window, np.ndarray | None]:
    """Return a layer's window on the chain's last canvas and, unless it fills that, its uint8 mask there."""
    if layer.mask is not None:
        (mask,) = warp_shapes([layer.mask], chain)
        return mask.window, mask.pixels
    around = enclosing_window(map_bounds(chain.matrix, layer.window.xyxy)).overlap(Window.whole(chain.size))
    if around.is_empty:
        return around, None
    to_layer = scale_and_shift(1, 1, -layer.window.left, -layer.window.top)
    back = to_layer @ invert(chain.matrix) @ scale_and_shift(1, 1, around.left, around.top)
    outside = pixels_outside(back, layer.window.size, around.size)
    if not isinstance(outside, Frame):
        return around, 1 - outside.mask
    top, left, height, width = outside.inside
    return Window(top + around.top, left + around.left, height, width).overlap(around), None


def _blend_bands(under: np.ndarray, over: np.ndarray, opacity: float, nodata: float | None) -> None:
    """Blend `over` into `under`. A pixel that is no-data in either image stays no-data."""
    gaps = [gap for bands in (under, over) if (gap := missing_values(bands, nodata)) is not None]
    under[...] = as_valid(under * np.float32(1 - opacity) + over * np.float32(opacity), under.dtype, nodata)
    for gap in gaps:
        under[gap] = np.nan if nodata is None else nodata


def join_objects(parts: Sequence[Objects], layers: Sequence[Layer]) -> Objects:
    """Join the objects of samples on their common canvas. An opaque layer hides the objects of those before it."""
    parts = list(parts)
    for number, layer in enumerate(layers):
        for earlier in range(number if layer.opacity == 1 else 0):
            if not layer.window.overlap(layers[earlier].window).is_empty:
                parts[earlier] = _cover_objects(parts[earlier], layer)
    parts = _with_distinct_tracks(parts)
    first = parts[0]
    names = [name for name in ("boxes", "labels", "area", "iscrowd", "keypoints") if getattr(first, name) is not None]
    return first._fitted(
        **{name: np.concatenate([getattr(part, name) for part in parts]) for name in names},
        _shown=np.concatenate([np.ones(len(part)) * part._shown for part in parts]),
        shapes=None if first.shapes is None else tuple(shape for part in parts for shape in part.shapes or ()),
        extras=join_extras([part.extras for part in parts], layers, [len(part) for part in parts]),
    )


def _with_distinct_tracks(parts: list[Objects]) -> list[Objects]:
    """Give new ids to the tracks of a part that shares one with an earlier part, as frames of one video do."""
    taken = np.zeros(0, np.int64)
    for number, part in enumerate(parts):
        ids = part.extras.stored.get("track_id")
        if not isinstance(ids, np.ndarray) or ids.dtype.kind != "i":
            continue
        if np.isin(ids, taken).any():
            ids = np.where(ids < 0, ids, ids + taken.max() + 1)
            parts[number] = part._fitted(extras=Extras(part.extras.stored | {"track_id": ids}, part.extras.plain))
        taken = np.append(taken, ids[ids >= 0])
    return parts


def join_extras(parts: Sequence[Extras], layers: Sequence[Layer], counts: Sequence[int] | None = None) -> Extras:
    """Join the samples' rasters, and with the `counts` of their objects their arrays. Take other values from the first.

    A sample that lacks a raster shows its fill. Objects that lack a field get NaN, -1, False or no text.
    """
    joined = dict(parts[0].stored)
    for name in dict.fromkeys(name for part in parts for name in part.stored):
        values: list[Any] = [part.stored.get(name) for part in parts]
        if rasters := [value for value in values if isinstance(value, Raster)]:
            joined[name] = Collage([one if isinstance(one, Raster) else _blank(rasters[0]) for one in values], layers)
        elif counts is not None and (fields := [value for value in values if isinstance(value, np.ndarray)]):
            pairs = zip(values, counts, strict=True)
            joined[name] = np.concatenate(
                [one if isinstance(one, np.ndarray) else missing_field(fields[0], n) for one, n in pairs]
            )
    return Extras(joined)


def _blank(like: Raster) -> Raster:
    return ArrayRaster(np.full(like.shape, like.fill, like.dtype), like.kind, like.fill, like.nodata)


def join_outlines(parts: Sequence[Sequence[Outline] | None], layers: Sequence[Layer]) -> list[Outline] | None:
    """Join the samples' outlines, each cut to its layer's window. As in their files, later ones lie over earlier ones.

    A blend has those of the sample whose semantic mask it has. Pasted objects bring none, since they have masks.
    """
    if all(part is None for part in parts):
        return None
    joined = list[Outline]()
    for part, (window, mask, opacity) in zip(parts, layers, strict=True):
        if mask is not None or opacity <= 0.5 or window.is_empty:
            continue
        if opacity < 1:
            joined.clear()
        corner = np.subtract(window.xyxy[:2], 0.5)
        for label, points in part or ():
            if len(ring := rotated_boxes.clip_ring((points - corner).tolist(), window.size)) > 2:
                joined.append(Outline(label, np.array(ring) + corner))
    return joined


def _cover_objects(objects: Objects, layer: Layer) -> Objects:
    """Hide what a layer covers, and drop fully covered objects. An object without a mask counts as its box."""
    cover = layer.mask or Patch(layer.window, np.ones(layer.window.size, np.uint8))
    canvas = objects.canvas_size
    is_upright = objects.boxes.shape[1] == 4
    corners = rotated_boxes.to_corners(np.pad(objects.boxes, ((0, 0), (0, int(is_upright)))))
    boxes = objects.boxes.copy()
    area = objects.area.copy()
    shares = np.ones(len(objects))
    shapes = list(objects.shapes or ())
    is_near = (corners.max(axis=1) > cover.window.xyxy[:2]) & (corners.min(axis=1) < cover.window.xyxy[2:])
    for number in np.flatnonzero(is_near.all(axis=1)):
        has_mask = bool(shapes) and not shapes[number].is_blank
        before = as_patch(shapes[number], canvas) if has_mask else Polygons((corners[number],)).drawn(canvas)
        after = _subtract_patch(before, cover)
        count_before = np.count_nonzero(before.pixels)
        count = np.count_nonzero(after.pixels)
        if count == count_before:
            continue
        shares[number] = count / count_before
        area[number] = count if has_mask else area[number] * shares[number]
        if has_mask:
            shapes[number] = after
        if is_upright:
            boxes[number] = np.clip(after.window.xyxy, np.tile(boxes[number, :2], 2), np.tile(boxes[number, 2:], 2))
    return objects._fitted(
        boxes=boxes,
        area=area,
        _shown=objects._shown * shares,
        shapes=None if objects.shapes is None else tuple(shapes),
        keypoints=None if objects.keypoints is None else _hide_keypoints(objects.keypoints, cover),
    )[(shares > 0) & (boxes[:, 2:4] > boxes[:, :2]).all(axis=1)]


def _subtract_patch(patch: Patch, cover: Patch) -> Patch:
    shared: Window = patch.window.overlap(cover.window)
    if shared.is_empty:
        return patch
    pixels = patch.pixels.copy()
    pixels[shared.relative_to(patch.window).slices] &= 1 - cover.pixels[shared.relative_to(cover.window).slices]
    return Patch(patch.window, pixels).trimmed()


def _hide_keypoints(keypoints: np.ndarray, cover: Patch) -> np.ndarray:
    places = np.rint(keypoints[..., :2]).astype(np.intp) - cover.window.xyxy[:2]
    is_covered = ((places >= 0) & (places < cover.window.size[::-1])).all(axis=2)
    columns, rows = places[is_covered].T
    is_covered[is_covered] = cover.pixels[rows, columns]
    keypoints = keypoints.copy()
    keypoints[is_covered, 2] = np.minimum(keypoints[is_covered, 2], _HIDDEN)
    return keypoints
