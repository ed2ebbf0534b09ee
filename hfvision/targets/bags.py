"""Bags. Their samples are TensorDicts and no items, and torch is loaded only when one is made."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hfvision.data.metainfo import Metainfo
from hfvision.shards.schema import Row
from hfvision.targets.base import BatchFields, PendingArray, RowCounts, TargetKind
from hfvision.window import Size


class BagFacts(NamedTuple):
    """The key, the size and the label of a bag that has not been made."""

    key: str
    instances: int
    Y: Any

    @property
    def source_key(self) -> str:
        return self.key


class Bags(TargetKind):
    item_class = BagFacts
    column = "X"

    def owns(self, sample: object) -> bool:
        return isinstance(sample, BagFacts) or (isinstance(sample, Mapping) and "X" in list(sample.keys()))

    def read_sample(self, row: Row, metainfo: Metainfo) -> Any:
        from hfvision.bags import row_bag

        return row_bag(row)

    def read_raw(self, row: Row, metainfo: Metainfo) -> BagFacts:
        return BagFacts(row["key"], len(row["X"]), row["Y"])

    def count(self, row: Row, metainfo: Metainfo) -> RowCounts:
        is_labelled = isinstance(row["Y"], int) and row["Y"] >= 0
        return RowCounts([row["Y"]] if is_labelled else [], {"instances": len(row["X"])})

    def info(self, item: BagFacts) -> dict[str, Any]:
        return item._asdict()

    def batch_fields(self, items: Sequence[Any], canvas: Size) -> BatchFields:
        """Collate the bags. A sparse field travels as its indices and its values."""
        from hfvision.bags import assemble_bags, collate_bags

        arrays = {}
        sparse_shapes = {}
        for name, value in collate_bags(items).items():
            if value.is_sparse:
                arrays[f"{name} indices"] = value.indices().numpy()
                sparse_shapes[name] = tuple(value.shape)
            arrays[name] = (value.values() if value.is_sparse else value).numpy()
        pending = {
            name: PendingArray(array.shape, array.dtype, partial(np.copyto, src=array))
            for name, array in arrays.items()
        }
        return BatchFields(pending, assemble=partial(assemble_bags, sparse_shapes))
