"""The files and names for the examples of tiles, bands, slides, bags and scores."""

from pathlib import Path

import numpy as np
import shapely
import torch

from tests.docs.given import given, shards
from tests.support.formats import dota
from tests.support.images import encode, save, texture
from tests.support.tiffs import on_ground, save_features, save_geotiff, save_pyramid, slide_levels, values
from tests.support.videos import moving_frames, write_mot


def mask(height, width):
    return encode(np.tri(height, width, dtype=np.uint8), "PNG")


@given("guides/tiles.md")
def _():
    dota(Path("dota"))
    Path("dota/val").rename("dota/train")
    shards("dota", "dota", "dota")


@given("guides/bands.md")
def _():
    for number in range(2):
        save_geotiff(Path(f"scenes/train/images/{number}.tif"), values(number, 300, 400, 13))
        save(Path(f"scenes/train/masks/{number}.png"), mask(300, 400))
        save(Path(f"changes/train/label/{number}.png"), mask(80, 150))
        for date in "AB":
            save(Path(f"changes/train/{date}/{number}.png"), encode(texture(80, 150), "PNG"))


@given("guides/video.md")
@given("hfvision.Stream.clips")
def _():
    for name in "ab":
        write_mot(Path("MOT17/train", name), moving_frames(6, seed=ord(name)))
    shards("mot", "MOT17", "mot")


@given("guides/maps.md")
def _():
    save_geotiff(Path("harbour/scene.tif"), texture(40, 60))
    save_features(Path("harbour/survey.geojson"), on_ground([shapely.box(5, 4, 20, 12)]), [{"class": "ship"}])
    found = {"boxes": [[2.0, 2, 20, 20]], "scores": [0.9], "labels": [0]}
    return {"segmenter": torch.nn.Conv2d(3, 2, 1), "model": lambda tiles: [found] * len(tiles)}


@given("guides/slides.md")
@given("guides/bags.md")
def _():
    for number in range(4):
        save_pyramid(Path(f"slides/{('normal', 'tumour')[number % 2]}/{number}.svs"), slide_levels(), "svs")


@given("guides/scores.md")
def _():
    shards("coco_detection", "coco", "coco")
    save(Path("scenes/val/images/0.png"), encode(texture(80, 150), "PNG"))
    save(Path("scenes/val/masks/0.png"), mask(80, 150))
    shards("segmentation_folder", "scenes", "scenes", "validation", classes=["background", "field"])
    return {"segmenter": torch.nn.Conv2d(3, 2, 1)}
