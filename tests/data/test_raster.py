"""The core serves rasters that are not 8-bit RGB."""

import numpy as np
import pytest
import torch

import hfvision
from hfvision import ImageWithLabel
from hfvision import transforms as T
from hfvision.data.raster import ArrayRaster
from hfvision.streams.pixel_cache import DecodeRequest, EvictingCache
from tests.support.images import difference, texture

FILL = 7
each_layout = pytest.mark.parametrize(
    ("bands", "dtype"), [(1, np.float32), (2, np.int16), (4, np.uint16), (5, np.uint8), (13, np.uint16)]
)


def bands_of(count, dtype):
    """Each band is a texture, on a scale of 0 to 255 in uint8 and a hundred times that otherwise."""
    planes = np.dstack([texture(50, 70, band, grain=16)[..., 0] for band in range(count)])
    scale = 1 if dtype == np.uint8 else 100
    return planes, planes.astype(dtype) * dtype(scale), scale


def item_of(values):
    return ImageWithLabel(ArrayRaster(values, "continuous", FILL), 0)


@each_layout
@pytest.mark.parametrize(
    "step",
    [
        T.Resize((71, 95)),
        T.Resize((12, 19)),
        T.RandomResizedCrop((40, 33)),
        T.RandomRotation(40, expand=True),
        T.RandomPerspective(p=1),
        T.ElasticTransform(),
        T.RandomVerticalFlip(1),
        T.Pad((1, 2, 3, 4)),
        T.Pad(5, padding_mode="reflect"),
        T.Letterbox(64, fill=0),
    ],
    ids=lambda step: type(step).__name__,
)
def test_each_band_moves_as_a_grey_photo_does(step, bands, dtype):
    planes, values, scale = bands_of(bands, dtype)
    moved, is_new = step(item_of(values), rng=0).image, step(np.full((50, 70), 255, np.uint8), rng=0) == 0
    expected = np.dstack([step(np.ascontiguousarray(planes[..., band]), rng=0) for band in range(bands)])
    assert (moved.dtype, moved.shape) == (dtype, expected.shape)
    assert difference(moved / scale, expected)[~is_new].max() <= 2 and (moved[is_new] == FILL).all()


@each_layout
def test_tiles_the_shared_cache_and_batches_keep_the_values(bands, dtype):
    _, values, _ = bands_of(bands, dtype)
    item, window = item_of(values), hfvision.Window(3, 9, 20, 31)
    assert np.array_equal(
        EvictingCache(10**6).read(DecodeRequest(1, item.lazy_image, 2), window), values[window.slices]
    )
    batch = hfvision.collate([item, T.functional.crop(item, *window)])
    expected = np.stack([values, np.pad(values[window.slices], ((0, 30), (0, 39), (0, 0)), constant_values=FILL)])
    assert batch.images.dtype == torch.from_numpy(values).dtype
    assert np.array_equal(batch.images.movedim(1, 3), expected)


def test_colour_is_only_for_photos_and_a_batch_has_one_dtype():
    item = item_of(np.zeros((5, 7, 3), np.uint16))
    with pytest.raises(TypeError, match="is for 8-bit photos"):
        T.ColorJitter(0.5)(item)
    with pytest.raises(ValueError, match="3 channels of uint16"):
        hfvision.collate([item, ImageWithLabel(texture(5, 7), 0)])
