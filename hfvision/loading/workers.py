"""Worker processes that render batches into shared buffers, which are used again and again."""

import gc
import multiprocessing
import pickle
import re
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch.utils.data

from hfvision import timing
from hfvision.errors import warn
from hfvision.loading.jobs import BatchJob, BatchMaker, PackedBatch
from hfvision.loading.slots import SlotPool
from hfvision.parallel import no_opencv_threads
from hfvision.render.warm_up import load_kernels, load_packing_kernel
from hfvision.streaming.shared_memory import SharedSlots

BATCHES_AHEAD = 2
_OBJECTS_PER_COLLECTION = 20_000
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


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
            return slot, pickle.dumps(_without_unpicklable_extras(packed))


def _without_unpicklable_extras(packed: PackedBatch) -> PackedBatch:
    for fields in (packed.fields, *packed.fields.views.values()):
        for name, value in list(fields.extras.items()):
            try:
                pickle.dumps(value)
            except _PICKLING_ERRORS as error:
                warn(f"Left out the extra {name!r}, which cannot leave a worker: {error}. Make it a plain value.")
                del fields.extras[name]
    return packed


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
        load_kernels()
        if maker.packs_plans:
            load_packing_kernel()
        for cache in maker.epochs.stage.image_caches:
            cache.allow_images((count + 1) * batch_size)
        if shared := maker.epochs.stage.shared_decoding:
            in_flight = (count * prefetch_factor + BATCHES_AHEAD) * batch_size
            for cache in shared.caches:
                cache.allow_in_flight(in_flight * shared.sample_bytes)
        self._pool = SlotPool(count * prefetch_factor, device)
        self._dispatcher = _Dispatcher(self._pool)
        self._processes: set[multiprocessing.process.BaseProcess] = set()
        self._dataloader = torch.utils.data.DataLoader(
            _Worker(maker, self._pool.slots),
            batch_size=None,
            sampler=self._dispatcher,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=prefetch_factor,
            worker_init_fn=_start_worker,
            **dataloader_options,
        )

    def run(self, jobs: Iterable[BatchJob]) -> Iterator[tuple[PackedBatch, np.ndarray]]:
        """The batches of `jobs`, in their order. The workers have started when this returns."""
        self._dispatcher.jobs = jobs
        others = set(multiprocessing.active_children())
        try:
            with no_opencv_threads():
                results = iter(self._dataloader)
        except _PICKLING_ERRORS as error:
            if not re.search("pickle|local object", str(error)):
                raise
            raise pickle.PicklingError(
                "Workers that are not forked get the stream and any batch_transform pickled, and a part of it cannot "
                f"be: {error}. Write a "
                "lambda or an inner function as a function at the top level of a module, with functools.partial for "
                "its arguments. Or use num_workers=0 or, on Linux, multiprocessing_context='fork'."
            ) from error
        self._processes |= set(multiprocessing.active_children()) - others
        return self._received(results)

    def are_alive(self) -> bool:
        """Tell whether they can serve another pass. They may have been killed, or shut down with a dropped pass."""
        return all(process.is_alive() for process in self._processes)

    def _received(self, results: Iterator[tuple[int, bytes]]) -> Iterator[tuple[PackedBatch, np.ndarray]]:
        try:
            for slot, pickled in results:
                packed = pickle.loads(pickled)
                yield packed, self._pool.receive(slot, packed.nbytes)
        except Exception as error:
            # The workers end with the last reference. Left to the garbage collector, that takes 5 s for each.
            traceback.clear_frames(error.__traceback__)
            del results, self._dataloader
            raise


def _unchanged(result: Any) -> Any:
    return result


def _start_worker(worker_id: int) -> None:
    cv2.setNumThreads(1)
    # A batch of small samples is many objects. Each collection would walk through all that the imports made, too.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    timing.take_seconds()  # discard the timings that the fork copied from the parent
    # glibc hands freed image buffers back to the system, and faults them in again for the next image, unless it has
    # seen a larger block freed. It learns from blocks of up to 32 MiB.
    np.empty(31 * 2**20, np.uint8)
