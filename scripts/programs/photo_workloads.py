"""The light and heavy workloads: COCO photographs with their boxes, as batches of 16 at 640x640."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import contenders  # isort: skip - it sets what albumentations reads on import

import albumentations as A
import datasets
import numpy as np
import torch
from shapes import write_dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T

SIZE = (640, 640)
SCALE = (0.3, 1.0)
DEGREES = 10
JITTER = 0.3
BATCH_SIZE = 16


def photos(heavy: bool, data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    if data_dir is None:
        write_dataset(data_dir := folder / "shapes", {"train": 100})
    shards = contenders.SHARDS_PER_WORKER * workers
    rows = contenders.first_rows("coco_detection", data_dir, samples // shards)
    contenders.write_coco(folder / "source", rows, copies=shards)
    build = partial(hfvision.build, "coco_detection", folder / "source", progress=False)
    ours = build(folder / "hfvision", ann_file="all.json", shard_size="16MB")
    tar, arrow = (
        build(folder / c, c, ann_file=contenders.equal_parts(shards, "one.json"), shard_size="1TB")
        for c in ("tar", "arrow")
    )
    peer = partial(contenders.peer_epoch, batch_size=BATCH_SIZE, workers=workers, collate=contenders.collate_boxes)
    return contenders.Workload(
        {"hfvision": contenders.our_epoch(_with_hfvision(ours, heavy), BATCH_SIZE, workers)},
        {
            "webdataset + albumentations": peer(_with_albumentations(tar, heavy)),
            "datasets streaming + torchvision v2": peer(_with_torchvision(arrow, heavy)),
        },
        peer(contenders.tar_samples(tar).map(_decode_and_drop), collate=len),
        len(rows) * shards,
        SIZE,
    )


def _with_hfvision(shards: Path, heavy: bool) -> hfvision.Stream:
    steps = [T.RandomResizedCrop(SIZE, SCALE), T.RandomHorizontalFlip()]
    if heavy:
        steps += [T.RandomRotation(DEGREES), T.ColorJitter(JITTER, JITTER, JITTER)]
    return hfvision.stream(shards).shuffle(seed=0).map(T.Compose(steps))


def _with_albumentations(shards: Path, heavy: bool) -> Iterable:
    steps = [A.RandomResizedCrop(SIZE, SCALE), A.HorizontalFlip()]
    if heavy:
        steps += [A.Rotate(DEGREES, p=1), A.ColorJitter(JITTER, JITTER, JITTER, hue=0, p=1)]
    augment = A.Compose(steps, bbox_params=A.BboxParams("coco", ["labels"], clip=True, filter_invalid_bboxes=True))
    return contenders.tar_samples(shards).map(partial(_albumentations_sample, augment))


def _with_torchvision(shards: Path, heavy: bool) -> Iterable:
    steps = [v2.RandomResizedCrop(SIZE, SCALE), v2.RandomHorizontalFlip()]
    if heavy:
        steps.append(v2.SanitizeBoundingBoxes())  # or the rotation would bring back boxes that the crop flattened
        steps += [v2.RandomRotation(DEGREES, v2.InterpolationMode.BILINEAR), v2.ColorJitter(JITTER, JITTER, JITTER)]
    rows = datasets.load_dataset("arrow", data_files=str(shards / "*.arrow"), split="train", streaming=True)
    rows = rows.cast_column("image", datasets.Image(decode=False))
    return _TorchvisionSamples(rows, v2.Compose([*steps, v2.SanitizeBoundingBoxes()]))


def _albumentations_sample(augment: A.Compose, sample: dict) -> tuple:
    objects = json.loads(sample["json"])["objects"]
    boxes = np.array(objects["bbox"], np.float32).reshape(-1, 4)
    result = augment(
        image=contenders.decode(sample["jpg"]), bboxes=boxes, labels=np.array(objects["category"], np.int64)
    )
    return torch.from_numpy(result["image"]), result["bboxes"], result["labels"]


@dataclass
class _TorchvisionSamples(torch.utils.data.IterableDataset):
    rows: datasets.IterableDataset
    augment: v2.Compose

    def __iter__(self) -> Iterator[tuple]:
        for row in self.rows:
            image = tv_tensors.Image(torch.from_numpy(contenders.decode(row["image"]["bytes"])).permute(2, 0, 1))
            boxes = torch.tensor(row["objects"]["bbox"]).reshape(-1, 4)
            target = {
                "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.shape[1:]),
                "labels": torch.tensor(row["objects"]["category"], dtype=torch.int64),
            }
            image, target = self.augment(image, target)
            yield image.as_subclass(torch.Tensor).permute(1, 2, 0), target["boxes"].numpy(), target["labels"].numpy()


def _decode_and_drop(sample: dict) -> int:
    return len(contenders.decode(sample["jpg"]))
