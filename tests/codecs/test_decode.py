import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from hfvision import DataError
from hfvision.codecs.decode import encoded_file
from hfvision.codecs.headers import read_header, strip_metadata
from hfvision.data.file_raster import FileRaster
from tests.support.images import difference, encode, texture

PIXELS = texture(40, 100)


def decode(data):
    return FileRaster(encoded_file(data, "x.jpg")).to_array()


@pytest.mark.parametrize(
    ("codec", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")],
        *[("BMP", "RGB"), ("GIF", "P"), ("WEBP", "RGB"), ("TIFF", "RGB")],
    ],
)
def test_every_codec_and_mode_gives_pillows_rgb(codec, mode):
    data = encode(PIXELS, codec, mode)
    assert difference(decode(data), PIL.Image.open(io.BytesIO(data)).convert("RGB")).max() <= 2


@pytest.mark.parametrize("codec", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(codec):
    data = encode(PIXELS[..., 0].astype(np.uint16) * 257, codec)
    assert np.array_equal(decode(data), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("codec", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_pictures_are_upright_as_pillow_shows_them(codec, orientation):
    data = encode(PIXELS, codec, orientation=orientation)
    assert difference(decode(data), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))).max() <= 2


@pytest.mark.parametrize("codec", ["JPEG", "PNG"])
def test_stripping_metadata_leaves_the_file_that_never_had_any(codec):
    stripped = strip_metadata(encode(PIXELS, codec, orientation=6), "x")
    assert stripped == encode(PIXELS, codec)
    assert read_header(stripped, "x") == ((40, 100), 1)


@pytest.mark.parametrize("codec", ["JPEG", "PNG", "BMP"])
def test_a_cut_off_file_is_an_error_that_names_it(codec):
    data = encode(texture(200, 300), codec)
    with pytest.raises(DataError, match=r"x\.jpg.*cut off"):
        decode(data[: len(data) // 2])
