"""The stage that makes a sample of each tile."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hfvision.codecs.encoded import checksum
from hfvision.hashing import key_of
from hfvision.items.item import Item
from hfvision.items.semantic import MaskTarget
from hfvision.streaming.decode_cache import DecodedImages, Wanted
from hfvision.streaming.shared_pictures import SharedMap, SharedPicture
from hfvision.streaming.stages import Blocks, Draws, Runs
from hfvision.tiling.rules import TileRules
from hfvision.window import Window

_VISITS_KEPT = 96
# Overlapping tiles decode the same blocks of the tiled codec again and again. So workers decode an image of up to so
# many pixels whole, and share it.
_SMALL_PIXELS = 2**22
_LEAST_CACHE_BYTES = 256 * 10**6


class Tiled:
    """`before` has one sample an image, in the same order in every epoch."""

    lane_count = 1

    def __init__(self, before: Any, rules: TileRules) -> None:
        self.before, self._rules, self._images = before, rules, Blocks(before.block_sizes)
        self._counts, pixels, pixels_by_tile, largest = [], 0.0, 0.0, 0
        first = before.item(0, 0, None) if before.block_sizes.sum() else None
        most = _SMALL_PIXELS if first and first.picture.reads_windows else math.inf
        # As the cache counts an image and a mask.
        per_pixel = 6 if first and isinstance(first.target, MaskTarget) else 3
        for block in range(len(before.block_sizes)):
            sizes = np.column_stack([before.column(block, name) for name in ("height", "width")]).astype(np.int64)
            self._counts.append(self._count_tiles(block, sizes))
            areas = sizes.prod(axis=1) * (sizes.prod(axis=1) <= most)
            pixels += float(areas @ (self._counts[-1] > 0))
            pixels_by_tile += float(areas @ self._counts[-1])
            largest = max(largest, int(areas.max(initial=0)))
        self.block_sizes = np.array([counts.sum() for counts in self._counts], np.int64)
        self._blocks = Blocks(self.block_sizes)
        self._decoded = DecodedImages(limit=max(4 * largest * per_pixel, _LEAST_CACHE_BYTES))
        share = per_pixel / max(self.block_sizes.sum(), 1)
        self.runs = Runs(self._counts.__getitem__, pixels_by_tile * share, pixels * share, (self._decoded,))
        self._tiles_of: dict[int, Blocks] = {}
        self._visits: dict[tuple[int, int], tuple[Item[Any], list[Window]]] = {}

    @property
    def identity(self) -> list[Any]:
        rules = self._rules
        numbers = *rules.tiling.overlap, rules.min_area_ratio, rules.keep_empty, rules.include_whole, rules.pad
        return ["tile", rules.tiling.size, [float(n) for n in numbers], str(rules.seed), self.before.identity]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tiles_of": {}, "_visits": {}}

    def item(self, position: int, epoch: int, rng: Draws) -> Item[Any]:
        block, position = self._blocks.find(position)
        row, number = _remembered(self._tiles_of, block, lambda: Blocks(self._counts[block])).find(position)
        image = self._images.starts.item(block) + row
        item, windows = _remembered(self._visits, (image, epoch), partial(self._visit, image))
        window = windows[number]
        if len(windows) > 1:
            item = self._shared(item, key_of(image, epoch), len(windows), window)
        else:
            self._visits.pop((image, epoch))
        return self._rules.cut(item, window)

    def column(self, block: int, name: str) -> np.ndarray:
        return self.before.column(block, name).repeat(self._counts[block])

    def _visit(self, image: int) -> tuple[Item[Any], list[Window]]:
        item = self.before.item(image, 0, None)
        return item, self._rules.kept_windows(item)

    def _count_tiles(self, block: int, sizes: np.ndarray) -> np.ndarray:
        if self._rules.keep_empty < 1:
            start = self._images.starts.item(block)
            return np.array([len(self._visit(start + row)[1]) for row in range(len(sizes))], np.int32)
        _, firsts, positions = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_index=True, return_inverse=True)
        distinct = sizes[firsts]
        counts = np.array(
            [math.prod(map(len, self._rules.tiling.starts(size))) for size in distinct.tolist()], np.int32
        )
        return (counts + (counts > 1) * self._rules.include_whole).astype(np.int32)[positions.ravel()]

    def _shared(self, item: Item[Any], visit: int, uses: int, window: Window) -> Item[Any]:
        """The item with pictures that come from the cache."""

        def shared(name: str, source: Any, kind: type, decode: Callable[[], np.ndarray]) -> Any:
            if source.reads_windows and (name != "image" or math.prod(item.size) > _SMALL_PIXELS):
                return source
            wanted = Wanted(key_of(visit, checksum(name.encode())) or 1, item.size, uses, decode)
            return kind(source, self._decoded, wanted, window)

        target, changes = item.target, {}
        if maps := target.extras.maps() if hasattr(target, "extras") else {}:
            changes["extras"] = target.extras | {k: shared(k, v, SharedMap, v.decode) for k, v in maps.items()}
        if isinstance(target, MaskTarget):
            changes["semantic"] = shared("semantic", target.lazy_semantic, SharedMap, target.lazy_semantic.decode)
        picture = shared("image", item.picture, SharedPicture, partial(item.picture.read, Window.whole(item.size)))
        return item.replace(image=picture, target=target.replace(**changes) if changes else target)


def _remembered(memory: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """The last few are kept, in a dict that is ordered by use."""
    memory[key] = memory.pop(key) if key in memory else make()
    if len(memory) > _VISITS_KEPT:
        del memory[next(iter(memory))]
    return memory[key]
