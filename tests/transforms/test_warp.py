import numpy as np

from hfvision import transforms as T
from tests.support.painted import painted_image


def test_quarter_turns_are_exact():
    item = painted_image(0)
    turned = [T.RandomRotate90()(item, seed) for seed in range(20)]
    quarters = [next(k for k in range(4) if np.array_equal(np.rot90(item.image, k), own.image)) for own in turned]
    assert set(quarters) == {0, 1, 2, 3}
    for own, k in zip(turned, quarters, strict=True):
        assert np.array_equal(own.target.masks, np.rot90(item.target.masks, k, axes=(1, 2)))
