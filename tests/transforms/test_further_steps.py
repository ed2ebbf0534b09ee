import colorsys
import io
import random

import albumentations as A
import numpy as np
import PIL.Image
import PIL.ImageEnhance
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T
from tests.support.batches import steps
from tests.support.images import difference, encode, noise, texture
from tests.support.painted import painted_image, painted_stream
from tests.support.passes import count_passes
from tests.support.scenes import item_of, items_of_every_class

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


def test_quarter_turns_are_exact():
    item = painted_image(0)
    turned = [T.RandomRotate90()(item, seed) for seed in range(20)]
    quarters = [next(k for k in range(4) if np.array_equal(np.rot90(item.image, k), own.image)) for own in turned]
    assert set(quarters) == {0, 1, 2, 3}
    for own, k in zip(turned, quarters, strict=True):
        assert np.array_equal(own.target.masks, np.rot90(item.target.masks, k, axes=(1, 2)))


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
