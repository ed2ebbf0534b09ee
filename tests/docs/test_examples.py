"""Runs the examples of the README, the manual and the docstrings."""

import inspect
import re
import shlex
import socket
import textwrap

import pytest
from typer.testing import CliRunner

from hfvision.cli import app
from tests.docs import given_items, given_loading, given_shards, given_start, given_transforms  # noqa: F401
from tests.docs.given import GIVEN, common_names
from tests.docs.pages import FENCE, PAGES, PUBLIC, docstring
from tests.support.coco import write_official
from tests.support.gpu import DEVICE
from tests.support.server import serve

# What the examples say, and what a small machine without a GPU runs instead.
STAND_INS = {
    '"cuda"': repr(DEVICE),
    "num_workers=8": "num_workers=1",
    "range(10)": "range(2)",
    "/scratch/": "",
    'weights_backbone="DEFAULT"': "weights_backbone=None",
    "pretrained=True": "pretrained=False",
}
COMMAND_STAND_INS = {"{000..999}": "{000..001}"}


def all_texts():
    """A member that several classes inherit counts once."""
    texts = {page: path.read_text() for page, path in PAGES.items()}
    for name, value in PUBLIC.items():
        example = textwrap.dedent(docstring(value).partition("Example:\n")[2])
        if example and example not in texts.values():
            texts[name] = example
    return texts


TEXTS = all_texts()


def examples(page):
    """In the page's order: each Python block, and each command that needs neither S3 nor Ray. With its line."""
    text = TEXTS[page]
    for block in FENCE.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "python":
            yield line, block[2]
        elif block[1] == "sh":
            for command in block[2].replace("\\\n", "").splitlines():
                if command.startswith("hfvision ") and not re.search(r"s3://|--executor ray", command):
                    for said, run in COMMAND_STAND_INS.items():
                        command = command.replace(said, run)
                    yield line, shlex.split(command, comments=True)[1:]


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        yield server


@pytest.fixture
def page_folder(tmp_path, monkeypatch):
    """The working directory. No other host can be looked up, and registered names do not outlast the test."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"An example asks for {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.chdir(tmp_path)
    write_official(tmp_path / "coco")


@pytest.mark.usefixtures("page_folder")
@pytest.mark.parametrize("page", [page for page in TEXTS if any(examples(page))])
def test_the_examples_run(page, server, request):
    names = {} if page in ("README.md", "tutorial.md") else common_names()
    if prepare := GIVEN.get(page):
        names |= prepare(*map(request.getfixturevalue, inspect.signature(prepare).parameters)) or {}
    for line, example in examples(page):
        if isinstance(example, list):
            result = CliRunner().invoke(app, example, catch_exceptions=False)
            assert result.exit_code == 0, f"{shlex.join(example)}\n{result.output}"
            continue
        for said, run in (STAND_INS | {"s3://bucket": f"{server.url}/shards"}).items():
            example = example.replace(said, run)
        # With the page's own line numbers, so that a traceback shows the place.
        exec(compile("\n" * line + example, PAGES.get(page, page), "exec"), names)
