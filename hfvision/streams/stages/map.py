"""The stages that make a sample of each stored row, and that change each sample."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision import transforms as T
from hfvision.codecs.encoded import Encoded, PixelStore, checksum
from hfvision.data.extras import Extras
from hfvision.data.file_raster import FileRaster
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo, Provenance
from hfvision.data.raster import Raster
from hfvision.data.targets import objects_of, with_objects
from hfvision.errors import name_sample
from hfvision.shards.schema import CONTENT, Row
from hfvision.streams.pixel_cache import EvictingCache
from hfvision.streams.shared_rasters import is_worth_sharing, shared_raster, with_shared_rasters
from hfvision.streams.sources.shard_reader import FlatRows, RemoteShard, RowSource, ShardReader
from hfvision.streams.stages.base import (
    INDEX_COLUMNS,
    Change,
    Columns,
    Source,
    Stage,
    Traits,
    block_of,
    columns_from_items,
    inherit_traits,
)
from hfvision.streams.stages.partners import PARTNERS_CACHED, Partners
from hfvision.targets.bags import Bag
from hfvision.targets.base import GONE, Relabeling, sample_extras
from hfvision.targets.detection import OBJECT_FACTS, keep_objects, list_parts, unclipped_objects
from hfvision.targets.registry import ViewSet, for_user, from_user, sample_kind, task_kind
from hfvision.transforms.base import Context, Transform, run_transform
from hfvision.transforms.containers import Function, draws_partners
from hfvision.transforms.draft import BoxDraft, Draft, LabelDraft, TargetStep
from hfvision.transforms.history import History, with_source_size
from hfvision.utils import key_of
from hfvision.window import Size

if TYPE_CHECKING:
    from hfvision.tiling.bags import BagRules


_new = tuple.__new__  # a named tuple's own constructor is written in Python

_IMAGE_COLUMNS = frozenset(("key", "source_key", "image_id", "height", "width", CONTENT))  # no target changes these

_CONTAINERS = (T.Compose, T.During, T.RandomApply, T.RandomChoice, T.RandomOrder)
_RECOLORING = (T.ColorJitter, T.RandomPhotometricDistort, T.RandomHSV, T.RandomGamma, T.Grayscale, T.RandomGrayscale)
_OTHER_LOCAL = (T.RandomSolarize, T.RandomPosterize, T.Rescale, T.GaussianBlur, T.GaussianNoise, T.JPEG)
_RESIZING = (T.Resize, T.RandomResize, T.RandomShortestSize, T.ScaleJitter, T.Letterbox)
_KNOWN_CHANGES: dict[Change, tuple[type, ...]] = {
    Change.COLORS: (*_RECOLORING, *_OTHER_LOCAL, T.RandomAdjustSharpness),
    Change.PIXELS: (T.RandomAutocontrast, T.RandomEqualize, T.RandomErasing),
    Change.COORDINATES: (*_RESIZING, T.RandomHorizontalFlip, T.RandomVerticalFlip, T.RandomRotate90),
}


def change_of(transform: Any, of_functions: Change) -> Change:
    """Tell how much of a sample a transform may change. `of_functions` holds for functions and torchvision's."""
    kind = type(transform)
    if kind in _CONTAINERS:
        return max((change_of(step, of_functions) for step in transform.transforms), default=Change.COLORS)
    if kind in (Function, T.FromTorchvision):
        return of_functions
    for change, kinds in _KNOWN_CHANGES.items():
        if kind in kinds:
            return change
    is_our_warp = kind.__module__.startswith(T.__name__) and issubclass(kind, T.Geometric)
    return Change.OBJECTS if is_our_warp and not draws_partners(transform) else Change.ANYTHING


class Rows(Source):
    """The rows of a source as samples. `bands` chooses bands of their images, and `store` keeps decoded pixels."""

    def __init__(
        self, source: RowSource, store: PixelStore | None = None, bands: tuple[int, ...] | None = None
    ) -> None:
        self.source = source
        self.store = store
        self.bands = bands
        self.block_sizes = source.shard_rows
        self.split = getattr(source, "split", None)
        self.generates_keys = getattr(source, "has_generated_keys", False)
        self.appends = [number for number, shard in enumerate(getattr(source, "shards", ())) if shard.begins_append]
        self.takes_appends = isinstance(source, ShardReader)
        self._kind = task_kind(source.metainfo)

    @property
    def identity(self) -> list[Any]:
        return ["rows", self.source.identity]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        if context._wants_draft and (row := self.stored_row(position, context._decode_cache)):
            kind = BoxDraft if row.columns.objects else LabelDraft
            return kind.of(row, row.key, row.size, self.source.metainfo, self._provenance)
        return self.shared_item(position, context._decode_cache)

    def shared_item(self, position: int, cache: EvictingCache | None) -> Any:
        """Make the sample of a row, whose pixels are decoded into any `cache`."""
        sample = self.raw_item(position, 0)
        if cache is None or not isinstance(sample, Item) or not is_worth_sharing(sample.lazy_image):
            return sample
        return with_shared_rasters(sample, cache, self.cache_key(position))

    def stored_row(self, position: int, cache: EvictingCache | None = None) -> "StoredRow | None":
        """Find a row in the arrays of its index, or return None if it can be read only as an item."""
        block, number = self.blocks.find(position)
        rows = self._rows_of_block(block, [number], cache)
        return rows and rows[0]

    def stored_rows(self, positions: np.ndarray) -> "list[StoredRow] | None":
        """Do `stored_row` for (B,) positions, with one look at each shard's files."""
        starts = self.blocks.starts
        blocks = block_of(self, positions)
        found = list[StoredRow]()
        for block in np.unique(blocks).tolist():
            numbers = positions[blocks == block] - starts[block]
            if (rows := self._rows_of_block(block, numbers.tolist())) is None:
                return None
            found += rows
        return [found[place] for place in blocks.argsort(kind="stable").argsort().tolist()]

    def _rows_of_block(self, block: int, numbers: list[int], cache: EvictingCache | None = None) -> Any:
        if self.bands is not None or not isinstance(self.source, ShardReader):
            return None
        start = self.blocks.starts.item(block)
        rows = []
        for place, (columns, number) in zip(numbers, self.source.flat_rows(block, numbers), strict=True):
            if columns is None:
                return None
            size = columns.heights[number], columns.widths[number]
            rows.append(_new(StoredRow, (self, start + place, columns, number, columns.key(number), size, cache)))
        return rows

    def cache_key(self, position: int) -> int:
        return key_of(self._cache_key, position)

    def first_blocks(self, count: int) -> Source:
        assert isinstance(self.source, ShardReader)
        return Rows(self.source.first_shards(count), self.store, self.bands)

    def with_store(self, store: PixelStore) -> Source:
        return Rows(self.source, store, self.bands)

    @cached_property
    def _cache_key(self) -> int:
        return checksum(f"{self.source.identity} {self.source.metainfo.pixels} {self.bands}".encode())

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance(checksum(self.source.identity.encode()))

    def raw_item(self, position: int, cycle: int) -> Any:
        return self._sample_of(self.source.row(*self.blocks.find(position)))

    def _sample_of(self, row: Row) -> Any:
        """Make the sample of a row. `bands` also holds for a second image."""
        for value in row.values() if self.store else ():
            for file in value if isinstance(value, list) else (value,):
                if isinstance(file, Encoded):
                    file.store = self.store
        sample = self._kind.read_sample(row, self.source.metainfo)
        if (bands := self.bands) is not None:
            roles = dict(self.source.metainfo.rasters)
            sample.lazy_image = sample.lazy_image.with_bands(bands)
            sample._with_rasters(lambda name, raster: raster.with_bands(bands) if roles[name] == "image" else raster)
        sample = with_source_size(sample, row)
        if isinstance(sample, Item):
            scale = History.of(sample).original_size[1] / sample.size[1] if sample.history else 1
            sample.provenance = self._provenance.of_row(row, self.source.metainfo, scale)
        return sample

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        source = self.source.identity
        for position in range(self.length):
            row = self.source.row(*self.blocks.find(position))
            item = self._sample_of(row)
            if (objects := objects_of(item.target)) is not None:
                unclipped = unclipped_objects(row, self.source.metainfo, objects)
                item = item.replace(target=with_objects(item.target, unclipped))
            yield (source, position), item

    def columns(self, block: int, names: Collection[str]) -> Columns:
        indexed = {name for name in INDEX_COLUMNS.intersection(names) if self._is_indexed(name)}
        others = set(names) - indexed
        stored = self._kind.facts(partial(self.source.stored_column, block), others, self.source.metainfo)
        columns = columns_from_items(self, block, others) if stored is None else stored
        for name in indexed:
            values = self.source.column(block, name)
            columns[name] = pc.if_else(pc.less(values, 0), None, values)
        return columns

    def _is_indexed(self, name: str) -> bool:
        return self._kind.classifies == "image" if name == "label" else name == CONTENT or self._kind.gives_items

    def group_lengths(self, block: int) -> np.ndarray:
        return np.ones(self.block_sizes[block], np.int32)

    @cached_property
    def is_remote(self) -> bool:  # type: ignore[override]
        return any(map(self.source.remote_shard, range(len(self.block_sizes))))

    def remote_shard(self, block: int) -> RemoteShard | None:
        return self.source.remote_shard(block)


class StoredRow(NamedTuple):
    """The origin of a draft: the row at `position` of `source`, which is row `number` of `columns`."""

    source: Rows
    position: int
    columns: FlatRows
    number: int
    key: str
    size: Size
    cache: EvictingCache | None

    @property
    def fields(self) -> str:
        return self.columns.fields

    def item(self) -> Item[Any]:
        return self.source.shared_item(self.position, self.cache)

    def image(self) -> Raster:
        file = self.columns.image(self.number, self.key, self.size)
        file.store = self.source.store
        image = FileRaster(file)
        if self.cache is None or not is_worth_sharing(image):
            return image
        return shared_raster("image", image, self.cache, self.source.cache_key(self.position))


@dataclass(eq=False)
class Changed(Stage):
    """A stage that changes each sample, and leaves it at its position."""

    parent: Stage

    def seed_position(self, position: Any) -> Any:
        return self.parent.seed_position(position)


@dataclass(eq=False)
class Mapped(Changed):
    """A transform of each sample, which may make that much `change`."""

    transform: Transform
    change: Change

    def __post_init__(self) -> None:
        self._cache = EvictingCache(most_images=PARTNERS_CACHED) if draws_partners(self.transform) else None

    @cached_property
    def traits(self) -> Traits:
        traits = inherit_traits(self.parents, change=max(self.change, self.parent.traits.change))
        if self._cache is None:
            return traits
        return replace(traits, needs_partners=True, image_caches=(*traits.image_caches, self._cache))

    def item(self, position: int, cycle: int, context: Context) -> Any:
        if self._cache is None or not draws_partners(self.transform, context):
            sample = self.parent.item(position, cycle, context)
        else:
            context = replace(context, _decode_cache=context._decode_cache or self._cache)
            sample = self.parent.item(position, cycle, context)
            context = context._with_partners(Partners(self, position, cycle, context, sample))
        try:
            result = run_transform(self.transform, for_user(sample), context)
        except Exception as error:
            name_sample(error, self.raw_item(position, cycle).key, self.transform)
            raise
        return result if isinstance(result, (Item, ViewSet)) else from_user(result, self.raw_item(position, cycle).key)


class _Rewritten(Changed):
    """A stage that changes the raw samples too."""

    def _rewrite(self, item: Item[Any]) -> Item[Any]:
        raise NotImplementedError

    def item(self, position: int, cycle: int, context: Context) -> Any:
        return self._rewrite(self.parent.item(position, cycle, context))

    def raw_item(self, position: int, cycle: int) -> Any:
        return self._rewrite(self.parent.raw_item(position, cycle))

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        return ((origin, self._rewrite(item)) for origin, item in self.parent.whole_images())


@dataclass(eq=False)
class Relabeled(_Rewritten):
    """Other classes, or other numbers for them."""

    relabeling: Relabeling

    def columns(self, block: int, names: Collection[str]) -> Columns:
        new_labels = self.relabeling.labels
        classifies = task_kind(self.relabeling.new).classifies
        if set(names) <= _IMAGE_COLUMNS or not len(new_labels):
            return self.parent.columns(block, names)
        if classifies == "image":
            columns = self.parent.columns(block, names)
            if "label" in columns:
                columns["label"] = pa.array(new_labels).take(columns["label"].cast(pa.int64()))
            return columns
        columns = self.parent.columns(block, {*names, "labels"})
        has_other_lists = any(pa.types.is_nested(columns[name].type) for name in columns.keys() - OBJECT_FACTS)
        if classifies != "objects" or "labels" not in columns or has_other_lists:
            return columns_from_items(self, block, names)
        offsets, old = list_parts(columns["labels"])
        labels = new_labels[old.cast(pa.int64()).to_numpy()]
        columns["labels"] = pa.ListArray.from_arrays(offsets, labels)
        columns |= keep_objects({name: columns[name] for name in columns.keys() & OBJECT_FACTS}, labels != GONE)
        return {name: values for name, values in columns.items() if name in names}

    def _rewrite(self, item: Item[Any]) -> Item[Any]:
        classes = self.relabeling.old.classes
        if item.metainfo and item.metainfo.classes is not classes and item.metainfo.classes != classes:
            return item  # as it is before a transform that gives it these classes
        provenance = self._new_provenance(item.provenance)
        if isinstance(item, Draft):
            draft = item.with_target_step(TargetStep(self._rewrite, self.relabeling.labels), self.relabeling.new)
            draft.provenance = provenance
            return draft
        target = sample_kind(item).relabel(item.target, self.relabeling)
        return item.replace(target=target, metainfo=self.relabeling.new, provenance=provenance)

    def _new_provenance(self, provenance: Provenance) -> Provenance:
        relabeling = self.relabeling
        if provenance.known_classes is None and self._adds_classes:
            provenance = provenance._replace(known_classes=relabeling.old.classes)
        return provenance.renamed(relabeling.old.classes, relabeling.renamed) if relabeling.renamed else provenance

    @cached_property
    def _adds_classes(self) -> bool:
        return len(set(self.relabeling.labels.tolist()) - {GONE}) < len(self.relabeling.new.classes)


@dataclass(eq=False)
class Retargeted(_Rewritten):
    """New `targets` for some keys, and `metainfo` for all images. Only `blocks_changed` hold those keys."""

    targets: Mapping[str, Any]
    metainfo: Metainfo
    blocks_changed: frozenset[int]

    def columns(self, block: int, names: Collection[str]) -> Columns:
        is_unchanged = block not in self.blocks_changed or set(names) <= _IMAGE_COLUMNS
        return self.parent.columns(block, names) if is_unchanged else columns_from_items(self, block, names)

    def _rewrite(self, item: Item[Any]) -> Item[Any]:
        provenance = item.provenance
        if item.key not in self.targets:
            if provenance.known_classes is None and item.metainfo and item.metainfo.classes != self.metainfo.classes:
                provenance = provenance._replace(known_classes=item.metainfo.classes)
            return item.replace(metainfo=self.metainfo, provenance=provenance)
        kind = task_kind(self.metainfo)
        target = self.targets[item.key]
        extras = sample_extras(item)
        if hasattr(target, "extras"):
            target = target.replace(extras=Extras.of_image(extras) | target.extras)
            extras = {}
        history = item.history and replace(History.of(item), flip_pairs=self.metainfo.flip_pairs)
        details = item.details() | {"metainfo": self.metainfo, "extras": extras, "history": history}
        details["provenance"] = Provenance(provenance.dataset, provenance.source)
        return kind.item_class(item.lazy_image, target, **details)


@dataclass(eq=False)
class Bagged(Changed):
    """A bag of tiles for each image. Its raw samples are the images."""

    rules: "BagRules"

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents, change=Change.ANYTHING)

    @property
    def identity(self) -> list[Any]:
        return ["bags", self.rules.tiling.size, *filter(None, [self.rules.level]), self.parent.identity]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        item = self.parent.item(position, cycle, context)
        try:
            # A function may have made a new item, without the image's key.
            return Bag(self.raw_item(position, cycle).key, self.rules.bag(item, context))
        except Exception as error:
            name_sample(error, item.key, "bags")
            raise
