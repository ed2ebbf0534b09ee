"""Runs a model over a large image, in batches of tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hfvision.draw.canvas import drawable_pixels
from hfvision.errors import guess, warn
from hfvision.evaluation.models import Model, evaluating
from hfvision.items.item import ImageWithLabel, Item
from hfvision.items.objects import Objects
from hfvision.loading.collation import collate
from hfvision.loading.normalization import Normalize
from hfvision.tiling.merging import Blend, Stitcher, as_objects
from hfvision.tiling.rules import Tiling
from hfvision.tiling.slicing import decoded_once, slice_item
from hfvision.tiling.split import prepare_sahi_split
from hfvision.transforms.padding import Letterbox
from hfvision.validation import at_least, one_of

_MERGE_OPTIONS = ("method", "metric", "threshold", "class_agnostic")


def predict_tiled(
    model: Model,
    image: Any,
    size: int | Sequence[int] | str | None = (512, 512),
    overlap: float | Sequence[float] = 0.2,
    *,
    batch_size: int = 8,
    include_whole: bool = False,
    device: torch.device | str | None = None,
    normalize: Normalize | None = None,
    blend: Blend = "gaussian",
    **merge_options: Any,
) -> Objects | np.ndarray:
    """For a detector, a target with `scores`. For a segmenter, (C, H, W) float32 logits.

    Args:
        model: Takes (B, C, h, w) float32 tiles from 0 to 1, all of `size`. Returns a dict of `boxes`, `scores` and
            maybe `labels`, `masks` and `keypoints` for each; or (B, C, h, w) logits, alone or as `out` or `logits`.
        image: An item, an (H, W, C) array, a (C, H, W) tensor, a Pillow image or the bytes of a file.
        include_whole: Also show a detector the whole image, shrunk to one tile, for objects that no tile holds.
        device: That of the model's parameters by default.
        normalize: (mean, std), as for the Loader.
        blend: How logits are weighted where tiles overlap.
        merge_options: Those of `merge_predictions`.
    """
    one_of(blend, "blend", Blend)
    if unknown := merge_options.keys() - _MERGE_OPTIONS:
        raise TypeError(
            f"predict_tiled has no argument {min(unknown)!r}. {guess(min(unknown), _MERGE_OPTIONS)}".strip()
        )
    raster = (image if isinstance(image, Item) else ImageWithLabel(_channels_last(image), None)).lazy_image
    item = decoded_once(ImageWithLabel(raster, None))
    split, tile_size = prepare_sahi_split(item, size, overlap), Tiling.checked(size, overlap).tile_size(item.size)
    tiles = [slice_item(item, window, 0, tile_size) for window in split.crop_windows]
    found: list[Objects] = []
    stitcher = None
    with evaluating(model, device, normalize) as run:
        for start in range(0, len(tiles), at_least(1, batch_size, "batch_size")):
            part = tiles[start : start + batch_size]
            for result, window in zip(_results(run, part), split.crop_windows[start:], strict=False):
                if isinstance(result, Mapping | Objects):
                    found.append(as_objects(result, window.size))
                else:
                    stitcher = stitcher or Stitcher(item.size, tile_size, blend)
                    stitcher.add(result, window)
        if stitcher:
            if unused := [*merge_options, *["include_whole"] * include_whole]:
                warn(f"{' and '.join(unused)} of predict_tiled are for detectors, and have no effect on logits.")
            return stitcher.result()
        whole = None
        if include_whole and len(tiles) > 1:
            small = Letterbox(tile_size, fill=0, position="top_left")(item)
            whole = small.to_original(as_objects(_results(run, [small])[0], tile_size))
    return split.merge(found, whole, **merge_options)


def _channels_last(image: Any) -> Any:
    if not torch.is_tensor(image):
        return image
    return drawable_pixels(image)[..., : len(image) if image.ndim == 3 else 1]


def _results(run: Model, tiles: list[Item[Any]]) -> Any:
    results = run(collate(tiles).images)
    if isinstance(results, Mapping):
        results = results.get("out", results.get("logits"))
    if not hasattr(results, "__len__") or len(results) != len(tiles):
        raise ValueError("The model must return a list with a dict of boxes and scores for each tile, or their logits.")
    return results
