import numpy as np
import pytest
import torch

import hfvision
from hfvision import transforms as T
from tests.metrics.test_coco_metric import scored
from tests.support.painted import painted_stream


def test_mean_iou(tmp_path):
    stream = painted_stream(tmp_path / "out", semantic=True)
    for prepared in (stream.map(T.Letterbox(64)), stream.tile(64), stream):
        assert scored(hfvision.MeanIoU(prepared), prepared, lambda batch: batch.semantic)["miou"] == 1

    def logits_without_class_0(batch):
        labels = batch.semantic.long().clamp(max=26)
        return torch.nn.functional.one_hot(labels.where(labels > 0, 26), 27).movedim(-1, 1).float()

    figures = scored(hfvision.MeanIoU(stream), stream, logits_without_class_0)
    counts = np.bincount(np.concatenate([item.target.semantic.ravel() for item in stream]))
    assert figures["miou"] == pytest.approx((25 + counts[26] / (counts[26] + counts[0])) / 27)
    assert figures["pixel_accuracy"] == pytest.approx(1 - counts[0] / counts.sum())
    assert figures["iou_per_class"]["colour 0"] == 0
    batch = hfvision.collate([stream[0]])
    with pytest.raises(ValueError, match="logits for the 27 classes"):
        hfvision.MeanIoU(stream).update(batch, torch.zeros(1, 5, 9, 9))
