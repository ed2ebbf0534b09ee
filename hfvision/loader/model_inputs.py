"""A batch as the inputs of a model from `transformers`, Grounding DINO's text among them, or of Ultralytics' losses."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from hfvision.data.extras import is_depth
from hfvision.data.metainfo import Metainfo, Provenance
from hfvision.errors import at_least, warn
from hfvision.loader.device import beside, host_values, single_objects
from hfvision.loader.image_processors import image_processor_of, pixel_map
from hfvision.transforms.history import History

_MOST_TOKENS = 256
_TEXT_FIELDS = ("text", "phrase", "caption")
_IGNORED_LABEL = -100
_PREDICTS_MASKS = re.compile("Mask2?Former|Eomt")
_NEEDS_PROMPTS = re.compile("Sam|EdgeTam|OneFormer|Owl|OmDet|SegGpt|CLIPSeg|VitPose|VitMatte")
_ORIG_SIZE_WARNING = (
    "These images were padded or cropped by a transform. The model's boxes are shares of that canvas, and pixel_mask "
    "covers all of it, so post-processing with orig_size gives wrong boxes. Training is not affected. To evaluate, use "
    "T.Resize alone and let the batch pad; or post-process with target_sizes=batch.sizes, and give the result to "
    "hfvision.coco_results or batch.to_original."
)

_TargetTensors = dict[str, torch.Tensor]


class Prompt(NamedTuple):
    """The phrases of a batch, and for each image the (N,) number of each object's phrase."""

    phrases: list[str]
    labels: list[np.ndarray]

    @property
    def text(self) -> str:
        return " ".join(f"{phrase}." for phrase in self.phrases)


def as_phrase(name: str) -> str:
    """Write a name as the model reads it: in lower case, and without the marks at which it ends a phrase."""
    return " ".join(re.sub(r"[._?]", " ", name.lower()).split()) or "object"


def object_texts(extras: Mapping[str, Any]) -> Sequence[Any] | None:
    """Return the texts of each image's objects, if they have any."""
    columns = (extras[name] for name in _TEXT_FIELDS if isinstance(extras.get(name), list))
    return next((column for column in columns if any(isinstance(entry, list | np.ndarray) for entry in column)), None)


def make_prompt(names: Sequence[Sequence[str]], others: Sequence[str], tokenizer: Any) -> Prompt:
    """Make one prompt for the objects of all images, which have `names`, and as many `others` as there is room for.

    The images share it, because the model's loss finds the phrases of an image only if all images have the same.
    """
    needed = dict.fromkeys(as_phrase(name) for image_names in names for name in image_names)
    listed = dict.fromkeys(map(as_phrase, others)) | needed or {"object": None}
    tokens = tokenizer(list(listed), add_special_tokens=False)["input_ids"]
    lengths = {phrase: len(ids) + 1 for phrase, ids in zip(listed, tokens, strict=True)}  # with the full stop
    room = _MOST_TOKENS - 2 - sum(lengths[phrase] for phrase in needed)
    if room < 0:
        raise ValueError(f"The texts of this batch's objects exceed {_MOST_TOKENS} tokens. Use a smaller batch.")
    numbers: dict[str, int] = {}
    for phrase in listed:
        if phrase not in needed:
            room -= lengths[phrase]
        if phrase in needed or room >= 0:
            numbers[phrase] = len(numbers)
    labels = [np.array([numbers[as_phrase(name)] for name in image_names], np.int64) for image_names in names]
    return Prompt(list(numbers), labels)


class Origins(NamedTuple):
    """The metainfo of all items of a batch, unless they differ, and the history and the provenance of each."""

    metainfo: Metainfo | None
    histories: list[History]
    provenances: list[Provenance]


class BatchLike(Protocol):
    """The fields of a `Batch` that the conversions read."""

    images: torch.Tensor
    targets: list[dict[str, torch.Tensor]]
    keys: list[str]
    image_ids: list[int | str | None]
    sizes: torch.Tensor
    semantic: torch.Tensor | None
    labels: torch.Tensor | None
    extras: dict[str, Any]
    rasters: dict[str, torch.Tensor]

    def _unpickled(self) -> Origins: ...


def transformers_inputs(batch: BatchLike, processor: Any) -> dict[str, Any]:
    """Convert a batch as `Batch.to_transformers` describes."""
    tokenizer: Any = getattr(processor, "tokenizer", None)
    name = type(processor).__name__
    processor = image_processor_of(processor)
    if _NEEDS_PROMPTS.match(name):
        raise ValueError(
            f"The model of {name} needs prompts or labels that a batch does not make. Call it on the items."
        )
    if is_grounded(processor) and tokenizer is None:
        raise ValueError(f"The model of {name} needs texts. Give its whole processor, from AutoProcessor.")
    if batch.images.dtype != torch.uint8:
        raise ValueError("The processor tells how to normalise. Make the Loader without normalize=.")
    inputs: dict[str, Any] = {"pixel_values": pixel_map(processor, batch.images.shape[-3])(batch.images)}
    sizes = host_values(batch.sizes).tolist()
    canvas = list(batch.images.shape[-2:])
    predicts_masks = bool(_PREDICTS_MASKS.match(name))
    pads = predicts_masks or getattr(processor, "do_pad", False)
    has_pixel_mask = pads and "pixel_mask" in processor.model_input_names
    depth = next((values for raster, values in batch.rasters.items() if is_depth(raster)), None)
    predicts_depth = (
        depth is not None and hasattr(processor, "post_process_depth_estimation") and batch.semantic is None
    )
    is_padded = any(size != canvas for size in sizes)
    if is_padded and not (has_pixel_mask or predicts_masks or predicts_depth) and batch.semantic is None:
        raise ValueError(
            f"The model of {name} takes no padding, but the images have several sizes, or "
            "pad_multiple has padded them. Resize or crop them to one."
        )
    if has_pixel_mask or is_padded:
        rows = torch.arange(canvas[0], device=batch.sizes.device) < batch.sizes[:, :1]
        columns = torch.arange(canvas[1], device=batch.sizes.device) < batch.sizes[:, 1:]
        mask = (rows[:, :, None] & columns[:, None]).long()
        inputs["pixel_values"] *= mask[:, None]  # processors pad after they normalise
        if has_pixel_mask:
            inputs["pixel_mask"] = mask
    if batch.semantic is not None and getattr(processor, "do_reduce_labels", False):
        _warn_unless_reduced(batch)
    if predicts_masks:
        inputs |= _mask_labels(batch)
    elif depth is not None and predicts_depth:
        inputs["labels"] = depth.float().nan_to_num(0, 0, 0)
    elif batch.semantic is not None:
        inputs["labels"] = batch.semantic.long()
    elif batch.labels is not None:
        is_class = not batch.labels.is_floating_point()
        inputs["labels"] = batch.labels.where(batch.labels >= 0, _IGNORED_LABEL) if is_class else batch.labels
    elif "boxes" in batch.targets[0]:
        if not is_grounded(processor) and not hasattr(processor, "post_process_object_detection"):
            raise ValueError(f"The model of {name} finds no boxes. Give a detector's processor, or use batch.images.")
        inputs |= _detection_labels(batch, sizes, tokenizer if is_grounded(processor) else None)
    return inputs


def _detection_labels(batch: BatchLike, sizes: list[list[int]], tokenizer: Any) -> dict[str, Any]:
    """Make a detector's `labels`. With a tokenizer they number the phrases of a prompt, whose tokens are added."""
    histories = batch._unpickled().histories
    if not all(history.shows_whole_image for history in histories):
        warn(_ORIG_SIZE_WARNING)
    originals = (history.original_size for history in histories)
    targets = list(map(_detr_target, batch.targets, sizes, originals, batch.image_ids))
    if tokenizer is None:
        return {"labels": targets}
    prompt = _batch_prompt(batch, tokenizer)
    for target, labels in zip(targets, prompt.labels, strict=True):
        target["class_labels"] = beside(target["class_labels"], labels)
    tokens = tokenizer([prompt.text] * len(sizes), return_tensors="pt")
    return {"labels": targets} | {field: beside(batch.sizes, values) for field, values in tokens.items()}


def is_grounded(processor: Any) -> bool:
    return type(processor).__name__.startswith("GroundingDino")


def _batch_prompt(batch: BatchLike, tokenizer: Any) -> Prompt:
    """Name the objects that are no crowds, by their own texts or else by their classes."""
    metainfo = batch._unpickled().metainfo
    texts = object_texts(batch.extras)
    if texts is None and not (metainfo and metainfo.classes):
        raise ValueError("Grounding DINO needs the names of the classes, or a text for each object.")
    classes = metainfo.classes if metainfo else ()
    names = []
    for number, target in enumerate(batch.targets):
        labels = host_values(target["labels"]).tolist()
        crowds = host_values(target["iscrowd"]).tolist()
        object_names = [classes[label] for label in labels] if texts is None or texts[number] is None else texts[number]
        names.append([str(name) for name, is_crowd in zip(object_names, crowds, strict=True) if not is_crowd])
    return make_prompt(names, classes if texts is None else (), tokenizer)


def _warn_unless_reduced(batch: BatchLike) -> None:
    if (metainfo := batch._unpickled().metainfo) and not metainfo.reduce_zero_label:
        warn(
            "The processor has do_reduce_labels, but the stream's labels are taken as they are. To leave out class 0, "
            "use select_classes. Otherwise set do_reduce_labels=False."
        )


def _mask_labels(batch: BatchLike) -> dict[str, list[torch.Tensor]]:
    """Make (N, H, W) float32 masks and their (N,) classes for each image."""
    if batch.semantic is not None:
        metainfo, histories, _ = batch._unpickled()
        is_panoptic = "masks" in batch.targets[0]
        things = [metainfo.classes.index(name) for name in metainfo.things] if metainfo and is_panoptic else []
        classes = _present_classes(batch.semantic, [[history.ignore_index, *things] for history in histories])
        masks = [plane == found[:, None, None] for plane, found in zip(batch.semantic, classes, strict=True)]
        for number, target in enumerate(batch.targets if things else ()):
            kept = single_objects(target)
            labels = target["labels"][kept]
            is_thing = torch.isin(labels, labels.new_tensor(things))
            classes[number] = torch.cat((labels[is_thing], classes[number]))
            masks[number] = torch.cat((target["masks"][kept][is_thing], masks[number]))
    elif "masks" in batch.targets[0]:
        classes = [target["labels"][single_objects(target)] for target in batch.targets]
        masks = [target["masks"][single_objects(target)] for target in batch.targets]
    elif "boxes" in batch.targets[0]:
        raise ValueError("This model trains on masks, and the objects have only boxes. Build them with their masks.")
    else:
        return {}
    return {"mask_labels": [stack.float() for stack in masks], "class_labels": classes}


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


def _detr_target(target: _TargetTensors, size: list[int], original: tuple[int, int], image_id: Any) -> dict:
    """Convert one target for DETR, whose boxes are centres and sides, as shares of the image without its padding."""
    if target["boxes"].shape[1] != 4:
        raise ValueError("The detectors of transformers take upright boxes. Use target.to_upright() first.")
    kept = single_objects(target)
    integers = partial(beside, target["labels"])
    corners = target["boxes"][kept].reshape(-1, 2, 2) / integers(size[::-1])
    return {
        "class_labels": target["labels"][kept],
        "boxes": torch.cat((corners.mean(dim=1), corners[:, 1] - corners[:, 0]), dim=1),
        **{name: target[name][kept] for name in ("area", "iscrowd", "masks") if name in target},
        "size": integers(size),
        "orig_size": integers(original),
        **({"image_id": integers([image_id])} if isinstance(image_id, int) else {}),
    }


def ultralytics_inputs(batch: BatchLike, mask_ratio: int) -> dict[str, Any]:
    """Convert a batch as `Batch.to_ultralytics` describes."""
    is_raw = batch.images.dtype == torch.uint8
    if batch.labels is not None:
        return {"img": batch.images / 255 if is_raw else batch.images, "cls": batch.labels}
    if "boxes" not in batch.targets[0]:
        raise ValueError("to_ultralytics is for objects or for the labels of images, and this batch has neither.")
    if not is_raw:
        raise ValueError("Ultralytics' trainer divides by 255 itself. Make the Loader without normalize=.")
    targets = [_yolo_target(target, at_least(1, mask_ratio, "mask_ratio")) for target in batch.targets]
    boxes = torch.cat([target["boxes"] for target in targets])
    labels = torch.cat([target["labels"] for target in targets])
    sides = beside(boxes, batch.images.shape[:-3:-1])
    inputs: dict[str, Any] = {
        "img": batch.images,
        "im_file": batch.keys,
        "batch_idx": beside(boxes, np.repeat(range(len(targets)), [len(target["boxes"]) for target in targets])),
        "cls": labels.float()[:, None],
        "bboxes": _yolo_boxes(boxes, sides),
    }
    if "keypoints" in targets[0]:
        points = torch.cat([target["keypoints"] for target in targets])
        inputs["keypoints"] = torch.cat((points[..., :2] / sides, points[..., 2:]), dim=2)
    if "masks" in targets[0]:
        inputs["masks"] = numbers = torch.stack(list(map(_numbered_pixels, targets)))
        classes = (torch.cat((labels.new_zeros(1), target["labels"])) for target in targets)
        inputs["sem_masks"] = torch.stack([table[plane] for table, plane in zip(classes, numbers, strict=True)]).float()
    return inputs


def _yolo_target(target: _TargetTensors, mask_ratio: int) -> _TargetTensors:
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


def _yolo_boxes(boxes: torch.Tensor, sides: torch.Tensor) -> torch.Tensor:
    """Convert boxes to centres and extents, as shares of the image's `sides`.

    The long side of a rotated box is its width, and its angle is clockwise, from -45 to before 135 degrees.
    """
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    extent = boxes[:, 2:4] - boxes[:, :2]
    if boxes.shape[1] == 4:
        return torch.cat((centres / sides, extent / sides), dim=1)
    is_tall = extent[:, :1] < extent[:, 1:]
    degrees = (90 * is_tall - boxes[:, 4:] + 45) % 180 - 45
    return torch.cat((centres / sides, extent.flip(1).where(is_tall, extent) / sides, degrees.deg2rad()), dim=1)
