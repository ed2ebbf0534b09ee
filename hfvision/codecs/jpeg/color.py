"""Turns planes of Y, Cb and Cr into RGB, with libjpeg's smooth upsampling of chroma and its rounding."""

from typing import NamedTuple

from hfvision.codecs.jpeg.lanes import Planes
from hfvision.compiling import pasted
from hfvision.vectors import Scalar, Vector, interleave, load8, store8, vector_function
from hfvision.window import Window

PIXELS = 32
"""How many are converted at once. A row of a plane has twice as many bytes to spare."""


class Chroma(NamedTuple):
    """How the chroma planes cover the luma plane.

    Attributes:
        across, down: 1 or 2 pixels for a sample. `across` is 0 for a grey image.
        reach: 1 if a sample is blended with its neighbours, and 0 if it is repeated.
        height, width: The samples that lie within the image. Those at the edge are their own neighbours.
    """

    across: int
    down: int
    reach: int
    height: int
    width: int


def _load_samples(address: Scalar, count: int) -> Vector:
    return address.load(8, count).resize(16, is_signed=False)


def _scaled(samples: Vector, factor: int) -> Vector:
    """Multiply by `factor` / 65536 and round, in steps that fit 16 bits."""
    return ((((samples + samples).resize(32) * factor) >> 16).resize(16) + 1) >> 1


@vector_function
def _convert(luma: Scalar, blue: Scalar, red: Scalar, out: Scalar) -> None:
    """Apply the weights of JFIF, in 65536ths. Whole multiples are added apart, so that the rest fits 16 bits."""
    y, cb, cr = _load_samples(luma, PIXELS), _load_samples(blue, PIXELS) - 128, _load_samples(red, PIXELS) - 128
    green = ((cb.resize(32) * -22554 + cr.resize(32) * 18734 + 32768) >> 16).resize(16) - cr
    differences = cr + _scaled(cr, 26345), green, cb + cb + _scaled(cb, -14942)
    out.store(interleave(*((y + difference).clamp(0, 255).resize(8) for difference in differences)))


@vector_function
def _upsample(near: Scalar, far: Scalar, reach: Scalar, left_bias: Scalar, right_bias: Scalar, out: Scalar) -> None:
    """Make two pixels of each sample. The nearer row and column each count three times as much as the farther."""
    count = PIXELS // 2
    left, middle, right = (
        _load_samples(near + reach * side, count) * 3 + _load_samples(far + reach * side, count) for side in (-1, 0, 1)
    )
    even = (middle * 3 + left + left_bias.repeat(16, count)) >> 4
    odd = (middle * 3 + right + right_bias.repeat(16, count)) >> 4
    out.store(even | (odd << 8))


@pasted
def planes_to_rgb(planes: Planes, chroma: Chroma, window: Window, lines: int, out: int, stride: int) -> None:
    """Convert a window of the planes into RGB rows at `out`. `lines` has 3 * (width + 3 * PIXELS) bytes of scratch."""
    blue_line, length = lines, window.width + 3 * PIXELS
    red_line, last_pixels = blue_line + length, blue_line + 2 * length
    left_bias, right_bias = (8, 7) if chroma.down == 2 else (4, 8)
    for address in range(blue_line, last_pixels):
        store8(address, 128)  # which a grey image keeps
    for row in range(chroma.height if chroma.across == 2 else 0):
        for plane in (planes.blue, planes.red):
            first = plane + row * planes.chroma_stride
            store8(first - 1, load8(first))
            store8(first + chroma.width, load8(first + chroma.width - 1))
    for y in range(window.top, window.top + window.height):
        luma, blue, red = planes.luma + y * planes.luma_stride + window.left, blue_line, red_line
        if chroma.across == 1:
            offset = y * planes.chroma_stride + window.left
            blue, red = planes.blue + offset, planes.red + offset
        elif chroma.across == 2:
            row = y // chroma.down
            other = min(max(row + (y % 2 * 2 - 1) * (chroma.down - 1), 0), chroma.height - 1)
            for plane, line in ((planes.blue, blue_line), (planes.red, red_line)):
                near = plane + row * planes.chroma_stride + window.left // 2
                far = near + (other - row) * planes.chroma_stride
                for x in range(0, window.width + 1, PIXELS):
                    _upsample(near + x // 2, far + x // 2, chroma.reach, left_bias, right_bias, line + x)
            blue, red = blue_line + window.left % 2, red_line + window.left % 2
        for start in range(0, window.width, PIXELS):
            x = max(min(start, window.width - PIXELS), 0)  # the last ones overlap those before
            _convert(luma + x, blue + x, red + x, out + 3 * x if window.width >= PIXELS else last_pixels)
        for byte in range(3 * window.width if window.width < PIXELS else 0):
            store8(out + byte, load8(last_pixels + byte))
        out += stride
