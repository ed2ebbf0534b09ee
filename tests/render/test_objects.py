import cv2
import numpy as np
import pytest

import hfvision
from hfvision import transforms as T
from hfvision.data.masks import Polygons
from tests.support.scenes import item_of, painted_item, random_steps

CENTRE_CROP = T.RandomResizedCrop(40, scale=(4, 4), ratio=(1, 1))  # of a 40x100 canvas, columns 30 to 70


def grown(mask, pixels):
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * pixels + 1,) * 2, np.uint8)).astype(bool)


@pytest.mark.parametrize("with_masks", [False, True])
def test_painted_objects_stay_inside_their_boxes_and_under_their_masks(with_masks):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        image, target = T.Compose(random_steps(rng))(painted_item(rng, with_masks), seed)
        for channel in range(3):
            core, trace = image[..., channel] > 230, image[..., channel] > 25
            own = target[target.labels == channel]
            if not len(own):
                assert core.sum() <= 1, seed
                continue
            rows, columns = np.nonzero(core)
            left, top, right, bottom = own.boxes[0]
            assert ((left - 1 <= columns) & (columns <= right) & (top - 1 <= rows) & (rows <= bottom)).all(), seed
            if with_masks:
                mask = own.masks[0].astype(bool)
                assert (core & ~mask).sum() <= 2, seed
                assert (mask & ~trace).sum() <= 2, seed
                assert mask.any(), seed


def test_fused_masks_equal_step_by_step_ones_but_for_their_outline():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        item, steps = painted_item(rng, with_masks=True), random_steps(rng)
        fused, stepwise = (T.Compose(steps, fuse=fuse)(item, seed).target for fuse in (True, False))
        for label in range(3):
            first, second = (target.masks[target.labels == label].any(axis=0) for target in (fused, stepwise))
            outline = (grown(first, 2) & grown(~first, 2)) | (grown(second, 2) & grown(~second, 2))
            assert not ((first != second) & ~outline).any(), seed
            assert (first != second).mean() < 0.025, seed


def test_whole_pixel_steps_keep_masks_bit_for_bit(shard_dir):
    for item in hfvision.stream(shard_dir, "train"):
        height, width = item.size
        crop = T.RandomResizedCrop(height, scale=(4, 4), ratio=(1, 1))
        result = T.Compose([crop, T.RandomHorizontalFlip(1)])(item).target
        left = (width - height) // 2
        expected = item.target.masks[:, :, left : left + height][:, :, ::-1]
        kept = expected.any(axis=(1, 2))
        assert result.extras["id"].tolist() == item.target.extras["id"][kept].tolist()
        assert np.array_equal(result.masks, expected[kept])


def test_bitmap_masks_sample_the_pixel_under_each_centre():
    mask = np.array([[[1, 0, 0, 1, 1, 0]]])
    item = item_of(np.zeros((1, 6, 3), np.uint8), [(0, 0, 6, 1)], mask)
    assert T.Resize((1, 2))(item).target.masks.tolist() == [[[0, 1]]]
    assert T.Resize((1, 3))(item).target.masks.tolist() == [[[0, 1, 0]]]


@pytest.mark.parametrize("as_polygon", [True, False])
def test_the_box_of_a_turned_disc_does_not_grow(as_polygon):
    angles = np.linspace(0, 2 * np.pi, 90)
    ring = np.column_stack((70 + 20 * np.cos(angles), 50 + 20 * np.sin(angles)))
    item = item_of(np.zeros((100, 140, 3), np.uint8), [(50, 30, 90, 70)], [Polygons((ring,))])
    if not as_polygon:
        item = item.replace(target=item.target.replace(masks=item.target.masks))
    np.testing.assert_allclose(T.RandomAffine((45, 45))(item).target.boxes, [(50, 30, 90, 70)], atol=1)


def test_an_object_is_gone_when_only_a_corner_of_its_box_is_left():
    masks = np.zeros((3, 40, 100), np.uint8)
    masks[0, 5:35, 5:10] = masks[0, 5:35, 80:90] = masks[1, 10:20, 20:50] = 1  # the third has no mask
    item = item_of(np.zeros((40, 100, 3), np.uint8), [(5, 5, 90, 35), (20, 10, 50, 20), (60, 1, 80, 9)], masks)
    result = CENTRE_CROP(item).target
    assert result.labels.tolist() == [1, 2]
    assert result.boxes.tolist() == [[0, 10, 20, 20], [30, 1, 40, 9]]
    assert result.area.tolist() == [200, 80]
    assert np.array_equal(result.masks, masks[1:, :, 30:70])


def test_area_follows_scaling_and_cropping():
    item = item_of(np.zeros((40, 100, 3), np.uint8), [(20, 10, 40, 20)])
    item = item.replace(target=item.target.replace(area=[150]))
    assert T.Compose([CENTRE_CROP, T.Resize((80, 120))])(item).target.area.tolist() == [150 / 2 * 6]


@pytest.mark.parametrize("first_cut", ["crop", "tile"])
@pytest.mark.parametrize("second_cut", ["crop", "tile"])
def test_the_visible_share_counts_every_cut(first_cut, second_cut):
    def keep_top_left(item, size, how):
        return (
            T.functional.crop(item, 0, 0, *size) if how == "crop" else hfvision.prepare_sahi_split(item, size)(item)[0]
        )

    item = item_of(np.zeros((100, 100, 3), np.uint8), [(40, 40, 60, 60)])
    half = keep_top_left(item, (100, 50), first_cut)
    half = T.FilterObjects(min_area_ratio=0.4)(half)  # this reads the target, so the two cuts are not fused
    quarter = keep_top_left(half, (50, 50), second_cut)
    assert T.FilterObjects(min_area_ratio=0.25)(quarter).target.boxes.tolist() == [[40, 40, 50, 50]]
    assert len(T.FilterObjects(min_area_ratio=0.4)(quarter).target) == 0
