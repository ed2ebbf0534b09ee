"""Ultralytics' default recipe at 640, in batches of 16."""

from functools import partial
from pathlib import Path

import contenders
from recipes import BATCH_SIZE
from shapes import write_dataset
from ultralytics_peer import yolo_dataset

import hfvision

SIZE = 640


def mosaic(holds_pixels: bool, data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    if data_dir is None:
        write_dataset(data_dir := folder / "shapes", {"train": 100})
    shards = contenders.SHARDS_PER_WORKER * workers
    rows = contenders.first_rows("coco_detection", data_dir, samples // shards // BATCH_SIZE * BATCH_SIZE or BATCH_SIZE)
    rows = contenders.distinct_files(rows * shards)
    contenders.write_coco(folder / "source", rows, copies=1)
    build = partial(hfvision.build, "coco_detection", folder / "source", ann_file="one.json", progress=False)
    stream = hfvision.stream(build(folder / "ours", shard_size="16MB"))
    ours = (stream.cache() if holds_pixels else stream).shuffle(seed=0).map(hfvision.recipes.yolo(SIZE))

    def peer() -> contenders.Epoch:
        dataset = yolo_dataset(stream, folder / "yolo", SIZE, holds_pixels and "ram")
        batches = contenders.peer_epoch(dataset, BATCH_SIZE, workers, dataset.collate_fn)
        return lambda: ((batch["img"], [batch["bboxes"]]) for batch in batches())

    return contenders.Workload(
        {"hfvision" + ", cache" * holds_pixels: contenders.our_epoch(ours, BATCH_SIZE, workers)},
        {"Ultralytics" + ', cache="ram"' * holds_pixels: contenders.made_at_first_use(peer)},
        len(rows),
        (SIZE, SIZE),
        {}
        if holds_pixels
        else {"decoding alone": contenders.decoding_alone(build(folder / "tar", "tar", shard_size="4MB"), workers)},
    )
