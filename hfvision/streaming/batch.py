"""`Batch`: what a training step gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


@dataclass(eq=False)
class Batch:
    """B samples. Images of unequal size are padded with zeros on the right and at the bottom, and so are masks.

    Attributes:
        images: (B, C, H, W), channels-last in memory. uint8, or float32 if the Loader normalises.
        targets: For each image a dict of tensors: `boxes` (N, 4) float32 xyxy in pixels, `labels` (N,) int64 from 0,
            `area`, `iscrowd`, numeric extras, and `masks` (N, H, W) uint8 if the items have them.
        keys: The items' keys.
        image_ids: The source's ids for the images.
        sizes: (B, 2) int64, each image's (height, width) before padding.
        valid: (B,) bool, False for samples that were added to keep ranks in step.
    """

    images: torch.Tensor
    targets: list[dict[str, torch.Tensor]]
    keys: list[str]
    image_ids: list[int | str | None]
    sizes: torch.Tensor
    valid: torch.Tensor

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"<Batch: images {tuple(self.images.shape)} {self.images.dtype} on {self.images.device}>"

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        device = torch.device(device)
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Called by a stock DataLoader with `pin_memory=True`."""
        return self._with_tensors(torch.Tensor.pin_memory)

    def to_torchvision(self) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
        """`images, targets` for torchvision's detectors, without padding.

        Images are (C, H, W) float32 from 0 to 1. Labels count from 1, since those models keep 0 for the background.
        """
        if self.images.dtype != torch.uint8:
            raise ValueError("torchvision's detectors normalise by themselves. Make the Loader without normalize=.")
        images, targets = [], []
        for image, target, (height, width) in zip(self.images, self.targets, self.sizes.tolist(), strict=True):
            images.append(image[:, :height, :width] / 255)
            masks = {"masks": target["masks"][:, :height, :width]} if "masks" in target else {}
            targets.append(target | masks | {"labels": target["labels"] + 1})
        return images, targets

    def _with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        tensors = {name: change(value) for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        targets = [{name: change(value) for name, value in target.items()} for target in self.targets]
        return replace(self, targets=targets, **tensors)  # type: ignore[arg-type]
