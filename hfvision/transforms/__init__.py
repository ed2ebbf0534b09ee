"""Transforms of whole items. Names and arguments are those of torchvision's v2 transforms."""

from hfvision.transforms.base import Compose, Transform
from hfvision.transforms.color import ColorJitter
from hfvision.transforms.geometry import RandomAffine, RandomHorizontalFlip, RandomResizedCrop, Resize

__all__ = [
    "ColorJitter",
    "Compose",
    "RandomAffine",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "Transform",
]
