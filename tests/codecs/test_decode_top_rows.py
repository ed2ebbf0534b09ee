"""The decoders that stop early, beside Pillow and OpenCV on the whole file."""

import io

import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfvision import DataError
from hfvision.codecs.decode import encoded_file
from hfvision.codecs.jpeg.libjpeg import decode_jpeg
from hfvision.codecs.png import decode_png
from hfvision.data.file_raster import FileRaster
from hfvision.window import Window
from tests.support.images import encode, texture

PIXELS = texture(150, 67, grain=2)
FILES = {
    **{f"jpeg, subsampling {n}": encode(PIXELS, subsampling=n) for n in range(3)},
    "grey jpeg": encode(PIXELS, mode="L"),
    "jpeg with restarts": encode(PIXELS, restart_marker_rows=1),
    "jpeg in RGB": encode(PIXELS, keep_rgb=True, subsampling=0),
    "mirrored jpeg": encode(PIXELS, orientation=2),
    "png": encode(PIXELS, "PNG"),
    "grey png": encode(PIXELS, "PNG", "L"),
    "png with a transparent colour": encode(PIXELS, "PNG", transparency=(1, 2, 3)),
    "png from OpenCV": cv2.imencode(".png", PIXELS)[1].tobytes(),
    "grey png from OpenCV": cv2.imencode(".png", PIXELS[..., 0])[1].tobytes(),
}
OTHERS = {
    "progressive": encode(PIXELS, progressive=True),
    "upside down": encode(PIXELS, orientation=3),
    "turned": encode(PIXELS, "PNG", orientation=6),
    "palette": encode(PIXELS, "PNG", "P"),
}


def picture(data):
    return FileRaster(encoded_file(data, "a"))


@pytest.mark.parametrize("kind", FILES | OTHERS)
def test_the_top_rows_are_those_of_the_whole_image(kind, capfd):
    data = (FILES | OTHERS)[kind]
    whole = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    for rows in range(1, len(whole) + 1):
        assert np.array_equal(picture(data).read(Window(0, 0, rows, whole.shape[1])), whole[:rows])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("kind", FILES)
def test_the_usual_files_are_not_decoded_to_their_end(kind):
    decode = decode_jpeg if "jpeg" in kind else decode_png
    assert 40 <= len(decode(np.frombuffer(FILES[kind], np.uint8), 40)) <= 56


@pytest.mark.parametrize("kind", ["jpeg, subsampling 2", "png"])
def test_a_file_that_is_cut_off_below_the_window_is_still_refused(kind):
    with pytest.raises(DataError, match="cut off"):
        picture(FILES[kind][:-900]).read(Window(0, 0, 10, 10))


@settings(max_examples=300)
@given(st.sampled_from(["png", "png from OpenCV"]), st.integers(33, 9000), st.integers(1, 255))
def test_a_changed_png_is_refused_or_right(kind, place, change):
    data = bytearray(FILES[kind])
    data[place] ^= change
    pixels = decode_png(np.frombuffer(data, np.uint8), 150)
    assert pixels is None or np.array_equal(pixels, PIL.Image.open(io.BytesIO(FILES[kind])))
