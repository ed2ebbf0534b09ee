import datasets
import numpy as np
import pytest

import hfvision
from hfvision import DataError
from hfvision.formats.registry import CATALOG
from tests.support import formats
from tests.support.hosts import assert_same_row
from tests.support.images import blocks, encode, photo, save
from tests.support.processes import run_python
from tests.support.scenes import items_of_every_class
from tests.support.truth import assert_item, load


@pytest.fixture(autouse=True)
def forgotten_afterwards(monkeypatch):
    monkeypatch.setitem(CATALOG, "mine", None)


def test_a_format_with_its_options_and_folder(tmp_path):
    formats.voc(tmp_path)
    hfvision.register("mine", "voc_detection", data_dir=tmp_path, classes=["person", "aeroplane"], origin=0)
    first, second = (
        datasets.load_dataset("hfvision/mine", split="train", **o)[0]["objects"] for o in ({}, {"origin": 1})
    )
    assert (first["category"], first["bbox"][0], second["bbox"][0]) == ([0, 1], [3, 2, 6, 4], [2, 1, 7, 5])


@pytest.mark.parametrize(
    ("sample", "facts"),
    [
        ({"label": "owl"}, {"label": "owl"}),
        ({"label": np.int64(0)}, {"label": "elk"}),
        ({"boxes": np.array([[1, 2, 8, 5]]), "labels": ["owl"]}, {"boxes": [[1, 2, 8, 5]], "names": ["owl"]}),
        ({"semantic": "mask.png"}, {"semantic": blocks([0, 1])}),
        ({"captions": ["An owl"]}, {"captions": ["An owl"]}),
    ],
)
def test_a_function_that_lists_samples(tmp_path, sample, facts):
    image = photo(tmp_path / "data/a.png", 0)
    save(tmp_path / "data/mask.png", encode(blocks([0, 1]), "PNG"))

    def samples(folder, part: str = "train"):
        yield {"image": folder / "a.png", "split": part} | sample

    hfvision.register("mine", samples, classes=["elk", "owl"])
    out = hfvision.build("mine", tmp_path / "data", tmp_path / "out", part="val")
    for source in (out, load("mine", tmp_path / "data", part="val")):
        assert_item(hfvision.stream(source, "validation")[0], facts | {"image": image})


def test_registering_again_is_not_served_from_the_cache(tmp_path):
    photo(tmp_path / "a.png", 0)
    for label in ("elk", "owl"):
        hfvision.register("mine", lambda folder, label=label: [{"image": "a.png", "label": label}])
        assert load("mine", tmp_path)["train"].features["label"].names == [label]


@pytest.mark.slow
def test_a_registered_dataset_reaches_spawned_workers(tmp_path):
    photo(tmp_path / "a.png", 0)
    code = """
        import datasets, hfvision, torch

        def samples(folder):
            return [{"image": path, "label": "owl"} for path in folder.glob("*.png")]

        if __name__ == "__main__":
            hfvision.register("mine", samples, data_dir=".")
            rows = datasets.load_dataset("hfvision/mine", split="train", streaming=True)
            loader = torch.utils.data.DataLoader(rows, None, num_workers=1, multiprocessing_context="spawn")
            print([row["key"] for row in loader])
    """
    assert run_python(tmp_path, code).stdout.strip() == "['a.png']"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"lable": "owl"}, "unknown field `lable`"),
        ({"label": "elk"}, "'elk' is not among the classes"),
        ({"label": 0, "image": "b.png"}, "'b.png' does not exist"),
        ({"boxes": [[1, 2, 3, 4]]}, "one label for each box"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, sample, message):
    photo(tmp_path / "a.png", 0)
    hfvision.register("mine", lambda folder: [{"image": "a.png"} | sample], classes=["owl"])
    with pytest.raises(DataError, match=f"Sample 0 of <lambda>.*{message}"):
        load("mine", tmp_path)


def test_our_names_cannot_be_taken():
    with pytest.raises(ValueError, match="is taken"):
        hfvision.register("mnist", "image_folder")


@pytest.mark.filterwarnings("ignore:.*reaches outside")
@pytest.mark.parametrize("kind", items_of_every_class())
def test_a_function_may_give_items(kind, root, tmp_path):
    root.mkdir()
    item = items_of_every_class(objects=1)[kind]
    hfvision.register("items", lambda folder: [item, ("val", item.replace(key="other", image=255 - item.image))])
    out = hfvision.build("items", root, tmp_path / "out", progress=False)
    rows = datasets.load_dataset("hfvision/items", data_dir=str(root), cache_dir=str(tmp_path / "cache"))
    for source in (out, rows):
        assert_same_row(hfvision.stream(source, "train")[0], item)
        assert [own.key for own in hfvision.stream(source, "validation")] == ["other"]
