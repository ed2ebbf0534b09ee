"""A mapped dataset under the methods of `datasets`."""

import inspect
import pickle
import sqlite3
from functools import partial
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hfvision
from hfvision import transforms as T
from hfvision.errors import DataError, DataWarning
from hfvision.integrations import datasets_iterable
from hfvision.integrations.datasets_features import Pixels, from_arrow, to_arrow
from hfvision.loader.collate import row_item
from tests.integrations.shared import FIXED, assert_fresh, drawn, unbatched
from tests.support.coco import load
from tests.support.hosts import NAMES, SIZES, assert_same_rows, draw, foreign, foreign_boxes
from tests.support.images import encode, texture

BOTH = pytest.mark.parametrize("iterable", [False, True])


def mapped_boxes(iterable, pipeline=FIXED, classes=NAMES, **options):
    rows = foreign_boxes(key=[*"abc"], weather=["sun", "rain", "fog"])
    rows = rows.to_iterable_dataset(3) if iterable else rows
    return hfvision.map_dataset(rows, pipeline, box_format="xyxy", classes=classes, **options)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | datasets.Dataset | datasets.IterableDataset):
        return [plain(inner) for inner in value]
    return np.asarray(value).tolist() if hasattr(value, "__array_interface__") or hasattr(value, "numpy") else value


def decoded(rows):
    return [row | {"image": datasets.Image().decode_example(row["image"])} for row in rows]


def written(rows, method, target, load):
    getattr(rows, method)(target)
    return load(target)


def in_place(rows, method, *arguments):
    getattr(rows, method)(*arguments)
    return rows


def in_numpy(rows):
    with rows.formatted_as("numpy"):
        return rows[1]["image"]


def in_sql(rows):
    rows.select_columns(["key", "height"]).to_sql("rows", connection := sqlite3.connect(":memory:"))
    return connection.execute("SELECT * FROM rows").fetchall()


def keys(batch):
    return {"name": [key * 2 for key in batch["key"]]}


CALLS = {
    "add_column": lambda rows: rows.add_column("more", [7, 8, 9]),
    "add_item": lambda rows: rows.select_columns("key").add_item({"key": "z"}),
    "align_labels_with_mapping": lambda rows: rows.class_encode_column("key").align_labels_with_mapping(
        {"a": 2, "b": 0, "c": 1}, "key"
    ),
    "cast": lambda rows: rows.cast(datasets.Features(rows.features | {"height": datasets.Value("float32")})),
    "cast_column": lambda rows: rows.cast_column("image", datasets.Image(mode="L")),
    "class_encode_column": lambda rows: rows.class_encode_column("weather"),
    "column_names": lambda rows: rows.column_names,
    "data": lambda rows: decoded(rows.data.to_pylist()),
    "decode": lambda rows: decoded(rows.decode(False)),
    "filter": lambda rows: rows.filter(lambda row: row["key"] != "b"),
    "flatten": lambda rows: rows.flatten(),
    "flatten_indices": lambda rows: rows.select([2, 0]).flatten_indices(),
    "formatted_as": in_numpy,
    "iter": lambda rows: list(rows.iter(2)),
    "map": lambda rows: rows.map(lambda row, i: {"i": i + row["height"]}, with_indices=True).map(keys, batched=True),
    "num_columns": lambda rows: rows.num_columns,
    "num_rows": lambda rows: rows.num_rows,
    "remove_columns": lambda rows: rows.remove_columns("height"),
    "rename_column": lambda rows: rows.rename_column("image", "pixels"),
    "rename_columns": lambda rows: rows.rename_columns({"objects": "things", "key": "name"}),
    "repeat": lambda rows: rows.repeat(2),
    "reset_format": lambda rows: in_place(rows.with_format("torch"), "reset_format"),
    "reshard": lambda rows: rows.reshard(),
    "save_to_disk": lambda rows: written(rows, "save_to_disk", "rows", datasets.load_from_disk),
    "select": lambda rows: rows.select([2, 0]),
    "select_columns": lambda rows: rows.select_columns(["image", "key"]),
    "set_format": lambda rows: in_place(rows, "set_format", "numpy", ["image", "key"]),
    "set_transform": lambda rows: in_place(rows, "set_transform", keys),
    "shape": lambda rows: rows.shape,
    "shard": lambda rows: rows.shard(3, 1),
    "shuffle": lambda rows: sorted(rows.shuffle(seed=1), key=lambda row: row["key"]),
    "skip": lambda rows: rows.skip(1),
    "sort": lambda rows: rows.sort("weather"),
    "take": lambda rows: rows.take(2),
    "to_csv": lambda rows: written(rows.select_columns("key"), "to_csv", "rows.csv", datasets.Dataset.from_csv),
    "to_dict": lambda rows: rows.to_dict()["objects"],
    "to_iterable_dataset": lambda rows: rows.to_iterable_dataset(2),
    "to_json": lambda rows: written(rows.select_columns("key"), "to_json", "rows.json", datasets.Dataset.from_json),
    "to_list": lambda rows: decoded(rows.to_list()),
    "to_pandas": lambda rows: rows.to_pandas()["weather"].tolist(),
    "to_parquet": lambda rows: written(rows, "to_parquet", "rows.parquet", datasets.Dataset.from_parquet),
    "to_sql": in_sql,
    "train_test_split": lambda rows: dict(rows.train_test_split(1, seed=0)),
    "unique": lambda rows: rows.unique("weather"),
    "with_format": lambda rows: rows.select_columns(["image", "height"]).with_format("numpy"),
    "with_transform": lambda rows: rows.with_transform(keys),
}
TESTED_BELOW = {"batch", "features", "set_epoch", "state_dict", "load_state_dict"}
# These go through the table as `to_parquet` and `to_pandas` do, and need a server or another library.
NOT_RUN = {"push_to_hub", "to_polars", "to_tf_dataset"}
WITHOUT_ROWS = {"cache_files", "cleanup_cache_files", "epoch", "format", "n_shards", "num_shards"}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@BOTH
def test_each_public_method_gives_what_it_gives_for_stored_rows(iterable, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    kind = datasets.IterableDataset if iterable else datasets.Dataset
    inherited = {*dir(datasets.arrow_dataset.DatasetInfoMixin), *dir(datasets.search.IndexableMixin)}
    public = {name for name in dir(kind) if name[0] != "_" and name not in inherited}
    public = {name for name in public if not isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod)}
    assert not public - CALLS.keys() - TESTED_BELOW - NOT_RUN - WITHOUT_ROWS
    mapped = mapped_boxes(iterable)
    features, rows = datasets.Features.from_dict(mapped.features.to_dict()), list(mapped)
    for name in sorted(public & CALLS.keys()):
        stored, results = datasets.Dataset.from_list(rows, features), []
        for number, given in enumerate([mapped_boxes(iterable), stored.to_iterable_dataset(3) if iterable else stored]):
            (folder := tmp_path / f"{name}{number}").mkdir()
            monkeypatch.chdir(folder)
            results.append(plain(CALLS[name](given)))
        assert results[0] == results[1], name


@BOTH
def test_features_name_the_classes_and_a_column_is_read_by_name(iterable):
    mapped = pickle.loads(pickle.dumps(mapped_boxes(iterable)))
    assert mapped.features["objects"]["category"].feature.names == NAMES
    assert list(mapped["weather"]) == ["sun", "rain", "fog"]


@BOTH
def test_two_columns_have_the_same_draws(iterable):
    mapped = mapped_boxes(iterable, draw).map(lambda row: {"sum": int(row["image"].sum())})
    assert [image.sum() for image in mapped["image"]] == list(mapped["sum"])


def test_batches_of_rows_come_from_the_iterable():
    with pytest.raises(ValueError, match="to_iterable_dataset"):
        mapped_boxes(False).batch(2)
    assert [batch["key"] for batch in mapped_boxes(False).to_iterable_dataset().batch(2)] == [["a", "b"], ["c"]]


@BOTH
def test_passes_and_repeats_draw_afresh_until_the_epoch_is_set(iterable):
    mapped = mapped_boxes(iterable, draw).map(lambda row: {"sum": int(row["image"].sum())}).shuffle(seed=0)
    assert_fresh(drawn(mapped), drawn(mapped))
    loader = unbatched(mapped, num_workers=1)
    assert_fresh(drawn(loader), drawn(loader))
    for joined in mapped.repeat(2), datasets.interleave_datasets([mapped, mapped], stopping_strategy="all_exhausted"):
        joined.set_epoch(0)
        rows = list(joined)
        assert len({row["image"].tobytes() for row in rows}) == len(rows) >= 6
        assert all(row["sum"] == row["image"].sum() for row in rows)
        assert_same_rows(joined, rows)


def test_a_filter_holds_in_each_pass():
    mapped = mapped_boxes(False, draw).repeat(4).filter(lambda row: row["image"][0, 0, 0] > 127)
    corners = [row["image"][0, 0, 0] for _ in range(5) for row in mapped]
    assert min(corners) > 127 and len(set(corners)) > len(mapped)


def test_a_later_repeat_of_a_later_pass_resumes_with_its_draws():
    mapped = mapped_boxes(True, draw).repeat(3)
    list(mapped)
    rows = iter(mapped)
    list(islice(rows, 4))
    state, rest = mapped.state_dict(), list(rows)
    resumed = mapped_boxes(True, draw).repeat(3)
    resumed.load_state_dict(state)
    assert_same_rows(resumed, rest)


@BOTH
@pytest.mark.parametrize(
    "join",
    [
        datasets.concatenate_datasets,
        partial(datasets.interleave_datasets, stopping_strategy="all_exhausted_without_replacement"),
    ],
)
def test_joined_datasets_are_matched_by_class_name(iterable, join):
    def names(rows):
        classes = rows.features["objects"]["category"].feature.names
        return [[classes[label] for label in row["objects"]["category"]] for row in rows]

    parts = [mapped_boxes(iterable), mapped_boxes(iterable, classes=["yak", *NAMES[::-1]])]
    joined = join(parts)
    assert sorted(names(joined)) == sorted(names(parts[0]) + names(parts[1]))
    assert {row_item(row).metainfo.classes for row in joined} == {(*NAMES, "yak")}


@pytest.mark.parametrize("form", [None, "torch"])
def test_reading_a_row_does_not_copy_the_features(shard_dir, form, monkeypatch):
    mapped = hfvision.map_dataset(datasets.load_dataset(str(shard_dir), split="train"), FIXED).with_format(form)
    monkeypatch.setattr(datasets.Features, "copy", None)
    assert len(mapped.__getitems__([0, 1])) == 2


@BOTH
@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_mapped_rows_collate_as_the_streams_items(shard_dir, iterable, form):
    rows = datasets.load_dataset(str(shard_dir), split="validation", streaming=iterable)
    mapped = hfvision.map_dataset(rows, FIXED, tile=48).with_format(form)
    assert next(iter(mapped))["image"].dtype == (torch.uint8 if form == "torch" else np.uint8)
    found = next(iter(DataLoader(mapped, 8, collate_fn=hfvision.collate)))
    expected = hfvision.collate(list(islice(hfvision.stream(shard_dir, "validation").tile(48).map(FIXED), 8)))
    assert torch.equal(found.images, expected.images) and found.keys == expected.keys
    for ours, theirs in zip(found.targets, expected.targets, strict=True):
        for name in ("boxes", "labels", "masks"):
            torch.testing.assert_close(ours[name], theirs[name])


@BOTH
def test_rows_are_written_with_their_class_names_after_a_further_map(iterable, tmp_path):
    mapped = mapped_boxes(iterable, draw).map(lambda row: {"sum": int(row["image"].sum())})
    mapped.to_parquet(tmp_path / "rows.parquet")
    stored = datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=tmp_path)
    assert stored.features["objects"]["category"].feature.names == NAMES
    assert [np.sum(image) for image in stored["image"]] == list(stored["sum"])
    assert {row["image"].shape[2] for row in mapped.with_format("arrow").with_format(None)} == {3}


def test_stored_rows_are_read_by_hfvision(tmp_path):
    mapped = mapped_boxes(False)
    mapped.save_to_disk(tmp_path / "rows")
    for item, row in zip(hfvision.stream(datasets.load_from_disk(tmp_path / "rows")), mapped, strict=True):
        np.testing.assert_array_equal(item.image, row["image"])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 6, 5), "u2"), ((4, 6, 1), "u2"), ((4, 6), "f4"), ((4, 6, 1), "u1"), ((3, 6, 4), "u1")]
)
def test_any_pixels_pass_through_arrow_unchanged(shape, dtype):
    pixels = (np.arange(np.prod(shape)).reshape(shape) * 300).astype(dtype)
    features = datasets.Features(image=Pixels(has_channels=len(shape) == 3))
    (row,) = from_arrow(to_arrow([{"image": pixels}], features), features)
    np.testing.assert_array_equal(row["image"], pixels, strict=True)


def test_a_mapped_dataset_is_not_mapped_again():
    for iterable in False, True:
        with pytest.raises(ValueError, match="both steps at once"):
            hfvision.map_dataset(mapped_boxes(iterable), FIXED)


def test_a_transform_that_is_handed_a_row_names_map_dataset():
    with pytest.raises(TypeError, match="map_dataset"):
        foreign(label=[0, 1, 0]).map(T.RandomHorizontalFlip())


@BOTH
def test_bad_images_are_raised_or_skipped_and_counted(iterable):
    good = encode(texture(40, 60), "JPEG")
    images = [{"bytes": data, "path": None} for data in (b"<html>", good, good[: len(good) // 2], good)]
    rows = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 0, 1], "key": [*"abcd"]})
    rows = rows.cast_column("image", datasets.Image())
    rows = rows.to_iterable_dataset() if iterable else rows
    with pytest.raises(DataError, match="'a'"):
        list(hfvision.map_dataset(rows, FIXED))
    with pytest.warns(DataWarning, match="Skipped a sample") as told:
        found = [row["key"] for row in hfvision.map_dataset(rows, FIXED, on_error="skip")]
    assert set(found) == {"b", "d"} and len(found) == (2 if iterable else 4)
    assert "2 so far" in str(told[-1].message)


@pytest.mark.parametrize("column", ["semantic", "labels"])
def test_joined_masks_are_matched_by_class_name(column):
    masks = [{"bytes": encode(np.resize(np.uint8([0, 1, 255]), size), "PNG"), "path": None} for size in SIZES]
    rows = foreign(mask=masks).cast_column("mask", datasets.Image())
    parts = [hfvision.map_dataset(rows, classes=classes) for classes in (["sky", "road"], ["road", "car"])]
    joined = datasets.concatenate_datasets([part.rename_columns({"semantic": column}) for part in parts])
    assert [joined[number][column][0, :3].tolist() for number in (0, 3)] == [[0, 1, 255], [1, 2, 255]]


@pytest.mark.slow
def test_a_plain_trainer_trains_detr_on_streamed_tiles_and_resumes(coco_dir, tmp_path):
    import transformers

    processor = transformers.DetrImageProcessor()

    def train(folder, checkpoint=None):
        rows = load(coco_dir, split="train", streaming=True)
        mapped = hfvision.map_dataset(rows, hfvision.recipes.rt_detr(64), tile=48)
        backbone = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, layer_type="basic"
        )
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
        classes = len(mapped.features["objects"]["category"].feature.names)
        config = transformers.DetrConfig(
            backbone_config=backbone, d_model=32, num_queries=6, num_labels=classes, **halves
        )
        model = transformers.DetrForObjectDetection(config)
        seen = []
        model.register_forward_pre_hook(
            lambda _, args, inputs: seen.append((inputs["pixel_values"], [of["boxes"] for of in inputs["labels"]])),
            with_kwargs=True,
        )
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            remove_unused_columns=False,
            use_cpu=True,
        )
        transformers.Trainer(
            model, arguments, lambda rows: hfvision.collate(rows).to_transformers(processor), mapped
        ).train(checkpoint)
        return seen

    whole = train("whole")
    assert len(whole) == 4
    torch.testing.assert_close(train("resumed", str(tmp_path / "whole/checkpoint-2")), whole[2:], rtol=0, atol=0)


@pytest.mark.parametrize("form", [None, "torch"])
@pytest.mark.parametrize("column", ["label", "mask", "captions", "values"])
def test_rows_of_other_tasks_collate(column, form):
    masks = [{"bytes": encode(np.resize(np.uint8([0, 1, 2]), size), "PNG"), "path": None} for size in SIZES]
    values = {"label": [1, None, 0], "mask": masks, "captions": [*"xyz"], "values": [[0.5, 2.0]] * 3}
    rows = foreign(**{column: values[column]})
    rows = rows.cast_column("mask", datasets.Image()) if column == "mask" else rows
    options = {"classes": NAMES} if column in ("label", "mask") else {}
    found = hfvision.collate(list(hfvision.map_dataset(rows, FIXED, **options).with_format(form)))
    expected = hfvision.collate(list(hfvision.stream(rows, **options).map(FIXED)))
    for name in ("images", "labels", "semantic", "captions"):
        assert plain(getattr(found, name)) == plain(getattr(expected, name))


def pictures(rows):
    return [row["image"].tobytes() for row in rows]


@BOTH
def test_a_pin_reaches_derived_datasets_but_no_parent_or_sibling(iterable):
    mapped = mapped_boxes(iterable, draw)
    train, test = mapped.take(2), mapped.skip(2)
    test.set_epoch(0)
    assert pictures(test) == pictures(test)
    assert_fresh(drawn(train), drawn(train))
    assert_fresh(drawn(mapped), drawn(mapped))
    mapped.set_epoch(4)
    assert pictures(train) == pictures(train) == pictures(mapped)[:2]


def test_a_pinned_sibling_does_not_restart_the_repeats_of_an_iterable():
    mapped = mapped_boxes(True, draw)
    train, test = mapped.take(2).repeat(4), mapped.skip(2)
    test.set_epoch(0)
    assert len({row["image"].tobytes() for row in train if list(test)}) == 8


@BOTH
def test_set_epoch_reaches_the_persistent_workers_of_an_unpickled_dataset(iterable):
    mapped = pickle.loads(pickle.dumps(mapped_boxes(iterable, draw)))
    loader = unbatched(mapped, num_workers=1, persistent_workers=True)
    epochs = [mapped.set_epoch(epoch) or drawn(loader) for epoch in (0, 1, 0)]
    assert_fresh(epochs[0], epochs[1])
    assert epochs[2] == epochs[0]


@pytest.mark.parametrize(
    "oversample",
    [
        lambda rows: rows.select([0, 1, -3, 0]),
        lambda rows: rows.repeat(2).repeat(2),
        lambda rows: datasets.concatenate_datasets([rows, rows.take(2), rows.shuffle(seed=1)]),
        lambda rows: datasets.interleave_datasets([rows, rows.take(1)], stopping_strategy="all_exhausted"),
    ],
)
def test_each_occurrence_of_a_row_has_its_own_draw(oversample):
    found = pictures(oversample(mapped_boxes(False, draw)))
    assert len(set(found)) == len(found) > 3


def test_a_source_that_repeats_resumes_with_its_draws(monkeypatch):
    def mapped():
        return hfvision.map_dataset(foreign(label=[0, 1, 0]).to_iterable_dataset().repeat(3), draw)

    monkeypatch.setattr(datasets_iterable, "_KEYS_KEPT", 2)
    whole = pictures(mapped())
    assert len(set(whole)) == 9
    first, resumed = mapped(), mapped()
    list(islice(first, 4))
    resumed.load_state_dict(first.state_dict())
    assert pictures(resumed) == whole[4:]


def test_tiles_are_not_split_into_training_and_test_rows():
    with pytest.raises(ValueError, match="train_test_split on the source"):
        mapped_boxes(False, tile=32).remove_columns("source_key").repeat(2).train_test_split(0.5)


def test_a_filtered_mosaic_mixes_only_its_own_side_of_a_split():
    rows = datasets.concatenate_datasets([foreign_boxes(key=[f"{name}{n}" for name in "abc"]) for n in range(6)])
    mapped = hfvision.map_dataset(rows, T.Mosaic(64), box_format="xyxy")
    parts = mapped.filter(lambda row: len(row["objects"]["bbox"]) >= 2).train_test_split(0.4, seed=0)
    passes = [row for _ in range(4) for row in parts["train"]]
    assert min(len(row["objects"]["bbox"]) for row in passes) >= 2
    assert {key for row in passes for key in row["mixed_with"]} <= set(parts["train"]["key"])


@pytest.mark.parametrize(
    ("iterable", "moves"), [(False, {"on_error": "skip"}), (True, {"on_error": "skip"}), (True, {"tile": 32})]
)
def test_no_column_is_added_to_rows_that_have_moved(iterable, moves):
    with pytest.raises(ValueError, match="before map_dataset"):
        mapped_boxes(iterable, **moves).add_column("teacher", [7, 8, 9])


@BOTH
def test_columns_of_two_draws_are_not_joined(iterable):
    mapped = mapped_boxes(iterable, draw)
    with pytest.raises(ValueError, match="one"):
        datasets.concatenate_datasets([mapped.select_columns("image"), mapped.select_columns("objects")], axis=1)


def test_a_mapped_function_keeps_the_values_that_its_variables_had():
    parts = []
    for number in range(2):
        part = mapped_boxes(False).map(lambda row: {"source": number})  # noqa: B023
        parts.append(part.filter(lambda row: row["key"] != "ab"[number]))  # noqa: B023
    joined = datasets.concatenate_datasets(parts)
    assert [(row["source"], row["key"]) for row in joined] == [(0, "b"), (0, "c"), (1, "a"), (1, "c")]


def test_a_function_that_gives_other_values_at_each_call_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="map the source before map_dataset"):
        mapped_boxes(False).map(lambda row: {"fold": rng.integers(5)})


def test_fractions_are_not_cut_off(tmp_path):
    mapped = mapped_boxes(False)
    assert mapped.map(lambda row: {"height": 0.5}).to_dict()["height"] == [0.5] * 3
    late = mapped.repeat(4).map(lambda row, number: {"weight": 1 if number < 10 else 0.5}, with_indices=True)
    with pytest.raises(ValueError, match=r"'weight'.*features="):
        late.to_parquet(tmp_path / "rows.parquet")


def test_a_text_field_has_its_type_although_the_first_images_have_no_objects():
    objects = [[], [], [{"bbox": [1, 2, 11, 27], "category": 0, "tag": "worn"}]]
    rows = foreign(objects=objects).select([0] * 9 + [2])
    assert hfvision.map_dataset(rows, box_format="xyxy").to_dict()["objects"][-1]["tag"] == ["worn"]


@BOTH
def test_renumbered_classes_keep_their_names(iterable, tmp_path):
    rows = foreign(label=[0, 1, 2], key=NAMES)
    mapped = hfvision.map_dataset(rows.to_iterable_dataset() if iterable else rows, classes=NAMES)
    features = datasets.Features(mapped.features | {"label": datasets.ClassLabel(names=NAMES[::-1])})
    turned = mapped.map(lambda row: {"label": 2 - row["label"]}, features=features)
    written = hfvision.stream(hfvision.write(turned, tmp_path / "out", progress=False))
    assert [written.metainfo.classes[item.target] for item in written] == [item.key for item in written] == NAMES
    joined = datasets.concatenate_datasets([mapped, turned])
    assert [joined.features["label"].names[row["label"]] for row in joined] == NAMES * 2


@BOTH
def test_a_join_tells_which_classes_each_source_labels(iterable):
    joined = datasets.concatenate_datasets(
        [mapped_boxes(iterable), mapped_boxes(iterable, classes=["yak", "ant", "eel"])]
    )
    batch = hfvision.collate(list(joined.with_format("torch"))[2:4])
    assert batch.known_classes.int().tolist() == [[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]]
    assert "known_classes" not in batch.extras


def test_a_join_of_labels_that_have_lost_their_names_is_refused():
    parts = [hfvision.map_dataset(foreign(label=[0, 1, 0]), classes=classes) for classes in (NAMES, NAMES[::-1])]
    parts = [part.map(lambda row: {"labels": row["label"]}, remove_columns="label") for part in parts]
    with pytest.raises(ValueError, match="straight after map_dataset"):
        datasets.concatenate_datasets(parts)


@BOTH
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_further_steps_follow_the_torch_format(iterable):
    mapped = mapped_boxes(iterable).with_format("torch")
    expected = [row["image"] for row in mapped]
    torch.testing.assert_close([row["image"] for row in mapped.map(dict).filter(lambda row: True)], expected)
    torch.testing.assert_close(next(mapped.iter(3))["image"], torch.stack(expected))


def test_pixels_that_a_map_has_changed_stay_bytes_and_keep_their_classes():
    inverted = mapped_boxes(False).map(lambda row: {"image": 255 - row["image"]}).with_format("torch")
    assert inverted[0]["image"].dtype == torch.uint8
    assert row_item(inverted[0]).metainfo.classes == tuple(NAMES)


def with_bad_file(data):
    good = encode(texture(40, 60), "PNG")
    images = [{"bytes": file, "path": None} for file in (good, data(good), good)]
    rows = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 0], "key": [*"abc"]})
    return rows.cast_column("image", datasets.Image())


def test_a_file_that_is_no_image_is_skipped_before_tiling():
    with pytest.warns(DataWarning, match="'b'"):
        mapped = hfvision.map_dataset(with_bad_file(lambda good: b"<html>"), tile=(40, 30), overlap=0, on_error="skip")
    assert list(mapped["source_key"]) == [*"aacc"]


def test_a_source_that_decodes_by_itself_names_the_remedy():
    source = with_bad_file(lambda good: good[:200]).to_iterable_dataset()
    with pytest.raises(DataError, match=r"decode\(False\)"):
        list(hfvision.map_dataset(source.filter(lambda row: True), on_error="skip"))
    with pytest.warns(DataWarning, match="'b'"):
        rows = list(hfvision.map_dataset(source.decode(False).filter(lambda row: True), on_error="skip"))
    assert [row["key"] for row in rows] == ["a", "c"]


def test_a_dataset_with_the_users_description_can_be_mapped():
    joined = datasets.concatenate_datasets([mapped_boxes(False)] * 2, info=datasets.DatasetInfo("Birds of the coast"))
    assert list(joined.map(keys, batched=True)["name"]) == ["aa", "bb", "cc"] * 2
