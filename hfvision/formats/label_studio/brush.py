"""Label Studio's run-length code for a brush's RGBA pixels."""

import numpy as np

from hfvision.errors import DataError
from hfvision.items.masks import Patch
from hfvision.window import Size

_CHANNELS, _ALPHA = 4, 3


class _Bits:
    """Reads numbers from the highest bit of each byte on."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def take(self, count: int) -> int:
        start, self._position = self._position, self._position + count
        first, stop = start // 8, -(-self._position // 8)
        if stop > len(self._data):
            raise EOFError
        return int.from_bytes(self._data[first:stop]) >> (-self._position % 8) & ((1 << count) - 1)


def brush_mask(data: bytes, place: object, size: Size) -> Patch:
    """The pixels that are not wholly transparent."""
    try:
        return Patch.from_dense(_alpha(_Bits(data), place, size))
    except EOFError:
        raise DataError(f"{place}: its rle is cut off. Export it again.").about("bad_mask") from None


def _alpha(bits: _Bits, place: object, size: Size) -> np.ndarray:
    """After a header come runs, each a flag, the width of its length, that length, and one value or all its values."""
    count, value_bits = bits.take(32), bits.take(5) + 1
    if count != _CHANNELS * size[0] * size[1]:
        message = f"{place}: its rle has {count // _CHANNELS} pixels, but the image is {size[1]}x{size[0]}."
        raise DataError(f"{message} Use the image that was annotated.").about("size_mismatch")
    length_bits, shown, done = [bits.take(4) + 1 for _ in range(4)], np.zeros(count, bool), 0
    while done < count:
        repeats = bits.take(1)
        stop = min(done + bits.take(length_bits[bits.take(2)]) + 1, count)
        if not repeats:
            shown[done:stop] = [bits.take(value_bits) for _ in range(stop - done)]
        elif bits.take(value_bits):
            shown[done:stop] = True
        done = stop
    return shown[_ALPHA::_CHANNELS].reshape(size)
