"""The kinds that have no places in the image: labels, numbers, captions, and the frames of a clip."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from hfvision.data.item import (
    Clip,
    ImageWithCaptions,
    ImageWithLabel,
    ImageWithLabels,
    ImageWithSoftLabels,
    ImageWithValues,
    Item,
    Label,
)
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import Frames, Raster
from hfvision.render.collage import Layer
from hfvision.shards.schema import Row
from hfvision.targets.base import (
    GONE,
    BatchFields,
    Facts,
    ReadColumn,
    Relabeling,
    RowCounts,
    TargetKind,
    stored_extras,
    stored_image,
)
from hfvision.window import Size

NO_LABEL = -1


class Classification(TargetKind):
    item_class = ImageWithLabel
    column = "label"
    classifies = "image"

    def read_target(self, row: Row, metainfo: Metainfo) -> Label | None:
        if row["label"] is None or row["label"] < 0:
            return None
        return Label(row["label"], stored_extras(row, metainfo, "label"))

    def columns(self, item: Item[Any]) -> Row:
        return {"label": NO_LABEL if item.target is None else int(item.target)}

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        is_labelled = row["label"] is not None and row["label"] >= 0
        return RowCounts([row["label"]] if is_labelled else [], {"unlabelled": int(not is_labelled)})

    def facts(self, read: ReadColumn, names: Collection[str], metainfo: Metainfo) -> Facts | None:
        facts = super().facts(read, names, metainfo)
        if facts and "label" in facts:
            facts["label"] = pc.if_else(pc.less(facts["label"], 0), None, facts["label"])
        return facts

    def labels(self, target: Label | None) -> np.ndarray:
        return np.array([] if target is None else [target], np.int64)

    def relabel(self, target: Label | None, relabeling: Relabeling) -> Label | None:
        return None if target is None else target.replace(label=relabeling.labels[target.label])

    def info(self, item: Item[Any]) -> dict[str, Any]:
        if item.target is None:
            return super().info(item) | {"label": None, "classes": []}
        classes = item.metainfo.classes if item.metainfo else ()
        return super().info(item) | {"label": item.target.label, "classes": [classes[item.target]]}

    def drawn(self, target: Label | None, with_masks: bool = True) -> dict[str, Any]:
        return {} if target is None else {"text": target}

    def batch_fields(self, items: Sequence[Item[Any]], canvas: Size) -> BatchFields:
        labels = [NO_LABEL if item.target is None else item.target for item in items]
        return BatchFields({"labels": np.array(labels, np.int64)})


class Tagging(TargetKind):
    item_class = ImageWithLabels
    column = "labels"
    classifies = "tags"

    def read_target(self, row: Row, metainfo: Metainfo) -> Any:
        return row["labels"]

    def columns(self, item: Item[Any]) -> Row:
        return {"labels": item.target.tolist()}

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        return RowCounts(np.unique(row["labels"]).tolist(), {"unlabelled": int(not len(row["labels"]))})

    def labels(self, target: np.ndarray) -> np.ndarray:
        return target

    def relabel(self, target: np.ndarray, relabeling: Relabeling) -> np.ndarray:
        labels = relabeling.labels[target]
        return labels[labels != GONE]

    def info(self, item: Item[Any]) -> dict[str, Any]:
        classes = item.metainfo.classes if item.metainfo else ()
        names = [classes[label] for label in item.target] if classes else []
        return super().info(item) | {"labels": item.target, "classes": names}

    def drawn(self, target: np.ndarray, with_masks: bool = True) -> dict[str, Any]:
        return {"text": target.tolist()}

    def batch_fields(self, items: Sequence[Item[Any]], canvas: Size) -> BatchFields:
        if not (metainfo := items[0].metainfo) or not metainfo.classes:
            raise ValueError("A batch of several labels an image has a column for each class. Give classes=.")
        hot = np.zeros((len(items), len(metainfo.classes)), np.float32)
        for row, item in zip(hot, items, strict=True):
            row[item.target] = 1
        return BatchFields({"labels": hot})


class Regression(TargetKind):
    item_class: type[Any] = ImageWithValues
    column = "values"

    def read_target(self, row: Row, metainfo: Metainfo) -> Any:
        # JSON has null for NaN.
        return np.array(row["values"], np.float32)

    def columns(self, item: Item[Any]) -> Row:
        return {"values": item.target.tolist()}

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        return RowCounts(totals={"values": int(np.size(row["values"]))})

    def info(self, item: Item[Any]) -> dict[str, Any]:
        return super().info(item) | {"values": item.target.tolist()}

    def drawn(self, target: np.ndarray, with_masks: bool = True) -> dict[str, Any]:
        return {"text": np.array2string(target, precision=3, threshold=8)}

    def parts(self, target: np.ndarray) -> tuple[str, ...]:
        return (f"{len(target)} values" if target.ndim else "one value",)

    def batch_fields(self, items: Sequence[Item[Any]], canvas: Size) -> BatchFields:
        return BatchFields({"labels": np.stack([item.target for item in items])})

    def join(self, targets: Sequence[np.ndarray], layers: Sequence[Layer]) -> np.ndarray:
        """Average the values, weighted by how much of each image shows."""
        weights = [
            layer.opacity * math.prod(layer.window.size)
            - sum(over.opacity * math.prod(over.window.overlap(layer.window).size) for over in layers[number + 1 :])
            for number, layer in enumerate(layers)
        ]
        return np.average(targets, axis=0, weights=weights)


class SoftLabels(Regression):
    """What mixing makes of labels: a share for each class."""

    item_class = ImageWithSoftLabels
    classifies = "tags"

    def labels(self, target: np.ndarray) -> np.ndarray:
        return np.flatnonzero(target)

    def relabel(self, target: np.ndarray, relabeling: Relabeling) -> np.ndarray:
        kept = relabeling.labels != GONE
        return np.bincount(relabeling.labels[kept], target[kept], len(relabeling.new.classes))

    def info(self, item: Item[Any]) -> dict[str, Any]:
        return super().info(item) | {"labels": self.labels(item.target)}

    def drawn(self, target: np.ndarray, with_masks: bool = True) -> dict[str, Any]:
        return {"text": self.labels(target).tolist()}


class Captioning(TargetKind):
    item_class = ImageWithCaptions
    column = "captions"

    def read_target(self, row: Row, metainfo: Metainfo) -> list[str]:
        return list(row["captions"])

    def columns(self, item: Item[Any]) -> Row:
        return {"captions": list(item.target)}

    def info(self, item: Item[Any]) -> dict[str, Any]:
        return super().info(item) | {"captions": item.target}

    def drawn(self, target: list[str], with_masks: bool = True) -> dict[str, Any]:
        return {"text": target[0]} if target else {}

    def batch_fields(self, items: Sequence[Item[Any]], canvas: Size) -> BatchFields:
        return BatchFields({"captions": [item.target for item in items]})


class Video(TargetKind):
    item_class = Clip
    column = "frames"

    def read_image(self, row: Row, metainfo: Metainfo) -> Raster:
        return Frames([stored_image(frame, row, metainfo) for frame in row["frames"]])

    def read_target(self, row: Row, metainfo: Metainfo) -> None:
        return None

    def columns(self, item: Any) -> Row:
        return {"image": item.lazy_image.frames[0], "frames": list(item.lazy_image.frames)}

    def info(self, item: Item[Any]) -> dict[str, Any]:
        return super().info(item) | {"frames": item.lazy_image.shape[0]}
