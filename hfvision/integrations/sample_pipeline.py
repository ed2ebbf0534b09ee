"""Tiles and transforms for samples that `datasets` or WebDataset hands over one by one."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hfvision.data.item import Item
from hfvision.data.metainfo import Metainfo
from hfvision.data.raster import read_once
from hfvision.errors import DataError, ShardError, at_least, warn
from hfvision.shards.schema import Row
from hfvision.targets.registry import is_picture, marked_pixels, to_row
from hfvision.tiling.rules import TileRules, check_tileable, decode_once
from hfvision.transforms.base import Context, Transform, run_transform, sample_rng
from hfvision.transforms.containers import TransformLike, as_transform, draws_partners
from hfvision.utils import keep_freed_memory, key_of

FIRST_ROWS = 8  # from which the columns of a mapped dataset are found
ADD_COLUMNS_FIRST = (
    "Tiles and skipped samples move the rows, so the values would lie beside other images. Add the column to the "
    "source, before map_dataset."
)
_RECENT_ITEMS = 64
_BAD_IN_A_ROW = 100
_NOT_PINNED = -1

TileSize = int | Sequence[int] | str | None


@dataclass(frozen=True)
class HostPipeline:
    """The tiling and the transform that run inside another library's data pipeline."""

    transform: Transform | None
    tiles: TileRules | None
    seed: int

    @classmethod
    def from_options(cls, pipeline: TransformLike | None, tiles: TileRules, is_tiled: bool) -> Self:
        """Check the user's arguments. `tiles` gives the seed, and its rules apply only if `is_tiled`."""
        if not is_tiled and (tiles.keep_empty != 1 or tiles.include_whole or tiles.pad):
            raise ValueError("keep_empty, include_whole and pad are about tiles. Give their size with tile=.")
        transform = None if pipeline is None else as_transform(pipeline)
        return cls(transform, tiles if is_tiled else None, operator.index(tiles.seed))

    def metainfo(self, before: Metainfo) -> Metainfo:
        """Return the metainfo of the items that come out."""
        if self.tiles:
            check_tileable(before)
        return before if self.transform is None else self.transform._metainfo(before)

    @property
    def mixes(self) -> bool:
        return self.transform is not None and draws_partners(self.transform)

    def items(
        self, item: Item[Any], reading_seed: int, epoch: int | None, recent: "RecentItems | None" = None
    ) -> Iterator[Item[Any]]:
        """Yield an image's transformed tiles. `reading_seed` is a 64-bit number that differs at each read of it."""
        for number, part in enumerate(self._cut_tiles(item, self.tiles) if self.tiles else [item]):
            context = Context(sample_rng(self.seed, reading_seed, number), epoch)
            if recent is not None and self.mixes:
                part = recent.add(part)
                context = context._with_partners(partial(recent.draw, context.rng))
            yield self.apply(part, context)

    def apply(self, item: Item[Any], context: Context) -> Item[Any]:
        keep_freed_memory()
        return item if self.transform is None else run_transform(self.transform, item, context)

    @staticmethod
    def _cut_tiles(item: Item[Any], rules: TileRules) -> Iterator[Item[Any]]:
        windows = rules.kept_windows(item)
        item = decode_once(item) if len(windows) > 1 else item
        return (rules.cut(item, window) for window in windows)


class RecentItems:
    """The partners of a pipeline that cannot look ahead: the last few items, each decoded once."""

    def __init__(self) -> None:
        self._items = deque[Item[Any]](maxlen=_RECENT_ITEMS)

    def add(self, item: Item[Any]) -> Item[Any]:
        item = item.replace(image=read_once(item.lazy_image))._with_rasters(lambda _, raster: read_once(raster))
        self._items.append(item)
        return item

    def draw(self, rng: np.random.Generator) -> Item[Any]:
        """Choose an item at random. The latest, which is being mixed, serves only if there is no other."""
        return self._items[rng.integers(max(len(self._items) - 1, 1))]


class Draw(NamedTuple):
    """What the samples of one pass are seeded with, and the epoch that its transforms are told."""

    seed: int = 0
    epoch: int = 0

    def again(self, repeat: int) -> "Draw":
        """Return the draw of a further repeat within the pass."""
        return Draw(key_of(self.seed, repeat), self.epoch) if repeat else self


class Draws:
    """Chooses the draw of each pass of a mapped dataset.

    A pin also holds for the datasets that are derived from it, until they get their own. It never reaches its parent
    or a sibling, since a Trainer pins its validation data in the middle of an epoch.

    Attributes:
        root: That of the dataset which `map_dataset` gave. It counts the passes of all.
    """

    def __init__(self, parent: "Draws | None" = None) -> None:
        import torch

        # Shared, so that it reaches a DataLoader's persistent workers.
        self._epoch = torch.tensor(_NOT_PINNED).share_memory_()
        self._parent = parent
        self._passes = 0
        self.root: Draws = parent.root if parent else self

    def __deepcopy__(self, memo: Any) -> "Draws":
        return Draws(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    @property
    def pinned_epoch(self) -> int | None:
        if (epoch := int(self._epoch)) != _NOT_PINNED:
            return epoch
        return self._parent.pinned_epoch if self._parent else None

    def pin(self, epoch: int) -> None:
        self._epoch.fill_(at_least(0, epoch, "epoch"))

    def draw(self, pass_number: int) -> Draw:
        """Return the draw of the pinned epoch, or else that of the pass with this number."""
        epoch = self.pinned_epoch
        return Draw().again(pass_number) if epoch is None else Draw(epoch, epoch)

    def count_pass(self) -> int:
        self.root._passes += 1
        return self.root._passes - 1


class Skips:
    """Gets past samples that cannot be read, if that is allowed, and counts and tells them."""

    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self._faults = set[str]()
        self._in_a_row = 0

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if not self.is_allowed or isinstance(error, ShardError):
                raise
            self._in_a_row += 1
            if self._in_a_row > _BAD_IN_A_ROW:
                self._in_a_row = 0
                raise DataError(f"More than {_BAD_IN_A_ROW} samples in a row are bad. The last one: {error}") from error
            if str(error) not in self._faults:
                self._faults.add(str(error))
                warn(f"Skipped a sample, {len(self._faults)} so far in this process. {error}")
        else:
            self._in_a_row = 0


def mapped_row(item: Item[Any]) -> Row:
    """Render an item as a row whose pixels know its metainfo."""
    row = to_row(item)
    names = [name for name, value in row.items() if name == "image" or is_picture(value)]
    return row | {name: marked_pixels(row[name], item.metainfo) for name in names}


def first_rows(readers: Iterable[Callable[[], list[Row]]]) -> list[Row]:
    """Read a few rows. A sample that fails is left to fail in its turn, unless all do."""
    rows: list[Row] = []
    errors: list[Exception] = []
    for read in readers:
        try:
            rows += read()
        except Exception as error:
            errors.append(error)
        if len(rows) >= FIRST_ROWS or len(errors) > _BAD_IN_A_ROW:
            break
    if errors and not rows:
        raise errors[0]
    return rows


def worker_info() -> Any:
    """Return torch's `get_worker_info()` without importing torch. It is None outside a DataLoader's worker."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()
