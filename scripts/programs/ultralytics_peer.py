"""Ultralytics' own training loader, for comparisons. It is no dependency of the package."""

import io
import os
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", NO_ALBUMENTATIONS_UPDATE="1")
os.environ["YOLO_CONFIG_DIR"] = (_settings := tempfile.TemporaryDirectory()).name

from ultralytics.cfg import get_cfg
from ultralytics.data import YOLODataset
from ultralytics.data.augment import Albumentations

import hfvision


def yolo_dataset(stream: hfvision.Stream, folder: Path, size: int, cache: str | bool = False) -> YOLODataset:
    """With the default augmentation, but for what Ultralytics adds only where albumentations is installed."""
    if not folder.exists():
        hfvision.export(stream, folder, format="yolo", progress=False)
    data = {"names": dict(enumerate(stream.metainfo.classes)), "nc": len(stream.metainfo.classes), "channels": 3}
    images = folder / "images/train"
    with redirect_stdout(io.StringIO()):  # its progress bars
        dataset = YOLODataset(img_path=str(images), imgsz=size, cache=cache, hyp=get_cfg(), batch_size=16, data=data)
    steps = dataset.transforms.transforms
    steps[:] = [step for step in steps if not isinstance(step, Albumentations)]
    return dataset
