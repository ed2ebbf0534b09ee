"""A build into a folder that holds one."""

from functools import partial

import datasets
import fsspec
import pytest

import hfvision
from tests.support.builds import contents
from tests.support.coco import write_lone
from tests.support.images import photo
from tests.support.told import assert_told, telling

build = partial(hfvision.build, "coco_detection", shard_size=20_000, progress=False)


def test_splits_that_are_built_in_turn_give_the_bytes_of_one_build(coco_dir, tmp_path, container):
    for split in ("validation", "train", "validation"):
        parts = build(coco_dir, tmp_path / "parts", container, splits=[split])
    assert contents(parts) == contents(build(coco_dir, tmp_path / "whole", container))
    assert datasets.load_dataset(str(parts)).num_rows == {"train": 23, "validation": 6}


def test_a_remote_folder_keeps_its_other_splits(coco_dir, tmp_path):
    url, filesystem = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    for split in ("train", "validation"):
        build(coco_dir, url, splits=[split])
    found = {path.split("/", 2)[2]: filesystem.cat_file(path) for path in filesystem.find(url)}
    filesystem.rm(url, recursive=True)
    assert found == contents(build(coco_dir, tmp_path / "whole"))


@pytest.mark.parametrize(
    ("options", "reason"), [({"format": "tar"}, "another format"), ({"ignore_iscrowd": True}, "other options")]
)
def test_a_build_that_cannot_keep_a_split_says_so(coco_dir, tmp_path, options, reason):
    build(coco_dir, tmp_path)
    with telling() as told:
        build(coco_dir, tmp_path, splits=["validation"], **options)
    assert_told(told, "replaced train (23 rows)", reason)
    assert not list(tmp_path.rglob("train-*"))


def test_a_split_that_the_source_no_longer_has_is_told(coco_dir, tmp_path):
    build(coco_dir, tmp_path / "out")
    with telling() as told:
        build(write_lone(tmp_path / "data"), tmp_path / "out")
    assert_told(told, "replaced validation (6 rows)")


def test_a_kept_split_whose_images_have_moved_is_told(root, tmp_path):
    for number, path in enumerate(("train/cat/a", "train/cat/b", "val/cat/c", "val/cat/d")):
        photo(root / f"{path}.jpg", number)
    run = partial(hfvision.build, "image_folder", root, tmp_path / "out", progress=False)
    run(), run(splits="train")
    (root / "train/cat/a.jpg").rename(root / "val/cat/a.jpg"), (root / "val/cat/c.jpg").rename(root / "train/cat/c.jpg")
    with pytest.warns(hfvision.DataWarning, match="validation split.*stays as it was built.*Build it again"):
        run(splits="train")
