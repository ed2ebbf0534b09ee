"""Worker processes that render batches into shared slots."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch.utils.data

from hfvision.items.item import Item
from hfvision.items.pictures import Picture
from hfvision.streaming.buffers import SharedSlots, SlotPool
from hfvision.streaming.collation import pack
from hfvision.streaming.layout import BlockLayout
from hfvision.streaming.stages import shared_images
from hfvision.streaming.stream import Stream, item_at, untouched_at

_BATCHES_AHEAD = 2


class Job(NamedTuple):
    """One batch to make. Positions past the end of the stream start over."""

    epoch: int
    positions: range

    def items(self, stream: Stream) -> list[Item[Any]]:
        return [item_at(stream, position % len(stream), self.epoch) for position in self.positions]

    def decode_ahead(self, stream: Stream) -> None:
        """Decode the images of these tiles that no other worker has begun and, rather than wait for the rest, those of
        the next batches."""

        def picture(position: int) -> Picture:
            return untouched_at(stream, position % len(stream), self.epoch).picture

        awaited = [own for own in map(picture, self.positions) if not own.prepare()]
        step = self.positions.step
        following = range(self.positions[-1] + step, len(stream), step)[: _BATCHES_AHEAD * len(self.positions)]
        for position in following:
            if not (awaited := [own for own in awaited if not own.prepare()]):
                break
            picture(position).prepare()


@dataclass
class _Renderer(torch.utils.data.Dataset):
    stream: Stream
    slots: SharedSlots
    shares_images: bool

    def __getitem__(self, order: tuple[Job, int]) -> tuple[int, BlockLayout]:
        job, slot = order
        if self.shares_images:
            job.decode_ahead(self.stream)
        packed, _ = pack(job.items(self.stream), partial(self.slots.block, slot))
        return slot, packed


@dataclass
class _Dispatcher:
    """The DataLoader's sampler: it runs in the training process, a few jobs ahead of the results."""

    pool: SlotPool
    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[tuple[Job, int]]:
        # The DataLoader asks for a first job only after its workers have finished those of the pass before.
        self.pool.recall()
        for job in self.jobs:
            yield job, self.pool.reserve()


class Workers:
    """A torch DataLoader with the memory that its workers write to. It serves one pass at a time."""

    def __init__(
        self, stream: Stream, count: int, prefetch_factor: int, batch_size: int, **dataloader_options: Any
    ) -> None:
        if shared := shared_images(stream._stage):
            under_way = (count * prefetch_factor + _BATCHES_AHEAD) * batch_size
            for cache in shared.caches:
                cache.make_way(under_way * shared.sample_bytes)
        self._pool = SlotPool(in_flight=count * prefetch_factor)
        self._dispatcher = _Dispatcher(self._pool)
        self._dataloader = torch.utils.data.DataLoader(
            _Renderer(stream, self._pool.slots, count > 1 and shared is not None),
            batch_size=None,
            sampler=self._dispatcher,
            collate_fn=_unchanged,
            num_workers=count,
            prefetch_factor=prefetch_factor,
            worker_init_fn=_start_worker,
            **dataloader_options,
        )

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[BlockLayout, np.ndarray]]:
        """The batches of `jobs`, in their order."""
        self._dispatcher.jobs = jobs
        with _no_opencv_threads():
            results = iter(self._dataloader)
        for slot, packed in results:
            yield packed, self._pool.receive(slot, packed.nbytes)


def _unchanged(result: Any) -> Any:
    return result


def _start_worker(worker_id: int) -> None:
    cv2.setNumThreads(1)
    # glibc hands freed image buffers back to the system, and faults them in again for the next image, unless it has
    # seen a larger block freed. It learns from blocks of up to 32 MiB.
    np.empty(31 * 2**20, np.uint8)


@contextmanager
def _no_opencv_threads() -> Iterator[None]:
    """A forked child would wait for threads of OpenCV's pool that it does not have. End them before the fork."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)
