"""The classes of a dataset that others made: one numbering for all of its splits."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from datasets import ClassLabel

from hfvision.errors import DataError, choices, warn

_MOST_UNNAMED = 100_000

Scan = Callable[[], Sequence[set[Any]]]
"""Gives the distinct values of each split."""


class Labels:
    """Turns a name, or a number from 0, into a label. Without `classes`, any such number is one.

    With `grows`, each new name becomes a class, and each number up to the highest.
    """

    def __init__(self, classes: Iterable[str], grows: bool = False) -> None:
        self.classes, self._grows = list(classes), grows
        self._of_name = {name: label for label, name in enumerate(self.classes)}
        self.are_names = False

    def __call__(self, value: Any, where: str) -> int:
        if self._grows:
            self._grow(value, where)
        if isinstance(value, str):
            if value not in self._of_name:
                raise DataError(
                    f"{where} has the class {value!r}, which classes= lacks. {choices(value, self.classes)}"
                )
            return self._of_name[value]
        if not hasattr(value, "__index__") or value < 0 or (self.classes and value >= len(self.classes)):
            raise DataError(
                f"{where} has the class {value}, but labels count from 0 and {len(self.classes)} have a name. "
                "Correct the row, or give classes= a name for each number."
            )
        return int(value)

    def _grow(self, value: Any, where: str) -> None:
        if self.classes and self.are_names != isinstance(value, str):
            raise DataError(f"{where} has the class {value!r}, so names and numbers are mixed. Give classes=.")
        self.are_names = isinstance(value, str)
        if isinstance(value, str) and value not in self._of_name:
            self._of_name[value] = len(self.classes)
            self.classes.append(value)
        elif hasattr(value, "__index__") and value >= _MOST_UNNAMED:
            raise DataError(f"{where} has the class {value}, which is too high for a label. Number them from 0.")
        elif hasattr(value, "__index__"):
            self.classes += map(str, range(len(self.classes), value + 1))


def find_labels(
    name: str, features: Sequence[Any], stated: Sequence[str] | None, scan: Scan | None, grows: bool
) -> Labels:
    """`features` has that of the column or field `name` in each split. What can only be iterated has no `scan`."""
    feature = features[0]
    if any(isinstance(own, ClassLabel) for own in features):
        if len({tuple(getattr(own, "names", ())) for own in features}) > 1:
            raise DataError(f"The splits number the classes of {name!r} differently. Give them the same ClassLabel.")
        if stated is not None and len(stated) != len(feature.names):
            raise DataError(f"classes has {len(stated)} names, but {name!r} has {len(feature.names)}. Name each.")
        if stated is not None and set(stated) == set(feature.names) and list(stated) != feature.names:
            raise DataError(f"classes renames the labels of {name!r} in turn. To reorder them, use select_classes.")
        return Labels(feature.names if stated is None else stated)
    kind = str(getattr(feature, "dtype", "")) if not hasattr(feature, "feature") else "list"
    if not kind.startswith(("int", "uint", "bool", "null")) and not kind.endswith("string"):
        raise DataError(f"{name!r} holds {feature}, but a class is one integer or one name. Cast it, or use columns=.")
    if stated is not None:
        return Labels(stated)
    if grows:
        return Labels((), grows=True)
    if scan is None:
        if kind.endswith("string"):
            raise DataError(f"{name!r} holds names, and an iterable cannot be searched for all of them. Give classes=.")
        return Labels(())
    splits = scan()
    values = sorted(set().union(*splits) - {None})
    if not kind.endswith("string"):
        if (highest := max(values, default=-1)) >= _MOST_UNNAMED:
            raise DataError(f"{name!r} has the class {highest}, which is too high for a label. Number them from 0.")
        return Labels(map(str, range(highest + 1)))
    if len(splits) == 1:
        warn(
            f"The names in {name!r} are numbered from this split alone, so another split may get other labels. "
            "Give classes=, or the whole DatasetDict."
        )
    return Labels(values)
