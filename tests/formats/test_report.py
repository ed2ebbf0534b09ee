"""Annotations and splits that are plainly not what was meant are told on every route, once, with a count."""

import json

import pytest

import hfvision
from tests.support.coco import edit_json, load, write_lone, write_split
from tests.support.formats import voc_xml, yolo
from tests.support.hosts import foreign
from tests.support.images import blocks, encode, photo, save
from tests.support.told import assert_told, built, only_item, sizes, telling

FLAWS = {
    "repeated_object": ([{"id": 1}, {"id": 2}, {"id": 3}], "2 such cases"),
    "wrong_scale": ([{"bbox": [0.1, 0.2, 0.3, 0.4]}], "divided by the image's size"),
    "box_outside": ([{"bbox": [120, 5, 9, 9]}, {"id": 2, "bbox": [130, 5, 9, 9]}], "2 such cases"),
    "box_inverted": ([{"bbox": [20, 5, -9, 9]}], "inverted"),
    "crowds": ([{"iscrowd": 1}], "ignore_iscrowd=True"),
}


@pytest.mark.parametrize("kind", FLAWS)
def test_a_flaw_is_told_by_build_load_dataset_and_check(root, kind):
    annotations, words = FLAWS[kind]
    write_lone(root, annotations)
    assert_told(built("coco_detection", root)[1], "labels.json", words)
    for _cached in (False, True):
        with telling() as told:
            load(root)
        assert_told(told, "labels.json", words)
    with telling() as told:
        list(load(root, streaming=True)["train"])
    assert_told(told, "labels.json")
    assert {finding.kind for finding in hfvision.check("coco_detection", root, progress=False).findings} == {kind}


def test_the_count_covers_all_shards_and_splits(root):
    def repeat_all(document):
        document["annotations"] += [own | {"id": -own["id"]} for own in document["annotations"]]

    for seed, split in enumerate(("train", "val")):
        write_split(root / split, root / f"{split}.json", 10, seed)
        edit_json(root / f"{split}.json", repeat_all)
    assert_told(built("coco_detection", root, shard_size=5000, num_workers=2)[1], "40 such cases")


def test_cvats_brush_masks_can_be_read_as_single_objects(root):
    item, told = only_item("coco_detection", write_lone(root, [{"iscrowd": 1}]), ignore_iscrowd=True)
    assert item.target.iscrowd.tolist() == [0] and not told


def test_boxes_of_two_corners_show_in_their_areas(root):
    write_lone(root, [{"bbox": [10, 5, 30, 20], "area": 300}])
    assert_told(built("coco_detection", root)[1], "two corners")


def test_other_formats_get_the_same_remarks(tmp_path):
    yolo(tmp_path / "yolo", "1 0.25 0.5 0.25 0.5\n" * 2)
    assert_told(built("yolo", tmp_path / "yolo")[1], "object 2 repeats")
    save(tmp_path / "voc/a.xml", voc_xml(("car", (0.1, 0.2, 0.5, 0.6))))
    photo(tmp_path / "voc/a.png", 0)
    assert_told(built("voc_detection", tmp_path / "voc")[1], "a.xml", "divided")
    rows = foreign(objects=[{"bbox": [[1, 2, 3, 4]] * 2, "category": [0, 0]}] * 3)
    with telling() as told:
        list(hfvision.stream(rows, box_format="xywh", classes=["ant"]))
    assert_told(told, "row 0", "repeats")


def write_pairs(root, name, folder, stem):
    photo(root / folder / f"images/{stem}.png", ord(stem))
    if name == "yolo":
        save(root / "classes.txt", "ant")
        save(root / folder / f"labels/{stem}.txt", "0 0.5 0.5 0.2 0.4")
    elif name == "voc_detection":
        save(root / folder / f"annotations/{stem}.xml", voc_xml(("ant", (3, 2, 9, 6))))
    else:
        save(root / folder / f"masks/{stem}.png", encode(blocks([0, 1]), "PNG"))


PAIRED = ["yolo", "voc_detection", "segmentation_folder"]


@pytest.mark.parametrize("name", PAIRED)
@pytest.mark.parametrize("folders", [("learn", "exam"), ("day", "night")])
def test_folders_of_unknown_names_are_not_merged_in_silence(root, name, folders):
    for folder, stem in zip(folders, "ab", strict=True):
        write_pairs(root, name, folder, stem)
    streams, told = built(name, root)
    assert sizes(streams) == {"train": 2}
    assert_told(told, *folders, "all read as train")


@pytest.mark.parametrize("name", PAIRED)
@pytest.mark.parametrize("held", ["testset", "TestData", "test_set"])
def test_a_split_word_that_is_joined_to_another_counts(root, name, held):
    write_pairs(root, name, "trainset", "a")
    write_pairs(root, name, held, "b")
    streams, told = built(name, root)
    assert sizes(streams) == {"train": 1, "test": 1} and not told


def test_a_yaml_file_that_is_set_aside_is_told(root):
    write_pairs(root, "yolo", "all", "a")
    save(root / "data.yaml", "train: gone/first\nval: gone/second\nnames: [ant]")
    assert_told(built("yolo", root)[1], "data.yaml", "set aside", "validation")


def test_the_splits_of_a_yaml_file_count_even_without_names(root):
    write_pairs(root, "yolo", "day", "a")
    write_pairs(root, "yolo", "night", "b")
    save(root / "data.yaml", "train: day/images\nval: night/images")
    streams, told = built("yolo", root)
    assert sizes(streams) == {"train": 1, "validation": 1} and not told


def test_splits_below_the_classes_and_in_a_column_count(tmp_path):
    for seed, path in enumerate(["ant/train/a.png", "ant/val/b.png", "bee/train/c.png"]):
        photo(tmp_path / "folders" / path, seed)
    assert sizes(built("image_folder", tmp_path / "folders")[0]) == {"train": 2, "validation": 1}
    for seed, name in enumerate("abc"):
        photo(tmp_path / f"table/{name}.png", seed)
    save(tmp_path / "table/labels.csv", "file,label,subset\na.png,ant,train\nb.png,ant,test\nc.png,bee,train")
    assert sizes(built("image_folder", tmp_path / "table")[0]) == {"train": 2, "test": 1}


def test_unknown_splits_above_the_classes_are_told(root):
    for seed, path in enumerate(["learn/ant/a.png", "learn/bee/b.png", "exam/ant/c.png", "exam/bee/d.png"]):
        photo(root / path, seed)
    assert_told(built("image_folder", root)[1], "exam, learn", "read as classes")


def test_a_training_image_in_a_held_out_folder_is_told(root):
    photo(root / "train/a.png", 0)
    photo(root / "train/holdout/b.png", 1)
    images = [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "holdout/b.png"}]
    save(root / "train.json", json.dumps({"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]}))
    assert_told(built("coco_detection", root)[1], "b.png", "'holdout'")


def write_table(root, name, header, *rows):
    for row in rows:
        photo(root / row.partition(",")[0], ord(row[0]))
    save(root / name, "\n".join((header, *rows)))


def test_a_guessed_column_does_not_overrule_the_split_of_a_file(root):
    write_table(root, "train.csv", "file,label,is_valid", "a.png,ant,1", "b.png,bee,0")
    write_table(root, "test.csv", "file,label,is_valid", "c.png,ant,0", "d.png,bee,1")
    streams, told = built("image_folder", root)
    assert [item.key for item in streams["test"]] == ["c.png", "d.png"]
    assert_told(told, "'is_valid'")
    assert sizes(built("image_folder", root, ann_file="train.csv")[0]) == {"train": 1, "validation": 1}


@pytest.mark.parametrize("field", ["set,,test", "usage,Training,PublicTest", "part,train,dev", "is_test,0,1"])
def test_a_field_that_may_name_a_split_is_told(tmp_path, field):
    name, first, second = field.split(",")
    write_table(tmp_path / "table", "labels.csv", f"file,label,{name}", f"a.png,ant,{first}", f"b.png,bee,{second}")
    assert_told(built("image_folder", tmp_path / "table")[1], repr(name), "read as train")


def test_a_coco_image_that_names_another_split_is_told(root):
    assert_told(built("coco_detection", write_lone(root, image={"split": "test"}))[1], "'split'")


def test_a_folder_around_everything_is_no_split(root):
    assert not built("coco_detection", write_lone(root / "dev_kit").parent)[1]


def test_the_yaml_file_of_another_tool_is_passed_over(root):
    write_pairs(root, "yolo", "train", "a")
    write_pairs(root, "yolo", "val", "b")
    save(root / "params.yaml", "train: train/images")
    assert sizes(built("yolo", root)[0]) == {"train": 1, "validation": 1}
