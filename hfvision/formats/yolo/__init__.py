"""The YOLO format."""

from hfvision.formats.registry.declaration import Declaration
from hfvision.formats.yolo.reader import read

DATASETS = {"yolo": Declaration(read, "boxes, masks, keypoints, rotated boxes", config_option="label_type")}
