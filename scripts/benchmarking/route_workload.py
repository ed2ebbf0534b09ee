"""The light recipe on each route into training, with hfvision's transforms and with albumentations."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import contenders  # isort: skip - it sets what the peers read on import

import datasets
import numpy as np
import torch
from albumentations_peer import albumentations_sample, albumentations_steps
from photo_shards import photo_source, transforms
from recipes import BATCH_SIZE, LIGHT

import hfvision
from hfvision import transforms as T


def routes(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    shards = contenders.SHARDS_PER_WORKER * max(workers, 1)
    rows, build = photo_source(LIGHT, data_dir, folder, samples, shards)
    parts = contenders.equal_parts(shards, "one.json")
    tar, arrow = (build(folder / c, c, ann_file=parts, shard_size="1TB") for c in ("tar", "arrow"))
    stream = hfvision.concat([hfvision.stream(arrow, part) for part in parts])
    load = partial(datasets.load_dataset, str(arrow), cache_dir=str(folder / "cache"))
    datasets.disable_progress_bars()
    table = datasets.concatenate_datasets(list(load().values()))
    streamed = load(data_files=[path.name for path in sorted(arrow.glob("*.arrow"))], split="train", streaming=True)

    augment, theirs = transforms(LIGHT), albumentations_steps(LIGHT)
    epoch = partial(contenders.peer_epoch, batch_size=BATCH_SIZE, workers=workers, collate=_collate_rows)
    our_epoch = partial(_collated_epoch, workers=workers)
    encoded = datasets.Image(decode=False)
    their_table = table.cast_column("image", encoded).with_transform(partial(_albumentations_rows, theirs))
    their_streamed = streamed.cast_column("image", encoded).map(partial(_albumentations_row, theirs))
    their_streamed = their_streamed.select_columns(["image", "objects"])
    their_samples = contenders.tar_samples(tar).map(partial(albumentations_sample, LIGHT, theirs))
    mapped_table, mapped_streamed = hfvision.map_dataset(table, augment), hfvision.map_dataset(streamed, augment)
    pairs = {
        "Loader": (
            contenders.our_epoch(stream.map(augment), BATCH_SIZE, workers),
            contenders.our_epoch(stream.map(T.FromAlbumentations(theirs)), BATCH_SIZE, workers),
        ),
        # Like the mapped Dataset, it has no seek tables.
        "Loader on the Dataset": (
            contenders.our_epoch(hfvision.stream(table).map(augment), BATCH_SIZE, workers),
            contenders.our_epoch(hfvision.stream(table).map(T.FromAlbumentations(theirs)), BATCH_SIZE, workers),
        ),
        "Dataset": (our_epoch(mapped_table), epoch(their_table)),
        "IterableDataset": (our_epoch(mapped_streamed), epoch(their_streamed)),
        # A Dataset has one format or one transform, so albumentations' rows become tensors as they are collated.
        "Dataset, torch": (our_epoch(mapped_table.with_format("torch")), epoch(their_table)),
        "IterableDataset, torch": (
            our_epoch(mapped_streamed.with_format("torch")),
            epoch(their_streamed.with_format("torch")),
        ),
        "webdataset_stage": (
            our_epoch(contenders.tar_samples(tar).compose(hfvision.webdataset_stage(augment))),
            epoch(their_samples, collate=contenders.collate_boxes),
        ),
    }
    ours = {name: pair[0] for name, pair in pairs.items()}
    peers = {f"{name} + albumentations": pair[1] for name, pair in pairs.items()}
    return contenders.Workload(ours, peers, len(rows) * shards, LIGHT.size, is_paired=True)


def _albumentations_row(augment: object, row: dict) -> dict:
    objects = row["objects"]
    boxes = np.array(objects["bbox"], np.float32).reshape(-1, 4)
    result = augment(image=contenders.decode(row["image"]["bytes"]), bboxes=boxes, labels=np.array(objects["category"]))
    return {"image": result["image"], "objects": {"bbox": result["bboxes"], "category": result["labels"]}}


def _albumentations_rows(augment: object, columns: dict) -> dict:
    pairs = zip(columns["image"], columns["objects"], strict=True)
    rows = [_albumentations_row(augment, {"image": image, "objects": objects}) for image, objects in pairs]
    return {name: [row[name] for row in rows] for name in ("image", "objects")}


def _collate_rows(rows: Sequence[dict]) -> tuple:
    return contenders.collate_boxes(
        [(_channels_last(row["image"]), np.asarray(row["objects"]["bbox"])) for row in rows]
    )


def _channels_last(image: object) -> torch.Tensor:
    """Return the (H, W, 3) uint8 pixels of an image in any format. The torch format widens a bare array."""
    pixels = image if torch.is_tensor(image) else torch.from_numpy(np.require(image, requirements="W"))
    return (pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels).to(torch.uint8)


def _collated_epoch(samples: Iterable, workers: int) -> contenders.Epoch:
    """A stock DataLoader with `hfvision.collate`."""
    epoch = contenders.peer_epoch(samples, BATCH_SIZE, workers, hfvision.collate)
    return lambda: ((batch.images, [target["boxes"] for target in batch.targets]) for batch in epoch())
