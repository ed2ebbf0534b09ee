import itertools

import cv2
import numpy as np
import pytest
import torch
import torchvision.ops
from torchvision import tv_tensors

import hfvision
from hfvision import ops

ROTATED_FORMATS = ("xyxyr", "xywhr", "cxcywhr", "xyxyxyxy", "corners")


def random_boxes(seed, count, rotated=False):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 60, (count, 2))
    boxes = np.column_stack((starts, starts + rng.uniform(3, 40, (count, 2)), rng.uniform(-179, 179, count)))
    return boxes[:, : 4 + rotated].astype(np.float32)


@pytest.mark.parametrize("name", [n for n in ops.__all__ if "iou" in n])
def test_arrays_tensors_and_targets_give_torchvisions_result(name):
    first, second = random_boxes(0, 6), random_boxes(1, 6)
    expected = getattr(torchvision.ops, name)(torch.tensor(first), torch.tensor(second))
    target = hfvision.BoxTarget(first, range(6), (100, 100))
    for given in (first, first.astype(np.float64), first.tolist(), target):
        result = getattr(ops, name)(given, second)
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, expected, atol=1e-5)
    learnt = torch.tensor(second, requires_grad=True)
    getattr(ops, name)(target, learnt).sum().backward()
    assert learnt.grad.abs().sum() > 0


def test_a_rotated_box_in_each_format():
    box = np.array([[30, 45, 70, 55, 30]], np.float32)
    np.testing.assert_allclose(ops.box_convert(box, out_fmt="cxcywhr"), [[50, 50, 40, 10, 30]])
    np.testing.assert_allclose(ops.box_convert(box, out_fmt="xywhr"), [[30.18, 55.67, 40, 10, 30]], atol=0.01)
    np.testing.assert_allclose(ops.box_convert(box, out_fmt="xyxy"), [[30.18, 35.67, 69.82, 64.33]], atol=0.01)
    assert ops.box_convert(torch.tensor([[1, 2, 3, 4]]), "xywh", "xyxyr").tolist() == [[1, 2, 4, 6, 0]]
    boxes = random_boxes(0, 50, rotated=True)
    theirs = torchvision.ops.box_convert(torch.tensor(ops.box_convert(boxes, out_fmt="cxcywhr")), "cxcywhr", "xyxyxyxy")
    np.testing.assert_allclose(ops.box_convert(boxes, out_fmt="xyxyxyxy"), theirs, atol=1e-3)
    for first, second in itertools.product(ROTATED_FORMATS, repeat=2):
        there = ops.box_convert(ops.box_convert(boxes, "xyxyr", first), first, second)
        np.testing.assert_allclose(ops.box_convert(there, second, "xyxyr"), boxes, atol=2e-3)
        assert len(ops.box_convert([], first, second)) == 0


def test_rotated_overlaps_equal_opencvs():
    first, second = random_boxes(0, 40, rotated=True), random_boxes(1, 30, rotated=True)
    corners = [ops.box_convert(boxes, out_fmt="corners") for boxes in (first, second)]
    shared = np.array([[cv2.intersectConvexConvex(a, b)[0] for b in corners[1]] for a in corners[0]])
    areas = ops.box_area(first)[:, None], ops.box_area(second)
    assert (shared > 0).mean() > 0.2
    np.testing.assert_allclose(ops.box_iou(first, second), shared / (sum(areas) - shared), atol=1e-4)
    np.testing.assert_allclose(ops.box_ios(first, second), shared / np.minimum(*areas), atol=1e-4)


def test_overlaps_of_sides_that_coincide():
    box = [[0, 0, 20, 10, 0]]
    others = [[0, 0, 20, 10, 180], [5, -5, 15, 15, 90], [20, 0, 40, 10, 0], [0, 0, 10, 10, 0], [3, 3, 3, 9, 20]]
    np.testing.assert_allclose(ops.box_iou(box, others), [[1, 1, 0, 0.5, 0]], atol=1e-6)
    assert ops.box_ios([[0, 0, 20, 10]], [[0, 0, 10, 10], [15, 0, 25, 10]]).tolist() == [[1, 0.5]]
    assert ops.box_iou([], others).shape == (0, 5)


def test_rotated_nms_equals_torchvisions_after_turning_everything():
    upright, rng = random_boxes(0, 80), np.random.default_rng(0)
    scores, groups = rng.random(80), rng.integers(3, size=80)
    target = hfvision.BoxTarget(upright, groups, (100, 100))
    turned = hfvision.transforms.functional.rotate(target, 33, expand=True, rotated_boxes=True)
    tensors = torch.tensor(upright), torch.tensor(scores).float()
    for boxes in (target, turned):
        assert ops.nms(boxes, scores, 0.3).tolist() == torchvision.ops.nms(*tensors, 0.3).tolist()
        expected = torchvision.ops.batched_nms(*tensors, torch.tensor(groups), 0.3)
        assert ops.batched_nms(boxes, scores, iou_threshold=0.3).tolist() == expected.tolist()
    assert type(ops.nms(torch.tensor(turned.boxes), tensors[1], 0.3)) is torch.Tensor


def test_clipping_and_small_boxes():
    target = hfvision.BoxTarget([[-5, 2, 50, 9], [1, 1, 2, 8]], [0, 1], (8, 20))
    assert ops.clip_boxes_to_image(target).boxes.tolist() == [[0, 2, 20, 8], [1, 1, 2, 8]]
    assert ops.clip_boxes_to_image([[-5, 0, 5, 4, 180]], (8, 20)).round(4).tolist() == [[0, 0, 5, 4, 180]]
    assert target[ops.remove_small_boxes(target, 2)].labels.tolist() == [0]


def test_boxes_enclose_their_masks():
    masks = np.zeros((2, 6, 9), bool)
    masks[0, 1:3, 4:9] = True
    for given in (masks, torch.tensor(masks), hfvision.BoxTarget(np.zeros((2, 4)), [0, 0], (6, 9), masks=masks)):
        assert ops.masks_to_boxes(given).tolist() == [[4, 1, 9, 3], [0, 0, 0, 0]]


def test_focal_loss():
    assert ops.sigmoid_focal_loss([0.0], [1], reduction="sum") == pytest.approx(0.25 * 0.5**2 * np.log(2))


def test_torchvisions_boxes_are_read_in_their_own_format():
    boxes = tv_tensors.BoundingBoxes([[2.0, 3, 10, 4]], format="XYWH", canvas_size=(9, 20))
    assert ops.box_area(boxes).tolist() == [40]
    assert ops.box_convert(boxes).tolist() == [[2, 3, 12, 7]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.box_convert([[1, 2, 3, 4]], "xyxy", "yolo"), "no box format 'yolo'"),
        (lambda: ops.box_convert([[1, 2, 3, 4]], "xywhr"), "xywhr boxes have shape"),
        (lambda: ops.box_iou([1, 2, 3, 4], [[1, 2, 3, 4]]), r"not \(4,\)"),
        (lambda: ops.generalized_box_iou([[1, 2, 3, 4, 5]], [[1, 2, 3, 4]]), "upright"),
        (lambda: ops.nms([[1, 2, 3, 4]], [1, 2], 0.5), "one score"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
