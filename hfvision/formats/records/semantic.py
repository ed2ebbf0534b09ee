"""Semantic masks for rows: brought into the dataset's label space, and stored as grey PNG."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import msgspec
import numpy as np
from datasets import Image

from hfvision.errors import DataError
from hfvision.formats.files.file import File
from hfvision.formats.matching.pairing import Pair
from hfvision.formats.records.contents import Contents
from hfvision.formats.records.findings import read_valid
from hfvision.formats.records.images import ExifOrientation, Sample, encode_png, image_records
from hfvision.formats.records.in_place import stays_in_place
from hfvision.formats.records.mask_files import VALUES, read_mask, read_picture
from hfvision.formats.records.raster_folders import RasterFolders
from hfvision.items.linked import TIFF_SUFFIXES, link_to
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

    def byte_labels(self) -> tuple[int, ...]:
        """The label of each value of a uint8 mask, or -1 where it has none."""
        if self.threshold is not None:
            return tuple(int(value >= self.threshold) for value in range(2**8))
        count = len(self.classes) or 2**8
        return tuple(own if own < count or own == self.ignore_index else -1 for own in self._table[: 2**8].tolist())

    @cached_property
    def _colors(self) -> dict[Color, int]:
        """The source value that each colour of the palette stands for."""
        return {color: label + self.reduce_zero_label for label, color in reversed(list(enumerate(self.palette)))}


def mask_sample(image: File, mask: File, rules: MaskRules) -> Sample:
    return Sample(image, partial(_semantic_column, image, mask, rules), mask=mask, extra_bytes=mask.size)


def _semantic_column(image: File, mask: File, rules: MaskRules, size: Size) -> Row:
    link = _linked_mask(mask, rules, size) if stays_in_place(image) and mask.suffix in TIFF_SUFFIXES else None
    return {"semantic": link or encode_png(rules.labels(mask, size, image))}


def _linked_mask(mask: File, rules: MaskRules, size: Size) -> bytes | None:
    """None unless it is a tiled TIFF of that size with one band of uint8. Its values are checked as they are read."""
    if mask.member is not None or rules.ignore_index != IGNORE_INDEX:
        return None
    link, tiff = link_to(mask.location)
    if (tiff.is_tiled, tiff.sizes[0], tiff.bands, tiff.dtype) != (True, size, 1, np.uint8):
        return None
    return msgspec.structs.replace(link, labels=rules.byte_labels()).to_bytes()


def semantic_contents(
    splits: dict[str, list[Pair]],
    rules: MaskRules,
    exif_orientation: ExifOrientation,
    rasters: RasterFolders | None = None,
) -> Contents:
    def sample(pair: Pair) -> Sample:
        assert pair.annotation
        plain = mask_sample(pair.image, pair.annotation, rules)
        return rasters.added_to(plain, pair.stem) if rasters else plain

    samples = {
        split: read_valid((pair for pair in pairs if pair.annotation), sample, "missing_image", lambda pair: pair.image)
        for split, pairs in splits.items()
    }
    metainfo = msgspec.structs.replace(rules.metainfo(), rasters=rasters.roles() if rasters else ())
    features = image_features(semantic=Image(), **{name: Image() for name, _ in metainfo.rasters})
    return Contents(features, metainfo, image_records(samples, exif_orientation))
