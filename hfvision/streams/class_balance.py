"""How often a stream shows each class: `Stream.balance`, and the warning of shards that are sorted by class."""

from typing import NamedTuple

import numpy as np

from hfvision.errors import warn
from hfvision.streams.stages.base import (
    Part,
    Stage,
    number_column,
    object_column,
    push_down,
    pushed_to,
    raw_items,
    require_index,
)
from hfvision.streams.stages.select import Subset
from hfvision.targets.base import TargetKind

_TELLING_ROWS = 16


def warn_if_sorted(stage: Stage, class_count: int, ranks: int = 1) -> None:
    """Warn if the shards that a rank has open together hold few of a shuffled classification stream's classes.

    `ranks` share the lanes among them.
    """
    stored = stage.unshuffled()
    lanes = -(-stage.lane_count // ranks)
    count = len(stored.block_sizes)
    if stage.traits.is_interleaved or not stored.traits.has_columns or count <= 4 * lanes:
        return
    probes = [number_column(stored, count * part // 4, "label") for part in (1, 2, 3)]
    is_sorted = all(
        len(probe) >= _TELLING_ROWS and probe.min() >= 0 and (np.diff(probe) >= 0).all() for probe in probes
    )
    if is_sorted and 2 * lanes * np.mean([len(np.unique(probe)) for probe in probes]) < class_count:
        batch = "a batch" if ranks == 1 else f"the batch of each of the {ranks} ranks"
        warn(
            f"The shards are sorted by class, so {batch} draws from only some of the {class_count} classes. Build with "
            f"shuffle=True (--shuffle), or open all shards at once with shuffle(lanes={-(-count // 2) * ranks})."
        )


class BlockClasses(NamedTuple):
    """The classes in a block. Sample i has the `labels` from `offsets[i]` to before `offsets[i + 1]`, each once."""

    offsets: np.ndarray
    labels: np.ndarray

    def last_by(self, ranks: np.ndarray) -> np.ndarray:
        """Find each sample's class of the highest rank, or -1. `ranks` is a permutation of the classes."""
        found = np.full(len(self.offsets) - 1, -1)
        labelled = np.flatnonzero(np.diff(self.offsets))
        if len(labelled):
            found[labelled] = ranks.argsort()[np.maximum.reduceat(ranks.take(self.labels), self.offsets[labelled])]
        return found


def block_classes(stage: Stage, block: int, kind: TargetKind, class_count: int) -> BlockClasses:
    """Find the classes of each sample of a block. Only semantic masks are decoded for it."""
    if kind.classifies == "image":
        labels = number_column(stage, block, "label")
        offsets = np.concatenate(([0], (labels >= 0).cumsum()))
        labels = labels[labels >= 0]
    elif kind.classifies == "pixels" or not stage.block_sizes[block]:
        present = [kind.labels(item.target) for item in raw_items(stage, block)]
        offsets = np.cumsum([0, *map(len, present)])
        labels = np.concatenate([np.zeros(0, np.int64), *present])
    else:
        from hfvision.render.box_kernels import distinct_labels

        offsets, labels = object_column(stage, block, "labels")
        offsets, labels = distinct_labels(labels, offsets, class_count)
    return BlockClasses(offsets.astype(np.int32), labels.astype(np.min_scalar_type(class_count)))


def balance_stage(stage: Stage, class_count: int, threshold: float | None, kind: TargetKind) -> Stage:
    """Apply repeat-factor sampling, with the classes counted over all the joined parts together."""
    found: dict[Stage, list[BlockClasses]] = {}
    counts = np.zeros(class_count, np.int64)
    total = 0
    for (indexed, _), times in pushed_to(stage):
        require_index(indexed, "balance")
        found[indexed] = [block_classes(indexed, block, kind, class_count) for block in range(len(indexed.block_sizes))]
        total += times * indexed.length
        for classes in found[indexed]:
            counts += times * np.bincount(classes.labels, minlength=class_count)
    shares = counts / max(total, 1)
    wanted = shares.sum() / max(np.count_nonzero(counts), 1) if threshold is None else threshold
    factors = np.sqrt(wanted / np.where(counts, shares, 1))
    ranks = factors.argsort(kind="stable").argsort()
    carried = np.full(class_count, 0.5)

    def repeat_rows(part: Part) -> Stage:
        return Subset(part.stage, lambda block: _copies(found[part.stage][block].last_by(ranks), factors, carried))

    return push_down(stage, repeat_rows)


def _copies(rarest: np.ndarray, factors: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """Count each sample's copies, by its rarest class. What rounding leaves over goes to that class's next sample."""
    copies = np.ones(len(rarest), np.int64)
    rows = np.flatnonzero((rarest >= 0) & (factors[rarest] > 1))
    rows = rows[rarest[rows].argsort(kind="stable")]
    labels = rarest[rows]
    earlier = np.arange(len(rows)) - labels.searchsorted(labels)
    before = carried[labels] + factors[labels] * earlier
    after = carried[labels] + factors[labels] * (earlier + 1)
    copies[rows] = np.floor(after) - np.floor(before)
    is_last = np.diff(labels, append=-1) != 0
    carried[labels[is_last]] = after[is_last] % 1
    return copies
