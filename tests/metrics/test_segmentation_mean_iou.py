import numpy as np
import pytest
import torch

import hfvision
from hfvision import transforms as T
from tests.metrics.test_coco_metric import scored
from tests.support.images import texture
from tests.support.painted import painted_stream


def test_mean_iou(tmp_path):
    stream = painted_stream(tmp_path / "out", semantic=True)
    for prepared in (stream.map(T.Letterbox(512)), stream.tile(64), stream):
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


def masked(folder, masks):
    items = [
        hfvision.ImageWithMasks(texture(*own.shape), hfvision.MaskTarget(own), key=f"{n}.png")
        for n, own in enumerate(masks)
    ]
    return hfvision.stream(hfvision.write(items, folder, classes=["a", "b", "c"], progress=False))


def test_logits_are_interpolated_once_to_the_original_size(tmp_path):
    logits = torch.randn(1, 3, 5, 8, generator=torch.manual_seed(0))
    mask = torch.nn.functional.interpolate(logits, (45, 70), mode="bilinear").argmax(dim=1)[0].numpy().astype(np.uint8)
    stream = masked(tmp_path / "out", [mask])
    small = stream.map(T.Resize((20, 32)))
    assert scored(hfvision.MeanIoU(stream), small, lambda batch: logits.expand(len(batch), -1, -1, -1))["miou"] == 1
    assert 0.6 < scored(hfvision.MeanIoU(stream), small, lambda batch: batch.semantic)["miou"] < 0.95


def test_images_of_one_key_count_each_and_classes_are_matched_by_name(tmp_path):
    both = hfvision.concat(*(masked(tmp_path / str(n), [np.full((20, 30), n, np.uint8)]) for n in range(2)))
    assert scored(hfvision.MeanIoU(both), both.map(T.Resize(10)), lambda batch: batch.semantic * 0 + 1)["miou"] == 0.25
    assert (
        scored(hfvision.MeanIoU(both), both.select_classes(["c", "a", "b"]), lambda batch: batch.semantic)["miou"] == 1
    )
    with pytest.raises(ValueError, match="one too high"):
        scored(hfvision.MeanIoU(both), both, lambda batch: batch.semantic + 1)


def test_masks_that_a_function_has_changed_are_not_scored_against_the_stored_ones(tmp_path):
    stream = masked(tmp_path / "out", [np.arange(600, dtype=np.uint8).reshape(20, 30) % 2])
    changed = stream.map(lambda item: item.replace(target=hfvision.MaskTarget(item.target.semantic * 2)))
    assert scored(hfvision.MeanIoU(changed), changed, lambda batch: batch.semantic)["miou"] == 1
    with pytest.raises(ValueError, match="changed the classes"):
        scored(hfvision.MeanIoU(changed), changed.map(T.Resize(40)), lambda batch: batch.semantic)
