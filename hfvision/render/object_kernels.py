"""Compiled loops over one image's objects. The arrays are so small that NumPy's call overhead would dominate."""

import numpy as np

from hfvision.compiling import kernel


@kernel
def move_and_clip(boxes: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Changes (N, 4) float64 xyxy boxes in place: each step encloses their mapped corners, and clips that.

    A step is a row of the six entries of a matrix, then the height and width of its canvas. Returns the shortest side
    that each box has had, and the share of it that the clips have left.
    """
    narrowest, kept_share = np.full(len(boxes), np.inf), np.ones(len(boxes))
    for number in range(len(boxes)):
        left, top, right, bottom = boxes[number, 0], boxes[number, 1], boxes[number, 2], boxes[number, 3]
        for step in range(len(steps)):
            xx, xy, x0, yx, yy, y0, height, width = steps[step]
            left, top, right, bottom = (
                xx * (left if xx > 0 else right) + xy * (top if xy > 0 else bottom) + x0,
                yx * (left if yx > 0 else right) + yy * (top if yy > 0 else bottom) + y0,
                xx * (right if xx > 0 else left) + xy * (bottom if xy > 0 else top) + x0,
                yx * (right if yx > 0 else left) + yy * (bottom if yy > 0 else top) + y0,
            )
            whole_area = max((right - left) * (bottom - top), 1e-12)
            left, right = np.minimum(np.maximum(left, 0.0), width), np.minimum(np.maximum(right, 0.0), width)
            top, bottom = np.minimum(np.maximum(top, 0.0), height), np.minimum(np.maximum(bottom, 0.0), height)
            narrowest[number] = np.minimum(narrowest[number], np.minimum(right - left, bottom - top))
            kept_share[number] *= (right - left) * (bottom - top) / whole_area
        boxes[number, 0], boxes[number, 1], boxes[number, 2], boxes[number, 3] = left, top, right, bottom
    return narrowest, kept_share
