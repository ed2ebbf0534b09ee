"""What needs Linux has a way for other systems beside it."""

import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader

import hfvision
from hfvision import transforms as T
from hfvision.loader import dataloader_buffers
from hfvision.storage import disk_cache
from hfvision.streams import pixel_cache, shared_memory
from hfvision.writer import write
from tests.support.images import texture


def batches(out):
    target = hfvision.BoxTarget([[5, 9, 120, 70]], [0], (150, 230))
    items = [hfvision.ImageWithBoxes(texture(150, 230) + number, target, key=str(number)) for number in range(4)]
    stream = hfvision.stream(hfvision.write(items, out, classes=["owl"], progress=False))
    pipelines = stream.tile(100).shuffle(), stream.cache("4MB").map(T.Mosaic(64))
    loaders = [hfvision.Loader(pipeline, 4, num_workers=2) for pipeline in pipelines]
    loaders.append(DataLoader(stream, 2, num_workers=1, collate_fn=hfvision.collate))
    return [batch.images.clone() for loader in loaders for batch in loader]


def test_batches_are_the_same_without_the_calls_of_linux(tmp_path, monkeypatch):
    expected = batches(tmp_path / "linux")
    for module in (shared_memory, pixel_cache, write, dataloader_buffers):
        monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": "darwin"}))
    monkeypatch.setattr(
        shared_memory, "_libc", SimpleNamespace(**{n: getattr(shared_memory._libc, n) for n in ("mmap", "munmap")})
    )
    monkeypatch.setattr(disk_cache, "_MOUNTS", Path(tmp_path, "none"))
    monkeypatch.delattr(mmap, "MADV_REMOVE")
    monkeypatch.delattr(os, "posix_fallocate")
    torch.testing.assert_close(batches(tmp_path / "other"), expected)
