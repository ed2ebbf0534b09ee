"""Runs scripts/environment.sh with stand-ins for Python and uv that only record how they are called."""

import shutil
import subprocess
from pathlib import Path

import pytest

STAND_IN = """#!/bin/sh
echo "${0##*/} $*" >> "$PROJECT/calls"
case "$*" in
    "venv "* | "-m venv "*)
        mkdir -p "$PROJECT/.venv/bin"; cp "$0" "$PROJECT/.venv/bin/python"; cp "$0" "$PROJECT/.venv/bin/pip" ;;
    *"pip install"*) echo progress; exit "${STATUS:-0}" ;;
esac
"""


@pytest.fixture
def project(tmp_path):
    for folder in ("bin", "scripts"):
        (tmp_path / folder).mkdir()
    shutil.copy(Path(__file__).parents[2] / "scripts/environment.sh", tmp_path / "scripts")
    (tmp_path / "scripts/start").write_text('set -eu\n. "$PROJECT/scripts/environment.sh"\nuse_environment\n')
    (tmp_path / "pyproject.toml").write_text("")
    for name in ("cmp", "cp", "dirname", "mkdir"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    for name in ("python3", "uv"):
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path


def start(project, **variables):
    """The script's result, and the commands with which it installed."""
    (project / "calls").write_text("")
    variables |= {"PATH": str(project / "bin"), "PROJECT": str(project)}
    result = subprocess.run(["/bin/sh", project / "scripts/start"], env=variables, capture_output=True, text=True)
    return result, [call for call in (project / "calls").read_text().splitlines() if "pip install" in call]


@pytest.mark.parametrize(
    ("has_uv", "choice", "command"),
    [(True, "", "uv pip"), (False, "", "python -m pip"), (True, "pip", "python -m pip")],
)
def test_it_installs_once_and_shows_progress(project, has_uv, choice, command):
    if not has_uv:
        (project / "bin/uv").unlink()
    result, (install,) = start(project, HFVISION_INSTALLER=choice)
    assert result.returncode == 0 and install.startswith(command)
    assert not result.stdout and "progress" in result.stderr and "UV_TORCH_BACKEND=cpu" in result.stderr
    assert start(project)[1] == []


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_failed_install_stops_and_is_tried_again(project, installer):
    assert start(project, STATUS="1", HFVISION_INSTALLER=installer)[0].returncode != 0
    assert len(start(project)[1]) == 1


def test_an_unknown_installer_is_refused(project):
    result, installs = start(project, HFVISION_INSTALLER="conda")
    assert result.returncode != 0 and "must be uv or pip" in result.stderr and not installs
