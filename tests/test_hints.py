"""What users of other libraries type gets a remedy, and the remedy works."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

import hfvision
from hfvision import Loader
from hfvision import transforms as T
from tests.support.images import encode, texture


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "validation")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("Normalize", r"Loader\(normalize="),
        ("ToTensor", "Leave it out"),
        ("HorizontalFlip", "Did you mean 'RandomHorizontalFlip'"),
        ("AugMix", "FromTorchvision"),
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


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda s: T.RandomHorizontalFlip()(s[0].image, s[0].image[..., 0]), "as one item"),
        (lambda s: T.RandomHorizontalFlip()(s[0].image, {"boxes": []}), "as one item"),
        (lambda s: T.PadToSize(200, 240), "positional"),
        (lambda s: T.Letterbox(64, 96), "positional"),
        (lambda s: s[0].target["boxes"], r"Write target\.boxes"),
        (lambda s: s[:3], "hold_out"),
        (lambda s: T.Resize((8, 12))(s[0]).to_original(np.zeros((3, 8, 12))), '"semantic"'),
        (lambda s: Loader(torch.utils.data.Subset(s, [0]), 1), "hold_out"),
        (lambda s: hfvision.build(s), "name of a dataset"),
        (lambda s: hfvision.build("yolo", "birds", splits={"train": 0.9}), "hold_out"),
        (lambda s: hfvision.draw_bounding_boxes(s[0], metainfo=["cat"]), r"Metainfo\(classes="),
    ],
)
def test_a_habit_from_elsewhere(stream, mistake, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        mistake(stream)


def test_a_width_in_the_place_of_a_crops_padding():
    with pytest.warns(UserWarning, match=r"RandomCrop\(\(64, 96\)\)"):
        T.RandomCrop(64, 96)


def test_a_geometric_step_of_torchvision_in_the_hook_for_images(shard_dir):
    with pytest.raises(ValueError, match=r"FromTorchvision\(\.\.\.\) as item_transform"):
        hfvision.stream(shard_dir, "validation", transform=v2.RandomHorizontalFlip())


def test_drawing_labels_that_count_from_one(stream):
    last, boxes = len(stream.metainfo.classes), [[2, 20, 30, 30]]
    expected = hfvision.draw_bounding_boxes(stream[0], boxes, [last - 1])
    assert np.array_equal(hfvision.draw_bounding_boxes(stream[0], boxes, [last], first_label=1), expected)
    with pytest.warns(hfvision.DataWarning, match="first_label=1"):
        assert not np.array_equal(hfvision.draw_bounding_boxes(stream[0], boxes, [last]), expected)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_phones_photo_is_upright_however_it_is_given(mode):
    data = encode(texture(24, 40), "PNG", mode, orientation=6)
    upright, opened = hfvision.ImageWithLabel(data, None).image, PIL.Image.open(io.BytesIO(data))
    assert upright.shape == (40, 24, 3)
    assert np.array_equal(hfvision.ImageWithLabel(opened, None).image, upright)
    assert np.array_equal(hfvision.draw_bounding_boxes(opened, []), upright)
    assert np.array_equal(T.RandomHorizontalFlip(1)(opened).convert("RGB"), upright[:, ::-1])
