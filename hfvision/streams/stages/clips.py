"""The stage that makes clips of a video's frames."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfvision.data.item import ClipWithTargets, Item
from hfvision.data.metainfo import Metainfo
from hfvision.errors import DataError, warn
from hfvision.shards.schema import CONTENT
from hfvision.streams.pixel_cache import EvictingCache
from hfvision.streams.shared_rasters import is_worth_sharing, with_shared_rasters
from hfvision.streams.stages.base import (
    Columns,
    Pinned,
    Stage,
    Traits,
    block_of,
    columns_from_items,
    filled_blocks,
    inherit_traits,
    source_block,
    sources,
)
from hfvision.transforms.base import Context
from hfvision.utils import key_of

_OF_FIRST_FRAME = frozenset(("height", "width", "video", "frame", "source_key", CONTENT))
_MOST_CLIPS_TOGETHER = 16


class ClipRules(NamedTuple):
    """The arguments of `Stream.clips`."""

    length: int
    stride: int
    every: int

    @property
    def span(self) -> int:
        return (self.length - 1) * self.every + 1


class Clipped(Pinned):
    """Clips of the frames of `parent`, which may come in any order. A clip is in the block of its first frame."""

    def __init__(self, parent: Stage, rules: ClipRules, metainfo: Metainfo) -> None:
        self.parent = parent
        self._rules = rules
        self._metainfo = metainfo
        self._order, self._numbers, runs = _sorted_frames(parent)
        starts = [np.arange(first, stop - rules.span + 1, rules.stride) for first, stop in runs]
        if too_short := [first for first, stop in runs if stop - first < rules.span]:
            key = parent.raw_item(self._order.item(too_short[0]), 0).key
            warn(f"{len(too_short)} video(s) or stretches of frames, such as from {key!r}, are too short for a clip.")
        shares_frames = rules.stride < rules.span
        self._cache = EvictingCache() if shares_frames else None
        # A shuffle keeps a group of clips together, so that the frames which they share are still in the cache.
        together = min(2 * rules.span // rules.stride, _MOST_CLIPS_TOGETHER) if shares_frames else 1
        group_starts = [of_run[::together].repeat(together)[: len(of_run)] for of_run in starts]
        firsts = np.concatenate([np.zeros(0, np.int64), *starts])
        blocks = block_of(parent, self._order[firsts])
        by_block = blocks.argsort(kind="stable")
        self._firsts = firsts[by_block]  # where each clip begins among the sorted frames
        self._groups = np.concatenate([np.zeros(0, np.int64), *group_starts])[by_block]
        self.block_sizes = np.bincount(blocks, minlength=len(parent.block_sizes))

    @property
    def identity(self) -> list[Any]:
        return ["clips", *self._rules, self.parent.identity]

    @cached_property
    def traits(self) -> Traits:
        caches = (*self.parent.traits.image_caches, *filter(None, [self._cache]))
        return inherit_traits(self.parents, is_interleaved=False, image_caches=caches)

    def with_parents(self, parents: Sequence[Stage]) -> "Clipped":
        if len(parents[0].block_sizes) == len(self.block_sizes):
            return super().with_parents(parents)
        return Clipped(parents[0], self._rules, self._metainfo)  # an append may have made videos longer

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._order.item(self._firsts[position]), cycle

    def item(self, position: int, cycle: int, context: Context) -> Item[Any]:
        return self.raw_item(position, cycle)

    def raw_item(self, position: int, cycle: int) -> Item[Any]:
        first = self._firsts.item(position)
        chosen = slice(first, first + self._rules.span, self._rules.every)
        frames = [self._frame(frame_position, cycle) for frame_position in self._order[chosen].tolist()]
        numbers = self._numbers[chosen].tolist()
        extras = {"video": frames[0].extras["video"], "frame": numbers[0], "frame_numbers": numbers}
        details = {
            "key": f"{frames[0].key}+{len(frames)}",
            "image_id": None,
            "metainfo": self._metainfo,
            "extras": extras,
        }
        images = [frame.lazy_image for frame in frames]
        targets = [frame.target for frame in frames]
        return ClipWithTargets(images, targets, **frames[0].details() | details)

    def _frame(self, position: int, cycle: int) -> Item[Any]:
        frame = self.parent.raw_item(position, cycle)
        if self._cache is None or not is_worth_sharing(frame.lazy_image):
            return frame
        return with_shared_rasters(frame, self._cache, key_of(position))

    def columns(self, block: int, names: Collection[str]) -> Columns:
        if not _OF_FIRST_FRAME.issuperset(names):
            return columns_from_items(self, block, names)
        rows = self._order[self._firsts[self._of_block(block)]] - self.parent.blocks.starts[block]
        return {name: values.take(rows) for name, values in self.parent.columns(block, names).items()}

    def group_lengths(self, block: int) -> np.ndarray:
        return np.unique(self._groups[self._of_block(block)], return_counts=True)[1].astype(np.int32)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        raise ValueError("Clips repeat some frames and leave others out. Score the stream before clips.")

    def _of_block(self, block: int) -> slice:
        start = self.blocks.starts.item(block)
        return slice(start, start + self.block_sizes.item(block))


def _sorted_frames(stage: Stage) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int]]]:
    """Sort the frames by video and number. Return their (N,) positions and numbers, and each run's start and stop.

    A run ends with its video, or before a gap that is larger than the smallest in that video.
    """
    blocks = filled_blocks(stage)
    if not blocks:
        return np.zeros(0, np.int64), np.zeros(0, np.int64), []
    tables = [stage.columns(block, ["video", "frame"]) for block in blocks]
    if any(len(table) < 2 or table["video"].null_count or table["frame"].null_count for table in tables):
        raise ValueError("clips needs frames with the extras `video` and `frame`, as the formats of video give them.")
    names = pa.concat_arrays([table["video"].cast(pa.string()) for table in tables]).dictionary_encode()
    numbers = np.concatenate([table["frame"].cast(pa.int64()).to_numpy() for table in tables])
    # Videos of one name in two sources are two videos.
    source_numbers = _source_numbers(stage, blocks).repeat(stage.block_sizes[blocks])
    videos = source_numbers * len(names.dictionary) + names.indices.to_numpy()
    order = np.lexsort((numbers, videos))
    videos = videos[order]
    numbers = numbers[order]
    is_within = np.diff(videos) == 0
    gaps = np.diff(numbers)
    if len(repeated := np.flatnonzero(is_within & (gaps == 0))):
        name = names[order.item(repeated[0])].as_py()
        frame = numbers[repeated[0]]
        raise DataError(f"The video {name!r} has frame {frame} twice. Give each video a name of its own.")
    steps = np.full(videos.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(steps, videos[1:][is_within], gaps[is_within])
    edges = [0, *(np.flatnonzero(~is_within | (gaps != steps[videos[1:]])) + 1).tolist(), len(order)]
    return order, numbers, list(pairwise(edges))


def _source_numbers(stage: Stage, blocks: list[int]) -> np.ndarray:
    """Number the source of each block. Sources with the same rows get one number."""
    leaves = sources(stage)
    if len(leaves) == 1:
        return np.zeros(len(blocks), np.int64)
    identities = [leaf.identity for leaf in leaves]
    numbers = dict(zip(leaves, map(identities.index, identities), strict=True))
    return np.array([numbers[source_block(stage, block)[0]] for block in blocks])
