"""`Stream.hold_out`: parts a stream's images in two, by hashes of their keys or of their groups."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.errors import choices
from hfvision.shards.schema import CONTENT
from hfvision.streams.class_balance import BlockClasses, block_classes
from hfvision.streams.filter import InfoFunction, ask_each_sample
from hfvision.streams.stages.base import (
    Change,
    Part,
    Stage,
    filled_blocks,
    number_column,
    push_down,
    pushed_to,
    raw_items,
    require_index,
    source_block,
    sources,
)
from hfvision.streams.stages.map import Rows
from hfvision.streams.stages.select import Subset
from hfvision.targets.base import sample_extras
from hfvision.targets.registry import sample_info, task_kind
from hfvision.utils import key_of, scramble

Group = str | InfoFunction | None

# What tells Roboflow's augmented copies of a picture apart, and the tiles of which bags were stored.
_COPY_MARKS = re.compile(r"\.rf\.[0-9a-f]{32}|@\d+,\d+,\d+x\d+$")
_MAY_HAVE_MARKS = r"\.rf\.|@"
_FRAME_FIELDS = frozenset(("video", "frame"))


def hold_out_stage(
    stage: Stage, metainfo: Metainfo, size: float | int, seed: int, stratify: bool, group: Group, allow_leaks: bool
) -> tuple[Stage, Stage]:
    """Return the rest, and what is held out. A float `size` is its share of the images, and an int their count."""
    if stratify and stage.traits.change is Change.ANYTHING:
        raise ValueError("stratify reads the stored classes, which a map may have changed. Call hold_out before map.")
    if stratify and not (metainfo.classes and task_kind(metainfo).classifies):
        raise ValueError("stratify needs a stream of images or tiles with named classes.")
    samples = _Samples(stage, seed, group, metainfo if stratify else None, by_video=not allow_leaks)
    total = len(_sorted_distinct(samples.images))
    count = size if isinstance(size, int) else round(size * total)
    if not 0 < count < total:
        raise ValueError(f"hold_out({size}) of {total} images leaves one of the two parts empty.")
    groups = _group_hashes(samples, allow_leaks)
    if groups.min() == groups.max():
        raise ValueError(
            "All images are in one group or video, or are copies of one another, so none can be held out. Give a group "
            "that tells them apart, or more images."
        )
    if isinstance(size, float) and not allow_leaks and (samples.writes.any() or samples.parts.any()):
        is_held = _choose_as_added(samples, groups, size)
        if not is_held.any():
            is_held = groups == groups.min()
        elif is_held.all():
            is_held = groups < groups.max()
    elif samples.writes.any() and not allow_leaks:
        is_held = _choose_at_once(samples, groups, count, _later_blocks(samples, groups, count))
    elif groups is samples.images and not stratify:
        is_held = groups < _sorted_distinct(groups)[count]
    else:
        is_held = _choose_at_once(samples, groups, count, np.zeros_like(samples.writes))
    return samples.subset(~is_held), samples.subset(is_held)


class _Samples:
    """The samples beneath all shuffles, repeats and maps, block after block.

    Attributes:
        images: (N,) uint64, a hash that is the same for all tiles and augmented copies of an image.
        groups: (N,) uint64, the hash of the group that the caller gives each sample. By default it is `images`. A frame
            has that of its video instead, and also if the choice is by content.
        is_frame: (N,) bool, whether a sample's group is a video.
        sizes: (B,) the number of samples in each block.
        parts: (B,) the number of the joined stream that each block is from.
        writes: (B,) the number of appends that had been made to its split when each block was written.
        ages: (B,) a number that rises with `writes`, and among equal ones with `parts`.
    """

    def __init__(self, stage: Stage, seed: int, group: Group, classes_of: Metainfo | None, by_video: bool) -> None:
        self._stage = stage
        self._seed = seed
        mapped = {part: part.with_maps() for part, _ in pushed_to(stage, beneath_maps=True)}
        for indexed in mapped.values():
            require_index(indexed, "hold_out", Change.ANYTHING)
        self._blocks = [(part, block) for part in mapped for block in filled_blocks(part.stage)]
        stored = [source_block(part.stage, block) for part, block in self._blocks]
        self._sources = [source for source, _ in stored]
        self.sizes = np.array([part.stage.block_sizes[block] for part, block in self._blocks], np.int64)
        part_numbers = {part: number for number, part in enumerate(mapped)}
        self.parts = np.array([part_numbers[part] for part, _ in self._blocks], np.int64)
        self.writes = np.array([bisect_right(source.appends, block) for source, block in stored], np.int64)
        self.ages = self.writes * len(mapped) + self.parts
        self.class_count = len(classes_of.classes) if classes_of else 0

        is_named = group not in (None, "content")
        with_frames = {part for part in mapped if by_video and not is_named and _has_frames(part.stage)}
        images = [np.zeros(0, np.uint64)]
        contents = [np.zeros(0, np.int64)]
        named = [np.zeros(0, np.uint64)]
        videos: list[Any] = []
        self._classes: list[BlockClasses] = []
        for part, block in self._blocks:
            indexed = mapped[part]
            images.append(self._hashes(_without_copy_marks(indexed.columns(block, ["source_key"])["source_key"])))
            contents.append(number_column(indexed, block, CONTENT))
            if classes_of:
                self._classes.append(block_classes(indexed, block, task_kind(classes_of), self.class_count))
            if is_named:
                named.append(self._hashes(_group_names(indexed, block, group)))
            if with_frames:
                columns = indexed.columns(block, ["video"]) if part in with_frames else {}
                videos += columns["video"].to_pylist() if columns else [None] * len(images[-1])
        self.images = np.concatenate(images)
        self._contents = np.concatenate(contents)  # a checksum of each sample's file, or below 0
        self.groups = np.concatenate(named) if is_named else self.images
        if group == "content":
            self.groups = np.where(self._contents < 0, self.images, self._apply_seed(self._contents.view(np.uint64)))
        self.is_frame = np.full(len(self.images), group == "video")
        if videos:
            self._group_by_video(videos)

    def _group_by_video(self, videos: list[Any]) -> None:
        """Put each frame into the group of its video. `videos` has each sample's, or None for a still image.

        Videos of one name stay together even if they are from two datasets, which may each have a part of one video.
        """
        self.is_frame = np.array([video is not None for video in videos])
        self.groups = np.where(self.is_frame, self._hashes(list(map(_group_name, videos))), self.groups)

    def _hashes(self, names: Any) -> np.ndarray:
        return self._apply_seed(np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names)))

    def _apply_seed(self, digests: np.ndarray) -> np.ndarray:
        return scramble(digests ^ np.uint64(key_of(self._seed)))

    def copies(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the samples whose picture may have a copy. Return their (K,) positions, and a hash of each picture."""
        is_counted = self._contents >= 0
        is_counted[1:] &= (np.diff(self._contents) != 0) | (np.diff(self.images) != 0)  # not the next tile of an image
        repeated = _repeated(self._contents[is_counted])
        if not len(repeated):
            return np.zeros(0, np.int64), np.zeros(0, np.uint64)
        # A picture that was stored as tiles is all of them together: one blank tile does not make two slides copies.
        keys = (part.stage.columns(block, ["source_key"])["source_key"] for part, block in self._blocks)
        names = np.concatenate([self._hashes(part.cast(pa.binary()).to_numpy(zero_copy_only=False)) for part in keys])
        # A selection from joined streams is one part, in which two sources may use one key.
        numbers = {source: number for number, source in enumerate(dict.fromkeys(self._sources))}
        streams = self.parts * len(numbers) + [numbers[source] for source in self._sources]
        names ^= streams.repeat(self.sizes).astype(np.uint64)
        rows = np.flatnonzero(np.isin(names, names[np.isin(self._contents, repeated)]) & (self._contents >= 0))
        pictures, picture_of = np.unique(names[rows], return_inverse=True)
        files = scramble(self._contents[rows].view(np.uint64))
        _, distinct = np.unique(files ^ names[rows], return_index=True)
        sums = np.zeros(len(pictures), np.uint64)
        np.add.at(sums, picture_of[distinct], files[distinct])
        return rows, sums[picture_of]

    def groups_by_write(self, groups: np.ndarray, writes: np.ndarray) -> Iterator[tuple[int, "_Groups"]]:
        """Go through the blocks by their (B,) `writes`. Yield each write, and those of the (N,) `groups` that it has.

        Which class is a group's rarest goes by the counts up to that write. No class has the number after the last.
        """
        starts = self.sizes.cumsum() - self.sizes
        counts = np.zeros(self.class_count, np.int64)
        for write in _sorted_distinct(writes):
            blocks = np.flatnonzero(writes == write).tolist()
            rows = np.concatenate([starts[block] + np.arange(self.sizes[block]) for block in blocks])
            found = [self._classes[block] for block in blocks] if self.class_count else []
            for classes in found:
                counts += np.bincount(classes.labels, minlength=self.class_count)
            by_rank = (-counts).argsort(kind="stable")
            ranks = by_rank.argsort()
            rarest = np.concatenate([classes.last_by(ranks) for classes in found] or [np.full(len(rows), -1)])
            hashes, group_of = np.unique(groups[rows], return_inverse=True)
            highest = np.zeros(len(hashes), np.int64)  # a rarer class ranks higher, and no class ranks 0
            np.maximum.at(highest, group_of, np.append(ranks + 1, 0)[rarest])
            _, one_per_image = np.unique(self.images[rows], return_index=True)
            weights = np.bincount(group_of[one_per_image])
            yield write, _Groups(hashes, weights, np.append(self.class_count, by_rank)[highest])

    def subset(self, is_kept: np.ndarray) -> Stage:
        """Make the stage that has only the samples of an (N,) bool mask."""
        by_block = dict(zip(self._blocks, np.split(is_kept, self.sizes.cumsum()[:-1]), strict=True))

        def keep_rows(part: Part) -> Stage:
            return Subset(part.stage, lambda block: by_block.get((part, block), is_kept[:0]))

        return push_down(self._stage, keep_rows, beneath_maps=True)


def _has_frames(stage: Stage) -> bool:
    """Tell whether the first sample is a frame or, since stills may come first, whether any write stored frames."""
    for leaf in sources(stage):
        if not isinstance(leaf, Rows) or not leaf.length:
            continue
        for block in (0, *leaf.appends):
            if all(leaf.source.stored_column(block, name) is not None for name in _FRAME_FIELDS):
                return True
    first = stage.raw_item(0, 0) if stage.length else None
    return isinstance(first, Item) and _FRAME_FIELDS.issubset(sample_extras(first))


def _without_copy_marks(keys: pa.Array) -> np.ndarray:
    """Return the keys as (N,) bytes, without what tells copies and tiles of one picture apart."""
    keys = keys.cast(pa.binary())
    plain = keys.to_numpy(zero_copy_only=False)
    text = b"".join(bytes(buffer) for buffer in keys.buffers()[2:] if buffer)
    if b"@" not in text and b".rf." not in text:
        return plain
    for row in pc.indices_nonzero(pc.match_substring_regex(keys, _MAY_HAVE_MARKS)).to_pylist():
        plain[row] = _COPY_MARKS.sub("", plain[row].decode()).encode()
    return plain


def _group_names(stage: Stage, block: int, group: Any) -> list[bytes]:
    if callable(group):
        return ask_each_sample(lambda info: _group_name(group(info)), stage, block, "hold_out")
    if (values := stage.columns(block, [group]).get(group)) is None:
        known = ["content", *sample_info(next(raw_items(stage, block)))]
        raise ValueError(f"The samples have no field {group!r} to group them by. {choices(group, known)}")
    return list(map(_group_name, values.to_pylist()))


def _group_name(value: Any) -> bytes:
    """Spell a value in the same way in every process, although the order of a set differs."""
    if isinstance(value, set | frozenset):
        return b"\0".join(sorted(map(_group_name, value)))
    if isinstance(value, tuple | list):
        return b"\0".join(map(_group_name, value))
    return str(value.tolist() if hasattr(value, "tolist") else value).encode()


def _group_hashes(samples: _Samples, allow_leaks: bool) -> np.ndarray:
    """Give all samples that an image, a group or a copy links the same hash, as (N,) uint64."""
    given = samples.groups
    copied, pictures = (np.zeros(0, np.int64), given[:0]) if allow_leaks else samples.copies()
    if samples.is_frame[copied].any():
        is_link = _links_videos(given[copied], pictures, is_still=~samples.is_frame[copied])
        copied = copied[is_link]
        pictures = pictures[is_link]
    if given is samples.images and not len(copied):
        return given
    _, image_of = np.unique(samples.images, return_inverse=True)
    joined = _joined_groups(np.append(image_of, image_of[copied]), np.append(given, pictures))[image_of]
    if allow_leaks:
        return joined
    # The oldest member decides, so that a later copy follows it. The lowest hash would be held out too often.
    ages = samples.ages.repeat(samples.sizes)
    rows = np.flatnonzero(np.isin(joined, joined[joined != given]))
    rows = rows[np.lexsort((scramble(given[rows]), ages[rows]))]
    _, first, group_of = np.unique(joined[rows], return_index=True, return_inverse=True)
    joined[rows] = given[rows[first]][group_of]
    return joined


def _links_videos(videos: np.ndarray, pictures: np.ndarray, is_still: np.ndarray) -> np.ndarray:
    """Tell which (K,) copies link their videos. One frame in common, such as a black one, does not."""
    pair_videos, pair_pictures = np.unique(np.stack([videos, pictures]), axis=1)
    sharing = pair_videos[np.isin(pair_pictures, _repeated(pair_pictures))]
    return np.isin(videos, _repeated(sharing)) | np.isin(pictures, pictures[is_still])


def _repeated(values: np.ndarray) -> np.ndarray:
    """Return the values that occur more than once."""
    rising = np.sort(values)
    return _sorted_distinct(rising[1:][rising[1:] == rising[:-1]])


class _Groups(NamedTuple):
    """The groups of some samples, by rising hash, each with its number of images and its rarest class."""

    hashes: np.ndarray
    weights: np.ndarray
    classes: np.ndarray

    def middles(self) -> np.ndarray:
        """Count the images of each group's class that come before the middle of the group."""
        order = self.classes.astype(np.min_scalar_type(self.classes.max(initial=0))).argsort(kind="stable")
        totals = np.bincount(self.classes, self.weights)
        middles = np.empty(len(order))
        middles[order] = self.weights[order].cumsum() - self.weights[order] / 2
        return middles - (totals.cumsum() - totals)[self.classes]


def _later_blocks(samples: _Samples, groups: np.ndarray, count: int) -> np.ndarray:
    """Mark, as (B,) bool, the blocks that were appended when there were already enough images to hold out `count`."""
    writes = samples.writes.repeat(samples.sizes)
    for write in _sorted_distinct(samples.writes):
        is_there = writes <= write
        if len(_sorted_distinct(samples.images[is_there])) > count and np.ptp(groups[is_there]):
            break
    return samples.writes > write


def _choose_at_once(samples: _Samples, groups: np.ndarray, count: int, is_later: np.ndarray) -> np.ndarray:
    """Choose whole groups of about `count` images in all, from each class in proportion, as an (N,) bool mask.

    The (B,) blocks that `is_later` marks have no say. Their samples are held out only with an earlier group.
    """
    _, found = next(samples.groups_by_write(groups, is_later))
    turns = found.middles() / np.bincount(found.classes, found.weights)[found.classes]
    return np.isin(groups, found.hashes[_first_groups(turns, found.weights, count)])


def _choose_as_added(samples: _Samples, groups: np.ndarray, share: float) -> np.ndarray:
    """Choose a share of each class, as an (N,) bool mask, so that what is appended or joined moves no earlier image.

    The new groups of each write fill the shares up. An append looks only at its own stream, as others may grow too.
    """
    hashes = _sorted_distinct(groups)
    is_held = np.zeros(len(hashes), bool)
    is_placed = np.zeros(len(hashes), bool)
    streams = samples.parts.max() + 1
    # For each stream and class, the images so far and those that are held out.
    counts = np.zeros((streams, 2, samples.class_count + 1))
    for age, found in samples.groups_by_write(groups, samples.ages):
        write, part = divmod(age, streams)
        totals, held = counts[part]
        numbers = hashes.searchsorted(found.hashes)
        totals += np.bincount(found.classes, found.weights, len(totals))
        held += np.bincount(found.classes, found.weights * is_held[numbers], len(held))
        is_new = ~is_placed[numbers]
        new = _Groups(*(values[is_new] for values in found))
        seen, taken = counts[part] if write else counts.sum(axis=0)
        turns = (taken[new.classes] + new.middles()) / seen[new.classes]
        count = 0 if is_placed.any() else round(share * new.weights.sum())
        chosen = _first_groups(turns, new.weights, count) if count else turns < share
        is_held[numbers[is_new]] = chosen
        is_placed[numbers] = True
        held += np.bincount(new.classes, new.weights * chosen, len(held))
    return is_held[hashes.searchsorted(groups)]


def _first_groups(turns: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Mark, as (G,) bool, the first groups by turn whose weights come nearest to `count`, but not none or all."""
    last = np.partition(turns.repeat(weights), count - 1)[count - 1]
    is_held = turns < last
    tied = np.flatnonzero(turns == last)
    sums = weights[is_held].sum() + np.concatenate(([0], weights[tied].cumsum()))
    misses = np.where((sums > 0) & (sums < weights.sum()), np.abs(sums - count), np.inf)
    is_held[tied[: misses.argmin()]] = True
    return is_held


def _joined_groups(image_of: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Find the lowest group hash that each image is joined to. Its tiles or copies may be in several groups."""
    of_images = np.full(image_of.max() + 1, 2**64 - 1, np.uint64)
    np.minimum.at(of_images, image_of, groups)
    while ((lowest := of_images[image_of]) != groups).any():
        distinct, group_of = np.unique(groups, return_inverse=True)
        np.minimum.at(distinct, group_of, lowest)
        groups = distinct[group_of]
        np.minimum.at(of_images, image_of, groups)
    return of_images


def _sorted_distinct(numbers: np.ndarray) -> np.ndarray:
    """Sort and drop repeats. np.unique is many times slower from NumPy 2.3 on."""
    rising = np.sort(numbers)
    return rising[np.concatenate(([True], rising[1:] != rising[:-1]))[: len(rising)]]
