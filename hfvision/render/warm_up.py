"""Has the kernels ready before workers start."""

from functools import cache

import numpy as np

from hfvision.codecs import rle
from hfvision.garbage import no_garbage_collection
from hfvision.items.rasters import ArrayRaster
from hfvision.render.chain import Chain
from hfvision.render.cpu import render_on_cpu
from hfvision.render.matrices import IDENTITY
from hfvision.render.object_warping import move_boxes
from hfvision.render.plans import Clip, Draw, Source, as_arrays
from hfvision.window import Window


@cache
@no_garbage_collection()  # which would take a third of the time
def load_kernels() -> None:
    """Compiles the kernels or loads them from disk. Forked workers inherit them, and others use the disk cache."""
    pixels, whole = np.zeros((2, 2, 3), np.uint8), Window(0, 0, 2, 2)
    draw = Draw(whole, Source(ArrayRaster(pixels), whole), clips=(Clip(IDENTITY, whole.size, None),))
    render_on_cpu(as_arrays([[draw]]), pixels[None].copy())
    move_boxes(np.zeros((1, 4)), Chain(whole.size))
    _load_jpeg_kernels()
    rle.filled([np.zeros((3, 2))], whole.size)


def _load_jpeg_kernels() -> None:
    from hfvision.codecs.jpeg.regions import decode_into

    nothing = np.zeros(0, np.uint8)  # which is refused, by the kernel itself
    decode_into(nothing, nothing, Window(0, 0, 1, 1), 1, np.empty((1, 1, 3), np.uint8))


@cache
def load_packing_kernel() -> None:
    """Do the same for the kernel that packs JPEGs for a GPU."""
    from hfvision.codecs.jpeg.regions import pack

    nothing = np.zeros(0, np.uint8)
    pack(nothing, nothing, Window(0, 0, 1, 1), 1)
