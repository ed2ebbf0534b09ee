"""Images whose size is known and whose pixels are made only when asked for."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np
import PIL.Image

from hfvision.errors import DataError
from hfvision.items.orientation import JPEG_MAGIC, PNG_MAGIC, read_header, turn_upright
from hfvision.items.window import Size, Window


class Picture(ABC):
    """An (H, W, C) uint8 image, decoded or not."""

    size: Size
    channels: int

    @abstractmethod
    def read(self, window: Window) -> np.ndarray:
        """The pixels inside `window`. They may be a view of shared memory: do not write to them."""

    def write(self, out: np.ndarray) -> None:
        """Put all pixels into `out`, an (H, W, C) array whose rows may be part of wider ones."""
        np.copyto(out, self.read(Window.whole(self.size)))

    def to_array(self) -> np.ndarray:
        out = np.empty((*self.size, self.channels), np.uint8)
        self.write(out)
        return out


class ArrayPicture(Picture):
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


@dataclass(eq=False)
class EncodedPicture(Picture):
    """An image file, given as a uint8 array of its bytes, that decodes to upright RGB. `name` is for messages."""

    data: np.ndarray
    size: Size
    orientation: int
    name: str
    channels: int = 3

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "EncodedPicture":
        header = read_header(data, name)
        return cls(np.frombuffer(data, np.uint8), header.upright_size, header.orientation, name)

    def read(self, window: Window) -> np.ndarray:
        stored = _decode(self.data)
        pixels = None if stored is None else turn_upright(stored, self.orientation)
        if pixels is None or pixels.shape[:2] != self.size:
            raise DataError(
                f"{self.name} cannot be decoded: the image is cut off or damaged. "
                "Replace it in the source dataset, or take it out, and build again."
            )
        return pixels[window.slices]


def _decode(data: np.ndarray) -> np.ndarray | None:
    """The stored pixels as (H, W, 3) RGB, or None. The format comes from the bytes, never from a file name."""
    if data[:8].tobytes().startswith((JPEG_MAGIC, PNG_MAGIC)):
        return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        with PIL.Image.open(io.BytesIO(data.data)) as image:
            return rgb_pixels(image)
    except (OSError, ValueError, SyntaxError):
        return None


def rgb_pixels(image: PIL.Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):
        # Keep the high byte, as OpenCV does for a PNG. Pillow would clip nearly every value to white.
        return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
    if image.mode in ("I", "F"):
        raise DataError("32-bit pixels have no fixed range")
    return np.array(image.convert("RGB"))
