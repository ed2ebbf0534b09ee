import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import hfvision
from hfvision import DataError, DataWarning, coco_ground_truth, coco_results
from hfvision import transforms as T
from tests.support.coco import load, write_lone
from tests.support.formats import WRITERS
from tests.support.images import texture
from tests.support.scoring import average_precision


def doubled_and_flipped(item):
    return T.Compose([T.Resize((item.size[0] * 2, item.size[1] * 3)), T.RandomHorizontalFlip(1)])(item)


def perfect(target):
    kept = {name: values[target["iscrowd"] == 0] for name, values in target.items() if values.ndim}
    return kept | {"scores": torch.ones(len(kept["boxes"]))}


def perfect_results(stream):
    batches = hfvision.Loader(stream.map(doubled_and_flipped), 4)
    return [r for batch in batches for r in coco_results(batch, list(map(perfect, batch.targets)), first_label=0)]


def built(name, root, folder, split=None):
    return hfvision.stream(hfvision.build(name, root, folder, progress=False), split)


@pytest.fixture
def train(shard_dir):
    return hfvision.stream(shard_dir, "train")


def test_torchvisions_predictions_score_against_the_source_file(train, coco_dir):
    results = []
    for batch in hfvision.Loader(train.shuffle().map(doubled_and_flipped), 5):
        found = list(map(perfect, batch.to_torchvision(crowds=False)[1]))
        for own, item_id in zip(found, batch.image_ids, strict=True):
            # The source's pixels, since polygons that are filled at another size differ along their edges.
            target = train[item_id - 1].target
            masks = target.masks[target.iscrowd == 0].repeat(2, axis=1).repeat(3, axis=2)[..., ::-1]
            own["masks"] = torch.tensor(0.2 + 0.6 * masks[:, None])
        results += coco_results(batch, found, first_label=1)
    for truth in (COCO(coco_dir / "annotations/instances_train2017.json"), coco_ground_truth(train)):
        assert average_precision(truth, results) == 1
        assert average_precision(truth, results, "segm") == 1


@pytest.mark.parametrize("name", ["voc_detection", "voc_segmentation", "dota", "visdrone", "coco_keypoints"])
def test_any_source_gives_matching_ground_truth(tmp_path, name):
    WRITERS[name](tmp_path / "data")
    stream = built(name, tmp_path / "data", tmp_path / "shards", "validation")
    if name == "dota":  # a rotated box has no exact way through unequal scaling
        moved = stream.map(T.Compose([T.Resize((48, 80)), T.RandomHorizontalFlip(1)]))
        batch = hfvision.collate(list(moved))
        results = coco_results(batch, [perfect(batch.targets[0])], first_label=0)
        np.testing.assert_allclose(results[0]["bbox"], [10, 4, 11, 10], atol=1e-3)
    else:
        results = perfect_results(stream)
    assert average_precision(coco_ground_truth(stream), results) == 1
    if name == "coco_keypoints":
        np.testing.assert_allclose(results[0]["keypoints"][:6], [5, 3, 2, 20, 4, 1], atol=1e-4)
        assert average_precision(coco_ground_truth(stream), results, "keypoints", np.full(3, 0.05)) == 1


def test_each_image_is_there_once_and_whole(train):
    plain = coco_ground_truth(train).dataset
    assert len(plain["images"]) == 23
    changed = train.tile(32).shuffle(3).repeat(2).map(T.Resize((9, 7)))
    for stream in (changed, train.balance(1), hfvision.concat(train, train)):
        assert coco_ground_truth(stream).dataset == plain


def test_filters_and_selected_classes_hold(train):
    stream = train.filter(lambda info: info["image_id"] > 11).select_classes(["brush", "sign"])
    truth = coco_ground_truth(stream)
    assert list(truth.imgs) == list(range(12, 24))
    assert {own["category_id"] for own in truth.anns.values()} == set(truth.cats) == {90, 13}
    assert average_precision(truth, perfect_results(stream)) == 1
    assert list(coco_ground_truth(train.tile(32).filter(lambda info: info["image_id"] == 4)).imgs) == [4]


def test_padding_samples_are_left_out(train):
    results = []
    for rank in range(3):
        for batch in hfvision.Loader(train, 4, rank=rank, world_size=3):
            found = {"boxes": [[1, 2, 5, 9]], "labels": [0], "scores": [0.5]}
            results += coco_results(batch, [found] * len(batch), first_label=0)
    assert sorted(own["image_id"] for own in results) == list(range(1, 24))


def test_what_predict_tiled_returns(train):
    def model(tiles):
        masks = torch.zeros(1, 1, 32, 32)
        masks[..., 3:, 20:] = 0.9
        found = {"boxes": torch.tensor([[20.0, 3, 32, 32]]), "labels": torch.tensor([3]), "scores": torch.ones(1)}
        return [found | {"masks": masks}] * len(tiles)

    item = train[0]
    target = hfvision.predict_tiled(model, item, 32, 0)
    results = coco_results([item], [target], first_label=1)
    assert [own["category_id"] for own in results] == [90] * len(target) != []
    assert np.array_equal([coco_mask.decode(own["segmentation"]) for own in results], target.masks)


@pytest.mark.filterwarnings("ignore:.*category ids are not known")
def test_joined_streams(train, shard_dir, tmp_path):
    joined = hfvision.concat(train, hfvision.stream(shard_dir, "validation").select_classes(["sign"]))
    assert average_precision(coco_ground_truth(joined), perfect_results(joined)) == 1
    with pytest.raises(ValueError, match="leaves images out"):
        coco_ground_truth(hfvision.mix([train, train], length=4))


def test_text_ids_work_and_clashing_ids_are_refused(tmp_path):
    def lone(name, image_id, box):
        categories = [{"id": 1, "name": "cat"}, {"id": "d", "name": "dog"}]
        root = write_lone(tmp_path / name, [{"image_id": image_id, "bbox": box}], {"id": image_id}, None, categories)
        return built("coco_detection", root, tmp_path / f"{name}-shards")

    text, five, other = lone("a", "x-1", [3, 2, 9, 7]), lone("b", 5, [3, 2, 9, 7]), lone("c", 5, [1, 2, 9, 7])
    assert average_precision(coco_ground_truth(text), perfect_results(text)) == 1
    with pytest.raises(DataError, match="one image id 5"):
        coco_ground_truth(hfvision.concat(five, other))
    with pytest.raises(DataError, match="some are text"):
        coco_ground_truth(hfvision.concat(five, text))


def test_classes_that_share_an_id_are_told_apart(tmp_path):
    write_lone(tmp_path / "data/train", categories=[{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}])
    write_lone(tmp_path / "data/valid", categories=[{"id": 1, "name": "dog"}])
    stream = built("coco_detection", tmp_path / "data", tmp_path / "shards", "validation")
    cat = {"boxes": [[10, 5, 40, 25]], "labels": [0], "scores": [1]}
    with pytest.warns(DataWarning, match="one category id"):
        assert average_precision(coco_ground_truth(stream), coco_results([stream[0]], [cat], first_label=0)) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [({"labels": [3]}, "first_label"), ({"scores": [np.nan]}, "NaN"), ({"masks": np.ones((1, 7, 7))}, "shape")],
)
def test_bad_predictions_name_their_image(train, change, message):
    found = {"boxes": [[1, 2, 5, 9]], "labels": [0], "scores": [0.5]} | change
    with pytest.raises(ValueError, match=f"000001.jpg.*{message}"):
        coco_results([train[0]], [found], first_label=0)


def test_a_tiles_predictions_land_in_the_whole_picture(train):
    tile = train.tile(24, overlap=0).map(T.Resize((48, 48)))[1]
    masks = np.zeros((2, 48, 48), bool)
    masks[0, 4:18, 2:10] = True
    found = {"boxes": [[2, 4, 10, 18]] * 2, "labels": [0, 1], "scores": [0.5, 0.25], "masks": masks}
    first, empty = coco_results([tile], [found], first_label=0)
    assert first["bbox"] == coco_mask.toBbox(first["segmentation"]).tolist() == [25, 2, 4, 7]
    assert (empty["segmentation"]["size"], coco_mask.area(empty["segmentation"])) == (list(train[0].size), 0)


@pytest.mark.filterwarnings("ignore:.*category ids are not known")
def test_a_dataset_without_image_ids_has_its_keys_for_them():
    objects = {"bbox": [[2.0, 1.0, 7.0, 5.0]], "category": ["owl"]}
    rows = [{"image": PIL.Image.fromarray(texture(24, 40, seed)), "objects": objects} for seed in range(2)]
    stream = hfvision.stream(datasets.Dataset.from_list(rows), box_format="xywh", classes=["owl"])
    truth = coco_ground_truth(stream)
    assert list(truth.imgs) == [item.key for item in stream]
    assert average_precision(truth, perfect_results(stream)) == 1


def test_the_sources_category_ids_survive_a_renamed_column_and_their_loss_is_told(coco_dir, tmp_path):
    rows = load(coco_dir, split="train")
    truth = COCO(coco_dir / "annotations/instances_train2017.json")
    renamed = hfvision.stream(rows.rename_column("image", "img"), box_format="xywh")
    assert average_precision(truth, perfect_results(renamed)) == 1
    rows.to_parquet(tmp_path / "rows.parquet")
    again = hfvision.stream(datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet")), box_format="xywh")
    with pytest.warns(DataWarning, match="category ids are not known"):
        results = perfect_results(again)
    assert average_precision(coco_ground_truth(again), results) == 1


def test_an_inverted_box_is_refused(train):
    found = {"boxes": np.array([[30.0, 5, 10, 20]]), "labels": np.array([0]), "scores": np.array([0.5])}
    with pytest.raises(ValueError, match="inverted"):
        coco_results(hfvision.collate([train[0]]), [found], first_label=0)


def test_boxes_that_are_mapped_back_already_are_refused():
    metainfo = hfvision.Metainfo(classes=("owl",))
    target = hfvision.BoxTarget([[150, 20, 190, 60]], [0], (80, 200), extras={"scores": [0.5]})
    whole = hfvision.ImageWithBoxes(texture(80, 200), target, key="wide", metainfo=metainfo)
    small = T.Resize((40, 100))(whole)
    for samples in ([small], hfvision.collate([small])):
        assert coco_results(samples, [small.target], first_label=0)[0]["bbox"] == [150, 20, 40, 40]
        with pytest.raises(ValueError, match=r"'wide'.*Leave out to_original"):
            coco_results(samples, [{"boxes": target.boxes, "labels": [0], "scores": [0.5]}], first_label=0)


def test_boxes_in_the_padding_and_weak_ones_outside_are_accepted():
    metainfo = hfvision.Metainfo(classes=("owl",))
    whole = hfvision.ImageWithBoxes(texture(80, 200), hfvision.BoxTarget([], [], (80, 200)), metainfo=metainfo)
    small = T.Resize((40, 100))(whole)
    in_padding = {"boxes": [[150, 20, 190, 60]], "labels": [0], "scores": [0.5]}
    weak = {"boxes": [[150, 20, 190, 60], [90, 5, 130, 30]], "labels": [0, 0], "scores": [0.1, 0.5]}
    nothing = {"boxes": [], "labels": [], "scores": []}
    for samples in ([small, whole], hfvision.collate([small, whole])):
        assert len(coco_results(samples, [in_padding, nothing], first_label=0)) == 1
    assert len(coco_results([small], [weak], first_label=0)) == 2
