"""Images a second that arrive on a GPU, for hfvision and its peers, and how long real training steps wait for them."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import contenders
import recipes
import torch
import training
from albumentations_peer import albumentations_sample, albumentations_steps
from contenders import Epoch
from nvjpeg_peer import nvjpeg_epoch
from opencv_peer import opencv_epoch
from photo_shards import augmented, photo_rows, photo_source
from recipes import BATCH_SIZE, Recipe

import hfvision

PHOTOS = 800
REPEATS = 100  # so that no epoch ends while it is timed
RECIPES = {
    "light": recipes.LIGHT,
    "heavy": recipes.HEAVY,
    "classification": recipes.CLASSIFICATION,
    "instance": recipes.INSTANCE,
}
# Each with its workload, its batch size and further options of the Loader.
MODELS = {
    "resnet50": (training.resnet_step, "classification", 256, {"normalize": (0.45, 0.225)}),
    "yolo11n": (training.yolo_step, "mosaic", 64, {}),
}
RENDERERS = "workers", "device"

Contenders = dict[str, Callable[[int], Epoch]]
"""Each makes its epoch for a number of workers."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark-gpu", description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="a COCO-format folder; without it, images are generated")
    parser.add_argument("--workloads", nargs="*", choices=[*RECIPES, "mosaic"], default=[*RECIPES, "mosaic"])
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--seconds", type=float, default=1, help="of one run of a workload")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=48, help="of a model")
    arguments = parser.parse_args()

    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    for name in arguments.workloads:
        print(f"\n{name}: images a second, median of {arguments.runs} runs (lowest to highest)")
        with tempfile.TemporaryDirectory() as folder:
            stream, peers = workload(name, arguments.data_dir, Path(folder))
            ours = {
                f"hfvision, render={render}": partial(
                    contenders.our_epoch, stream, BATCH_SIZE, device="cuda", render=render
                )
                for render in RENDERERS
            }
            for workers in arguments.workers:
                report_rates(ours | peers, workers, arguments.runs, arguments.seconds)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            report_training(name, arguments.data_dir, Path(folder), arguments.workers, arguments.steps)


def workload(name: str, data_dir: Path | None, folder: Path) -> tuple[hfvision.Stream, Contenders]:
    """Build the shards of a workload, and return hfvision's stream and the peers."""
    if name == "mosaic":
        rows = contenders.distinct_files(photo_rows(data_dir, folder, PHOTOS))
        contenders.write_coco(folder / "source", rows, copies=1)
        shards = hfvision.build(
            "coco_detection", folder / "source", folder / "ours", ann_file="one.json", progress=False
        )
        return hfvision.stream(shards).repeat(REPEATS).shuffle(seed=0).map(hfvision.recipes.yolo(640)), {}
    recipe = RECIPES[name]
    rows, build = photo_source(recipe, data_dir, folder, PHOTOS, shards=1)
    stream = augmented(recipe, hfvision.stream(build(folder / "ours", ann_file="one.json")).repeat(REPEATS))
    tar = build(folder / "tar", "tar", ann_file="one.json", shard_size="4MB")
    return stream, _peers(recipe, rows * REPEATS, folder / "source", tar)


def _peers(recipe: Recipe, rows: list[dict], source: Path, tar: Path) -> Contenders:
    augment = partial(albumentations_sample, recipe, albumentations_steps(recipe))
    samples = contenders.tar_samples(tar).repeat().map(augment)
    peers: Contenders = {
        "webdataset + albumentations": partial(
            contenders.peer_epoch, samples, BATCH_SIZE, collate=contenders.collate_boxes, pinned=True
        )
    }
    if recipe.masks:
        return peers
    peers["OpenCV by hand"] = partial(opencv_epoch, recipe, rows, pinned=True)
    if not recipe.heavy:
        peers["torchvision, nvJPEG"] = lambda workers: nvjpeg_epoch(recipe, rows)
    if find_spec("nvidia.dali"):
        from dali_peer import dali_epoch

        # Without boxes, which NumPy would move more slowly than DALI makes the images.
        dali = partial(dali_epoch, recipe._replace(boxes=False), source, rows)
        peers["DALI, JPEG engines"] = partial(dali, engine_share=1.0)
        peers["DALI, no engines"] = partial(dali, engine_share=0.0)
    return peers


def report_rates(makers: Contenders, workers: int, runs: int, seconds: float) -> None:
    epochs = {name: make(workers) for name, make in makers.items()}
    levels = {name: mean_level(epoch, workers) for name, epoch in epochs.items()}  # which also warms up
    rates: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(runs):
        for name, epoch in epochs.items():
            rates[name].append(images_a_second(epoch, workers, seconds))
    for name, values in rates.items():
        spread = f"({min(values):5.0f} to {max(values):5.0f})"
        print(
            f"  {workers:2} workers, {name:30} {statistics.median(values):6.0f} {spread}  level {levels[name]:.0f}",
            flush=True,
        )


def mean_level(epoch: Epoch, workers: int) -> float:
    """Return the mean pixel of the first batches, which shows that the contenders do the same work."""
    batches = islice(epoch(), 16 + 2 * workers)
    return statistics.mean(images.cuda().float().mean().item() for images, *_ in batches)


def images_a_second(epoch: Epoch, workers: int, seconds: float) -> float:
    """Time the steady state: after the batches that were made ahead, and for whole rounds of the workers."""
    batches = (images.cuda(non_blocking=True) for images, *_ in epoch())
    for _ in islice(batches, 2 * workers):
        pass
    torch.cuda.synchronize()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        count += sum(len(next(batches)) for _ in range(workers))
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def report_training(name: str, data_dir: Path | None, folder: Path, worker_counts: list[int], steps: int) -> None:
    make_step, workload_name, batch_size, options = MODELS[name]
    stream, _ = workload(workload_name, data_dir, folder)
    step = make_step(len(stream.metainfo.classes))
    new_loader = partial(hfvision.Loader, stream, batch_size, device="cuda", **options)
    kept = list(islice(new_loader(max(worker_counts)), training.WARM_UP_STEPS))
    print(f"\n{name} on {workload_name} in batches of {batch_size}: images a second")
    for workers in worker_counts:
        best = training.train(cycle(kept), step, steps).images_a_second
        print(f"  without loading             {best:6.0f}")
        for render in RENDERERS:
            batches = islice(new_loader(workers, render=render), 2 * workers, None)  # without those made ahead
            rate, waiting = training.train(batches, step, steps)
            print(
                f"  {workers:2} workers, render={render:8} {rate:6.0f} ({rate / best:.1%}), waiting {waiting:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
