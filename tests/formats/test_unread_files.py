"""Every file is read, is known clutter, or is named to the user."""

import json
import tarfile

import pytest

from hfvision import DataError
from tests.support import formats
from tests.support.images import blocks, encode, photo, save
from tests.support.told import assert_told, built, sizes

WITH_OBJECTS = [
    "coco_detection",
    "labelme",
    "cvat",
    "label_studio",
    "box_csv",
    "via",
    "createml",
    "supervisely",
    "kitti",
]


def write_with_a_further_image(name, root):
    formats.WRITERS[name](root)
    first = min(
        path for path in root.rglob("*0.*g") if path.suffix in (".jpg", ".png") and "val" not in str(path.parent.name)
    )
    photo(first.with_name("further.jpg"), 9)


@pytest.mark.parametrize("name", WITH_OBJECTS)
def test_an_image_that_no_annotation_lists_is_told_or_kept_as_a_background(root, name):
    write_with_a_further_image(name, root)
    streams, told = built(name, root)
    assert sizes(streams) == {"train": 1, "validation": 1}
    assert_told(told, "further.jpg", "keep_unannotated=True")
    streams, told = built(name, root, keep_unannotated=True)
    assert (sizes(streams), told) == ({"train": 2, "validation": 1}, [])
    assert streams["train"][1].key.endswith("further.jpg") and len(streams["train"][1].target) == 0


def test_a_kept_image_without_a_mask_is_all_background(root):
    photo(root / "images/a.jpg", 0), photo(root / "images/b.jpg", 1)
    save(root / "masks/a.png", encode(blocks([0, 2, 1]), "PNG"))
    first, second = built("auto", root, keep_unannotated=True)[0]["train"]
    assert first.target.semantic.max() == 2 and second.target.semantic.shape == second.size
    assert not second.target.semantic.any()


def test_an_image_whose_annotation_is_skipped_is_no_background(root):
    formats.labelme(root)
    photo(root / "train/b.jpg", 5), save(root / "train/b.json", '{"shapes": [')
    assert sizes(built("labelme", root, keep_unannotated=True, on_error="skip")[0])["train"] == 1


@pytest.mark.parametrize("name", ["coco_detection", "yolo", "voc_detection", "image_folder"])
def test_clutter_is_passed_over_and_any_other_file_is_named(root, name):
    options = formats.WRITERS[name](root).options
    top = root / "VOCdevkit" if name == "voc_detection" else root
    for clutter in ("README.txt", "LICENSE", "train.py", "runs/best.pt", "labels.cache"):
        save(top / clutter, "words")
    assert built(name, root, **options)[1] == []
    save(top / "film.avi", "frames")
    assert_told(built(name, root, **options)[1], "film.avi is left out")


def write_classes(root):
    for seed, path in enumerate(("ant/img1.jpg", "ant/img2.jpg", "bee/img3.jpg")):
        photo(root / path, seed)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gt/tracks.txt", "1,1,10,20,30,40,1,-1,-1,-1\n"),
        ("shapes.geojson2.json", '{"things": [{"coordinates": [1, 2]}]}'),
        ("ant/img1.json", '{"mood": "fine"}'),
        ("notes.xml", "<all><one src='img2.jpg' kind='x'/></all>"),
        ("boxes.npz", "PK"),
    ],
)
def test_auto_makes_no_classes_of_folders_beside_unknown_annotations(root, name, content):
    write_classes(root)
    save(root / name, content)
    with pytest.raises(DataError, match=rf"{name} looks like annotations.*name image_folder"):
        built("auto", root)
    streams, told = built("image_folder", root)
    assert streams["train"].metainfo.classes == ("ant", "bee")
    assert_told(told, name)


def test_auto_reads_class_folders_beside_a_note(root):
    write_classes(root)
    save(root / "story.txt", "We took these in May.")
    assert_told(built("auto", root)[1], "story.txt")


def test_auto_makes_no_class_of_masks_in_a_folder_of_any_name(root):
    for number in range(3):
        photo(root / f"before/{number}.png", number)
        save(root / f"drawn/{number}.png", encode(blocks([0, 1, number]), "PNG"))
    with pytest.raises(DataError, match=r"drawn/0.png looks like a mask.*ann_dir"):
        built("auto", root)


def test_classes_that_are_named_after_face_masks_stay_classes(root):
    photo(root / "with_mask/a.jpg", 0), photo(root / "without_mask/b.jpg", 1), photo(root / "other/c.jpg", 2)
    assert len(built("auto", root)[0]["train"].metainfo.classes) == 3


def test_a_compressed_webdataset_is_no_class_folder(root, tmp_path):
    photo(tmp_path / "loose/a.jpg", 0), save(tmp_path / "loose/a.cls", "1")
    root.mkdir()
    with tarfile.open(root / "part.tgz", "w:gz") as tar:
        for name in ("a.jpg", "a.cls"):
            tar.add(tmp_path / "loose" / name, name)
    with pytest.raises(DataError, match="WebDataset"):
        built("auto", root)


def test_auto_reads_one_of_two_forms_of_the_same_boxes_and_none_of_different_ones(root, tmp_path):
    formats.createml(root), formats.box_csv(root)
    streams, told = built("auto", root)
    assert streams["train"][0].target.boxes.tolist() == [[2, 1, 9, 6], [11, 3, 18, 10]]
    assert_told(told, "2 such cases")
    save(root / "train/_annotations.json", json.dumps([{"image": "a0.jpg", "annotations": []}]))
    (root / "val/_annotations.csv").write_text(
        (root / "val/_annotations.csv").read_text().replace("2,1,9,6", "2,1,19,9")
    )
    with pytest.raises(DataError, match="several formats"):
        built("auto", root)


def test_the_log_of_a_training_run_is_no_table_of_boxes(root):
    options = formats.WRITERS["yolo"](root).options
    save(root / "runs/results.csv", "epoch,a,b,c,d,e,f\n1,0.1234,0.5,0.25,0.75,0.125,0.002\n")
    assert_told(built("auto", root, **options)[1], "results.csv is left out")
