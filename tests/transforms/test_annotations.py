import numpy as np
import pytest

import hfvision
from hfvision import transforms as T
from tests.support.images import texture
from tests.support.scenes import item_of

PIXELS = texture(40, 70) // 2 + np.array((10, 40, 90), np.uint8)


def test_filter_objects():
    boxes = [[0, 0, 10, 10], [20, 0, 21.5, 30], [0, 20, 60, 23], [30, 30, 70, 40], [2, 30, 12, 38]]
    item = item_of(PIXELS, boxes)
    item = T.functional.crop(item.replace(target=item.target.replace(iscrowd=[0, 0, 0, 0, 1])), 0, 0, 40, 36)
    kept = [
        T.FilterObjects(**options)(item).target.labels.tolist()
        for options in ({}, {"min_size": 2}, {"min_area_ratio": 0.2}, {"max_aspect_ratio": 15}, {"crowds": False})
    ]
    assert kept == [[0, 1, 2, 3, 4], [0, 2, 3, 4], [0, 1, 2, 4], [0, 2, 3, 4], [0, 1, 2, 3]]


@pytest.mark.parametrize(("convention", "low", "high"), [("le90", -90, 89.9), ("le135", -45, 134.9), ("oc", 0.1, 90)])
def test_a_convention_keeps_the_corners(convention, low, high):
    boxes = [[20, 10, 20 + width, 10 + 30 - width, angle] for width in (8, 22) for angle in range(-360, 361, 15)]
    target = hfvision.RotatedBoxTarget(boxes, [0] * len(boxes), (40, 70))
    found = T.NormalizeAngles(convention)(target)
    assert (np.linalg.norm(found.corners[:, None] - target.corners[:, :, None], axis=3).min(axis=2) < 1e-3).all()
    assert low <= found.boxes[:, 4].min() and found.boxes[:, 4].max() <= high
    assert convention == "oc" or (found.boxes[:, 2] - found.boxes[:, 0] == 22).all()
