import io
import json
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile

import hfvision
from hfvision import DataError, Window
from hfvision import transforms as T
from hfvision.codecs.decode import encoded_file
from hfvision.codecs.tiled_codec import TiledTiff, encode_tiled
from tests.support import formats
from tests.support.coco import write_lone
from tests.support.images import encode, noise, texture
from tests.support.processes import run_python
from tests.support.scenes_on_disk import scene_stream, write_scenes
from tests.support.truth import assert_streams


@pytest.mark.parametrize(
    "pixels", [noise(0, 130, 300, 3), noise(1, 257, 9), noise(2, 1, 1, 3), noise(3, 140, 600).view(np.uint16)]
)
def test_any_window_is_exact_and_other_readers_agree(pixels):
    data, rng = encode_tiled(pixels), np.random.default_rng(0)
    assert np.array_equal(PIL.Image.open(io.BytesIO(data)), pixels)
    assert np.array_equal(tifffile.imread(io.BytesIO(data)), pixels)
    blocks = TiledTiff.open(encoded_file(data, "x"))
    for _ in range(30):
        (top, bottom), (left, right) = (np.sort(rng.integers(side, size=2)).tolist() for side in pixels.shape[:2])
        window = Window.between(left, top, right + 1, bottom + 1)
        assert np.array_equal(blocks.read(window), np.atleast_3d(pixels[window.slices]))


@pytest.mark.slow
def test_every_container_holds_the_same_and_stock_datasets_reads_it(tmp_path, container):
    truth = formats.cityscapes(tmp_path / "data")
    out = hfvision.build(
        "cityscapes", tmp_path / "data", tmp_path / "out", container, image_codec="tiled", **truth.options
    )
    assert_streams({split: hfvision.stream(out, split) for split in truth.splits}, truth)
    code = """
        import datasets, json, numpy, sys
        row = datasets.load_dataset(sys.argv[1], split="train")[0]
        print(json.dumps([numpy.array(row[name]).tolist() for name in sys.argv[2:]]))
    """
    columns = ("jpg", "semantic.png", "instance") if container == "tar" else ("image", "semantic", "instance")
    facts = truth.splits["train"][0]
    expected = [facts["image"].tolist(), facts["semantic"].tolist(), facts["extras"]["instance"].tolist()]
    assert json.loads(run_python(tmp_path, code, out, *columns).stdout) == expected


def test_crops_and_tiles_decode_only_the_blocks_they_touch(tmp_path, monkeypatch):
    stream, calls, decode = scene_stream(tmp_path, [(700, 900)], image_codec="tiled"), [], imagecodecs.delta_decode
    monkeypatch.setattr(imagecodecs, "delta_decode", lambda *a, **k: calls.append(1) or decode(*a, **k))
    cropped = stream.map(T.Compose([T.Resize((1400, 1800)), T.CenterCrop(80)]))[0]
    assert (cropped.image.shape, len(calls)) == ((80, 80, 3), 1)
    assert np.array_equal(stream.tile(256, 0)[1].image, texture(700, 900)[:256, 256:512])
    assert len(calls) == 5


def test_a_turned_jpeg_is_stored_upright(tmp_path):
    data = write_lone(tmp_path / "data", data=encode(texture(100, 40), orientation=6))
    original, tiled = (
        hfvision.stream(hfvision.build("coco_detection", data, tmp_path / c, image_codec=c))[0]
        for c in ("original", "tiled")
    )
    assert np.array_equal(original.image, tiled.image)


def test_a_damaged_block_is_named(tmp_path):
    stream = scene_stream(tmp_path, [(200, 300)], image_codec="tiled")
    path = tmp_path / "out/train-00000.arrow"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"0\.png.*train-00000\.arrow cannot be decoded"):
        np.sum(stream[0].image)


def test_shards_keep_near_their_size(tmp_path):
    data = write_scenes(tmp_path / "data", [(200, 300)] * 12, codec="JPEG")
    out = hfvision.build("coco_detection", data, tmp_path / "out", image_codec="tiled", shard_size="500kB")
    assert max(path.stat().st_size for path in out.glob("*.arrow")) < 600_000


@pytest.mark.parametrize("codec", ["PNG", "TIFF", "BMP"])
def test_pillows_limit_is_not_ours(tmp_path, monkeypatch, codec):
    data = write_scenes(tmp_path / "data", [(200, 300)], codec=codec)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 1000)
    for stored in ("original", "tiled"):
        out = hfvision.build("coco_detection", data, tmp_path / stored, image_codec=stored)
        assert np.array_equal(hfvision.stream(out)[0].image, texture(200, 300))
    assert PIL.Image.MAX_IMAGE_PIXELS == 1000


def test_our_limit_is_refused_from_the_header(tmp_path):
    png = bytearray(encode(texture(4, 4), "PNG"))
    png[16:24] = struct.pack(">II", 40000, 30000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(DataError, match="40000x30000, and the limit is 1,073,741,824 pixels"):
        hfvision.build("coco_detection", write_lone(tmp_path, data=bytes(png)), tmp_path / "out")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("side", "codec", "most"), [(8000, "original", 600), (20000, "tiled", 500)])
def test_large_scenes_stream_in_bounded_memory(tmp_path, monkeypatch, side, codec, most):
    """The peak of all resident memory above that after the imports, which is more than the private part."""

    def stripes(size, number):
        return np.broadcast_to(np.arange(3 * size[1]).reshape(-1, 3).astype(np.uint8), (*size, 3))

    out = hfvision.build(
        "coco_segmentation",
        write_scenes(tmp_path / "data", [(side, side)], 2000, stripes),
        tmp_path / "out",
        image_codec=codec,
    )
    code = """
        import pathlib, sys
        import hfvision, imagecodecs
        from hfvision import Loader

        def megabytes(name):
            lines = pathlib.Path("/proc/self/status").read_text().splitlines()
            return next(int(line.split()[1]) for line in lines if line.startswith(name)) // 1000

        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before, tiles, pixels = megabytes("VmRSS"), 0, 0
        for batch in Loader(hfvision.stream(sys.argv[1]).tile(512).shuffle(), 16):
            tiles += len(batch)
            pixels += sum(int(target["masks"].sum()) for target in batch.targets)
        print(tiles, pixels, megabytes("VmHWM") - before)
    """
    # Else glibc keeps up to 200 MB of freed buffers, more in one run than in the next.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(10**6))
    tiles, pixels, peak = map(int, run_python(tmp_path, code, out).stdout.split())
    assert (tiles, pixels > 100_000, peak < most) == (len(hfvision.prepare_sahi_split((side, side))), True, True)
