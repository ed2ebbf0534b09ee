import colorsys
import io

import numpy as np
import PIL.Image
import PIL.ImageEnhance
import PIL.ImageOps
import pytest

import hfvision
from hfvision import transforms as T
from tests.support.images import encode, noise, texture
from tests.support.scenes import item_of

PIXELS = texture(40, 70) // 2 + np.array((10, 40, 90), np.uint8)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("step", "reference"),
    [
        (T.RandomSolarize(100, 1), lambda image: PIL.ImageOps.solarize(image, 100)),
        (T.RandomPosterize(3, 1), lambda image: PIL.ImageOps.posterize(image, 3)),
        (T.RandomEqualize(1), PIL.ImageOps.equalize),
        (T.RandomAutocontrast(1), PIL.ImageOps.autocontrast),
        (T.RandomAdjustSharpness(1.9, 1), lambda image: PIL.ImageEnhance.Sharpness(image).enhance(1.9)),
        (T.JPEG(30), lambda image: PIL.Image.open(io.BytesIO(encode(np.asarray(image), quality=30)))),
    ],
)
def test_as_pillow(step, reference, grey):
    pixels = PIXELS[..., 1] if grey else PIXELS
    assert np.abs(step(pixels).astype(int) - np.asarray(reference(PIL.Image.fromarray(pixels)))).max() <= 1


def test_hsv_is_that_of_colorsys_also_in_a_padded_batch():
    pixels = np.concatenate((noise(0, 6, 30, 3), np.full((1, 30, 3), 90, np.uint8), np.zeros((1, 30, 3), np.uint8)))
    for seed in range(6):
        turn, saturation, value = np.random.default_rng(seed).uniform(-1, 1, 3) * (0.5, 0.7, 0.4)
        hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3) / 255)
        rgb = [
            colorsys.hsv_to_rgb((h + turn) % 1, min(s * (1 + saturation), 1), min(v * (1 + value), 1))
            for h, s, v in hsv
        ]
        items = [T.RandomHSV(0.5)(item_of(pixels), seed), item_of(PIXELS)]
        found = hfvision.collate(items).images[0, :, :8, :30].permute(1, 2, 0).numpy()
        assert np.abs(found - 255 * np.reshape(rgb, pixels.shape)).max() < 0.51
    assert np.array_equal(T.RandomHSV(0, 0, 0)(pixels), pixels)


def test_noise_has_its_mean_and_deviation():
    added = T.GaussianNoise(0.04, 0.05)(np.full((200, 300, 3), 100, np.uint8), 0) - 100.0
    assert (added.mean(), added.std()) == pytest.approx((10.2, 12.75), abs=0.15)
