"""`Stream`: a description of samples that gives any of them on demand."""

import operator
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import datasets
import numpy as np

from hfvision.errors import warn
from hfvision.items.item import Item
from hfvision.items.metainfo import Metainfo
from hfvision.streaming.classes import GONE, Relabeling, optional_parts, selected, united
from hfvision.streaming.hooks import hook_steps
from hfvision.streaming.info import describe_item
from hfvision.streaming.order import mix
from hfvision.streaming.sources import open_source
from hfvision.streaming.stages import (
    Joined,
    Mapped,
    Relabeled,
    Repeated,
    Rows,
    Selected,
    Shuffled,
    Stage,
    beneath_order,
    is_transformed,
)
from hfvision.transforms.base import Step, checked_step


class Stream:
    """An immutable, map-style dataset of items. Make one with `hfvision.stream`; its methods return new ones.

    The order and every random draw depend only on seed, epoch and position. Indexing and iterating give epoch 0;
    `hfvision.Loader` moves on through the epochs.
    """

    def __init__(self, stage: Stage, metainfo: Metainfo, seed: int = 0) -> None:
        self._stage, self._metainfo, self._seed = stage, metainfo, seed
        self._length = int(stage.block_sizes.sum())

    @property
    def metainfo(self) -> Metainfo:
        return self._metainfo

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return item_at(self, self._position(index), epoch=0)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<Stream of {len(self)} items, {len(self.metainfo.classes)} classes>"

    def info(self, index: int) -> dict[str, Any]:
        """Facts about sample `index` as it is before any transform, with nothing decoded.

        They are `key`, `image_id`, `height`, `width`, the dataset's own fields and, where they apply, `label`,
        `classes` (names), `captions`, `frames` (a count) and the objects' arrays such as `boxes` and `labels`.
        """
        return describe_item(self._stage.item(self._position(index), 0, None))

    def select_classes(self, names: Iterable[str]) -> "Stream":
        """Keep these classes, numbered in this order.

        Other objects go, other pixels get the ignore index, and in classification other images go.
        """
        return self._with_classes(selected(self.metainfo, names))

    def map(self, transform: Step) -> "Stream":
        """Apply a transform, or any function from item to item. Transforms of consecutive maps fuse."""
        step = checked_step(transform)
        return Stream(Mapped(self._stage, step), step._metainfo(self.metainfo), self._seed)

    def shuffle(self, seed: int = 0, *, lanes: int = 16) -> "Stream":
        """Give each epoch its own order. `seed` also seeds the transforms, before and after the shuffle.

        The epoch takes from `lanes` places in the data in turn, with up to a few shards open in each. More lanes
        mix better; a rank reads only its own lanes if their number is a multiple of the number of ranks.
        """
        seed = operator.index(seed)
        return Stream(Shuffled(self._stage, seed, at_least(1, lanes, "lanes")), self.metainfo, seed)

    def repeat(self, n: int) -> "Stream":
        """`n` copies in a row. Each copy draws afresh."""
        return Stream(Repeated(self._stage, at_least(1, n, "n")), self.metainfo, self._seed)

    def _position(self, index: int) -> int:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no item {position} in a stream of {len(self)}.")
        return position % len(self)

    def _with_classes(self, metainfo: Metainfo, without: Collection[str] = ()) -> "Stream":
        relabeling = Relabeling(self.metainfo, metainfo, without)
        drops_images = metainfo.task == "classification" and GONE in relabeling.labels

        def relabel(stage: Stage) -> Stage:
            if drops_images and is_transformed(stage):
                raise ValueError("select_classes finds its images in the index, so it must come before map.")
            return Selected(Relabeled(stage, relabeling)) if drops_images else Relabeled(stage, relabeling)

        return Stream(beneath_order(self._stage, relabel), metainfo, self._seed)


def concat(*streams: Stream | list[Stream]) -> Stream:
    """One stream after another, given one by one or as a list. Classes are matched by name.

    The first stream keeps its labels, and classes that it lacks are numbered on from there. Instance masks stay only
    if all have them.
    """
    parts = [part for given in streams for part in (given if isinstance(given, list | tuple) else [given])]
    if not parts or not all(isinstance(part, Stream) for part in parts):
        raise TypeError("concat takes one or more streams, from hfvision.stream.")
    metainfo = united([part.metainfo for part in parts])
    have = [optional_parts(part._stage.item(0, 0, None)) for part in parts if len(part)] or [set()]
    if without := set.union(*have) - set.intersection(*have):
        warn(f"Only some of the joined streams have {min(without)}, so the joined one has none.")
    stages = tuple(
        (part if part.metainfo == metainfo and not without else part._with_classes(metainfo, without))._stage
        for part in parts
    )
    return Stream(Joined(stages), metainfo, mix(*(part._seed for part in parts)))


def stream(
    source: str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict,
    split: str | None = None,
    *,
    transform: Step | None = None,
    target_transform: Step | None = None,
    item_transform: Step | None = None,
) -> Stream:
    """The items of a shard folder or of a dataset from `load_dataset`. `split` is needed if there are several.

    The three hooks run in this order. A function in them gets the (H, W, C) uint8 image, the target, or the whole item,
    and returns the same kind. Steps that move pixels belong in `item_transform` wherever the target has geometry.
    """
    rows = open_source(source, split)
    items = Stream(Rows(rows), rows.metainfo)
    for step in hook_steps(rows.metainfo, transform, target_transform, item_transform):
        items = items.map(step)
    return items


def item_at(stream: Stream, position: int, epoch: int) -> Item[Any]:
    return stream._stage.item(position, epoch, np.random.default_rng(mix(stream._seed, epoch, position)))


def at_least(lowest: int, value: int, name: str) -> int:
    if not hasattr(value, "__index__") or value < lowest:
        raise ValueError(f"{name} must be a whole number of {lowest} or more, not {value!r}.")
    return operator.index(value)
