"""Annotated images to training batches. Importing this makes the hfvision/* names known to `datasets`."""

import importlib
from typing import TYPE_CHECKING, Any

from hfvision import ops, recipes, transforms
from hfvision.checking import check
from hfvision.draw.annotations import draw_bounding_boxes, draw_keypoints, draw_segmentation_masks
from hfvision.draw.sheets import draw_grid, draw_item
from hfvision.errors import DataError, DataWarning
from hfvision.evaluation.coco_results import coco_results
from hfvision.evaluation.coco_truth import coco_ground_truth
from hfvision.formats.registry.catalog import register
from hfvision.integrations import datasets_names
from hfvision.integrations.datasets_map import map_dataset
from hfvision.integrations.tar_stage import webdataset_stage
from hfvision.items.item import (
    Clip,
    ImageWithBoxes,
    ImageWithCaptions,
    ImageWithLabel,
    ImageWithLabels,
    ImageWithMasks,
    ImageWithRotatedBoxes,
    ImageWithValues,
    Item,
    Label,
)
from hfvision.items.metainfo import Metainfo
from hfvision.items.objects import BoxTarget, RotatedBoxTarget
from hfvision.items.semantic import MaskTarget
from hfvision.pipeline.tv_tensors import from_tv_tensors, to_tv_tensors
from hfvision.streaming.combining import concat, mix
from hfvision.streaming.opening import stream
from hfvision.streaming.stream import Stream
from hfvision.tiling.merging import merge_predictions
from hfvision.tiling.split import SahiSplit, prepare_sahi_split
from hfvision.window import Window
from hfvision.writing.building import build
from hfvision.writing.exporting import export
from hfvision.writing.indexing import index
from hfvision.writing.items import write

if TYPE_CHECKING:
    from hfvision.bags.spatial import build_adjacency, seq_to_spatial, spatial_to_seq
    from hfvision.bags.tensors import collate_bags
    from hfvision.evaluation.coco_metric import CocoMetric
    from hfvision.evaluation.mean_iou import MeanIoU
    from hfvision.evaluation.tiled import predict_tiled
    from hfvision.integrations.trainer import TrainerMixin
    from hfvision.loading.batch import Batch
    from hfvision.loading.collation import collate
    from hfvision.loading.loader import Loader
    from hfvision.streaming.toy_bags import toy_bags
    from hfvision.writing.embedding import embed_bags

__all__ = [
    "Batch",
    "BoxTarget",
    "Clip",
    "CocoMetric",
    "DataError",
    "DataWarning",
    "ImageWithBoxes",
    "ImageWithCaptions",
    "ImageWithLabel",
    "ImageWithLabels",
    "ImageWithMasks",
    "ImageWithRotatedBoxes",
    "ImageWithValues",
    "Item",
    "Label",
    "Loader",
    "MaskTarget",
    "MeanIoU",
    "Metainfo",
    "RotatedBoxTarget",
    "SahiSplit",
    "Stream",
    "TrainerMixin",
    "Window",
    "build",
    "build_adjacency",
    "check",
    "coco_ground_truth",
    "coco_results",
    "collate",
    "collate_bags",
    "concat",
    "draw_bounding_boxes",
    "draw_grid",
    "draw_item",
    "draw_keypoints",
    "draw_segmentation_masks",
    "embed_bags",
    "export",
    "from_tv_tensors",
    "index",
    "map_dataset",
    "merge_predictions",
    "mix",
    "ops",
    "predict_tiled",
    "prepare_sahi_split",
    "recipes",
    "register",
    "seq_to_spatial",
    "spatial_to_seq",
    "stream",
    "to_tv_tensors",
    "toy_bags",
    "transforms",
    "webdataset_stage",
    "write",
]

__version__ = "0.3.0"

# These need torch, which takes seconds to load and is of no use to a build.
_LAZY_MODULES = {
    "Batch": "loading.batch",
    "collate": "loading.collation",
    "Loader": "loading.loader",
    "TrainerMixin": "integrations.trainer",
    "CocoMetric": "evaluation.coco_metric",
    "MeanIoU": "evaluation.mean_iou",
    "predict_tiled": "evaluation.tiled",
    "embed_bags": "writing.embedding",
    "toy_bags": "streaming.toy_bags",
    "collate_bags": "bags.tensors",
    "build_adjacency": "bags.spatial",
    "seq_to_spatial": "bags.spatial",
    "spatial_to_seq": "bags.spatial",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


datasets_names.install()
