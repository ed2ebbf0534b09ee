import pickle

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

import hfvision
from hfvision import DataError
from hfvision import transforms as T
from tests.support.foreign_shards import table
from tests.support.hub import serve_hub

CLASSES = datasets.ClassLabel(names=["wren", "crow", "owl"])


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "data").mkdir()


def save(rows, name="train-0", group=5):
    pq.write_table(rows.data.table, f"data/{name}.parquet", row_group_size=group)


def labelled(count=80, classes=CLASSES):
    return table(count, label=[n % 3 for n in range(count)], note=list(range(count))).cast_column("label", classes)


@pytest.mark.parametrize("group", [5, 70])
def test_rows_are_those_of_the_dataset(group):
    save(rows := labelled(), group=group)
    stream = pickle.loads(pickle.dumps(hfvision.stream("data")))
    assert stream.metainfo.classes == ("wren", "crow", "owl")
    for item, expected in zip(stream, hfvision.stream(rows), strict=True):
        assert (item.key, int(item.target)) == (expected.key, int(expected.target))
        np.testing.assert_array_equal(item.image, expected.image)


def test_the_first_batch_unpacks_only_its_row_groups(tmp_path):
    save(labelled())
    next(iter(hfvision.Loader(hfvision.stream("data").map(T.Resize((8, 12))), 4, num_workers=0)))
    unpacked = [path for path in (tmp_path / "cache/hfvision-shards").glob("*-*") if b"JFIF" in path.read_bytes()]
    assert 1 <= len(unpacked) <= 3


def test_selections_and_workers():
    save(labelled())
    stream = hfvision.stream("data/*.parquet")
    assert sorted(map(len, stream.hold_out(0.25))) == pytest.approx([20, 60], abs=12)
    assert len(stream.select_classes(["owl"])) == 26
    loader = hfvision.Loader(stream.shuffle(seed=0).map(T.Resize((8, 12))), 16, num_workers=1)
    assert np.bincount(np.concatenate([batch.labels.numpy() for batch in loader])).tolist() == [27, 27, 26]


def test_classes_without_a_classlabel_come_from_all_row_groups():
    objects = [{"bbox": [[1.0, 2.0, 9.0, 5.0]], "category": ["ant" if n == 11 else "bee"]} for n in range(12)]
    save(table(12, objects=objects))
    stream = hfvision.stream("data", box_format="xyxy")
    assert stream.metainfo.classes == ("ant", "bee")
    assert (stream[0].target.labels.tolist(), stream[11].target.boxes.tolist()) == ([1], [[1, 2, 9, 5]])


def test_masks():
    planes = [np.arange((24 + n % 5) * (40 - n % 3), dtype=np.uint8).reshape(24 + n % 5, -1) % 3 for n in range(7)]
    masks = [datasets.Image().encode_example(plane) for plane in planes]
    save(table(7, annotation=masks).cast_column("annotation", datasets.Image()))
    np.testing.assert_array_equal(hfvision.stream("data")[6].target.semantic, planes[6])


def test_splits_with_other_classlabels_are_matched_by_name():
    save(labelled(3))
    save(labelled(3, datasets.ClassLabel(names=["owl", "wren", "crow"])), "test-0")
    train, test = (hfvision.stream("data", split) for split in ("train", "test"))
    assert train.metainfo.classes == test.metainfo.classes
    assert [test.metainfo.classes[int(item.target)] for item in test] == ["owl", "wren", "crow"]


def test_a_changed_file_is_read_anew_and_stops_an_open_stream():
    save(labelled(12))
    old = hfvision.stream("data")
    save(labelled(12).select(range(11, -1, -1)).flatten_indices())
    assert int(hfvision.stream("data")[0].target) == 2
    with pytest.raises(DataError, match=r"train-0\.parquet has changed"):
        old[7]


def test_a_cut_file_and_a_path_are_refused(tmp_path):
    save(labelled(4))
    (file := tmp_path / "data/train-0.parquet").write_bytes(file.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"train-0\.parquet is no Parquet file, or is damaged"):
        hfvision.stream("data")
    save(
        datasets.Dataset.from_dict({"image": [{"bytes": None, "path": "a.jpg"}]}).cast_column("image", datasets.Image())
    )
    with pytest.raises(DataError, match="has no bytes in 'image'"):
        hfvision.stream("data")


def test_only_footers_and_the_needed_row_groups_are_fetched_and_only_once(tmp_path, monkeypatch):
    save(labelled())
    data = (tmp_path / "data/train-0.parquet").read_bytes()

    with serve_hub(monkeypatch) as hub:
        hub.commits["owner/name"] = [{"data/train-00000-of-00001.parquet": data}]
        counts = []
        for _ in range(2):
            item = hfvision.stream("hf://datasets/owner/name", storage_options=hub.options)[43]
            assert (int(item.target), item.image.shape) == (1, (27, 39, 3))
            counts.append(sum(size for path, size in hub.sent if "signature" in path))
    footer = pq.read_metadata("data/train-0.parquet").serialized_size
    assert counts[0] == counts[1]
    assert counts[0] - footer == pytest.approx((len(data) - footer) * 2 / 16, rel=0.2)  # the first group, and row 43's


def test_partitions_name_the_splits():
    rows = labelled(6).add_column("split", ["train", "test", "train", "train", "val", "train"])
    pq.write_to_dataset(rows.data.table, "data", partition_cols=["split"], basename_template="part-{i}.parquet")
    found = {split: [item.extras["note"] for item in hfvision.stream("data", split)] for split in ("train", "test")}
    assert found == {"train": [0, 2, 3, 5], "test": [1]}


def test_labels_that_are_partitions_are_refused_with_a_remedy():
    pq.write_to_dataset(table(4, label=["wren", "crow", "wren", "owl"]).data.table, "data", partition_cols=["label"])
    with pytest.raises(DataError, match=r"lacks the column 'label'.*read_table"):
        hfvision.stream("data")
    with pytest.raises(DataError, match="lacks the column 'label'"):
        hfvision.index("data", "out", progress=False)
    stream = hfvision.stream(datasets.Dataset(pq.read_table("data")), classes=CLASSES.names)
    assert sorted(stream.metainfo.classes[item.target] for item in stream) == ["crow", "owl", "wren", "wren"]


@pytest.mark.parametrize("as_labels", [False, True])
def test_a_column_of_several_splits_is_not_read_as_one(as_labels):
    rows = labelled(4).add_column("split", ["train", "test", "train", "train"])
    save(rows.class_encode_column("split") if as_labels else rows, "data")
    with pytest.raises(DataError, match=r"several splits.*filter"):
        hfvision.stream("data", "train")
    chosen = hfvision.stream("data").filter(lambda info: info["split"] == (1 if as_labels else "train"))
    assert [item.extras["note"] for item in chosen] == [0, 2, 3]
