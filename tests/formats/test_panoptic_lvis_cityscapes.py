import numpy as np
import pytest

import hfvision
from hfvision import transforms as T
from tests.support import formats
from tests.support.images import blocks, encode, save
from tests.support.told import built


def test_mask2former_gets_each_pixel_once_after_transforms_and_in_tiles(root):
    formats.coco_panoptic(root)
    stream = built("coco_panoptic", root)[0]["train"]
    assert stream.metainfo.things == ("hen", "owl")
    processor = pytest.importorskip("transformers").Mask2FormerImageProcessor()
    turned = T.Compose([T.RandomHorizontalFlip(1), T.Resize((48, 80))])
    for variant in (stream, stream.map(turned), stream.tile(16), stream.map_classes({"hen": "sky"})):
        for batch in hfvision.Loader(variant, 1):
            inputs = batch.to_transformers(processor)
            masks, labels = inputs["mask_labels"][0].numpy(), inputs["class_labels"][0].numpy()
            painted = np.where(masks.any(axis=0), labels[masks.argmax(axis=0)], 255)
            assert masks.sum(axis=0).max() == 1
            assert np.array_equal(painted, batch.semantic[0])


def test_lvis_keeps_its_lists_of_classes(root):
    formats.lvis(root)
    extras = built("lvis", root)[0]["train"][0].target.extras
    assert (list(extras["neg_category_ids"]), list(extras["not_exhaustive_category_ids"])) == ([9], [3, 5])


def test_cityscapes_with_train_ids_alone(root):
    formats.photo(root / "leftImg8bit/val/ulm/ulm_0_1_leftImg8bit.png", 0)
    save(root / "gtFine/val/ulm/ulm_0_1_gtFine_labelTrainIds.png", encode(blocks([7, 13, 255]), "PNG"))
    assert np.array_equal(built("cityscapes", root)[0]["validation"][0].target.semantic, blocks([7, 13, 255]))
