"""The formats of which there is no real sample, beside torchvision's readers on the same generated files."""

import numpy as np
import pytest
import torchvision.datasets as reference

from tests.support import formats
from tests.support.images import noise, photo, save
from tests.support.truth import streams


@pytest.fixture(autouse=True)
def any_checksum(monkeypatch):
    for module in (reference.cifar, reference.stl10, reference.fer2013):
        monkeypatch.setattr(module, "check_integrity", lambda path, md5=None: reference.utils.check_integrity(path))


def assert_same(stream, expected, no_label=None):
    assert len(stream) == len(expected) > 0
    for item, (image, label) in zip(stream, expected, strict=False):
        assert np.array_equal(item.image, image.convert("RGB"))
        assert (no_label if item.target is None else item.target) == label


@pytest.mark.parametrize("protocol", [2, 4, 5, None])
@pytest.mark.parametrize(("count", "reader"), [(10, reference.CIFAR10), (100, reference.CIFAR100)])
def test_cifar(tmp_path, count, reader, protocol):
    formats.cifar(tmp_path / "ours", count, protocol)
    formats.cifar(tmp_path / "theirs", count, protocol or 4)
    for split, stream in streams(f"cifar{count}", tmp_path / "ours").items():
        expected = reader(tmp_path / "theirs", train=split == "train")
        assert_same(stream, expected)
        assert list(stream.metainfo.classes) == expected.classes


@pytest.mark.parametrize(("split", "folds"), [("train", None), ("train", 1), ("test", None), ("unlabeled", None)])
def test_stl10(tmp_path, split, folds):
    formats.stl10(tmp_path)
    assert_same(streams("stl10", tmp_path, folds=folds)[split], reference.STL10(tmp_path, split, folds), no_label=-1)


@pytest.mark.parametrize(("split", "ratio"), [("train", 10), ("test", 10), ("test", 19), (None, None)])
def test_moving_mnist(tmp_path, split, ratio):
    formats.moving_mnist(tmp_path)
    stream = streams("moving_mnist", tmp_path, split_ratio=ratio)[split or "train"]
    expected = reference.MovingMNIST(tmp_path, split, ratio or 10)
    assert np.array_equal([clip.frames[..., 0] for clip in stream], expected.data[:, :, 0])


def test_the_kin_of_mnist_in_one_folder(tmp_path):
    kin = {"mnist": reference.MNIST, "fashion_mnist": reference.FashionMNIST, "kmnist": reference.KMNIST}
    for name in kin:
        formats.WRITERS[name](tmp_path, zipped=())
    for name, reader in kin.items():
        for split, stream in streams(name, tmp_path).items():
            assert_same(stream, reader(tmp_path, train=split == "train"))
            assert list(stream.metainfo.classes) == [text.partition(" - ")[0] for text in reader.classes]


@pytest.mark.parametrize("layout", ["fer2013", "icml", "kaggle"])
def test_fer2013(tmp_path, layout):
    cells = list(map(formats.fer_cell, noise(0, 3, 48, 48)))
    rows = list(zip((6, 0, 2), cells, ("Training", "PrivateTest", "PublicTest"), strict=True))
    tables = {
        "fer2013": {"fer2013": ["emotion,pixels,Usage", *(f"{e},{p},{u}" for e, p, u in rows)]},
        "icml": {"icml_face_data": ["emotion, Usage, pixels", *(f"{e},{u},{p}" for e, p, u in rows)]},
        "kaggle": {"train": ["emotion,pixels", f'6,"{cells[0]}"'], "test": ["pixels", *(f'"{c}"' for c in cells[1:])]},
    }
    for name, lines in tables[layout].items():
        save(tmp_path / f"fer2013/{name}.csv", "\n".join(lines) + "\n")
    found = streams("fer2013", tmp_path)
    for split in ("train", "test"):
        assert_same(found[split], reference.FER2013(tmp_path, split))
    usages = [found["test"].info(i).get("usage") for i in range(2)]
    assert usages == ([None, None] if layout == "kaggle" else ["PrivateTest", "PublicTest"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("results_20130124.token", "7.jpg#0\tTwo, wet dogs\n7.jpg#1\tA dog runs\n"),
        ("results.csv", "image_name| comment_number| comment\n7.jpg| 0| Two, wet dogs\n7.jpg| 1   A dog runs\n"),
        ("captions.txt", 'image,caption\n7.jpg,"Two, wet dogs"\n7.jpg,A dog runs\n'),
    ],
)
def test_flickr30k(tmp_path, name, text):
    photo(tmp_path / "data/flickr30k-images/7.jpg", 0)
    save(tmp_path / "data" / name, text)
    tokens = save(tmp_path / "tokens", "7.jpg#0\tTwo, wet dogs\n7.jpg#1\tA dog runs\n")
    assert_same(
        streams("flickr30k", tmp_path / "data")["train"],
        reference.Flickr30k(tmp_path / "data/flickr30k-images", tokens),
    )


@pytest.mark.parametrize("split", ["train", "train_extra"])
def test_coarse_cityscapes(tmp_path, split):
    formats.cityscapes(tmp_path, "gtCoarse", (("train", "train"), ("train_extra", "train_extra")))
    photo(tmp_path / "leftImg8bit/test/ulm/ulm_9_9_leftImg8bit.png", 5)
    (item,) = streams("cityscapes", tmp_path, mode="coarse")[split]
    expected = reference.Cityscapes(tmp_path, split, "coarse", "semantic")
    image, label_ids = expected[0]
    assert np.array_equal(item.image, image)
    assert np.array_equal(item.target.semantic, np.array([c.train_id for c in expected.classes])[np.array(label_ids)])
    assert item.target.instances is None
