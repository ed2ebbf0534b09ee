"""Annotated images to training batches. Importing this makes the hfvision/* names known to `datasets`."""

import importlib
from typing import TYPE_CHECKING, Any

from hfvision import ops, recipes, transforms
from hfvision.checks import Report, check
from hfvision.data.file_raster import set_link_opener as _set_link_opener
from hfvision.data.item import (
    Clip,
    ClipWithTargets,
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
from hfvision.data.metainfo import Metainfo
from hfvision.data.targets import BoxTarget, MaskTarget, RotatedBoxTarget
from hfvision.draw.annotations import draw_bounding_boxes, draw_keypoints, draw_segmentation_masks
from hfvision.draw.sheets import draw_grid, draw_item
from hfvision.errors import DataError, DataWarning
from hfvision.formats.common.report import Finding
from hfvision.formats.registry import register
from hfvision.integrations import datasets_builder
from hfvision.integrations.datasets_map import map_dataset
from hfvision.integrations.webdataset_stage import webdataset_stage
from hfvision.metrics.coco_json import coco_ground_truth, coco_results
from hfvision.storage.store import FileInPlace as _FileInPlace
from hfvision.streams.constructors import concat, mix, stream
from hfvision.streams.constructors import set_file_opener as _set_file_opener
from hfvision.streams.stream import Stream
from hfvision.tiling.merge import merge_predictions
from hfvision.tiling.sahi_split import SahiSplit, prepare_sahi_split
from hfvision.transforms.tv_tensors import from_tv_tensors, to_tv_tensors
from hfvision.window import Window
from hfvision.writer.build import build
from hfvision.writer.export import export
from hfvision.writer.index import index
from hfvision.writer.on_demand import open_files as _open_files
from hfvision.writer.write import write

if TYPE_CHECKING:
    from hfvision.bags import build_adjacency, collate_bags, seq_to_spatial, spatial_to_seq
    from hfvision.integrations.trainer import TrainerMixin
    from hfvision.integrations.ultralytics_trainer import train_ultralytics
    from hfvision.loader.batch import Batch
    from hfvision.loader.collate import collate
    from hfvision.loader.loader import Loader
    from hfvision.metrics.coco_metric import CocoMetric
    from hfvision.metrics.predict_tiled import predict_tiled
    from hfvision.metrics.segmentation import MeanIoU, PanopticQuality
    from hfvision.streams.toy_bags import toy_bags
    from hfvision.writer.embed_bags import embed_bags

__all__ = [
    "Batch",
    "BoxTarget",
    "Clip",
    "ClipWithTargets",
    "CocoMetric",
    "DataError",
    "DataWarning",
    "Finding",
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
    "PanopticQuality",
    "Report",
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
    "train_ultralytics",
    "transforms",
    "webdataset_stage",
    "write",
]

__version__ = "0.3.0"

# These need torch, which takes seconds to load and is of no use to a build.
_LAZY_MODULES = {
    "Batch": "loader.batch",
    "collate": "loader.collate",
    "Loader": "loader.loader",
    "TrainerMixin": "integrations.trainer",
    "CocoMetric": "metrics.coco_metric",
    "MeanIoU": "metrics.segmentation",
    "PanopticQuality": "metrics.segmentation",
    "train_ultralytics": "integrations.ultralytics_trainer",
    "predict_tiled": "metrics.predict_tiled",
    "embed_bags": "writer.embed_bags",
    "toy_bags": "streams.toy_bags",
    "collate_bags": "bags",
    "build_adjacency": "bags",
    "seq_to_spatial": "bags",
    "spatial_to_seq": "bags",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_set_link_opener(_FileInPlace)
_set_file_opener(_open_files)
datasets_builder.install()
