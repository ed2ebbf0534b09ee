"""Leaves samples out by a function or an Arrow expression, or takes some more than once."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision.data.metainfo import Metainfo
from hfvision.errors import choices, name_sample, warn
from hfvision.streams.stages.base import Stage
from hfvision.streams.stages.select import Subset
from hfvision.targets.base import GONE, Facts, TargetKind
from hfvision.targets.detection import list_parts
from hfvision.targets.registry import sample_info, task_kind

_TELLING_ROWS = 16

InfoFunction = Callable[[dict[str, Any]], Any]

# An expression does not list its fields, but Arrow names the first that a table lacks.
_ABSENT_FIELD = re.compile(r"No match for (?:FieldRef\.Nested\()?FieldRef\.Name\((.*?)\)(?: in | FieldRef)")
_OBJECT_FIELDS = {"category": "labels", "area": "area", "iscrowd": "iscrowd", "bbox": "boxes"}


def without_gone(stage: Stage) -> Stage:
    """Of a classification stream, the images whose class is still there."""
    require_index(stage, "select_classes")
    return Subset(stage, lambda block: stage.table(block, ["label"])["label"] != GONE)


def warn_if_sorted(stage: Stage, class_count: int, ranks: int = 1) -> None:
    """Of a shuffled classification stream, if the shards that a rank has open together hold few of its classes.

    `ranks` share the lanes among them.
    """
    stored = stage.unshuffled()
    lanes = -(-stage.lane_count // ranks)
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
        found = np.full(len(self.offsets) - 1, -1)
        labelled = np.flatnonzero(np.diff(self.offsets))
        if len(labelled):
            found[labelled] = ranks.argsort()[np.maximum.reduceat(ranks.take(self.labels), self.offsets[labelled])]
        return found


def block_classes(stage: Stage, block: int, kind: TargetKind, class_count: int) -> BlockClasses:
    if kind.classifies == "image":
        labels = stage.table(block, ["label"])["label"]
        offsets = np.concatenate(([0], (labels >= 0).cumsum()))
        labels = labels[labels >= 0]
    elif kind.classifies == "pixels" or not stage.block_sizes[block]:
        present = [kind.labels(item.target) for item in stage.raw_items(block)]
        offsets = np.cumsum([0, *map(len, present)])
        labels = np.concatenate([np.zeros(0, np.int64), *present])
    else:
        from hfvision.render.box_kernels import distinct_labels

        offsets, values = list_parts(stage.facts(block, ["labels"])["labels"].cast(pa.list_(pa.int64())))
        offsets, labels = distinct_labels(values.to_numpy(), offsets, class_count)
    return BlockClasses(offsets.astype(np.int32), labels.astype(np.min_scalar_type(class_count)))


def balanced(stage: Stage, class_count: int, threshold: float | None, kind: TargetKind) -> Stage:
    """Repeat-factor sampling, with the classes counted over all the joined parts together."""
    found: dict[Stage, list[BlockClasses]] = {}
    counts = np.zeros(class_count, np.int64)
    total = 0
    for indexed, times in stage.pushed_to():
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

    def pick(indexed: Stage) -> Stage:
        return Subset(indexed, lambda block: _copies(found[indexed][block].last_by(ranks), factors, carried))

    return stage.push_down(pick)


def _copies(rarest: np.ndarray, factors: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """A sample gets the factor of its rarest class. What rounding leaves over goes to that class's next one."""
    copies = np.ones(len(rarest), np.int64)
    rows = np.flatnonzero((rarest >= 0) & (factors[rarest] > 1))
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


def filtered(stage: Stage, keep: InfoFunction | pc.Expression, metainfo: Metainfo) -> Stage:
    if not isinstance(keep, pc.Expression) and not callable(keep):
        raise TypeError(f"filter takes a function of info, or a pyarrow expression, not a {type(keep).__name__}.")
    condition = _Condition(keep, metainfo) if isinstance(keep, pc.Expression) else None

    def by_function(indexed: Stage, block: int) -> np.ndarray:
        return np.array(asked_of_each(keep, indexed, block, bool, "filter"), bool)

    def pick(indexed: Stage) -> Stage:
        require_index(indexed, "filter")
        return Subset(indexed, partial(condition or by_function, indexed))

    result = stage.push_down(pick)
    if condition and (unknown := condition.names - condition.found):
        known = sample_info(stage.raw_item(0, 0))
        raise ValueError(f"The samples have no field {min(unknown)!r}. {choices(min(unknown), known)}")
    return result


def asked_of_each(function: InfoFunction, stage: Stage, block: int, kind: Callable[[Any], Any], name: str) -> list[Any]:
    """What a user's function says of the info of each sample of a block, as `kind`."""
    answers = []
    for sample in stage.raw_items(block):
        info = sample_info(sample)
        try:
            answers.append(kind(function(info)))
        except Exception as error:
            name_sample(error, sample.key, name)
            raise
    return answers


class _Condition:
    """`names` are the fields that the expression needs, and `found` those that any sample has had so far."""

    def __init__(self, expression: pc.Expression, metainfo: Metainfo) -> None:
        self._expression = expression
        self._metainfo = metainfo
        self.names: set[str] = set()
        self.found: set[str] = set()

    def __call__(self, stage: Stage, block: int) -> np.ndarray:
        """A sample that lacks a field has null there, and a null result leaves it out."""
        is_kept = np.zeros(stage.block_sizes[block], bool)
        while len(is_kept):
            facts = self._facts(stage, block)
            self.found |= facts.keys()
            columns = {name: facts.get(name, pa.nulls(len(is_kept))) for name in self.names}
            try:
                rows = pa.table(columns | {"#row": np.arange(len(is_kept))}).filter(self._expression)["#row"]
            except (pa.ArrowException, TypeError) as error:
                if (absent := _ABSENT_FIELD.search(str(error))) and absent[1] not in self.names:
                    self.names.add(absent[1])
                    continue
                if self.names - facts.keys():
                    break
                raise ValueError(f"filter cannot work out {self._expression}: {str(error).splitlines()[0]}") from None
            is_kept[rows.to_numpy()] = True
            break
        return is_kept

    def _facts(self, stage: Stage, block: int) -> Facts:
        """With `classes`, and with `objects` as shards have that column."""
        labels = "label" if task_kind(self._metainfo).classifies == "image" else "labels"
        needs: dict[str, Collection[str]] = {"classes": [labels], "objects": _OBJECT_FIELDS.values()}
        facts = stage.facts(block, {need for name in self.names for need in needs.get(name, [name])})
        if "classes" in self.names and labels in facts:
            facts["classes"] = _class_names(facts[labels], self._metainfo)
        if "objects" in self.names and "boxes" in facts:
            facts["objects"] = _objects_column(facts)
        return facts


def _class_names(labels: pa.Array, metainfo: Metainfo) -> pa.Array:
    if pa.types.is_list(labels.type):
        offsets, values = list_parts(labels)
    else:
        offsets = np.cumsum([0, *labels.is_valid().to_pylist()], dtype=np.int32)
        values = labels.drop_null()
    return pa.ListArray.from_arrays(offsets, pa.array(metainfo.classes, pa.string()).take(values.cast(pa.int64())))


def _objects_column(facts: Facts) -> pa.Array:
    fields = {field: facts[name] for field, name in _OBJECT_FIELDS.items()}
    offsets, boxes = list_parts(fields["bbox"])
    xywh = np.array(boxes.flatten() if len(boxes) else [], np.float64).reshape(len(boxes), -1 if len(boxes) else 4)
    xywh[:, 2:4] -= xywh[:, :2]
    fields["bbox"] = pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(xywh[:, :4].ravel(), 4))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))
