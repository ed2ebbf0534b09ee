"""How the states that version 0.2.0 saved in mid-epoch were made, with the batches that followed each.

They cover every recorded stream, the folders of format 2 and the recipes. The file is never written again.
"""

import json
import sys
import zlib
from itertools import islice
from pathlib import Path

import datasets
import numpy as np

import hfvision
from hfvision import recipes
from tests.promises import draws, stored_2
from tests.promises.draws import classes, name_partners, objects, stamp, with_box_masks

FILE = Path(__file__).with_name("order_1") / "states_0_2_0.json"


def with_semantic(item):
    stripes = np.indices(item.size)[1].astype(np.uint8) // 9 % 3
    return hfvision.ImageWithMasks(item.lazy_image, hfvision.MaskTarget(stripes), key=item.key)


def with_geometry(item):
    """Add the size and the boxes to the key. They are cut to whole pixels away from the halves that resizing gives."""
    boxes = getattr(item.target, "boxes", None)
    corners = [] if boxes is None else np.floor(boxes + 0.4321).astype(int).tolist()
    return item.replace(key=f"{item.key} {item.size} {corners}")


def augmented(stream, recipe):
    return stream.shuffle(5).map(recipe).map(name_partners).map(with_geometry).map(stamp)


def of_format_2(name):
    return hfvision.stream(stored_2.FOLDER / name, "train").repeat(4).shuffle(2).map(stamp)


def of_dataset():
    rows = datasets.load_dataset(str(draws.FOLDER / "objects"), split="train")
    return hfvision.stream(rows).shuffle(1).map(stamp)


STREAMS = {
    **draws.STREAMS,
    **{f"format 2, {name}": lambda name=name: of_format_2(name) for name in stored_2.NAMES},
    "a Dataset": of_dataset,
    "by aspect": lambda: objects().shuffle(3).map(stamp),
    "recipe yolo": lambda: augmented(with_box_masks(), recipes.yolo(64, mixup=0.3, copy_paste=0.3, degrees=5)),
    "recipe rt_detr": lambda: augmented(objects(), recipes.rt_detr(64)),
    "recipe mask_rcnn": lambda: augmented(with_box_masks(), recipes.mask_rcnn((40, 48, 56), 90)),
    "recipe large_scale_jitter": lambda: augmented(with_box_masks(), recipes.large_scale_jitter(64, copy_paste=0.5)),
    "recipe mmseg": lambda: augmented(objects().map(with_semantic), recipes.mmseg(32, (128, 48))),
    "recipe timm": lambda: augmented(classes(), recipes.timm(16, re_prob=0.5, mixup=0.8, cutmix=1)),
    "recipe dino": lambda: (
        classes()
        .shuffle(5)
        .views(
            {
                name: [hfvision.transforms.Compose([view, stamp]) for view in views]
                for name, views in recipes.dino(16, 8, local_crops=2).items()
            }
        )
    ),
}


def loader(name):
    return hfvision.Loader(STREAMS[name](), 2, group_by="aspect" if name == "by aspect" else None)


def rest(batches):
    steps = [draws.names(batch) for batch in batches]
    return {"first": steps[0], "steps": len(steps), "all": zlib.crc32(json.dumps(steps).encode())}


def record(name):
    first, resumed = loader(name), loader(name)
    first.set_epoch(3)
    list(islice(first, 1))
    resumed.load_state_dict(state := first.state_dict())
    return {"state": state, "rest": rest(resumed)}


if __name__ == "__main__":
    if FILE.exists():
        sys.exit(f"{FILE} is there, and must stay as it is.")
    FILE.write_text(json.dumps({name: record(name) for name in STREAMS}, indent=1) + "\n")
