import multiprocessing
import sys
import time

import numpy as np
import pytest
import torch

import hfvision
from hfvision import Loader
from hfvision import transforms as T
from tests.support.batches import keys
from tests.support.processes import run_python

AUGMENT = T.Compose([T.RandomResizedCrop((24, 36)), T.RandomAffine(10), T.ColorJitter(0.3, 0.3)])


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, split="train")


@pytest.fixture
def augmented(stream):
    return stream.shuffle(seed=0).map(AUGMENT)


def snapshot(batch):
    targets = [{name: value.numpy().tobytes() for name, value in target.items()} for target in batch.targets]
    return batch.keys, batch.images.numpy().tobytes(), targets


def epoch(loader):
    return [snapshot(batch) for batch in loader]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_batch_holds_its_items_padded_right_and_bottom(stream, num_workers):
    stream = stream.repeat(3).shuffle()  # so that buffers are reused, by batches of other sizes
    loader, items = Loader(stream, 4, num_workers), iter(stream)
    assert [len(batch) for batch in Loader(stream, 4)] == [4] * 17 + [1] and len(loader) == 18
    for batch in loader:
        assert batch.images.dtype == torch.uint8 and batch.images.is_contiguous(memory_format=torch.channels_last)
        assert list(batch.images.shape[2:]) == batch.sizes.amax(dim=0).tolist() and batch.valid.all()
        for i, (image, target) in enumerate(zip(batch.images, batch.targets, strict=True)):
            item = next(items)
            padding = (0, 0), (0, image.shape[1] - item.size[0]), (0, image.shape[2] - item.size[1])
            assert (batch.keys[i], batch.image_ids[i], tuple(batch.sizes[i])) == (item.key, item.image_id, item.size)
            assert np.array_equal(image, np.pad(item.image.transpose(2, 0, 1), padding))
            assert np.array_equal(target["masks"], np.pad(item.target.masks, padding))
            assert np.array_equal(target["id"], item.target.extras["id"])
            for name in ("boxes", "labels", "area", "iscrowd"):
                assert np.array_equal(target[name], getattr(item.target, name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1, "prefetch_factor": 1},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": False},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
        {"num_workers": 1, "multiprocessing_context": "forkserver"},
    ],
    ids=str,
)
def test_batches_differ_by_epoch_and_not_by_workers(augmented, options):
    alone, shared = Loader(augmented, 3), Loader(augmented, 3, **options)
    first, second = epoch(alone), epoch(alone)
    assert [epoch(shared), epoch(shared)] == [first, second]
    assert first[0][0] != second[0][0]


def test_draws_differ_by_epoch_without_a_shuffle(stream):
    loader = Loader(stream.map(AUGMENT), 1)
    assert len({images for _ in range(2) for _, images, _ in epoch(loader)}) == 46


def test_the_epoch_moves_on_with_its_last_batch_and_can_be_set(augmented):
    loader = Loader(augmented, 8)
    next(iter(loader))
    assert loader.epoch == 0
    batches = iter(loader)
    first = [snapshot(next(batches)) for _ in range(len(loader))]
    assert loader.epoch == 1 and epoch(loader) != first
    loader.sampler.set_epoch(0)
    assert epoch(loader) == first


def test_buffers_are_reused(augmented):
    assert len({batch.images.data_ptr() for batch in Loader(augmented.repeat(4), 2, 2)}) <= 7


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch.images,
        lambda batch: batch.images[1, 0].detach().numpy()[2:],
        lambda batch: batch.targets[0]["masks"],
    ],
)
def test_what_the_user_keeps_is_never_overwritten(augmented, keep):
    loader = Loader(augmented.repeat(2), 2, 2)
    kept = [(part := keep(batch), np.asarray(part).copy()) for _ in range(2) for batch in loader]
    del loader
    assert all(np.array_equal(part, copy) for part, copy in kept)


def test_passes_that_are_broken_off_or_overlap_stay_right(augmented):
    expected, loader = epoch(Loader(augmented, 2)), Loader(augmented, 2, 2)
    for _ in range(8):
        loader.set_epoch(0)
        assert snapshot(next(iter(loader))) == expected[0]
    loader.set_epoch(0)
    assert [(snapshot(a), snapshot(b)) for a, b in zip(loader, loader, strict=True)] == [(e, e) for e in expected]


def test_ranks_share_each_step_and_mark_their_padding(augmented):
    ranks = [Loader(augmented, 2, rank=rank, world_size=3) for rank in range(3)]
    for whole, *parts in zip(Loader(augmented, 6), *ranks, strict=True):
        shared = {key: image for b in parts for key, image, ok in zip(b.keys, b.images, b.valid, strict=True) if ok}
        assert sum(int(part.valid.sum()) for part in parts) == len(whole)
        assert torch.equal(torch.stack([shared[key] for key in whole.keys]), whole.images)
    assert [part.valid.tolist() for part in parts] == [[True, True], [True, True], [True, False]]
    assert len(Loader(augmented, 2, rank=0, world_size=3, drop_last=True)) == 3


def test_rank_and_world_size_come_from_torch_distributed(stream, monkeypatch):
    early = Loader(stream, 2)
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 4}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert next(iter(Loader(stream, 2))).image_ids == next(iter(early)).image_ids == [3, 4] and len(early) == 3


def test_normalize(augmented):
    mean, std = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)
    raw, normalized = (next(iter(Loader(augmented, 3, normalize=n, device="cpu"))) for n in (None, (mean, std)))
    expected = (raw.images.permute(0, 2, 3, 1) / 255 - torch.tensor(mean)) / torch.tensor(std)
    torch.testing.assert_close(normalized.images.permute(0, 2, 3, 1), expected)
    with pytest.raises(ValueError, match="without normalize"):
        normalized.to_torchvision()


def test_to_moves_every_tensor(augmented):
    batch = next(iter(Loader(augmented, 3))).to("meta")
    assert all(tensor.is_meta for tensor in (batch.images, batch.sizes, batch.valid, *batch.targets[1].values()))


def test_to_torchvision_unpads_scales_and_counts_labels_from_one(stream):
    items = [stream[i] for i in range(5)]
    for item, image, target in zip(items, *hfvision.collate(items).to_torchvision(crowds=True), strict=True):
        np.testing.assert_allclose(image.permute(1, 2, 0), item.image / 255, atol=1e-6)
        assert np.array_equal(target["labels"], item.target.labels + 1)
        assert np.array_equal(target["masks"], item.target.masks)


def test_a_stock_dataloader_gives_the_batches_of_a_fixed_epoch(augmented):
    stock = torch.utils.data.DataLoader(augmented.at_epoch(0), 5, num_workers=2, collate_fn=hfvision.collate)
    assert epoch(stock) == epoch(stock) == epoch(Loader(augmented, 5))


def test_items_with_and_without_masks_do_not_share_a_batch(stream):
    with pytest.raises(ValueError, match=r"000002\.jpg' is .*masks"):
        hfvision.collate([stream[0].replace(target=stream[0].target.replace(masks=None)), stream[1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"multiprocessing_context": "frok"}, "multiprocessing_context 'frok'. Did you mean 'fork'"),
        ({"timeout": -1}, "timeout"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 1}, "world_size"),
        ({"batch_size": 24, "drop_last": True}, "do not fill one step"),
        ({"normalize": ((124, 116, 104), (58, 57, 57))}, "scale of 0 to 1"),
    ],
)
def test_bad_arguments_are_named(stream, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(stream, **{"batch_size": 2} | options)


@pytest.mark.parametrize(("mean", "std"), [(0.5, (0.1, 0.2, 0.4)), ((0.1, 0.2, 0.4), 0.5)])
def test_normalize_takes_one_number_beside_one_for_each_channel(augmented, mean, std):
    plain = Loader(augmented, 2).batch_at(0, 0).images.numpy() / 255
    normalized = Loader(augmented, 2, normalize=(mean, std)).batch_at(0, 0).images.numpy()
    assert np.allclose(normalized, (plain - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1)), atol=1e-5)


@pytest.mark.slow
def test_few_file_descriptors_two_loaders_and_a_parent_that_used_opencv_threads(shard_dir, tmp_path):
    code = """
        import multiprocessing, resource, sys, cv2, numpy as np, torch, hfvision

        multiprocessing.set_start_method("fork")
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        cv2.setNumThreads(4)
        cv2.resize(np.zeros((2000, 2000, 3), np.uint8), (3000, 3000))
        stream = hfvision.stream(sys.argv[1], "train").repeat(30).shuffle()
        kept = list(zip(hfvision.Loader(stream, 4, 2), hfvision.Loader(stream, 4, 2)))
        for (first, second), expected in zip(kept, hfvision.Loader(stream, 4), strict=True):
            assert torch.equal(first.images, expected.images) and torch.equal(second.images, expected.images)
        print(len(kept), cv2.getNumThreads())
    """
    assert run_python(tmp_path, code, shard_dir).stdout.split() == ["173", "4"]


def test_tiles_and_workers_in_a_python_without_memfd_create(shard_dir, monkeypatch):
    """As conda's is."""
    monkeypatch.delattr("os.memfd_create", raising=False)
    tiles = hfvision.stream(shard_dir, "validation").tile(24)
    assert [key for batch in Loader(tiles, 8, 1) for key in batch.keys] == [tile.key for tile in tiles]


def test_a_batch_stays_as_it_is_in_a_forked_process(shard_dir):
    def compare_later(batch, expected, may_go_on):
        may_go_on.wait(60)
        sys.exit(batch.images.numpy().tobytes() != expected)

    fork = multiprocessing.get_context("fork")
    batches, may_go_on = iter(hfvision.Loader(hfvision.stream(shard_dir, "train").map(AUGMENT), 1, 1)), fork.Event()
    batch = next(batches)
    child = fork.Process(target=compare_later, args=(batch, batch.images.numpy().tobytes(), may_go_on))
    child.start()
    del batch
    assert sum(1 for _ in batches) == 22
    may_go_on.set()
    child.join()
    assert child.exitcode == 0


def test_a_stream_that_is_assigned_reaches_running_workers(shard_dir):
    loader = hfvision.Loader(hfvision.stream(shard_dir, "train"), 4, 1)
    assert len(keys(loader)) == 23
    loader.stream = validation = hfvision.stream(shard_dir, "val")
    assert keys(loader) == [item.key for item in validation]
    assert loader.state_dict() == hfvision.Loader(validation, 4).state_dict() | {"epoch": 2, "steps": 8}


def doze(item):
    time.sleep(0.01)
    return item


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_name_each_step(shard_dir, workers):
    loader = Loader(hfvision.stream(shard_dir, "validation").map(T.Compose([T.Resize(20), doze])), 3, workers)
    list(loader)
    seconds = loader.stats["step_seconds"]
    assert seconds.keys() == {"Resize", "doze"}
    assert 6 * 0.01 <= seconds["doze"] <= loader.stats["plan_seconds"]
