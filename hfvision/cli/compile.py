"""Calls every kernel once, for `hfvision compile`.

A kernel is compiled for the types of its arguments, down to whether an array can be written. So the kernels are not
listed here, but reached as a user reaches them, by streams of a few generated images.
"""

import json
import tempfile
from pathlib import Path
from typing import Any, get_args

import cv2
import numpy as np

import hfvision
from hfvision import transforms as T
from hfvision.shards.manifest import Format
from hfvision.window import Window

_IMAGES = 4


def call_all_kernels() -> None:
    """Call each kernel in the ways that streams do. A test fails if one is left out."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos = _write_coco(folder / "coco")
        for format in get_args(Format):
            _stream_objects(folder / "coco", folder / format, format)
        _stream_tiny_images(folder / "tiny")
        _pack_for_gpu(photos[0].read_bytes())


def _write_coco(folder: Path) -> list[Path]:
    folder.mkdir()
    photos = [folder / f"{number}.jpg" for number in range(_IMAGES)]
    images = []
    annotations = []
    for number, photo in enumerate(photos):
        noise = np.random.default_rng(number).integers(90, 160, (120, 160, 3), np.uint8)
        photo.write_bytes(cv2.imencode(".jpg", noise)[1].tobytes())  # a plain one is too short for a seek table
        images.append({"id": number, "file_name": photo.name, "height": 120, "width": 160})
        shape = {"bbox": [20, 10, 90, 80], "area": 3600, "segmentation": [[20, 10, 110, 10, 20, 90]]}
        annotations.append({"id": number, "image_id": number, "category_id": 1, "iscrowd": 0, **shape})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "thing"}]}
    (folder / "train.json").write_text(json.dumps(coco))
    return photos


def _stream_objects(source: Path, out: Path, format: Format) -> None:
    options: dict[str, Any] = {"ann_file": "train.json", "image_dir": ".", "progress": False}
    stream = hfvision.stream(hfvision.build("coco_segmentation", source, out / "masks", format, **options))
    boxes = hfvision.stream(hfvision.build("coco_detection", source, out / "boxes", format, **options))
    augment = T.Compose([T.RandomResizedCrop(64), T.RandomRotation((10, 20)), T.ColorJitter(0.2, 0.2, 0.2, 0.1)])
    for variant in (
        stream,
        boxes.map(T.FilterObjects()),
        stream.map(T.FilterObjects()),
        stream.balance(),
        stream.tile(80, keep_empty=0),
        stream.filter(lambda info: len(info["boxes"])),
    ):
        _load(variant.shuffle(seed=0).map(augment))
    _load(stream)
    metric = hfvision.CocoMetric(boxes)
    for batch in hfvision.Loader(boxes, 2):
        metric.update(batch, [target | {"scores": np.ones(1)} for target in batch.targets])
    metric.compute()
    _load(stream.map(T.Resize(45)))  # which is smoothed
    augment(stream[0], rng=0).image  # noqa: B018


def _stream_tiny_images(out: Path) -> None:
    label = hfvision.Label(0)
    items = [hfvision.ImageWithLabel(np.full((8, 8, 3), number, np.uint8), label) for number in range(_IMAGES)]
    stream = hfvision.stream(hfvision.write(items, out, progress=False))
    _load(stream.repeat(16).shuffle(seed=0).map(T.RandomCrop(8, padding=1)), batch_size=64)


def _load(stream: "hfvision.Stream[Any]", batch_size: int = 2) -> None:
    for _ in hfvision.Loader(stream, batch_size):
        pass


def _pack_for_gpu(jpeg: bytes) -> None:
    """Call the one kernel that a stream reaches only with a GPU, which the machine that builds an image may lack."""
    from hfvision.codecs.jpeg.regions import pack

    pack(np.frombuffer(jpeg, np.uint8), np.zeros(0, np.uint8), Window(0, 0, 1, 1), 1)
