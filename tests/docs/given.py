"""What the examples take as given."""

import glob
from pathlib import Path

import datasets
import numpy as np
import torch
import webdataset

import hfvision
from hfvision import transforms as T
from tests.support.formats import voc_xml
from tests.support.images import photo, save, texture

GIVEN = {}


def given(page):
    """For a function that writes the files which `page` takes as given, and returns such names.

    `page` is a path from docs/, or the public name whose docstring has the example.

    It runs in the page's own folder, which already has `coco`. Its parameters are fixtures.
    """
    return lambda function: GIVEN.setdefault(page, function)


def shards(name, data_dir, out, split="train", **options):
    return hfvision.stream(hfvision.build(name, data_dir, f"shards/{out}", progress=False, **options), split)


def write_bccd():
    for seed, split in enumerate(("train", "val")):
        photo(Path(f"BCCD/{split}/{split}.jpg"), seed)
        save(
            Path(f"BCCD/{split}/{split}.xml"), voc_xml(("RBC", (2, 2, 9, 8)), extra=f"<filename>{split}.jpg</filename>")
        )


def detector(images, targets=None):
    """Answers as torchvision's do."""
    if targets is not None:
        return {"loss": sum(target["boxes"].sum() for target in targets)}
    found = {"boxes": torch.tensor([[2.0, 2, 20, 20]]), "scores": torch.tensor([0.9]), "labels": torch.tensor([1])}
    return [found for _ in images]


detector.eval = lambda: detector


def common_names():
    return {
        "DataLoader": torch.utils.data.DataLoader,
        "T": T,
        "augment": T.RandomHorizontalFlip(),
        "datasets": datasets,
        "glob": glob,
        "hfvision": hfvision,
        "image": texture(512, 700),
        "load_dataset": datasets.load_dataset,
        "model": detector,
        "np": np,
        "torch": torch,
        "webdataset": webdataset,
    }
