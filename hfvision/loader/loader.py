"""`Loader`: the batches of a stream, epoch after epoch."""

import atexit
import multiprocessing
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import msgspec
import torch

from hfvision import timing
from hfvision.data.item import Item
from hfvision.errors import DataError, at_least, explains, one_of, warn
from hfvision.loader.batch import Batch
from hfvision.loader.batch_layout import find_layout
from hfvision.loader.batch_maker import BatchJob, BatchMaker, CollateOptions, HostBatch, PackedBatch, parse_skip_keys
from hfvision.loader.device import Normalization, Normalize, checked_device, renders_on_gpu
from hfvision.loader.distributed import find_ranks
from hfvision.loader.frameworks import (
    accelerate_pass,
    advice_to_begin_anew,
    end_lightning_epoch,
    shift_lightning_progress,
    warn_of_fast_schedulers,
)
from hfvision.loader.planner import BatchPlanner
from hfvision.loader.prefetch import Prefetcher, check_cache, spans_of_ranks, sparse_shards
from hfvision.loader.run import Run, Samples
from hfvision.loader.schedule import AspectGroups, Schedule
from hfvision.loader.small_images import with_small_images_cached
from hfvision.loader.state import Cursor, Pass, Place, parse_state
from hfvision.loader.transfer import Transfer
from hfvision.loader.workers import BATCHES_AHEAD, Workers
from hfvision.streams.class_balance import warn_if_sorted
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.stages.base import Stage, is_remote, training_epoch
from hfvision.streams.stages.weighted import sampled_by_function
from hfvision.streams.stream import Sample, Stream, dataset_of
from hfvision.targets.registry import ViewSet, task_kind
from hfvision.timing import Stats

if TYPE_CHECKING:
    from tensordict import TensorDict

_open_passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _close_passes() -> None:
    """End the main thread's passes. Python would do so only after it has emptied the modules that they need."""
    for batches in list(_open_passes):
        with suppress(ValueError):  # another thread is inside it
            batches.close()


class Loader(Generic[Sample]):
    """The batches of a stream, in place of torch's DataLoader. Each pass over it is the next epoch.

    It yields a `Batch`, or a TensorDict for bags, and `len(loader)` is the number of steps in a whole epoch. A pass
    that is broken off counts too, except for one look at a first batch, as by `next(iter(loader))`. The batches do not
    depend on the number of workers, and you may keep them.

    Workers that are not forked, as on macOS and from Python 3.14, get the stream by pickle. Its functions must then be
    importable, which rules out lambdas, and a script needs `if __name__ == "__main__":`.

    Args:
        stream: The samples, from `hfvision.stream`.
        batch_size: The number of samples in a batch of this rank.
        num_workers: The number of processes that make batches. With 0, this process makes them.
        device: Where the batches' tensors go. "cuda" is the device that is current when a pass begins. Making the
            Loader does not start CUDA. On MPS, float64 extras become float32.
        render: With "device", an NVIDIA GPU decodes the JPEGs, and warps and recolours the images, so that a few
            workers are enough. What it cannot do is left to the workers, as is everything on other devices. Only the
            pixels may differ, in their rounding.
        normalize: (mean, std), each one number or one for each channel. They are on a scale of 0 to 1 for uint8 images,
            and in the image's own units for other dtypes. Images become float32 after they have reached `device`.
            No-data and NaN become 0.
        rank: This process's rank. The default comes from `torch.distributed` when a pass begins, or else, with a
            warning, from the variable `RANK`.
        world_size: The number of ranks, found in the same way. Give it together with `rank`, or give 1 alone to get all
            the data.
        drop_last: Leave out the last step if it is not full. Otherwise its batch is smaller, and if the ranks cannot
            have equal shares, it is padded with samples that are False in `batch.valid`.
        on_error: With "skip", another sample replaces one that cannot be read, and is False in `batch.valid`.
        max_skipped: How many images one rank may skip in one pass. One more is an error.
        skip_keys: The keys of images or tiles to leave out. An image's key covers its tiles. Other samples replace
            them, and are False in `batch.valid`. The rest keep their places and draws, so saved states stay valid.
        group_by: With "aspect", a step has images of similar shape, which need little padding. Each stretch of about
            4,096 samples is sorted by stored width over height, and its steps are shuffled if the stream is. Without a
            shuffle, this is rectangular validation.
        pad_multiple: Pad the batch's height and width to a multiple of this many pixels.
        sizes: Each step resizes its images to one of these sizes, the same on all ranks. As for `T.Resize`, a size is
            the short edge or (height, width). The resize is merged into the stream's last geometric transforms, so it
            comes before any colour transforms that follow those.
        batch_transform: A function of the batch, which runs in the workers before `device` and `normalize` apply. It
            may change the batch in place, return a batch, or return a dict of further extras. It gets `rng` and `epoch`
            if it has parameters of those names. `rng` and the global generators are seeded for each step, alike on all
            ranks, so make draws for single samples in `Stream.map`.
        prefetch_factor: The number of batches that each worker makes ahead.
        persistent_workers: Keep the workers from one pass to the next.
        multiprocessing_context: How workers start, such as "fork" or "spawn". The default is Python's.
        timeout: The seconds to wait for a worker's batch before that is an error. 0 waits without limit.

    Example:
        ```python
        stream = hfvision.stream("shards/coco", "train").shuffle(seed=0).map(T.Letterbox(64))
        loader = hfvision.Loader(stream, batch_size=2, normalize=(0.45, 0.225))
        for epoch in range(2):
            for batch in loader:
                print(batch.images.shape, batch.targets[0]["boxes"])
        ```
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    @explains(
        shuffle="Give it stream.shuffle(seed=0), which has a new order in each epoch.",
        sampler="It serves each rank its share by itself. For sampling, see Stream.balance and Stream.filter.",
        collate_fn="It collates by itself. Give batch_transform, or put the stream into torch's DataLoader.",
        pin_memory="With device='cuda' it pins and copies by itself.",
    )
    def __init__(
        self,
        stream: Stream[Sample],
        batch_size: int,
        num_workers: int = 0,
        *,
        device: torch.device | str | int | None = None,
        render: Literal["workers", "device"] = "workers",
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
        self._stream = _require_stream(stream)
        self._group_by = None if group_by is None else one_of(group_by, "group_by", ("aspect",))
        self._collate_options = CollateOptions.parse(pad_multiple, sizes, batch_transform)
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.sampler = Cursor()
        self._given_rank = (rank, world_size)
        self._drop_last = drop_last
        self._run = self._new_run()
        self._stream_of_run = stream
        # The keys of both begin with the id of a dataset that the run keeps alive.
        self._schedules: dict[tuple[int, Schedule, int], Schedule] = {}
        self._makers: dict[tuple[int, frozenset[str]], BatchMaker] = {}
        self._schedule()  # so that a mistake in its arguments shows now
        self._device = checked_device(device)
        self._renders_on_gpu = renders_on_gpu(render, self._device)
        is_native = stream.metainfo.pixels == "native"
        self._normalization = None if normalize is None else Normalization(normalize, is_native)
        self._num_workers = at_least(0, num_workers, "num_workers")
        if timeout and timeout < 0:
            raise ValueError(f"timeout is a number of seconds, or 0 for no limit, not {timeout}.")
        if isinstance(multiprocessing_context, str):
            one_of(multiprocessing_context, "multiprocessing_context", multiprocessing.get_all_start_methods())
        self._new_workers = partial(
            Workers,
            count=self._num_workers,
            device=self._device,
            prefetch_factor=at_least(1, prefetch_factor, "prefetch_factor"),
            context=multiprocessing_context,
            timeout=timeout,
        )
        self._persistent = persistent_workers
        self._idle_workers: Workers | None = None
        self._busy_workers: set[Workers] = set()  # or a pass that is collected as garbage would take them along
        self._steps_in_flight = self._num_workers * prefetch_factor + 1
        self._skips = on_error == "skip"
        self._max_skipped = at_least(0, max_skipped, "max_skipped")
        self._skip_keys = parse_skip_keys(skip_keys, dataset_of(stream).stage)
        self._stats = Stats()
        self._has_begun = False

    @property
    def stream(self) -> Stream[Sample]:
        """The stream that is loaded.

        You may assign another, which counts from the next pass. After an append, or with other weights for its `mix`,
        that pass goes on from the last batch, as after `load_state_dict`. With other samples, it begins an epoch.
        """
        return self._stream

    @stream.setter
    def stream(self, stream: Stream) -> None:
        self._stream = _require_stream(stream)
        # A subclass may assign one before __init__.
        if "sampler" in vars(self) and not self.sampler.is_in_pass:
            self._follow_changes()

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is under way, or else of the next one."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next pass gives.

        Args:
            epoch: The epoch, counted from 0. If a loaded state is already in that epoch, its place there is kept.
        """
        self.sampler.choose_epoch(epoch)

    @property
    def stats(self) -> dict[str, Any]:
        """Counts and timings of the latest pass, so far.

        - `batches`, `samples` and `skipped` are counts, and `seconds` is the time since the pass began.
        - `wait_seconds` is how long the training loop waited for batches, and `wait_share` is its share of `seconds`.
        - `fetch_seconds` is the wait for remote shards. It and the next three are summed over the workers.
        - `plan_seconds` covers reading annotations, drawing random parameters, running your functions and moving boxes.
        - `decode_seconds` covers decoding images and masks.
        - `render_seconds` covers warping, colours, masks and `batch_transform`.
        - `transfer_seconds` covers making tensors and starting copies, in the training process.
        - `slowest` names the largest of those five, such as "decode".
        - `step_seconds` has the time of each transform, by name. A transform that reads `item.image` is charged for
        producing those pixels. The pixel work of fused transforms counts only in `render_seconds`.
        """
        return self._stats.summary()

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the run after the batches that you have received.

        Returns:
            A dict of a few hundred bytes of JSON, which is the same on all ranks. Its `epoch` and `step` name the next
            batch.

        Example:
            ```python
            stream = hfvision.stream("shards/coco", "train").shuffle(seed=0)
            loader = hfvision.Loader(stream, batch_size=2)
            first = next(iter(loader))

            resumed = hfvision.Loader(stream, batch_size=2)
            resumed.load_state_dict(loader.state_dict())
            assert next(iter(resumed)).keys == loader.batch_at(epoch=0, step=1).keys
            ```
        """
        return msgspec.to_builtins(self._run.state(self.sampler.saved))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, so that the next pass gives the rest of its epoch.

        The workers, the ranks, the batch size, the transforms and the location of the shards may have changed. After an
        append, the epoch under way ends with its old rows. With other weights for `mix`, each stream goes on from where
        it stood. The steps that are left are numbered to end with `len(loader)`.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: If the data, the seed or the sampling differ in any other way. Inside an epoch, `group_by` must
                be the same too.
        """
        loaded = parse_state(state)
        try:
            run, place = self._new_run().resumed(loaded)
        except ValueError as error:
            raise ValueError(f"{error} {advice_to_begin_anew(loaded.epoch)}") from None
        self._begin_run(run)
        self.sampler.load(place)
        if loaded.position and place.epoch == loaded.epoch:
            shift_lightning_progress(place.step - loaded.step)
        else:
            end_lightning_epoch(run.steps, is_cut_short=place.epoch != loaded.epoch)

    @overload
    def batch_at(self: "Loader[Item[Any] | ViewSet]", epoch: int, step: int) -> Batch: ...
    @overload
    def batch_at(self, epoch: int, step: int) -> "TensorDict": ...
    def batch_at(self, epoch: int, step: int) -> "Batch | TensorDict":
        """Make the batch that this rank gets at one step, with the same pixels, without changing the Loader's place.

        Args:
            epoch: The epoch, counted from 0.
            step: The step in that epoch, counted from 0.
        """
        if not 0 <= operator.index(step) < len(self):
            raise IndexError(f"An epoch has the steps 0 to {len(self) - 1}, and no step {step}.")
        epoch = at_least(0, epoch, "epoch")
        run = self._run
        saved = self.sampler.saved
        is_in_rest = bool(run.rest and saved.is_in_rest and epoch == saved.epoch and step >= run.rest.first_step)
        steps_before = run.steps_before(saved) - saved.step + (epoch - saved.epoch) * len(self)
        job = _make_job(self._schedule(is_in_rest), epoch, max(steps_before, -step), False, step)
        made = self._maker(is_in_rest).make(job)
        ((batch, packed),) = Transfer(self._device, self._normalization).batches(iter([made]), from_workers=False)
        self._report(packed, set())
        return batch

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the workers, so that a copy starts its own."""
        return vars(self) | {"_idle_workers": None, "_busy_workers": set()}

    def __len__(self) -> int:
        """Count the steps of a whole epoch."""
        return self._new_run().steps

    @overload
    def __iter__(self: "Loader[Item[Any] | ViewSet]") -> Iterator[Batch]: ...
    @overload
    def __iter__(self) -> "Iterator[TensorDict]": ...
    def __iter__(self) -> Iterator[Any]:
        batches = self._next_pass()
        if threading.current_thread() is threading.main_thread():
            _open_passes.add(batches)
        return batches

    def _next_pass(self) -> Generator[Any, None, None]:
        # As a generator, this reads the epoch at the first batch. A resumed Lightning run sets it after iter().
        self._follow_changes()
        schedule = self._schedule()
        if not self._has_begun:
            if schedule.world_size > 1:
                warn_of_fast_schedulers(schedule.world_size)
            if doubt := find_ranks(*self._given_rank).doubt:
                warnings.warn(doubt, stacklevel=2)
        self._has_begun = True
        current = self.sampler.begin(len(schedule))
        try:
            schedule = self._schedule(current.start.is_in_rest)
            with accelerate_pass(schedule) as progress, closing(self._batches(current)) as batches:
                for step, batch in enumerate(batches, current.steps.start):
                    progress.end_of_dataloader = step == current.steps[-1]
                    yield batch
        finally:
            self.sampler.end(current)

    def _new_run(self) -> Run:
        """Describe a run over the stream. The ranks are looked up each time, as a process group may be formed late."""
        samples = Samples(dataset_of(self.stream), self.stream.metainfo.classes)
        step_size = self.batch_size * find_ranks(*self._given_rank).world_size
        return Run(samples, step_size, self._drop_last, self._group_by or "")

    def _begin_run(self, run: Run) -> None:
        self._run = run
        self._stream_of_run = self.stream
        in_use = {id(run.samples_of(is_in_rest).dataset) for is_in_rest in (False, True)}
        self._schedules = {key: schedule for key, schedule in self._schedules.items() if key[0] in in_use}
        self._makers = {key: maker for key, maker in self._makers.items() if key[0] in in_use}

    def _follow_changes(self) -> None:
        """Go on from the latest batch with the stream and the ranks as they are now."""
        old = self._run
        new = self._new_run()
        cursor = self.sampler
        if self.stream is self._stream_of_run and new.step_size == old.step_size:
            return
        try:
            run, place = new.resumed(old.state(cursor.before_look))
        except ValueError:
            run = new
            place = cursor.next_start._replace(step=0, is_in_rest=False)
        if run.samples.digests != old.samples.digests or run.step_size != old.step_size:
            cursor.load(place)
        elif old.rest and run.rest is None:  # the next pass may yet begin in it
            run = new.resumed(old.state(cursor.next_start))[0]
        self._begin_run(run)

    def _schedule(self, is_in_rest: bool = False) -> Schedule:
        """Return this rank's steps for a whole epoch, or for the rest of one that something changed in."""
        rest = self._run.rest if is_in_rest else None
        dataset = self._run.samples_of(is_in_rest).dataset
        rank, world_size, _ = find_ranks(*self._given_rank)
        lanes = _lanes_to_share(dataset.stage)
        offset = rest.offset if rest else 0
        schedule = Schedule(dataset.stage.length, self.batch_size, rank, world_size, self._drop_last, lanes, offset)
        group_size = rest.group_size if rest else schedule.step_size
        key = id(dataset), schedule, group_size
        if key not in self._schedules:
            self._schedules[key] = self._prepare_schedule(schedule, dataset, group_size)
        return self._schedules[key]

    def _prepare_schedule(self, schedule: Schedule, dataset: SeededDataset, group_size: int) -> Schedule:
        """Check a new schedule against the stream, and add its groups and its sparse shards."""
        metainfo = self._stream_of_run.metainfo
        self._collate_options.check_stream(metainfo, is_grouped=bool(self._group_by))
        if self._group_by:
            schedule = replace(schedule, groups=AspectGroups(dataset, group_size))
        if not len(schedule) and schedule.length:
            raise ValueError(
                f"With drop_last, {schedule.length} samples do not fill one step of {schedule.step_size}. "
                "Use a smaller batch_size, or stream.repeat."
            )
        if is_remote(dataset.stage):
            schedule = replace(schedule, sparse_shards=sparse_shards(dataset, schedule))
            check_cache(dataset, schedule)
        if schedule.lanes > 1 and schedule.world_size > 1 and task_kind(metainfo).classifies == "image":
            warn_if_sorted(dataset.stage, len(metainfo.classes), schedule.world_size)
        return schedule

    def _maker(self, is_in_rest: bool) -> BatchMaker:
        """Return what makes the batches. Schedules of the same samples share it, and so their workers."""
        dataset = self._run.samples_of(is_in_rest).dataset
        sparse = self._schedule(is_in_rest).sparse_shards
        key = id(dataset), sparse
        if key not in self._makers:
            dataset = replace(dataset, stage=with_small_images_cached(dataset.stage))
            layout = find_layout(dataset.stage)
            self._makers[key] = BatchMaker(
                dataset=dataset,
                collate_options=self._collate_options,
                layout=layout,
                skips=self._skips,
                skip_keys=self._skip_keys,
                planner=BatchPlanner(dataset, self._skip_keys, drafts=not layout.has_uneven_rows),
                packs_masks=self._device is not None and self._device.type != "cpu",
                packs_plans=self._renders_on_gpu and self._collate_options.transform is None,  # which needs the pixels
                sparse_shards=sparse,
            )
        return self._makers[key]

    def _batches(self, current: Pass) -> Generator[Any, None, None]:
        stats = self._stats = Stats()
        faults = set[str]()
        asked_at = perf_counter()
        timing.take_seconds()
        transfer = Transfer(self._device, self._normalization)
        on_host = self._host_batches(current.start, current.steps)
        for batch, packed in transfer.batches(on_host, from_workers=self._num_workers > 0):
            self._report(packed, faults)
            self.sampler.advance(current)
            stats.add(len(batch), len(packed.skipped), asked_at, packed.seconds, timing.take_seconds())
            yield batch
            asked_at = perf_counter()
            self._stats = stats

    def _report(self, packed: PackedBatch, faults: set[str]) -> None:
        """Warn once for each skipped image. The tiles of a bad image share one message, so they count once."""
        for fault in packed.skipped.values():
            if fault and fault not in faults:
                faults.add(fault)
                if len(faults) > self._max_skipped:
                    raise DataError(f"More than max_skipped={self._max_skipped} images are bad. The last one: {fault}")
                warn(f"Skipped a sample. {fault}")

    def _host_batches(self, start: Place, steps: range) -> Iterator[HostBatch]:
        """Yield the batches of a pass, from workers or from this process, while remote shards are fetched ahead."""
        epoch = start.cycle
        schedule = self._schedule(start.is_in_rest)
        dataset = self._run.samples_of(start.is_in_rest).dataset
        maker = self._maker(start.is_in_rest)
        # Workers would see the weights as they were when the workers began.
        reweighted = sampled_by_function(maker.dataset.stage)
        decoding = dataset.stage.traits.shared_decoding
        decodes_ahead = self._num_workers > 1 and decoding is not None and decoding.image_bytes > 0
        jobs = map(partial(_make_job, schedule, epoch, (start.total or 0) - start.step, decodes_ahead), steps)
        with ExitStack() as stack:
            for stage in reweighted:  # before the workers start, which then have the same weights
                stack.enter_context(stage.weights_of(training_epoch(epoch)))
            prefetcher = self._prefetcher(dataset, schedule, epoch) if is_remote(dataset.stage) else None
            workers = self._take_workers(maker) if self._num_workers else None
            if workers:
                self._busy_workers.add(workers)
                stack.callback(self._busy_workers.remove, workers)
            batches = workers.run(jobs) if workers else (maker.make(job) for job in jobs)
            if prefetcher:
                stack.callback(prefetcher.close)
                prefetcher.start(schedule.start(steps.start))
            with suppress(GeneratorExit):
                step = steps.start - 1
                for step, batch in enumerate(batches, steps.start):
                    if prefetcher:
                        prefetcher.advance(schedule.start(step + 1))
                    yield batch
                if steps and step != steps[-1]:
                    raise RuntimeError(f"The workers ended the epoch after {step + 1} of its {steps.stop} steps.")
        # An error skips this, so workers are not reused when one of them may have died.
        if self._persistent and not reweighted:
            self._idle_workers = workers

    def _take_workers(self, maker: BatchMaker) -> Workers:
        """Take the idle workers if they suit. A pass that starts while another is under way gets workers of its own."""
        workers = self._idle_workers
        self._idle_workers = None
        if workers is not None and workers.maker is maker and workers.are_alive():
            return workers
        return self._new_workers(maker, batch_size=self.batch_size)

    def _prefetcher(self, dataset: SeededDataset, schedule: Schedule, epoch: int) -> Prefetcher:
        """Plan the downloads of this epoch and the next, so that training does not stall between them."""
        following = spans_of_ranks(self._run.samples.dataset, epoch + 1, [self._schedule()])
        planned = spans_of_ranks(dataset, epoch, [schedule]) + [span.shift(schedule.length) for span in following]
        return Prefetcher(planned, schedule.length, self._steps_in_flight * schedule.step_size)


def _lanes_to_share(stage: Stage) -> int:
    """Return how many lanes are divided among the ranks, or 1 if every rank reads from all of them.

    Lanes of its own make a rank's batches less mixed, so it gets them only where that saves downloads or decoding.
    """
    return stage.lane_count if is_remote(stage) or stage.traits.shared_decoding or stage.traits.needs_partners else 1


def _require_stream(stream: Stream) -> Stream:
    if not isinstance(stream, Stream):
        raise TypeError(
            f"A Loader takes a Stream, not a {type(stream).__name__}. Pass hfvision.stream(source), "
            "or a part of it from its select, hold_out or filter."
        )
    return stream


def _make_job(schedule: Schedule, epoch: int, steps_before: int, decodes_ahead: bool, step: int) -> BatchJob:
    """Describe a step. `steps_before` are those of the run before step 0 of this epoch."""
    following: list[int] = []
    if decodes_ahead:
        # The last step lists itself, because an empty `following` would turn off the shared decoding.
        later_steps = range(step + 1, min(step + 1 + BATCHES_AHEAD, len(schedule))) or [step]
        following = [position for later in later_steps for position in schedule.samples(later, epoch)]
    return BatchJob(epoch, step, steps_before + step, schedule.samples(step, epoch), schedule.valid(step), following)
