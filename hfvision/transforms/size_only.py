"""Which transforms can be planned from an image's size alone. The Loader then makes no items of small images."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from hfvision.transforms import auto_augment, color_and_blur, containers, crop_pad, resize, warp
from hfvision.transforms.base import Transform
from hfvision.window import Size

Choice = Callable[[np.ndarray], np.ndarray]
"""A function from (B,) uniform numbers to the (B,) discrete choices that a transform makes of them."""


def _methods(transform_class: type[Transform]) -> tuple[object, ...]:
    return transform_class.__call__, transform_class.apply, transform_class.plan


# A class counts by its methods, so a subclass is as fast as its parent until it overrides one of them.
_SIZE_ONLY_METHODS = {
    _methods(getattr(module, name))
    for module in (auto_augment, color_and_blur, containers, crop_pad, resize, warp)
    for name in module.__all__
    if name not in ("RandomIoUCrop", "Rescale")  # the one reads boxes, and the other may return floats
}


def plans_from_size(transform: Transform) -> bool:
    """Return whether the size of a labelled image is all that the transform's steps need to plan for it."""
    if _methods(type(transform)) not in _SIZE_ONLY_METHODS:
        return False
    if isinstance(transform, crop_pad.RandomCrop):
        return transform.cat_max_ratio == 1
    if isinstance(transform, containers.Container):
        return transform.fuse and all(map(plans_from_size, transform.transforms))
    return True


def discrete_choices(transforms: Iterable[Transform], size: Size) -> tuple[list[Choice], Size] | None:
    """Return a function for each uniform number that the transforms draw, and the image's size after them.

    The transforms must plan from the size. Samples with the same choices then have the same plan. The result is None
    unless all steps are crops and flips, which always draw the same count of numbers.
    """
    choices: list[Choice] = []
    for transform in transforms:
        if isinstance(transform, warp.RandomHorizontalFlip | warp.RandomVerticalFlip):
            choices.append(partial(np.greater, transform.p))
        elif isinstance(transform, crop_pad.RandomCrop):
            pads = transform._plan_padding(size)
            counts = np.subtract(pads[0].size if pads else size, transform.size) + 1
            choices += [partial(_choose_index, count) for count in counts]
            size = transform.size
        elif isinstance(transform, containers.Compose) and (inner := discrete_choices(transform.transforms, size)):
            choices += inner[0]
            size = inner[1]
        else:
            return None
    return choices, size


def _choose_index(count: int, uniforms: np.ndarray) -> np.ndarray:
    return (uniforms * count).astype(np.int64)
