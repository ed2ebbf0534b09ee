"""Transforms of whole items. Names and arguments are those of torchvision's v2 transforms, where it has them."""

# ruff: noqa: F403 - each module lists its public names itself
from typing import TYPE_CHECKING

from hfvision.errors import guess
from hfvision.pipeline.context import Context
from hfvision.pipeline.operations import AffineWarp, ColorFunction, ColorMatrix
from hfvision.pipeline.transform import Geometric, Transform
from hfvision.transforms import (
    affine,
    albumentations_bridge,
    annotations,
    color,
    containers,
    cropping,
    distorting,
    filtering,
    functional,
    mixing,
    padding,
    pillow_bridge,
    policies,
    rescaling,
    resizing,
    torchvision_bridge,
)
from hfvision.transforms.affine import *
from hfvision.transforms.albumentations_bridge import *
from hfvision.transforms.annotations import *
from hfvision.transforms.color import *
from hfvision.transforms.containers import *
from hfvision.transforms.cropping import *
from hfvision.transforms.distorting import *
from hfvision.transforms.filtering import *
from hfvision.transforms.mixing import *
from hfvision.transforms.padding import *
from hfvision.transforms.pillow_bridge import *
from hfvision.transforms.policies import *
from hfvision.transforms.rescaling import *
from hfvision.transforms.resizing import *
from hfvision.transforms.torchvision_bridge import *

__all__ = ["AffineWarp", "ColorFunction", "ColorMatrix", "Context", "Geometric", "Transform", "functional"]
__all__ += affine.__all__
__all__ += albumentations_bridge.__all__
__all__ += annotations.__all__
__all__ += color.__all__
__all__ += containers.__all__
__all__ += cropping.__all__
__all__ += distorting.__all__
__all__ += filtering.__all__
__all__ += mixing.__all__
__all__ += padding.__all__
__all__ += pillow_bridge.__all__
__all__ += policies.__all__
__all__ += rescaling.__all__
__all__ += resizing.__all__
__all__ += torchvision_bridge.__all__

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
