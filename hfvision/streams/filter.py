"""`Stream.filter`: keeps the samples that meet a function of their info, or a pyarrow expression."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision.data.metainfo import Metainfo
from hfvision.errors import name_sample
from hfvision.streams.stages.base import (
    Change,
    Columns,
    Part,
    Stage,
    number_column,
    object_column,
    push_down,
    raw_items,
    require_index,
)
from hfvision.streams.stages.select import Subset
from hfvision.targets.base import GONE, TargetKind
from hfvision.targets.detection import list_parts
from hfvision.targets.registry import sample_info, task_kind

InfoFunction = Callable[[dict[str, Any]], Any]

_SAMPLES_FOR_NAMES = 256
_OBJECT_FIELDS = {"category": "labels", "area": "area", "iscrowd": "iscrowd", "bbox": "boxes"}
_NAMING_FIELDS = frozenset(("key", "source_key", "image_id", "window"))
_COMMON_FIELDS = _NAMING_FIELDS | {"height", "width", "label", "classes", "objects", *_OBJECT_FIELDS.values()}


def filter_stage(stage: Stage, keep: InfoFunction | pc.Expression, metainfo: Metainfo) -> Stage:
    if isinstance(keep, pc.Expression):
        return _filter_by_expression(stage, keep, metainfo)
    if not callable(keep):
        raise TypeError(f"filter takes a function of info, or a pyarrow expression, not a {type(keep).__name__}.")

    def is_kept(indexed: Stage, block: int) -> np.ndarray:
        change = indexed.traits.change

        def ask(info: Any) -> bool:
            return bool(keep(info if change <= Change.PIXELS else _GuardedInfo(info, change, metainfo)))  # type: ignore[arg-type]

        return np.array(ask_each_sample(ask, indexed, block, "filter"), bool)

    return _keep_samples(stage, is_kept)


def _keep_samples(stage: Stage, is_kept: Callable[[Stage, int], np.ndarray]) -> Stage:
    def keep_rows(part: Part) -> Stage:
        indexed = part.with_maps()
        require_index(indexed, "filter", Change.ANYTHING)
        return Subset(part.stage, partial(is_kept, indexed))

    return push_down(stage, keep_rows, beneath_maps=True)


def _check_unchanged(name: str, is_list: bool, change: Change, metainfo: Metainfo) -> None:
    """Refuse a field whose stored value may not be what the maps make of it."""
    if is_list and task_kind(metainfo).has_geometry:
        changed_from = Change.OBJECTS if name in ("labels", "classes", "iscrowd") else Change.COORDINATES
    else:
        changed_from = Change.COORDINATES if name in ("height", "width", "frames") else Change.ANYTHING
    if change >= changed_from and name not in _NAMING_FIELDS:
        raise ValueError(
            f"filter reads the stored {name!r}, which a map or a hook before it may change. Call filter before map, "
            "and give a hook's transform to that map."
        )


class _GuardedInfo(Mapping[str, Any]):
    """A sample's info that refuses the fields which the maps may change."""

    def __init__(self, info: dict[str, Any], change: Change, metainfo: Metainfo) -> None:
        self._info = info
        self._check = partial(_check_unchanged, change=change, metainfo=metainfo)

    def __getitem__(self, name: str) -> Any:
        self._check(name, isinstance(self._info.get(name), np.ndarray | list))
        return self._info[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._info)

    def __len__(self) -> int:
        return len(self._info)


def ask_each_sample(function: InfoFunction, stage: Stage, block: int, method: str) -> list[Any]:
    """Call a user's function on the info of each sample of a block. An error names the sample and the `method`."""
    answers = []
    for sample in raw_items(stage, block):
        info = sample_info(sample)
        try:
            answers.append(function(info))
        except Exception as error:
            name_sample(error, sample.key, method)
            raise
    return answers


def _filter_by_expression(stage: Stage, expression: pc.Expression, metainfo: Metainfo) -> Stage:
    """Try the common fields, and then the dataset's own too. An expression does not list those that it needs."""
    condition = _Condition(expression, _COMMON_FIELDS, metainfo)
    if (result := condition.apply(stage)) is not None:
        return result
    known: dict[str, Any] = {}

    def note_fields(part: Part) -> Stage:
        for position in range(min(part.stage.length, _SAMPLES_FOR_NAMES)):
            known.update(sample_info(part.stage.raw_item(position, 0)))
        return part.stage

    push_down(stage, note_fields, beneath_maps=True)
    condition = _Condition(expression, _COMMON_FIELDS | known.keys(), metainfo)
    if (result := condition.apply(stage)) is None:
        raise ValueError(f"filter cannot work out {expression}: {condition.fault} The fields are {', '.join(known)}.")
    return result


class _Condition:
    """An expression over those of the `known` fields that its text mentions."""

    def __init__(self, expression: pc.Expression, known: Collection[str], metainfo: Metainfo) -> None:
        self._expression = expression
        self._metainfo = metainfo
        self._names = {name for name in known if re.search(rf'(?<![\w"]){re.escape(name)}(?![\w"])', str(expression))}
        self._unseen = set(self._names)
        self._has_worked = False
        self.fault = ""

    def apply(self, stage: Stage) -> Stage | None:
        """Filter a stage. Return None, and set `fault`, if the fields are not enough for the expression."""
        try:
            result = _keep_samples(stage, self._is_kept)
        except (pa.ArrowException, TypeError) as error:
            self.fault = f"{str(error).splitlines()[0]}."
            return None
        if stage.length and (self._unseen or not self._has_worked):
            self.fault = f"No sample has {' and '.join(map(repr, sorted(self._unseen or self._names)))}."
            return None
        return result

    def _is_kept(self, stage: Stage, block: int) -> np.ndarray:
        """Evaluate a block. A sample that lacks a field has null there, and a null result leaves it out."""
        is_kept = np.zeros(stage.block_sizes[block], bool)
        if not len(is_kept):
            return is_kept
        found = self._columns(stage, block)
        columns = {name: found.get(name, pa.nulls(len(is_kept))) for name in self._names}
        for name, column in columns.items():
            _check_unchanged(name, pa.types.is_nested(column.type), stage.traits.change, self._metainfo)
        lacks_some = bool(self._names - found.keys())
        self._unseen -= found.keys()
        # The text may mention a name that is no field of the expression, so the nulls come second.
        for table in (found, columns) if lacks_some else (found,):
            try:
                rows = pa.table(table | {"#row": np.arange(len(is_kept))}).filter(self._expression)["#row"]
            except (pa.ArrowException, TypeError):
                if not lacks_some:  # otherwise the nulls may be to blame, which most functions refuse
                    raise
                continue
            if table is found:
                self._unseen.clear()
            self._has_worked = True
            is_kept[rows.to_numpy()] = True
            break
        return is_kept

    def _columns(self, stage: Stage, block: int) -> Columns:
        """Read the fields, with `classes` made of the labels, and `objects` in the form that shards have."""
        labels = "label" if task_kind(self._metainfo).classifies == "image" else "labels"
        needs: dict[str, Collection[str]] = {"classes": [labels], "objects": _OBJECT_FIELDS.values()}
        columns = stage.columns(block, {need for name in self._names for need in needs.get(name, [name])})
        if "classes" in self._names and labels in columns:
            columns["classes"] = _class_names(columns[labels], self._metainfo)
        if "objects" in self._names and "boxes" in columns:
            columns["objects"] = _objects_column(columns)
        return columns


def _class_names(labels: pa.Array, metainfo: Metainfo) -> pa.Array:
    if pa.types.is_list(labels.type):
        offsets, values = list_parts(labels)
    else:
        offsets = np.cumsum([0, *labels.is_valid().to_pylist()], dtype=np.int32)
        values = labels.drop_null()
    return pa.ListArray.from_arrays(offsets, pa.array(metainfo.classes, pa.string()).take(values.cast(pa.int64())))


def _objects_column(columns: Columns) -> pa.Array:
    fields = {field: columns[name] for field, name in _OBJECT_FIELDS.items()}
    offsets, boxes = list_parts(fields["bbox"])
    xywh = np.array(boxes.flatten() if len(boxes) else [], np.float64).reshape(len(boxes), -1 if len(boxes) else 4)
    xywh[:, 2:4] -= xywh[:, :2]
    fields["bbox"] = pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(xywh[:, :4].ravel(), 4))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def without_gone(stage: Stage, kind: TargetKind) -> Stage:
    """Keep the labelled images, or the crops of single objects, whose class is still there."""
    require_index(stage, "select_classes")
    if kind.classifies == "image":
        return Subset(stage, lambda block: number_column(stage, block, "label") != GONE)
    return Subset(stage, lambda block: np.diff(object_column(stage, block, "labels")[0]) > 0)
