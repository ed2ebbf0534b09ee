"""`collate` in the workers of a stock DataLoader reuses its memory, but never while a tensor shows it."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hfvision
from tests.support.images import texture


def items(count=60):
    """The images grow, so that a later batch needs a larger buffer."""
    made = []
    for number in range(count):
        size = 110 + 40 * (number // 40), 170
        masks = np.zeros((1, *size), bool)
        masks[0, number : number + 9, 4:30] = True
        target = hfvision.BoxTarget([[4, number, 30, number + 9]], [number], size, masks=masks)
        depth = np.full(size, number + 0.5, np.float32)
        made.append(hfvision.ImageWithBoxes(texture(*size) + number, target, key=str(number), rasters={"depth": depth}))
    return made


def values(batch):
    return batch.images, batch.targets, batch.rasters, batch.sizes, batch.valid


def loader(workers, collate=hfvision.collate):
    return DataLoader(items(), 2, num_workers=workers, collate_fn=collate)


@pytest.fixture(params=["file_descriptor", "file_system"])
def any_sharing(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield
    torch.multiprocessing.set_sharing_strategy(before)


@pytest.mark.usefixtures("any_sharing")
def test_batches_that_are_all_kept_equal_those_of_one_process():
    kept, expected = list(loader(2)), list(loader(0))
    torch.testing.assert_close(list(map(values, kept)), list(map(values, expected)), rtol=0, atol=0)
    assert [batch.keys for batch in kept] == [batch.keys for batch in expected]


def last_row(samples):
    return hfvision.collate(samples).images[1, :, -1]


def test_a_view_keeps_its_pixels_while_other_buffers_are_used_again():
    files, kept = set(), {}
    for step, (row, expected) in enumerate(zip(loader(1, last_row), loader(0, last_row), strict=True)):
        assert torch.equal(row, expected)
        files.add(os.fstat(row.untyped_storage()._get_shared_fd()).st_ino)
        if step in (2, 11):
            kept[step] = row.numpy(), expected.numpy()
    np.testing.assert_equal(*zip(*kept.values(), strict=True))
    assert len(files) < 20  # for 30 batches


def with_additions(samples):
    batch = hfvision.collate(samples)
    batch.halves = torch.ones(2, dtype=torch.bfloat16)
    batch.targets = torch.tensor([[3.0, 1.0]]).T
    return batch


def test_a_batch_arrives_with_what_a_user_has_put_on_it():
    batch = next(iter(loader(1, with_additions)))
    assert (batch.halves.dtype, batch.halves.tolist()) == (torch.bfloat16, [1, 1])
    assert batch.targets.tolist() == [[3], [1]]
