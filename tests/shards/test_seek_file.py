"""Seek tables beside shards: who makes them, who uses them, and that they change no batch."""

import io
import json
import shutil
import sys
import warnings
from functools import partial

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from typer.testing import CliRunner

import hfvision
from hfvision import DataError, DataWarning
from hfvision import transforms as T
from hfvision.cli import app
from hfvision.codecs.jpeg import regions
from hfvision.data import file_raster
from hfvision.shards.manifest import read_manifest
from hfvision.streams.pixel_cache import EvictingCache
from hfvision.window import Window
from tests.support.builds import contents
from tests.support.foreign_shards import write_tars
from tests.support.images import encode, save, texture
from tests.support.jpegs import random_window
from tests.support.processes import run_python
from tests.support.server import serve

SIZES = [(300, 410), (350, 270), (1100, 1000), (2100, 2050)]


def picture(number, size=SIZES[0], **options):
    return encode(texture(*size, number, grain=16), quality=90, **options)


def write_scenes(folder, sizes):
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(len(sizes))]
    for number, size in enumerate(sizes):
        save(folder / f"{number}.jpg", picture(number, size, subsampling=number % 3))
    boxes = [
        {"image_id": image["id"], "category_id": 1, "bbox": [x, 30, 40, 25]} for image in images for x in (10, 150)
    ]
    save(
        folder / "all.json",
        json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "ship"}]}),
    )
    return folder


build = partial(hfvision.build, "coco_detection", progress=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The same scenes with tables and without."""
    root = tmp_path_factory.mktemp("scenes")
    data = write_scenes(root / "data", SIZES)
    return [build(data, root / str(wanted), seek_tables=wanted, shard_size=200_000) for wanted in (True, False)]


@pytest.fixture
def windows(monkeypatch):
    """Those that are decoded by region from now on."""
    found, decode_into = [], regions.decode_into
    monkeypatch.setattr(regions, "decode_into", lambda *given: found.append(given[2]) or decode_into(*given))
    return found


def add_tables(folder):
    result = CliRunner().invoke(app, ["seek-tables", str(folder), "--no-progress"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


CROP = T.RandomResizedCrop((48, 64), (0.05, 1))
USES = {
    "crops": lambda stream: stream.map(CROP),
    "plain crops": lambda stream: stream.map(T.RandomCrop((90, 120))),
    "warps": lambda stream: stream.map(T.Compose([T.RandomRotation(30), T.RandomCrop((90, 120))])),
    "mosaics": lambda stream: stream.map(hfvision.recipes.yolo(96)),
    "objects": lambda stream: stream.objects((24, 32)),
    "views": lambda stream: stream.views({"two": [CROP] * 2, "many": [CROP] * 3}),
    "tiles": lambda stream: stream.tile(256, pad=True).shuffle(1).map(T.Resize((64, 64))),
    "cached": lambda stream: stream.cache().map(CROP),
    "bands": lambda stream: stream.map(lambda item: item.replace(image=item.lazy_image.with_bands([2, 0, 1]))).map(
        CROP
    ),
}


@pytest.mark.parametrize("use", USES)
def test_batches_are_the_same_with_and_without_tables(folders, use, windows, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("decode_photo", "decode_reduced"):
            patch.setattr(file_raster, name, None)  # libjpeg-turbo has no part in it
        found = [
            (batch.keys, batch.images.clone()) for batch in hfvision.Loader(USES[use](hfvision.stream(folders[0])), 4)
        ]
    assert windows
    for (keys, images), batch in zip(found, hfvision.Loader(USES[use](hfvision.stream(folders[1])), 4), strict=True):
        assert keys == batch.keys and torch.equal(images, batch.images)


@pytest.mark.parametrize("pixels", ["rgb", "native"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_any_window_is_upright(orientation, pixels, tmp_path, windows):
    data = picture(0, (203, 331), orientation=orientation, mode="L" if orientation % 3 == 0 else None)
    save(tmp_path / "data/cat/a.jpg", data)
    image = hfvision.stream(hfvision.build("image_folder", tmp_path / "data", tmp_path / "out", pixels=pixels))[
        0
    ].lazy_image
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    expected, rng = np.atleast_3d(upright.convert("RGB") if pixels == "rgb" else upright), np.random.default_rng(0)
    for window in (random_window(rng, image.size) for _ in range(10)):
        image.read_into(window, out := np.empty((*window.size, image.channels), np.uint8))
        assert np.array_equal(image.read(window), expected[window.slices]) and np.array_equal(
            out, expected[window.slices]
        )
    assert len(windows) == 20


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_image_is_upright(orientation, tmp_path):
    save(tmp_path / "data/cat/a.jpg", picture(0, (1003, 1101), orientation=orientation))
    built = (hfvision.build("image_folder", tmp_path / "data", tmp_path / str(n), seek_tables=bool(n)) for n in (0, 1))
    images, window = [hfvision.stream(folder)[0].lazy_image for folder in built], Window(7, 31, 90, 77)
    for factor in (2, 4, 8):
        assert np.array_equal(*(image.reduced(factor).raster.read(window) for image in images))


def test_an_image_is_shared_only_where_that_is_cheaper(folders, windows, monkeypatch):
    stream = hfvision.stream(folders[0])
    list(hfvision.Loader(stream.select([0]).tile(128, overlap=0.5), 4))
    assert windows == [Window.whole(SIZES[0])]
    windows.clear()
    monkeypatch.setattr(EvictingCache, "_provide", None)
    list(hfvision.Loader(stream.select([3]).tile(512, overlap=0.5).shuffle(), 4))
    assert {window.size for window in windows} == {(512, 512)}
    windows.clear()
    list(hfvision.Loader(stream.objects((24, 32)), 4))
    assert len(windows) == 8 and max(window.width for window in windows) < 100


def test_tables_are_small_and_annotations_do_not_need_them(folders, tmp_path):
    manifest = read_manifest(folders[0] / "hfvision.json")
    assert all(0 < shard.seek_tables.bytes < 0.05 * shard.bytes for shard in manifest.shards())
    copy = shutil.copytree(folders[0], tmp_path / "copy", ignore=shutil.ignore_patterns("*.seek"))
    stream = hfvision.stream(copy)
    for derived in (stream, stream.tile(256), stream.objects((8, 8)), stream.map(T.RandomCrop((90, 120)))):
        assert [item.target for item in derived]  # with no warning
    with pytest.warns(DataWarning, match="seek is missing or damaged.*hfvision seek-tables"):
        assert np.array_equal(stream[0].image, hfvision.stream(folders[1])[0].image)


def test_a_damaged_file_of_tables_changes_no_pixel_and_is_made_again(folders, tmp_path):
    copy, expected = shutil.copytree(folders[0], tmp_path / "copy"), hfvision.stream(folders[1])[0].image
    path, rng = copy / "index/train-00000.seek", np.random.default_rng(0)
    data = path.read_bytes()
    for place in (*range(0, 56, 3), *rng.integers(len(data), size=20)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            assert np.array_equal(hfvision.stream(copy)[0].image, expected)
    assert CliRunner().invoke(app, ["verify", str(copy)]).exit_code == 1
    assert "1 shard" in add_tables(hfvision.index(copy, tmp_path / "joined"))  # which did not take the damage over
    assert "1 shard" in add_tables(copy) and contents(copy) == contents(folders[0])


def test_the_command_adds_tables_and_leaves_shards_and_states_alone(folders, tmp_path):
    copy = shutil.copytree(folders[1], tmp_path / "copy")

    def loader():
        return hfvision.Loader(hfvision.stream(copy).tile(512, pad=True).shuffle(3), 4)

    before, written = loader(), {path: path.stat().st_mtime_ns for path in copy.rglob("*.*")}
    next(batches := iter(before))
    state, expected = before.state_dict(), next(batches)
    add_tables(copy)
    assert [path.name for path, time in written.items() if path.stat().st_mtime_ns != time] == ["hfvision.json"]
    assert contents(copy) == contents(folders[0]) and "0 shard" in add_tables(copy)
    (after := loader()).load_state_dict(state)
    assert torch.equal(next(iter(after)).images, expected.images)


def test_written_indexed_and_joined_shards_have_tables(folders, root, tmp_path, windows, container):
    written = hfvision.write(hfvision.stream(folders[1]).select([0]), tmp_path / "written", format=container)
    write_tars(root, lambda number: {"jpg": picture(number), "cls": 0}, 2)
    for wanted in (True, False):
        indexed, joined = (
            hfvision.index(source, tmp_path / f"{source.name}{wanted}", seek_tables=wanted)
            for source in (root, written)
        )
        windows.clear()
        assert all(hfvision.stream(folder)[0].image.any() for folder in (written, indexed, joined))
        assert len(windows) == (3 if wanted else 1)
    assert "1 shard" in add_tables(indexed) and hfvision.stream(indexed)[0].lazy_image.seeks


def test_remote_shards_are_decoded_by_region(folders, tmp_path, windows):
    with serve(folders[0]) as server:
        stream = hfvision.stream(server.url, cache_dir=tmp_path)
        assert [len(item.target) for item in stream] and not any(".seek" in path for _, path, _ in server.asked)
        batches = (hfvision.Loader(source.map(CROP), 4) for source in (stream, hfvision.stream(folders[1])))
        assert torch.equal(*(next(iter(loader)).images for loader in batches))
    assert len(windows) == 4


def test_a_server_that_refuses_the_tables_still_gives_the_images(folders, tmp_path):
    with serve(folders[0]) as server, pytest.warns(DataWarning, match="seek is missing or damaged"):
        server.fault = lambda path: 403 if ".seek" in path else None
        image = hfvision.stream(server.url, cache_dir=tmp_path)[0].image
    assert np.array_equal(image, hfvision.stream(folders[1])[0].image)


def test_a_jpeg_that_ends_within_its_scan_is_refused(root, tmp_path):
    cut = picture(1)[:6000] + b"\xff\xd9"
    save(root / "cat/whole.jpg", picture(0)), save(root / "cat/cut.jpg", cut)
    for options in ({}, {"max_size": 100}, {"image_codec": "tiled"}):
        with pytest.raises(DataError, match=r"'cut\.jpg' .* is cut off.*--on-error skip"):
            hfvision.build("image_folder", root, tmp_path / "out", **options)
    with pytest.warns(DataWarning, match="Skipped for 1"):
        assert len(hfvision.stream(hfvision.build("image_folder", root, tmp_path / "out", on_error="skip"))) == 1
    with pytest.raises(DataError, match=r"'s001'.* is cut off.*on_error='skip'"):
        hfvision.index(
            write_tars(tmp_path / "tars", lambda n: {"jpg": cut, "cls": 0} if n else {"cls": 0}, 2), tmp_path / "index"
        )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tiles_of_a_large_jpeg_stream_in_little_memory(tmp_path, monkeypatch):
    code = """
        import pathlib, sys
        import hfvision
        from hfvision.cli.commands import call_all_kernels

        def megabytes(name):
            lines = pathlib.Path("/proc/self/status").read_text().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith(name)) // 1000

        loader = hfvision.Loader(hfvision.stream(sys.argv[1]).tile(512).shuffle(), 16)
        call_all_kernels()
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        print(sum(map(len, loader)), megabytes("VmHWM") - before)
    """
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(10**6))
    out = build(write_scenes(tmp_path / "data", [(8000, 8000)]), tmp_path / "out")
    tiles, peak = map(int, run_python(tmp_path, code, out).stdout.split())
    assert tiles == 400 and peak < 100
