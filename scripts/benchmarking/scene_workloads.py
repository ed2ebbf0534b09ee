"""The tiles and cityscapes workloads: large PNG files, of which each sample needs only a part."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import contenders  # isort: skip - it sets what albumentations reads on import

import albumentations as A
import cv2
import numpy as np
import torch
from sahi.slicing import slice_image
from sahi.utils.coco import CocoAnnotation

import hfvision
from hfvision import transforms as T

CODECS = {"hfvision, original files": "original", "hfvision, tiled codec": "tiled"}
TILE, OVERLAP, TILE_BATCH = 512, 0.2, 16
FRAME, CROP, JITTER, FRAME_BATCH = (1024, 2048), (512, 1024), 0.3, 4
SAMPLES_PER_FRAME = 10  # a frame takes about ten times as long as a photograph
_slice = partial(
    slice_image,
    slice_height=TILE,
    slice_width=TILE,
    overlap_height_ratio=OVERLAP,
    overlap_width_ratio=OVERLAP,
    verbose=False,
)


def tiles(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    """With the upright box of each object, since SAHI has no rotated ones."""
    shards = contenders.SHARDS_PER_WORKER * workers
    rows = contenders.first_rows("dota", data_dir, samples) if data_dir else [_generated_scene()] * samples
    counts = np.cumsum([len(hfvision.prepare_sahi_split((r["height"], r["width"]), TILE, OVERLAP)) for r in rows])
    rows = rows[: np.searchsorted(counts, samples / shards) + 1]
    contenders.write_coco(folder / "source", rows, copies=shards)
    build = partial(hfvision.build, "coco_detection", folder / "source", progress=False)
    streams = {
        name: hfvision.stream(build(folder / codec, ann_file="all.json", image_codec=codec, shard_size="32MB"))
        for name, codec in CODECS.items()
    }
    tar = build(folder / "tar", "tar", ann_file=contenders.equal_parts(shards, "one.json"), shard_size="1TB")
    peers = {"SAHI's slice_image, boxes by NumPy": _sahi_pixels, "SAHI's slice_image, boxes by SAHI": _sahi_tiles}
    return contenders.Workload(
        {
            name: contenders.our_epoch(s.tile(TILE, OVERLAP).shuffle(), TILE_BATCH, workers)
            for name, s in streams.items()
        },
        {
            name: contenders.peer_epoch(
                contenders.tar_samples(tar).compose(stage), TILE_BATCH, workers, contenders.collate_boxes
            )
            for name, stage in peers.items()
        },
        int(counts[len(rows) - 1]) * shards,
        (TILE, TILE),
        {"decoding alone": contenders.decoding_alone(tar, workers)},
    )


def _sahi_pixels(samples: Iterable[dict]) -> Iterator[tuple]:
    for sample in samples:
        objects = json.loads(sample["json"])["objects"]
        boxes, labels = np.array(objects["bbox"], np.float32).reshape(-1, 4), np.array(objects["category"], np.int64)
        boxes[:, 2:] += boxes[:, :2]
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        for tile in _slice(contenders.decode(sample["jpg"])).sliced_image_list:
            own = (boxes - np.array(tile.starting_pixel * 2, np.float32)).clip(0, TILE)
            stays = (own[:, 2:] - own[:, :2]).prod(axis=1) >= 0.1 * areas
            yield torch.from_numpy(tile.image), own[stays], labels[stays]


def _sahi_tiles(samples: Iterable[dict]) -> Iterator[tuple]:
    for sample in samples:
        objects = json.loads(sample["json"])["objects"]
        annotations = [
            CocoAnnotation.from_coco_bbox(bbox, label, str(label))
            for bbox, label in zip(objects["bbox"], objects["category"], strict=True)
        ]
        for tile in _slice(contenders.decode(sample["jpg"]), annotations).sliced_image_list:
            own = tile.coco_image.annotations
            boxes, labels = (
                np.array([a.bbox for a in own], np.float32),
                np.array([a.category_id for a in own], np.int64),
            )
            yield torch.from_numpy(tile.image), boxes.reshape(-1, 4), labels


def cityscapes(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    shards = contenders.SHARDS_PER_WORKER * workers
    count = math.ceil(samples / SAMPLES_PER_FRAME / shards)
    rows = contenders.first_rows("cityscapes", data_dir, count) if data_dir else [_generated_frame()] * count
    for column, name in (("image", "images"), ("semantic", "masks")):
        (folder / "source" / name).mkdir(parents=True)
        for number, row in enumerate(rows):
            (folder / "source" / name / f"{number}.png").write_bytes(row[column]["bytes"])
    (folder / "source/one.txt").write_text("\n".join(map(str, range(count))))
    build = partial(hfvision.build, "segmentation_folder", folder / "source", progress=False, shard_size="1TB")
    steps = [
        T.ScaleJitter(FRAME, (0.5, 2)),
        T.RandomCrop(CROP),
        T.RandomHorizontalFlip(),
        T.ColorJitter(JITTER, JITTER, JITTER),
    ]
    streams = {name: hfvision.stream(build(folder / codec, image_codec=codec)) for name, codec in CODECS.items()}
    tar = build(folder / "tar", "tar", ann_file=contenders.equal_parts(shards, "one.txt"))
    augment = A.Compose(
        [
            A.RandomScale((-0.5, 1), p=1),
            A.RandomCrop(*CROP),
            A.HorizontalFlip(),
            A.ColorJitter(JITTER, JITTER, JITTER, hue=0, p=1),
        ]
    )
    augmented = contenders.tar_samples(tar).map(partial(_albumentations_frame, augment))
    return contenders.Workload(
        {
            name: contenders.our_epoch(s.repeat(shards).shuffle().map(T.Compose(steps)), FRAME_BATCH, workers)
            for name, s in streams.items()
        },
        {"webdataset + albumentations": contenders.peer_epoch(augmented, FRAME_BATCH, workers, _collate_frames)},
        count * shards,
        CROP,
        {"decoding alone": contenders.decoding_alone(tar, workers, ("jpg", "semantic.png"))},
    )


def _albumentations_frame(augment: A.Compose, sample: dict) -> tuple:
    result = augment(
        image=contenders.decode(sample["jpg"]), mask=contenders.decode(sample["semantic.png"], cv2.IMREAD_UNCHANGED)
    )
    return torch.from_numpy(result["image"]), torch.from_numpy(result["mask"])


def _collate_frames(samples: Sequence[tuple]) -> tuple[torch.Tensor, torch.Tensor]:
    images, masks = torch.utils.data.default_collate(samples)
    return images.permute(0, 3, 1, 2), masks


def _generated_scene() -> dict:
    corners = np.random.default_rng(0).uniform(0, 1100, (300, 2)).round()
    objects = {"bbox": [[x, y, 30, 18] for x, y in corners.tolist()], "category": [0] * len(corners)}
    return {"image": _png(grainy((1200, 1150))), "height": 1200, "width": 1150, "objects": objects}


def _generated_frame() -> dict:
    regions = np.random.default_rng(0).integers(19, size=(8, 16), dtype=np.uint8)
    return {
        "image": _png(grainy(FRAME)),
        "semantic": _png(cv2.resize(regions, FRAME[::-1], interpolation=cv2.INTER_NEAREST)),
    }


def grainy(size: tuple[int, int]) -> np.ndarray:
    rng = np.random.default_rng(0)
    return cv2.resize(rng.integers(248, size=(40, 40, 3), dtype=np.uint8), size[::-1]) + rng.integers(
        8, size=(*size, 3), dtype=np.uint8
    )


def _png(pixels: np.ndarray) -> dict:
    return {"bytes": cv2.imencode(".png", pixels)[1].tobytes()}
