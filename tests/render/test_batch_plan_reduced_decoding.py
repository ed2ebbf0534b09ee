import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import hfvision
from hfvision import transforms as T
from hfvision.data import file_raster
from tests.support.images import difference, encode, save, texture

SIZE = 1003, 1309  # no multiple of a block, so that a mirrored file has a margin


def stream_of(tmp_path, pixels, **options):
    path = save(tmp_path / "data/a/photo.jpg", encode(pixels, quality=95, **options))
    upright = np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(path)).convert("RGB"))
    shards = hfvision.build("image_folder", tmp_path / "data", tmp_path / "out", progress=False)
    return hfvision.stream(shards), upright


def by_torchvision(pixels, size):
    return F.resize(torch.from_numpy(pixels).permute(2, 0, 1), size).permute(1, 2, 0).numpy()


@pytest.fixture
def factors(monkeypatch):
    found, decode = [], file_raster.decode_region

    def noting(file, window, reduced_by, *out):
        found.extend([reduced_by] * (reduced_by > 1))
        return decode(file, window, reduced_by, *out)

    monkeypatch.setattr(file_raster, "decode_region", noting)
    return found


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_is_where_torchvision_has_it(tmp_path, factors, orientation):
    stream, upright = stream_of(tmp_path, texture(*SIZE, grain=40), orientation=orientation)
    for size in ((300, 330), (150, 170), (70, 80)):
        item = T.functional.resize(T.functional.crop(stream[0], 101, 203, 701, 750), size)
        own, *shifted = (
            difference(item.image, by_torchvision(upright[top:, left:][:701, :750], size))[1:-1, 1:-1].mean()
            for top, left in ((101, 203), (100, 203), (102, 203), (101, 202), (101, 204))
        )
        assert own < min(1.2, *shifted)
    assert factors == [2, 4, 8]


@pytest.mark.parametrize("size", [(400, 520), (230, 300), (110, 140)])
def test_fine_detail_gives_no_more_moire_than_after_a_whole_decoding(tmp_path, size):
    rows, columns = np.indices(SIZE)
    rings = (127 + 120 * np.cos((rows**2 + columns**2) / 1100)).astype(np.uint8)
    stream, upright = stream_of(tmp_path, np.dstack([rings] * 3))
    reduced, whole = (T.Resize(size)(item).image for item in (stream[0], stream[0].replace(image=upright)))
    reference = by_torchvision(upright, size)
    assert difference(reduced, reference).mean() <= 1.1 * difference(whole, reference).mean()


def test_the_route_does_not_depend_on_the_cache(tmp_path, factors):
    stream, _ = stream_of(tmp_path, texture(*SIZE))
    cached, resize = stream.cache("20MB", folder=tmp_path), T.Resize(200)
    assert cached[0].image.shape[:2] == SIZE
    expected = resize(stream[0]).image
    assert all(np.array_equal(resize(cached[0]).image, expected) for _ in range(2))
    assert factors == [4, 4]


@pytest.mark.parametrize("options", [{"progressive": True}, {"mode": "CMYK"}, {"mode": "L"}, {"subsampling": 0}])
def test_other_kinds_of_jpeg(tmp_path, options):
    stream, _ = stream_of(tmp_path, texture(*SIZE, grain=40), **options)
    expected = by_torchvision(stream[0].image, (200, 260))
    assert difference(T.Resize((200, 260))(stream[0]).image, expected).mean() < 1.2


@pytest.mark.parametrize("oddity", [(b"\xff\xdb", b"\0\0\0\xff\xdb"), (b"JFIF\0\x01", b"JFIF\0\x03")])
def test_a_harmless_oddity_in_the_header(oddity):
    data = encode(texture(*SIZE, grain=40))
    odd, clean = (T.Resize(224)(hfvision.ImageWithLabel(own, 0)).image for own in (data.replace(*oddity, 1), data))
    assert difference(odd, clean).mean() < 1.5
