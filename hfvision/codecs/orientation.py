"""Applies an EXIF orientation, or strips it without touching the compressed pixels."""

import numpy as np

from hfvision.codecs.jpeg import APP1, JPEG_MAGIC, START_OF_SCAN, jpeg_segments
from hfvision.codecs.png import PNG_MAGIC, png_chunks
from hfvision.errors import DataError


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stored (H, W, C) pixels as they are meant to be seen."""
    if orientation <= 1:
        return pixels
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])


def strip_metadata(data: bytes, name: str) -> bytes:
    """The same file without EXIF and XMP, so that every reader shows the pixels as they are stored."""
    if data.startswith(JPEG_MAGIC):
        return _strip_jpeg(data)
    if data.startswith(PNG_MAGIC):
        return _strip_png(data)
    raise DataError(
        f"{name} has EXIF data that is unreadable or does not fit its annotations, and only JPEG and PNG files can "
        "have it removed here. Remove it with an image tool, or save the image as PNG."
    ).about("unreadable_image", name)


def _strip_jpeg(data: bytes) -> bytes:
    kept = [data[:2]]
    for marker, start, end in jpeg_segments(data):
        if marker == START_OF_SCAN:
            return b"".join([*kept, data[start:]])
        if marker != APP1:
            kept.append(data[start:end])
    return data


def _strip_png(data: bytes) -> bytes:
    metadata = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
    return PNG_MAGIC + b"".join(data[start:end] for name, start, end in png_chunks(data) if name not in metadata)
