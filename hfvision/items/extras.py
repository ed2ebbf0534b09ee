"""The fields of a target that only some datasets have."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hfvision.items.index_maps import ArrayMap, IndexMap
from hfvision.window import Size


class Extras(Mapping[str, Any]):
    """A read-only dict. A picture in it, such as a trimap, follows the transforms and is decoded on first use.

    `stored` has those pictures as index maps.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.stored: dict[str, Any] = dict(values.stored if type(values) is Extras else values or {})

    def __getitem__(self, name: str) -> Any:
        value = self.stored[name]
        return value.to_array() if isinstance(value, IndexMap) else value

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __or__(self, other: Mapping[str, Any]) -> "Extras":
        return Extras(self.stored | Extras(other).stored)

    def __repr__(self) -> str:
        return f"Extras({self.stored!r})"

    def maps(self) -> dict[str, IndexMap]:
        return {name: value for name, value in self.stored.items() if isinstance(value, IndexMap)}

    def on_canvas(self, canvas: Size, objects: int | None = None) -> "Extras":
        """With arrays of the canvas's shape taken as pictures, unless they have one entry for each of `objects`."""
        pictures = {
            name: ArrayMap(value)
            for name, value in self.stored.items()
            if isinstance(value, np.ndarray) and value.shape[:2] == canvas and len(value) != objects
        }
        return self | pictures if pictures else self
