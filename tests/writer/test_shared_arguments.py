"""`split` and `num_workers` mean the same in `build`, `write`, `index`, `export` and the commands."""

import os
import sys
import threading
from functools import partial
from types import ModuleType

import pytest
from typer.testing import CliRunner

import hfvision
from hfvision.cli import app
from hfvision.shards.manifest import read_manifest
from hfvision.writer.tasks import TaskRunner


@pytest.fixture(params=["build", "write", "index", "export"])
def call(request, coco_dir, shard_dir, tmp_path):
    streams = {name: hfvision.stream(shard_dir, name) for name in ("train", "validation")}
    sources = {"build": ("coco_detection", coco_dir), "index": (shard_dir,)}
    function = getattr(hfvision, request.param)
    return partial(function, *sources.get(request.param, (streams,)), tmp_path / "out", progress=False)


@pytest.fixture
def places(monkeypatch):
    """The process and the thread of each task. A forked worker's do not show."""
    seen = []
    run = TaskRunner.__call__

    def run_and_note(runner, task):
        seen.append((os.getpid(), threading.get_ident()))
        return run(runner, task)

    monkeypatch.setattr(TaskRunner, "__call__", run_and_note)
    return seen


def stored_splits(folder):
    if (folder / "hfvision.json").exists():
        return list(read_manifest(folder / "hfvision.json").splits)
    return [{"val": "validation"}.get(path.name, path.name) for path in (folder / "images").iterdir()]


@pytest.mark.parametrize("name", ["val", "validation"])
def test_split_chooses_one_of_the_sources_splits(call, name):
    assert stored_splits(call(split=name)) == ["validation"]


def test_a_split_that_the_source_lacks_is_refused(call):
    with pytest.raises(hfvision.DataError, match="'tset'"):
        call(split="tset")


@pytest.mark.parametrize("call", ["build", "export"], indirect=True)
def test_split_and_splits_exclude_each_other(call):
    with pytest.raises(TypeError, match="not both"):
        call(split="train", splits=["val"])


def test_without_workers_the_caller_does_the_work(call, places):
    call(num_workers=0)
    assert set(places) == {(os.getpid(), threading.get_ident())}
    with pytest.raises(ValueError, match="num_workers must be a whole number of 0 or more"):
        call(num_workers=-1)


@pytest.mark.parametrize("call", ["build", "write", "index"], indirect=True)
def test_without_workers_ray_is_not_used(call, places, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ModuleType("ray"))  # any use of it fails
    call(num_workers=0, executor="ray")
    assert set(places) == {(os.getpid(), threading.get_ident())}


@pytest.mark.parametrize("command", ["build", "index"])
def test_the_commands_take_both(command, coco_dir, shard_dir, tmp_path, places):
    source = ["coco_detection", "--data-dir", coco_dir] if command == "build" else [shard_dir]
    for words in ([command, *source, "--split", "val", "--out", tmp_path], ["seek-tables", tmp_path]):
        result = CliRunner().invoke(app, [*map(str, words), "--num-workers", "0"])
        assert result.exit_code == 0, result.output
    assert stored_splits(tmp_path) == ["validation"]
    assert set(places) == {(os.getpid(), threading.get_ident())}
