"""Compares `recipes.yolo` and `recipes.timm` with Ultralytics' and timm's own loaders, on a COCO-format folder."""

import argparse
import json
import random
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "programs"))

import cv2
import numpy as np
import PIL.Image
import timm.data
import torch
from ultralytics_peer import get_cfg, yolo_dataset

import hfvision

BATCH_SIZE = 16
RAND_AUGMENT = "rand-m9-mstd0.5-inc1"


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - the peers draw from it
    torch.manual_seed(seed)


def endless(loader: Iterable) -> Iterator:
    while True:
        yield from loader


def our_yolo_batches(stream: hfvision.Stream, size: int, seed: int) -> Iterator[dict]:
    loader = hfvision.Loader(stream.shuffle(seed).map(hfvision.recipes.yolo(size)), BATCH_SIZE, drop_last=True)
    return (batch.to_ultralytics() for batch in endless(loader))


def their_yolo_batches(stream: hfvision.Stream, folder: Path, size: int, seed: int) -> Iterator[dict]:
    seed_all(seed)
    dataset = yolo_dataset(stream, folder / "yolo", size)
    return endless(
        torch.utils.data.DataLoader(dataset, BATCH_SIZE, True, collate_fn=dataset.collate_fn, drop_last=True)
    )


def colour_figures(image: np.ndarray, fill: np.ndarray | None = None) -> dict[str, float]:
    """Of (H, W, 3) uint8 pixels, without those of the (H, W) `fill`."""
    shown = np.ones(image.shape[:2], bool) if fill is None or fill.all() else ~fill
    means, saturation = image[shown].mean(axis=0), cv2.cvtColor(image, cv2.COLOR_RGB2HSV)[..., 1][shown]
    figures = dict(zip(("red", "green", "blue"), means, strict=True))
    return figures | {"contrast": image[shown].std(), "saturation": saturation.mean()}


def averaged(rows: list[dict[str, float]]) -> dict[str, float]:
    spread = np.std([row["green"] for row in rows])
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} | {"spread of green": float(spread)}


def yolo_figures(batches: Iterator[dict], samples: int) -> dict[str, float]:
    rows, sides = [], []
    for batch in islice(batches, samples // BATCH_SIZE):
        sides += batch["bboxes"][:, 2:].prod(dim=1).sqrt().tolist()
        for image in np.ascontiguousarray(batch["img"].permute(0, 2, 3, 1).numpy()):
            # The fill is one grey, of whichever level the colour step has made it.
            is_grey = (image == image[..., :1]).all(axis=2)
            level = np.bincount(image[is_grey, 0], minlength=256)[60:170].argmax() + 60
            fill = cv2.morphologyEx(np.uint8(is_grey & (image[..., 0] == level)), cv2.MORPH_OPEN, np.ones((3, 3))) > 0
            rows.append(colour_figures(image, fill) | {"share of fill": fill.mean()})
    quartiles = zip(("lower quartile", "median", "upper quartile"), np.quantile(sides, (0.25, 0.5, 0.75)), strict=True)
    return (
        {"objects a sample": len(sides) / len(rows)} | {f"box side, {n}": own for n, own in quartiles} | averaged(rows)
    )


def timm_figures(stream: hfvision.Stream, samples: int, auto_augment: str | None) -> list[dict[str, float]]:
    def figures(images: Iterable[np.ndarray]) -> dict[str, float]:
        return averaged([colour_figures(image) for image in islice(images, samples)])

    seed_all(0)
    pictures = [PIL.Image.fromarray(item.image) for item in stream]
    theirs = timm.data.create_transform(is_training=True, auto_augment=auto_augment, use_prefetcher=True)
    ours = hfvision.Loader(stream.map(hfvision.recipes.timm(auto_augment=auto_augment)), BATCH_SIZE)
    return [
        figures(image for batch in endless(ours) for image in batch.images.permute(0, 2, 3, 1).numpy()),
        figures(np.dstack(np.asarray(theirs(picture))) for picture in endless(pictures)),
    ]


def statistics(stream: hfvision.Stream, folder: Path, arguments: argparse.Namespace) -> dict:
    sides = our_yolo_batches(stream, arguments.size, 0), their_yolo_batches(stream, folder, arguments.size, 0)
    found = {"yolo": [yolo_figures(batches, arguments.samples) for batches in sides]}
    found |= {f"timm, {own}": timm_figures(stream, arguments.samples, own) for own in (None, RAND_AUGMENT)}
    for recipe, (ours, theirs) in found.items():
        print(f"\n{recipe:28} hfvision original")
        for name in ours:
            print(f"  {name:26} {ours[name]:8.3f} {theirs[name]:8.3f}")
    return found


def training(stream: hfvision.Stream, folder: Path, arguments: argparse.Namespace) -> dict:
    """The loss of YOLO11n from scratch, over the last quarter of its steps, and afterwards on the plain images."""
    from ultralytics.nn.tasks import DetectionModel

    def loss(model: DetectionModel, batch: dict) -> torch.Tensor:
        return model(batch | {"img": batch["img"].contiguous() / 255})[0].sum() / len(batch["img"])

    def train(batches: Iterator[dict], seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        model = DetectionModel("yolo11n.yaml", nc=len(stream.metainfo.classes), verbose=False)
        model.args, optimizer, losses = get_cfg(), torch.optim.AdamW(model.parameters(), 2e-3), []
        for batch in islice(batches, arguments.steps):
            optimizer.zero_grad()
            losses.append(loss(model, batch))
            losses[-1].backward()
            optimizer.step()
        with torch.no_grad():
            plain = hfvision.Loader(stream.map(hfvision.transforms.Letterbox(arguments.size)), BATCH_SIZE)
            after = np.mean([loss(model, batch.to_ultralytics()).item() for batch in plain])
        return float(np.mean([own.item() for own in losses[-arguments.steps // 4 :]])), float(after)

    found: dict[str, list] = {"hfvision": [], "Ultralytics": []}
    for seed in range(arguments.seeds):
        found["hfvision"].append(train(our_yolo_batches(stream, arguments.size, seed), seed))
        found["Ultralytics"].append(train(their_yolo_batches(stream, folder, arguments.size, seed), seed))
        print(f"seed {seed}:", {name: np.round(own[-1], 3).tolist() for name, own in found.items()}, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("statistics", "training"))
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--size", type=int, default=640, help="of YOLO's images")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "In the YOLO export")
    with tempfile.TemporaryDirectory() as scratch:
        shards = hfvision.build("coco_detection", arguments.data_dir, Path(scratch, "shards"), progress=False)
        stream = hfvision.concat(*(hfvision.stream(shards, split) for split in ("train", "validation")))
        found = (statistics if arguments.what == "statistics" else training)(stream, Path(scratch), arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
