"""Moves tensors between the host and a device without making either wait, and normalises images there."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from hfvision.errors import one_of

_WITHOUT_FLOAT64 = {"mps"}
_MOST_REMEMBERED_NUMBERS = 2**16
_on_host: Any = WeakTensorKeyDictionary()


Normalize = tuple[float | Sequence[float], float | Sequence[float]]
"""(mean, std) for each channel: on a scale of 0 to 1 for uint8, and otherwise in the images' own units."""
NoData = tuple[float | None, ...]
"""The no-data value of each image of a batch, or one for them all."""
Normalizer = Callable[[torch.Tensor, NoData], torch.Tensor]


def checked_device(device: torch.device | str | int | None) -> torch.device | None:
    """Check the Loader's `device` without starting CUDA, since a launcher may still fork."""
    if device is not None and (isinstance(device, int) or "cuda" in str(device)) and not torch.cuda.device_count():
        raise ValueError(f"device is {device!r}, but torch finds no CUDA device. Leave it out, or give 'cpu'.")
    return None if device is None else torch.device(device)


def renders_on_gpu(render: str, device: torch.device | None) -> bool:
    """Check the Loader's `render`, and tell whether it asks for CUDA kernels that its device can run."""
    if one_of(render, "render", ("workers", "device")) == "workers":
        return False
    if device is None:
        raise ValueError("render='device' needs to know the device. Give device='cuda' too.")
    return device.type == "cuda" and torch.version.hip is None


def moved(tensor: torch.Tensor, device: torch.device, non_blocking: bool = False) -> torch.Tensor:
    """Move a tensor to a device. Small ones of whole numbers are remembered, for `host_values`."""
    if tensor.dtype == torch.float64 and device.type in _WITHOUT_FLOAT64:
        tensor = tensor.float()
    copy = tensor.to(device, non_blocking=non_blocking)
    is_small = tensor.numel() <= _MOST_REMEMBERED_NUMBERS and not tensor.is_floating_point() and tensor.ndim <= 2
    if is_small and tensor.is_cpu and not copy.is_cpu and copy.is_contiguous() and not copy.is_inference():
        _on_host[copy] = tensor.clone(memory_format=torch.contiguous_format), copy._version
    return copy


def host_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor on the CPU, from its remembered copy if it has one, since reading from a GPU waits for it."""
    base = tensor if tensor._base is None else tensor._base
    values, version = (None, None) if tensor.is_cpu else _on_host.get(base, (None, None))
    if values is None or base._version != version or base.dtype != tensor.dtype:
        return tensor.cpu()
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def beside(tensor: torch.Tensor, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Put `values` on the device of `tensor`, by default with its dtype. `new_tensor` would wait for a GPU."""
    # MPS would read the source after it has been freed.
    return torch.as_tensor(values, dtype=dtype or tensor.dtype).to(tensor.device, non_blocking=not tensor.is_mps)


def single_objects(target: dict[str, torch.Tensor]) -> slice | torch.Tensor:
    """Return an index of the objects that are no crowds."""
    is_crowd = host_values(target["iscrowd"]) != 0
    return beside(target["iscrowd"], (~is_crowd).nonzero()[:, 0], torch.int64) if is_crowd.any() else slice(None)


class Normalization:
    """Makes float32 of images by a mean and a deviation. Unless they may be `native`, a mean beyond 1 is refused."""

    def __init__(self, normalize: Normalize, native: bool = False) -> None:
        parts = [torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1) for values in normalize]
        counts = {len(part) for part in parts}
        if len(parts) != 2 or len(counts - {1}) > 1 or 0 in counts or not parts[1].min() > 0:
            raise ValueError(f"normalize is (mean, std), each one number or one for each channel, not {normalize}.")
        means, stds = torch.broadcast_tensors(*parts)
        self._given = normalize
        self._suits_bytes = bool(means.max() <= 1)
        if not native:
            self._check_scale()
        self._scale = 1 / stds
        self._shift = -means / stds

    def __call__(self, images: torch.Tensor, nodata: NoData = ()) -> torch.Tensor:
        """Normalise (B, ..., C, H, W) images, and make no-data and NaN 0. Only uint8 is scaled to 0 to 1 first."""
        if len(self._scale) not in (1, images.shape[-3]):
            raise ValueError(
                f"normalize has values for {len(self._scale)} channels, "
                f"but the images have shape {tuple(images.shape)}."
            )
        if images.dtype == torch.uint8:
            self._check_scale()
        scale = self._scale / 255 if images.dtype == torch.uint8 else self._scale
        values = images.to(torch.float32, copy=True)
        has_nodata = any(value is not None for value in nodata)
        if has_nodata:
            marks = beside(values, [math.nan if value is None else value for value in nodata])
            values.masked_fill_(values == marks.reshape(-1, *[1] * (values.ndim - 1)), math.nan)
        torch.addcmul(beside(values, self._shift), values, beside(values, scale), out=values)
        return values.masked_fill_(values.isnan(), 0) if has_nodata or images.is_floating_point() else values

    def _check_scale(self) -> None:
        if not self._suits_bytes:
            raise ValueError(f"For 8-bit images, normalize is (mean, std) on a scale of 0 to 1, not {self._given}.")
