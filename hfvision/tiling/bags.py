"""An image as the bag of its tiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.bags.spatial import build_adjacency
from hfvision.errors import warn
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform, run_transform
from hfvision.targets.table import sample_kind, task_kind
from hfvision.targets.whole_image import NO_LABEL
from hfvision.tiling.levels import at_level
from hfvision.tiling.rules import Tiling
from hfvision.tiling.slicing import decoded_once, slice_item
from hfvision.tiling.tissue import coarse_shares, shown_pixels


@dataclass(frozen=True)
class BagRules:
    """See `Stream.bags`."""

    tiling: Tiling
    max_instances: int | None
    keep: Callable[[np.ndarray], bool] | float | None
    min_area_ratio: float
    transform: Transform | None
    dist_thr: float | None
    level: int = 0

    def bag(self, whole: Item[Any], context: Context) -> TensorDict:
        item = decoded_once(at_level(whole, self.level))
        windows, size = self.tiling.windows(item.size), self.tiling.tile_size(item.size)
        numbers = range(len(windows)) if self.max_instances is None else context.rng.permutation(len(windows)).tolist()
        if self.keep and not callable(self.keep):
            # A coarse level blurs thin tissue, so it only rules tiles out. Their own pixels decide on the others.
            shares = coarse_shares(whole.lazy_image, item.size, windows)
            numbers = numbers if shares is None else [number for number in numbers if shares[number] >= self.keep / 2]
        tiles = ((number, slice_item(item, windows[number], self.min_area_ratio, size)) for number in numbers)
        # A model cannot attend to nothing, so an image that is all background keeps one tile.
        kept = dict(islice((entry for entry in tiles if self._is_kept(entry[1])), self.max_instances))
        kept = dict(sorted(kept.items())) or {0: slice_item(item, windows[0], self.min_area_ratio, size)}
        instances = [run_transform(self.transform, tile, context) if self.transform else tile for tile in kept.values()]
        coords = torch.tensor([divmod(number, len(windows.lefts)) for number in kept])
        bag = {"X": stacked_images(instances), "coords": coords}
        if item._rasters:
            warn(f"A bag holds only the tiles of the image, so the raster {min(item._rasters)!r} is left out.")
        if (kind := sample_kind(item)).classifies == "image":
            bag["Y"] = torch.tensor(kind.labels(item.target).max(initial=NO_LABEL))
        else:
            bag["y_inst"] = torch.tensor([_instance_label(tile) for tile in instances])
            bag["Y"] = bag["y_inst"].max()
        return TensorDict(bag if self.dist_thr is None else bag | {"adj": build_adjacency(coords, self.dist_thr)})

    def _is_kept(self, tile: Item[Any]) -> bool:
        if self.keep is None or callable(self.keep):
            return self.keep is None or bool(self.keep(tile.image))
        blank = ~shown_pixels(tile.image, tile.nodata)
        return bool(1 - blank.mean() >= self.keep)


def stacked_images(items: Iterable[Item[Any]]) -> torch.Tensor:
    """(N, C, H, W) float32. uint8 becomes 0 to 1, and other values stay as they are."""
    images = [item.image for item in items]
    if len(shapes := {image.shape for image in images}) > 1:
        raise ValueError(f"The instances of a bag must have one shape, not {sorted(shapes)}. Resize them.")
    stack = (
        torch.from_numpy(np.stack(images))
        .permute(0, 3, 1, 2)
        .to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    )
    return stack.div_(255) if images[0].dtype == np.uint8 else stack


def bag_classes(metainfo: Metainfo) -> tuple[str, ...]:
    """Objects count from 1 in a bag, which leaves 0 for a tile that has none."""
    return ("background", *metainfo.classes) if task_kind(metainfo).classifies == "objects" else metainfo.classes


def _instance_label(tile: Item[Any]) -> int:
    kind = sample_kind(tile)
    labels = kind.labels(tile.target)
    return int((labels + 1 if kind.classifies == "objects" else labels).max(initial=0))
