"""From a raster's warps and colour operations to draws."""

from collections.abc import Sequence

import numpy as np

from hfvision.items.rasters import Raster
from hfvision.render.antialiasing import sampled_source
from hfvision.render.chain import Chain
from hfvision.render.matrices import IDENTITY, Matrix, invert, scale_and_shift
from hfvision.render.plans import CONTRAST, Clip, ColorStep, Draw, Source
from hfvision.render.warps import Fill
from hfvision.window import Size, Window

_NOTHING = 0, 0


class Lowerable(Raster):
    """A raster that may be made by draws."""

    draws: list[Draw] | None


def is_rgb(raster: Raster) -> bool:
    return raster.kind == "photo" and raster.shape[2:] == (3,) and raster.dtype == np.uint8


def draws_of(raster: Raster) -> list[Draw]:
    """The draws that make an RGB photo."""
    whole = Window.whole(raster.size)
    return (isinstance(raster, Lowerable) and raster.draws) or [Draw(whole, Source(raster, whole))]


def can_lower(chain: Chain) -> bool:
    return chain.is_affine and (chain.sampler is None or chain.sampler.interpolation == "bilinear")


def filled(area: Window, fill: Fill, clips: tuple[Clip, ...] = ()) -> Draw:
    """What the `clips` leave of the area gets one colour."""
    return Draw(area, clips=(*clips, Clip(IDENTITY, _NOTHING, fill)))


def chain_clips(chain: Chain) -> tuple[Clip, ...]:
    return tuple(Clip(back, old_size, warp.fill) for warp, back, old_size in chain.filling_warps)


def warped_draws(source: Raster, chain: Chain) -> list[Draw]:
    window, whole, clips = chain.source_window, Window.whole(chain.size), chain_clips(chain)
    if window.is_empty:
        return [filled(whole, (0, 0, 0), clips)]
    if chain.only_shifts:  # the source can write itself into its place
        area = Window(window.top + int(chain.matrix.y0), window.left + int(chain.matrix.x0), *window.size)
        return [filled(whole, (0, 0, 0), clips)] * (area != whole) + [Draw(area, Source(source, window))]
    antialias = chain.sampler is not None and chain.sampler.antialias
    return [Draw(whole, *sampled_source(source, window, invert(chain.matrix), antialias), clips)]


def placed(draw: Draw, area: Window, limits: Sequence[tuple[Matrix, Size]]) -> Draw:
    """A draw of a raster that lies at `area` in another, whose coordinates each of the `limits` maps into its size."""
    own = Window(draw.area.top + area.top, draw.area.left + area.left, draw.area.height, draw.area.width)
    from_own = scale_and_shift(1, 1, own.left, own.top)
    clips = (*(Clip(back @ from_own, size, None) for back, size in limits), *draw.clips)
    return Draw(own, draw.source, draw.back, clips, draw.colors)


def recolored(draws: list[Draw], size: Size, steps: Sequence[ColorStep]) -> list[Draw]:
    """The steps join the draws as far as they can. Contrast needs the image so far, and so begins a new draw."""
    if not steps:
        return draws
    starts = [number for number, step in enumerate(steps) if step.kind == CONTRAST]
    if starts[:1] != [0] and any(map(_is_in_place, draws)):
        starts.insert(0, 0)
    first, *later = (tuple(steps[start:stop]) for start, stop in zip([0, *starts], [*starts, len(steps)], strict=True))
    joined = [Draw(area, source, back, clips, own + first) for area, source, back, clips, own in draws]
    return joined + [Draw(Window.whole(size), colors=own) for own in later]


def _is_in_place(draw: Draw) -> bool:
    return draw.source is None and not (draw.clips and draw.clips[-1].size == _NOTHING)
