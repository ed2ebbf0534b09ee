"""The `objects` column of a dataset that others made."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from datasets import ClassLabel, Value

from hfvision.errors import DataError, warn
from hfvision.formats.coco.segmentation import StoredMask, parse_segmentation
from hfvision.sources.hf_datasets.labels import Labels
from hfvision.sources.hf_datasets.layout import BOX_FORMATS, Layout
from hfvision.targets.base import KNOWN_FIELDS
from hfvision.window import Size

# A normalised box may reach somewhat beyond its image.
_LARGEST_SHARE = 2


def scalar_type(feature: Any) -> np.dtype | None:
    """The dtype of a number or string field. Other fields might be geometry, which transforms would not move."""
    kind = feature.dtype if isinstance(feature, ClassLabel | Value) else ""
    if kind.endswith("string"):
        return np.dtype(str)
    return np.dtype(kind) if kind.startswith(("int", "uint", "float", "bool")) else None


class ForeignObjects:
    """`fields` are the features of one object."""

    def __init__(self, fields: Mapping[str, Any], layout: Layout, bbox: str, category: str, labels: Labels) -> None:
        self._bbox, self._category, self._labels = bbox, category, labels
        if layout.box_format is None:
            raise DataError(
                f"The boxes in {self._bbox!r} do not tell their format, and hfvision does not guess it. Give "
                f"box_format={' or '.join(map(repr, BOX_FORMATS))}, and normalized_boxes=True if they run from 0 to 1."
            )
        self._format, self._normalized = layout.box_format, layout.normalized_boxes
        self._others = {
            name: kind
            for name, feature in fields.items()
            if name not in KNOWN_FIELDS | {category, "segmentation"} and (kind := scalar_type(feature)) is not None
        }
        self._masks = [name for name in ("segmentation", "rle", "polygons") if name in fields]
        # An area beside normalised boxes may be in either unit.
        self._has_area = "area" in fields and not self._normalized
        self._fields = [self._bbox, category, *self._others, *self._masks, *fields.keys() & {"area", "iscrowd"}]
        if lost := fields.keys() & {"keypoints", "corners"}:
            warn(f"The objects' {min(lost)} are left out: they are read only from a dataset with hfvision's metainfo.")
        if lost := fields.keys() - self._fields - {"keypoints", "corners", "area"}:
            warn(f"Left out the objects' {', '.join(sorted(lost))}: only single numbers and text become extras.")

    def __call__(self, value: Any, size: Size, where: str) -> dict[str, Any]:
        """Convert a row's objects to hfvision's columns, with xywh boxes in pixels."""
        given = self._by_field(value, where)
        boxes = self._boxes(given[self._bbox], size, where)
        objects: dict[str, Any] = {
            "bbox": boxes,
            "category": [self._labels(own, where) for own in given[self._category]],
            "iscrowd": [int(own or 0) for own in given.get("iscrowd", [0] * len(boxes))],
        }
        areas = list(given["area"]) if self._has_area else [None] * len(boxes)
        if self._masks:
            masks = [_mask(forms, size, where) for forms in zip(*(given[name] for name in self._masks), strict=True)]
            objects |= {"polygons": [mask.polygons for mask in masks], "rle": [mask.rle for mask in masks]}
            for number, mask in enumerate(masks):
                if areas[number] is None and (measured := mask.measure(size)):
                    areas[number] = measured[1]
        objects["area"] = [box[2] * box[3] if area is None else area for area, box in zip(areas, boxes, strict=True)]
        for name, kind in self._others.items():
            objects[name] = np.array(given[name], object if any(own is None for own in given[name]) else kind)
        return objects

    def _by_field(self, value: Any, where: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            return {name: [own.get(name) for own in value or ()] for name in self._fields}
        count = 0 if value.get(self._bbox) is None else len(value[self._bbox])
        given = {name: [None] * count if value.get(name) is None else value[name] for name in self._fields}
        for name, values in given.items():
            if len(values) != count:
                raise DataError(f"{where} has {count} boxes, but {len(values)} of {name!r}. Correct the row.")
        return given

    def _boxes(self, values: Any, size: Size, where: str) -> np.ndarray:
        try:
            given = np.array(values, np.float64).reshape(len(values), 4)
        except (TypeError, ValueError):
            given = np.full((1, 4), np.nan)
        if not np.isfinite(given).all():
            raise DataError(f"{where} has a box that is not four numbers, among {values}. Correct the row.")
        if self._normalized and (given > _LARGEST_SHARE).any():
            raise DataError(f"{where} has boxes that reach {given.max()}, so they are not normalised. Leave that out.")
        if not self._normalized and (given <= 1).all() and (given % 1).any():
            warn("All boxes of a row lie within one pixel. If they run from 0 to 1, give normalized_boxes=True.")
        boxes = given * (size[::-1] * 2 if self._normalized else 1)
        if self._format == "xyxy":
            boxes[:, 2:] -= boxes[:, :2]
        elif self._format == "cxcywh":
            boxes[:, :2] -= boxes[:, 2:] / 2
        if (inverted := (boxes[:, 2:] < 0).any(axis=1)).any():
            raise DataError(
                f"{where} has the box {given[inverted][0].tolist()}, which as {self._format} has a negative size. "
                "Check box_format, or correct the row."
            )
        return boxes


def _mask(forms: tuple[Any, ...], size: Size, where: str) -> StoredMask:
    """From the first of an object's fields that is not empty. Text is COCO's RLE string, or else JSON."""
    value = next((form for form in forms if form is not None and len(form)), None)
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value, type=list | dict | None)
        except msgspec.DecodeError:
            value = {"counts": value}
    try:
        return parse_segmentation(msgspec.Raw(msgspec.json.encode(value, enc_hook=lambda array: array.tolist())), size)
    except ValueError as error:
        raise DataError(f"{where} has an object that cannot be read: {error}. Correct the row.") from None
