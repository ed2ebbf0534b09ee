"""Compares random regions of TIFFs and slides, at every level, with what rasterio and OpenSlide read."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openslide
import rasterio

import hfvision

TILE, TILES_A_LEVEL = 200, 12


def tiles_of(path: Path, level: int) -> Iterator[tuple[hfvision.Item, hfvision.Window]]:
    """Each with its window in the pixels of the level."""
    images = hfvision.stream(path, pixels="native")
    windows = hfvision.prepare_sahi_split(images[0].level_sizes[level], TILE).crop_windows
    tiles = images.tile(TILE, level=level)
    for number in np.random.default_rng(0).permutation(len(windows))[:TILES_A_LEVEL]:
        yield tiles[number], windows[number]


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    return 0 if np.array_equal(ours, theirs, equal_nan=True) else np.abs(ours.astype(float) - theirs).max()


def against_rasterio(path: Path, level: int) -> float:
    worst = 0.0
    with rasterio.open(path, **{"overview_level": level - 1} if level else {}) as file:
        for tile, (top, left, height, width) in tiles_of(path, level):
            window = rasterio.windows.Window(left, top, width, height)
            worst = max(worst, difference(tile.image, np.moveaxis(file.read(window=window), 0, -1)))
            if not file.transform.is_identity:
                np.testing.assert_allclose(tile.georeference.transform, file.window_transform(window)[:6])
            np.testing.assert_equal(tile.nodata, file.nodata)
    return worst


def against_openslide(path: Path, level: int) -> float:
    """OpenSlide interpolates a region that begins between two pixels of a level, so those are cut from its corner."""
    worst, slide = 0.0, openslide.OpenSlide(path)
    for tile, window in tiles_of(path, level):
        corner = (0, 0) if level else (window.left, window.top)
        size = (window.right - corner[0], window.bottom - corner[1])
        region = np.asarray(slide.read_region(corner, level, size))[-window.height :, -window.width :, :3]
        worst = max(worst, difference(tile.image, region))
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    for path in parser.parse_args().files:
        try:
            (item,) = hfvision.stream(path, pixels="native")
            compare = against_openslide if path.suffix == ".svs" or path.suffix == ".tiff" else against_rasterio
            worst = [compare(path, level) for level in range(len(item.level_sizes))]
            print(f"{path.name}: largest difference at each level {worst}, {compare.__name__.replace('_', ' ')}")
        except hfvision.DataError as error:
            print(f"{path.name}: refused: {error}")
