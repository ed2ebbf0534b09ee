"""Images whose size is known and whose pixels are made only when asked for."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.headers import JPEG_MAGIC, MAX_PIXELS, PNG_MAGIC
from hfvision.codecs.jpeg import decode_jpeg
from hfvision.codecs.orientation import turn_upright
from hfvision.codecs.png import decode_png
from hfvision.codecs.tiff import MaybeTiled
from hfvision.errors import DataError
from hfvision.timing import timed
from hfvision.window import Size, Window


class Picture:
    """An (H, W, C) uint8 image, decoded or not."""

    size: Size
    channels: int
    reads_windows = False
    """Whether reading a window costs only that window."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.size, self.channels

    def read(self, window: Window) -> np.ndarray:
        """The pixels inside `window`. They may be a view of shared memory: do not write to them."""
        raise NotImplementedError

    def read_into(self, window: Window, out: np.ndarray) -> None:
        """Put them into `out`, an (H, W, C) array whose rows may be part of wider ones."""
        out[...] = self.read(window)

    def write(self, out: np.ndarray) -> None:
        """The same for all pixels."""
        self.read_into(Window.whole(self.size), out)

    def prepare(self) -> bool:
        """Do now what other processes may be waiting for. False if this one would have to wait for them."""
        return True

    def to_array(self) -> np.ndarray:
        out = np.empty(self.shape, np.uint8)
        self.write(out)
        return out


class ArrayPicture(Picture):
    reads_windows = True

    def __init__(self, pixels: np.ndarray) -> None:
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not pixels.size:
            raise ValueError(f"An image is uint8 with shape (H, W, 3) or (H, W, 1), not {pixels.dtype} {pixels.shape}.")
        self.pixels = np.ascontiguousarray(pixels)
        self.size = pixels.shape[0], pixels.shape[1]
        self.channels = pixels.shape[2]

    def read(self, window: Window) -> np.ndarray:
        return self.pixels[window.slices]

    def to_array(self) -> np.ndarray:
        return self.pixels


class EncodedPicture(MaybeTiled, Picture):  # type: ignore[override]
    """An image file that decodes to upright RGB."""

    channels = 3

    def __init__(self, file: Encoded) -> None:
        self.file, self.size = file, file.size

    def read(self, window: Window) -> np.ndarray:
        if self.blocks is not None:
            return self.blocks.read(window)
        (height, width), orientation = self.size, self.file.orientation
        stored = _decode(self.file.checked(), self.size, window.bottom if orientation <= 2 else None)
        pixels = None if stored is None else turn_upright(stored, orientation)
        if pixels is None or pixels.shape[1] != width or not window.bottom <= len(pixels) <= height:
            raise self.file.damaged()
        return pixels[window.slices]

    def read_into(self, window: Window, out: np.ndarray) -> None:
        if self.blocks is None:
            out[...] = self.read(window)
        else:
            self.blocks.read(window, out)


class Frames(Picture):
    """Pictures of one size, one after another in time. Its arrays are (T, H, W, C)."""

    def __init__(self, pictures: Sequence[Picture]) -> None:
        shapes = {(*picture.size, picture.channels) for picture in pictures}
        if len(shapes) != 1:
            raise ValueError(f"A clip needs one or more frames of one shape, not {sorted(shapes)}.")
        self.pictures, self.size, self.channels = tuple(pictures), pictures[0].size, pictures[0].channels

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.pictures), *self.size, self.channels

    def read(self, window: Window) -> np.ndarray:
        return np.stack([picture.read(window) for picture in self.pictures])

    def write(self, out: np.ndarray) -> None:
        for picture, frame in zip(self.pictures, out, strict=True):
            picture.write(frame)


@timed("decode")
def _decode(data: np.ndarray, size: Size, rows: int | None) -> np.ndarray | None:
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
            return rgb_pixels(image)
    except Exception:  # Pillow's readers raise nearly anything at a damaged file
        return None


def upright_pixels(image: PIL.Image.Image) -> np.ndarray:
    """(H, W, 3) uint8, turned as its EXIF data says, like the same file given as bytes."""
    return rgb_pixels(PIL.ImageOps.exif_transpose(image))


def rgb_pixels(image: PIL.Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):
        # Keep the high byte, as OpenCV does for a PNG. Pillow would clip nearly every value to white.
        return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
    if image.mode in ("I", "F"):
        raise DataError("32-bit pixels have no fixed range")
    return np.array(image.convert("RGB"))
