import numpy as np
import pytest

import hfvision
from hfvision import transforms as T
from hfvision.data.raster import ArrayRaster
from hfvision.render.chain import Chain
from hfvision.render.collage import Collage, Layer
from hfvision.render.fused_raster import choose_renderer
from hfvision.render.warps import resize
from hfvision.window import Window
from tests.support.images import difference, texture
from tests.support.passes import count_passes
from tests.support.scenes import item_of, random_steps, textured_item

CENTRE_SQUARE = {"scale": (4, 4), "ratio": (1, 1)}  # no draw fits, so the largest central square is taken


def test_fused_equals_step_by_step():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        item, steps = textured_item(rng), random_steps(rng, color=True)
        fused, stepwise = (T.Compose(steps, fuse=fuse)(item, seed) for fuse in (True, False))
        errors = difference(fused.image, stepwise.image)
        assert errors.mean() < 3, seed
        assert np.median(errors) <= 2, seed
        np.testing.assert_allclose(fused.target.boxes, stepwise.target.boxes, atol=1e-3)
        np.testing.assert_allclose(fused.target.area, stepwise.target.area, rtol=1e-2, atol=0.1)


@pytest.mark.parametrize(("fuse", "expected"), [(True, 1), (False, 4)])
def test_a_fused_run_is_resampled_once(monkeypatch, fuse, expected):
    item, passes = item_of(texture(90, 140)), count_passes(monkeypatch)
    steps = [T.RandomResizedCrop(100, (0.5, 1)), T.RandomHorizontalFlip(1), T.RandomAffine(20), T.Resize(120)]
    assert T.Compose(steps, fuse=fuse)(item, 0).image.shape == (120, 120, 3)
    assert passes["resampling"] == expected
    passes.clear()
    assert T.Compose([steps[0], T.ColorJitter(0.3, 0.3), steps[2]])(item, 0).image.shape == (100, 100, 3)
    assert passes["resampling"] == 1


def test_nothing_is_decoded_until_the_image_is_used():
    class Counted(ArrayRaster):
        reads = 0

        def read(self, window):
            self.reads += 1
            return super().read(window)

    picture = Counted(texture(90, 140))
    item = item_of(picture.values, [(5, 5, 130, 80)]).replace(image=picture)
    result = T.Compose([T.RandomResizedCrop(50), T.ColorJitter(contrast=0.5), T.RandomAffine(9)])(item, 0)
    assert (result.size, len(result.target), picture.reads) == ((50, 50), 1, 0)
    assert result.image is result.image
    assert picture.reads == 1


@pytest.mark.slow
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [13, 60, 200])
def test_what_a_crop_removed_never_comes_back(size, interpolation):
    pixels = np.full((60, 140, 3), (255, 0, 0), np.uint8)
    pixels[:, 40:100] = 0, 255, 0
    steps = [
        T.RandomResizedCrop(size, interpolation=interpolation, **CENTRE_SQUARE),
        T.RandomAffine(45, scale=(0.5, 0.9), fill=(0, 0, 255), interpolation=interpolation),
    ]
    for seed in range(10):
        image = T.Compose(steps)(item_of(pixels), seed).image
        assert np.unique(image.reshape(-1, 3), axis=0).tolist() == [[0, 0, 255], [0, 255, 0]]


def test_each_warp_fills_its_own_gaps_and_earlier_colour_steps_leave_them_alone():
    steps = [
        T.ColorJitter(brightness=(0.5, 0.5)),
        T.RandomAffine(0, scale=(0.5, 0.5), fill=(200, 0, 0)),
        T.RandomAffine(0, scale=(0.5, 0.5), fill=(0, 200, 0)),
    ]
    expected = np.full((40, 80, 3), (0, 200, 0), np.uint8)
    expected[10:30, 20:60], expected[15:25, 30:50] = (200, 0, 0), 50
    assert np.array_equal(T.Compose(steps)(item_of(np.full((40, 80, 3), 100, np.uint8))).image, expected)


def test_an_image_moved_off_the_canvas_is_all_fill():
    result = T.RandomAffine((180, 180), center=(-50, -50), fill=9)(item_of(texture(30, 40), [(1, 1, 9, 9)]))
    assert (result.image == 9).all()
    assert len(result.target) == 0


@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize((60, 100))],
        [T.Resize((120, 200))],
        [T.Resize((83, 77))],
        [T.Resize((240, 100))],
        [T.Resize((160, 267)), T.Resize((107, 178))],
        [T.RandomAffine((17, 17), scale=(0.3, 0.3), fill=128)],
    ],
)
def test_a_shrunk_checkerboard_is_grey(steps):
    board = np.dstack([np.indices((240, 400)).sum(axis=0) % 2 * 255] * 3).astype(np.uint8)
    assert difference(T.Compose(steps)(item_of(board)).image, 127.5).max() <= 1


def test_antialiasing_can_be_turned_off():
    stripes = np.zeros((30, 90, 3), np.uint8)
    stripes[:, 1::3] = 255
    assert (T.Resize((10, 30), antialias=False)(item_of(stripes)).image == 255).all()


def test_colour_steps_keep_the_clamp_between_them():
    pixels = np.full((4, 6, 3), 220, np.uint8)
    steps = [T.ColorJitter(brightness=(2, 2)), T.ColorJitter(brightness=(0.4, 0.4))]
    assert (T.Compose(steps)(item_of(pixels)).image == 102).all()


def test_contrast_takes_the_mean_of_the_canvas_as_it_is_at_that_step():
    pixels = np.zeros((20, 60, 3), np.uint8)
    pixels[:, 20:40] = 240
    crop, flatten = T.RandomResizedCrop(20, **CENTRE_SQUARE), T.ColorJitter(contrast=(0, 0))
    assert (T.Compose([flatten, crop])(item_of(pixels)).image == 80).all()
    assert (T.Compose([crop, flatten, T.Resize(30)])(item_of(pixels)).image == 240).all()


def test_steps_with_different_interpolation_keep_their_own():
    steps = [T.Resize((30, 40), "nearest"), T.Resize((45, 60))]
    fused, stepwise = (T.Compose(steps, fuse=fuse)(item_of(texture(6, 8, grain=1))).image for fuse in (True, False))
    assert np.array_equal(fused, stepwise)


def test_one_channel_follows_three_equal_ones():
    for seed in range(40):
        gray, steps = texture(70, 260, seed)[..., :1], random_steps(np.random.default_rng(seed))
        pipeline = T.Compose([*steps, T.ColorJitter(0.3, 0.3, 0.3, 0.1)])
        one, three = (pipeline(item_of(pixels), seed).image for pixels in (gray, gray.repeat(3, axis=2)))
        assert one.shape == (*three.shape[:2], 1)
        assert difference(one, three).max() <= 2, seed


def test_rendering_into_part_of_a_wider_buffer_writes_all_of_that_part_and_no_more():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        item = T.Compose(random_steps(rng, color=True))(textured_item(rng), seed)
        (height, width), buffer = item.size, np.full((300, 400, 3), 77, np.uint8)
        item.lazy_image.write(buffer[:height, :width])
        assert np.array_equal(buffer[:height, :width], item.image), seed
        assert (buffer[height:] == 77).all() and (buffer[:, width:] == 77).all()


def test_the_renderer_follows_from_the_raster_and_the_chain():
    photo = ArrayRaster(texture(8, 8))
    labels = ArrayRaster(np.zeros((8, 8, 1), np.uint8), "labels")
    bilinear, bicubic = (Chain((8, 8), (resize((8, 8), (5, 5), name, True),)) for name in ("bilinear", "bicubic"))
    opaque = Layer(Window(0, 0, 8, 8))
    assert choose_renderer(photo, bilinear) == "numba"
    assert choose_renderer(photo, bicubic) == "opencv"
    assert choose_renderer(ArrayRaster(texture(8, 8)[..., :1]), bilinear) == "opencv"
    assert choose_renderer(labels, bilinear) == "labels"
    assert choose_renderer(Collage([photo, photo], [opaque, opaque]), bilinear) == "numba"
    assert choose_renderer(Collage([photo, photo], [opaque, opaque._replace(opacity=0.5)]), bilinear) == "layers"
    assert choose_renderer(Collage([labels], [opaque]), bilinear) == "layers"


@pytest.mark.parametrize("step", [T.RandomHSV(), T.GaussianBlur(3)])
def test_a_part_of_a_smoothed_mosaic_is_as_in_the_whole(shard_dir, step):
    mosaics = hfvision.stream(shard_dir, "validation").map(T.Compose([T.Mosaic(17), step]))
    for whole, part in zip(mosaics, mosaics.map(T.CenterCrop(16)), strict=True):
        assert np.array_equal(part.image, whole.image[9:25, 9:25])
