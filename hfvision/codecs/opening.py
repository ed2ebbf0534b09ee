"""From the bytes of any image file to its size, with nothing decoded."""

import numpy as np

from hfvision.codecs.encoded import Encoded
from hfvision.codecs.headers import TIFF_MAGICS, Header, check_size, read_header
from hfvision.codecs.links import is_link, parse_link
from hfvision.codecs.regions import held_tiff, rgb_tiff
from hfvision.codecs.tiff import tiff_summary


def file_header(data: bytes, name: str, is_native: bool = False) -> Header:
    """Of the image as it will be read: with its own bands and bits, or as 8-bit RGB."""
    if is_link(data):
        link = parse_link(data, name)
        return Header((link.height, link.width), 1)
    if is_native and data.startswith(TIFF_MAGICS):
        tiff = held_tiff(data, name)
    elif not has_regions(data) or (tiff := rgb_tiff(data, name)) is None:  # type: ignore[assignment]
        return read_header(data, name)
    check_size(tiff.sizes[0], name)
    return Header(tiff.sizes[0], 1)


def has_regions(data: bytes | memoryview) -> bool:
    """Whether it is a link, or a tiled TIFF that is not in our own codec."""
    return is_link(data) or bool((summary := tiff_summary(data)) and summary.is_tiled and not summary.is_ours)


def encoded_file(data: bytes, name: str, is_native: bool = False) -> Encoded:
    header = file_header(data, name, is_native)
    array = np.frombuffer(data, np.uint8)
    return Encoded(array, header.upright_size, header.orientation, name, by_region=has_regions(data))
