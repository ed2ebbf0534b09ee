import numpy as np
import pytest
import torch

import hfvision
from hfvision import DataWarning
from hfvision import transforms as T
from tests.support.batches import ranks
from tests.support.formats import box_csv
from tests.support.gpu import DEVICE
from tests.support.painted import painted_stream, perfect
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
    for loader in ranks(stream, 3, 6, device=DEVICE):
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
                "boxes": own["boxes"] + 3 * torch.rand(len(own["boxes"]), 1, generator=torch_rng).to(DEVICE),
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


def test_a_model_may_count_its_classes_from_one(root):
    box_csv(root)
    stream = built("box_csv", root)[0]["train"]
    metric, target = hfvision.CocoMetric(stream, first_label=1), stream[0].target
    metric.update([stream[0]], [{"boxes": target.boxes, "labels": target.labels + 1, "scores": [0.9, 0.8]}])
    assert metric.compute()["map"] == 1
