"""Draws docs/images/tiles.jpg: a generated scene with its tile windows, beside the tiles."""

import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from shapes import write_dataset

import hfvision

OUT = Path(__file__).parents[2] / "docs/images/tiles.jpg"


def picture(scenes: hfvision.Stream) -> np.ndarray:
    scene = max(scenes, key=lambda item: len(item.target))
    split = hfvision.prepare_sahi_split(scene, size=256, overlap=0.2)
    windows = [window.xyxy for window in split.crop_windows]
    whole = hfvision.draw_bounding_boxes(hfvision.draw_item(scene), windows, colors="white")
    columns = len({window.left for window in split.crop_windows})
    tiles = hfvision.draw_grid(split.crop(scene), columns, padding=8)
    spare = len(tiles) - len(whole)
    return np.hstack((np.pad(whole, ((spare // 2, spare - spare // 2), (8, 24), (0, 0)), constant_values=255), tiles))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder, "shapes"), {"train": 8})
        shards = hfvision.build("coco_detection", Path(folder, "shapes"), Path(folder, "shards"), progress=False)
        PIL.Image.fromarray(picture(hfvision.stream(shards, "train"))).save(OUT, quality=80)
