"""The files and names for the examples of checking, writing, storing and exporting shards."""

import warnings
from pathlib import Path

import webdataset

import hfvision
from tests.docs.given import given, shards, write_bccd
from tests.support.coco import write_official
from tests.support.images import texture


def write_tars(folder, **members):
    Path(folder).mkdir()
    for number in range(2):
        with webdataset.TarWriter(f"{folder}/{number:03d}.tar") as tar:
            tar.write({"__key__": f"photo{number}", "jpg": texture(30, 50 + number), **members})


def coco_shards():
    shards("coco_detection", "coco", "coco")


for page in ("guides/export.md", "guides/remote-storage.md", "hfvision.export", "hfvision.write"):
    given(page)(coco_shards)

given("guides/check.md")(write_bccd)


@given("guides/build.md")
def _():
    write_official(Path("download"))


@given("guides/write.md")
def _():
    for number, part in enumerate(shards("coco_detection", "coco", "coco").hold_out(1)):
        hfvision.write(part, f"shards/parts/{number}", progress=False)


@given("guides/from-webdataset.md")
def _():
    """One of the images is broken."""
    warnings.filterwarnings("ignore", ".*broken")
    write_tars("tars", cls=1)
    with webdataset.TarWriter("tars/001.tar") as tar:
        tar.write({"__key__": "whole", "jpg": texture(30, 51), "cls": 0})
        tar.write({"__key__": "broken", "jpg": b"no image", "cls": 0})
    write_tars("scenes", json={"boxes": [[2, 2, 20, 20]], "names": ["owl"]})


@given("hfvision.index")
def _():
    write_tars("tars", txt="Stripes")


@given("reference/shard-format.md")
def _():
    shards("coco_detection", "coco", "coco", format="tar")
