"""Each example script learns, at a tiny size."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import hfvision
from tests.support.images import encode, save

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[2] / "scripts"
COLOURS = {"blue": (60, 60, 180), "green": (60, 180, 60), "red": (180, 60, 60)}


def run(name, *arguments):
    main = runpy.run_path(str(SCRIPTS / "examples" / f"{name}.py"))["main"]
    return main([*map(str, arguments), "--num-workers", "0"])


def noisy(labels, rng):
    """A PNG in the colours of the labels."""
    pixels = np.array(list(COLOURS.values()))[labels] + rng.integers(-50, 50, (*labels.shape, 3))
    return encode(pixels.astype(np.uint8), "PNG")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    runpy.run_path(str(SCRIPTS / "programs" / "shapes.py"))["write_dataset"](root / "data", {"train": 8})
    return hfvision.build("coco_segmentation", root / "data", root / "out", progress=False)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split in ("train", "test"):
        for label, name in enumerate(COLOURS):
            for number in range(16):
                save(root / "data" / split / name / f"{number}.png", noisy(np.full((32, 32), label), rng))
    return hfvision.build("image_folder", root / "data", root / "out", "tar", shuffle=True, progress=False)


def test_detr_under_trainer(shapes, tmp_path):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=6, num_labels=5, **halves)
    for part in (transformers.DetrForObjectDetection(config), transformers.DetrImageProcessor()):
        part.save_pretrained(tmp_path / "tiny")
    options = ["--model", tmp_path / "tiny", "--out", tmp_path / "run", "--size", 64, "--lr", 5e-3, "--epochs", 40]
    losses = run("detr_trainer", shapes, *options)
    assert np.mean(losses[-5:]) < 0.8 * losses[0]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run").id2label[2] == "disc"


def test_mask_rcnn(shapes):
    first, *_, last = run("mask_rcnn", shapes, "--size", 64, "--epochs", 22)
    for name in ("loss_objectness", "loss_classifier", "loss_mask"):
        assert last[name] < 0.7 * first[name], name


def test_segmentation_under_lightning(tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "data"
    for split in ("train", "val"):
        for number in range(16):
            mask = rng.integers(3, size=(3, 3), dtype=np.uint8).repeat(16, axis=0).repeat(16, axis=1)
            save(data / "images" / split / f"{number}.png", noisy(mask, rng))
            save(data / "masks" / split / f"{number}.png", encode(mask, "PNG"))
    shards = hfvision.build("segmentation_folder", data, tmp_path / "out", classes=list(COLOURS), progress=False)
    assert run("segmentation_lightning", shards, "--out", tmp_path / "run", "--size", 48, "--batch-size", 4) > 0.8


def test_webdataset_classifier(colours):
    assert run("webdataset_classifier", colours, "--epochs", 5, "--batch-size", 16) > 0.8


def test_attention_on_bags(colours):
    assert run("attention_bags", colours, "--positive", "red", "--bags", 48, "--epochs", 8) > 0.8
