import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest

import hfvision
from hfvision import Loader
from hfvision.shards.folders import open_folder
from hfvision.shards.manifest import StoredFile
from hfvision.storage import disk_cache, locks
from hfvision.storage.disk_cache import OPEN, Cache
from tests.support.batches import build_classes, steps
from tests.support.server import serve


def file(number, size=100):
    return StoredFile("", size, hashlib.sha256(bytes(number)).hexdigest())


def held(cache):
    return sum(path.stat().st_size for path in cache.folder.glob("*-*"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_classes(tmp_path_factory.mktemp("classes"), {"cat": 20, "dog": 12})


@pytest.fixture
def listings(monkeypatch):
    seen, listed = [], Cache._list_folder
    monkeypatch.setattr(Cache, "_list_folder", lambda cache: seen.append(cache) or listed(cache))
    return seen


def test_the_folder_is_not_listed_while_it_has_room(tmp_path, listings):
    for number in range(50):
        Cache(tmp_path, 5000).add(file(number), bytes(100))
    assert len(listings) == 1 and held(Cache(tmp_path, 5000)) == 5000


def test_one_listing_serves_many_evictions_and_spares_what_was_wanted_since(tmp_path, listings, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_TIME_FOR_LISTING", 1e-9)
    cache = Cache(tmp_path, 5000)
    for number in range(50):
        cache.add(file(number), bytes(100))
        cache.want(file(number), number - 100)
    cache._next_listing = 0
    cache.add(file(50), bytes(100))
    cache.want(file(1), OPEN)
    for number in range(51, 70):
        cache.add(file(number), bytes(100))
    assert len(listings) == 2 and held(cache) == 5000
    assert [number for number in range(70) if not cache.path(file(number)).exists()] == [0, *range(2, 21)]


@pytest.mark.parametrize("damage", [b"", b'{"bytes":', b'{"bytes":99999,"parts":[]}'])
def test_a_wrong_ledger_is_made_anew(tmp_path, damage, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_TIME_FOR_LISTING", 1e9)
    cache = Cache(tmp_path, 300)
    cache.add(file(0), bytes(100))
    (tmp_path / "hfvision.ledger").write_bytes(damage)
    for number, expected in enumerate((200, 300, 300), 1):
        cache.add(file(number), bytes(100))
        assert held(cache) == expected


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_each_shard_is_still_fetched_once(folder, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with serve(folder) as server, ThreadPoolExecutor(3) as pool:
        loaders = [Loader(hfvision.stream(server.url, cache_dir=tmp_path), 4) for _ in range(3)]
        assert list(pool.map(steps, loaders)) == [steps(Loader(hfvision.stream(folder), 4))] * 3
        assert sum(path.endswith(".arrow") for path, _ in server.sent) == 8
    (tmp_path / "killed.held").touch()
    os.utime(tmp_path / "killed.held", (0, 0))
    with locks.hold_lock(tmp_path / "killed"):
        assert locks.is_locked(tmp_path / "killed")
    assert not locks.is_locked(tmp_path / "killed")


def test_a_suspended_download_is_not_waited_for_beyond_the_timeout(folder, tmp_path):
    shard = open_folder(folder).manifest().shards()[0]
    with serve(folder) as server, Cache(tmp_path, None).claim(shard):
        assert hfvision.stream(server.url, cache_dir=tmp_path, timeout=0.3)[0].image.shape == (20, 30, 3)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("mode", [0o777, 0o1777])
def test_a_second_user_shares_the_cache(request, mode):
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    request.addfinalizer(lambda: shutil.rmtree(folder))
    folder.chmod(mode)

    def as_user(user, work):
        if (child := os.fork()) == 0:
            try:
                os.umask(0o077)
                os.setuid(user)
                os._exit(not work(Cache(folder, 200)))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    def fill(cache, numbers):
        for number in numbers:
            cache._next_listing = 0
            cache.add(file(number), bytes([number]) * 100)
        return cache.path(file(numbers[-1])).exists()

    assert as_user(1001, lambda cache: fill(cache, [1, 2]))
    assert as_user(1002, lambda cache: cache.read(file(2), slice(0, 1))[0] == 2 and fill(cache, [3, 4, 5]))


@pytest.mark.parametrize(
    ("home", "temporary", "moves"), [("nfs4", "xfs", True), ("ext4", "xfs", False), ("lustre", "tmpfs", False)]
)
def test_the_default_place_is_on_a_local_disk(folder, tmp_path, monkeypatch, home, temporary, moves):
    (tmp_path / "tmp").mkdir()
    mounts = f"a / nfs rw 0 0\nb {tmp_path}/my\\040home {home} rw 0 0\nc {tmp_path}/tmp {temporary} rw 0 0\n"
    (tmp_path / "mounts").write_text(mounts)
    monkeypatch.setattr(disk_cache, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "my home")
    with serve(folder) as server:
        hfvision.stream(server.url)[0]
    (ledger,) = tmp_path.rglob("hfvision.ledger")
    assert ledger.parent.parent.name == ("tmp" if moves else "my home")


def test_new_processes_do_not_each_list_a_full_cache_for_an_image(tmp_path, monkeypatch):
    def image(number):
        return SimpleNamespace(sha256=f"{number:064x}", bytes=10)

    def slow_listing(folder):
        listings.append(folder)
        time.sleep(0.5)
        return scandir(folder)

    for number in range(3):
        Cache(tmp_path, 30).add(image(number), bytes(10))
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", slow_listing)
    for number in range(3, 8):
        Cache(tmp_path, 30).add(image(number), bytes(10))
    assert len(listings) <= 1
