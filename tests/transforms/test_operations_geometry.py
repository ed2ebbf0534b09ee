"""Rotated boxes, keypoints and class-aware crops, by example."""

import cv2
import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import hfvision
from hfvision import ops
from hfvision import transforms as T
from hfvision.data.raster import ArrayRaster
from hfvision.transforms import functional as F
from tests.support.images import texture
from tests.support.scenes import item_of, items_of_every_class, painted_item


def turned(*box, size=(100, 200)):
    return hfvision.RotatedBoxTarget([box], [0], size)


def test_a_box_orbits_the_centre_and_angles_add_up():
    item = item_of(texture(100, 100), [[70, 45, 90, 55]])
    assert type(F.rotate(item, 90)) is hfvision.ImageWithBoxes
    once = F.rotate(item, 90, rotated_boxes=True)
    assert type(once) is hfvision.ImageWithRotatedBoxes
    np.testing.assert_allclose(once.target.boxes, [[40, 15, 60, 25, 90]], atol=1e-4)
    np.testing.assert_allclose(F.rotate(F.rotate(once, 120), 60).target.boxes, [[40, 75, 60, 85, 270]], atol=1e-4)
    np.testing.assert_allclose(
        F.affine(item, 90, scale=0.5, rotated_boxes=True).target.boxes, [[45, 62.5, 55, 67.5, -90]], atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("hflip", {}),
        ("vflip", {}),
        ("rotate", {"angle": 17.0}),
        ("resize", {"size": [150, 300]}),
        ("pad", {"padding": [3, 9]}),
        ("crop", {"top": 5, "left": 20, "height": 90, "width": 150}),
    ],
)
def test_rotated_boxes_cover_what_torchvisions_do(name, arguments):
    target = turned(70, 40, 130, 55, 30)
    theirs = tv_tensors.BoundingBoxes(
        ops.box_convert(target, out_fmt="cxcywhr"), format="CXCYWHR", canvas_size=(100, 200)
    )
    iou = ops.box_iou(getattr(F, name)(target, **arguments), getattr(v2.functional, name)(theirs, **arguments))
    assert iou.item() > 0.999


def test_a_mirror_negates_the_angle():
    np.testing.assert_allclose(F.hflip(turned(20, 40, 60, 50, 30)).boxes, [[140, 40, 180, 50, -30]], atol=1e-4)
    np.testing.assert_allclose(F.vflip(turned(20, 40, 60, 50, 130)).boxes, [[20, 50, 60, 60, -130]], atol=1e-4)


def test_a_cut_box_keeps_its_angle_and_unequal_scaling_follows_its_long_side():
    cut = F.crop(turned(60, 45, 140, 55, 45), 0, 0, 100, 100)
    assert cut.boxes[0, 4] == 45
    np.testing.assert_allclose([*(cut.boxes[0, 2:4] - cut.boxes[0, :2]), cut.area[0]], [45, 10, 400], atol=1e-3)
    for target in (cut, turned(95, 10, 105, 90, -45)):
        stretched = F.resize(target, (100, 2 * target.canvas_size[1]))
        assert stretched.boxes[0, 4] % 90 == pytest.approx(np.degrees(np.arctan(0.5)), abs=1e-3)
        assert all(
            cv2.pointPolygonTest(stretched.corners[0], p.tolist(), True) > -1e-3
            for p in target.corners[0] * (2, 1)
            if p[0] < 200
        )
    assert len(F.crop(turned(60, 45, 140, 55, 45), 0, 60, 30, 30)) == 0  # inside its upright bounds, beside the box


def test_the_class_of_an_item_does_not_depend_on_a_draw():
    maybe = T.RandomApply([T.RandomRotation(20, rotated_boxes=True)])
    assert {type(maybe(item_of(texture(9, 9)), seed)) for seed in range(10)} == {hfvision.ImageWithRotatedBoxes}


def test_keypoints_flip_on_their_pixels_and_swap_sides():
    points = [[[3, 5, 2], [10, 6, 1], [0, 0, 0]]]
    target = hfvision.BoxTarget([[0, 0, 20, 9]], [0], (10, 30), keypoints=points, flip_pairs=[(0, 1)])
    assert F.hflip(target).keypoints.tolist() == [[[19, 6, 1], [26, 5, 2], [0, 0, 0]]]
    assert F.vflip(target).keypoints.tolist() == [[[10, 3, 1], [3, 4, 2], [0, 0, 0]]]
    assert F.rotate(target, 180).keypoints.round(4).tolist() == [[[26, 4, 2], [19, 3, 1], [0, 0, 0]]]


def test_a_keypoint_that_a_crop_removed_keeps_its_slot_and_stays_invisible():
    target = hfvision.BoxTarget([[0, 0, 20, 9]], [0], (10, 30), keypoints=[[[3, 5, 2], [4, 6, 2]]])
    item = F.crop(hfvision.ImageWithBoxes(texture(10, 30), target), 0, 4, 10, 20)
    assert F.pad(item, 5).target.keypoints.tolist() == [[[4, 10, 0], [5, 11, 2]]]
    assert T.ClampKeyPoints()(item).target.keypoints.tolist() == [[[0, 5, 0], [0, 6, 2]]]


@pytest.mark.parametrize("kind", ["boxes", "rotated", "masks"])
def test_the_second_object_keeps_all_its_own_fields_when_the_first_goes(kind):
    item = items_of_every_class((100, 200))[kind]
    before, after = (getattr(t, "instances", t) for t in (item.target, F.crop(item, 0, 112, 100, 88).target))
    assert (after.labels.tolist(), after.extras["id"].tolist()) == ([1], [1])
    assert np.array_equal(after.masks[0], before.masks[1, :, 112:])
    np.testing.assert_allclose(after.keypoints[0, :, :2], before.keypoints[1, :, :2] - (112, 0), atol=1e-4)


def test_an_iou_crop_keeps_the_objects_whose_centre_is_inside():
    boxes = np.array([[10, 10, 90, 60], [60, 30, 190, 90], [150, 5, 170, 25]])
    counts = set()
    for seed in range(60):
        result = T.RandomIoUCrop(sampler_options=[0.1])(item_of(texture(100, 200), boxes), seed)
        left, top, right, bottom = result.to_original([[0, 0, *result.size[::-1]]])[0]
        x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
        assert (
            result.target.labels.tolist()
            == np.flatnonzero((left < x) & (x < right) & (top < y) & (y < bottom)).tolist()
        )
        assert ops.box_iou(boxes[result.target.labels], [[left, top, right, bottom]]).max() >= 0.1
        counts.add(len(result.target))
    assert counts >= {1, 2}


def test_cat_max_ratio_is_decided_from_the_mask_before_the_image_is_decoded():
    class Undecodable(ArrayRaster):
        read = to_array = None

    semantic = np.zeros((20, 100), np.uint8)
    semantic[:, 50:], semantic[:8] = 1, 255
    item = hfvision.ImageWithMasks(Undecodable(texture(20, 100)), hfvision.MaskTarget(semantic))

    def balanced_share(**options):
        steps = T.Compose([T.Resize((40, 200)), T.RandomCrop((40, 60), **options)])
        shares = [(steps(item, seed).target.semantic[-1] == 1).mean() for seed in range(300)]
        return np.mean([0.25 < share < 0.75 for share in shares])

    one_try = 29 / 141
    assert balanced_share() == pytest.approx(one_try, abs=0.06)
    assert balanced_share(cat_max_ratio=0.75) == pytest.approx(1 - (1 - one_try) ** 11, abs=0.05)
    assert balanced_share(cat_max_ratio=0.75, ignore_index=9) == pytest.approx(one_try, abs=0.06)
    assert T.RandomCrop(64, cat_max_ratio=0.75)(item, 0).size == (20, 64)


def test_predictions_keep_their_kind_order_and_other_fields():
    item = item_of(texture(100, 200), [[20, 10, 60, 50]])
    result = T.Compose([T.RandomHorizontalFlip(1), T.ColorJitter(0.3), T.Letterbox(100)])(item)
    assert [type(step).__name__ for step in result.history.operations] == ["Warp", "Brightness", "Warp", "Crop"]
    predictions = {"boxes": torch.tensor([[0, 0, 5, 5], [70.0, 30, 90, 50]]), "scores": torch.tensor([0.1, 0.9])}
    for back in (result.to_original(predictions), hfvision.collate([item, result]).to_original([{}, predictions])[1]):
        assert back["boxes"].tolist() == [[190, 0, 200, 0], [20, 10, 60, 50]]
        assert back["scores"] is predictions["scores"]
    assert result.to_original(result.target).boxes.tolist() == [[20, 10, 60, 50]]
    np.testing.assert_allclose(result.to_original([[70, 30, 90, 50, 10]]), [[20, 10, 60, 50, -10]], atol=1e-4)


def test_there_is_no_way_back_through_an_unknown_move():
    def halve(item):
        return item.replace(image=item.image[::2])

    for step in (halve, T.FromTorchvision(v2.RandomHorizontalFlip(1))):
        result = T.Compose([step, T.Resize(20)])(hfvision.ImageWithLabel(texture(30, 40), 1))
        with pytest.raises(ValueError, match=r"(halve|RandomHorizontalFlip) moved pixels"):
            result.to_original([[0, 0, 1, 1]])


def test_polygons_filled_first_are_moved_as_pixels():
    item = painted_item(np.random.default_rng(0), with_masks=True)
    filled = T.PolygonsToMasks()(item.target)
    assert np.array_equal(filled.masks, item.target.masks)
    assert np.array_equal(
        F.resize(filled, [3 * side for side in item.size]).masks, filled.masks.repeat(3, 1).repeat(3, 2)
    )
    with pytest.raises(TypeError, match="coco_segmentation"):
        T.PolygonsToMasks()(item_of(texture(5, 7)))


@pytest.mark.parametrize("box", [[300, 200, 360, 250, 30], [300, 100, 320, 300, -70], [200, 200, 400, 220, 100]])
@pytest.mark.parametrize("size", [(640, 640), (480, 800)])
def test_a_rotated_box_comes_back_from_unequal_scaling_as_it_was(box, size):
    result = F.hflip(F.resize(hfvision.ImageWithRotatedBoxes(texture(480, 640), turned(*box, size=(480, 640))), size))
    for back in (result.to_original(result.target.boxes), result.to_original(result.target).boxes):
        np.testing.assert_allclose(back, [box], atol=0.01)


def test_sides_are_swapped_back_in_every_form_of_prediction():
    item = items_of_every_class()["boxes"]
    result = F.hflip(item)
    by_hand = hfvision.BoxTarget(result.target.boxes, [0, 1], item.size, keypoints=result.target.keypoints)
    assert np.array_equal(result.to_original(by_hand).keypoints, item.target.keypoints)
    back = result.to_original({"keypoints_scores": np.array([[1, 2]]), "keypoints": []})
    assert (back["keypoints_scores"].tolist(), back["keypoints"]) == ([[2, 1]], [])


def test_a_function_that_edits_the_target_leaves_the_input_alone():
    def edit(item):
        item.target.labels[...] += 1
        item.target.boxes[...] *= 0.5
        return item

    item = item_of(texture(20, 30), [[2, 4, 8, 10]])
    for steps in ([edit], [T.RandomHorizontalFlip(1), edit]):
        assert T.Compose(steps)(item).target.labels.tolist() == [1]
    assert (item.target.labels.tolist(), item.target.boxes.tolist()) == ([0], [[2, 4, 8, 10]])


def test_looking_at_the_target_costs_its_masks_no_resampling():
    item = items_of_every_class((100, 200))["masks"]
    first, last = [T.Resize(25), T.RandomRotation((20, 20))], T.Resize(200)
    looked, plain = (T.Compose([*first, *look, last])(item) for look in ([T.RandomIoUCrop(sampler_options=[1])], []))
    assert np.array_equal(looked.target.masks, plain.target.masks)


def test_one_score_as_a_tensor_selects_one_object():
    target = item_of(texture(9, 9), [[1, 1, 5, 5]]).target
    assert [len(target[torch.tensor([score]) > 0.5]) for score in (0.1, 0.9)] == [0, 1]
