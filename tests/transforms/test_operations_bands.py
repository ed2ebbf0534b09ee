"""Transforms on images that are no photos, and on an item's further rasters."""

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import hfvision
from hfvision import DataError, ImageWithCaptions, ImageWithLabel, ImageWithMasks, Loader, MaskTarget
from hfvision import transforms as T
from tests.support.images import encode, noise, save
from tests.support.tiffs import save_geotiff, values

GEOMETRIC = [
    T.Resize((33, 71)),
    T.Resize((9, 13)),
    T.Resize((90, 71), interpolation="bicubic"),
    T.Resize((33, 71), interpolation="nearest"),
    T.RandomRotation((90, 90), expand=True),
    T.RandomAffine(30, scale=(0.6, 0.9)),
    T.RandomResizedCrop(32),
    T.RandomPerspective(p=1),
    T.ElasticTransform(),
    T.Letterbox(80),
    T.Pad(5, fill=7),
    T.Pad(5, padding_mode="reflect"),
    T.RandomCrop(70, pad_if_needed=True),
    T.GaussianBlur(5, 1.5),
]


def smooth(bands):
    rows, columns = np.indices((48, 64))
    return np.dstack([110 + 90 * np.sin(rows / (7 + band) + columns / (9 + 2 * band)) for band in range(bands)]).astype(
        np.uint8
    )


@pytest.mark.parametrize("step", GEOMETRIC, ids=repr)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_each_band_moves_as_a_photo_does(step, dtype):
    pixels = smooth(13)
    result = step(ImageWithLabel(pixels.astype(dtype), 0), 3).image
    assert result.dtype == dtype
    for band in (0, 5, 12):
        photo = step(ImageWithLabel(pixels[..., [band]], 0), 3).image
        assert np.abs(result[..., [band]].astype(int) - photo).max() <= 2


@pytest.mark.parametrize("step", GEOMETRIC, ids=repr)
@pytest.mark.parametrize(
    ("dtype", "nodata"), [("int16", -9999), ("uint8", 0), ("float32", np.nan), ("float32", -3.4e38)]
)
def test_no_data_is_never_blended(step, dtype, nodata):
    pixels = np.full((48, 64, 5), 100, dtype)
    pixels[10:33, 17:41] = nodata
    result = step(ImageWithLabel(pixels, 0, nodata=nodata), 3).image
    is_missing = np.isnan(result) | (result == pixels[10, 17, 0])
    assert np.allclose(result[~is_missing], 100) and 0.03 < is_missing.mean() < 0.8


def test_an_exact_turn_keeps_every_value():
    pixels = values(0, 20, 30, 13)
    assert np.array_equal(T.RandomRotation((90, 90), expand=True)(pixels), np.rot90(pixels))


def test_rescale():
    pixels = values(0, 20, 30, 3)
    pixels[0, 0] = 0
    low, high = np.array([100, 2000, 30_000]), np.array([10_000, 40_000, 60_000])
    expected = (pixels - low) / (high - low)
    item = ImageWithLabel(pixels, 0, nodata=0)
    assert np.allclose(T.Rescale(low, high)(item).image, expected.clip(0, 1), atol=1e-6)
    unclipped = T.Rescale(low, high, clip=False)(item).image
    assert (
        unclipped.dtype == np.float32
        and not unclipped[0, 0].any()
        and np.allclose(unclipped[1:], expected[1:], atol=1e-5)
    )
    assert np.array_equal(T.Rescale(low, high)(item).image == 0, pixels == 0)
    photo = T.Rescale(low, high, dtype="uint8")(item)
    assert np.abs(photo.image - expected.clip(0, 1) * 255).max() < 0.51
    assert np.array_equal(T.RandomSolarize(0, p=1)(photo).image, 255 - photo.image)
    with pytest.raises(ValueError, match="values for 2 bands, but the image has 3"):
        T.Rescale(0, [1, 2])(item)
    with pytest.raises(ValueError, match="low below high"):
        T.Rescale([0, 5], [1, 5])


@pytest.mark.parametrize(
    "step",
    [T.ColorJitter(0.5), T.RandomHSV(), T.Grayscale(), T.RandomEqualize(1), T.GaussianNoise(), T.FromPIL(str)],
    ids=repr,
)
def test_a_colour_step_is_refused_by_name(step):
    with pytest.raises(TypeError, match=rf"{type(step).__name__} is for 8-bit photos.*13 band.*Rescale"):
        T.Compose([T.CenterCrop(8), step])(ImageWithLabel(values(0, 20, 30, 13), 0), 0)


def pair(number, bands=3, dtype="uint8"):
    """The second image equals the first, and the other rasters equal the mask."""
    mask = np.random.default_rng(number).integers(1, 4, (6, 8), np.uint8).repeat(8, 0).repeat(8, 1)
    pixels = np.roll(smooth(bands), 5 * number, 1).astype(dtype)
    rasters = {"after": pixels.copy(), "depth": mask * np.uint16(1000), "weights": mask.astype(float), "ids": mask}
    return ImageWithMasks(pixels, MaskTarget(mask), key=str(number), rasters=rasters)


def assert_in_step(image, semantic, rasters):
    assert np.array_equal(rasters["after"], image)
    assert np.array_equal(rasters["ids"], np.where(semantic == 255, 0, semantic))
    for name, unit in (("depth", 1000), ("weights", 1)):
        assert not rasters[name][semantic == 255].any()
        assert np.mean(np.abs(rasters[name] / unit - rasters["ids"]) < 0.6) > 0.75


@pytest.mark.parametrize("step", GEOMETRIC[:1] + GEOMETRIC[2:-1], ids=repr)
def test_further_rasters_follow_the_geometry(step):
    item = T.Compose([step, T.RandomHorizontalFlip(1)])(pair(0), 1)
    assert_in_step(item.image, item.target.semantic, item.rasters)


@pytest.mark.parametrize(
    "step",
    [T.FromTorchvision(v2.RandomHorizontalFlip(1)), T.FromAlbumentations(A.HorizontalFlip(p=1))],
    ids=["torchvision", "albumentations"],
)
def test_further_rasters_follow_other_libraries(step):
    given = pair(0, 4, "float32")
    for item in (given, ImageWithCaptions(given.image, ["a"], rasters=given.rasters)):
        flipped = step(item, 0)
        assert np.array_equal(flipped.image, given.image[:, ::-1])
        assert all(np.array_equal(flipped.rasters[name], own[:, ::-1]) for name, own in given.rasters.items())


@pytest.mark.parametrize(("bands", "dtype", "pixels"), [(3, "uint8", "rgb"), (6, "uint16", "native")])
@pytest.mark.parametrize("step", [T.Mosaic(40), T.CutMix(), T.MixUp(), T.RandomCrop(24)], ids=repr)
def test_further_rasters_are_stored_mixed_and_batched(tmp_path, bands, dtype, pixels, step):
    items = [pair(number, bands, dtype) for number in range(4)]
    folder = hfvision.write(items, tmp_path, pixels=pixels, format="tar", progress=False)
    stream = hfvision.stream(folder).tile(32).map(step)
    assert dict(stream.metainfo.rasters) == {
        "after": "image",
        "depth": "depth",
        "weights": "continuous",
        "ids": "labels",
    }
    for batch in Loader(stream, 6, pad_multiple=32):
        assert batch.rasters["depth"].dtype == torch.int32 and batch.rasters["after"].dtype == batch.images.dtype
        assert_in_step(batch.images.numpy(), batch.semantic.numpy(), {k: v.numpy() for k, v in batch.rasters.items()})
    batch = next(iter(Loader(stream, 2, normalize=(0.5, 0.25), batch_transform=lambda batch: batch))).to("cpu")
    assert batch.images.dtype == torch.float32 and torch.equal(batch.rasters["after"], batch.images)


def test_depth_is_padded_with_zero_and_not_blended_with_it(tmp_path):
    depth = np.full((10, 14), 3000, np.uint16)
    depth[:, :5] = 0
    item = ImageWithMasks(noise(0, 10, 14, 3), MaskTarget(np.zeros((10, 14), int), extras={"depth": depth}))
    for own in (item, hfvision.stream(hfvision.write([item], tmp_path, progress=False))[0]):
        moved = T.Compose([T.Resize((25, 33)), T.Pad(2)])(own)
        assert set(np.unique(moved.rasters["depth"])) == {0, 3000} and not moved.extras["depth"][0].any()
        assert np.array_equal(hfvision.collate([moved]).rasters["depth"][0], moved.rasters["depth"])


def test_a_raster_must_fit_its_image():
    with pytest.raises(ValueError, match=r"raster 'depth' has \(5, 6\)"):
        ImageWithLabel(noise(0, 6, 5, 3), 0, rasters={"depth": np.ones((5, 6))})
    with pytest.raises(ValueError, match=r"must be alike.*raster 'after'"):
        hfvision.collate([pair(0), pair(1).replace(rasters=None)])


@pytest.mark.parametrize("codec", ["original", "tiled"])
@pytest.mark.parametrize("layout", ["{split}/{role}", "{role}/{split}"])
def test_segmentation_folder_reads_the_folders_beside_the_images(tmp_path, codec, layout):
    items = {"train": pair(0), "val": pair(1)}
    for split, item in items.items():
        place = {
            role: tmp_path / "data" / layout.format(split=split, role=role)
            for role in ("A", "B", "label", "depth", "w")
        }
        save(place["A"] / f"{split}_1.png", encode(item.image, "PNG"))
        save(place["B"] / f"{split}_1.bmp", encode(item.image[::-1], "BMP"))
        save(place["label"] / f"{split}_1.png", encode(item.target.semantic, "PNG"))
        save_geotiff(place["depth"] / f"{split}_1_depth.tif", item.rasters["depth"][..., None])
        place["w"].mkdir(parents=True)
        np.save(place["w"] / f"{split}_1.npy", item.rasters["ids"])
    options = {"rasters": {"after": "B", "depth": "depth", "weights": "w"}, "raster_kinds": {"weights": "continuous"}}
    arguments = "segmentation_folder", tmp_path / "data", tmp_path / "out"
    folder = hfvision.build(*arguments, image_codec=codec, progress=False, **options)
    for split, given in items.items():
        (item,) = hfvision.stream(folder, split)
        assert dict(item.metainfo.rasters) == {"after": "image", "depth": "depth", "weights": "continuous"}
        assert np.array_equal(item.rasters["after"], given.image[::-1])
        assert np.array_equal(item.rasters["depth"], given.rasters["depth"])
        assert np.array_equal(item.rasters["weights"], given.rasters["ids"])
    small = hfvision.stream(hfvision.build(*arguments, max_size=32, progress=False, **options), "train")[0]
    assert small.rasters["depth"].shape == (24, 32) and small.rasters["depth"].dtype == np.uint16
    assert hfvision.check(*arguments[:2], progress=False, **options).ok
    np.save(place["w"] / "val_1.npy", np.ones((3, 4)))
    with pytest.raises(DataError, match=r"val_1\.npy is 4x3"):
        hfvision.build(*arguments, progress=False, **options)
    (place["B"] / "val_1.bmp").unlink()
    with pytest.raises(DataError, match=r"val_1\.png has no file of its name in a folder 'B'"):
        hfvision.build(*arguments, progress=False, **options)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_a_second_date_of_one_band_is_an_image(dtype):
    pixels = values(0, 8, 9, 1, dtype)
    item = T.Rescale(0, 9000)(ImageWithLabel(pixels, 0, rasters={"after": pixels, "weights": pixels}))
    assert np.array_equal(item.rasters["after"], item.image[..., 0])
    assert np.array_equal(item.rasters["weights"], pixels[..., 0])


def test_no_data_holds_for_measurements_and_through_a_wider_dtype():
    heights = np.full((8, 9), 100, np.float32)
    heights[:, :4] = -9999
    item = ImageWithLabel(values(0, 8, 9, 2, "int16"), 0, nodata=-9999, rasters={"dem": heights})
    assert set(np.unique(T.Resize(21)(item).rasters["dem"]).round()) == {-9999, 100}
    assert item.replace(image=item.image.astype(np.float32)).nodata == -9999


def test_classes_of_depth_stay_labels():
    bins = np.tri(8, 9, dtype=np.uint8) * 8 + 2
    moved = T.Compose([T.Resize(21), T.Pad(1)])(MaskTarget(bins, extras={"depth_bins": bins}))
    assert np.unique(moved.extras["depth_bins"]).tolist() == [2, 10, 255]
