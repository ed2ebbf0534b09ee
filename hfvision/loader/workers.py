"""Worker processes, and the shared buffers that they write batches into."""

import gc
import multiprocessing
import os
import pickle
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
import torch.utils.data

from hfvision import timing
from hfvision.kernel_cache import KernelServer, ParentLink, has_compiled_since, load_cached_kernels
from hfvision.loader.batch_maker import BatchJob, BatchMaker, HostBatch, PackedBatch
from hfvision.parallel import no_opencv_threads
from hfvision.streams.shared_memory import SharedSlots
from hfvision.utils import keep_freed_memory, no_garbage_collection

_ROOM_TO_GROW = 1.25
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable

# The batch in use and the one before it, which a loop variable holds while the next is fetched, and one more.
_MAX_LENT = 3
_MAX_HELD = 2 * _MAX_LENT  # with those that only forked processes may still show

BATCHES_AHEAD = 2
_OBJECTS_PER_COLLECTION = 20_000
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


class PinnedSlots:
    """Pins the used part of each slot while it lives. A GPU then reads it directly, six times as fast as by a copy."""

    def __init__(self, slots: SharedSlots, device: torch.device) -> None:
        self._slots = slots
        self._device = device
        self._pinned: dict[int, np.ndarray] = {}
        self._is_refused = False
        weakref.finalize(self, _unpin_all, self._pinned, device, os.getpid()).atexit = False

    def pin(self, slot: int, nbytes: int) -> None:
        """Pin the start of a slot. Where the system refuses, copies from it are only slower."""
        if self._is_refused or nbytes <= len(self._pinned.get(slot, ())):
            return
        buffer = self._slots.buffer(slot, min(int(_ROOM_TO_GROW * nbytes), self._slots.slot_bytes))
        with torch.cuda.device(self._device):
            if slot in self._pinned:
                _unpin(self._pinned.pop(slot))
            status = torch.cuda.cudart().cudaHostRegister(buffer.ctypes.data, len(buffer), _FOR_ALL_GPUS)
            if int(status):
                self._is_refused = True
                with suppress(RuntimeError):  # CUDA reports the failure once more, to the next kernel
                    torch.ones(1, device=self._device)
            else:
                self._pinned[slot] = buffer


def _unpin(buffer: np.ndarray) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.ctypes.data)


def _unpin_all(pinned: dict[int, np.ndarray], device: torch.device, process: int) -> None:
    if pinned and os.getpid() == process:
        with torch.cuda.device(device):
            for buffer in pinned.values():
                _unpin(buffer)


class _Fork:
    """A child that is being forked. It inherits one end of a pipe, and so the other end tells when it has ended."""

    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        weakref.finalize(self, os.close, self._read_end)

    def has_ended(self) -> bool:
        with suppress(BlockingIOError):
            return not os.read(self._read_end, 1)
        return False


class SlotPool:
    """Tracks the shared buffers in the training process. None is reused while a tensor views it, even in a fork."""

    def __init__(self, in_flight: int, device: torch.device | None = None) -> None:
        """Make the buffers, which are pinned if the batches go to a CUDA `device`."""
        self._count = in_flight + _MAX_HELD + 1
        self.slots = SharedSlots.create(self._count)
        self._pinned = PinnedSlots(self.slots, device) if device is not None and device.type == "cuda" else None
        self._with_workers: set[int] = set()
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}
        self._forked: list[tuple[_Fork, set[int]]] = []
        _pools.add(self)

    def reserve(self) -> int:
        """Reserve a slot for a worker: the lowest, so that as few as possible ever take memory."""
        taken = self._with_workers | self._held()
        slot = next(slot for slot in range(self._count) if slot not in taken)
        self._with_workers.add(slot)
        return slot

    def receive(self, slot: int, nbytes: int) -> np.ndarray:
        """Return what a worker wrote: a copy if the user is collecting batches, so that slots never run out."""
        self._with_workers.remove(slot)
        if self._pinned:
            self._pinned.pin(slot, nbytes)
        buffer = self.slots.buffer(slot, nbytes)
        if len(self._held()) >= _MAX_HELD or len(self._lent) >= _MAX_LENT:
            return buffer.copy()
        self._lent[slot] = weakref.ref(buffer)  # every view, and every tensor made of one, holds this array
        return buffer

    def recall(self) -> None:
        """Take back the slots of an unfinished pass, once its workers have stopped writing."""
        self._with_workers.clear()

    def keep_for(self, fork: _Fork) -> None:
        """Keep the slots that a child will see. The thread that sends batches to a device may be using the pool."""
        if lent := {slot for slot, buffer in list(self._lent.items()) if buffer() is not None}:
            self._forked.append((fork, lent))

    def _held(self) -> set[int]:
        """Return the slots that tensors or forks still see, and forget the others."""
        self._lent = {slot: buffer for slot, buffer in self._lent.items() if buffer() is not None}
        self._forked = [(fork, slots) for fork, slots in self._forked if not fork.has_ended()]
        return set(self._lent).union(*(slots for _, slots in self._forked))


_pools: weakref.WeakSet[SlotPool] = weakref.WeakSet()
_forking: list[_Fork] = []


def _before_fork() -> None:
    if pools := list(_pools):
        fork = _Fork()
        _forking.append(fork)
        for pool in pools:
            pool.keep_for(fork)


def _after_fork_in_parent() -> None:
    if _forking:
        os.close(_forking.pop().write_end)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_forking.clear)


@dataclass
class _Worker(torch.utils.data.Dataset):
    maker: BatchMaker
    slots: SharedSlots

    def __getitem__(self, job_and_slot: tuple[BatchJob, int]) -> tuple[int, bytes]:
        job, slot = job_and_slot
        packed, _ = self.maker.make(job, partial(self.slots.buffer, slot))
        # Pickle here: if the DataLoader's queue failed to pickle an extra, the training process would wait for ever.
        try:
            return slot, pickle.dumps(packed)
        except _PICKLING_ERRORS:
            _check_extras_pickle(packed)
            raise


def _check_extras_pickle(packed: PackedBatch) -> None:
    for fields in (packed.fields, *packed.fields.views.values()):
        for name, value in fields.extras.items():
            try:
                pickle.dumps(value)
            except _PICKLING_ERRORS as error:
                raise TypeError(
                    f"The extra {name!r} cannot leave a worker: {error}. Make it a plain value, or leave it out."
                ) from None


@dataclass
class _Dispatcher:
    """The DataLoader's sampler: it runs in the training process, a few jobs ahead of the results."""

    pool: SlotPool
    jobs: Iterable[BatchJob] = ()

    def __iter__(self) -> Iterator[tuple[BatchJob, int]]:
        # The DataLoader asks for a first job only after its workers have finished those of the pass before.
        self.pool.recall()
        for job in self.jobs:
            yield job, self.pool.reserve()


class Workers:
    """A torch DataLoader with the memory that its workers write to. It serves one pass at a time."""

    def __init__(
        self,
        maker: BatchMaker,
        count: int,
        prefetch_factor: int,
        batch_size: int,
        device: torch.device | None,
        **dataloader_options: Any,
    ) -> None:
        for image_cache in maker.dataset.stage.traits.image_caches:
            image_cache.allow_images((count + 1) * batch_size)
        if shared := maker.dataset.stage.traits.shared_decoding:
            in_flight = (count * prefetch_factor + BATCHES_AHEAD) * batch_size
            for image_cache in shared.caches:
                image_cache.allow_in_flight(in_flight * shared.sample_bytes)
        self.maker = maker
        self._pool = SlotPool(count * prefetch_factor, device)
        self._dispatcher = _Dispatcher(self._pool)
        self._processes: set[multiprocessing.process.BaseProcess] = set()
        self._kernel_server: KernelServer | None = None
        self._dataloader = torch.utils.data.DataLoader(
            _Worker(maker, self._pool.slots),
            batch_size=None,
            sampler=self._dispatcher,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=prefetch_factor,
            **dataloader_options,
        )

    def run(self, jobs: Iterable[BatchJob]) -> Iterator[HostBatch]:
        """Return the batches of `jobs`, in their order. The workers have started when this returns."""
        self._dispatcher.jobs = jobs
        context = self._dataloader.multiprocessing_context or multiprocessing
        are_forked = context.get_start_method() == "fork"
        server = None
        if self._kernel_server is None or not self._dataloader.persistent_workers:
            if are_forked:
                with no_garbage_collection():  # which would take a third of the time
                    load_cached_kernels()
            server = self._kernel_server = KernelServer(context.Lock)
            self._dataloader.worker_init_fn = partial(_start_worker, server.link)
        others = set(multiprocessing.active_children())
        try:
            # A forked worker must not collect its parent's garbage, which may hold CUDA tensors.
            with no_opencv_threads(), no_garbage_collection() if server else nullcontext():
                results = iter(self._dataloader)
        except _PICKLING_ERRORS as error:
            if are_forked:
                raise
            raise pickle.PicklingError(
                "Workers that are not forked get the stream and any batch_transform pickled, and a part of it cannot "
                f"be: {error}. Write a lambda or an inner function as a function at the top level of a module, with "
                "functools.partial for its arguments. Or use num_workers=0 or, on Linux, "
                "multiprocessing_context='fork'."
            ) from error
        if server:
            server.start()
            # The garbage collector would close the queues before torch ends the workers by them, which costs 5 s each.
            weakref.finalize(results, list(results._index_queues).clear)  # type: ignore[attr-defined]
        self._processes |= set(multiprocessing.active_children()) - others
        return self._received(results)

    def are_alive(self) -> bool:
        """Tell whether they can serve another pass. One may have been killed in the meantime."""
        return all(process.is_alive() for process in self._processes)

    def _received(self, results: Iterator[tuple[int, bytes]]) -> Iterator[HostBatch]:
        try:
            for slot, pickled in iter(partial(_next_result, results), None):
                packed = pickle.loads(pickled)
                yield HostBatch(packed, self._pool.receive(slot, packed.nbytes))
        except Exception as error:
            # The workers end with the last reference, which the traceback must not keep.
            traceback.clear_frames(error.__traceback__)
            del results, self._dataloader
            raise


def _next_result(results: Iterator[tuple[int, bytes]]) -> tuple[int, bytes] | None:
    """Return the next result, or None after the last. A wait for a kernel does not count towards the timeout."""
    while True:
        start = time.monotonic()
        try:
            return next(results, None)
        except RuntimeError as error:
            if not (str(error).startswith("DataLoader timed out") and has_compiled_since(start)):
                raise


def _unchanged(result: Any) -> Any:
    return result


def _start_worker(parent: ParentLink, worker_id: int) -> None:
    parent.use()
    cv2.setNumThreads(1)
    # A batch of small samples is many objects. Each collection would walk through all that the imports made, too.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()
    timing.take_seconds()  # discard the timings that the fork copied from the parent
    keep_freed_memory()
