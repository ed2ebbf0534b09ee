"""The stages that make a sample of a row, or change each sample where it stands."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hfvision.errors import name_sample
from hfvision.items.item import Item
from hfvision.pipeline.context import Context
from hfvision.pipeline.transform import Transform, run_transform
from hfvision.sources import RowSource
from hfvision.sources.shard_reader import RemoteShard
from hfvision.streaming.stages.base import UNLABELLED, Stage, Table
from hfvision.targets.base import Relabeling
from hfvision.targets.table import sample_kind, task_kind

if TYPE_CHECKING:
    from hfvision.tiling.bags import BagRules


class Rows(Stage):
    stops_reordering = True
    parents = ()

    def __init__(self, source: RowSource) -> None:
        self._source, self._kind, self.block_sizes = source, task_kind(source.metainfo), source.shard_rows

    @property
    def identity(self) -> list[Any]:
        return ["rows", self._source.identity]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        return self._kind.read_sample(self._source.row(*self.blocks.find(position)), self._source.metainfo)

    def raw_item(self, position: int, cycle: int) -> Any:
        return self._kind.read_raw(self._source.row(*self.blocks.find(position)), self._source.metainfo)

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        source = self._source.identity
        return (((source, position), self.raw_item(position, 0)) for position in range(self.length))

    def table(self, block: int, columns: Sequence[str]) -> Table:
        stored = {name: self._source.column(block, name).fill_null(-1).to_numpy() for name in columns}
        return {name: np.where(values < 0, UNLABELLED, values) for name, values in stored.items()}

    def group_lengths(self, block: int) -> np.ndarray:
        return np.ones(self.block_sizes[block], np.int32)

    @property
    def is_remote(self) -> bool:
        return self._source.remote_shard(0) is not None

    def remote_shard(self, block: int) -> RemoteShard | None:
        return self._source.remote_shard(block)


@dataclass(eq=False)
class _Changed(Stage):
    """Changes each sample, and leaves it at its position."""

    parent: Stage

    def seed_position(self, position: Any) -> Any:
        return self.parent.seed_position(position)


@dataclass(eq=False)
class Mapped(_Changed):
    transform: Transform
    is_transformed = True

    def item(self, position: int, cycle: int, context: Context) -> Any:
        sample = self.parent.item(position, cycle, context)
        try:
            return run_transform(self.transform, sample, context)
        except Exception as error:
            if not isinstance(sample, Item):  # a bag does not know its key
                name_sample(error, self.raw_item(position, cycle).key, self.transform)
            raise


@dataclass(eq=False)
class Relabeled(_Changed):
    relabeling: Relabeling

    def item(self, position: int, cycle: int, context: Context) -> Any:
        return self._relabeled(self.parent.item(position, cycle, context))

    def raw_item(self, position: int, cycle: int) -> Any:
        return self._relabeled(self.parent.raw_item(position, cycle))

    def whole_images(self) -> Iterator[tuple[Hashable, Item[Any]]]:
        return ((origin, self._relabeled(item)) for origin, item in self.parent.whole_images())

    def table(self, block: int, columns: Sequence[str]) -> Table:
        table = self.parent.table(block, columns)
        if (labels := table.get("label")) is not None:
            table["label"] = np.where(labels == UNLABELLED, labels, self.relabeling.labels[labels.clip(0)])
        return table

    def _relabeled(self, item: Item[Any]) -> Item[Any]:
        if item.metainfo and item.metainfo.classes != self.relabeling.old.classes:
            return item  # as it is before a transform that gives it these classes
        target = sample_kind(item).relabel(item.target, self.relabeling)
        return item.replace(target=target, metainfo=self.relabeling.new)


@dataclass(eq=False)
class Bagged(_Changed):
    """Its raw samples are the images."""

    rules: "BagRules"
    is_transformed = True

    @property
    def identity(self) -> list[Any]:
        return ["bags", self.rules.tiling.size, self.parent.identity]

    def item(self, position: int, cycle: int, context: Context) -> Any:
        item = self.parent.item(position, cycle, context)
        try:
            return self.rules.bag(item, context)
        except Exception as error:
            name_sample(error, item.key, "bags")
            raise
