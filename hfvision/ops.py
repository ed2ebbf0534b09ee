"""Operations on upright and rotated boxes.

Boxes are (N, 4) xyxy or (N, 5) xyxyr, given as arrays, tensors or targets. Tensors give tensors on the same device,
and everything else gives NumPy arrays. Upright boxes go to torchvision, which is imported on first use, and gradients
flow through them. Rotated boxes, and `box_ios`, are computed on the CPU without gradients.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from hfvision.data import rotated_boxes
from hfvision.data.targets import MaskTarget, Objects
from hfvision.errors import one_of
from hfvision.utils import Array, is_tensor, like, to_numpy
from hfvision.window import Size

__all__ = [
    "batched_nms",
    "box_area",
    "box_convert",
    "box_ios",
    "box_iou",
    "clip_boxes_to_image",
    "complete_box_iou",
    "complete_box_iou_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "masks_to_boxes",
    "nms",
    "remove_small_boxes",
    "sigmoid_focal_loss",
]

Values: TypeAlias = "Array | Sequence[Any]"
Boxes: TypeAlias = "Values | Objects | MaskTarget"
Reduction = Literal["none", "mean", "sum"]
_SHAPES = {
    "xyxy": (4,),
    "xywh": (4,),
    "cxcywh": (4,),
    "xyxyr": (5,),
    "xywhr": (5,),
    "cxcywhr": (5,),
    "xyxyxyxy": (8,),
    "corners": (4, 2),
}


def box_convert(boxes: Boxes, in_fmt: str | None = None, out_fmt: str = "xyxy") -> Array:
    """Convert boxes from one format to another.

    An upright box gets an angle of 0, a rotated box becomes the upright box around it, and four arbitrary corners
    become the smallest rotated box around them.

    Args:
        boxes: N boxes in the format `in_fmt`, or a target.
        in_fmt: "xyxy", "xywh" or "cxcywh" for (N, 4); "xyxyr", "xywhr" or "cxcywhr" for (N, 5) with degrees last;
            "xyxyxyxy" for (N, 8); or "corners" for (N, 4, 2). The default is the format of torchvision's
            `BoundingBoxes`, and otherwise "xyxy" or "xyxyr" by the number of columns.
        out_fmt: One of the same formats.

    Example:
        ```python
        hfvision.ops.box_convert([[10, 5, 30, 20]], "xywh", "xyxy")  # [[10, 5, 40, 25]]
        ```
    """
    values = _values(boxes)
    in_fmt, out_fmt = (one_of(name.lower(), "box format", _SHAPES) for name in (in_fmt or _format_of(values), out_fmt))
    if len(values) and tuple(values.shape[1:]) != _SHAPES[in_fmt]:
        raise ValueError(f"{in_fmt} boxes have shape {('N', *_SHAPES[in_fmt])}, not {tuple(values.shape)}.")
    values = values.reshape(len(values), *_SHAPES[in_fmt])
    if _SHAPES[in_fmt] == _SHAPES[out_fmt] == (4,):
        return _torchvision("box_convert", values, in_fmt=in_fmt, out_fmt=out_fmt)
    converted = _from_xyxyr(_to_xyxyr(to_numpy(values).astype(np.float64), in_fmt), out_fmt)
    return like(values, converted.astype(np.result_type(to_numpy(values), np.float32)))


def _to_xyxyr(boxes: np.ndarray, form: str) -> np.ndarray:
    if form in ("corners", "xyxyxyxy"):
        return rotated_boxes.from_corners(boxes.reshape(-1, 4, 2))
    if _SHAPES[form] == (4,):
        return rotated_boxes.as_rotated(to_numpy(box_convert(boxes, form, "xyxy")))
    if form == "xyxyr":
        return boxes
    boxes = _torchvision("box_convert", boxes, in_fmt=form, out_fmt="cxcywhr")
    return np.column_stack((box_convert(boxes[:, :4], "cxcywh", "xyxy"), boxes[:, 4]))


def _from_xyxyr(boxes: np.ndarray, form: str) -> np.ndarray:
    if form in ("corners", "xyxyxyxy"):
        return rotated_boxes.to_corners(boxes).reshape(-1, *_SHAPES[form])
    if _SHAPES[form] == (4,):
        return to_numpy(box_convert(rotated_boxes.upright_bounds(boxes), "xyxy", form))
    if form == "xyxyr":
        return boxes
    centred = np.column_stack((box_convert(boxes[:, :4], "xyxy", "cxcywh"), boxes[:, 4]))
    return _torchvision("box_convert", centred, in_fmt="cxcywhr", out_fmt=form)


def box_area(boxes: Boxes) -> Array:
    """Return the (N,) areas of boxes, in square pixels.

    Args:
        boxes: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
    """
    return _torchvision("box_area", as_boxes(boxes)[:, :4])


def clip_boxes_to_image(boxes: Boxes, size: Size | None = None) -> "Array | Objects":
    """Clip boxes to the image. A rotated box keeps its angle.

    Args:
        boxes: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
        size: The image's (height, width). A target needs none.

    Returns:
        Boxes of the same shape, or a target if one was given.
    """
    if not size and isinstance(boxes, Objects):
        size = boxes.canvas_size
    if size is None:
        raise ValueError("clip_boxes_to_image needs the image's (height, width), unless it is given a target.")
    values = as_boxes(boxes)
    if values.shape[1] == 4:
        clipped = _torchvision("clip_boxes_to_image", values, size=size)
    else:
        turned, shares = rotated_boxes.clip_rotated(to_numpy(values), size)
        turned[shares == 0, :4] = 0
        clipped = like(values, turned.astype(np.float32))
    return boxes.replace(boxes=clipped) if isinstance(boxes, Objects) else clipped


def remove_small_boxes(boxes: Boxes, min_size: float) -> Array:
    """Return the int64 indices of the boxes whose sides are both at least `min_size`.

    Args:
        boxes: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
        min_size: The shortest side to keep, in pixels.
    """
    return _torchvision("remove_small_boxes", as_boxes(boxes)[:, :4], min_size=min_size)


def masks_to_boxes(masks: "Values | Objects | MaskTarget") -> Array:
    """Return the (N, 4) float32 xyxy boxes that enclose masks. An empty mask gets zeros.

    Pixel i spans i to i + 1, so x2 and y2 are 1 more than torchvision's.

    Args:
        masks: (N, H, W) masks, or a target that has them.
    """
    given = masks.masks if isinstance(masks, Objects | MaskTarget) else masks
    if given is None or (planes := to_numpy(given) != 0).ndim != 3:
        raise ValueError("masks_to_boxes takes (N, H, W) masks, or a target that has them.")
    boxes = np.zeros((len(planes), 4), np.float32)
    filled = planes.any(axis=(1, 2))
    boxes[filled] = _torchvision("masks_to_boxes", planes[filled]) + np.array((0, 0, 1, 1))
    return like(given, boxes)


def box_iou(boxes1: Boxes, boxes2: Boxes) -> Array:
    """Return the (N, M) intersection over union of every pair of boxes.

    Args:
        boxes1: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
        boxes2: M boxes of either kind, or a target.

    Example:
        ```python
        hfvision.ops.box_iou([[0, 0, 10, 10]], [[0, 0, 10, 5]])  # [[0.5]]
        ```
    """
    first = as_boxes(boxes1)
    second = as_boxes(boxes2)
    if first.shape[1] == second.shape[1] == 4:
        return _torchvision("box_iou", first, second)
    return _overlap(first, second, "iou")


def box_ios(boxes1: Boxes, boxes2: Boxes) -> Array:
    """Return the (N, M) intersection over the smaller area. It is 1 where one box lies inside the other.

    Args:
        boxes1: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
        boxes2: M boxes of either kind, or a target.
    """
    return _overlap(as_boxes(boxes1), as_boxes(boxes2), "ios")


def _overlap(boxes1: Any, boxes2: Any, metric: Literal["iou", "ios"]) -> Any:
    first, second = (rotated_boxes.as_rotated(to_numpy(boxes).astype(np.float64)) for boxes in (boxes1, boxes2))
    overlaps = rotated_boxes.overlaps(first, second, metric).astype(np.float32)
    return like(boxes1 if is_tensor(boxes1) else boxes2, overlaps)


def generalized_box_iou(boxes1: Boxes, boxes2: Boxes) -> Array:
    """Return the (N, M) generalized IoU (GIoU) of every pair of upright boxes.

    Args:
        boxes1: (N, 4) xyxy boxes, or a target.
        boxes2: (M, 4) xyxy boxes, or a target.
    """
    return _compare_upright("generalized_box_iou", boxes1, boxes2)


def distance_box_iou(boxes1: Boxes, boxes2: Boxes, eps: float = 1e-7) -> Array:
    """Return the (N, M) distance IoU (DIoU) of every pair of upright boxes.

    Args:
        boxes1: (N, 4) xyxy boxes, or a target.
        boxes2: (M, 4) xyxy boxes, or a target.
        eps: A small number that prevents division by zero.
    """
    return _compare_upright("distance_box_iou", boxes1, boxes2, eps=eps)


def complete_box_iou(boxes1: Boxes, boxes2: Boxes, eps: float = 1e-7) -> Array:
    """Return the (N, M) complete IoU (CIoU) of every pair of upright boxes.

    Args:
        boxes1: (N, 4) xyxy boxes, or a target.
        boxes2: (M, 4) xyxy boxes, or a target.
        eps: A small number that prevents division by zero.
    """
    return _compare_upright("complete_box_iou", boxes1, boxes2, eps=eps)


def generalized_box_iou_loss(boxes1: Boxes, boxes2: Boxes, reduction: Reduction = "none", eps: float = 1e-7) -> Array:
    """Return the generalized IoU (GIoU) loss of N pairs of upright boxes.

    Args:
        boxes1: (N, 4) xyxy boxes, or a target.
        boxes2: The (N, 4) boxes that they are compared with, row by row.
        reduction: "none" returns each loss. "mean" and "sum" return one number.
        eps: A small number that prevents division by zero.
    """
    return _compare_upright("generalized_box_iou_loss", boxes1, boxes2, reduction=reduction, eps=eps)


def distance_box_iou_loss(boxes1: Boxes, boxes2: Boxes, reduction: Reduction = "none", eps: float = 1e-7) -> Array:
    """Return the distance IoU (DIoU) loss of N pairs of upright boxes.

    Args:
        boxes1: (N, 4) xyxy boxes, or a target.
        boxes2: The (N, 4) boxes that they are compared with, row by row.
        reduction: "none" returns each loss. "mean" and "sum" return one number.
        eps: A small number that prevents division by zero.
    """
    return _compare_upright("distance_box_iou_loss", boxes1, boxes2, reduction=reduction, eps=eps)


def complete_box_iou_loss(boxes1: Boxes, boxes2: Boxes, reduction: Reduction = "none", eps: float = 1e-7) -> Array:
    """Return the complete IoU (CIoU) loss of N pairs of upright boxes.

    Args:
        boxes1: (N, 4) xyxy boxes, or a target.
        boxes2: The (N, 4) boxes that they are compared with, row by row.
        reduction: "none" returns each loss. "mean" and "sum" return one number.
        eps: A small number that prevents division by zero.
    """
    return _compare_upright("complete_box_iou_loss", boxes1, boxes2, reduction=reduction, eps=eps)


def sigmoid_focal_loss(
    inputs: Values, targets: Values, alpha: float = 0.25, gamma: float = 2, reduction: Reduction = "none"
) -> Array:
    """Return the focal loss that RetinaNet uses.

    Args:
        inputs: Logits of any shape.
        targets: 0 or 1 for each logit.
        alpha: The weight of positive examples, from 0 to 1. A negative value turns weighting off.
        gamma: The exponent that lowers the loss of easy examples.
        reduction: "none" returns each loss. "mean" and "sum" return one number.
    """
    return _torchvision("sigmoid_focal_loss", inputs, targets, alpha=alpha, gamma=gamma, reduction=reduction)


def nms(boxes: Boxes, scores: Values, iou_threshold: float) -> Array:
    """Apply non-maximum suppression, and return the int64 indices of the kept boxes, best first.

    Args:
        boxes: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
        scores: (N,) confidences.
        iou_threshold: A box is dropped if its IoU with a better kept box exceeds this.
    """
    return batched_nms(boxes, scores, np.zeros(len(scores), np.int64), iou_threshold)


def batched_nms(boxes: Boxes, scores: Values, idxs: "Values | None" = None, iou_threshold: float = 0.5) -> Array:
    """Apply non-maximum suppression within each group, and return the int64 indices of the kept boxes, best first.

    Args:
        boxes: (N, 4) xyxy or (N, 5) xyxyr boxes, or a target.
        scores: (N,) confidences.
        idxs: The (N,) group of each box, usually its class. For a target the default is its labels.
        iou_threshold: A box is dropped if its IoU with a better kept box of its group exceeds this.
    """
    values = as_boxes(boxes)
    groups = boxes.labels if idxs is None and isinstance(boxes, Objects) else idxs
    if groups is None or not len(values) == len(scores) == len(groups):
        raise ValueError(f"There are {len(values)} boxes, and each needs one score and one group.")
    if values.shape[1] == 4:
        floats = values.float() if is_tensor(values) else values
        return _torchvision("batched_nms", floats, scores, groups, iou_threshold=iou_threshold)
    turned = to_numpy(values).astype(np.float64)
    groups = to_numpy(groups)
    kept = []
    waiting = np.argsort(-to_numpy(scores), kind="stable")
    while len(waiting):
        best = waiting[0]
        waiting = waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero(groups[waiting] == groups[best])
        ious = rotated_boxes.overlaps(turned[[best]], turned[waiting[rivals]], "iou")[0]
        waiting = np.delete(waiting, rivals[ious > iou_threshold])
    return like(values if is_tensor(values) else scores, np.array(kept, np.int64))


def _values(boxes: Any) -> Any:
    if not isinstance(boxes, Objects | MaskTarget):
        return boxes if is_tensor(boxes) else np.asarray(boxes)
    if boxes.boxes is None:
        raise ValueError("This MaskTarget has no instances, and so no boxes.")
    return boxes.boxes


def _format_of(values: Any) -> str:
    return getattr(getattr(values, "format", None), "value", "xyxyr" if values.shape[1:] == (5,) else "xyxy").lower()


def as_boxes(boxes: Any) -> Any:
    """Convert boxes or a target to an array or tensor of (N, 4) xyxy or (N, 5) xyxyr."""
    values = _values(boxes)
    if _format_of(values) not in ("xyxy", "xyxyr"):
        return box_convert(values, out_fmt="xyxy" if values.shape[1] == 4 else "xyxyr")
    if values.ndim != 2 and not len(values):
        return values.reshape(0, 4)
    if values.ndim != 2 or values.shape[1] not in (4, 5):
        raise ValueError(f"Boxes are (N, 4) xyxy or (N, 5) xyxyr, not {tuple(values.shape)}. See box_convert.")
    return values


def _compare_upright(name: str, boxes1: Any, boxes2: Any, **options: Any) -> Any:
    first = as_boxes(boxes1)
    second = as_boxes(boxes2)
    if first.shape[1] != 4 or second.shape[1] != 4:
        raise ValueError(f"{name} is for upright boxes. box_iou and box_ios take rotated ones too.")
    return _torchvision(name, first, second, **options)


def _torchvision(name: str, *operands: Any, **options: Any) -> Any:
    """Call a function of `torchvision.ops`. The first operand is made floating point, and the second gets its dtype."""
    import torch
    import torchvision.ops

    device = next((operand.device for operand in operands if is_tensor(operand)), None)
    first, *others = (
        x.as_subclass(torch.Tensor) if is_tensor(x) else torch.tensor(np.array(x), device=device) for x in operands
    )
    first = first if first.is_floating_point() or first.dtype == torch.bool else first.float()
    result = getattr(torchvision.ops, name)(first, *(x.to(first.dtype) for x in others[:1]), *others[1:], **options)
    return result.numpy() if device is None else result
