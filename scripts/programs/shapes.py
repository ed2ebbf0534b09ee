"""Generates a small COCO-format dataset of coloured shapes on a textured ground."""

import json
from pathlib import Path

import cv2
import numpy as np

CORNERS = {"triangle": 3, "diamond": 4, "disc": 24}


def write_dataset(folder: Path, counts: dict[str, int]) -> None:
    """`counts` gives the number of images for each split's folder, such as {"train": 64}."""
    rng = np.random.default_rng(0)
    categories = [{"id": number, "name": name} for number, name in enumerate(CORNERS, 1)]
    for split, count in counts.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for image_id in range(count):
            height, width = int(rng.integers(360, 480)), int(rng.integers(500, 640))
            ground = cv2.resize(rng.uniform(40, 130, (5, 7, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
            pixels = (ground + rng.normal(0, 6, (height, width, 1))).clip(0, 255).astype(np.uint8)
            for _ in range(rng.integers(1, 5)):
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **_paint_shape(pixels, rng)})
            cv2.imwrite(str(folder / split / f"{image_id:04d}.jpg"), pixels)
            images.append({"id": image_id, "file_name": f"{image_id:04d}.jpg", "height": height, "width": width})
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "annotations.json").write_text(json.dumps(document))


def _paint_shape(pixels: np.ndarray, rng: np.random.Generator) -> dict:
    kind = int(rng.integers(len(CORNERS)))
    radius = rng.uniform(35, 85)
    centre = rng.uniform(radius, np.array(pixels.shape[1::-1]) - radius)
    angles = np.linspace(0, 2 * np.pi, list(CORNERS.values())[kind], endpoint=False) - np.pi / 2
    ring = (centre + radius * np.column_stack((np.cos(angles), np.sin(angles)))).round().astype(np.int32)
    cv2.fillPoly(pixels, [ring], rng.uniform(130, 255, 3).tolist(), cv2.LINE_AA)
    bbox = [*ring.min(axis=0).tolist(), *np.ptp(ring, axis=0).tolist()]
    return {"category_id": kind + 1, "bbox": bbox, "segmentation": [ring.ravel().tolist()]}
