"""The files and names for the examples of the README, the tutorial and the pages on formats."""

from pathlib import Path

from hfvision.formats.registry.catalog import CATALOG
from tests.docs.given import given, write_bccd
from tests.support.formats import voc_xml
from tests.support.images import photo, save


@given("README.md")
def _():
    for seed in range(10):
        photo(Path(f"birds/{seed}.jpg"), seed)
        save(Path(f"birds/{seed}.xml"), voc_xml(("owl", (2, 2, 9, 8)), extra=f"<filename>{seed}.jpg</filename>"))


@given("reference/datasets.md")
def _(monkeypatch):
    for name in ("cells", "birds"):  # so that they are gone again afterwards
        monkeypatch.setitem(CATALOG, name, None)
    write_bccd()
    photo(Path("photos/owl_1.jpg"), 0)
