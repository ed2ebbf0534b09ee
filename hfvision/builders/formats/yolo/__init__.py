"""The YOLO format."""

from hfvision.builders.declaration import Declaration
from hfvision.builders.formats.yolo.labels import read

DATASETS = {"yolo": Declaration(read, "boxes, masks, keypoints, rotated boxes", config_option="label_type")}
