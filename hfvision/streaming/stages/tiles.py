"""The stage that makes a sample of each tile."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hfvision.codecs.encoded import checksum
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.objects import BoxTarget, objects_of
from hfvision.items.rasters import Raster
from hfvision.pipeline.context import Context
from hfvision.streaming.decode_cache import LABEL_PIXEL_BYTES, DecodeCache, DecodeRequest, SharedRaster, pixel_bytes
from hfvision.streaming.stages.base import Partition, SharedDecoding, Stage, Table
from hfvision.targets.base import Facts
from hfvision.targets.object_facts import list_parts
from hfvision.targets.table import sample_kind
from hfvision.tiling.rules import TileRules
from hfvision.window import Window

_IMAGES_KEPT = 96
# Overlapping tiles decode the same chunks of the tiled codec again and again. So workers decode an image of up to so
# many pixels whole, and share it.
_SMALL_PIXELS = 2**22
_LEAST_CACHE_BYTES = 256 * 10**6


class Tiled(Stage):
    """`parent` has one untransformed sample an image, in the same order in every cycle."""

    stops_reordering = True

    def __init__(self, parent: Stage, rules: TileRules) -> None:
        self.parent, self._rules = parent, rules
        self._counts: list[np.ndarray] = []
        self._kept: list[np.ndarray] = []  # with keep_empty, the number of each tile among all of its image's
        pixels, pixels_by_tile, largest = 0.0, 0.0, 0
        first = parent.raw_item(0, 0) if parent.length else None
        most_pixels, per_pixel = (0, 0) if first is None else _cache_use(first)
        self._has_upright_boxes = first is not None and isinstance(objects_of(first.target), BoxTarget)
        for block in range(len(parent.block_sizes)):
            sizes = np.column_stack(list(parent.table(block, ("height", "width")).values())).astype(np.int64)
            counts, areas = self._count_tiles(block, sizes), sizes.prod(axis=1)
            areas[areas > most_pixels] = 0
            pixels += float(areas[counts > 0].sum())
            pixels_by_tile += float(areas @ counts)
            largest = max(largest, int(areas.max(initial=0)))
            self._counts.append(counts)
        self.block_sizes = np.array([counts.sum() for counts in self._counts], np.int64)
        self._cache = DecodeCache(limit=max(4 * largest * per_pixel, _LEAST_CACHE_BYTES))
        share = per_pixel / max(self.length, 1)
        self.shared_decoding = SharedDecoding(pixels_by_tile * share, pixels * share, (self._cache,))
        self._groups: dict[int, Partition] = {}
        self._images: dict[tuple[int, int], tuple[Item[Any], list[Window]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": {}, "_images": {}}

    @property
    def identity(self) -> list[Any]:
        rules = self._rules
        numbers = *rules.tiling.overlap, rules.min_area_ratio, rules.keep_empty, rules.include_whole, rules.pad
        return ["tile", rules.tiling.size, [float(n) for n in numbers], str(rules.seed), self.parent.identity]

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._find(position)[0], cycle

    def item(self, position: int, cycle: int, context: Context) -> Item[Any]:
        return self.raw_item(position, cycle)

    def raw_item(self, position: int, cycle: int) -> Item[Any]:
        image, number = self._find(position)
        item, windows = _remembered(self._images, (image, cycle), partial(self._read_image, image))
        if len(windows) > 1:
            item = self._shared(item, key_of(image, cycle), len(windows), windows[number])
        else:
            self._images.pop((image, cycle))
        return self._rules.cut(item, windows[number])

    def table(self, block: int, columns: Sequence[str]) -> Table:
        return {name: values.repeat(self._counts[block]) for name, values in self.parent.table(block, columns).items()}

    def facts(self, block: int, names: Collection[str]) -> Facts:
        if not set(names) <= {"source_key", "image_id", "label"}:
            return self.facts_of_items(block, names)
        images = np.arange(len(self._counts[block])).repeat(self._counts[block])
        of_images = {name: "key" if name == "source_key" else name for name in names}
        facts = self.parent.facts(block, of_images.values())
        return {name: facts[own].take(images) for name, own in of_images.items() if own in facts}

    def group_lengths(self, block: int) -> np.ndarray:
        return self._counts[block]

    def _find(self, position: int) -> tuple[int, int]:
        """The position of the tile's image in the parent, and the tile's number in that image."""
        block, position = self.blocks.find(position)
        row, number = self._group(block).find(position)
        return self.parent.blocks.starts.item(block) + row, number

    def _read_image(self, image: int) -> tuple[Item[Any], list[Window]]:
        item = self.parent.raw_item(image, 0)
        windows = self._rules.windows(item.size)
        if not self._kept:
            return item, windows
        block, row = self.parent.blocks.find(image)
        start = self._group(block).starts[row]
        return item, [windows[number] for number in self._kept[block][start : start + self._counts[block][row]]]

    def _group(self, block: int) -> Partition:
        return _remembered(self._groups, block, lambda: Partition(self._counts[block]))

    def _kept_tiles(self, block: int, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many tiles each image of a block keeps, and the numbers of them all."""
        if len(sizes) and self._has_upright_boxes:
            from hfvision.tiling.empty_tiles import kept_tiles

            facts = self.parent.facts(block, ("key", "boxes"))
            offsets, boxes = list_parts(facts["boxes"].cast(pa.list_(pa.list_(pa.float32(), 4))))
            keys = facts["key"].cast(pa.binary()).to_numpy(zero_copy_only=False)
            return kept_tiles(self._rules, keys, sizes, boxes.flatten().to_numpy().reshape(-1, 4), offsets)
        numbers = [self._rules.kept_numbers(item) for item in self.parent.raw_items(block)]
        return np.array(list(map(len, numbers)), np.int32), np.fromiter(chain.from_iterable(numbers), np.int64)

    def _count_tiles(self, block: int, sizes: np.ndarray) -> np.ndarray:
        if self._rules.keep_empty < 1:
            counts, numbers = self._kept_tiles(block, sizes)
            self._kept.append(numbers.astype(np.min_scalar_type(numbers.max(initial=0))))
            return counts
        _, firsts, positions = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_index=True, return_inverse=True)
        counts = np.array([self._rules.count(size) for size in sizes[firsts].tolist()], np.int32)
        return counts[positions.ravel()]

    def _shared(self, item: Item[Any], image_key: int, uses: int, window: Window) -> Item[Any]:
        """The item with rasters that come from the cache. `image_key` stands for this image in this cycle."""

        def shared(name: str, source: Raster) -> Raster:
            if source.reads_windows and (name != "image" or math.prod(item.size) > _SMALL_PIXELS):
                return source
            request = DecodeRequest(key_of(image_key, checksum(name.encode())) or 1, source, uses)
            return SharedRaster(self._cache, request, window)

        target = sample_kind(item).map_rasters(item.target, shared)
        return item.replace(image=shared("image", item.lazy_image), target=target)


def _cache_use(item: Item[Any]) -> tuple[float, int]:
    """For images like this one: the most pixels of one that is cached, and the bytes of a pixel with its mask."""
    mask_bytes = LABEL_PIXEL_BYTES if sample_kind(item).classifies == "pixels" else 0
    return _SMALL_PIXELS if item.lazy_image.reads_windows else math.inf, pixel_bytes(item.lazy_image) + mask_bytes


def _remembered(memory: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """The last few are kept, in a dict that is ordered by use."""
    memory[key] = memory.pop(key) if key in memory else make()
    if len(memory) > _IMAGES_KEPT:
        del memory[next(iter(memory))]
    return memory[key]
