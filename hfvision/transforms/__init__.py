"""Transforms of whole items. Names and arguments are those of torchvision's v2 transforms, where it has them."""

# ruff: noqa: F403 - each module lists its public names itself
from typing import TYPE_CHECKING

from hfvision.transforms import (
    color,
    containers,
    cropping,
    distorting,
    functional,
    hints,
    padding,
    resizing,
    targets,
    torchvision_bridge,
    turning,
)
from hfvision.transforms.base import Transform
from hfvision.transforms.color import *
from hfvision.transforms.containers import *
from hfvision.transforms.cropping import *
from hfvision.transforms.distorting import *
from hfvision.transforms.padding import *
from hfvision.transforms.resizing import *
from hfvision.transforms.targets import *
from hfvision.transforms.torchvision_bridge import *
from hfvision.transforms.turning import *

__all__ = ["Transform", "functional"]
__all__ += color.__all__
__all__ += containers.__all__
__all__ += cropping.__all__
__all__ += distorting.__all__
__all__ += padding.__all__
__all__ += resizing.__all__
__all__ += targets.__all__
__all__ += torchvision_bridge.__all__
__all__ += turning.__all__

if not TYPE_CHECKING:  # or a type checker would let any name pass

    def __getattr__(name: str) -> None:
        raise AttributeError(hints.missing_transform(name, __all__))
