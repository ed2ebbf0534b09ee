"""A batch as the inputs of a model from `transformers`."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hfvision.errors import warn
from hfvision.loading.devices import beside, host_values, single_objects
from hfvision.pipeline.history import History
from hfvision.render.matrices import map_bounds

if TYPE_CHECKING:
    from hfvision.loading.batch import Batch

_IGNORED_LABEL = -100
# Settings with which a processor does more to the values of pixels than rescale and normalise them.
_UNSUPPORTED = ("do_flip_channel_order", "rescale_offset", "include_top", "do_color_quantize")
_ORIG_SIZE_WARNING = (
    "These images were padded or cropped by a transform. The model's boxes are shares of that canvas, and pixel_mask "
    "covers all of it, so post-processing with orig_size gives wrong boxes. Training is not affected. To evaluate, use "
    "T.Resize alone and let the batch pad; or post-process with target_sizes=batch.sizes, and give the result to "
    "hfvision.coco_results or batch.to_original."
)


def model_inputs(batch: "Batch", processor: Any) -> dict[str, Any]:
    processor = getattr(processor, "image_processor", processor)
    if not hasattr(processor, "do_rescale"):
        raise TypeError(f"to_transformers takes the model's image processor, not a {type(processor).__name__}.")
    if settings := [name for name in _UNSUPPORTED if getattr(processor, name, False)]:
        raise ValueError(f"{type(processor).__name__} has {settings[0]}, which is not applied here. Use batch.images.")
    if batch.images.dtype != torch.uint8:
        raise ValueError("The processor tells how to normalise. Make the Loader without normalize=.")
    inputs: dict[str, Any] = {"pixel_values": _pixel_values(batch.images, processor)}
    sizes, canvas = host_values(batch.sizes).tolist(), list(batch.images.shape[-2:])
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


def _warn_unless_reduced(batch: "Batch") -> None:
    if (metainfo := batch._unpickled()[0]) and not metainfo.reduce_zero_label:
        warn(
            "The processor has do_reduce_labels, but the stream's labels are taken as they are. To leave out class 0, "
            "use select_classes. Otherwise set do_reduce_labels=False."
        )


def _mask_labels(batch: "Batch") -> dict[str, list[torch.Tensor]]:
    """For each image, (N, H, W) float32 masks and their (N,) classes."""
    if batch.semantic is not None:
        metainfo, histories = batch._unpickled()
        things = (
            [metainfo.classes.index(name) for name in metainfo.things]
            if metainfo and "masks" in batch.targets[0]
            else []
        )
        classes = _present_classes(batch.semantic, [[history.ignore_index, *things] for history in histories])
        masks = [plane == own[:, None, None] for plane, own in zip(batch.semantic, classes, strict=True)]
        for number, target in enumerate(batch.targets if things else ()):
            labels, own = (target[field][single_objects(target)] for field in ("labels", "masks"))
            is_thing = torch.isin(labels, labels.new_tensor(things))
            classes[number] = torch.cat((labels[is_thing], classes[number]))
            masks[number] = torch.cat((own[is_thing], masks[number]))
    elif "masks" in batch.targets[0]:
        classes, masks = _of_single_objects(batch, "labels"), _of_single_objects(batch, "masks")
    elif "boxes" in batch.targets[0]:
        raise ValueError("This model trains on masks, and the objects have only boxes. Build them with their masks.")
    else:
        return {}
    return {"mask_labels": [own.float() for own in masks], "class_labels": classes}


def _of_single_objects(batch: "Batch", field: str) -> list[torch.Tensor]:
    return [target[field][single_objects(target)] for target in batch.targets]


def _present_classes(semantic: torch.Tensor, ignored: list[list[int]]) -> list[torch.Tensor]:
    """The (N,) int64 labels in each of (B, H, W) masks. Their number decides shapes, so this must wait for a GPU."""
    if semantic.dtype == torch.uint8:
        is_there = torch.zeros((len(semantic), 256), dtype=torch.bool, device=semantic.device)
        found = [own.nonzero()[:, 0] for own in is_there.scatter_(1, semantic.flatten(1).long(), True).cpu()]
    else:
        found = [plane.unique().cpu() for plane in semantic]
    return [
        beside(semantic, own[~torch.isin(own, torch.tensor(ignore))], torch.int64)
        for own, ignore in zip(found, ignored, strict=True)
    ]


def _fills_its_canvas(history: History) -> bool:
    """Whether the canvas shows the whole original picture and nothing else, as the processors take for granted."""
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
        mean, std = (beside(values, own).reshape(-1, 1, 1) for own in (processor.image_mean, processor.image_std))
        values = (values - mean) / std
    return values


def _objects(target: dict[str, torch.Tensor], size: list[int], original: tuple[int, int], image_id: Any) -> dict:
    """Boxes are centres and sides, as shares of the image without its padding, which is what DETR predicts."""
    if target["boxes"].shape[1] != 4:
        raise ValueError("The detectors of transformers take upright boxes. Use target.to_upright() first.")
    kept, whole = single_objects(target), partial(beside, target["labels"])
    corners = target["boxes"][kept].reshape(-1, 2, 2) / whole(size[::-1])
    return {
        "class_labels": target["labels"][kept],
        "boxes": torch.cat((corners.mean(dim=1), corners[:, 1] - corners[:, 0]), dim=1),
        **{name: target[name][kept] for name in ("area", "iscrowd", "masks") if name in target},
        "size": whole(size),
        "orig_size": whole(original),
        **({"image_id": whole([image_id])} if isinstance(image_id, int) else {}),
    }
