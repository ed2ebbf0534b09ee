import numpy as np
import pytest

import hfvision
from hfvision import transforms as T
from tests.support.images import texture


def test_segments_are_matched_and_crowds_and_pixels_without_a_class_excuse(tmp_path):
    # In columns of 10: sky, sky, a cat, another cat, a crowd of cats, and no class.
    columns = np.arange(60)[None].repeat(20, axis=0) // 10
    masks = [columns == number for number in (2, 3, 4)]
    objects = hfvision.BoxTarget(
        hfvision.ops.masks_to_boxes(np.array(masks)), [0] * 3, (20, 60), masks=masks, iscrowd=[0, 0, 1]
    )
    target = hfvision.MaskTarget(np.array([1, 1, 0, 0, 0, 255], np.uint8)[columns], instances=objects)
    metainfo = hfvision.Metainfo(task="segmentation", classes=("cat", "sky", "sea"), things=("cat",))
    item = hfvision.ImageWithMasks(texture(20, 60), target, metainfo=metainfo)
    stream = hfvision.stream(hfvision.write([item], tmp_path / "out", progress=False))
    ids = np.repeat([7, 8, 9, 3, 4, 5], [15, 5, 12, 8, 10, 10])[None].repeat(20, axis=0)
    segments = [{"id": own, "label_id": label} for own, label in ((7, 1), (8, 2), (9, 0), (3, 1), (4, 0), (5, 2))]
    metric = hfvision.PanopticQuality(stream)
    batch = hfvision.collate([T.Resize((40, 180))(stream[0])])
    metric.update(batch, [{"segmentation": ids.repeat(2, axis=0).repeat(3, axis=1), "segments_info": segments}])
    figures = metric.compute()
    cat, sky = 10 / 12 / 1.5, 15 / 20 / 1.5
    assert figures["pq_per_class"] == pytest.approx({"cat": cat, "sky": sky, "sea": 0})
    assert (figures["pq"], figures["pq_things"], figures["rq_stuff"]) == pytest.approx(((cat + sky) / 3, cat, 1 / 3))
