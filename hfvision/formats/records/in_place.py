"""How a dataset's images are read, and which of its files stay where they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from hfvision.codecs.headers import MAX_PIXELS, MAX_SIDE
from hfvision.codecs.tiff import tiff_summary
from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.items.linked import TIFF_SUFFIXES
from hfvision.items.metainfo import Pixels
from hfvision.shards.images import MAX_IMAGE_BYTES
from hfvision.shards.schema import Row


class ImageOptions(NamedTuple):
    """The options that every dataset has. See `build`."""

    pixels: Pixels = "rgb"
    in_place: bool | None = None


# A context, since every format leaves its images to `image_row`, and need not know of these.
_options = ContextVar("image options", default=ImageOptions())  # noqa: B039 - it is immutable
image_options = _options.get


@contextmanager
def reading_with(options: ImageOptions) -> Iterator[None]:
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)


def loaded_with(options: ImageOptions, load: Callable[[], Row]) -> Row:
    with reading_with(options):
        return load()


def stays_in_place(file: File) -> bool:
    """By default a slide does, and a tiled TIFF that no shard can hold."""
    if file.suffix not in TIFF_SUFFIXES or (wanted := image_options().in_place) is False:
        return False
    if file.member is not None:
        if wanted:
            raise DataError(f"{file} lies in an archive, where it cannot be read in place. Unpack the archive.")
        return False
    if wanted or file.suffix == ".svs":
        return True
    try:
        summary = tiff_summary(file.array().data)
    except OSError:  # reading it will tell
        return False
    if not summary or not summary.is_tiled:
        return False
    height, width = summary.size
    return height * width > MAX_PIXELS or max(height, width) > MAX_SIDE or file.size > MAX_IMAGE_BYTES
