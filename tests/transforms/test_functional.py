"""Each function beside torchvision's, and on each kind of subject."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T
from hfvision.transforms import functional as F
from tests.support.comparisons import COLOR, GEOMETRY, SIZE, both, pixel_differences
from tests.support.images import texture
from tests.support.scenes import item_of, items_of_every_class

# The mean and the largest difference in levels, where they are not both within 1.
LOOSER = {
    "resize, by the short edge": (1, 6),
    "resize, 3x smaller": (1, 8),
    "resize, bicubic": (1, 4),
    "adjust_saturation": (1, 2),
    "adjust_hue": (1, 6),
    # OpenCV 4 rounds positions to a 32nd of a pixel.
    **dict.fromkeys(("rotate", "rotate, expand", "affine", "perspective", "elastic"), (1, 2)),
}


@pytest.mark.parametrize("case", GEOMETRY | COLOR)
def test_pixels_agree_with_torchvision(case):
    assert (np.array(pixel_differences(case)) <= LOOSER.get(case, 1)).all()


@pytest.mark.parametrize("case", sorted(GEOMETRY.keys() - {"pad, edge", "pad, reflect", "pad, symmetric"}))
def test_boxes_and_masks_agree_with_torchvision(case):
    boxes, semantic = [[40.5, 20, 90, 55], [60, 33, 71, 60.25]], texture(*SIZE, grain=40)[..., 0] // 64 + 1
    ours, theirs = both(
        case, item_of(texture(*SIZE), boxes).target, tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=SIZE)
    )
    # torchvision moves only the corners under elastic, and under expand puts boxes on another canvas than the image.
    np.testing.assert_allclose(ours.boxes, theirs, atol={"elastic": 4, "rotate, expand": 1}.get(case, 1e-3))
    ours, theirs = both(case, hfvision.MaskTarget(semantic), tv_tensors.Mask(semantic))
    labelled = ours.semantic != 255
    assert (ours.semantic == theirs.numpy())[labelled].mean() > (0.85 if "resize" in case else 0.995)
    assert (theirs.numpy()[~labelled] == 0).sum() >= 0.99 * (~labelled).sum()


@pytest.mark.parametrize("case", GEOMETRY | COLOR)
def test_an_item_its_target_and_its_image_get_the_same(case):
    name, arguments = (GEOMETRY | COLOR)[case]
    function, item = getattr(F, name), items_of_every_class(SIZE)["masks"]
    whole, target, image = (function(subject, **arguments) for subject in (item, item.target, item.image))
    assert np.array_equal(whole.image, image)
    assert np.array_equal(whole.target.semantic, target.semantic)
    assert np.array_equal(whole.target.boxes, target.boxes)
    assert np.array_equal(np.atleast_3d(function(PIL.Image.fromarray(item.image), **arguments)), image)
    assert function(item.image[..., 0], **arguments).shape == whole.size


@pytest.mark.parametrize("size", [(100, 200), (33, 50), (51, 77)])
def test_expanded_canvases_have_torchvisions_size(size):
    for angle in range(-180, 181, 15):
        expected = v2.functional.rotate(torch.zeros(1, *size), angle, expand=True).shape[1:]
        assert F.rotate(item_of(texture(*size)), angle, expand=True).size == expected, angle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (T.RandomResize(30, 34), v2.RandomResize(30, 34)),
        (T.RandomShortestSize([20, 40], 55), v2.RandomShortestSize([20, 40], 55)),
        (T.ScaleJitter((40, 90), (0.5, 2)), v2.ScaleJitter((90, 40), (0.5, 2))),
        (T.RandomCrop((60, 40), (3, 1), pad_if_needed=True), v2.RandomCrop((60, 40), (3, 1), pad_if_needed=True)),
        (T.RandomZoomOut(), v2.RandomZoomOut()),
        (T.RandomIoUCrop(), v2.Compose([v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes(labels_getter=None)])),
        (T.RandomVerticalFlip(0.3), v2.RandomVerticalFlip(0.3)),
        (T.RandomRotation((10, 50)), v2.RandomRotation((10, 50))),
        (T.RandomPerspective(0.6, 0.7), v2.RandomPerspective(0.6, 0.7)),
        (T.RandomApply([T.Pad(9)], 0.2), v2.RandomApply([v2.Pad(9)], 0.2)),
        (T.RandomChoice([T.Pad(9), T.Resize(9)], [1, 3]), v2.RandomChoice([v2.Pad(9), v2.Resize(9)], [1, 3])),
        (T.RandomOrder([T.Pad(9), T.Resize(20)]), v2.RandomOrder([v2.Pad(9), v2.Resize(20)])),
        (T.RandomPhotometricDistort(), v2.RandomPhotometricDistort()),
        (T.RandomGrayscale(0.3), v2.RandomGrayscale(0.3)),
        (T.RandomErasing(0.7), v2.RandomErasing(0.7)),
        (T.GaussianBlur(7), v2.GaussianBlur(7)),
        (T.ElasticTransform((90, 30), 3), v2.ElasticTransform((90, 30), 3)),
    ],
    ids=lambda transform: type(transform).__name__,
)
@pytest.mark.filterwarnings("ignore:RandomErasing")
def test_random_forms_draw_as_torchvisions_do(ours, theirs):
    """Sizes, boxes, colours and sharpness agree in their mean and spread, within what 300 draws can tell."""
    pixels = (texture(50, 70) * (0.9, 0.6, 0.3)).astype(np.uint8)
    item = item_of(pixels, [[15, 12, 50, 35]])
    image, fields = hfvision.to_tv_tensors(item)

    def facts(image, boxes):
        image = np.asarray(image, float)
        changed = np.abs(image - pixels).mean() if isinstance(ours, T.ElasticTransform | T.GaussianBlur) else 0
        return (
            *image.shape[:2],
            *np.asarray(boxes)[0] * (not isinstance(ours, T.ElasticTransform)),
            *image.mean(axis=(0, 1)),
            5 * changed,
        )

    torch.manual_seed(0)
    first = np.array([facts(result.image, result.target.boxes) for result in (ours(item, seed) for seed in range(300))])
    second = np.array(
        [facts(x.permute(1, 2, 0), boxes) for x, boxes in (theirs(image, fields["boxes"]) for _ in first)]
    )
    slack = 0.25 * second.std(axis=0) + 1.5
    assert (np.abs(first.mean(axis=0) - second.mean(axis=0)) <= slack).all()
    assert (np.abs(first.std(axis=0) - second.std(axis=0)) <= slack).all()


def test_letterbox_and_pad_to_size():
    item = item_of(np.full((50, 100, 3), 9, np.uint8), [[10, 10, 100, 50]])
    boxed = F.letterbox(item, (64, 60))
    assert boxed.target.boxes.tolist() == [[6, 23, 60, 47]]
    assert boxed.image[:, 0, 0].tolist() == [114] * 17 + [9] * 30 + [114] * 17
    assert F.letterbox(item, 200, enlarge=False, position="top_left").target.boxes.tolist() == [[10, 10, 100, 50]]
    assert (F.pad_to_size(item, (70, 80)).size, F.pad_to_size(item, multiple=32).size) == ((70, 100), (64, 128))


def test_a_perspective_that_folds_over_is_refused():
    square = [[0, 0], [9, 0], [9, 9], [0, 9]]
    for ends in ([[0, 0], [9, 0], [0, 9], [9, 9]], [[0, 0]] * 4):
        with pytest.raises(ValueError, match="fold over"):
            F.perspective(texture(9, 9), square, ends)
