"""The stage that makes a sample of each object."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from hfvision.items import rotated
from hfvision.items.item import ImageWithBoxes, ImageWithLabel, ImageWithRotatedBoxes, Item, Label
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import Objects, objects_of
from hfvision.pipeline.operations import apply_operations
from hfvision.render.matrices import enclosing_window, scale_and_shift
from hfvision.render.warps import Warp
from hfvision.streaming.stages.base import Stage, Table
from hfvision.streaming.stages.parts import ImageParts
from hfvision.targets.object_facts import list_parts
from hfvision.targets.table import sample_kind
from hfvision.window import Size, Window


@dataclass(frozen=True)
class CropRules:
    """The arguments of `Stream.objects`."""

    size: Size
    padding: float
    as_label: bool

    def metainfo(self, before: Metainfo) -> Metainfo:
        task = "classification" if self.as_label else "detection" if before.task == "segmentation" else before.task
        return before if task == before.task else msgspec.structs.replace(before, task=task)


class ObjectCrops(ImageParts):
    gives_single_objects = True

    def __init__(self, parent: Stage, rules: CropRules) -> None:
        self._rules = rules
        if parent.length:
            _objects(parent.raw_item(0, 0))
        super().__init__(parent)

    @property
    def identity(self) -> list[Any]:
        return ["objects", self._rules.size, self._rules.padding, self.parent.identity]

    def table(self, block: int, columns: Sequence[str]) -> Table:
        table = super().table(block, [name for name in columns if name != "label"])
        if "label" in columns:
            table["label"] = self._listed(block, "labels")[1][self._listed(block, "iscrowd")[1] == 0]
        return {name: table[name] for name in columns}

    def _count_parts(self, block: int, sizes: np.ndarray) -> np.ndarray:
        offsets, iscrowd = self._listed(block, "iscrowd")
        return np.diff(np.concatenate(([0], (iscrowd == 0).cumsum()))[offsets]).astype(np.int32)

    def _listed(self, block: int, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The offsets of the images of a block, and that field of all their objects."""
        lists = self.parent.facts(block, [name])[name] if self.parent.block_sizes[block] else pa.array([])
        offsets, values = list_parts(lists.cast(pa.list_(pa.int64())))
        return offsets, values.to_numpy()

    def _parts(self, image: int, item: Item[Any]) -> list[int]:
        return np.flatnonzero(_objects(item).iscrowd == 0).tolist()

    def _pixels_read(self, item: Item[Any], parts: Sequence[int]) -> float:
        (height, width), boxes = self._rules.size, _objects(item).boxes[list(parts)]
        bounds = boxes if boxes.shape[1] == 4 else rotated.upright_bounds(boxes)
        scales = ((bounds[:, 2:] - bounds[:, :2]) / (width, height)).max(axis=1) * self._rules.padding
        return float(np.minimum(scales**2 * height * width, math.prod(item.size)).sum())

    def _cut(self, item: Item[Any], part: int) -> Item[Any]:
        (height, width), own = self._rules.size, _objects(item)[part]
        is_upright = own.boxes.shape[1] == 4
        left, top, right, bottom = (own.boxes if is_upright else rotated.upright_bounds(own.boxes))[0].tolist()
        scale = min(width / (right - left), height / (bottom - top)) / self._rules.padding
        left, top = (left + right - width / scale) / 2, (top + bottom - height / scale) / 2
        around = enclosing_window((left, top, left + width / scale, top + height / scale))
        details: dict[str, Any] = item.details() | {
            "key": f"{item.key}@{part}",
            "source_key": item.key,
            "window": around.overlap(Window.whole(item.size)),
            "metainfo": item.metainfo and self._rules.metainfo(item.metainfo),
        }
        extras = sample_kind(item).image_extras(item.target)
        if self._rules.as_label:
            fields = {name: value[0].tolist() for name, value in own.object_fields().items() if name in own.extras}
            crop: Item[Any] = ImageWithLabel(item.lazy_image, Label(own.labels[0], extras | fields), **details)
        else:
            target: Any = own.replace(extras=own.extras | extras)
            crop = (ImageWithBoxes if is_upright else ImageWithRotatedBoxes)(item.lazy_image, target, **details)
        return apply_operations(
            crop, [Warp(scale_and_shift(scale, scale, -left * scale, -top * scale), (height, width))]
        )


def _objects(item: Item[Any]) -> Objects:
    if (objects := objects_of(item.target)) is None:
        raise ValueError(f"objects needs images with boxes, and {item.key!r} has none.")
    return objects
