import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from hfvision import transforms as T
from hfvision.render.colors import Brightness, Contrast, Hue, Saturation
from tests.support.images import difference, texture
from tests.support.scenes import item_of, random_steps, textured_item

BILINEAR = v2.InterpolationMode.BILINEAR
COLOR_FUNCTIONS = {
    Brightness: F.adjust_brightness,
    Contrast: F.adjust_contrast,
    Saturation: F.adjust_saturation,
    Hue: F.adjust_hue,
}


def torchvision_step(step, value, rng):
    """`step` on a tv_tensor, with the parameters that it draws from `rng`."""
    size = tuple(F.get_size(value))
    if isinstance(step, T.Resize):
        return F.resize(value, list(step.size), max_size=step.max_size)
    if isinstance(step, T.RandomResizedCrop):
        return F.resized_crop(value, *step._draw_window(size, rng), list(step.size))
    if isinstance(step, T.RandomHorizontalFlip):
        return F.horizontal_flip(value) if rng.random() < step.p else value
    if isinstance(step, T.RandomAffine):
        angle, translate, scale, shear = step._draw_parameters(size, rng)
        return F.affine(value, angle, list(translate), scale, list(shear), BILINEAR, list(step.fill), step.center)
    for operation in step.plan(None, T.Context(rng, 0)):
        if isinstance(value, tv_tensors.Image):
            value = COLOR_FUNCTIONS[type(operation)](value, *vars(operation).values())
    return value


def torchvision_image(steps, pixels, seed):
    image, rng = tv_tensors.Image(torch.from_numpy(pixels).permute(2, 0, 1)), np.random.default_rng(seed)
    for step in steps:
        image = torchvision_step(step, image, rng)
    return image.permute(1, 2, 0).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
def test_boxes_agree_under_random_pipelines(fuse):
    dropped = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        item, steps = textured_item(rng), random_steps(rng, color=True)
        result = T.Compose(steps, fuse=fuse)(item, seed).target

        boxes = tv_tensors.BoundingBoxes(item.target.boxes, format="XYXY", canvas_size=item.size)
        present, draws = torch.ones(len(boxes), dtype=torch.bool), np.random.default_rng(seed)
        for step in steps:
            boxes = torchvision_step(step, boxes, draws)
            present &= (boxes[:, 2:] - boxes[:, :2]).amin(dim=1) > 1e-3
        assert result.canvas_size == tuple(boxes.canvas_size), seed
        assert result.labels.tolist() == present.nonzero().ravel().tolist(), seed
        np.testing.assert_allclose(result.boxes, boxes[present], atol=1e-3, err_msg=f"seed {seed}")
        dropped += len(boxes) - len(result)
    assert dropped > 50


def test_pixels_agree_under_random_pipelines():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        item, steps = textured_item(rng), random_steps(rng, color=True)
        errors = difference(T.Compose(steps)(item, seed).image, torchvision_image(steps, item.image, seed))
        assert errors.mean() < 6, seed  # torchvision rounds down after every colour step, which adds up


@pytest.mark.parametrize(
    ("step", "largest"),
    [
        (T.Resize((150, 170)), 1),
        (T.RandomResizedCrop((130, 190)), 1),
        (T.RandomHorizontalFlip(1), 0),
        (T.ColorJitter(brightness=0.8), 1),
        (T.ColorJitter(contrast=0.8), 2),
        (T.ColorJitter(saturation=0.8), 2),
        (T.ColorJitter(hue=0.5), 8),
    ],
)
def test_single_steps_agree_in_every_pixel(step, largest):
    pixels = texture(90, 140)
    for seed in range(10):
        assert difference(step(item_of(pixels), seed).image, torchvision_image([step], pixels, seed)).max() <= largest


@pytest.mark.parametrize("size", [(150, 200), (111, 147), (41, 300), (37, 49), (9, 12)])
def test_strong_reductions_of_fine_detail_agree(size):
    pixels = texture(301, 403, grain=3)
    expected = torchvision_image([T.Resize(size)], pixels, 0)
    smooth, aliased = (T.Resize(size, antialias=antialias)(item_of(pixels)).image for antialias in (True, False))
    assert difference(smooth, expected).mean() < min(8, difference(aliased, expected).mean())


@pytest.mark.parametrize("old", [(100, 333), (333, 100), (57, 57)])
@pytest.mark.parametrize(("size", "max_size"), [(40, None), ([41], 70), (None, 77), ((20, 31), None)])
def test_resize_finds_the_same_size(old, size, max_size):
    expected = v2.Resize(size, max_size=max_size)(torch.zeros(3, *old)).shape[1:]
    assert T.Resize(size, max_size=max_size)(item_of(texture(*old))).size == expected


@pytest.mark.slow
@pytest.mark.parametrize("size", [(90, 140), (20, 400), (400, 20)])
def test_crops_are_drawn_from_the_same_distribution(size):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    ours = np.array([T.RandomResizedCrop(8)._draw_window(size, rng) for _ in range(3000)])
    theirs = np.array([v2.RandomResizedCrop.get_params(torch.zeros(3, *size), (0.08, 1), (0.75, 4 / 3)) for _ in ours])
    assert difference(ours.mean(axis=0), theirs.mean(axis=0)).max() < 0.015 * max(size)
    assert difference(ours.std(axis=0), theirs.std(axis=0)).max() < 0.015 * max(size)
