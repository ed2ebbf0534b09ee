"""`Stream.with_targets`: which pixels a target is in, which image gets it, and what is refused."""

import numpy as np
import pytest
import torch

import hfvision
from hfvision import BoxTarget, ImageWithBoxes, ImageWithMasks, ImageWithRotatedBoxes, MaskTarget, RotatedBoxTarget
from hfvision import transforms as T
from tests.support.images import texture

SOURCE = (120, 200)
STORED = (48, 80)
AUGMENT = T.Compose([T.RandomHorizontalFlip(1), T.Letterbox(160)])


def streamed(folder, *items, **options):
    return hfvision.stream(hfvision.write(items, folder, classes=["cat", "owl"], progress=False, **options))


def boxed(key="a", seed=0, **fields):
    return ImageWithBoxes(texture(*SOURCE, seed), BoxTarget([[20, 10, 70, 40]], [1], SOURCE, **fields), key=key)


def block():
    plane = np.zeros(SOURCE, np.uint8)
    plane[10:40, 20:70] = 1
    plane[10:20, 20:45] = 0
    return plane


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    return streamed(tmp_path_factory.mktemp("shrunk"), boxed(), max_size=80)


@pytest.mark.parametrize("form", ["dict", "batch", "target", "stored target", "stored dict"])
def test_objects_come_back_to_where_they_were(tmp_path, form):
    stream = streamed(
        tmp_path, boxed(masks=block()[None], keypoints=[[[32, 17, 2], [0, 0, 0]]], flip_pairs=[(0, 0)]), max_size=80
    )
    item = stream[0] if "stored" in form else stream.map(AUGMENT)[0]
    fields = {name: getattr(item.target, name) for name in ("boxes", "labels", "masks", "keypoints")}
    given = item.target if "target" in form else fields
    if form == "batch":
        (given,) = hfvision.collate([item]).to_original([{name: torch.tensor(own) for name, own in fields.items()}])
    elif "stored" not in form:
        given = item.to_original(given)
    target = stream.with_targets({"a": given})[0].target
    np.testing.assert_allclose(target.boxes, [[8, 4, 28, 16]], atol=1e-3)
    np.testing.assert_allclose(target.keypoints, [[[12.5, 6.5, 2], [0, 0, 0]]], atol=1e-3)
    assert np.array_equal(target.masks[0], block()[1::5, 1::5].repeat(2, 0).repeat(2, 1))


def test_a_dict_of_boxes_is_in_the_pixels_of_the_source(shrunk):
    given = {"boxes": [[20, 10, 70, 40]], "labels": [1], "iscrowd": [1]}
    target = shrunk.with_targets({"a": given})[0].target
    assert (target.boxes.tolist(), target.iscrowd.tolist(), target.scores) == ([[8, 4, 28, 16]], [1], None)


@pytest.mark.parametrize("as_dict", [False, True])
def test_rotated_boxes_come_back_without_those_in_the_padding(tmp_path, as_dict):
    item = ImageWithRotatedBoxes(texture(*SOURCE, 0), RotatedBoxTarget([[50, 40, 120, 60, 25]], [1], SOURCE), key="a")
    stream = streamed(tmp_path, item, max_size=80)
    seen = stream.map(AUGMENT)[0]
    found = {"boxes": np.vstack((seen.target.boxes, [[30, 5, 60, 15, 10]])), "labels": [1, 0]}
    given = seen.to_original(found if as_dict else RotatedBoxTarget(**found, canvas_size=seen.size))
    np.testing.assert_allclose(stream.with_targets({"a": given})[0].target.boxes, [[20, 16, 48, 24, 25]], atol=1e-2)


@pytest.mark.parametrize("form", ["target", "dict", "array", "logits", "stored"])
def test_a_semantic_mask_comes_back(tmp_path, form):
    stream = streamed(tmp_path, ImageWithMasks(texture(*SOURCE, 0), MaskTarget(block()), key="a"), max_size=80)
    item = stream.map(AUGMENT)[0]
    mask = item.target.semantic
    given = {
        "target": item.to_original(item.target),
        "dict": item.to_original({"semantic": mask}),
        "array": item.to_original({"semantic": mask})["semantic"],
        "logits": item.to_original({"semantic": torch.tensor(np.stack((mask == 0, mask == 1)) - 0.5)}),
        "stored": stream[0].target.semantic,
    }[form]
    assert np.array_equal(stream.with_targets({"a": given})[0].target.semantic, stream[0].target.semantic)


def test_what_was_cropped_from_logits_has_no_class(tmp_path):
    stream = streamed(tmp_path, ImageWithMasks(texture(*SOURCE, 0), MaskTarget(block()), key="a"))
    given = stream.map(T.CenterCrop((20, 30)))[0].to_original({"semantic": np.ones((2, 20, 30)) * [[[1]], [[2]]]})
    values, counts = np.unique(stream.with_targets({"a": given})[0].target.semantic, return_counts=True)
    assert (values.tolist(), counts[0]) == ([1, 255], 600)


@pytest.mark.parametrize("scale", [1, 2.5])
def test_tiled_predictions_on_the_stored_image_or_on_its_source(shrunk, scale):
    def model(tiles):
        return [{"boxes": np.array([[8, 4, 28, 16]]) * scale, "labels": [1], "scores": [0.5]}]

    found = hfvision.predict_tiled(model, shrunk[0] if scale == 1 else texture(*SOURCE, 0), 256)
    assert shrunk.with_targets({"a": found})[0].target.boxes.tolist() == [[8, 4, 28, 16]]


def test_many_boxes_that_just_fill_the_stored_size_are_refused(shrunk):
    boxes = np.array([[n * 8, n * 4, n * 8 + 7, n * 4 + 9] for n in range(10)])
    with pytest.raises(ValueError, match="stored pixels"):
        shrunk.with_targets({"a": {"boxes": boxes, "labels": [0] * 10}})
    for given in ({"boxes": boxes * 2.5, "labels": [0] * 10}, BoxTarget(boxes, [0] * 10, STORED)):
        np.testing.assert_allclose(shrunk.with_targets({"a": given})[0].target.boxes, boxes, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"boxes": [[1, np.nan, 9, 7]], "labels": [0]}, "NaN"),
        ({"boxes": [[1, 2, 9, 7]], "labels": [0], "keypoints": [[[np.inf, 2]]]}, "NaN"),
        ({"boxes": [[30, 2, 9, 7]], "labels": [0]}, "inverted"),
        (BoxTarget([[1, 9, 9, 7]], [0], STORED), "inverted"),
        (BoxTarget([[81, 2, 85, 7]], [0], STORED), "outside"),
        ({"boxes": [[150, 100, 400, 300]], "labels": [0]}, "outside"),
        ({"boxes": [[1, 2, 9, 7]], "scores": [0.5]}, "no labels"),
        (np.array([[1, 2, 9, 7]]), "no labels"),
        ({"boxes": [[1, 2, 9, 7]], "labels": [0.7]}, "whole numbers"),
        (BoxTarget([[1, 2, 9, 7]], [0], (160, 160)), "to_original"),
        ({"boxes": [[1, 2, 9, 7]], "labels": [0], "masks": np.ones((1, 160, 160))}, "to_original"),
        (np.zeros((160, 160), int), "to_original"),
        (np.zeros((3, *STORED)), "logits for each of the 2"),
    ],
)
def test_a_target_that_cannot_be_meant_is_refused(shrunk, given, message):
    with pytest.raises(ValueError, match=f"'a'.*{message}"):
        shrunk.with_targets({"a": given})


def test_boxes_are_clipped_and_empty_ones_dropped(shrunk):
    given = BoxTarget([[70, -2, 84, 9], [5, 0, 9, 0], [1, 2, 9, 7]], [1, 1, 0], STORED)
    target = shrunk.with_targets({"a": given})[0].target
    assert (target.boxes.tolist(), target.labels.tolist()) == ([[70, 0, 80, 9], [1, 2, 9, 7]], [1, 0])


@pytest.mark.parametrize("box", [[30, 50, 10, 60], [30, 50, 10, 60, 15], [np.nan, 50, 40, 60]])
def test_a_bad_box_is_neither_mended_nor_dropped_on_the_way(shrunk, box):
    item = shrunk.map(AUGMENT)[0]
    target = (BoxTarget if len(box) == 4 else RotatedBoxTarget)([box], [0], item.size, extras={"scores": np.ones(1)})
    for call, given in ((item.to_original, [box]), (item.to_original, target), (hfvision.merge_predictions, target)):
        with pytest.raises(ValueError, match=r"inverted|NaN"):
            call(given)


@pytest.mark.parametrize("join", [hfvision.concat, hfvision.mix, lambda *two: hfvision.concat(*two).select([2, 1, 0])])
def test_a_key_of_two_images_is_refused(tmp_path, join):
    first, second = streamed(tmp_path / "x", boxed(), boxed("b", 1)), streamed(tmp_path / "y", boxed(seed=2))
    target = BoxTarget([[1, 2, 9, 7]], [0], SOURCE)
    with pytest.raises(ValueError, match="'a' names several images"):
        join(first, second).with_targets({"a": target})
    changed = join(first, second).with_targets({"b": target})
    assert sorted((item.key, *item.target.labels) for item in changed) == [("a", 1), ("a", 1), ("b", 0)]


def test_each_repeat_of_an_image_gets_its_target(tmp_path):
    stream = streamed(tmp_path, boxed())
    repeated = hfvision.concat(stream.select([0, 0]), hfvision.stream(tmp_path))
    changed = repeated.with_targets({"a": BoxTarget([[1, 2, 9, 7]], [0], SOURCE)})
    assert [item.target.labels.tolist() for item in changed] == [[0]] * 3


def test_further_fields_of_a_dict_follow_its_objects(shrunk):
    given = {"boxes": [[5, 5, 5, 9], [20, 10, 70, 40]], "labels": [0, 1], "text": ["a", "b"], "orig_size": SOURCE}
    (item,) = shrunk.with_targets({"a": given | {"track_id": torch.tensor([7, 8])}})
    assert {name: values.tolist() for name, values in item.target.extras.items()} == {"text": ["b"], "track_id": [8]}


def test_boxes_from_0_to_1_are_refused(shrunk):
    with pytest.raises(ValueError, match="from 0 to 1"):
        shrunk.with_targets({"a": {"boxes": [[0.1, 0.2, 0.5, 0.6]], "labels": [1]}})


def predicted(box, label, form=np.array):
    return {"a": {"boxes": form([box]), "labels": form([label]), "scores": form([0.9])}}


@pytest.fixture(scope="module")
def cat(tmp_path_factory):
    item = boxed()
    return streamed(tmp_path_factory.mktemp("cat"), item.replace(target=item.target.replace(labels=[0])), max_size=80)


@pytest.mark.parametrize("classes", [None, ["cat", "owl"]])
@pytest.mark.parametrize(
    "given",
    [
        predicted([120, 60, 170, 100], 2, list),  # beyond the classes
        predicted([21, 9, 68, 41], 1),  # on the stored cat
        predicted([120, 60, 170, 100], 1, torch.tensor),  # as the detector gives it
    ],
)
def test_labels_that_seem_to_count_from_one_are_refused(cat, given, classes):
    with pytest.raises(ValueError, match="first_label=1"):
        cat.with_targets(given, classes=classes)
    labels = cat.with_targets(given, classes=classes, first_label=1)[0].target.labels
    assert labels.tolist() == [int(given["a"]["labels"][0]) - 1]


def test_labels_that_count_from_zero_are_taken(cat, shrunk):
    owl = predicted([21, 9, 68, 41], 1, torch.tensor)
    assert shrunk.with_targets(owl).info(0)["classes"] == ["owl"]  # as the stored one is
    assert cat.with_targets(owl, first_label=0).info(0)["classes"] == ["owl"]
    assert cat.with_targets(owl, classes=["__background__", "cat", "owl"]).info(0)["classes"] == ["cat"]
    assert cat.with_targets(predicted([120, 60, 170, 100], 0, torch.tensor)).info(0)["classes"] == ["cat"]
    assert cat.with_targets({"a": {"boxes": [[20, 10, 70, 40]], "labels": [1]}}).info(0)["classes"] == ["owl"]
