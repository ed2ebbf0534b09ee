"""`SahiSplit`: the tiles of images of one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from hfvision.items.item import Item
from hfvision.items.objects import Objects
from hfvision.items.tensors import is_tensor, like
from hfvision.pipeline import arguments
from hfvision.targets.table import geometric_kind
from hfvision.tiling.merging import as_objects, merge_predictions, shifted_together
from hfvision.tiling.rules import Tiling
from hfvision.tiling.slicing import decoded_once, slice_item, slice_target
from hfvision.tiling.stitching import Blend, Stitcher
from hfvision.validation import share
from hfvision.window import Size, Window


@dataclass(frozen=True)
class SahiSplit:
    """The windows of the tiles, row by row, for images of `image_size`, (height, width). All have one size."""

    image_size: Size
    crop_windows: tuple[Window, ...]

    def __len__(self) -> int:
        return len(self.crop_windows)

    def crop(self, subject: Any, min_area_ratio: float = 0.1) -> Any:
        """An image gives a stack, a target a list of targets, and an item a list of items.

        The stack is (N, h, w, C) for an array or a Pillow image, and (N, C, h, w) for a tensor. An object stays in a
        tile that has `min_area_ratio` of its box's area.
        """
        share(min_area_ratio, "min_area_ratio")
        if (size := _size_of(subject)) != self.image_size:
            raise ValueError(
                f"This split is for images of (height, width) {self.image_size}, not {size}. "
                "Make one for each size with prepare_sahi_split."
            )
        if isinstance(subject, Item):
            whole = decoded_once(subject)
            return [slice_item(whole, window, min_area_ratio) for window in self.crop_windows]
        if kind := geometric_kind(subject):
            return [slice_target(kind, subject, window, size, min_area_ratio) for window in self.crop_windows]
        if is_tensor(subject):
            import torch

            return torch.stack([subject[..., *window.slices] for window in self.crop_windows])
        pixels = np.asarray(subject)
        return np.stack([pixels[window.slices] for window in self.crop_windows])

    __call__ = crop

    def merge(self, predictions: Sequence[Any], whole: Any = None, **options: Any) -> Objects:
        """Shift each tile's predictions to the image, and merge them with the options of `merge_predictions`.

        `whole` adds predictions that were made on the whole image.
        """
        self._check_count(predictions)
        given = [*predictions, *([] if whole is None else [whole])]
        windows = [*self.crop_windows, Window.whole(self.image_size)][: len(given)]
        parts = [as_objects(own, window.size) for own, window in zip(given, windows, strict=True)]
        return merge_predictions(shifted_together(parts, windows, self.image_size), **options)

    def stitch(self, logits: Any, blend: Blend = "gaussian") -> Any:
        """The (C, H, W) float32 logits of the image, from the (C, h, w) of each tile. Smaller ones are enlarged."""
        self._check_count(logits)
        stitcher = Stitcher(self.image_size, self.crop_windows[0].size, self.crop_windows, blend)
        for own, window in zip(logits, self.crop_windows, strict=True):
            stitcher.add(own, window)
        return like(logits[0], stitcher.result())

    def _check_count(self, results: Sequence[Any]) -> None:
        if isinstance(results, dict) or len(results) != len(self):
            raise ValueError(f"There are {len(self)} tiles, and each needs its own result, in a list or a stack.")


def prepare_sahi_split(
    image_or_size: Any, size: int | Sequence[int] | str | None = (512, 512), overlap: float | Sequence[float] = 0.2
) -> SahiSplit:
    """The tiles that SAHI cuts from an image, an item, a target, or anything of that (height, width).

    Args:
        size: Of a tile: one number or (height, width). With None or "auto", size and overlap follow from the image's.
        overlap: The share of a tile that its neighbour covers: one number, or down and across.
    """
    image_size = arguments.size(image_or_size) if isinstance(image_or_size, Sequence) else _size_of(image_or_size)
    return SahiSplit(image_size, tuple(Tiling.checked(size, overlap).windows(image_size)))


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
