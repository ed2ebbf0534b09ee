"""Which tiles an image gives, at the places that SAHI gives them, and the part of an item that lies in each."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from hfvision.codecs.coordinate_systems import metres_per_pixel
from hfvision.codecs.encoded import checksum
from hfvision.data import rotated_boxes
from hfvision.data.extras import Extras
from hfvision.data.item import Deferred, Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import LARGE_PIXELS, read_once
from hfvision.data.targets import MaskTarget, Objects, box_areas, objects_of, with_objects
from hfvision.errors import DataError, share, warn
from hfvision.render import warps
from hfvision.render.chain import Chain
from hfvision.render.fused_raster import with_operation
from hfvision.render.objects import boxes_inside
from hfvision.render.warps import crop_to, enclosing_window, map_bounds, scale_and_shift
from hfvision.targets.base import TargetKind
from hfvision.targets.clips import Clips
from hfvision.targets.registry import sample_kind, task_kind
from hfvision.tiling.foreground import coarse_level, foreground_shares
from hfvision.transforms import arguments
from hfvision.transforms.history import History, shrink_warp
from hfvision.transforms.operations import apply_operations, follow_image, with_pictures_as_rasters
from hfvision.utils import key_of
from hfvision.window import Size, Window

# SAHI's automatic sizes. Each row has the most pixels of an image, the tiles along its short side, and their overlap.
_AUTOMATIC = ((2**21, 1, 0.8), (2**24, 2, 0.4), (float("inf"), 4, 0.4))
_NOT_WORTH_TILING = 2**19
_MOST_MASK_PIXELS = 2**26
_MOST_ENLARGEMENT = 100
BLANK, EMPTY, LABELLED = range(3)
"""What a window shows: too little foreground, nothing that is labelled, or something that is."""
_BACKGROUND = re.compile(r"_*(back ?ground|bg|void|unlabell?ed|none|nothing|others?|clutter|0)_*", re.IGNORECASE)


def level_size(item: Item[Any], level: int) -> Size:
    """Return the size of a pyramid level, or refuse one that the image lacks."""
    if not level:
        return item.size
    if level >= len(sizes := item.level_sizes):
        listed = ", ".join(f"{width}x{height}" for height, width in sizes)
        raise ValueError(
            f"{item.key!r} has no level {level}. Its levels, from 0, are {listed}. Only a pyramidal TIFF has several, "
            "before any transform."
        )
    return sizes[level]


def item_at_level(item: Item[Any], level: int) -> Item[Any]:
    """Return the item with the pixels of a pyramid level, and with its target and rasters scaled to fit."""
    if not level:
        return item
    shrunk = apply_operations(item, [shrink_warp(item.size, level_size(item, level))])
    levels = item.lazy_image.levels  # pixels that have been read have none, since they may have been edited
    return shrunk._moved(levels[level - 1], shrunk.lazy_target, shrunk.history) if levels else shrunk


def size_at_resolution(item: Item[Any], resolution: float) -> Size:
    """Return the size at which a pixel is that many metres on a scene, or microns on a slide."""
    place = item.lazy_image.place
    sides = place and (metres_per_pixel(place, item.size) if place.transform else place.microns)
    if not place or not sides:
        raise DataError(
            f"{item.key!r} does not state the size of its pixels, so it has no tiles at a resolution. Save it as a "
            "TIFF that does, or leave out resolution."
        )
    if max(sides) > _MOST_ENLARGEMENT * resolution:
        unit = "metres" if place.transform else "microns"
        raise ValueError(f"{item.key!r} has pixels of {max(sides):.3g} {unit}, far from resolution={resolution}.")
    return max(round(item.size[0] * sides[1] / resolution), 1), max(round(item.size[1] * sides[0] / resolution), 1)


def background_of(item: Item[MaskTarget]) -> int:
    """Return the class of a mask that stands for nothing, or its ignore index if there is none."""
    classes = item.metainfo.classes if item.metainfo else ()
    return 0 if not classes or _BACKGROUND.fullmatch(classes[0]) else item.target.ignore_index


def _scale_window(window: Window, size: Size, other: Size) -> Window:
    """Scale a window from a level of `size` to a level of the size `other`, rounding outwards."""
    if size == other:
        return window
    bounds = map_bounds(scale_and_shift(other[1] / size[1], other[0] / size[0]), window.xyxy)
    return enclosing_window(bounds).overlap(Window.whole(other))


def slice_target(kind: TargetKind, target: Any, window: Window, canvas: Size, min_area_ratio: float) -> Any:
    return kind.cut(target, window, Chain(canvas, (crop_to(window),)), min_area_ratio)


def slice_item(
    item: Item[Any], window: Window, min_area_ratio: float, pad_to: Size | None = None, place: Window | None = None
) -> Item[Any]:
    """Cut a tile from an item, without reading pixels. With `pad_to`, a smaller tile is padded right and below.

    `place` is the window by which the tile is known, if that is another.
    """
    item = with_pictures_as_rasters(item)
    place = place or window
    crop = crop_to(window)
    kind = sample_kind(item, "There are no tiles of")
    cut = partial(slice_target, kind, item.target, window, item.size, min_area_ratio)
    tile = item.replace(
        image=with_operation(item.lazy_image, crop),
        target=Deferred(window.size, cut) if kind.has_geometry else cut(),
        key=f"{item.key}@{place.top},{place.left},{place.height}x{place.width}",
        source_key=item.key,
        window=place,
        history=History.of(item).then((crop,), window.size),
        rasters={name: follow_image(raster, (crop,)) for name, raster in item._rasters.items()},
    )
    if not pad_to or (pad_to[0] <= window.height and pad_to[1] <= window.width):
        return tile
    margins = 0, 0, max(pad_to[1] - window.width, 0), max(pad_to[0] - window.height, 0)
    return apply_operations(tile, [warps.pad(window.size, margins, (0, 0, 0))])


def decode_once(item: Item[Any]) -> Item[Any]:
    """Prepare an item for cutting several tiles: decode it now, unless a tile can decode only its own part."""
    image = item.lazy_image
    if math.prod(image.size) > LARGE_PIXELS and image.seeks:
        image = read_once(image, reads=0)
    elif not image.reads_windows:
        image = image.with_values(image.to_array())
    return item.replace(image=image)._with_rasters(lambda _, raster: read_once(raster))


def is_enough(shares: np.ndarray, min_area_ratio: float) -> np.ndarray:
    """Tell which shares of an object's area keep it in a tile, with room for rounding."""
    return shares >= min_area_ratio - 1e-7


def warn_of_lost(count: int, min_area_ratio: float, where: str) -> None:
    warn(
        f"No tile holds min_area_ratio={min_area_ratio} of {count} object{'s' * (count > 1)}, so the tiles show "
        f"{'them' if count > 1 else 'it'} without a label. {where} Lower min_area_ratio, or take larger tiles."
    )


def count_lost(boxes: np.ndarray, windows: Sequence[Window], min_area_ratio: float) -> int:
    """Count the (N, 4) or (N, 5) boxes that none of the windows keeps."""
    for window in windows:
        if not len(boxes):
            break
        boxes = np.delete(boxes, boxes_inside(boxes, window, min_area_ratio)[0], axis=0)
    return len(boxes)


def is_tile_key(key: str) -> bool:
    return bool(re.search(r"@\d+,\d+,\d+x\d+$", key))


def distinct_sizes(sizes: np.ndarray) -> tuple[list[Size], np.ndarray]:
    """List the distinct ones of (N, 2) int64 sizes, and tell which each is. np.unique is slow on rows."""
    packed, size_of = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_inverse=True)
    return [divmod(size, 2**32) for size in packed.tolist()], size_of


class Grid(Sequence[Window]):
    """Windows of one size, row by row, and then any `further` ones. A slide has too many to make them all."""

    def __init__(self, tops: list[int], lefts: list[int], size: Size, further: tuple[Window, ...] = ()) -> None:
        self.tops = tops
        self.lefts = lefts
        self.size = size
        self._further = further

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts) + len(self._further)

    def __getitem__(self, number: int) -> Window:  # type: ignore[override]
        row, column = divmod(number, len(self.lefts))
        if row >= len(self.tops):
            return self._further[number - len(self.tops) * len(self.lefts)]
        return Window(self.tops[row], self.lefts[column], *self.size)

    def moved(self, number: int, key: int) -> Window:
        """Move a window by chance, up to halfway to each of its neighbours, so that no two become one."""
        row, column = divmod(number, len(self.lefts))
        if row >= len(self.tops):
            return self[number]
        top = _moved_start(self.tops, row, key_of(key, 0))
        left = _moved_start(self.lefts, column, key_of(key, 1))
        return Window(top, left, *self.size)


def _moved_start(starts: list[int], number: int, key: int) -> int:
    first = (starts[number - 1] + starts[number]) // 2 + 1 if number else 0
    last = (starts[number] + starts[min(number + 1, len(starts) - 1)]) // 2
    return first + key % (last + 1 - first)


@dataclass(frozen=True)
class _Windows(Sequence[Window]):
    """Windows that are worked out when they are asked for."""

    length: int
    window: Callable[[int], Window]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, number: int) -> Window:  # type: ignore[override]
        return self.window(range(self.length)[number])


@dataclass(frozen=True)
class Tiling:
    """The size and overlap of tiles, as (height, width). Without a size, each image gets SAHI's automatic one."""

    size: Size | None
    overlap: tuple[float, float]

    @classmethod
    def from_arguments(cls, size: int | Sequence[int] | str | None, overlap: float | Sequence[float]) -> Self:
        shares = arguments.numbers(overlap, "overlap", (1, 2))
        if not all(0 <= share < 1 for share in shares):
            raise ValueError(
                f"overlap is the share of a tile that its neighbour covers: from 0 to below 1, not {overlap}."
            )
        automatic = size is None or (isinstance(size, str) and size == "auto")
        return cls(None if automatic else arguments.size(size), (shares[0], shares[-1]))

    def tile_size(self, image: Size) -> Size:
        return self._size_and_overlap(image)[0]

    def starts(self, image: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the top of each row and the left of each column. The last ones move back, to end with the image."""
        tops, lefts = (
            np.append(np.arange(0, length - side, side - int(share * side)), max(length - side, 0))
            for length, side, share in zip(image, *self._size_and_overlap(image), strict=True)
        )
        return tops, lefts

    def windows(self, image: Size) -> Grid:
        """Return an image's windows, row by row. An image that is smaller than a tile gives a smaller one."""
        tops, lefts = self.starts(image)
        height, width = self.tile_size(image)
        return Grid(tops.tolist(), lefts.tolist(), (min(height, image[0]), min(width, image[1])))

    def best_shares(self, sizes: np.ndarray, boxes: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Return the largest share of each of (M, 4) boxes that one tile holds.

        `sizes` is (N, 2), and `images` has the number of each box's image.
        """
        distinct, size_of = distinct_sizes(sizes)
        grids = np.array(list(map(self._size_and_overlap, distinct)))
        # As x and y, like the boxes.
        sides, overlaps = grids[size_of[images], :, ::-1].swapaxes(0, 1)
        steps = sides - np.floor(overlaps * sides)
        sides = np.minimum(sides, sizes[images, ::-1])
        last = sizes[images, ::-1] - sides
        boxes = boxes.astype(np.float64)
        low, high = boxes[:, :2], boxes[:, 2:]
        # Along each axis, the best tile is the last that starts before the box, or the next.
        starts = np.clip((low // steps + np.array((0, 1))[:, None, None]) * steps, 0, last)
        inside = (np.minimum(high, starts + sides) - np.maximum(low, starts)).max(axis=0).clip(0)
        return inside.prod(axis=1) / np.maximum(box_areas(boxes), 1e-12)

    def _size_and_overlap(self, image: Size) -> tuple[Size, tuple[float, float]]:
        height, width = image
        if self.size is not None or height * width <= _NOT_WORTH_TILING:
            return self.size or image, self.overlap
        count, share = next((count, share) for most, count, share in _AUTOMATIC if height * width <= most)
        rows = 2 * count if height > width else count
        columns = 2 * count if width > height else count
        size = max(height // rows, 1), max(width // columns, 1)
        return size, (share, share)


@dataclass(frozen=True)
class TileRules:
    """The arguments of `Stream.tile`."""

    tiling: Tiling
    min_area_ratio: float
    keep_empty: float
    include_whole: bool
    pad: bool
    seed: int
    level: int = 0
    resolution: float | None = None
    keep: float = 0
    jitter: bool = False
    _warned_of: list[str] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        share(self.min_area_ratio, "min_area_ratio")
        share(self.keep_empty, "keep_empty")
        share(self.keep, "keep")
        if self.resolution is not None and (self.level or not 0 < self.resolution < math.inf):
            raise ValueError(f"resolution is a pixel's size above 0, in the place of level, not {self.resolution!r}.")

    @property
    def is_scaled(self) -> bool:
        return bool(self.level or self.resolution)

    @property
    def drops_tiles(self) -> bool:
        return self.keep_empty < 1 or self.keep > 0

    def scaled_size(self, item: Item[Any]) -> Size:
        """Return the size of the image that the tiles are cut from."""
        return size_at_resolution(item, self.resolution) if self.resolution else level_size(item, self.level)

    def _scaled(self, item: Item[Any]) -> Item[Any]:
        if self.resolution and (size := self.scaled_size(item)) != item.size:
            return apply_operations(item, [shrink_warp(item.size, size)])
        return item_at_level(item, self.level)

    @property
    def may_lose_objects(self) -> bool:
        return self.min_area_ratio > 0 and not self.include_whole

    def lost_objects(self, item: Item[Any]) -> int:
        """Count the item's objects of which no tile holds `min_area_ratio`."""
        if (objects := objects_of(item.target)) is None:
            return 0
        item = self._scaled(item.replace(target=with_objects(item.target, objects._fitted(shapes=None))))
        objects = objects_of(item.target) or objects
        is_upright = objects.boxes.shape[1] == 4
        bounds = rotated_boxes.upright_bounds(objects.boxes)
        shares = self.tiling.best_shares(np.array([item.size]), bounds, np.zeros(len(bounds), int))
        if is_upright:
            return int(np.count_nonzero(~is_enough(shares, self.min_area_ratio)))
        # The tile with the most of its bounds lacks at most the rest of those, which settles most rotated boxes.
        least = 1 - (1 - shares) * box_areas(bounds) / np.maximum(box_areas(objects.boxes), 1e-12)
        return count_lost(objects.boxes[least < self.min_area_ratio], self.windows(item.size), self.min_area_ratio)

    def cut(self, item: Item[Any], window: Window) -> Item[Any]:
        """Cut the tile at `window`, in the level's pixels. It is named for its place at level 0."""
        place = window
        if self.is_scaled:
            place = _scale_window(window, self.scaled_size(item), item.size)
            if (objects := objects_of(item.target)) is not None:
                item = item._moved(item.lazy_image, with_objects(item.target, objects._near(place)), item.history)
            item = self._scaled(item)
        pad_to = self.tiling.tile_size(item.size) if self.pad else None
        return slice_item(item, window, self.min_area_ratio, pad_to, place)

    def windows(self, size: Size) -> Grid:
        grid = self.tiling.windows(size)
        has_whole = self.include_whole and len(grid) > 1
        return Grid(grid.tops, grid.lefts, grid.size, (Window.whole(size),)) if has_whole else grid

    def kept_windows(self, item: Item[Any]) -> Sequence[Window]:
        """Return the windows that stay, for images that come one by one. The first with lost objects gets a warning."""
        windows = self.windows(self.scaled_size(item))
        is_counted = len(windows) > 1 and self.may_lose_objects and not self._warned_of
        if is_counted and (lost := self.lost_objects(item)):
            self._warned_of.append(item.key)
            warn_of_lost(lost, self.min_area_ratio, f"That is in {item.key!r}, and further images are not counted.")
        if not self.drops_tiles:
            return windows
        return [windows[number] for number in self.kept_numbers(item, self.contents(item))]

    def contents(self, item: Item[Any]) -> np.ndarray:
        """Tell for each of `windows` whether it is BLANK, EMPTY or LABELLED, as (T,) uint8."""
        size = self.scaled_size(item)
        grid = self.windows(size)
        contents = np.full(len(grid), LABELLED, np.uint8)
        if self.keep:
            level = coarse_level(item.lazy_image, size, grid.size) or item.lazy_image
            shares = foreground_shares(level, size, grid.size, grid.tops, grid.lefts)
            contents[np.flatnonzero(shares < self.keep)] = BLANK
        if self.keep_empty < 1:
            is_labelled = self._content_test(item, size)
            contents[[number for number in np.flatnonzero(contents).tolist() if not is_labelled(grid[number])]] = EMPTY
        return contents

    def kept_numbers(self, item: Item[Any], contents: np.ndarray) -> list[int]:
        """Return the positions among `windows` of the tiles that stay."""
        key = key_of(operator.index(self.seed), checksum(item.key.encode()))
        grid = self.windows(self.scaled_size(item))
        return [
            number
            for number, content in enumerate(contents.tolist())
            if content == LABELLED or (content == EMPTY and key_of(key, *grid[number]) < self.keep_empty * 2**64)
        ]

    def jittered(self, item: Item[Any], contents: np.ndarray | None, count: int, cycle: int) -> Sequence[Window]:
        """Draw a cycle's `count` windows: all labelled ones, and empty ones for the rest. Each is moved a little."""
        size = self.scaled_size(item)
        grid = self.windows(size)
        key = key_of(operator.index(self.seed), checksum(item.key.encode()), cycle)
        if contents is None:
            return _Windows(count, lambda number: grid.moved(number, key_of(key, number)))
        labelled = np.flatnonzero(contents == LABELLED)
        empty = np.flatnonzero(contents == EMPTY)
        drawn = empty[key_of(key, empty.astype(np.uint64)).argsort()[: count - len(labelled)]]
        numbers = np.sort(np.concatenate((labelled, drawn)))
        # For scaled tiles, a mask would have to be drawn at the size of level 0.
        is_labelled = self._content_test(item, size, by_masks=not self.is_scaled) if self.keep_empty < 1 else None

        def window(position: int) -> Window:
            number = numbers.item(position)
            moved = grid.moved(number, key_of(key, number))
            has_lost_labels = is_labelled and contents[number] == LABELLED and not is_labelled(moved)
            return grid[number] if has_lost_labels else moved

        return _Windows(count, window)

    def _content_test(self, item: Item[Any], size: Size, by_masks: bool = False) -> Callable[[Window], bool]:
        """Return a test of whether a window, on the image at that `size`, shows an object or a class of its mask.

        An object's box decides alone, unless `by_masks`. The number of tiles, on which saved states rely, goes by that.
        """
        kind = sample_kind(item)
        frames = kind.frame_items(item) if isinstance(kind, Clips) else [item]
        tests = [self._frame_test(frame, by_masks) for frame in frames]
        return lambda window: any(test(_scale_window(window, size, item.size)) for test in tests)

    def _frame_test(self, item: Item[Any], by_masks: bool) -> Callable[[Window], bool]:
        if (objects := objects_of(item.target)) is not None:
            bare = objects._fitted(shapes=objects.shapes if by_masks else None, extras=Extras())
            return partial(_shows_object, bare, self.min_area_ratio)
        if not isinstance(target := item.target, MaskTarget):
            raise ValueError(
                f"keep_empty chooses among tiles without objects, but this {type(item).__name__} has no objects at "
                "all, and no mask. Leave it out."
            )
        background = background_of(item)
        semantic = target.lazy_semantic

        def shown(labels: np.ndarray) -> np.ndarray:
            return (labels != background) & (labels != target.ignore_index)

        if semantic.reads_windows and math.prod(semantic.size) > _MOST_MASK_PIXELS:
            return lambda window: bool(shown(semantic.read(window)).any())
        is_shown = shown(semantic.read_uncached())
        return lambda window: bool(is_shown[window.slices].any())


def _shows_object(objects: Objects, min_area_ratio: float, window: Window) -> bool:
    """Tell whether the tile at a window would keep any object."""
    near = objects._near(window)
    inside, _, shares = boxes_inside(near.boxes, window, min_area_ratio)
    if near.shapes is None or (shares >= 1).any():
        return bool(len(inside))
    masks = (near.shapes[number] for number in inside.tolist())
    return any(not mask.cut(near.canvas_size, window).is_blank or mask.is_blank for mask in masks)


def check_tileable(metainfo: Metainfo, result: str = "tiles") -> None:
    """Refuse a task whose samples cannot be cut into "tiles" or "bags"."""
    classifies = task_kind(metainfo).classifies
    if metainfo.task == "clips" and result == "tiles":
        return
    if classifies is None or (classifies == "tags" and result == "bags"):
        raise ValueError(f"A dataset for {metainfo.task} gives no {result}.")


def kept_tiles(
    rules: TileRules, keys: Sequence[bytes], sizes: np.ndarray, boxes: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run `TileRules.kept_numbers` on N images at once. Return how many tiles each keeps, and all their numbers.

    `sizes` is (N, 2). Image i has the upright boxes from `offsets[i]` to before `offsets[i + 1]` of the (M, 4) `boxes`.
    """
    from hfvision.render.box_kernels import tiles_have_objects

    distinct, size_of = distinct_sizes(sizes)
    grids = [_window_array(rules, size) for size in distinct]
    lengths = np.array(list(map(len, grids)))
    counts = lengths[size_of]
    images = np.arange(len(sizes)).repeat(counts)
    numbers = np.arange(len(images)) - (counts.cumsum() - counts)[images]
    windows = np.vstack(grids).take((lengths.cumsum() - lengths)[size_of][images] + numbers, axis=0)
    is_kept = tiles_have_objects(windows, images, boxes, offsets, float(rules.min_area_ratio))
    if rules.keep_empty:
        empty = np.flatnonzero(~is_kept)
        is_kept[empty] = _stay_by_chance(rules, [keys[image] for image in images[empty].tolist()], windows[empty])
    return np.bincount(images[is_kept], minlength=len(sizes)).astype(np.int32), numbers[is_kept]


@lru_cache(4096)
def _window_array(rules: TileRules, size: Size) -> np.ndarray:
    """Return an image's windows as (T, 4) top, left, height, width."""
    return np.array(list(rules.windows(size)), np.int64)


def _stay_by_chance(rules: TileRules, keys: Sequence[bytes], windows: np.ndarray) -> np.ndarray:
    """Tell which of T empty tiles stay. `keys` has the key of each one's image."""
    checksums = np.fromiter(map(checksum, keys), np.uint64, len(keys))
    image_keys = key_of(operator.index(rules.seed), checksums)
    return key_of(image_keys, *windows.T.astype(np.uint64)) < np.uint64(np.ceil(rules.keep_empty * 2**64))
