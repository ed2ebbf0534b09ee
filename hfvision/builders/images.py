"""Reads an image for a row, and makes sure that every reader will show it the way its annotations see it."""

from typing import Literal

from hfvision.builders.files import File
from hfvision.errors import DataError
from hfvision.items.orientation import UNREADABLE, read_header, strip_metadata
from hfvision.items.window import Size
from hfvision.shards.schema import Row

ExifOrientation = Literal["auto", "apply", "ignore"]
"""Whether annotations belong to the upright picture ("apply"), to the stored one, or as the declared size shows."""


def image_row(
    file: File, key: str, exif_orientation: ExifOrientation, declared: Size | None = None, declared_in: str = ""
) -> Row:
    """The columns `key`, `image`, `height` and `width`. `declared` is the size that the annotations state."""
    data = file.read()
    header = read_header(data, str(file))
    size = header.upright_size
    as_stored = exif_orientation == "ignore" or (exif_orientation == "auto" and size != declared == header.stored_size)
    if header.orientation == UNREADABLE or (header.orientation != 1 and as_stored):
        data, size = strip_metadata(data, str(file)), header.stored_size
    # With an explicit choice, the user has said which of the two sizes holds.
    if declared is not None and declared not in (header.upright_size, header.stored_size):
        raise DataError(
            f"{file} is {size[1]}x{size[0]}, but {declared_in} says {declared[1]}x{declared[0]}, so its annotations "
            "may not fit. Use the image that was annotated, or correct the size and the coordinates."
        )
    return {"key": key, "image": data, "height": size[0], "width": size[1]}
