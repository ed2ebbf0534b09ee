"""The loaders that the benchmark compares. Each gives uint8 (B, 3, 640, 640) batches with boxes and labels.

The peers get their best set-up: OpenCV decoding, one thread a worker, channels left last, images stacked straight
into shared memory, targets sent as small arrays, and workers that persist.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import albumentations as A
import cv2
import datasets
import numpy as np
import torch
import webdataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T

SIZE = (640, 640)
SCALE = (0.3, 1.0)
DEGREES = 10
JITTER = 0.3
BATCH_SIZE = 16

Batches = Iterable[tuple[torch.Tensor, list]]
"""Images, and the (N, 4) boxes of each."""


@dataclass(frozen=True)
class Setup:
    """`shards` has the same samples in three folders: hfvision, tar and arrow."""

    shards: Path
    heavy: bool
    workers: int


def with_hfvision(setup: Setup) -> Callable[[], Batches]:
    steps = [T.RandomResizedCrop(SIZE, SCALE), T.RandomHorizontalFlip()]
    if setup.heavy:
        steps += [T.RandomAffine(DEGREES), T.ColorJitter(JITTER, JITTER, JITTER)]
    stream = hfvision.stream(setup.shards / "hfvision").shuffle(seed=0).map(T.Compose(steps))
    loader = hfvision.Loader(stream, BATCH_SIZE, setup.workers)
    return lambda: ((batch.images, [target["boxes"] for target in batch.targets]) for batch in loader)


def with_albumentations(setup: Setup) -> Callable[[], Batches]:
    steps = [A.RandomResizedCrop(SIZE, SCALE), A.HorizontalFlip()]
    if setup.heavy:
        steps += [A.Rotate(DEGREES, p=1), A.ColorJitter(JITTER, JITTER, JITTER, hue=0, p=1)]
    augment = A.Compose(steps, bbox_params=A.BboxParams("coco", ["labels"], clip=True, filter_invalid_bboxes=True))
    return _dataloader(_tar_samples(setup).map(partial(_albumentations_sample, augment)), setup, _collate)


def _albumentations_sample(augment: A.Compose, sample: dict) -> tuple:
    objects = json.loads(sample["json"])["objects"]
    boxes = np.array(objects["bbox"], np.float32).reshape(-1, 4)
    result = augment(image=_decode(sample["jpg"]), bboxes=boxes, labels=np.array(objects["category"], np.int64))
    return torch.from_numpy(result["image"]), result["bboxes"], result["labels"]


def with_torchvision(setup: Setup) -> Callable[[], Batches]:
    steps = [v2.RandomResizedCrop(SIZE, SCALE), v2.RandomHorizontalFlip()]
    if setup.heavy:
        steps.append(v2.SanitizeBoundingBoxes())  # or the rotation would bring back boxes that the crop flattened
        steps += [v2.RandomRotation(DEGREES, v2.InterpolationMode.BILINEAR), v2.ColorJitter(JITTER, JITTER, JITTER)]
    files = str(setup.shards / "arrow" / "*.arrow")
    rows = datasets.load_dataset("arrow", data_files=files, split="train", streaming=True)
    rows = rows.cast_column("image", datasets.Image(decode=False))
    return _dataloader(_TorchvisionSamples(rows, v2.Compose([*steps, v2.SanitizeBoundingBoxes()])), setup, _collate)


@dataclass
class _TorchvisionSamples(torch.utils.data.IterableDataset):
    rows: datasets.IterableDataset
    augment: v2.Compose

    def __iter__(self) -> Iterator[tuple]:
        for row in self.rows:
            image = tv_tensors.Image(torch.from_numpy(_decode(row["image"]["bytes"])).permute(2, 0, 1))
            boxes = torch.tensor(row["objects"]["bbox"]).reshape(-1, 4)
            target = {
                "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.shape[1:]),
                "labels": torch.tensor(row["objects"]["category"], dtype=torch.int64),
            }
            image, target = self.augment(image, target)
            yield image.as_subclass(torch.Tensor).permute(1, 2, 0), target["boxes"].numpy(), target["labels"].numpy()


def decoding_alone(setup: Setup) -> Callable[[], Iterable[int]]:
    """The limit for any loader that decodes whole images. Gives only the number of images of each batch."""
    return _dataloader(_tar_samples(setup).map(_decode_and_drop), setup, len)


def _decode_and_drop(sample: dict) -> int:
    return len(_decode(sample["jpg"]))


def _tar_samples(setup: Setup) -> webdataset.WebDataset:
    return webdataset.WebDataset(sorted(map(str, (setup.shards / "tar").glob("*.tar"))), shardshuffle=False)


def _decode(data: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def _collate(samples: list[tuple]) -> tuple[torch.Tensor, list, list]:
    images, boxes, labels = zip(*samples, strict=True)
    return torch.utils.data.default_collate(images).permute(0, 3, 1, 2), list(boxes), list(labels)


def _dataloader(samples: Iterable, setup: Setup, collate: Callable) -> Callable[[], Iterable]:
    loader = torch.utils.data.DataLoader(
        samples,
        BATCH_SIZE,
        num_workers=setup.workers,
        collate_fn=collate,
        persistent_workers=True,
        worker_init_fn=_one_thread,
    )
    return lambda: iter(loader)


def _one_thread(worker_id: int) -> None:
    cv2.setNumThreads(1)
