"""For tests of building."""

import itertools
from pathlib import Path

from hfvision.storage.store import Store
from hfvision.writer import tasks

SCRIPTS = Path(__file__).parents[2] / "scripts"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def watch_writes(monkeypatch, stop_at=None):
    """The names of the shards that this process writes from now on. The first try at `stop_at` is a Ctrl-C."""
    written, stops, write_shard = [], {stop_at}, tasks.write_shard

    def write(folder, name, *arguments):
        if name in stops:
            stops.clear()
            raise KeyboardInterrupt
        shard = write_shard(folder, name, *arguments)
        written.append(name)
        return shard

    monkeypatch.setattr(tasks, "write_shard", write)
    return written


def cut_off_requests(monkeypatch, at):
    """Make every request that changes a store fail, from the one with the number `at` on."""
    calls = itertools.count()

    def cut_off(method):
        def request(*arguments):
            if next(calls) >= at:
                raise OSError("cut off")
            method(*arguments)

        return request

    for name in ("write", "take", "copy", "remove"):
        monkeypatch.setattr(Store, name, cut_off(getattr(Store, name)))
