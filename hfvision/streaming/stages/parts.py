"""The base of the stages that make several samples of an image, which is decoded once for them all."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.rasters import LARGE_PIXELS
from hfvision.pipeline.context import Context
from hfvision.streaming.decode_cache import LABEL_PIXEL_BYTES, DecodeCache, pixel_bytes
from hfvision.streaming.shared_rasters import with_shared_rasters
from hfvision.streaming.stages.base import Partition, SharedDecoding, Stage, Table
from hfvision.targets.base import Facts
from hfvision.targets.table import sample_kind
from hfvision.window import Window

_IMAGES_KEPT = 96
_LEAST_CACHE_BYTES = 256 * 10**6


class ImageParts(Stage):
    """`parent` has one untransformed sample an image, in the same order in every cycle."""

    stops_reordering = True
    facts_of_image: Collection[str] = ("source_key", "image_id")

    def __init__(self, parent: Stage) -> None:
        self.parent = parent
        self._counts: list[np.ndarray] = []
        pixels, pixels_by_part, largest = 0.0, 0.0, 0
        most_pixels, per_pixel = _cache_use(parent.raw_item(0, 0)) if parent.length else (0, 0)
        for block in range(len(parent.block_sizes)):
            sizes = np.column_stack(list(parent.table(block, ("height", "width")).values())).astype(np.int64)
            counts, areas = self._count_parts(block, sizes), sizes.prod(axis=1)
            areas[areas > most_pixels] = 0
            pixels += float(areas[counts > 0].sum())
            pixels_by_part += float(areas @ counts)
            largest = max(largest, int(areas.max(initial=0)))
            self._counts.append(counts)
        self.block_sizes = np.array([counts.sum() for counts in self._counts], np.int64)
        self._cache = DecodeCache(limit=max(4 * largest * per_pixel, _LEAST_CACHE_BYTES))
        share = per_pixel / max(self.length, 1)
        self.shared_decoding = SharedDecoding(pixels_by_part * share, pixels * share, (self._cache,))
        self._groups: dict[int, Partition] = {}
        self._images: dict[tuple[int, int], tuple[Item[Any], Sequence[Any], float]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": {}, "_images": {}}

    def _count_parts(self, block: int, sizes: np.ndarray) -> np.ndarray:
        """(N,) int32 for the images of a block, which have the (N, 2) sizes. It is called for each block in turn."""
        raise NotImplementedError

    def _parts(self, image: int, item: Item[Any]) -> Sequence[Any]:
        """What `_cut` needs for each part of the image at that position of the parent."""
        raise NotImplementedError

    def _cut(self, item: Item[Any], part: Any) -> Item[Any]:
        raise NotImplementedError

    def _pixels_read(self, item: Item[Any], parts: Sequence[Any]) -> float:
        """Estimate how many pixels of the image all its parts read together."""
        raise NotImplementedError

    def _shown(self, part: Any) -> Window | None:
        """The only pixels of the image that the part reads, if those are known."""
        return None

    def locate(self, position: int, cycle: int) -> tuple[Stage, int, int]:
        return self.parent, self._find(position)[0], cycle

    def item(self, position: int, cycle: int, context: Context) -> Item[Any]:
        return self.raw_item(position, cycle)

    def raw_item(self, position: int, cycle: int) -> Item[Any]:
        image, number = self._find(position)
        item, parts, pixels = _remembered(self._images, (image, cycle), partial(self._read_image, image))
        if len(parts) > 1:
            key, window = key_of(image, cycle), self._shown(parts[number])
            item = with_shared_rasters(item, self._cache, key, len(parts), pixels, window)
        else:
            self._images.pop((image, cycle))
        return self._cut(item, parts[number])

    def table(self, block: int, columns: Sequence[str]) -> Table:
        return {name: values.repeat(self._counts[block]) for name, values in self.parent.table(block, columns).items()}

    def facts(self, block: int, names: Collection[str]) -> Facts:
        if not all(name in self.facts_of_image for name in names):
            return self.facts_of_items(block, names)
        images = np.arange(len(self._counts[block])).repeat(self._counts[block])
        of_images = {name: "key" if name == "source_key" else name for name in names}
        facts = self.parent.facts(block, of_images.values())
        return {name: facts[own].take(images) for name, own in of_images.items() if own in facts}

    def group_lengths(self, block: int) -> np.ndarray:
        return self._counts[block]

    def _find(self, position: int) -> tuple[int, int]:
        """The position of the part's image in the parent, and the part's number in that image."""
        block, position = self.blocks.find(position)
        row, number = self._group(block).find(position)
        return self.parent.blocks.starts.item(block) + row, number

    def _read_image(self, image: int) -> tuple[Item[Any], Sequence[Any], float]:
        item = self.parent.raw_item(image, 0)
        parts = self._parts(image, item)
        return item, parts, self._pixels_read(item, parts)

    def _group(self, block: int) -> Partition:
        return _remembered(self._groups, block, lambda: Partition(self._counts[block]))


def _cache_use(item: Item[Any]) -> tuple[float, int]:
    """For images like this one: the most pixels of one that is cached, and the bytes of a pixel with its mask.

    The order of a shuffle depends on this, so it must not depend on seek tables.
    """
    mask_bytes = LABEL_PIXEL_BYTES if sample_kind(item).classifies == "pixels" else 0
    return LARGE_PIXELS if item.lazy_image.reads_windows else math.inf, pixel_bytes(item.lazy_image) + mask_bytes


def _remembered(memory: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """The last few are kept, in a dict that is ordered by use."""
    memory[key] = memory.pop(key) if key in memory else make()
    if len(memory) > _IMAGES_KEPT:
        del memory[next(iter(memory))]
    return memory[key]
