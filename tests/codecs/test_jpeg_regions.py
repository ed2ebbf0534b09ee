"""The decoder of JPEG regions, against libjpeg-turbo."""

import json
import signal

import cv2
import numpy as np
import pytest

from hfvision.codecs.jpeg import regions
from hfvision.codecs.jpeg.segments import read_baseline
from hfvision.codecs.seek_tables import CutOffError, make_seek_table
from hfvision.window import Window
from tests.support.images import encode, texture
from tests.support.jpegs import SAMPLINGS, crafted_jpeg, random_jpeg, random_window, reference
from tests.support.mutations import ROUNDS, SEED
from tests.support.processes import python

PIXELS = texture(70, 110)


def assert_crops_are_exact(rng, data, table):
    arrays = np.frombuffer(data, np.uint8), np.frombuffer(table, np.uint8)
    for reduced_by in (1, 2, 4, 8):
        expected = reference(data, reduced_by)
        for window in (Window.whole(expected.shape[:2]), *(random_window(rng, expected.shape[:2]) for _ in range(3))):
            out = np.empty((*window.size, 3), np.uint8)
            assert regions.decode_into(*arrays, window, reduced_by, out)
            assert np.array_equal(out, expected[window.slices]), (read_baseline(data), reduced_by, window)


def check_generated(seed, count):
    rng, without_table = np.random.default_rng(seed), 0
    for _ in range(count):
        data = random_jpeg(rng, (70, 150) if rng.random() < 0.9 else (130, 420))
        if table := make_seek_table(data, "a.jpg"):
            assert_crops_are_exact(rng, data, table)
        without_table += table is None
    assert without_table <= count // 50  # noise under coarse steps can pass the limit of energy


@pytest.mark.parametrize("part", range(4))
def test_crops_of_generated_files_are_exact(part):
    check_generated(4 * SEED + part, 500 * ROUNDS)


@pytest.mark.slow
def test_a_generic_processor_gives_the_same(tmp_path):
    code = "from tests.codecs.test_jpeg_regions import check_generated; check_generated(99, 200)"
    result = python("-c", code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr


def test_crops_of_real_files_are_exact(real_data):
    rng, files = np.random.default_rng(0), [path.read_bytes() for path in sorted(real_data.rglob("*.jp*g"))]
    for data in files:
        table = make_seek_table(data, "a.jpg")
        assert table or read_baseline(data) is None
        if table:
            assert_crops_are_exact(rng, data, table)
    assert sum(read_baseline(data) is None for data in files) < len(files) / 20


def test_a_large_window_is_decoded_in_bands(monkeypatch):
    monkeypatch.setattr(regions, "_BAND_PIXELS", 1)
    monkeypatch.setattr(regions, "_LEAST_BAND_ROWS", 7)
    assert_crops_are_exact(np.random.default_rng(0), data := encode(PIXELS), make_seek_table(data, "a.jpg"))


def sampled(factor):
    return cv2.imencode(".jpg", PIXELS, (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor))[1].tobytes()


OTHERS = {
    "progressive": encode(PIXELS, progressive=True),
    "CMYK": encode(PIXELS, mode="CMYK"),
    "RGB": encode(PIXELS, keep_rgb=True),
    "4:1:1": sampled(cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411),
    "4:4:0": sampled(cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440),
    "narrow": encode(PIXELS[:, :16].copy()),
    "without its end marker": encode(PIXELS)[:-2],
    "restart markers out of turn": encode(PIXELS, restart_marker_blocks=2).replace(b"\xff\xd1", b"\xff\xd2"),
    "PNG": encode(PIXELS, "PNG"),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_files_get_no_table(kind):
    assert make_seek_table(OTHERS[kind], "a.jpg") is None


@pytest.mark.parametrize("kind", SAMPLINGS)
def test_coefficients_that_could_overflow_get_no_table(kind):
    rng = np.random.default_rng(0)
    assert make_seek_table(crafted_jpeg(rng, (30, 50), kind, norm=1990), "a.jpg")
    assert make_seek_table(crafted_jpeg(rng, (30, 50), kind, norm=2200), "a.jpg") is None
    assert make_seek_table(crafted_jpeg(rng, (30, 50), kind, norm=200_000), "a.jpg") is None


@pytest.mark.parametrize("restarts", [0, 3])
def test_a_scan_that_lacks_any_of_its_bytes_is_cut_off(restarts):
    data = encode(PIXELS[:20, :40].copy(), restart_marker_blocks=restarts)
    for end in range(read_baseline(data).start, len(data) - 2):
        for ending in (b"", b"\xff\xd9"):
            with pytest.raises(CutOffError, match=r"a\.jpg .* is cut off"):
                make_seek_table(data[:end].removesuffix(b"\xff") + ending, "a.jpg")
    assert make_seek_table(data + b"a preview", "a.jpg")


@pytest.mark.slow
def test_no_damage_makes_it_leave_its_buffers_or_differ_from_libjpeg_turbo():
    result = python("-m", "tests.codecs.guarded_jpeg", SEED, 5000 * ROUNDS, timeout=240 * ROUNDS)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert len(outcomes) == 6 and min(outcomes.values()) > 50


@pytest.mark.slow
def test_the_guard_pages_catch_a_buffer_that_is_too_short():
    assert python("-m", "tests.codecs.guarded_jpeg", 0, 100, 64).returncode == -signal.SIGSEGV
