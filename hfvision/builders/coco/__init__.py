"""The COCO format."""

from hfvision.builders.coco.captions import read_captions
from hfvision.builders.coco.instances import read_objects

__all__ = ["read_captions", "read_objects"]
