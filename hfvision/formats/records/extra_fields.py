"""Fields that a format does not define, such as a labelling tool's attributes, as typed columns."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from datasets import List, Value

from hfvision.formats.files.documents import converted
from hfvision.formats.records.findings import warn_or_note
from hfvision.targets.base import KNOWN_COLUMNS, KNOWN_FIELDS

MOST_FIELDS = 200
# What rows, targets and `Stream.info` use themselves.
_TAKEN = {*KNOWN_COLUMNS, *KNOWN_FIELDS, "id", "boxes", "labels", "masks", "label", "captions", "frames"}
# A `rotation` that turns no box must not do so after an export.
_TAKEN |= {
    "rotation",
    "scores",
    "values",
    "classes",
    "window",
    "source_key",
    "instance",
    "color",
    "json",
    "__key__",
    "__url__",
    "",
}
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


class _Column(NamedTuple):
    """`source` is its name in the files, and `fill` its value where a record lacks it."""

    source: str
    dtype: str
    fill: Any

    def stored(self, value: Any) -> Any:
        if isinstance(value, Cell) and self.dtype != "string":
            value = value.typed()
        if value is None:
            return self.fill
        if self.dtype == "ids":
            return converted(value, list[int], self.source)
        if self.dtype == "string" and not isinstance(value, str):
            return msgspec.json.encode(value).decode()
        return type(self.fill)(value)


class ExtraFields:
    """Each field gets the narrowest type that holds all its values: a flag, a whole number, a number or text.

    Lists and dicts become JSON text. A name that is taken, by us or in `taken`, gets "source_" before it.
    The fields `id_lists` stay lists of whole numbers.
    """

    def __init__(
        self,
        records: Iterable[Mapping[str, Any]],
        where: object,
        taken: Collection[str] = (),
        id_lists: Collection[str] = (),
    ) -> None:
        kinds: dict[str, set[str]] = {}
        for record in records:
            for name, value in record.items():
                if (value := value.typed() if isinstance(value, Cell) else value) is not None:
                    kinds.setdefault(name, set()).add(_kind(value))
        if lost := list(kinds)[MOST_FIELDS:]:
            message = (
                f"Left out {len(lost)} field(s) of {where} beyond the limit of {MOST_FIELDS}, such as {lost[0]!r}."
            )
            warn_or_note("left_out", where, message)
        self._columns: dict[str, _Column] = {}
        for source in list(kinds)[:MOST_FIELDS]:
            name = source
            while name in _TAKEN or name in taken or (name != source and name in kinds):
                name = f"source_{name}"
            self._columns[name] = _Column(source, "ids", []) if source in id_lists else _column(source, kinds[source])

    @property
    def features(self) -> dict[str, Any]:
        return {
            name: List(Value("int64")) if column.dtype == "ids" else Value(column.dtype)
            for name, column in self._columns.items()
        }

    def of(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {name: column.stored(record.get(column.source)) for name, column in self._columns.items()}


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and value in _INT64:
        return "flag" if value in (0, 1) else "int"
    return "float" if isinstance(value, float) else "text"


def _column(name: str, kinds: set[str]) -> _Column:
    if "text" in kinds:
        return _Column(name, "string", "")
    if "float" in kinds:
        return _Column(name, "float64", -1.0)
    if kinds == {"bool"}:
        return _Column(name, "bool", False)
    return _Column(name, "int64", -1 if "int" in kinds or name.lower().endswith("id") else 0)
