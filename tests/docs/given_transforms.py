"""The files and names for the examples of transforms and recipes."""

from functools import partial

import pytest

from tests.docs.given import given, shards


def coco_shards():
    shards("coco_detection", "coco", "coco")


for page in (
    "guides/augment.md",
    "guides/recipes.md",
    "hfvision.recipes.dino",
    "hfvision.recipes.yolo",
    "hfvision.transforms.Mosaic",
):
    given(page)(coco_shards)


@given("guides/from-torchvision.md")
def _(monkeypatch):
    """The real model, on small images and with few proposals."""
    from torchvision.models import detection

    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    small = partial(getattr(detection, name), min_size=64, max_size=96, box_batch_size_per_image=8)
    monkeypatch.setattr(detection, name, small)


@given("guides/from-ultralytics.md")
def _():
    pytest.skip("Importing Ultralytics patches torch, OpenCV and Pillow, so test_guides_as_scripts.py runs this page.")
