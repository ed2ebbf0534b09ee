import itertools
import os
import subprocess
import sys
import time
import tracemalloc
from functools import partial

import cv2
import datasets
import numpy as np
import psutil
import pytest
import torch
import webdataset
from fsspec.implementations.memory import MemoryFileSystem
from pycocotools.coco import COCO

import hfvision
from hfvision import BoxTarget, DataError, DataWarning, ImageWithBoxes, ImageWithLabel, Label, Metainfo
from hfvision import transforms as T
from hfvision.shards.manifest import read_manifest
from hfvision.storage.store import Store
from tests.support.batches import animals, names
from tests.support.builds import contents
from tests.support.foreign_shards import table
from tests.support.hosts import NAMES, XYXY, assert_same_items, assert_same_row, draw, foreign, foreign_boxes
from tests.support.images import difference, encode, noise, texture
from tests.support.scenes import items_of_every_class

write = partial(hfvision.write, progress=False)
PIXELS = texture(20, 30)
KINDS = items_of_every_class() | {
    "tags": hfvision.ImageWithLabels(PIXELS, [4, 1], key="scene", extras={"site": "north"}),
    "value": hfvision.ImageWithValues(PIXELS, 2.5, key="scene"),
    "values": hfvision.ImageWithValues(PIXELS, [2.5, np.nan, -1], key="scene"),
}


def stock(folder, tmp_path):
    return datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))


@pytest.mark.filterwarnings("ignore:.*reaches outside")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_item_comes_back_and_stock_readers_open_it(kind, container, tmp_path):
    item = KINDS[kind]
    if kind == "rotated":
        item = item.replace(target=item.target[:1])
    out = write([item, item.replace(key="other")], tmp_path / "out", format=container)
    rows = stock(out, tmp_path)
    assert rows[1]["jpg" if container == "tar" else "image"].size == item.size[::-1]
    for stream in (hfvision.stream(out), hfvision.stream(rows)):
        assert [(type(own), own.key) for own in stream] == [(type(item), "scene"), (type(item), "other")]
        assert_same_row(stream[0], item)
    if container == "tar":
        samples = webdataset.WebDataset(str(out / "train-00000.tar"), shardshuffle=False)
        assert_same_row(next(iter(samples.compose(hfvision.webdataset_stage()))), item)
    assert read_manifest(out / "hfvision.json").format_version == (2 if kind in ("tags", "value", "values") else 1)


def test_extras_keep_their_types(container, tmp_path):
    extras = {
        "text": "=1+1 \u00e9",
        "flag": True,
        "list": [1, 2, 3],
        "nested": {"a": 1.5, "b": ["x"]},
        "array": np.arange(6, dtype=np.int16).reshape(2, 3),
        "tensor": torch.tensor([0.5, 2]),
        "depth": np.linspace(0, 9, 600, dtype=np.float32).reshape(20, 30),
        "flow": np.linspace(0, 9, 1200, dtype=np.float32).reshape(20, 30, 2),
    }
    first, second = hfvision.stream(
        write([*animals("cat", **extras), animals("cat")[0].replace(key="b")], tmp_path / "out", format=container)
    )
    assert first.extras.keys() == extras.keys() and not second.extras
    for name, value in extras.items():
        assert type(first.extras[name]) is type(value)
        assert getattr(first.extras[name], "dtype", None) == getattr(value, "dtype", None)
        np.testing.assert_equal(*(np.asarray(own) for own in (first.extras[name], value)))
    assert len(stock(tmp_path / "out", tmp_path)) == 2


def test_a_folder_is_copied_with_its_splits_and_the_bytes_of_its_images(shard_dir, container, tmp_path):
    out = write(shard_dir, tmp_path, format=container, shard_size=30_000)
    for split in ("train", "validation"):
        ours, theirs = hfvision.stream(out, split), hfvision.stream(shard_dir, split)
        assert ours.metainfo == theirs.metainfo
        for found, given in zip(ours, theirs, strict=True):
            assert found.lazy_image.file.data.tobytes() == given.lazy_image.file.data.tobytes()
            assert_same_row(found, given)


@pytest.mark.filterwarnings("ignore:.*repeats an earlier object")
def test_a_changed_stream_is_written_without_loss_and_alike_by_any_workers(shard_dir, tmp_path):
    stream = hfvision.stream(shard_dir, "train").tile(40).shuffle(3).map(T.RandomRotation(30)).map(lambda item: item)
    cv2.resize(noise(0, 900, 1200, 3), (2000, 1500))  # starts OpenCV's threads, which a fork must not wait for
    here, forked = (write(stream, tmp_path / str(n), num_workers=n, shard_size=100_000) for n in (0, 2))
    assert contents(here) == contents(forked) and len(list(here.glob("*.arrow"))) > 1
    for found, given in zip(hfvision.stream(forked), stream, strict=True):
        assert_same_row(found.replace(image_id=given.image_id), given)
        np.testing.assert_array_equal(found.target.masks, given.target.masks)


def test_workers_are_other_processes_and_their_warnings_errors_and_new_classes_arrive(tmp_path):
    stream = hfvision.stream(write(animals(*"ab" * 20), tmp_path / "source"))

    def relabel(item):
        if item.key == "a30":
            hfvision.errors.warn("odd")
        metainfo = Metainfo(task="classification", classes=(f"group {int(item.key[1:]) // 10}",))
        return item.replace(target=Label(0, {"process": os.getpid()}), metainfo=metainfo)

    with pytest.warns(DataWarning, match="odd"):
        out = write(stream.map(relabel), tmp_path / "out", num_workers=2, shard_size=9000)
    assert names(out) == [f"group {n // 10}" for n in range(40)]
    assert {item.extras["process"] for item in hfvision.stream(out)} - {os.getpid()}
    before = contents(out)
    with pytest.raises(ZeroDivisionError):
        write(stream.map(lambda item: 1 / (item.key != "a30") and item), out, mode="overwrite", num_workers=2)
    assert contents(out) == before


def test_pixels_that_were_read_keep_their_file_and_edited_ones_do_not(tmp_path):
    file = encode(PIXELS)
    read, edited = (ImageWithLabel(file, 0, key=key) for key in "ab")
    assert read.image.shape == (20, 30, 3)
    edited.image[:5] = 9
    first, second = hfvision.stream(write([read, edited], tmp_path / "png"))
    assert first.lazy_image.file.data.tobytes() == file
    np.testing.assert_array_equal(second.image, edited.image)
    (lossy,) = hfvision.stream(write([ImageWithLabel(PIXELS, 0)], tmp_path / "jpeg", image_codec="jpeg"))
    assert lossy.lazy_image.file.data[:2].tobytes() == b"\xff\xd8" and 0 < difference(lossy.image, PIXELS).mean() < 4
    (tiled,) = hfvision.stream(write([read], tmp_path / "tiled", image_codec="tiled"))
    assert tiled.lazy_image.reads_windows and (tiled.image == read.image).all()


def test_datasets_of_every_sort(tmp_path):
    layout = {"box_format": "xyxy", "classes": NAMES}
    rows = foreign_boxes(weather=["sun", "rain", "fog"])
    sources = {"plain": rows, "iterable": rows.to_iterable_dataset(), "dict": datasets.DatasetDict(val=rows)}
    for name, source in sources.items():
        stream = hfvision.stream(write(source, tmp_path / name, **layout))
        assert [item.target.boxes.tolist() for item in stream] == XYXY and stream.metainfo.classes == tuple(NAMES)
        assert stream.info(1)["weather"] == "rain"
    assert hfvision.stream(tmp_path / "dict", "validation")
    for name in ("plain", "iterable"):
        mapped = hfvision.map_dataset(sources[name], draw, **layout)
        mapped.set_epoch(0)
        for item, row in zip(hfvision.stream(write(mapped, tmp_path / f"mapped_{name}")), mapped, strict=True):
            np.testing.assert_array_equal(item.image, row["image"])


def test_bags(shard_dir, container, tmp_path):
    bags = hfvision.stream(shard_dir, "validation").bags(16, dist_thr=1)
    written = hfvision.stream(write(bags, tmp_path, format=container))
    for number, (found, given) in enumerate(zip(written, bags, strict=True)):
        assert (found == given).all() and written.info(number)["key"] == bags.info(number)["key"]


def test_append_adds_rows_classes_columns_and_splits_and_touches_no_shard(container, tmp_path):
    out = write(animals("cat", "owl"), tmp_path / "out", format=container)
    before = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in out.rglob("train-*")}
    write(animals("ant", "owl", prefix="b", age=3), out, mode="append")
    write(animals("bee", "cat", prefix="c"), out, split="val", mode="append")
    assert before == {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in before}
    assert hfvision.stream(out, "train").metainfo.classes == ("cat", "owl", "ant", "bee")
    assert (names(out, "train"), names(out, "validation")) == (["cat", "owl", "ant", "owl"], ["bee", "cat"])
    assert_same_items(hfvision.stream(stock(out, tmp_path)), hfvision.stream(out, "train"))
    assert [item.extras.get("age") for item in hfvision.stream(out, "train")] == [None, None, 3, 3]


def test_append_to_a_build_keeps_its_ids_and_a_new_build_is_refused(coco_dir, tmp_path):
    build = partial(hfvision.build, "coco_detection", coco_dir, tmp_path, progress=False)
    old = hfvision.stream(build(), "train").metainfo
    item = ImageWithBoxes(PIXELS, BoxTarget([[1, 2, 9, 7]], [0], (20, 30)), key="new", image_id=99_999)
    write([item], tmp_path, mode="append", classes=["yak"])
    stream = hfvision.stream(tmp_path, "train")
    assert stream.metainfo.category_ids[:-1] == old.category_ids and stream.info(-1)["classes"] == ["yak"]
    assert len(set(stream.metainfo.category_ids)) == len(old.classes) + 1
    with pytest.raises(DataError, match=r"train \(24 rows\).*overwrite=True"):
        build()
    assert len(hfvision.stream(build(overwrite=True), "train")) == 23


BOXES = BoxTarget([[1, 2, 9, 7]], [0], (20, 30))


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (animals("cat"), {}, "detection and for classification"),
        ([ImageWithBoxes(PIXELS, BOXES.replace(masks=np.ones((1, 20, 30))))], {}, "objects and masks in the new"),
        ([ImageWithBoxes(PIXELS, BOXES)], {"format": "tar"}, "has arrow shards"),
        ([ImageWithBoxes(PIXELS, BOXES.replace(extras={"age": "old"}))], {}, "'age'.*one type"),
        ([ImageWithBoxes(PIXELS, BOXES.replace(labels=[1]))], {}, "label 1.*1 have a name"),
        ([ImageWithBoxes(PIXELS, BOXES.replace(extras={"thing": object()}))], {}, "'thing'.*cannot be stored"),
    ],
)
def test_an_append_that_does_not_fit_changes_nothing(items, options, message, tmp_path):
    write([ImageWithBoxes(PIXELS, BOXES.replace(extras={"age": 3}))], tmp_path, classes=["cat"])
    before = contents(tmp_path)
    with pytest.raises(DataError, match=message):
        write(items, tmp_path, mode="append", **options)
    assert contents(tmp_path) == before


def test_overwriting_keeps_the_other_splits(tmp_path):
    write({"train": animals("cat", "owl"), "test": animals("cat", "owl", "owl")}, tmp_path)
    write(hfvision.stream(tmp_path, "train").select([1]), tmp_path, mode="overwrite")
    assert (names(tmp_path, "train"), names(tmp_path, "test")) == (["owl"], ["cat", "owl", "owl"])
    write(animals("ant"), tmp_path, "train", mode="overwrite")
    with pytest.raises(DataError, match="no items for train"):
        write({"train": [], "validation": animals("cat")}, tmp_path, mode="overwrite")
    assert (names(tmp_path, "train"), names(tmp_path, "test")) == (["ant"], ["cat", "owl", "owl"])


KILLED = """
import os, sys, time, hfvision
def slow(item):
    if item.key == "a30":
        os.write(1, b"half\\n")
        time.sleep(60)
    return item
hfvision.write(hfvision.stream(sys.argv[1]).map(slow), sys.argv[1], mode="append", shard_size=1, num_workers=2)
"""


@pytest.mark.slow
def test_a_killed_append_loses_nothing_and_leaves_no_worker(tmp_path):
    before = contents(write(animals(*"ab" * 20), tmp_path))
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"half\n"
        workers = psutil.Process(process.pid).children()
        process.kill()
    # Not `contents`, which would walk scratch folders that the workers may be removing.
    assert {name: (tmp_path / name).read_bytes() for name in before} == before and len(names(tmp_path)) == 40
    write([animals("c")[0].replace(key="last")], tmp_path, mode="append")
    assert names(tmp_path) == [*"ab" * 20, "c"] and len(contents(tmp_path)) == 6

    def runs(worker):
        return worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE

    for _ in range(200):
        time.sleep(0.05 * any(map(runs, workers)))
    assert len(workers) == 2 and not any(map(runs, workers))


def test_an_append_to_object_storage_may_fail_at_any_request(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    at = Store.request
    for failing in itertools.count():
        monkeypatch.setattr(MemoryFileSystem, "store", {})
        monkeypatch.setattr(Store, "request", at)
        write(animals("cat", "owl"), "memory://out")
        requests = itertools.count()

        def fail(*arguments, requests=requests, failing=failing):
            if next(requests) >= failing:
                raise KeyboardInterrupt
            return at(*arguments)

        monkeypatch.setattr(Store, "request", fail)
        try:
            write(animals("ant", prefix="b"), "memory://out", mode="append")
            break
        except KeyboardInterrupt:
            monkeypatch.setattr(Store, "request", at)
            assert (found := names("memory://out")) in (["cat", "owl"], ["cat", "owl", "ant"])
            write(animals("bee", prefix="c"), "memory://out", mode="append")
            assert names("memory://out") == [*found, "bee"]
    monkeypatch.setattr(Store, "request", at)
    assert failing > 10 and names("memory://out") == ["cat", "owl", "ant"]


def test_memory_does_not_grow_with_the_rows(tmp_path):
    file, peaks = encode(noise(0, 200, 300, 3), "PNG"), []
    for count in (150, 600):
        tracemalloc.start()
        write((ImageWithLabel(file + bytes(n), 0) for n in range(count)), tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] + 2**24 < 600 * len(file)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (KINDS["label"], {}, TypeError, "iterable of items"),
        ([(PIXELS, 0)], {}, TypeError, "no row for a tuple"),
        ([KINDS["label"], KINDS["captions"]], {}, DataError, "does not go with"),
        (animals("cat"), {"split": "a b"}, ValueError, "letters, digits"),
        (animals("cat"), {"columns": {"label": "x"}}, ValueError, "describe a datasets dataset"),
        (foreign(label=[0, 1, 2]).with_transform(dict), {}, ValueError, "has a transform"),
    ],
)
def test_mistakes(source, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        write(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:.*COCO export", "ignore:.*repeats an earlier object")
def test_export_takes_a_stream_with_its_tiles_classes_and_corrections(shard_dir, tmp_path):
    images = hfvision.stream(shard_dir, "validation")
    first = images.metainfo.classes[0]
    fixed = images.with_targets({images[0].key: images[0].target[:0]})
    stream = fixed.map_classes({first: "renamed"}).tile(48)
    out = hfvision.export(stream, tmp_path / "coco", splits="test", progress=False)
    truth = COCO(out / "annotations/instances_test.json")
    assert sorted(path.name for path in out.iterdir()) == ["annotations", "images"]
    for image, item in zip(truth.imgs.values(), stream, strict=True):
        own = truth.imgToAnns[image["id"]]
        assert [truth.cats[a["category_id"]]["name"] for a in own] == [
            stream.metainfo.classes[n] for n in item.target.labels
        ]
        assert [truth.annToMask(a).tolist() for a in own] == item.target.masks.tolist()


def test_shards_written_to_memory_are_not_lost_with_forked_workers(shard_dir, tmp_path):
    stream = hfvision.stream(shard_dir, "train")
    url = hfvision.write(stream, f"memory://{tmp_path.name}", shard_size=20_000, num_workers=2, progress=False)
    assert [item.key for item in hfvision.stream(url, cache_dir=tmp_path)] == [item.key for item in stream]


@pytest.mark.parametrize("opened", [False, True])
def test_another_dataset_is_appended_by_number_only_on_request(tmp_path, opened):
    def numbered(name):
        items = [hfvision.ImageWithLabel(np.zeros((4, 6, 3), np.uint8), n % 2, key=f"{name}{n}") for n in range(3)]
        return hfvision.write(items, tmp_path / name, progress=False)

    out, other = numbered("a"), numbered("b")
    other = hfvision.stream(other) if opened else other
    with pytest.raises(hfvision.DataError, match=r"classes=\['0', '1'\]"):
        hfvision.write(other, out, mode="append", progress=False)
    hfvision.write(other, out, mode="append", classes=["0", "1"], progress=False)
    assert [item.target for item in hfvision.stream(out)] == [0, 1, 0, 0, 1, 0]


def test_dicts_are_written_with_their_classes_as_they_come(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(encode(PIXELS, "PNG"))
    rows = iter([{"image": PIXELS, "label": "owl", "site": 4}, {"image": path, "label": "ant", "site": 7}])
    write(animals("cat"), tmp_path / "taken")
    with pytest.raises(DataError, match="mode="):  # which must take no row
        write(rows, tmp_path / "taken")
    stream = hfvision.stream(write(rows, tmp_path / "out"))
    assert stream.metainfo.classes == ("owl", "ant")
    assert [(item.target, item.target.extras["site"]) for item in stream] == [(0, 4), (1, 7)]
    np.testing.assert_equal([item.image for item in stream], [PIXELS, PIXELS])


def numbered_table(name):
    return table(3, label=[0, 1, 1]).add_column("key", [f"{name}{number}" for number in range(3)])


def as_parquet_stream(rows, folder):
    rows.to_parquet(folder / "rows.parquet")
    return hfvision.stream(folder / "rows.parquet", cache_dir=folder / "cache")


@pytest.mark.parametrize(
    "opened",
    [
        lambda rows, folder: rows,
        lambda rows, folder: datasets.DatasetDict(train=rows),
        lambda rows, folder: rows.to_iterable_dataset(),
        lambda rows, folder: rows.to_list(),
        lambda rows, folder: hfvision.stream(rows),
        lambda rows, folder: list(hfvision.stream(write(rows, folder / "other"))),
        as_parquet_stream,
    ],
)
def test_no_source_with_classes_of_its_own_is_appended_by_number_unasked(tmp_path, opened):
    out = write(numbered_table("a"), tmp_path / "out")
    other = opened(numbered_table("b"), tmp_path)
    with pytest.raises(DataError, match=r"classes=\['0', '1'\]"):
        write(other, out, mode="append")
    assert len(hfvision.stream(out)) == 3
    write(other, out, mode="append", classes=["0", "1"])
    write([ImageWithLabel(PIXELS, 1)], out, mode="append")  # it has no classes, so its label is the folder's
    assert [item.target for item in hfvision.stream(out)] == [0, 1, 1, 0, 1, 1, 1]
