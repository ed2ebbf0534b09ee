import runpy
import signal
import sys
from functools import partial

import datasets
import pytest

import hfvision
from hfvision import DataError, utils
from hfvision.formats.common.file import File
from hfvision.formats.registry import CATALOG
from tests.support.builds import SCRIPTS, contents, watch_writes
from tests.support.coco import edit_json, write_official
from tests.support.images import photo, save
from tests.support.processes import run_python

build = partial(hfvision.build, shard_size=1, num_workers=1, progress=False)
TRAIN = [f"train-{number:05d}" for number in range(4)]
VALIDATION = [f"validation-{number:05d}" for number in range(3)]


@pytest.fixture
def data(tmp_path):
    return write_official(tmp_path / "data")


@pytest.fixture
def written(data, tmp_path, monkeypatch):
    """The shards that are written after a build into `out` has met Ctrl-C at its last."""
    names = watch_writes(monkeypatch, stop_at=VALIDATION[-1])
    with pytest.raises(KeyboardInterrupt):
        build("coco_detection", data, tmp_path / "out")
    names.clear()
    return names


def assert_resumes(data, written, expected, **arguments):
    resumed = build("coco_detection", data, data.parent / "out", **arguments)
    assert written == expected
    assert contents(resumed) == contents(build("coco_detection", data, data.parent / "unbroken", **arguments))


def test_a_killed_build_resumes_at_the_first_missing_shard(data, tmp_path, monkeypatch):
    code = """
        import os, signal, hfvision
        from hfvision.formats.common.file import File

        read = File.read
        File.read = lambda f, *most: os.kill(os.getpid(), signal.SIGKILL) if f.name == "000502.jpg" else read(f, *most)
        hfvision.build("coco_detection", "data", "out", "tar", shard_size=1, num_workers=1)
    """
    assert run_python(tmp_path, code, check=False).returncode == -signal.SIGKILL
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset(str(tmp_path / "out"))
    with pytest.raises(DataError, match="no finished build"):
        hfvision.stream(tmp_path / "out")
    assert_resumes(data, watch_writes(monkeypatch), VALIDATION[1:], format="tar")


def test_kept_shards_cost_no_reading_and_count_as_progress(data, written, tmp_path, monkeypatch, capsys):
    names, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, *most: names.append(file.name) or read(file, *most))
    build("coco_detection", data, tmp_path / "out", progress=True)
    assert [name for name in names if name.endswith(".jpg")] == ["000503.jpg"]
    assert "7/7" in capsys.readouterr().err


def test_mending_the_bad_file_keeps_the_shards_before_it(data, container, tmp_path, monkeypatch):
    good = (data / "val2017/000503.jpg").read_bytes()
    save(data / "val2017/000503.jpg", "no image")
    arguments = {"format": container, "image_codec": "tiled"}
    with pytest.raises(DataError, match=r"000503\.jpg"):
        build("coco_detection", data, tmp_path / "out", **arguments)
    save(data / "val2017/000503.jpg", good)
    assert_resumes(data, watch_writes(monkeypatch), VALIDATION[2:], **arguments)


def test_shards_whose_image_or_annotation_changed_are_written_again(data, written):
    image = bytearray((data / "train2017/000001.jpg").read_bytes())
    image[-10] ^= 1
    save(data / "train2017/000001.jpg", bytes(image))
    edit_json(
        data / "annotations/instances_train2017.json",
        lambda document: next(a for a in document["annotations"] if a["image_id"] == 3).update(bbox=[1, 1, 2, 2]),
    )
    assert_resumes(data, written, [TRAIN[0], TRAIN[2], VALIDATION[2]])


def test_a_renamed_class_keeps_nothing(data, written):
    for file in (data / "annotations").iterdir():
        edit_json(file, lambda document: document["categories"][0].update(name="renamed"))
    assert_resumes(data, written, TRAIN + VALIDATION)


@pytest.mark.parametrize("change", [{"format": "tar"}, {"image_codec": "tiled"}, {"exif_orientation": "ignore"}])
def test_other_settings_keep_nothing(data, written, change):
    assert_resumes(data, written, TRAIN + VALIDATION, **change)


def test_another_shard_size_keeps_no_shard_with_other_rows(data, written):
    assert_resumes(data, written, [TRAIN[0], VALIDATION[0]], shard_size="1MB")


def test_other_code_keeps_nothing(data, written, monkeypatch):
    monkeypatch.setattr(utils, "code_digest", lambda: "newer")
    assert_resumes(data, written, TRAIN + VALIDATION)


def test_damaged_work_is_done_again(data, written, tmp_path):
    work = tmp_path / "out/.hfvision-build"
    save(work / "train-00000.arrow", "cut")
    save(work / "train-00001.receipt", '{"sett')
    (work / "index/train-00003.idx").unlink()
    assert_resumes(data, written, [TRAIN[0], TRAIN[1], TRAIN[3], VALIDATION[2]])


def test_a_registered_function_may_read_what_no_fingerprint_sees(tmp_path, monkeypatch):
    for name in "abc":
        photo(tmp_path / f"data/{name}.png", 0)
    labels = tmp_path / "labels.txt"

    def samples(folder):
        return [{"image": f"{name}.png", "label": int(n)} for name, n in zip("abc", labels.read_text(), strict=True)]

    monkeypatch.setitem(CATALOG, "mine", None)
    hfvision.register("mine", samples, classes=["elk", "owl"], data_dir=tmp_path / "data")
    written = watch_writes(monkeypatch, stop_at=TRAIN[2])
    labels.write_text("000")
    with pytest.raises(KeyboardInterrupt):
        build("mine", out=tmp_path / "out")
    labels.write_text("010")
    assert [item.target for item in hfvision.stream(build("mine", out=tmp_path / "out"))] == [0, 1, 0]
    assert written == TRAIN[:2] + TRAIN[1:3]


def test_the_example_script(coco_dir, shard_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "coco_segmentation", str(coco_dir), str(tmp_path), "--shard-size=20kB"])
    runpy.run_path(SCRIPTS / "build_shards.py")
    assert contents(tmp_path) == contents(shard_dir)
