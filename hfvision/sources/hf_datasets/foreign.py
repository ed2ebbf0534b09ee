"""The rows of a dataset that others made: an image with objects, a mask or a label."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
from datasets import Dataset, Features, Value

from hfvision.codecs.encoded import Encoded, checksum
from hfvision.codecs.losses import file_losses, picture_losses
from hfvision.errors import DataError, FirstCases, warn
from hfvision.formats.records.findings import counting, remark
from hfvision.formats.records.inspection import inspect_objects
from hfvision.formats.records.mask_files import MASKS_PROBED, black_and_white, value_counts
from hfvision.formats.records.semantic import MaskRules
from hfvision.items.metainfo import Metainfo, with_classes
from hfvision.shards.schema import Row, image_features, object_features
from hfvision.sources.hf_datasets.images import ForeignMask, row_image
from hfvision.sources.hf_datasets.labels import Labels, find_labels
from hfvision.sources.hf_datasets.layout import Layout, object_fields
from hfvision.sources.hf_datasets.objects import ForeignObjects, scalar_type
from hfvision.targets.base import KNOWN_COLUMNS

_KEYS = ("key", "__key__", "image_id")
_ROWS_INSPECTED = 100


class ForeignRows:
    """`splits` are all that must share one numbering of the classes. An iterable dataset has none to search.

    `earlier` is the metainfo of one of our datasets whose columns have been changed.
    """

    def __init__(
        self, features: Features, layout: Layout, splits: Sequence[Dataset] = (), earlier: Metainfo | None = None
    ) -> None:
        self._image = layout.image_column(features)
        self._role, self._target = role, target = layout.target_column(features, self._image)
        # A test split may have no annotations.
        splits = [split for split in splits if target in split.features]
        kinds = [split.features[target] for split in splits] or [features.get(target)]
        if role == "mask":
            self._rules = MaskRules(tuple(layout.classes or ()))
            self.metainfo = self._rules.metainfo()
            if splits and self.metainfo.ignore_index == 255:
                _warn_if_black_and_white(splits[0], target, len(self.metainfo.classes))
        elif role == "objects":
            if not (fields := object_fields(features[target])):
                raise DataError(f"{target!r} is neither a dict of lists nor a list of dicts, so it holds no objects.")
            if layout.box_format is None and _has_our_columns(features):
                layout = replace(layout, box_format="xywh")
            category = layout.choose("category", fields)
            kinds = [object_fields(kind).get(category) for kind in kinds]
            labels = find_labels(category, kinds, layout.classes, _scan(splits, target, category))
            self._objects = ForeignObjects(fields, layout, category, labels)
            self.metainfo = with_classes("detection", labels.classes, **_source_ids(labels.classes, earlier))
        else:
            scan, stated = _scan(splits, target, None), layout.classes
            self._labels = find_labels(target, kinds, stated, scan) if target else Labels(stated or ())
            self.metainfo = with_classes("classification", self._labels.classes)
        # A label holds at any size, and such datasets often list the size from before they were shrunk.
        self._has_sizes = role != "label" and all(isinstance(features.get(n), Value) for n in ("height", "width"))
        taken = KNOWN_COLUMNS | {self._image, target, "__key__", "__url__", "label"}
        self._extras = [name for name in features if name not in taken and scalar_type(features[name]) is not None]
        if lost := [name for name in features if name not in taken and name not in self._extras]:
            warn(f"Left out the columns {', '.join(lost)}: only single numbers and text become extras.")
        self._remarks, self._inspected = FirstCases(), 0

    def row(self, values: Mapping[str, Any], where: str) -> Row:
        key = next((str(values[name]) for name in _KEYS if values.get(name) is not None), None)
        where = where if key is None else f"{where} ({key!r})"
        image = row_image(values[self._image], f"The image in {where}")
        if key is None:
            # Unlike a row number, this is the same after a shuffle, and where the dataset can only be iterated.
            key = f"{checksum((image.data if isinstance(image, Encoded) else image.to_array()).data):016x}"
        height, width = image.size
        if self._has_sizes and (values["height"], values["width"]) != image.size:
            raise DataError(
                f"The image in {where} is {width}x{height}, but its row says {values['width']}x{values['height']}. If "
                "the annotations fit the image as it is, remove the columns height and width."
            )
        row = {"key": key, "image": image, "height": height, "width": width, "image_id": values.get("image_id")}
        target = None if self._target is None else values[self._target]
        if self._role == "objects":
            row["objects"] = self._objects(target, image.size, f"The {where}")
        elif self._role == "mask":
            row["semantic"] = ForeignMask(target, f"The mask in {where}", self._rules)
        else:
            row["label"] = self._label(target, where)
        if self._inspected < _ROWS_INSPECTED:
            self._inspect(row, values[self._image], where)
        return row | {name: values.get(name) for name in self._extras}

    def _inspect(self, row: Row, image: Any, where: str) -> None:
        """As a build does, but only the first rows, since these are read again in every epoch."""
        self._inspected += 1
        name = f"The image in {where}"
        data = row["image"].data.tobytes() if isinstance(row["image"], Encoded) else None
        losses = picture_losses(image, name) if isinstance(image, PIL.Image.Image) else []
        with counting(self._remarks):
            for loss in file_losses(data, name) if data else losses:
                remark("lost_pixels", name, f"{name} {loss}.", loss)
            inspect_objects(row, lambda number: f"Object {number} in {where}")

    def column(self, name: str, read: Callable[[str], pa.Array]) -> pa.Array | None:
        """None if it is known only from the rows."""
        if name == "label" and self._role == "label" and self._target:
            values = enumerate(read(self._target).to_pylist())
            return pa.array([self._label(value, f"row {number}") for number, value in values], pa.int64())
        return read(name) if name in ("height", "width") and self._has_sizes else None

    def _label(self, value: Any, where: str) -> int:
        return -1 if value is None or value == -1 else self._labels(value, f"The {where}")


def _source_ids(classes: Sequence[str], earlier: Metainfo | None) -> dict[str, Any]:
    if earlier and earlier.classes == tuple(classes):
        return {"category_ids": earlier.category_ids, "unknown": tuple(set(earlier.unknown) & {"category_ids"})}
    return {"unknown": ("category_ids",)}


def read_column(dataset: Dataset, name: str) -> pa.Array:
    return dataset.with_format("arrow").select_columns(name)[:][name].combine_chunks()


def _warn_if_black_and_white(dataset: Dataset, column: Any, class_count: int) -> None:
    counts = []
    for value in dataset.with_format("arrow").select_columns(column)[:MASKS_PROBED][column].to_pylist():
        with suppress(ValueError):  # its row will tell
            given = np.array(value) if isinstance(value, list) else value
            counts.append(value_counts(ForeignMask(given, column, MaskRules()).to_plane()))
    if how := black_and_white(counts, class_count):
        warn(
            f"The first masks in {column!r} {how}, and 255 marks pixels of no class. If white is the foreground, make "
            f"it 1: dataset.map(lambda row: {{{column!r}: row[{column!r}].convert('L').point(lambda v: v > 127)}})."
        )


def _scan(splits: Sequence[Dataset], column: Any, field: str | None) -> Callable[[], list[set[Any]]] | None:
    return partial(_distinct, splits, column, field) if splits else None


def _distinct(splits: Sequence[Dataset], column: str, field: str | None) -> list[set[Any]]:
    found = []
    for split in splits:
        values = read_column(split, column)
        while pa.types.is_nested(values.type):
            parts = values.flatten()
            values = parts[values.type.get_field_index(field)] if pa.types.is_struct(values.type) else parts
        found.append(set(values.unique().to_pylist()))
    return found


def _has_our_columns(features: Features) -> bool:
    """`to_iterable_dataset` drops the metainfo, but our exact schema still states the format of its boxes."""
    ours, objects = image_features(), features.get("objects")
    fields = {name: field for name, field in object_features(["any"]).items() if name not in ("id", "category")}
    return (
        all(features.get(name) == ours[name] for name in ("key", "height", "width"))
        and isinstance(objects, dict)
        and all(objects.get(name) == field for name, field in fields.items())
    )
