import cv2
import numpy as np
import pytest
import torch
import torchvision
from sahi.postprocess import combine
from sahi.prediction import ObjectPrediction

import hfvision
from hfvision import merge_predictions, predict_tiled, prepare_sahi_split
from hfvision.tiling import merge
from hfvision.transforms import functional as F
from tests.support.images import texture

SAHI = {"nms": combine.NMSPostprocess, "nmm": combine.NMMPostprocess, "greedy_nmm": combine.GreedyNMMPostprocess}


def random_predictions(rng, count, tied=False):
    starts = rng.integers(0, 40, (count, 2))
    scores = rng.integers(1, 5, count) / 4 if tied else rng.random(count).astype(np.float32)
    return {
        "boxes": np.hstack((starts, starts + rng.integers(4, 24, (count, 2)))),
        "scores": scores,
        "labels": rng.integers(2, size=count),
    }


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("metric", ["iou", "ios"])
@pytest.mark.parametrize("method", SAHI)
def test_merging_equals_sahis(method, metric, agnostic):
    split, merges = prepare_sahi_split((100, 130), 64, 0.5), 0
    for seed in range(25):
        rng, threshold = np.random.default_rng(seed), (0.25, 0.5)[seed % 2]
        predictions = [random_predictions(rng, rng.integers(7), tied=seed % 3 == 0) for _ in split.crop_windows]
        theirs = [
            ObjectPrediction(
                box.tolist(),
                int(label),
                str(label),
                score=float(score),
                shift_amount=[w.left, w.top],
                full_shape=[100, 130],
            ).get_shifted_object_prediction()
            for own, w in zip(predictions, split.crop_windows, strict=True)
            for box, score, label in zip(*own.values(), strict=True)
        ]
        expected = SAHI[method](threshold, metric.upper(), agnostic)(theirs)
        ours = split.merge(predictions, method=method, metric=metric, threshold=threshold, class_agnostic=agnostic)
        found = zip(ours.boxes.tolist(), ours.scores.tolist(), ours.labels.tolist(), strict=True)
        assert sorted(found) == sorted((list(p.bbox.to_xyxy()), p.score.value, p.category.id) for p in expected), seed
        assert ours.scores.tolist() == sorted(ours.scores.tolist(), reverse=True)
        merges += len(theirs) - len(ours)
    assert merges > 20


@pytest.mark.parametrize("method", ["nms", "nmm", "greedy_nmm"])
def test_rotated_boxes_merge_as_upright_ones_do_before_all_is_turned(method):
    predictions = random_predictions(np.random.default_rng(0), 40)
    upright = hfvision.BoxTarget(
        predictions["boxes"], predictions["labels"], (64, 64), extras={"scores": predictions["scores"]}
    )

    def turn(target):
        return F.rotate(target, 30, expand=True, rotated_boxes=True)

    expected = turn(merge_predictions(upright, method=method, threshold=0.43))
    np.testing.assert_allclose(
        merge_predictions(turn(upright), method=method, threshold=0.43).boxes, expected.boxes, atol=1e-3
    )


def blobs(tiles):
    """A detector of what is bright, with its masks."""
    results = []
    for tile in tiles:
        count, ids = cv2.connectedComponents((tile[0] > 0.5).numpy().view(np.uint8))
        masks = torch.from_numpy(ids == np.arange(1, count)[:, None, None])
        results.append(
            {
                "boxes": hfvision.ops.masks_to_boxes(masks),
                "scores": masks.sum((1, 2)) / 1e4,
                "masks": masks[:, None].float(),
            }
        )
    return results


def test_objects_that_tiles_cut_come_back_whole_with_their_masks():
    rows, columns = np.indices((150, 210))
    discs = np.array([np.hypot(rows - y, columns - x) < r for y, x, r in ((60, 62, 14), (20, 150, 9), (130, 200, 6))])
    pixels = np.dstack([discs.any(axis=0) * np.uint8(255)] * 3)
    for image in (pixels, torch.from_numpy(pixels).permute(2, 0, 1), hfvision.ImageWithLabel(pixels, 0)):
        found = predict_tiled(blobs, image, 64, 0.3, batch_size=5, method="nmm", threshold=0.3)
        assert np.array_equal(found.masks, discs)
        assert np.array_equal(found.boxes, hfvision.ops.masks_to_boxes(discs))
    assert len(predict_tiled(blobs, pixels * 0, 64)) == 0


def test_what_is_found_in_padding_is_left_out():
    def model(tiles):
        return [{"boxes": torch.tensor([[1.0, 25, 6, 40], [1, 40, 6, 50]]), "scores": torch.ones(2)}] * len(tiles)

    assert predict_tiled(model, torch.rand(3, 30, 64), 64).boxes.tolist() == [[1, 25, 6, 30]]


def test_the_whole_image_finds_what_no_tile_holds():
    pixels = np.zeros((128, 256, 3), np.uint8)
    pixels[20:100, 12:240] = 255

    def large_blobs(tiles):
        return [
            own | {"scores": own["boxes"][:, 2] * 0 + (tile[0, -1].sum() == 0)}
            for own, tile in zip(blobs(tiles), tiles, strict=True)
        ]

    assert len(predict_tiled(large_blobs, pixels, 64, method="nms")) > 3
    found = predict_tiled(large_blobs, pixels, 64, include_whole=True, method="nmm")
    assert found.boxes[0].tolist() == [12, 20, 240, 100]


@pytest.mark.parametrize("blend", ["gaussian", "mean"])
@pytest.mark.parametrize("size", [(100, 170), (30, 170)])
def test_stitching_a_pixelwise_model_equals_running_it_whole(size, blend):
    pixels, model = texture(*size), torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Dropout())
    logits = predict_tiled(model, pixels, 64, blend=blend, normalize=([0.5], [0.2]))
    assert model[1].training
    expected = model.eval()((torch.from_numpy(pixels).permute(2, 0, 1) / 255 - 0.5) / 0.2).detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_blending_trusts_the_middle_of_a_tile():
    split, logits = prepare_sahi_split((8, 60), (8, 40), 0.5), torch.tensor([0.0, 1]).reshape(2, 1, 1, 1)
    assert split.stitch(logits, "mean")[0, 0].tolist() == [0] * 20 + [0.5] * 20 + [1] * 20
    row = split.stitch(logits)[0, 0]
    assert (row.diff() >= 0).all()
    assert row[20] < 0.02 < 0.98 < row[39]


def test_a_torchvision_detector_runs_as_it_is(tmp_path):
    torch.manual_seed(0)
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3, detections_per_img=5
    )
    found = predict_tiled(model, texture(100, 150), 100, method="nms", threshold=0.99)
    assert len(found) > 0
    assert found.canvas_size == (100, 150)
    assert hfvision.draw_bounding_boxes(texture(100, 150), found).shape == (100, 150, 3)
    item = hfvision.ImageWithBoxes(texture(100, 150), hfvision.BoxTarget([], [], (100, 150)), key="a")
    stream = hfvision.stream(hfvision.write([item], tmp_path / "out", classes=list("xyz"), progress=False))
    with pytest.raises(ValueError, match="first_label=1"):
        stream.with_targets({"a": found[found.scores > 0]})
    target = stream.with_targets({"a": found}, first_label=1)[0].target
    assert target.labels.tolist() == (found.labels - 1).tolist() and list(target.extras) == ["scores"]


@pytest.mark.parametrize("method", SAHI)
def test_a_box_is_compared_with_its_neighbours_alone_and_the_result_is_the_same(method, monkeypatch):
    rng, compared, overlaps = np.random.default_rng(0), [], merge._overlaps
    starts = rng.uniform(0, 800, (1500, 2))
    boxes = np.hstack((starts, starts + rng.uniform(4, 30, (1500, 2))))
    boxes[:3, 2:] += 400
    predictions = {"boxes": boxes, "scores": rng.uniform(0, 1, 1500) ** 0.5, "labels": np.zeros(1500, int)}
    monkeypatch.setattr(merge, "_overlaps", lambda *a: compared.append(len(a[1])) or overlaps(*a))
    merged = merge_predictions(predictions, method=method)
    assert sum(compared) < 30 * len(boxes) and len(merged) < len(boxes)
    monkeypatch.setattr(merge.BoxGrid, "near", lambda self, number: np.arange(len(boxes)))
    assert np.array_equal(merge_predictions(predictions, method=method).boxes, merged.boxes)


def test_masks_of_none_need_no_image_size():
    found = {"boxes": np.array([[0, 0, 50, 40], [30, 0, 60, 40]]), "scores": np.array([0.9, 0.6]), "masks": None}
    assert hfvision.merge_predictions(found).boxes.tolist() == [[0, 0, 60, 40]]
