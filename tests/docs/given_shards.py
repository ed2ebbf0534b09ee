"""The files and names for the examples of checking, writing, storing and exporting shards."""

from pathlib import Path

import webdataset

import hfvision
from tests.docs.given import given, shards, write_bccd
from tests.support.images import texture


@given("checking.md")
def _():
    write_bccd()


@given("export.md")
def _():
    write_bccd()
    shards("coco_detection", "coco", "coco")
    shards("voc_detection", "BCCD", "voc")


@given("storage.md")
def _(server):
    shards("coco_detection", "coco", "coco")


@given("writing.md")
def _():
    Path("tars").mkdir()
    for number in range(2):
        with webdataset.TarWriter(f"tars/{number:03d}.tar") as tar:
            tar.write({"__key__": f"photo{number}", "jpg": texture(30, 50), "txt": "Stripes"})
    stream = shards("coco_detection", "coco", "coco")
    for number, part in enumerate(stream.hold_out(1)):
        hfvision.write(part, f"shards/parts/{number}", progress=False)
