"""The fields that a format does not define, as typed columns."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from datasets import List, Value

from hfvision.formats.common.file_tree import FileTree
from hfvision.formats.common.parsers import convert_json
from hfvision.targets.base import KNOWN_COLUMNS, KNOWN_FIELDS

MISSING = frozenset(("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "None"))
"""What R, pandas and databases write in the place of a value."""

_MOST_FIELDS = 200
_TARGET_NAMES = ("id", "boxes", "labels", "masks", "label", "captions", "frames", "scores", "values", "classes")
_ROW_NAMES = ("window", "source_key", "instance", "color", "json", "__key__", "__url__", "")
# Names that an extra field cannot have. A `rotation` that turns no box must not do so after an export.
_TAKEN = {*KNOWN_COLUMNS, *KNOWN_FIELDS, *_TARGET_NAMES, *_ROW_NAMES, "rotation"}
_INT64 = range(-(2**63), 2**63)
_WORDS = {"true": True, "false": False, "": None}


class Cell(str):
    """Text from a table or a tag, which may stand for a flag or a number. "007" does not."""

    def typed(self) -> Any:
        if self.lower() in _WORDS:
            return _WORDS[self.lower()]
        try:
            return msgspec.json.decode(str(self), type=int | float)
        except msgspec.DecodeError:
            return self


class _ExtraColumn(NamedTuple):
    """The column of an extra field. `source` is its name in the files, and `fill` its value where it is missing."""

    source: str
    dtype: str
    fill: Any

    def convert(self, value: Any) -> Any:
        if isinstance(value, Cell) and self.dtype != "string":
            value = None if value in MISSING else value.typed()
        if value is None:
            return self.fill
        if self.dtype == "ids":
            return convert_json(value, list[int], self.source)
        if self.dtype == "string" and not isinstance(value, str):
            return msgspec.json.encode(value).decode()
        return type(self.fill)(value)


class ExtraFields:
    """Typed columns for the fields that a format does not define.

    Each gets the narrowest type that holds all its values: a flag, a whole number, a number or text.

    Lists and dicts become JSON text. A name that is taken, by us or in `taken`, gets "source_" before it.
    The fields `id_lists` stay lists of whole numbers.
    """

    def __init__(
        self,
        records: Iterable[Mapping[str, Any]],
        files: FileTree,
        taken: Collection[str] = (),
        id_lists: Collection[str] = (),
    ) -> None:
        kinds: dict[str, set[str]] = {}
        for record in records:
            for name, value in record.items():
                if (value := value.typed() if isinstance(value, Cell) else value) is not None:
                    kinds.setdefault(name, set()).add(_kind(value))
        if lost := list(kinds)[_MOST_FIELDS:]:
            message = f"Left out {len(lost)} field(s) of {files.root} beyond the limit of {_MOST_FIELDS}"
            files.report.warning("left_out", files.root, f"{message}, such as {lost[0]!r}.")
        self._columns: dict[str, _ExtraColumn] = {}
        for source in list(kinds)[:_MOST_FIELDS]:
            name = source
            while name in _TAKEN or name in taken or (name != source and name in kinds):
                name = f"source_{name}"
            self._columns[name] = _column(source, {"ids"} if source in id_lists else kinds[source])

    @property
    def features(self) -> dict[str, Any]:
        return {
            name: List(Value("int64")) if column.dtype == "ids" else Value(column.dtype)
            for name, column in self._columns.items()
        }

    def of(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {name: column.convert(record.get(column.source)) for name, column in self._columns.items()}


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and value in _INT64:
        return "flag" if value in (0, 1) else "int"
    if isinstance(value, Cell) and value in MISSING:
        return "missing"
    return "float" if isinstance(value, float) else "text"


def _column(name: str, kinds: set[str]) -> _ExtraColumn:
    if "ids" in kinds:
        return _ExtraColumn(name, "ids", [])
    if "text" in kinds or kinds == {"missing"}:
        return _ExtraColumn(name, "string", "")
    if "float" in kinds:
        return _ExtraColumn(name, "float64", -1.0)
    if kinds <= {"bool", "missing"}:
        return _ExtraColumn(name, "bool", False)
    return _ExtraColumn(name, "int64", -1 if "int" in kinds or name.lower().endswith("id") else 0)
