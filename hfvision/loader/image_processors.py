"""Finds out what an image processor of `transformers` does to pixels, and sets it to resize as a stream does."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from hfvision.data.item import Item
from hfvision.errors import warn
from hfvision.loader.device import beside
from hfvision.render.warps import determinant
from hfvision.streams.stream import Stream
from hfvision.transforms.history import History
from hfvision.window import Size

_PROBE_SIDE = 32
_SAMPLES = 32
_NO_LIMIT = 100  # times the short side; some processors demand a longest edge
_known: dict[tuple[type, str, int], "PixelMap"] = {}


class PixelMap(NamedTuple):
    """Makes a model's channel i of the image's channel `channels[i]`, times `scales[i]` plus `shifts[i]`."""

    channels: list[int]
    scales: list[float]
    shifts: list[float]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Convert (..., C, H, W) values from 0 to 255 to the model's float32 ones."""
        if self.channels != list(range(images.shape[-3])):
            images = images.index_select(-3, beside(images, self.channels, torch.int64))
        values = images.float()
        shifts, scales = (beside(values, part).reshape(-1, 1, 1) for part in (self.shifts, self.scales))
        return torch.addcmul(shifts, values, scales)


def image_processor_of(processor: Any) -> Any:
    processor = getattr(processor, "image_processor", processor)
    if not hasattr(processor, "preprocess"):
        raise TypeError(f"The model's image processor is needed, not a {type(processor).__name__}.")
    return processor


def pixel_map(processor: Any, channels: int) -> PixelMap:
    """Measure how the processor changes the values of pixels, and refuse one that does more than scale each channel."""
    key = type(processor), repr(processor.to_dict()), channels
    if key not in _known:
        mixed = np.resize((37, 201, 118), channels)
        colors = [np.zeros(channels), *255 * np.eye(channels), mixed]
        shifts, *lit, of_mixed = (_processed_color(processor, color) for color in colors)
        gains = (torch.stack(lit) - shifts) / 255
        taken = gains.abs().argmax(dim=0)
        scales = gains.gather(0, taken[None])[0]
        expected = torch.from_numpy(mixed)[taken] * scales + shifts
        if not torch.allclose(expected, of_mixed, atol=1e-3) or not scales.all():
            raise ValueError(f"{type(processor).__name__} does more than scale each channel. Call it on the images.")
        _known[key] = PixelMap(taken.tolist(), scales.tolist(), shifts.tolist())
    return _known[key]


def processed_size(processor: Any, size: Size) -> Size:
    """Return the size that the processor gives to an RGB image."""
    _, height, width = _process(processor, np.zeros(3), size).shape
    return height, width


def _processed_color(processor: Any, color: np.ndarray) -> torch.Tensor:
    values = _process(processor, color, (_PROBE_SIDE, _PROBE_SIDE))
    return values[:, values.shape[1] // 3, values.shape[2] // 3].double()  # where no padding reaches


def _process(processor: Any, color: np.ndarray, size: Size) -> torch.Tensor:
    """Return the (C, H, W) pixel values of an image of one colour."""
    with warnings.catch_warnings(action="ignore"):
        values = processor(np.full((*size, len(color)), color, np.uint8), return_tensors="pt").get("pixel_values")
    if not torch.is_tensor(values) or values.ndim < 4 or values.shape[:-3].numel() != 1:
        raise ValueError(f"{type(processor).__name__} cuts images into parts for its model. Call it on the images.")
    return values.reshape(values.shape[-3:])


def resizing_as(processor: Any, stream: Stream[Any]) -> Any:
    """Return a copy of the processor that gives the stream's images the sizes that they have there."""
    positions = np.unique(np.linspace(0, len(stream) - 1, _SAMPLES).astype(int)).tolist()
    items = [stream[position] for position in positions]
    for settings, checked in _candidates(items):
        result = copy.deepcopy(processor)
        inner = getattr(result, "image_processor", result)
        settings = {"do_resize": True, "do_center_crop": False, "pad_size": None} | settings
        for name in settings.keys() & {"size", "crop_size", "pad_size"}:
            settings[name] = settings[name] and type(getattr(inner, "size", None) or {})(**settings[name])
        vars(inner).update({name: value for name, value in settings.items() if value or hasattr(inner, name)})
        with suppress(ValueError, KeyError, TypeError):  # the processor does not take such a size
            if hasattr(inner, "val_transforms"):
                inner = result = _timm_processor(inner, settings)
            if all(_has_size(inner, item) for item in checked):
                return result
    warn(f"{type(processor).__name__} cannot resize as the stream does, so it is saved as it is. Resize as it does.")
    return processor


def _timm_processor(processor: Any, settings: dict[str, Any]) -> Any:
    """Make the processor of a TimmWrapper anew, since it resizes by timm's settings alone."""
    size = settings["size"]
    crop = settings.get("crop_size") or size
    share = crop["height"] / size["shortest_edge"] if crop is not size else 1.0
    resizing = {"crop_pct": share, "crop_mode": "squash" if crop is size else "center"}
    config = processor.data_config | resizing | {"input_size": (3, crop["height"], crop["width"])}
    return type(processor)(pretrained_cfg=config)


def _has_size(processor: Any, item: Item[Any]) -> bool:
    """Tell whether the processor gives the item's size, apart from rounding up to its model's stride."""
    stride = getattr(processor, "size_divisor", None) or getattr(processor, "ensure_multiple_of", None) or 1
    size = processed_size(processor, item.window.size if item.window else History.of(item).original_size)
    return np.abs(np.subtract(size, item.size)).max() <= stride


def _candidates(items: list[Item[Any]]) -> Iterator[tuple[dict[str, Any], list[Item[Any]]]]:
    """Yield settings that may describe the items, the most exact first, each with the items that it must reproduce."""
    histories = [History.of(item) for item in items]
    sizes = np.array([item.size for item in items])
    aspects = sizes[:, 0] / sizes[:, 1]
    extremes = [items[aspects.argmin()], items[aspects.argmax()]]
    shows_whole_images = all(history.shows_whole_image for history in histories)
    scales = np.array([_scale(history) for history in histories])
    if np.allclose(scales, 1) and shows_whole_images:
        yield {"do_resize": False}, extremes
    if (sizes != sizes[0]).any():
        short = int(sizes.min(axis=1).max())
        is_limited = np.ptp(sizes.min(axis=1)) > 0  # or the longest side among these few would pass for a limit
        limits = {"shortest_edge": short, "longest_edge": int(sizes.max()) if is_limited else _NO_LIMIT * short}
        # A processor has one size, so of several that a training draws, it gets the largest.
        largest = [items[sizes.min(axis=1).argmax()]]
        yield {"size": limits}, largest
        yield {"size": {"shortest_edge": short}}, largest
        return
    height, width = sizes[0].tolist()
    fixed = {"height": height, "width": width}
    scaled = scales[:, None] * [history.original_size for history in histories]
    if not shows_whole_images:
        if np.allclose((scaled / (height, width)).max(axis=1), 1, atol=0.01):
            yield {"size": {"max_height": height, "max_width": width}, "do_pad": True, "pad_size": fixed}, extremes
        if np.ptp(scaled.min(axis=1)) <= 2 and (scaled >= (height - 1, width - 1)).all():
            short_edge = round(scaled.min(axis=1).mean())
            yield {"size": {"shortest_edge": short_edge}, "do_center_crop": True, "crop_size": fixed}, extremes
    yield {"size": fixed}, extremes
    yield {"size": {"shortest_edge": min(height, width)}}, extremes
    yield {"do_center_crop": True}, extremes


def _scale(history: History) -> float:
    try:
        return abs(determinant(history.matrix)) ** 0.5
    except ValueError:
        return np.nan
