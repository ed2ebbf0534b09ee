"""Decodes the file of a mask to the values that it stores, with what it says about them."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import PIL.Image
import pyarrow as pa

from hfvision.codecs.geo_info import Georeference, read_place
from hfvision.codecs.headers import TIFF_MAGICS, check_size, open_image, read_header, turn_upright
from hfvision.codecs.tiled_codec import NODATA_TAG
from hfvision.data.file_raster import TIFF_SUFFIXES
from hfvision.data.metainfo import Color
from hfvision.data.raster import present_values
from hfvision.errors import DataError
from hfvision.formats.common.file import File
from hfvision.formats.common.images import RowImage

VALUES = 2**16
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_MOST_MASK_VALUES = 32
_LARGEST_PROBED = 2**24  # bytes, and pixels
_GROUND_SLACK = 0.51  # pixels, since tools differ on whether a position is that of a corner or of a centre


class MaskPixels(NamedTuple):
    """A mask's upright (H, W) uint8 or uint16 values, or its (H, W, 3) colours.

    Attributes:
        colors: The colour of each value that a palette picture has.
        nodata: The value that the file declares to mean no data.
        void: (H, W) bool, true where the file has that value or -1. `values` are 0 there. It is None if there is none.
    """

    values: np.ndarray
    colors: Mapping[int, Color] = {}
    nodata: float | None = None
    void: np.ndarray | None = None
    is_bilevel: bool = False

    def with_white_as_255(self) -> np.ndarray:
        """Return the values, with those of a black and white mask of 1 bit or of 16 brought to 8 bits."""
        if self.is_bilevel or (self.values.itemsize > 1 and not (self.values % (VALUES - 1)).any()):
            return (self.values > 0) * np.uint8(255)
        return self.values


def read_mask(file: File, image: RowImage | None = None, brightness: bool = False) -> MaskPixels:
    """Read a lossless picture or, with `brightness`, any as grey. Unless blank, it must have its image's size."""
    try:
        mask = decode_mask(file.read(), str(file), brightness)
    except DataError as error:
        raise error.about("bad_mask", file) from None
    values = mask.values
    if image is None or image.size == values.shape[:2]:
        return mask
    sizes = size_mismatch(file, values.shape[:2], image)
    if (values != values[0, 0]).any() or mask.void is not None:
        message = f"{sizes}. Use the mask that was made for this image, at its size."
        raise DataError(message).about("size_mismatch", file)
    # Roboflow does not resize the blank mask of a background image.
    message = f"{sizes}. It has one value all over, which is taken for the whole image."
    image.report.warning("size_mismatch", file, message, "")
    return mask._replace(values=np.full((*image.size, *values.shape[2:]), values[0, 0]))


def size_mismatch(file: File, size: Sequence[int], image: RowImage) -> str:
    """Say that a raster of that height and width differs from its image."""
    return f"{file} is {size[1]}x{size[0]}, but its image {image.file} is {image.size[1]}x{image.size[0]}"


def decode_mask(data: bytes, name: str, brightness: bool = False) -> MaskPixels:
    """Decode the bytes of a lossless picture or, with `brightness`, of any as grey."""
    try:
        stored = None if brightness else _decode_plain_tiff(data, name)
        values, colors, nodata, *_ = stored or _decode_picture(data, name, brightness)
    except PIL.Image.DecompressionBombError as error:
        raise DataError(f"{name}: {error} Save it as PNG.") from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # the decoders raise nearly anything at damaged pixels
        raise DataError(f"{name} is cut off or damaged: {error}. Replace it, or take it out.") from None
    if values.dtype.kind == "b":
        return MaskPixels(values.view(np.uint8).clip(0, 1), is_bilevel=True)
    void = None
    if nodata or values.dtype.kind != "u":
        is_void = (values == (nodata or -1)) | (values == -1) | (values != values)
        if is_void.any():
            values = np.where(is_void, 0, values)
            void = is_void
    if values.dtype not in (np.uint8, np.uint16):
        if (values != values.clip(0, VALUES - 1).round()).any():
            raise DataError(f"{name} has values that are no whole numbers from -1 to 65535. Save it as grey PNG.")
        values = values.astype(np.uint16)
    return MaskPixels(values, colors, nodata, void)


def _decode_plain_tiff(data: bytes, name: str) -> MaskPixels | None:
    """Decode a TIFF of one band. Pillow would invert it if 0 is shown as white, as tifffile writes booleans."""
    if not data.startswith(TIFF_MAGICS):
        return None
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        if page.samplesperpixel > 1 and page.photometric < 2:
            raise DataError(f"{name} has {page.samplesperpixel} bands. Save one band that holds each pixel's class.")
        if page.photometric > 1 or page.tags.valueof("Orientation", 1) != 1:
            return None
        check_size(page.shape, name)
        nodata = page.tags.valueof(NODATA_TAG)
        return MaskPixels(page.asarray(), nodata=None if nodata is None else float(nodata))


def _decode_picture(data: bytes, name: str, brightness: bool) -> MaskPixels:
    """Decode a picture with Pillow. Refuse one whose values would not come out as they were meant."""
    orientation = read_header(data, name).orientation
    with open_image(data) as picture:
        has_alpha = "A" in picture.getbands()
        visible = _without_transparent(picture) if has_alpha and brightness else None
        if has_alpha and not (visible and visible.getbbox()) and _hides_in_alpha(picture):
            message = f"{name} tells pixels of one colour apart by their transparency, which is not read."
            raise DataError(f"{message} Save the mask as grey or palette PNG.")
        if picture.format == "JPEG" and not brightness:
            raise DataError(
                f"{name} is a JPEG, which blurs a mask's values. Export the masks as PNG. Black and white ones "
                "can also be read by segmentation_folder with threshold=128."
            )
        if brightness and not picture.mode.startswith(("I", "F")):
            picture.info.pop("transparency", None)  # Pillow would warn that it drops it
            picture = visible or picture.convert("L")
        stored = np.asarray(picture.convert("RGB") if len(picture.getbands()) > 1 else picture)
        levels = picture.getpalette() if picture.mode == "P" else None
    values = turn_upright(stored, orientation)
    palette = list(map(tuple, np.reshape(levels or (), (-1, 3)).tolist()))
    used = [index for index in present_values(values).tolist() if index < len(palette)] if palette else []
    if palette[:2] in ([_WHITE], [_WHITE, _BLACK]) and max(used, default=0) < 2:  # an optimiser has put white first
        return MaskPixels(1 - values, {1 - index: palette[index] for index in used})
    return MaskPixels(values, {index: palette[index] for index in used})


def _without_transparent(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Convert a picture with an alpha band to grey, in which what cannot be seen is black."""
    return PIL.Image.fromarray(np.asarray(picture.convert("L")) * (np.asarray(picture.getchannel("A")) > 0))


def _hides_in_alpha(picture: PIL.Image.Image) -> bool:
    """Return whether one colour is both transparent and visible in the picture."""
    colors = picture.convert("RGBA").getcolors(VALUES) or []
    clear, solid = ({rgba[:3] for _, rgba in colors if bool(rgba[3]) == shows} for shows in (False, True))  # type: ignore[index]
    return not clear.isdisjoint(solid)


def value_counts(values: np.ndarray) -> np.ndarray:
    """Count the pixels of each value up to 255, and those of any higher one. The result is (257,)."""
    return np.bincount(np.minimum(values, 256, dtype=np.uint16).ravel(), minlength=257)


def black_and_white(counts: Sequence[np.ndarray], class_count: int) -> str:
    """Describe how masks with these `value_counts` are black and white. Return "" if they are not."""
    total = np.sum([np.zeros(257, np.int64), *counts], axis=0)
    if not (total[0] and total[255]) or total[256]:
        return ""
    if not (grey := total[1:255].sum()):
        return "hold only 0 and 255"
    # Few datasets have labels as high as a light grey, and theirs cover much of a mask.
    has_soft_edges = total[max(160, class_count) : 255].any() and 4 * grey < total.sum()
    return "hold 0 and 255 with soft edges" if has_soft_edges else ""


def looks_like_mask(file: File) -> bool:
    """Tell whether a file is a lossless picture of few values."""
    if file.suffix in (".jpg", ".jpeg") or file.size > _LARGEST_PROBED:
        return False
    with suppress(Exception), open_image(file.read()) as picture:  # a damaged file is reported when it is read
        return picture.width * picture.height <= _LARGEST_PROBED and bool(picture.getcolors(_MOST_MASK_VALUES))
    return False


def check_same_ground(file: File, image: RowImage) -> None:
    """Refuse a raster whose georeference puts it elsewhere than its image."""
    if not (raster := _georeference(file)) or not (scene := _georeference(image.file)):
        return
    height, width = image.size
    corners = np.array([[0, width, 0], [0, 0, height], [1, 1, 1]])
    apart = np.hypot(*np.subtract(raster.transform, scene.transform).reshape(2, 3) @ corners).max()
    pixels = apart / (np.hypot(scene.transform[0], scene.transform[3]) or 1)
    if (raster.crs and scene.crs and raster.crs != scene.crs) or pixels > _GROUND_SLACK:
        how = f"by {pixels:.3g} pixels" if raster.crs == scene.crs else f"in {raster.crs} and in {scene.crs}"
        message = f"{file} and its image {image.file} lie on different ground, {how}. Warp it onto the image's grid."
        raise DataError(message).about("size_mismatch", file)


def _georeference(file: File) -> Georeference | None:
    if file.suffix not in TIFF_SUFFIXES:
        return None
    import tifffile

    with suppress(Exception), tifffile.TiffFile(pa.BufferReader(pa.py_buffer(file.array()))) as tiff:  # as above
        return (place := read_place(tiff.pages.first.tags)) and place.georeference
    return None
