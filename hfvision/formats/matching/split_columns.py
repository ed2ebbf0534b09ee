"""The column of a table that tells the split of each row."""

from collections.abc import Mapping, Sequence

from hfvision.errors import DataError
from hfvision.formats.files.text import Line
from hfvision.formats.matching.splits import is_split_name, split_of
from hfvision.shards.split_names import standard_name

_VALIDATION_FLAGS = dict.fromkeys(("true", "1", "yes"), "validation") | dict.fromkeys(("false", "0", "no", ""), "train")


def split_column(
    rows: Sequence[Mapping[str, object]], names: list[str], table_split: str | None, is_alone: bool
) -> str | None:
    """The column `split`. Or, where nothing else tells the splits, fastai's `is_valid` or one that names several."""
    if "split" in names:
        return "split"
    if not is_alone or table_split not in (None, "train"):
        return None
    for name in names:
        values = {"" if row.get(name) is None else str(row[name]).lower() for row in rows}
        if name == "is_valid" and values <= _VALIDATION_FLAGS.keys():
            return name
        if len(splits := {split_of(value, alone=True) for value in values}) > 1 and None not in splits:
            return name
    return None


def stated_split(row: Mapping[str, object], column: str | None, line: Line) -> str:
    text = "" if column is None or row.get(column) is None else str(row[column]).lower()
    split = _VALIDATION_FLAGS.get(text, text) if column == "is_valid" else standard_name(text)
    if split and not is_split_name(split):
        raise DataError(f"{line} has the split {split!r}. Use letters, digits and _.")
    return split
