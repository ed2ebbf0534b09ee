"""The files and names for the examples of the README, the tutorial and the pages on formats."""

from pathlib import Path

from hfvision.formats.registry import CATALOG
from tests.docs.given import given, write_bccd
from tests.support.formats import box_csv, labelme_json
from tests.support.images import photo, save


@given("README.md")
@given("tutorial.md")
def _():
    for seed in range(10):
        photo(Path(f"birds/{seed}.jpg"), seed)
        save(
            Path(f"birds/{seed}.json"), labelme_json(("owl", "rectangle", [[12, 6], [28, 18]]), imagePath=f"{seed}.jpg")
        )


@given("guides/own-data.md")
def _():
    box_csv(Path("download"))


@given("hfvision.register")
def _(monkeypatch):
    monkeypatch.setitem(CATALOG, "my_coco", None)


@given("guides/add-a-format.md")
def _(monkeypatch):
    for name in ("cells", "birds"):  # so that they are gone again afterwards
        monkeypatch.setitem(CATALOG, name, None)
    write_bccd()
    photo(Path("photos/owl_1.jpg"), 0)
