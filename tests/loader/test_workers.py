import copy
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

import hfvision
from hfvision import DataError, Loader
from hfvision import transforms as T
from hfvision.loader import workers
from hfvision.utils import no_garbage_collection
from tests.support.batches import keys
from tests.support.processes import run_python


@pytest.fixture
def stream(shard_dir):
    return hfvision.stream(shard_dir, "train")


def started_by(loader):
    before = set(multiprocessing.active_children())
    keys(loader)
    return list(set(multiprocessing.active_children()) - before)


def test_workers_persist_and_end_with_their_loader(stream):
    before = set(multiprocessing.active_children())
    loader = Loader(stream, 4, 2)
    keys(loader)
    workers = set(multiprocessing.active_children()) - before
    next(iter(loader))
    assert set(multiprocessing.active_children()) - before == workers and len(workers) == 2
    del loader
    assert not any(worker.is_alive() for worker in workers)


def fail_on_seven(item):
    if item.image_id == 7:
        raise DataError(f"{item.key} is bad")
    return item


def die_on_seven(item):
    if item.image_id == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return item


def test_a_failing_or_killed_worker_is_an_error_not_a_short_epoch(stream):
    loader, before = Loader(stream.map(fail_on_seven), 2, 2), set(multiprocessing.active_children())
    for _ in range(2):
        with pytest.raises(DataError, match=r"000007\.jpg is bad"):
            keys(loader)
        assert set(multiprocessing.active_children()) <= before
    with pytest.raises(RuntimeError, match="was killed, as when memory runs out"):
        keys(Loader(stream.map(die_on_seven), 2, 2))


@pytest.mark.slow
def test_a_lambda_for_spawned_workers_is_explained(shard_dir):
    stream = hfvision.stream(shard_dir, "val").map(lambda item: item)
    with pytest.raises(pickle.PicklingError, match="top level of a module"):
        list(hfvision.Loader(stream, 2, 1, multiprocessing_context="spawn"))


def run_on_seven(action, item):
    if item.image_id == 7:
        action()
    return item


def test_an_error_is_the_same_as_without_workers_and_has_their_traceback(stream, tmp_path):
    failing = stream.map(partial(run_on_seven, (tmp_path / "absent").read_text))
    with pytest.raises(FileNotFoundError) as here:
        keys(Loader(failing, 2))
    with pytest.raises(FileNotFoundError) as there:
        keys(Loader(failing, 2, 2))
    assert (str(there.value), there.value.filename) == (str(here.value), str(tmp_path / "absent"))
    assert "in run_on_seven" in there.value.__notes__[-1]


class UnreadableError(Exception):
    def __init__(self, names):
        super().__init__(f"cannot read {len(names)} files")
        self.names = names


class LockedError(OSError):
    def __init__(self):
        super().__init__("it is locked")
        self.lock = threading.Lock()


def throw(kind, *arguments):
    raise kind(*arguments)


@pytest.mark.parametrize(
    "action", [partial(json.loads, "{"), partial(throw, UnreadableError, ["a", "b"]), partial(throw, LockedError)]
)
def test_an_error_that_pickle_would_change_keeps_its_class_message_and_notes(stream, action):
    def caught(num_workers):
        with pytest.raises(Exception, match="for the sample '000007") as raised:
            keys(Loader(stream.map(partial(run_on_seven, action)), 2, num_workers))
        return raised.value

    here, there = caught(0), caught(1)
    assert (type(there), str(there)) == (type(here), str(here))
    assert len(there.__notes__) == 2 and "in run_on_seven" in there.__notes__[1]
    assert getattr(there, "names", None) == getattr(here, "names", None)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_caught_error_frees_the_buffers_without_the_garbage_collector(stream, monkeypatch, device):
    pools, start = [], workers.SlotPool.__init__
    monkeypatch.setattr(
        workers.SlotPool, "__init__", lambda pool, *given: pools.append(weakref.ref(pool)) or start(pool, *given)
    )
    with no_garbage_collection():
        with suppress(DataError):
            list(Loader(stream.map(fail_on_seven), 2, 1, device=device))
        assert [pool() for pool in pools] == [None]


def with_blob(item):
    return item.replace(extras={"blob": bytes(10**6)})


def test_a_kept_batch_does_not_keep_its_pickle(stream):
    tracemalloc.start()
    try:
        kept = [batch.images for batch in Loader(stream.map(with_blob), 2, 1)]
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/loader/worker*.py")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in snapshot.traces) < sum(images.nbytes for images in kept) + 10**6


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_loader_has_its_own_workers(stream, duplicate):
    loader = Loader(stream, 4, 1)
    assert len(started_by(loader)) == 1
    other = duplicate(loader)
    assert len(started_by(other)) == 1 and keys(other) == keys(loader)


def test_an_error_that_cannot_be_pickled_keeps_its_name_and_message(stream):
    class LocalError(Exception):
        pass

    def fail():
        raise LocalError("the cause")

    with pytest.raises(RuntimeError, match=r"LocalError: the cause\n.*000007\.jpg"):
        keys(Loader(stream.map(partial(run_on_seven, fail)), 2, 1, multiprocessing_context="fork"))


@pytest.mark.parametrize(
    ("action", "message"),
    [(partial(os._exit, 3), "exited with the code 3"), (partial(signal.raise_signal, signal.SIGTERM), "Terminated")],
)
def test_the_way_that_a_worker_ended_is_named_and_it_lacks_the_trainer_s_handler(stream, action, message):
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(RuntimeError, match=message):
            keys(Loader(stream.map(partial(run_on_seven, action)), 2, 2))
    finally:
        signal.signal(signal.SIGTERM, handler)


def sleep_or_die(item):
    if item.image_id == 1:
        time.sleep(600)
    os._exit(4)


def test_a_worker_s_end_is_noticed_while_another_is_awaited(stream, monkeypatch):
    monkeypatch.setattr(workers, "_STOP_SECONDS", 0.1)
    with pytest.raises(RuntimeError, match="exited with the code 4"):
        keys(Loader(stream.map(sleep_or_die), 2, 2))


def test_a_stuck_worker_times_out_and_is_ended(stream, monkeypatch):
    monkeypatch.setattr(workers, "_STOP_SECONDS", 0.1)
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match=r"no batch in 0\.3 seconds"):
        keys(Loader(stream.map(partial(run_on_seven, partial(time.sleep, 600))), 2, 1, timeout=0.3))
    assert set(multiprocessing.active_children()) <= before


def test_workers_outlive_ctrl_c_and_are_replaced_if_one_is_killed_between_passes(stream):
    loader, expected = Loader(stream, 4, 2), keys(Loader(stream, 4))
    first, second = started_by(loader)
    os.kill(first.pid, signal.SIGINT)
    assert keys(loader) == expected and first.is_alive()
    second.kill()
    second.join()
    assert keys(loader) == expected and not first.is_alive()


def test_a_fork_of_the_training_process_starts_its_own_workers(stream):
    loader, expected = Loader(stream, 4, 1, multiprocessing_context="fork"), keys(Loader(stream, 4))
    (worker,) = started_by(loader)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(keys(loader) != expected))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert keys(loader) == expected and worker.is_alive()


def test_a_fork_cannot_take_the_batches_of_a_pass_under_way(stream):
    def go_on():
        with pytest.raises(RuntimeError, match="Begin a new pass"):
            next(batches)

    batches = iter(Loader(stream, 4, 1))
    first = next(batches)
    child = multiprocessing.get_context("fork").Process(target=go_on)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert keys([first, *batches]) == keys(Loader(stream, 4))


def with_worker_info(batch):
    info = torch.utils.data.get_worker_info()
    return {"info": (info.id, info.num_workers, info.seed - info.id)}


def test_torch_tells_a_function_its_worker(stream):
    infos = [tuple(batch.extras["info"]) for batch in Loader(stream, 8, 2, batch_transform=with_worker_info)]
    seed = infos[0][2]
    assert infos == [(0, 2, seed), (1, 2, seed), (0, 2, seed)]


def test_more_jobs_ahead_than_a_pipe_holds(stream):
    long = stream.select([0]).repeat(1500)
    assert len(keys(Loader(long, 1, 1, prefetch_factor=1500))) == 1500


class GlobalDraws(T.Transform):
    def apply(self, item, context):
        draws = [random.random(), np.random.random(), torch.rand(()).item()]  # noqa: NPY002
        return item.replace(extras={"draws": np.array(draws)})


def test_global_generators_differ_between_workers_and_follow_torch_s_seed(stream):
    def draws(seed):
        torch.manual_seed(seed)
        return torch.cat([batch.extras["draws"] for batch in Loader(stream.map(GlobalDraws()), 2, 2)]).flatten()

    assert torch.equal(draws(0), draws(0))
    assert len(torch.cat([draws(0), draws(1)]).unique()) == 2 * 3 * len(stream)


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_busy_workers_end_when_the_training_process_is_killed(shard_dir, tmp_path, method):
    code = """
        import os, signal, sys, time, hfvision

        def stick(item):
            time.sleep(0 if item.image_id < 3 else 600)
            return item

        if __name__ == "__main__":
            stream = hfvision.stream(sys.argv[1], "train").map(stick)
            batches = iter(hfvision.Loader(stream, 1, 2, multiprocessing_context=sys.argv[2]))
            print(next(batches).image_ids, next(batches).image_ids, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    # This returns only when every process that has the output's pipe has ended.
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py", shard_dir, method], capture_output=True, timeout=200
    )
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, b"[1] [2]\n")


@pytest.mark.slow
def test_a_script_that_ends_inside_a_pass_says_nothing(shard_dir, tmp_path):
    code = """
        import logging, sys, hfvision

        def same(item):
            return item

        if __name__ == "__main__":
            logging.getLogger("hfvision").setLevel("WARNING")
            stream = hfvision.stream(sys.argv[1], "train").map(same)
            passes = [iter(hfvision.Loader(stream, 2, 1, device=device)) for device in ("cpu", "meta")]
            print([len(next(batches)) for batches in passes])
    """
    result = run_python(tmp_path, code, shard_dir)
    assert (result.stdout, result.stderr) == ("[2, 2]\n", "")
