import json

import numpy as np
import pytest
import torch

import hfvision
from hfvision import DataWarning
from hfvision import transforms as T
from tests.support.batches import ranks
from tests.support.formats import box_csv
from tests.support.painted import painted_stream, perfect
from tests.support.processes import torchrun
from tests.support.scoring import average_precision
from tests.support.told import built

PREPARED = {
    "letterbox": lambda stream: stream.map(T.Letterbox((256, 320))),
    "tiles": lambda stream: stream.tile(64).shuffle(1).map(T.Resize(128)),
    "objects": lambda stream: stream.objects((192, 128)),
}


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return painted_stream(tmp_path_factory.mktemp("painted") / "out")


def scored(metric, stream, predict=perfect):
    for loader in ranks(stream, 3, 6):
        for batch in loader:
            metric.update(batch, predict(batch))
    return metric.compute()


@pytest.mark.parametrize("name", PREPARED)
def test_perfect_predictions_score_1(name, stream):
    prepared = PREPARED[name](stream)
    figures = scored(hfvision.CocoMetric(prepared), prepared)
    assert [figures[name] for name in ("map", "map_50", "mar", "mask_map", "keypoint_map")] == [1] * 5
    assert (figures["map_large"], figures["map_per_class"]["colour 3"], figures["map_per_class"]["colour 26"]) == (
        -1,
        1,
        -1,
    )


def test_whole_images_are_scored_from_their_tiles_or_objects(stream, shard_dir):
    for whole in (stream, hfvision.stream(shard_dir, "train")):  # the second has objects that overlap
        figures = scored(hfvision.CocoMetric(whole), whole.tile(32, 0.3, 0, include_whole=whole is stream))
        assert (figures["map"], figures["mask_map"], figures.get("keypoint_map", 1)) == (1, 1, 1)
    assert scored(hfvision.CocoMetric(stream), PREPARED["objects"](stream))["keypoint_map"] == 1


def test_the_figures_are_those_of_pycocotools(shard_dir):
    stream, results, torch_rng = hfvision.stream(shard_dir, "train").map(T.Resize(100)), [], torch.manual_seed(0)

    def roughly(batch):
        found = [
            own
            | {
                "boxes": own["boxes"] + 3 * torch.rand(len(own["boxes"]), 1, generator=torch_rng),
                "masks": own["masks"].roll(2, dims=2),
                "scores": torch.rand(len(own["boxes"]), generator=torch_rng),
            }
            for own in batch.targets
        ]
        results.extend(hfvision.coco_results(batch, found, first_label=0))
        return found

    figures, truth = scored(hfvision.CocoMetric(stream), stream, roughly), hfvision.coco_ground_truth(stream)
    assert 0.1 < figures["map"] < 0.95 and figures["map"] == pytest.approx(average_precision(truth, results), abs=1e-6)
    assert figures["mask_map"] == pytest.approx(average_precision(truth, results, "segm"), abs=1e-6)


def test_nothing_found_some_unseen_and_strangers(stream):
    metric, batch = hfvision.CocoMetric(stream.select(range(8))), hfvision.collate([stream[0]])
    with pytest.raises(ValueError, match="no sample"):
        metric.compute()
    metric.update(batch, [{"boxes": np.zeros((0, 4)), "scores": [], "labels": []}])
    with (
        pytest.warns(DataWarning, match="1 of the stream's 8"),
        pytest.warns(DataWarning, match="no prediction at all"),
    ):
        assert metric.compute()["map"] == 0
    with pytest.raises(ValueError, match="'image 9' is no sample"):
        metric.update(other := hfvision.collate([stream[9]]), perfect(other))
    with pytest.raises(ValueError, match="label 27"):
        metric.update(batch, [{"boxes": [[1, 1, 5, 5]], "scores": [1], "labels": [27]}])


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


@pytest.mark.slow
def test_ranks_are_gathered(tmp_path):
    painted_stream(tmp_path / "out", semantic=True)
    script = tmp_path / "score.py"
    script.write_text(
        """
import json, pathlib, sys, torch, hfvision
torch.distributed.init_process_group("gloo")
folder, rank = pathlib.Path(sys.argv[1]), torch.distributed.get_rank()
stream = hfvision.stream(folder / "out")
coco, iou = hfvision.CocoMetric(stream), hfvision.MeanIoU(stream)
for batch in hfvision.Loader(stream, 2):
    coco.update(batch, [own | {"scores": own["area"], "boxes": own["boxes"] + 60 * rank} for own in batch.targets])
    iou.update(batch, batch.semantic if rank == 0 else batch.semantic * 0 + 26)
(folder / f"{rank}.json").write_text(json.dumps([coco.compute()["map"], iou.compute()["iou_per_class"]]))
torch.distributed.destroy_process_group()
"""
    )
    assert torchrun(2, script, tmp_path).wait(200) == 0
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and first[0] == pytest.approx(14 / 26) and sum(own == 1 for own in first[1].values()) == 14


def test_a_model_may_count_its_classes_from_one(root):
    box_csv(root)
    stream = built("box_csv", root)[0]["train"]
    metric, target = hfvision.CocoMetric(stream, first_label=1), stream[0].target
    metric.update([stream[0]], [{"boxes": target.boxes, "labels": target.labels + 1, "scores": [0.9, 0.8]}])
    assert metric.compute()["map"] == 1
