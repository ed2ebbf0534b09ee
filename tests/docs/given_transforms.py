"""The files and names for the examples of transforms and recipes."""

import pytest

from tests.docs.given import given, shards


def coco_shards():
    shards("coco_detection", "coco", "coco")


for page in (
    "guides/augment.md",
    "hfvision.recipes.dino",
    "hfvision.recipes.yolo",
    "hfvision.transforms.Mosaic",
):
    given(page)(coco_shards)


@given("guides/from-ultralytics.md")
def _():
    pytest.skip("Importing Ultralytics patches torch, OpenCV and Pillow, so test_guides_as_scripts.py runs this page.")
