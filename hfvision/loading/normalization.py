"""Images as the floats that a model takes."""

from collections.abc import Sequence

import torch

from hfvision.loading.devices import beside

Normalize = tuple[float | Sequence[float], float | Sequence[float]]
"""(mean, std) for each channel, on a scale of 0 to 1."""


class Normalization:
    def __init__(self, normalize: Normalize) -> None:
        parts = [torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1) for values in normalize]
        if [len(part) for part in parts] not in ([1, 1], [3, 3]) or parts[0].max() > 1 or parts[1].min() <= 0:
            raise ValueError(f"normalize is (mean, std) for each channel, on a scale of 0 to 1, not {normalize}.")
        means, stds = parts
        self._scale, self._shift = 1 / stds, -means / stds

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Of (..., C, H, W) images that are uint8, or floats from 0 to 1."""
        if len(self._scale) not in (1, images.shape[-3]):
            raise ValueError(
                f"normalize has values for three channels, but the images have shape {tuple(images.shape)}."
            )
        scale = self._scale / 255 if images.dtype == torch.uint8 else self._scale
        return (
            images.to(torch.float32, copy=True)
            .mul_(beside(images, scale, torch.float32))
            .add_(beside(images, self._shift, torch.float32))
        )
