"""The COCO format."""

from hfvision.builders.coco.instances import read_detection, read_segmentation

__all__ = ["read_detection", "read_segmentation"]
