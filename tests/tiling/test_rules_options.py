"""Tiles at a resolution, without glass and no-data, and at places that change with the epoch."""

from itertools import islice

import numpy as np
import PIL.Image
import pytest
import rasterio

import hfvision
from hfvision import BoxTarget, ImageWithBoxes, Loader
from hfvision.data.box_grid import BoxGrid
from hfvision.tiling.rules import slice_item
from hfvision.window import Window
from tests.support.images import texture
from tests.support.tiffs import save_geotiff, save_pyramid, slide_levels


@pytest.mark.parametrize(
    ("crs", "origin", "pixel", "metres"),
    [
        ("EPSG:32633", (399_960, 5_300_040), (2, 2), (2, 2)),
        ("EPSG:2263", (990_000, 200_000), (10, 10), (3.048, 3.048)),  # in feet
        ("EPSG:4326", (10, 60), (1e-4, 1e-4), (5.58, 11.14)),
        ("EPSG:3857", (0, 8_399_738), (8, 8), (4.01, 4.0)),  # at 60 degrees north
    ],
)
def test_a_resolution_is_metres_in_any_system(tmp_path, crs, origin, pixel, metres):
    transform = rasterio.transform.from_origin(*origin, *pixel)
    path = save_geotiff(tmp_path / "a.tif", texture(200, 300), crs=crs, transform=transform)
    tile = hfvision.stream(path).tile(32, 0, resolution=8)[1]
    assert tile.image.shape == (32, 32, 3)
    a, _, left, _, e, _ = tile.georeference.transform
    assert (a / pixel[0] * metres[0], -e / pixel[1] * metres[1]) == pytest.approx((8, 8), rel=0.01)
    assert left == pytest.approx(origin[0] + 32 * a)


def test_scanners_are_mixed_at_one_resolution(tmp_path):
    levels = slide_levels()
    paths = [save_pyramid(tmp_path / name, levels, kind) for name, kind in (("a.svs", "svs"), ("b.tif", "ome"))]
    tiles = hfvision.stream(paths).tile(64, 0, resolution=1.996)
    assert all(tile.microns_per_pixel == pytest.approx((2, 2), rel=0.01) for tile in tiles)
    assert np.abs(tiles[8].image.astype(int) - levels[1][64:128, 128:192]).mean() < 2
    with pytest.raises(hfvision.DataError, match=r"'c\.tif' does not state the size of its pixels"):
        hfvision.stream(save_pyramid(tmp_path / "c.tif", levels)).tile(64, resolution=2)


def test_glass_and_no_data_are_left_out(tmp_path):
    slide = hfvision.stream(save_pyramid(tmp_path / "a.svs", slide_levels(), "svs"))
    expected = [(top, left) for top in range(200, 700, 100) for left in range(300, 1000, 100)]
    assert [tile.window[:2] for tile in slide.tile(100, 0, keep=0.5)] == expected
    pixels = np.full((100, 200, 2), -9, np.int16)
    pixels[50:, 60:150] = 7
    scene = hfvision.stream(save_geotiff(tmp_path / "b.tif", pixels, nodata=-9), pixels="native")
    assert [tile.window[:2] for tile in scene.tile(50, 0, keep=0.5)] == [(50, 50), (50, 100)]


@pytest.fixture
def scenes(tmp_path):
    boxes = [[[20, 30, 34, 41], [150, 90, 170, 99]], [[70, 8, 80, 20]], [[201, 120, 212, 140]]]
    items = [
        ImageWithBoxes(texture(150, 230), BoxTarget(own, [0] * len(own), (150, 230)), key=str(number))
        for number, own in enumerate(boxes)
    ]
    return hfvision.stream(hfvision.write(items, tmp_path / "out", classes=["owl"], progress=False))


@pytest.mark.parametrize("keep_empty", [1, 0.3, 0])
def test_jitter_moves_the_windows_and_keeps_their_number(scenes, keep_empty):
    fixed = scenes.tile(40, keep_empty=keep_empty)
    tiles = scenes.tile(40, keep_empty=keep_empty, jitter=True)
    epochs = [list(tiles.at_epoch(epoch)) for epoch in range(3)]
    keys = [{tile.key for tile in epoch} for epoch in epochs]
    assert [len(own) for own in keys] == [len(fixed)] * 3
    assert len(keys[0] & keys[1]) < len(fixed) / 2
    for tile in (tile for epoch in epochs for tile in epoch):
        assert np.array_equal(tile.image, texture(150, 230)[tile.window.slices])
        assert keep_empty or len(tile.target)
    if keep_empty == 0.3:
        cells = [{(t.source_key, (t.window.top + 15) // 32, (t.window.left + 15) // 32) for t in own} for own in epochs]
        assert len(cells[0] - cells[1]) > len(fixed) / 4


def test_jitter_resumes_exactly_with_other_workers(scenes):
    def loader(workers=0, jitter=True):
        return Loader(scenes.tile(40, keep_empty=0.3, jitter=jitter).shuffle(), 4, workers)

    whole, first, second = loader(), loader(), loader(1)
    expected = [batch.keys for _ in range(2) for batch in whole]
    seen = [batch.keys for batch in first] + [batch.keys for batch in islice(first, 3)]
    second.load_state_dict(first.state_dict())
    assert seen + [batch.keys for batch in second] == expected
    with pytest.raises(ValueError, match="from other data"):
        loader(jitter=False).load_state_dict(first.state_dict())


def test_a_grid_finds_every_box_that_touches():
    rng = np.random.default_rng(0)
    starts = rng.uniform(-200, 3000, (2000, 2))
    boxes = np.hstack((starts, starts + rng.lognormal(2, 1.5, (2000, 2)))).astype(np.float32)
    grid = BoxGrid(boxes)
    for box in boxes[:200]:
        touching = np.flatnonzero((boxes[:, :2] <= box[2:]).all(axis=1) & (boxes[:, 2:] >= box[:2]).all(axis=1))
        assert np.isin(touching, grid.near(box.tolist())).all()
    assert len(grid.near((500, 700, 540, 730))) < 100


@pytest.fixture(scope="module")
def diagonal(tmp_path_factory):
    """A thin object whose box covers much that its mask does not."""
    rows, columns = np.indices((90, 150))
    mask = abs(rows - 0.6 * columns) < 2
    item = ImageWithBoxes(texture(90, 150), BoxTarget([[0, 0, 150, 90]], [0], (90, 150), masks=[mask]), key="a")
    return hfvision.stream(hfvision.write([item], tmp_path_factory.mktemp("diagonal"), classes=["road"]))


def test_jitter_moves_no_window_off_the_mask(diagonal):
    shows_mask = [len(tile.target) > 0 for tile in diagonal.tile(30, 0, 0, keep_empty=0)]
    assert 0 < sum(shows_mask) < len(shows_mask)
    tiles = diagonal.tile(30, 0, 0, keep_empty=0, jitter=True)
    for epoch in range(12):
        assert all(len(tile.target) for tile, shown in zip(tiles.at_epoch(epoch), shows_mask, strict=True) if shown)


def test_a_filter_drops_the_tiles_that_have_only_a_box(diagonal):
    tiles = diagonal.tile(30, 0, 0, keep_empty=0)
    filtered = tiles.filter(lambda info: len(info["boxes"]))
    assert [tile.key for tile in filtered] == [tile.key for tile in tiles if len(tile.target)]


def test_a_tile_cuts_a_pillow_image_among_the_extras():
    parts = np.arange(40 * 70, dtype=np.uint8).reshape(40, 70)
    target = BoxTarget([[35, 5, 60, 30]], [0], (40, 70), extras={"parts": PIL.Image.fromarray(parts)})
    tile = slice_item(ImageWithBoxes(texture(40, 70), target), Window(4, 30, 32, 36), 0.1)
    assert np.array_equal(tile.extras["parts"], parts[4:36, 30:66])
