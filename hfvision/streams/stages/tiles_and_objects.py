"""The stages that make a sample of each tile or object of an image, which is decoded once for them all."""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa

from hfvision.data import rotated_boxes
from hfvision.data.extras import Extras
from hfvision.data.item import ImageWithBoxes, ImageWithLabel, ImageWithRotatedBoxes, Item, Label
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import LARGE_PIXELS
from hfvision.data.targets import MANY_OBJECTS, BoxTarget, Objects, objects_of
from hfvision.render.warps import Warp, enclosing_window, scale_and_shift
from hfvision.shards.schema import CONTENT
from hfvision.streams.pixel_cache import LABEL_PIXEL_BYTES, EvictingCache, pixel_bytes
from hfvision.streams.shared_rasters import with_shared_rasters
from hfvision.streams.stages.base import (
    Columns,
    Partition,
    Pinned,
    SharedDecoding,
    Stage,
    Traits,
    columns_from_items,
    filled_blocks,
    inherit_traits,
    number_column,
    object_column,
    raw_items,
)
from hfvision.targets.base import image_extras
from hfvision.targets.detection import list_parts
from hfvision.targets.registry import sample_kind
from hfvision.tiling.rules import TileRules, distinct_sizes, is_enough, kept_tiles, warn_of_lost
from hfvision.transforms.base import Context
from hfvision.transforms.operations import apply_operations
from hfvision.utils import key_of
from hfvision.window import Size, Window

_IMAGES_KEPT = 96
_OBJECTS_KEPT = 16 * 10**6
_LEAST_CACHE_BYTES = 256 * 10**6


class ImageParts(Pinned):
    """Several samples for each image. `parent` has one untransformed sample an image, in one order for all cycles."""

    _image_columns: Collection[str] = ("source_key", "image_id", CONTENT)  # the same for all parts of an image
    _images_kept = _IMAGES_KEPT

    def __init__(self, parent: Stage) -> None:
        self.parent = parent
        self._counts: list[np.ndarray] = []
        pixels = 0.0
        pixels_by_part = 0.0
        largest = 0
        most_pixels, per_pixel = _cache_use(parent.raw_item(0, 0)) if parent.length else (0, 0)
        for block in range(len(parent.block_sizes)):
            sizes = _image_sizes(parent, block)
            counts = self._count_parts(block, sizes)
            areas = sizes.prod(axis=1)
            areas[areas > most_pixels] = 0
            pixels += float(areas[counts > 0].sum())
            pixels_by_part += float(areas @ counts)
            largest = max(largest, int(areas.max(initial=0)))
            self._counts.append(counts)
        self.block_sizes = np.array([counts.sum() for counts in self._counts], np.int64)
        self._cache = EvictingCache(limit=max(4 * largest * per_pixel, _LEAST_CACHE_BYTES))
        share = per_pixel / max(self.length, 1)
        self._decoding = SharedDecoding(pixels_by_part * share, pixels * share, (self._cache,))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_group", "_recent_image")}

    @cached_property
    def traits(self) -> Traits:
        return inherit_traits(self.parents, is_interleaved=False, shared_decoding=self._decoding)

    @cached_property
    def _group(self) -> Callable[[int], Partition]:
        counts = self._counts
        return lru_cache(_IMAGES_KEPT)(lambda block: Partition(counts[block]))

    @cached_property
    def _recent_image(self) -> Callable[[int, int], tuple[Item[Any], Sequence[Any], float]]:
        stage = weakref.proxy(self)  # a cycle would keep the shared memory until the next garbage collection
        return lru_cache(self._images_kept)(lambda image, cycle: stage._read_image(image, cycle))

    def with_parents(self, parents: Sequence[Stage]) -> Self:
        stage = super().with_parents(parents)
        stage.block_sizes = self.block_sizes[: len(stage.parent.block_sizes)]
        return stage

    def _count_parts(self, block: int, sizes: np.ndarray) -> np.ndarray:
        """Count the parts of a block's images of (N, 2) sizes, as (N,) int32. It is called for each block in turn."""
        raise NotImplementedError

    def _parts(self, image: int, item: Item[Any], cycle: int) -> Sequence[Any]:
        """List what `_cut` needs for each part of the image at that position of the parent."""
        raise NotImplementedError

    def _cut(self, item: Item[Any], part: Any) -> Item[Any]:
        raise NotImplementedError

    def _pixels_read(self, item: Item[Any], parts: Sequence[Any]) -> float:
        """Estimate how many pixels of the image all its parts read together."""
        raise NotImplementedError

    def _window_read(self, part: Any) -> Window | None:
        """Return the only window of the image that the part reads, if that is known."""
        return None

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._find(position)[0], cycle

    def item(self, position: int, cycle: int, context: Context) -> Item[Any]:
        return self.raw_item(position, cycle)

    def raw_item(self, position: int, cycle: int) -> Item[Any]:
        image, number, count = self._find(position)
        item, parts, pixels = (self._recent_image if count > 1 else self._read_image)(image, cycle)
        part = parts[number]
        if count > 1:
            item = with_shared_rasters(item, self._cache, key_of(image, cycle), count, pixels, self._window_read(part))
        return self._cut(item, part)

    def columns(self, block: int, names: Collection[str]) -> Columns:
        if not all(name in self._image_columns for name in names):
            return columns_from_items(self, block, names)
        images = np.arange(len(self._counts[block])).repeat(self._counts[block])
        parent_names = {name: "key" if name == "source_key" else name for name in names}
        columns = self.parent.columns(block, parent_names.values())
        return {name: columns[stored].take(images) for name, stored in parent_names.items() if stored in columns}

    def group_lengths(self, block: int) -> np.ndarray:
        return self._counts[block]

    def _find(self, position: int) -> tuple[int, int, int]:
        """Return the position of the part's image in the parent, the part's number there, and the number of parts."""
        block, position = self.blocks.find(position)
        row, number = self._group(block).find(position)
        return self.parent.blocks.starts.item(block) + row, number, self._counts[block].item(row)

    def _read_image(self, image: int, cycle: int) -> tuple[Item[Any], Sequence[Any], float]:
        item = self.parent.raw_item(image, cycle)
        parts = self._parts(image, item, cycle)
        return item, parts, self._pixels_read(item, parts)


def _image_sizes(stage: Stage, block: int) -> np.ndarray:
    """Read the (N, 2) heights and widths of a block."""
    return np.column_stack([number_column(stage, block, side) for side in ("height", "width")])


def _cache_use(item: Item[Any]) -> tuple[float, int]:
    """Return the most pixels that an image like this one may have to be cached, and the bytes of a pixel and mask.

    The order of a shuffle depends on this, so it must not depend on seek tables.
    """
    mask_bytes = LABEL_PIXEL_BYTES if sample_kind(item).classifies == "pixels" else 0
    image_bytes = pixel_bytes(item.lazy_image) * math.prod(item.lazy_image.shape[:-3])  # of all frames of a clip
    return LARGE_PIXELS if item.lazy_image.reads_windows else math.inf, image_bytes + mask_bytes


class Tiled(ImageParts):
    """A sample for each tile that `rules` keep."""

    _image_columns = (*ImageParts._image_columns, "label")

    def __init__(self, parent: Stage, rules: TileRules) -> None:
        self._rules = rules
        self._kept: list[np.ndarray] = []  # with keep_empty, the number of each tile among all of its image's
        self._contents: list[list[np.ndarray]] = []  # with jitter too, the `contents` of each image
        first = parent.raw_item(0, 0) if parent.length else None
        objects = None if first is None else objects_of(first.target)
        self._has_upright_boxes = isinstance(objects, BoxTarget)
        if objects is not None:
            self._images_kept = min(_OBJECTS_KEPT // (len(objects) + 1) + 1, _IMAGES_KEPT)
        super().__init__(parent)
        if objects is not None and rules.may_lose_objects:
            self._warn_of_lost_objects()

    @cached_property
    def traits(self) -> Traits:
        traits = super().traits
        return replace(traits, has_columns=False) if self._rules.jitter else traits

    def _warn_of_lost_objects(self) -> None:
        lost = np.concatenate([self._count_lost(block) for block in filled_blocks(self.parent)])
        if lost.any():
            key = self.parent.raw_item(int(np.flatnonzero(lost)[0]), 0).key
            warn_of_lost(int(lost.sum()), self._rules.min_area_ratio, f"The first is in {key!r}.")

    def _count_lost(self, block: int) -> np.ndarray:
        """Count for each image of a block the objects that none of its tiles keeps."""
        rules = self._rules
        if not self._has_upright_boxes or rules.is_scaled:
            return np.array([rules.lost_objects(item) for item in raw_items(self.parent, block)])
        sizes = _image_sizes(self.parent, block)
        boxes, offsets = _flat_boxes(self.parent.columns(block, ["boxes"]))
        images = np.arange(len(sizes)).repeat(np.diff(offsets))
        is_lost = ~is_enough(rules.tiling.best_shares(sizes, boxes, images), rules.min_area_ratio)
        return np.bincount(images[is_lost], minlength=len(sizes))

    @property
    def identity(self) -> list[Any]:
        rules = self._rules
        numbers = *rules.tiling.overlap, rules.min_area_ratio, rules.keep_empty, rules.include_whole, rules.pad
        # These count only where they are used, so that the states from before they existed still load.
        later: list[Any] = [rules.level] if rules.level else []
        later += [[name, float(value)] for name in ("resolution", "keep", "jitter") if (value := getattr(rules, name))]
        return ["tile", rules.tiling.size, list(map(float, numbers)), str(rules.seed), *later, self.parent.identity]

    def _cut(self, item: Item[Any], part: Window) -> Item[Any]:
        return self._rules.cut(item, part)

    def _pixels_read(self, item: Item[Any], parts: Sequence[Window]) -> float:
        return (len(parts) - 1) * math.prod(parts[0].size) + math.prod(parts[-1].size)  # the last may be all of it

    def _window_read(self, part: Window) -> Window | None:
        return None if self._rules.is_scaled else part

    def _parts(self, image: int, item: Item[Any], cycle: int) -> Sequence[Window]:
        rules = self._rules
        if not rules.drops_tiles and not rules.jitter:
            return rules.windows(rules.scaled_size(item))
        block, row = self.parent.blocks.find(image)
        count = self._counts[block].item(row)
        if rules.jitter:
            return rules.jittered(item, self._contents[block][row] if self._contents else None, count, cycle)
        windows = rules.windows(rules.scaled_size(item))
        start = self._group(block).starts[row]
        return [windows[number] for number in self._kept[block][start : start + count].tolist()]

    def _kept_tiles(self, block: int, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many tiles each image of a block keeps, and the numbers of them all."""
        rules = self._rules
        if len(sizes) and self._has_upright_boxes and not (rules.is_scaled or rules.keep or rules.jitter):
            columns = self.parent.columns(block, ("key", "boxes"))
            boxes, offsets = _flat_boxes(columns)
            if np.diff(offsets).max() <= MANY_OBJECTS:
                keys = columns["key"].cast(pa.binary()).to_numpy(zero_copy_only=False)
                return kept_tiles(rules, keys, sizes, boxes, offsets)
        contents = []
        numbers = []
        for item in raw_items(self.parent, block):
            contents.append(rules.contents(item))
            numbers.append(rules.kept_numbers(item, contents[-1]))
        if rules.jitter:
            self._contents.append(contents)
        return np.array(list(map(len, numbers)), np.int32), np.fromiter(chain.from_iterable(numbers), np.int64)

    def _count_parts(self, block: int, sizes: np.ndarray) -> np.ndarray:
        if self._rules.drops_tiles:
            counts, numbers = self._kept_tiles(block, sizes)
            self._kept.append(numbers.astype(np.min_scalar_type(numbers.max(initial=0))))
            return counts
        if self._rules.is_scaled and len(sizes):
            sizes = np.array([self._rules.scaled_size(item) for item in raw_items(self.parent, block)])
        distinct, size_of = distinct_sizes(sizes)
        return np.array([len(self._rules.windows(size)) for size in distinct], np.int32)[size_of]


def _flat_boxes(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return the (M, 4) boxes of a block, and the (N + 1,) offsets of its images."""
    offsets, boxes = list_parts(columns["boxes"].cast(pa.list_(pa.list_(pa.float32(), 4))))
    return boxes.flatten().to_numpy().reshape(-1, 4), offsets


@dataclass(frozen=True)
class CropRules:
    """The arguments of `Stream.objects`."""

    size: Size
    padding: float
    as_label: bool

    def metainfo(self, before: Metainfo) -> Metainfo:
        """Return the metainfo of the crops."""
        task = "detection" if before.task == "segmentation" else before.task
        if self.as_label:
            task = "classification"
        return before if task == before.task else msgspec.structs.replace(before, task=task)


class ObjectCrops(ImageParts):
    """A sample for each object that is no crowd."""

    def __init__(self, parent: Stage, rules: CropRules) -> None:
        self._rules = rules
        if parent.length:
            _objects(parent.raw_item(0, 0))
        super().__init__(parent)

    @property
    def identity(self) -> list[Any]:
        return ["objects", self._rules.size, self._rules.padding, self.parent.identity]

    @cached_property
    def traits(self) -> Traits:
        return replace(super().traits, gives_single_objects=True)

    def columns(self, block: int, names: Collection[str]) -> Columns:
        name = "label" if self._rules.as_label else "labels"
        if set(names) != {name}:
            return super().columns(block, names)
        _, all_labels = object_column(self.parent, block, "labels")
        _, iscrowd = object_column(self.parent, block, "iscrowd")
        labels = pa.array(all_labels[iscrowd == 0])
        return {name: labels if self._rules.as_label else pa.ListArray.from_arrays(np.arange(len(labels) + 1), labels)}

    def _count_parts(self, block: int, sizes: np.ndarray) -> np.ndarray:
        offsets, iscrowd = object_column(self.parent, block, "iscrowd")
        return np.diff(np.concatenate(([0], (iscrowd == 0).cumsum()))[offsets]).astype(np.int32)

    def _parts(self, image: int, item: Item[Any], cycle: int) -> list[int]:
        return np.flatnonzero(_objects(item).iscrowd == 0).tolist()

    def _pixels_read(self, item: Item[Any], parts: Sequence[int]) -> float:
        height, width = self._rules.size
        bounds = rotated_boxes.upright_bounds(_objects(item).boxes[list(parts)])
        scales = ((bounds[:, 2:] - bounds[:, :2]) / (width, height)).max(axis=1) * self._rules.padding
        return float(np.minimum(scales**2 * height * width, math.prod(item.size)).sum())

    def _cut(self, item: Item[Any], part: int) -> Item[Any]:
        height, width = self._rules.size
        shown = _objects(item)[part]
        is_upright = shown.boxes.shape[1] == 4
        left, top, right, bottom = rotated_boxes.upright_bounds(shown.boxes)[0].tolist()
        scale = min(width / (right - left), height / (bottom - top)) / self._rules.padding
        left = (left + right - width / scale) / 2
        top = (top + bottom - height / scale) / 2
        around = enclosing_window((left, top, left + width / scale, top + height / scale))
        details: dict[str, Any] = item.details() | {
            "key": f"{item.key}@{part}",
            "source_key": item.key,
            "window": around.overlap(Window.whole(item.size)),
            "metainfo": item.metainfo and self._rules.metainfo(item.metainfo),
        }
        extras = image_extras(item.target)
        if self._rules.as_label:
            fields = {name: value[0].tolist() for name, value in shown.object_fields().items() if name in shown.extras}
            crop: Item[Any] = ImageWithLabel(item.lazy_image, Label(shown.labels[0], extras | fields), **details)
        else:
            target: Any = shown.replace(extras=shown.extras | Extras.of_image(extras))
            crop = (ImageWithBoxes if is_upright else ImageWithRotatedBoxes)(item.lazy_image, target, **details)
        matrix = scale_and_shift(scale, scale, -left * scale, -top * scale)
        return apply_operations(crop, [Warp(matrix, (height, width))])


def _objects(item: Item[Any]) -> Objects:
    if (objects := objects_of(item.target)) is None:
        raise ValueError(f"objects needs images with boxes, and {item.key!r} has none.")
    return objects
