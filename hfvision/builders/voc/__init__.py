"""The Pascal VOC format."""

from hfvision.builders.voc.detection import read_detection
from hfvision.builders.voc.segmentation import read_context, read_segmentation

__all__ = ["read_context", "read_detection", "read_segmentation"]
