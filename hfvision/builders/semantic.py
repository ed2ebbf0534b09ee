"""Masks for rows: read as integers, brought into the dataset's label space, and stored as grey PNG."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import PIL.Image

from hfvision.builders.files import File
from hfvision.builders.images import Sample, encode_png
from hfvision.builders.objects import Object, upright
from hfvision.errors import DataError
from hfvision.items import rle
from hfvision.items.index_maps import renumber
from hfvision.items.metainfo import IGNORE_INDEX, Color, Metainfo, with_classes
from hfvision.items.orientation import open_image, read_header, turn_upright
from hfvision.items.window import Size
from hfvision.shards.schema import Row

_VALUES = 2**16


@dataclass(frozen=True)
class MaskRules:
    """How the values of a dataset's masks become labels. Without `classes`, any value is one.

    `reduce_zero_label` comes first: 0 becomes the ignore index, which itself stays, and other values drop by 1.
    Then `label_map` changes the values that it lists, all at once. `void` is the source's value for no class.
    """

    classes: tuple[str, ...] = ()
    palette: tuple[Color, ...] = ()
    reduce_zero_label: bool = False
    label_map: Mapping[int, int] | None = None
    void: int | None = None

    @property
    def ignore_index(self) -> int:
        return IGNORE_INDEX if len(self.classes) <= IGNORE_INDEX else _VALUES - 1

    def metainfo(self) -> Metainfo:
        label_map = None if self.label_map is None else dict(self.label_map)
        facts = {"reduce_zero_label": self.reduce_zero_label, "label_map": label_map, "ignore_index": self.ignore_index}
        return with_classes("segmentation", self.classes, self.palette, **facts)

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.arange(_VALUES, dtype=np.uint16)
        if self.reduce_zero_label:
            table -= 1
            table[[0, self.ignore_index]] = self.ignore_index
        if self.void is not None:
            table[self.void] = self.ignore_index
        mapping = np.arange(_VALUES, dtype=np.uint16)
        mapping[list(self.label_map or ())] = list((self.label_map or {}).values())
        return mapping[table]

    def labels(self, file: File, size: Size, image: File) -> np.ndarray:
        """The (H, W) labels of a mask file, as uint8 if they fit."""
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


def read_mask(file: File, size: Size, image: File, colors: Mapping[Color, int] | None = None) -> np.ndarray:
    """The (H, W) uint8 or uint16 values of the mask of `image`: a palette's indices, or what `colors` gives."""
    values = read_picture(file, size, image)
    if values.ndim == 2:
        return values
    grey = (values == values[..., :1]).all()
    packed = values.astype(np.uint32) @ np.array((2**16, 2**8, 1), np.uint32)
    present, positions = np.unique(packed, return_inverse=True)
    found = [(value >> 16, value >> 8 & 255, value & 255) for value in present.tolist()]
    if colors and all(color in colors for color in found):
        return np.array([colors[color] for color in found], np.uint16)[positions].reshape(size)
    if grey:
        return np.ascontiguousarray(values[..., 0])
    stray = next(color for color in found if color not in (colors or ()) and any(color))
    raise DataError(
        f"{file} is a colour picture, and its colour {stray} stands for no class. Give each class's colour with "
        "`classes` and `palette`, or save the masks as grey or palette PNG."
    ).about("mask_value", file)


def read_picture(file: File, size: Size | None = None, image: File | None = None) -> np.ndarray:
    """A lossless picture as upright (H, W) integers or (H, W, 3) RGB. It must have `size`, that of `image`."""
    data = file.read()
    header = read_header(data, str(file))
    if size not in (None, header.upright_size):
        raise DataError(
            f"{file} is {header.upright_size[1]}x{header.upright_size[0]}, but its image {image} is "
            f"{size[1]}x{size[0]}. Use the mask that was made for this image, at its size."
        ).about("size_mismatch", file)
    try:
        return picture_values(data, str(file), header.orientation)
    except DataError as error:
        raise error.about("bad_mask", file) from None


def picture_values(data: bytes, name: str, orientation: int) -> np.ndarray:
    """As `read_picture`, from the bytes of a file and its EXIF orientation."""
    try:
        with open_image(data) as picture:
            if picture.format == "JPEG":
                raise DataError(f"{name} is a JPEG, which blurs a mask's values. Export the masks as PNG.")
            values = np.asarray(picture.convert("RGB") if len(picture.getbands()) > 1 else picture)
    except PIL.Image.DecompressionBombError as error:
        raise DataError(f"{name}: {error} Save it as PNG.") from None
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow raises nearly anything at damaged pixels
        raise DataError(f"{name} is cut off or damaged: {error}. Replace it, or take it out.") from None
    if values.dtype.kind == "b":
        values = values.view(np.uint8).clip(0, 1)
    elif values.dtype not in (np.uint8, np.uint16):
        if (values != values.clip(0, _VALUES - 1).round()).any():
            raise DataError(f"{name} has values that are no whole numbers from 0 to 65535. Save it as grey PNG.")
        values = values.astype(np.uint16)
    return turn_upright(values, orientation)


def present_values(values: np.ndarray) -> np.ndarray:
    """As np.unique, but it sorts only the first value of each run, and masks have long runs."""
    flat = values.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def instance_objects(ids: np.ndarray, describe: Callable[[int], Object | None]) -> Iterator[Object]:
    """An object with box, area and mask for each value of the (H, W) `ids` that `describe` gives fields for.

    One pass finds the runs of all objects.
    """
    height, flat = ids.shape[0], ids.T.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    ends, values = np.append(starts[1:], flat.size), flat[starts]
    for value in np.unique(values).tolist():
        if (fields := describe(value)) is not None:
            edges = np.column_stack((starts[values == value], ends[values == value])).ravel()
            runs = np.diff(edges, prepend=0) if edges[-1] == flat.size else np.diff(edges, prepend=0, append=flat.size)
            counts = rle.compress(runs.tolist(), (height, ids.shape[1]))
            yield upright(
                rle.extent(runs, height).xyxy, id=value, area=float(runs[1::2].sum()), polygons=[], rle=counts, **fields
            )
