import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from re import search

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import hfvision
from hfvision import DataError, DataWarning, Loader
from hfvision.cli import app
from hfvision.shards.manifest import StoredFile
from hfvision.storage.disk_cache import Cache
from hfvision.streams.stream import dataset_of
from tests.support.batches import AUGMENT, build_classes, keys, ranks, steps
from tests.support.processes import run_python
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.scenes_on_disk import scene_stream
from tests.support.server import serve


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """48 shards of 8 images."""
    return build_classes(tmp_path_factory.mktemp("classes"), {"cat": 300, "dog": 84}, rows_a_shard=8)


@pytest.fixture
def server(folder):
    with serve(folder) as state:
        yield state


@pytest.fixture
def remote(server, tmp_path):
    return lambda cache="cache", **options: hfvision.stream(server.url, cache_dir=tmp_path / cache, **options)


def fetched(server):
    return Counter(path for path, _ in server.sent if path.endswith(".arrow"))


def size_of(folder):
    total = 0
    for path in list(folder.rglob("*")):
        with suppress(FileNotFoundError):
            total += path.stat().st_size * path.is_file()
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}], ids=str
)
def test_remote_batches_equal_local_ones_and_each_shard_is_fetched_once(folder, server, remote, options):
    local, loaders = (
        Loader(hfvision.stream(folder).shuffle().map(AUGMENT), 32),
        ranks(remote().shuffle().map(AUGMENT), 2, 32, **options),
    )
    assert [steps(*loaders), steps(*loaders)] == [steps(local), steps(local)]
    assert len(fetched(server)) == fetched(server).total() == 48
    assert loaders[0].state_dict() == local.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["original", "tiled"])
def test_tiles_and_filters_need_only_the_indexes(tmp_path, container, codec):
    def prepared(stream):
        return stream.tile(40, keep_empty=0.5).filter(lambda info: info["window"].top < 60).balance().shuffle()

    local = prepared(scene_stream(tmp_path, [(140, 150), (50, 90)], format=container, image_codec=codec, shard_size=1))
    with serve(tmp_path) as server:
        stream = prepared(hfvision.stream(f"{server.url}/out/?token=a", cache_dir=tmp_path / "cache"))
        assert not any("/out/train" in path for path, _ in server.sent)
        assert steps(Loader(stream, 4, 2)) == steps(Loader(local, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "lanes"), [(2, 4), (4, 2), (3, 4)])
def test_a_machine_fetches_about_its_share(folder, tmp_path, world_size, lanes):
    for rank in range(world_size):
        with serve(folder) as server:
            stream = hfvision.stream(server.url, cache_dir=tmp_path / str(rank)).shuffle(lanes=8)
            batches = iter(Loader(stream, 8, rank=rank, world_size=world_size))
            for _ in range(384 // (8 * world_size)):
                next(batches)
            # With what is fetched early for the next epoch: two shards for each of the rank's lanes.
            assert 48 // world_size <= fetched(server).total() <= 48 / 8 * lanes + 1 + 2 * lanes


@pytest.mark.slow
def test_shards_that_were_built_into_s3_stream_from_there(coco_dir, shard_dir, s3, tmp_path):  # noqa: F811
    hfvision.build("coco_segmentation", coco_dir, s3.url, shard_size=20_000, storage_options=s3.options, progress=False)
    stream = hfvision.stream(s3.url, "train", storage_options=s3.options, cache_dir=tmp_path).shuffle()
    expected = steps(Loader(hfvision.stream(shard_dir, "train").shuffle(), 4))
    stock = torch.utils.data.DataLoader(stream, 4, num_workers=2, collate_fn=hfvision.collate)
    assert steps(stock) == expected
    shutil.rmtree(tmp_path)
    assert steps(Loader(stream, 4, 2)) == expected
    flags = [f"--storage-option={name}={value}" for name, value in s3.options.items()]
    assert "intact" in CliRunner().invoke(app, ["verify", s3.url, *flags]).output


def test_too_few_lanes_for_the_machines_are_reported(remote):
    with pytest.warns(DataWarning, match="3 machines share 2 lane"):
        Loader(remote().shuffle(lanes=2), 4, rank=0, world_size=3)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_data_several_times_the_cache_streams_through_it(folder, server, remote, tmp_path, workers):
    limit, sizes = size_of(folder) // 4, []
    loader, local = (
        Loader(s.shuffle(lanes=2), 4, workers) for s in (remote(cache_bytes=limit), hfvision.stream(folder))
    )
    (tmp_path / "cache/notes.txt").touch()
    for _ in range(2):
        for batch, expected in zip(loader, local, strict=True):
            assert steps([batch]) == steps([expected])
            with dataset_of(loader.stream).stage.parent.source.folder.cache._locked():
                sizes.append(size_of(tmp_path / "cache"))
    assert limit / 2 < max(sizes) <= limit and (tmp_path / "cache/notes.txt").exists()
    assert fetched(server).total() <= 2 * 48 * 1.3


def test_a_cache_too_small_is_refused_with_a_size_that_works(folder, remote, monkeypatch):
    def needed(**options):
        with pytest.raises(ValueError, match="too small") as caught:
            Loader(remote(cache_bytes="30kB").shuffle(lanes=4), 4, **options)
        return int(search(r"needs (\d+) bytes", str(caught.value))[1])

    size = needed()
    assert size == pytest.approx(size_of(folder) * 8 / 48, rel=0.1) and needed(rank=1, world_size=2) == size // 2
    assert len(set(keys(Loader(remote(cache_bytes=size).shuffle(lanes=4), 4, 2)))) == 384
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert needed(rank=1, world_size=2) == size
    with pytest.raises(ValueError, match=r"too small.*needs \d+ bytes"):
        remote("other", cache_bytes=5000)[0].image  # noqa: B018


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda s, local: s.repeat(2),
        lambda s, local: s.shuffle().select(range(0, 384, 5)).map(AUGMENT),
        lambda s, local: s.select(range(383, 0, -2)).shuffle(lanes=4),
        lambda s, local: s.shuffle(lanes=5).repeat(2).map(AUGMENT),
        lambda s, local: hfvision.concat(local, s.select_classes(["dog"]), s.balance()).shuffle(),
        lambda s, local: hfvision.mix([local, s, s.select_classes(["dog"])], [1, 2, 4], length=333).shuffle(lanes=4),
        lambda s, local: hfvision.mix(s.shuffle(lanes=3), s.shuffle(lanes=4), s, length=200),
    ],
)
def test_every_read_is_foreseen(folder, remote, make):
    stage = dataset_of(make(remote(), hfvision.stream(folder))).stage
    planned = list(stage.spans(3))
    for position in range(0, stage.block_sizes.sum(), 3):
        name = stage.raw_item(position, 3).lazy_image.file.name
        open_now = [own for own in planned if own.start <= position < own.stop and position % own.lanes == own.phase]
        assert "http" not in name or any(span.files[-1][1].path in name for span in open_now)
        assert len(open_now) <= 16


def test_shards_are_fetched_before_they_are_asked_for(server, remote):
    batches = iter(Loader(remote(), 4))
    next(batches)
    for _ in range(600):
        if {"/train-00001.arrow", "/train-00002.arrow"} <= set(fetched(server)):
            break
        time.sleep(0.05)
    assert sorted(fetched(server)) == [f"/train-0000{number}.arrow" for number in range(3)]


def test_a_server_that_fails_now_and_then_costs_nothing(folder, server, remote):
    faults = {"/hfvision.json": [503], "/train-00001.arrow": ["cut", 500, 429], "/index/train-00003.idx": ["stall"]}
    server.fault = lambda path: faults[path].pop() if faults.get(path) else None
    assert steps(Loader(remote(timeout=3), 64, 2)) == steps(Loader(hfvision.stream(folder), 64))
    assert not any(faults.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (500, ConnectionError, "HTTP 500"),
        ("cut", ConnectionError, "could not be fetched"),
        ("stall", ConnectionError, "stalled"),
        (403, PermissionError, "refused: HTTP 403"),
        (404, DataError, "is missing"),
    ],
)
def test_a_server_that_keeps_failing_is_named(server, tmp_path, fault, kind, message):
    stream = hfvision.stream(server.url.replace("//", "//me:secret@") + "?key=secret", cache_dir=tmp_path, timeout=1.5)
    server.fault = lambda path: fault if "train-00002.arrow" in path else None
    with pytest.raises(kind, match=rf"127\.0\.0\.1:\d+/train-00002\.arrow .*{message}") as caught:
        keys(Loader(stream, 4, 2, on_error="skip"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d[:-9], r"has \d+ bytes"),
        (lambda d: d + b"x", "has more than"),
        (lambda d: d[::-1], "does not match"),
    ],
)
def test_a_damaged_remote_shard_is_named_and_not_cached(folder, tmp_path, change, message):
    path = shutil.copytree(folder, tmp_path / "shards") / "train-00000.arrow"
    data = path.read_bytes()
    path.write_bytes(change(data))
    with serve(path.parent) as server:
        stream = hfvision.stream(server.url, cache_dir=tmp_path / "cache", timeout=3)
        with pytest.raises(DataError, match=rf"train-00000\.arrow {message}"):
            stream[0].image  # noqa: B018
        path.write_bytes(data)
        assert stream[0].image.shape == (20, 30, 3)


def test_a_wrong_address_is_explained(server, tmp_path):
    with pytest.raises(DataError, match=r"/other has no hfvision\.json"):
        hfvision.stream(f"{server.url}/other", cache_dir=tmp_path)


def test_what_a_kill_or_a_cut_left_in_the_cache_is_replaced(remote, tmp_path):
    image = remote()[0].image
    copy = max((tmp_path / "cache").iterdir(), key=os.path.getsize)
    shard = StoredFile("shard", copy.stat().st_size, copy.name[:64])
    os.truncate(copy, 10)
    if (child := os.fork()) == 0:
        with Cache(copy.parent, None).claim(shard):
            os._exit(0)
    os.waitpid(child, 0)
    assert list(copy.parent.glob("*.part"))
    assert (remote()[0].image == image).all() and not list(copy.parent.glob("*.part"))


@pytest.mark.parametrize("codec", ["original", "tiled"])
def test_copies_that_were_damaged_or_removed_are_fetched_again(tmp_path, codec):
    expected, cache = (
        steps(Loader(scene_stream(tmp_path, [(40, 60)] * 6, image_codec=codec, shard_size=1), 1)),
        tmp_path / "cache",
    )
    with serve(tmp_path / "out") as server:
        keys(Loader(hfvision.stream(server.url, cache_dir=cache), 1))
        for copy in cache.glob("*-*"):
            data = bytearray(copy.read_bytes())
            data[len(data) // 2] ^= 1
            copy.write_bytes(data)
        stream = hfvision.stream(server.url, cache_dir=cache, timeout=3)
        assert steps(Loader(stream, 1)) == expected
        shutil.rmtree(cache)
        server.fault = lambda path: shutil.rmtree(cache) if not removed.append(path) and len(removed) == 1 else None
        removed = []
        assert np.array_equal(stream[2].image, hfvision.stream(tmp_path / "out")[2].image) and len(removed) == 2


@pytest.mark.slow
def test_a_full_cache_disk_is_named(server, tmp_path):
    code = """
        import resource, sys, hfvision

        loader = hfvision.Loader(hfvision.stream(sys.argv[1], cache_dir="cache"), 4)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        list(loader)
    """
    assert search(r"disk of \S+/cache is full", run_python(tmp_path, code, server.url, check=False).stderr)


def image_bytes(server):
    return sum(count for path, count in server.sent if "/train-" in path and "/index/" not in path)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_unshuffled_evaluation_reads_only_its_share_and_only_once(tmp_path, container, workers):
    folder = build_classes(tmp_path, {"cat": 40, "dog": 24}, rows_a_shard=32, format=container)
    options = {"num_workers": workers, "rank": 2, "world_size": 4}
    expected = steps(Loader(hfvision.stream(folder), 4, **options))
    with serve(folder) as server:
        loader = Loader(hfvision.stream(server.url, cache_dir=tmp_path / "cache"), 4, **options)
        assert [steps(loader), steps(loader)] == [expected] * 2
    whole = sum(path.stat().st_size for path in folder.glob("train-*"))
    assert 0.15 < image_bytes(server) / whole < 0.3
    assert sum(path.endswith(container) for path, _ in server.sent) <= 4 + 2  # a batch may span two shards


def test_a_few_rows_of_each_shard_are_read_by_range_if_the_server_allows(folder, server, remote):
    def few(stream):
        return steps(Loader(stream.filter(lambda info: info["key"].endswith("5.png")).shuffle(lanes=2), 4))

    expected = few(hfvision.stream(folder))
    assert few(remote()) == expected and image_bytes(server) < size_of(folder) * 0.12
    server.ranges = False
    assert few(remote("whole")) == expected
    with pytest.raises(ValueError, match="too small"):
        few(remote("small", cache_bytes=size_of(folder) // 20))


def test_a_range_that_is_wrong_is_never_used(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "shards")
    with serve(copy) as server:
        loader = Loader(hfvision.stream(server.url, cache_dir=tmp_path / "cache", timeout=3), 2, rank=0, world_size=4)
        expected = steps([next(iter(loader))])
        # A download ahead may still be under way, and rename its file at any moment.
        pieces = [piece for piece in (tmp_path / "cache").glob("*-*") if piece.suffix != ".part"]
        assert pieces
        for piece in pieces:
            piece.write_bytes(piece.read_bytes()[::-1])
        loader = Loader(hfvision.stream(server.url, cache_dir=tmp_path / "cache", timeout=3), 2, rank=0, world_size=4)
        assert steps([next(iter(loader))]) == expected
        shutil.copy(copy / "train-00002.arrow", copy / "train-00001.arrow")
        with pytest.raises(DataError, match=r"train-00001\.arrow (does not match|has)"):
            list(loader)


def test_slurm_tells_the_machines(remote, monkeypatch):
    with pytest.warns(DataWarning, match="32 machines share 4 lane"):
        Loader(remote().shuffle(lanes=4), 4, rank=0, world_size=32)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8(x4)")
    with pytest.warns(DataWarning, match="4 machines share 2 lane"):
        Loader(remote().shuffle(lanes=2), 4, rank=0, world_size=32)
