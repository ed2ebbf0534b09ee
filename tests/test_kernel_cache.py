import errno
import importlib
import multiprocessing
import os
import pkgutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pyarrow.compute as pc
import pytest
from numba.extending import is_jitted
from typer.testing import CliRunner

import hfvision
from hfvision import kernel_cache, numba_tools
from hfvision import transforms as T
from hfvision.cli import app
from tests.support.processes import python

TINY = """
import os
from hfvision.numba_tools import kernel

@kernel
def triple(number):
    return 3 * number

def note(item):
    with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as file:
        print(os.getpid(), triple(7), len(triple.stats.cache_misses), file=file)
    return item
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and a module `tiny` with one kernel."""
    (tmp_path / "tiny.py").write_text(TINY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    monkeypatch.setattr(kernel_cache, "unsaved", {})
    yield tmp_path / "cache" / "hfvision"
    sys.modules.pop("tiny", None)
    kernel_cache.kernels.pop("tiny.triple", None)
    monkeypatch.undo()
    numba.config.reload_config()


def start_anew():
    """Import the kernel as a new run would."""
    sys.modules.pop("tiny", None)
    kernel_cache._announce.cache_clear()
    kernel_cache.unsaved.clear()
    return importlib.import_module("tiny")


def run_compiles():
    triple = start_anew().triple
    assert triple(7) == 21
    return bool(triple.stats.cache_misses)


def test_one_line_is_said_before_compiling_and_none_with_a_cache(folder, capsys):
    said = []

    class Listener(numba.core.event.Listener):
        def on_start(self, event):
            said.append(capsys.readouterr())

        def on_end(self, event):
            pass

    triple = start_anew().triple
    with numba.core.event.install_listener("numba:compile", Listener()):
        assert (triple(7), triple(0.5)) == (21, 1.5)
    assert said[0].err.startswith("hfvision: compiling") and "".join(map("".join, said)).count("\n") == 1
    assert not run_compiles() and capsys.readouterr() == ("", "")


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]


def test_a_damaged_entry_heals(folder):
    assert run_compiles()
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    for damaged in (b"", good[:-1], b"garbage" * 99, *(flip(good, place) for place in (0, 900, len(good) // 2))):
        entry.write_bytes(damaged)
        assert run_compiles() and not run_compiles()
    entry.with_suffix(".nbi").touch()
    assert not run_compiles()


def test_changed_source_is_compiled_anew(folder, tmp_path):
    assert run_compiles()
    (tmp_path / "tiny.py").write_text(TINY.replace("3 *", "40 *"))
    assert python("-c", "import tiny; print(tiny.triple(7))").stdout == "280\n"


def test_an_inner_function_is_refused_since_its_name_may_stand_for_several():
    with pytest.raises(TypeError, match="top level"):
        numba_tools.kernel(lambda number: number)


def refuse_writes(monkeypatch, folder, code):
    """Make writes fail half way, which permissions would not do for root."""
    write = Path.write_bytes

    def refused(path, data):
        if not path.is_relative_to(folder):
            return write(path, data)
        write(path, data[:9])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refused)


def test_a_full_disk_ends_no_run_but_fails_the_command(folder, tmp_path, monkeypatch):
    refuse_writes(monkeypatch, tmp_path, errno.ENOSPC)
    assert run_compiles() and not list(folder.iterdir())
    monkeypatch.setattr("hfvision.cli.commands.call_all_kernels", run_compiles)
    result = CliRunner().invoke(app, ["compile"])
    assert result.exit_code == 1 and f"cannot be saved in {folder}" in result.stderr


def test_a_read_only_cache_is_read_and_its_damage_is_mended_elsewhere(folder, monkeypatch):
    assert run_compiles()
    refuse_writes(monkeypatch, folder, errno.EROFS)
    assert not run_compiles()
    next(folder.iterdir()).write_text("")
    assert run_compiles() and not run_compiles()


def test_different_processors_share_a_folder_at_once(folder):
    def run(variables):
        result = python("-c", "import tiny; print(tiny.triple(7))", **variables)
        assert result.stdout == "21\n", result.stderr
        return "compiling" in result.stderr

    machines = [{}, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}]
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(run, machines))
        assert not any(pool.map(run, machines))
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())  # one's code under the other's name
    assert sorted(map(run, machines)) == [False, True]


def noted_stream(tmp_path, tiny):
    items = [hfvision.ImageWithLabel(np.full((70, 90, 3), number, np.uint8), 0) for number in range(4)]
    return hfvision.stream(hfvision.write(items, tmp_path / "shards", progress=False)).map(tiny.note)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_the_parent_compiles_only_what_workers_call_even_with_no_cache(folder, tmp_path, monkeypatch, capfd, method):
    refuse_writes(monkeypatch, tmp_path / "cache", errno.EROFS)
    refuse_writes(monkeypatch, tmp_path / "home", errno.EROFS)
    tiny = start_anew()
    loader = hfvision.Loader(noted_stream(tmp_path, tiny), 2, num_workers=2, multiprocessing_context=method)
    assert len(list(loader)) == 2
    assert [name.partition("-")[0] for name in kernel_cache.unsaved] == ["tiny.triple"]
    assert capfd.readouterr().err.count("compiling") == 1 and len(tiny.triple.stats.cache_misses) == 1
    callers, values, compiled = np.loadtxt(tmp_path / "calls", int).T.tolist()
    assert values == [21] * 4 and not any(compiled) and os.getpid() not in callers


def test_forked_workers_inherit_cached_kernels_and_the_server_ends(folder, tmp_path):
    assert run_compiles()
    tiny, others = start_anew(), set(threading.enumerate())
    loader = hfvision.Loader(noted_stream(tmp_path, tiny), 2, num_workers=1, multiprocessing_context="fork")
    assert len(list(loader)) == 2 and tiny.triple.stats.cache_hits
    (server,) = (thread for thread in set(threading.enumerate()) - others if thread.name == "hfvision-kernels")
    del loader
    server.join(20)
    assert not server.is_alive()


def test_compiling_does_not_count_towards_the_timeout(folder, tmp_path, monkeypatch):
    compile = kernel_cache._compile
    monkeypatch.setattr(kernel_cache, "_compile", lambda request: time.sleep(2.5) or compile(request))
    stream = noted_stream(tmp_path, start_anew())
    assert len(list(hfvision.Loader(stream, 2, num_workers=1, timeout=2, multiprocessing_context="fork"))) == 2


def uncompiled_kernels():
    """Name the package's kernels that have no code, other than those which are a part of another."""
    names = [module.name for module in pkgutil.walk_packages(hfvision.__path__, "hfvision.")]
    sources = {name: Path(importlib.util.find_spec(name).origin).read_text() for name in names}
    modules = [importlib.import_module(name) for name, source in sources.items() if "numba" in source]
    functions = {value for module in modules for value in vars(module).values() if is_jitted(value)}
    called = {name for function in functions for name in function.py_func.__code__.co_names}
    return [
        name for name, kernel in kernel_cache.kernels.items() if not (kernel.signatures or kernel.__name__ in called)
    ]


def signatures():
    return {(name, str(types)) for name, kernel in kernel_cache.kernels.items() for types in kernel.signatures}


def check_the_command(shard_dir):
    assert CliRunner().invoke(app, ["compile"]).exit_code == 0
    assert not uncompiled_kernels(), f"Reach {uncompiled_kernels()} in cli/commands.py."
    compiled = signatures()
    stream = hfvision.stream(shard_dir, "train")
    for variant in (stream.balance(), stream.tile(32, keep_empty=0.5), stream.filter(pc.field("width") > 9)):
        for step in (T.Resize((40, 56)), T.Mosaic(64), T.RandomPerspective(p=1)):
            next(iter(hfvision.Loader(variant.shuffle().map(step), 3)))
    assert signatures() == compiled, signatures() - compiled


@pytest.mark.slow
def test_the_command_reaches_every_kernel(shard_dir):
    """The kernels come from the cache that the other tests fill."""
    result = python("-c", f"import tests.test_kernel_cache as own; own.check_the_command({str(shard_dir)!r})")
    assert result.returncode == 0, result.stderr
