import numpy as np
import PIL.Image
import PIL.ImageEnhance
import PIL.ImageOps
import pytest
import torch
from torchvision.transforms import v2

from hfvision import transforms as T
from tests.support.images import difference, texture
from tests.support.painted import painted_image
from tests.support.passes import count_passes

PIXELS = texture(40, 70) // 2 + np.array((10, 40, 90), np.uint8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(T.RandAugment(2, 15), v2.RandAugment(2, 15)), (T.TrivialAugmentWide(), v2.TrivialAugmentWide())],
)
def test_the_policies_change_images_as_much_as_torchvisions(ours, theirs):
    def figures(images):
        return np.mean(
            [
                (own.mean(), own.std(), difference(own, PIXELS).mean(), (own == 0).all(axis=2).mean() * 100)
                for own in images
            ],
            axis=0,
        )

    torch.manual_seed(0)
    expected = figures(np.asarray(theirs(PIL.Image.fromarray(PIXELS))) for _ in range(2500))
    assert figures(ours(PIXELS, seed) for seed in range(2500)) == pytest.approx(expected, rel=0.05, abs=1.2)


def test_a_policy_of_warps_is_resampled_once(monkeypatch):
    passes = count_passes(monkeypatch)
    items = (T.Compose([T.Resize(50), T.RandAugment()])(painted_image(0), seed) for seed in range(50))
    item = next(own for own in items if all(hasattr(step, "inverse") for step in own.history.operations[1:3]))
    assert item.image.shape[0] == 50 and passes["resampling"] == 1
