"""Files as people and their tools write them give the clean file's result, or a message with the cause."""

import json
import os
import unicodedata
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import hfvision
from hfvision import DataError, DataWarning
from hfvision.cli import app
from tests.support import formats
from tests.support.images import HEIGHT, WIDTH, blocks, difference, encode, photo, save, texture

NAME = "Crème 猫"
APART = unicodedata.normalize("NFD", NAME)


def items(name, root, **options):
    return list(hfvision.stream(hfvision.build(name, root / "data", root / "out", progress=False, **options), "train"))


@pytest.mark.parametrize("written", [NAME, NAME.upper(), f"..\\images\\{NAME}", f"/home/me/images/{NAME}"])
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("flickr8k", {"a.token.txt": "{}.jpg#0\tA cat", "Flickr_8k.trainImages.txt": "{}.jpg"}),
        ("flickr30k", {"captions.txt": "Image;Caption\n{}.jpg;A cat"}),
        ("image_folder", {"labels.csv": ' File Name ; LABEL\r\n"{}.jpg";1.0'}),
        (
            "voc_detection",
            {"ImageSets/train.txt": "{}", f"Annotations/{NAME}.xml": formats.voc_xml(("a", (1, 1, 5, 5)))},
        ),
        ("yolo", {"train.txt": "{}.jpg", "classes.txt": "cat", f"labels/{NAME}.txt": "0 .5 .5 .2 .2"}),
    ],
)
def test_names_with_accents_apart_other_case_or_foreign_folders(tmp_path, name, files, written):
    pixels = photo(tmp_path / f"data/images/{APART}.jpg", 0)
    for path, text in files.items():
        save(tmp_path / "data" / path, text.format(written))
    (item,) = items(name, tmp_path)
    np.testing.assert_array_equal(item.image, pixels)


def test_a_yolo_folder_with_accents_apart(tmp_path):
    for seed, folder in enumerate((APART, "other")):
        photo(tmp_path / f"data/{folder}/images/{seed}.jpg", seed)
        save(tmp_path / f"data/{folder}/labels/{seed}.txt", "0 .5 .5 .2 .2")
    save(tmp_path / "data/data.yaml", f"train:\xa0{NAME}\\Images\nval: other/images\nnames:\n\xa0\xa00: cat")
    assert [item.key for item in items("yolo", tmp_path)] == ["0.jpg"]


@pytest.mark.parametrize("text", ["a.jpg,One, wet\nb.jpg,Two", "a.jpg| 0| One, wet\nb.jpg| 0| Two"])
def test_captions_without_a_header_and_images_in_two_folders(tmp_path, text):
    for path in ("a.jpg", "b.jpg", "again/a.jpg"):
        photo(tmp_path / "data" / path, 0)
    save(tmp_path / "data/captions.txt", text)
    assert [item.target for item in items("flickr30k", tmp_path)] == [["One, wet"], ["Two"]]
    save(tmp_path / "data/again/a.jpg", (tmp_path / "data/a.jpg").read_bytes()[::-1])
    assert "differ, but have one name" in str(hfvision.check("flickr30k", tmp_path / "data", progress=False))


@pytest.mark.parametrize("packed", [False, True])
def test_names_that_are_not_utf8_stay_apart(tmp_path, packed):
    image = encode(texture(4, 4), "PNG")
    if packed:
        with zipfile.ZipFile(path := save(tmp_path / "data/set.zip", b""), "w") as archive:
            for name in ("cat/ONE.png", "cat/TWO.png"):
                archive.writestr(name, image)
        save(path, path.read_bytes().replace(b"ONE", b"aa\xe8").replace(b"TWO", b"aa\xe9"))
    else:
        for name in (b"aa\xe8.png", b"aa\xe9.png"):
            save(tmp_path / "data/cat" / os.fsdecode(name), image)
    assert [item.key for item in items("image_folder", tmp_path)] == ["aa%E8.png", "aa%E9.png"]


def test_a_skipped_file_with_a_wild_name_is_listed_and_printed_plainly(tmp_path):
    photo(tmp_path / "data/cat/a.png", 0)
    save(tmp_path / "data/cat" / os.fsdecode(b"\xe9\x1b[2J\n.png"), "no image")
    for command in (["check"], ["build", "--out", str(tmp_path / "out")]):
        result = CliRunner().invoke(app, [*command, "image_folder", "--data-dir", str(tmp_path / "data")], color=True)
        assert result.exit_code == 1 and r"\x1b[2J\n.png" in result.output
    with pytest.warns(DataWarning):
        items("image_folder", tmp_path, on_error="skip")
    assert json.loads((tmp_path / "out/hfvision.json").read_text())["skipped"][0]["file"] == "cat/%E9\x1b[2J\n.png"


@pytest.mark.parametrize(
    ("codec", "mode", "orientation"),
    [("JPEG", "CMYK", None), ("JPEG", "L", None), ("PNG", "RGBA", None), ("GIF", None, None), ("JPEG", None, 6)],
)
@pytest.mark.parametrize(
    ("name", "pattern"),
    [("voc_detection", "2012_000000.jpg"), ("yolo", "train/images/a*"), ("oxford_pet", "beagle_1.jpg")],
)
def test_any_kind_of_picture_is_upright_rgb(tmp_path, name, pattern, codec, mode, orientation):
    formats.WRITERS[name](tmp_path / "data")
    pixels = np.dstack([blocks([30, 220, 120])] * 3)
    stored = np.rot90(pixels) if orientation else pixels
    save(next((tmp_path / "data").rglob(pattern)), encode(stored, codec, mode, orientation, quality=95))
    image = items(name, tmp_path)[0].image
    assert image.shape == (HEIGHT, WIDTH, 3) and difference(image, pixels).mean() < 8


BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
VOC_XML = "VOCdevkit/VOC2012/Annotations/2012_000000.xml"


@pytest.mark.parametrize(
    ("name", "path", "text", "message"),
    [
        ("yolo", "data.yaml", "names:\n  0: a\n  1: b\n  1: c", "line 4 repeats the key '1'"),
        ("yolo", "data.yaml", "names: {0: a, 1: b, 1.0: c}", "without gaps"),
        ("yolo", "train/labels/b.txt", "0 .5 .5 .2 .2".encode("utf-16-le"), "not plain UTF-8"),
        ("dota", "classes.txt", "#1 ship\nship\nplane", "line 1: '#1 ship' may be a class or a comment"),
        ("dota", "val/labelTxt/P0001.txt", "1 1 5 1 5 5 1 5 7 ship 0", "line 1 must end in a class"),
        ("dota", "val/labelTxt/P0001.txt", "1 1 5 1 5 5 1 5 ship -1", "line 1 must end in a class"),
        ("dota", "val/labelTxt/P0001.txt", "1_0 1 5 1 5 5 1 5 ship 0", "'1_0' is not a number"),
        ("image_folder", "labels.csv", 'file,label\n2.png,"cat\n3.jpg,dog\n', "line 2: a quotation is never closed"),
        ("image_folder", "labels.csv", "file,label,Label\n2.png,cat,dog", "several columns named 'label'"),
        ("voc_detection", VOC_XML, "<annotation><objects><object/></objects></annotation>", "inside <objects>"),
        ("voc_detection", VOC_XML, formats.voc_xml(("a", (1, 1, 5, 5), BOX)), "object 1 has <bndbox/xmin> more"),
        ("coco_detection", "annotations/instances_val2017.json", '{"images": [NaN]}', "NaN or Infinity on line 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_is_named(tmp_path, name, path, text, message):
    formats.WRITERS[name](tmp_path / "data")
    save(tmp_path / "data" / path, text)
    with pytest.raises(DataError, match=message):
        items(name, tmp_path, **{"classes": path} if path == "classes.txt" else {})


@pytest.mark.parametrize(
    ("name", "path", "text", "kind"),
    [
        ("voc_detection", VOC_XML, formats.voc_xml(("person", (-9, 1, -3, 5))), "box_outside"),
        ("voc_detection", "VOCdevkit/VOC2012/ImageSets/Main/train.txt", "2012_000000\n" * 2, "repeated_id"),
        ("dota", "val/labelTxt/P0001.txt", "1 1 2 2 3 3 4 4 ship", "bad_polygon"),
        ("voc_detection", VOC_XML, formats.voc_xml(("person", (-2, 1, 50, 5))), "box_outside"),
        ("oxford_pet", "oxford-iiit-pet/annotations/xmls/beagle_1.xml", formats.voc_xml(size=(9, 9)), "size_mismatch"),
        ("dota", "more.zip", "no archive", "unreadable_dataset"),
        ("ade20k", "ADEChallengeData2016/annotations/training/ADE_train_00000001.png", "", "bad_mask"),
    ],
    ids=lambda value: value[:20],
)
def test_check_tells_the_kind_of_a_flaw_once(tmp_path, name, path, text, kind):
    formats.WRITERS[name](tmp_path)
    save(tmp_path / path, text)
    report = hfvision.check(name, tmp_path, progress=False)
    assert [finding.kind for finding in report.findings if finding.kind != "voc_structure"] == [kind]


def test_two_images_for_one_label_are_one_fault_and_neither_becomes_background(tmp_path):
    formats.yolo(tmp_path / "data")
    photo(tmp_path / "data/train/images/a_jpg.rf.1f.png", 5)
    report = hfvision.check("yolo", tmp_path / "data", progress=False)
    assert [error.kind for error in report.errors] == ["missing_image"] and report.images["train"] == 1
    with pytest.warns(DataWarning, match="not clear which"):
        assert [item.key for item in items("yolo", tmp_path, on_error="skip")] == ["b.jpg"]
