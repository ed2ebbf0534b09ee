"""Takes batches to their device, each while the one before it is being trained on."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision.loading.collation import assemble, to_tensors
from hfvision.loading.jobs import PackedBatch
from hfvision.loading.normalization import Normalization
from hfvision.targets.batch_fields import BatchFields
from hfvision.timing import timed


class HostBatch(NamedTuple):
    """A batch in host memory."""

    packed: PackedBatch
    buffer: np.ndarray


class _InFlight(NamedTuple):
    """A batch on its way to the device. For CUDA, the event `arrival` follows the last of its `copies`."""

    packed: PackedBatch
    fields: BatchFields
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
        is_cuda = device is not None and device.type == "cuda"
        if device is not None and is_cuda and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device, self._normalization = device, normalization
        self._side = _side_stream(device) if is_cuda else None

    def batches(self, on_host: Iterator[HostBatch]) -> Iterator[tuple[Any, PackedBatch]]:
        in_flight = map(self._start, on_host)
        for started in in_flight if self._device is None else _one_ahead(in_flight):
            yield self._finish(started), started.packed

    @timed("transfer")
    def _start(self, batch: HostBatch) -> _InFlight:
        copies = []

        def move(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array)
            if self._side is None:
                return tensor if self._device is None else tensor.to(self._device)
            copies.append(tensor.pin_memory().to(self._device, non_blocking=True))
            return copies[-1]

        with nullcontext() if self._side is None else torch.cuda.stream(self._side):
            fields = to_tensors(batch.packed.fields, batch.buffer, move)
        return _InFlight(batch.packed, fields, copies, None if self._side is None else self._side.record_event())

    @timed("transfer")
    def _finish(self, started: _InFlight) -> Any:
        if self._side is not None:
            training = torch.cuda.current_stream(self._device)
            training.wait_event(started.arrival)
            for tensor in started.copies:
                tensor.record_stream(training)  # or its memory could go to the next copy while kernels still read it
        return assemble(started.fields, self._normalization)


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes, since each stream has a pool of memory of its own."""
    return torch.cuda.Stream(device)


def _one_ahead(in_flight: Iterator[_InFlight]) -> Iterator[_InFlight]:
    """An error comes in its turn, after the batch before it."""
    current = next(in_flight, None)
    while current is not None:
        try:
            following = next(in_flight, None)
        except Exception:
            yield current
            raise
        yield current
        current = following
