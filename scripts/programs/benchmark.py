"""Samples a second from shard files to batches in this process, for hfvision and its peers, in interleaved runs."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

import contenders
import datasets
from shapes import write_dataset

import hfvision

OURS, LIMIT = "hfvision", "decoding alone"
PEERS = {
    "webdataset + albumentations": contenders.with_albumentations,
    "datasets streaming + torchvision v2": contenders.with_torchvision,
}
SHARDS_PER_WORKER = 2
PACKAGES = ("opencv-python-headless", "torch", "torchvision", "datasets", "webdataset", "albumentations")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a COCO-format folder (default: generated shapes)")
    parser.add_argument("--workloads", nargs="+", choices=("light", "heavy"), default=("light", "heavy"))
    parser.add_argument("--samples", type=int, default=800, help="in one run; a small dataset is repeated")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if min(arguments.samples, arguments.runs, arguments.workers) < 1:
        parser.error("--samples, --runs and --workers must be 1 or more")

    print(f"{os.cpu_count()} cores, {arguments.workers} workers, median of {arguments.runs} runs (lowest to highest)")
    print(", ".join(f"{package} {version(package)}" for package in PACKAGES))
    with tempfile.TemporaryDirectory() as name:
        folder, data_dir = Path(name), arguments.data_dir
        if data_dir is None:
            print("These are generated images, which decode faster than photographs. Pass --data-dir for real ones.")
            write_dataset(data_dir := folder / "shapes", {"train": 100})
        samples = build_shards(data_dir, folder, arguments.samples, arguments.workers)
        for workload in arguments.workloads:
            setup = contenders.Setup(folder, workload == "heavy", arguments.workers)
            report(workload, *measure(setup, samples, arguments.runs))


def build_shards(data_dir: Path, folder: Path, samples: int, workers: int) -> int:
    """Write about `samples` rows for each contender, and return their number."""
    splits = datasets.load_dataset("hfvision/coco_detection", data_dir=str(data_dir), streaming=True)
    undecoded = (row for split in splits.values() for row in split.cast_column("image", datasets.Image(decode=False)))
    shards = SHARDS_PER_WORKER * workers
    rows = list(islice(cycle(undecoded), max(samples // shards, 1)))
    (source := folder / "source").mkdir()
    for number, row in enumerate(rows):
        (source / f"{number}.jpg").write_bytes(row["image"]["bytes"])
    write_annotations(source / "all.json", rows, copies=shards)
    write_annotations(source / "one.json", rows, copies=1)

    build = partial(hfvision.build, "coco_detection", source, progress=False)
    build(folder / "hfvision", ann_file="all.json", shard_size="16MB")
    # The peers deal whole shards to their workers. One split a shard makes all shards equal, so that none waits.
    for container in ("tar", "arrow"):
        build(folder / container, container, ann_file={f"part{i}": "one.json" for i in range(shards)}, shard_size="1TB")
    return len(rows) * shards


def write_annotations(path: Path, rows: list[dict], copies: int) -> None:
    images = [{"id": number, "file_name": f"{number % len(rows)}.jpg"} for number in range(len(rows) * copies)]
    annotations = [
        {"image_id": number, "bbox": bbox, "category_id": label}
        for number, row in enumerate(rows * copies)
        for bbox, label in zip(row["objects"]["bbox"], row["objects"]["category"], strict=True)
    ]
    categories = [{"id": label, "name": str(label)} for label in {a["category_id"] for a in annotations}]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def measure(setup: contenders.Setup, samples: int, runs: int) -> tuple[dict[str, list[float]], dict[str, str]]:
    loaders = {OURS: contenders.with_hfvision(setup)} | {name: make(setup) for name, make in PEERS.items()}
    outputs = {name: describe_output(name, epoch(), samples) for name, epoch in loaders.items()}  # also warms up
    loaders[LIMIT] = contenders.decoding_alone(setup)
    seconds(loaders[LIMIT])
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(runs):
        for name, epoch in loaders.items():
            rates[name].append(samples / seconds(epoch))
    return rates, outputs


def seconds(epoch: Callable[[], Iterable]) -> float:
    start = time.perf_counter()
    for _ in epoch():
        pass
    return time.perf_counter() - start


def describe_output(name: str, batches: contenders.Batches, samples: int) -> str:
    """Checks that a loader does the whole work, and gives figures that should be alike for all."""
    images = boxes = level = 0
    for pixels, targets, *_ in batches:
        if pixels.shape[1:] != (3, *contenders.SIZE) or pixels.element_size() != 1:
            sys.exit(f"{name} gave images of {pixels.shape} {pixels.dtype}")
        images += len(pixels)
        boxes += sum(map(len, targets))
        level += pixels[:, :, ::8, ::8].float().mean().item() * len(pixels)
    if images != samples:
        sys.exit(f"{name} gave {images} of {samples} samples")
    return f"{boxes / images:.2f} boxes an image, mean level {level / images:.1f}"


def report(workload: str, rates: dict[str, list[float]], outputs: dict[str, str]) -> None:
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"\n{workload}: {medians[OURS] / max(medians[name] for name in PEERS):.2f}x the fastest peer")
    for name, values in rates.items():
        print(f"  {name:36} {medians[name]:5.0f}/s ({min(values):4.0f} to {max(values):4.0f})  {outputs.get(name, '')}")


if __name__ == "__main__":
    try:
        main()
    except hfvision.DataError as error:
        sys.exit(f"Error: {error}")
