"""The pixels of a file that is no TIFF, with all the bands and bits that it has."""

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps

from hfvision.codecs.decoding import decode_photo
from hfvision.codecs.encoded import Encoded
from hfvision.codecs.headers import open_image, turn_upright
from hfvision.codecs.jpeg.segments import JPEG_MAGIC
from hfvision.codecs.png import PNG_MAGIC
from hfvision.codecs.regions import checked_dtype
from hfvision.errors import DataError
from hfvision.timing import timed

_JPEG_2000_MAGICS = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_PNG_BITS, _PNG_COLOR_TYPE = 24, 25
_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}


def plain_layout(data: bytes | memoryview) -> tuple[int, np.dtype] | None:
    """The bands and the dtype that `decode_native` will give, if the header alone tells them."""
    start = bytes(data[:32])
    if start.startswith(PNG_MAGIC) and start[_PNG_COLOR_TYPE] in _PNG_BANDS:
        return _PNG_BANDS[start[_PNG_COLOR_TYPE]], np.dtype(np.uint16 if start[_PNG_BITS] > 8 else np.uint8)
    if start.startswith(JPEG_MAGIC):
        with open_image(data) as image:
            return 1 if image.mode == "L" else 3, np.dtype(np.uint8)
    return None


@timed("decode")
def decode_native(file: Encoded, as_indices: bool = False) -> np.ndarray:
    """(H, W, C), upright. A palette gives its colours, or with `as_indices` its indices."""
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
                stored = np.atleast_3d(_values(image, as_indices))
    except (DataError, MemoryError):
        raise
    except Exception:  # the decoders raise nearly anything at damaged pixels
        raise file.damaged() from None
    pixels = turn_upright(np.ascontiguousarray(stored, checked_dtype(stored.dtype, file.name)), file.orientation)
    if pixels.shape[:2] != file.size:
        raise file.damaged()
    return pixels


def native_pixels(image: PIL.Image.Image) -> np.ndarray:
    """(H, W, C) of a Pillow image, upright."""
    values = np.atleast_3d(_values(PIL.ImageOps.exif_transpose(image), as_indices=False))
    return values.astype(checked_dtype(values.dtype, "The image"))


def _values(image: PIL.Image.Image, as_indices: bool) -> np.ndarray:
    if image.mode in ("CMYK", "YCbCr", "PA") or (image.mode == "P" and not as_indices):
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    values = np.asarray(image)
    if values.dtype == np.bool_:
        return values.view(np.uint8).clip(0, 1)
    # Pillow widens some files of 16 bits to 32.
    is_widened = image.mode == "I" and 0 <= values.min() <= values.max() < 2**16
    return values.astype(np.uint16) if is_widened else values
