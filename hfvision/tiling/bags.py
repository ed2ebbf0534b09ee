"""An image as the bag of its tiles that show something."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.bags import build_adjacency, mark_missing
from hfvision.data import rotated_boxes
from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import missing_values
from hfvision.data.targets import Objects
from hfvision.errors import warn
from hfvision.render.objects import boxes_inside
from hfvision.targets.registry import sample_kind, task_kind
from hfvision.targets.whole_image import NO_LABEL
from hfvision.tiling.foreground import coarse_level, foreground, foreground_shares
from hfvision.tiling.rules import Grid, Tiling, decode_once, is_enough, item_at_level, slice_item
from hfvision.transforms.base import Context, Transform, run_transform
from hfvision.window import Window


@dataclass(frozen=True)
class BagRules:
    """The arguments of `Stream.bags`."""

    tiling: Tiling
    max_instances: int | None
    keep: Callable[[np.ndarray], bool] | float | None
    min_area_ratio: float
    transform: Transform | None
    dist_thr: float | None
    level: int = 0

    def bag(self, whole: Item[Any], context: Context) -> TensorDict:
        """Make the bag of an image, with the fields that `Stream.bags` describes."""
        item = decode_once(item_at_level(whole, self.level))
        windows = self.tiling.windows(item.size)
        kept = self._kept_tiles(whole, item, windows, context)
        instances = [run_transform(self.transform, tile, context) if self.transform else tile for tile in kept.values()]
        coords = torch.tensor([divmod(number, len(windows.lefts)) for number in kept])
        bag = {"X": stack_images(instances), "coords": coords}
        if item._rasters:
            warn(f"A bag holds only the tiles of the image, so the raster {min(item._rasters)!r} is left out.")
        if (kind := sample_kind(item)).classifies == "image":
            bag["Y"] = torch.tensor(kind.labels(item.target).max(initial=NO_LABEL))
        else:
            labels = [_instance_label(tile) for tile in instances]
            if kind.classifies == "objects":
                labels = list(map(max, labels, self._large_labels(item.target, [windows[n] for n in kept])))
            bag["y_inst"] = torch.tensor(labels)
            bag["Y"] = bag["y_inst"].max()
        return TensorDict(bag if self.dist_thr is None else bag | {"adj": build_adjacency(coords, self.dist_thr)})

    def _kept_tiles(self, whole: Item[Any], item: Item[Any], windows: Grid, context: Context) -> dict[int, Item[Any]]:
        """Cut the tiles that stay, by rising number, from `item`, which is `whole` at the level."""
        size = self.tiling.tile_size(item.size)
        numbers = range(len(windows)) if self.max_instances is None else context.rng.permutation(len(windows)).tolist()
        if self.keep and not callable(self.keep) and (level := coarse_level(whole.lazy_image, item.size, windows.size)):
            # A coarse level blurs thin tissue, so it only rules tiles out. Their own pixels decide on the others.
            shares = foreground_shares(level, item.size, windows.size, windows.tops, windows.lefts)
            numbers = [number for number in numbers if shares[number] >= self.keep / 2]
        kept = {}
        for number in numbers:
            if self._is_kept(tile := slice_item(item, windows[number], self.min_area_ratio, size)):
                kept[number] = tile
            if len(kept) == self.max_instances:
                break
        # A model cannot attend to nothing, so an image that is all background keeps one tile.
        return dict(sorted(kept.items())) or {0: slice_item(item, windows[0], self.min_area_ratio, size)}

    def _large_labels(self, objects: Objects, windows: Sequence[Window]) -> list[int]:
        """Label tiles by the objects that no tile keeps. Of those, `min_area_ratio` of the largest part is enough."""
        bounds = rotated_boxes.upright_bounds(objects.boxes)
        best = self.tiling.best_shares(np.array([objects.canvas_size]), bounds, np.zeros(len(bounds), np.int64))
        is_large = ~is_enough(best, self.min_area_ratio) & (objects.iscrowd == 0)
        if not is_large.any():
            return [0] * len(windows)
        boxes = objects.boxes[is_large]
        labels = objects.labels[is_large] + 1
        best = best[is_large]
        parts = (boxes_inside(boxes, window, 0) for window in windows)
        return [
            int(labels[inside[is_enough(shares / best[inside], self.min_area_ratio)]].max(initial=0))
            for inside, _, shares in parts
        ]

    def _is_kept(self, tile: Item[Any]) -> bool:
        if self.keep is None:
            return True
        if callable(self.keep):
            return bool(self.keep(tile.image))
        blank = ~foreground(tile.image, tile.lazy_image)
        return bool(1 - blank.mean() >= self.keep)


def stack_images(items: Iterable[Item[Any]]) -> torch.Tensor:
    """Stack images as (N, C, H, W) float32. uint8 becomes 0 to 1, and no-data 0. Other values stay as they are."""
    items = list(items)
    images = [item.image for item in items]
    if len(shapes := {image.shape for image in images}) > 1:
        raise ValueError(f"The instances of a bag must have one shape, not {sorted(shapes)}. Resize them.")
    stack = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    stack = stack.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for tile, item in zip(stack, items, strict=True):
        if item.lazy_image.kind != "photo":
            mark_missing(tile, missing_values(item.image, item.nodata))
    return stack.div_(255) if images[0].dtype == np.uint8 else stack


def bag_classes(metainfo: Metainfo) -> tuple[str, ...]:
    """Return the class names of a bag. Objects count from 1, which leaves 0 for a tile that has none."""
    return ("background", *metainfo.classes) if task_kind(metainfo).classifies == "objects" else metainfo.classes


def _instance_label(tile: Item[Any]) -> int:
    """Return the largest class in a tile. Crowds are no objects, and a mask that is all ignored gives no label."""
    kind = sample_kind(tile)
    labels = kind.labels(tile.target)
    if kind.classifies == "objects":
        return int((labels[tile.target.iscrowd == 0] + 1).max(initial=0))
    return int(labels.astype(np.int64).max(initial=NO_LABEL))
