"""Folders that are nearly a usual layout: each is read rightly, or is refused for its true cause."""

import json

import numpy as np
import PIL.Image
import pytest

import hfvision
from hfvision import DataError
from tests.support import formats
from tests.support.images import HEIGHT, WIDTH, blocks, encode, noise, photo, save
from tests.support.told import assert_told, built, sizes

BOXES = [[4, 6, 20, 18], [1, 2, 9, 5]]


def photos(root, *paths):
    for seed, path in enumerate(paths or ("images/a.jpg", "images/b.jpg")):
        photo(root / path, seed)


def png(path, pixels):
    save(path, encode(pixels, "PNG"))


def names(root, name="auto", **options):
    """The names of each image's classes, by split. There must be no warning."""
    streams, told = built(name, root, **options)
    assert told == []
    return {split: [stream.info(n)["classes"] for n in range(len(stream))] for split, stream in streams.items()}


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "metadata.jsonl",
            jsonl({"file_name": "a.jpg", "text": ["an owl", "a bird"]}, {"file_name": "b.jpg", "text": "hens"}),
        ),
        ("metadata.csv", "file_name,caption\na.jpg,an owl\nb.jpg,hens\na.jpg,a bird"),
    ],
)
def test_captions_are_no_classes(root, name, text):
    photos(root, "a.jpg", "b.jpg")
    save(root / name, text)
    assert [item.target for item in built("auto", root)[0]["train"]] == [["an owl", "a bird"], ["hens"]]


@pytest.mark.parametrize(
    ("column", "cell", "looks"),
    [
        ("EncodedPixels", "10 5 34 5", "boxes or masks"),
        ("label", "0 4 6 20 18", "boxes or masks"),
        ("shapes", '"[[4, 6], [9, 7]]"', "boxes or masks"),
        ("remark", "an owl that sits in a tree", "no class"),
        ("weight", "0.75", "no class"),
        ("partner", "b.jpg", "no class"),
    ],
)
def test_a_column_of_something_else_is_no_class(root, column, cell, looks):
    photos(root)
    save(root / "train.csv", f"image,{column}\na.jpg,{cell}\nb.jpg,owl")
    with pytest.raises(DataError, match=rf"train\.csv, line 2 .* looks like {looks}.*label_column="):
        built("auto", root)


def test_a_column_that_never_repeats_is_a_class_only_on_request(root):
    photos(root, *(f"images/{n}.jpg" for n in range(50)))
    save(root / "train.csv", "image,serial\n" + "\n".join(f"{n}.jpg,s{n}" for n in range(50)))
    with pytest.raises(DataError, match="looks like no class"):
        built("auto", root)
    assert names(root, label_column="serial")["train"][7] == ["s7"]


@pytest.mark.parametrize("table", ["splits.csv", "metadata.csv"])
@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("split", ("train", "test")),
        ("is_test", (0, 1)),
        ("set", ("train", "test")),
        ("split,note", ("train,x", "test,y")),
    ],
)
def test_a_table_of_splits_splits_the_folders_of_classes(root, table, column, cells):
    photos(root, "hen/a.jpg", "hen/b.jpg", "owl/c.jpg")
    save(root / table, f"file_name,{column}\nhen/a.jpg,{cells[0]}\nhen/b.jpg,{cells[1]}\nowl/c.jpg,{cells[0]}")
    assert names(root) == {"train": [["hen"], ["owl"]], "test": [["hen"]]}


def test_a_table_of_splits_alone_or_beside_one_of_labels(root):
    photos(root)
    save(root / "splits.csv", "filename,subset\na.jpg,val\nb.jpg,train")
    assert names(root) == {"train": [[]], "validation": [[]]}
    save(root / "kinds.csv", "filename,kind\na.jpg,owl\nb.jpg,hen")
    assert names(root) == {"train": [["hen"]], "validation": [["owl"]]}


def test_tables_that_list_the_images_of_splits(root):
    photos(root)
    for stem, split in (("a", "val"), ("b", "train")):
        png(root / f"masks/{stem}.png", blocks([0, 1, 2]))
        save(root / f"{split}.csv", f"xrays,masks\nimages/{stem}.jpg,masks/{stem}.png")
    streams, told = built("auto", root)
    assert ({split: stream[0].key for split, stream in streams.items()}, told) == (
        {"train": "b.jpg", "validation": "a.jpg"},
        [],
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [("", "is empty"), ("image,label", "has no rows"), ("image,label\na.jpg,\nb.jpg,", "has nothing in")],
)
def test_a_table_without_labels_is_refused(root, text, problem):
    photos(root)
    save(root / "labels.csv", text)
    with pytest.raises(DataError, match=rf"labels\.csv {problem}"):
        built("auto", root)


@pytest.mark.parametrize("header", ["image,label", "image,class,xmin,ymin,xmax,ymax"])
def test_numbers_are_one_class_however_written_and_take_their_names_from_a_list(root, header):
    photos(root, "a.jpg", "b.jpg", "c.jpg")
    box = ",4,6,20,18" if "xmin" in header else ""
    save(root / "labels.csv", f"{header}\na.jpg,2.0{box}\nb.jpg,2{box}\nc.jpg,0E+00{box}")
    assert names(root) == {"train": [["2"], ["2"], ["0"]]}
    save(root / "classes.txt", "owl\nfox\nhen")
    assert names(root) == {"train": [["hen"], ["hen"], ["owl"]]}


def test_a_list_may_have_the_label_first(root):
    photos(root)
    save(root / "train.txt", "1 images/a.jpg\n0 images/b.jpg")
    assert names(root) == {"train": [["1"], ["0"]]}


def test_a_number_in_the_name_of_an_image_is_no_label(root):
    photos(root, "1 a.jpg", "0 b.jpg")
    save(root / "train.txt", "1 a.jpg\n0 b.jpg")
    assert names(root) == {"train": [[], []]}


def test_a_list_that_is_empty_or_has_boxes_is_told(root):
    photos(root)
    save(root / "train.txt", "")
    assert_told(built("auto", root)[1], "train.txt", "it is empty")
    save(root / "train.txt", "images/a.jpg 4,6,20,18,0")
    with pytest.raises(DataError, match="If they are boxes"):
        built("auto", root)


CORNERS = [
    dict(zip(("xmin", "ymin", "xmax", "ymax", "label"), (*box, name), strict=True))
    for box, name in zip(BOXES, ("owl", "hen"), strict=True)
]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "boxes.csv",
            f'fname,height,width,bbox,num_birds\na.jpg,24,40,"{CORNERS}",2\nb.jpg,24,40,[],0',
            ["owl", "hen"],
        ),
        ("train.csv", f'filename,annotations\na.jpg,"{CORNERS}"\nb.jpg,', ["owl", "hen"]),
        (
            "metadata.csv",
            f'file_name,objects\na.jpg,"{ {"bbox": BOXES, "labels": ["owl", "hen"]} }"\nb.jpg,{{}}',
            ["owl", "hen"],
        ),
        (
            "metadata.jsonl",
            jsonl(
                {"file_name": "a.jpg", "bboxes": BOXES, "labels": ["owl", "hen"]},
                {"file_name": "b.jpg", "bboxes": [], "labels": []},
            ),
            ["owl", "hen"],
        ),
        (
            "metadata.jsonl",
            jsonl({"file_name": "a.jpg", "objects": {"bbox": BOXES, "category": "owl"}}, {"file_name": "b.jpg"}),
            ["owl", "owl"],
        ),
    ],
)
def test_all_boxes_of_an_image_may_stand_in_one_cell(root, name, text, expected):
    photos(root, "a.jpg", "b.jpg")
    save(root / name, text)
    streams, told = built("auto", root, box_format="xyxy")
    assert ([item.target.boxes.tolist() for item in streams["train"]], told) == ([BOXES, []], [])
    assert streams["train"].info(0)["classes"] == expected


def test_boxes_and_labels_of_different_counts_are_refused(root):
    photos(root, "a.jpg")
    save(root / "metadata.jsonl", jsonl({"file_name": "a.jpg", "bboxes": BOXES, "labels": ["owl"]}))
    with pytest.raises(DataError, match=r"line 1: .* different lengths"):
        built("auto", root, box_format="xyxy")


def test_a_point_that_may_part_thousands_is_refused(root):
    photos(root, "a.jpg")
    save(root / "boxes.csv", "filename;class;xmin;ymin;xmax;ymax\na.jpg;owl;1.005;6;9.205;18")
    with pytest.raises(DataError, match=r"line 2: the point in '1\.005' may part thousands"):
        built("auto", root)
    save(root / "boxes.csv", "filename;class;xmin;ymin;xmax;ymax\na.jpg;owl;1.0050;6;9.205;18")
    np.testing.assert_allclose(built("auto", root)[0]["train"][0].target.boxes, [[1.005, 6, 9.205, 18]], rtol=1e-6)


@pytest.mark.parametrize(
    ("picture", "other", "looks"),
    [
        ("{}_source.jpg", "{}_mask.png", "looks like a mask"),
        ("{}_frame.jpg", "{}_mask.jpg", "looks like a mask"),
        ("left/l{}.jpg", "depth_0/d{}.png", "looks like a depth map"),
        ("room/{}.jpg", "room/{}.png", "masks or depth maps"),
    ],
)
def test_masks_and_depth_maps_of_many_values_are_no_photos(root, picture, other, looks):
    photos(root, *(pattern.format(number) for number in range(3) for pattern in (picture, other)))
    with pytest.raises(DataError, match=looks):
        built("auto", root)


def test_classes_that_are_called_mask_stay_classes(root):
    photos(root, "worn/1_with_mask.jpg", "bare/1_bare.jpg")
    assert names(root) == {"train": [["bare"], ["worn"]]}


@pytest.mark.parametrize(
    "patterns",
    [
        ("rgb/{}.jpg", "depth/{}.png", "normals/{}.jpg"),
        ("color/{}.png", "depth/{}.png", "depth_0/x{}.png"),
        ("{}_colors.png", "{}_depth.png"),
        ("s{}/rgb/0.jpg", "s{}/depth/0.png"),
    ],
)
def test_depth_maps_find_their_photos_among_other_pictures(root, patterns):
    picture, depth, *others = patterns
    photos(root / "train", *(pattern.format(number) for number in range(2) for pattern in (picture, *others)))
    maps = [blocks([300, 700 + number, 20], dtype=np.uint16) for number in range(2)]
    for number, values in enumerate(maps):
        png(root / "train" / depth.format(number), values)
    for item, values in zip(built("auto", root)[0]["train"], maps, strict=True):
        assert np.array_equal(hfvision.collate([item]).rasters["depth"].squeeze(), values)


def test_the_further_masks_of_an_image_are_joined(root):
    photos(root, "x (1).png", "x (2).png")
    for name, values in (("x (1)_mask", [0, 255, 0]), ("x (2)_mask", [255, 0, 0]), ("x (2)_mask_1", [0, 0, 255])):
        png(root / f"{name}.png", blocks(values))
    streams, told = built("auto", root)
    assert told == []
    assert np.array_equal([item.target.semantic for item in streams["train"]], [blocks([0, 1, 0]), blocks([1, 0, 1])])
    png(root / "x (2)_mask_1.png", blocks([0, 7, 255]))
    with pytest.raises(DataError, match=r"_mask_1\.png are masks of one image"):
        built("auto", root)


def test_a_threshold_on_a_palette_with_transparency(root):
    photos(root, "images/a.jpg")
    mask = PIL.Image.fromarray(blocks([0, 1, 0]))
    mask.putpalette([0, 0, 0, 255, 255, 255])
    mask.save(save(root / "masks/a.png", b""), transparency=bytes([10, 200]))
    assert np.array_equal(built("auto", root, threshold=128)[0]["train"][0].target.semantic, blocks([0, 1, 0]))


def test_a_band_for_each_class_is_no_colour(root):
    photos(root, "images/a.jpg")
    np.save(save(root / "masks/a.npy", b""), np.eye(3, dtype=np.uint8)[blocks([0, 2, 1])])
    with pytest.raises(DataError, match="a band of 0 and 1 for each class"):
        built("auto", root)


def write_supervisely(root, tags, label="owl"):
    box = {"classTitle": label, "geometryType": "rectangle", "points": {"exterior": [[4, 6], [19, 17]]}}
    for stem, given in zip("abc", tags, strict=True):
        photo(root / f"ds/img/{stem}.jpg", ord(stem))
        said = {"size": {"height": HEIGHT, "width": WIDTH}, "tags": given, "objects": [box]}
        save(root / f"ds/ann/{stem}.jpg.json", json.dumps(said))


@pytest.mark.parametrize(
    "tags", [(["train"], ["val"], []), ([], ["val"], []), ([{"name": "split", "value": "train"}], ["train", "val"], [])]
)
def test_tags_of_images_are_splits(root, tags):
    write_supervisely(root, tags)
    streams, told = built("auto", root)
    assert (sizes(streams), streams["validation"][0].key, told) == ({"train": 2, "validation": 1}, "b.jpg", [])


def test_an_empty_label_is_no_class(root):
    write_supervisely(root, [[]] * 3)
    path = root / "ds/ann/b.jpg.json"
    save(path, path.read_text().replace("owl", ""))
    with pytest.raises(DataError, match=r"b\.jpg\.json, object 1 has an empty label"):
        built("auto", root)


def write_via(root, answers, **project):
    photo(root / "a.jpg", len(root.name))
    shape = {"name": "rect", "x": 4, "y": 6, "width": 16, "height": 12}
    regions = [{"shape_attributes": shape | {"x": n}, "region_attributes": given} for n, given in enumerate(answers)]
    entries = {"a": {"filename": "a.jpg", "regions": regions}}
    save(root / "via.json", json.dumps({"_via_settings": {}, "_via_img_metadata": entries} | project))


@pytest.mark.parametrize("value", ["", "1"])
def test_via_attributes_may_be_named_for_their_class(root, value):
    write_via(root, [{"owl": value}, {"hen": value}])
    assert names(root) == {"train": [["owl", "hen"]]}


def test_via_numbered_options_have_titles(root):
    options = {"region": {"bird": {"type": "dropdown", "options": {"1": "hen", "2": "owl"}}}}
    write_via(root, [{"bird": "2"}, {"bird": "1"}], _via_attributes=options)
    assert names(root) == {"train": [["owl", "hen"]]}


def test_via_regions_without_a_class_have_only_the_one_that_is_given(root):
    write_via(root / "train", [{"class": "owl"}])
    write_via(root / "val", [{"class": ""}])
    with pytest.raises(DataError, match=r"train/via\.json have classes, but those of .*val/via\.json have none"):
        built("auto", root)
    write_via(root / "train", [{"class": "owl"}, {}])
    assert names(root, classes=["owl"]) == {"train": [["owl", "owl"]], "validation": [["owl"]]}
    assert names(root, label_field="")["train"] == [["object", "object"]]


def test_via_tables_have_undefined_for_no_answer(root):
    photos(root, "a.jpg")
    shape = '"{""name"":""rect"",""x"":4,""y"":6,""width"":16,""height"":12}"'
    answers = '"{""name"":""owl"",""type"":undefined}"'
    save(root / "via.csv", f"filename,Region Shape Attributes,Region Attributes\na.jpg,{shape},{answers}")
    assert names(root) == {"train": [["owl"]]}
    save(root / "via.csv", f"filename,region_attributes\na.jpg,{answers}")
    with pytest.raises(DataError, match="has no column region_shape_attributes"):
        built("auto", root)


@pytest.mark.parametrize("name", ["coco_detection", "via", "createml", "label_studio"])
def test_auto_names_an_annotation_file_in_utf_16(root, name):
    formats.WRITERS[name](root)
    for path in root.rglob("*.json"):
        path.write_bytes(path.read_text().encode("utf-16"))
    with pytest.raises(DataError, match=r"\.json is not valid JSON: it is in UTF-16") as caught:
        built("auto", root)
    assert "image_folder" not in str(caught.value)


def test_auto_reads_xml_in_utf_16(root):
    formats.WRITERS["cvat"](root)
    expected = names(root)
    for path in root.rglob("*.xml"):
        path.write_bytes(path.read_text().encode("utf-16"))
    assert names(root) == expected


@pytest.mark.parametrize("options", [{}, {"box_format": "xywh"}])
def test_an_empty_annotation_file_makes_no_unlabelled_dataset(root, options):
    photos(root)
    save(root / "annotations.json", "")
    with pytest.raises(DataError, match=r"annotations\.json is empty"):
        built("auto", root, **options)


def test_no_error_advises_a_format_that_would_drop_the_annotations(root):
    photos(root)
    save(root / "shapes.json", '{"a.jpg": {"polygon": [1, 2, 3, 4, 9, 2]}}')
    with pytest.raises(DataError, match="holds no table of boxes") as caught:
        built("box_csv", root)
    assert "image_folder" not in str(caught.value)


def test_coco_without_any_object_is_told(root):
    photos(root, "a.jpg")
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [],
        "categories": [{"id": 1, "name": "owl"}],
    }
    save(root / "train.json", json.dumps(document))
    assert_told(built("coco_detection", root)[1], "Nothing is labelled in", "train.json")


def test_sa1b_keeps_the_ids_of_its_images(root):
    formats.WRITERS["sa1b"](root)
    for path in root.rglob("*.json"):
        given = json.loads(path.read_text())
        save(path, json.dumps(given | {"image": given["image"] | {"image_id": 77}}))
    assert built("auto", root)[0]["train"][0].image_id == 77


def test_many_rows_of_parallelograms_are_turned_boxes(root):
    photos(root, "images/a.jpg")
    save(root / "classes.txt", "owl")
    corners = np.array([[10, 4], [18, 10], [15, 14], [7, 8]]) + noise(0, 20, 1, 2) / 50
    rows = [f"0 {' '.join(map(str, (quad / (WIDTH, HEIGHT)).ravel()))}" for quad in corners]
    save(root / "labels/a.txt", "\n".join(rows))
    stream = built("auto", root)[0]["train"]
    assert stream.metainfo.task == "rotated_detection"
    assert np.array_equal(
        stream[0].target.boxes, built("yolo", root, label_type="oriented")[0]["train"][0].target.boxes
    )
    save(root / "labels/a.txt", "\n".join([*rows, "0 0.1 0.1 0.5 0.2 0.6 0.9 0.2 0.4"]))
    with pytest.raises(DataError, match="oriented boxes or polygons"):
        built("auto", root)


@pytest.mark.parametrize("table", ["image,label\n{}.jpg,{}", "image,label,xmin,ymin,xmax,ymax\n{}.jpg,{},4,6,20,18"])
@pytest.mark.parametrize(
    ("listed", "labels", "expected"),
    [
        ("owl\nhen\nemu", [0, 2], ["owl", "emu"]),
        ("owl\nhen\nemu", [3, 1, 2], ["emu", "owl", "hen"]),
        ("1 owl\n2 hen\n3 emu", [2, 1], ["2 hen", "1 owl"]),
        ("owl\nhen\nemu", [2, 1], ["2", "1"]),
    ],
)
def test_numbers_take_names_only_where_their_start_shows(root, table, listed, labels, expected):
    header, row = table.split("\n")
    photos(root, *(f"images/{number}.jpg" for number in range(len(labels))))
    save(root / "labels.csv", "\n".join([header, *(row.format(*cells) for cells in enumerate(labels))]))
    save(root / "classes.txt", listed)
    assert names(root) == {"train": [[name] for name in expected]}


def test_a_table_of_only_test_images_leaves_the_rest_for_training(root):
    photos(root, "owl/a.jpg", "owl/b.jpg", "hen/c.jpg", "hen/d.jpg")
    save(root / "metadata.csv", "file_name,split\nowl/b.jpg,test")
    assert names(root) == {"train": [["hen"], ["hen"], ["owl"]], "test": [["owl"]]}


@pytest.mark.parametrize("name", ["No passing for vehicles over 3.5 tons", "0.5", "12 34 56 7", "{"])
def test_values_that_repeat_are_classes_however_they_look(root, name):
    photos(root, *(f"images/{number}.jpg" for number in range(4)))
    save(root / "train.csv", f"image,sign\n0.jpg,{name}\n1.jpg,stop\n2.jpg,stop\n3.jpg,{name}")
    assert names(root) == {"train": [[name], ["stop"], ["stop"], [name]]}


def test_short_texts_that_repeat_are_not_taken_for_captions(root):
    photos(root, *(f"images/{number}.jpg" for number in range(4)))
    save(root / "labels.csv", "image,text\n0.jpg,A\n1.jpg,B\n2.jpg,B\n3.jpg,A")
    with pytest.raises(DataError, match="label_column='text'"):
        built("auto", root)
    assert names(root, label_column="text") == {"train": [["A"], ["B"], ["B"], ["A"]]}


def test_a_score_of_words_may_be_the_class(root):
    photos(root)
    save(root / "boxes.csv", "image,score,xmin,ymin,xmax,ymax\na.jpg,mild,4,6,20,18\nb.jpg,severe,1,2,9,5")
    with pytest.raises(DataError, match="'label': 'score'"):
        built("auto", root)


@pytest.mark.parametrize(("points", "shape"), [(".3 .3 1 .6 .3 2 .5 .7 0", "3, 3"), (".3 .3 .7 .3 .5 .7", "3, 2")])
def test_yolo_poses_without_their_shape_are_no_polygons(root, points, shape):
    photos(root, "images/a.jpg")
    save(root / "labels/a.txt", f"0 .5 .5 .8 .7 {points}")
    save(root / "classes.txt", "owl")
    with pytest.raises(DataError, match=rf"kpt_shape: \[{shape}\]"):
        built("auto", root)


def test_a_transparent_border_is_no_foreground(root):
    photos(root, "images/a.jpg")
    mask = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    mask[..., 3] = 255
    mask[:3] = 255, 255, 255, 0
    mask[8:12, 5:19] = 255
    png(root / "masks/a.png", mask)
    (item,) = built("auto", root, threshold=128)[0]["train"]
    assert np.array_equal(item.target.semantic, mask.min(axis=2) == 255)


def test_a_mask_that_is_painted_over_its_photo_is_not_sent_to_a_palette(root, monkeypatch):
    monkeypatch.setattr("hfvision.formats.common.masks._MOST_COLORS", 50)
    photos(root, "images/a.jpg")
    png(root / "masks/a.png", np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8))
    with pytest.raises(DataError, match="colours, so it is a photo"):
        built("auto", root)


def test_a_stray_folder_of_photos_hides_no_images(root):
    photos(root, "frames/1.jpg", "frames/2.jpg", "photos/setup.jpg")
    for number in (1, 2):
        png(root / f"masks/{number}.png", blocks([0, number], (HEIGHT, WIDTH)))
    streams, told = built("auto", root)
    assert [item.target.semantic.max() for item in streams["train"]] == [1, 2]
    assert_told(told, "setup.jpg")


def test_faces_with_and_without_a_mask_are_classes(root):
    photos(root, "mask/0.jpg", "mask/1.jpg", "no_mask/0.jpg", "no_mask/1.jpg")
    assert names(root) == {"train": [["mask"], ["mask"], ["no_mask"], ["no_mask"]]}


def test_prose_that_has_the_name_of_an_image_is_no_annotation(root):
    photos(root, "owl/image.jpg", "hen/other.jpg")
    save(root / "about.txt", "Each image shows one bird.")
    streams, told = built("auto", root)
    assert streams["train"].metainfo.classes == ("hen", "owl")
    assert_told(told, "about.txt")


def test_one_list_of_masks_serves_two_held_out_splits(root):
    photos(root, "images/a.jpg", "images/b.jpg", "images/c.jpg")
    for name in "abc":
        png(root / f"masks/{name}.png", blocks([0, 1], (HEIGHT, WIDTH)))
    save(root / "first.txt", "a\nb")
    save(root / "rest.txt", "c")
    lists = {"train": "first.txt", "validation": "rest.txt", "test": "rest.txt"}
    assert sizes(built("segmentation_folder", root, ann_file=lists)[0]) == {"train": 2, "validation": 1, "test": 1}


@pytest.mark.parametrize(
    "text",
    ["id,label\n0,owl\n12,hen", "image,xmin,ymin,xmax,ymax,label\n0,4,6,20,18,owl\n12,1,2,9,5,hen"],
    ids=["labels", "boxes"],
)
def test_ids_whose_zeros_a_spreadsheet_has_dropped_name_their_images(root, text):
    photos(root, "scans/000.jpg", "scans/012.jpg")
    save(root / "labels.csv", text)
    stream = built("auto", root)[0]["train"]
    assert {item.key: stream.info(n)["classes"] for n, item in enumerate(stream)} == {
        "000.jpg": ["owl"],
        "012.jpg": ["hen"],
    }
    photos(root, "scans/0012.jpg")
    with pytest.raises(DataError, match="'12' could be"):
        built("auto", root)


def test_five_columns_of_flags_are_no_box_with_its_class(root):
    photos(root)
    save(root / "labels.csv", "image,door,hood,roof,boot,lamp\na.jpg,0,1,0,1,0\nb.jpg,1,0,0,0,0")
    with pytest.raises(DataError, match="label_column, or list there the columns"):
        built("auto", root)
    flags = ["door", "hood", "roof", "boot", "lamp"]
    assert names(root, label_column=flags) == {"train": [["boot", "hood"], ["door"]]}


def test_pictures_to_try_a_model_on_leave_the_annotated_ones_as_train(root):
    photos(root, "images/a.jpg", "images/b.jpg", "images/test/c.jpg")
    for name in "ab":
        save(root / f"images/{name}.xml", formats.voc_xml(("owl", BOXES[0])))
    streams, told = built("auto", root)
    assert sizes(streams) == {"train": 2}
    assert_told(told, "c.jpg")


def test_a_first_annotation_without_its_caption_is_named(root):
    photos(root)
    images = [{"id": number, "file_name": f"{name}.jpg"} for number, name in enumerate("ab")]
    annotations = [{"id": 7, "image_id": 0, "caption": None}, {"id": 8, "image_id": 1, "caption": "An owl."}]
    save(root / "captions_train.json", json.dumps({"images": images, "annotations": annotations}))
    with pytest.raises(DataError, match=r"annotations\[0\] \(id 7\) has no caption"):
        built("auto", root)


def test_tables_that_split_most_of_the_annotated_images_are_not_passed_over(root):
    photos(root, "images/a.jpg", "images/b.jpg", "images/c.jpg")
    for name in "abc":
        save(root / f"images/{name}.xml", formats.voc_xml(("owl", BOXES[0])))
    for split, name in (("train", "a"), ("test", "b")):
        save(root / f"{split}_labels.csv", f"filename,class,xmin,ymin,xmax,ymax\n{name}.jpg,owl,4,6,20,18")
    with pytest.raises(DataError, match="box_csv and voc_detection"):
        built("auto", root)
