"""What users of other libraries type gets a remedy, and the remedy works."""

import pytest
import torch
from torchvision.transforms import v2

import hfvision
from hfvision import Loader
from hfvision import transforms as T


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "validation")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("Normalize", r"Loader\(normalize="),
        ("ToTensor", "Leave it out"),
        ("HorizontalFlip", "Did you mean 'RandomHorizontalFlip'"),
        ("TrivialAugmentWide", "FromTorchvision"),
    ],
)
def test_a_transform_of_another_library(name, remedy):
    with pytest.raises(AttributeError, match=f"no '{name}'.*{remedy}"):
        getattr(T, name)


def test_the_remedies_for_floats_and_for_torchvisions_transforms(stream):
    stream = stream.map(T.FromTorchvision(v2.RandomInvert(1)))
    plain, floats = (next(iter(Loader(stream, 2, normalize=normalize))) for normalize in (None, (0, 1)))
    torch.testing.assert_close(floats.images, plain.images / 255)


@pytest.mark.parametrize(
    ("keyword", "remedy"),
    [("shuffle", "stream.shuffle"), ("sampler", "each rank"), ("collate_fn", "DataLoader"), ("pin_memory", "device=")],
)
def test_a_keyword_of_torchs_dataloader(stream, keyword, remedy):
    with pytest.raises(TypeError, match=f"Loader takes no {keyword}.*{remedy}"):
        Loader(stream, 2, **{keyword: True})


def test_a_shuffle_buffer(stream):
    with pytest.raises(TypeError, match="needs none"):
        stream.shuffle(buffer_size=1000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandomHorizontalFlip("0.5"), "p is a number from 0 to 1"),
        (lambda: T.PadToSize(multiple=0), "multiple must be a whole number of 1 or more"),
        (lambda: T.Pad(1, padding_mode="reflected"), "Did you mean 'reflect'"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
