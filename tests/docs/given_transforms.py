"""The files and names for the examples of transforms and recipes."""

import torch

from tests.docs.given import given, shards


@given("transforms.md")
def _():
    return {"item": shards("coco_detection", "coco", "coco")[0]}


@given("recipes.md")
def _():
    shards("coco_detection", "coco", "coco")
    return {"torch": torch}
