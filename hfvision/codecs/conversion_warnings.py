"""What an image file holds beyond one picture of 8-bit RGB, and so loses when it is decoded as that."""

import math
import re
from contextlib import suppress

import cv2
import numpy as np
import PIL.Image
from PIL.ExifTags import Base as Tag

from hfvision.codecs.headers import KEEP_NATIVE, open_image, unreadable_error
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.png import PNG_BITS, PNG_COLOR_TYPE, PNG_MAGIC, png_chunks
from hfvision.codecs.tiff import TiffImage, held_tiff, rgb_tiff
from hfvision.codecs.tiled_codec import tiff_summary
from hfvision.errors import DataError

_PNG_HAS_ALPHA = 4
_PPM_HEADER = re.compile(rb"P[2356](?:(?:\s|#.*\n)+(\d{1,9})){3}\s")
_JPEG_2000_BITS = re.compile(rb"(?s)(?:\0\0\0\x0cjP  .*?)?\xff\x4f\xff\x51.{38}(.)")  # stored as bits - 1
_TIFF_ALPHA = (1, 2)
_MOST_PIXELS_DECODED = 2**26

_DEPTH = f"has more than 8 bits a channel, of which only the highest 8 are read. {KEEP_NATIVE}"
_BANDS = f"has more than three bands, of which only the first three are read. {KEEP_NATIVE}"
_TRANSPARENCY = (
    "has transparency, which is not read, so the colours that it hides will show. Put the picture on a background"
)
_DEEP_PPM = "has more than 8 bits a channel, which are not read from a colour PPM. Save it as PNG or TIFF"
_FRAMES = "has several frames or pages, of which only the first is read. Save each as a file"


def pixel_losses(image: bytes | TiffImage | PIL.Image.Image, name: str, pixels: str | None) -> list[str]:
    """List what reading an image as `pixels` loses. Without that choice, refuse to lose bands or most levels."""
    is_native = pixels == "native"
    if isinstance(image, PIL.Image.Image):
        losses = [] if is_native else _picture_warnings(image, name)
    elif isinstance(image, bytes):
        losses = _file_warnings(image, name, is_native)
    else:
        losses = _tiff_warnings(image, is_native)
    if pixels is None and (_BANDS in losses or (_FRAMES in losses and _has_bands_as_pages(image, name))):
        problem = "has bands that 8-bit RGB would lose"
    elif pixels is None and _DEPTH in losses and _loses_most_levels(image):
        problem = "has more than 8 bits a channel, and would lose most of its levels as 8-bit RGB"
    else:
        return losses
    raise DataError(f'{name} {problem}. {KEEP_NATIVE}. To convert it, give pixels="rgb".').about("lost_pixels", name)


def _has_bands_as_pages(image: bytes | TiffImage | PIL.Image.Image, name: str) -> bool:
    """Tell whether a file is a TIFF of several grey pages, as Ultralytics stores multispectral images."""
    if not isinstance(image, bytes) or not tiff_summary(image):
        return False
    with suppress(DataError), open_image(image) as picture:
        return len(picture.getbands()) == 1 < held_tiff(image, name).bands
    return False


def _loses_most_levels(image: bytes | TiffImage | PIL.Image.Image) -> bool:
    """Tell whether the high bytes of 16-bit pixels would use under half of their range, and merge most levels."""
    if isinstance(image, TiffImage):  # too large to look at
        return True
    if isinstance(image, bytes):
        values = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    else:
        values = np.asarray(image)
    if values is None or values.itemsize != 2:
        return False
    levels = np.flatnonzero(np.bincount(values.ravel()))
    kept = np.unique(levels >> 8)
    return kept[-1] - kept[0] < 128 and 2 * len(kept) <= len(levels)


def _file_warnings(data: bytes, name: str, is_native: bool) -> list[str]:
    """List what decoding loses of a file with a readable header, in words that follow its name, with remedies."""
    if data.startswith(JPEG_MAGIC):
        return []
    if tiff_summary(data) and (tiff := held_tiff(data, name) if is_native else rgb_tiff(data, name)):
        losses = _tiff_warnings(tiff, is_native)
        if _BANDS not in losses:
            return losses
        with open_image(data) as image:  # which tells an opaque alpha band from others
            return [loss for loss in _picture_warnings(image, name) if loss != _FRAMES or tiff.has_other_images]
    depth = [_DEPTH] if _is_deep(data) else []
    if data.startswith(PNG_MAGIC) and not _may_be_transparent_or_animated(data):
        return [] if is_native else depth
    with open_image(data) as image:
        if not is_native:
            return list(dict.fromkeys(depth + _picture_warnings(image, name)))
        if depth and image.format == "PPM" and image.mode == "RGB":
            return [_DEEP_PPM]
        return [_FRAMES] if _has_frames(image) else []


def _tiff_warnings(tiff: TiffImage, is_native: bool) -> list[str]:
    """List what decoding loses of a TIFF that is read by region."""
    lost = {
        _DEPTH: not is_native and tiff.dtype.itemsize > 1,
        _BANDS: not is_native and tiff.bands > 3,
        _FRAMES: tiff.has_other_images,
    }
    return [loss for loss, is_lost in lost.items() if is_lost]


def _is_deep(data: bytes) -> bool:
    """Tell whether a PNG, PPM or JPEG 2000 has over 8 bits a channel. Pillow shows 8, whatever they have."""
    if data.startswith(PNG_MAGIC):
        return data[PNG_BITS] > 8
    if highest := _PPM_HEADER.match(data):
        return int(highest[1]) > 255
    bits = _JPEG_2000_BITS.match(data, 0, 2**16)
    return bool(bits and bits[1][0] % 128 >= 8)


def _picture_warnings(image: PIL.Image.Image, name: str) -> list[str]:
    """List what decoding loses of a Pillow image. Raises DataError if it cannot be read as 8 bits at all."""
    if image.mode in ("I", "F"):
        raise no_fixed_range(name)
    tags = getattr(image, "tag_v2", {})
    losses = []
    if image.mode.startswith("I;16") or max(tags.get(Tag.BitsPerSample, (8,))) > 8:
        losses.append(_DEPTH)
    has_further_band = tags.get(Tag.SamplesPerPixel, 1) > 3 and image.mode != "CMYK"
    if has_further_band and tags.get(Tag.ExtraSamples, ()) not in [(kind,) for kind in _TIFF_ALPHA]:
        losses.append(_BANDS)
    elif image.has_transparency_data and _is_transparent(image):
        losses.append(_TRANSPARENCY)
    if _has_frames(image):
        losses.append(_FRAMES)
    return losses


def no_fixed_range(name: str) -> DataError:
    problem = "has signed, 32-bit or floating-point pixels, which have no fixed range"
    return unreadable_error(name, f"{problem}. {KEEP_NATIVE}")


def _may_be_transparent_or_animated(png: bytes) -> bool:
    if png[PNG_COLOR_TYPE] & _PNG_HAS_ALPHA:
        return True
    for name, _, _ in png_chunks(png):
        if name in (b"tRNS", b"acTL", b"IDAT"):
            return name != b"IDAT"
    return False


def _is_transparent(image: PIL.Image.Image) -> bool:
    """Tell whether any pixel is transparent. Many screenshots have an alpha channel that is opaque all over."""
    if math.prod(image.size) > _MOST_PIXELS_DECODED:
        return True
    try:
        alpha = (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")
    except Exception:  # the decoder reports damaged pixels later
        return False
    return alpha.getextrema() != (255, 255)


def _has_frames(image: PIL.Image.Image) -> bool:
    try:
        return image.format != "MPO" and bool(getattr(image, "is_animated", False))  # cameras add previews as MPO
    except Exception:  # the decoder reports damaged pixels later
        return False
