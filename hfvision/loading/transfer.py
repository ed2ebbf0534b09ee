"""Takes batches to their device, each while the one before it is being trained on."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision.loading.batch import Batch
from hfvision.loading.jobs import Made
from hfvision.loading.normalization import Normalization
from hfvision.timing import timed


class Rendered(NamedTuple):
    """A batch in host memory. `valid` is (B,) bool."""

    made: Made
    block: np.ndarray
    valid: np.ndarray


class _UnderWay(NamedTuple):
    made: Made
    batch: Any
    copies: list[torch.Tensor]
    arrival: Any


def checked_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is not None and (isinstance(device, int) or "cuda" in str(device)) and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch finds no CUDA device. Leave it out, or give 'cpu'.")
    return None if device is None else torch.device(device)


class Transfer:
    """For CUDA, arrays are copied into pinned memory, and go from there on a side stream.

    So a worker's buffer is free at once, and torch's allocator reuses no pinned block before its copy has finished.
    """

    def __init__(self, device: torch.device | None, normalization: Normalization | None) -> None:
        self._looks_ahead, self._normalization = device is not None, normalization
        self._device = device or torch.device("cpu")
        self._is_cuda = self._device.type == "cuda"
        if self._is_cuda and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._streams: Any = torch.cuda if self._is_cuda else torch.cpu
        self._side = _side_stream(self._device) if self._is_cuda else torch.cpu.Stream()

    def batches(self, rendered: Iterator[Rendered]) -> Iterator[tuple[Any, Made]]:
        under_way = map(self._start, rendered)
        for started in _one_ahead(under_way) if self._looks_ahead else under_way:
            yield self._finish(started), started.made

    @timed("transfer")
    def _start(self, rendered: Rendered) -> _UnderWay:
        copies = []

        def move(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array)
            if self._is_cuda:
                tensor = tensor.pin_memory()
            copies.append(tensor.to(self._device, non_blocking=self._is_cuda) if self._looks_ahead else tensor)
            return copies[-1]

        with self._streams.stream(self._side):
            batch = rendered.made.packed.unpack(rendered.block, move)
            _fields(batch)["valid"] = move(rendered.valid)
        return _UnderWay(rendered.made, batch, copies, self._side.record_event() if self._is_cuda else None)

    @timed("transfer")
    def _finish(self, started: _UnderWay) -> Any:
        if self._is_cuda:
            training = self._streams.current_stream(self._device)
            training.wait_event(started.arrival)
            for tensor in started.copies:
                tensor.record_stream(training)  # or its memory could go to the next copy while kernels still read it
        if self._normalization is not None:
            fields, name = _fields(started.batch), "images" if isinstance(started.batch, Batch) else "X"
            if fields[name].ndim < 4:
                raise ValueError("normalize is for images, but these bags hold features.")
            fields[name] = self._normalization(fields[name])
        return started.batch


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes, since each stream has a pool of memory of its own."""
    return torch.cuda.Stream(device)


def _fields(batch: Any) -> Any:
    """Of a Batch, or of a TensorDict of bags."""
    return vars(batch) if isinstance(batch, Batch) else batch


def _one_ahead(under_way: Iterator[_UnderWay]) -> Iterator[_UnderWay]:
    """An error comes in its turn, after the batch before it."""
    current = next(under_way, None)
    while current is not None:
        try:
            following = next(under_way, None)
        except Exception:
            yield current
            raise
        yield current
        current = following
