"""OpenCV by hand: threads that each make whole batches, straight into the batch's array.

It holds the files in memory and does not antialias, which favours it a little. A large JPEG is decoded at a reduced
scale where the crop allows it.
"""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

import cv2
import numpy as np
import torch
from contenders import Epoch, decode
from recipes import BATCH_SIZE, DEGREES, JITTER, Recipe, box_corners, moved_boxes

GRAY = np.array((0.299, 0.587, 0.114))
REDUCED = {2: cv2.IMREAD_REDUCED_COLOR_2, 4: cv2.IMREAD_REDUCED_COLOR_4, 8: cv2.IMREAD_REDUCED_COLOR_8}
LEAST_PIXELS_TO_REDUCE = 2**20


def opencv_epoch(
    recipe: Recipe, rows: list[dict], threads: int, keeps_pixels: bool = False, pinned: bool = False
) -> Epoch:
    corners, decoded = list(map(box_corners, rows)), cache(decode)
    seeds = np.random.SeedSequence(0)

    def make_batch(first: int, seed: np.random.SeedSequence) -> tuple:
        rng, boxes = np.random.default_rng(seed), []
        images = torch.empty((BATCH_SIZE, *recipe.size, 3), dtype=torch.uint8, pin_memory=pinned)
        for number, out in enumerate(images.numpy(), first):
            row = rows[number]
            start, shape = _random_crop(rng, row["height"], row["width"], recipe.scale)
            mirrored, degrees = int(rng.integers(2)), rng.uniform(-DEGREES, DEGREES) if recipe.heavy else 0
            factor = 1 if keeps_pixels else _reduction(row, shape, recipe.size)
            flags = REDUCED[factor] & ~cv2.IMREAD_COLOR | cv2.IMREAD_COLOR_RGB if factor > 1 else cv2.IMREAD_COLOR_RGB
            image = (decoded if keeps_pixels else decode)(row["image"]["bytes"], flags)
            (top, left), (bottom, right) = start // factor, (start + shape) // factor
            _draw(image[top:bottom, left:right], mirrored, degrees, out)
            if recipe.heavy:
                _jitter(rng, out)
            boxes.append(
                moved_boxes(corners[number], recipe.size, start, shape, mirrored, degrees) if recipe.boxes else ()
            )
        return images.permute(0, 3, 1, 2), boxes

    def epoch() -> Iterator[tuple]:
        firsts, before = range(0, len(rows), BATCH_SIZE), cv2.getNumThreads()
        cv2.setNumThreads(1)
        try:
            with ThreadPoolExecutor(threads) as pool:
                futures = (pool.submit(make_batch, first, *seeds.spawn(1)) for first in firsts)
                begun = deque(islice(futures, 2 * threads))  # as many as the other contenders make ahead
                while begun:
                    batch = begun.popleft().result()
                    begun.extend(islice(futures, 1))
                    yield batch
        finally:
            cv2.setNumThreads(before)

    return epoch


def _random_crop(rng: np.random.Generator, height: int, width: int, scale: tuple[float, float]) -> tuple:
    """Draw the (top, left) and the (height, width) of a crop, as torchvision does."""
    for _ in range(10):
        area, ratio = height * width * rng.uniform(*scale), math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            break
    shape = np.array((min(rows, height), min(columns, width)))
    return rng.integers((height, width) - shape + 1), shape


def _reduction(row: dict, shape: np.ndarray, size: tuple[int, int]) -> int:
    most = min(shape / size) if row["height"] * row["width"] >= LEAST_PIXELS_TO_REDUCE else 1
    return max((factor for factor in REDUCED if factor <= most), default=1)


def _draw(crop: np.ndarray, mirrored: int, degrees: float, out: np.ndarray) -> None:
    height, width = out.shape[:2]
    if not degrees:
        is_smaller = crop.size < out.size  # whichever has fewer pixels is flipped
        cv2.resize(cv2.flip(crop, 1) if mirrored and is_smaller else crop, (width, height), out)
        if mirrored and not is_smaller:
            cv2.flip(out, 1, out)
        return
    across = width / crop.shape[1] * (1 - 2 * mirrored)
    resize = np.array(((across, 0, width * mirrored), (0, height / crop.shape[0], 0), (0, 0, 1)))
    cv2.warpAffine(crop, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1) @ resize, (width, height), out)


def _jitter(rng: np.random.Generator, image: np.ndarray) -> None:
    """Apply brightness, contrast and saturation as one matrix."""
    brightness, contrast, saturation = rng.uniform(1 - JITTER, 1 + JITTER, 3)
    mean = GRAY @ cv2.mean(image[::4])[:3] * brightness
    matrix = (saturation * np.eye(3) + (1 - saturation) * GRAY) * brightness * contrast
    cv2.transform(image, np.column_stack((matrix, np.full(3, (1 - contrast) * mean))), image)
