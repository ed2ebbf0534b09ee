"""How the folders in format_1 were made, and what is compared of them. They are never written again."""

import json
import sys
import tempfile
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import hfvision
from hfvision import transforms as T
from tests.support.coco import write_official
from tests.support.formats import WRITERS
from tests.support.images import photo

FOLDER = Path(__file__).with_name("format_1")
AUGMENT = T.Compose([T.RandomCrop((8, 12)), T.RandomHorizontalFlip()])
RUNS = {
    "plain": lambda s: s,
    "shuffled": lambda s: s.repeat(5).shuffle(seed=3, lanes=3).map(AUGMENT),
    "tiled": lambda s: s.tile(24, keep_empty=0.5).filter(lambda i: i["window"].left != 20).shuffle(1).map(AUGMENT),
    "mixed": lambda s: hfvision.mix([s.balance(1), hfvision.concat(s, s)], [1, 2], length=30).shuffle().map(AUGMENT),
}


def checksum(values):
    return zlib.crc32(np.ascontiguousarray(values).tobytes())


def facts(item):
    """All that an item holds, as JSON."""
    if not hasattr(item, "key"):
        return {name: (value.to_dense() if value.is_sparse else value).tolist() for name, value in item.items()}
    target, found = item.target, {"key": item.key, "image_id": item.image_id, "image": checksum(item.image)}
    objects = getattr(target, "instances", target)
    found |= {name: np.asarray(values).tolist() for name, values in objects.object_fields().items()}
    found["masks"] = checksum(objects.masks)
    if hasattr(target, "semantic"):
        found |= {"semantic": checksum(target.semantic), "instance": checksum(target.extras["instance"])}
    return found


def contents(folder):
    splits = json.loads((folder / "hfvision.json").read_text())["splits"]
    streams = {split: hfvision.stream(folder, split) for split in splits}
    return {split: [list(own.metainfo.classes), *map(facts, own)] for split, own in streams.items()}


def loader(run):
    return hfvision.Loader(RUNS[run](hfvision.stream(FOLDER / "arrow", "train")), 3)


def batches(own):
    return [[batch.keys, checksum(batch.images)] for batch in own]


def write(scratch):
    coco = write_official(scratch / "coco", train=4, val=1)
    for entry in json.loads((coco / "annotations/instances_train2017.json").read_text())["images"]:
        photo(coco / "train2017" / entry["file_name"], entry["id"], (entry["height"], entry["width"]))  # lossless
    for container in ("arrow", "tar", "parquet"):
        hfvision.build("coco_segmentation", coco, FOLDER / container, container, splits="train", shard_size=30_000)
    WRITERS["voc_segmentation"](scratch / "voc")
    hfvision.build("voc_segmentation", scratch / "voc", FOLDER / "tiled", image_codec="tiled")
    bags = hfvision.stream(FOLDER / "arrow").bags(32, dist_thr=1)
    hfvision.embed_bags(bags, torch.nn.AdaptiveMaxPool2d(1), FOLDER / "bags")
    expected = {"contents": {path.name: contents(path) for path in sorted(FOLDER.iterdir())}, "runs": {}}
    for run in RUNS:
        (own := loader(run)).set_epoch(2)
        list(islice(own, 1))
        own.load_state_dict(state := own.state_dict())
        expected["runs"][run] = {"state": state, "rest": batches(own)}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    if FOLDER.exists():
        sys.exit(f"{FOLDER} is there, and must stay as it is.")
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary))
