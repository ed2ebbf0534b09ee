"""From the bytes of a file, or a Pillow image, to pixels."""

import io

import cv2
import numpy as np
import PIL.ImageOps

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.headers import MAX_PIXELS, turn_upright
from hfvision.codecs.jpeg.libjpeg import decode_jpeg
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.losses import no_fixed_range
from hfvision.codecs.png import PNG_MAGIC, decode_png
from hfvision.errors import DataError
from hfvision.timing import timed
from hfvision.window import Size


def decode_photo(file: Encoded, rows: int) -> np.ndarray:
    """(H, W, 3) uint8 upright RGB, with at least the first `rows` rows."""
    stored = _decode(file.checked(), file.size, rows if file.orientation <= 2 else None, file.name)
    return _checked_upright(stored, file, file.size, rows)


@timed("decode")
def decode_reduced(file: Encoded, rows: int, factor: int) -> np.ndarray:
    """As `decode_photo`, for a JPEG that is reduced by that factor. Its sides are rounded up."""
    height, width = (-(-side // factor) for side in file.size)
    stored = decode_jpeg(file.checked(), rows if file.orientation <= 2 else max(height, width), factor)
    return _checked_upright(stored, file, (height, width), rows)


def _checked_upright(stored: np.ndarray | None, file: Encoded, size: Size, rows: int) -> np.ndarray:
    height, width = size
    pixels = None if stored is None else turn_upright(stored, file.orientation)
    if pixels is None or pixels.shape[1] != width or not rows <= len(pixels) <= height:
        raise file.damaged()
    return pixels


@timed("decode")
def decode_labels(file: Encoded) -> np.ndarray:
    """The values of a mask as they are stored: (H, W, 1) uint8 or uint16, or (H, W, 3) colours."""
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
    """The stored pixels as (H, W, 3) RGB, maybe only down to `rows`, or None. The bytes tell the format, not a name."""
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
            return rgb_pixels(image, name)
    except DataError:
        raise
    except Exception:  # Pillow's readers raise nearly anything at a damaged file
        return None


def upright_pixels(image: PIL.Image.Image) -> np.ndarray:
    """(H, W, 3) uint8, turned as its EXIF data says, like the same file given as bytes."""
    return rgb_pixels(PIL.ImageOps.exif_transpose(image))


def rgb_pixels(image: PIL.Image.Image, name: str = "The image") -> np.ndarray:
    if image.mode.startswith("I;16"):
        # Keep the high byte, as OpenCV does for a PNG. Pillow would clip nearly every value to white.
        return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
    if image.mode in ("I", "F"):
        raise no_fixed_range(name)
    return np.array(image.convert("RGB"))
