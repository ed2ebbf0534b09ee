"""Parts a stream's images in two, by hashes of their keys or of their groups."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hfvision.data.metainfo import Metainfo
from hfvision.errors import choices, warn
from hfvision.shards.schema import CONTENT
from hfvision.streams.sampling import BlockClasses, InfoFunction, asked_of_each, block_classes, require_index
from hfvision.streams.stages.base import Partition, Stage
from hfvision.streams.stages.select import Subset
from hfvision.targets.registry import sample_info, task_kind
from hfvision.utils import key_of, scramble

Group = str | InfoFunction | None

# What tells Roboflow's augmented copies of a picture apart, and the tiles of which bags were stored.
_COPY_MARKS = re.compile(r"\.rf\.[0-9a-f]{32}|@\d+,\d+,\d+x\d+$")
_MAY_HAVE_MARKS = r"\.rf\.|@"


def held_out(
    stage: Stage, metainfo: Metainfo, size: float | int, seed: int, stratify: bool, group: Group
) -> tuple[Stage, Stage]:
    """The rest, and what is held out. A float `size` is its share of the images, and an int their count."""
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
        is_held = _by_groups(samples, strata, count)
    _warn_of_copies(samples, is_held)
    return samples.subset(~is_held), samples.subset(is_held)


class _Samples:
    """Those beneath all shuffles and repeats, block after block.

    Attributes:
        images: (N,) uint64, a hash that is the same for all tiles and copies of an image.
        contents: (N,) int64, a checksum of the image's file, or below 0.
        groups: (N,) uint64, a hash that is the same for samples that must stay together, or None.
    """

    def __init__(self, stage: Stage, seed: int, group: Group, classes_of: Metainfo | None) -> None:
        self._stage = stage
        self._seed = seed
        parts = dict.fromkeys(indexed for indexed, _ in stage.pushed_to())
        for indexed in parts:
            require_index(indexed, "hold_out")
        self._blocks = [(own, block) for own in parts for block in np.flatnonzero(own.block_sizes).tolist()]
        self._places = Partition(np.array([own.block_sizes[block] for own, block in self._blocks], np.int64))
        images = [np.zeros(0, np.uint64)]
        contents = [np.zeros(0, np.int64)]
        groups = [np.zeros(0, np.uint64)]
        self._classes: list[BlockClasses] = []
        for own, block in self._blocks:
            if classes_of is not None:
                self._classes.append(block_classes(own, block, task_kind(classes_of), len(classes_of.classes)))
            images.append(self._hashes(_without_copy_marks(own.facts(block, ["source_key"])["source_key"])))
            contents.append(own.table(block, [CONTENT])[CONTENT])
            if group is not None and group != "content":
                groups.append(self._hashes(_group_names(own, block, group)))
        self.images = np.concatenate(images)
        self.contents = np.concatenate(contents)
        self.groups = None if group is None else np.concatenate(groups)
        if group == "content":
            self.groups = np.where(self.contents < 0, self.images, self._seeded(self.contents.view(np.uint64)))

    def _hashes(self, names: Any) -> np.ndarray:
        return self._seeded(np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names)))

    def _seeded(self, digests: np.ndarray) -> np.ndarray:
        return scramble(digests ^ np.uint64(key_of(self._seed)))

    def rarest_classes(self, class_count: int) -> np.ndarray:
        """(N,): 0 for a sample without a class, and otherwise a number that is the higher the rarer its rarest is."""
        found = self._classes
        counts = np.sum([np.bincount(classes.labels, minlength=class_count) for classes in found], axis=0)
        ranks = (-counts).argsort(kind="stable").argsort()
        return np.append(ranks + 1, 0)[np.concatenate([classes.last_by(ranks) for classes in found])]

    def key(self, position: int) -> str:
        number, row = self._places.find(position)
        own, block = self._blocks[number]
        return own.raw_item(own.blocks.starts.item(block) + row, 0).source_key

    def subset(self, is_kept: np.ndarray) -> Stage:
        parts = dict(zip(self._blocks, np.split(is_kept, self._places.starts[1:]), strict=True))
        return self._stage.push_down(lambda own: Subset(own, lambda block: parts.get((own, block), is_kept[:0])))


def _without_copy_marks(keys: pa.Array) -> np.ndarray:
    """(N,) bytes."""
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
        return asked_of_each(group, stage, block, _name, "hold_out")
    if (values := stage.facts(block, [group]).get(group)) is None:
        known = ["content", *sample_info(next(stage.raw_items(block)))]
        raise ValueError(f"The samples have no field {group!r} to group them by. {choices(group, known)}")
    return list(map(_name, values.to_pylist()))


def _name(value: Any) -> bytes:
    """The same in every process, as the order of a set is not."""
    if isinstance(value, set | frozenset):
        return b"\0".join(sorted(map(_name, value)))
    if isinstance(value, tuple | list):
        return b"\0".join(map(_name, value))
    return str(value.tolist() if hasattr(value, "tolist") else value).encode()


def _by_groups(samples: _Samples, strata: np.ndarray, count: int) -> np.ndarray:
    """(N,) bool. Whole groups are taken, from each stratum in proportion, until they have about `count` images."""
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
    # A group's turn is how far through its stratum its middle is, where the groups are in the order of their hashes.
    order = group_strata.astype(np.min_scalar_type(strata.max())).argsort(kind="stable")
    totals = np.bincount(group_strata, weights)
    turns = np.empty(len(weights))
    own = group_strata[order]
    turns[order] = (weights[order].cumsum() - weights[order] / 2 - (totals.cumsum() - totals)[own]) / totals[own]
    return _first_groups(turns, weights, count)[group_of]


def _first_groups(turns: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """(G,) bool: the groups with the lowest turns whose weights come nearest to `count`, but not none or all."""
    last = np.partition(turns.repeat(weights), count - 1)[count - 1]
    is_held = turns < last
    tied = np.flatnonzero(turns == last)
    sums = weights[is_held].sum() + np.concatenate(([0], weights[tied].cumsum()))
    misses = np.where((sums > 0) & (sums < weights.sum()), np.abs(sums - count), np.inf)
    is_held[tied[: misses.argmin()]] = True
    return is_held


def _joined_groups(image_of: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The lowest group hash that each image is joined to. Its tiles or copies may be in several groups."""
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
    """As np.unique, which is many times slower from NumPy 2.3 on."""
    rising = np.sort(numbers)
    return rising[np.concatenate(([True], rising[1:] != rising[:-1]))[: len(rising)]]
