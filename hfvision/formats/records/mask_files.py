"""The integers that a mask's file holds, whether it is grey, has a palette or is in colour."""

from collections.abc import Mapping, Sequence

import numpy as np
import PIL.Image

from hfvision.codecs.headers import open_image, read_header, turn_upright
from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.records.findings import remark
from hfvision.items.metainfo import Color
from hfvision.window import Size

VALUES = 2**16
MASKS_PROBED = 10


def read_mask(file: File, size: Size, image: File, colors: Mapping[Color, int] | None = None) -> np.ndarray:
    """The (H, W) uint8 or uint16 values of the mask of `image`: a palette's indices, or what `colors` gives."""
    values = read_picture(file, size, image)
    if values.ndim == 2:
        return values
    grey = (values == values[..., :1]).all()
    packed = values.astype(np.uint32) @ np.array((2**16, 2**8, 1), np.uint32)
    present, positions = np.unique(packed, return_inverse=True)
    found = [(value >> 16, value >> 8 & 255, value & 255) for value in present.tolist()]
    if colors and all(color in colors for color in found):
        return np.array([colors[color] for color in found], np.uint16)[positions].reshape(size)
    if grey:
        return np.ascontiguousarray(values[..., 0])
    stray = next(color for color in found if color not in (colors or ()) and any(color))
    raise DataError(
        f"{file} is a colour picture, and its colour {stray} stands for no class. Give each class's colour with "
        "`classes` and `palette`, or save the masks as grey or palette PNG."
    ).about("mask_value", file)


def read_picture(
    file: File, size: Size | None = None, image: File | None = None, brightness: bool = False
) -> np.ndarray:
    """A lossless picture as upright (H, W) integers or (H, W, 3) RGB.

    Unless it is blank, it must have `size`, that of `image`. With `brightness`, any picture as its (H, W) grey levels.
    """
    data = file.read()
    header = read_header(data, str(file))
    try:
        values = picture_values(data, str(file), header.orientation, brightness)
    except DataError as error:
        raise error.about("bad_mask", file) from None
    if size is None or size == header.upright_size:
        return values
    sizes = f"{file} is {values.shape[1]}x{values.shape[0]}, but its image {image} is {size[1]}x{size[0]}"
    if (values != values[0, 0]).any():
        raise DataError(f"{sizes}. Use the mask that was made for this image, at its size.").about(
            "size_mismatch", file
        )
    # Roboflow does not resize the blank mask of a background image.
    remark("size_mismatch", file, f"{sizes}. It has one value all over, which is taken for the whole image.")
    return np.full((*size, *values.shape[2:]), values[0, 0])


def picture_values(data: bytes, name: str, orientation: int, brightness: bool = False) -> np.ndarray:
    """As `read_picture`, from the bytes of a file and its EXIF orientation."""
    try:
        with open_image(data) as picture:
            if "A" in picture.getbands() and _hides_in_alpha(picture):
                message = f"{name} tells pixels of one colour apart by their transparency, which is not read."
                remark("lost_pixels", name, f"{message} Save the mask as grey or palette PNG.", "mask")
            if brightness:
                values = np.asarray(picture if picture.mode.startswith(("I", "F")) else picture.convert("L"))
            elif picture.format == "JPEG":
                raise DataError(
                    f"{name} is a JPEG, which blurs a mask's values. Export the masks as PNG. Black and white ones "
                    "can also be read by segmentation_folder with threshold=128."
                )
            else:
                values = np.asarray(picture.convert("RGB") if len(picture.getbands()) > 1 else picture)
    except PIL.Image.DecompressionBombError as error:
        raise DataError(f"{name}: {error} Save it as PNG.") from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow raises nearly anything at damaged pixels
        raise DataError(f"{name} is cut off or damaged: {error}. Replace it, or take it out.") from None
    if values.dtype.kind == "b":
        values = values.view(np.uint8).clip(0, 1)
    elif values.dtype not in (np.uint8, np.uint16):
        if (values != values.clip(0, VALUES - 1).round()).any():
            raise DataError(f"{name} has values that are no whole numbers from 0 to 65535. Save it as grey PNG.")
        values = values.astype(np.uint16)
    return turn_upright(values, orientation)


def _hides_in_alpha(picture: PIL.Image.Image) -> bool:
    colors = picture.convert("RGBA").getcolors(VALUES) or []
    clear, solid = ({rgba[:3] for _, rgba in colors if bool(rgba[3]) == shows} for shows in (False, True))  # type: ignore[index]
    return not clear.isdisjoint(solid)


def value_counts(values: np.ndarray) -> np.ndarray:
    """(257,): how many pixels have each value to 255, and how many a higher one."""
    return np.bincount(np.minimum(values, 256, dtype=np.uint16).ravel(), minlength=257)


def black_and_white(counts: Sequence[np.ndarray], class_count: int) -> str:
    """From the `value_counts` of some masks: words for how they are black and white, or nothing if they are not."""
    total = np.sum([np.zeros(257, np.int64), *counts], axis=0)
    if not (total[0] and total[255]) or total[256]:
        return ""
    if not (grey := total[1:255].sum()):
        return "hold only 0 and 255"
    # Few datasets have labels as high as a light grey, and theirs cover much of a mask.
    has_soft_edges = total[max(160, class_count) : 255].any() and 4 * grey < total.sum()
    return "hold 0 and 255 with soft edges" if has_soft_edges else ""
