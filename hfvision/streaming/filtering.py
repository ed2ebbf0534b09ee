"""Keeps the samples for which a function, or an Arrow expression, is true."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hfvision.errors import choices, name_sample
from hfvision.items.metainfo import Metainfo
from hfvision.streaming.sampling import require_index
from hfvision.streaming.stages.base import Stage
from hfvision.streaming.stages.subsets import Subset
from hfvision.targets.base import Facts
from hfvision.targets.object_facts import list_parts
from hfvision.targets.table import sample_info, task_kind

InfoFunction = Callable[[dict[str, Any]], Any]

# An expression does not list its fields, but Arrow names the first that a table lacks.
_ABSENT_FIELD = re.compile(r"No match for (?:FieldRef\.Nested\()?FieldRef\.Name\((.*?)\)(?: in | FieldRef)")
_OBJECT_FIELDS = {"category": "labels", "area": "area", "iscrowd": "iscrowd", "bbox": "boxes"}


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
        self._expression, self._metainfo = expression, metainfo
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
        offsets, values = np.cumsum([0, *labels.is_valid().to_pylist()], dtype=np.int32), labels.drop_null()
    return pa.ListArray.from_arrays(offsets, pa.array(metainfo.classes, pa.string()).take(values.cast(pa.int64())))


def _objects_column(facts: Facts) -> pa.Array:
    fields = {field: facts[name] for field, name in _OBJECT_FIELDS.items()}
    offsets, boxes = list_parts(fields["bbox"])
    xywh = np.array(boxes.flatten() if len(boxes) else [], np.float64).reshape(len(boxes), -1 if len(boxes) else 4)
    xywh[:, 2:4] -= xywh[:, :2]
    fields["bbox"] = pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(xywh[:, :4].ravel(), 4))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))
