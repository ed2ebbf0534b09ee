"""A batch as the input of Ultralytics' losses."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hfvision.loading.devices import beside, single_objects
from hfvision.validation import at_least

if TYPE_CHECKING:
    from hfvision.loading.batch import Batch

_Target = dict[str, torch.Tensor]


def ultralytics_inputs(batch: "Batch", mask_ratio: int) -> dict[str, Any]:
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
        inputs["sem_masks"] = torch.stack([own[plane] for own, plane in zip(classes, numbers, strict=True)]).float()
    return inputs


def _single_objects(target: _Target, mask_ratio: int) -> _Target:
    """With shrunk masks, the largest first, so that small objects are drawn over large ones."""
    fields: _Target = {name: target[name] for name in ("boxes", "labels", "keypoints") if name in target}
    kept = single_objects(target)
    if "masks" in target:
        kept = torch.arange(len(target["labels"]), device=target["labels"].device)[kept]
        height, width = (side // mask_ratio for side in target["masks"].shape[1:])
        centres = slice(mask_ratio // 2, None, mask_ratio)
        fields["masks"] = target["masks"][:, centres, centres][:, :height, :width]
        kept = kept[fields["masks"][kept].sum(dim=(1, 2)).argsort(descending=True, stable=True)]
    return {name: values[kept] for name, values in fields.items()}


def _numbered_pixels(target: _Target) -> torch.Tensor:
    """(h, w) int32: the last object that covers each pixel, from 1."""
    masks = torch.nn.functional.pad(target["masks"], (0, 0, 0, 0, 1, 0))
    return (masks * torch.arange(len(masks), dtype=torch.int32, device=masks.device)[:, None, None]).amax(dim=0)


def _turned_as_ultralytics(boxes: torch.Tensor, sides: torch.Tensor) -> torch.Tensor:
    """The long side is the width, and the angle is clockwise, from -45 to before 135 degrees."""
    extent = boxes[:, 2:4] - boxes[:, :2]
    is_tall = extent[:, :1] < extent[:, 1:]
    degrees = (90 * is_tall - boxes[:, 4:] + 45) % 180 - 45
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    return torch.cat((centres / sides, extent.flip(1).where(is_tall, extent) / sides, degrees.deg2rad()), dim=1)
