"""`Loader`: the batches of a stream, epoch after epoch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import torch
import torch.distributed

from hfvision.streaming.batch import Batch
from hfvision.streaming.collation import collate
from hfvision.streaming.normalization import Normalization, Normalize
from hfvision.streaming.schedule import Schedule
from hfvision.streaming.stream import Stream, at_least
from hfvision.streaming.workers import Job, Workers


@dataclass
class _Epoch:
    """Stands where training frameworks look for a DistributedSampler."""

    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = at_least(0, epoch, "epoch")


class Loader:
    """Iterates over the batches of one epoch, and moves to the next epoch after a full pass.

    The batches do not depend on the number of workers. They may be kept: memory is reused only once nothing shows it.

    Args:
        stream: From `hfvision.stream`.
        batch_size: For this rank.
        num_workers: Processes that make batches; with 0 they are made in this one.
        device: Where the batches' tensors go.
        normalize: (mean, std) for each channel, on a scale of 0 to 1. Images then are float32, converted on `device`.
        rank, world_size: From `torch.distributed` unless given.
        drop_last: Leave out the last step if it is not full. Otherwise its batch is smaller, and where the ranks
            cannot have equal shares, samples are added and marked in `batch.valid`.
        prefetch_factor, persistent_workers, multiprocessing_context, timeout: As for torch's DataLoader.
    """

    def __init__(
        self,
        stream: Stream,
        batch_size: int,
        num_workers: int = 0,
        *,
        device: torch.device | str | int | None = None,
        normalize: Normalize | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        prefetch_factor: int = 2,
        persistent_workers: bool = True,
        multiprocessing_context: str | BaseContext | None = None,
        timeout: float = 0,
    ) -> None:
        if not isinstance(stream, Stream):
            raise TypeError(f"A Loader takes a Stream, not a {type(stream).__name__}. Pass hfvision.stream(source).")
        self.stream = stream
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.sampler = _Epoch()
        self._schedule = Schedule(len(stream), self.batch_size, *_place(rank, world_size), drop_last)
        if not len(self._schedule) and len(stream):
            raise ValueError(
                f"With drop_last, {len(stream)} samples do not fill one step of "
                f"{self.batch_size * self._schedule.world_size}. Use a smaller batch_size, or stream.repeat."
            )
        self._device = None if device is None else torch.device(device)
        self._normalization = None if normalize is None else Normalization(normalize, self._device)
        self._num_workers = at_least(0, num_workers, "num_workers")
        self._new_workers = partial(
            Workers,
            stream,
            self._num_workers,
            at_least(1, prefetch_factor, "prefetch_factor"),
            self.batch_size,
            persistent_workers=persistent_workers,
            multiprocessing_context=multiprocessing_context,
            timeout=timeout,
        )
        self._persistent = persistent_workers
        self._idle_workers: Workers | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.epoch)

    def _batches(self, epoch: int) -> Iterator[Any]:
        for step, batch in enumerate(self._render(epoch)):
            valid = torch.tensor([position < len(self.stream) for position in self._schedule.positions(step)])
            batch = self._finished(batch, valid)
            # With the last batch, not after it: frameworks that know len() never ask for one more.
            if step == len(self) - 1 and self.epoch == epoch:
                self.set_epoch(epoch + 1)
            yield batch

    def _finished(self, batch: Any, valid: torch.Tensor) -> Any:
        """`batch` is a Batch, or a TensorDict of bags."""
        fields, images = (vars(batch), "images") if isinstance(batch, Batch) else (batch, "X")
        fields["valid"] = valid
        if self._device is not None:
            batch = batch.to(self._device)
            fields = vars(batch) if isinstance(batch, Batch) else batch
        if self._normalization is not None:
            if fields[images].ndim < 4:
                raise ValueError("normalize is for images, but these bags hold features.")
            fields[images] = self._normalization(fields[images])
        return batch

    def _render(self, epoch: int) -> Iterator[Any]:
        # The workers hold this. If it held the Loader, they would outlive it until the next garbage collection.
        jobs = map(partial(Job, epoch), map(self._schedule.positions, range(len(self))))
        if not self._num_workers:
            yield from (collate(job.items(self.stream)) for job in jobs)
            return
        # A pass that starts while another is under way gets workers of its own.
        workers, self._idle_workers = self._idle_workers or self._new_workers(), None
        # After an error they are not kept, as one may have died.
        with suppress(GeneratorExit):
            yield from (packed.unpack(block) for packed, block in workers.run(jobs))
        if self._persistent:
            self._idle_workers = workers


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if joined else (0, 1)
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(f"Give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}.")
    return rank, world_size
