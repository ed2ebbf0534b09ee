import gc
import multiprocessing
import os
import threading
import time
from functools import partial
from itertools import takewhile

import numpy as np
import pytest
import torch
import transformers

import hfvision
from hfvision import Loader
from hfvision import transforms as T
from hfvision.loader import device as devices
from hfvision.loader import transfer
from hfvision.loader.batch_maker import HostBatch, PackedBatch
from hfvision.loader.collate import sample_fields, write_pending
from hfvision.loader.device import Normalization
from hfvision.loader.transfer import Transfer
from hfvision.loader.worker_buffers import PinnedSlots
from hfvision.streams.shared_memory import SharedSlots
from tests.support.batches import AUGMENT, keys, steps
from tests.support.gpu import needs_cuda

NORMALIZE = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)
CONVERSIONS = [
    lambda batch: batch.to_transformers(transformers.DetrImageProcessor()),
    lambda batch: batch.to_transformers(transformers.Mask2FormerImageProcessor()),
    lambda batch: batch.to_torchvision(),
    lambda batch: batch.to_ultralytics(),
]


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "train").repeat(4).shuffle().map(AUGMENT)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_batches_arrive_whole_and_stay_so(stream, device):
    kept = list(Loader(stream, 4, 2, device=device))
    assert all(t.device.type == device for b in kept for t in (b.images, b.valid, b.sizes, *b.targets[0].values()))
    assert steps([batch.to("cpu") for batch in kept]) == steps(Loader(stream, 4))


@needs_cuda
@pytest.mark.parametrize("render", ["workers", "device"])
def test_a_busy_device_gets_each_batch_before_its_memory_is_reused(shard_dir, render):
    stream = hfvision.stream(shard_dir, "train").repeat(20).shuffle().map(T.RandomResizedCrop((300, 500)))

    def tensors(batch):
        return [batch.images, *(torch.cat([target[name] for target in batch.targets]) for name in ("masks", "boxes"))]

    expected = [[part.cpu() for part in tensors(batch)] for batch in Loader(stream, 4, device="cuda", render=render)]
    found, matrix = [], torch.rand(4096, 4096, device="cuda")
    loader = Loader(stream, 4, 2, device="cuda", render=render)  # named, since its end waits for the GPU
    for batch in loader:
        for _ in range(8):  # the host runs far ahead of these, and drops each batch before the GPU has read it
            matrix @ matrix
        found.append([part.clone() for part in tensors(batch)])
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def waits_for_the_gpu(work):
    """CUDA queues about a thousand kernels, so `work` must launch fewer."""
    for _ in range(2):  # loading kernels and taking new memory may wait
        work()
    torch.cuda._sleep(3 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    work()
    has_waited = busy.query()
    busy.synchronize()
    return has_waited


@needs_cuda
@pytest.mark.parametrize("render", ["workers", "device"])
@pytest.mark.parametrize("normalize", [None, NORMALIZE])
def test_no_step_waits_for_the_gpu(stream, render, normalize):
    loader = Loader(stream, 8, 2, device="cuda", render=render, normalize=normalize)
    assert not waits_for_the_gpu(lambda: sum(map(len, loader)))


@needs_cuda
@pytest.mark.parametrize("convert", CONVERSIONS)
def test_model_inputs_on_a_gpu_equal_those_on_the_host_and_wait_for_nothing(shard_dir, convert):
    stream = hfvision.stream(shard_dir, "train")
    on_host, on_gpu = (next(iter(Loader(stream, 8, device=device))) for device in ("cpu", "cuda"))
    torch.testing.assert_close(tensors_in(convert(on_gpu)), tensors_in(convert(on_host)), check_device=False)
    assert not waits_for_the_gpu(lambda: convert(on_gpu))
    assert waits_for_the_gpu(lambda: on_gpu.sizes.tolist())


@needs_cuda
def test_a_stock_dataloader_pins_the_batches_of_collate(stream):
    stream = stream.at_epoch(0)
    loader = torch.utils.data.DataLoader(stream, 4, num_workers=2, collate_fn=hfvision.collate, pin_memory=True)
    sent = [(batch.images.is_pinned(), batch.to("cuda", non_blocking=True)) for batch in loader]
    assert all(is_pinned for is_pinned, _ in sent)
    assert steps([batch.to("cpu") for _, batch in sent]) == steps(Loader(stream, 4))


@needs_cuda
def test_workers_can_be_forked_while_batches_are_on_their_way(stream):
    options = {"device": "cuda", "persistent_workers": False}
    for batch, expected in zip(Loader(stream, 32, 2, **options), Loader(stream, 32), strict=True):
        inner = next(iter(Loader(stream, 32, 1, **options)))
        assert steps([batch.to("cpu")]) == steps([expected]) and inner.images.is_cuda


@needs_cuda
def test_buffers_are_pinned_as_they_grow_and_a_refusal_harms_nothing():
    slots = SharedSlots.create(2)
    pinned, rival = PinnedSlots(slots, torch.device("cuda")), PinnedSlots(slots, torch.device("cuda"))
    for nbytes in (1000, 50_000, 9_000_000):
        pinned.pin(1, nbytes)
        assert torch.from_numpy(slots.buffer(1, nbytes)[-1:]).is_pinned()
    rival.pin(1, 1000)  # CUDA refuses to pin memory twice
    assert (torch.ones(3, device="cuda") * 2).sum() == 6
    del pinned
    assert not torch.from_numpy(slots.buffer(1, 1000)).is_pinned()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_worker_s_error_comes_in_its_turn_and_the_workers_outlive_a_broken_pass(stream, device):
    bad_key = Loader(stream, 1).batch_at(0, 4).keys[0]
    expected = list(takewhile(bad_key.__ne__, keys(Loader(stream, 1))))
    loader, found = Loader(stream.map(partial(fail_at, bad_key)), 1, 2, device=device), []
    next(iter(loader))
    workers = loader._idle_workers
    next(iter(loader))
    loader.set_epoch(0)
    assert workers is not None and loader._idle_workers is workers
    with pytest.raises(OSError, match="a bad one"):
        for batch in loader:
            found += batch.keys
    assert found == expected


def test_a_pass_can_be_left_while_a_worker_is_stuck(stream, tmp_path):
    first = Loader(stream, 1).batch_at(0, 0).keys[0]

    def stuck(item):  # with files, since to set an Event waits for ever for a waiter that was killed
        deadline = time.monotonic() + 30
        while item.key != first and not (tmp_path / "released").exists():
            time.sleep(0.01)
            if time.monotonic() > deadline:
                (tmp_path / "given up").touch()
                break
        return item

    next(iter(Loader(stream.map(stuck), 1, 1, device="meta", multiprocessing_context="fork")))
    assert not (tmp_path / "given up").exists()
    (tmp_path / "released").touch()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_the_pass_after_one_that_was_collected_as_garbage_is_whole(stream, device):
    loader = Loader(stream, 4, 1, device=device)
    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert [batch.keys for batch in loader] == [batch.keys for batch in Loader(stream, 4)]


def fail_at(key, item):
    if item.key == key:
        raise OSError("a bad one")
    return item


def test_rendering_on_a_device_needs_a_device_and_is_left_to_the_workers_without_cuda(stream):
    with pytest.raises(ValueError, match="Give device='cuda'"):
        Loader(stream, 4, render="device")
    with pytest.raises(ValueError, match="render"):
        Loader(stream, 4, device="cpu", render="gpu")
    assert steps(Loader(stream, 4, device="cpu", render="device")) == steps(Loader(stream, 4))


def with_extras(item):
    extras = {"weight": 0.5, "tokens": [1, 2, 3], "ragged": [0] * len(item.target), "depth": np.zeros(item.size)}
    return item.replace(target=item.target.replace(extras=item.target.extras | extras))


def tensors_in(value):
    if isinstance(value, dict | list | tuple):
        return [own for part in (value.values() if isinstance(value, dict) else value) for own in tensors_in(part)]
    return [value] if torch.is_tensor(value) else []


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_every_tensor_of_a_batch_goes_to_the_device(stream, device):
    on_host = next(iter(Loader(stream.map(with_extras), 4)))
    assert {"weight", "tokens", "ragged", "depth"} <= on_host.extras.keys()
    for batch in (next(iter(Loader(stream.map(with_extras), 4, device=device))), on_host.to(device)):
        found = [(tensor.device.type, tensor.shape) for tensor in tensors_in(vars(batch))]
        assert found == [(device, tensor.shape) for tensor in tensors_in(vars(on_host))]


def test_with_a_device_the_next_batch_is_begun_early_and_its_error_comes_in_its_turn(stream):
    made = []

    def fail_in_the_third_batch(item):
        made.append(item.key)
        if len(made) > 8:
            raise OSError("the third")
        return item

    batches = iter(Loader(stream.map(fail_in_the_third_batch), 4, device="meta"))
    assert (next(batches).keys, len(made)) == (made[:4], 8)
    assert (next(batches).keys, len(made)) == (made[4:8], 9)
    with pytest.raises(OSError, match="the third"):
        next(batches)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_a_missing_cuda_device_is_named(stream):
    with pytest.raises(ValueError, match="no CUDA device"):
        Loader(stream, 4, device="cuda")


def slow(item):
    time.sleep(0.01)
    return item


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_tell_the_wait_and_the_work(shard_dir, workers):
    loader = Loader(hfvision.stream(shard_dir, "train").map(slow), 8, workers)
    assert loader.stats["batches"] == 0 and loader.stats["slowest"] is None
    for _ in loader:
        time.sleep(0.01)
    stats = loader.stats
    assert (stats["batches"], stats["samples"], stats["fetch_seconds"]) == (3, 23, 0)
    assert stats["plan_seconds"] >= 0.23 and 0.08 <= stats["wait_seconds"] <= stats["seconds"] - 0.02
    assert min(stats[f"{work}_seconds"] for work in ("decode", "render", "transfer")) > 0
    assert stats[f"{stats['slowest']}_seconds"] >= stats["plan_seconds"] and 0 < stats["wait_share"] < 1


@pytest.mark.parametrize("width", [8, 21])
def test_masks_that_travel_as_bits_arrive_whole(shard_dir, width):
    stream = hfvision.stream(shard_dir, "train").map(T.RandomResizedCrop((12, width)))
    items = [stream[number] for number in range(6)]
    fields, buffer = write_pending(sample_fields(items), partial(np.empty, dtype=np.uint8), packs_bits=True)
    assert len(buffer) < len(write_pending(sample_fields(items), partial(np.empty, dtype=np.uint8))[1])
    ((batch, _),) = Transfer(None, None).batches(iter([HostBatch(PackedBatch(fields, 0, {}, {}), buffer)]), False)
    assert any(item.target.masks.any() for item in items)
    for item, target in zip(items, batch.targets, strict=True):
        assert target["masks"].dtype == torch.uint8 and np.array_equal(target["masks"], item.target.masks)


def test_the_constructor_leaves_cuda_alone(stream, monkeypatch):
    def started(*_):
        raise AssertionError("CUDA was started")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("is_available", "_lazy_init", "current_device"):
        monkeypatch.setattr(torch.cuda, name, started)
    loader = Loader(stream, 4, device="cuda", normalize=NORMALIZE)
    with pytest.raises(AssertionError, match="CUDA was started"):
        next(iter(loader))


def test_one_normalization_serves_any_device():
    normalization, images = Normalization(NORMALIZE), torch.zeros((1, 3, 2, 4), dtype=torch.uint8)
    assert normalization(images.to("meta")).is_meta and normalization(images)[0, :, 0, 0].tolist() == [-4, -2.5, -2]


def test_copies_to_a_device_are_made_off_the_training_thread(stream, monkeypatch):
    threads, expected = set(), [batch.keys for batch in Loader(stream, 4)]
    monkeypatch.setattr(
        transfer,
        "moved",
        lambda *given, **options: threads.add(threading.get_ident()) or devices.moved(*given, **options),
    )
    assert [batch.keys for batch in Loader(stream, 4, device="meta")] == expected
    assert len(threads) == 1 and threading.get_ident() not in threads


class NoBlockingCopies(torch.overrides.TorchFunctionMode):
    """The meta device has no values, so whatever would read a GPU's fails there. This finds the other direction."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords := keywords or {}))
        is_upload = function.__name__ == "to" and arguments[0].is_cpu and not keywords.get("non_blocking")
        assert not ((is_upload or function.__name__ in ("new_tensor", "tensor", "as_tensor")) and result.is_meta)
        return result


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_model_inputs_are_made_without_waiting_for_the_device(shard_dir, convert):
    stream = hfvision.stream(shard_dir, "train")
    on_host = next(iter(Loader(stream, 8)))
    assert any(target["iscrowd"].any() for target in on_host.targets)
    for batch in (next(iter(Loader(stream, 8, device="meta"))), on_host.to("meta")):
        with NoBlockingCopies():
            found = tensors_in(convert(batch))
        assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in tensors_in(convert(on_host))]


def test_a_tensor_that_was_changed_on_its_device_is_read_from_there():
    tensor = devices.moved(torch.arange(6), torch.device("meta"))
    assert devices.host_values(tensor[2:5]).tolist() == [2, 3, 4]
    tensor[3:].zero_()
    with pytest.raises(NotImplementedError, match="meta"):
        devices.host_values(tensor[2:5])


def test_a_device_without_float64_gets_float32(stream, monkeypatch):
    on_host = next(iter(Loader(stream.map(with_extras), 4)))
    assert on_host.extras["weight"].dtype == on_host.to("meta").extras["weight"].dtype == torch.float64
    monkeypatch.setattr(devices, "_WITHOUT_FLOAT64", {"meta"})
    for batch in (next(iter(Loader(stream.map(with_extras), 4, device="meta"))), on_host.to("meta")):
        assert torch.float64 not in {tensor.dtype for tensor in tensors_in(vars(batch))}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_workers_of_a_loader_in_a_cycle_end_without_force(stream, device, monkeypatch):
    monkeypatch.setattr("hfvision.loader.workers._STOP_SECONDS", 60)
    others = set(multiprocessing.active_children())
    trainer = [Loader(stream, 32, 2, device=device)]
    trainer.append(trainer)
    assert len(list(trainer[0])) == 3
    workers = set(multiprocessing.active_children()) - others
    del trainer
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_forked_worker_collects_only_its_own_garbage(stream, tmp_path, monkeypatch):
    fork = os.fork

    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def fork_with_garbage():
        cycle = [Garbage()]
        cycle.append(cycle)
        del cycle
        if not (child := fork()):
            [[] for _ in range(10 * gc.get_threshold()[0])]  # enough to start a collection
        return child

    def collecting(item):
        assert gc.isenabled()
        return item

    monkeypatch.setattr(os, "fork", fork_with_garbage)
    assert list(Loader(stream.map(collecting), 32, 1, multiprocessing_context="fork"))
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
