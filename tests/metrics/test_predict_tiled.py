from functools import partial

import numpy as np
import pytest
import rasterio
import torch
import torchvision

import hfvision
from tests.support.images import texture
from tests.support.tiffs import save_geotiff


def find_one(tiles):
    return [{"boxes": [[5, 2, 20, 12]], "labels": [1], "scores": [0.5]}] * len(tiles)


class Detector(torchvision.models.detection.RetinaNet):
    def __init__(self):
        torch.nn.Module.__init__(self)

    def forward(self, tiles):
        return find_one(tiles)


class Predictor:
    def __init__(self, model):
        self.model = model

    def __call__(self, tiles):
        return self.model(tiles)


DETECTOR = Detector()


@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.Sequential,
        Predictor,
        lambda model: model.forward,
        lambda model: lambda tiles: model(tiles),
        lambda model: lambda tiles: DETECTOR(tiles),
        lambda model: torch.no_grad()(lambda tiles: model(tiles)),
        lambda model: partial(lambda detector, tiles: detector(tiles), model),
    ],
    ids=["module", "object", "method", "closure", "global", "decorated", "partial"],
)
def test_the_labels_of_a_wrapped_detector_of_torchvision_are_marked(wrap):
    assert hfvision.predict_tiled(wrap(Detector()), texture(30, 50), 32).extras["first_label"] == 1


def test_a_detector_that_only_has_parts_of_torchvisions_is_not_marked():
    model = torch.nn.Sequential(torchvision.models.detection.anchor_utils.AnchorGenerator())
    model.forward = find_one
    for unmarked in (model, find_one, Predictor(model)):
        assert "first_label" not in hfvision.predict_tiled(unmarked, texture(30, 50), 32).extras


def test_the_collar_of_an_orthophoto_gets_no_class_after_its_pixels_were_read(tmp_path):
    pixels = texture(70, 110).clip(1)
    pixels[:28, :40] = 0
    item = hfvision.stream(save_geotiff(tmp_path / "a.tif", pixels, nodata=0))[0]
    assert np.array_equal(item.image, pixels) and item.nodata is None
    hfvision.predict_tiled(torch.nn.Identity(), item, 64, out=tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as file:
        assert np.array_equal(file.read(1) == 255, pixels[..., 0] == 0)
