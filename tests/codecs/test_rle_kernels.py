import numpy as np
from pycocotools import mask as coco_mask

from hfvision.codecs.rle_kernels import decode_mask


def test_run_lengths_are_decoded_as_by_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, width = rng.choice([1, 2, 7, 60], 2).tolist()
        changes = rng.random(height * width) < rng.choice([0, 0.01, 0.5, 1])
        mask = ((changes.cumsum() + rng.integers(2)) % 2).astype(np.uint8).reshape(width, height).T
        counts = np.frombuffer(coco_mask.encode(mask)["counts"], np.uint8)
        assert np.array_equal(decode_mask(counts, height, width), mask)
