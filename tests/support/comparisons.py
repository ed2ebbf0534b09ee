"""Each of our functions with arguments that torchvision's of the same name takes too."""

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from hfvision.transforms import functional as F
from tests.support.images import difference, texture

SIZE = 91, 140
BILINEAR = {"interpolation": v2.InterpolationMode.BILINEAR}
_CORNERS = [[0, 0], [139, 0], [139, 90], [0, 90]]


def _displacement():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return v2.ElasticTransform(80, 6).make_params([torch.zeros(3, *SIZE)])["displacement"]


GEOMETRY = {
    "resize, larger": ("resize", {"size": [150, 171]}),
    "resize, by the short edge": ("resize", {"size": [60]}),
    "resize, 3x smaller": ("resize", {"size": [30, 47]}),
    "resize, bicubic": ("resize", {"size": [150, 171], "interpolation": v2.InterpolationMode.BICUBIC}),
    "crop": ("crop", {"top": -4, "left": 30, "height": 60, "width": 120}),
    "center_crop": ("center_crop", {"output_size": [50, 161]}),
    "resized_crop": ("resized_crop", {"top": 9, "left": 30, "height": 60, "width": 70, "size": [77, 99]}),
    **{
        f"pad, {mode}": ("pad", {"padding": [3, 9, 14, 0], "padding_mode": mode})
        for mode in ("constant", "edge", "reflect", "symmetric")
    },
    "hflip": ("hflip", {}),
    "vflip": ("vflip", {}),
    "rotate": ("rotate", {"angle": 25.0, "center": [50.0, 30.0], **BILINEAR}),
    "rotate, expand": ("rotate", {"angle": -33.0, "expand": True, **BILINEAR}),
    "rotate, a quarter": ("rotate", {"angle": 90.0, "expand": True, **BILINEAR}),
    "affine": ("affine", {"angle": 12.0, "translate": [7.5, -4.0], "scale": 1.2, "shear": [9.0, -5.0], **BILINEAR}),
    "perspective": ("perspective", {"startpoints": _CORNERS, "endpoints": [[12, 5], [120, 17], [133, 80], [4, 88]]}),
    "elastic": ("elastic", {"displacement": _displacement()}),
}
COLOR = {
    "adjust_brightness": ("adjust_brightness", {"brightness_factor": 1.4}),
    "adjust_contrast": ("adjust_contrast", {"contrast_factor": 1.6}),
    "adjust_saturation": ("adjust_saturation", {"saturation_factor": 0.4}),
    "adjust_hue": ("adjust_hue", {"hue_factor": -0.2}),
    "adjust_gamma": ("adjust_gamma", {"gamma": 0.6, "gain": 1.1}),
    "rgb_to_grayscale": ("rgb_to_grayscale", {}),
    "gaussian_blur": ("gaussian_blur", {"kernel_size": [9, 5], "sigma": [2.0, 0.8]}),
    "gaussian_blur, default sigma": ("gaussian_blur", {"kernel_size": [7, 3]}),
    "erase": ("erase", {"i": 5, "j": 20, "h": 30, "w": 41, "v": torch.tensor(9, dtype=torch.uint8)}),
}


def both(case, ours, theirs):
    name, arguments = (GEOMETRY | COLOR)[case]
    return getattr(F, name)(ours, **arguments), getattr(v2.functional, name)(theirs, **arguments)


def pixel_differences(case):
    """The mean over all pixels, and the largest that is not within two pixels of a gap's edge."""
    pixels = texture(*SIZE)
    ours, theirs = both(case, pixels, tv_tensors.Image(torch.from_numpy(pixels).permute(2, 0, 1)))
    errors = difference(ours, theirs.permute(1, 2, 0))
    is_image = torch.ones(1, *errors.shape[:2])
    if case in GEOMETRY:
        is_image = both(case, pixels, torch.ones(1, *SIZE))[1]
    near_edge = torch.nn.functional.max_pool2d(((is_image - is_image.round()).abs() > 1e-3).float(), 5, 1, 2)[0]
    return errors.mean(), errors[np.array(near_edge.tolist()) == 0].max()
