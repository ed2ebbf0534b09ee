"""Makes one batch, in a worker or in the training process: reads, skips, resizes, collates and transforms."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision import timing
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import Raster
from hfvision.errors import STOPPED, DataError, ShardError, at_least, warn
from hfvision.loader.batch_layout import BatchLayout
from hfvision.loader.batch_transform import new_buffer, transform_batch
from hfvision.loader.collate import Allocate, collate, sample_fields, write_pending
from hfvision.loader.planner import BatchPlanner
from hfvision.render.batch_plan import commands_of, is_rgb
from hfvision.render.warps import LastResize
from hfvision.shards.folders import reading_one_batch
from hfvision.streams.seeded_dataset import SeededDataset
from hfvision.streams.stages.base import (
    Part,
    Stage,
    columns_from_items,
    filled_blocks,
    is_one_image,
    push_down,
    sources,
    training_epoch,
)
from hfvision.targets.base import BatchFields
from hfvision.transforms import Resize
from hfvision.transforms.base import Context, Transform, sample_rng
from hfvision.transforms.containers import Function
from hfvision.transforms.operations import apply_operations
from hfvision.utils import key_of

_SIZE_DRAWS, _TRANSFORM_DRAWS = 1, 2  # keep a step's generators apart from those of its samples

_STAND_INS = 24
_STAND_INS_FROM_THE_LANE = 7


@dataclass(frozen=True)
class CollateOptions:
    """The Loader's `pad_multiple`, `sizes` and `batch_transform`."""

    pad_multiple: int = 1
    resizes: tuple[Resize, ...] = ()
    transform: Function | None = None

    @classmethod
    def parse(
        cls, pad_multiple: int, sizes: Iterable[int | Sequence[int]] | None, batch_transform: Callable[..., Any] | None
    ) -> Self:
        resizes = tuple(map(Resize, sizes)) if isinstance(sizes, Iterable) else ()
        if sizes is not None and not resizes:
            raise TypeError(f"sizes is a list of short edges or of (height, width), such as [480, 512], not {sizes!r}.")
        if isinstance(batch_transform, Transform):
            raise TypeError(f"{batch_transform!r:.60} is for one item. Give it to stream.map.")
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(f"batch_transform is a function of a batch, not a {type(batch_transform).__name__}.")
        function = None if batch_transform is None else Function(batch_transform)
        return cls(at_least(1, pad_multiple, "pad_multiple"), resizes, function)

    def check_stream(self, metainfo: Metainfo, is_grouped: bool) -> None:
        if metainfo.task == "bags" and (is_grouped or self != CollateOptions()):
            raise ValueError(
                "group_by, pad_multiple, sizes and batch_transform are for batches of images, not for bags."
            )
        if metainfo.task == "views" and self.resizes:
            raise ValueError("sizes would give all views one size. Resize in each view's transform.")


def _resize_item(item: Item[Any], resize: Resize) -> Item[Any]:
    (warp,) = resize.plan(item, Context(None, None))  # type: ignore[arg-type]  # it draws nothing
    return item if warp.size == item.size else apply_operations(item, [LastResize(warp.matrix, warp.size)])


class PackedBatch(NamedTuple):
    """A batch without its buffer, which has `nbytes`.

    `skipped` has the error of each replaced sample, by its place in the batch. It is "" for one of `skip_keys`.
    """

    fields: BatchFields
    nbytes: int
    skipped: dict[int, str]
    seconds: timing.Seconds


class HostBatch(NamedTuple):
    """A batch in host memory."""

    packed: PackedBatch
    buffer: np.ndarray


class BatchJob(NamedTuple):
    """A step. `valid` is (B,) bool, False for padding. `following` are the next positions, if tiles share images.

    `step` counts within the epoch, and `run_step` from the start of the run.
    """

    epoch: int
    step: int
    run_step: int
    positions: Sequence[int]
    valid: np.ndarray
    following: Sequence[int] = ()


@dataclass(frozen=True)
class BatchMaker:
    """What makes all batches of a Loader. A worker gets it once.

    With `packs_masks`, instance masks go as bits. With `packs_plans`, RGB images go as plans for a GPU.
    """

    dataset: SeededDataset
    collate_options: CollateOptions
    layout: BatchLayout
    skips: bool
    skip_keys: frozenset[str]
    planner: BatchPlanner
    packs_masks: bool
    packs_plans: bool
    sparse_shards: frozenset[str]

    def make(self, job: BatchJob, allocate: Allocate = new_buffer) -> HostBatch:
        """Make the batch of a job, in a buffer from `allocate`."""
        try:
            with reading_one_batch(self.sparse_shards):
                if job.following:
                    self._decode_ahead(job)
                return self._make(job, allocate)
        except StopIteration as error:  # from a user's function that runs only as the batch is rendered
            raise RuntimeError(STOPPED) from error

    def _make(self, job: BatchJob, allocate: Allocate) -> HostBatch:
        if not any(self._is_left_out(position, job.epoch) for position in job.positions):
            try:
                return self._pack(job, self._samples(job), {}, allocate)
            except DataError as error:
                if not self._can_skip(error):
                    raise
        found = [self._valid_sample(position, job.epoch, job.run_step) for position in job.positions]
        skipped = {place: fault for place, (_, fault) in enumerate(found) if fault is not None}
        return self._pack(job, [sample for sample, _ in found], skipped, allocate)

    def _pack(self, job: BatchJob, samples: Sequence[Any], skipped: dict[int, str], allocate: Allocate) -> HostBatch:
        """Collate and transform the samples, and write them into one buffer."""
        options = self.collate_options
        # A step's draws depend on these two and its number, and so are the same on any number of ranks.
        seed = self.dataset.seed
        epoch = self.dataset.actual(job.epoch)
        if options.resizes:
            resize = options.resizes[key_of(seed, _SIZE_DRAWS, epoch, job.step) % len(options.resizes)]
            samples = [_resize_item(item, resize) for item in samples]
        fields = sample_fields(samples, options.pad_multiple, self.layout)
        valid = job.valid.copy()
        valid[list(skipped)] = False
        fields.attributes["valid"] = valid
        if options.transform is not None:
            rng = sample_rng(key_of(seed, _TRANSFORM_DRAWS), epoch, job.step)
            fields = transform_batch(fields, options.transform, Context(rng, training_epoch(epoch)))
        fields, buffer = write_pending(fields, allocate, self.packs_masks, self.packs_plans)
        return HostBatch(PackedBatch(fields, len(buffer), skipped, timing.take_seconds()), buffer)

    def _can_skip(self, error: DataError) -> bool:
        return self.skips and not isinstance(error, ShardError)

    def _is_left_out(self, position: int, epoch: int) -> bool:
        if not self.skip_keys:
            return False
        try:
            sample = self.dataset.raw_item(position, epoch)
        except DataError:  # reading the sample will raise it again
            return False
        return sample.key in self.skip_keys or sample.source_key in self.skip_keys

    @timing.timed("plan")
    def _decode_ahead(self, job: BatchJob) -> None:
        """Decode the images of these tiles that no other worker has begun.

        While other workers finish the rest, decode the images of the next batches instead of waiting.
        """

        def image(position: int) -> Raster:
            return self.dataset.raw_item(position, job.epoch).lazy_image

        with suppress(DataError):  # the batch that has the bad image reports it
            awaited = [raster for raster in map(image, job.positions) if not self._prepare(raster)]
            for position in job.following:
                awaited = [raster for raster in awaited if not self._prepare(raster)]
                if not awaited:
                    break
                self._prepare(image(position))

    def _prepare(self, image: Raster) -> bool:
        """Call `Raster.prepare`, but leave to the GPU the JPEGs that it will decode."""
        if not (self.packs_plans and is_rgb(image)):
            return image.prepare()
        sources = [command.source.raster for command in commands_of(image) if command.source]
        are_ready = [source.prepare() for source in sources if source.seekable_jpeg is None]
        return all(are_ready)

    @timing.timed("plan")
    def _samples(self, job: BatchJob) -> Sequence[Any]:
        samples = self.planner.samples(job.positions, job.epoch, job.run_step)
        if self.dataset.stage.traits.image_caches:
            # Decodes what no other worker has begun, so that none waits for an image while it has another to decode.
            for sample in samples:
                if isinstance(sample, Item):
                    self._prepare(sample.lazy_image)
        return samples

    def _valid_sample(self, position: int, epoch: int, step: int) -> tuple[Any, str | None]:
        """Return (sample, error). If the sample is unusable, these are its replacement and the reason."""
        fault = None
        length = self.dataset.stage.length
        # With many skip_keys, all the usual candidates may be left out too, so every other position is tried next.
        further = range(1, length if self.skip_keys else 0)
        for distance in chain([0], _stand_in_distances(self.dataset.stage.lane_count), further):
            place = (position + distance) % length
            if self._is_left_out(place, epoch):
                fault = fault or ""
                continue
            try:
                sample = self.dataset.item(position, epoch, place, self.skip_keys, step=step)
                if self.skips:
                    collate([sample])
            except DataError as error:
                if not self._can_skip(error):
                    raise
                fault = fault or str(error)
            else:
                return sample, fault
        if not fault:
            raise ValueError("skip_keys leaves out every sample of the stream. Keep some.")
        raise DataError(f"{fault} The {_STAND_INS} samples that could stand in for it cannot be read either.")


def _stand_in_distances(lanes: int) -> Iterator[int]:
    """Yield how far from a bad sample to look for a replacement.

    The distance doubles with every second try, to get past a run of bad samples. The first tries are multiples of
    `lanes`, so they stay in the sample's lane, whose shards are already open.
    """
    for number in range(_STAND_INS):
        distance = lanes * 2 ** (number // 2)
        if number >= _STAND_INS_FROM_THE_LANE:
            yield distance + number
        elif number % 2:
            yield distance + 2 * lanes
        else:
            yield distance


def parse_skip_keys(given: Iterable[str], stage: Stage) -> frozenset[str]:
    """Check `skip_keys`, and warn of those that no index has, since a mistyped key would leave nothing out."""
    keys = frozenset(given)
    if isinstance(given, str) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"skip_keys is a list of keys, as in batch.keys, not {given!r:.80}.")
    # A tile's key is that of its image, an @ and its window.
    images = {key: key.rpartition("@")[0] for key in keys}
    wanted = {*images, *images.values()}
    stored = [name for source in sources(stage) for name, _ in _find_keys(source, wanted)]
    if len(set(stored)) < len(stored):
        _refuse_shared_keys(stage, wanted)
    found = set(stored)
    unseen = [key for key, image in images.items() if key not in found and image not in found]
    if unseen:
        warn(f"{len(unseen)} of skip_keys name no sample of the stream, such as {min(unseen)!r}.")
    return keys


def _find_keys(stage: Stage, wanted: set[str], column: str = "key") -> Iterator[tuple[str, int]]:
    """Yield each of the wanted keys that a stage has, with its position."""
    read = stage.columns if stage.traits.has_columns else partial(columns_from_items, stage)
    for block in filled_blocks(stage) if wanted else ():
        keys = read(block, [column])[column]
        for row in pc.indices_nonzero(pc.is_in(keys, pa.array(list(wanted)))).to_pylist():
            yield keys[row].as_py(), stage.blocks.starts.item(block) + row


def _refuse_shared_keys(stage: Stage, wanted: set[str]) -> None:
    """Refuse a key that names different images, of those that the stream's filters have left."""
    places: dict[str, tuple[Stage, int]] = {}

    def check(part: Part) -> Stage:
        for key, position in _find_keys(part.stage, wanted, "source_key"):
            if not is_one_image(places.setdefault(key, (part.stage, position)), (part.stage, position)):
                raise ValueError(
                    f"The key {key!r} in skip_keys names several images of the stream, and all would be left out. "
                    "Filter it out of its own stream before the streams are joined."
                )
        return part.stage

    push_down(stage, check, beneath_maps=True)
