"""Semantic masks for rows: brings their values into the dataset's label space."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np
from datasets import Image

from hfvision.data.file_raster import TIFF_SUFFIXES, link_to
from hfvision.data.metainfo import IGNORE_INDEX, Color, Metainfo, with_classes
from hfvision.data.raster import present_values, renumber
from hfvision.errors import DataError
from hfvision.formats.common.file import File
from hfvision.formats.common.file_tree import FileTree, ImageOptions
from hfvision.formats.common.images import RowImage, Sample, encode_png, image_contents, stays_in_place
from hfvision.formats.common.mask_files import VALUES, MaskPixels, check_same_ground, read_mask
from hfvision.formats.common.pairs import Pair
from hfvision.formats.common.raster_pairs import RasterFolders
from hfvision.formats.common.records import Contents
from hfvision.shards.schema import Row
from hfvision.window import Size

MASKS_PROBED = 10
_MOST_COLORS = 1000  # that a palette could be asked for
WHITE_REMEDY = "If white is the foreground, set threshold=128 (--threshold 128); if not, ignore_index=255."


def mask_values(mask: MaskPixels, file: File, colors: Mapping[Color, int] | None = None) -> np.ndarray:
    """Return a mask's (H, W) uint8 or uint16 values: those that it stores, or what `colors` gives for its colours."""
    values = mask.values
    if values.ndim == 2:
        return values
    packed = values.astype(np.uint32) @ np.array((2**16, 2**8, 1), np.uint32)
    present, positions = np.unique(packed, return_inverse=True)
    found = [(value >> 16, value >> 8 & 255, value & 255) for value in present.tolist()]
    if colors and all(color in colors for color in found):
        return np.array([colors[color] for color in found], np.uint16)[positions].reshape(values.shape[:2])
    if (values == values[..., :1]).all():
        return np.ascontiguousarray(values[..., 0])
    if values.max() == 1 and not colors:
        message = f"{file} has a band of 0 and 1 for each class. Save one band that holds each pixel's class."
        raise DataError(message).about("mask_value", file)
    if len(found) > _MOST_COLORS:
        message = f"{file} has {len(found):,} colours, so it is a photo or was blurred. Export the masks alone, as PNG."
        raise DataError(message).about("mask_value", file)
    strays = [color for color in found if color not in (colors or ())]
    stray = next(filter(any, strays), strays[0])  # black only if nothing else is amiss
    problem = f"{file} is a colour picture, and its colour {stray} stands for no class."
    remedy = "Add it to `palette`, with a class" if colors else "Give each class's colour with `classes` and `palette`"
    raise DataError(f"{problem} {remedy}, or save the masks as grey PNG.").about("mask_value", file)


@dataclass(frozen=True)
class MaskRules:
    """How the values of a dataset's masks become labels. Without `classes`, any value is one.

    `reduce_zero_label` comes first: 0 becomes the ignore index, which itself stays, and other values drop by 1.
    Then `label_map` changes the values that it lists, all at once. `void` is the source's value for no class.
    With `threshold`, a pixel of at least that brightness is class 1, and any other class 0. With `is_binary`, a mask
    may hold only 0 and 255. With `follows_colors`, a palette picture is read by its colours if `palette` has them.
    Otherwise it must agree with `first_colors`, the colour that the first masks have for each value.
    """

    classes: tuple[str, ...] = ()
    palette: tuple[Color, ...] = ()
    reduce_zero_label: bool = False
    label_map: Mapping[int, int] | None = None
    void: int | None = None
    threshold: int | None = None
    is_binary: bool = False
    follows_colors: bool = False
    first_colors: Mapping[int, Color] = field(default_factory=dict)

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

    def labels(self, file: File, image: RowImage) -> np.ndarray:
        """Read a mask file as (H, W) labels, uint8 if they fit."""
        if self.threshold is not None:
            return (read_mask(file, image, brightness=True).values >= self.threshold).view(np.uint8)
        mask = read_mask(file, image)
        mask = mask._replace(values=mask.with_white_as_255()) if self.is_binary else mask
        values = self._by_colors(mask, file) if mask.colors else mask_values(mask, file, self._colors)
        present = present_values(values)
        if self.is_binary and (others := set(present.tolist()) - {0, 255}):
            problem = f"{file} has the value {min(others)}, but the first masks hold only 0 and 255"
            raise DataError(f"{problem}, which were taken for two classes. {WHITE_REMEDY}").about("mask_value", file)
        labels = self._table[present]
        stray = (labels >= len(self.classes)) & (labels != self.ignore_index)
        stray &= bool(self.classes) or (labels == VALUES - 1)  # which is white, or no data
        if stray.any():
            value = int(present[stray][0])
            row, column = np.argwhere(values == value)[0]
            raise DataError(
                f"{file} has the value {value} (first in row {row}, column {column}), which is none of the "
                f"{len(self.classes)} classes nor the ignore index. Check classes, reduce_zero_label and label_map."
            ).about("mask_value", file)
        if mask.nodata == 0 and 0 in present and present.max() > 1 and not self._says_what_zero_is:
            raise DataError(
                f"{file} declares 0 as its value for no data, which many tools do for the background. If 0 is no "
                "class, set ignore_index=0. If it is one, set ignore_index=255."
            ).about("mask_value", file)
        narrow = max(int(labels.max()), self.ignore_index) < 2**8
        result = renumber(values, self._table.astype(np.uint8) if narrow else self._table)
        return result if mask.void is None else np.where(mask.void, result.dtype.type(self.ignore_index), result)

    @property
    def _says_what_zero_is(self) -> bool:
        is_named = "background" in "".join(self.classes[:1]).lower()
        return is_named or self.reduce_zero_label or self.void is not None or self.label_map is not None

    def _by_colors(self, mask: MaskPixels, file: File) -> np.ndarray:
        """Return the values of a palette picture. Tools that reduce colours number them anew in each file."""
        known = self._colors if self.follows_colors else {}
        moved = {value: known[color] for value, color in mask.colors.items() if known.get(color, value) != value}
        strays = [color for value, color in mask.colors.items() if color not in known and value != IGNORE_INDEX]
        if moved and strays:
            message = f"{file} has colours of `palette`, but also {strays[0]}. Add that, with a class."
            raise DataError(message).about("mask_value", file)
        first = self.first_colors
        for value, color in mask.colors.items():
            if first.get(value, color) != color or (value not in first and color in first.values() and any(color)):
                raise DataError(
                    f"{file} has the colour {color} for the value {value}, unlike the masks before it. If the colours "
                    "tell the classes, give `classes` and `palette`. If the values do, give label_map={}."
                ).about("mask_value", file)
        return renumber(mask.values, np.array([moved.get(value, value) for value in range(2**8)], np.uint16))

    def byte_labels(self) -> tuple[int, ...]:
        """Return the label of each value of a uint8 mask, or -1 where it has none."""
        if self.threshold is not None:
            return tuple(int(value >= self.threshold) for value in range(2**8))
        count = len(self.classes) or 2**8
        labels = self._table[: 2**8].tolist()
        return tuple(label if label < count or label == self.ignore_index else -1 for label in labels)

    @cached_property
    def _colors(self) -> dict[Color, int]:
        """The source value that each colour of the palette stands for."""
        return {color: label + self.reduce_zero_label for label, color in reversed(list(enumerate(self.palette)))}


def mask_sample(image: File, mask: File, rules: MaskRules, options: ImageOptions) -> Sample:
    """Make the sample of an image with a semantic mask. That stays in place, if it can, where its image does."""

    def columns(row_image: RowImage) -> Row:
        check_same_ground(mask, row_image)
        may_link = stays_in_place(image, options) and mask.suffix in TIFF_SUFFIXES
        link = _mask_link(mask, rules, row_image.size) if may_link else None
        return {"semantic": link or encode_png(rules.labels(mask, row_image))}

    return Sample(image, columns, mask=mask, extra_bytes=mask.size)


def _mask_link(mask: File, rules: MaskRules, size: Size) -> bytes | None:
    """Return a link to a tiled, one-band uint8 TIFF of that size, or else None. Its values are checked when read."""
    if mask.member is not None or rules.ignore_index != IGNORE_INDEX:
        return None
    link, tiff = link_to(mask.location)
    if (tiff.is_tiled, tiff.sizes[0], tiff.bands, tiff.dtype) != (True, size, 1, np.uint8):
        return None
    labels = (IGNORE_INDEX if 0 < value == tiff.nodata else label for value, label in enumerate(rules.byte_labels()))
    return msgspec.structs.replace(link, labels=tuple(labels)).to_bytes()


def semantic_contents(
    files: FileTree, splits: dict[str, list[Pair]], rules: MaskRules, rasters: RasterFolders | None = None
) -> Contents:
    """Make a dataset of the images that have a mask, with their further rasters."""

    def sample(pair: Pair) -> Sample:
        assert pair.annotation
        plain = mask_sample(pair.image, pair.annotation, rules, files.options)
        return rasters.added_to(plain, pair.stem) if rasters else plain

    samples = {
        split: files.report.read_each((p for p in pairs if p.annotation), sample, lambda p: p.image, "missing_image")
        for split, pairs in splits.items()
    }
    metainfo = msgspec.structs.replace(rules.metainfo(), rasters=rasters.roles() if rasters else ())
    columns = {name: Image() for name in ("semantic", *dict(metainfo.rasters))}
    return image_contents(files, metainfo, samples, columns)
