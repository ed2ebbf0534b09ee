"""A batch as the inputs of a model from `transformers`, or of Ultralytics' losses."""

import re
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from hfvision.data.metainfo import Metainfo
from hfvision.errors import at_least, warn
from hfvision.loader.device import beside, host_values, single_objects
from hfvision.render.warps import map_bounds
from hfvision.transforms.history import History

_IGNORED_LABEL = -100
# Settings with which a processor does more to the values of pixels than rescale and normalise them.
_UNSUPPORTED = ("do_flip_channel_order", "rescale_offset", "include_top", "do_color_quantize")
_ORIG_SIZE_WARNING = (
    "These images were padded or cropped by a transform. The model's boxes are shares of that canvas, and pixel_mask "
    "covers all of it, so post-processing with orig_size gives wrong boxes. Training is not affected. To evaluate, use "
    "T.Resize alone and let the batch pad; or post-process with target_sizes=batch.sizes, and give the result to "
    "hfvision.coco_results or batch.to_original."
)

_TargetTensors = dict[str, torch.Tensor]


class BatchLike(Protocol):
    """The fields of a `Batch` that the conversions read."""

    images: torch.Tensor
    targets: list[dict[str, torch.Tensor]]
    keys: list[str]
    image_ids: list[int | str | None]
    sizes: torch.Tensor
    semantic: torch.Tensor | None
    labels: torch.Tensor | None

    def _unpickled(self) -> tuple[Metainfo | None, list[History]]: ...


def transformers_inputs(batch: BatchLike, processor: Any) -> dict[str, Any]:
    processor = getattr(processor, "image_processor", processor)
    if not hasattr(processor, "do_rescale"):
        raise TypeError(f"to_transformers takes the model's image processor, not a {type(processor).__name__}.")
    if settings := [name for name in _UNSUPPORTED if getattr(processor, name, False)]:
        raise ValueError(f"{type(processor).__name__} has {settings[0]}, which is not applied here. Use batch.images.")
    if batch.images.dtype != torch.uint8:
        raise ValueError("The processor tells how to normalise. Make the Loader without normalize=.")
    inputs: dict[str, Any] = {"pixel_values": _pixel_values(batch.images, processor)}
    sizes = host_values(batch.sizes).tolist()
    canvas = list(batch.images.shape[-2:])
    predicts_masks = bool(re.search("Mask2?Former", type(processor).__name__))
    has_pixel_mask = predicts_masks or (
        getattr(processor, "do_pad", False) and "pixel_mask" in processor.model_input_names
    )
    is_padded = any(size != canvas for size in sizes)
    if is_padded and not has_pixel_mask and batch.semantic is None:
        raise ValueError(
            f"The model of {type(processor).__name__} takes no padding, but the images have several sizes, or "
            "pad_multiple has padded them. Resize or crop them to one."
        )
    if has_pixel_mask or is_padded:
        rows, columns = (
            torch.arange(side, device=batch.sizes.device) < batch.sizes[:, axis, None]
            for axis, side in enumerate(canvas)
        )
        mask = (rows[:, :, None] & columns[:, None]).long()
        inputs["pixel_values"] *= mask[:, None]  # processors pad after they normalise
        inputs |= {"pixel_mask": mask} if has_pixel_mask else {}
    if batch.semantic is not None and getattr(processor, "do_reduce_labels", False):
        _warn_unless_reduced(batch)
    if predicts_masks:
        inputs |= _mask_labels(batch)
    elif batch.semantic is not None:
        inputs["labels"] = batch.semantic.long()
    elif batch.labels is not None:
        is_class = not batch.labels.is_floating_point()
        inputs["labels"] = batch.labels.where(batch.labels >= 0, _IGNORED_LABEL) if is_class else batch.labels
    elif "boxes" in batch.targets[0]:
        histories = batch._unpickled()[1]
        if not all(map(_fills_its_canvas, histories)):
            warn(_ORIG_SIZE_WARNING)
        originals = (history.original_size for history in histories)
        inputs["labels"] = list(map(_objects, batch.targets, sizes, originals, batch.image_ids))
    return inputs


def _warn_unless_reduced(batch: BatchLike) -> None:
    if (metainfo := batch._unpickled()[0]) and not metainfo.reduce_zero_label:
        warn(
            "The processor has do_reduce_labels, but the stream's labels are taken as they are. To leave out class 0, "
            "use select_classes. Otherwise set do_reduce_labels=False."
        )


def _mask_labels(batch: BatchLike) -> dict[str, list[torch.Tensor]]:
    """Make (N, H, W) float32 masks and their (N,) classes for each image."""
    if batch.semantic is not None:
        metainfo, histories = batch._unpickled()
        things = (
            [metainfo.classes.index(name) for name in metainfo.things]
            if metainfo and "masks" in batch.targets[0]
            else []
        )
        classes = _present_classes(batch.semantic, [[history.ignore_index, *things] for history in histories])
        masks = [plane == found[:, None, None] for plane, found in zip(batch.semantic, classes, strict=True)]
        for number, target in enumerate(batch.targets if things else ()):
            labels, instances = (target[field][single_objects(target)] for field in ("labels", "masks"))
            is_thing = torch.isin(labels, labels.new_tensor(things))
            classes[number] = torch.cat((labels[is_thing], classes[number]))
            masks[number] = torch.cat((instances[is_thing], masks[number]))
    elif "masks" in batch.targets[0]:
        classes = _of_single_objects(batch, "labels")
        masks = _of_single_objects(batch, "masks")
    elif "boxes" in batch.targets[0]:
        raise ValueError("This model trains on masks, and the objects have only boxes. Build them with their masks.")
    else:
        return {}
    return {"mask_labels": [stack.float() for stack in masks], "class_labels": classes}


def _of_single_objects(batch: BatchLike, field: str) -> list[torch.Tensor]:
    return [target[field][single_objects(target)] for target in batch.targets]


def _present_classes(semantic: torch.Tensor, ignored: list[list[int]]) -> list[torch.Tensor]:
    """Find the (N,) int64 labels in each of (B, H, W) masks. Their number decides shapes, so this waits for a GPU."""
    if semantic.dtype == torch.uint8:
        is_there = torch.zeros((len(semantic), 256), dtype=torch.bool, device=semantic.device)
        found = [row.nonzero()[:, 0] for row in is_there.scatter_(1, semantic.flatten(1).long(), True).cpu()]
    else:
        found = [plane.unique().cpu() for plane in semantic]
    return [
        beside(semantic, labels[~torch.isin(labels, torch.tensor(ignore))], torch.int64)
        for labels, ignore in zip(found, ignored, strict=True)
    ]


def _fills_its_canvas(history: History) -> bool:
    """Tell whether the canvas shows the whole original picture and nothing else, as the processors assume."""
    if history.unknown_step:
        return False
    height, width = history.original_size
    bounds: Any = (0, 0, width, height)
    for warp in history.operations:
        bounds = map_bounds(warp.matrix, bounds)
    return np.allclose(bounds, (0, 0, *history.size[::-1]), rtol=0, atol=0.01)


def _pixel_values(images: torch.Tensor, processor: Any) -> torch.Tensor:
    values = images.float()
    if processor.do_rescale:
        values *= processor.rescale_factor
    if getattr(processor, "do_normalize", False):
        mean, std = (beside(values, part).reshape(-1, 1, 1) for part in (processor.image_mean, processor.image_std))
        values = (values - mean) / std
    return values


def _objects(target: dict[str, torch.Tensor], size: list[int], original: tuple[int, int], image_id: Any) -> dict:
    """Convert one target for DETR, whose boxes are centres and sides, as shares of the image without its padding."""
    if target["boxes"].shape[1] != 4:
        raise ValueError("The detectors of transformers take upright boxes. Use target.to_upright() first.")
    kept = single_objects(target)
    whole = partial(beside, target["labels"])
    corners = target["boxes"][kept].reshape(-1, 2, 2) / whole(size[::-1])
    return {
        "class_labels": target["labels"][kept],
        "boxes": torch.cat((corners.mean(dim=1), corners[:, 1] - corners[:, 0]), dim=1),
        **{name: target[name][kept] for name in ("area", "iscrowd", "masks") if name in target},
        "size": whole(size),
        "orig_size": whole(original),
        **({"image_id": whole([image_id])} if isinstance(image_id, int) else {}),
    }


def ultralytics_inputs(batch: BatchLike, mask_ratio: int) -> dict[str, Any]:
    is_raw = batch.images.dtype == torch.uint8
    if batch.labels is not None:
        return {"img": batch.images / 255 if is_raw else batch.images, "cls": batch.labels}
    if "boxes" not in batch.targets[0]:
        raise ValueError("to_ultralytics is for objects or for the labels of images, and this batch has neither.")
    if not is_raw:
        raise ValueError("Ultralytics' trainer divides by 255 itself. Make the Loader without normalize=.")
    targets = [_single_objects(target, at_least(1, mask_ratio, "mask_ratio")) for target in batch.targets]
    boxes, labels = (torch.cat([target[name] for target in targets]) for name in ("boxes", "labels"))
    sides = beside(boxes, batch.images.shape[:-3:-1])
    centres_and_sides = (boxes[:, :2] + boxes[:, 2:4]) / 2 / sides, (boxes[:, 2:4] - boxes[:, :2]) / sides
    inputs: dict[str, Any] = {
        "img": batch.images,
        "im_file": batch.keys,
        "batch_idx": beside(boxes, np.repeat(range(len(targets)), [len(target["boxes"]) for target in targets])),
        "cls": labels.float()[:, None],
        "bboxes": _turned_as_ultralytics(boxes, sides) if boxes.shape[1] == 5 else torch.cat(centres_and_sides, dim=1),
    }
    if "keypoints" in targets[0]:
        points = torch.cat([target["keypoints"] for target in targets])
        inputs["keypoints"] = torch.cat((points[..., :2] / sides, points[..., 2:]), dim=2)
    if "masks" in targets[0]:
        inputs["masks"] = numbers = torch.stack(list(map(_numbered_pixels, targets)))
        classes = (torch.cat((labels.new_zeros(1), target["labels"])) for target in targets)
        inputs["sem_masks"] = torch.stack([table[plane] for table, plane in zip(classes, numbers, strict=True)]).float()
    return inputs


def _single_objects(target: _TargetTensors, mask_ratio: int) -> _TargetTensors:
    """Drop crowds, and shrink the masks. The largest come first, so that small objects are drawn over large ones."""
    fields: _TargetTensors = {name: target[name] for name in ("boxes", "labels", "keypoints") if name in target}
    kept = single_objects(target)
    if "masks" in target:
        kept = torch.arange(len(target["labels"]), device=target["labels"].device)[kept]
        height, width = (side // mask_ratio for side in target["masks"].shape[1:])
        centres = slice(mask_ratio // 2, None, mask_ratio)
        fields["masks"] = target["masks"][:, centres, centres][:, :height, :width]
        kept = kept[fields["masks"][kept].sum(dim=(1, 2)).argsort(descending=True, stable=True)]
    return {name: values[kept] for name, values in fields.items()}


def _numbered_pixels(target: _TargetTensors) -> torch.Tensor:
    """Number each pixel by the last object that covers it, from 1. Returns (h, w) int32."""
    masks = torch.nn.functional.pad(target["masks"], (0, 0, 0, 0, 1, 0))
    return (masks * torch.arange(len(masks), dtype=torch.int32, device=masks.device)[:, None, None]).amax(dim=0)


def _turned_as_ultralytics(boxes: torch.Tensor, sides: torch.Tensor) -> torch.Tensor:
    """Convert rotated boxes: the long side is the width, and the angle is clockwise, from -45 to before 135 degrees."""
    extent = boxes[:, 2:4] - boxes[:, :2]
    is_tall = extent[:, :1] < extent[:, 1:]
    degrees = (90 * is_tall - boxes[:, 4:] + 45) % 180 - 45
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    return torch.cat((centres / sides, extent.flip(1).where(is_tall, extent) / sides, degrees.deg2rad()), dim=1)
