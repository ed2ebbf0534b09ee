"""Items and random pipelines for the tests of transforms."""

import numpy as np

from hfvision import BoxTarget, ImageWithBoxes
from hfvision import transforms as T
from hfvision.items.masks import Polygons, RunLengths
from tests.support.coco import string_rle
from tests.support.images import texture


def item_of(pixels, boxes=(), masks=None):
    """The label of each object is its position."""
    return ImageWithBoxes(pixels, BoxTarget(boxes, range(len(boxes)), pixels.shape[:2], masks=masks), key="scene")


def textured_item(rng, count=6):
    height, width = int(rng.integers(70, 110)), int(rng.integers(120, 170))
    corners = np.sort(rng.random((count, 2, 2)) * (width, height), axis=1)
    return item_of(texture(height, width, int(rng.integers(1000)), grain=16), corners.reshape(count, 4))


def painted_item(rng, with_masks):
    """Object i is an L painted into channel i. Its mask is a polygon, an RLE or a bitmap."""
    size = int(rng.integers(110, 140)), int(rng.integers(160, 200))
    pixels, boxes, shapes = np.zeros((*size, 3), np.uint8), [], []
    for channel in range(3):
        x, y = int(rng.integers(size[1] - 70)), int(rng.integers(size[0] - 50))
        pixels[y : y + 50, x : x + 25, channel] = pixels[y + 30 : y + 50, x : x + 70, channel] = 255
        boxes.append((x, y, x + 70, y + 50))
        mask = pixels[..., channel] // 255
        ring = np.array([(0, 0), (25, 0), (25, 30), (70, 30), (70, 50), (0, 50)]) + np.array((x, y))
        bitmap = item_of(pixels, boxes[:1], mask[None]).target.shapes[0]
        shapes.append((Polygons.from_coco([ring.ravel()]), RunLengths(string_rle(mask)["counts"]), bitmap)[channel])
    return item_of(pixels, boxes, shapes if with_masks else None)


def random_geometry(rng, fill=0):
    size = int(rng.integers(80, 150)), int(rng.integers(80, 150))
    return [
        T.Resize(size),
        T.Resize(size[0], max_size=size[0] + 30),
        T.RandomResizedCrop(size, scale=(0.4, 1)),
        T.RandomHorizontalFlip(0.7),
        T.RandomAffine(50, translate=(0.2, 0.1), scale=(0.8, 1.3), shear=(-10, 15, -5, 10), fill=fill),
        T.RandomAffine(0, translate=(0.3, 0.3), fill=fill),
        T.RandomAffine((10, 30), center=(20, 45), fill=fill),
    ][rng.integers(7)]


def random_steps(rng, color=False):
    def step():
        if color and rng.random() < 0.35:
            return T.ColorJitter(0.4, 0.4, 0.4, 0.1)
        return random_geometry(rng, fill=rng.integers(256, size=3).tolist() if color else 0)

    return [step() for _ in range(rng.integers(1, 5))]
