"""Runs the examples of the README and the docs, and follows their links."""

import glob
import inspect
import re
import shlex
import socket
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import webdataset
from typer.testing import CliRunner

import hfvision
from hfvision import transforms as T
from hfvision.cli import app
from hfvision.formats.registry.catalog import CATALOG
from tests.support.coco import write_official
from tests.support.formats import dota, image_folder, voc_xml
from tests.support.images import encode, photo, save, texture
from tests.support.scenes import items_of_every_class
from tests.support.server import serve
from tests.support.tiffs import save_geotiff, save_pyramid, slide_levels, values

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What the examples say, and what a small machine without a GPU runs instead.
STAND_INS = {
    '"cuda"': '"cpu"',
    "num_workers=8": "num_workers=1",
    "range(10)": "range(2)",
    "/scratch/": "",
    "pretrained=True": "pretrained=False",
}
COMMAND_STAND_INS = {"{000..999}": "{000..001}"}
GIVEN = {}


def given(page):
    """For a function that writes the files which `page` takes as given, and returns such names.

    It runs in the page's own folder, which already has `coco`. Its parameters are fixtures.
    """
    return lambda function: GIVEN.setdefault(page, function)


def shards(name, data_dir, out, split="train", **options):
    return hfvision.stream(hfvision.build(name, data_dir, f"shards/{out}", progress=False, **options), split)


def write_bccd():
    for seed, split in enumerate(("train", "val")):
        photo(Path(f"BCCD/{split}/{split}.jpg"), seed)
        save(
            Path(f"BCCD/{split}/{split}.xml"), voc_xml(("RBC", (2, 2, 9, 8)), extra=f"<filename>{split}.jpg</filename>")
        )


def detector(images, targets=None):
    """Answers as torchvision's do."""
    if targets is not None:
        return {"loss": sum(target["boxes"].sum() for target in targets)}
    found = {"boxes": torch.tensor([[2.0, 2, 20, 20]]), "scores": torch.tensor([0.9]), "labels": torch.tensor([1])}
    return [found for _ in images]


detector.eval = lambda: detector


@given("README.md")
def _():
    for seed in range(10):
        photo(Path(f"birds/{seed}.jpg"), seed)
        save(Path(f"birds/{seed}.xml"), voc_xml(("owl", (2, 2, 9, 8)), extra=f"<filename>{seed}.jpg</filename>"))


@given("bags.md")
def _():
    image_folder(Path("slides"))
    shards("image_folder", "slides", "slides")
    encoder = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    return {"encoder": encoder, "model": lambda features, mask: (features * mask[..., None]).sum(1)}


@given("bands.md")
def _():
    for number in range(2):
        mask = encode(np.tri(80, 150, number, np.uint8), "PNG")
        save_geotiff(Path(f"scenes/train/images/{number}.tif"), values(number, 80, 150, 13))
        save(Path(f"scenes/train/masks/{number}.png"), mask)
        save(Path(f"changes/train/label/{number}.png"), mask)
        for date in "AB":
            save(Path(f"changes/train/{date}/{number}.png"), encode(texture(80, 150), "PNG"))


@given("slides.md")
def _():
    for number in range(4):
        save_pyramid(Path(f"slides/{('normal', 'tumour')[number % 2]}/{number}.svs"), slide_levels(), "svs")


@given("checking.md")
def _():
    write_bccd()


@given("datasets.md")
def _(monkeypatch):
    for name in ("cells", "birds"):  # so that they are gone again afterwards
        monkeypatch.setitem(CATALOG, name, None)
    write_bccd()
    photo(Path("photos/owl_1.jpg"), 0)


@given("distributed.md")
def _(server):
    shards("coco_detection", "coco", "coco")
    return {"loader": hfvision.Loader(hfvision.stream(f"{server.url}/shards/coco", "train", cache_dir="cache"), 2)}


@given("export.md")
def _():
    write_bccd()
    shards("coco_detection", "coco", "coco")
    shards("voc_detection", "BCCD", "voc")


@given("hosts.md")
def _():
    shards("coco_detection", "coco", "coco", format="tar")
    rows = datasets.load_dataset("hfvision/coco_detection", data_dir="coco", split="train")
    return {"rows": rows, "urls": [str(path) for path in Path("shards/coco").glob("train-*.tar")]}


@given("recipes.md")
def _():
    shards("coco_detection", "coco", "coco")
    return {"torch": torch}


@given("items.md")
def _():
    items = list(items_of_every_class().values())
    item = next(item for item in items if getattr(item.target, "keypoints", None) is not None)
    return {
        "item": item,
        "items": [item, item],
        "stream": shards("coco_detection", "coco", "coco"),
        "model_output": detector([item])[0],
        "logits": torch.rand(3, 10, 14),
    }


@given("storage.md")
def _(server):
    shards("coco_detection", "coco", "coco")


@given("streaming.md")
def _():
    return {"stream": shards("coco_detection", "coco", "coco")}


@given("tiling.md")
def _():
    dota(Path("dota"))
    Path("dota/val").rename("dota/train")
    shards("dota", "dota", "dota")
    return {"predictions": detector(range(2)), "logits": torch.rand(2, 3, 64, 64)}


@given("training.md")
def _():
    photo(Path("street.jpg"), 0)
    return {"stream": shards("coco_detection", "coco", "coco")}


@given("transforms.md")
def _():
    return {"item": shards("coco_detection", "coco", "coco")[0]}


@given("writing.md")
def _():
    Path("tars").mkdir()
    for number in range(2):
        with webdataset.TarWriter(f"tars/{number:03d}.tar") as tar:
            tar.write({"__key__": f"photo{number}", "jpg": texture(30, 50), "txt": "Stripes"})
    stream = shards("coco_detection", "coco", "coco")
    for number, part in enumerate(stream.hold_out(1)):
        hfvision.write(part, f"shards/parts/{number}", progress=False)


def common_names():
    return {
        "DataLoader": torch.utils.data.DataLoader,
        "T": T,
        "augment": T.RandomHorizontalFlip(),
        "datasets": datasets,
        "glob": glob,
        "hfvision": hfvision,
        "image": texture(512, 700),
        "load_dataset": datasets.load_dataset,
        "model": detector,
        "webdataset": webdataset,
    }


def examples(page):
    """In the page's order: each Python block, and each command that needs neither S3 nor Ray. With its line."""
    text = PAGES[page].read_text()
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
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples_run(page, server, request):
    names = {} if page == "README.md" else common_names()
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
        exec(compile("\n" * line + example, PAGES[page], "exec"), names)


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES.values() for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert not broken
