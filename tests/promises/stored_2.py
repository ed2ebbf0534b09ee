"""How the folders in format_2 were made, and what is compared of them. They are never written again.

An index holds the address of its source, so they were written elsewhere and then moved here.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import hfvision
from tests.promises.stored import checksum
from tests.support.batches import animals
from tests.support.coco import write_official
from tests.support.foreign_shards import picture, table, write_parquet, write_tars
from tests.support.images import texture

FOLDER = Path(__file__).with_name("format_2")
NAMES = ("labels", "values", "depth", "shrunk", "of_tars", "of_parquet", "joined")


def contents(folder):
    stream = hfvision.stream(folder, "train")
    found = [list(stream.metainfo.classes)]
    for batch in hfvision.Loader(stream, 1):
        (target,) = batch.to_original(batch.targets) if "boxes" in batch.targets[0] else [{}]
        arrays = target | batch.extras | {"labels": target.get("labels", batch.labels)}
        values = {name: np.asarray(own, float).round(2).ravel().tolist() for name, own in arrays.items()}
        found.append({"key": batch.keys[0], "image": checksum(batch.images.numpy()), **values})
    return found


def write(scratch):
    images, classes = [texture(6, 9, seed) for seed in range(3)], ["cat", "dog", "owl"]
    hfvision.write([hfvision.ImageWithLabels(own, [0, 2]) for own in images], FOLDER / "labels", classes=classes)
    hfvision.write([hfvision.ImageWithValues(own, [0.5, -2]) for own in images], FOLDER / "values")
    depths = [
        hfvision.ImageWithBoxes(
            own, hfvision.BoxTarget([[1, 2, 7, 5]], [1], (6, 9), extras={"depth": own[..., 0] / np.float32(8)})
        )
        for own in images
    ]
    hfvision.write(depths, FOLDER / "depth", classes=classes)
    coco = write_official(scratch / "coco", train=2, val=1)
    hfvision.build("coco_detection", coco, FOLDER / "shrunk", splits="train", max_size=20, image_codec="png")
    write_tars(FOLDER / "tars", lambda number: {"jpg": None, "png": picture(number, "PNG"), "cls": number % 2}, 3, 2)
    hfvision.index(FOLDER / "tars", FOLDER / "of_tars")
    write_parquet(
        FOLDER / "parquet", table(3, image=[{"bytes": picture(n, "PNG")} for n in range(3)], label=[0, 1, 0]), shards=1
    )
    hfvision.index(FOLDER / "parquet", FOLDER / "of_parquet")
    for part, names in (("a", ("cat", "dog")), ("b", ("owl", "cat"))):
        hfvision.write(animals(*names, prefix=part), FOLDER / "parts" / part)
    hfvision.index(f"{FOLDER}/parts/*", FOLDER / "joined")
    (FOLDER / "expected.json").write_text(json.dumps({name: contents(FOLDER / name) for name in NAMES}) + "\n")


if __name__ == "__main__":
    if FOLDER.exists():
        sys.exit(f"{FOLDER} is there, and must stay as it is.")
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary))
