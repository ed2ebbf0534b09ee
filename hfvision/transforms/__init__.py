"""Transforms of whole items. Names and arguments are those of torchvision's v2 transforms, where it has them."""

from hfvision.transforms import functional
from hfvision.transforms.base import Transform
from hfvision.transforms.color import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomErasing,
    RandomGamma,
    RandomGrayscale,
    RandomPhotometricDistort,
)
from hfvision.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder
from hfvision.transforms.cropping import CenterCrop, RandomCrop, RandomIoUCrop, RandomResizedCrop
from hfvision.transforms.distorting import ElasticTransform, RandomPerspective
from hfvision.transforms.padding import Letterbox, Pad, PadToSize, RandomZoomOut
from hfvision.transforms.resizing import RandomResize, RandomShortestSize, Resize, ScaleJitter
from hfvision.transforms.targets import ClampKeypoints, PolygonsToMasks, TrimapToMasks
from hfvision.transforms.torchvision_bridge import FromTorchvision
from hfvision.transforms.turning import RandomAffine, RandomHorizontalFlip, RandomRotation, RandomVerticalFlip

__all__ = [
    "CenterCrop",
    "ClampKeypoints",
    "ColorJitter",
    "Compose",
    "ElasticTransform",
    "FromTorchvision",
    "GaussianBlur",
    "Grayscale",
    "Letterbox",
    "Pad",
    "PadToSize",
    "PolygonsToMasks",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGamma",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "ScaleJitter",
    "Transform",
    "TrimapToMasks",
    "functional",
]
