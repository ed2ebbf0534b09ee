import errno
import fcntl
import os

import pytest

from hfvision import DataError
from hfvision.storage.locks import hold_lock


@pytest.mark.parametrize("name", [".", "file"])
def test_a_lock_ends_with_its_holder_though_a_forked_worker_lives_on(tmp_path, name):
    path = tmp_path / name
    end_reader, end_writer = os.pipe()
    ready_reader, ready_writer = os.pipe()
    if (holder := os.fork()) == 0:
        try:
            with hold_lock(path):
                if os.fork() == 0:
                    os.close(end_writer)
                    os.write(ready_writer, b".")
                    os.read(end_reader, 1)
                os._exit(0)  # as after a kill, the lock is not released
        finally:
            os._exit(1)
    os.close(ready_writer)
    try:
        assert os.waitpid(holder, 0)[1] == 0 and os.read(ready_reader, 1)
        with hold_lock(path, wait=False), pytest.raises(DataError, match="Another"), hold_lock(path, wait=False):
            pass
    finally:
        for descriptor in (end_reader, end_writer, ready_reader):
            os.close(descriptor)


def test_without_flock_a_folder_gets_no_marker_beside_it(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / "out").mkdir()
    with hold_lock(tmp_path / "out", wait=False):
        assert [path.name for path in tmp_path.iterdir()] == ["out"]
