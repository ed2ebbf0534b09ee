import json
import warnings
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import shapely
import yaml
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection

import hfvision
from hfvision import DataError, DataWarning
from hfvision import transforms as T
from hfvision.codecs.encoded import Encoded
from hfvision.data.file_raster import FileRaster
from hfvision.shards.folders import open_folder
from hfvision.streams.sources.shard_reader import ShardReader
from hfvision.writer.export.common import FileNames, stored_objects
from tests.support.builds import contents
from tests.support.coco import edit_json, write_lone
from tests.support.formats import WRITERS
from tests.support.images import encode, save, texture
from tests.support.scoring import as_results, average_precision
from tests.support.tiffs import save_features, save_pyramid, slide_levels

NAMES = ["no", "007", "1e3", "<b>&amp;", "a \"b\" 'c': [d]", "猫", "two\nlines", "esc\x1b[0m", "#1"]


def build(name, root, out, **options):
    return hfvision.build(name, root, out, progress=False, **options)


def export(shards, out, format, **options):
    """The text of all warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hfvision.export(shards, out, format, progress=False, **options)
    return "\n".join(str(own.message) for own in caught if own.category is DataWarning)


def generated(name, tmp_path, **arguments):
    truth = WRITERS[name](tmp_path / "data", **arguments)
    return build(name, tmp_path / "data", tmp_path / "shards", **truth.options)


def rows(shards):
    """By split, as plain values."""

    def plain(name, value, row):
        if isinstance(value, Encoded):
            return value.checked().tobytes() if name == "image" else FileRaster(value, "mask").to_plane().tolist()
        if name == "objects":
            return json.loads(json.dumps(stored_objects(row)), parse_float=lambda text: round(float(text), 6))
        return value

    folder, found = open_folder(shards), {}
    for split in folder.manifest().splits:
        reader = ShardReader(folder, split)
        stored = (reader.row(shard, n) for shard, count in enumerate(reader.shard_rows) for n in range(count))
        found[split] = [{name: plain(name, value, row) for name, value in row.items()} for row in stored]
    return found


def without(found, *columns):
    return {split: [{k: v for k, v in row.items() if k not in columns} for row in own] for split, own in found.items()}


def metainfo(shards):
    return open_folder(shards).manifest().metainfo


POSE = "kpt_shape: [3, 3]\nflip_idx: [0, 2, 1]"


@pytest.mark.parametrize(
    ("name", "format", "arguments", "options"),
    [
        ("coco_detection", "coco", {}, {}),
        ("coco_keypoints", "coco", {}, {}),
        ("coco_captions", "coco", {}, {}),
        ("voc_detection", "voc", {}, {}),
        ("voc_segmentation", "voc", {}, {}),
        ("yolo", "yolo", {}, {}),
        ("yolo", "yolo", {"rows": "1 .1 .2 .7 .25 .3 .9"}, {}),
        ("yolo", "yolo", {"rows": "1 .1 .2 .5 .1 .6 .4 .2 .5"}, {"label_type": "oriented"}),
        ("yolo", "yolo", {"rows": "0 .3 .5 .2 .4 .25 .5 2 0 0 0 .35 .6 1", "config": POSE}, {}),
    ],
)
def test_a_format_reads_back_as_the_same_rows(tmp_path, name, format, arguments, options):
    WRITERS[name](tmp_path / "data", **arguments)
    shards = build(name, tmp_path / "data", tmp_path / "shards", **options)
    told = export(shards, tmp_path / "out", format)
    again = build(name, tmp_path / "out", tmp_path / "again", **options)
    # The generated images are PNG, under the suffix .jpg.
    assert all("loses nothing" in line for line in told.splitlines())
    assert without(rows(again), "key") == without(rows(shards), "key")
    assert {row["key"][-4:] for own in rows(again).values() for row in own} == {".png"}
    assert metainfo(again).classes == metainfo(shards).classes
    assert metainfo(again).flip_pairs == metainfo(shards).flip_pairs


def assert_scores_one(exported, original):
    for kind in ("bbox", "segm"):
        assert average_precision(COCO(original), as_results(COCO(exported)), kind) == 1
        assert average_precision(COCO(exported), as_results(COCO(original)), kind) == 1


def test_coco_comes_back_whole(shard_dir, coco_dir, tmp_path):
    assert not export(shard_dir, tmp_path / "out", "coco")
    again = build("coco_segmentation", tmp_path / "out", tmp_path / "again")
    assert (rows(again), metainfo(again)) == (rows(shard_dir), metainfo(shard_dir))
    original = coco_dir / "annotations/instances_train2017.json"
    assert_scores_one(tmp_path / "out/annotations/instances_train.json", original)


@pytest.mark.slow
def test_real_coco_scores_one(real_data, tmp_path):
    shards = build("coco_segmentation", real_data / "coco2017", tmp_path / "shards", splits=["val"])
    assert not export(shards, tmp_path / "out", "coco", splits="val")
    original = real_data / "coco2017/annotations/instances_val2017.json"
    assert_scores_one(tmp_path / "out/annotations/instances_val.json", original)


@pytest.mark.parametrize(("ids", "new"), [([0, 1, 5], [2, 1, 5]), ([7, 7, 2**40], [7, 1, 2**40]), ("abc", [1, 2, 3])])
def test_ids_that_cocoeval_cannot_use_are_replaced(tmp_path, ids, new):
    objects = [{"id": own, "bbox": [30 * n, 2, 20, 9 + n]} for n, own in enumerate(ids)]
    shards = build("coco_detection", write_lone(tmp_path / "data", objects), tmp_path / "shards")
    assert "source_id" in export(shards, tmp_path / "out", "coco")
    coco = COCO(tmp_path / "out/annotations/instances_train.json")
    assert [own["id"] for own in coco.dataset["annotations"]] == new
    assert [own.get("source_id", own["id"]) for own in coco.dataset["annotations"]] == list(ids)
    assert average_precision(coco, as_results(coco)) == 1


def test_each_split_keeps_its_category_ids(tmp_path):
    write_lone(tmp_path / "data/train", categories=[{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}])
    write_lone(tmp_path / "data/valid", categories=[{"id": 1, "name": "dog"}])
    shards = build("coco_detection", tmp_path / "data", tmp_path / "shards")
    export(shards, tmp_path / "out", "coco")
    coco = COCO(tmp_path / "out/annotations/instances_val.json")
    assert [(own["id"], own["name"]) for own in coco.dataset["categories"]] == [(1, "dog")]
    assert rows(build("coco_detection", tmp_path / "out", tmp_path / "again")) == rows(shards)


@pytest.mark.parametrize(("format", "warning"), [("coco", ""), ("voc", "before the first"), ("yolo", "clipped")])
@pytest.mark.filterwarnings("ignore:.*so items|.*so it is clipped")
def test_odd_objects_come_back(tmp_path, format, warning):
    boxes = [[90, 10, 100.3, 20], [-3, 0, 5, 5], [5, 5, 0, 4]]
    objects = [{"id": n, "bbox": box} for n, box in enumerate(boxes, 1)]
    shards = build("coco_detection", write_lone(tmp_path / "data", objects), tmp_path / "shards")
    assert warning in export(shards, tmp_path / "out", format)
    again = build(format if format == "yolo" else f"{format}_detection", tmp_path / "out", tmp_path / "again")
    assert len(rows(again)["train"][0]["objects"]) == 3
    np.testing.assert_allclose(hfvision.stream(again)[0].target.boxes, [[90, 10, 100, 30], [0, 0, 2, 5]], atol=1e-4)


def test_torchvision_reads_voc(tmp_path):
    root = write_lone(tmp_path / "data", [{}, {"id": 8, "category_id": 13}])
    told = export(build("coco_detection", root, tmp_path / "shards"), tmp_path / "out", "voc")
    assert "ids of images" in told
    image, target = VOCDetection(tmp_path / "out", "2012", "train")[0]
    first, second = target["annotation"]["object"]
    assert first["bndbox"] == {"xmin": "11", "ymin": "6", "xmax": "40", "ymax": "25"}
    assert (image.size, first["difficult"], second["difficult"], second["name"]) == ((100, 40), "0", "0", "sign")


@pytest.mark.parametrize(("format", "reader"), [("yolo", "yolo"), ("voc", "voc_detection"), ("dota", "dota")])
def test_crowds_and_ignored_regions_do_not_become_objects(tmp_path, format, reader):
    boxes = [[50, 2, 90, 30], [10, 5, 40, 25], [1, 1, 9, 7]]
    target = hfvision.BoxTarget(boxes, [0, 1, 0], (40, 100), iscrowd=[1, 0, 0], extras={"ignore": np.array([0, 0, 1])})
    items = [hfvision.ImageWithBoxes(texture(40, 100, 0), target, key="a.png")]
    shards = hfvision.write(items, tmp_path / "shards", classes=["cat", "owl"], progress=False)
    assert "does not train as an object: 2 case(s)" in export(shards, tmp_path / "out", format)
    info = hfvision.stream(build(reader, tmp_path / "out", tmp_path / "again")).info(0)
    assert info["classes"] == ["owl"]
    np.testing.assert_allclose(info["boxes"][:, :4], [boxes[1]], atol=1e-4)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["train"], ["images/train", None, None]),
        (["train", "test"], ["images/train", None, "images/test"]),
        (["validation"], [None, "images/val", None]),
    ],
)
def test_no_split_stands_in_for_another_in_yolo(shard_dir, tmp_path, splits, expected):
    stream = hfvision.stream(shard_dir, "train")
    told = export({name: stream.select([number]) for number, name in enumerate(splits)}, tmp_path, "yolo")
    config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert [config["train"], config["val"], config.get("test")] == expected
    assert "needs to train" in told


def test_an_image_that_ultralytics_passes_over_becomes_png(tmp_path):
    PIL.Image.fromarray(texture(40, 100, 0)).save(tmp_path / "a.gif")
    item = hfvision.ImageWithBoxes(
        (tmp_path / "a.gif").read_bytes(), hfvision.BoxTarget([], [], (40, 100)), key="a.gif"
    )
    export(hfvision.write([item], tmp_path / "shards", classes=["cat"], progress=False), tmp_path / "out", "yolo")
    assert np.array_equal(PIL.Image.open(tmp_path / "out/images/train/a.png"), item.image)


def test_yolo_holds_masks_with_holes_and_parts(shard_dir, tmp_path):
    told = export(shard_dir, tmp_path / "out", "yolo", splits=["train"])
    assert "traced as one polygon" in told
    assert "crowd" in told
    again = hfvision.stream(build("yolo", tmp_path / "out", tmp_path / "again"))
    for ours, theirs in zip(again, hfvision.stream(shard_dir, "train"), strict=True):
        assert np.array_equal(ours.target.masks, theirs.target.masks[theirs.target.iscrowd == 0])


@pytest.mark.parametrize("name", ["cityscapes", "ade20k"])
def test_other_semantic_masks_become_voc(tmp_path, name):
    shards = generated(name, tmp_path)
    assert ("'color' is left out" in export(shards, tmp_path / "out", "voc")) == (name == "cityscapes")
    again = build("voc_segmentation", tmp_path / "out", tmp_path / "again")
    ours, theirs = (hfvision.stream(folder, "validation")[0].target for folder in (again, shards))
    assert np.array_equal(ours.semantic, theirs.semantic)
    if name == "cityscapes":
        assert np.array_equal(ours.masks, theirs.masks[theirs.iscrowd == 0])
        assert np.array_equal(ours.labels, theirs.labels[theirs.iscrowd == 0])
        (path,) = (tmp_path / "out").rglob(
            f"SegmentationObject/{Path(hfvision.stream(again, 'validation')[0].key).stem}.png"
        )
        assert np.array_equal(np.array(PIL.Image.open(path)) == 255, theirs.masks[theirs.iscrowd == 1][0])


def test_oriented_boxes_in_each_format(tmp_path):
    shards = generated("dota", tmp_path)
    assert "'difficult' is left out" in export(shards, tmp_path / "yolo", "yolo")
    again = rows(build("yolo", tmp_path / "yolo", tmp_path / "again", label_type="oriented"))
    assert again["validation"][0]["objects"][0]["corners"] == [10, 10, 18, 4, 21, 8, 13, 14]
    assert "upright" in export(shards, tmp_path / "coco", "coco")
    assert COCO(tmp_path / "coco/annotations/instances_val.json").anns[1]["bbox"] == [10, 4, 11, 10]
    assert "oriented corners" in export(shards, tmp_path / "voc", "voc")


def test_the_tiled_codec_becomes_png(tmp_path):
    shards = build("coco_detection", write_lone(tmp_path / "data"), tmp_path / "shards", image_codec="tiled")
    export(shards, tmp_path / "out", "coco")
    data = (tmp_path / "out/images/train/a.png").read_bytes()
    assert data.startswith(b"\x89PNG")
    assert np.array_equal(hfvision.ImageWithLabel(data, None).image, hfvision.stream(shards)[0].image)


def test_names_of_files_are_plain_and_distinct():
    keys = [
        "../x.jpg",
        "/abs/a.jpg",
        "a\\b.jpg",
        "a/b.jpg",
        "a.jpg",
        "a.jpg#2",
        "A.JPG",
        "a.png",
        "a.jpg.png",
        "a_2.jpg",
    ]
    keys += ["data_batch_1/17", "", "..", ".jpg", "nul.jpg", "#1.jpg", "x\n\x00.jpg", "é" * 300, "é" * 301, "C:a.jpg"]
    names = FileNames()
    given = dict(zip(keys, (names.new(key, "JPEG") for key in keys), strict=True))
    spellings = [text.casefold() for name in given.values() for text in (name, name[:-4])]
    assert len(set(spellings)) == 2 * len(keys)
    for name in given.values():
        assert name.isprintable() and not set(name) & set("/\\:") and name[0] not in ".#" and len(name.encode()) < 250
    assert (given["a.jpg"], given["nul.jpg"], given["data_batch_1/17"]) == ("a.jpg", "_nul.jpg", "data_batch_1_17.jpg")


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_odd_keys_and_class_names_stay_text(tmp_path, format):
    keys = ["../../x.jpg", "/abs/y.jpg", "..\\z.jpg", "w.jpg", "W.png", "<b>&'猫.jpg"]
    categories = [{"id": n, "name": name} for n, name in enumerate(NAMES, 1)]
    root = write_lone(tmp_path / "data", [{"id": n, "category_id": n} for n in range(1, 10)], categories=categories)
    for seed, key in enumerate(keys):
        save(root / key.replace("\\", "/").rpartition("/")[2], encode(texture(40, 100, seed + 1)))
    more = [{"id": 10 + n, "file_name": key} for n, key in enumerate(keys)]
    edit_json(root / "labels.json", lambda document: document["images"].extend(more))
    shards, out = build("coco_detection", root, tmp_path / "shards"), tmp_path / "deep/er/out"
    before = contents(tmp_path)
    told = export(shards, out, format)
    assert all(path.startswith("deep/er/out/") for path in contents(tmp_path).keys() - before.keys())
    again = build(format if format == "yolo" else f"{format}_detection", out, tmp_path / "again")
    assert sorted(row["image"] for row in rows(again)["train"]) == sorted(row["image"] for row in rows(shards)["train"])
    expected = [*NAMES[:6], "two\\nlines", "esc\\x1b[0m", "\\#1"] if format == "voc" else NAMES
    assert list(metainfo(again).classes) == expected
    if format == "voc":
        assert "escaped: 3 case(s)" in told
        assert [tag.text for tag in ElementTree.parse(next(out.rglob("a.xml"))).iter("name")] == expected
    if format == "yolo":
        assert list(yaml.safe_load((out / "data.yaml").read_bytes())["names"].values()) == NAMES


@pytest.mark.parametrize(
    ("name", "format"), [("mnist", "coco"), ("moving_mnist", "voc"), ("flickr8k", "yolo"), ("ade20k", "coco")]
)
def test_a_task_that_a_format_cannot_hold_is_refused(tmp_path, name, format):
    with pytest.raises(DataError, match=f"{format.upper()} cannot hold"):
        export(generated(name, tmp_path), tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_files_is_left_alone(shard_dir, tmp_path):
    save(tmp_path / "notes.txt", "mine")
    with pytest.raises(DataError, match="not empty"):
        export(shard_dir, tmp_path, "coco")
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_a_failed_export_leaves_nothing(tmp_path):
    shards = generated("coco_detection", tmp_path)
    shard = shards / "validation-00000.arrow"
    shard.write_bytes(shard.read_bytes().replace(b"IDAT", b"idat"))
    (tmp_path / "out").mkdir()
    with pytest.raises(DataError, match="checksum"):
        export(shards, tmp_path / "out", "coco")
    assert not list((tmp_path / "out").iterdir())


def test_out_may_be_a_file_url_and_no_other(shard_dir, tmp_path):
    assert hfvision.export(shard_dir, f"file://{tmp_path}/out", progress=False) == tmp_path / "out"
    assert (tmp_path / "out/annotations/instances_val.json").exists()
    with pytest.raises(ValueError, match="local folder"):
        hfvision.export(shard_dir, "memory://out")


def test_coco_gives_no_two_videos_one_track(tmp_path):
    def frames(video, tracks):
        boxes = [[2, 3, 9 + number, 7] for number in range(len(tracks))]
        for frame in (1, 2):
            extras = {"track_id": np.array(tracks), "video": video, "frame": frame}
            target = hfvision.BoxTarget(boxes, [0] * len(tracks), (20, 30), extras=extras)
            yield hfvision.ImageWithBoxes(texture(20, 30), target, key=f"{video}/{frame}")

    for video, tracks in (("walk", [1, 2, -1]), ("run", [2, 5, -1])):
        shards = hfvision.write(frames(video, tracks), tmp_path / "s", mode="append", classes=["cat"], progress=False)
    assert "track id that another video has too" in export(shards, tmp_path / "out", "coco")
    annotations = json.loads((tmp_path / "out/annotations/instances_train.json").read_text())["annotations"]
    assert [annotation["track_id"] for annotation in annotations] == [1, 2, -1] * 2 + [6, 5, -1] * 2
    assert annotations[6]["attributes"] == {"source_track_id": 2}


def slide(tmp_path):
    save_pyramid(tmp_path / "data/1.svs", slide_levels(), "svs")
    save_features(tmp_path / "data/1.geojson", [shapely.box(400, 200, 700, 360)], [{"class": "tumour"}])
    return hfvision.stream(build("geojson", tmp_path / "data", tmp_path / "shards"))


@pytest.mark.parametrize(
    "change",
    [
        lambda stream: stream.map(T.Resize(100)),
        lambda stream: stream.map(T.CenterCrop(500)),
        lambda stream: stream.tile(600, 0).map(T.RandomHorizontalFlip(1)),
        lambda stream: stream.tile(600, 0).select([0]).map(T.Resize(700)),
    ],
)
def test_geojson_refuses_a_slide_that_was_stored_after_a_warp(tmp_path, change):
    stored = hfvision.write(change(slide(tmp_path)), tmp_path / "changed", num_workers=0, progress=False)
    copied = hfvision.write(stored, tmp_path / "copied", num_workers=0, progress=False)
    for shards in (stored, copied):
        with pytest.raises(DataError, match=r"place in '1\.svs' is not known.*max_size"):
            export(shards, tmp_path / "out", "geojson")


@pytest.mark.parametrize(("tile", "max_size"), [(None, None), (None, 100), (600, None), (600, 100)])
def test_geojson_of_a_slide_that_was_only_cut_or_shrunk_is_in_its_pixels(tmp_path, tile, max_size):
    stream = slide(tmp_path).tile(tile, 0) if tile else slide(tmp_path)
    stored = hfvision.write(stream, tmp_path / "stored", max_size=max_size, num_workers=0, progress=False)
    export(hfvision.write(stored, tmp_path / "copied", num_workers=0, progress=False), tmp_path / "out", "geojson")
    shapes = shapely.from_geojson((tmp_path / "out/train/1.geojson").read_text())
    np.testing.assert_allclose(shapes.bounds, (400, 200, 700, 360), atol=3)  # half a shrunk pixel
