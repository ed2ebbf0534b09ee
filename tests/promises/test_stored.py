"""Shards and loader states of a release open, whole, in every later one."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import hfvision
from hfvision.cli import app
from tests.promises import states, stored_2
from tests.promises.stored import FOLDER, batches, contents, loader
from tests.support.coco import edit_json

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
STATES = json.loads(states.FILE.read_text())


@pytest.mark.parametrize("name", ["arrow", "tar", "parquet", "tiled", "bags"])
def test_a_folder_of_format_1_opens_whole(name):
    assert contents(FOLDER / name) == EXPECTED["contents"][name]
    assert CliRunner().invoke(app, ["verify", str(FOLDER / name)]).exit_code == 0


@pytest.mark.parametrize("name", stored_2.NAMES)
def test_a_folder_of_format_2_opens_whole(name):
    expected = json.loads((stored_2.FOLDER / "expected.json").read_text())
    assert stored_2.contents(stored_2.FOLDER / name) == expected[name]
    assert CliRunner().invoke(app, ["verify", str(stored_2.FOLDER / name)]).exit_code == 0


@pytest.mark.parametrize("run", EXPECTED["runs"])
def test_a_state_of_order_1_goes_on_with_the_same_batches(run):
    resumed = loader(run)
    resumed.load_state_dict(EXPECTED["runs"][run]["state"])
    assert batches(resumed) == EXPECTED["runs"][run]["rest"] != []


@pytest.mark.parametrize("name", STATES)
def test_a_state_of_version_0_2_0_goes_on_with_the_same_samples_and_draws(name):
    resumed = states.loader(name)
    resumed.load_state_dict(STATES[name]["state"])
    assert states.rest(resumed) == STATES[name]["rest"]


def test_a_folder_of_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(FOLDER / "arrow", tmp_path / "newer")
    edit_json(folder / "hfvision.json", lambda manifest: manifest.update(format_version=99))
    with pytest.raises(hfvision.DataError, match=r"format version 99.*Upgrade hfvision"):
        hfvision.stream(folder)
