"""The slides workload: shuffled tiles of one large file of JPEG chunks, read where it lies."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import contenders
import cv2
import numpy as np
import openslide
import rasterio
import tifffile
import torch
from scene_workloads import grainy

import hfvision

SLIDE, CHUNK, TILE, BATCH = (15_000, 20_000), 240, 256, 32  # Aperio's chunks have that side
TILES_PER_SAMPLE = 4
PICTURES = 50


def slides(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    rows = contenders.first_rows("coco_detection", data_dir, PICTURES) if data_dir else []
    pictures = [contenders.decode(row["image"]["bytes"]) for row in rows] or [grainy((CHUNK, CHUNK))]
    _write_slide(path := folder / "slide.svs", pictures)
    tiles = hfvision.stream(path).tile(TILE, 0)
    tiles = tiles.select(np.random.default_rng(0).integers(len(tiles), size=samples * TILES_PER_SAMPLE))
    windows = [tile.window for tile in tiles]
    readers = {"OpenSlide": _by_openslide, "rasterio": _by_rasterio}
    return contenders.Workload(
        {"hfvision": contenders.our_epoch(tiles, BATCH, workers)},
        {
            name: contenders.peer_epoch(_Tiles(partial(read, path), windows), BATCH, workers, contenders.collate_boxes)
            for name, read in readers.items()
        },
        len(windows),
        (TILE, TILE),
    )


class _Tiles(torch.utils.data.Dataset):
    def __init__(self, read: Callable[[hfvision.Window], np.ndarray], windows: Sequence[hfvision.Window]) -> None:
        self._read, self._windows = read, windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, number: int) -> tuple:
        return torch.from_numpy(self._read(self._windows[number])), ()


# Each worker opens the file once. Both libraries keep 32 MB of decoded chunks, a small part of the slide.
os.environ["GDAL_CACHEMAX"] = "32"
warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
_open_slide, _open_raster = cache(openslide.OpenSlide), cache(rasterio.open)


def _by_openslide(path: Path, window: hfvision.Window) -> np.ndarray:
    region = _open_slide(path).read_region((window.left, window.top), 0, (TILE, TILE))
    return cv2.cvtColor(np.asarray(region), cv2.COLOR_RGBA2RGB)


def _by_rasterio(path: Path, window: hfvision.Window) -> np.ndarray:
    pixels = np.empty((TILE, TILE, 3), np.uint8)
    _open_raster(path).read(
        window=rasterio.windows.Window(window.left, window.top, TILE, TILE), out=pixels.transpose(2, 0, 1)
    )
    return pixels


def _write_slide(path: Path, pictures: Sequence[np.ndarray]) -> None:
    chunks = cycle(cv2.resize(picture, (CHUNK, CHUNK)) for picture in pictures)
    settings = {"tile": (CHUNK, CHUNK), "compression": "jpeg", "compressionargs": {"level": 75}, "metadata": None}
    description = "Aperio Image Library\r\ngenerated|MPP = 0.5"
    tifffile.imwrite(path, chunks, shape=(*SLIDE, 3), dtype="uint8", description=description, **settings)
