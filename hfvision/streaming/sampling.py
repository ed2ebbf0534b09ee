"""Leaves samples out, or takes some more than once."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from hfvision.errors import warn
from hfvision.hashing import key_of, scramble
from hfvision.items.index_maps import present_values
from hfvision.items.objects import objects_of
from hfvision.items.semantic import MaskTarget
from hfvision.streaming.classes import GONE
from hfvision.streaming.info import describe
from hfvision.streaming.rearranging import beneath, beneath_order, has_index
from hfvision.streaming.stages import Blocks, Draws, Mapped, Runs, Stage

_TELLING_ROWS = 16
# What tells Roboflow's augmented copies of a picture apart, and the tiles of which bags were stored.
_COPY_MARKS = re.compile(r"\.rf\.[0-9a-f]{32}|@\d+,\d+,\d+x\d+$")


class Picked:
    """Has each sample of a block of `before` as many times as `copies` says, in every epoch."""

    lane_count = 1

    def __init__(self, before: Any, copies: Callable[[int], np.ndarray]) -> None:
        self.before = before
        self._rows = [
            np.arange(size, dtype=np.int32).repeat(copies(block)) for block, size in enumerate(before.block_sizes)
        ]
        self.block_sizes = np.array([len(rows) for rows in self._rows], np.int64)
        self._blocks, self._blocks_before = Blocks(self.block_sizes), Blocks(before.block_sizes)

    @property
    def identity(self) -> list[Any]:
        digest = hashlib.sha256(self.block_sizes.tobytes())
        for rows in self._rows:
            digest.update(rows.tobytes())
        return ["pick", digest.hexdigest(), self.before.identity]

    def item(self, position: int, epoch: int, rng: Draws) -> Any:
        block, number = self._blocks.find(position)
        return self.before.item(self._blocks_before.starts.item(block) + self._rows[block].item(number), epoch, rng)

    def column(self, block: int, name: str) -> np.ndarray:
        return self.before.column(block, name)[self._rows[block]]

    @property
    def runs(self) -> Runs | None:
        return self.before.runs and replace(self.before.runs, lengths=self._run_lengths)

    def _run_lengths(self, block: int) -> np.ndarray:
        return np.diff(self._rows[block].searchsorted(self.before.runs.lengths(block).cumsum()), prepend=0)


def without_gone(stage: Any) -> Stage:
    """Of a classification stream, the images whose class is still there."""
    return Picked(_indexed(stage, "select_classes"), lambda block: stage.column(block, "label") != GONE)


def warn_if_sorted(stage: Stage, class_count: int) -> None:
    """Of a shuffled classification stream, if the shards that are open together hold few of its classes."""
    indexed, lanes = getattr(stage, "before", None), stage.lane_count
    while isinstance(indexed, Mapped):
        indexed = indexed.before
    if indexed is None or not has_index(indexed) or (count := len(indexed.block_sizes)) <= 4 * lanes:
        return
    probes = [indexed.column(count * part // 4, "label") for part in (1, 2, 3)]
    is_sorted = all(len(own) >= _TELLING_ROWS and own.min() >= 0 and (np.diff(own) >= 0).all() for own in probes)
    if is_sorted and 2 * lanes * np.mean([len(np.unique(own)) for own in probes]) < class_count:
        warn(
            f"The shards are sorted by class, so a batch draws from only some of the {class_count} classes. Build with "
            f"shuffle=True (--shuffle), or open all shards at once with shuffle(lanes={-(-count // 2)})."
        )


def filtered(stage: Stage, keep: Callable[[dict[str, Any]], Any]) -> Stage:
    def pick(indexed: Any) -> Stage:
        items = _BlockItems(_indexed(indexed, "filter"))
        return Picked(indexed, lambda block: np.array([bool(keep(describe(item))) for item in items[block]], bool))

    return beneath_order(stage, pick)


def parted(stage: Stage, size: float | int, seed: int) -> tuple[Stage, Stage]:
    """The rest, and the images whose keys draw the lowest lots. A float `size` is their share, an int their number."""
    lots: dict[int, list[np.ndarray]] = {}
    for indexed, _ in beneath(stage):
        items = _BlockItems(_indexed(indexed, "hold_out"))
        lots[id(indexed)] = [_lots(items[block], seed) for block in range(len(indexed.block_sizes))]
    rising = np.unique(np.concatenate([np.zeros(0, np.uint64), *(own for blocks in lots.values() for own in blocks)]))
    count = size if isinstance(size, int) else round(size * len(rising))
    if not 0 < count < len(rising):
        raise ValueError(f"hold_out({size}) of {len(rising)} images leaves one of the two parts empty.")

    def part(held: bool) -> Stage:
        return beneath_order(stage, lambda s: Picked(s, lambda block: (lots[id(s)][block] < rising[count]) == held))

    return part(False), part(True)


def _lots(items: Iterator[Any], seed: int) -> np.ndarray:
    """(N,) uint64, the same for all tiles and copies of an image. A stored bag comes as a dict."""
    keys = (item["key"] if isinstance(item, dict) else item.source_key for item in items)
    digests = np.array([xxhash.xxh3_64_intdigest(_COPY_MARKS.sub("", key).encode()) for key in keys], np.uint64)
    return scramble(digests ^ np.uint64(key_of(seed)))


def balanced(stage: Stage, class_count: int, threshold: float | None, by_label: bool) -> Stage:
    """Repeat-factor sampling, with the classes counted over all the joined parts together."""
    found: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    counts, total = np.zeros(class_count, np.int64), 0
    for indexed, times in beneath(stage):
        items = _BlockItems(_indexed(indexed, "balance"))
        found[id(indexed)] = [
            _label_pairs(indexed.column(block, "label")) if by_label else _class_pairs(items[block])
            for block in range(len(indexed.block_sizes))
        ]
        total += times * indexed.block_sizes.sum()
        for _, labels in found[id(indexed)]:
            counts += times * np.bincount(labels, minlength=class_count)
    shares = counts / max(total, 1)
    wanted = shares.sum() / max(np.count_nonzero(counts), 1) if threshold is None else threshold
    class_factors = np.sqrt(wanted / np.where(counts, shares, 1))
    carried = np.full(class_count + 1, 0.5)

    def pick(indexed: Any) -> Stage:
        sizes = indexed.block_sizes
        return Picked(indexed, lambda block: _copies(sizes[block], *found[id(indexed)][block], class_factors, carried))

    return beneath_order(stage, pick)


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


def _label_pairs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(labels >= 0)
    return rows.astype(np.int32), labels[rows].astype(np.int32)


def _class_pairs(items: Iterator[Any]) -> tuple[np.ndarray, np.ndarray]:
    """A row and a label for each class that a sample has."""
    present = [np.unique(_labels(item.target)) for item in items]
    rows = np.arange(len(present), dtype=np.int32).repeat([len(labels) for labels in present])
    return rows, np.concatenate([np.zeros(0), *present]).astype(np.int32)


def _labels(target: Any) -> np.ndarray:
    if isinstance(target, MaskTarget):
        values = present_values(target.semantic)
        return values[values != target.ignore_index]
    objects = objects_of(target)
    assert objects is not None
    return objects.labels


class _BlockItems:
    def __init__(self, stage: Any) -> None:
        self._stage, self._sizes = stage, stage.block_sizes
        self._starts = Blocks(self._sizes).starts

    def __getitem__(self, block: int) -> Iterator[Any]:
        start = self._starts.item(block)
        return (self._stage.item(start + row, 0, None) for row in range(self._sizes[block]))


def _indexed(stage: Any, method: str) -> Any:
    if not has_index(stage):
        raise ValueError(f"{method} works from the index, so it must come before map, bags or any hook.")
    return stage
