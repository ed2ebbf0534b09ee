import cv2
import numpy as np
import pytest

from hfvision import transforms as T
from hfvision.data.raster import ArrayRaster
from hfvision.render import image_filters
from hfvision.window import Window
from tests.support.images import difference, texture
from tests.support.scenes import item_of

FILTERS = [
    image_filters.Blur((5, 9), (1, 2)),
    image_filters.Erase(Window(250, 260, 40, 50), 3),
    image_filters.Erase(Window(250, 260, 40, 50), (1, 2, 3)),
    image_filters.Channels(1),
    image_filters.Sharpness(1.8),
    image_filters.Noise(0, 9, 5),
    image_filters.JpegLoss(40),
]


@pytest.mark.parametrize("operation", FILTERS, ids=lambda own: type(own).__name__)
def test_a_filter_renders_only_its_window_and_as_in_the_whole(operation):
    class Watched(ArrayRaster):
        def read(self, window):
            windows.append(window)
            return super().read(window)

    windows, filtered = [], image_filters.FilteredRaster(Watched(texture(601, 803)), operation)
    whole = filtered.to_array()
    for window in (Window(0, 0, 9, 30), Window(270, 281, 33, 70), Window(590, 770, 11, 33)):
        assert np.array_equal(filtered.read(window), whole[window.slices])
        assert max(windows[-1].size) <= 256


def test_a_blur_before_a_crop_blurs_only_the_crop(monkeypatch):
    shapes, blur = [], cv2.GaussianBlur
    monkeypatch.setattr(cv2, "GaussianBlur", lambda *a, **k: shapes.append(a[0].shape) or blur(*a, **k))
    image = T.Compose([T.GaussianBlur(5), T.CenterCrop((20, 30))])(item_of(texture(400, 500)), 0).image
    assert (image.shape, shapes) == ((20, 30, 3), [(24, 34, 3)])


def test_jpeg_loss_of_a_grey_image():
    grey = T.Grayscale()(texture(30, 50))
    for found in (T.Compose([T.Grayscale(), T.JPEG(90)])(texture(30, 50), 0), T.JPEG(90)(grey[..., 0], 0)):
        assert 0 < difference(np.atleast_3d(found), grey).mean() < 3
