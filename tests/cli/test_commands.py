import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import hfvision
from hfvision.cli import app


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_the_installed_command_builds(coco_dir, tmp_path):
    command = [Path(sys.executable).with_name("hfvision"), "build", "coco_detection", "--data-dir", coco_dir]
    result = subprocess.run([*command, "--out", tmp_path, "--format", "tar"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "train: 23 rows in 1 shard(s)" in result.stdout
    assert (tmp_path / "validation-00000.tar").exists()


def test_a_datasets_options_are_flags(coco_dir, tmp_path):
    options = ["--ann-file", "test=annotations/instances_val2017.json", "--image-dir=val2017"]
    assert run("build", "coco_detection", "--data-dir", coco_dir, "--out", tmp_path, *options).exit_code == 0
    assert len(hfvision.stream(tmp_path, "test")) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cocoa"], "no dataset named 'cocoa'"),
        (["coco_detection", "--data-dir", "absent"], "absent does not exist"),
        (["coco_detection", "--annfile", "x"], "no option 'annfile'"),
        (["coco_detection", "--name", "x"], "no option 'name'"),
        (["coco_detection", "--ann-file"], "lacks its value"),
        (["coco_detection", "stray"], "Unexpected argument 'stray'"),
        (["coco_detection", "--shard-size", "-1"], "shard_size"),
    ],
)
def test_a_mistake_is_one_line_without_a_traceback(words, message):
    result = run("build", *words)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
