"""Generated sets of images that are larger than their tiles."""

import json

import numpy as np

import hfvision
from tests.support.images import encode, save, texture


def write_scenes(root, sizes, objects=3, paint=lambda size, number: texture(*size, number), codec="PNG"):
    """A COCO folder. The objects are triangles of up to 30 pixels."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number, size in enumerate(sizes):
        save(root / f"{number}.png", encode(paint(size, number), codec, compress_level=1))
        images.append({"id": number, "file_name": f"{number}.png"})
        for ring in rng.random((objects, 1, 2)) * np.subtract(size[::-1], 30) + rng.random((objects, 3, 2)) * 30:
            annotations.append(
                {"image_id": number, "category_id": len(annotations) % 2, "segmentation": [ring.ravel().tolist()]}
            )
    categories = [{"id": 0, "name": "ship"}, {"id": 1, "name": "plane"}]
    save(root / "all.json", json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return root


def scene_stream(root, sizes, objects=3, **options):
    data = write_scenes(root / "data", sizes, objects)
    return hfvision.stream(hfvision.build("coco_segmentation", data, root / "out", progress=False, **options))
