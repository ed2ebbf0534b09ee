import random

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as v1

import hfvision
from hfvision import transforms as T
from tests.support.batches import steps
from tests.support.images import texture
from tests.support.painted import painted_image, painted_stream
from tests.support.scenes import items_of_every_class

PIXELS = texture(40, 70) // 2 + np.array((10, 40, 90), np.uint8)


@pytest.mark.parametrize("kind", ["boxes", "rotated", "masks"])
def test_albumentations_moves_targets_as_our_steps_do(kind):
    item = items_of_every_class()[kind]
    found = T.FromAlbumentations(A.Compose([A.HorizontalFlip(p=1), A.Pad((3, 5))], A.BboxParams("coco", ["c"])))(item)
    expected = T.Compose([T.RandomHorizontalFlip(1), T.Pad((3, 5))])(item)
    assert np.array_equal(found.image, expected.image)
    assert kind != "masks" or np.array_equal(found.target.semantic, expected.target.semantic)
    ours, theirs = (getattr(own.target, "instances", own.target) for own in (expected, found))
    assert np.array_equal(ours.masks, theirs.masks)
    np.testing.assert_allclose(theirs.keypoints, ours.keypoints, atol=0.01)
    assert hfvision.ops.box_iou(theirs.boxes, ours.boxes).diagonal().min() > (0.8 if kind == "rotated" else 0.95)


def add_from_each_global_generator(image):
    level = random.randrange(20) + np.random.randint(20) + int(torch.randint(20, ()))  # noqa: NPY002
    return image.point(lambda value: level)


@pytest.mark.parametrize(
    "step", [T.FromPIL(add_from_each_global_generator), T.FromAlbumentations(A.Compose([A.Rotate(p=1)], seed=4))]
)
def test_other_libraries_are_seeded_for_each_sample(step, tmp_path):
    stream = painted_stream(tmp_path / "out", 1).repeat(8).map(step)
    before = random.getstate(), torch.get_rng_state().tolist()
    expected = steps(hfvision.Loader(stream, 2))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert steps(hfvision.Loader(stream, 2, 2)) == expected
    assert len({image for step in expected for _, image, _ in step}) >= 6


def test_what_the_bridges_refuse():
    item = painted_image(0)
    with pytest.raises(TypeError, match="RandomHorizontalFlip moves pixels"):
        T.FromPIL(v1.Compose([v1.RandomHorizontalFlip()]))(item)
    with pytest.raises(TypeError, match="Leave out ToTensor"):
        T.FromPIL(v1.ToTensor())(item)
    with pytest.raises(TypeError, match="Leave out Normalize"):
        T.FromAlbumentations(A.Normalize())(item)
    assert T.FromPIL(v1.RandomResizedCrop((9, 7)))(hfvision.ImageWithLabel(PIXELS, 1)).size == (9, 7)


def test_the_bridges_tell_a_mirror_what_a_crop_took_and_what_it_left():
    item = painted_image(0)
    item = item.replace(target=item.target.replace(flip_pairs=[(0, 1)]))
    width, filtered = item.size[1], T.FilterObjects(0, min_area_ratio=0.7)
    expected = T.Compose(
        [T.RandomHorizontalFlip(1), lambda own: T.functional.crop(own, 0, 0, item.size[0], width - 30), T.Pad(40)]
    )(item)
    steps = [A.HorizontalFlip(p=1), A.Crop(0, 0, width - 30, item.size[0]), A.Pad(40)]
    found = T.FromAlbumentations(steps)(item)
    assert found.target.keypoints[..., 2].tolist() == expected.target.keypoints[..., 2].tolist() == [[2, 0], [2, 2]]
    assert filtered(found).target.labels.tolist() == filtered(expected).target.labels.tolist() == [1]
    corner = [A.HorizontalFlip(p=1), A.Crop(0, 0, width, 22)]
    plain, bent = (T.FromAlbumentations(corner + own)(item) for own in ([], [A.ElasticTransform(alpha=0, p=1)]))
    assert bent.target.keypoints[..., 2].tolist() == plain.target.keypoints[..., 2].tolist()
    with pytest.raises(TypeError, match="reads the mask"):
        T.FromAlbumentations(A.MaskDropout())
    with pytest.raises(TypeError, match="nonlinear"):
        T.FromAlbumentations(A.ElasticTransform())(items_of_every_class()["rotated"])
