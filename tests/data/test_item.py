import numpy as np
import PIL.Image
import pytest

from hfvision import BoxTarget, ImageWithBoxes
from tests.support.images import encode, texture

PIXELS = texture(6, 9)
TARGET = BoxTarget([[1, 0, 2, 1]], [7], (6, 9))


@pytest.mark.parametrize("image", [PIXELS, PIL.Image.fromarray(PIXELS), encode(PIXELS, "PNG")])
def test_an_item_unpacks_to_image_and_target(image):
    x, y = ImageWithBoxes(image, TARGET)
    assert np.array_equal(x, PIXELS)
    assert y is TARGET


def test_an_image_that_does_not_fit_its_target_is_refused():
    with pytest.raises(ValueError, match=r"\(9, 6\).*\(6, 9\)"):
        ImageWithBoxes(PIXELS, TARGET).replace(image=texture(9, 6))
    with pytest.raises(ValueError, match="uint8"):
        ImageWithBoxes(PIXELS / 255, TARGET)
