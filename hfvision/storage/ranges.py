"""Parts of a remote file, in few requests."""

import io
import os
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from hfvision.parallel import parallel_map
from hfvision.storage.store import Store

_BLOCK_BYTES = 2**18
_KEPT_BYTES = 2**27
_MOST_BRIDGED_BYTES = 2**14
_MOST_REQUEST_BYTES = 2**24
_REQUESTS_AT_ONCE = 8

Range = tuple[int, int]
"""From the first byte to before the second."""


def read_ranges(wanted: Sequence[tuple[Store, str, Range]]) -> list[memoryview]:
    """The bytes of each. Neighbours in one file share a request, and the requests run side by side."""
    requests: list[tuple[Store, str, list[int]]] = []
    served_by = {}
    for number, (store, name, (start, stop)) in sorted(enumerate(wanted), key=lambda own: (id(own[1][0]), own[1][1:])):
        span = requests[-1][2] if requests and requests[-1][:2] == (store, name) else None
        # To bridge a gap is worth it for a header, and not for an image that another machine reads.
        if span and start - span[1] <= min(_MOST_BRIDGED_BYTES, stop - start) and stop - span[0] <= _MOST_REQUEST_BYTES:
            span[1] = max(span[1], stop)
        else:
            requests.append((store, name, [start, stop]))
        served_by[number] = len(requests) - 1
    bodies = list(
        parallel_map(lambda request: request[0].read_range(request[1], *request[2]), requests, _REQUESTS_AT_ONCE)
    )
    parts = []
    for number, (_, _, (start, stop)) in enumerate(wanted):
        first = requests[served_by[number]][2][0]
        parts.append(memoryview(bodies[served_by[number]])[start - first : stop - first])
    return parts


class RangeFile(io.RawIOBase):
    """A remote file for a parser that seeks. It is read in blocks, of which the latest 128 MB are kept."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self.name, self._size, self._position = store, name, size, 0
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._announced = 0, b""

    def announce(self, start: int, stop: int) -> None:
        """The next reads are within this range. In a file too large to keep, whole blocks around it would be wasted."""
        if self._size > _KEPT_BYTES:
            self._announced = start, self._store.read_range(self.name, start, min(stop, self._size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(out), self._size)
        if stop <= start:
            return 0
        first, data = self._announced
        if not first <= start <= stop <= first + len(data):
            numbers = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
            first, data = numbers.start * _BLOCK_BYTES, self._joined(numbers)
        out[: stop - start] = memoryview(data)[start - first : stop - first]
        self._position = stop
        return stop - start

    def _joined(self, numbers: range) -> bytes:
        if missing := [number for number in numbers if number not in self._blocks]:
            stop = min((missing[-1] + 1) * _BLOCK_BYTES, self._size)
            data = self._store.read_range(self.name, missing[0] * _BLOCK_BYTES, stop)
            for number, offset in enumerate(range(0, len(data), _BLOCK_BYTES), missing[0]):
                self._blocks[number] = data[offset : offset + _BLOCK_BYTES]
        for number in numbers:
            self._blocks.move_to_end(number)
        joined = b"".join(self._blocks[number] for number in numbers)
        while len(self._blocks) * _BLOCK_BYTES > _KEPT_BYTES:
            self._blocks.popitem(last=False)
        return joined

    def close(self) -> None:
        self._blocks.clear()
        super().close()
