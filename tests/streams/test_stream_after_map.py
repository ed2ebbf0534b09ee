"""`filter`, `hold_out` and `tile` after a `map`: the same as before it, or refused."""

import numpy as np
import pyarrow.compute as pc
import pytest

import hfvision
from hfvision import Loader
from hfvision import transforms as T
from tests.support.batches import build_classes, keys, steps

CROP = T.Compose([T.RandomResizedCrop(24), T.ColorJitter(0.4)])


@pytest.fixture
def scenes(shard_dir):
    return hfvision.stream(shard_dir, "train")


def assert_same(found, expected):
    ours, theirs = Loader(found, 8), Loader(expected, 8)
    assert len(found) and ours.state_dict() == theirs.state_dict() and steps(ours) == steps(theirs)


def unchanged(item):
    return item


@pytest.mark.parametrize("order", [lambda s: s, lambda s: s.shuffle(1), lambda s: hfvision.concat(s, s).repeat(2)])
@pytest.mark.parametrize(
    ("transform", "keep"),
    [
        (T.ColorJitter(0.4), lambda info: len(info["boxes"]) > 2),
        (T.RandomErasing(), pc.field("width") > 60),
        (T.Compose([T.Resize(20), T.RandomHorizontalFlip()]), lambda info: "sign" in info["classes"]),
        (T.Letterbox(20), pc.list_value_length(pc.field("labels")) > 2),
        (T.Mosaic(16), lambda info: info["image_id"] % 2),
        (unchanged, pc.field("image_id") > 9),
    ],
)
def test_a_filter_on_what_the_map_leaves_alone_is_as_before_it(scenes, order, transform, keep):
    stream = order(scenes)
    found = stream.map(transform).filter(keep)
    assert len(found) < len(stream)
    assert_same(found, stream.filter(keep).map(transform))


@pytest.mark.parametrize(
    ("transform", "keep", "name"),
    [
        (T.Resize(20), lambda info: info["width"] > 30, "width"),
        (T.Resize(20), pc.field("height") > 30, "height"),
        (T.RandomHorizontalFlip(), lambda info: len(info.get("boxes")), "boxes"),
        (T.RandomApply([CROP]), lambda info: "sign" in info["classes"], "classes"),
        (CROP, pc.list_value_length(pc.field("labels")) > 2, "labels"),
        (CROP, lambda info: len(dict(info)), "height"),
        (unchanged, lambda info: "added_by_the_function" in info, "added_by_the_function"),
    ],
)
def test_a_filter_on_what_the_map_may_change_is_refused(scenes, transform, keep, name):
    mapped = scenes.map(transform)
    for stream in (mapped, mapped.shuffle().map(T.Grayscale()), mapped.select(range(5))):
        with pytest.raises(ValueError, match=f"stored '{name}'.* Call filter before map"):
            stream.filter(keep)


def test_a_label_outlasts_crops_and_image_hooks_but_not_mixing(tmp_path):
    folder = build_classes(tmp_path, {"cat": 3, "dog": 2})
    pets, is_dog = hfvision.stream(folder), pc.field("label") == 1
    for stream in (pets.map(CROP), hfvision.stream(folder, transform=lambda image: image[::2])):
        assert [item.target for item in stream.filter(is_dog)] == [1, 1]
    for stream in (pets.map(T.MixUp()), hfvision.stream(folder, target_transform=lambda label: 1 - label)):
        with pytest.raises(ValueError, match="stored 'label'"):
            stream.filter(is_dog)


def test_a_transform_of_objects_is_noticed_in_the_image_hook_too(shard_dir):
    with pytest.raises(ValueError, match="stored 'labels'"):
        hfvision.stream(shard_dir, "train", transform=T.FilterObjects()).filter(lambda info: len(info["labels"]))


def test_a_change_of_classes_after_the_map_counts(scenes):
    def signs(stream):
        return stream.select_classes(["sign"])

    jitter, has_first = T.ColorJitter(0.4), lambda info: 0 in info["labels"]
    late, early = signs(scenes.shuffle().map(jitter)), signs(scenes.shuffle())
    assert_same(late.filter(has_first), early.filter(has_first).map(jitter))
    assert_same(late.tile(32, keep_empty=0), early.tile(32, keep_empty=0).map(jitter))
    assert_same(late.hold_out(0.3, stratify=True)[1], early.hold_out(0.3, stratify=True)[1].map(jitter))


@pytest.mark.parametrize("options", [{}, {"stratify": True}, {"group": "width"}])
def test_hold_out_chooses_as_before_the_map(scenes, options):
    parts = scenes.shuffle(2).map(CROP).hold_out(0.3, **options), scenes.shuffle(2).hold_out(0.3, **options)
    for found, expected in zip(*parts, strict=True):
        assert_same(found, expected.map(CROP))


@pytest.mark.parametrize("then", [lambda s: s, lambda s: s.select(range(20))])
def test_no_mosaic_takes_an_image_from_the_other_side(scenes, then):
    for part in then(scenes.map(T.Mosaic(16))).hold_out(0.4):
        partners = {key for batch in Loader(part, 8) for mixed in batch.extras["mixed_with"] for key in mixed}
        assert partners and partners <= set(keys(Loader(part, 8)))


def test_what_hold_out_cannot_do_after_a_map(scenes):
    with pytest.raises(ValueError, match="Call hold_out before map"):
        scenes.map(unchanged).hold_out(0.3, stratify=True)
    with pytest.raises(ValueError, match="weights of a mix"):
        hfvision.mix(scenes, scenes).map(CROP).hold_out(0.3)


def test_tiles_after_a_colour_transform_are_windows_of_the_recoloured_image(shard_dir, scenes):
    grey = hfvision.stream(shard_dir, "train", transform=T.Grayscale(3))
    wholes = {item.key: item.image for item in grey}
    assert all(np.array_equal(tile.image, wholes[tile.source_key][tile.window.slices]) for tile in grey.tile(32))
    jitter = T.RandomApply([T.ColorJitter(0.4)])
    assert_same(scenes.map(jitter).shuffle(3).tile(32), scenes.tile(32).shuffle(3).map(jitter))


@pytest.mark.parametrize("transform", [T.RandomHorizontalFlip(), CROP, T.RandomEqualize(), unchanged])
def test_tiles_after_any_other_transform_are_refused(scenes, transform):
    with pytest.raises(ValueError, match="Call tile before map"):
        scenes.map(transform).map(T.Grayscale()).tile(32)
