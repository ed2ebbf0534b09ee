"""Applies an EXIF orientation, or strips it without touching the compressed pixels."""

import numpy as np

from hfvision.codecs.headers import APP1, JPEG_MAGIC, PNG_MAGIC, START_OF_SCAN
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
    kept, position = [data[:2]], 2
    while (position := data.find(b"\xff", position)) >= 0 and position + 4 <= len(data):
        marker = data[position + 1]
        if marker == START_OF_SCAN:
            return b"".join([*kept, data[position:]])
        if marker in (0x00, 0xFF):  # padding between segments
            position += 1
            continue
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        if marker != APP1:
            kept.append(data[position:end])
        position = end
    return data


def _strip_png(data: bytes) -> bytes:
    kept, position = [PNG_MAGIC], len(PNG_MAGIC)
    while position < len(data):
        end = position + 12 + int.from_bytes(data[position : position + 4])
        if data[position + 4 : position + 8] not in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            kept.append(data[position:end])
        position = end
    return b"".join(kept)
