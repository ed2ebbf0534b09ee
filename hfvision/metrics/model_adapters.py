"""Calls models of Ultralytics and `transformers`, and turns their outputs into the predictions that metrics take."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from hfvision import ops
from hfvision.loader.image_processors import image_processor_of, pixel_map, processed_size
from hfvision.tiling.merge import as_objects
from hfvision.window import Size

_MOST_OBJECTS = 100
# As in Mask2Former's own evaluation: the least score of a segment, and the least share of its mask that it must win.
_PANOPTIC_SCORE = _PANOPTIC_SHARE = 0.8
USUAL_MIN_SCORE = 0.25
_YOLO_STRIDE = 32
_YOLO_GREY = 114 / 255
_MOST_WRAPPERS = 3

Model = Callable[[torch.Tensor], Any]


def has_mask_queries(outputs: Any) -> bool:
    return getattr(outputs, "masks_queries_logits", None) is not None


def semantic_logits(outputs: Any, canvas: Size) -> torch.Tensor:
    """Return the (B, classes, h, w) logits or scores, which cover the padded batch."""
    if not has_mask_queries(outputs):
        return outputs.logits
    pairs = zip(_query_scores(outputs), outputs.masks_queries_logits, strict=True)
    return torch.stack(
        [torch.einsum("qc,qhw->chw", query_scores, _enlarge(masks, canvas).sigmoid()) for query_scores, masks in pairs]
    )


def detected_objects(processor: Any, outputs: Any, sizes: Sequence[Size], canvas: Size) -> list[dict[str, Any]]:
    """Return each image's boxes, labels, scores and any masks. `sizes` are those of the images without padding."""
    if has_mask_queries(outputs):
        pairs = zip(_query_scores(outputs), outputs.masks_queries_logits, strict=True)
        return [_objects_of_queries(scores, masks, canvas) for scores, masks in pairs]
    results = processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=list(sizes))
    if getattr(outputs, "pred_masks", None) is not None:
        for found, boxes, masks, size in zip(results, outputs.pred_boxes, outputs.pred_masks, sizes, strict=True):
            # The processors do not tell which query a box is from.
            distances = (found["boxes"][:, None] - _pixel_boxes(boxes, size)).abs().sum(dim=2)
            found["masks"] = _enlarge(masks[distances.argmin(dim=1)], canvas) > 0
    return results


def grounded_objects(
    outputs: Any, token_ids: torch.Tensor, full_stop: int, phrases: Sequence[int], sizes: Sequence[Size]
) -> list[dict[str, Any]]:
    """Score each class by the mean over the tokens of its phrase. `phrases` has each class's place in the prompt."""
    is_stop = token_ids == full_stop
    of_token = is_stop.cumsum(0).where(~is_stop, -1)
    of_token[0] = -1
    weights = (of_token[:, None] == of_token.new_tensor(phrases)).float()
    all_scores = outputs.logits[..., : len(token_ids)].float().sigmoid() @ (weights / weights.sum(dim=0))
    results = []
    for scores, boxes, size in zip(all_scores, outputs.pred_boxes, sizes, strict=True):
        best, queries, labels = _best_of(scores, 3 * _MOST_OBJECTS)
        results.append({"boxes": _pixel_boxes(boxes[queries], size), "labels": labels, "scores": best})
    return results


def panoptic_segments(outputs: Any, things: Collection[int], canvas: Size) -> list[dict[str, Any]]:
    """Give each pixel to the query that is surest of it. All segments of a class of stuff become one."""
    results = []
    for scores, logits in zip(_query_scores(outputs), outputs.masks_queries_logits, strict=True):
        best, labels = scores.max(dim=1)
        kept = best > _PANOPTIC_SCORE
        masks = _enlarge(logits[kept], canvas).sigmoid()
        winners = (best[kept, None, None] * masks).argmax(dim=0) if len(masks) else masks
        segmentation = torch.zeros(canvas, dtype=torch.int64, device=logits.device)
        label_of = {}
        for query, label in enumerate(labels[kept].tolist()):
            is_inside = masks[query] >= 0.5
            is_won = winners == query
            if is_won.sum() >= _PANOPTIC_SHARE * is_inside.sum():
                segment = scores.shape[1] + 1 + query if label in things else label + 1
                segmentation[is_won & is_inside] = segment
                label_of[segment] = label
        segments = [{"id": segment, "label_id": label} for segment, label in label_of.items()]
        results.append({"segmentation": segmentation, "segments_info": segments})
    return results


def _query_scores(outputs: Any) -> torch.Tensor:
    """Return the (B, queries, classes) probabilities, without that of no object."""
    return outputs.class_queries_logits.float().softmax(dim=2)[..., :-1]


def _objects_of_queries(scores: torch.Tensor, logits: torch.Tensor, canvas: Size) -> dict[str, Any]:
    best, queries, labels = _best_of(scores, _MOST_OBJECTS)
    enlarged = _enlarge(logits[queries], canvas)
    masks = enlarged > 0
    areas = masks.sum(dim=(1, 2))
    best = best * (enlarged.sigmoid() * masks).sum(dim=(1, 2)) / areas.clamp(min=1)
    found = {"boxes": ops.masks_to_boxes(masks), "masks": masks, "labels": labels, "scores": best}
    return {name: values[areas > 0] for name, values in found.items()}


def _best_of(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the highest of (queries, classes) scores, with the query and the label of each."""
    best, places = scores.flatten().topk(min(count, scores.numel()))
    return best, places // scores.shape[1], places % scores.shape[1]


def _enlarge(planes: torch.Tensor, size: Size) -> torch.Tensor:
    return torch.nn.functional.interpolate(planes[:, None].float(), size, mode="bilinear")[:, 0]


def _pixel_boxes(shares: torch.Tensor, size: Size) -> torch.Tensor:
    """Convert (N, 4) centres and sides, as shares of the image, to xyxy."""
    centres, sides = shares.float().split(2, dim=1)
    return torch.cat((centres - sides / 2, centres + sides / 2), dim=1) * centres.new_tensor([*size[::-1]] * 2)


def adapt_model(model: Any, processor: Any, min_score: float) -> Model | None:
    """Wrap a model of Ultralytics or `transformers` as a function of tiles. Return None for any other model."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "ultralytics" in libraries and hasattr(model, "predictor"):
        return _adapt_ultralytics(model, min_score)
    if "transformers" in libraries or processor is not None:
        return _adapt_transformers(model, image_processor_of(processor or _load_processor(model)))
    return None


def counts_from_one(model: Any, depth: int = _MOST_WRAPPERS) -> bool:
    """Tell whether this is or wraps a detector of torchvision, whose label 0 is the background."""
    if isinstance(model, torch.nn.Module):
        from torchvision.models import detection

        detectors = detection.generalized_rcnn.GeneralizedRCNN, detection.RetinaNet, detection.FCOS, detection.ssd.SSD
        return any(isinstance(module, detectors) for module in model.modules())
    return depth > 0 and any(counts_from_one(part, depth - 1) for part in _wrapped_values(model))


def _wrapped_values(wrapper: Any) -> list[Any]:
    """List what a partial, a method, a function or another object refers to."""
    if isinstance(wrapper, partial):
        return [wrapper.func, *wrapper.args, *wrapper.keywords.values()]
    if inspect.ismethod(wrapper):
        return [wrapper.__self__, wrapper.__func__]
    if inspect.isfunction(wrapper):
        values = [wrapper.__globals__.get(name) for name in wrapper.__code__.co_names]
        for cell in wrapper.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                values.append(cell.cell_contents)
        return [*values, *(wrapper.__defaults__ or ())]
    is_namespace = inspect.ismodule(wrapper) or inspect.isclass(wrapper)
    return [] if is_namespace else list(getattr(wrapper, "__dict__", {}).values())


def _adapt_ultralytics(model: Any, min_score: float) -> Model:
    if model.task not in ("detect", "segment", "pose", "obb"):
        raise ValueError(f"Of Ultralytics' models, those that find objects are served, and this is for {model.task}.")

    def predict(images: torch.Tensor) -> Any:
        height, width = images.shape[-2:]
        margins = (0, -width % _YOLO_STRIDE, 0, -height % _YOLO_STRIDE)
        padded = torch.nn.functional.pad(images, margins, value=_YOLO_GREY).contiguous()
        results = model.predict(padded, conf=min_score, max_det=3000, device=images.device, verbose=False)
        return [as_objects(result, (height, width)) for result in results]

    return predict


def _load_processor(model: Any) -> Any:
    from transformers import AutoImageProcessor

    if not model.name_or_path:
        raise ValueError(f"This {type(model).__name__} was not loaded by name, so give its processor= too.")
    return AutoImageProcessor.from_pretrained(model.name_or_path)


def _adapt_transformers(model: Any, processor: Any) -> Model:
    if "input_ids" in inspect.signature(model.forward).parameters:
        raise ValueError(f"A {type(model).__name__} needs text too. Wrap it in a function that gives it your prompt.")
    input_size = cache(lambda size: processed_size(processor, size))

    def predict(images: torch.Tensor) -> Any:
        size: Size = images.shape[-2], images.shape[-1]
        if input_size(size) != size:
            height, width = input_size(size)
            if getattr(processor, "pad_size", None) and abs(height * size[1] / size[0] - width) > 1:
                raise ValueError(f"The processor pads to {width}x{height}. Give a tile size of those proportions.")
            images = torch.nn.functional.interpolate(images, input_size(size), mode="bilinear", antialias=True)
        outputs = model(pixel_values=pixel_map(processor, images.shape[1])(images * 255).to(model.dtype))
        if getattr(outputs, "pred_boxes", None) is not None:
            return detected_objects(processor, outputs, [size] * len(images), size)
        if getattr(outputs, "predicted_depth", None) is not None:
            return outputs.predicted_depth[:, None]
        return semantic_logits(outputs, size) if has_mask_queries(outputs) else outputs.logits

    return predict
