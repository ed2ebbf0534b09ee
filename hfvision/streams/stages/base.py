"""`Stage`, one node in the tree that a stream is, and the functions that walk such a tree.

A stage's samples have positions from 0, and lie in blocks: stretches of positions that are each read from one shard.
A cycle is one pass through a stage, and chooses its order. It equals the epoch, except beneath a repeat or a mix, which
go through their parents more or less often than once an epoch.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import PixelStore
from hfvision.data.item import Item
from hfvision.shards.schema import CONTENT
from hfvision.streams.pixel_cache import EvictingCache
from hfvision.streams.sources.shard_reader import RemoteShard
from hfvision.targets.detection import list_parts
from hfvision.targets.registry import sample_info
from hfvision.transforms.base import Context
from hfvision.window import Window

Columns = dict[str, pa.Array]
"""Entries of `Stream.info` for all samples of a block."""

INDEX_COLUMNS = frozenset(("height", "width", "label", CONTENT))
"""The columns that every source can give without making items."""

UNLABELLED = -2
"""What `number_column` gives for an image without a label. A class that was left out is GONE, -1."""


EPOCHS = 2**32
"""A run has fewer epochs than this, so a cycle's higher bits can count the passes within one."""


def repeat_of(epoch: int, repeats: int) -> int:
    """Return the number for a further pass in an epoch. It has another order and other draws, but is that epoch."""
    return epoch + repeats * EPOCHS


def training_epoch(epoch: int) -> int:
    """Return the epoch that transforms are told, of one that may be from `repeat_of`."""
    return epoch % EPOCHS


class Partition:
    """Consecutive parts of the given (S,) sizes."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._sizes = sizes
        self.starts = sizes.cumsum() - sizes
        self._searched = self.starts.astype(np.int64).data  # bisect is fastest on a memoryview

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self._sizes,)

    def find(self, position: int) -> tuple[int, int]:
        """Return the part that holds a position, and the position within that part."""
        part = bisect_right(self._searched, position) - 1
        return part, position - self._searched[part]


class SharedDecoding(NamedTuple):
    """The caches in which the images of tiles are decoded once for all workers, and the room that they need.

    Attributes:
        image_bytes: What the image of an average sample takes when it is decoded.
        sample_bytes: The decoded bytes that fall to one sample.
    """

    image_bytes: float
    sample_bytes: float
    caches: tuple[EvictingCache, ...]


class ShardSpan(NamedTuple):
    """When a shard is read: at positions from `start` to before `stop` that leave `phase` when divided by `lanes`."""

    start: int
    stop: int
    phase: int
    lanes: int
    files: RemoteShard

    def shift(self, by: int) -> "ShardSpan":
        return self._replace(start=self.start + by, stop=self.stop + by, phase=(self.phase + by) % self.lanes)

    def widen(self, by: int, stride: int, length: int) -> "ShardSpan":
        """Add the positions up to `by` away, in steps of `stride`, that lie before `length`."""
        lanes = 1 if stride % self.lanes else self.lanes
        return ShardSpan(max(self.start - by, 0), min(self.stop + by, length), self.phase % lanes, lanes, self.files)


class Change(IntEnum):
    """How far transforms may take a sample from the stored one. Each level includes those before it."""

    NOTHING = 0
    COLORS = 1  # in a way that means the same for a tile as for its image
    PIXELS = 2
    COORDINATES = 3  # the size too, but every object stays
    OBJECTS = 4
    ANYTHING = 5


@dataclass(frozen=True)
class Traits:
    """What holds for a stage together with the stages beneath it.

    Attributes:
        only_reorders: The stage gives its parents' samples as they are, so a filter can be pushed down through it.
        passes: How often a cycle of the stage goes through each parent. It is None for a mix with weights.
        has_columns: A position has the same sample in every cycle, so that `columns` can describe it.
        is_interleaved: A mix or a repeat has fixed which samples are neighbours, and a shuffle must keep that.
        needs_partners: Some samples draw other samples to mix with.
        gives_single_objects: Each sample stands for one object.
        shared_decoding: The caches of tiles and of crops of objects, or None if there are no such samples.
        image_caches: The caches for the whole images that several samples need, as partners or as copies.
    """

    only_reorders: bool = False
    passes: int | None = 1
    has_columns: bool = True
    change: Change = Change.NOTHING
    is_shuffled: bool = False
    is_interleaved: bool = False
    needs_partners: bool = False
    gives_single_objects: bool = False
    shared_decoding: SharedDecoding | None = None
    image_caches: tuple[EvictingCache, ...] = ()


def inherit_traits(parents: Sequence["Stage"], **overrides: Any) -> Traits:
    """Combine the traits of a stage's parents. `only_reorders` and `passes` are not inherited."""
    below = [parent.traits for parent in parents]
    decoding = None
    if tiled := [traits.shared_decoding for traits in below if traits.shared_decoding]:
        image_bytes, sample_bytes, caches = zip(*tiled, strict=True)
        decoding = SharedDecoding(max(image_bytes), max(sample_bytes), sum(caches, ()))
    inherited = Traits(
        has_columns=all(traits.has_columns for traits in below),
        change=max((traits.change for traits in below), default=Change.NOTHING),
        is_shuffled=all(traits.is_shuffled for traits in below),
        is_interleaved=any(traits.is_interleaved for traits in below),
        needs_partners=any(traits.needs_partners for traits in below),
        gives_single_objects=all(traits.gives_single_objects for traits in below),
        shared_decoding=decoding,
        image_caches=tuple(cache for traits in below for cache in traits.image_caches),
    )
    return replace(inherited, **overrides)


class Stage:
    """One immutable step of a stream. The defaults suit a dataclass that leaves its one parent's samples in place."""

    parent: "Stage"

    @property
    def parents(self) -> tuple["Stage", ...]:
        return (self.parent,)

    def with_parents(self, parents: Sequence["Stage"]) -> "Stage":
        """Put the same step over other parents."""
        return self if parents[0] is self.parent else replace(self, parent=parents[0])  # type: ignore[type-var]

    @property
    def identity(self) -> list[Any]:
        """Plain values that tell this stage's samples and their order from any other's. Saved states rely on them."""
        return self.parent.identity

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents)

    @cached_property
    def block_sizes(self) -> np.ndarray:
        """The (S,) int64 numbers of samples in the blocks."""
        return self.parent.block_sizes

    @cached_property
    def blocks(self) -> Partition:
        return Partition(self.block_sizes)

    @cached_property
    def length(self) -> int:
        return int(self.block_sizes.sum())

    @cached_property
    def lane_count(self) -> int:
        """Positions that are a multiple of this apart are read from the same few shards."""
        return max((parent.lane_count for parent in self.parents), default=1)

    def locate(self, position: int, cycle: int) -> tuple["Stage", int, int]:
        """Return the parent that has this sample, with the position and the cycle there."""
        return self.parent, position, cycle

    def locate_block(self, block: int) -> tuple["Stage", int]:
        """Return the parent whose block this one is made of, and its number there."""
        return self.parent, block

    def item(self, position: int, cycle: int, context: Context) -> Any:
        """Make the sample, with its transforms."""
        parent, position, cycle = self.locate(position, cycle)
        return parent.item(position, cycle, context)

    def raw_item(self, position: int, cycle: int) -> Any:
        """Return the sample as it is before any transform. Nothing is drawn or decoded."""
        parent, position, cycle = self.locate(position, cycle)
        return parent.raw_item(position, cycle)

    def seed_position(self, position: Any) -> Any:
        """Return the position that seeds a sample's generator, if this stage is the last. It takes arrays too."""
        return position

    def columns(self, block: int, names: Collection[str]) -> Columns:
        """Read entries of `Stream.info`, or CONTENT, for a block's raw samples. Leave out those that none has."""
        parent, block = self.locate_block(block)
        return parent.columns(block, names)

    def group_lengths(self, block: int) -> np.ndarray:
        """Count the consecutive samples of a block that each image gives. A shuffle keeps such a group together."""
        parent, block = self.locate_block(block)
        return parent.group_lengths(block)

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        """Work out when each remote shard is read, without reading anything."""
        return self.parent.spans(cycle)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        """Yield every image that a cycle shows, as it was annotated, after a value that identifies its row."""
        for parent in self.parents:
            yield from parent.whole_images()

    def unshuffled(self) -> "Stage":
        """Return the same samples in their stored order, so that the blocks tell which lie together."""
        return self.with_parents([parent.unshuffled() for parent in self.parents])

    def unshuffled_position(self, position: int, cycle: int) -> int:
        """Return where `unshuffled()` has this sample."""
        parent, position, cycle = self.locate(position, cycle)
        return parent.unshuffled_position(position, cycle)


class Pinned(Stage):
    """A stage that has stored positions of its parent, so that nothing beneath it may be reordered."""

    def with_parents(self, parents: Sequence[Stage]) -> Self:
        """Put the stage over a parent with the same samples at the same positions, or its blocks before an append."""
        stage = copy.copy(self)
        stage.parent = parents[0]
        for cached in ("traits", "blocks", "length"):
            vars(stage).pop(cached, None)
        return stage

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents, is_interleaved=False)

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        for block, (start, size) in enumerate(zip(self.blocks.starts.tolist(), self.block_sizes.tolist(), strict=True)):
            if size and (shard := remote_shard(self, block)):
                yield ShardSpan(start, start + size, 0, 1, shard)

    def unshuffled(self) -> Stage:
        return self

    def unshuffled_position(self, position: int, cycle: int) -> int:
        return position


class Source(Pinned):
    """A leaf of the tree.

    Attributes:
        split: The split that the samples were stored in, if there is one.
        generates_keys: The data has no keys, so each sample is named by its image, and equal images alike.
        details: See `identity_details`.
        takes_appends: The source is a folder of shards, to which a write can add.
        appends: The blocks with which an append began, in rising order.
    """

    parents = ()
    traits = Traits()
    split: str | None = None
    generates_keys = False
    is_remote = False
    details: Sequence[Any] = ()
    takes_appends = False
    appends: Sequence[int] = ()

    def first_blocks(self, count: int) -> "Source":
        """Return the source as it was before the append that began with that block."""
        raise NotImplementedError

    def with_store(self, store: PixelStore) -> "Source":
        """Return the same samples, whose images keep their decoded pixels in `store`."""
        raise NotImplementedError

    def remote_shard(self, block: int) -> RemoteShard | None:
        return None


def sources(stage: Stage) -> list[Source]:
    """List the leaves of the tree, from the first parent to the last."""
    return [stage] if isinstance(stage, Source) else [leaf for parent in stage.parents for leaf in sources(parent)]


def is_remote(stage: Stage) -> bool:
    return any(source.is_remote for source in sources(stage))


def source_block(stage: Stage, block: int) -> tuple[Source, int]:
    """Return the source that a block is read from, and the number of its block there."""
    while not isinstance(stage, Source):
        stage, block = stage.locate_block(block)
    return stage, block


def remote_shard(stage: Stage, block: int) -> RemoteShard | None:
    source, block = source_block(stage, block)
    return source.remote_shard(block)


def is_one_image(first: tuple[Stage, int], second: tuple[Stage, int]) -> bool:
    """Tell whether two samples that have one key, each a stage and a position, show the same stored image."""
    source, row = _source_row(*first)
    other, other_row = _source_row(*second)
    return (source is other or source.identity == other.identity) and (row == other_row or source.generates_keys)


def _source_row(stage: Stage, position: int) -> tuple[Source, int]:
    """Return the source that has a sample of cycle 0, and its position there."""
    cycle = 0
    while not isinstance(stage, Source):
        stage, position, cycle = stage.locate(position, cycle)
    return stage, position


def with_store(stage: Stage, store: PixelStore) -> Stage:
    """Have all sources of a stage keep their decoded pixels in `store`."""
    if isinstance(stage, Source):
        return stage.with_store(store)
    return stage.with_parents([with_store(parent, store) for parent in stage.parents])


def filled_blocks(stage: Stage) -> list[int]:
    """List the blocks that have samples."""
    return np.flatnonzero(stage.block_sizes).tolist()


def block_of(stage: Stage, positions: np.ndarray) -> np.ndarray:
    """Find the block of each of (N,) positions."""
    return stage.blocks.starts.searchsorted(positions, "right") - 1


def raw_items(stage: Stage, block: int) -> Iterator[Any]:
    start = stage.blocks.starts.item(block)
    return (stage.raw_item(start + row, 0) for row in range(stage.block_sizes[block]))


def columns_from_items(stage: Stage, block: int, names: Collection[str]) -> Columns:
    """Make `Stage.columns` the slow way, for what no stored column tells."""
    infos = [{"source_key": item.source_key} | sample_info(item) for item in raw_items(stage, block)]
    known = (name for name in names if any(name in info for info in infos))
    return {name: pa.array([_to_python(info.get(name)) for info in infos]) for name in known}


def _to_python(value: Any) -> Any:
    if isinstance(value, Window):
        return value._asdict()
    return value.tolist() if hasattr(value, "tolist") else value


def require_index(stage: Stage, method: str, most_change: Change = Change.NOTHING) -> None:
    """Refuse a stage whose columns do not describe its samples well enough for that method of `Stream`."""
    if stage.traits.change > most_change:
        raise ValueError(f"{method} works from the index, so it must come before map, bags or any hook.")
    if not stage.traits.has_columns:
        raise ValueError(f"{method} works from the index, so it must come before sample or toy_bags.")


def number_column(stage: Stage, block: int, name: str) -> np.ndarray:
    """Read one of the INDEX_COLUMNS as (N,) int64."""
    if not stage.block_sizes[block]:
        return np.zeros(0, np.int64)
    return stage.columns(block, [name])[name].cast(pa.int64()).fill_null(UNLABELLED).to_numpy()


def object_column(stage: Stage, block: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Read an integer field of all objects in a block. Return the (N + 1,) offsets of its samples, and the values."""
    lists = stage.columns(block, [name])[name] if stage.block_sizes[block] else pa.array([])
    offsets, values = list_parts(lists.cast(pa.list_(pa.int64())))
    return offsets, values.to_numpy()


class Part(NamedTuple):
    """A stage that `push_down` reaches, and the maps that it has passed on the way there, lowest first."""

    stage: Stage
    maps: tuple[Stage, ...] = ()

    def with_maps(self) -> Stage:
        """Put the maps straight over the stage. The result has its positions, and the classes of the whole stream."""
        stage = self.stage
        for step in self.maps:
            stage = step.with_parents([stage])
        return stage


def push_down(
    stage: Stage, rebuild: Callable[[Part], Stage], beneath_maps: bool = False, maps: tuple[Stage, ...] = ()
) -> Stage:
    """Replace the stages beneath all shuffles, repeats and joins, where a position has one sample in every cycle."""
    if beneath_maps and _is_map(stage):
        maps = (stage, *maps)
    elif not stage.traits.only_reorders:
        return rebuild(Part(stage, maps))
    return stage.with_parents([push_down(parent, rebuild, beneath_maps, maps) for parent in stage.parents])


def pushed_to(stage: Stage, beneath_maps: bool = False, maps: tuple[Stage, ...] = ()) -> list[tuple[Part, int]]:
    """List the parts that `push_down` would replace, each with how often a cycle goes through it."""
    if beneath_maps and _is_map(stage):
        maps = (stage, *maps)
    elif not stage.traits.only_reorders:
        return [(Part(stage, maps), 1)]
    if (passes := stage.traits.passes) is None:
        raise ValueError("The weights of a mix fix its shares. Balance or part each stream before they are mixed.")
    return [(part, passes * count) for parent in stage.parents for part, count in pushed_to(parent, beneath_maps, maps)]


def _is_map(stage: Stage) -> bool:
    """Tell whether the stage is a map, or a change of classes that follows one."""
    return bool(stage.traits.change) and not stage.traits.only_reorders and not isinstance(stage, Pinned)


# What is kept only so that saved Loader states load

SUBSET_IDENTITY = "pick"


def identity_details(stage: Stage) -> list[Any]:
    """List what identifies a stream besides `Stage.identity`. States hash it apart, since the first ones lack it."""
    return [detail for source in sources(stage) for detail in source.details]
