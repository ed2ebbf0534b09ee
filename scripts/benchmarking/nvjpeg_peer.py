"""torchvision's nvJPEG decoder for a whole batch, then its crop and flip on the GPU. It has no workers and no boxes."""

from collections.abc import Iterator
from functools import cache

import torch
from contenders import Epoch
from recipes import BATCH_SIZE, Recipe
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2


def nvjpeg_epoch(recipe: Recipe, rows: list[dict]) -> Epoch:
    as_tensor = cache(lambda data: torch.frombuffer(bytearray(data), dtype=torch.uint8))
    files = [as_tensor(row["image"]["bytes"]) for row in rows]
    augment = v2.Compose([v2.RandomResizedCrop(recipe.size, recipe.scale), v2.RandomHorizontalFlip()])

    def epoch() -> Iterator[tuple]:
        for first in range(0, len(files), BATCH_SIZE):
            images = decode_jpeg(files[first : first + BATCH_SIZE], ImageReadMode.RGB, device="cuda")
            yield torch.stack([augment(image) for image in images]), [()] * len(images)

    return epoch
