"""An image as the bag of its tiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from hfvision.bags.spatial import build_adjacency
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform, run_transform
from hfvision.targets.table import sample_kind, task_kind
from hfvision.targets.whole_image import NO_LABEL
from hfvision.tiling.rules import Tiling
from hfvision.tiling.slicing import decoded_once, slice_item

_BLANK_LEVELS = 15, 220


@dataclass(frozen=True)
class BagRules:
    """See `Stream.bags`."""

    tiling: Tiling
    max_instances: int | None
    keep: Callable[[np.ndarray], bool] | float | None
    min_area_ratio: float
    transform: Transform | None
    dist_thr: float | None

    def bag(self, item: Item[Any], context: Context) -> TensorDict:
        item = decoded_once(item)
        windows, size = self.tiling.windows(item.size), self.tiling.tile_size(item.size)
        numbers = range(len(windows)) if self.max_instances is None else context.rng.permutation(len(windows)).tolist()
        tiles = ((number, slice_item(item, windows[number], self.min_area_ratio, size)) for number in numbers)
        # A model cannot attend to nothing, so an image that is all background keeps one tile.
        kept = dict(islice((entry for entry in tiles if self._is_kept(entry[1])), self.max_instances))
        kept = dict(sorted(kept.items())) or {0: slice_item(item, windows[0], self.min_area_ratio, size)}
        instances = [run_transform(self.transform, tile, context) if self.transform else tile for tile in kept.values()]
        coords = torch.tensor([divmod(number, len(self.tiling.starts(item.size)[1])) for number in kept])
        bag = {"X": stacked_images(instances), "coords": coords}
        if (kind := sample_kind(item)).classifies == "image":
            bag["Y"] = torch.tensor(kind.labels(item.target).max(initial=NO_LABEL))
        else:
            bag["y_inst"] = torch.tensor([_instance_label(tile) for tile in instances])
            bag["Y"] = bag["y_inst"].max()
        return TensorDict(bag if self.dist_thr is None else bag | {"adj": build_adjacency(coords, self.dist_thr)})

    def _is_kept(self, tile: Item[Any]) -> bool:
        if self.keep is None or callable(self.keep):
            return self.keep is None or bool(self.keep(tile.image))
        blank = (tile.image.max(axis=2) < _BLANK_LEVELS[0]) | (tile.image.min(axis=2) > _BLANK_LEVELS[1])
        return bool(1 - blank.mean() >= self.keep)


def stacked_images(items: Iterable[Item[Any]]) -> torch.Tensor:
    """(N, C, H, W) float32 from 0 to 1."""
    images = [item.image for item in items]
    if len(shapes := {image.shape for image in images}) > 1:
        raise ValueError(f"The instances of a bag must have one shape, not {sorted(shapes)}. Resize them.")
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255


def bag_classes(metainfo: Metainfo) -> tuple[str, ...]:
    """Objects count from 1 in a bag, which leaves 0 for a tile that has none."""
    return ("background", *metainfo.classes) if task_kind(metainfo).classifies == "objects" else metainfo.classes


def _instance_label(tile: Item[Any]) -> int:
    kind = sample_kind(tile)
    labels = kind.labels(tile.target)
    return int((labels + 1 if kind.classifies == "objects" else labels).max(initial=0))
