import io

import numpy as np
import PIL.Image
import pytest
import torch

import hfvision
from hfvision import Metainfo, draw_bounding_boxes, draw_grid, draw_item, draw_keypoints, draw_segmentation_masks
from tests.support.images import blocks
from tests.support.processes import run_python
from tests.support.scenes import items_of_every_class

RED, GREEN = [255, 0, 0], [0, 255, 0]
METAINFO = Metainfo(classes=("elk", "owl"), palette=((255, 0, 0), (0, 255, 0)), skeleton=((0, 1),))


def black(height=60, width=90):
    return np.zeros((height, width, 3), np.uint8)


def test_a_box_is_drawn_on_its_outermost_pixels_in_its_classs_colour():
    item = hfvision.ImageWithBoxes(black(), hfvision.BoxTarget([[10, 30, 40, 50]], [1], (60, 90)), metainfo=METAINFO)
    expected = black()
    expected[30:50, 10:40], expected[31:49, 11:39] = GREEN, 0
    assert np.array_equal(draw_bounding_boxes(item, font_size=0), expected)
    assert not item.image.any()
    named = draw_bounding_boxes(item)
    assert np.array_equal(named, draw_bounding_boxes(black(), item.target.boxes, ["owl"], colors="lime"))
    assert not np.array_equal(named, draw_bounding_boxes(black(), item.target.boxes, ["elk"], colors="lime"))


def test_a_rotated_box_is_a_polygon():
    drawn = draw_bounding_boxes(black(), [[20, 28, 70, 32, 45]], fill=True).any(axis=2)
    assert (drawn[30, 45], drawn[15, 60], drawn[45, 60], drawn[30, 22]) == (True, True, False, False)


def test_a_models_output_on_a_tensor():
    output = {
        "boxes": torch.tensor([[5.0, 20, 30, 40], [50, 20, 80, 50]]),
        "scores": torch.tensor([0.9, 0.2]),
        "labels": torch.tensor([0, 1]),
    }
    drawn = draw_bounding_boxes(torch.zeros(3, 60, 90), output, metainfo=METAINFO, min_score=0.5)
    assert (drawn[39, 10].tolist(), drawn[49, 60].tolist()) == (RED, [0, 0, 0])
    assert not np.array_equal(drawn, draw_bounding_boxes(black(), output["boxes"][:1], [0], metainfo=METAINFO))


def test_masks_labels_and_logits():
    semantic = blocks([255, 0, 1])
    item = hfvision.ImageWithMasks(black(24, 40), hfvision.MaskTarget(semantic), metainfo=METAINFO)
    expected = np.array([RED, GREEN, [0, 0, 0]])[semantic.clip(0, 2)]
    assert np.array_equal(draw_segmentation_masks(item, alpha=1), expected)
    assert np.array_equal(draw_segmentation_masks(item, alpha=0.2), expected // 5)
    planes = item.target.class_masks()[0]
    for instances in (planes, torch.tensor(planes).bool(), {"masks": planes[:, None] * 0.9, "scores": [1, 1]}):
        assert np.array_equal(
            draw_segmentation_masks(black(24, 40), instances, colors=["red", GREEN], alpha=1), expected
        )
    logits = torch.tensor([[[5.0, -5]], [[-5, 5]]])
    assert draw_segmentation_masks(item, logits, alpha=1)[9, (19, 20)].tolist() == [RED, GREEN]


def test_keypoints_and_their_skeleton():
    target = hfvision.BoxTarget([[0, 0, 9, 9]], [0], (60, 90), keypoints=[[[10, 20, 2], [70, 20, 1], [40, 50, 0]]])
    drawn = draw_keypoints(hfvision.ImageWithBoxes(black(), target, metainfo=METAINFO), colors="red")
    assert (drawn[20, 10].tolist(), drawn[20, 70].tolist(), drawn[20, 40].all(), drawn[50, 40].any()) == (
        RED,
        RED,
        True,
        False,
    )


@pytest.mark.parametrize("kind", items_of_every_class())
def test_an_item_shows_itself_alone_and_in_a_batch(kind):
    item = items_of_every_class()[kind]
    drawn = draw_item(item)
    assert np.array_equal(PIL.Image.open(io.BytesIO(item._repr_png_())), drawn)
    assert np.array_equal(drawn, item.image) == (kind == "unlabelled")
    assert np.array_equal(draw_grid(hfvision.collate([item, item])), draw_grid([item, item]))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_batch_of_four_bands_is_stretched_as_its_items_are(dtype):
    item = hfvision.ImageWithLabel(np.random.default_rng(0).integers(200, size=(5, 7, 4)).astype(dtype), None)
    assert np.array_equal(draw_grid(hfvision.collate([item])), draw_grid([item]))


@pytest.mark.parametrize(
    ("item_class", "target"),
    [
        (hfvision.ImageWithLabels, [1]),
        (hfvision.ImageWithLabels, []),
        (hfvision.ImageWithValues, 1.75),
        (hfvision.ImageWithValues, [0.5, -2, 3]),
    ],
)
def test_a_batch_shows_several_labels_and_values_as_its_items_do(item_class, target):
    items = [item_class(black(), target, metainfo=METAINFO)] * 2
    assert np.array_equal(draw_grid(hfvision.collate(items), metainfo=METAINFO), draw_grid(items))


def test_a_grid_of_unequal_pictures():
    sheet = draw_grid([black(2, 3) + 1, black(4, 1) + 2, black(1, 1) + 3], columns=2, padding=1, fill=9)[..., 0]
    assert (sheet.shape, sheet[1].tolist(), sheet[6, :3].tolist()) == ((11, 9), [9, 1, 1, 1, 9, 2, 9, 9, 9], [9, 3, 9])


@pytest.mark.parametrize(
    ("draw", "what"),
    [(draw_bounding_boxes, "boxes"), (draw_segmentation_masks, "masks"), (draw_keypoints, "keypoints")],
)
def test_an_item_without_that_field_is_named(draw, what):
    with pytest.raises(TypeError, match=f"ImageWithLabel has no {what}"):
        draw(items_of_every_class()["label"])


@pytest.mark.slow
def test_the_gallery_draws_every_transform(tmp_path, pytestconfig):
    program = pytestconfig.rootpath / "scripts/programs/gallery.py"
    run_python(tmp_path, program.read_text(), tmp_path / "gallery.jpg")
    assert PIL.Image.open(tmp_path / "gallery.jpg").width > 1000
    shown = {name for name in hfvision.transforms.__all__ if f"T.{name}(" in program.read_text()}
    assert len(shown) >= 22


def test_other_shapes_of_a_models_masks():
    image, left = black(2, 4), np.array([[1.0, 1, 0, 0]] * 2)
    for masks in (left * 0.8 + 0.1, left[None], left * 9 - 4):
        assert np.array_equal(draw_segmentation_masks(image, masks).any(axis=2), left)
    logits = torch.tensor(np.array([left, 1 - left])) * 9
    assert np.array_equal(draw_segmentation_masks(image, logits[None]), draw_segmentation_masks(image, logits))
    assert not draw_segmentation_masks(image, torch.zeros(0, 2, 4)).any()


@pytest.mark.parametrize("has_system_fonts", [True, False])
def test_a_letter_beyond_ascii_is_no_empty_box(has_system_fonts, monkeypatch):
    def drawn(name):
        target, metainfo = hfvision.BoxTarget([[2, 30, 80, 50]], [0], (60, 90)), Metainfo(classes=(name,))
        return np.asarray(draw_item(hfvision.ImageWithBoxes(black(), target, metainfo=metainfo))).tobytes()

    if not has_system_fonts:
        monkeypatch.setattr("hfvision.draw.annotations._SYSTEM_FONTS", ())
    assert len({drawn(name) for name in "éñ猫犬"}) == 4
