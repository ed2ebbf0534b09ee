"""Decodes any image file: to its size alone, to 8-bit RGB, to labels, or with all its bands and bits."""

import io

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps

from hfvision.codecs.conversion_warnings import no_fixed_range
from hfvision.codecs.encoded import Encoded, is_link, parse_link
from hfvision.codecs.headers import MAX_PIXELS, TIFF_MAGICS, Header, check_size, open_image, read_header, turn_upright
from hfvision.codecs.jpeg.libjpeg import decode_jpeg
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.png import PNG_BITS, PNG_COLOR_TYPE, PNG_MAGIC, decode_png
from hfvision.codecs.tiff import check_dtype, held_tiff, rgb_tiff
from hfvision.codecs.tiled_codec import tiff_summary
from hfvision.errors import DataError
from hfvision.timing import timed
from hfvision.window import Size

_JPEG_2000_MAGICS = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}


def decode_photo(file: Encoded, rows: int) -> np.ndarray:
    """Decode at least the first `rows` rows of a file as upright (H, W, 3) uint8 RGB."""
    stored = _decode(file.checked(), file.size, rows if file.orientation <= 2 else None, file.name)
    return _turn_and_check(stored, file, file.size, rows)


@timed("decode")
def decode_reduced(file: Encoded, rows: int, factor: int) -> np.ndarray:
    """Decode at least the first `rows` rows of a JPEG, reduced by that factor. Its sides are rounded up."""
    height, width = (-(-side // factor) for side in file.size)
    stored = decode_jpeg(file.checked(), rows if file.orientation <= 2 else max(height, width), factor)
    return _turn_and_check(stored, file, (height, width), rows)


def _turn_and_check(stored: np.ndarray | None, file: Encoded, size: Size, rows: int) -> np.ndarray:
    height, width = size
    pixels = None if stored is None else turn_upright(stored, file.orientation)
    if pixels is None or pixels.shape[1] != width or not rows <= len(pixels) <= height:
        raise file.damaged()
    return pixels


@timed("decode")
def decode_labels(file: Encoded) -> np.ndarray:
    """Decode a mask's values as they are stored: (H, W, 1) uint8 or uint16, or (H, W, 3) colours."""
    data = file.checked()
    values = decode_png(data, file.size[0])
    if values is not None and values.shape[1] == file.size[1]:
        return values
    values = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    if values is None or values.shape[:2] != file.size:
        raise file.damaged()
    return values[..., None] if values.ndim == 2 else cv2.cvtColor(values, cv2.COLOR_BGRA2RGB)


@timed("decode")
def _decode(data: np.ndarray, size: Size, rows: int | None, name: str) -> np.ndarray | None:
    """Decode the stored pixels as (H, W, 3) RGB, maybe only down to `rows`. Return None for a damaged file."""
    start = data[:8].tobytes()
    if start.startswith(JPEG_MAGIC) and (pixels := decode_jpeg(data, rows or max(size))) is not None:
        return pixels
    if start == PNG_MAGIC and rows and (pixels := decode_png(data, rows)) is not None:
        return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    beyond_pillow = size[0] * size[1] > (PIL.Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    if beyond_pillow or start.startswith((JPEG_MAGIC, PNG_MAGIC)):
        return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        with PIL.Image.open(io.BytesIO(data.data)) as image:
            return _rgb_pixels(image, name)
    except DataError:
        raise
    except Exception:  # Pillow's readers raise nearly anything at a damaged file
        return None


def upright_pixels(image: PIL.Image.Image) -> np.ndarray:
    """Convert a Pillow image to (H, W, 3) uint8, turned as its EXIF data says, like the same file as bytes."""
    return _rgb_pixels(PIL.ImageOps.exif_transpose(image))


def _rgb_pixels(image: PIL.Image.Image, name: str = "The image") -> np.ndarray:
    if image.mode.startswith("I;16"):
        # Keep the high byte, as OpenCV does for a PNG. Pillow would clip nearly every value to white.
        return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
    if image.mode in ("I", "F"):
        raise no_fixed_range(name)
    return np.array(image.convert("RGB"))


def plain_layout(data: bytes | memoryview) -> tuple[int, np.dtype] | None:
    """Return the bands and the dtype that `decode_native` will give, if the header alone tells them."""
    start = bytes(data[:32])
    if start.startswith(PNG_MAGIC) and start[PNG_COLOR_TYPE] in _PNG_BANDS:
        return _PNG_BANDS[start[PNG_COLOR_TYPE]], np.dtype(np.uint16 if start[PNG_BITS] > 8 else np.uint8)
    if start.startswith(JPEG_MAGIC):
        with open_image(data) as image:
            return 1 if image.mode == "L" else 3, np.dtype(np.uint8)
    return None


@timed("decode")
def decode_native(file: Encoded, as_indices: bool = False) -> np.ndarray:
    """Decode all bands and bits as upright (H, W, C). A palette gives its colours, or `as_indices` its indices."""
    data = file.checked().data
    try:
        layout = plain_layout(data)
        if layout and data[: len(JPEG_MAGIC)] == JPEG_MAGIC:
            return np.ascontiguousarray(decode_photo(file, file.size[0])[..., : layout[0]])
        if layout:  # the decoder adds a band for a colour that is marked as transparent
            stored = np.atleast_3d(imagecodecs.png_decode(data))[..., : layout[0]]
        elif bytes(data[:8]).startswith(_JPEG_2000_MAGICS):
            stored = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
        else:
            with open_image(data) as image:
                stored = np.atleast_3d(_pillow_values(image, as_indices))
    except (DataError, MemoryError):
        raise
    except Exception:  # the decoders raise nearly anything at damaged pixels
        raise file.damaged() from None
    pixels = turn_upright(np.ascontiguousarray(stored, check_dtype(stored.dtype, file.name)), file.orientation)
    if pixels.shape[:2] != file.size:
        raise file.damaged()
    return pixels


def native_pixels(image: PIL.Image.Image) -> np.ndarray:
    """Convert a Pillow image to upright (H, W, C) values, with all its bands and bits."""
    values = np.atleast_3d(_pillow_values(PIL.ImageOps.exif_transpose(image), as_indices=False))
    return values.astype(check_dtype(values.dtype, "The image"))


def _pillow_values(image: PIL.Image.Image, as_indices: bool) -> np.ndarray:
    if image.mode in ("CMYK", "YCbCr", "PA") or (image.mode == "P" and not as_indices):
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    values = np.asarray(image)
    if values.dtype == np.bool_:
        return values.view(np.uint8).clip(0, 1)
    # Pillow widens some files of 16 bits to 32.
    is_widened = image.mode == "I" and 0 <= values.min() <= values.max() < 2**16
    return values.astype(np.uint16) if is_widened else values


def file_header(data: bytes, name: str, is_native: bool = False) -> Header:
    """Read the size and orientation of an image as it will be decoded: natively, or as 8-bit RGB."""
    if is_link(data):
        link = parse_link(data, name)
        return Header((link.height, link.width), 1)
    tiff = None
    if is_native and data.startswith(TIFF_MAGICS):
        tiff = held_tiff(data, name)
    elif has_regions(data):
        tiff = rgb_tiff(data, name)
    if tiff is None:
        return read_header(data, name)
    check_size(tiff.sizes[0], name)
    return Header(tiff.sizes[0], 1)


def has_regions(data: bytes | memoryview) -> bool:
    """Tell whether the bytes are a link, or a tiled TIFF that is not in the tiled codec."""
    return is_link(data) or bool((summary := tiff_summary(data)) and summary.is_tiled and not summary.is_ours)


def encoded_file(data: bytes, name: str, is_native: bool = False) -> Encoded:
    """Wrap the bytes of an image file, with what its header tells."""
    header = file_header(data, name, is_native)
    array = np.frombuffer(data, np.uint8)
    return Encoded(array, header.upright_size, header.orientation, name, by_region=has_regions(data))
