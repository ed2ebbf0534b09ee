"""A manifest that was changed is found out."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import hfvision
from hfvision import DataError
from hfvision.cli import app
from tests.promises.stored import FOLDER
from tests.support.coco import edit_json
from tests.support.server import serve


def first_split(manifest):
    return next(iter(manifest["splits"].values()))


def fewer_rows(manifest):
    first_split(manifest)["shards"][0]["rows"] -= 1


def moved_rows(manifest):
    first, second = first_split(manifest)["shards"][:2]
    first["rows"], second["rows"] = first["rows"] - 1, second["rows"] + 1


def other_class(manifest):
    manifest["metainfo"]["classes"][0] = "ghost"


def lost_shard(manifest):
    first_split(manifest)["shards"].pop()


@pytest.mark.parametrize("change", [fewer_rows, moved_rows, other_class, lost_shard])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_changed_manifest_is_refused_by_streams_and_by_verify(shard_dir, tmp_path, change, is_released):
    folder = shutil.copytree(FOLDER.with_name("order_1") / "objects" if is_released else shard_dir, tmp_path / "copy")
    edit_json(folder / "hfvision.json", change)
    with pytest.raises(DataError, match=r"hfvision\.json"):
        list(hfvision.stream(folder, "train"))
    result = CliRunner().invoke(app, ["verify", str(folder)])
    assert result.exit_code == 1 and "hfvision.json" in result.output


def test_a_released_folder_without_its_card_is_checked_against_its_indexes(tmp_path):
    folder = shutil.copytree(FOLDER.with_name("order_1") / "objects", tmp_path / "copy")
    (folder / "README.md").unlink()
    assert list(hfvision.stream(folder))
    edit_json(folder / "hfvision.json", fewer_rows)
    with pytest.raises(DataError, match="manifest has been changed"):
        list(hfvision.stream(folder))


def test_another_layout_of_the_text_is_no_change(shard_dir, tmp_path):
    path = shutil.copytree(shard_dir, tmp_path / "copy") / "hfvision.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=7, sort_keys=True), newline="\r\n")
    assert len(hfvision.stream(path.parent, "train")) == 23


def test_a_manifest_that_was_damaged_on_its_way_is_fetched_again(shard_dir, tmp_path):
    path = shutil.copytree(shard_dir, tmp_path / "copy") / "hfvision.json"
    sound = path.read_bytes()
    answers = [sound, sound.replace(b"person", b"persom")]

    def before_answering(asked):
        if asked.endswith("hfvision.json") and answers:
            path.write_bytes(answers.pop())

    with serve(path.parent) as server:
        server.fault = before_answering
        assert "person" in hfvision.stream(server.url, "train", cache_dir=tmp_path / "cache").metainfo.classes
    assert not answers
