"""An array among the extras is a raster or not from the start, whatever shapes it meets later."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import hfvision
from hfvision import BoxTarget, ImageWithBoxes, ImageWithLabel, ImageWithMasks, Label, MaskTarget, collate
from hfvision import transforms as T
from tests.support.images import texture

PLANE = np.arange(1, 25, dtype=np.float32).reshape(4, 6)


def boxes(count, size=(4, 6), **extras):
    return BoxTarget([[0, 0, 2, 3]] * count, [0] * count, size, extras=extras)


@pytest.mark.parametrize("count", [3, 4, 5])
def test_depth_follows_the_image_with_any_number_of_objects(count):
    flipped = T.RandomHorizontalFlip(1)(ImageWithBoxes(texture(4, 6), boxes(count, depth=PLANE)))
    assert np.array_equal(flipped.rasters["depth"], PLANE[:, ::-1])
    assert np.array_equal(flipped.target[:2].extras["depth"], PLANE[:, ::-1])


def test_an_array_that_fits_both_the_image_and_the_objects_is_refused_with_remedies_that_work():
    with pytest.raises(ValueError, match=r"'weights'.*rasters=.*values\[:, None\]"):
        boxes(4, weights=PLANE)
    item = ImageWithBoxes(texture(4, 6), boxes(4, codes=PLANE[:, None]), rasters={"weights": PLANE})
    flipped = T.RandomHorizontalFlip(1)(item)
    assert np.array_equal(flipped.rasters["weights"], PLANE[:, ::-1])
    assert np.array_equal(flipped.target[1].extras["codes"], PLANE[1:2, None])


def test_a_field_of_the_objects_stays_one_when_it_comes_to_have_the_size_of_the_image():
    selected = boxes(5, codes=np.vstack([PLANE, PLANE[:1]]))[:4]
    doubled = selected.replace(extras={"codes": selected.extras["codes"] * 2})
    assert np.array_equal(doubled.to_rotated()[1].extras["codes"], PLANE[1:2] * 2)


@pytest.mark.parametrize(
    "item",
    [
        ImageWithLabel(texture(8, 12), Label(0, {"table": PLANE})),
        ImageWithMasks(texture(8, 12), MaskTarget(np.zeros((8, 12), int), extras={"table": PLANE})),
    ],
    ids=["label", "mask"],
)
def test_a_table_stays_one_when_the_image_comes_to_have_its_size(item):
    resized = T.Resize((4, 6))(item)
    flipped = T.RandomHorizontalFlip(1)(resized.replace(target=resized.target))
    assert np.array_equal(flipped.extras["table"], PLANE)
    assert not flipped.rasters


@pytest.mark.parametrize("step", [T.RandomHorizontalFlip(1), T.FromTorchvision(v2.RandomHorizontalFlip(1))], ids=repr)
def test_a_raster_moves_wherever_it_was_given(step):
    target = MaskTarget(np.zeros((4, 6), int), instances=boxes(1, of_instances=PLANE), extras={"of_target": PLANE})
    item = step(ImageWithMasks(texture(4, 6), target, rasters={"of_item": PLANE}))
    batch = collate([item])
    for name in ("of_instances", "of_target", "of_item"):
        assert np.array_equal(batch.rasters[name][0], PLANE[:, ::-1]), name
        assert np.array_equal(item.rasters[name], PLANE[:, ::-1]), name


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("depth", PLANE.astype(np.uint16)),
        ("depth", PLANE.astype(np.uint16)[..., None]),
        ("depth", np.where(PLANE % 5, PLANE, 0)[..., None]),
        ("flow", np.dstack([PLANE, -PLANE])),
        ("parts", PLANE.astype(np.uint8) * 9),
    ],
)
def test_a_raster_is_resampled_alike_in_the_item_and_in_its_target(name, values):
    resize = T.Resize((7, 15))
    of_item = resize(ImageWithBoxes(texture(4, 6), boxes(1), rasters={name: values})).rasters[name]
    assert np.array_equal(resize(boxes(1, **{name: values})).extras[name], of_item)


def test_the_class_colours_of_a_target_are_never_blended():
    colours = np.dstack([PLANE.astype(np.uint8) * 10] * 3)
    assert set(np.unique(T.Resize((7, 15))(boxes(1, panoptic=colours)).extras["panoptic"])) == set(np.unique(colours))


def test_an_array_in_the_label_of_a_frame_moves_with_the_clip():
    clip = hfvision.ClipWithTargets([texture(4, 6)] * 2, [Label(0, {"weights": PLANE})] * 2)
    assert np.array_equal(T.RandomHorizontalFlip(1)(clip).target[1].extras["weights"], PLANE[:, ::-1])


def left_and_right(**extras):
    target = BoxTarget([[0, 0, 2, 3], [4, 1, 6, 3]], [0, 0], (4, 6), extras=extras)
    return ImageWithBoxes(texture(4, 6), target, key="pair")


def right_half(item):
    return T.functional.crop(item, 0, 3, 4, 3).target.extras


@pytest.mark.parametrize(
    ("name", "values"),
    [("text", ["in", "out"]), ("text", ("in", "out")), ("text", [None, "out"]), ("scores", torch.tensor([0.25, 0.5]))],
)
def test_a_list_with_an_entry_for_each_object_follows_the_objects(name, values):
    item = left_and_right(**{name: values}, notes=["dim", "wet", "old"])
    added = left_and_right().target.replace(extras={name: values})
    assert right_half(item)[name].tolist() == added[1].extras[name].tolist() == [values[1]]
    assert right_half(item)["notes"] == ["dim", "wet", "old"]


def test_a_field_of_the_objects_may_be_replaced_by_a_list():
    target = left_and_right(age=np.array([1, 2])).target.replace(extras={"age": [30, 40]})
    assert target[1].extras["age"].tolist() == [40]


@pytest.mark.parametrize(
    "extras", [{"age": [3, 8]}, {"age": torch.tensor([3, 8])}, {"parts": [{}, {"a": 1}]}, {"captions": ["a", "b"]}]
)
def test_a_list_in_doubt_is_refused_where_it_could_go_out_of_step(extras, tmp_path):
    ((name, values),) = extras.items()
    item = left_and_right(**extras)
    assert T.RandomHorizontalFlip(1)(item).target.extras[name] is values
    for change in (
        lambda: right_half(item),
        lambda: item.target.replace(labels=[1, 1])[::-1],
        lambda: hfvision.write([item], tmp_path, progress=False),
    ):
        with pytest.raises(ValueError, match=f"'{name}'.*NumPy array.*to the item"):
            change()


def test_a_list_of_the_image_stays_whole_with_any_number_of_objects(tmp_path):
    shortened = left_and_right(notes=["dim"]).target[1]
    assert shortened.replace(extras={**shortened.extras, "more": 1})[[]].extras["notes"] == ["dim"]
    item = left_and_right(text=["in", "out"]).replace(extras={"notes": ["dim", "wet"], "focus": [3, 8]})
    stream = hfvision.stream(hfvision.write([item], tmp_path, progress=False))
    extras = right_half(stream[0])
    assert (extras["text"].tolist(), extras["notes"], extras["focus"]) == (["out"], ["dim", "wet"], [3, 8])
    assert right_half(stream.with_targets({"pair": left_and_right().target})[0])["notes"] == ["dim", "wet"]


def stored(folder, *targets):
    items = [ImageWithBoxes(texture(4, 6), target, key=str(number)) for number, target in enumerate(targets)]
    return hfvision.stream(hfvision.write(items, folder, progress=False))


def test_a_list_of_texts_that_fits_the_objects_only_by_chance_is_not_stored(tmp_path):
    with pytest.raises(hfvision.DataError, match="'authors' has a text for each object in some items"):
        stored(tmp_path, boxes(1, authors=["x", "y"]), boxes(2, authors=["x", "y"]))


def test_a_field_of_the_objects_does_not_hide_the_list_of_an_image_without_objects(tmp_path):
    stream = stored(tmp_path, boxes(0, authors=[]), boxes(0, authors=["x", "y"]))
    assert list(stream[1].extras["authors"]) == ["x", "y"]


def test_lists_of_unequal_length_for_the_objects_are_read_back(tmp_path):
    target = boxes(2, words=np.array([["a"], ["b", "c"]], object))
    (item,) = stored(tmp_path, target.replace(labels=[0, 1]))
    assert item.target[1].extras["words"].tolist() == [["b", "c"]]


def test_the_size_of_an_image_is_not_taken_for_a_field_of_two_objects():
    assert boxes(2, orig_size=(40, 60))[:1].extras["orig_size"] == (40, 60)
