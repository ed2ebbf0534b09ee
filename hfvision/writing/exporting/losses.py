"""What an export could not write as it is stored."""

from collections.abc import Collection

from hfvision.errors import warn
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row

_COLUMNS = ("key", "image", "height", "width", "image_id", "objects")
OBJECT_FIELDS = ("id", "bbox", "category", "area", "iscrowd")
_PLAIN_NAMES = {"polygons": "masks", "rle": "masks", "corners": "oriented corners"}


class Losses:
    """Gives one warning for each kind of loss, with a count and the first case."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._cases: dict[str, tuple[int, str]] = {}

    def add(self, what: str, case: str) -> None:
        count, first = self._cases.get(what, (0, case))
        self._cases[what] = count + 1, first

    def add_others(self, row: Row, columns: Collection[str], fields: Collection[str]) -> None:
        """For all that the row has beyond the usual and the given columns and object fields."""
        for name in row:
            if name not in _COLUMNS and name not in columns:
                self.add(f"the column {name!r} is left out", row["key"])
        if len(objects := row.get("objects", {})) and len(objects["id"]):
            others = (_PLAIN_NAMES.get(name, name) for name in objects if name not in (*OBJECT_FIELDS, *fields))
            for name in dict.fromkeys(others):
                self.add(f"the objects' field {name!r} is left out", row["key"])

    def add_ids(self, row: Row, number: int, metainfo: Metainfo) -> None:
        """For a format without ids. Those that only count the images and their objects are no loss."""
        if metainfo.category_ids or not is_counted(row) or row.get("image_id") not in (None, number):
            self.add("the source's ids of images, objects and categories are left out", row["key"])

    def warn(self) -> None:
        for what, (count, first) in self._cases.items():
            warn(f"In the {self._format} export, {what}: {count} case(s), such as {first!r}.")


def is_counted(row: Row) -> bool:
    """Whether its objects are numbered from 1, as they are where the source has no ids."""
    ids = list(row["objects"]["id"]) if "objects" in row else []
    return ids == list(range(1, len(ids) + 1))
