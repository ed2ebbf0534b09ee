import numpy as np
import pytest

import hfvision

SIZE = 300, 420


def joined(target, size, **options):
    """Merge what a perfect model finds in each tile."""
    split = hfvision.prepare_sahi_split(SIZE, size, 0.25)
    tiles = split.crop(target, min_area_ratio=0)
    return split.merge([own.replace(extras={"scores": np.ones(len(own))}) for own in tiles], **options)


@pytest.mark.parametrize("size", [100, 500])
def test_objects_that_overlap_stay_apart(size):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 260, (150, 2))
    boxes = np.hstack((corners, corners + rng.uniform(8, 40, (150, 2))))
    target = hfvision.BoxTarget(boxes, [0] * 150, SIZE)
    found = joined(target, size)
    assert len(found) == 150 and hfvision.ops.box_iou(target.boxes, found.boxes).max(axis=1).min() > 0.999
    assert len(joined(target, size, method="greedy_nmm")) < 120


def test_long_rotated_objects_side_by_side_are_joined_across_many_tiles():
    boxes = [[60, top, 360, top + 12, 25] for top in (120, 136, 152, 168)]
    target = hfvision.RotatedBoxTarget(boxes, [0] * 4, SIZE)
    found = joined(target, 100)
    assert len(found) == 4 and hfvision.ops.box_iou(target.boxes, found.boxes).max(axis=1).min() > 0.99


def test_a_rough_stump_joins_its_object_and_the_tile_that_shows_all_gives_the_box():
    def found(box, score):
        return {"boxes": np.array([box], float), "scores": np.array([score])}

    split = hfvision.prepare_sahi_split((100, 175), 100, 0.25)
    result = split.merge([found([50, 20, 90, 80], 0.6), found([0, 40, 18, 52], 0.8)])
    assert result.boxes.tolist() == [[50, 20, 90, 80]] and result.scores.tolist() == [pytest.approx(0.8)]
    assert len(split.merge([found([50, 20, 90, 80], 0.6), found([4, 40, 12, 52], 0.8)])) == 2
