"""`Loader`: the batches of a stream, epoch after epoch."""

import operator
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing.context import BaseContext
from time import perf_counter
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from hfvision import timing
from hfvision.errors import DataError, warn
from hfvision.loading.cluster import find_ranks
from hfvision.loading.devices import checked_device
from hfvision.loading.for_accelerate import accelerate_pass, warn_of_fast_schedulers
from hfvision.loading.grouping import AspectGroups
from hfvision.loading.jobs import BatchJob, BatchMaker, PackedBatch, checked_skip_keys
from hfvision.loading.normalization import Normalization, Normalize
from hfvision.loading.prefetching import Prefetcher, check_cache, own_spans, sparse_shards
from hfvision.loading.schedule import Schedule
from hfvision.loading.shaping import Shaping
from hfvision.loading.state import ORDER_VERSION, State, checked_state, details_digest, stream_digest
from hfvision.loading.tiny import TinyBatches
from hfvision.loading.transfer import HostBatch, Transfer
from hfvision.loading.workers import BATCHES_AHEAD, Workers
from hfvision.streaming.sampling import warn_if_sorted
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stream import Stream, epochs_of
from hfvision.targets.table import task_kind
from hfvision.timing import Stats
from hfvision.validation import at_least, explains, one_of


@dataclass
class _Cursor:
    """Stands where training frameworks look for a DistributedSampler.

    A pass over `epoch` begins at `first_step`, and `step` is the next one that the user gets.
    """

    epoch: int = 0
    first_step: int = 0
    step: int = 0

    def set_epoch(self, epoch: int) -> None:
        if at_least(0, epoch, "epoch") != self.epoch:
            self.epoch, self.first_step, self.step = int(epoch), 0, 0


class Loader:
    """Iterates over the batches of one epoch, and moves to the next epoch after a full pass.

    The batches do not depend on the number of workers. They may be kept: memory is reused only once nothing shows it.

    Args:
        stream: From `hfvision.stream`.
        batch_size: For this rank.
        num_workers: Processes that make batches; with 0 they are made in this one.
        device: Where the batches' tensors go. "cuda" is the device that is current when a pass begins.
        normalize: (mean, std) for each channel, on a scale of 0 to 1. Images then are float32, converted on `device`.
        rank, world_size: Unless given, from `torch.distributed` as it is when the Loader is used, or else from the
            variables RANK and WORLD_SIZE.
        drop_last: Leave out the last step if it is not full. Otherwise its batch is smaller, and where the ranks
            cannot have equal shares, samples are added and marked in `batch.valid`.
        on_error: With "skip", another sample stands in for one that cannot be read, and is False in `batch.valid`.
        max_skipped: How many images may be skipped in a pass of this rank.
        skip_keys: The keys of images or tiles to leave out. Others stand in for them, and are False in `batch.valid`.
            All other samples keep their places and draws, so saved states stay valid.
        group_by: With "aspect", the samples of a step have stored images of about one shape, and need little padding.
        pad_multiple: Pad the batch's height and width on to a multiple of this.
        sizes: Each step resizes its images to one of these, the same on all ranks. As for `T.Resize`, a size is the
            short edge or (height, width). It adds no resampling to that of the stream's transforms.
        batch_transform: A function of the batch, before `normalize` and `device`, which runs in the workers. It changes
            the batch, or returns a batch or a dict of further extras. If it has parameters named `rng` and `epoch`, it
            gets them. `rng` and the global generators are seeded for each step, alike on all ranks.
        prefetch_factor, persistent_workers, multiprocessing_context, timeout: As for torch's DataLoader.
    """

    batch_sampler = None  # Lightning asks whatever has a sampler for this too

    @explains(
        shuffle="Give it stream.shuffle(seed=0), which has a new order in each epoch.",
        sampler="It serves each rank its share by itself. For sampling, see Stream.balance and Stream.filter.",
        collate_fn="It collates by itself. Give batch_transform, or put the stream into torch's DataLoader.",
        pin_memory="With device='cuda' it pins and copies by itself.",
    )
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
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = 100,
        skip_keys: Iterable[str] = (),
        group_by: Literal["aspect"] | None = None,
        pad_multiple: int = 1,
        sizes: Iterable[int | Sequence[int]] | None = None,
        batch_transform: Callable[..., Any] | None = None,
        prefetch_factor: int = 2,
        persistent_workers: bool = True,
        multiprocessing_context: str | BaseContext | None = None,
        timeout: float = 0,
    ) -> None:
        one_of(on_error, "on_error", ("raise", "skip"))
        self._stream = _checked_stream(stream)
        self._group_by = None if group_by is None else one_of(group_by, "group_by", ("aspect",))
        self._shaping = Shaping.checked(pad_multiple, sizes, batch_transform)
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.sampler = _Cursor()
        self._given_rank, self._drop_last = (rank, world_size), drop_last
        self._latest_schedule: Schedule | None = None
        self._schedule()  # so that a mistake in its arguments shows now
        self._device = checked_device(device)
        self._normalization = (
            None if normalize is None else Normalization(normalize, stream.metainfo.pixels == "native")
        )
        self._num_workers = at_least(0, num_workers, "num_workers")
        self._new_workers = partial(
            Workers,
            count=self._num_workers,
            prefetch_factor=at_least(1, prefetch_factor, "prefetch_factor"),
            persistent_workers=persistent_workers,
            multiprocessing_context=multiprocessing_context,
            timeout=timeout,
        )
        self._persistent = persistent_workers
        self._idle_workers: Workers | None = None
        self._steps_in_flight = self._num_workers * prefetch_factor + 1
        self._skips, self._max_skipped = on_error == "skip", at_least(0, max_skipped, "max_skipped")
        self._skip_keys = checked_skip_keys(skip_keys, epochs_of(stream).stage)
        self._stats, self._has_begun = Stats(), False
        self._open_passes: dict[object, tuple[int, int]] = {}

    @property
    def stream(self) -> Stream:
        """Another may be assigned, for the next pass. The place in the epoch is kept if its samples are the same."""
        return self._stream

    @stream.setter
    def stream(self, stream: Stream) -> None:
        has_place = "sampler" in vars(self) and self.sampler.step  # a subclass may assign one before __init__
        if has_place and stream_digest(_checked_stream(stream)) != stream_digest(self._stream):
            self.sampler.first_step = self.sampler.step = 0
        self._stream, self._idle_workers, self._latest_schedule = _checked_stream(stream), None, None
        for name in ("_digests", "_maker"):
            vars(self).pop(name, None)

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Setting the epoch that a loaded state is in keeps the place in it."""
        self.sampler.set_epoch(epoch)

    @property
    def stats(self) -> dict[str, Any]:
        """Of the latest pass: its counts, how long it waited for batches, and the seconds of each kind of work."""
        return self._stats.summary()

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands after the batches received so far. It is plain JSON, and the same on all ranks."""
        return msgspec.to_builtins(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass gives the rest of the state's epoch. The global batch size and the stream must be the same."""
        loaded = checked_state(state, self._state(), len(self.stream))
        epoch, step = loaded.epoch, loaded.step
        if 0 < len(self) <= step:  # only a last step was left, which drop_last now leaves out
            epoch, step = epoch + 1, 0
        self._open_passes.clear()
        self.sampler.epoch, self.sampler.first_step, self.sampler.step = epoch, step, step

    def batch_at(self, epoch: int, step: int) -> Any:
        """The batch that this rank gets at that step, counted from 0. It is made here, and the Loader stays put."""
        schedule = self._schedule()
        if not 0 <= operator.index(step) < len(schedule):
            raise IndexError(f"An epoch has the steps 0 to {len(schedule) - 1}, and no step {step}.")
        job = _job(schedule, at_least(0, epoch, "epoch"), False, step)
        made = HostBatch(*self._maker.make(job, partial(np.empty, dtype=np.uint8)))
        ((batch, packed),) = Transfer(self._device, self._normalization).batches(iter([made]))
        self._report(packed, set())
        return batch

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return len(self._schedule())

    def __iter__(self) -> Iterator[Any]:
        # The epoch counts as it is at the first batch: a resumed Lightning run sets it after making the iterator.
        schedule = self._schedule()
        steps = range(self.sampler.first_step, len(schedule))
        if schedule.world_size > 1 and not self._has_begun:
            warn_of_fast_schedulers(schedule.world_size)
        if not self._has_begun and (doubt := find_ranks(*self._given_rank).doubt):
            warnings.warn(doubt, stacklevel=2)
        self._has_begun = True
        with accelerate_pass(schedule) as progress, closing(self._batches(self.epoch, steps)) as batches:
            for step, batch in enumerate(batches, steps.start):
                progress.end_of_dataloader = step == steps[-1]
                yield batch

    def _schedule(self) -> Schedule:
        """Asked anew each time, since frameworks form their process group only after the Loader is made."""
        stream, epochs = self.stream, epochs_of(self.stream)
        rank, world_size, _ = find_ranks(*self._given_rank)
        lanes = _lanes_to_share(epochs.stage)
        schedule = Schedule(len(stream), self.batch_size, rank, world_size, self._drop_last, lanes)
        if self._latest_schedule is None or schedule != self._latest_schedule:
            self._shaping.check_stream(stream.metainfo)
            if self._group_by:
                if stream.metainfo.task == "bags":
                    raise ValueError("group_by is for batches of images, not for bags. Leave it out.")
                schedule = replace(schedule, groups=AspectGroups(epochs, schedule.step_size))
            if not len(schedule) and len(stream):
                raise ValueError(
                    f"With drop_last, {len(stream)} samples do not fill one step of {schedule.step_size}. "
                    "Use a smaller batch_size, or stream.repeat."
                )
            if epochs.stage.is_remote:
                schedule = replace(schedule, sparse_shards=sparse_shards(epochs, schedule))
                check_cache(epochs, schedule)
            if lanes > 1 and world_size > 1 and task_kind(stream.metainfo).classifies == "image":
                warn_if_sorted(epochs.stage, len(stream.metainfo.classes), world_size)
            if self._latest_schedule and schedule.sparse_shards != self._latest_schedule.sparse_shards:
                self._idle_workers = None
                vars(self).pop("_maker", None)
            self._latest_schedule = schedule
        return self._latest_schedule

    @cached_property
    def _maker(self) -> BatchMaker:
        epochs, may_be_tiny = epochs_of(self.stream), self._shaping.keeps_sizes and not self._skip_keys
        tiny = TinyBatches.of(epochs, self.stream.metainfo) if may_be_tiny else None
        leaves_host = self._device is not None and self._device.type != "cpu"
        sparse = self._schedule().sparse_shards
        return BatchMaker(epochs, self._shaping, self._skips, self._skip_keys, tiny, leaves_host, sparse)

    def _state(self) -> State:
        seed, cursor = str(epochs_of(self.stream).seed), self.sampler
        digest, details = self._digests
        place = self._schedule().step_size, cursor.epoch, cursor.step
        return State(ORDER_VERSION, digest, seed, *place, details, self._group_by or "")

    @cached_property
    def _digests(self) -> tuple[str, str]:
        return stream_digest(self.stream), details_digest(self.stream)

    def _batches(self, epoch: int, steps: range) -> Generator[Any, None, None]:
        stats = self._stats = Stats()
        faults, asked_at = set[str](), perf_counter()
        timing.take_seconds()
        arrived = Transfer(self._device, self._normalization).batches(self._host_batches(epoch, steps))
        this_pass = object()
        try:
            for step, (batch, packed) in enumerate(arrived, steps.start):
                self._report(packed, faults)
                self._open_passes[this_pass] = epoch, step + 1
                if self.epoch == epoch:
                    self.sampler.step = step + 1
                    # With the last batch, not after it: frameworks that know len() never ask for one more.
                    if step == steps[-1]:
                        self.set_epoch(epoch + 1)
                stats.add(len(batch), len(packed.skipped), asked_at, packed.seconds, timing.take_seconds())
                yield batch
                asked_at, self._stats = perf_counter(), stats
        finally:
            # A peek at the first batch from inside a loop must not set that loop's place back.
            self._open_passes.pop(this_pass, None)
            further = (step for own, step in self._open_passes.values() if own == self.epoch)
            self.sampler.step = max([self.sampler.step, *further])

    def _report(self, packed: PackedBatch, faults: set[str]) -> None:
        """The tiles of a bad image have one message, and count once."""
        for fault in packed.skipped.values():
            if fault and fault not in faults:
                faults.add(fault)
                if len(faults) > self._max_skipped:
                    raise DataError(f"More than max_skipped={self._max_skipped} images are bad. The last one: {fault}")
                warn(f"Skipped a sample. {fault}")

    def _host_batches(self, epoch: int, steps: range) -> Iterator[HostBatch]:
        stream, schedule, epochs, maker = self.stream, self._schedule(), epochs_of(self.stream), self._maker
        decoding = epochs.stage.shared_decoding
        decodes_ahead = self._num_workers > 1 and decoding is not None and decoding.image_bytes > 0
        # The workers hold this. If it held the Loader, they would outlive it until the next garbage collection.
        jobs = map(partial(_job, schedule, epoch, decodes_ahead), steps)
        with ExitStack() as stack:
            prefetcher = self._prefetcher(epoch) if epochs.stage.is_remote else None
            workers, results = None, (maker.make(job, partial(np.empty, dtype=np.uint8)) for job in jobs)
            if self._num_workers:
                # A pass that starts while another is under way gets workers of its own.
                workers = self._idle_workers or self._new_workers(maker, batch_size=self.batch_size)
                self._idle_workers = None
            packed_batches = workers.run(jobs) if workers else results
            if prefetcher:
                stack.callback(prefetcher.close)
                prefetcher.start(steps.start * schedule.step_size)
            with suppress(GeneratorExit):
                step = steps.start - 1
                for step, (packed, buffer) in enumerate(packed_batches, steps.start):
                    if prefetcher:
                        prefetcher.advance((step + 1) * schedule.step_size)
                    yield HostBatch(packed, buffer)
                if steps and step != steps[-1]:
                    raise RuntimeError(f"The workers ended the epoch after {step + 1} of its {steps.stop} steps.")
        # After an error they are not kept, as one may have died.
        if self._persistent and stream is self.stream:
            self._idle_workers = workers

    def _prefetcher(self, epoch: int) -> Prefetcher:
        """It looks into the next epoch too, so that this one's end does not stall the training."""
        epochs, schedule = epochs_of(self.stream), self._schedule()
        following = [span.moved(len(self.stream)) for span in own_spans(epochs, epoch + 1, [schedule])]
        planned = own_spans(epochs, epoch, [schedule]) + following
        return Prefetcher(planned, len(self.stream), self._steps_in_flight * schedule.step_size)


def _lanes_to_share(stage: Stage) -> int:
    """A rank keeps to some lanes only where that saves downloads or decoding, since its batches are less mixed then."""
    return stage.lane_count if stage.is_remote or stage.shared_decoding or stage.mixes else 1


def _checked_stream(stream: Stream) -> Stream:
    if not isinstance(stream, Stream):
        raise TypeError(
            f"A Loader takes a Stream, not a {type(stream).__name__}. Pass hfvision.stream(source), "
            "or a part of it from its select, hold_out or filter."
        )
    return stream


def _job(schedule: Schedule, epoch: int, decodes_ahead: bool, step: int) -> BatchJob:
    following: list[int] = []
    if decodes_ahead:
        # A last job has none to follow, but still shares the decoding of its own.
        later_steps = range(step + 1, min(step + 1 + BATCHES_AHEAD, len(schedule))) or [step]
        following = [position for later in later_steps for position in schedule.samples(later, epoch)]
    return BatchJob(epoch, step, schedule.samples(step, epoch), schedule.valid(step), following)
