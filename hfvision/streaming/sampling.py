"""Leaves samples out, or takes some more than once."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from hfvision.errors import name_sample, warn
from hfvision.hashing import key_of, scramble
from hfvision.shards.schema import CONTENT
from hfvision.streaming.stages.base import Partition, Stage
from hfvision.streaming.stages.subsets import Subset
from hfvision.targets.base import GONE, TargetKind
from hfvision.targets.table import sample_info

_TELLING_ROWS = 16
# What tells Roboflow's augmented copies of a picture apart, and the tiles of which bags were stored.
_COPY_MARKS = re.compile(r"\.rf\.[0-9a-f]{32}|@\d+,\d+,\d+x\d+$")


def without_gone(stage: Stage) -> Stage:
    """Of a classification stream, the images whose class is still there."""
    _require_index(stage, "select_classes")
    return Subset(stage, lambda block: stage.table(block, ["label"])["label"] != GONE)


def warn_if_sorted(stage: Stage, class_count: int, ranks: int = 1) -> None:
    """Of a shuffled classification stream, if the shards that a rank has open together hold few of its classes.

    `ranks` share the lanes among them.
    """
    stored, lanes = stage.unshuffled(), -(-stage.lane_count // ranks)
    count = len(stored.block_sizes)
    if stage.contains_mix or not stored.has_table or count <= 4 * lanes:
        return
    probes = [stored.table(count * part // 4, ["label"])["label"] for part in (1, 2, 3)]
    is_sorted = all(len(own) >= _TELLING_ROWS and own.min() >= 0 and (np.diff(own) >= 0).all() for own in probes)
    if is_sorted and 2 * lanes * np.mean([len(np.unique(own)) for own in probes]) < class_count:
        batch = "a batch" if ranks == 1 else f"the batch of each of the {ranks} ranks"
        warn(
            f"The shards are sorted by class, so {batch} draws from only some of the {class_count} classes. Build with "
            f"shuffle=True (--shuffle), or open all shards at once with shuffle(lanes={-(-count // 2) * ranks})."
        )


def filtered(stage: Stage, keep: Callable[[dict[str, Any]], Any]) -> Stage:
    def is_kept(sample: Any) -> bool:
        info = sample_info(sample)
        try:
            return bool(keep(info))
        except Exception as error:
            name_sample(error, sample.key, "filter")
            raise

    def pick(indexed: Stage) -> Stage:
        _require_index(indexed, "filter")
        return Subset(indexed, lambda block: np.array(list(map(is_kept, indexed.raw_items(block))), bool))

    return stage.push_down(pick)


def split_by_key(stage: Stage, size: float | int, seed: int) -> tuple[Stage, Stage]:
    """The rest, and the images whose keys have the lowest hashes. A float `size` is their share, an int their count."""
    hashes: dict[Stage, list[np.ndarray]] = {}
    for indexed, _ in stage.pushed_to():
        _require_index(indexed, "hold_out")
        hashes[indexed] = [_key_hashes(indexed.raw_items(block), seed) for block in range(len(indexed.block_sizes))]
    every_block = [own for blocks in hashes.values() for own in blocks]
    rising = np.unique(np.concatenate([np.zeros(0, np.uint64), *every_block]))
    count = size if isinstance(size, int) else round(size * len(rising))
    if not 0 < count < len(rising):
        raise ValueError(f"hold_out({size}) of {len(rising)} images leaves one of the two parts empty.")
    _warn_of_copies(hashes, rising[count])
    rest = stage.push_down(lambda own: Subset(own, lambda block: hashes[own][block] >= rising[count]))
    held = stage.push_down(lambda own: Subset(own, lambda block: hashes[own][block] < rising[count]))
    return rest, held


def _warn_of_copies(hashes: dict[Stage, list[np.ndarray]], limit: np.uint64) -> None:
    """The images whose keys have a hash below `limit` are held out."""
    blocks = [(stage, block) for stage, own in hashes.items() for block in range(len(own))]
    contents = np.concatenate([stage.table(block, [CONTENT])[CONTENT] for stage, block in blocks])
    keys = np.concatenate([hashes[stage][block] for stage, block in blocks])
    leaked = np.flatnonzero((keys < limit) & (contents >= 0) & np.isin(contents, contents[keys >= limit]))
    if not len(leaked):
        return
    places = Partition(np.array([stage.block_sizes[block] for stage, block in blocks]))

    def key_at(position: int) -> str:
        number, row = places.find(position)
        stage, block = blocks[number]
        return stage.raw_item(stage.blocks.starts.item(block) + row, 0).source_key

    copy = np.flatnonzero((contents == contents[leaked[0]]) & (keys >= limit))[0]
    warn(
        f"{len(np.unique(keys[leaked]))} held-out image(s) have a copy with the same bytes in the rest, such as "
        f"{key_at(int(leaked[0]))!r} and {key_at(int(copy))!r}. `hfvision check` lists the copies. Keep one of each."
    )


def _key_hashes(samples: Iterator[Any], seed: int) -> np.ndarray:
    """(N,) uint64, the same for all tiles and copies of an image."""
    keys = (_COPY_MARKS.sub("", sample.source_key) for sample in samples)
    digests = np.array([xxhash.xxh3_64_intdigest(key.encode()) for key in keys], np.uint64)
    return scramble(digests ^ np.uint64(key_of(seed)))


def balanced(stage: Stage, class_count: int, threshold: float | None, kind: TargetKind) -> Stage:
    """Repeat-factor sampling, with the classes counted over all the joined parts together."""
    found: dict[Stage, list[tuple[np.ndarray, np.ndarray]]] = {}
    counts, total = np.zeros(class_count, np.int64), 0
    for indexed, times in stage.pushed_to():
        _require_index(indexed, "balance")
        found[indexed] = [_class_pairs(indexed, block, kind) for block in range(len(indexed.block_sizes))]
        total += times * indexed.length
        for _, labels in found[indexed]:
            counts += times * np.bincount(labels, minlength=class_count)
    shares = counts / max(total, 1)
    wanted = shares.sum() / max(np.count_nonzero(counts), 1) if threshold is None else threshold
    class_factors = np.sqrt(wanted / np.where(counts, shares, 1))
    carried = np.full(class_count + 1, 0.5)

    def pick(indexed: Stage) -> Stage:
        sizes = indexed.block_sizes
        return Subset(indexed, lambda block: _copies(sizes[block], *found[indexed][block], class_factors, carried))

    return stage.push_down(pick)


def _copies(size: int, rows: np.ndarray, labels: np.ndarray, factors: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """A sample gets the factor of its rarest class. What rounding leaves over goes to that class's next one."""
    rising = factors[labels].argsort(kind="stable")
    rarest = np.full(size, -1)
    rarest[rows[rising]] = labels[rising]
    copies = np.ones(size, np.int64)
    for label in np.unique(labels[factors[labels] > 1]):
        own = np.flatnonzero(rarest == label)
        totals = carried[label] + factors[label] * np.arange(len(own) + 1)
        copies[own], carried[label] = np.diff(np.floor(totals)), totals[-1] % 1
    return copies


def _class_pairs(stage: Stage, block: int, kind: TargetKind) -> tuple[np.ndarray, np.ndarray]:
    """A row and a label for each class that a sample of the block has."""
    if kind.classifies == "image":
        labels = stage.table(block, ["label"])["label"]
        labelled = np.flatnonzero(labels >= 0)
        return labelled.astype(np.int32), labels[labelled].astype(np.int32)
    present = [np.unique(kind.labels(item.target)) for item in stage.raw_items(block)]
    rows = np.arange(len(present), dtype=np.int32).repeat([len(labels) for labels in present])
    return rows, np.concatenate([np.zeros(0), *present]).astype(np.int32)


def _require_index(stage: Stage, method: str) -> None:
    if not stage.has_table or stage.is_transformed:
        raise ValueError(f"{method} works from the index, so it must come before map, bags or any hook.")
