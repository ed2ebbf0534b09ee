"""Takes batches to their device, each while the one before it is being trained on."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from hfvision.loading.collation import assemble, to_tensors
from hfvision.loading.devices import moved
from hfvision.loading.jobs import PackedBatch
from hfvision.loading.normalization import Normalization
from hfvision.render.gpu.packing import GpuPlans
from hfvision.targets.batch_fields import BatchFields
from hfvision.timing import timed

Started = TypeVar("Started")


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


class Transfer:
    """For CUDA, arrays are copied into pinned memory, and go from there on a side stream.

    So a worker's buffer is free at once, and torch's allocator reuses no pinned block before its copy has finished.
    A thread of its own does that, since to pin a large batch takes as long as a small training step.
    """

    def __init__(self, device: torch.device | None, normalization: Normalization | None) -> None:
        is_cuda = device is not None and device.type == "cuda"
        if device is not None and is_cuda and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device, self._normalization = device, normalization
        self._side = _side_stream(device) if is_cuda else None

    def batches(self, on_host: Iterator[HostBatch]) -> Iterator[tuple[Any, PackedBatch]]:
        if self._device is None or self._device.type == "cpu":
            in_flight = map(self._start, on_host)
            for started in in_flight if self._device is None else _one_ahead(in_flight):
                yield self._finish(started), started.packed
            return
        with ThreadPoolExecutor(1, "hfvision-transfer", self._choose_device) as thread:
            for future in _one_ahead(thread.submit(self._start, batch) for batch in on_host):
                started = _awaited(future)
                yield self._finish(started), started.packed

    def _choose_device(self) -> None:
        """A new thread begins on the first GPU, and would take memory there to pin."""
        if self._side is not None:
            torch.cuda.set_device(self._device)

    @timed("transfer")
    def _start(self, batch: HostBatch) -> _InFlight:
        copies = []

        def move(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array)
            if self._device is None:
                return tensor
            if self._side is None:
                return moved(tensor, self._device)
            copies.append(moved(tensor.pin_memory(), self._device, non_blocking=True))
            return copies[-1]

        def rendered(value: Any) -> Any:
            if not isinstance(value, GpuPlans):
                return value
            from hfvision.render.gpu.renderer import render_on_gpu

            copies.append(render_on_gpu(value))
            return copies[-1]

        with nullcontext() if self._side is None else torch.cuda.stream(self._side):
            fields = to_tensors(batch.packed.fields, batch.buffer, move).map(rendered)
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


@timed("transfer")
def _awaited(future: Future[_InFlight]) -> _InFlight:
    return future.result()


def _one_ahead(in_flight: Iterator[Started]) -> Iterator[Started]:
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
