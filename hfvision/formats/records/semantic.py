"""Semantic masks for rows: brought into the dataset's label space, and stored as grey PNG."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from datasets import Image

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.matching.pairing import Pair
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.images import ExifOrientation, Sample, encode_png, image_records
from hfvision.formats.records.mask_files import VALUES, read_mask, read_picture
from hfvision.items.metainfo import IGNORE_INDEX, Color, Metainfo, with_classes
from hfvision.items.rasters import present_values, renumber
from hfvision.shards.schema import Row, image_features
from hfvision.window import Size


@dataclass(frozen=True)
class MaskRules:
    """How the values of a dataset's masks become labels. Without `classes`, any value is one.

    `reduce_zero_label` comes first: 0 becomes the ignore index, which itself stays, and other values drop by 1.
    Then `label_map` changes the values that it lists, all at once. `void` is the source's value for no class.
    With `threshold`, a pixel of at least that brightness is class 1, and any other class 0.
    """

    classes: tuple[str, ...] = ()
    palette: tuple[Color, ...] = ()
    reduce_zero_label: bool = False
    label_map: Mapping[int, int] | None = None
    void: int | None = None
    threshold: int | None = None

    @property
    def ignore_index(self) -> int:
        return IGNORE_INDEX if len(self.classes) <= IGNORE_INDEX else VALUES - 1

    def metainfo(self) -> Metainfo:
        label_map = None if self.label_map is None else dict(self.label_map)
        facts = {"reduce_zero_label": self.reduce_zero_label, "label_map": label_map, "ignore_index": self.ignore_index}
        return with_classes("segmentation", self.classes, self.palette, **facts)

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.arange(VALUES, dtype=np.uint16)
        if self.reduce_zero_label:
            table -= 1
            table[[0, self.ignore_index]] = self.ignore_index
        if self.void is not None:
            table[self.void] = self.ignore_index
        mapping = np.arange(VALUES, dtype=np.uint16)
        mapping[list(self.label_map or ())] = list((self.label_map or {}).values())
        return mapping[table]

    def labels(self, file: File, size: Size, image: File) -> np.ndarray:
        """The (H, W) labels of a mask file, as uint8 if they fit."""
        if self.threshold is not None:
            return (read_picture(file, size, image, brightness=True) >= self.threshold).view(np.uint8)
        values = read_mask(file, size, image, self._colors)
        present = present_values(values)
        labels = self._table[present]
        stray = (labels >= len(self.classes)) & (labels != self.ignore_index)
        if self.classes and stray.any():
            value = int(present[stray][0])
            row, column = np.argwhere(values == value)[0]
            raise DataError(
                f"{file} has the value {value} (first in row {row}, column {column}), which is none of the "
                f"{len(self.classes)} classes nor the ignore index. Check classes, reduce_zero_label and label_map."
            ).about("mask_value", file)
        narrow = max(int(labels.max()), self.ignore_index) < 2**8
        return renumber(values, self._table.astype(np.uint8) if narrow else self._table)

    @cached_property
    def _colors(self) -> dict[Color, int]:
        """The source value that each colour of the palette stands for."""
        return {color: label + self.reduce_zero_label for label, color in reversed(list(enumerate(self.palette)))}


def mask_sample(image: File, mask: File, rules: MaskRules) -> Sample:
    return Sample(image, partial(_semantic_column, image, mask, rules), mask=mask, extra_bytes=mask.size)


def _semantic_column(image: File, mask: File, rules: MaskRules, size: Size) -> Row:
    return {"semantic": encode_png(rules.labels(mask, size, image))}


def semantic_contents(splits: dict[str, list[Pair]], rules: MaskRules, exif_orientation: ExifOrientation) -> Contents:
    samples = {
        split: [mask_sample(image, mask, rules) for image, mask, _ in pairs if mask] for split, pairs in splits.items()
    }
    return Contents(image_features(semantic=Image()), rules.metainfo(), image_records(samples, exif_orientation))
