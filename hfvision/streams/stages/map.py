"""The stages that make a sample of a row or transform each sample, and the partners for mixing.

They are drawn from the positions of the epoch shortly before it, in its own lane. So they are new in each epoch and the
same for any workers and ranks, their shards are open, and each image is needed by a few samples at about one time.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import Encoded, PixelStore, checksum
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.errors import name_sample
from hfvision.shards.schema import Row
from hfvision.streams.decode_cache import DecodeCache, is_worth_sharing, with_shared_rasters
from hfvision.streams.sources.shard_reader import RemoteShard, RowSource, ShardReader
from hfvision.streams.stages.base import UNLABELLED, PlainRoute, Stage, StoredColumns
from hfvision.targets.base import GONE, Facts, Relabeling
from hfvision.targets.detection import OBJECT_FACTS, list_parts, only_objects
from hfvision.targets.registry import sample_kind, task_kind
from hfvision.transforms.base import Context, Transform, run_transform
from hfvision.transforms.history import with_source_size
from hfvision.utils import key_of

if TYPE_CHECKING:
    from hfvision.tiling.bags import BagRules


POOL = 128
"""So many samples of all lanes together are the candidates at one time."""
_LEAST_POOL = 4  # of one lane
# In a mix of streams, only the samples of the stream that the step is mapped over are candidates.
_FARTHEST = 4096


IMAGE_FACTS = frozenset(("key", "source_key", "image_id", "height", "width"))
"""Those that do not depend on the target."""


class StreamPosition(NamedTuple):
    """A sample's position in the last stage of its stream. Those with `skip_keys` must not be its partners."""

    stage: Stage
    position: int
    cycle: int
    skip_keys: frozenset[str] = frozenset()

    def within(self, wanted: Stage) -> tuple[int, int] | None:
        """The sample's position and cycle in that stage, if it comes from there."""
        stage, position, cycle, _ = self
        while stage is not wanted and stage.parents:
            stage, position, cycle = stage.locate(position, cycle)
        return (position, cycle) if stage is wanted else None


def partner_distances(stage: Stage) -> tuple[int, int]:
    """How many positions apart the candidates are, and how many there are. A short stream is one lane."""
    lanes = stage.lane_count if stage.length > 2 * max(POOL, _LEAST_POOL * stage.lane_count) else 1
    return lanes, max(POOL // lanes, _LEAST_POOL)


class Partners:
    """Called for each partner of one sample. It gives them as the parent of `mapped` does, and each once if it can."""

    def __init__(self, mapped: Stage, position: int, cycle: int, context: Context, own: Item[Any]) -> None:
        place = context._place
        if place is None or place.within(mapped) is None:
            place = StreamPosition(mapped, position, cycle)
        self._mapped = mapped
        self._place = place
        self._context = context
        self._given, self._keys, self._unused = [(place, position, cycle)], {own.key}, self._candidates()
        self._images = {own.source_key}

    def __call__(self) -> Item[Any]:
        for found in self._unused:
            if (partner := self._item(*found)).key not in self._keys:
                self._given.append(found)
                self._keys.add(partner.key)
                self._images.add(partner.source_key)
                return partner
        return self._item(*self._given[self._context.rng.integers(len(self._given))])

    def _item(self, place: StreamPosition, position: int, cycle: int) -> Item[Any]:
        """With its own place, since it may draw partners too."""
        return self._mapped.parent.item(position, cycle, replace(self._context, _place=place))

    def _candidates(self) -> Iterator[tuple[StreamPosition, int, int]]:
        place = self._place
        stride, count = partner_distances(place.stage)
        # At the start of an epoch, those after it make up for the ones that are not there.
        before = range(place.position - stride, -1, -stride)
        positions = chain(before, range(place.position + stride, place.stage.length, stride))
        pool = self._context.rng.permutation(list(islice(positions, count))).tolist()
        of_same_images = []
        for found in self._usable(pool):
            if self._mapped.shared_decoding and self._mapped.raw_item(*found[1:]).source_key in self._images:
                of_same_images.append(found)
            else:
                yield found
        yield from chain(of_same_images, self._usable(islice(positions, _FARTHEST)))

    def _usable(self, positions: Iterable[int]) -> Iterator[tuple[StreamPosition, int, int]]:
        for position in positions:
            place = self._place._replace(position=position)
            if (found := place.within(self._mapped)) is not None and not (place.skip_keys and self._is_skipped(*found)):
                yield place, *found

    def _is_skipped(self, position: int, cycle: int) -> bool:
        sample = self._mapped.raw_item(position, cycle)
        return sample.key in self._place.skip_keys or sample.source_key in self._place.skip_keys


class Rows(Stage):
    stops_reordering = True
    parents = ()

    def __init__(
        self, source: RowSource, store: PixelStore | None = None, bands: tuple[int, ...] | None = None
    ) -> None:
        self._store = store
        self._bands = bands
        self._source = source
        self._kind = task_kind(source.metainfo)
        self.block_sizes = source.shard_rows

    @property
    def identity(self) -> list[Any]:
        return ["rows", self._source.identity]

    def split_names(self) -> set[str | None]:
        return {getattr(self._source, "split", None)}

    @property
    def has_generated_keys(self) -> bool:
        return getattr(self._source, "has_generated_keys", False)

    def item(self, position: int, cycle: int, context: Context) -> Any:
        row = self._row(position)
        sample = self._finished(self._kind.read_sample(row, self._source.metainfo), row)
        if context._decode_cache is None or not isinstance(sample, Item) or not is_worth_sharing(sample):
            return sample
        return with_shared_rasters(sample, context._decode_cache, key_of(self._cache_key, position))

    def _row(self, position: int) -> Row:
        row = self._source.row(*self.blocks.find(position))
        for value in row.values() if self._store else ():
            for file in value if isinstance(value, list) else (value,):
                if isinstance(file, Encoded):
                    file.store = self._store
        return row

    def _finished(self, sample: Any, row: Row) -> Any:
        """A second image gets the same choice of bands."""
        if (bands := self._bands) is not None:
            roles = dict(self._source.metainfo.rasters)
            sample.lazy_image = sample.lazy_image.with_bands(bands)
            sample._with_rasters(lambda name, raster: raster.with_bands(bands) if roles[name] == "image" else raster)
        return with_source_size(sample, row)

    def with_store(self, store: PixelStore) -> Stage:
        return Rows(self._source, store, self._bands)

    def plain_route(self) -> PlainRoute | None:
        source = self._source
        if source.metainfo.task != "classification" or not isinstance(source, ShardReader) or self.is_remote:
            return None
        if self._bands or source.metainfo.pixels != "rgb" or source.metainfo.rasters:
            return None
        return PlainRoute(self, source.take, self._store, np.arange(len(source.metainfo.classes)))

    @cached_property
    def _cache_key(self) -> int:
        return checksum(f"{self._source.identity} {self._source.metainfo.pixels} {self._bands}".encode())

    def raw_item(self, position: int, cycle: int) -> Any:
        row = self._row(position)
        return self._finished(self._kind.read_raw(row, self._source.metainfo), row)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        source = self._source.identity
        return (((source, position), self.raw_item(position, 0)) for position in range(self.length))

    def table(self, block: int, columns: Sequence[str]) -> StoredColumns:
        stored = {name: self._source.column(block, name).fill_null(-1).to_numpy() for name in columns}
        return {name: np.where(values < 0, UNLABELLED, values) for name, values in stored.items()}

    def facts(self, block: int, names: Collection[str]) -> Facts:
        stored = self._kind.facts(partial(self._source.stored_column, block), names, self._source.metainfo)
        return self.facts_of_items(block, names) if stored is None else stored

    def group_lengths(self, block: int) -> np.ndarray:
        return np.ones(self.block_sizes[block], np.int32)

    @cached_property
    def is_remote(self) -> bool:
        return any(map(self._source.remote_shard, range(len(self.block_sizes))))

    def remote_shard(self, block: int) -> RemoteShard | None:
        return self._source.remote_shard(block)


@dataclass(eq=False)
class _Changed(Stage):
    """Changes each sample, and leaves it at its position."""

    parent: Stage

    def seed_position(self, position: Any) -> Any:
        return self.parent.seed_position(position)


@dataclass(eq=False)
class Mapped(_Changed):
    transform: Transform
    is_transformed = True

    def __post_init__(self) -> None:
        self._cache = DecodeCache.of_images(POOL + POOL // 4) if self.transform._mixes() else None

    @cached_property
    def mixes(self) -> bool:
        return self._cache is not None or self.parent.mixes

    @cached_property
    def image_caches(self) -> tuple[DecodeCache, ...]:
        return self.parent.image_caches + (() if self._cache is None else (self._cache,))

    def plain_route(self) -> PlainRoute | None:
        route = self.parent.plain_route() if self.transform._plans_from_size() else None
        return route and route._replace(transforms=(*route.transforms, self.transform))

    def item(self, position: int, cycle: int, context: Context) -> Any:
        if self._cache is None or not self.transform._mixes(context.epoch):
            sample = self.parent.item(position, cycle, context)
        else:
            context = replace(context, _decode_cache=context._decode_cache or self._cache)
            sample = self.parent.item(position, cycle, context)
            context = context._with_partners(Partners(self, position, cycle, context, sample))
        try:
            return run_transform(self.transform, sample, context)
        except Exception as error:
            if not isinstance(sample, Item):  # a bag does not know its key
                name_sample(error, self.raw_item(position, cycle).key, self.transform)
            raise


@dataclass(eq=False)
class Relabeled(_Changed):
    relabeling: Relabeling

    def plain_route(self) -> PlainRoute | None:
        route = self.parent.plain_route()
        return route and route._replace(labels=self.relabeling.labels[route.labels])

    def item(self, position: int, cycle: int, context: Context) -> Any:
        return self._relabeled(self.parent.item(position, cycle, context))

    def raw_item(self, position: int, cycle: int) -> Any:
        return self._relabeled(self.parent.raw_item(position, cycle))

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        return ((origin, self._relabeled(item)) for origin, item in self.parent.whole_images())

    def table(self, block: int, columns: Sequence[str]) -> StoredColumns:
        table = self.parent.table(block, columns)
        if (labels := table.get("label")) is not None:
            table["label"] = np.where(labels == UNLABELLED, labels, self.relabeling.labels[labels.clip(0)])
        return table

    def facts(self, block: int, names: Collection[str]) -> Facts:
        new_labels = self.relabeling.labels
        classifies = task_kind(self.relabeling.new).classifies
        if set(names) <= IMAGE_FACTS or not len(new_labels):
            return self.parent.facts(block, names)
        if classifies == "image":
            facts = self.parent.facts(block, names)
            return facts | {name: pa.array(new_labels).take(facts[name]) for name in facts.keys() & {"label"}}
        facts = self.parent.facts(block, {*names, "labels"})
        others = (facts[name] for name in facts.keys() - OBJECT_FACTS)
        if classifies != "objects" or "labels" not in facts or any(pa.types.is_nested(own.type) for own in others):
            return self.facts_of_items(block, names)
        offsets, old = list_parts(facts["labels"])
        labels = new_labels[old.cast(pa.int64()).to_numpy()]
        facts["labels"] = pa.ListArray.from_arrays(offsets, labels)
        facts |= only_objects({name: facts[name] for name in facts.keys() & OBJECT_FACTS}, labels != GONE)
        return {name: values for name, values in facts.items() if name in names}

    def _relabeled(self, item: Item[Any]) -> Item[Any]:
        classes = self.relabeling.old.classes
        if item.metainfo and item.metainfo.classes is not classes and item.metainfo.classes != classes:
            return item  # as it is before a transform that gives it these classes
        target = sample_kind(item).relabel(item.target, self.relabeling)
        return item.replace(target=target, metainfo=self.relabeling.new)


@dataclass(eq=False)
class Retargeted(_Changed):
    """The images whose keys are in `targets` get those, and all get `metainfo`. `blocks_changed` hold such images."""

    targets: Mapping[str, Any]
    metainfo: Metainfo
    blocks_changed: frozenset[int]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        return self._changed(self.parent.item(position, cycle, context))

    def raw_item(self, position: int, cycle: int) -> Any:
        return self._changed(self.parent.raw_item(position, cycle))

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        return ((origin, self._changed(item)) for origin, item in self.parent.whole_images())

    def table(self, block: int, columns: Sequence[str]) -> StoredColumns:
        table = self.parent.table(block, [name for name in columns if name != "label"])
        if "label" in columns and self.block_sizes[block]:
            table["label"] = self.facts(block, ["label"])["label"].cast(pa.int64()).fill_null(UNLABELLED).to_numpy()
        return {name: table.get(name, np.zeros(0, np.int64)) for name in columns}

    def facts(self, block: int, names: Collection[str]) -> Facts:
        is_unchanged = block not in self.blocks_changed or set(names) <= IMAGE_FACTS
        return self.parent.facts(block, names) if is_unchanged else self.facts_of_items(block, names)

    def _changed(self, item: Item[Any]) -> Item[Any]:
        if item.key not in self.targets:
            return item.replace(metainfo=self.metainfo)
        kind = task_kind(self.metainfo)
        target = self.targets[item.key]
        extras = sample_kind(item).sample_extras(item)
        if hasattr(target, "extras"):
            target = target.replace(extras=extras | target.extras.stored)
            extras = {}
        history = item.history and replace(item.history, flip_pairs=self.metainfo.flip_pairs)
        details = item.details() | {"metainfo": self.metainfo, "extras": extras, "history": history}
        return kind.item_class(item.lazy_image, target, **details)


@dataclass(eq=False)
class Bagged(_Changed):
    """Its raw samples are the images."""

    rules: "BagRules"
    is_transformed = True

    @property
    def identity(self) -> list[Any]:
        return ["bags", self.rules.tiling.size, *filter(None, [self.rules.level]), self.parent.identity]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        item = self.parent.item(position, cycle, context)
        try:
            return self.rules.bag(item, context)
        except Exception as error:
            name_sample(error, item.key, "bags")
            raise
