import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T
from hfvision.data.targets import objects_of
from hfvision.transforms import functional as F
from tests.support.images import texture
from tests.support.scenes import item_of, items_of_every_class

KINDS = list(items_of_every_class())


def assert_alike(first, second, pictures=True):
    assert (type(first), first.size) == (type(second), second.size)
    assert np.array_equal(first.image, second.image)
    if (objects := objects_of(first.target)) is not None:
        for name in ("labels", "masks", "keypoints", "iscrowd"):
            np.testing.assert_allclose(getattr(objects, name), getattr(objects_of(second.target), name), atol=1e-3)
        assert (hfvision.ops.box_iou(objects, objects_of(second.target)).diagonal() > 0.9).all()
    if isinstance(first.target, hfvision.MaskTarget):
        assert np.array_equal(first.target.semantic, second.target.semantic)
    elif objects is None:
        assert first.target == second.target
    if pictures and "trimap" in getattr(first.target, "extras", ()):
        assert np.array_equal(first.target.extras["trimap"], second.target.extras["trimap"])
    if pictures and getattr(first.target, "polygons", None):
        np.testing.assert_allclose(*([p for _, p in item.target.polygons] for item in (first, second)), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind):
    item = items_of_every_class()[kind]
    image, target = hfvision.to_tv_tensors(item)
    assert type(image) is (tv_tensors.Video if kind == "clip" else tv_tensors.Image)
    assert_alike(hfvision.from_tv_tensors(image, target, key="scene"), item, pictures=False)


def test_boxes_of_another_format_are_converted():
    boxes = tv_tensors.BoundingBoxes([[2, 3, 10, 4]], format="XYWH", canvas_size=(9, 20))
    item = hfvision.from_tv_tensors(torch.zeros(3, 9, 20, dtype=torch.uint8), {"boxes": boxes, "labels": [5]})
    assert item.target.boxes.tolist() == [[2, 3, 12, 7]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (v2.RandomHorizontalFlip(1), F.hflip),
        (v2.Pad((4, 9), fill=1), lambda item: F.pad(item, (4, 9), 1)),
        (v2.Pad(3, fill={tv_tensors.Mask: 0, "others": (9, 1, 200)}), lambda item: F.pad(item, 3, (9, 1, 200))),
        (
            v2.Compose([v2.CenterCrop((50, 60)), v2.RandomVerticalFlip(1)]),
            lambda item: F.vflip(F.center_crop(item, (50, 60))),
        ),
    ],
)
def test_a_step_from_torchvision_keeps_our_rules(kind, theirs, ours):
    item = items_of_every_class()[kind]
    assert_alike(T.FromTorchvision(theirs)(item), ours(item))


@pytest.mark.parametrize("kind", ["boxes", "masks"])
def test_objects_that_torchvision_removes_take_their_fields_along(kind):
    item = items_of_every_class()[kind]
    result = T.FromTorchvision(v2.Compose([v2.Pad(1), v2.SanitizeBoundingBoxes(min_size=22)]))(item)
    kept = objects_of(result.target)
    assert (kept.labels.tolist(), kept.extras["id"].tolist(), len(kept.keypoints), len(kept.masks)) == ([1], [1], 1, 1)


def test_the_global_generator_is_left_alone():
    state = torch.get_rng_state()
    T.FromTorchvision(v2.RandomRotation(30))(item_of(texture(9, 12)), 0)
    assert torch.equal(state, torch.get_rng_state())


def test_floats_are_refused():
    with pytest.raises(TypeError, match="normalize="):
        T.FromTorchvision(v2.ToDtype(torch.float32))(item_of(texture(9, 12)))


def test_boxes_follow_their_masks_as_under_our_own_steps():
    rows, columns = np.indices((100, 120))
    disc, corner = np.hypot(rows - 50, columns - 60) < 20, (rows < 9) | (columns < 9)
    item = item_of(texture(100, 120), [[41, 31, 80, 70], [0, 0, 120, 100]], [disc, corner])
    left, _, right, _ = T.FromTorchvision(v2.RandomRotation((45, 45)))(item).target.boxes[0]
    assert right - left <= 41
    assert T.FromTorchvision(v2.CenterCrop(40))(item).target.labels.tolist() == [0]


def test_rotated_boxes_are_read_in_their_own_format():
    turned = F.rotate(item_of(texture(60, 100), [[10, 10, 40, 20]]), 20, expand=True, rotated_boxes=True)
    image, fields = hfvision.to_tv_tensors(turned)
    np.testing.assert_allclose(turned.to_original(fields)["boxes"], [[10, 10, 40, 20, 0]], atol=1e-3)
    assert np.array_equal(hfvision.draw_bounding_boxes(image, fields), hfvision.draw_bounding_boxes(turned))
