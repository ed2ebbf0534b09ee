"""Annotations and splits that are plainly not what was meant are told on every route, once, with a count."""

import json

import pytest

import hfvision
from tests.support.coco import edit_json, load, write_lone, write_split
from tests.support.formats import labelme_json, voc_xml, yolo
from tests.support.hosts import foreign
from tests.support.images import blocks, encode, photo, save
from tests.support.told import assert_told, built, only_item, sizes, telling

FLAWS = {
    "repeated_object": ([{"id": 1}, {"id": 2}, {"id": 3}], "2 such cases"),
    "box_outside": ([{"bbox": [120, 5, 9, 9]}, {"id": 2, "bbox": [130, 5, 9, 9]}], "2 such cases"),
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


@pytest.mark.parametrize(
    ("kind", "box", "words"),
    [
        ("wrong_scale", [0.1, 0.2, 0.3, 0.4], "divided by the image's size"),
        ("box_inverted", [20, 5, -9, 9], "inverted"),
    ],
)
def test_a_box_that_would_lose_its_object_is_refused(root, kind, box, words):
    write_lone(root, [{"bbox": box}])
    with pytest.raises(hfvision.DataError, match=rf"labels\.json.*{words}"):
        built("coco_detection", root)
    with pytest.raises(hfvision.DataError, match=words):
        list(load(root, streaming=True)["train"])
    assert [finding.kind for finding in hfvision.check("coco_detection", root, progress=False).errors] == [kind]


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
    write_lone(root, [{"bbox": [10, 5, 30, 20], "area": 300}, {"id": 2, "bbox": [3, 2, 9, 7], "area": 30}])
    item, told = only_item("coco_detection", root)
    assert item.target.boxes.tolist() == [[10, 5, 30, 20], [3, 2, 9, 7]]
    assert_told(told, "two corners")


def test_a_region_to_ignore_is_a_crowd_in_every_format(tmp_path):
    write_lone(tmp_path / "coco_detection", [{"ignore": 0}, {"id": 2, "bbox": [1, 2, 3, 4], "ignore": 1}])
    objects = ("ant", (3, 2, 9, 6), "<ignore>0</ignore>"), ("ant", (5, 2, 9, 8), "<ignore>1</ignore>")
    save(tmp_path / "voc_detection/a.xml", voc_xml(*objects))
    shapes = [("ant", "rectangle", [[2, 1], [9 + flag, 6]], {"flags": {"iscrowd": flag}}) for flag in (False, True)]
    save(tmp_path / "labelme/a.json", labelme_json(*shapes))
    rows = "file,class,xmin,ymin,xmax,ymax,ignore\na.png,ant,2,1,9,6,false\na.png,ant,3,1,9,6,true"
    save(tmp_path / "box_csv/a.csv", rows)
    for name in ("voc_detection", "labelme", "box_csv"):
        photo(tmp_path / name / "a.png", 0)
    for name in ("coco_detection", "voc_detection", "labelme", "box_csv"):
        assert only_item(name, tmp_path / name)[0].target.iscrowd.tolist() == [0, 1], name


def test_a_yolo_box_among_polygons_is_its_own_mask(root):
    yolo(root, "1 0.25 0.5 0.25 0.5\n0 0.6 0.1 0.9 0.1 0.9 0.8")
    mask = built("yolo", root)[0]["train"][0].target.masks[0]
    assert mask[6:18, 5:15].all() and mask.sum() == 120


def test_other_formats_get_the_same_remarks(tmp_path):
    yolo(tmp_path / "yolo", "1 0.25 0.5 0.25 0.5\n" * 2)
    assert_told(built("yolo", tmp_path / "yolo")[1], "object 2 repeats")
    save(tmp_path / "voc/a.xml", voc_xml(("car", (0.1, 0.2, 0.5, 0.6))))
    photo(tmp_path / "voc/a.png", 0)
    with pytest.raises(hfvision.DataError, match=r"a\.xml.*divided"):
        built("voc_detection", tmp_path / "voc")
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


def keys(streams):
    return {split: [item.key for item in stream] for split, stream in streams.items()}


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        ("[day, night]", "night", {"train": ["a.png"], "validation": ["b.png"]}),
        ("day", "[day, night]", {"train": ["a.png"], "validation": ["b.png"]}),
        ("[day, night]", "[day, night]", {"train": ["a.png", "b.png"]}),
    ],
)
def test_no_image_is_both_trained_on_and_held_out(root, train, val, expected):
    write_pairs(root, "yolo", "day", "a")
    write_pairs(root, "yolo", "night", "b")
    save(root / "data.yaml", f"train: {train}\nval: {val}")
    streams, told = built("yolo", root)
    assert keys(streams) == expected
    assert_told(told, "listed for training and for validation")


@pytest.mark.parametrize("name", PAIRED)
def test_a_folder_that_sounds_held_out_is_not_trained_on(root, name):
    write_pairs(root, name, "learn", "a")
    write_pairs(root, name, "dev", "b")
    with pytest.raises(hfvision.DataError, match=r"dev, learn.*would all be trained on"):
        built(name, root)


def test_a_voc_list_that_sounds_held_out_is_not_trained_on(root):
    for stem in "ab":
        write_pairs(root, "voc_detection", "all", stem)
    save(root / "all/ImageSets/Main/eval.txt", "b")
    with pytest.raises(hfvision.DataError, match=r"eval\.txt are not read as splits"):
        built("voc_detection", root)


def test_a_yolo_split_without_any_label_file_is_refused(root):
    write_pairs(root, "yolo", "train", "a")
    photo(root / "val/images/b.png", 1), photo(root / "val/images/c.png", 2)
    with pytest.raises(hfvision.DataError, match="2 of the 2 images of validation have no label file"):
        built("yolo", root)


def test_a_field_of_coco_images_gives_the_splits(root):
    images = [{"id": n, "file_name": f"{n}.png", "part": part} for n, part in enumerate(("train", "val", "train"))]
    for number in range(3):
        photo(root / f"{number}.png", number)
    objects = [{"image_id": 1, "category_id": 1, "bbox": [2, 1, 7, 5]}]
    save(
        root / "a.json", json.dumps({"images": images, "annotations": objects, "categories": [{"id": 1, "name": "x"}]})
    )
    streams, told = built("coco_detection", root)
    assert keys(streams) == {"train": ["0.png", "2.png"], "validation": ["1.png"]} and not told
    assert streams["validation"][0].target.boxes.tolist() == [[2, 1, 9, 6]]


def test_a_coco_split_without_categories_has_the_names_of_the_others(root):
    write_lone(root / "train", [{"category_id": 5}]), write_lone(root / "val", [{"category_id": 5}])
    categories = [{"id": 2, "name": "hen"}, {"id": 5, "name": "owl"}]
    edit_json(root / "train/labels.json", lambda document: document.update(categories=categories))
    edit_json(root / "val/labels.json", lambda document: document.pop("categories"))
    item = built("coco_detection", root)[0]["validation"][0]
    assert (item.metainfo.classes, item.target.labels.tolist()) == (("hen", "owl"), [1])


def test_tables_that_number_each_split_anew_agree_by_their_folders(root):
    for split, names in {"train": ("cat", "dog"), "val": ("dog",)}.items():
        for name in names:
            photo(root / split / name / "a.png", len(split + name))
        rows = (json.dumps({"file_name": f"{name}/a.png", "label": label}) for label, name in enumerate(names))
        save(root / split / "metadata.jsonl", "\n".join(rows))
    item = built("image_folder", root)[0]["validation"][0]
    assert (item.metainfo.classes, item.target) == (("cat", "dog"), 1)


def test_a_label_with_a_comma_needs_a_choice(root):
    photo(root / "a.png", 0), save(root / "train.txt", "a.png cat,dog")
    with pytest.raises(hfvision.DataError, match="one class or several"):
        built("image_folder", root)
    assert only_item("image_folder", root, label_separator=",")[0].metainfo.classes == ("cat", "dog")
    assert only_item("image_folder", root, label_separator="")[0].metainfo.classes == ("cat,dog",)


def test_a_yaml_file_whose_splits_are_not_found_is_refused(root):
    write_pairs(root, "yolo", "all", "a")
    save(root / "data.yaml", "train: gone/first\nval: gone/second\nnames: [ant]")
    with pytest.raises(hfvision.DataError, match=r"data\.yaml are set aside.*validation"):
        built("yolo", root)
    save(root / "data.yaml", "train: gone/first\nval: gone/first\nnames: [ant]")
    assert sizes(built("yolo", root)[0]) == {"train": 1}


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


def test_unknown_splits_above_the_classes_are_refused(root):
    for seed, path in enumerate(["learn/ant/a.png", "learn/bee/b.png", "exam/ant/c.png", "exam/bee/d.png"]):
        photo(root / path, seed)
    with pytest.raises(hfvision.DataError, match=r"exam, learn.*may be classes or splits"):
        built("image_folder", root)
    assert sizes(built("image_folder", root, classes=["exam", "learn"])[0]) == {"train": 4}


def test_a_training_image_in_a_held_out_folder_is_told(root):
    photo(root / "train/a.png", 0)
    photo(root / "train/holdout/b.png", 1)
    images = [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "holdout/b.png"}]
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [2, 1, 7, 5]}]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}
    save(root / "train.json", json.dumps(document))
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


@pytest.mark.parametrize("field", ["set,,test", "usage,Training,PublicTest", "part,train,dev", "is_holdout,0,1"])
def test_a_field_that_may_name_a_split_is_told(tmp_path, field):
    name, first, second = field.split(",")
    write_table(tmp_path / "table", "labels.csv", f"file,label,{name}", f"a.png,ant,{first}", f"b.png,bee,{second}")
    assert_told(built("image_folder", tmp_path / "table")[1], repr(name), "read as train")


@pytest.mark.parametrize("field", [{"split": "test"}, {"is_test": True}])
def test_a_coco_image_is_in_the_split_that_it_names(root, field):
    assert sizes(built("coco_detection", write_lone(root, image=field))[0]) == {"test": 1}


def test_a_folder_around_everything_is_no_split(root):
    assert not built("coco_detection", write_lone(root / "dev_kit").parent)[1]


def test_the_yaml_file_of_another_tool_is_passed_over(root):
    write_pairs(root, "yolo", "train", "a")
    write_pairs(root, "yolo", "val", "b")
    save(root / "params.yaml", "train: train/images")
    assert sizes(built("yolo", root)[0]) == {"train": 1, "validation": 1}
