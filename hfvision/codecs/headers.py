"""What an image file says of its size and its EXIF orientation, and how that is applied or stripped."""

import io
import math
import struct
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image
from PIL.ExifTags import Base as Tag

from hfvision.codecs.encoded import LINK_MAGIC
from hfvision.codecs.jpeg.segments import APP1, JPEG_MAGIC, START_OF_SCAN, jpeg_segments, read_baseline
from hfvision.codecs.png import PNG_MAGIC, png_chunks
from hfvision.errors import DataError
from hfvision.window import Size

UNREADABLE = 0
KEEP_NATIVE = 'To keep its pixels as they are, give pixels="native" (--pixels native)'
MAX_PIXELS = 2**30  # OpenCV's limit
MAX_SIDE = 1_000_000  # libpng's limit
_PNG_METADATA_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHER_KINDS = (
    *((4, b"ftyp" + brand, "HEIF") for brand in (b"heic", b"heix", b"mif1", b"msf1")),
    (128, b"DICM", "DICOM"),
    (0, b"v/1\x01", "OpenEXR"),
    (0, b"\xff\x0a", "JPEG XL"),
    (4, b"JXL ", "JPEG XL"),
    (0, b"\x93NUMPY", "NumPy"),
)


class Header(NamedTuple):
    """What an image file says of itself. `orientation` is EXIF's 1 to 8, or UNREADABLE."""

    stored_size: Size
    orientation: int

    @property
    def upright_size(self) -> Size:
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


def unreadable_error(name: str, problem: str) -> DataError:
    """Make the error of an image that cannot be read. `problem` follows its name, and has no last full stop."""
    return DataError(f"{name} {problem}.").about("unreadable_image", name)


def open_image(data: bytes | memoryview) -> PIL.Image.Image:
    """Open the bytes with Pillow, but without its limit on pixels, which is a global setting of the user's."""
    PIL.Image.init()
    prefix = bytes(data[:16])
    for kind in PIL.Image.ID:
        factory, accepts = PIL.Image.OPEN[kind]
        try:
            if accepts and accepts(prefix) is True:
                return factory(io.BytesIO(data), "")
        except (SyntaxError, IndexError, TypeError, struct.error):
            continue
    return PIL.Image.open(io.BytesIO(data))


def read_header(data: bytes, name: str) -> Header:
    if _is_bare_jpeg(data) and (baseline := read_baseline(data)):  # Pillow takes several times as long
        size = baseline.height, baseline.width
        check_size(size, name)
        return Header(size, 1)
    try:
        with open_image(data) as image:
            if image.format == "EPS":  # decoding would run it, in Ghostscript
                raise ValueError
            size = image.height, image.width
            header = Header(size, _orientation(image, data) if math.prod(size) <= MAX_PIXELS else 1)
    except PIL.Image.DecompressionBombError as error:
        raise DataError(f"{name}: {error} Save it as PNG, JPEG or TIFF.").about("unreadable_image", name) from None
    except Exception:  # Pillow's readers raise nearly anything at a damaged header
        raise unreadable_error(name, _why_unreadable(data)) from None
    check_size(size, name)
    return header


def _why_unreadable(data: bytes) -> str:
    """Say why a file cannot be read. A sound file of an unsupported kind must not be called damaged."""
    for offset, magic, kind in _OTHER_KINDS:
        if data[offset : offset + len(magic)] == magic:
            return f"is a {kind} file, which is not read. Convert it to PNG or JPEG"
    if data.startswith(TIFF_MAGICS):
        import tifffile

        with suppress(Exception), tifffile.TiffFile(io.BytesIO(data)) as tiff:
            page = tiff.pages.first
            if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) <= len(data):
                bands = f"{page.samplesperpixel} band(s) of {page.dtype}"
                return f"is a TIFF with {bands}, which is not read as 8-bit RGB. {KEEP_NATIVE}"
    return f"is not an image, or is damaged ({len(data)} bytes). Replace it, or take it out of the dataset"


def read_orientation(data: bytes, name: str) -> int:
    """Read an image's EXIF orientation. Most files have no metadata, which is quicker to see than their header."""
    if data.startswith((*TIFF_MAGICS, LINK_MAGIC)) or _is_bare_png(data) or _is_bare_jpeg(data):
        return 1
    return read_header(data, name).orientation


def _is_bare_png(data: bytes) -> bool:
    """Tell whether the file is a PNG without EXIF or XMP."""
    return data.startswith(PNG_MAGIC) and not any(mark in data for mark in _PNG_METADATA_MARKS)


def _is_bare_jpeg(data: bytes) -> bool:
    """Tell whether the file is a JPEG without EXIF or XMP."""
    return data.startswith(JPEG_MAGIC) and all(marker != APP1 for marker, _, _ in jpeg_segments(data))


def check_size(size: Size, name: str) -> None:
    if math.prod(size) > MAX_PIXELS or max(size) > MAX_SIDE:
        limit = f"{MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
        problem = f"is {size[1]}x{size[0]}, and the limit is {limit}. Save it as a tiled TIFF, which has none"
        raise unreadable_error(name, problem)


def _orientation(image: PIL.Image.Image, data: bytes) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these upright as it opens them
    if _is_bare_png(data):
        return 1  # asking Pillow would decode the whole file
    try:
        if "exif" in image.info:
            # Pillow hides a failure while it opens a JPEG, and raises it for other formats.
            PIL.Image.Exif().load(image.info["exif"])
        exif = image.getexif()
        orientation = exif.get(Tag.Orientation, 1)
        if orientation not in range(2, 9):
            return 1
        exif.tobytes()  # `datasets` rewrites the tags when it rotates an image, so check that this works
    except Exception:  # Pillow raises many kinds of error for damaged tags
        return UNREADABLE
    return int(orientation)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored (H, W, C) pixels as their EXIF orientation says."""
    if orientation <= 1:
        return pixels
    is_mirrored, is_upside_down = reversed_axes(orientation)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
        return np.ascontiguousarray(pixels[:: -1 if is_upside_down else 1, :: -1 if is_mirrored else 1])
    # NumPy copies three bytes at a time, and takes longer than the decoder.
    pixels = cv2.transpose(pixels) if orientation >= 5 else pixels
    return pixels if orientation == 5 else cv2.flip(pixels, -1 if is_mirrored and is_upside_down else int(is_mirrored))


def reversed_axes(orientation: int) -> tuple[bool, bool]:
    """Tell whether the upright picture's x and y run against the stored rows or columns."""
    return orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def strip_metadata(data: bytes, name: str) -> bytes:
    """Remove EXIF and XMP from a file, so that every reader shows the pixels as they are stored."""
    if data.startswith(JPEG_MAGIC):
        return _strip_jpeg(data)
    if data.startswith(PNG_MAGIC):
        kept = (data[start:end] for chunk, start, end in png_chunks(data) if chunk not in _PNG_METADATA_CHUNKS)
        return PNG_MAGIC + b"".join(kept)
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
