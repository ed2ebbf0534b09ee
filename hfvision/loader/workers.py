"""The Loader's worker processes.

A job goes to its worker through a pipe. The batch comes back in a shared buffer, and the pipe tells its size or an
error. On a GPU the training process limits the rate, and this takes less of its time than torch's DataLoader.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from hfvision import timing
from hfvision.errors import PICKLING_ERRORS
from hfvision.kernel_cache import KernelServer, ParentLink, hang_up, has_compiled_since, load_cached_kernels
from hfvision.loader.batch_maker import BatchJob, BatchMaker, HostBatch, PackedBatch
from hfvision.loader.worker_buffers import SlotPool
from hfvision.loader.worker_errors import PackedError, ended_error
from hfvision.parallel import no_opencv_threads, prepare_child
from hfvision.streams.shared_memory import SharedSlots
from hfvision.transforms.base import seeded_globals
from hfvision.utils import keep_freed_memory, no_garbage_collection

BATCHES_AHEAD = 2
_OBJECTS_PER_COLLECTION = 20_000
_CHECK_SECONDS = 1
_STOP_SECONDS = 1

_Answer = tuple[int, int] | PackedError
"""Where the pickled `PackedBatch` begins and ends in the job's slot, after the large arrays. Or the job's error."""


class _Worker(NamedTuple):
    process: BaseProcess
    connection: Connection


class Workers:
    """Processes that make batches in turns, one pass at a time. They end with this object, or after an error."""

    def __init__(
        self,
        maker: BatchMaker,
        count: int,
        prefetch_factor: int,
        batch_size: int,
        device: torch.device | None,
        context: str | BaseContext | None,
        timeout: float,
    ) -> None:
        for image_cache in maker.dataset.stage.traits.image_caches:
            image_cache.allow_images((count + 1) * batch_size)
        if shared := maker.dataset.stage.traits.shared_decoding:
            in_flight = (count * prefetch_factor + BATCHES_AHEAD) * batch_size
            for image_cache in shared.caches:
                image_cache.allow_in_flight(in_flight * shared.sample_bytes)
        self.maker = maker
        self._jobs_ahead = count * prefetch_factor
        self._timeout = timeout
        self._pool = SlotPool(self._jobs_ahead, device)
        self._parent = os.getpid()
        self._workers: list[_Worker] = []
        self._unanswered = deque[tuple[_Worker, int]]()  # the worker and the slot of each job, oldest first
        self._stop = weakref.finalize(self, _stop_workers, self._workers, self._parent)
        self._start(count, context if isinstance(context, BaseContext) else multiprocessing.get_context(context))

    def run(self, jobs: Iterable[BatchJob]) -> Iterator[HostBatch]:
        """Yield the batches of `jobs`, in their order."""
        turns = zip(cycle(self._workers), jobs)
        try:
            while self._unanswered:  # of a pass that was broken off
                self._wait_for(self._unanswered.popleft()[0])
            self._send(islice(turns, self._jobs_ahead))
            while self._unanswered:
                worker, slot = self._unanswered[0]
                if isinstance(answer := self._wait_for(worker), PackedError):
                    raise answer.unpack()
                self._send(islice(turns, 1))
                self._unanswered.popleft()  # only now, or the next job would get this batch's slot
                yield self._receive(slot, *answer)
                if os.getpid() != self._parent:  # it would take answers that the parent waits for
                    raise RuntimeError("A pass over a Loader cannot go on in a forked process. Begin a new pass there.")
        except (Exception, KeyboardInterrupt):
            self._stop()  # now, since a traceback may keep this object for long
            raise

    def are_alive(self) -> bool:
        """Tell whether they can serve another pass. One may have been killed, or this process may be a fork."""
        return os.getpid() == self._parent and all(worker.process.is_alive() for worker in self._workers)

    def _start(self, count: int, context: Any) -> None:
        are_forked = context.get_start_method() == "fork"
        if are_forked:
            with no_garbage_collection():  # which would take a third of the time
                load_cached_kernels()
        self._kernel_server = KernelServer(context.Lock)
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        try:
            # A forked worker must not collect its parent's garbage, which may hold CUDA tensors.
            with no_opencv_threads(), no_garbage_collection():
                for number in range(count):
                    ours, theirs = context.Pipe()
                    info = {"id": number, "num_workers": count, "seed": seed + number, "dataset": self.maker.dataset}
                    arguments = theirs, self.maker, self._pool.slots, self._kernel_server.link, info
                    process = context.Process(target=_work, args=arguments, name=f"hfvision-{number}", daemon=True)
                    with theirs:
                        process.start()
                    self._workers.append(_Worker(process, ours))
        except PICKLING_ERRORS as error:
            if are_forked:
                raise
            raise pickle.PicklingError(
                "Workers that are not forked get the stream and any batch_transform pickled, and a part of it cannot "
                f"be: {error}. Write a lambda or an inner function as a function at the top level of a module, with "
                "functools.partial for its arguments. Or use num_workers=0 or, on Linux, "
                "multiprocessing_context='fork'."
            ) from error
        self._kernel_server.start()

    def _send(self, turns: Iterable[tuple[_Worker, BatchJob]]) -> None:
        for worker, job in turns:
            slot = self._pool.free_slot({taken for _, taken in self._unanswered})
            self._unanswered.append((worker, slot))
            with suppress(ConnectionError):  # the wait for the answer tells that the worker has ended
                worker.connection.send_bytes(pickle.dumps((job, slot)))

    def _wait_for(self, worker: _Worker) -> _Answer:
        """Wait for a worker's next answer. A wait for a kernel does not count towards the timeout."""
        start = time.monotonic()
        while not worker.connection.poll(min(self._timeout or _CHECK_SECONDS, _CHECK_SECONDS)):
            for other in self._workers:  # since this one may be waiting for another
                if not other.process.is_alive():
                    raise self._ended(other)
            if self._timeout and time.monotonic() - start >= self._timeout:
                if not has_compiled_since(start):
                    raise RuntimeError(
                        f"A worker timed out: it made no batch in {self._timeout:g} seconds. Give a longer timeout, or "
                        "find the slow step with num_workers=0 and loader.stats."
                    )
                start = time.monotonic()
        try:
            return worker.connection.recv()
        except (EOFError, ConnectionError):
            raise self._ended(worker) from None

    def _ended(self, worker: _Worker) -> BaseException:
        # Python stops the workers at its exit, when a daemon thread may still be waiting for them.
        return ended_error(worker.process) if self._stop.alive else SystemExit()

    def _receive(self, slot: int, start: int, end: int) -> HostBatch:
        packed = pickle.loads(memoryview(self._pool.slots.borrow(slot, end))[start:end])
        return HostBatch(packed, self._pool.receive(slot, packed.nbytes))


def _stop_workers(workers: list[_Worker], parent: int) -> None:
    """Let each worker end after the batch that it is making, and kill those that take too long."""
    if os.getpid() != parent:
        return
    for worker in workers:
        hang_up(worker.connection, parent)
    deadline = time.monotonic() + _STOP_SECONDS
    try:
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:  # also after another Ctrl-C
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()


def _work(
    connection: Connection, maker: BatchMaker, slots: SharedSlots, kernels: ParentLink, info: dict[str, Any]
) -> None:
    """Answer jobs in a worker, until the training process hangs up."""
    _prepare_worker()
    kernels.use()
    # Other libraries, and users' functions, seed each worker's generators by `get_worker_info()`.
    torch_worker._worker_info = torch_worker.WorkerInfo(**info)
    # A thread takes the jobs, or both ends of a full pipe could wait to send.
    jobs = SimpleQueue[bytes | None]()
    threading.Thread(target=_take_jobs, args=(connection, jobs), daemon=True).start()
    with seeded_globals(np.random.default_rng(info["seed"])), suppress(ConnectionError):
        for pickled in iter(jobs.get, None):
            connection.send_bytes(pickle.dumps(_answer(maker, slots, *pickle.loads(pickled))))


def _prepare_worker() -> None:
    prepare_child()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork has the trainer's handler, which may save a checkpoint
    cv2.setNumThreads(1)
    # A batch of small samples is many objects. Each collection would walk through all that the imports made, too.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()
    timing.take_seconds()  # discard the timings that the fork copied from the parent
    keep_freed_memory()


def _take_jobs(connection: Connection, jobs: SimpleQueue[bytes | None]) -> None:
    with suppress(EOFError, OSError):
        while True:
            jobs.put(connection.recv_bytes())
    jobs.put(None)


def _answer(maker: BatchMaker, slots: SharedSlots, job: BatchJob, slot: int) -> _Answer:
    try:
        packed, _ = maker.make(job, partial(slots.buffer, slot))
        pickled = _pickle_batch(packed)
        end = packed.nbytes + len(pickled)
        slots.buffer(slot, end).data[packed.nbytes :] = pickled
    except Exception as error:
        return PackedError.of(error)
    return packed.nbytes, end


def _pickle_batch(packed: PackedBatch) -> bytes:
    """Pickle a batch, or name the extra that stands in the way."""
    try:
        return pickle.dumps(packed)
    except PICKLING_ERRORS:
        for fields in (packed.fields, *packed.fields.views.values()):
            for name, value in fields.extras.items():
                try:
                    pickle.dumps(value)
                except PICKLING_ERRORS as error:
                    raise TypeError(
                        f"The extra {name!r} cannot leave a worker: {error}. Make it a plain value, or leave it out."
                    ) from None
        raise
