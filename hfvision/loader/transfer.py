"""Makes batches of what the workers have packed, and takes them to their device ahead of the training step."""

import atexit
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision import timing
from hfvision.loader.batch_maker import HostBatch, PackedBatch
from hfvision.loader.collate import PackedMasks, assemble, to_tensors
from hfvision.loader.device import Normalization, moved
from hfvision.render.gpu.packing import GpuPlans

_BATCHES_AHEAD = 2
_SECONDS_TO_STOP = 1
_HEAD_START_SECONDS = 0.001


class _Sent(NamedTuple):
    """A batch on its device. On CUDA, the event `ready` follows the last work on the `tensors` that hold its memory."""

    batch: Any
    packed: PackedBatch
    tensors: list[torch.Tensor]
    ready: Any = None


class _SendingThread:
    """Fetches and sends a batch for each request. Unlike an executor, it can be left while it waits for a worker.

    torch gives up the GIL for each tensor that it frees, so two threads that handle batches at once slow each other.
    This one therefore gives the training thread a head start, unless that waits for it.
    """

    def __init__(self, begin: Callable[[], None], send: Callable[[HostBatch], _Sent]) -> None:
        self._requests = SimpleQueue[Iterator[HostBatch] | Exception | None]()
        self._results = SimpleQueue[_Sent | BaseException | None]()
        self._is_closed = False
        self._is_awaited = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(begin, send), name="hfvision-transfer", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python aborts if it ends while a thread is inside torch

    def request(self, on_host: Iterator[HostBatch]) -> None:
        self._requests.put(on_host)

    def request_from_here(self, on_host: Iterator[HostBatch]) -> None:
        """Fetch the next batch in the calling thread, and have only the sending done in the other."""
        try:
            self._requests.put(iter(list(islice(on_host, 1))))
        except Exception as error:
            self._requests.put(error)

    def result(self) -> _Sent | None:
        """Wait for the answer to the oldest request, which is None after the last batch."""
        if self._results.empty():
            self._is_awaited.set()
        if isinstance(result := self._results.get(), BaseException):
            try:
                raise result
            finally:
                del result  # or the error and this frame would keep each other, and the workers' buffers
        return result

    def close(self) -> None:
        atexit.unregister(self.close)
        self._is_closed = True
        self._requests.put(None)
        if self._thread is not threading.current_thread():  # where the garbage collector may end a pass
            self._thread.join(_SECONDS_TO_STOP)

    def _serve(self, begin: Callable[[], None], send: Callable[[HostBatch], _Sent]) -> None:
        try:
            begin()
            while (request := self._requests.get()) is not None and not self._is_closed:
                if isinstance(request, Exception):
                    raise request
                self._is_awaited.wait(_HEAD_START_SECONDS)
                batch = next(request, None)
                sent = None if batch is None or self._is_closed else send(batch)
                self._is_awaited.clear()
                self._results.put(sent)
                del sent  # or the batch would keep its memory on the device until the next one is made
        except BaseException as error:
            self._results.put(error)


class Transfer:
    """Delivers the batches of one pass.

    For a device, a thread copies, renders and normalises them, and on CUDA it uses a stream of its own. The training
    thread then only has to tell its stream to wait for that one.
    """

    def __init__(self, device: torch.device | None, normalization: Normalization | None) -> None:
        self._is_cuda = device is not None and device.type == "cuda"
        if device is not None and self._is_cuda and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device or torch.device("cpu")
        self._normalization = normalization

    def batches(self, on_host: Iterator[HostBatch], from_workers: bool) -> Iterator[tuple[Any, PackedBatch]]:
        """Yield each batch with its packed form. An error comes in its turn, after the batches before it."""
        if self._device.type == "cpu":
            for batch in on_host:
                yield self._build(batch, []), batch.packed
            return
        with closing(_SendingThread(self._choose_stream, self._send)) as thread:
            # The training thread forks the workers. Without any, it runs the user's functions too.
            thread.request_from_here(on_host)
            for _ in range(_BATCHES_AHEAD - 1 if from_workers else 0):
                thread.request(on_host)
            while (sent := thread.result()) is not None:
                self._hand_over(sent)
                if from_workers:
                    thread.request(on_host)
                else:
                    thread.request_from_here(on_host)
                yield sent.batch, sent.packed

    def _choose_stream(self) -> None:
        if self._is_cuda:
            torch.set_num_threads(1)  # as in torch's pinning thread, or this one would start a pool of its own
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(_side_stream(self._device))

    def _send(self, host_batch: HostBatch) -> _Sent:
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
        batch = assemble(fields.map(expand), normalization and (lambda *given: noted(normalization(*given))))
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
