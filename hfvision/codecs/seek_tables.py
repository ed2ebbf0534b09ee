"""The seek table of a JPEG file, as the rest of hfvision uses it. The kernels load only when a JPEG needs them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.headers import reversed_axes, turn_upright
from hfvision.codecs.jpeg.segments import read_baseline
from hfvision.errors import DataError
from hfvision.timing import timed
from hfvision.window import Window

if TYPE_CHECKING:
    from hfvision.codecs.jpeg.regions import PackedWindow


class SeekableJpeg(NamedTuple):
    """A file that has a seek table, to be decoded 1, 2, 4 or 8 times smaller."""

    file: Encoded
    reduced_by: int


class CutOffError(DataError):
    """A JPEG's scan ends before its last MCU. Decoders only warn of that, and make the rest grey."""

    skippable = True


def make_seek_table(data: bytes | memoryview, name: str) -> bytes | None:
    """Make a file's table, or return None if it is no JPEG that can have one. Raises if its scan is cut off."""
    if (header := read_baseline(data)) is None:
        return None
    from hfvision.codecs.jpeg import regions
    from hfvision.codecs.jpeg.seek_table import CUT_OFF, WHOLE

    outcome, table = regions.walk_file(np.frombuffer(data, np.uint8), header)
    if outcome == CUT_OFF:
        message = f"{name} cannot be decoded: it is cut off before its last pixels. Replace it, or take it out."
        raise CutOffError(message).about("unreadable_image")
    return table if outcome == WHOLE else None


@timed("decode")
def decode_region(file: Encoded, window: Window, reduced_by: int = 1, out: np.ndarray | None = None) -> np.ndarray:
    """Decode a window of the upright image, from a file that has a seek table. Returns (h, w, 3) uint8 RGB.

    The image is first reduced by 1, 2, 4 or 8, with its sides rounded up. The result is `out` if that was of use.
    """
    from hfvision.codecs.jpeg import regions

    if window.is_empty:
        return np.empty((*window.size, 3), np.uint8)
    data, table, window = _stored_window(file, window, reduced_by)
    if out is None or file.orientation > 1 or out.strides[1:] != (3, 1) or out.dtype != np.uint8:
        out = np.empty((window.height, window.width, 3), np.uint8)
    if not regions.decode_into(data, table, window, reduced_by, out):
        raise file.damaged()
    return turn_upright(out, file.orientation)


@timed("decode")
def pack_region(file: Encoded, window: Window, reduced_by: int) -> "PackedWindow":
    """Pack for a GPU what `decode_region` would decode. The GPU has to turn it upright."""
    from hfvision.codecs.jpeg import regions

    if (packed := regions.pack(*_stored_window(file, window, reduced_by), reduced_by)) is None:
        raise file.damaged()
    return packed


def _stored_window(file: Encoded, window: Window, reduced_by: int) -> tuple[np.ndarray, np.ndarray, Window]:
    """Return a file's checked bytes, its table, and where a window of the upright image lies in the stored one."""
    from hfvision.codecs.jpeg import regions

    data = file.data if file.is_checked else file.checked()
    table = file.seek_table
    if table is None or regions.image_size(table) != (file.size if file.orientation < 5 else file.size[::-1]):
        raise file.damaged()
    if file.orientation > 1:
        height, width = (-(-side // reduced_by) for side in file.size)
        is_mirrored, is_upside_down = reversed_axes(file.orientation)
        top = height - window.bottom if is_upside_down else window.top
        left = width - window.right if is_mirrored else window.left
        window = Window(top, left, *window.size) if file.orientation < 5 else Window(left, top, *window.size[::-1])
    return data, table, window
