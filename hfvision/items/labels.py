"""The target of classification."""

import operator
from collections.abc import Mapping
from typing import Any, Self, SupportsIndex

from hfvision.items.extras import Extras


class Label(int):
    """A class, counted from 0. It is an int that also carries the dataset's further fields, as `extras`."""

    extras: Extras

    def __new__(cls, label: SupportsIndex, extras: Mapping[str, Any] | None = None) -> Self:
        target = super().__new__(cls, operator.index(label))
        target.extras = Extras(extras)
        return target

    @property
    def label(self) -> int:
        """As a plain int."""
        return int(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with another `label` or other `extras`."""
        return type(self)(**{"label": self.label, "extras": self.extras, **changes})
