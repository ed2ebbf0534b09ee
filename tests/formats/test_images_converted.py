"""Images that 8-bit RGB would ruin, and those that need another library."""

import io

import datasets
import numpy as np
import PIL.Image
import pillow_heif
import pydicom
import pytest
import tifffile

import hfvision
from hfvision import DataError
from hfvision.formats.common import images
from tests.support.images import HEIGHT, WIDTH, encode, noise, photo, save
from tests.support.told import built, only_item

RAMP = np.linspace(0, 1, HEIGHT * WIDTH).reshape(HEIGHT, WIDTH)


def as_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


RUINED = {
    "scan.png": encode((RAMP * 4095).astype(np.uint16), "PNG"),
    "heat.tif": as_tiff((7000 + RAMP * 150).astype(np.uint16)),
    "bands.tif": as_tiff(noise(0, HEIGHT, WIDTH, 4), photometric="rgb", extrasamples=[0]),
}


@pytest.mark.parametrize("name", RUINED)
@pytest.mark.filterwarnings("ignore:.*has more than")
def test_pixels_that_rgb_would_ruin_need_a_choice_on_every_route(root, name):
    save(root / name, RUINED[name])
    rows = datasets.Dataset.from_dict({"image": [RUINED[name]], "label": [0]}).cast_column("image", datasets.Image())
    for read in (
        lambda **given: only_item("auto", root, **given)[0],
        lambda **given: hfvision.stream(rows, **given)[0],
    ):
        with pytest.raises(DataError, match=r'pixels="native".*pixels="rgb"'):
            read()
        assert read(pixels="rgb").image.shape == (HEIGHT, WIDTH, 3)
        assert len(np.unique(read(pixels="native").image)) > 128


def test_sixteen_bits_that_use_their_range_are_converted(root):
    save(root / "a.png", encode((RAMP * 65535).astype(np.uint16), "PNG"))
    assert len(np.unique(only_item("auto", root)[0].image)) == 256


def write_dicom(path, stored, photometric, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, photometric, 12)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def test_dicom_has_the_units_of_its_modality_and_high_values_bright(root):
    stored = (RAMP * 4000).astype(np.uint16)
    write_dicom(root / "ct/a.dcm", stored, "MONOCHROME2", RescaleSlope=1, RescaleIntercept=-1024)
    write_dicom(root / "xray/b.dcm", stored, "MONOCHROME1")
    ct, xray = built("auto", root, pixels="native")[0]["train"]
    np.testing.assert_equal((ct.image[..., 0], xray.image[..., 0]), (stored.astype(int) - 1024, 4095 - stored))


def test_heic_is_read_and_a_table_may_name_it(root):
    pixels = np.dstack([RAMP * 255, RAMP[::-1] * 255, RAMP * 0 + 40]).astype(np.uint8)
    save(root / "boxes.csv", "filename,class,xmin,ymin,xmax,ymax\na.HEIC,owl,2,1,9,6")
    pillow_heif.from_pillow(PIL.Image.fromarray(pixels)).save(root / "a.HEIC", quality=95)
    assert np.abs(only_item("auto", root)[0].image.astype(int) - pixels).mean() < 6


@pytest.mark.parametrize(("name", "package"), [("b.dcm", "pydicom"), ("b.heic", "pillow-heif")])
def test_a_missing_library_is_named(root, monkeypatch, name, package):
    monkeypatch.setattr(images, "find_spec", lambda name: None)
    save(root / "ant" / name, "pixels")
    with pytest.raises(DataError, match=f"pip install {package}"):
        built("auto", root)
    photo(root / "ant/a.jpg", 0)
    assert f"pip install {package}" in built("auto", root)[1][0]
