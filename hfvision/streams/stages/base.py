"""`Stage`: one node in the tree that a stream is.

A stage's samples have positions from 0, and lie in blocks: stretches of positions that are each read from one shard.
A cycle is one go through a stage, and chooses its order. It equals the epoch, but beneath a repeat or a mix, which go
through their parents more or less often than once an epoch.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import PixelStore
from hfvision.data.item import Item
from hfvision.streams.decode_cache import DecodeCache
from hfvision.streams.sources.shard_reader import RemoteShard
from hfvision.targets.base import Facts
from hfvision.targets.registry import sample_info
from hfvision.transforms.base import Context, Transform
from hfvision.window import Window

UNLABELLED = -2
"""What a table has for an image without a label. A class that was left out is GONE, -1."""

StoredColumns = dict[str, np.ndarray]


class Partition:
    """Finds a position among consecutive parts of the given (S,) sizes."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._sizes = sizes
        self.starts = sizes.cumsum() - sizes
        self._searched = self.starts.astype(np.int64).data  # bisect is fastest on a memoryview

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self._sizes,)

    def find(self, position: int) -> tuple[int, int]:
        """The part, and the position within it."""
        part = bisect_right(self._searched, position) - 1
        return part, position - self._searched[part]


class SharedDecoding(NamedTuple):
    """Of tiles, whose images are decoded once for all workers.

    Attributes:
        image_bytes: What the image of an average sample takes when it is decoded.
        sample_bytes: The decoded bytes that fall to one sample.
        caches: Where the decoded images are.
    """

    image_bytes: float
    sample_bytes: float
    caches: tuple[DecodeCache, ...]


class ShardSpan(NamedTuple):
    """The shard is read at positions from `start` to before `stop` that leave `phase` when divided by `lanes`."""

    start: int
    stop: int
    phase: int
    lanes: int
    files: RemoteShard

    def moved(self, by: int) -> "ShardSpan":
        return self._replace(start=self.start + by, stop=self.stop + by, phase=(self.phase + by) % self.lanes)

    def widened(self, by: int, stride: int, length: int) -> "ShardSpan":
        """For samples that are also read at positions up to `by` away, in steps of `stride`, before `length`."""
        lanes = 1 if stride % self.lanes else self.lanes
        return ShardSpan(max(self.start - by, 0), min(self.stop + by, length), self.phase % lanes, lanes, self.files)


class PlainRoute(NamedTuple):
    """The way of a labelled image from a source to the end of a stream.

    Attributes:
        rows, take, store: The source's stage, what gives rows of a block from its index, and its cache if it has one.
        reordering: The stages that move samples, last first.
        transforms: They plan from an image's size alone.
        labels: (classes,) int64: the label at the end for each stored one.
    """

    rows: "Stage"
    take: Callable[[int, np.ndarray], pa.Table | None]
    store: PixelStore | None
    labels: np.ndarray
    reordering: tuple["Stage", ...] = ()
    transforms: tuple[Transform, ...] = ()


class Stage:
    """The defaults suit a stage that has one parent, and leaves its samples where they are. A stage is never changed.

    Attributes:
        only_reorders: It gives its parents' samples as they are, so a filter or tiles can be pushed down through it.
        stops_reordering: It has stored positions of its parent, so no stage beneath it may be replaced.
    """

    parent: "Stage"
    only_reorders: ClassVar[bool] = False
    stops_reordering: ClassVar[bool] = False

    @property
    def parents(self) -> tuple["Stage", ...]:
        return (self.parent,)

    def with_parents(self, parents: Sequence["Stage"]) -> "Stage":
        """The same stage over other parents. One that does not stop reordering is a dataclass."""
        return self if parents[0] is self.parent else replace(self, parent=parents[0])  # type: ignore[type-var]

    @property
    def identity(self) -> list[Any]:
        """Plain values that tell this stage's samples and their order from any other's. Saved states rely on them."""
        return self.parent.identity

    @property
    def details(self) -> list[Any]:
        """As `identity`, for what the first release left out of that. States that have them must agree in them."""
        return [detail for parent in self.parents for detail in parent.details]

    # Samples

    @cached_property
    def length(self) -> int:
        return int(self.block_sizes.sum())

    def locate(self, position: int, cycle: int) -> tuple["Stage", int, int]:
        """The parent that has this sample, with the position and the cycle there."""
        return self.parent, position, cycle

    def locate_all(self, positions: np.ndarray, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`locate` for (B,) int64 arrays, in a stage with one parent."""
        _, places, own_cycles = zip(*map(self.locate, positions.tolist(), cycles.tolist()), strict=True)
        return np.array(places), np.array(own_cycles)

    def item(self, position: int, cycle: int, context: Context) -> Any:
        parent, position, cycle = self.locate(position, cycle)
        return parent.item(position, cycle, context)

    def raw_item(self, position: int, cycle: int) -> Any:
        """The sample as it is before any transform. Nothing is drawn or decoded."""
        parent, position, cycle = self.locate(position, cycle)
        return parent.raw_item(position, cycle)

    def seed_position(self, position: Any) -> Any:
        """The position that seeds a sample's generator, if this stage is the last. It takes arrays too."""
        return position

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        """Every image that a cycle shows, untiled and untransformed, with what tells its row from all others."""
        for parent in self.parents:
            yield from parent.whole_images()

    # Blocks

    @cached_property
    def block_sizes(self) -> np.ndarray:
        """(S,) int64."""
        return self.parent.block_sizes

    @cached_property
    def blocks(self) -> Partition:
        return Partition(self.block_sizes)

    def locate_block(self, block: int) -> tuple["Stage", int]:
        """The parent whose block this one is made of, and its number there."""
        return self.parent, block

    def raw_items(self, block: int) -> Iterator[Any]:
        start = self.blocks.starts.item(block)
        return (self.raw_item(start + row, 0) for row in range(self.block_sizes[block]))

    @property
    def has_table(self) -> bool:
        """Whether `table` describes the sample at each position, in every cycle."""
        return all(parent.has_table for parent in self.parents)

    @property
    def is_transformed(self) -> bool:
        """Whether its samples may differ from the raw ones."""
        return any(parent.is_transformed for parent in self.parents)

    def table(self, block: int, columns: Sequence[str]) -> StoredColumns:
        """The `height`, `width`, `label` or CONTENT of the stored image of each sample of a block."""
        parent, block = self.locate_block(block)
        return parent.table(block, columns)

    def facts(self, block: int, names: Collection[str]) -> Facts:
        """Those of these entries of `Stream.info` that the samples of a block have. It needs `has_table`."""
        parent, block = self.locate_block(block)
        return parent.facts(block, names)

    def facts_of_items(self, block: int, names: Collection[str]) -> Facts:
        """The slow way to `facts`, for what no stored column tells."""
        infos = [{"source_key": item.source_key} | sample_info(item) for item in self.raw_items(block)]
        known = (name for name in names if any(name in info for info in infos))
        return {name: pa.array([_plain(info.get(name)) for info in infos]) for name in known}

    def group_lengths(self, block: int) -> np.ndarray:
        """How many consecutive samples of a block each image gives. A shuffle keeps such a group of tiles together."""
        parent, block = self.locate_block(block)
        return parent.group_lengths(block)

    @cached_property
    def shared_decoding(self) -> SharedDecoding | None:
        """None unless some of its samples are tiles."""
        tiled = [decoding for parent in self.parents if (decoding := parent.shared_decoding)]
        if not tiled:
            return None
        image_bytes, sample_bytes, caches = zip(*tiled, strict=True)
        return SharedDecoding(max(image_bytes), max(sample_bytes), sum(caches, ()))

    @property
    def gives_single_objects(self) -> bool:
        """Whether each sample stands for one object, whose class is the `label` of its table."""
        return bool(self.parents) and all(parent.gives_single_objects for parent in self.parents)

    @cached_property
    def mixes(self) -> bool:
        """Whether some of its samples draw partners."""
        return any(parent.mixes for parent in self.parents)

    @cached_property
    def image_caches(self) -> tuple[DecodeCache, ...]:
        """Where whole images are kept that several samples need, as partners or as copies."""
        return tuple(cache for parent in self.parents for cache in parent.image_caches)

    def with_store(self, store: PixelStore) -> "Stage":
        """The same samples, whose images keep their decoded pixels there."""
        stage = copy.copy(self)
        stage.parent = self.parent.with_store(store)
        return stage

    def plain_route(self) -> "PlainRoute | None":
        """None unless a whole batch can be made from the columns of an index. See `loader/small_images.py`."""
        is_plain = len(self.parents) == 1 and type(self).item is Stage.item
        route = self.parents[0].plain_route() if is_plain else None
        return route and route._replace(reordering=(self, *route.reordering))

    # Remote shards

    @cached_property
    def lane_count(self) -> int:
        """Positions that are a multiple of this apart are read from the same few shards."""
        return max((parent.lane_count for parent in self.parents), default=1)

    @property
    def is_remote(self) -> bool:
        return any(parent.is_remote for parent in self.parents)

    def remote_shard(self, block: int) -> RemoteShard | None:
        parent, block = self.locate_block(block)
        return parent.remote_shard(block)

    def spans(self, cycle: int) -> Iterator[ShardSpan]:
        """When each remote shard is read, worked out without reading anything."""
        if not self.stops_reordering:
            yield from self.parent.spans(cycle)
            return
        for block, (start, size) in enumerate(zip(self.blocks.starts.tolist(), self.block_sizes.tolist(), strict=True)):
            if size and (shard := self.remote_shard(block)):
                yield ShardSpan(start, start + size, 0, 1, shard)

    # Reordering

    def push_down(self, change: Callable[["Stage"], "Stage"]) -> "Stage":
        """Apply `change` beneath every shuffle, repeat and join, where a position has one sample in all cycles."""
        if not self.only_reorders:
            return change(self)
        return self.with_parents([parent.push_down(change) for parent in self.parents])

    def pushed_to(self) -> Iterator[tuple["Stage", int]]:
        """The stages that `push_down` would change, each with how often a cycle goes through it."""
        if not self.only_reorders:
            yield self, 1
            return
        for parent in self.parents:
            yield from parent.pushed_to()

    def sources(self) -> Iterator["Stage"]:
        """The stages at the leaves of the tree."""
        if not self.parents:
            yield self
        for parent in self.parents:
            yield from parent.sources()

    def split_names(self) -> set[str | None]:
        """The splits that the samples were stored in. None stands for a source without one."""
        return {name for parent in self.parents for name in parent.split_names()} or {None}

    @property
    def has_generated_keys(self) -> bool:
        """Whether the source has no keys, so that each sample is named by its image, and equal images alike."""
        return bool(self.parents) and all(parent.has_generated_keys for parent in self.parents)

    @property
    def is_shuffled(self) -> bool:
        return bool(self.parents) and all(parent.is_shuffled for parent in self.parents)

    def unshuffled(self) -> "Stage":
        """The same samples as they are stored, so that the blocks tell which lie together."""
        return self if self.stops_reordering else self.with_parents([parent.unshuffled() for parent in self.parents])

    @cached_property
    def unshuffled_length(self) -> int:
        return self.unshuffled().length

    def unshuffled_position(self, position: int, cycle: int) -> int:
        """Where `unshuffled()` has this sample."""
        if self.stops_reordering:
            return position
        parent, position, cycle = self.locate(position, cycle)
        return parent.unshuffled_position(position, cycle)

    @property
    def contains_mix(self) -> bool:
        return not self.stops_reordering and any(parent.contains_mix for parent in self.parents)

    def with_shuffled_parents(self, shuffle: Callable[["Stage", int], "Stage"], seed: int) -> "Stage":
        """How a stage that contains a mix is shuffled, since the mix must keep its proportions."""
        return self.with_parents([shuffle(self.parent, seed)])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value._asdict() if isinstance(value, Window) else value
