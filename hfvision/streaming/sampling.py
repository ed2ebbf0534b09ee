"""Leaves samples out, or takes some more than once."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfvision.errors import warn
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stages.subsets import Subset
from hfvision.targets.base import GONE, TargetKind
from hfvision.targets.object_facts import list_parts

_TELLING_ROWS = 16


def without_gone(stage: Stage) -> Stage:
    """Of a classification stream, the images whose class is still there."""
    require_index(stage, "select_classes")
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


class BlockClasses(NamedTuple):
    """Sample i of a block has the `labels` from `offsets[i]` to before `offsets[i + 1]`, each once."""

    offsets: np.ndarray
    labels: np.ndarray

    def last_by(self, ranks: np.ndarray) -> np.ndarray:
        """Each sample's class of the highest rank, or -1. `ranks` are a permutation, with an entry for each class."""
        found, labelled = np.full(len(self.offsets) - 1, -1), np.flatnonzero(np.diff(self.offsets))
        if len(labelled):
            found[labelled] = ranks.argsort()[np.maximum.reduceat(ranks.take(self.labels), self.offsets[labelled])]
        return found


def block_classes(stage: Stage, block: int, kind: TargetKind, class_count: int) -> BlockClasses:
    if kind.classifies == "image":
        labels = stage.table(block, ["label"])["label"]
        offsets, labels = np.concatenate(([0], (labels >= 0).cumsum())), labels[labels >= 0]
    elif kind.classifies == "pixels" or not stage.block_sizes[block]:
        present = [kind.labels(item.target) for item in stage.raw_items(block)]
        offsets, labels = np.cumsum([0, *map(len, present)]), np.concatenate([np.zeros(0, np.int64), *present])
    else:
        from hfvision.targets.box_kernels import distinct_labels

        offsets, values = list_parts(stage.facts(block, ["labels"])["labels"].cast(pa.list_(pa.int64())))
        offsets, labels = distinct_labels(values.to_numpy(), offsets, class_count)
    return BlockClasses(offsets.astype(np.int32), labels.astype(np.min_scalar_type(class_count)))


def balanced(stage: Stage, class_count: int, threshold: float | None, kind: TargetKind) -> Stage:
    """Repeat-factor sampling, with the classes counted over all the joined parts together."""
    found: dict[Stage, list[BlockClasses]] = {}
    counts, total = np.zeros(class_count, np.int64), 0
    for indexed, times in stage.pushed_to():
        require_index(indexed, "balance")
        found[indexed] = [block_classes(indexed, block, kind, class_count) for block in range(len(indexed.block_sizes))]
        total += times * indexed.length
        for classes in found[indexed]:
            counts += times * np.bincount(classes.labels, minlength=class_count)
    shares = counts / max(total, 1)
    wanted = shares.sum() / max(np.count_nonzero(counts), 1) if threshold is None else threshold
    factors = np.sqrt(wanted / np.where(counts, shares, 1))
    ranks, carried = factors.argsort(kind="stable").argsort(), np.full(class_count, 0.5)

    def pick(indexed: Stage) -> Stage:
        return Subset(indexed, lambda block: _copies(found[indexed][block].last_by(ranks), factors, carried))

    return stage.push_down(pick)


def _copies(rarest: np.ndarray, factors: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """A sample gets the factor of its rarest class. What rounding leaves over goes to that class's next one."""
    copies, rows = np.ones(len(rarest), np.int64), np.flatnonzero((rarest >= 0) & (factors[rarest] > 1))
    rows = rows[rarest[rows].argsort(kind="stable")]
    labels = rarest[rows]
    earlier = np.arange(len(rows)) - labels.searchsorted(labels)
    before, after = (carried[labels] + factors[labels] * count for count in (earlier, earlier + 1))
    copies[rows] = np.floor(after) - np.floor(before)
    is_last = np.diff(labels, append=-1) != 0
    carried[labels[is_last]] = after[is_last] % 1
    return copies


def require_index(stage: Stage, method: str) -> None:
    if not stage.has_table or stage.is_transformed:
        raise ValueError(f"{method} works from the index, so it must come before map, bags or any hook.")
