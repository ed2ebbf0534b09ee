"""Parts a stream's images in two, by hashes of their keys or of their groups."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hfvision.errors import choices, warn
from hfvision.hashing import key_of, scramble
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import CONTENT
from hfvision.streaming.filtering import InfoFunction, asked_of_each
from hfvision.streaming.sampling import block_classes, require_index, sorted_distinct
from hfvision.streaming.stages.base import Partition, Stage
from hfvision.streaming.stages.subsets import Subset
from hfvision.targets.table import sample_info, task_kind

Group = str | InfoFunction | None

# What tells Roboflow's augmented copies of a picture apart, and the tiles of which bags were stored.
_COPY_MARKS = re.compile(r"\.rf\.[0-9a-f]{32}|@\d+,\d+,\d+x\d+$")
_MAY_HAVE_MARKS = r"\.rf\.|@"


def held_out(
    stage: Stage, metainfo: Metainfo, size: float | int, seed: int, stratify: bool, group: Group
) -> tuple[Stage, Stage]:
    """The rest, and what is held out. A float `size` is its share of the images, and an int their count."""
    samples = _Samples(stage, seed, group)
    rising = sorted_distinct(samples.images)
    count = size if isinstance(size, int) else round(size * len(rising))
    if not 0 < count < len(rising):
        raise ValueError(f"hold_out({size}) of {len(rising)} images leaves one of the two parts empty.")
    if group is None and not stratify:
        is_held = samples.images < rising[count]
    else:
        strata = samples.rarest_classes(metainfo) if stratify else np.zeros(len(samples.images), np.int64)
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

    def __init__(self, stage: Stage, seed: int, group: Group) -> None:
        self._stage, self._seed = stage, seed
        parts = dict.fromkeys(indexed for indexed, _ in stage.pushed_to())
        for indexed in parts:
            require_index(indexed, "hold_out")
        self._blocks = [(own, block) for own in parts for block in np.flatnonzero(own.block_sizes).tolist()]
        self._places = Partition(np.array([own.block_sizes[block] for own, block in self._blocks], np.int64))
        images, contents, groups = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
        for own, block in self._blocks:
            images.append(self._hashes(_without_copy_marks(own.facts(block, ["source_key"])["source_key"])))
            contents.append(own.table(block, [CONTENT])[CONTENT])
            if group is not None and group != "content":
                groups.append(self._hashes(_group_names(own, block, group)))
        self.images, self.contents = np.concatenate(images), np.concatenate(contents)
        self.groups = None if group is None else np.concatenate(groups)
        if group == "content":
            self.groups = np.where(self.contents < 0, self.images, self._seeded(self.contents.view(np.uint64)))

    def _hashes(self, names: Any) -> np.ndarray:
        return self._seeded(np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names)))

    def _seeded(self, digests: np.ndarray) -> np.ndarray:
        return scramble(digests ^ np.uint64(key_of(self._seed)))

    def rarest_classes(self, metainfo: Metainfo) -> np.ndarray:
        """(N,): 0 for a sample without a class, and otherwise a number that is the higher the rarer its rarest is."""
        kind, class_count = task_kind(metainfo), len(metainfo.classes)
        if not class_count or not kind.classifies:
            raise ValueError("stratify needs a stream of images or tiles with named classes.")
        found = [block_classes(own, block, kind, class_count) for own, block in self._blocks]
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
    plain = keys.cast(pa.binary()).to_numpy(zero_copy_only=False)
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
    of_images = hashes if samples.groups is None else _joined_groups(image_of, samples.groups)
    _, group_of, weights = np.unique(of_images, return_inverse=True, return_counts=True)
    if len(weights) < 2:
        raise ValueError("All images are in one group, so none can be held out. Give a group that tells them apart.")
    group_of, group_strata = group_of[image_of], np.zeros(len(weights), np.int64)
    np.maximum.at(group_strata, group_of, strata)
    # A group's turn is how far through its stratum its middle is, where the groups are in the order of their hashes.
    order, totals = group_strata.astype(np.int32).argsort(kind="stable"), np.bincount(group_strata, weights)
    turns, own = np.empty(len(weights)), group_strata[order]
    turns[order] = (weights[order].cumsum() - weights[order] / 2 - (totals.cumsum() - totals)[own]) / totals[own]
    order = turns.argsort(kind="stable")
    is_held = np.zeros(len(weights), bool)
    is_held[order[: np.abs(weights[order].cumsum()[:-1] - count).argmin() + 1]] = True
    return is_held[group_of]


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
    held, rest = (sorted_distinct(contents[side & (contents >= 0)]) for side in (is_held, ~is_held))
    if not len(shared := np.intersect1d(held, rest, assume_unique=True)):
        return
    leaked = np.flatnonzero(is_held & np.isin(contents, shared))
    copy = np.flatnonzero(~is_held & (contents == contents[leaked[0]]))[0]
    warn(
        f"{len(np.unique(samples.images[leaked]))} held-out image(s) have a copy with the same bytes in the rest, such "
        f"as {samples.key(int(leaked[0]))!r} and {samples.key(int(copy))!r}. Keep copies together with "
        "group='content'. `hfvision check` lists them."
    )
