"""MNIST with a padded crop, in batches of 256, where the time is all in Python."""

import gzip
import struct
from dataclasses import dataclass
from pathlib import Path

import contenders
import cv2
import numpy as np
import torch
from torchvision.transforms import v2

import hfvision
from hfvision import transforms as T

SIDE, PADDING, BATCH_SIZE = 28, 4, 256
DIGITS_PER_SAMPLE = 64  # a digit takes a fraction of the time of a photograph


def digits(data_dir: Path | None, folder: Path, samples: int, workers: int) -> contenders.Workload:
    stream = hfvision.stream(
        hfvision.build("mnist", data_dir or _generated(folder), folder / "out", splits="test", progress=False)
    )
    stream = stream.repeat(max(round(samples * DIGITS_PER_SAMPLE / len(stream)), 1))
    images = torch.from_numpy(np.stack([item.image[..., 0] for item in stream]))
    in_memory = _InMemory(images, [int(item.target) for item in stream], v2.RandomCrop(SIDE, PADDING))
    loader = hfvision.Loader(stream.shuffle(seed=0).map(T.RandomCrop(SIDE, PADDING)), BATCH_SIZE, workers)
    peer = contenders.peer_epoch(in_memory, BATCH_SIZE, workers, _collate)
    return contenders.Workload(
        {"hfvision": lambda: ((batch.images, [()] * len(batch)) for batch in loader)},
        {"torchvision in memory, v2": peer},
        len(stream),
        (SIDE, SIDE),
    )


@dataclass
class _InMemory(torch.utils.data.Dataset):
    """As torchvision's MNIST, but without its way through Pillow, which is slower."""

    images: torch.Tensor
    labels: list[int]
    augment: v2.Transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.augment(self.images[index, None]), self.labels[index]


def _collate(samples: list[tuple]) -> tuple:
    images, labels = torch.utils.data.default_collate(samples)
    return images.expand(-1, 3, -1, -1), [()] * len(images), labels


def _generated(folder: Path) -> Path:
    rng, images = np.random.default_rng(0), np.zeros((2000, SIDE, SIDE), np.uint8)
    for image in images:
        cv2.polylines(image, [rng.integers(4, 24, (4, 2))], False, 255, 2, cv2.LINE_AA)
    (folder / "digits").mkdir()
    for name, array in (("images-idx3", images), ("labels-idx1", rng.integers(10, size=len(images), dtype=np.uint8))):
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / f"digits/t10k-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return folder / "digits"
