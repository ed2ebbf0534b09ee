"""Transforms of whole items. Names and arguments are those of torchvision's v2 transforms, where it has them."""

# ruff: noqa: F403 - each module lists its public names itself
from typing import TYPE_CHECKING

from hfvision.errors import guess
from hfvision.transforms import (
    adapters,
    annotations,
    auto_augment,
    color_and_blur,
    containers,
    crop_pad,
    functional,
    mix,
    resize,
    warp,
)
from hfvision.transforms.adapters import *
from hfvision.transforms.annotations import *
from hfvision.transforms.auto_augment import *
from hfvision.transforms.base import Context, Geometric, Transform
from hfvision.transforms.color_and_blur import *
from hfvision.transforms.containers import *
from hfvision.transforms.crop_pad import *
from hfvision.transforms.mix import *
from hfvision.transforms.operations import AffineWarp, ColorFunction, ColorMatrix
from hfvision.transforms.resize import *
from hfvision.transforms.warp import *

__all__ = ["AffineWarp", "ColorFunction", "ColorMatrix", "Context", "Geometric", "Transform", "functional"]
__all__ += adapters.__all__
__all__ += annotations.__all__
__all__ += auto_augment.__all__
__all__ += color_and_blur.__all__
__all__ += containers.__all__
__all__ += mix.__all__
__all__ += crop_pad.__all__
__all__ += resize.__all__
__all__ += warp.__all__

# What to write for a transform that other libraries have.
_REMEDIES = {
    ("Normalize",): "Give Loader(normalize=(mean, std)), which does it on the device.",
    ("ToTensor", "ToTensorV2", "ToImage", "PILToTensor", "ToPureTensor"): "Leave it out: a batch holds tensors.",
    ("ToDtype", "ConvertImageDtype"): "For floats from 0 to 1, give Loader(normalize=(0, 1)).",
    ("SanitizeBoundingBoxes", "ClampBoundingBoxes"): "Leave it out: every step clips boxes, and drops empty ones.",
    ("Lambda",): "Any function from item to item is a step as it is.",
}

if not TYPE_CHECKING:  # or a type checker would let any name pass

    def __getattr__(name: str) -> None:
        other = f"{guess(name, __all__)}Another of torchvision's works as FromTorchvision(v2.NAME(...))."
        remedy = next((remedy for names, remedy in _REMEDIES.items() if name in names), other)
        raise AttributeError(f"hfvision.transforms has no {name!r}. {remedy}")
