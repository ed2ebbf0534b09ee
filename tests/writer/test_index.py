import gzip
import io
import os
import re
import runpy
import shutil
import sys
import tarfile
from functools import partial

import datasets
import numpy as np
import PIL.Image
import pyarrow.compute as pc
import pytest
import webdataset
from typer.testing import CliRunner

import hfvision
from hfvision import DataError, DataWarning
from hfvision import transforms as T
from hfvision.cli import app
from hfvision.data.file_raster import FileRaster
from hfvision.writer.index_tasks import Scanner
from tests.support.batches import animals, names, ranks, steps
from tests.support.builds import SCRIPTS, contents
from tests.support.foreign_shards import picture, table, write_parquet, write_tars
from tests.support.hosts import assert_same_items
from tests.support.images import encode, palette_png, texture
from tests.support.server import serve

index, write = partial(hfvision.index, progress=False), partial(hfvision.write, progress=False)
PETS = ["owl", "cat", "ant"]


def with_class(number):
    return {"cls": number % 3}


def stream_of(source, tmp_path, **options):
    return hfvision.stream(index(source, tmp_path / "out", **options), cache_dir=tmp_path / "cache")


def assert_pictures(stream, count=12):
    expected = [np.asarray(PIL.Image.open(io.BytesIO(picture(number)))) for number in range(count)]
    np.testing.assert_equal([item.image for item in stream], expected)


def stock_source(kind, root):
    """The folder, and the pattern of its files' names."""
    rows = table(label=[number % 3 for number in range(12)]).cast_column("label", datasets.ClassLabel(names=PETS))
    if kind == "tar":
        return write_tars(root, with_class), "{00000..00002}.tar"
    if kind == "arrow":
        rows.save_to_disk(root, num_shards=3)
        return root, "data-{00000..00002}-of-00003.arrow"
    return write_parquet(
        root, rows, compression=None if kind == "parquet" else kind
    ), "train-0000{0..2}-of-00003.parquet"


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize("kind", ["tar", "parquet", "zstd", "arrow"])
def test_stock_shards_stream_in_place_and_resume_on_other_ranks(kind, over_http, root, tmp_path, monkeypatch):
    _, pattern = stock_source(kind, root)
    before = contents(root)
    PIL.Image.init()  # which loads an image
    with serve(root) as server:
        with monkeypatch.context() as patch:
            patch.setattr(FileRaster, "read", None), patch.setattr(PIL.Image.Image, "load", None)
            stream = stream_of(f"{server.url}/{pattern}" if over_http else root, tmp_path, classes=PETS)
        assert contents(root) == before and len(contents(tmp_path / "out")) == 4
        assert not any(picture(0)[-60:] in data for data in contents(tmp_path / "out").values())
        assert_pictures(stream)
        assert [stream.info(number)["classes"] for number in range(12)] == [[name] for name in PETS * 4]

        tiles = stream.tile(20).shuffle(1).map(T.RandomResizedCrop(16))
        whole, (first, *_) = steps(*ranks(tiles, 2, 6)), ranks(tiles, 2, 6, 2)
        next(batches := iter(first)), next(batches)
        resumed = ranks(tiles, 3, 6)
        for loader in resumed:
            loader.load_state_dict(first.state_dict())
        assert steps(*resumed) == whole[2:] != []
    assert over_http or CliRunner().invoke(app, ["verify", str(tmp_path / "out")]).exit_code == 0


def test_img2dataset(root, tmp_path):
    def members(number):
        details = {"caption": f"text {number}", "url": f"u{number}", "key": "k", "width": 256, "height": 256}
        odd = {"exif": [None, "{}", {"a": 1}, 3][number % 4], "similarity": number / 10}
        return {"txt": f"text {number}", "json": details | odd}

    write_tars(root, members)
    (root / "00000.parquet").write_text("beside"), (root / "00000_stats.json").write_text("{}")
    stream = stream_of(root, tmp_path)
    assert [item.target for item in stream] == [[f"text {number}"] for number in range(12)]
    assert [item.extras.get("exif") for item in stream] == [None, "{}", {"a": 1}, 3] * 3
    assert stream[5].key == "s005" and stream.info(5)["url"] == "u5" and stream.info(5)["json.width"] == 256
    assert [item.key for item in stream.filter(pc.field("similarity") > 0.95)] == ["s010", "s011"]


def test_timm_with_its_splits(root, tmp_path):
    def members(number):
        return {"cls": number, "json": {"label": number, "filename": f"{number}.JPEG"}}

    write_tars(root, members, pattern="pets-train-{:04d}.tar"), write_tars(root, members, 2, pattern="pets-val-{}.tar")
    out = index(root, tmp_path / "out")
    validation = hfvision.stream(out, "validation")
    assert len(hfvision.stream(out, "train")) == 12 and [item.target for item in validation] == [0, 1]
    assert len(validation.metainfo.classes) == 12 and validation.info(1)["filename"] == "1.JPEG"
    assert len(hfvision.stream(index(root, tmp_path / "one", "val"))) == 2


def mask(number):
    return np.indices(PIL.Image.open(io.BytesIO(picture(number))).size[::-1])[1].astype(np.uint8) // 15


BOX = {"box_format": "xyxy", "classes": PETS}
LAYOUTS = {
    "images alone": (lambda n: {}, {}, lambda n: None),
    "a path": (lambda n: {"json": {"a": {"b": n % 3}}}, {"columns": {"label": "json.a.b"}}, lambda n: n % 3),
    "a name": (lambda n: {"json": {"label": PETS[n % 3]}}, {"classes": PETS}, lambda n: n % 3),
    "a class beside text": (lambda n: {"cls": n, "txt": "x"}, {}, lambda n: n),
    "text beside a class": (lambda n: {"cls": n, "txt": "x"}, {"columns": {"captions": "txt"}}, lambda n: ["x"]),
    "captions": (lambda n: {"json": {"captions": ["a", str(n)]}}, {}, lambda n: ["a", str(n)]),
    "captions in dicts": (
        lambda n: {"json": {"said": [{"raw": "a"}, {"raw": str(n)}]}},
        {"columns": {"captions": "json.said.raw"}},
        lambda n: ["a", str(n)],
    ),
    "labels": (lambda n: {"json": {"labels": [2, 0][: n % 3]}}, {"classes": PETS}, lambda n: sorted([2, 0][: n % 3])),
    "a float": (lambda n: {"json": {"label": n + 0.5}}, {}, lambda n: n + 0.5),
    "a count": (lambda n: {"json": {"age": n}}, {"columns": {"values": "json.age"}}, lambda n: n),
    "floats": (lambda n: {"npy": np.array([n, 0.5])}, {"columns": {"values": "npy"}}, lambda n: [n, 0.5]),
    "a mask": (lambda n: {"mask.png": palette_png(mask(n))}, {"classes": PETS}, mask),
    "a bare mask": (lambda n: {"png": encode(mask(n), "PNG")}, {"columns": {"mask": "png"}}, mask),
    "objects": (
        lambda n: {"json": {"objects": [{"bbox": [1, 2, 9, 7 + n], "category": "cat"}] * (n % 2)}},
        BOX,
        lambda n: [[1, 2, 9, 7 + n, 1]] * (n % 2),
    ),
    "boxes by path": (
        lambda n: {"json": {"rects": [[1, 2, 9, 7 + n]], "kinds": [2], "day": n}},
        BOX | {"columns": {"bbox": "json.rects", "category": "json.kinds"}},
        lambda n: [[1, 2, 9, 7 + n, 2]],
    ),
}


def plain_target(item):
    target = getattr(item.target, "semantic", item.target)
    return np.column_stack((target.boxes, target.labels)).tolist() if hasattr(target, "boxes") else target


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_alike_by_index_stage_stream_and_map_dataset(layout, root, tmp_path):
    members, options, expected = LAYOUTS[layout]
    urls = sorted(map(str, write_tars(root, members).iterdir()))
    rows = datasets.load_dataset("webdataset", data_files=urls, split="train", cache_dir=str(tmp_path / "cache"))
    readers = [
        stream_of(urls, tmp_path, **options),
        webdataset.WebDataset(urls, shardshuffle=False).compose(hfvision.webdataset_stage(**options)),
        hfvision.stream(rows, **options),
        hfvision.stream(index(write_parquet(tmp_path / "table", rows), tmp_path / "of_table", **options)),
    ]
    if "mask" not in layout:
        decoded = webdataset.WebDataset(urls, shardshuffle=False).decode("pil")
        readers.append(decoded.compose(hfvision.webdataset_stage(**options)))
    for items in map(list, readers):
        np.testing.assert_equal([plain_target(item) for item in items], [expected(number) for number in range(12)])
        assert_pictures(items)
        assert hfvision.collate(items[:3]).keys == ["s000", "s001", "s002"]
    assert len(next(iter(hfvision.Loader(readers[0].map(T.Resize((8, 12))), 4))).images) == 4
    for host in (rows, rows.to_iterable_dataset()):
        assert [row["image"].shape for row in hfvision.map_dataset(host, T.Resize((8, 12)), **options)] == [
            (8, 12, 3)
        ] * 12


def test_names_are_sorted_over_all_files_and_appended_ones_follow(root, tmp_path):
    given = ["owl"] * 4 + ["cat", "owl"] * 2 + ["yak", "ant"] * 2
    write_tars(root, lambda number: {"json": {"label": given[number]}})
    assert stream_of(root / "{00000..00001}.tar", tmp_path).metainfo.classes == ("cat", "owl")
    for _ in range(2):
        assert stream_of(root, tmp_path, mode="append").metainfo.classes == ("cat", "owl", "ant", "yak")
        assert names(tmp_path / "out") == given


def test_a_hub_repository_with_an_unlabelled_split_and_boxes_as_columns(root, tmp_path):
    boxes = table(boxes=[[[1, 2, 9, 7]]] * 12, labels=[["owl"], ["cat"]] * 6, tags=[["x", "y"]] * 12)
    stream = stream_of(write_parquet(root / "boxes/data", boxes).parent, tmp_path, box_format="xywh")
    assert stream.info(0)["classes"] == ["owl"] and stream.info(0)["boxes"].tolist() == [[1, 2, 10, 9]]
    assert stream.info(0)["tags"] == ["x", "y"]
    write_parquet(root / "pets", table(label=PETS * 4)), write_parquet(root / "pets", table(3), "test", 1)
    out = index(root / "pets", tmp_path / "pets")
    assert names(out, "train") == PETS * 4 and [item.target for item in hfvision.stream(out, "test")] == [None] * 3


def test_the_image_may_change_its_suffix_and_repeat(root, tmp_path):
    write_tars(root, lambda number: {"jpg": None, "png": picture(0, "PNG")} if number % 2 else {})
    assert [item.size for item in stream_of(root, tmp_path)][:3] == [(24, 40), (24, 40), (26, 38)]
    stream = stream_of(write_parquet(tmp_path / "same", table(2).select([0, 1, 0, 0]), shards=1), tmp_path / "b")
    assert [item.key.partition("#")[2] for item in stream] == ["", "", "2", "3"]
    assert [item.image.shape[0] for item in stream] == [24, 25, 24, 24]


@pytest.mark.parametrize("kind", ["tar", "zstd"])
def test_a_changed_source_is_an_error_that_names_it_and_a_moved_one_is_not(kind, root, tmp_path):
    stock_source(kind, root)
    index(root, tmp_path / "out")
    for name in ("data", "out"):
        shutil.copytree(tmp_path / name, tmp_path / "copy" / name, copy_function=shutil.copy)
    file = sorted(root.iterdir())[1]
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert_pictures(hfvision.stream(tmp_path / "copy/out", cache_dir=tmp_path / "cache"))
    for change in (lambda: None, lambda: os.truncate(file, 100), file.unlink):
        change()
        with pytest.raises(DataError, match=f"{file.name}.*hfvision.index again"):
            hfvision.stream(tmp_path / "out", cache_dir=tmp_path / "cache")[5]


def test_indexing_resumes_but_reads_a_changed_file_again(root, tmp_path, monkeypatch):
    write_tars(root, with_class)
    last = (root / "00002.tar").read_bytes()
    (root / "00002.tar").write_bytes(last[:3000])
    with pytest.raises(DataError, match=r"00002\.tar.*cut off"):
        index(root, tmp_path / "out")
    (root / "00002.tar").write_bytes(last), (root / "00001.tar").touch()
    read, scan = [], Scanner.__call__
    monkeypatch.setattr(Scanner, "__call__", lambda self, file: read.append(file.name) or scan(self, file))
    assert_pictures(stream_of(root, tmp_path, num_workers=1))
    assert read == ["00001.tar", "00002.tar"] and len(contents(tmp_path / "out")) == 4


def second_sample(path):
    with tarfile.open(path) as tar:
        return tar.getmembers()[2].offset


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("00001.tar.gz", lambda data, _: gzip.compress(data), r"00001\.tar\.gz is a compressed tar.*gunzip"),
        ("00001.tar", lambda data, _: gzip.compress(data), r"00001\.tar is a compressed tar"),
        ("00001.tar", lambda data, at: data[:at], r"00001\.tar.*lacks its end"),
        ("00001.tar", lambda data, at: data[:at] + b"x" * 512 + data[at + 512 :], r"00001\.tar.*is no member"),
        ("00001.tar", lambda data, _: data * 2, r"00001\.tar.*is no member"),
        ("00001.tar", lambda data, _: b"", r"00001\.tar is empty"),
        ("other.parquet", lambda data, _: data, r"both \.parquet and \.tar"),
        ("test-1.tar", lambda data, _: data, r"test-1\.tar is named for a split, but .*00000\.tar is not"),
    ],
)
def test_bad_files(name, change, message, root, tmp_path):
    path = write_tars(root, with_class) / "00001.tar"
    data = change(path.read_bytes(), second_sample(path))
    path.unlink(), (root / name).write_bytes(data)
    with pytest.raises(DataError, match=message):
        index(root, tmp_path / "out")
    assert not (tmp_path / "out/hfvision.json").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"jpg": b"no image"}, "is not an image"),
        ({"jpg": None}, "no image.*--sort=name"),
        ({"cls": b"cat"}, "names and numbers are mixed"),
        ({"txt": "a cat".encode("utf-16-le")}, "not UTF-8"),
        ({"txt": "a café".encode("cp1252")}, "not UTF-8"),
        ({"json": b"{"}, "damaged"),
        ({"png": picture(0, "PNG")}, "several images"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(members, message, root, tmp_path):
    write_tars(root, lambda number: with_class(number) | (members if number == 5 else {}))
    with pytest.raises(DataError, match=rf"'s005' of .*00001\.tar.*{message}"):
        index(root, tmp_path / "out")
    with pytest.warns(DataWarning, match="Skipped for 1 fault"):
        stream = stream_of(root, tmp_path, on_error="skip")
    assert [item.key for item in stream] == [f"s{number:03d}" for number in range(12) if number != 5]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (lambda n: {"cls": None if n == 5 else 1}, "'s005'.*has no cls.*1 such case"),
        (lambda n: {"cls": 1, "icon.png": picture(0, "PNG")}, "Left out the columns icon.png"),
        (lambda n: {"cls": 1, "json": {"landmarks": [1, 2]}}, "Left out the columns json.landmarks"),
        (lambda n: {"json": {"breed": "pug"}}, r"no labels.*json\.breed"),
    ],
)
def test_what_is_not_read_as_it_may_be_meant_is_told(members, message, root, tmp_path):
    with pytest.warns(DataWarning, match=message):
        assert len(stream_of(write_tars(root, members), tmp_path)) == 12


def test_zeros_and_ones_are_not_taken_for_labels(root, tmp_path):
    with pytest.raises(DataError, match=r"a 0 or 1 for each class.*'values'"):
        index(write_tars(root, lambda n: {"json": {"labels": [0, 1, 0]}}), tmp_path / "out")
    with pytest.raises(DataError, match=r"\[0, 1\] or \[1, 0\].*'values'"):
        index(write_tars(root, lambda n: {"json": {"labels": [n % 2, 1 - n % 2]}}), tmp_path / "out")


def test_the_command_and_a_manifest_beside_the_tars(root):
    write_tars(root, lambda number: {"json": {"kind": number % 3}})
    for _ in range(2):
        words = [
            "index",
            f"{root}/*.tar",
            f"--out={root}",
            "--column=label=json.kind",
            *(f"--classes={n}" for n in PETS),
        ]
        assert "train: 12 rows in 3 shard(s)" in CliRunner().invoke(app, words).stdout
    assert names(root) == PETS * 4 and len(list(root.glob("*.tar"))) == 3
    assert names(index(root, root, columns={"label": "json.kind"}, classes=PETS)) == PETS * 4


def test_folders_are_joined_without_a_copy(tmp_path):
    write({"train": animals("owl", "cat"), "val": animals("cat")}, tmp_path / "parts/0")
    write(animals("ant", "owl", prefix="b"), tmp_path / "parts/1", format="tar", image_codec="tiled")
    out = index(tmp_path / "parts/*", tmp_path / "out")
    parts = [hfvision.stream(tmp_path / f"parts/{number}", "train") for number in range(2)]
    assert names(out, "train") == ["owl", "cat", "ant", "owl"] and names(out, "validation") == ["cat"]
    np.testing.assert_equal(
        *([item.image for item in own] for own in (hfvision.stream(out, "train"), hfvision.concat(parts)))
    )
    assert {path.suffix for path in out.rglob("*.*")} == {".idx", ".json"}
    write(animals("bee", prefix="c"), out, mode="append")
    with serve(tmp_path) as server:
        stream = hfvision.stream(f"{server.url}/out", "train", cache_dir=tmp_path / "cache")
        assert_same_items(stream, hfvision.stream(out, "train"))
        assert "/parts/1/train-00000.tar" in dict(server.sent)
    with pytest.raises(DataError, match="shards of its own"):
        index(tmp_path / "parts/0", tmp_path / "parts/1")


def test_joined_objects_are_renumbered_and_masks_cannot_be(shard_dir, tmp_path):
    stream = hfvision.stream(shard_dir, "train")
    write(stream.select(range(9)), tmp_path / "a")
    write(stream.select(range(9, 23)).select_classes(stream.metainfo.classes[::-1]), tmp_path / "b")
    joined = hfvision.stream(index([tmp_path / "a", tmp_path / "b"], tmp_path / "out"))
    assert [item.target.labels.tolist() for item in joined] == [item.target.labels.tolist() for item in stream]
    item = hfvision.ImageWithMasks(texture(24, 40), hfvision.MaskTarget(mask(0)))
    parts = [write([item.replace(key=own[0])], tmp_path / own[0], classes=own) for own in (PETS, PETS[::-1])]
    with pytest.raises(DataError, match="its masks or bags are stored as they are"):
        index(parts, tmp_path / "masks")


@pytest.mark.filterwarnings("ignore:.*VOC export")
def test_an_index_is_copied_shown_and_exported(root, tmp_path):
    stream = stream_of(write_tars(root, LAYOUTS["a mask"][0]), tmp_path, classes=PETS)
    assert_same_items(hfvision.stream(write(tmp_path / "out", tmp_path / "copy")), stream)
    exported = hfvision.export(tmp_path / "out", tmp_path / "voc", "voc", progress=False)
    np.testing.assert_array_equal(PIL.Image.open(next(exported.rglob("s003.png"))), mask(3))
    for words in (["info"], ["show", f"--out={tmp_path / 'sheet.png'}"]):
        assert CliRunner().invoke(app, [*words, str(tmp_path / "out")]).exit_code == 0


@pytest.mark.filterwarnings("ignore:.*repeats an earlier object")
def test_the_example_scripts(shard_dir, root, tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(SCRIPTS / script)

    run("index_shards.py", write_tars(root, with_class), tmp_path / "out")
    assert "12 samples for classification. A batch has the shape (8, 3, 224, 224)" in capsys.readouterr().out
    for task in range(2):
        run("write_shards.py", shard_dir, tmp_path / "parts", "--tile=40", "--tasks=2", f"--task={task}")
        run("write_shards.py", shard_dir, tmp_path / "one", "--tile=40", "--tasks=2", f"--task={task}", "--append")
    joined = hfvision.stream(index(tmp_path / "parts/part-*", tmp_path / "all"))
    assert [item.key for item in joined] == [item.key for item in hfvision.stream(tmp_path / "one")]
    assert len(hfvision.coco_ground_truth(hfvision.stream(tmp_path / "one")).imgs) == len(joined) > 23


def test_numbers_do_not_join_names_as_new_classes(root, tmp_path):
    out = index(write_tars(root / "a", with_class), tmp_path / "out", classes=PETS)
    more = write_tars(root / "b", lambda n: {"cls": n % 2, "__key__": f"b{n}"}, count=4)
    with pytest.raises(DataError, match=r"only numbers them.*classes="):
        index(more, out, mode="append")
    assert names(index(more, out, mode="append", classes=PETS))[12:] == PETS[:2] * 2
    own = write(animals("owl", "cat"), tmp_path / "own")
    with pytest.raises(DataError, match="only numbers them"):
        write(table(4, label=[0, 1, 0, 1]), own, mode="append")


@pytest.mark.parametrize("pattern", ["parts", "parts/*/*.tar"])
def test_our_own_tars_are_joined_by_their_manifests(pattern, tmp_path):
    write(animals("owl", "cat"), tmp_path / "parts/0", format="tar")
    write(animals("ant", "owl", prefix="b"), tmp_path / "parts/1", format="tar", shard_size=1)
    assert names(index(tmp_path / pattern, tmp_path / "out")) == ["owl", "cat", "ant", "owl"]
    with pytest.raises(DataError, match="Give the folder"):
        index(tmp_path / "parts/1/train-00000.tar", tmp_path / "one")


def test_a_late_sample_may_bring_a_field_or_a_float(root, tmp_path):
    def members(number):
        late = {"weight": 0.5, "iscrowd": 1} if number == 210 else {"weight": 1}
        return {"json": {"image_id": number + 7, "objects": [{"bbox": [1, 2, 9, 8], "category": 0} | late]}}

    tar = write_tars(root, members, count=211, rows_a_shard=211) / "00000.tar"
    staged = webdataset.WebDataset(str(tar), shardshuffle=False).compose(hfvision.webdataset_stage(box_format="xywh"))
    for item in (stream_of(root, tmp_path, box_format="xywh")[210], list(staged)[210]):
        assert (item.target.extras["weight"].tolist(), item.target.iscrowd.tolist(), item.image_id) == ([0.5], [1], 217)


@pytest.mark.parametrize("columns", [None, {"bbox": "json.objects.bbox"}])
def test_a_tar_without_any_object_is_like_the_others(columns, root, tmp_path):
    found = [{"bbox": [1, 2, 9, 8], "category": "owl", "segmentation": [[1, 2, 10, 2, 10, 10]]}]
    write_tars(root, lambda number: {"json": {"objects": found if 4 <= number < 8 else []}})
    stream = stream_of(root, tmp_path, box_format="xywh", columns=columns)
    assert [len(item.target.masks) for item in stream] == [0] * 4 + [1] * 4 + [0] * 4


def test_text_members_as_editors_save_them(root, tmp_path):
    text = b"\xef\xbb\xbfan owl\r\nat night\r\n"
    write_tars(root, lambda number: {"cls": f"{PETS[number % 3]}\n".encode(), "id": b"n01", "txt": text})
    stream = stream_of(root, tmp_path)
    assert names(tmp_path / "out") == PETS * 4
    assert (stream[0].extras["id"], stream[0].extras["txt"]) == ("n01", "an owl\nat night")


def test_appending_refuses_a_listed_file_that_has_changed(root, tmp_path):
    out = index(write_tars(root, with_class), tmp_path / "out")
    os.utime(root / "00000.tar", (5, 5))
    assert len(hfvision.stream(index(root, out, mode="append"))) == 12
    write_tars(root, lambda number: {"cls": 2}, count=4)
    with pytest.raises(DataError, match=r"00000\.tar has changed"):
        index(root, out, mode="append")


def test_images_that_share_an_id_are_numbered_anew(tmp_path):
    def part(prefix, ids):
        target = hfvision.BoxTarget([[1, 2, 9, 8]], [0], (24, 40))
        return [hfvision.ImageWithBoxes(texture(24, 40), target, key=f"{prefix}{n}", image_id=n) for n in ids]

    def ids(folder):
        return list(hfvision.coco_ground_truth(hfvision.stream(folder)).imgs)

    parts = [write(part(name, own), tmp_path / name) for name, own in (("a", [1, 4]), ("b", [9, 4, 10]), ("c", [2]))]
    assert ids(index(parts[::2], tmp_path / "apart")) == [1, 4, 2]
    with pytest.warns(DataWarning, match="image id 4.*numbered from 1"):
        assert ids(index(parts, tmp_path / "joined")) == [1, 2, 3, 4, 5, 6]
    with pytest.warns(DataWarning, match="image id 4.*numbered from 10"):
        assert ids(write(part("b", [9, 4, 10]), parts[0], mode="append")) == [1, 4, 9, 10, 11]


def test_files_of_another_folder_are_appended_by_number_only_on_request(tmp_path):
    def append(name, **options):
        image = {"bytes": encode(texture(4, 6)), "path": None}
        rows = {"key": [f"{name}0", f"{name}1"], "image": [image] * 2, "label": [1, 0]}
        path = tmp_path / f"{name}.parquet"
        path.parent.mkdir(exist_ok=True)
        datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet(path)
        return hfvision.index(path, tmp_path / "out", mode="append", progress=False, **options)

    append("a/0")
    append("a/1")
    with pytest.raises(hfvision.DataError, match=r"classes=\['0', '1'\]"):
        append("b/0")
    assert [item.target for item in hfvision.stream(append("b/0", classes=["0", "1"]))] == [1, 0] * 3


@pytest.mark.parametrize("classes", [["0", "1"], []])
def test_another_shard_folder_is_appended_by_number_only_on_request(tmp_path, classes):
    def numbered(name):
        if classes:
            item = hfvision.ImageWithLabel(texture(4, 6), 1, key=name)
        else:
            item = hfvision.ImageWithMasks(texture(4, 6), hfvision.MaskTarget(np.eye(4, 6, dtype=np.uint8)), key=name)
        return write([item], tmp_path / name)

    out = index(numbered("a"), tmp_path / "out")
    other = numbered("b")
    with pytest.raises(DataError, match=re.escape(f"classes={classes}")):
        index(other, out, mode="append")
    assert [item.key for item in hfvision.stream(index(other, out, mode="append", classes=classes))] == ["a", "b"]
    with pytest.raises(ValueError, match="describes itself"):
        index(other, tmp_path / "named", classes=["cat", "dog"])
