"""The making of one batch, in a worker or in the training process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision import timing
from hfvision.errors import STOPPED, DataError, ShardError, warn
from hfvision.items.item import Item
from hfvision.items.rasters import Raster
from hfvision.loading.collation import Allocate, collate, write_pending
from hfvision.loading.shaping import Shaping, Step
from hfvision.loading.tiny import TinyBatches
from hfvision.render.lowering import draws_of, is_rgb
from hfvision.shards.sparse import reading_by_range
from hfvision.streaming.epochs import Epochs
from hfvision.streaming.stages.base import Stage
from hfvision.targets.batch_fields import BatchFields

_STAND_INS = 24
_STAND_INS_FROM_THE_LANE = 7


class PackedBatch(NamedTuple):
    """A batch without its buffer, which has `nbytes`.

    `skipped` has the error of each replaced sample, by its place in the batch. It is "" for one of `skip_keys`.
    """

    fields: BatchFields
    nbytes: int
    skipped: dict[int, str]
    seconds: timing.Seconds


class BatchJob(NamedTuple):
    """`valid` is (B,) bool, False for padding. `following` are the rank's next positions, if tiles share images."""

    epoch: int
    step: int
    positions: Sequence[int]
    valid: np.ndarray
    following: Sequence[int] = ()


@dataclass(frozen=True)
class BatchMaker:
    """What makes all batches of a Loader. A worker gets it once.

    With `packs_masks`, instance masks go as bits. With `packs_plans`, RGB images go as plans for a GPU.
    """

    epochs: Epochs
    shaping: Shaping
    skips: bool
    skip_keys: frozenset[str]
    tiny: TinyBatches | None
    packs_masks: bool
    packs_plans: bool
    sparse_shards: frozenset[str]

    def make(self, job: BatchJob, allocate: Allocate) -> tuple[PackedBatch, np.ndarray]:
        try:
            with reading_by_range(self.sparse_shards):
                if job.following:
                    self._decode_ahead(job)
                return self._make(job, allocate)
        except StopIteration as error:  # from a user's function that runs only as the batch is rendered
            raise RuntimeError(STOPPED) from error

    def _make(self, job: BatchJob, allocate: Allocate) -> tuple[PackedBatch, np.ndarray]:
        if not any(self._is_left_out(position, job.epoch) for position in job.positions):
            try:
                fields = self.tiny and self.tiny.fields(job.positions, job.epoch)
                return self._packed(job, fields or self._samples(job), {}, allocate)
            except DataError as error:
                if not self.skips or isinstance(error, ShardError):
                    raise
        found = [self._valid_sample(position, job.epoch) for position in job.positions]
        skipped = {place: fault for place, (_, fault, _) in enumerate(found) if fault is not None}
        samples, _, places = zip(*found, strict=True)
        return self._packed(job, list(samples), skipped, allocate, places)

    def _packed(
        self,
        job: BatchJob,
        samples: list[Any] | BatchFields,
        skipped: dict[int, str],
        allocate: Allocate,
        places: Sequence[int] = (),
    ) -> tuple[PackedBatch, np.ndarray]:
        """`places` are the positions that the samples are from, if some stand in for others."""
        valid, step = job.valid.copy(), Step(self.epochs.seed, self.epochs.actual(job.epoch), job.step)
        valid[list(skipped)] = False
        # Tiny images arrive as finished fields. All other samples still have to be collated.
        fields = self.shaping.fields(samples, step) if isinstance(samples, list) else samples
        fields.attributes["valid"] = valid
        if fields.assemble is not None:  # a batch of bags, which do not carry their keys
            fields.attributes["keys"] = [
                self.epochs.raw_item(place, job.epoch).key for place in places or job.positions
            ]
        fields = self.shaping.transformed(fields, step)
        fields, buffer = write_pending(fields, allocate, self.packs_masks, self.packs_plans)
        return PackedBatch(fields, len(buffer), skipped, timing.take_seconds()), buffer

    def _is_left_out(self, position: int, epoch: int) -> bool:
        if not self.skip_keys:
            return False
        try:
            sample = self.epochs.raw_item(position, epoch)
        except DataError:  # reading the sample will raise it again
            return False
        return sample.key in self.skip_keys or sample.source_key in self.skip_keys

    @timing.timed("plan")
    def _decode_ahead(self, job: BatchJob) -> None:
        """Decode the images of these tiles that no other worker has begun.

        While other workers finish the rest, decode the images of the next batches instead of waiting.
        """

        def image(position: int) -> Raster:
            return self.epochs.raw_item(position, job.epoch).lazy_image

        with suppress(DataError):  # the batch that has the bad image reports it
            awaited = [own for own in map(image, job.positions) if not self._prepare(own)]
            for position in job.following:
                awaited = [own for own in awaited if not self._prepare(own)]
                if not awaited:
                    break
                self._prepare(image(position))

    def _prepare(self, image: Raster) -> bool:
        """Call `Raster.prepare`, but leave to the GPU the JPEGs that it will decode."""
        if not (self.packs_plans and is_rgb(image)):
            return image.prepare()
        sources = [draw.source.raster for draw in draws_of(image) if draw.source]
        are_ready = [source.prepare() for source in sources if source.seekable_jpeg is None]
        return all(are_ready)

    @timing.timed("plan")
    def _samples(self, job: BatchJob) -> list[Any]:
        samples = [self.epochs.item(position, job.epoch, skip_keys=self.skip_keys) for position in job.positions]
        if self.epochs.stage.image_caches:
            # Decodes what no other worker has begun, so that none waits for an image while it has another to decode.
            for sample in samples:
                if isinstance(sample, Item):
                    self._prepare(sample.lazy_image)
        return samples

    def _valid_sample(self, position: int, epoch: int) -> tuple[Any, str | None, int]:
        """Return (sample, error, position). If the sample is unusable, these are its replacement and the reason."""
        fault, length = None, self.epochs.stage.length
        places = (
            (position + distance) % length for distance in (0, *_stand_in_distances(self.epochs.stage.lane_count))
        )
        # With many skip_keys, all those candidates may be left out too, so every other position is tried next.
        further = ((position + distance) % length for distance in range(1, length if self.skip_keys else 0))
        for place in chain(places, further):
            if self._is_left_out(place, epoch):
                fault = fault or ""
                continue
            try:
                sample = self.epochs.item(position, epoch, place, self.skip_keys)
                if self.skips:
                    collate([sample])
            except DataError as error:
                if not self.skips or isinstance(error, ShardError):
                    raise
                fault = fault or str(error)
            else:
                return sample, fault, place
        if not fault:
            raise ValueError("skip_keys leaves out every sample of the stream. Keep some.")
        raise DataError(f"{fault} The {_STAND_INS} samples that could stand in for it cannot be read either.")


def _stand_in_distances(lanes: int) -> Iterator[int]:
    """How far from a bad sample to look for a replacement.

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


def checked_skip_keys(given: Iterable[str], stage: Stage) -> frozenset[str]:
    """A mistyped key would leave nothing out, so the indexes are searched for each."""
    keys = frozenset(given)
    if isinstance(given, str) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"skip_keys is a list of keys, as in batch.keys, not {given!r:.80}.")
    unseen = set(keys)
    for source in stage.sources():
        for block in np.flatnonzero(source.block_sizes).tolist():
            if unseen:
                own = source.facts if source.has_table else source.facts_of_items
                # A tile's key is that of its image, an @ and its window.
                images = {key: key.rpartition("@")[0] for key in unseen}
                stored = own(block, ["key"])["key"]
                found = set(stored.filter(pc.is_in(stored, pa.array([*images, *images.values()]))).to_pylist())
                unseen = {key for key, image in images.items() if key not in found and image not in found}
    if unseen:
        warn(f"{len(unseen)} of skip_keys name no sample of the stream, such as {min(unseen)!r}.")
    return keys
