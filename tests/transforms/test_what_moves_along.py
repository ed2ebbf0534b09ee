"""Nothing that has a place in the image is left behind, lost or mirrored wrongly."""

from functools import partial

import albumentations as A
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import hfvision
from hfvision import recipes
from hfvision import transforms as T
from hfvision.data.targets import Outline
from hfvision.transforms import functional as F

SIZE = 40, 60
PIXELS = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
TRIMAP = np.ones(SIZE, np.uint8)
TRIMAP[5:25, 8:30] = 2
CLASSES = hfvision.Metainfo(task="classification", classes=("cat", "dog"))


def boxes(**fields):
    return hfvision.BoxTarget([[8, 5, 30, 25]], [0], SIZE, **fields)


def pose(metainfo=None, **fields):
    return hfvision.ImageWithBoxes(PIXELS, boxes(keypoints=[[[10, 9], [20, 7]]], **fields), key="a", metainfo=metainfo)


def pet(pixels=PIXELS, key="a"):
    return hfvision.ImageWithLabel(pixels, hfvision.Label(1, {"trimap": TRIMAP}), key=key, metainfo=CLASSES)


def painted_pet(key="a"):
    return pet(np.dstack([TRIMAP * 100] * 3), key)


class Mirror(T.Geometric):
    def plan(self, item, context):
        return [T.AffineWarp([[-1, 0, 60], [0, 1, 0]], SIZE)]


MIRRORS = [F.hflip, Mirror(), T.FromTorchvision(v2.RandomHorizontalFlip(1)), T.FromAlbumentations(A.HorizontalFlip(1))]


@pytest.mark.parametrize("mirror", MIRRORS)
def test_a_mirror_needs_to_know_the_sides_of_poses(mirror):
    def heights(item):
        return mirror(item).target.keypoints[0, :, 1].tolist()

    names = "left_eye", "right_eye"
    assert heights(pose(flip_pairs=[(0, 1)])) == [7, 9]
    assert heights(pose(hfvision.Metainfo(keypoint_names=names, flip_pairs=((0, 1),)))) == [7, 9]
    assert heights(pose(flip_pairs=[(0, 0)])) == [9, 7]
    assert heights(pose(hfvision.Metainfo(keypoint_names=("head", "tail")))) == [9, 7]
    for unknown in (pose(), pose(hfvision.Metainfo(keypoint_names=names))):
        with pytest.raises(ValueError, match=r"'a' cannot be mirrored.*flip_pairs"):
            mirror(unknown)


def test_written_poses_without_pairs_refuse_a_flip_whatever_its_draw(tmp_path):
    def written(name, item):
        return hfvision.stream(hfvision.write([item], tmp_path / name, classes=["cat"], progress=False))

    unknown = written("unknown", pose())
    with pytest.raises(ValueError, match="cannot be mirrored"):
        unknown.map(T.RandomVerticalFlip(1e-9))[0]
    paired = unknown.map(lambda item: item.replace(target=item.target.replace(flip_pairs=[(0, 1)])))
    for stream, heights in (
        (paired, [7, 9]),
        (written("paired", paired[0]), [7, 9]),
        (written("no sides", pose(flip_pairs=[(0, 0)])), [9, 7]),
    ):
        assert stream.map(F.hflip)[0].target.keypoints[0, :, 1].tolist() == heights


@pytest.mark.parametrize("item", [pet(), pose()], ids=["trimap", "boxes"])
@pytest.mark.parametrize(
    "step",
    [
        T.FromPIL(PIL.ImageOps.mirror),
        T.FromPIL(lambda image: image.transpose(PIL.Image.Transpose.FLIP_TOP_BOTTOM)),
        T.FromPIL(lambda image: PIL.ImageOps.mirror(image).point(lambda level: level // 2)),
        T.Compose([partial(F.rotate, angle=9)])._for_part("image"),
        T.FromTorchvision(v2.Lambda(lambda image: image.flip(-1), tv_tensors.Image)),
        T.Compose([lambda image: image[:, ::-1]])._for_part("image"),
        T.Compose([lambda item: item.replace(image=item.image[::-1, ::-1])]),
    ],
)
def test_a_step_that_moves_only_the_image_is_refused(step, item):
    with pytest.raises(TypeError, match="moves pixels of 'a'"):
        step(item)
    assert not np.array_equal(step(pet().replace(target=1)).image, PIXELS)


def test_a_function_may_recolour_a_slope_or_move_the_target_itself():
    slope = np.broadcast_to(np.r_[:30, 226:256].astype(np.uint8)[:, None], (*SIZE, 3)).copy()
    assert np.array_equal(T.FromPIL(PIL.ImageOps.invert)(pet(slope)).image, slope[:, ::-1])

    def flip(item):
        return item.replace(image=item.image[:, ::-1], target=hfvision.Label(1, {"trimap": TRIMAP[:, ::-1]}))

    assert np.array_equal(T.Compose([flip])(pet()).extras["trimap"], TRIMAP[:, ::-1])


@pytest.mark.parametrize("part", ["item", "image"])
def test_torchvisions_randaugment_moves_a_trimap(part):
    policy = v2.Compose([v2.RandomHorizontalFlip(), v2.RandAugment(1, 12)])
    step, moved = T.FromTorchvision(policy)._for_part(part), 0
    for seed in range(30):
        item = step(painted_pet(), seed)
        trimap = item.extras["trimap"]
        assert np.array_equal(item.image, step(painted_pet().replace(target=1), seed).image)
        if (trimap > 2).any():  # a warp, which leaves the colours
            moved += 1
            assert np.array_equal(trimap == 2, item.image[..., 0] == 200)
    assert moved > 3
    with pytest.raises(TypeError, match="AugMix moves pixels"):
        T.FromTorchvision(v2.AugMix())(pet())


@pytest.mark.parametrize("picture", [PIL.Image.fromarray(TRIMAP), torch.tensor(TRIMAP), torch.tensor(TRIMAP)[None]])
def test_a_picture_among_the_extras_moves(picture):
    for item in (
        hfvision.ImageWithBoxes(PIXELS, boxes(extras={"parts": picture})),
        hfvision.ImageWithLabel(PIXELS, hfvision.Label(0, {"parts": picture})),
    ):
        assert np.array_equal(F.hflip(item).extras["parts"], TRIMAP[:, ::-1])


@pytest.mark.parametrize("mirror", MIRRORS)
def test_a_picture_moves_under_every_mirror_and_among_instances(mirror):
    objects = boxes(extras={"parts": PIL.Image.fromarray(TRIMAP)})
    for item in (
        hfvision.ImageWithBoxes(PIXELS, objects),
        hfvision.ImageWithMasks(PIXELS, hfvision.MaskTarget(TRIMAP, instances=objects)),
        hfvision.ImageWithLabel(PIXELS, hfvision.Label(0, objects.extras)),
    ):
        assert np.array_equal(mirror(item).rasters["parts"], TRIMAP[:, ::-1])


def test_a_picture_moves_in_a_clip_and_is_not_left_behind_by_pillow():
    extras = {"parts": PIL.Image.fromarray(TRIMAP)}
    clip = hfvision.ClipWithTargets([PIXELS] * 2, [boxes(extras=extras)] * 2)
    assert np.array_equal(F.hflip(clip).target[1].extras["parts"], TRIMAP[:, ::-1])
    with pytest.raises(TypeError, match="cannot move the rasters 'parts'"):
        T.FromPIL(PIL.ImageOps.mirror)(hfvision.ImageWithLabel(PIXELS, hfvision.Label(0, extras)))


@pytest.mark.filterwarnings("error")
def test_a_trimap_follows_soft_labels(tmp_path):
    shards = hfvision.write([painted_pet(key) for key in "abcd"], tmp_path / "out", progress=False)
    recipe = recipes.timm((20, 30), color_jitter=0, interpolation="nearest", cutmix=1)
    batch = next(iter(hfvision.Loader(hfvision.stream(shards).map(recipe), 4)))
    assert (batch.rasters["trimap"] * 100 == batch.images[:, 0]).float().mean() > 0.99


def mixed(step, first, partner):
    return step.apply(first, T.Context(np.random.default_rng(3), 0, lambda: partner))


@pytest.mark.filterwarnings("error")
def test_mixing_keeps_extras_that_only_one_sample_has():
    first = hfvision.ImageWithBoxes(PIXELS, boxes(extras={"track": np.array([7])}))
    partner = hfvision.ImageWithBoxes(PIXELS, boxes(extras={"weight": np.array([0.5]), "parts": TRIMAP}))
    extras = mixed(T.Mosaic(SIZE, center_range=(0.5, 0.5)), first, partner).target.extras
    np.testing.assert_equal([extras["track"], extras["weight"]], [[7, -1, -1, -1], [np.nan, 0.5, 0.5, 0.5]])
    assert np.array_equal(extras["parts"][40:, 60:], TRIMAP) and 2 not in extras["parts"][:40, :60]


@pytest.mark.filterwarnings("error")
def test_a_mosaic_cuts_each_outline_to_its_own_image():
    road = Outline("road", np.array([(9.5, 9.5), (99.5, 9.5), (99.5, 19.5), (9.5, 19.5)]))
    item = hfvision.ImageWithMasks(PIXELS, hfvision.MaskTarget(TRIMAP, polygons=[road]))
    outlines = mixed(T.Mosaic(SIZE, center_range=(0.5, 0.5)), item, item).target.polygons
    bounds = [[*points.min(axis=0) + 0.5, *points.max(axis=0) + 0.5] for _, points in outlines]
    assert bounds == [[10, 10, 60, 20], [70, 10, 120, 20], [10, 50, 60, 60], [70, 50, 120, 60]]
