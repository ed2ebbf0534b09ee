"""Which files are read, among archives and other datasets."""

import shutil
from pathlib import Path

import pytest

from hfvision import DataError, DataWarning
from tests.support import formats
from tests.support.formats import voc_xml
from tests.support.images import photo, save
from tests.support.truth import assert_streams, labelled, load, streams


def test_archives_beside_unpacked_files(tmp_path):
    truth = formats.coco(tmp_path / "data", "instances")
    for folder in ("train2017", "val2017", "annotations"):
        shutil.make_archive(tmp_path / "data" / folder, "zip", tmp_path / "data", folder)
    shutil.rmtree(tmp_path / "data/val2017")
    truth.splits["train"][0]["image"] = photo(tmp_path / "data/train2017/20170.jpg", 99)
    assert_streams(streams("coco_detection", tmp_path / "data"), truth)


def test_an_image_deleted_after_unpacking_stays_deleted(tmp_path):
    for path in ("a/1.jpg", "a/2.jpg", "b/3.jpg"):
        photo(tmp_path / "data/set" / path, 0)
    shutil.move(shutil.make_archive(tmp_path / "set", "gztar", tmp_path / "data"), tmp_path / "data")
    (tmp_path / "data/set/a/1.jpg").unlink()
    with pytest.warns(DataWarning, match=r"set.tar.gz has been unpacked.*set/a/1.jpg and 0 more are not"):
        assert labelled("image_folder", tmp_path / "data") == {"train": [("2.jpg", "a"), ("3.jpg", "b")]}
    assert len(labelled("image_folder", tmp_path / "data/set.tar.gz")["train"]) == 3


def test_an_archive_names_the_split_of_what_is_in_it(tmp_path):
    for split in ("train", "test"):
        photo(tmp_path / split / "images/é.jpg", 0)
        save(tmp_path / split / "images/é.xml", voc_xml((split, (1, 1, 5, 5))))
        shutil.make_archive(tmp_path / "data" / split, "zip", tmp_path / split)
    assert labelled("voc_detection", tmp_path / "data") == {"train": [("é.jpg", "train")], "test": [("é.jpg", "test")]}


def test_an_archive_that_shares_only_its_class_list_is_still_read(tmp_path):
    truth = formats.yolo(tmp_path / "data")
    (tmp_path / "part").mkdir()
    shutil.move(tmp_path / "data/valid", tmp_path / "part")
    shutil.copy(tmp_path / "data/data.yaml", tmp_path / "part")
    shutil.make_archive(tmp_path / "data/valid", "zip", tmp_path / "part")
    assert_streams(streams("yolo", tmp_path / "data", ann_file="data.yaml"), truth)


@pytest.mark.parametrize("kind", ["gztar", "bztar", "xztar"])
def test_a_damaged_compressed_tar_is_named(tmp_path, kind):
    photo(tmp_path / "set/a/1.jpg", 0)
    path = Path(shutil.make_archive(tmp_path / "data/set", kind, tmp_path / "set"))
    data = path.read_bytes()
    path.write_bytes(data[:40] + bytes(40) + data[80:])
    with pytest.raises(DataError, match=f"{path.name} is cut off or damaged"):
        load("image_folder", tmp_path / "data")


def test_one_root_holds_many_datasets(tmp_path):
    names = ["voc_detection", "voc_segmentation", "oxford_pet", "stl10", "mnist", "cifar10", "fer2013", "ade20k"]
    truths = {name: formats.WRITERS[name](tmp_path) for name in names} | {
        "eurosat": formats.eurosat(tmp_path / "eurosat")
    }
    save(tmp_path / "unrelated.tar.gz", "cut off")
    for name, truth in truths.items():
        assert_streams(streams(name, tmp_path), truth)


def test_kaggles_two_copies_of_mnist(tmp_path):
    truth = formats.WRITERS["mnist"](tmp_path, zipped=())
    shutil.copy(tmp_path / "MNIST/raw/t10k-images-idx3-ubyte", tmp_path / "t10k-images.idx3-ubyte")
    assert_streams(streams("mnist", tmp_path), truth)
