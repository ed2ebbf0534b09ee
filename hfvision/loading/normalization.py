"""Images as the floats that a model takes."""

from collections.abc import Callable, Sequence

import torch

from hfvision.loading.devices import beside

Normalize = tuple[float | Sequence[float], float | Sequence[float]]
"""(mean, std) for each channel: on a scale of 0 to 1 for uint8, and otherwise in the images' own units."""
Normalizer = Callable[[torch.Tensor], torch.Tensor]


class Normalization:
    """Unless the images may be `native`, a mean beyond 1 is refused at once."""

    def __init__(self, normalize: Normalize, native: bool = False) -> None:
        parts = [torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1) for values in normalize]
        counts = {len(part) for part in parts}
        if (
            len(parts) != 2
            or len(counts) > 1 + native
            or len(counts - {1}) > 1
            or 0 in counts
            or not parts[1].min() > 0
        ):
            raise ValueError(f"normalize is (mean, std), each one number or one for each channel, not {normalize}.")
        means, stds = torch.broadcast_tensors(*parts)
        self._given, self._suits_bytes = normalize, bool(means.max() <= 1)
        if not native:
            self._check_scale()
        self._scale, self._shift = 1 / stds, -means / stds

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Of (..., C, H, W) images. uint8 counts as 0 to 1, and any other dtype as it is."""
        if len(self._scale) not in (1, images.shape[-3]):
            raise ValueError(
                f"normalize has values for {len(self._scale)} channels, "
                f"but the images have shape {tuple(images.shape)}."
            )
        if images.dtype == torch.uint8:
            self._check_scale()
        scale = self._scale / 255 if images.dtype == torch.uint8 else self._scale
        values = images.to(torch.float32, copy=True)
        return torch.addcmul(beside(values, self._shift), values, beside(values, scale), out=values)

    def _check_scale(self) -> None:
        if not self._suits_bytes:
            raise ValueError(f"For 8-bit images, normalize is (mean, std) on a scale of 0 to 1, not {self._given}.")
