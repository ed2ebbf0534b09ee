import hashlib
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import datasets
import pytest

import hfvision
from hfvision import DataError
from hfvision.storage.locks import hold_lock
from tests.support.builds import contents
from tests.support.coco import write_official
from tests.support.images import save
from tests.support.processes import run_python


def keys(folder):
    return [item.key for item in hfvision.stream(folder, "train")]


def test_the_manifest_describes_every_file_and_shards_keep_to_their_size(coco_dir, container, tmp_path):
    hfvision.build("coco_segmentation", coco_dir, tmp_path, container, shard_size="20kB")
    files = contents(tmp_path)
    manifest = json.loads(files.pop("hfvision.json"))
    shards = manifest["splits"]["train"]["shards"]
    assert (manifest["format_version"], manifest["format"], sum(s["rows"] for s in shards)) == (1, container, 23)
    assert [shard["path"] for shard in shards] == [f"train-{i:05d}.{container}" for i in range(len(shards))]
    assert all(10_000 < shard["bytes"] < 31_000 for shard in shards[:-1]) and len(shards) > 2
    for shard in shards + manifest["splits"]["validation"]["shards"]:
        for file in (shard, shard["index"]):
            data = files.pop(file["path"])
            assert (len(data), hashlib.sha256(data).hexdigest()) == (file["bytes"], file["sha256"])
    assert list(files) == ["README.md"]


def test_the_same_input_gives_the_same_bytes(coco_dir, container, tmp_path):
    build = partial(hfvision.build, "coco_segmentation", format=container, shard_size=9000)
    first = contents(build(coco_dir, tmp_path / "a", num_workers=1))
    assert first == contents(build(coco_dir, tmp_path / "b", num_workers=4))
    copy = shutil.copytree(coco_dir, tmp_path / "copy", copy_function=shutil.copyfile)
    differing = dict(contents(build(copy, tmp_path / "c")).items() - first.items())
    assert differing.keys() == {"hfvision.json"} and b"copy" not in differing["hfvision.json"]  # by the origin alone


def test_a_rebuild_removes_the_old_shards_and_nothing_else(coco_dir, tmp_path):
    hfvision.build("coco_detection", coco_dir, tmp_path / "a", "tar", shard_size=1)
    save(tmp_path / "a/notes.txt", "mine")
    rebuilt, fresh = (contents(hfvision.build("coco_detection", coco_dir, tmp_path / name)) for name in "ab")
    assert rebuilt == fresh | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["README.md", "train-00000.tar", "index/train-00000.idx"])
def test_other_peoples_files_are_not_overwritten(coco_dir, tmp_path, name):
    save(tmp_path / name, "mine")
    with pytest.raises(DataError, match=f"{name} is in the way"):
        hfvision.build("coco_detection", coco_dir, tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_failed_build_leaves_the_earlier_one_or_none(tmp_path):
    data = write_official(tmp_path / "data")
    before = contents(hfvision.build("coco_detection", data, tmp_path / "old"))
    save(data / "val2017/000503.jpg", "no image")
    for out in ("old", "new"):
        with pytest.raises(DataError, match=r"000503\.jpg"):
            hfvision.build("coco_detection", data, tmp_path / out, shard_size=1)
    assert {name: data for name, data in contents(tmp_path / "old").items() if name[0] != "."} == before
    assert [path.name for path in (tmp_path / "new").iterdir()] == [".hfvision-build"]
    with pytest.raises(DataError, match=r"000503\.jpg"):
        hfvision.build("coco_detection", data, tmp_path / "nothing_finished", splits="validation")
    assert not (tmp_path / "nothing_finished").exists()


@pytest.mark.slow
def test_a_build_killed_at_any_step_leaves_one_whole_build(tmp_path):
    """Kills before each fsync and rename in turn, until a build gets through."""
    code = """
        import itertools, os, shutil, signal, hfvision

        def build_and_die(out, at):
            calls = itertools.count()
            def dying(function):
                return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == at else function(*args)
            os.fsync, os.replace = dying(os.fsync), dying(os.replace)
            hfvision.build("coco_detection", "new", out, overwrite=True, num_workers=1, progress=False)
            os._exit(0)

        for at in range(100):
            shutil.copytree("old_shards", f"rebuilt{at}")
            for out in (f"rebuilt{at}", f"first{at}"):
                status = os.waitpid(os.fork() or build_and_die(out, at), 0)[1]
            if not status:
                break
            print(status)
    """
    old = hfvision.build("coco_detection", write_official(tmp_path / "old", train=3), tmp_path / "old_shards")
    new = hfvision.build("coco_detection", write_official(tmp_path / "new", train=5, seed=4), tmp_path / "new_shards")
    kills = run_python(tmp_path, code).stdout.split()
    assert set(kills) == {str(int(signal.SIGKILL))}
    outcomes = []
    for at in range(len(kills)):
        rebuilt, first = tmp_path / f"rebuilt{at}", tmp_path / f"first{at}"
        outcomes.append(keys(rebuilt) == keys(new))
        assert not (first / "hfvision.json").exists()
        if not outcomes[-1]:
            assert contents(old).items() <= contents(rebuilt).items()
            with pytest.raises(DataError, match="no finished build"):
                hfvision.stream(first)
            with pytest.raises(FileNotFoundError):
                datasets.load_dataset(str(first))
        for folder in (rebuilt, first):
            assert contents(hfvision.build("coco_detection", tmp_path / "new", folder, overwrite=True)) == contents(new)
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}


def test_two_builds_do_not_share_a_folder(coco_dir, tmp_path):
    with hold_lock(tmp_path), pytest.raises(DataError, match="Another build"):
        hfvision.build("coco_detection", coco_dir, tmp_path)


def test_the_default_folder_and_the_progress_bar(coco_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert hfvision.build("hfvision/coco_detection", data_dir=coco_dir) == Path("shards/coco_detection")
    assert "29/29" in capsys.readouterr().err


@pytest.mark.parametrize(
    "argument",
    [
        {"format": "zip"},
        {"shard_size": 0},
        {"shard_size": "big"},
        {"num_workers": -1},
        {"executor": "dask"},
        {"storage_options": {"anon": True}},
    ],
)
def test_bad_arguments_are_named(coco_dir, tmp_path, argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        hfvision.build("coco_detection", coco_dir, tmp_path, **argument)


def test_missing_images_do_not_cost_the_shards_of_their_split(tmp_path):
    data = write_official(tmp_path / "data")
    out = hfvision.build("coco_detection", data, tmp_path / "out")
    shutil.rmtree(data / "val2017")
    with pytest.warns(hfvision.DataWarning), pytest.warns(hfvision.DataWarning, match="validation split .* stays"):
        hfvision.build("coco_detection", data, out)
    assert len(hfvision.stream(out, "validation")) == 3


def test_a_rebuild_keeps_what_the_user_added_to_the_card(coco_dir, tmp_path):
    card = hfvision.build("coco_detection", coco_dir, tmp_path) / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nPlease cite us.\n")
    text = (hfvision.build("coco_segmentation", coco_dir, tmp_path, overwrite=True) / "README.md").read_text()
    assert text.startswith("---\nlicense: mit\n")
    assert text.endswith("\nPlease cite us.\n")
    assert (text.count("# coco_segmentation"), text.count("coco_detection")) == (1, 0)
