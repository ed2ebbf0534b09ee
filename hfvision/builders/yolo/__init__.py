"""The YOLO format."""

from hfvision.builders.yolo.labels import read

__all__ = ["read"]
