"""Makes batches of what the workers have packed, and takes them to their device ahead of the training step."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision import timing
from hfvision.loading.collation import PackedMasks, assemble, to_tensors
from hfvision.loading.devices import moved
from hfvision.loading.jobs import PackedBatch
from hfvision.loading.normalization import Normalization
from hfvision.render.gpu.packing import GpuPlans

_BATCHES_AHEAD = 2


class HostBatch(NamedTuple):
    """A batch in host memory."""

    packed: PackedBatch
    buffer: np.ndarray


class _Sent(NamedTuple):
    """A batch on its device. On CUDA, the event `ready` follows the last work on the `tensors` that hold its memory."""

    batch: Any
    packed: PackedBatch
    tensors: list[torch.Tensor]
    ready: Any = None


class Transfer:
    """Delivers the batches of one pass.

    For a device, a thread copies, renders and normalises them, and on CUDA it uses a stream of its own. The training
    thread then only has to tell its stream to wait for that one.
    """

    def __init__(self, device: torch.device | None, normalization: Normalization | None) -> None:
        self._is_cuda = device is not None and device.type == "cuda"
        if device is not None and self._is_cuda and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device, self._normalization = device or torch.device("cpu"), normalization

    def batches(self, on_host: Iterator[HostBatch], from_workers: bool) -> Iterator[tuple[Any, PackedBatch]]:
        """Yield each batch with its packed form. An error comes in its turn, after the batches before it."""
        if self._device.type == "cpu":
            for batch in on_host:
                yield self._build(batch, []), batch.packed
            return
        with ThreadPoolExecutor(1, "hfvision-transfer", self._choose_stream) as thread:

            def send_next(in_thread: bool) -> Future[_Sent | None]:
                if in_thread:
                    return thread.submit(lambda: self._send(next(on_host, None)))
                try:
                    return thread.submit(self._send, next(on_host, None))
                except Exception as error:
                    failed = Future[_Sent | None]()
                    failed.set_exception(error)
                    return failed

            # The training thread forks the workers. Without any, it runs the user's functions too.
            futures = deque([send_next(in_thread=False)])
            futures.extend(send_next(in_thread=True) for _ in range(_BATCHES_AHEAD - 1 if from_workers else 0))
            while (sent := futures.popleft().result()) is not None:
                self._hand_over(sent)
                futures.append(send_next(from_workers))
                yield sent.batch, sent.packed

    def _choose_stream(self) -> None:
        if self._is_cuda:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(_side_stream(self._device))

    def _send(self, host_batch: HostBatch | None) -> _Sent | None:
        if host_batch is None:
            return None
        tensors: list[torch.Tensor] = []
        batch = self._build(host_batch, tensors)
        ready = _side_stream(self._device).record_event() if self._is_cuda else None
        seconds = host_batch.packed.seconds | timing.take_seconds()
        return _Sent(batch, host_batch.packed._replace(seconds=seconds), tensors, ready)

    @timing.timed("transfer")
    def _build(self, host_batch: HostBatch, tensors: list[torch.Tensor]) -> Any:
        """Make the batch on the device, and add to `tensors` all those that have memory of their own."""

        def noted(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append(tensor)
            return tensor

        def move(array: np.ndarray) -> torch.Tensor:
            return noted(moved(torch.from_numpy(array), self._device, non_blocking=self._is_cuda))

        def expand(value: Any) -> Any:
            if isinstance(value, GpuPlans):
                from hfvision.render.gpu.renderer import render_on_gpu

                return noted(render_on_gpu(value))
            return noted(value.dense()) if isinstance(value, PackedMasks) else value

        fields = to_tensors(host_batch.packed.fields, host_batch.buffer, move)
        copied = _side_stream(self._device).record_event() if self._is_cuda else None
        normalization = self._normalization
        batch = assemble(fields.map(expand), normalization and (lambda images: noted(normalization(images))))
        if copied is not None:
            copied.synchronize()  # the GPU reads a worker's buffer itself, and that is used again once it is dropped
        return batch

    @timing.timed("transfer")
    def _hand_over(self, sent: _Sent) -> None:
        if self._is_cuda:
            training = torch.cuda.current_stream(self._device)
            training.wait_event(sent.ready)
            for tensor in sent.tensors:
                tensor.record_stream(training)  # or its memory could go to the next batch while kernels still read it
        sent.tensors.clear()


@cache
def _side_stream(device: torch.device) -> Any:
    """Return the one stream for all passes, since each stream has a pool of memory of its own."""
    return torch.cuda.Stream(device)
