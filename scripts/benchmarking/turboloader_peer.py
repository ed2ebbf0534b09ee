"""TurboLoader, whose C++ threads decode only a crop's rows and columns. It has no boxes, and one scale of crops.

Its batches are float32 from 0 to 1, since it gives no other kind from JPEGs. They are not converted.
"""

import io
import tarfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
import turboloader
from contenders import Epoch
from recipes import BATCH_SIZE, CLASSIFICATION


def turboloader_epoch(rows: list[dict], path: Path, threads: int) -> Epoch:
    with tarfile.open(path, "w") as tar:
        for number, row in enumerate(rows):
            member = tarfile.TarInfo(f"{number:06d}.jpg")
            member.size = len(row["image"]["bytes"])
            tar.addfile(member, io.BytesIO(row["image"]["bytes"]))
    options = {"image_size": CLASSIFICATION.size, "train_aug": True, "output_format": "numpy_chw"}
    loader, epochs = turboloader.DataLoader(str(path), BATCH_SIZE, threads, **options), count()

    def epoch() -> Iterator[tuple]:
        loader.set_epoch(next(epochs))
        for images, _ in loader:
            yield torch.from_numpy(images), [()] * len(images)

    return epoch
