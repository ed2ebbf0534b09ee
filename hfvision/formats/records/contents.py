"""What a builder makes of a dataset's files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from datasets import Features

from hfvision.formats.records.inspection import inspect_objects, inspect_scale
from hfvision.items.metainfo import Metainfo
from hfvision.shards.schema import Row


class Record(NamedTuple):
    """A row that has not been read yet. `nbytes` is about its size, from which shards are planned.

    `origin` is its image file or its place in a file, and `object_place` tells where each of its objects stands.
    """

    nbytes: int
    load: Callable[[], Row]
    origin: object
    object_place: Callable[[int], object] | None = None

    def read(self) -> Row:
        """The row, with a remark on each flaw of its objects."""
        row = self.load()
        inspect_objects(row, self.place)
        inspect_scale(row, self.place)
        return row

    def place(self, number: int | None) -> object:
        """Of the object with that number from 0, or of the whole row."""
        return self.origin if number is None or self.object_place is None else self.object_place(number)


@dataclass(frozen=True)
class Contents:
    """A dataset's columns, its metainfo, and the records of each split.

    Attributes:
        category_ids: The splits whose source numbers the classes otherwise than the metainfo says.
        frames: The length of the longest clip.
        arrays: As in a manifest's shard.
    """

    features: Features
    metainfo: Metainfo
    splits: Mapping[str, Sequence[Record]]
    category_ids: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    frames: int = 0
    arrays: tuple[tuple[str, str], ...] = ()
