"""`SahiSplit`: the tiles of images of one size."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
import PIL.Image

from hfvision.data.item import Item
from hfvision.data.targets import MaskTarget, Objects, objects_of, widen_flat_boxes
from hfvision.errors import share
from hfvision.targets.registry import geometric_kind
from hfvision.tiling.merge import (
    Prediction,
    as_objects,
    check_threshold,
    concatenate_objects,
    join_across_tiles,
    merge_predictions,
    placed_in_image,
)
from hfvision.tiling.rules import Tiling, count_lost, decode_once, slice_item, slice_target, warn_of_lost
from hfvision.tiling.stitch import Blend, Stitcher
from hfvision.transforms import arguments
from hfvision.utils import Array, is_tensor, like
from hfvision.window import Size, Window

Subject: TypeAlias = "Item[Any] | Objects | MaskTarget | Array | PIL.Image.Image"


@dataclass(frozen=True)
class SahiSplit:
    """The tiles for images of one size, as `prepare_sahi_split` returns them. `len(split)` is their number.

    One split serves every image of its size, and rejects images of another size.

    Attributes:
        image_size: The (height, width) of the images.
        crop_windows: The `Window` of each tile, row by row. All windows have the same size.
    """

    image_size: Size
    crop_windows: tuple[Window, ...]

    def __len__(self) -> int:
        return len(self.crop_windows)

    def crop(self, subject: Subject, min_area_ratio: float = 0.1) -> "Array | list[Any]":
        """Cut an image, a target or an item into tiles.

        Args:
            subject: An (H, W, C) array, a Pillow image, a (C, H, W) tensor, a target or an item.
            min_area_ratio: An object stays in a tile if at least this share of its box's area is inside. A warning
                counts the objects that stay in none.

        Returns:
            An (N, h, w, C) array for an array or a Pillow image, an (N, C, h, w) tensor for a tensor, and otherwise a
            list of N targets or items.
        """
        share(min_area_ratio, "min_area_ratio")
        if (size := _size_of(subject)) != self.image_size:
            raise ValueError(
                f"This split is for images of (height, width) {self.image_size}, not {size}. "
                "Make one for each size with prepare_sahi_split."
            )
        if (objects := objects_of(subject.target if isinstance(subject, Item) else subject)) is not None:
            boxes = widen_flat_boxes(objects.boxes, objects.keypoints)
            if lost := count_lost(boxes, self.crop_windows, min_area_ratio):
                warn_of_lost(lost, min_area_ratio, f"That is in {subject!r}.")
        if isinstance(subject, Item):
            whole = decode_once(subject)
            return [slice_item(whole, window, min_area_ratio) for window in self.crop_windows]
        if kind := geometric_kind(subject):
            return [slice_target(kind, subject, window, size, min_area_ratio) for window in self.crop_windows]
        if is_tensor(subject):
            import torch

            tensor = cast(torch.Tensor, subject)
            return torch.stack([tensor[..., *window.slices] for window in self.crop_windows])
        pixels = np.asarray(subject)
        return np.stack([pixels[window.slices] for window in self.crop_windows])

    __call__ = crop

    def merge(self, predictions: Sequence[Prediction], whole: Prediction | None = None, **options: Any) -> Objects:
        """Move each tile's detections into the whole image, and join those that are of one object.

        Predictions of different tiles are joined if their IoU within the overlap of the tiles reaches `threshold`, or
        if a tile has cut one and that share of it lies in the other. Those of one tile always stay apart.

        Args:
            predictions: For each tile, in its own pixels, a target with scores or a dict with `boxes`, `scores` and
                optionally `labels`, `masks` and `keypoints`.
            whole: Further predictions that were made on the whole image, in its pixels.
            **options: `threshold` and `class_agnostic`, as for `merge_predictions`. With a `method` or a `metric`, that
                function merges them as SAHI does, neighbours within one tile too.

        Returns:
            A target with `scores`, best first.
        """
        self._check_count(predictions)
        given = predictions if whole is None else [*predictions, whole]
        windows = [*self.crop_windows, Window.whole(self.image_size)][: len(given)]
        placed = zip(given, windows, strict=True)
        parts = [placed_in_image(as_objects(found, window.size), window, self.image_size) for found, window in placed]
        if "method" in options or "metric" in options:
            return merge_predictions(concatenate_objects(parts), **options)
        check_threshold(options.get("threshold", 1))
        tiles = np.arange(len(parts)).repeat(list(map(len, parts)))
        bounds = np.array([window.xyxy for window in windows], np.float64)
        return join_across_tiles(concatenate_objects(parts), tiles, bounds, **options)

    def stitch(self, logits: "Array | Sequence[Array]", blend: Blend = "gaussian") -> Array:
        """Blend the logits of the tiles into the (C, H, W) float32 logits of the whole image.

        Args:
            logits: The (C, h, w) logits of each tile, as a list or a stack. Logits smaller than a tile are enlarged.
            blend: How overlapping tiles are weighted. "gaussian" favours the middle of each tile, and "mean" weights
                all pixels equally.
        """
        self._check_count(logits)
        stitcher = Stitcher(self.image_size, self.crop_windows[0].size, self.crop_windows, blend)
        for tile_logits, window in zip(logits, self.crop_windows, strict=True):
            stitcher.add(tile_logits, window)
        return like(logits[0], stitcher.result())

    def _check_count(self, results: Sized) -> None:
        if isinstance(results, dict) or len(results) != len(self):
            raise ValueError(f"There are {len(self)} tiles, and each needs its own result, in a list or a stack.")


def prepare_sahi_split(
    image_or_size: "Subject | Sequence[int]",
    size: int | Sequence[int] | str | None = (512, 512),
    overlap: float | Sequence[float] = 0.2,
) -> SahiSplit:
    """Compute the tiles of an image, for cutting it and for putting predictions together again.

    The windows are those of `sahi.slicing.get_slice_bboxes`. They run row by row, and the last one of each row and
    column is moved back to end with the image.

    Args:
        image_or_size: An image, an item, a target, or a (height, width).
        size: The size of a tile in pixels, as one number or (height, width). With None or "auto", SAHI's rule chooses
            the size and the overlap from the image's size.
        overlap: The share of a tile that its neighbour covers, from 0 to below 1. Give one number, or (vertical,
            horizontal).

    Example:
        ```python
        scene = np.zeros((600, 900, 3), np.uint8)
        split = hfvision.prepare_sahi_split(scene, size=512, overlap=0.2)
        split.crop(scene).shape  # (4, 512, 512, 3)
        ```
    """
    image_size = arguments.size(image_or_size) if isinstance(image_or_size, Sequence) else _size_of(image_or_size)
    return SahiSplit(image_size, tuple(Tiling.from_arguments(size, overlap).windows(image_size)))


def _size_of(subject: Any) -> Size:
    if isinstance(subject, Item):
        return subject.size
    if geometric_kind(subject):
        return subject.canvas_size
    if isinstance(subject, PIL.Image.Image):
        return subject.height, subject.width
    if (isinstance(subject, np.ndarray) or is_tensor(subject)) and subject.ndim in (2, 3):
        height, width = subject.shape[-2:] if is_tensor(subject) else subject.shape[:2]
        return height, width
    raise TypeError(
        f"There are no tiles of a {type(subject).__name__}. Give an item, a target, an (H, W, C) array, a (C, H, W) "
        "tensor or a Pillow image."
    )
