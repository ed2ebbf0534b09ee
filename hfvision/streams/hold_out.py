"""`Stream.hold_out`: parts a stream's images in two, by hashes of their keys or of their groups."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hfvision.data.metainfo import Metainfo
from hfvision.errors import choices, warn
from hfvision.shards.schema import CONTENT
from hfvision.streams.sampling import BlockClasses, InfoFunction, ask_each_sample, block_classes, require_index
from hfvision.streams.stages.base import Change, Part, Partition, Stage, number_column, push_down, pushed_to, raw_items
from hfvision.streams.stages.select import Subset
from hfvision.targets.registry import sample_info, task_kind
from hfvision.utils import key_of, scramble

Group = str | InfoFunction | None

# What tells Roboflow's augmented copies of a picture apart, and the tiles of which bags were stored.
_COPY_MARKS = re.compile(r"\.rf\.[0-9a-f]{32}|@\d+,\d+,\d+x\d+$")
_MAY_HAVE_MARKS = r"\.rf\.|@"


def hold_out_stage(
    stage: Stage, metainfo: Metainfo, size: float | int, seed: int, stratify: bool, group: Group
) -> tuple[Stage, Stage]:
    """Return the rest, and what is held out. A float `size` is its share of the images, and an int their count."""
    if stratify and stage.traits.change is Change.ANYTHING:
        raise ValueError("stratify reads the stored classes, which a map may have changed. Call hold_out before map.")
    if stratify and not (metainfo.classes and task_kind(metainfo).classifies):
        raise ValueError("stratify needs a stream of images or tiles with named classes.")
    samples = _Samples(stage, seed, group, metainfo if stratify else None)
    rising = _sorted_distinct(samples.images)
    count = size if isinstance(size, int) else round(size * len(rising))
    if not 0 < count < len(rising):
        raise ValueError(f"hold_out({size}) of {len(rising)} images leaves one of the two parts empty.")
    if group is None and not stratify:
        is_held = samples.images < rising[count]
    else:
        strata = samples.rarest_classes(len(metainfo.classes)) if stratify else np.zeros(len(samples.images), np.int64)
        is_held = _choose_groups(samples, strata, count)
    _warn_of_copies(samples, is_held)
    return samples.subset(~is_held), samples.subset(is_held)


class _Samples:
    """The samples beneath all shuffles, repeats and maps, block after block.

    Attributes:
        images: (N,) uint64, a hash that is the same for all tiles and copies of an image.
        contents: (N,) int64, a checksum of the image's file, or below 0.
        groups: (N,) uint64, a hash that is the same for samples that must stay together, or None.
    """

    def __init__(self, stage: Stage, seed: int, group: Group, classes_of: Metainfo | None) -> None:
        self._stage = stage
        self._seed = seed
        parts = {part: part.with_maps() for part, _ in pushed_to(stage, beneath_maps=True)}
        for indexed in parts.values():
            require_index(indexed, "hold_out", Change.ANYTHING)
        self._blocks = [(part, block) for part in parts for block in np.flatnonzero(part.stage.block_sizes).tolist()]
        self._places = Partition(np.array([part.stage.block_sizes[block] for part, block in self._blocks], np.int64))
        images = [np.zeros(0, np.uint64)]
        contents = [np.zeros(0, np.int64)]
        groups = [np.zeros(0, np.uint64)]
        self._classes: list[BlockClasses] = []
        for part, block in self._blocks:
            indexed = parts[part]
            if classes_of is not None:
                self._classes.append(block_classes(indexed, block, task_kind(classes_of), len(classes_of.classes)))
            images.append(self._hashes(_without_copy_marks(indexed.columns(block, ["source_key"])["source_key"])))
            contents.append(number_column(indexed, block, CONTENT))
            if group is not None and group != "content":
                groups.append(self._hashes(_group_names(indexed, block, group)))
        self.images = np.concatenate(images)
        self.contents = np.concatenate(contents)
        self.groups = None if group is None else np.concatenate(groups)
        if group == "content":
            self.groups = np.where(self.contents < 0, self.images, self._apply_seed(self.contents.view(np.uint64)))

    def _hashes(self, names: Any) -> np.ndarray:
        return self._apply_seed(np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names)))

    def _apply_seed(self, digests: np.ndarray) -> np.ndarray:
        return scramble(digests ^ np.uint64(key_of(self._seed)))

    def rarest_classes(self, class_count: int) -> np.ndarray:
        """Rank each sample by its rarest class, as (N,). A rarer class ranks higher, and no class ranks 0."""
        found = self._classes
        counts = np.sum([np.bincount(classes.labels, minlength=class_count) for classes in found], axis=0)
        ranks = (-counts).argsort(kind="stable").argsort()
        return np.append(ranks + 1, 0)[np.concatenate([classes.last_by(ranks) for classes in found])]

    def key(self, position: int) -> str:
        number, row = self._places.find(position)
        (stage, _), block = self._blocks[number]
        return stage.raw_item(stage.blocks.starts.item(block) + row, 0).source_key

    def subset(self, is_kept: np.ndarray) -> Stage:
        by_block = dict(zip(self._blocks, np.split(is_kept, self._places.starts[1:]), strict=True))

        def keep_rows(part: Part) -> Stage:
            return Subset(part.stage, lambda block: by_block.get((part, block), is_kept[:0]))

        return push_down(self._stage, keep_rows, beneath_maps=True)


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


def _group_names(stage: Stage, block: int, group: str | InfoFunction) -> list[bytes]:
    if callable(group):
        return ask_each_sample(group, stage, block, _group_name, "hold_out")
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


def _choose_groups(samples: _Samples, strata: np.ndarray, count: int) -> np.ndarray:
    """Choose whole groups of about `count` images in all, from each stratum in proportion, as an (N,) bool mask."""
    hashes, image_of = np.unique(samples.images, return_inverse=True)
    group_of = image_of
    weights = np.ones(len(hashes), np.int64)
    if samples.groups is not None:
        of_images = _joined_groups(image_of, samples.groups)
        _, group_of_image, weights = np.unique(of_images, return_inverse=True, return_counts=True)
        group_of = group_of_image[image_of]
    if len(weights) < 2:
        raise ValueError("All images are in one group, so none can be held out. Give a group that tells them apart.")
    group_strata = np.zeros(len(weights), np.int64)
    np.maximum.at(group_strata, group_of, strata)
    # Sort each stratum's groups by hash. A group's turn is its cumulative share of the stratum, up to its middle.
    order = group_strata.astype(np.min_scalar_type(strata.max())).argsort(kind="stable")
    totals = np.bincount(group_strata, weights)
    turns = np.empty(len(weights))
    middles = weights[order].cumsum() - weights[order] / 2
    turns[order] = (middles - (totals.cumsum() - totals)[group_strata[order]]) / totals[group_strata[order]]
    return _first_groups(turns, weights, count)[group_of]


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
        np.minimum.at(of_images, image_of, groups := distinct[group_of])
    return of_images


def _warn_of_copies(samples: _Samples, is_held: np.ndarray) -> None:
    contents = samples.contents
    held, rest = (_sorted_distinct(contents[side & (contents >= 0)]) for side in (is_held, ~is_held))
    if not len(shared := np.intersect1d(held, rest, assume_unique=True)):
        return
    leaked = np.flatnonzero(is_held & np.isin(contents, shared))
    copy = np.flatnonzero(~is_held & (contents == contents[leaked[0]]))[0]
    warn(
        f"{len(np.unique(samples.images[leaked]))} held-out image(s) have a copy with the same bytes in the rest, such "
        f"as {samples.key(int(leaked[0]))!r} and {samples.key(int(copy))!r}. Keep copies together with "
        "group='content'. `hfvision check` lists them."
    )


def _sorted_distinct(numbers: np.ndarray) -> np.ndarray:
    """Sort and drop repeats. np.unique is many times slower from NumPy 2.3 on."""
    rising = np.sort(numbers)
    return rising[np.concatenate(([True], rising[1:] != rising[:-1]))[: len(rising)]]
