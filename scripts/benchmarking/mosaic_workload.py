"""Ultralytics' default recipe at 640, in batches of 16."""

from pathlib import Path

import contenders
from recipes import BATCH_SIZE
from shapes import write_dataset
from ultralytics_peer import yolo_dataset

import hfvision

SIZE = 640


def mosaic(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    if data_dir is None:
        write_dataset(data_dir := folder / "shapes", {"train": 100})
    rows = contenders.first_rows("coco_detection", data_dir, samples // BATCH_SIZE * BATCH_SIZE or BATCH_SIZE)
    contenders.write_coco(folder / "source", rows, copies=1)
    shards = hfvision.build(
        "coco_detection", folder / "source", folder / "ours", ann_file="one.json", shard_size="16MB", progress=False
    )
    stream = hfvision.stream(shards)
    dataset = yolo_dataset(stream, folder / "yolo", SIZE)
    batches = contenders.peer_epoch(dataset, BATCH_SIZE, workers, dataset.collate_fn)
    ours = contenders.our_epoch(stream.shuffle(seed=0).map(hfvision.recipes.yolo(SIZE)), BATCH_SIZE, workers)
    peer = {"Ultralytics": lambda: ((batch["img"], [batch["bboxes"]]) for batch in batches())}
    return contenders.Workload({"hfvision": ours}, peer, len(rows), (SIZE, SIZE))
