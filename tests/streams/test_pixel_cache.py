import errno
import os
import pickle
import signal

import numpy as np
import pytest

import hfvision
from hfvision import Loader, Window, recipes
from hfvision import transforms as T
from hfvision.data import file_raster
from hfvision.data.raster import ArrayRaster
from hfvision.streams.pixel_cache import DecodeRequest, EvictingCache, cache_for, open_cache
from tests.support.batches import AUGMENT, steps
from tests.support.images import texture
from tests.support.painted import painted_stream
from tests.support.processes import run_python
from tests.support.scenes_on_disk import scene_stream

PIPELINES = {
    "crops": lambda stream: stream.shuffle(1).map(AUGMENT),
    "mosaics": lambda stream: stream.shuffle(1).map(recipes.yolo(64)),
    "tiles": lambda stream: stream.tile(48).shuffle(1),
    "joined": lambda stream: hfvision.concat(stream, stream.repeat(2)).shuffle(1).map(AUGMENT),
}


@pytest.fixture
def decodings(monkeypatch):
    """The names of the files that this process decodes."""
    names = []
    for function in ("decode_photo", "decode_labels"):
        decode = getattr(file_raster, function)
        monkeypatch.setattr(file_raster, function, lambda file, *a, do=decode: names.append(file.name) or do(file, *a))
    return names


@pytest.mark.parametrize("limit", [1, "200kB", "50MB"])
@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_batches_are_the_same_cold_warm_and_full(shard_dir, pipeline, limit):
    stream = hfvision.stream(shard_dir, "train")
    plain, cached = Loader(pipeline(stream), 4), Loader(pipeline(stream).cache(limit), 4, 2)
    for _ in range(2):
        assert steps(cached) == steps(plain)


@pytest.mark.parametrize("on_disk", [False, True])
def test_what_workers_decoded_is_not_decoded_again(tmp_path, decodings, on_disk):
    stream = painted_stream(tmp_path / "shards", semantic=True).map(T.RandomCrop(50))
    cached = stream.cache("10MB", folder=tmp_path / "cache" if on_disk else None)
    expected = [batch.semantic.numpy().tobytes() for batch in Loader(stream, 4)]
    list(Loader(cached, 4, 2))
    decodings.clear()
    assert [batch.semantic.numpy().tobytes() for batch in Loader(cached, 4)] == expected
    assert not decodings
    assert not list(tmp_path.glob("cache/*"))


def test_the_part_that_fits_is_kept(tmp_path, decodings):
    cached = scene_stream(tmp_path, [(100, 120)] * 10).cache(4 * 36_000 + 10_000, folder=tmp_path)
    loader = Loader(cached.shuffle(), 2)
    counts = []
    for _ in range(3):
        decodings.clear()
        list(loader)
        counts.append(len(decodings))
    assert counts == [10, 6, 6]


def test_an_edit_of_an_image_does_not_reach_the_cache(tmp_path):
    stream = scene_stream(tmp_path, [(100, 120)])
    cached = stream.cache("1MB")
    for _ in range(2):
        cached[0].image[:] = 0
    assert np.array_equal(cached[0].image, stream[0].image)


def test_tiled_files_are_cached_too(tmp_path):
    stream = scene_stream(tmp_path, [(300, 700)], image_codec="tiled").tile(128)
    cached = stream.cache("2MB")
    assert steps(Loader(cached, 4)) == steps(Loader(cached, 4)) == steps(Loader(stream, 4))


def test_a_state_resumes_with_or_without_it(shard_dir):
    stream = hfvision.stream(shard_dir, "train").shuffle(2).map(AUGMENT)
    plain, cached = Loader(stream, 4), Loader(stream.cache("9MB"), 4)
    batches = iter(plain)
    next(batches)
    cached.load_state_dict(plain.state_dict())
    assert steps(cached) == steps(batches)


OTHER_RANK = """
    import os, signal, sys
    import hfvision

    if __name__ == "__main__":
        stream = hfvision.stream(sys.argv[1], "train").cache("8MB", folder=sys.argv[2])
        list(hfvision.Loader(stream, 4, int(sys.argv[3]), multiprocessing_context=sys.argv[4] or None))
        if not sys.argv[4]:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_another_rank_and_its_spawned_workers_fill_the_same_cache(shard_dir, tmp_path, decodings):
    cached = hfvision.stream(shard_dir, "train").cache("8MB", folder=tmp_path / "cache")
    run_python(tmp_path, OTHER_RANK, shard_dir, tmp_path / "cache", 1, "spawn")
    found = steps(Loader(cached, 4))
    assert not decodings
    assert found == steps(Loader(hfvision.stream(shard_dir, "train"), 4))


@pytest.mark.slow
def test_a_killed_run_leaves_nothing(shard_dir, tmp_path, decodings):
    result = run_python(tmp_path, OTHER_RANK, shard_dir, tmp_path / "cache", 0, "", check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert not list((tmp_path / "cache").iterdir())
    list(Loader(hfvision.stream(shard_dir, "train").cache("8MB", folder=tmp_path / "cache"), 4))
    assert len(decodings) == 23


def test_another_version_of_hfvision_gets_a_cache_of_its_own(monkeypatch):
    first = cache_for({"shards": 5}, 10**6, None)
    assert cache_for({"shards": 5}, 10**6, None) is first
    monkeypatch.setattr("hfvision.streams.pixel_cache.code_digest", lambda: "another")
    assert cache_for({"shards": 5}, 10**6, None) is not first


def test_a_full_disk(shard_dir, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    stream = hfvision.stream(shard_dir, "validation")
    cached = stream.cache("1MB", folder=tmp_path)
    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.warns(hfvision.DataWarning, match="No space left"):
        assert steps(Loader(cached, 4)) == steps(Loader(stream, 4))
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(OSError, match="cannot hold a cache: No space left"):
        stream.cache("2MB", folder=tmp_path)


def test_an_evicting_cache_keeps_to_its_limit_and_gives_the_right_pixels():
    cache, rng = EvictingCache(limit=2_000_000), np.random.default_rng(0)
    images = [texture(100 + 30 * number, 300, number) for number in range(20)]
    for number in rng.integers(20, size=300).tolist():
        request = DecodeRequest(number + 1, ArrayRaster(images[number]), 1000)
        assert np.array_equal(cache.read(request, Window(5, 9, 20, 30)), images[number][5:25, 9:39])
        assert sum(os.fstat(file.descriptor).st_blocks for file in cache._slots.files) * 512 < 2_100_000


@pytest.mark.parametrize(("reads", "images_held"), [(2, 6), (3, 1)])
def test_an_image_is_released_after_its_last_tile(reads, images_held):
    cache, pixels = EvictingCache(limit=10**8), texture(400, 500)
    for key in range(1, 7):
        for _ in range(reads):
            cache.read(DecodeRequest(key, ArrayRaster(pixels), uses=3), Window(0, 0, 8, 8))
    held = sum(os.fstat(file.descriptor).st_blocks for file in cache._slots.files) * 512
    assert round(held / pixels.nbytes) == images_held


def test_a_decoder_that_dies_holds_nobody_up():
    class Deadly(ArrayRaster):
        def read_uncached(self):
            os.kill(os.getpid(), signal.SIGKILL)

    cache = EvictingCache(limit=10**6)
    if not (child := os.fork()):
        cache.prepare(DecodeRequest(1, Deadly(texture(4, 6)), 2))
    os.waitpid(child, 0)
    assert np.array_equal(
        cache.read(DecodeRequest(1, ArrayRaster(texture(4, 6)), 2), Window(0, 0, 4, 6)), texture(4, 6)
    )


def test_a_pickled_copy_finds_kept_pixels_and_starts_an_evicting_cache_afresh(tmp_path):
    pixels = np.arange(30, dtype=np.uint16).reshape(3, 5, 2)
    request, window = DecodeRequest(2**64 - 1, ArrayRaster(texture(3, 5)), 9), Window(0, 0, 3, 5)
    keeping, evicting = open_cache(str(tmp_path), 1, 10**6, None), EvictingCache()
    keeping.add(request.key, pixels)
    evicting.prepare(request)
    keeping_copy, evicting_copy = pickle.loads(pickle.dumps((keeping, evicting)))
    found = keeping_copy.find(request.key)
    np.testing.assert_array_equal(found, pixels, strict=True)
    assert not found.flags.writeable and np.shares_memory(found, keeping.find(request.key))
    assert np.array_equal(evicting.read(request, window, decode=False), texture(3, 5))
    assert evicting_copy.read(request, window, decode=False) is None
