"""The workloads on COCO photographs, in batches of 16: light, heavy, instance, classification and their kin."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import contenders  # isort: skip - it sets what the peers read on import

import datasets
import litdata
import numpy as np
import torch
from albumentations_peer import albumentations_sample, albumentations_steps, dense_masks
from dali_peer import dali_epoch
from opencv_peer import opencv_epoch
from photo_shards import augmented, photo_rows, photo_source
from recipes import BATCH_SIZE, CLASSIFICATION, DEGREES, JITTER, LIGHT, Recipe
from sheets import write_sheets
from torchvision import tv_tensors
from torchvision.transforms import v2
from turboloader_peer import turboloader_epoch

import hfvision

SHEET_PHOTOS = 96
SAMPLES_PER_SHEET = 4  # a large photograph takes more than ten times as long as a small one


def photos(recipe: Recipe, data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    shards = contenders.SHARDS_PER_WORKER * workers
    rows, build = photo_source(recipe, data_dir, folder, samples, shards)
    tar, arrow = (
        build(folder / c, c, ann_file=contenders.equal_parts(shards, "one.json"), shard_size="1TB")
        for c in ("tar", "arrow")
    )
    ours = {
        f"hfvision, {c}": contenders.our_epoch(_with_hfvision(recipe, build, folder, c), BATCH_SIZE, workers)
        for c in (("arrow", "tar", "parquet") if recipe == LIGHT else ("arrow",))
    }
    peer = partial(contenders.peer_epoch, batch_size=BATCH_SIZE, workers=workers, collate=contenders.collate_boxes)
    augment = partial(albumentations_sample, recipe, albumentations_steps(recipe))
    peers = {
        "webdataset + albumentations": peer(contenders.tar_samples(tar).map(augment)),
        "litdata + albumentations": peer(_litdata_samples(tar, folder / "litdata", len(rows), augment)),
        "datasets streaming + torchvision v2": peer(_with_torchvision(recipe, arrow)),
    }
    if not recipe.masks:  # DALI makes dense masks only at the size of the source, as one plane for all objects
        peers["DALI, CPU pipeline"] = dali_epoch(recipe, folder / "source", rows * shards, workers)
        peers["OpenCV by hand"] = opencv_epoch(recipe, rows * shards, workers)
    if recipe == CLASSIFICATION:
        peers["TurboLoader"] = turboloader_epoch(rows * shards, folder / "turboloader.tar", workers)
    limits = {"decoding alone": contenders.decoding_alone(tar, workers)}
    return contenders.Workload(ours, peers, len(rows) * shards, recipe.size, limits)


def decoded_photos(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    """The light workload, with both sides holding the decoded pixels."""
    shards = contenders.SHARDS_PER_WORKER * workers
    rows, build = photo_source(LIGHT, data_dir, folder, samples, shards)
    stream = hfvision.stream(build(folder / "ours", ann_file="all.json", shard_size="16MB")).cache()

    def peer() -> contenders.Epoch:
        return contenders.peer_epoch(_Arrays(rows * shards), BATCH_SIZE, workers, contenders.collate_boxes)

    return contenders.Workload(
        {"hfvision, cache": contenders.our_epoch(augmented(LIGHT, stream), BATCH_SIZE, workers)},
        {
            "albumentations on arrays": contenders.made_at_first_use(peer),
            "OpenCV by hand, on arrays": opencv_epoch(LIGHT, rows * shards, workers, keeps_pixels=True),
        },
        len(rows) * shards,
        LIGHT.size,
    )


def large_photos(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    """The light workload on JPEGs of 12 megapixels."""
    write_sheets(photo_rows(data_dir, folder, SHEET_PHOTOS), folder / "sheets")
    workload = photos(LIGHT, folder / "sheets", folder, samples // SAMPLES_PER_SHEET, workers)
    smaller = hfvision.build(
        "coco_detection", folder / "source", folder / "smaller", ann_file="all.json", max_size=1280, progress=False
    )
    stream = augmented(LIGHT, hfvision.stream(smaller))
    workload.ours["hfvision, max_size=1280"] = contenders.our_epoch(stream, BATCH_SIZE, workers)
    return workload


def scaling(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    """The light workload and bare decoding, each with one worker and with all."""
    shards = contenders.SHARDS_PER_WORKER * workers
    rows, build = photo_source(LIGHT, data_dir, folder, samples, shards)
    stream = _with_hfvision(LIGHT, build, folder, "arrow")
    tar = build(folder / "tar", "tar", ann_file=contenders.equal_parts(shards, "one.json"), shard_size="1TB")
    return contenders.Workload(
        {f"hfvision, {count} worker(s)": contenders.our_epoch(stream, BATCH_SIZE, count) for count in (1, workers)},
        {},
        len(rows) * shards,
        LIGHT.size,
        {f"decoding, {n} worker(s)": contenders.decoding_alone(tar, n) for n in (1, workers)},
    )


def _with_hfvision(recipe: Recipe, build: partial, folder: Path, container: str) -> hfvision.Stream:
    shards = build(folder / f"ours-{container}", container, ann_file="all.json", shard_size="16MB")
    return augmented(recipe, hfvision.stream(shards))


def _litdata_samples(tar: Path, folder: Path, chunk_size: int, augment: partial) -> Iterable:
    folder.mkdir()
    cache = litdata.streaming.Cache(str(folder), chunk_size=chunk_size)
    for number, sample in enumerate(contenders.tar_samples(tar)):
        cache[number] = {"jpg": sample["jpg"], "json": sample["json"]}
    cache.done()
    cache.merge()
    return litdata.StreamingDataset(str(folder), transform=augment)


def _with_torchvision(recipe: Recipe, shards: Path) -> Iterable:
    clean = [v2.SanitizeBoundingBoxes()] * recipe.boxes
    steps = [v2.RandomResizedCrop(recipe.size, recipe.scale), v2.RandomHorizontalFlip(), *clean]
    if recipe.heavy:
        steps += [
            v2.RandomRotation(DEGREES, v2.InterpolationMode.BILINEAR),
            v2.ColorJitter(JITTER, JITTER, JITTER),
            *clean,
        ]
    rows = datasets.load_dataset("arrow", data_files=str(shards / "*.arrow"), split="train", streaming=True)
    return _TorchvisionSamples(recipe, rows.cast_column("image", datasets.Image(decode=False)), v2.Compose(steps))


@dataclass
class _TorchvisionSamples(torch.utils.data.IterableDataset):
    recipe: Recipe
    rows: datasets.IterableDataset
    augment: v2.Compose

    def __iter__(self) -> Iterator[tuple]:
        for row in self.rows:
            image = tv_tensors.Image(torch.from_numpy(contenders.decode(row["image"]["bytes"])).permute(2, 0, 1))
            if not self.recipe.boxes:
                yield self.augment(image).as_subclass(torch.Tensor).permute(1, 2, 0), (), row["label"]
                continue
            boxes = torch.tensor(row["objects"]["bbox"]).reshape(-1, 4)
            target = {
                "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=image.shape[1:]),
                "labels": torch.tensor(row["objects"]["category"], dtype=torch.int64),
            }
            if self.recipe.masks:
                target["masks"] = tv_tensors.Mask(dense_masks(row))
            image, target = self.augment(image, target)
            masks = [target["masks"].as_subclass(torch.Tensor)] if self.recipe.masks else []
            yield (
                image.as_subclass(torch.Tensor).permute(1, 2, 0),
                target["boxes"].numpy(),
                target["labels"].numpy(),
                *masks,
            )


class _Arrays(torch.utils.data.Dataset):
    """Like hfvision's cache, it holds a repeated image once."""

    def __init__(self, rows: list[dict]) -> None:
        decode = cache(contenders.decode)
        self._images = [decode(row["image"]["bytes"]) for row in rows]
        self._boxes = [np.array(row["objects"]["bbox"], np.float32).reshape(-1, 4) for row in rows]
        self._labels = [np.array(row["objects"]["category"], np.int64) for row in rows]
        self._augment = albumentations_steps(LIGHT)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple:
        result = self._augment(image=self._images[index], bboxes=self._boxes[index], labels=self._labels[index])
        return torch.from_numpy(result["image"]), result["bboxes"], result["labels"]
