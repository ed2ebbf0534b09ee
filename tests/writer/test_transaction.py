"""What all writes into a folder have in common: no row goes unless the call asks for it."""

import itertools
import json
import os
import random
import shutil
from functools import partial
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pytest
import tifffile
import yaml
from fsspec.implementations.memory import MemoryFileSystem

import hfvision
from hfvision import BoxTarget, DataError, ImageWithBoxes, ImageWithLabel, Metainfo
from hfvision.formats.common import item_rows
from hfvision.writer import tasks
from hfvision.writer.destinations import Destination
from tests.support.batches import animals, names
from tests.support.builds import contents, cut_off_requests, watch_writes
from tests.support.foreign_shards import table, write_tars
from tests.support.images import photo, texture

write = partial(hfvision.write, progress=False)
index = partial(hfvision.index, progress=False)
SPLITS = ("train", "validation", "test")
ANIMALS = ("ant", "cat", "dog", "owl")


def stored_rows(folder):
    """Each split's rows, as a dict from the key to the name of the class."""
    if not (folder / "hfvision.json").exists():
        return {}
    streams = {
        name: hfvision.stream(folder, name) for name in json.loads((folder / "hfvision.json").read_text())["splits"]
    }
    rows = {name: {item.key: item.metainfo.classes[item.target] for item in items} for name, items in streams.items()}
    assert all(len(rows[name]) == len(items) for name, items in streams.items())
    return rows


class Calls:
    """Random calls. Each returns its function, its rows, its mode, and a test for the rows that it may drop."""

    def __init__(self, root, seed):
        self.root, self.out, self.random, self.numbers = root, root / "out", random.Random(seed), itertools.count()
        self.sources = {}  # the keys that each source has ever had, by split

    def write(self):
        split, mode = self.random.choice(SPLITS), self.random.choice([None, None, "append", "overwrite"])
        labels = self.random.choices(ANIMALS, k=self.random.randint(1, 4))
        items = animals(*labels, prefix=self.random.choice(["same", *(f"w{next(self.numbers)}-" for _ in "abc")]))
        options = {"format": self.random.choice([None, None, "tar", "parquet"]), "shard_size": 3000}
        rows = {item.key: label for item, label in zip(items, labels, strict=True)}
        return partial(write, items, self.out, split, mode=mode, **options), {split: rows}, mode, {}

    def build(self):
        source, split = self.root / self.random.choice("xy"), self.random.choice(SPLITS[:2])
        photo(source / split / self.random.choice(ANIMALS) / f"b{(number := next(self.numbers))}.jpg", number)
        if len(files := sorted(source.glob(f"{split}/*/*.jpg"))) > 2:
            self.random.choice(files).unlink()
        chosen, overwrite = self.random.choice([None, [split]]), self.random.random() < 0.25
        found = {
            name: {path.name: path.parent.name for path in source.glob(f"{name}/*/*")} for name in chosen or SPLITS
        }
        rows = {name: labels for name, labels in found.items() if labels}
        call = partial(
            hfvision.build, "image_folder", source, self.out, splits=chosen, overwrite=overwrite, progress=False
        )
        return call, rows, "overwrite" if overwrite else None, self._remember(source, rows)

    def index(self):
        source, split = self.root / self.random.choice("uv"), self.random.choice(SPLITS[:2])
        mode, label, number = (
            self.random.choice([None, None, "append", "overwrite"]),
            self.random.choice(ANIMALS),
            next(self.numbers),
        )
        members = {"__key__": f"{number}{label}", "json": {"label": label}}
        write_tars(source / split, lambda _: members, 1, pattern=f"{number}{label}.tar")
        rows = {split: {path.stem: path.stem[-3:] for path in (source / split).iterdir()}}
        return partial(index, source / split, self.out, split, mode=mode), rows, mode, self._remember(source, rows)

    def _remember(self, source, rows):
        known = self.sources.setdefault(source, {})
        for name, labels in rows.items():
            known.setdefault(name, set()).update(labels)
        return known


@pytest.mark.filterwarnings("ignore::hfvision.DataWarning")
@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_calls_loses_a_row_unasked(seed, tmp_path):
    calls, outcomes = Calls(tmp_path, seed), set()
    first = [calls.index] * 3 if seed % 3 == 0 else []
    for make in first + calls.random.choices([calls.write, calls.build, calls.build, calls.index], k=14):
        call, rows, mode, from_same_source = make()
        before, files = stored_rows(calls.out), contents(calls.out)
        try:
            call()
        except DataError:
            assert contents(calls.out) == files
            outcomes.add("refused")
            continue
        outcomes.add("done")
        after = stored_rows(calls.out)
        assert after.keys() == before.keys() | rows.keys()
        for name, found in after.items():
            if name not in rows or mode == "append":
                assert found == before.get(name, {}) | rows.get(name, {})
            else:
                assert found == rows[name]
                assert mode == "overwrite" or before.get(name, {}).keys() <= from_same_source.get(name, set())
    assert outcomes == {"refused", "done"}


def test_a_split_that_exists_is_refused_before_any_item_is_read(tmp_path):
    before = contents(write({"train": animals("cat", "dog"), "validation": animals("cat")}, tmp_path))
    unread = (1 / 0 for _ in range(1))
    with pytest.raises(DataError, match=r"train \(2 rows\).*mode='append'.*mode='overwrite'"):
        write(unread, tmp_path)
    with pytest.raises(DataError, match="Name the one to replace"):
        write(unread, tmp_path, mode="overwrite")
    with pytest.raises(DataError, match="cannot make again"):
        write(tmp_path, tmp_path, max_size=8)
    assert contents(tmp_path) == before


def test_splits_that_cannot_live_together_are_refused(tmp_path):
    before = contents(write(animals("cat"), tmp_path, format="tar"))
    boxed = ImageWithBoxes(texture(20, 30), BoxTarget([[1, 2, 9, 7]], [0], (20, 30)))
    with pytest.raises(DataError, match="for classification and for detection"):
        write([boxed], tmp_path, "test", mode="overwrite")
    with pytest.raises(DataError, match="has tar shards"):
        write(animals("cat"), tmp_path, "test", mode="overwrite", format="arrow")
    assert contents(tmp_path) == before


def test_tiffs_replace_only_links_that_are_given_again_or_gone(tmp_path):
    for name in "abc":
        tifffile.imwrite(tmp_path / f"{name}.tif", texture(40, 70), tile=(16, 16))
    with pytest.raises(DataError, match="cannot make again"):
        index(tmp_path / "*.tif", write(animals("cat"), tmp_path / "shards"))
    out = index(tmp_path / "{a,b}.tif", tmp_path / "out")
    with pytest.raises(DataError, match="cannot make again"):
        index(tmp_path / "{b,c}.tif", out)
    (tmp_path / "a.tif").unlink()
    assert [item.key for item in hfvision.stream(index(tmp_path / "*.tif", out))] == ["b.tif", "c.tif"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_repeated_key_is_refused(tmp_path, workers):
    before = contents(write(animals("cat", "dog", "owl"), tmp_path / "out"))
    stream, options = hfvision.stream(tmp_path / "out"), {"shard_size": 1, "num_workers": workers}
    with pytest.raises(DataError, match="'a2', as the stored train split"):
        write(stream.select([2]), tmp_path / "out", mode="append", **options)
    with pytest.raises(DataError, match="'a0', as an earlier row"):
        write(stream.repeat(2), tmp_path / "out", "test", **options)
    assert contents(tmp_path / "out") == before


def test_a_key_that_repeats_in_indexed_files_is_refused_or_replaced(root, tmp_path):
    write_tars(root, lambda number: {"cls": 1, "__key__": str(2 if number == 9 else number)})
    with pytest.raises(DataError, match=r"Row 1 of .*2\.tar has the key '2', as an earlier row of .*0\.tar"):
        index(root, tmp_path / "out")
    assert len({item.key for item in hfvision.stream(index(root, tmp_path / "out", columns={"key": None}))}) == 12


def test_generated_keys_do_not_clash(tmp_path, container):
    for folder, seed, mode in (("a", 1, None), ("a", 1, "append"), ("b", 2, None)):
        write([ImageWithLabel(texture(9, 14, seed), 0)] * 2, tmp_path / folder, mode=mode)
    assert len({item.key for name in "ab" for item in hfvision.stream(tmp_path / name)}) == 6
    copies = table(2, label=[0, 1]).select([0, 1, 0, 0])
    stream = hfvision.stream(write(copies, tmp_path / "c", format=container, max_size=12, shard_size=1))
    assert [(item.key.partition("#")[2], int(item.target)) for item in stream] == [("", 0), ("", 1), ("2", 0), ("3", 0)]
    np.testing.assert_array_equal(stream[0].image, stream[3].image)


def test_keys_may_be_numbers_and_names_of_files_that_are_not_utf_8(root, tmp_path, container):
    given = [0, np.int64(7), os.fsdecode(b"caf\xe9.jpg"), b"th\xe9", Path("a/b.jpg")]
    out = write([ImageWithLabel(texture(9, 14), 0, key=key) for key in given], tmp_path / "out", format=container)
    assert [item.key for item in hfvision.stream(out)] == ["0", "7", "caf%E9.jpg", "th%E9", "a/b.jpg"]
    write_tars(root, lambda number: {"cls": 0, "__key__": given[2][:4]}, 1)
    assert hfvision.stream(index(root, tmp_path / "indexed"))[0].key == "caf%E9"
    (root / "00000.tar").rename(root / f"{given[2]}.tar")
    with pytest.raises(DataError, match=r"caf\\udce9.jpg.tar is not UTF-8.*Rename it"):
        index(root, tmp_path / "renamed")


def test_ids_are_renumbered_from_the_first_clash_whichever_task_meets_it(tmp_path, container):
    def scenes(*ids, prefix):
        boxes = BoxTarget([[1, 2, 9, 7]], [0], (20, 30))
        return [ImageWithBoxes(texture(20, 30, n), boxes, key=f"{prefix}{n}", image_id=n) for n in ids]

    out = write(scenes(1, 5, prefix="a"), tmp_path / "out", format=container)
    more = hfvision.stream(write(scenes(9, 2, 5, 3, prefix="b"), tmp_path / "more"))
    with pytest.warns(hfvision.DataWarning, match="image id 5.*numbered from 10"):
        stream = hfvision.stream(write(more, out, mode="append", classes=["0"], shard_size=1, num_workers=2))
    assert [item.image_id for item in stream] == [1, 5, 9, 2, 10, 11]
    np.testing.assert_array_equal(stream[5].image, texture(20, 30, 3))
    rows = datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache")
    assert [row.get("json", row)["image_id"] for row in rows] == [1, 5, 9, 2, 10, 11]


CORRECTIONS = {
    "nothing": (lambda stream: stream, []),
    "a label": (lambda stream: stream.with_targets({"4.jpg": "ant"}), [2]),
    "a class's name": (lambda stream: stream.map_classes({"cat": "lynx"}), [1]),
    "two classes merged": (lambda stream: stream.map_classes({"owl": "ant"}), [3]),
    "a row left out": (lambda stream: stream.select([0, 1, 2, 4, 5, 6, 7]), [1]),
    "a pixel": (
        lambda stream: stream.map(lambda item: item.replace(image=item.image ^ 1) if item.key == "7.jpg" else item),
        [3],
    ),
}


@pytest.mark.parametrize("change", CORRECTIONS)
@pytest.mark.parametrize("splits", [SPLITS[:1], SPLITS[:2]])
def test_a_correction_writes_only_the_shards_that_change(change, splits, root, tmp_path, container, monkeypatch):
    for split, number in itertools.product(splits, range(8)):
        photo(root / split / ANIMALS[number // 2] / f"{number}.jpg", len(split))
    size = 2.5 * ((root / "train/ant/0.jpg").stat().st_size + (2048 if container == "tar" else 100))
    out = hfvision.build("image_folder", root, tmp_path / "out", container, shard_size=int(size), progress=False)
    correct, changed = CORRECTIONS[change]
    corrected, written = correct(hfvision.stream(out, "train")), watch_writes(monkeypatch)
    expected = [(item.key, item.metainfo.classes[item.target], item.image.sum()) for item in corrected]
    write(corrected, out, mode="overwrite", num_workers=0)
    assert written == [f"train-{number:05d}" for number in changed]
    stream = hfvision.stream(out, "train")
    assert [(item.key, item.metainfo.classes[item.target], item.image.sum()) for item in stream] == expected
    rows = datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache")
    labels = rows.features.get("json", rows.features)["label"]
    assert [labels.int2str(row.get("json", row)["label"]) for row in rows] == [name for _, name, _ in expected]
    with pytest.raises(DataError, match="cannot make again"):
        hfvision.build("image_folder", root, out, progress=False)


@pytest.mark.filterwarnings("ignore:.*repeats an earlier object")
def test_a_correction_of_masks_keeps_the_other_shards(shard_dir, tmp_path, monkeypatch):
    stream = hfvision.stream(out := shutil.copytree(shard_dir, tmp_path / "out"), "train")
    item, written = next(item for item in stream if len(item.target) > 1), watch_writes(monkeypatch)
    write(stream.with_targets({item.key: item.target[:1]}), out, mode="overwrite", num_workers=0)
    found = next(other for other in hfvision.stream(out, "train") if other.key == item.key)
    assert len(written) == len(found.target) == 1


def test_a_remote_correction_cut_off_at_any_request_leaves_the_old_rows_or_the_new(tmp_path, monkeypatch):
    old, outcomes = contents(write(animals("cat", "dog", "owl"), tmp_path / "old", shard_size=1)), set()
    url = f"memory://{tmp_path.name}"

    for at in itertools.count():
        MemoryFileSystem.store.clear()
        fsspec.filesystem("memory").pipe({f"{url}/{name}": data for name, data in old.items()})
        with monkeypatch.context() as patch:
            cut_off_requests(patch, at)
            try:
                write(hfvision.stream(url).with_targets({"a1": "owl"}), url, mode="overwrite", num_workers=0)
                break
            except OSError as error:
                assert str(error) == "cut off"
        stream = hfvision.stream(url, cache_dir=tmp_path / str(at))
        outcomes.add(seen := tuple(item.metainfo.classes[item.target] for item in stream if item.image.any()))
        write(animals("ant", prefix="b"), url, mode="append")
        stream = hfvision.stream(url, cache_dir=tmp_path / f"{at}b")
        assert [item.metainfo.classes[item.target] for item in stream if item.image.any()] == [*seen, "ant"]
    assert outcomes == {("cat", "dog", "owl"), ("cat", "owl", "owl")}


def test_an_append_keeps_all_that_the_user_wrote_in_the_card(tmp_path):
    card = write(animals("cat"), tmp_path / "out") / "README.md"
    edits = {
        "dataset_info:\n": "# Checked in May\nlicense: 'mit'  # ask first\n"
        "dataset_info:\n  citation: |\n    @misc{zoo,\n      year=2020}\n",
        "num_examples: 1\n": "num_examples: 1  # grows\n",
        "configs:\n": "# Two views\nconfigs:\n- config_name: first\n  data_files: train-00000.arrow\n",
        "  data_files:\n  - split": "  default: true\n  data_files:\n  - split",
    }
    text = card.read_text()
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    card.write_text(text)
    write({"train": animals("dog", prefix="b"), "test": animals("owl")}, tmp_path / "out", mode="append")
    for kept in (edits["dataset_info:\n"], edits["configs:\n"], "num_examples: 2  # grows\n", "  default: true\n"):
        assert kept in card.read_text()
    assert [config["config_name"] for config in yaml.safe_load(card.read_text().split("---\n")[1])["configs"]] == [
        "first",
        "default",
    ]
    rows = datasets.load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")
    assert rows.num_rows == {"train": 2, "test": 1} and rows["test"].features["label"].names == ["cat", "dog", "owl"]


def test_workers_write_their_own_shards(tmp_path, monkeypatch):
    stream, write_shard = hfvision.stream(write(animals(*"ab" * 6), tmp_path / "source")), tasks.write_shard

    def noting(folder, name, *arguments):
        (tmp_path / f"{name}.process").write_text(str(os.getpid()))
        return write_shard(folder, name, *arguments)

    monkeypatch.setattr(tasks, "write_shard", noting)
    assert names(write(stream, tmp_path / "out", num_workers=2, shard_size=6000)) == [*"ab" * 6]
    processes = [int(path.read_text()) for path in tmp_path.glob("*.process")]
    assert len(processes) > 2 and os.getpid() not in processes


def test_an_append_reads_only_the_indexes_that_may_have_its_keys(tmp_path, monkeypatch):
    read, open_index = [], Destination.index
    monkeypatch.setattr(Destination, "index", lambda self, shard: read.append(shard.path) or open_index(self, shard))
    for day in range(6):
        read.clear()
        write(animals("cat", "dog", prefix=f"day{day}-"), tmp_path, mode="append")
    assert read == ["train-00000.arrow"]  # for its columns


def test_rising_unnamed_labels_are_listed_once_a_shard(tmp_path, monkeypatch):
    calls, with_classes = [], item_rows.with_classes
    monkeypatch.setattr(item_rows, "with_classes", lambda *arguments: calls.append(1) or with_classes(*arguments))
    out = write((ImageWithLabel(texture(4, 6), label) for label in range(200)), tmp_path)
    assert len(calls) <= 2 and names(out) == [str(label) for label in range(200)]


def test_a_new_split_keeps_its_own_category_ids(tmp_path):
    def scene(classes, ids):
        metainfo = Metainfo(classes=classes, category_ids=ids)
        return [ImageWithBoxes(texture(20, 30), BoxTarget([[1, 2, 9, 7]], [0], (20, 30)), key="a", metainfo=metainfo)]

    write(scene(("cat", "dog"), (1, 2)), tmp_path / "out")
    write(hfvision.stream(write(scene(("dog", "owl"), (7, 1)), tmp_path / "other")), tmp_path / "out", "test")
    assert hfvision.stream(tmp_path / "out", "test").metainfo.category_ids == (8, 7, 1)
    assert hfvision.stream(tmp_path / "out", "train").metainfo.category_ids == (1, 2, 3)


def test_generated_keys_stay_distinct_over_many_appends(tmp_path):
    for _ in range(4):
        write(table(1, label=[0]), tmp_path / "a", mode="append", classes=["0"])
    assert [item.key.partition("#")[2] for item in hfvision.stream(tmp_path / "a")] == ["", "2", "3", "4"]
    blank = ImageWithLabel(texture(9, 14), 0)
    write(hfvision.stream(write([blank] * 3, tmp_path / "b")).select([1, 2]), tmp_path / "b", mode="overwrite")
    assert len({item.key for item in hfvision.stream(write([blank], tmp_path / "b", mode="append"))}) == 3


def test_a_file_that_moved_along_with_its_index_is_not_taken_for_gone(tmp_path):
    write_tars(tmp_path / "old/tars", lambda number: {"cls": 0}, 8)
    index(tmp_path / "old/tars/00000.tar", tmp_path / "old/index")
    new = (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(DataError, match="cannot make again"):
        index(new / "tars/00001.tar", new / "index")
    assert len(hfvision.stream(index(new / "tars", new / "index"))) == 8


def test_a_deleted_card_is_written_again_with_the_columns_of_all_splits(tmp_path, container):
    (write(animals("cat", site="north"), tmp_path / "out", format=container) / "README.md").unlink()
    rows = datasets.load_dataset(str(write(animals("owl"), tmp_path / "out", "test")), cache_dir=tmp_path / "cache")
    found = [rows[name][0].get("json", rows[name][0]) for name in ("train", "test")]
    assert [(row["label"], row["site"]) for row in found] == [(0, "north"), (1, None)]


def test_a_correction_keeps_the_format_version_of_the_shards_that_stay(coco_dir, tmp_path):
    out = hfvision.build("coco_detection", coco_dir, tmp_path, max_size=20, splits="train", progress=False)
    write(hfvision.stream(out), out, mode="overwrite")
    assert json.loads((out / "hfvision.json").read_text())["format_version"] == 2


def test_a_stream_is_written_into_memory_whatever_the_workers(tmp_path):
    stream = hfvision.stream(write(animals("cat", "dog", "owl"), tmp_path))
    url = write(stream, f"memory://{tmp_path.name}", shard_size=1, num_workers=2)
    assert names(url) == ["cat", "dog", "owl"]


def test_a_card_with_spaces_at_the_ends_of_its_lines_keeps_its_header(tmp_path):
    card = write(animals("cat"), tmp_path) / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlicense: mit\n", 1).replace("\n", "  \n"))
    write(animals("dog", prefix="b"), tmp_path, mode="append")
    header = yaml.safe_load(card.read_text().split("---\n")[1])
    assert header["license"] == "mit" and card.read_text().count("Written by hfvision") == 1
