"""For each role of a column that others made: from its values to the target of one of our rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, Value

from hfvision.errors import DataError, warn
from hfvision.formats.records.mask_files import MASKS_PROBED, black_and_white, value_counts
from hfvision.formats.records.semantic import MaskRules
from hfvision.items.metainfo import Metainfo, with_classes
from hfvision.shards.schema import Row, image_features, object_features
from hfvision.sources.hf_datasets.images import ForeignMask
from hfvision.sources.hf_datasets.labels import Labels, find_labels
from hfvision.sources.hf_datasets.layout import Layout
from hfvision.sources.hf_datasets.objects import ForeignObjects
from hfvision.sources.hf_datasets.paths import feature_at, value_at
from hfvision.sources.hf_datasets.roles import TOP_LEVEL, Target, choose_field, fields_of_objects
from hfvision.window import Size


class ForeignTarget:
    """`splits` are all that must share one numbering of the classes. What can only be iterated has none to search.

    With `grows`, names of classes are then numbered as they come.

    Attributes:
        used: The columns and paths that it reads.
    """

    task: str
    has_geometry = False

    def __init__(
        self, column: str | None, features: Features, layout: Layout, splits: Sequence[Dataset], grows: bool
    ) -> None:
        self.column, self._features, self._layout, self._grows = column, features, layout, grows
        self.used = {column} if column else set()
        # A test split may have no annotations.
        self._splits = [
            own for own in splits if column == TOP_LEVEL or feature_at(own.features, column or "") is not None
        ]
        self.labels = Labels(layout.classes or ())
        self._prepare()

    def _prepare(self) -> None:
        if self._layout.classes is not None:
            raise ValueError(f"{self.column!r} is read for {self.task}, which has no classes. Leave out classes=.")

    @property
    def metainfo(self) -> Metainfo:
        return with_classes(self.task, self.labels.classes)

    def value(self, values: Mapping[str, Any]) -> Any:
        return None if self.column is None else value_at(values, self.column)

    def columns(self, value: Any, size: Size, where: str) -> Row:
        raise NotImplementedError

    def _find_labels(self, path: str, name: str, in_lists: bool) -> Labels:
        kinds = [feature_at(own, path) for own in [split.features for split in self._splits] or [self._features]]
        kinds = [getattr(kind, "feature", kind) if in_lists else kind for kind in kinds]
        kinds = [kind or Value("null") for kind in kinds]  # a field of objects where there are none
        scan = partial(_distinct, self._splits, path) if self._splits else None
        return find_labels(name, kinds, self._layout.classes, scan, self._grows)


class LabelTarget(ForeignTarget):
    task = "classification"

    def _prepare(self) -> None:
        if self.column:
            self.labels = self._find_labels(self.column, self.column, in_lists=False)

    def columns(self, value: Any, size: Size, where: str) -> Row:
        return {"label": self.label(value, where)}

    def label(self, value: Any, where: str) -> int:
        return -1 if value is None or (isinstance(value, int) and value == -1) else self.labels(value, f"The {where}")


class _Tags(ForeignTarget):
    task = "multilabel"

    def _prepare(self) -> None:
        self.labels = self._find_labels(str(self.column), str(self.column), in_lists=True)
        self._lists_seen: set[tuple[int, ...]] = set()

    def columns(self, value: Any, size: Size, where: str) -> Row:
        labels = [self.labels(own, f"The {where}") for own in _listed(value)]
        if len(labels) > len(set(labels)) and not isinstance(value[0], str) and max(labels) <= 1:
            raise DataError(
                f"The {where} has the labels {labels}, which look like a 0 or 1 for each class. Take them as they "
                f"are with columns={{'values': {self.column!r}}}, or list the classes that the image has."
            )
        if len(self._lists_seen) < 3:
            self._lists_seen.add(() if any(isinstance(own, str) for own in _listed(value)) else tuple(labels))
            if self._lists_seen == {(0, 1), (1, 0)}:
                warn(
                    f"The rows have [0, 1] or [1, 0] in {self.column!r}, which gives each image both classes. If that "
                    f"is a 0 or 1 for each class, take them as they are with columns={{'values': {self.column!r}}}."
                )
        return {"labels": np.unique(np.array(labels, np.int64))}


class _Values(ForeignTarget):
    task = "regression"

    def columns(self, value: Any, size: Size, where: str) -> Row:
        with suppress(TypeError, ValueError):
            if value is not None and (values := np.array(value, np.float32)).ndim <= 1:
                return {"values": values}
        raise DataError(f"The {where} has {value!r:.80} as {self.column}, which is no number nor a list. Correct it.")


class _Captions(ForeignTarget):
    task = "captioning"

    def columns(self, value: Any, size: Size, where: str) -> Row:
        if not all(isinstance(own, str) for own in _listed(value)):
            raise DataError(
                f"The {where} has {value!r:.80} as {self.column}, which is no text. Name the text in it, as in "
                f"columns={{'captions': '{self.column}.NAME'}}."
            )
        return {"captions": _listed(value)}


class _Masks(ForeignTarget):
    has_geometry = True

    def _prepare(self) -> None:
        self._rules = MaskRules(tuple(self._layout.classes or ()))
        if self._splits and self._rules.ignore_index == 255:
            _warn_if_black_and_white(self._splits[0], str(self.column), len(self._rules.classes))

    @property
    def metainfo(self) -> Metainfo:
        return self._rules.metainfo()

    def columns(self, value: Any, size: Size, where: str) -> Row:
        return {"semantic": ForeignMask(value, f"The mask in {where}", self._rules)}


class _Objects(ForeignTarget):
    task = "detection"
    has_geometry = True

    def _prepare(self) -> None:
        column, layout = str(self.column), self._layout
        if not (fields := fields_of_objects(self._features, column, layout)):
            raise DataError(f"{column!r} is neither a dict of lists nor a list of dicts, so it holds no objects.")
        if layout.box_format is None and _has_our_columns(self._features):
            layout = replace(layout, box_format="xywh")
        bbox, category = (choose_field(layout, role, fields, column) for role in ("bbox", "category"))
        prefix = "" if column == TOP_LEVEL else f"{column}."
        self.used |= {prefix + name for name in fields}
        self.labels = self._find_labels(prefix + category, category, in_lists=True)
        self._objects = ForeignObjects(fields, layout, bbox, category, self.labels)

    def value(self, values: Mapping[str, Any]) -> Any:
        return values if self.column == TOP_LEVEL else super().value(values)

    def columns(self, value: Any, size: Size, where: str) -> Row:
        return {"objects": self._objects(value, size, f"The {where}")}


def foreign_target(
    target: Target, features: Features, layout: Layout, splits: Sequence[Dataset], grows: bool
) -> ForeignTarget:
    kinds: dict[str, type[ForeignTarget]] = {
        "label": LabelTarget,
        "labels": _Tags,
        "values": _Values,
        "captions": _Captions,
        "mask": _Masks,
        "objects": _Objects,
    }
    return kinds[target.role](target.column, features, layout, splits, grows)


def read_column(dataset: Dataset, path: str) -> pa.Array:
    """The lists on the way to a field are flattened."""
    name = next(own for own in sorted(dataset.column_names, key=len, reverse=True) if f"{path}.".startswith(f"{own}."))
    values = dataset.with_format("arrow").select_columns(name)[:][name].combine_chunks()
    for field in filter(None, path.removeprefix(name).split(".")):
        while not pa.types.is_struct(values.type):
            values = values.flatten()
        values = values.flatten()[values.type.get_field_index(field)]
    return values


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _distinct(splits: Sequence[Dataset], path: str) -> list[set[Any]]:
    found = []
    for split in splits:
        values = read_column(split, path)
        while pa.types.is_nested(values.type):
            values = values.flatten()
        found.append(set(values.unique().to_pylist()))
    return found


def _warn_if_black_and_white(dataset: Dataset, column: Any, class_count: int) -> None:
    counts = []
    for value in dataset.with_format("arrow").select_columns(column)[:MASKS_PROBED][column].to_pylist():
        with suppress(ValueError):  # the error is raised when its row is read
            given = np.array(value) if isinstance(value, list) else value
            counts.append(value_counts(ForeignMask(given, column, MaskRules()).to_plane()))
    if how := black_and_white(counts, class_count):
        warn(
            f"The first masks in {column!r} {how}, and 255 marks pixels of no class. If white is the foreground, make "
            f"it 1: dataset.map(lambda row: {{{column!r}: row[{column!r}].convert('L').point(lambda v: v > 127)}})."
        )


def _has_our_columns(features: Features) -> bool:
    """`to_iterable_dataset` drops the metainfo, but our exact schema still states the format of its boxes."""
    ours, objects = image_features(), features.get("objects")
    fields = {name: field for name, field in object_features(["any"]).items() if name not in ("id", "category")}
    return (
        all(features.get(name) == ours[name] for name in ("key", "height", "width"))
        and isinstance(objects, dict)
        and all(objects.get(name) == field for name, field in fields.items())
    )
