"""`info`, `show` and `export`."""

import json

import numpy as np
import PIL.Image
import pytest
from typer.testing import CliRunner

import hfvision
from hfvision.cli import app
from hfvision.formats.common.file import File
from tests.support.coco import write_lone
from tests.support.formats import WRITERS


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def figures(*words):
    return json.loads(run("info", *words, "--json").stdout)["splits"]


@pytest.mark.filterwarnings("ignore:.*repeats an earlier object")
def test_info_counts_classes_and_sizes(tmp_path):
    areas = [{"area": 1023}, {"area": 1024, "iscrowd": 1}, {"area": 9216}, {"area": 5, "category_id": 2}]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "red\x1b[31m"}, {"id": 3, "name": "owl"}]
    root = write_lone(tmp_path / "data", areas, categories=categories)
    shards = hfvision.build("coco_detection", root, tmp_path / "shards", progress=False)
    for words in ([shards], ["coco_detection", "--data-dir", root, "--ann-file", "labels.json"]):
        facts = figures(*words)["train"]
        assert (facts["samples"], facts["objects"], facts["crowds"], facts["width"]["max"]) == (1, 4, 1, 100)
        assert facts["object_sizes"] == {"small": 2, "medium": 1, "large": 1}
        assert [(own["samples"], own["objects"]) for own in facts["classes"]] == [(1, 3), (1, 1), (0, 0)]
    text = run("info", shards).stdout
    assert "red\\x1b[31m" in text
    assert "do not occur: owl" in text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("voc_segmentation", {"objects": 2, "ignored_pixels": 63}),
        ("dota", {"objects": 2}),
        ("coco_keypoints", {"objects": 1}),
        ("stl10", {"samples": 3, "unlabelled": 0}),
        ("flickr8k", {"captions": 2}),
        ("moving_mnist", {"frames": 20}),
    ],
)
def test_every_task_is_counted_and_shown(tmp_path, name, expected):
    WRITERS[name](tmp_path / "data")
    source = [name, "--data-dir", tmp_path / "data"]
    assert expected.items() <= next(iter(figures(*source).values())).items()
    assert run("info", *source).exit_code == 0
    assert run("show", *source, "--augment", "--out", tmp_path / "sheet.png").exit_code == 0
    assert np.asarray(PIL.Image.open(tmp_path / "sheet.png")).std() > 10


def test_show_reads_only_its_images_and_follows_its_flags(coco_dir, shard_dir, tmp_path, monkeypatch):
    def sheet(*words):
        assert run("show", *words, "--count", 3, "--out", tmp_path / "a.png").exit_code == 0
        return (tmp_path / "a.png").read_bytes()

    read, original = [], File.read
    monkeypatch.setattr(File, "read", lambda file, *most: read.append(file.suffix) or original(file, *most))
    assert sheet("coco_segmentation", "--data-dir", coco_dir) == sheet(shard_dir)
    assert read.count(".jpg") == 3
    flags = [[], ["--seed", 1], ["--split", "val"], ["--tile", 24], ["--augment"]]
    assert len({sheet(shard_dir, *words) for words in flags}) == len(flags)


def test_export_tells_what_is_lost(shard_dir, tmp_path):
    result = run("export", shard_dir, "--format", "voc", "--out", tmp_path, "--split", "val")
    assert "'masks' is left out" in result.stderr
    assert len(list(tmp_path.rglob("*.xml"))) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["info", "yolo"], "needs --data-dir"),
        (["info", "nowhere"], "does not exist"),
        (["info", "SHARDS", "--jsn"], "takes no '--jsn'"),
        (["show", "SHARDS", "--split", "test"], "has no split"),
        (["show", "SHARDS", "--out", "a.txt"], "ends in .png"),
        (["export", "SHARDS", "--out", "SHARDS"], "not empty"),
    ],
)
def test_a_mistake_is_one_line(shard_dir, words, message):
    result = run(*(shard_dir if word == "SHARDS" else word for word in words))
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_a_shard_folder_is_known_without_listing_it(shard_dir, monkeypatch):
    monkeypatch.setattr("hfvision.writer.on_demand.walk_files", None)
    assert figures(shard_dir)["train"]["samples"] == len(hfvision.stream(shard_dir, "train"))
