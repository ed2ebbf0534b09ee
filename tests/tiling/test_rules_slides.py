"""Tiled and pyramidal TIFFs, read by region, against rasterio and OpenSlide."""

import json
import shutil

import cv2
import numpy as np
import openslide
import pytest
import rasterio
import torch

import hfvision
from hfvision import BoxTarget, DataError, ImageWithBoxes, Loader, Window
from hfvision import transforms as T
from hfvision.codecs import tiff
from hfvision.data import file_raster, raster
from hfvision.render import masks
from tests.support.processes import run_python
from tests.support.server import serve
from tests.support.tiffs import save_geotiff, save_huge_pyramid, save_pyramid, slide_levels, values

LEVELS = slide_levels()


@pytest.fixture
def decoded(monkeypatch):
    """The width of the level of each chunk that is decoded."""
    widths, decode = [], tiff._Level._pixels
    monkeypatch.setattr(tiff._Level, "_pixels", lambda self, *rest: widths.append(self.size[1]) or decode(self, *rest))
    return widths


def build(tmp_path, name="image_folder", **options):
    return hfvision.build(name, tmp_path / "data", tmp_path / "out", progress=False, **options)


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("train-*"))


@pytest.mark.parametrize("kind", ["generic", "svs", "ome"])
@pytest.mark.parametrize("in_place", [True, False])
def test_tiles_of_each_level_have_its_pixels(tmp_path, kind, in_place):
    path = save_pyramid(tmp_path / f"data/a/1.{'svs' if kind == 'svs' else 'tif'}", LEVELS, kind)
    stream = hfvision.stream(folder := build(tmp_path, in_place=in_place))
    assert (shard_bytes(folder) < 5000) == in_place == (shard_bytes(folder) < path.stat().st_size)
    assert json.loads((folder / "hfvision.json").read_text())["format_version"] == 1 + in_place
    assert stream[0].level_sizes == [level.shape[:2] for level in LEVELS]
    for number, level in enumerate(LEVELS):
        windows = hfvision.prepare_sahi_split(level, (60, 90), 0).crop_windows
        tiles = stream.tile((60, 90), 0, level=number)
        assert len(tiles) == len(windows)
        assert all(np.array_equal(tiles[n].image, level[windows[n].slices]) for n in range(0, len(tiles), 3))
    tile = stream.tile(100, 0, level=1)[5]
    assert (tile.window, tile.key) == (Window(400, 400, 400, 400), f"{path.name}@400,400,400x400")
    microns = {"generic": None, "svs": pytest.approx((1.996, 1.996)), "ome": pytest.approx((1, 2))}
    assert tile.microns_per_pixel == microns[kind]
    with pytest.raises(ValueError, match=r"no level 3.*1500x1100, 375x275, 93x68"):
        stream.tile(64, level=3)


@pytest.mark.parametrize("compression", ["jpeg", "lzw", "aperio_jp2000_rgb", "aperio_jp2000_ycbc"])
def test_regions_equal_those_of_openslide(tmp_path, compression):
    path = save_pyramid(tmp_path / "1.svs", slide_levels(1024, 1536), "svs", compression)
    slide = openslide.OpenSlide(path)
    for level in (0, 1):
        for tile in hfvision.stream(path).tile(200, 0.1, level=level):
            expected = np.asarray(slide.read_region((tile.window.left, tile.window.top), level, (200, 200)))[..., :3]
            assert np.abs(tile.image.astype(int) - expected).max() <= ("ycbc" in compression)
    assert hfvision.stream(path)[0].microns_per_pixel[0] == float(slide.properties["openslide.mpp-x"])


def test_regions_and_places_of_a_cog_equal_those_of_rasterio(tmp_path):
    pixels = values(0, 512, 768, 4)
    pixels[:256, :256] = 9
    path = save_geotiff(tmp_path / "1.tif", pixels, "COG", blocksize=128, nodata=9, sparse_ok=True)
    for level, settings in enumerate([{}, {"overview_level": 0}]):
        with rasterio.open(path, **settings) as file:
            for tile in hfvision.stream(path, pixels="native").tile(100, level=level):
                top, left = (side >> level for side in tile.window[:2])
                window = rasterio.windows.Window(left, top, 100, 100)
                assert np.array_equal(tile.image, np.moveaxis(file.read(window=window), 0, -1)) and tile.nodata == 9
                assert tile.georeference.transform == pytest.approx(file.window_transform(window)[:6])


def test_a_plan_that_shrinks_reads_the_right_level(tmp_path, decoded):
    item = hfvision.stream(save_pyramid(tmp_path / "1.tif", LEVELS))[0]
    assert np.array_equal(T.Resize((275, 375))(item).image, LEVELS[1]) and set(decoded) == {375}
    for size, width in (((100, 150), 375), ((30, 50), 93), ((500, 600), 1500)):
        decoded.clear()
        step = T.Compose([T.RandomHorizontalFlip(1), T.Resize(size)])
        assert np.abs(step(item).image.astype(int) - step(LEVELS[0])).mean() < 1.5 and set(decoded) == {width}


def test_boxes_follow_to_a_level_and_back(tmp_path):
    path = save_pyramid(tmp_path / "1.tif", LEVELS)
    item = ImageWithBoxes(path, BoxTarget([[420, 440, 500, 600]], [0], (1100, 1500)))
    folder = hfvision.write([item], tmp_path / "out", progress=False)
    (tile,) = hfvision.stream(folder).tile(100, 0, keep_empty=0, level=1)
    assert shard_bytes(folder) < 9000 and tile.target.boxes.tolist() == [[5, 10, 25, 50]]
    assert tile.to_original(tile.target.boxes).tolist() == [[420, 440, 500, 600]]


def test_a_mask_stays_in_place_beside_its_slide(tmp_path):
    save_pyramid(tmp_path / "data/images/1.svs", LEVELS, "svs")
    mask = np.zeros((1100, 1500), np.uint8)
    mask[400:560, 400:800] = 7
    save_pyramid(tmp_path / "data/masks/1.tif", [mask])
    stream = hfvision.stream(build(tmp_path, "segmentation_folder", classes=["background", "tumour"], label_map={7: 1}))
    (tile,) = stream.tile(100, 0, keep_empty=0, level=1)
    assert shard_bytes(tmp_path / "out") < 9000 and np.array_equal(
        tile.target.semantic, mask[400:800:4, 400:800:4] // 7
    )
    with pytest.raises(DataError, match=r"1\.tif has the value 7"):
        _ = hfvision.stream(build(tmp_path, "segmentation_folder", classes=["background", "tumour"]))[0].target.semantic


def test_remote_files_are_read_by_range(tmp_path):
    pixels = values(0, 2000, 1500, 3)
    path = save_geotiff(tmp_path / "site/1.tif", pixels, "COG", blocksize=128)
    with serve(path.parent) as server:
        indexed = hfvision.index(f"{server.url}/1.tif", tmp_path / "out", pixels="native", progress=False)
        for stream in (hfvision.stream(f"{server.url}/1.tif?token=secret", pixels="native"), hfvision.stream(indexed)):
            (batch,) = Loader(stream.tile(100).shuffle().select(range(4)), 4, 1)
            for image, window in zip(batch.images, batch.windows, strict=True):
                assert np.array_equal(image.permute(1, 2, 0).numpy(), pixels[window.slices])
        assert sum(count for _, count in server.sent) < path.stat().st_size / 5
        written = hfvision.write(f"{server.url}/1.tif?token=secret", tmp_path / "copy", pixels="native", progress=False)
        assert b"secret" not in (written / "train-00000.arrow").read_bytes()
        server.ranges = False
        shutil.copy(path, path.with_name("2.tif"))
        with pytest.raises(DataError, match="gives no ranges"):
            hfvision.stream(f"{server.url}/2.tif")


def test_a_linked_file_that_is_changed_cut_or_gone_is_named(tmp_path):
    path = save_pyramid(tmp_path / "data/a/1.svs", LEVELS, "svs")
    folder, data = build(tmp_path), path.read_bytes()
    changes = {
        "has changed": lambda: save_pyramid(path, [level[::-1] for level in LEVELS], "svs"),
        "cut off|damaged": lambda: path.write_bytes(data[: len(data) // 2]),
        "cannot be decoded": lambda: path.write_bytes(data[:50_000] + bytes(9000) + data[59_000:]),
        "is missing": path.unlink,
    }
    for message, change in changes.items():
        change()
        with pytest.raises(DataError, match=rf"1\.svs.*({message})"):
            _ = hfvision.stream(folder)[0].image


def test_bags_find_tissue_before_they_read_a_tile_and_carry_their_keys(tmp_path, decoded):
    for name in ("a/1.svs", "b/2.svs"):
        save_pyramid(tmp_path / "data" / name, LEVELS, "svs")
    bags = hfvision.stream(build(tmp_path)).bags(128, keep=0.5)
    bag = bags[0]
    is_tissue = (LEVELS[0].min(axis=2) <= 220)[:1024, :1408].reshape(8, 128, 11, 128).mean(axis=(1, 3)) >= 0.5
    assert bag["coords"].tolist() == np.argwhere(is_tissue).tolist()
    assert decoded.count(1500) < 9 * 12 / 3
    (batch,) = Loader(bags.shuffle(1), 2, 1, normalize=(0.5, 0.5))
    assert [int(key[0]) - 1 for key in batch.to("cpu")["keys"]] == batch["Y"].tolist()
    coarse = hfvision.stream(tmp_path / "out").bags(32, keep=0.5, level=1)[0]
    assert coarse["coords"].tolist() == bag["coords"].tolist()
    row, column = coarse["coords"][0] * 32
    assert np.allclose(coarse["X"][0].permute(1, 2, 0) * 255, LEVELS[1][row : row + 32, column : column + 32])


def test_predict_tiled_takes_a_file_a_stride_and_a_level(tmp_path):
    path = save_pyramid(tmp_path / "1.tif", LEVELS)
    logits = hfvision.predict_tiled(lambda tiles: tiles, path, 250, stride=20, blend="mean")
    expected = cv2.resize(LEVELS[0].astype(np.float32), (75, 55), interpolation=cv2.INTER_AREA)
    assert logits.shape == (3, 55, 75) and np.abs(np.moveaxis(logits, 0, 2) * 255 - expected).max() < 0.01
    assert np.allclose(
        hfvision.predict_tiled(lambda tiles: tiles, path, 64, level=1) * 255, np.moveaxis(LEVELS[1], 2, 0), atol=1e-3
    )
    scores = hfvision.predict_tiled(lambda tiles: tiles.mean((2, 3)), str(path), 100, 0, stride=100)
    assert np.allclose(scores[:, 3, 4] * 255, LEVELS[0][300:400, 400:500].mean((0, 1)), atol=0.01)

    def detector(tiles):
        return [{"boxes": torch.tensor([[1.0, 2, 30, 40]]), "scores": torch.ones(1)} for _ in tiles]

    assert hfvision.predict_tiled(detector, path, 400, level=1).boxes.tolist() == [[4, 8, 120, 160]]
    with pytest.raises(ValueError, match="give overlap"):
        hfvision.predict_tiled(detector, path, stride=256)
    pixels = values(0, 70, 90, 5)
    native = hfvision.predict_tiled(
        lambda tiles: tiles, save_geotiff(tmp_path / "2.tif", pixels), 32, normalize=(100, 2)
    )
    assert np.allclose(np.moveaxis(native, 0, 2), (pixels - 100.0) / 2, atol=0.02)


def test_a_file_beyond_every_limit_stays_in_place_by_itself(tmp_path):
    (tmp_path / "data/a").mkdir(parents=True)
    kinds = save_huge_pyramid(tmp_path / "data/a/1.tif")
    stream = hfvision.stream(build(tmp_path))
    tiles = stream.tile(256, 0)
    assert shard_bytes(tmp_path / "out") < 5000 and len(tiles) == 157 * 196
    for tile in tiles.select(range(0, 30_000, 1001)):
        assert np.array_equal(tile.image, kinds[(3 * tile.window.top + tile.window.left) // 256 % 7])
    assert T.Resize((400, 500))(stream[0]).image.shape == (400, 500, 3)
    with pytest.raises(ValueError, match="Take tiles"):
        _ = stream[0].image


@pytest.mark.slow
def test_tiles_and_predictions_of_a_huge_file_take_little_memory(tmp_path):
    save_huge_pyramid(tmp_path / "1.tif")
    code = f"""
        import itertools, resource, hfvision
        from hfvision import Loader, predict_tiled

        tiles = hfvision.stream("{tmp_path}/1.tif").tile(256).shuffle()
        next(iter(Loader(tiles, 1)))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert len(list(map(len, itertools.islice(Loader(tiles, 32), 40)))) == 40
        logits = predict_tiled(lambda x: x[:, :1], "{tmp_path}/1.tif", 512, 0, batch_size=2, level=1)
        assert logits.shape == (1, 10_000, 12_500) and round(255 * logits[0, 9000, 12_000]) == 20 + 30 * (151 % 7)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(tmp_path, code).stdout) < 200_000


def test_a_large_mask_is_sampled_in_parts_and_stays_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_MOST_PIXELS_AT_ONCE", 50_000)
    monkeypatch.setattr(file_raster, "MAX_PIXELS", 1500 * 256)
    monkeypatch.setattr(raster, "_STRIP_PIXELS", 1)
    save_pyramid(tmp_path / "data/images/1.svs", LEVELS, "svs")
    save_pyramid(tmp_path / "data/masks/1.tif", [mask := LEVELS[0][..., 0] % 3])
    built = hfvision.stream(build(tmp_path, "segmentation_folder", classes=list("abc"), image_codec="tiled"))
    (item,) = hfvision.stream(hfvision.write(built.balance(), tmp_path / "copy", progress=False))
    assert shard_bytes(tmp_path / "copy") < 9000
    assert np.array_equal(T.Resize((220, 300))(item).target.semantic, mask[2::5, 2::5])


def test_a_striped_file_has_levels_and_is_known_by_its_pixels(tmp_path):
    path = save_geotiff(tmp_path / "1.tif", pixels := values(0, 200, 300, 2))
    folder = hfvision.write(path, tmp_path / "out", pixels="native", progress=False)
    save_geotiff(path, pixels[::-1])
    with pytest.raises(DataError, match="has changed"):
        _ = hfvision.stream(folder)[0].image
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2])
        expected = np.moveaxis(file.read(out_shape=(2, 100, 150)), 0, -1)
    assert np.array_equal(hfvision.stream(path, pixels="native").tile(64, level=1)[0].image, expected[:64, :64])


def test_each_file_is_asked_for_with_its_own_signature(tmp_path):
    for number in (1, 2):
        save_pyramid(tmp_path / f"{number}.tif", LEVELS[1:])
    with serve(tmp_path) as server:
        list(Loader(hfvision.stream([f"{server.url}/{number}.tif?sig={number}" for number in (1, 2)]), 2))
    assert {path for path, _ in server.sent} == {"/1.tif?sig=1", "/2.tif?sig=2"}


def test_predict_tiled_keeps_the_values_of_a_float_tensor():
    image = torch.rand(3, 40, 50) / 50 - 0.01
    assert np.allclose(hfvision.predict_tiled(lambda tiles: tiles, image, 32), image, atol=1e-6)
