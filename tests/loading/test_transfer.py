import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import hfvision
from hfvision import Loader
from hfvision.loading import transfer
from tests.support.batches import AUGMENT, steps

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
NORMALIZE = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "train").repeat(4).shuffle().map(AUGMENT)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_batches_arrive_whole_and_stay_so(stream, device):
    kept = list(Loader(stream, 4, 2, device=device))
    assert all(t.device.type == device for b in kept for t in (b.images, b.valid, b.sizes, *b.targets[0].values()))
    assert steps([batch.to("cpu") for batch in kept]) == steps(Loader(stream, 4))


@needs_cuda
def test_a_busy_device_gets_each_batch_before_its_memory_is_reused(stream):
    sums, busy = [], torch.rand(4096, 4096, device="cuda")
    for batch in Loader(stream, 4, 2, device="cuda", normalize=NORMALIZE):
        busy @ busy @ busy
        sums.append(batch.images.sum() + sum(target["masks"].sum() for target in batch.targets))
    expected = [
        b.images.sum() + sum(t["masks"].sum() for t in b.targets) for b in Loader(stream, 4, normalize=NORMALIZE)
    ]
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected), rtol=1e-4, atol=0.1)


def test_a_copy_starts_one_batch_ahead_and_is_awaited_before_use(stream, monkeypatch):
    """With stand-ins for the calls to CUDA, which only note their order."""
    log, events = [], iter(range(99))

    @contextmanager
    def on(side):
        log.append("side")
        yield
        log.append("end")

    own = transfer.Transfer(torch.device("cpu"), None)
    own._is_cuda, own._side = True, SimpleNamespace(record_event=lambda: next(events))
    own._streams = SimpleNamespace(stream=on, current_stream=lambda _: SimpleNamespace(wait_event=log.append))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: log.append("pin") or tensor.clone())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: log.append("keep"))
    next(own.batches(Loader(stream, 4)._rendered(0, range(3))))
    copy = ["side", *["pin"] * log.count("keep"), "end"]
    assert log == [*copy, *copy, 0, *["keep"] * log.count("keep")] and 5 < log.count("keep") < 12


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
