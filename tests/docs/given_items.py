"""The files and names for the examples of items, tiles, bands, slides, bags and scores."""

from pathlib import Path

import numpy as np
import torch

from tests.docs.given import detector, given, shards
from tests.support.formats import dota, image_folder
from tests.support.images import encode, save, texture
from tests.support.scenes import items_of_every_class
from tests.support.tiffs import save_geotiff, save_pyramid, slide_levels, values


@given("items.md")
def _():
    items = list(items_of_every_class().values())
    item = next(item for item in items if getattr(item.target, "keypoints", None) is not None)
    return {
        "item": item,
        "items": [item, item],
        "stream": shards("coco_detection", "coco", "coco"),
        "model_output": detector([item])[0],
        "logits": torch.rand(3, 10, 14),
    }


@given("tiling.md")
def _():
    dota(Path("dota"))
    Path("dota/val").rename("dota/train")
    shards("dota", "dota", "dota")
    return {"predictions": detector(range(2)), "logits": torch.rand(2, 3, 64, 64)}


@given("bands.md")
def _():
    for number in range(2):
        mask = encode(np.tri(80, 150, number, np.uint8), "PNG")
        save_geotiff(Path(f"scenes/train/images/{number}.tif"), values(number, 80, 150, 13))
        save(Path(f"scenes/train/masks/{number}.png"), mask)
        save(Path(f"changes/train/label/{number}.png"), mask)
        for date in "AB":
            save(Path(f"changes/train/{date}/{number}.png"), encode(texture(80, 150), "PNG"))


@given("slides.md")
def _():
    for number in range(4):
        save_pyramid(Path(f"slides/{('normal', 'tumour')[number % 2]}/{number}.svs"), slide_levels(), "svs")


@given("bags.md")
def _():
    image_folder(Path("slides"))
    shards("image_folder", "slides", "slides")
    encoder = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    return {"encoder": encoder, "model": lambda features, mask: (features * mask[..., None]).sum(1)}
