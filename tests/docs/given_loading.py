"""The files and names for the examples of streams, the Loader and training."""

from pathlib import Path

import datasets

import hfvision
from tests.docs.given import given, shards
from tests.support.images import photo


@given("streaming.md")
def _():
    return {"stream": shards("coco_detection", "coco", "coco")}


@given("distributed.md")
def _(server):
    shards("coco_detection", "coco", "coco")
    return {"loader": hfvision.Loader(hfvision.stream(f"{server.url}/shards/coco", "train", cache_dir="cache"), 2)}


@given("hosts.md")
def _():
    shards("coco_detection", "coco", "coco", format="tar")
    rows = datasets.load_dataset("hfvision/coco_detection", data_dir="coco", split="train")
    return {"rows": rows, "urls": [str(path) for path in Path("shards/coco").glob("train-*.tar")]}


@given("training.md")
def _():
    photo(Path("street.jpg"), 0)
    return {"stream": shards("coco_detection", "coco", "coco")}
